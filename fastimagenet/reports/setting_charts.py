"""The charts of settings' final scores: against the keys that a sweep varied, and against time."""

import itertools
import math
import statistics
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fastimagenet.errors import one_line
from fastimagenet.reports.charts import are_far_apart
from fastimagenet.reports.curves import PER_HOUR, Line, colour, time_unit
from fastimagenet.reports.formatting import descriptions, format_spread, key_columns
from fastimagenet.reports.history import is_number
from fastimagenet.reports.report import natural_order
from fastimagenet.reports.settings import Setting, rankings, varied_keys
from fastimagenet.reports.vega import (
    CROSS,
    FAINT,
    HEIGHT,
    INK,
    WIDTH,
    Axis,
    Canvas,
    Chart,
    Spec,
    Trace,
    category,
    listed,
    rounded,
)

_MAX_KEY_CHARTS = 6
_MAX_TICKS = 10
_MAX_GRID = (12, 5)  # rows and columns
_MAX_JOINT_KEYS = 2  # more keys than this that change together are whole recipes, and no sweep
_LABEL_WIDTH = 20  # characters


class _Key(NamedTuple):
    """A key that was varied, or two that changed together."""

    name: str
    texts: dict[Setting, str]
    numbers: dict[Setting, float] | None  # None unless every value is a number

    @property
    def values(self) -> list[str]:
        numbers = self.numbers
        order = sorted(self.texts, key=lambda each: [numbers[each]] if numbers else natural_order(self.texts[each]))
        return list(dict.fromkeys(self.texts[each] for each in order))

    def category(self, text: str, width: int = _LABEL_WIDTH) -> str:
        return listed(self.values.index(text), textwrap.fill(text, width))


class _Marks:
    """Turns settings into what a chart draws of them."""

    def __init__(self, settings: Sequence[Setting], lines: Sequence[Line]) -> None:
        self._described = descriptions(settings)
        self.lines = {line.number: line.index for line in reversed(lines)}

    def traces(self, setting: Setting, x: float, seeds_x: Sequence[float], joined: bool) -> Iterator[Trace]:
        spread = setting.spread(setting.main_figure)
        shared: dict[str, Any] = {"line": self.lines[setting.number], "colour": colour(setting.number)}
        if spread and spread.sd is not None:
            seeds = rounded(setting.values(setting.main_figure))
            yield Trace(**shared, label="", role="dot", x=rounded(seeds_x), y=seeds)
        yield Trace(
            **shared,
            label=self._described[setting] + f" ({setting.verdict})" * (not setting.sound),
            number=setting.number,
            state="" if setting.sound else setting.verdict,
            x=rounded([x]),
            y=rounded([spread.mean] if spread else []),
            sd=rounded([spread.sd]) if spread and spread.sd is not None else [],
            joined=joined,
        )

    def row(self, setting: Setting) -> Spec:
        spread = setting.spread(setting.main_figure)
        result = format_spread(spread) if setting.sound else setting.verdict
        return {
            "number": setting.number,
            "colour": colour(setting.number),
            "sound": setting.sound,
            "mean": spread and spread.mean,
            "low": spread and spread.mean - (spread.sd or 0),
            "high": spread and spread.mean + (spread.sd or 0),
            "result": result,
            "tip": f"#{setting.number} {self._described[setting]}: {result}",
        }


def setting_charts(settings: Sequence[Setting], lines: Sequence[Line]) -> list[Chart]:
    """Return the charts of each set of images that runs have finished on. Tables join the charts of time."""
    marks = _Marks(settings, lines)
    groups = [rivals for rivals in rankings(settings) if not rivals[0].is_table and rivals[0].counted]
    charts: list[Chart] = []
    for rivals in groups:
        suffix = f"-{rivals[0].number}" * (len(groups) > 1)
        score = f"final {rivals[0].measures.main.name}"
        up = Axis(f"{score}, %" + " (held-out)" * rivals[0].runs[0].held_out)
        own = list(_sweep_charts(marks, [each for each in rivals if each.keys], suffix, score, up))
        tables = [each for each in settings if each.is_table and each.measures == rivals[0].measures]
        timed = [each for each in (*rivals, *tables) if each.values("hours") and each.values(each.main_figure)]
        if sum(len(each.counted) for each in timed) > 1:
            own.append(_trade_off_chart(marks, timed, f"trade-offs{suffix}", score, up, time_unit(lines)))
        for chart in own:
            chart.title = chart.title[0].upper() + chart.title[1:]
        charts += own
    return charts


