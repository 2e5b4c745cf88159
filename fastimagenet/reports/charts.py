"""The charts of a report, each drawn on axes that the caller provides. Importing this imports matplotlib."""

import io
import itertools
import logging
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from fastimagenet.errors import UserError, printable
from fastimagenet.reports.history import History, is_number
from fastimagenet.reports.logs import LoggedRow
from fastimagenet.reports.result import PhaseTimes, Result
from fastimagenet.reports.scalars import added_terms
from fastimagenet.reports.settings import Setting, best_trade_offs, rankings
from fastimagenet.runs.metrics import Target
from fastimagenet.utils.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)


# These suit the common kinds of colour blindness. Further runs get dashed lines.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#444444")
Dashes = Literal["solid", "dashed", "dotted", "dashdot"]
_DASHES: tuple[Dashes, ...] = ("solid", "dashed", "dotted", "dashdot")
PART_COLOURS = {
    "start": "#9aa5b1",
    "data": "#d1495b",
    "compute": "#3d6a8f",
    "validate": "#edae49",
    "save": "#66a182",
    "other": "#d3d8de",
}
INK, FAINT, RULE = "#1f2933", "#5f6b7a", "#d9dee4"
_MAX_POINTS = 600
_MAX_DOTS = 24
_MAX_TERMS = 8
LOG_SCALE_RATIO = 20  # of the longest run's hours to the shortest's, above which hours get a log scale

XAxis = Literal["hours", "epochs"]
_X_AXES: tuple[XAxis, ...] = ("hours", "epochs")
Curve = list[tuple[float, float]]  # epochs done, and a value


