"""The tables and sentences that the terminal and the page share."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastimagenet.errors import one_line, printable, some_of
from fastimagenet.reports.differences import format_value
from fastimagenet.reports.result import PHASE_PARTS, Result, shares
from fastimagenet.reports.settings import SIGNIFICANCE, Setting, Spread, best_trade_offs, rankings
from fastimagenet.runs.metrics import Target

_EPOCHS = ".8g"  # some logs count them in fractions
PART_NAMES = {
    "start": "start-up",
    "data": "data wait",
    "compute": "compute",
    "validate": "validate",
    "save": "save",
    "other": "other",
}


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def format_number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds:.2f} s" if seconds < 10 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def comparison(results: Sequence[Result], target: Target) -> TextTable:
    """Return a table with a row for each run. Cost and speed are left out if no run has them."""
    reached = [result.first_to_reach(target) for result in results]
    columns = {
        "run": [result.label for result in results],
        "epochs": [_progress(result) for result in results],
        "final top-1": [format_number(result.final("top1"), ".3f") for result in results],
        "best top-1": [format_number(result.best("top1"), ".3f") for result in results],
        "final top-5": [format_number(result.final("top5"), ".3f") for result in results],
        "best top-5": [format_number(result.best("top5"), ".3f") for result in results],
        f"hours to {target}": [format_number(row.hours if row else None, ".5f") for row in reached],
    }
    if any(result.untimed for result in results):  # or a run at the target would look like one that fell short
        columns[f"epochs to {target}"] = [
            format_number(result.epochs_done_at(row) if row else None, _EPOCHS)
            for result, row in zip(results, reached, strict=True)
        ]
    optional = {
        "cost to target": [format_number(result.cost_to(target), ",.2f") for result in results],
        "images/s": [format_number(result.images_per_second, ",.0f") for result in results],
    }
    columns |= {name: cells for name, cells in optional.items() if set(cells) != {"-"}}
    return TextTable(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def _progress(result: Result) -> str:
    if not result.unfinished:
        return format(result.epochs, _EPOCHS)
    done = f"{result.epochs} of {result.setup.epochs}" if result.setup else f"{result.epochs} so far"
    return done + ", diverged" * bool(result.diverged)


def epoch_table(result: Result) -> TextTable:
    rows = [
        [format_number(value, form) for value, form in zip(row, (_EPOCHS, ".5f", ".3f", ".3f"), strict=True)]
        for row in result.rows
    ]
    header = ["epoch", "hours", f"top-1{result.marks}", f"top-5{result.marks}"]
    for key, name, form in (("mean_per_class", "mean per-class", ".3f"), ("val_loss", "val loss", ".4f")):
        if values := result.by_epoch(key):
            header.append(name + result.marks)
            for cells, row in zip(rows, result.rows, strict=True):
                cells.append(format_number(values.get(row.epoch), form))
    return TextTable(header, rows)


def phase_table(result: Result) -> TextTable:
    header = ["phase", "epochs", "size", "batch", "images/s", "time", *(PART_NAMES[part] for part in PHASE_PARTS)]
    rows = [
        [
            str(phase.number),
            phase.epochs_label,
            phase.size_label,
            format_number(phase.batch, ".0f"),
            format_number(phase.images_per_second, ",.0f"),
            duration(sum(phase.seconds.values())),
            *(f"{share:.1%}" for share in shares(phase.seconds).values()),
        ]
        for phase in result.phases
    ]
    return TextTable(header, rows)


def time_sentence(seconds: dict[str, float]) -> str:
    parts = [f"{PART_NAMES[part]} {share:.1%}" for part, share in shares(seconds).items() if share >= 0.0005]
    return f"In all {duration(sum(seconds.values()))}: {', '.join(parts)}."


def target_sentence(result: Result, target: Target) -> str:
    so_far = f" It is unfinished; epochs done: {_progress(result)}." * result.unfinished
    if result.diverged:
        so_far = f" It {printable(str(result.diverged))}."
    if reached := result.first_to_reach(target):
        place = f"{result.label} reached {target} in epoch {reached.epoch:{_EPOCHS}}"
        if reached.hours is None:
            return f"{place}. Its log has no hours."
        time = f"{reached.hours:.5f} hours ({duration(3600 * reached.hours)})"
        cost = "" if (amount := result.cost_to(target)) is None else f", at a cost of {amount:,.2f}"
        return f"{place}, after {time}{cost}.{so_far}"
    if not result.rows:
        return f"{result.label} has no validated epoch yet.{so_far}"
    if (best := result.best(target.metric)) is None:
        return f"{result.label} has no top-{target.metric[-1]} accuracy to compare with {target}.{so_far}"
    return f"{result.label} has not reached {target}; its best is {best:.3f}%.{so_far}"


_MAX_KEY_COLUMNS = 4
_MAX_VALUE = 80


def settings_table(settings: Sequence[Setting], target: Target) -> TextTable:
    fastest = {each for rivals in rankings(settings) for each in best_trade_offs(rivals)}
    columns = [("#", [str(each.number) for each in settings])]
    columns += [(one_line(key), [_value(each, key) for each in settings]) for key in key_columns(settings)]
    columns.append(("seeds", [_seeds(each) for each in settings]))
    for figure in ("final_top1", "best_top1", "final_top5"):
        name = figure.replace("_top", " top-")
        columns.append((name, [format_spread(each.spread(figure)) for each in settings]))
    columns.append(("time", [_time(each.spread("hours")) + " *" * (each in fastest) for each in settings]))
    if any(reached := [each.hours_to(target) for each in settings]):
        columns.append((f"time to {target}", [*map(_time, reached)]))
    columns.append(("against the best", [_against_the_best(each) for each in settings]))
    names, cells = zip(*columns, strict=True)
    return TextTable(list(names), [list(row) for row in zip(*cells, strict=True)])


def key_columns(settings: Sequence[Setting]) -> list[str]:
    """With too many keys for columns, `key_lines` gives them."""
    return list(settings[0].keys) if len(settings[0].keys) <= _MAX_KEY_COLUMNS else []


def key_lines(settings: Sequence[Setting]) -> list[str]:
    """Return the keys that the table has no room for."""
    if key_columns(settings) or not settings[0].keys:
        return []
    usual = _usual_values(settings)
    lines = [f"{each.number}: {keys}" for each, keys in zip(settings, descriptions(settings), strict=True)]
    return [*lines, f"The usual values: {' '.join(f'{one_line(key)}={value}' for key, value in usual.items())}"]


def descriptions(settings: Sequence[Setting]) -> list[str]:
    """Return each setting's keys as KEY=VALUE. If there are many, a key at its most common value is left out."""
    usual = {} if key_columns(settings) or not settings[0].keys else _usual_values(settings)
    described = (
        [f"{one_line(key)}={value}" for key in each.keys if (value := _value(each, key)) != usual.get(key)]
        for each in settings
    )
    return [" ".join(pairs) or ("the usual values" if usual else "all runs") for pairs in described]


