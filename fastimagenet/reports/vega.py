"""The Vega-Lite specs of the charts, which the page and the pictures both draw.

A chart with two numeric axes has its `Trace`s as data, and its ranges as parameters. The page changes only those, and
the kind of a scale. Users' text is only ever data or a title, and never part of an expression.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal, NamedTuple

from fastimagenet.errors import UserError
from fastimagenet.utils.checksums import checksum_of

Spec = dict[str, Any]

INK = "#1f2933"
FAINT = "#5f6b7a"
RULE = "#e1e5ea"
FONT = "Liberation Sans, Arial, Helvetica, sans-serif"  # the converter has the first, and the others are as wide
WIDTH = 300  # in a picture; the page sets its own
HEIGHT = 220
DASHES = [5, 3]
CROSS = "M-1,-1L1,1M-1,1L1,-1"
LISTED_TEXT = "split(slice(datum.value, 5), '\\n')"  # the label of a category from `listed`
CONFIG = {
    "font": FONT,
    "background": "white",
    "view": {"stroke": None},
    # Descriptions for screen readers would put titles into expressions, and the page has the figures in tables.
    "aria": False,
    "mark": {"invalid": None},
    "text": {"fontSize": 12, "color": INK},
    "axis": {
        "labelFontSize": 12,
        "labelColor": INK,
        "labelPadding": 5,
        "labelLimit": 0,
        "titleFontSize": 12,
        "titleColor": INK,
        "titleFontWeight": "normal",
        "titlePadding": 6,
        "gridColor": RULE,
        "domainColor": FAINT,
        "ticks": False,
    },
    "legend": {"labelFontSize": 12, "labelColor": INK, "titleColor": INK, "titleFontWeight": "normal"},
    "title": {"anchor": "start", "frame": "group", "fontSize": 13, "color": INK, "subtitleColor": FAINT},
}
_MAX_DOTS = 24
CROWD = 20  # lines, above which their bands and dots would only blur them
_PADDING = 12  # pixels from the ends of a range to the chart's edges
_LABEL_GAP = 12  # pixels from one line's number to the next
_NUMBER_FORMAT = "abs(datum.value) >= 1e6 || datum.value && abs(datum.value) < 1e-4 ? '.3~e' : ',.8~f'"


def converter() -> ModuleType:
    """Return vl_convert, which holds Vega-Lite. Machines that a launcher sets up for training do not get it."""
    try:
        import vl_convert
    except ImportError:
        raise UserError("Charts need vl-convert-python. Install it: pip install vl-convert-python") from None
    return vl_convert


@dataclass(kw_only=True)
class Trace:
    """One line of a chart, or one setting's point."""

    line: int | None  # the index of the legend's entry that hides it, if any does
    label: str
    number: int | None = None
    colour: str
    state: str = ""
    # The page shows either each "mean" or its "seed"s. A "dot" is a seed that lies beside its mean.
    role: str = "only"
    x: list[float]
    y: list[float]  # empty for a setting that has no result
    sd: list[float] = field(default_factory=list)
    ring: Sequence[float] | None = None  # where it reached the target
    joined: bool = False  # whether the line through the settings passes through it
    limit: float = sys.float_info.max  # larger values do not stretch the axis, unless there is nothing else to show


class Axis(NamedTuple):
    title: str
    scale: Literal["linear", "log", "symlog"] = "linear"
    from_zero: bool = False
    ticks: Sequence[float] = ()  # if these are given, the scale is not the reader's to change


@dataclass
class Chart:
    name: str  # for --chart
    title: str
    spec: Spec
    note: str = ""
    axes: tuple[Axis, Axis] | None = None  # None where there is nothing to zoom
    traces: list[Trace] = field(default_factory=list)
    phases: list[Spec] = field(default_factory=list)  # the `line`, `start`, `end`, `label` and `tint` of each
    has_target: bool = False
    is_of_settings: bool = False  # it has points, which lead to their runs, and no phases

    @property
    def key(self) -> str:
        """What the names of its data and parameters begin with, since a picture holds several charts."""
        return _key(self.name)

    def for_a_picture(self) -> tuple[Spec, list[Spec]]:
        """Return the datasets and the parameters that show the chart as the page does when it opens."""
        if not self.axes:
            return {}, []
        traces = [trace for trace in self.traces if trace.role != "seed"]
        datasets = {
            f"{self.key}_traces": [vars(trace) for trace in traces],
            f"{self.key}_phases": [each for each in self.phases if each["line"] == self.phases[0]["line"]],
        }
        ranges = fitted_ranges(traces, *self.axes)
        values = {"x": ranges[0], "y": ranges[1], "log": [axis.scale == "log" for axis in self.axes]}
        return datasets, [{"name": f"{self.key}_{name}", "value": value} for name, value in values.items()]


