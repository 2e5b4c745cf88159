"""A report's charts, or a recipe's schedule, as one picture."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fastimagenet.recipe import Epoch
from fastimagenet.reports.charts import (
    CAPTION,
    FAINT,
    INK,
    PART_COLOURS,
    Chart,
    charts_of,
    colour,
    dashes,
    save_figure,
    style_axes,
    trade_off_charts,
)
from fastimagenet.reports.formatting import PART_NAMES, descriptions, format_spread
from fastimagenet.reports.result import RUN_PARTS, Result, shares
from fastimagenet.reports.settings import Setting, compared_settings, rankings
from fastimagenet.runs.metrics import Target


def write_plot(results: Sequence[Result], target: Target, path: Path, curves: bool = True) -> None:
    """Without `curves`, as for the many runs of a sweep, only the trade-offs are drawn, if there are any yet."""
    with matplotlib.style.context(["default", {"text.parse_math": False}]):  # a name may have $ in it
        save_figure(_figure(results, target, curves), path)


def _figure(results: Sequence[Result], target: Target, curves: bool) -> Figure:
    settings = compared_settings(results)
    panels = [(rivals, chart) for rivals in rankings(settings) for chart in trade_off_charts(rivals)]
    heights = [max(4.2, 0.19 * len(rivals) + 1) for rivals, _ in panels]
    figure = Figure(layout="constrained")
    if curves or not panels:
        charts = _curve_charts(results, target)
        heights.append(3.2 * max(math.ceil(len(charts) / 2), 1) + 0.25 * len(results) + 0.2)
    figure.set_size_inches(11, sum(heights))
    parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    described = dict(zip(settings, descriptions(settings) if settings else [], strict=True))
    for part, (rivals, chart) in zip(parts, panels, strict=False):
        _draw_trade_offs(part, chart, {each: described[each] for each in rivals})
    if len(parts) > len(panels):
        _draw_curves(parts[-1], results, charts)
    return figure


def _draw_trade_offs(figure: SubFigure, chart: Chart, described: Mapping[Setting, str]) -> None:
    axes, key = figure.subplots(1, 2)
    _draw(axes, chart)
    key.set_axis_off()
    lines = [
        f"{each.number:>2}  {format_spread(each.spread('final_top1')):<12}  "
        + _shortened(f"({each.verdict}) " * (not each.sound) + keys, 50)
        for each, keys in described.items()
    ]
    key.text(0, 1, "\n".join(lines), va="top", family="monospace", fontsize=8.5, linespacing=1.5, in_layout=False)
    figure.supxlabel(CAPTION, color=FAINT, fontsize=9)


def _draw(axes: Axes, chart: Chart) -> None:
    axes.set_title(chart.title, loc="left", color=INK, fontweight="bold", fontsize=11, pad=18)
    chart.draw(axes)


def _shaded(results: Sequence[Result]) -> list[int]:
    return [index for index, result in enumerate(results) if result.phases][:1]


def _curve_charts(results: Sequence[Result], target: Target) -> list[Chart]:
    charts = charts_of(results, target, _shaded(results))
    if timed := [result for result in results if result.seconds]:
        charts.append(Chart("Where the time went", partial(_time_split, timed)))
    return charts


def _draw_curves(figure: SubFigure, results: Sequence[Result], charts: Sequence[Chart]) -> None:
    for place, chart in enumerate(charts, 1):
        _draw(figure.add_subplot(math.ceil(len(charts) / 2), 2, place), chart)
    if not charts:
        figure.text(0.5, 0.5, "Nothing has been logged yet.", ha="center")
    handles = [Line2D([], [], color=colour(index), linestyle=dashes(index)) for index in range(len(results))]
    # The labels go in afterwards, since a legend drops those that begin with an underscore.
    legend = figure.legend(handles, ["run"] * len(results), loc="outside upper left", frameon=False)
    for index, (text, result) in enumerate(zip(legend.get_texts(), results, strict=True)):
        text.set_text(_shortened(result.label, 100) + ", phases shaded" * (index in _shaded(results)))


def _time_split(results: Sequence[Result], axes: Axes) -> None:
    splits = [shares(result.seconds or {}) for result in results]
    starts = [0.0] * len(results)
    for part in RUN_PARTS:
        widths = [split[part] for split in splits]
        axes.barh(range(len(results)), widths, 0.6, left=starts, color=PART_COLOURS[part], label=PART_NAMES[part])
        starts = [start + width for start, width in zip(starts, widths, strict=True)]
    axes.set_yticks(range(len(results)), [_shortened(result.label, 24) for result in results])
    axes.set(xlim=(0, 1), ylim=(len(results) - 0.3, -0.7))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, frameon=False, fontsize=9)
    style_axes(axes)


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


RATE_POINTS = 2000


def write_schedule_plot(epochs: Sequence[Epoch], title: str, path: Path) -> None:
    with matplotlib.style.context(["default", {"text.parse_math": False}]):  # a name may have $ in it
        figure = Figure(figsize=(8, 6.5), layout="constrained")
        figure.suptitle(title, color=INK, fontweight="bold")
        size, batch, rate = panels = figure.subplots(3, sharex=True)
        size.stairs([epoch.phase.size for epoch in epochs], baseline=None, color=colour(0), linewidth=2)
        batch.stairs([epoch.global_batch for epoch in epochs], baseline=None, color=colour(0), linewidth=2)
        rate.plot(*zip(*_rates(epochs), strict=True), color=colour(0), linewidth=2)
        for axes, label in zip(panels, ("size in pixels", "global batch", "learning rate"), strict=True):
            axes.set(ylabel=label, ylim=(0, 1.1 * axes.get_ylim()[1]))
            style_axes(axes)
        rate.set(xlabel="epochs", xlim=(0, len(epochs)))
        rate.xaxis.set_major_locator(MaxNLocator(integer=True))
        save_figure(figure, path)


def _rates(epochs: Sequence[Epoch]) -> list[tuple[float, float]]:
    each = max(RATE_POINTS // len(epochs), 2)
    return [
        (epoch.number + (step + 1) / epoch.steps, epoch.rate(step))
        for epoch in epochs
        for step in np.unique(np.linspace(0, epoch.steps - 1, each, dtype=int)).tolist()
    ]
