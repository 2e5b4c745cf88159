"""The table of settings and the sentences under it, for the terminal and the page."""

from collections import Counter
from collections.abc import Iterator, Sequence

from fastimagenet.errors import one_line, some_of
from fastimagenet.reports.formatting import TextTable, duration
from fastimagenet.reports.noise import SIGNIFICANCE, Spread
from fastimagenet.reports.recipe_keys import format_value
from fastimagenet.reports.settings import Setting, best_trade_offs, rankings
from fastimagenet.runs.target import Target

_MAX_KEY_COLUMNS, _MAX_VALUE = 4, 80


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
    runs, verdicts = [run for each in settings for run in each.runs], {each.verdict for each in settings}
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
    counted, begun = len(setting.counted), len({run.seed for run in setting.runs})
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