def fitted_ranges(traces: Sequence[Trace], x_axis: Axis, y_axis: Axis) -> tuple[list[float], list[float]]:
    """page.js does the same for the lines that are ticked."""
    xs = [x for trace in traces for x in trace.x]
    every: list[float] = []
    tame: list[float] = []
    for trace in traces:
        for x, y, sd in zip(trace.x, trace.y, trace.sd or [0] * len(trace.y), strict=False):
            if x > 0 or x_axis.scale != "log":
                every += (y - sd, y + sd, y)
                tame += (y - sd, y + sd, y) * (abs(y) <= trace.limit)
    return _range(xs, x_axis), _range(tame if tame and len(traces) > 1 else every, y_axis)


def _range(values: Sequence[float], axis: Axis) -> list[float]:
    if axis.scale == "log":
        values = [value for value in values if value > 0] or [1]
        return [min(values), max(values)] if min(values) < max(values) else [values[0] / 2, values[0] * 2]
    values = [*values, *[0] * axis.from_zero] or [0]
    margin = 0 if min(values) < max(values) else abs(values[0]) / 20 or 1
    return [min(values) - margin * (not axis.from_zero), max(values) + margin]


def rounded(values: Sequence[float]) -> list[float]:
    """More digits would only make the page larger. The bound keeps sums and ranges finite."""
    return [float(f"{value:.6g}") if abs(value) < 1e100 else math.copysign(1e100, value) for value in values]


