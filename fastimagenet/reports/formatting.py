"""The tables and sentences that the terminal and the page share."""

import json
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from fastimagenet.errors import one_line, printable, some_of
from fastimagenet.reports.history import PHASE_PARTS
from fastimagenet.reports.report import RunReport, measures_of, without_seed
from fastimagenet.reports.settings import SIGNIFICANCE, Setting, Spread, rankings, varied_keys
from fastimagenet.runs.metrics import Measures, Target
from fastimagenet.utils.console import format_duration

PART_NAMES = {
    "start": "start-up",
    "data": "data wait",
    "compute": "compute",
    "validate": "validate",
    "save": "save",
    "other": "other",
}
_EPOCHS = ".8g"  # some logs count them in fractions
MAX_KEY_COLUMNS = 4
_MAX_VALUE = 80
_MIN_CONTEXT = 16  # characters of what long values share, beside each difference


class ShownTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def comparison(reports: Sequence[RunReport], target: Target | None, settings: Sequence[Setting] = ()) -> ShownTable:
    """Return a table with a row for each run. Cost, speed, setting and verdict are left out if no run has them."""
    columns = {"run": [run.label for run in reports], "epochs": [*map(_progress, reports)]}
    for key, name, _ in (measure for measures in measures_of(reports) for measure in measures):
        columns[f"final {name}"] = [_number(run.final(key)) for run in reports]
        columns[f"best {name}"] = [_number(run.best(key)) for run in reports]
    if target:
        columns[f"hours to {target}"] = [_number(run.hours_to(target), ".5f") for run in reports]
    else:
        columns["hours"] = [_number(run.hours, ".5f") for run in reports]
        if set(costs := [_number(run.cost, ",.2f") for run in reports]) != {"-"}:
            columns["cost"] = costs
    if target and any(run.untimed for run in reports):  # or a run at the target would look like one that fell short
        columns[f"epochs to {target}"] = [_number(run.epochs_to(target), _EPOCHS) for run in reports]
    numbers = {id(run): f"#{setting.number}" for setting in settings for run in setting.runs}
    optional = {
        "cost to target": [_number(run.cost_to(target), ",.2f") for run in reports],
        "images/s": [_number(run.images_per_second, ",.0f") for run in reports],
        "setting": [numbers.get(id(run), "-") for run in reports],
        "published curve": [str(run.track.verdict) if run.track else "-" for run in reports],
    }
    columns |= {name: cells for name, cells in optional.items() if set(cells) != {"-"}}
    return _from_columns(columns.items())


def epoch_table(run: RunReport) -> ShownTable:
    columns = {
        "epoch": [_number(row.epoch, _EPOCHS) for row in run.rows],
        "hours": [_number(row.hours, ".5f") for row in run.rows],
        **{name + run.marks: [_number(run.score(row, key)) for row in run.rows] for key, name, _ in run.measures},
    }
    for key, name, form in (("mean_per_class", "mean per-class", ".3f"), ("val_loss", "val loss", ".4f")):
        if values := run.by_epoch(key):
            columns[name + run.marks] = [_number(values.get(row.epoch), form) for row in run.rows]
    if run.track:
        bands = [each.band for each in run.track.standings]
        columns["published band"] = [f"{band.low:.1f}-{band.high:.1f}" if band else "-" for band in bands]
        columns["verdict"] = [str(each.verdict) for each in run.track.standings]
    return _from_columns(columns.items())


def phase_table(run: RunReport) -> ShownTable:
    header = ["phase", "epochs", "size", "batch", "images/s", "time", *(PART_NAMES[part] for part in PHASE_PARTS)]
    rows = [
        [
            str(phase.phase),
            span(phase.first_epoch, phase.last_epoch) + " (unfinished)" * (phase.epochs_done[1] < phase.last_epoch + 1),
            span(phase.first_size, phase.last_size),
            _number(phase.batch, ".0f"),
            _number(phase.images_per_second, ",.0f"),
            duration(sum(phase.seconds.values())),
            *(f"{share:.1%}" for share in shares(phase.seconds).values()),
        ]
        for phase in run.phases
    ]
    return ShownTable(header, rows)


def time_sentence(seconds: dict[str, float]) -> str:
    parts = [f"{PART_NAMES[part]} {share:.1%}" for part, share in shares(seconds).items() if share >= 0.0005]
    return f"In all {duration(sum(seconds.values()))}: {', '.join(parts)}."


def target_sentence(run: RunReport, target: Target | None) -> str:
    """Say whether the run reached the target or, without one, what it scored."""
    if not run.started:
        return f"{run.label} has not begun to train."
    so_far = f" It is unfinished; epochs done: {_progress(run)}{_steps_beyond(run)}." * run.unfinished
    if run.diverged:
        so_far = f" It {printable(str(run.diverged))}."
    if reached := run.first_to_reach(target):
        place = f"{run.label} reached {target} in epoch {reached.epoch:{_EPOCHS}}"
        if reached.hours is None:
            return f"{place}. Its log has no hours."
        time = f"{reached.hours:.5f} hours ({duration(3600 * reached.hours)})"
        cost = "" if (amount := run.cost_to(target)) is None else f", at a cost of {amount:,.2f}"
        return f"{place}, after {time}{cost}.{so_far}"
    if not run.rows:
        return f"{run.label} has no validated epoch yet.{so_far}"
    if not target:
        return _result_sentence(run) + so_far
    if (best := run.best(target.metric)) is None:
        return f"{run.label} has no {target.measure.name} score to compare with {target}.{so_far}"
    return f"{run.label} has not reached {target}; its best is {best:.3f}%.{so_far}"


