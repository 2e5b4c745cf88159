"""What the charts draw: runs grouped into lines, each with its number and colour, and the points of their curves."""

import colorsys
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fastimagenet.reports.formatting import descriptions
from fastimagenet.reports.history import is_number
from fastimagenet.reports.report import RunReport, without_seed
from fastimagenet.reports.settings import Setting

PER_HOUR = {"hours": 1, "minutes": 60, "seconds": 3600}
# The first eight suit the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#c98a00", "#3fa0d9", "#5d3a9b", "#444444")
_GOLDEN_SHARE = 0.381966  # of a turn, which keeps each new hue far from the last few


class Point(NamedTuple):
    x: float
    y: float
    sd: float = 0.0


Curve = dict[float, Point]  # by the epochs done, by which seeds are matched


@dataclass(eq=False)
class Line:
    """An entry of the legend: the finished seeds of a setting, or one run."""

    index: int
    number: int  # its setting's
    runs: list[RunReport]
    name: str

    @property
    def colour(self) -> str:
        return colour(self.number)

    @property
    def state(self) -> str:
        return self.runs[0].state

    @property
    def label(self) -> str:
        return self.name + f" ({self.state})" * bool(self.state)


def colour(number: int) -> str:
    if number <= len(_COLOURS):
        return _COLOURS[number - 1]
    parts = colorsys.hls_to_rgb(number * _GOLDEN_SHARE % 1, 0.3 + 0.07 * (number % 3), 0.65)
    return "#" + bytes(round(255 * part) for part in parts).hex()


def lines_of(settings: Sequence[Setting]) -> list[Line]:
    """A run that diverged, is unfinished or repeats a seed stays out of its setting's mean, and has its own line."""
    found: list[tuple[int, list[RunReport], str]] = []
    for setting, keys in descriptions(settings).items():
        counted = setting.counted
        if len(counted) > 1:
            found.append((setting.number, counted, f"{keys}, {len(counted)} seeds{counted[0].marks}"))
        others = [run for run in setting.runs if all(run is not each for each in counted)]
        for run in counted * (len(counted) == 1) + others:
            # A sweep's folder names cut long values short.
            is_swept = setting.keys and without_seed(run.name) != run.name
            name = f"{keys}, seed {run.seed}{run.marks}" if is_swept else run.label
            found.append((setting.number, [run], name))
    return [Line(index, *each) for index, each in enumerate(found)]


def time_unit(lines: Sequence[Line]) -> str:
    """Return the one of `PER_HOUR` that all of a report's charts use."""
    longest = max(run.hours or 0 for line in lines for run in line.runs)
    return "hours" if longest >= 1 else "minutes" if longest >= 0.05 else "seconds"


def score_curve(run: RunReport, key: str, unit: str) -> Curve:
    """`unit` is "epochs", or one of `PER_HOUR`."""
    curve = {}
    for row in run.rows:
        done = run.epochs_done_at(row)
        x = done if unit == "epochs" else row.hours and row.hours * PER_HOUR[unit]
        if x is not None and (score := run.score(row, key)) is not None:
            curve[done] = Point(x, score)
    return curve


def validation_curve(run: RunReport, key: str) -> Curve:
    return {epoch + 1: Point(epoch + 1, value) for epoch, value in run.by_epoch(key).items()}


def training_curve(run: RunReport, key: str) -> Curve:
    records = [record for record in run.of_kind("steps") or run.of_kind("epoch") if is_number(record.get(key))]
    return {done: Point(done, record[key]) for record in records if (done := run.epochs_at(record)) is not None}


def phase_spans(line: Line, unit: str) -> list[tuple[float, float]]:
    """Return where each phase begins and ends, as the mean over the line's runs."""
    spans = []
    for seeds in zip(*(run.phases for run in line.runs), strict=False):
        ends = [each.epochs_done if unit == "epochs" else each.hours for each in seeds]
        start, end = (statistics.fmean(each) * PER_HOUR.get(unit, 1) for each in zip(*ends, strict=True))
        spans.append((start, end))
    return spans


def mean_of(curves: Sequence[Curve]) -> list[Point]:
    """Return the mean and the standard deviation where every seed has a point, so that all are of the same seeds."""
    drawn = [curve for curve in curves if curve]
    if len(drawn) < 2:
        return [point for curve in drawn for point in curve.values()]
    means = []
    for place in drawn[0]:
        if all(place in curve for curve in drawn):
            xs, ys, _ = zip(*(curve[place] for curve in drawn), strict=True)
            mean = _mean(ys)
            means.append(Point(_mean(xs), mean, math.hypot(*(y - mean for y in ys)) / math.sqrt(len(ys) - 1)))
    return means


def downsampled(points: Sequence[Point], most: int) -> Sequence[Point]:
    """Average neighbouring points, so that there are about `most`. The last stays, to show where the run got to."""
    if len(points) <= most:
        return points
    width = math.ceil(len(points) / most)
    earlier = points[:-1]
    groups = (zip(*earlier[start : start + width], strict=True) for start in range(0, len(earlier), width))
    return [*(Point(*map(_mean, group)) for group in groups), points[-1]]


def _mean(values: Sequence[float]) -> float:
    """Unlike fmean, this raises no error when a diverging loss overflows."""
    return sum(values) / len(values)
