"""A report as one HTML page that needs no other file."""

import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2
import matplotlib.style
from markupsafe import Markup
from matplotlib.figure import Figure

import fastimagenet
from fastimagenet.errors import printable
from fastimagenet.reports import charts as trade_offs
from fastimagenet.reports import formatting
from fastimagenet.reports.charts import PART_COLOURS, Chart, charts_of, colour, dashes, render_figure
from fastimagenet.reports.result import Result, shares
from fastimagenet.reports.settings import compared_settings
from fastimagenet.runs.metrics import Target
from fastimagenet.utils.files import write_atomically


def write_page(results: Sequence[Result], target: Target, path: Path) -> None:
    phased = [index for index, result in enumerate(results) if result.phases]
    settings = compared_settings(results)
    with matplotlib.style.context("default"):
        charts = [(chart.title, _inline_svg(chart)) for chart in charts_of(results, target, phased)]
        trade_off_charts = [(each.title, _inline_svg(each)) for each in trade_offs.trade_off_charts(settings)]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files("fastimagenet.reports").joinpath("page.html").read_text("utf-8"))
    page = template.render(
        results=results,
        target=target,
        charts=charts,
        phased=phased,
        settings=settings,
        settings_table=formatting,
        trade_off_charts=trade_off_charts,
        trade_off_caption=trade_offs.CAPTION,
        notes=[printable(note) for note in dict.fromkeys(note for result in results for note in result.notes)],
        version=fastimagenet.__version__,
        formatting=formatting,
        part_colours=PART_COLOURS,
        colour=colour,
        dashes=dashes,
        shares=shares,
        printable=printable,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, page)


def _inline_svg(chart: Chart) -> Markup:
    """Return the chart as SVG. It needs no escaping, since the user's text is only in the page's titles and legend."""
    figure = Figure(figsize=(4.9, 3.1))
    chart.draw(figure.add_axes((0.125, 0.15, 0.86, 0.78)))
    svg = render_figure(figure, "svg").decode()
    svg = re.sub(r"<(metadata|style)\b.*?</\1>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    # Ids would repeat from chart to chart. As classes they let the page hide a run in all charts at once.
    return Markup(svg.replace('<g id="', '<g class="'))
