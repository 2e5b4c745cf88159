"""A report's charts, or a recipe's schedule, as one picture."""

import logging
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

from fastimagenet.errors import UserError, one_line, some_of
from fastimagenet.recipe import Epoch
from fastimagenet.reports.charts import notes_on, score_charts, time_charts, training_charts
from fastimagenet.reports.curves import Line, colour, lines_of
from fastimagenet.reports.formatting import format_spread, usual_sentence
from fastimagenet.reports.report import RunReport
from fastimagenet.reports.setting_charts import setting_charts
from fastimagenet.reports.settings import Spread, settings_of
from fastimagenet.reports.vega import CONFIG, DASHES, FAINT, FONT, LISTED_TEXT, WIDTH, Chart, Spec, converter, listed
from fastimagenet.runs.metrics import Target
from fastimagenet.utils.files import write_result

log = logging.getLogger(__name__)

# So the text of a PDF is 8 points high, and one chart is as wide as one of a paper's two columns.
_POINTS_A_PIXEL = 2 / 3
_PNG_SCALE = 2
_LETTERS_A_COLUMN = 54
_RATE_POINTS = 2000


def write_plot(
    reports: Sequence[RunReport], target: Target | None, path: Path, in_detail: bool = True, names: Sequence[str] = ()
) -> None:
    """Draw the charts of these `names`, or else all. Without `in_detail`, as for a sweep, only the main score's."""
    settings = settings_of(reports)
    lines = lines_of(settings)
    scores = score_charts(lines, target)
    charts = setting_charts(settings, lines)
    if in_detail or names or not (charts and scores):
        charts += [*scores, *training_charts(lines), *time_charts(lines)]
    else:
        # A table may have only the second measure.
        own = (next((key for key, *_ in run.measures if run.best(key) is not None), None) for run in reports)
        wanted = {*own, target and target.metric, "published"}
        charts += [chart for chart in scores if chart.name.partition("-")[0] in wanted]
    if names:
        by_name = {chart.name: chart for chart in charts}
        if unknown := [name for name in names if name not in by_name]:
            raise UserError(f"These runs have no chart {unknown[0]!r}. Give --chart one of: {', '.join(by_name)}.")
        charts = [by_name[name] for name in dict.fromkeys(names)]
    columns = max(min(len(charts), 2), 1)
    notes = [*notes_on(lines), usual_sentence(settings)] if charts else ["Nothing has been logged yet."]
    if len(lines) > 1 and (phases := [phase for chart in charts for phase in chart.phases]):
        notes.append(f"The image sizes are those of #{lines[phases[0]['line']].number}.")
    spec: Spec = {
        "vconcat": [],
        "spacing": 18,
        "datasets": {},
        "params": [],
        "resolve": {"scale": {"color": "independent", "strokeDash": "independent"}},
    }
    for chart in charts:
        datasets, parameters = chart.for_a_picture()
        spec["datasets"] |= datasets
        spec["params"] += parameters
    if charts:
        grid = {"concat": [*map(_titled, charts)], "columns": columns, "spacing": 22}
        spec["vconcat"].append(grid | {"resolve": {"scale": {"color": "independent", "fill": "independent"}}})
    spec["vconcat"].append(_legend(lines, columns))
    if text := textwrap.wrap(" ".join(filter(None, notes)), _LETTERS_A_COLUMN * columns + 6):
        mark = {"type": "text", "text": text, "align": "left", "color": FAINT, "fontSize": 11}
        spec["vconcat"].append({"width": 1, "height": 1, "data": {"values": [{}]}, "mark": mark})
    _write(spec, path)