def _sweep_charts(marks: _Marks, settings: Sequence[Setting], suffix: str, score: str, up: Axis) -> Iterator[Chart]:
    keys = _swept_keys(settings)
    if len(keys) == 2:
        across, down = sorted(keys, key=lambda key: len(key.values))
        size = len(down.values), len(across.values)
        if size[0] <= _MAX_GRID[0] and size[1] <= _MAX_GRID[1] and 2 * len(settings) > math.prod(size):
            title = f"{score} by {down.name} and {across.name}"
            yield Chart(
                f"sweep{suffix}",
                title,
                _grid(marks, settings, across, down),
                f"Cells: the setting, and its {up.title}",
            )
            return
    for key in keys[:_MAX_KEY_CHARTS]:
        name = "sweep" + f"-{key.name}" * (len(keys) > 1) + suffix
        title = f"{score} against {key.name}"
        if key.numbers:
            yield _line_chart(marks, key.numbers, name, title, (_key_axis(key.name, key.numbers), up), len(keys) == 1)
        else:
            yield Chart(name, title, _dot_plot(marks, key, up))


def _swept_keys(settings: Sequence[Setting]) -> list[_Key]:
    together: dict[tuple[int, ...], list[tuple[str, list[str]]]] = {}
    for name, texts in zip(varied_keys(settings), key_columns(settings).values(), strict=False):
        if len(set(texts)) > 1:
            together.setdefault(tuple(map(texts.index, texts)), []).append((name, texts))
    keys = []
    for group in together.values():
        if len(group) <= _MAX_JOINT_KEYS:
            names, columns = zip(*group, strict=True)
            values = {each: each.keys[names[0]] for each in settings}
            is_numeric = len(group) == 1 and all(is_number(x) and not isinstance(x, bool) for x in values.values())
            joined = dict(zip(settings, map(", ".join, zip(*columns, strict=True)), strict=True))
            keys.append(_Key(one_line(", ".join(names)), joined, values if is_numeric else None))
    return keys


def _key_axis(name: str, numbers: dict[Setting, float]) -> Axis:
    """The scale is logarithmic where that spaces the values more evenly."""
    values = sorted(set(numbers.values()))
    positive = [value for value in values if value > 0]

    def unevenness(places: Sequence[float]) -> float:
        gaps = [after - before for before, after in itertools.pairwise(places)]
        return statistics.pstdev(gaps) / statistics.fmean(gaps)

    ticks = rounded(values) if len(values) <= _MAX_TICKS else []
    is_wide = values[0] >= 0 and len(positive) > 1 and positive[-1] >= 4 * positive[0]
    if is_wide and len(values) > 2 and unevenness([*map(math.log, positive)]) < unevenness(values):
        if values[0] > 0:
            return Axis(name, "log", ticks=ticks)
        if ticks:
            return Axis(name, "symlog", ticks=ticks)
    return Axis(name, ticks=ticks)


def _line_chart(
    marks: _Marks, numbers: dict[Setting, float], name: str, title: str, axes: tuple[Axis, Axis], is_alone: bool
) -> Chart:
    """Unless the key `is_alone` in its sweep, a line joins the best at each value, but none joins a random search's."""
    is_shared = len(set(numbers.values())) < len(numbers)
    # The settings are in the order of their rank.
    best = {numbers[each]: each for each in reversed(numbers) if each.sound and (is_alone or is_shared)}
    traces = [
        trace
        for each, x in reversed(numbers.items())
        for trace in marks.traces(each, x, [x] * len(each.counted), best.get(x) is each)
    ]
    note = "The line joins the best at each value." * (is_shared and len(best) > 1)
    return _point_chart(name, title, axes, traces, note)


def _trade_off_chart(marks: _Marks, settings: Sequence[Setting], name: str, score: str, up: Axis, unit: str) -> Chart:
    hours = [value for each in settings for value in each.values("hours")]
    scale = PER_HOUR[unit]
    traces = [
        trace
        for each in reversed(settings)
        for trace in marks.traces(
            each,
            scale * each.mean("hours"),
            [scale * value for value in each.values("hours")],
            each.is_best_trade_off and not each.is_table,
        )
    ]
    across = Axis(unit, "log" if are_far_apart(hours) else "linear", from_zero=True)
    note = "A line joins the settings that no faster one matches." * (sum(trace.joined for trace in traces) > 1)
    return _point_chart(name, f"{score} against time", (across, up), traces, note)


