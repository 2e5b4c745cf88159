"""A report's charts as one picture."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from fastimagenet.reports.charts import INK, PART_COLOURS, Chart, charts_of, colour, dashes, style_axes
from fastimagenet.reports.figures import save_figure
from fastimagenet.reports.formatting import PART_NAMES
from fastimagenet.reports.phases import RUN_PARTS, shares
from fastimagenet.reports.result import Result
from fastimagenet.runs.target import Target


def write_plot(results: Sequence[Result], target: Target, path: Path) -> None:
    with matplotlib.style.context(["default", {"text.parse_math": False}]):  # a name may have $ in it
        save_figure(_figure(results, target), path)


def _figure(results: Sequence[Result], target: Target) -> Figure:
    shaded = [index for index, result in enumerate(results) if result.phases][:1]
    charts = charts_of(results, target, shaded)
    if timed := [result for result in results if result.seconds]:
        charts.append(Chart("Where the time went", partial(_time_split, timed)))
    rows = max(math.ceil(len(charts) / 2), 1)
    figure = Figure(figsize=(11, 3.2 * rows + 0.25 * len(results) + 0.2), layout="constrained")
    for place, chart in enumerate(charts, 1):
        axes = figure.add_subplot(rows, 2, place)
        axes.set_title(chart.title, loc="left", color=INK, fontweight="bold", fontsize=11, pad=18)
        chart.draw(axes)
    if not charts:
        figure.text(0.5, 0.5, "Nothing has been logged yet.", ha="center")
    handles = [Line2D([], [], color=colour(index), linestyle=dashes(index)) for index in range(len(results))]
    # The labels go in afterwards, since a legend drops those that begin with an underscore.
    legend = figure.legend(handles, ["run"] * len(results), loc="outside upper left", frameon=False)
    for index, (text, result) in enumerate(zip(legend.get_texts(), results, strict=True)):
        text.set_text(_shortened(result.label, 100) + ", phases shaded" * (index in shaded))
    return figure


def _time_split(results: Sequence[Result], axes: Axes) -> None:
    splits, starts = [shares(result.seconds or {}) for result in results], [0.0] * len(results)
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
