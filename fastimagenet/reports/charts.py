"""Which charts a report has of its runs' curves and times."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from fastimagenet.errors import one_line
from fastimagenet.reports.curves import (
    Curve,
    Line,
    Point,
    downsampled,
    mean_of,
    phase_spans,
    score_curve,
    time_unit,
    training_curve,
    validation_curve,
)
from fastimagenet.reports.formatting import PART_NAMES, duration, shares, span
from fastimagenet.reports.published import PublishedCurve
from fastimagenet.reports.report import RunReport
from fastimagenet.reports.scalars import added_terms
from fastimagenet.reports.vega import (
    CROWD,
    FAINT,
    HEIGHT,
    WIDTH,
    Axis,
    Canvas,
    Chart,
    Spec,
    Trace,
    category,
    listed,
    rounded,
)
from fastimagenet.runs.metrics import MEASURES, Measure, Target

CurveOf = Callable[[RunReport], Curve]

_PART_COLOURS = {
    "start": "#9aa5b1",
    "data": "#d1495b",
    "compute": "#3d6a8f",
    "validate": "#edae49",
    "save": "#66a182",
    "other": "#d3d8de",
}
_EPOCHS = Axis("epochs done", from_zero=True)
_MAX_TERMS = 8
_POINTS_A_CHART = 30_000  # of a curve that is logged every few steps, shared among the runs
_POINTS_A_RUN = (100, 600)  # at least, and at most
_LOG_SCALE_RATIO = 20  # of the largest run's hours or loss to the smallest's, above which a scale is logarithmic
_WILD_RATIO = 20  # of a loss to the run's first, above which it may leave the chart


def score_charts(lines: Sequence[Line], target: Target | None) -> list[Chart]:
    """Return the charts of the measures that some run has, with the target's first."""
    measures = sorted(MEASURES.values(), key=lambda measure: not target or measure.key != target.metric)
    units = time_unit(lines), "epochs"
    charts = [_score_chart(lines, measure, unit, target) for measure in measures for unit in units]
    return [*_published_charts(lines), *(chart for chart in charts if chart.traces)]