def _point_chart(name: str, title: str, axes: tuple[Axis, Axis], traces: list[Trace], note: str) -> Chart:
    canvas = Canvas(name, *axes)
    if not all(trace.y for trace in traces):
        note = f"{note} A mark on the axis has no result.".strip()
    spec = canvas.spec(*canvas.points(), *canvas.ends(raised=7))
    return Chart(name, title, spec, note, axes, traces, is_of_settings=True)


def _dot_plot(marks: _Marks, key: _Key, across: Axis) -> Spec:
    """Return a row for each value of a key that is no number. Settings that share one lie below each other."""
    rows: list[Spec] = [
        marks.row(each)
        | {"line": marks.lines[each.number], "value": key.category(text)}
        | {"place": [*key.texts.values()][:place].count(text)}
        for place, (each, text) in enumerate(key.texts.items())
    ]
    lines = max(max(row["place"] + 1, row["value"].count("\n") + 1) for row in rows)
    x = {"type": "quantitative", "scale": {"zero": False, "nice": False, "padding": 20}}
    x["axis"] = {"title": across.title, "tickCount": 4}
    scored = [{"filter": "isValid(datum.mean)"}]
    text = {"type": "text", "align": "left", "fontWeight": "bold"}
    point = {"type": "point", "size": 60, "opacity": 1, "shape": {"expr": f"datum.sound ? 'circle' : '{CROSS}'"}}
    colours = {"field": "colour", "type": "nominal", "scale": None}
    return {
        "width": WIDTH - 60,
        "height": max(HEIGHT, len(key.values) * (14 * lines + 8)),
        "data": {"values": rows},
        "encoding": {
            "y": category("value", title=key.name),
            "yOffset": {"field": "place", "type": "ordinal"},
            "color": colours,
            "tooltip": {"field": "tip"},
        },
        "layer": [
            {"transform": scored, "mark": "rule", "encoding": {"x": x | {"field": "low"}, "x2": {"field": "high"}}},
            {"transform": scored, "mark": point, "encoding": {"x": x | {"field": "mean"}, "fill": colours}},
            {
                "transform": scored,
                "mark": text | {"dx": 7},
                "encoding": {"x": x | {"field": "high"}, "text": {"field": "number"}},
            },
            {
                "transform": [
                    {"filter": "!isValid(datum.mean)"},
                    {"calculate": "datum.number + ' ' + datum.result", "as": "words"},
                ],
                "mark": text | {"x": 4},
                "encoding": {"text": {"field": "words"}},
            },
        ],
    }


def _grid(marks: _Marks, settings: Sequence[Setting], across: _Key, down: _Key) -> Spec:
    width = 44 // len(across.values)
    rows: list[Spec] = [
        marks.row(each)
        | {"across": across.category(across.texts[each], width), "down": down.category(down.texts[each])}
        for each in settings
    ]
    lines = max(3, *(row["down"].count("\n") + 1 for row in rows))
    shade = {"field": "mean", "type": "quantitative", "scale": {"range": ["#f3f7fb", "#8fbfe3"]}, "legend": None}
    cell = {"type": "rect", "stroke": "white", "strokeWidth": 2}
    is_narrow = len(across.values) > 3
    words = "split(replace(datum.result, ' ', '|'), '|')" if is_narrow else "datum.result"
    return {
        "width": WIDTH,
        "height": max(HEIGHT, len(down.values) * (14 * lines + 8)),
        "data": {"values": rows},
        "encoding": {
            "x": category("across", title=across.name, labelAngle=0),
            "y": category("down", title=down.name),
            "tooltip": {"field": "tip"},
        },
        "layer": [
            {"transform": [{"filter": "datum.sound"}], "mark": cell, "encoding": {"fill": shade}},
            {"transform": [{"filter": "!datum.sound"}], "mark": cell | {"fill": "white", "stroke": "#e1e5ea"}},
            {
                "mark": {"type": "square", "size": 15**2 * 1.4, "opacity": 1, "yOffset": -13},
                "encoding": {"color": {"field": "colour", "type": "nominal", "scale": None}},
            },
            {
                "mark": {"type": "text", "dy": -13, "color": "white", "fontWeight": "bold", "fontSize": 11},
                "encoding": {"text": {"field": "number"}},
            },
            {
                "transform": [{"calculate": words, "as": "words"}],
                "mark": {
                    "type": "text",
                    "dy": 5,
                    "fontSize": 11,
                    "color": {"expr": f"datum.sound ? '{INK}' : '{FAINT}'"},
                },
                "encoding": {"text": {"field": "words"}},
            },
        ],
    }