def remarks(settings: Sequence[Setting]) -> Iterator[str]:
    """Yield what a reader needs in order not to be misled by the table."""
    for rivals in (groups := rankings(settings)):
        which = f"#{rivals[0].number}" + f" to #{rivals[-1].number}" * (len(rivals) > 1)
        whose = f"The accuracies of {which}" if len(groups) > 1 else "These accuracies"
        if rivals[0].runs[0].held_out:
            yield f"{whose} are on held-out training images, and not on the validation split."
        if left_out := rivals[0].runs[0].left_out:
            yield f"{whose} leave out {left_out:,} images that the weights that the runs read had trained on."
    if len(groups) > 1:
        firsts = some_of((f"#{rivals[0].number}" for rivals in groups), 20)
        yield f"These settings were scored on different images, and form separate rankings that begin at {firsts}."
    runs = [run for each in settings for run in each.runs]
    verdicts = {each.verdict for each in settings}
    if all(run.flip_averaged for run in runs):
        yield "These accuracies are flip-averaged."
    yield "Figures are the mean ± standard deviation over finished seeds. * marks a setting that no faster one matches."
    if "within noise" in verdicts:
        yield f"Within noise means p ≥ {SIGNIFICANCE} in Welch's test on final top-1. More seeds may show a difference."
    if "cannot tell" in verdicts:
        yield "One seed, or seeds that all score the same, cannot tell a difference from noise. Add seeds."
    if any(len({run.seed for run in each.runs}) < len(each.runs) for each in settings):
        yield "Some runs repeat a recipe and a seed. Only the first that finished is counted."
    if len({run.setup.hardware for run in runs if run.setup and run.setup.hardware}) > 1:
        yield "The runs had different hardware, so their times do not compare the recipes alone."


def format_spread(spread: Spread | None) -> str:
    return "-" if spread is None else f"{spread.mean:.2f}" + ("" if spread.sd is None else f" ± {spread.sd:.2f}")


def _usual_values(settings: Sequence[Setting]) -> dict[str, str]:
    return {key: Counter(_value(each, key) for each in settings).most_common(1)[0][0] for key in settings[0].keys}


def _value(setting: Setting, key: str) -> str:
    text = one_line(format_value(setting.keys[key]))
    return text if len(text) <= _MAX_VALUE else f"{text[: _MAX_VALUE // 2]}…{text[-_MAX_VALUE // 2 :]}"


def _seeds(setting: Setting) -> str:
    counted = len(setting.counted)
    begun = len({run.seed for run in setting.runs})
    return str(counted) if counted == begun else f"{counted} of {begun}"


def _time(hours: Spread | None) -> str:
    return duration(3600 * hours.mean) if hours else "-"


def _against_the_best(setting: Setting) -> str:
    if setting.diverged:
        return f"{setting.diverged} diverged"
    if setting.verdict in ("best", "unfinished"):
        return setting.verdict
    p_value = setting.p_value
    evidence = "" if p_value is None else " (p < 0.001)" if p_value < 0.001 else f" (p = {p_value:.3f})"
    return f"{setting.difference:+.2f}, {setting.verdict}{evidence}"