def credit_lines(reports: Sequence[RunReport]) -> list[str]:
    curves = dict.fromkeys(run.track.curve for run in reports if run.track)
    return [f"The curve of {curve.recipe} is {curve.caption}, from {curve.source}." for curve in curves]


def settings_table(settings: Sequence[Setting], target: Target | None) -> ShownTable:
    columns = [("#", [str(each.number) for each in settings])]
    if not _usual_values(settings):
        columns += key_columns(settings).items()
        if any(each.name for each in settings):
            columns.append(("name", [each.name or "-" for each in settings]))
    columns.append(("seeds", [*map(seeds_of, settings)]))
    for main, second in kinds_of_measures(settings):
        for which, (key, name, _) in (("final", main), ("best", main), ("final", second)):
            columns.append((f"{which} {name}", [format_spread(each.spread(f"{which}_{key}")) for each in settings]))
    columns.append(("time", [_time(each.spread("hours")) + " *" * each.is_best_trade_off for each in settings]))
    if any(reached := [each.hours_to(target) for each in settings]):
        columns.append((f"time to {target}", [*map(_time, reached)]))
    return _from_columns([*columns, ("against the best", [*map(_against_the_best, settings)])])


def kinds_of_measures(settings: Sequence[Setting]) -> list[Measures]:
    return measures_of([run for each in settings for run in each.runs])


def key_columns(settings: Sequence[Setting], length: int = _MAX_VALUE) -> dict[str, list[str]]:
    """Return, for each key that differs, each setting's value as text. Long values lose only what they share."""
    return {
        one_line(key): shortened_apart([one_line(format_value(each.keys.get(key))) for each in settings], length)
        for key in varied_keys(settings)
    }


def key_lines(settings: Sequence[Setting]) -> Iterator[str]:
    """Yield the keys that the table has no room for."""
    if _usual_values(settings):
        yield from (f"{setting.number}: {keys}" for setting, keys in descriptions(settings).items())
        yield usual_sentence(settings)


def usual_sentence(settings: Sequence[Setting], length: int = _MAX_VALUE) -> str:
    """Return the values that `descriptions` leaves out, or nothing if it leaves out none."""
    usual = " ".join(f"{key}={value}" for key, value in _usual_values(settings, length).items())
    return usual and f"The usual values: {usual}"


def descriptions(settings: Sequence[Setting], length: int = _MAX_VALUE) -> dict[Setting, str]:
    """Return each setting's name, or its keys as KEY=VALUE, with values of about `length` at most where that loses
    no difference. If there are many keys, one at its most common value is left out."""
    usual = _usual_values(settings, length)
    columns = key_columns(settings, length)
    return {
        each: each.name
        or " ".join(f"{key}={values[place]}" for key, values in columns.items() if values[place] != usual.get(key))
        or ("the usual values" if usual else name_of(each))
        for place, each in enumerate(settings)
    }


def name_of(setting: Setting) -> str:
    """Return the name that its runs share but for their seeds, or else a few of their names."""
    return one_line(some_of(dict.fromkeys(without_seed(run.name) for run in setting.runs), 2))


def scoring_remarks(settings: Sequence[Setting]) -> Iterator[str]:
    """Yield which images the settings were scored on, where that is not the same validation split for all."""
    for rivals in (groups := rankings(settings)):
        which = f"#{rivals[0].number}" + f" to #{rivals[-1].number}" * (len(rivals) > 1)
        whose = f"The accuracies of {which}" if len(groups) > 1 else "These accuracies"
        if rivals[0].runs[0].held_out:
            yield f"{whose} are on held-out training images, and not on the validation split."
        if left_out := rivals[0].runs[0].left_out:
            yield f"{whose} leave out {left_out:,} images that the weights that the runs read had trained on."
        if rivals[0].is_table and len(rivals) > 1:
            yield f"{whose} come from tables, which are taken to be of the same images."
    if len(own := [rivals for rivals in groups if not rivals[0].is_table]) > 1:
        firsts = some_of((f"#{rivals[0].number}" for rivals in own), 20)
        yield f"These settings were scored on different images, and form separate rankings that begin at {firsts}."
    if 0 < len(own) < len(groups):
        yield "A table does not say which images it was scored on, so it is not ranked against run folders."
    runs = [run for each in settings for run in each.runs]
    if all(run.flip_averaged for run in runs):
        yield "These accuracies are flip-averaged."
    elif flipped := [f"#{each.number}" for each in settings if each.runs[0].flip_averaged]:
        yield f"The accuracies of {some_of(flipped, 20)} are flip-averaged."
    if any(len({run.seed for run in each.runs}) < len(each.runs) for each in settings):
        yield "Some runs repeat a recipe and a seed. Only the first that finished is counted."
    if len({run.setup.hardware for run in runs if run.setup and run.setup.hardware}) > 1:
        yield "The runs had different hardware, so their times do not compare the recipes alone."


