"""A report as one HTML page that needs no other file."""

import base64
import functools
import gzip
import json
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from fastimagenet import __version__
from fastimagenet.errors import printable
from fastimagenet.reports import formatting
from fastimagenet.reports.charts import notes_on, score_charts, time_charts, training_charts
from fastimagenet.reports.curves import colour, lines_of
from fastimagenet.reports.report import RunReport
from fastimagenet.reports.setting_charts import setting_charts
from fastimagenet.reports.settings import are_compared, settings_of
from fastimagenet.reports.vega import CONFIG, HEIGHT, Chart, Spec, converter
from fastimagenet.runs.metrics import Target
from fastimagenet.utils.files import write_result

_HERE = Path(__file__).parent


def write_page(reports: Sequence[RunReport], target: Target | None, path: Path) -> None:
    settings = settings_of(reports)
    lines = lines_of(settings)
    charts = [*setting_charts(settings, lines), *score_charts(lines, target), *training_charts(lines)]
    charts += time_charts(lines)
    # A setting's runs stay together, and in the order in which they were given.
    numbers = {id(run): line.number for line in lines for run in line.runs}
    runs = sorted(reports, key=lambda run: numbers[id(run)])
    data = {
        "config": CONFIG,
        "charts": [*map(_for_the_script, charts)],
        "epochs": [formatting.epoch_table(run) for run in runs],
    }
    template = (_HERE / "page.html").read_text("utf-8")
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).render(
        runs=runs,
        numbers=[numbers[id(run)] for run in runs],
        target=target,
        settings=settings if are_compared(reports) else [],
        lines=lines,
        charts=charts,
        chart_notes=list(notes_on(lines)),
        notes=dict.fromkeys(printable(note) for run in reports for note in run.notes),
        version=__version__,
        height=HEIGHT,
        colour=colour,
        formatting=formatting,
        printable=printable,
        # Compressed, a large sweep's page is a third of the size, and no name in its data can end the script.
        data=base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)).decode(),
        library=Markup(_library()),
        licences=(_HERE / "licences.txt").read_text("utf-8"),
        script=Markup((_HERE / "page.js").read_text("utf-8")),
    )
    write_result(path, page)


@functools.cache
def _library() -> str:
    return converter().javascript_bundle("window.vegaEmbed = vegaEmbed;")


def _for_the_script(chart: Chart) -> Spec:
    return {
        "key": chart.key,
        "spec": chart.spec,
        "axes": chart.axes and [axis._asdict() for axis in chart.axes],
        "traces": [vars(trace) for trace in chart.traces],
        "phases": chart.phases,
        "hasTarget": chart.has_target,
        "isOfSettings": chart.is_of_settings,
    }
