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
from fastimagenet.reports.vega import CONFIG, DASHES, FAINT, FONT, WIDTH, Chart, Spec, converter
from fastimagenet.runs.metrics import Target
from fastimagenet.utils.files import write_result

log = logging.getLogger(__name__)

# So the text of a PDF is 8 points high, and one chart is as wide as one of a paper's two columns.
_POINTS_A_PIXEL = 2 / 3
_PNG_SCALE = 2
_LETTERS_A_COLUMN = 54
_LINE_HEIGHT = 16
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
        "resolve": {"scale": {"color": "independent"}},
    }
    for chart in charts:
        datasets, parameters = chart.for_a_picture()
        spec["datasets"] |= datasets
        spec["params"] += parameters
    if charts:
        grid = {"concat": [*map(_titled, charts)], "columns": columns, "spacing": 22}
        spec["vconcat"].append(grid | {"resolve": {"scale": {"color": "independent", "fill": "independent"}}})
    spec["vconcat"].append(_legend(lines, " ".join(filter(None, notes)), columns))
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


def _legend(lines: Sequence[Line], notes: str, columns: int) -> Spec:
    """Long names are wrapped, since Vega's own legend would cut them."""
    labels = []
    for line in lines:
        final = [score for run in line.runs if (score := run.final(run.measures.main.key)) is not None]
        spread = Spread.of(final)
        labels.append(line.label + (f": {format_spread(spread)}% {line.runs[0].measures.main.name}" if spread else ""))
    abreast = columns if max(map(len, labels)) <= _LETTERS_A_COLUMN - 6 else 1
    letters = _LETTERS_A_COLUMN * columns
    depth = -(-len(lines) // abreast)
    rows: list[Spec] = []
    heights = [0] * abreast
    for line, label in zip(lines, labels, strict=True):
        column = line.index // depth
        text = textwrap.wrap(label, letters - 6, break_on_hyphens=False)
        row = {"x": column * (WIDTH + 70), "y": heights[column], "text": text, "colour": line.colour}
        rows.append(row | {"number": line.number if len(lines) > 1 else "", "dashes": DASHES if line.state else [1, 0]})
        heights[column] += _LINE_HEIGHT * len(text)

    place = {axis: {"field": axis, "type": "quantitative", "scale": None} for axis in "xy"}
    tinted = place | {"color": {"field": "colour", "type": "nominal", "scale": None}}
    words = {"type": "text", "align": "left", "lineHeight": _LINE_HEIGHT, "text": {"expr": "datum.text"}}
    swatch = {"type": "rule", "x2Offset": 20, "strokeWidth": 2, "strokeDash": {"expr": "datum.dashes"}}
    number = words | {"dx": 26, "fontWeight": "bold", "text": {"expr": "datum.number"}}
    indent = 26 + (6 + 7 * len(str(lines[-1].number))) * (len(lines) > 1)
    remarks = [{"x": 0, "y": max(heights) + 4, "text": textwrap.wrap(notes, letters + 6)}] * bool(notes)
    return {
        "width": WIDTH,
        "height": max(heights),
        "data": {"values": rows},
        "layer": [
            {"mark": swatch, "encoding": tinted | {"x2": {"field": "x"}}},
            {"mark": number, "encoding": tinted},
            {"mark": words | {"dx": indent}, "encoding": place},
            {"mark": words | {"color": FAINT, "fontSize": 11}, "encoding": place, "data": {"values": remarks}},
        ],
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