def remarks(settings: Sequence[Setting]) -> Iterator[str]:
    """Yield what a reader needs in order not to be misled by the table."""
    yield from scoring_remarks(settings)
    yield "Figures are the mean ± standard deviation over finished seeds. * marks a setting that no faster one matches."
    verdicts = {each.verdict for each in settings}
    if "within noise" in verdicts:
        ranked = " or ".join(measures.main.name for measures in kinds_of_measures(settings))
        test = f"p ≥ {SIGNIFICANCE} in Welch's test on final {ranked}"
        yield f"Within noise means {test}. More seeds may show a difference."
    if "cannot tell" in verdicts:
        yield "One seed, or seeds that all score the same, cannot tell a difference from noise. Add seeds."


def seeds_of(setting: Setting) -> str:
    counted = len(setting.counted)
    begun = len({run.seed for run in setting.runs})
    return str(counted) if counted == begun else f"{counted} of {begun}"


def format_value(value: Any) -> str:
    """Return a value as `--set` takes it, or "-" if it is not set."""
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    return "-" if value is None else value if isinstance(value, str) and value else json.dumps(value, default=str)


def format_spread(spread: Spread | None) -> str:
    return "-" if spread is None else f"{spread.mean:.2f}" + ("" if spread.sd is None else f" ± {spread.sd:.2f}")


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 10 else format_duration(seconds)


def span(first: int | None, last: int | None) -> str:
    return _number(first, "") if first == last else f"{first}-{last}"


def shares(seconds: dict[str, float]) -> dict[str, float]:
    total = sum(seconds.values()) or 1.0
    return {part: value / total for part, value in seconds.items()}


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def shortened_apart(texts: Sequence[str], length: int) -> list[str]:
    """Shorten those over `length`, but only in the words that all long ones have. Texts that differ still do."""
    words = {text: re.findall(r"[^\W_]+(?:\.[0-9]+)?|.", text, re.DOTALL) for text in texts}
    long = [{*each} for text, each in words.items() if 2 * len(text) > length] or [set()]
    shared = set.intersection(*long)

    def cut(text: str) -> str:
        parts = [(is_shared, "".join(part)) for is_shared, part in groupby(words[text], shared.__contains__)]
        room = length - sum(len(part) for is_shared, part in parts if not is_shared)
        share = max(room // max(sum(is_shared for is_shared, _ in parts), 1), _MIN_CONTEXT)
        return "".join(shortened(part, share) if is_shared else part for is_shared, part in parts)

    short = {text: cut(text) if len(text) > length else text for text in words}
    return [short[text] for text in texts] if len({*short.values()}) == len(short) else list(texts)


def _from_columns(columns: Iterable[tuple[str, list[str]]]) -> ShownTable:
    names, cells = zip(*columns, strict=True)
    return ShownTable(list(names), [*map(list, zip(*cells, strict=True))])


def _number(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def _progress(run: RunReport) -> str:
    if not run.started:
        return run.state
    if not run.unfinished:
        return format(run.epochs, _EPOCHS)
    done = f"{run.epochs} of {run.setup.epochs}" if run.setup else f"{run.epochs} so far"
    return done + ", diverged" * bool(run.diverged)


def _steps_beyond(run: RunReport) -> str:
    last = run.last_within_epoch
    return f", and {last['step']:,} step{'s' * (last['step'] != 1)} of the next" if last else ""


def _result_sentence(run: RunReport) -> str:
    key, name, _ = next((each for each in run.measures if run.best(each.key) is not None), run.measures.main)
    best = _number(run.best(key))
    if (final := run.final(key)) is None:
        return f"The best {name} of {run.label} is {best}%."
    time = "" if run.hours is None else f" after {run.hours:.5f} hours ({duration(3600 * run.hours)})"
    cost = "" if run.cost is None else f", at a cost of {run.cost:,.2f}"
    return f"{run.label} ended at {final:.3f}% {name}{time}{cost}; its best is {best}%."


def _usual_values(settings: Sequence[Setting], length: int = _MAX_VALUE) -> dict[str, str]:
    """Return each key's most common value, or nothing if the keys are few enough to have a column each."""
    if len(varied_keys(settings)) <= MAX_KEY_COLUMNS:
        return {}
    columns = key_columns([each for each in settings if each.keys], length)
    return {key: statistics.mode(values) for key, values in columns.items()}


def _time(hours: Spread | None) -> str:
    return duration(3600 * hours.mean) if hours else "-"


def _against_the_best(setting: Setting) -> str:
    if setting.diverged:
        return f"{setting.diverged} diverged"
    if setting is setting.rivals[0] or not setting.sound:
        return setting.verdict
    p_value = setting.p_value
    evidence = "" if p_value is None else " (p < 0.001)" if p_value < 0.001 else f" (p = {p_value:.3f})"
    return f"{setting.difference:+.2f}, {setting.verdict}{evidence}"