class Canvas:
    """Builds the layers of a chart that has two numeric axes."""

    def __init__(self, name: str, x_axis: Axis, y_axis: Axis) -> None:
        self._key = key = _key(name)
        self._x = _channel("x", f"{key}_x", x_axis)
        self._y = _channel("y", f"{key}_y", y_axis)
        self._colour = {"field": "colour", "type": "nominal", "scale": None}
        self._drawable = {"filter": f"(datum.x > 0 || !{key}_log[0]) && (datum.y > 0 || !{key}_log[1])"}

    def spec(self, *layers: Spec) -> Spec:
        return {"width": WIDTH, "height": HEIGHT, "data": {"name": f"{self._key}_traces"}, "layer": list(layers)}

    def lines(self) -> list[Spec]:
        each: list[Spec] = [
            {"window": [{"op": "row_number", "as": "trace"}]},
            {"joinaggregate": [{"op": "count", "as": "traces"}]},
        ]
        points: list[Spec] = [{"flatten": ["x", "y"]}, self._drawable, self._near("y", "datum.y")]
        trace = {"detail": {"field": "trace", "type": "nominal"}}
        dashes = {"expr": f"datum.state ? {DASHES} : [1, 0]"}
        width = {"expr": "datum.role == 'seed' ? 1.1 : 1.8"}
        band: list[Spec] = [{"filter": "length(datum.sd)"}, *each, {"filter": f"datum.traces <= {CROWD}"}]
        band += [{"flatten": ["x", "y", "sd"]}, self._drawable, *self._spread()]
        area = {"type": "area", "opacity": {"expr": "min(0.2, 1.2 / datum.traces)"}}
        line = {"type": "line", "order": False, "strokeJoin": "round", "strokeDash": dashes, "strokeWidth": width}
        few = {"filter": f"length(datum.x) <= (datum.traces > {CROWD} ? 1 : {_MAX_DOTS})"}
        ring = [{"filter": "datum.ring"}, _calculate("x", "datum.ring[0]"), _calculate("y", "datum.ring[1]")]
        return [
            self._layer("bands", area, band, y2={"field": "high"}, **trace),
            self._layer("lines", line, [*each, *points], **trace),
            self._layer("dots", {"type": "circle", "size": 16, "opacity": 1}, [*each, few, *points]),
            self._layer(
                "rings",
                {"type": "point", "size": 60, "fill": "white", "opacity": 1},
                [*ring, self._drawable, self._near("y", "datum.y")],
            ),
        ]

    def points(self) -> list[Spec]:
        points: list[Spec] = [{"flatten": ["x", "y", "sd"]}, {"filter": "isValid(datum.y)"}, self._drawable]
        through = self._layer("joined", {"type": "line", "strokeWidth": 1.2}, [{"filter": "datum.joined"}, *points])
        through["encoding"]["color"] = {"value": FAINT}
        bars: list[Spec] = [{"filter": "length(datum.sd)"}, *points, *self._spread()]
        return [
            through,
            self._layer(
                "seeds", {"type": "circle", "size": 16, "opacity": 0.45}, [{"filter": "datum.role == 'dot'"}, *points]
            ),
            self._layer("bars", {"type": "rule", "strokeWidth": 1.5}, bars, y2={"field": "high"}),
            self._layer(
                "means",
                {"type": "circle", "size": 60, "opacity": 1},
                [{"filter": "datum.role != 'dot' && !datum.state"}, *points],
            ),
        ]

    def ends(self, raised: int = 0) -> list[Spec]:
        """Each trace's number, and a mark if it diverged or is unfinished.

        One that is off the scale or has no result is put on the chart's very edge, where no value is.
        """
        key = self._key
        place = [
            {"filter": "datum.role != 'dot'"},
            _calculate("x", "peek(datum.x)"),
            {"filter": f"inrange(datum.x, {key}_x)"},
            _calculate("last", "length(datum.y) ? peek(datum.y) : -MAX_VALUE"),
            _calculate("edge", f"datum.last < {key}_y[0] ? {_PADDING} : datum.last > {key}_y[1] ? -{_PADDING} : 0"),
            _calculate("y", f"clamp(datum.last, {key}_y[0], {key}_y[1])"),
        ]
        shape = {"expr": f"datum.state == 'diverged' ? '{CROSS}' : 'triangle-right'"}
        mark = {"type": "point", "shape": shape, "size": 70, "fill": "white", "opacity": 1, "clip": False}
        text = {"type": "text", "align": "left", "dx": 7, "fontWeight": "bold", "clip": False}
        return [
            self._layer("ends", mark | {"yOffset": {"expr": "datum.edge"}}, [{"filter": "datum.state"}, *place]),
            self._layer(
                "numbers",
                text | {"dy": {"expr": f"datum.moved - datum.top - {raised}"}},
                [{"filter": "datum.number"}, *place, *self._moved_apart()],
                text={"field": "number"},
            ),
        ]

    def _moved_apart(self) -> list[Spec]:
        """Numbers that would cover each other move down, or up from the bottom. Those that move far are left out."""
        height = HEIGHT - 2 * _PADDING
        downwards = {"sort": [{"field": "top"}], "groupby": ["column"], "ignorePeers": True}
        return [
            _calculate("top", f"(1 - {self._share('y', 'datum.y')}) * {height}"),
            _calculate("column", f"round({self._share('x', 'datum.x')} * 25)"),
            {"window": [{"op": "row_number", "as": "rank"}], **downwards},
            _calculate("slack", f"datum.top + datum.edge / 2 - {_LABEL_GAP} * datum.rank"),
            {"window": [{"op": "max", "field": "slack", "as": "most"}], **downwards},
            {"filter": f"datum.most - datum.slack <= {3 * _LABEL_GAP}"},
            {"window": [{"op": "count", "as": "below"}], "frame": [0, None], **downwards},
            _calculate(
                "moved",
                f"min(datum.most + {_LABEL_GAP} * datum.rank, {height + 5} - {_LABEL_GAP} * (datum.below - 1))",
            ),
        ]

    def phases(self) -> list[Spec]:
        """Tint every other phase, and write the image sizes above where there is room."""
        within = [
            _calculate(name, f"clamp(datum.{end}, {self._key}_x[0], {self._key}_x[1])")
            for name, end in (("x", "start"), ("x2", "end"))
        ]
        room = f"{self._share('x', 'datum.x2')} - {self._share('x', 'datum.x')} > 0.022 * length(datum.label)"
        middle = f"{self._key}_log[0] ? sqrt(datum.x * datum.x2) : (datum.x + datum.x2) / 2"
        data = {"name": f"{self._key}_phases"}
        return [
            {
                "name": f"phases_{self._key}",
                "data": data,
                "transform": [{"filter": "datum.tint"}, *within],
                "mark": {"type": "rect", "color": FAINT, "opacity": 0.07},
                "encoding": {"x": self._x, "x2": {"field": "x2"}},
            },
            {
                "name": f"sizes_{self._key}",
                "data": data,
                "transform": [*within, {"filter": f"datum.label && {room}"}, _calculate("x", middle)],
                "mark": {"type": "text", "y": -7, "color": FAINT, "fontSize": 11},
                "encoding": {"x": self._x, "text": {"field": "label"}},
            },
        ]

    def target(self, percent: float) -> list[Spec]:
        """Its label is beside the chart, where it can cover no run."""
        shared = {
            "data": {"values": [{"y": percent}]},
            "transform": [{"filter": f"inrange({self._share('y', 'datum.y')}, [-0.05, 1.05])"}],
            "encoding": {"y": self._y},
        }
        label = {"type": "text", "text": ["target", f"{percent:g}%"], "x": "width", "align": "left", "fontSize": 11}
        return [
            {"name": f"target_{self._key}", "mark": {"type": "rule", "color": INK, "strokeDash": [2, 3]}, **shared},
            {"name": f"label_{self._key}", "mark": label | {"dx": 12, "dy": -6, "color": FAINT}, **shared},
        ]

    def region(self, name: str, rows: Sequence[Sequence[float]]) -> Spec:
        """Return a grey band, from an x with its lowest and highest y in each row."""
        values = [{"x": x, "y": low, "high": high, "colour": FAINT} for x, low, high in rows]
        layer = self._layer(name, {"type": "area", "opacity": 0.15}, [self._drawable], y2={"field": "high"})
        return layer | {"data": {"values": values}}

    def _layer(self, name: str, mark: Spec, transform: list[Spec], **channels: Spec) -> Spec:
        return {
            "name": f"{name}_{self._key}",
            "transform": transform,
            "mark": {"clip": True} | mark,
            "encoding": {"x": self._x, "y": self._y, "color": self._colour, **channels},
        }

    def _spread(self) -> list[Spec]:
        return [self._near("high", "datum.y + datum.sd"), self._near("y", "datum.y - datum.sd")]

    def _near(self, name: str, value: str) -> Spec:
        """Renderers drop a whole line if a point of it lies 1e29 pixels away."""
        key = self._key
        far = f"100 * span({key}_y)"
        return _calculate(
            name, f"clamp({value}, {key}_log[1] ? {key}_y[0] / 10 : {key}_y[0] - {far}, {key}_y[1] + {far})"
        )

    def _share(self, axis: str, value: str) -> str:
        """Return an expression for how far along the axis `value` lies, from 0 to 1."""
        ends = f"{self._key}_{axis}"
        if axis == "x" and (constant := self._x["scale"].get("constant")):
            return f"log(1 + {value} / {constant}) / log(1 + {ends}[1] / {constant})"
        on_a_log_scale = f"log({value} / {ends}[0]) / log({ends}[1] / {ends}[0])"
        return f"({self._key}_log[{'xy'.index(axis)}] ? {on_a_log_scale} : ({value} - {ends}[0]) / span({ends}))"