def write_schedule_plot(epochs: Sequence[Epoch], title: str, path: Path) -> None:
    def held(values: list[int]) -> list[tuple[float, float]]:
        return [(number + end, value) for number, value in enumerate(values) for end in (0, 1)]

    curves = {
        "size in pixels": held([epoch.phase.size for epoch in epochs]),
        "global batch": held([epoch.global_batch for epoch in epochs]),
        "learning rate": _rates(epochs),
    }
    across = {"field": "x", "type": "quantitative", "title": "epochs", "scale": {"domain": [0, len(epochs)]}}
    panels = [
        {
            "width": 2 * WIDTH,
            "height": 120,
            "data": {"values": [{"x": x, "y": y} for x, y in points]},
            "mark": {"type": "line", "color": colour(1), "order": False},
            "encoding": {
                "x": across | {"axis": {"tickMinStep": 1, "grid": False, "ticks": True}},
                "y": {"field": "y", "type": "quantitative", "title": name, "axis": {"tickCount": 4, "minExtent": 45}},
            },
        }
        for name, points in curves.items()
    ]
    _write({"title": one_line(title), "vconcat": panels}, path)


def _rates(epochs: Sequence[Epoch]) -> list[tuple[float, float]]:
    each = max(_RATE_POINTS // len(epochs), 2)
    return [
        (epoch.number + (step + 1) / epoch.steps, epoch.rate(step))
        for epoch in epochs
        for step in sorted({place * (epoch.steps - 1) // (each - 1) for place in range(each)})
    ]


def _titled(chart: Chart) -> Spec:
    title = {"text": textwrap.wrap(chart.title, 44), "offset": 6}
    return chart.spec | {"title": title | ({"subtitle": textwrap.wrap(chart.note, 56)} if chart.note else {})}


def _legend(lines: Sequence[Line], columns: int) -> Spec:
    """Return a chart of nothing, for the sake of its legend."""
    labels = []
    for line in lines:
        main = line.runs[0].measures.main
        spread = Spread.of([score for run in line.runs if (score := run.final(main.key)) is not None])
        result = f": {format_spread(spread)}% {main.name}" if spread else ""
        labels.append(f"#{line.number} " * (len(lines) > 1) + line.label + result)
    wrapped = (textwrap.fill(label, _LETTERS_A_COLUMN * columns - 6, break_on_hyphens=False) for label in labels)
    legend = {"title": None, "orient": "bottom", "direction": "vertical", "offset": 0, "symbolSize": 400}
    legend |= {"labelExpr": LISTED_TEXT, "labelLimit": 0, "symbolLimit": 0}
    legend |= {"columns": columns if max(map(len, labels)) <= _LETTERS_A_COLUMN - 6 else 1, "columnPadding": 40}
    entry = {"field": "entry", "type": "nominal", "legend": legend}
    return {
        "width": 1,
        "height": 1,
        "data": {"values": [{"entry": listed(*each)} for each in enumerate(wrapped)]},
        "mark": "line",
        "encoding": {
            "color": entry | {"scale": {"range": [line.colour for line in lines]}},
            "strokeDash": entry | {"scale": {"range": [DASHES if line.state else [1, 0] for line in lines]}},
        },
    }


def _write(spec: Spec, path: Path) -> None:
    convert = converter()
    svg = convert.vegalite_to_svg(spec | {"config": CONFIG, "padding": 8}, allowed_base_urls=[])
    form = path.suffix.lower()
    if form != ".svg" and (lacking := _letters_without_a_font(svg)):
        log.warning("No installed font has %s, so %s shows boxes. An SVG keeps them.", some_of(lacking), path.name)
    if form == ".pdf":
        size = re.compile(r'(?<=\s)(width|height)="([\d.]+)"')
        scaled = size.sub(lambda found: f'{found[1]}="{float(found[2]) * _POINTS_A_PIXEL}"', svg, count=2)
        write_result(path, convert.svg_to_pdf(scaled))
    else:
        write_result(path, convert.svg_to_png(svg, _PNG_SCALE) if form == ".png" else svg)


def _letters_without_a_font(svg: str) -> list[str]:
    """The converter says nothing of those, but draws them as it does a code that Unicode has not assigned."""

    def drawn(letter: str) -> bytes:
        text = f'<text y="16" font-family="{FONT}">{letter}</text>'
        return converter().svg_to_png(f'<svg xmlns="http://www.w3.org/2000/svg" width="20" height="20">{text}</svg>')

    return [letter for letter in sorted(set(svg)) if not letter.isascii() and drawn(letter) == drawn("\u0378")]