class Chart(NamedTuple):
    title: str
    draw: Callable[[Axes], None]


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def dashes(index: int) -> Dashes:
    return _DASHES[index // len(_COLOURS) % len(_DASHES)]


def charts_of(results: Sequence[Result], target: Target, shaded: Sequence[int]) -> list[Chart]:
    """Return the charts that some run has data for. `shaded` has the indices of the runs whose phases are drawn."""
    charts = []
    metrics = sorted(("top1", "top5"), key=lambda metric: metric != target.metric)
    for metric, x_axis in itertools.product(metrics, _X_AXES):
        if any(_accuracy_points(result, metric, x_axis) for result in results):
            draw = partial(_draw_accuracy, results, target, shaded, metric, x_axis)
            charts.append(Chart(f"Top-{metric[-1]} accuracy against {x_axis}", draw))
    for title, curves in _metric_curves(results):
        if any(curves):
            charts.append(Chart(title, partial(_draw_curves, results, shaded, curves)))
    return charts


def _metric_curves(results: Sequence[Result]) -> Iterator[tuple[str, list[Curve]]]:
    """Yield the title of each chart other than top-1 and top-5, with a curve for each run."""

    def training(key: str) -> list[Curve]:
        return [_training_curve(result.history, key) if result.history else [] for result in results]

    def validation(key: str) -> list[Curve]:
        return [[(epoch + 1, value) for epoch, value in result.by_epoch(key).items()] for result in results]

    yield "Mean per-class accuracy, %", validation("mean_per_class")
    yield "Learning rate", training("lr")
    yield "Training loss", training("loss")
    yield "Validation loss", validation("val_loss")
    yield "Gradient norm", training("gradient_norm")
    yield "Throughput, images/s", training("images_per_second")
    for kind, prefix, curves in (("steps", "Training", training), ("epoch", "Each epoch", validation)):
        records = (record for result in results if result.history for record in result.history.of_kind(kind))
        names = dict.fromkeys(name for record in records for name in added_terms(record) if name in record)
        for name in list(names)[:_MAX_TERMS]:
            yield f"{prefix}: {' '.join(printable(name).split())[:50]}", curves(name)


def style_axes(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(RULE)
    axes.tick_params(which="both", colors=FAINT, length=0, pad=5)
    axes.xaxis.label.set_color(FAINT)
    axes.yaxis.label.set_color(FAINT)
    axes.set_axisbelow(True)


def _accuracy_points(result: Result, metric: str, x_axis: XAxis) -> dict[LoggedRow, tuple[float, float]]:
    return {
        row: (place, score)
        for row in result.rows
        if (place := row.hours if x_axis == "hours" else result.epochs_done_at(row)) is not None
        and (score := getattr(row, metric)) is not None
    }


def _draw_accuracy(
    results: Sequence[Result], target: Target, shaded: Sequence[int], metric: str, x_axis: XAxis, axes: Axes
) -> None:
    for index, result in enumerate(results):
        points = _accuracy_points(result, metric, x_axis)
        _line(axes, index, list(points.values()))
        if metric == target.metric and (reached := result.first_to_reach(target)) and reached in points:
            ring: dict[str, Any] = {"marker": "o", "markersize": 7, "markerfacecolor": "white", "markeredgewidth": 1.8}
            axes.plot(*points[reached], color=colour(index), gid=f"run-{index}", zorder=4, **ring)
    if metric == target.metric:
        axes.axhline(target.percent, color=INK, linewidth=0.9, linestyle=(0, (4, 3)), gid="target")
        label = f"target {target.percent:g}%"
        place = (0, target.percent)
        text = axes.annotate(label, place, (4, 4), axes.get_yaxis_transform(), "offset points", fontsize=9, zorder=5)
        text.set_bbox({"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 1})  # a fast curve passes behind it
    highest = max(axes.dataLim.y1, target.percent if metric == target.metric else 1)
    axes.set_ylim(0, min(1.1 * highest, 104))
    axes.set_ylabel(f"top-{metric[-1]}, %" + results[0].marks * (len({result.marks for result in results}) == 1))
    _finish_axes(axes, results, shaded, x_axis)


def _draw_curves(results: Sequence[Result], shaded: Sequence[int], curves: Sequence[Curve], axes: Axes) -> None:
    for index, points in enumerate(curves):
        _line(axes, index, _downsampled(points))
    low, high = 1.08 * min(axes.dataLim.y0, 0), 1.08 * max(axes.dataLim.y1, 0)  # a user's loss may be negative
    axes.set_ylim(low, high if high > low else 1)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))
    _finish_axes(axes, results, shaded, "epochs")


def _line(axes: Axes, index: int, points: Curve) -> None:
    if points:
        axes.plot(
            *zip(*points, strict=True),
            color=colour(index),
            linestyle=dashes(index),
            linewidth=1.6,
            marker="o" if len(points) <= _MAX_DOTS else "",
            markersize=3,
            gid=f"run-{index}",
        )


def _training_curve(history: History, key: str) -> Curve:
    """Return `key` against epochs done, assuming that an unfinished epoch has as many images as the one before."""
    epochs = history.of_kind("epoch")
    steps = history.of_kind("steps")
    lengths = {record["epoch"]: record["step"] for record in epochs}
    if steps and (last := steps[-1])["epoch"] not in lengths:
        lengths[last["epoch"]] = last["step"]
        if epochs and (done := last["images_seen"] - epochs[-1]["images_seen"]) > 0:
            whole = epochs[-1]["images_seen"] - (epochs[-2]["images_seen"] if len(epochs) > 1 else 0)
            lengths[last["epoch"]] *= max(whole / done, 1)
    return [
        (record["epoch"] + record["step"] / lengths[record["epoch"]], record[key])
        for record in steps or epochs
        if is_number(record.get(key)) and lengths.get(record["epoch"])
    ]


def _downsampled(points: Curve) -> Curve:
    width = max(math.ceil(len(points) / _MAX_POINTS), 1)
    groups = (zip(*points[start : start + width], strict=True) for start in range(0, len(points), width))
    return [(statistics.fmean(places), statistics.fmean(values)) for places, values in groups]


def _finish_axes(axes: Axes, results: Sequence[Result], shaded: Sequence[int], x_axis: XAxis) -> None:
    style_axes(axes)
    axes.grid(axis="y", color=RULE, linewidth=0.6)
    lengths = [hours for result in results if result.rows and (hours := result.rows[-1].hours)]
    if x_axis == "hours" and lengths and max(lengths) > LOG_SCALE_RATIO * min(lengths):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel("hours (log scale)")
        axes.set_xlim(axes.get_xlim())
    else:
        axes.set_xlim(0, 1.03 * axes.dataLim.x1 if axes.dataLim.x1 > 0 else 1)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=x_axis == "epochs", steps=[1, 2, 5, 10]))
        axes.set_xlabel("hours" if x_axis == "hours" else "epochs done")
    for index in shaded:
        _shade_phases(axes, index, results[index].phases, x_axis)