def _key(name: str) -> str:
    return f"c{checksum_of(name)}"


def _calculate(name: str, expression: str) -> Spec:
    return {"calculate": expression, "as": name}


def _channel(name: str, parameter: str, axis: Axis) -> Spec:
    scale: Spec = {"type": axis.scale, "domain": {"expr": parameter}, "nice": False, "padding": _PADDING}
    labels = f"datum.label && format(datum.value, {_NUMBER_FORMAT})"
    look = {"title": axis.title, "tickCount": 5, "labelOverlap": "greedy", "labelSeparation": 4, "labelFlush": False}
    look |= {"labelExpr": labels, "grid": name == "y", "domain": name == "x", "ticks": name == "x"}
    if axis.ticks:
        look |= {"values": list(axis.ticks), "tickCount": 100, "format": "~g"}
    if axis.scale == "symlog":
        scale["constant"] = min(tick for tick in axis.ticks if tick > 0) / 5
    return {"field": name, "type": "quantitative", "scale": scale, "axis": look, "stack": None}


def category(field: str, **axis: Any) -> Spec:
    """Return the channel of a field whose values come from `listed`."""
    look = {"labelExpr": LISTED_TEXT, "domain": False, **axis}
    return {"field": field, "type": "ordinal", "axis": look}


def listed(place: int, text: str) -> str:
    """Return a category that sorts by `place`, and differs from others that have the same text."""
    return f"{place:05}{text}"
