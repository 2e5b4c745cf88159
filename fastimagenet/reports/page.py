"""A report as one HTML page that needs no other file."""

import re
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from fastimagenet import __version__
from fastimagenet.errors import printable
from fastimagenet.reports import charts, formatting
from fastimagenet.reports.report import RunReport
from fastimagenet.reports.settings import compared_settings
from fastimagenet.runs.metrics import Target
from fastimagenet.utils.files import write_result


def write_page(reports: Sequence[RunReport], target: Target, path: Path) -> None:
    template = Path(__file__).with_name("page.html").read_text("utf-8")
    with charts.styled():
        page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).render(
            reports=reports,
            target=target,
            phased=[index for index, run in enumerate(reports) if run.phases],
            settings=compared_settings(reports),
            notes=dict.fromkeys(printable(note) for run in reports for note in run.notes),
            version=__version__,
            charts=charts,
            formatting=formatting,
            inline_svg=_inline_svg,
            printable=printable,
        )
    write_result(path, page)


def _inline_svg(chart: charts.Chart) -> Markup:
    """Return the chart as SVG. It needs no escaping, since the user's text is only in the page's titles and legend."""
    figure = Figure(figsize=(4.9, 3.1))
    chart.draw(figure.add_axes((0.125, 0.15, 0.86, 0.78)))
    svg = charts.render_figure(figure, "svg").decode()
    svg = re.sub(r"<(metadata|style)\b.*?</\1>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    # Ids would repeat from chart to chart. As classes they let the page hide a run in all charts at once.
    return Markup(svg.replace('<g id="', '<g class="'))
