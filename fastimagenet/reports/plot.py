"""A report's charts, or a recipe's schedule, as one picture."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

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
    styled,
    trade_off_charts,
)
from fastimagenet.reports.formatting import PART_NAMES, descriptions, format_spread, shares, shortened
from fastimagenet.reports.report import RunReport
from fastimagenet.reports.settings import Setting, compared_settings, rankings
from fastimagenet.runs.metrics import Target

_RATE_POINTS = 2000


def write_plot(reports: Sequence[RunReport], target: Target, path: Path, curves: bool = True) -> None:
    """Without `curves`, as for the many runs of a sweep, only the trade-offs are drawn, if there are any yet."""
    settings = compared_settings(reports)
    parts: list[tuple[float, Callable[[SubFigure], None]]] = [  # each with its height in inches
        (max(4.2, 0.19 * len(rivals) + 1), partial(_draw_trade_offs, chart, rivals, descriptions(settings)))
        for rivals in rankings(settings)
        for chart in trade_off_charts(rivals)
    ]
    if curves or not parts:
        shaded = [index for index, run in enumerate(reports) if run.phases][:1]
        charts = charts_of(reports, target, shaded)
        if timed := [run for run in reports if run.seconds]:
            charts.append(Chart("Where the time went", partial(_draw_time_split, timed)))
        height = 3.2 * max(math.ceil(len(charts) / 2), 1) + 0.25 * len(reports) + 0.2
        parts.append((height, partial(_draw_curves, charts, reports, shaded)))
    heights, draws = zip(*parts, strict=True)
    with styled():
        figure = Figure((11, sum(heights)), layout="constrained")
        for draw, part in zip(
            draws, figure.subfigures(len(parts), squeeze=False, height_ratios=heights).flat, strict=True
        ):
            draw(part)
        save_figure(figure, path)


def _draw_trade_offs(chart: Chart, rivals: Sequence[Setting], described: dict[Setting, str], figure: SubFigure) -> None:
    axes, key = figure.subplots(1, 2)
    _draw(axes, chart)
    key.set_axis_off()
    lines = [
        f"{each.number:>2}  {format_spread(each.spread('final_top1')):<12}  "
        + shortened(f"({each.verdict}) " * (not each.sound) + described[each], 50)
        for each in rivals
    ]
    key.text(0, 1, "\n".join(lines), va="top", family="monospace", fontsize=8.5, linespacing=1.5, in_layout=False)
    figure.supxlabel(CAPTION, color=FAINT, fontsize=9)


def _draw_curves(charts: Sequence[Chart], reports: Sequence[RunReport], shaded: list[int], figure: SubFigure) -> None:
    for place, chart in enumerate(charts, 1):
        _draw(figure.add_subplot(math.ceil(len(charts) / 2), 2, place), chart)
    if not charts:
        figure.text(0.5, 0.5, "Nothing has been logged yet.", ha="center")
    handles = [Line2D([], [], color=colour(index), linestyle=dashes(index)) for index in range(len(reports))]
    # The labels go in afterwards, since a legend drops those that begin with an underscore.
    legend = figure.legend(handles, ["run"] * len(reports), loc="outside upper left", frameon=False)
    for index, text in enumerate(legend.get_texts()):
        text.set_text(shortened(reports[index].label, 100) + ", phases shaded" * (index in shaded))


def _draw(axes: Axes, chart: Chart) -> None:
    axes.set_title(chart.title, loc="left", color=INK, fontweight="bold", fontsize=11, pad=18)
    chart.draw(axes)


def _draw_time_split(reports: Sequence[RunReport], axes: Axes) -> None:
    starts = np.zeros(len(reports))
    for part, name in PART_NAMES.items():
        widths = [shares(run.seconds)[part] for run in reports]
        axes.barh(range(len(reports)), widths, 0.6, left=starts, color=PART_COLOURS[part], label=name)
        starts = starts + widths
    axes.set_yticks(range(len(reports)), [shortened(run.label, 24) for run in reports])
    axes.set(xlim=(0, 1), ylim=(len(reports) - 0.3, -0.7))
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, frameon=False, fontsize=9)


def write_schedule_plot(epochs: Sequence[Epoch], title: str, path: Path) -> None:
    with styled():
        figure = Figure(figsize=(8, 6.5), layout="constrained")
        figure.suptitle(title, color=INK, fontweight="bold")
        size, batch, rate = panels = figure.subplots(3, sharex=True)
        size.stairs([epoch.phase.size for epoch in epochs], baseline=None, color=colour(0), linewidth=2)
        batch.stairs([epoch.global_batch for epoch in epochs], baseline=None, color=colour(0), linewidth=2)
        rate.plot(*zip(*_rates(epochs), strict=True), color=colour(0), linewidth=2)
        for axes, label in zip(panels, ("size in pixels", "global batch", "learning rate"), strict=True):
            axes.set(ylabel=label, ylim=(0, 1.1 * axes.get_ylim()[1]))
        rate.set(xlabel="epochs", xlim=(0, len(epochs)))
        rate.xaxis.set_major_locator(MaxNLocator(integer=True))
        save_figure(figure, path)


def _rates(epochs: Sequence[Epoch]) -> list[tuple[float, float]]:
    each = max(_RATE_POINTS // len(epochs), 2)
    return [
        (epoch.number + (step + 1) / epoch.steps, epoch.rate(step))
        for epoch in epochs
        for step in np.unique(np.linspace(0, epoch.steps - 1, each, dtype=int)).tolist()
    ]
