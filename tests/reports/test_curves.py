"""The numbers that the charts draw."""

import random

import numpy as np
import pytest
from made_curves import make_curves
from made_sweeps import make_seeds

from fastimagenet.reports.charts import score_charts, training_charts
from fastimagenet.reports.curves import Point, colour, downsampled, lines_of, mean_of
from fastimagenet.reports.report import read_results
from fastimagenet.reports.setting_charts import setting_charts
from fastimagenet.reports.settings import settings_of
from fastimagenet.reports.vega import fitted_ranges


def grouped(folder):
    settings = settings_of(read_results(folder))
    return settings, lines_of(settings)


@pytest.mark.parametrize("seed", range(5))
def test_a_band_is_numpys_mean_and_deviation_where_all_seeds_have_a_point(seed):
    draw = random.Random(seed)
    seeds = [[Point(draw.random(), draw.gauss(70, 9)) for _ in range(draw.randint(1, 9))] for _ in range(2 + seed)]
    shared = np.array([points[: min(map(len, seeds))] for points in seeds])
    expected = np.stack([shared[..., 0].mean(0), shared[..., 1].mean(0), shared[..., 1].std(0, ddof=1)], 1)
    assert np.array(mean_of([dict(enumerate(points)) for points in seeds])) == pytest.approx(expected)


@pytest.mark.parametrize("count", [100, 101, 199, 1000, 12_345])
def test_fewer_points_stay_on_the_curve_and_end_where_it_does(count):
    points = downsampled([Point(x, 2 * x) for x in range(count)], 100)
    assert 50 <= len(points) <= 101 and points[-1].x == count - 1
    assert all(point.y == pytest.approx(2 * point.x) for point in points)


def test_no_two_settings_share_a_colour():
    assert len({*map(colour, range(1, 201))}) == 200


def test_only_finished_seeds_are_in_a_mean(tmp_path):
    make_seeds(tmp_path, "a", [70.0, None, 72.0])
    make_seeds(tmp_path, "again", [10.0])
    _, lines = grouped(tmp_path)
    assert [sorted(run.name for run in line.runs) for line in lines] == [
        ["a_seed-0", "a_seed-2"],
        ["a_seed-1"],
        ["again_seed-0"],
    ]
    assert [line.state for line in lines] == ["", "diverged", ""] and {line.number for line in lines} == {1}


@pytest.mark.parametrize(("hours", "unit", "end"), [(0.0025, "seconds", 9), (0.5, "minutes", 30), (3, "hours", 3)])
def test_all_charts_of_time_have_one_unit(tmp_path, hours, unit, end):
    settings, lines = grouped(make_curves(tmp_path, "run", 70, seeds=2, hours=hours))
    finals, curves = setting_charts(settings, lines)[0], score_charts(lines, None)[0]
    assert (finals.axes[0].title, curves.axes[0].title, curves.name) == (unit, unit, "top1-hours")
    ends = finals.traces[-1].x[-1], curves.traces[0].x[-1], curves.phases[-1]["end"]
    assert ends == pytest.approx([end] * 3)


def test_a_loss_that_explodes_unnoticed_does_not_flatten_the_others(tmp_path):
    make_curves(tmp_path, "sound", 70)
    make_curves(tmp_path, "wild", 20, {"lr": 9.0}, stop=900, diverges=True)
    (tmp_path / "wild_seed-0/diverged.json").unlink()
    loss = training_charts(grouped(tmp_path)[1])[0]
    assert max(y for trace in loss.traces for y in trace.y) == 7e29
    assert fitted_ranges(loss.traces, *loss.axes)[1][1] < 150


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ((0.001, 0.003, 0.01, 0.03), "log"),
        ((0.1, 0.2, 0.4), "log"),
        ((0.0, 1e-5, 1e-4, 1e-3), "symlog"),
        ((0.1, 0.2, 0.3, 0.4, 0.5), "linear"),
        ((0.0, 0.1, 0.4, 0.7), "linear"),
        ((0.0, 0.2), "linear"),
    ],
)
def test_a_keys_scale_follows_its_values(tmp_path, values, scale):
    for value in values:
        make_seeds(tmp_path, f"run-{value}", [70.0 + value], {"weight_decay": value})
    across = setting_charts(*grouped(tmp_path))[0].axes[0]
    assert (across.title, across.scale, across.ticks) == ("weight_decay", scale, list(values))