def training_charts(lines: Sequence[Line]) -> list[Chart]:
    runs = [run for line in lines for run in line.runs]
    most = min(max(_POINTS_A_CHART // len(runs), _POINTS_A_RUN[0]), _POINTS_A_RUN[1])

    def chart(name: str, title: str, axis: Axis, curve: Callable[..., Curve], key: str, is_loss: bool = False) -> Chart:
        traces = _traces(lines, partial(curve, key=key), most)
        for trace in traces:
            if is_loss and trace.y[0] > 0:
                trace.limit = min(trace.limit, _WILD_RATIO * trace.y[0])
        if is_loss and are_far_apart([trace.y[0] for trace in traces if trace.state != "diverged"]):
            axis = axis._replace(scale="log")
        return _curve_chart(name, title, (_EPOCHS, axis), traces, _phases(lines, "epochs"))

    charts = [
        chart("loss", "Training loss", Axis("loss"), training_curve, "loss", is_loss=True),
        chart("val-loss", "Validation loss", Axis("loss"), validation_curve, "val_loss", is_loss=True),
        chart("per-class", "Mean per-class accuracy", Axis("accuracy, %"), validation_curve, "mean_per_class"),
        chart("macro-f1", "Macro F1", Axis("F1, %"), validation_curve, "macro_f1"),
        chart("lr", "Learning rate", Axis("rate", from_zero=True), training_curve, "lr"),
        chart("gradient-norm", "Gradient norm", Axis("norm"), training_curve, "gradient_norm", is_loss=True),
        chart("speed", "Throughput", Axis("images/s", from_zero=True), training_curve, "images_per_second"),
    ]
    for kind, prefix, curve in (("steps", "Training", training_curve), ("epoch", "Each epoch", validation_curve)):
        # Records that have the same keys mostly have the same terms, so the first and the last of them will do.
        records = [record for run in runs for record in run.of_kind(kind)]
        samples = [{tuple(record): record for record in order}.values() for order in (records, records[::-1])]
        terms = dict.fromkeys(key for each in itertools.chain(*samples) for key in added_terms(each) if key in each)
        for key in list(terms)[:_MAX_TERMS]:
            charts.append(chart(f"{kind}-{one_line(key)}", f"{prefix}: {one_line(key)}", Axis(""), curve, key))
    return [chart for chart in charts if chart.traces]


def time_charts(lines: Sequence[Line]) -> list[Chart]:
    """Return a chart with a bar for each setting, or for one run and each of its phases."""
    timed = [(line.number, run) for line in lines for run in line.runs if run.records]
    bars: dict[str, list[dict[str, float]]] = {}
    for number, run in timed:
        bars.setdefault(str(number) if len(lines) > 1 else "in all", []).append(run.seconds)
    if len(lines) == 1:
        for _, run in timed:
            for phase in run.phases:
                bars.setdefault(f"phase {phase.phase}", []).append(phase.seconds)
    values = []
    for place, (name, runs) in enumerate(bars.items()):
        seconds = {part: sum(each.get(part, 0) for each in runs) / len(runs) for part in PART_NAMES}
        for order, (part, share) in enumerate(shares(seconds).items()):
            tip = f"{name}: {PART_NAMES[part]} {share:.1%}, {duration(seconds[part])}"
            values.append(
                {"bar": listed(place, name), "part": PART_NAMES[part], "share": share, "order": order, "tip": tip}
            )
    scale = {"domain": list(PART_NAMES.values()), "range": [_PART_COLOURS[part] for part in PART_NAMES]}
    legend = {"title": None, "orient": "bottom", "columns": 3, "offset": 8}
    spec = {
        "width": WIDTH,
        "height": HEIGHT - 20,
        "data": {"values": values},
        "mark": {"type": "bar"},
        "encoding": {
            "x": category("bar", title=None, labelAngle=0, labelOverlap=True, labelSeparation=4),
            "y": {
                "field": "share",
                "type": "quantitative",
                "scale": {"domain": [0, 1]},
                "axis": {"title": "share of the time", "format": "%", "tickCount": 5, "domain": False},
            },
            "color": {"field": "part", "type": "nominal", "scale": scale, "legend": legend},
            "order": {"field": "order", "type": "quantitative"},
            "tooltip": {"field": "tip"},
        },
    }
    return [Chart("time", "Where the time went", spec)] * bool(values)


def notes_on(lines: Sequence[Line]) -> Iterator[str]:
    """Yield what the charts' marks mean, and what they leave out."""
    runs = [run for line in lines for run in line.runs]
    if any(len(line.runs) > 1 for line in lines):
        yield "A line of several seeds is their mean, and its band or bar one standard deviation."
        if len(lines) > CROWD:
            yield f"Bands are left out where there are more than {CROWD} lines."
    if any(line.state == "diverged" for line in lines):
        yield "A run that diverged ends in a cross, and may leave the chart."
    if any(line.state not in ("", "diverged") for line in lines):
        yield "An unfinished run ends in a triangle."
    if any(run.untimed for run in runs):
        yield "A log that has no hours is drawn against epochs only."
    for run in runs:
        if (last := run.last_within_epoch) and run.epochs_at(last) is None:
            yield (
                f"{run.label} is at step {last['step']:,} of an epoch whose length it did not record, so its "
                "training in it is not drawn."
            )


def are_far_apart(values: Sequence[float]) -> bool:
    return bool(values) and max(values) > _LOG_SCALE_RATIO * min(values) > 0


def _score_chart(lines: Sequence[Line], measure: Measure, unit: str, target: Target | None) -> Chart:
    traces = _traces(lines, partial(score_curve, key=measure.key, unit=unit))
    percent = target.percent if target and target.metric == measure.key else None
    if percent is not None:
        for trace in traces:
            trace.ring = next((point for point in zip(trace.x, trace.y, strict=True) if point[1] >= percent), None)
    across = _EPOCHS
    if unit != "epochs":
        lengths = [trace.x[-1] for trace in traces if trace.x[-1] and not trace.state]
        across = Axis(unit, "log" if are_far_apart(lengths) else "linear", from_zero=True)
    marks = {run.marks for line in lines for run in line.runs}
    up = Axis(f"{measure.name}, %" + (marks.pop() if len(marks) == 1 else ""))
    what = f"{measure.name.capitalize()} accuracy" if measure.name.startswith("top") else measure.name
    name = f"{measure.key}-{'epochs' if unit == 'epochs' else 'hours'}"
    return _curve_chart(name, f"{what} against {unit}", (across, up), traces, _phases(lines, unit), percent)


def _published_charts(lines: Sequence[Line]) -> Iterator[Chart]:
    """If the runs' bands differ, the widest is drawn."""
    tracks = [run.track for line in lines for run in line.runs if run.track]
    for curve in dict.fromkeys(track.curve for track in tracks):
        own = [track for track in tracks if track.curve is curve]
        last = max(curve.epochs[-1], *(int(each.epochs) for track in own for each in track.standings), 0)
        epochs = range(curve.first_epoch, last + 1)
        bands = [curve.band(epoch, max(track.val_every for track in own)) for epoch in epochs]
        published = Trace(line=None, label="published", colour=FAINT, x=list(curve.epochs), y=rounded(curve.best))
        traces = [published, *_traces(lines, partial(_best_so_far, curve))]
        name = f"published-{curve.recipe}"
        axes = _EPOCHS, Axis("top-1, %", from_zero=True)
        chart = _curve_chart(name, f"Best top-1 so far, beside {curve.recipe}", axes, traces, [])
        band = [(epoch, *rounded(each)) for epoch, each in zip(epochs, bands, strict=True)]
        chart.spec["layer"].insert(0, Canvas(name, *axes).region("published", band))
        chart.note = f"The grey line is {curve.caption}. A run in its band is on track."
        yield chart


def _best_so_far(curve: PublishedCurve, run: RunReport) -> Curve:
    standings = run.track.standings if run.track and run.track.curve is curve else []
    return {each.epochs: Point(each.epochs, each.best_top1) for each in standings}


def _curve_chart(
    name: str, title: str, axes: tuple[Axis, Axis], traces: list[Trace], phases: list[Spec], target: float | None = None
) -> Chart:
    canvas = Canvas(name, *axes)
    spec = canvas.spec(*canvas.phases(), *(canvas.target(target) if target else ()), *canvas.lines(), *canvas.ends())
    return Chart(name, title, spec, axes=axes, traces=traces, phases=phases, has_target=bool(target))


def _traces(lines: Sequence[Line], curve_of: CurveOf, most: int | None = None) -> list[Trace]:
    """The first lines come last, so that they are drawn on top."""
    traces = []
    for line in reversed(lines):
        curves = [curve_of(run) for run in line.runs]
        drawn = [("only", line.label, mean_of(curves))]
        if len(curves) > 1:
            drawn = [("mean", line.label, drawn[0][2])]
            drawn += [("seed", run.label, list(curve.values())) for run, curve in zip(line.runs, curves, strict=True)]
        for role, label, points in drawn:
            if points:
                x, y, sd = zip(*(downsampled(points, most) if most else points), strict=True)
                trace = Trace(
                    line=line.index,
                    label=label,
                    number=line.number if len(lines) > 1 else None,
                    colour=line.colour,
                    state=line.state,
                    role=role,
                    x=rounded(x),
                    y=rounded(y),
                    sd=rounded(sd) if role == "mean" else [],
                )
                if line.state == "diverged":
                    trace.limit = -1
                traces.append(trace)
    return traces


def _phases(lines: Sequence[Line], unit: str) -> list[Spec]:
    """Return a row for each phase of each line. Neighbours of one image size share a label."""
    rows = []
    for line in lines:
        sizes = [span(phase.first_size, phase.last_size) for phase in line.runs[0].phases]
        spans = phase_spans(line, unit)
        for count, (start, end) in enumerate(spans):
            rows.append({"line": line.index, "start": start, "end": end, "tint": count % 2 == 1, "label": ""})
        for size, group in itertools.groupby(zip(sizes, spans, strict=False), lambda each: each[0]):
            same = [ends for _, ends in group]
            if size != "-":
                rows.append(
                    {"line": line.index, "start": same[0][0], "end": same[-1][1], "tint": False, "label": f"{size} px"}
                )
    return rows