def _shade_phases(axes: Axes, index: int, phases: Sequence[PhaseTimes], x_axis: XAxis) -> None:
    """Tint alternate phases, and write their image sizes above them where there is room."""
    left, right = axes.get_xlim()
    gid = f"phases-{index}"

    def span(phase: PhaseTimes) -> tuple[float, float]:
        start, end = phase.hours if x_axis == "hours" else (phase.epochs[0], phase.epochs[1] + 1)
        return min(max(start, left), right), min(max(end, left), right)

    def along(place: float) -> float:
        return float((axes.transData + axes.transAxes.inverted()).transform((place, 0))[0])

    for count, phase in enumerate(phases):
        axes.axvspan(*span(phase), color=colour(index), alpha=0.12 if count % 2 else 0.04, linewidth=0, gid=gid)
    for size, group in itertools.groupby(phases, lambda phase: phase.size_label):
        same = list(group)
        start = along(span(same[0])[0])
        end = along(span(same[-1])[1])
        label = next((text for text in (f"{size} px", size) if end - start > 0.02 * len(text)), None)
        if label and same[0].sizes:
            axes.text(
                (start + end) / 2, 1.015, label, transform=axes.transAxes, ha="center", color=FAINT, fontsize=9, gid=gid
            )


def figure_format(path: Path) -> str:
    if (suffix := path.suffix.lower()) not in (".png", ".svg"):
        raise UserError(f"A plot is written as PNG or SVG, and {path} is neither. End its name with .png or .svg.")
    return suffix[1:]


def render_figure(figure: "Figure", form: str) -> bytes:
    import matplotlib

    content = io.BytesIO()
    # Text stays text in an SVG, and equal figures give equal files.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastimagenet"}),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.filterwarnings("always", message="Glyph")
        figure.savefig(content, format=form, dpi=150, metadata={"Date": None} if form == "svg" else None)
    if form == "png" and any("Glyph" in str(each.message) for each in caught):
        log.warning("The plot's font lacks some letters of a name, and draws boxes. An SVG keeps them.")
    return content.getvalue()


def save_figure(figure: "Figure", path: Path) -> None:
    content = render_figure(figure, figure_format(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


CAPTION = (
    "A numbered point is a setting's mean, its bar the standard deviation, and a faint dot one seed. "
    "The line joins the best trade-offs."
)


def trade_off_charts(settings: Sequence[Setting]) -> list[Chart]:
    """Return a chart for each set of images that two or more finished runs were scored on."""
    return [
        Chart("Final top-1 against time", partial(_draw, [each for each in rivals if each.counted]))
        for rivals in rankings(settings)
        if sum(len(each.counted) for each in rivals) > 1
    ]


def _draw(settings: Sequence[Setting], axes: Axes) -> None:
    hours = [value for setting in settings for value in setting.values("hours")]
    unit, scale = ("hours", 1) if max(hours) > 2 else ("minutes", 60) if max(hours) > 0.05 else ("seconds", 3600)
    front = best_trade_offs(settings)
    times = [scale * each.mean("hours") for each in front]
    scores = [each.mean() for each in front]
    axes.plot(times, scores, color=colour(0), linewidth=1.6, gid="best-trade-offs")
    for setting in settings:
        tint = colour(0) if setting in front else FAINT
        spread = setting.spread("final_top1")
        place = scale * setting.mean("hours"), setting.mean()
        seeds = [scale * value for value in setting.values("hours")], setting.values("final_top1")
        axes.plot(*seeds, "o", color=tint, alpha=0.3, markersize=3, markeredgewidth=0)
        marker = "x" if setting.diverged else "o"
        axes.errorbar(*place, yerr=spread and spread.sd, color=tint, marker=marker, markersize=5, linewidth=1)
        # Nothing lies above and to the left of a best trade-off.
        offset, side = ((-5, 3), "right") if setting in front else ((6, -6), "left")
        axes.annotate(str(setting.number), place, offset, textcoords="offset points", ha=side, color=INK, fontsize=9)
    style_axes(axes)
    axes.grid(color=RULE, linewidth=0.6)
    if logarithmic := max(hours) > LOG_SCALE_RATIO * min(hours) > 0:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(0, 1.08 * scale * max(hours) or 1)
    axes.margins(y=0.1)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set_xlabel(unit + " (log scale)" * logarithmic)
    axes.set_ylabel("final top-1, %" + " (held-out)" * settings[0].runs[0].held_out)
