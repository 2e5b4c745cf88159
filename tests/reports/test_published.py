"""The published curves, their bands, and what `report` says of a run beside one."""

import itertools
import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from made_runs import make_imagenet_run, make_run
from support import ROOT, rows_of

from fastimagenet.recipe import load_recipe
from fastimagenet.reports.published import Track, Verdict, published_curves
from fastimagenet.reports.report import read_results
from fastimagenet.runs.metrics import Row
from fastimagenet.runs.run_folder import record_divergence

CURVES = published_curves()
DAWN = "dawn-8-machines"
(DAWN_LOG,) = CURVES[DAWN].logs.values()
# FFCV's runs of 16, 24, 32, 56 and 88 epochs (libffcv/ffcv-imagenet, assets/agg.csv), which begin as that of 40 does.
FFCV_BEGINNINGS = [
    [6.0, 16.9, 30.8, 36.5, 38.8],
    [5.2, 17.5, 30.1, 33.1, 33.6],
    [7.7, 18.2, 28.1, 32.5, 39.7],
    [6.5, 17.0, 29.2, 38.4, 39.3],
    [8.1, 17.7, 28.4, 34.8, 11.2],
]

every_curve = pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
# DeiT III's log says nothing of its first five epochs, and has only 2% after six.
CALLED_OUT_BY = dict.fromkeys(CURVES, 5) | {"deit3-small": 6}


def verdicts(curve, epochs, scores, val_every=1):
    rows = [Row(done - 1, 0.0, score, None) for done, score in zip(epochs, scores, strict=False)]
    return {each.epochs: each.verdict for each in Track.of(curve, rows, val_every).standings}


def is_on_track(*arguments):
    return set(verdicts(*arguments).values()) == {Verdict.ON_TRACK}


@pytest.mark.parametrize(
    ("recipe", "epochs", "top1"),
    [
        ("alibaba-2020", [1, 2, 3, 4, 5], [9.3, 22.2, 24.6, 30.3, 32.1]),
        ("dawn-4-machines", [1, 2, 3, 4, 5], [5.1, 15.5, 20.0, 23.2, 27.0]),
        ("dawn-8-machines", [1, 2, 3, 4, 5], [4.2, 13.7, 17.5, 22.8, 23.9]),
        ("dawn-16-machines", [1, 2, 3, 4, 5], [4.9, 10.3, 10.8, 25.6, 29.1]),
        ("deit3-small", [6, 11, 16], [2.0, 9.3, 16.4]),
        ("ffcv-40-epochs", [1, 2, 3, 4, 5], [6.4, 8.4, 28.2, 32.0, 42.1]),
        ("mlperf-4.0", [3, 7, 11, 15], [29.3, 42.7, 47.8, 54.4]),
    ],
)
def test_a_curve_begins_as_published_and_fits_its_recipe(recipe, epochs, top1):
    curve = CURVES[recipe]
    assert list(curve.epochs[: len(epochs)]) == epochs
    assert next(iter(curve.logs.values()))[: len(top1)] == pytest.approx(top1, abs=0.06)
    assert curve.epochs[-1] <= load_recipe(recipe).epochs
    assert f"`{recipe}`" in (ROOT / "docs/reference/reports.md").read_text()


@pytest.mark.parametrize(
    ("recipe", "file"),
    [("alibaba-2020", "alibabacloud_resnet50_gn6e_1_machine_tensorflow.tsv"), (DAWN, "imagenet18-8-machines.log")],
)
def test_a_curve_has_the_numbers_of_the_original_file(shared, recipe, file):
    (log,) = CURVES[recipe].logs.values()
    assert log == pytest.approx([row.top1 for row in rows_of(shared / "results" / file)], abs=0.0051)


@every_curve
def test_every_log_is_on_track_at_every_epoch_with_and_without_itself_in_the_curve(curve):
    for name, log in curve.logs.items():
        assert is_on_track(curve, curve.epochs, log), name
        if others := {other: scores for other, scores in curve.logs.items() if other != name}:
            assert is_on_track(replace(curve, logs=others), curve.epochs, log), name


def test_any_one_of_mlperfs_logs_would_do_as_the_curve_for_all_the_others():
    curve = CURVES["mlperf-4.0"]
    for name, log in curve.logs.items():
        alone = replace(curve, logs={name: log})
        assert all(is_on_track(alone, curve.epochs, other) for other in curve.logs.values()), name


def test_runs_that_begin_alike_are_on_track_against_each_other():
    """These stand in for the repeats that a recipe with one log lacks."""
    # For 11 epochs the three have the same global batch and, within 7%, the same rates.
    for one, other in itertools.permutations([CURVES[f"dawn-{count}-machines"] for count in (4, 8, 16)], 2):
        assert is_on_track(one, range(1, 12), *other.logs.values()), (one.recipe, other.recipe)
    for log in FFCV_BEGINNINGS:
        assert is_on_track(CURVES["ffcv-40-epochs"], range(1, 6), log)


@pytest.mark.parametrize("val_every", [2, 3, 5, 10])
@pytest.mark.parametrize("curve", [each for each in CURVES.values() if each.every == 1], ids=lambda each: each.recipe)
def test_a_log_that_is_validated_less_often_stays_on_track(curve, val_every):
    (log,) = curve.logs.values()
    epochs = curve.epochs[val_every - 1 :: val_every]
    assert is_on_track(curve, epochs, log[val_every - 1 :: val_every], val_every)
    assert verdicts(curve, epochs, itertools.repeat(0.1), val_every)[val_every] == Verdict.BELOW


@every_curve
def test_chance_is_called_out_from_the_first_published_epoch_on(curve):
    said = verdicts(curve, range(1, 51), itertools.repeat(0.15))
    assert curve.first_epoch <= CALLED_OUT_BY[curve.recipe]
    assert [*said.values()] == ["too early"] * (curve.first_epoch - 1) + ["below"] * (51 - curve.first_epoch)


@every_curve
def test_half_the_accuracy_and_a_leak_are_called_out_by_the_fifth_epoch(curve):
    epochs = range(1, CALLED_OUT_BY[curve.recipe] + 1)
    scores = [curve.at(epoch) for epoch in epochs]
    assert verdicts(curve, epochs, [score / 2 for score in scores])[epochs[-1]] == Verdict.BELOW
    assert verdicts(curve, epochs, [score + 25 for score in scores])[epochs[-1]] == Verdict.ABOVE


@every_curve
def test_half_of_any_log_is_called_out_by_the_fifth_epoch_and_from_then_on(curve):
    fifth = max(epoch for epoch in curve.epochs if epoch <= CALLED_OUT_BY[curve.recipe])
    for log in curve.logs.values():
        said = verdicts(curve, curve.epochs, [score / 2 for score in log])
        assert {verdict for epochs, verdict in said.items() if epochs >= fifth} == {Verdict.BELOW}


@every_curve
@pytest.mark.parametrize(("points", "verdict"), [(-2, "below"), (-1, "on track"), (1, "on track"), (4, "above")])
def test_the_band_is_narrow_at_the_end_and_after_the_log_ends(curve, points, verdict):
    epochs = [curve.epochs[-1], load_recipe(curve.recipe).epochs]
    assert set(verdicts(curve, epochs, [curve.best[-1] + points] * 2).values()) == {verdict}


def test_a_run_that_falls_to_chance_is_called_out_at_once(cli, tmp_path):
    run = make_imagenet_run(tmp_path / "run", DAWN, [*DAWN_LOG[:9], 0.1])
    found = cli("report", run, "--json").json()[0]["published_curve"]
    assert (found["verdict"], found["epochs_below"]) == ("below", [10])
    assert "has fallen to 0.1% from 37.0%" in found["explanation"]


@every_curve
def test_a_run_is_matched_with_its_own_recipe(curve, tmp_path):
    (report,) = read_results(make_imagenet_run(tmp_path / "run", curve.recipe, []))
    assert (report.track.curve, report.track.verdict) == (curve, "too early")


@pytest.mark.parametrize(
    "keys", [{"val_every": 2}, {"stop_at": "top5=93"}, {"patience": 5}, {"grad_checkpointing": True}], ids=str
)
def test_a_key_that_leaves_training_alone_keeps_the_verdict(keys, tmp_path):
    run = make_imagenet_run(tmp_path / "run", load_recipe(DAWN, keys), {2: 13.0, 4: 22.0}, seed=7)
    assert read_results(run)[0].track.verdict == "on track"


@pytest.mark.parametrize(
    ("change", "info"),
    [
        (lambda recipe: recipe.replace(weight_decay=2e-4), {}),
        (lambda recipe: recipe.replace(**{"phase.7.lr": 0.01}), {}),
        (lambda recipe: recipe.replace(epochs=40), {}),
        (lambda recipe: recipe.rescaled(8), {}),
        (lambda recipe: recipe.replace(pretrained=True), {}),
        (lambda recipe: recipe.replace(teacher="timm:resnet50"), {}),
        (lambda recipe: recipe.replace(fraction=0.5), {}),
        (lambda recipe: recipe.replace(holdout=0.01), {}),
        (lambda recipe: recipe.replace(flip_average=True), {}),
        (lambda _: "dawn-1-machine", {}),
        (lambda recipe: recipe, {"on_imagenet": False}),
        (lambda recipe: recipe, {"continued_from": "/runs/other"}),
        (lambda recipe: recipe, {"weights": {"code": {"name": "a.pth", "digest": "0" * 16}}}),
    ],
)
def test_a_changed_recipe_or_other_data_gets_no_verdict(change, info, cli, tmp_path):
    run = make_imagenet_run(tmp_path / "run", change(load_recipe(DAWN)), [0.1] * 5, **info)
    assert cli("report", run, "--json").json()[0]["published_curve"] is None
    assert "published" not in cli("report", run).ok().out


def test_a_recipe_with_a_key_of_a_later_version_gets_no_verdict(cli, tmp_path):
    path = make_imagenet_run(tmp_path / "run", DAWN, DAWN_LOG[:5]) / "run.json"
    info = json.loads(path.read_text())
    path.write_text(json.dumps(info | {"recipe": f"novelty = 1\n{info['recipe']}"}))
    assert cli("report", path.parent, "--json").json()[0]["published_curve"] is None


def test_the_report_of_a_good_run_has_the_manuals_sentence_and_the_credit(cli, tmp_path):
    run = make_imagenet_run(tmp_path / "run", DAWN, [4.0, 12.0, 25.0, 20.0, 21.0])
    *table, _, sentence, credit = cli("report", run).ok().out.splitlines()
    assert f"\n{sentence}\n" in (ROOT / "docs/reference/reports.md").read_text()
    assert table[-1].split()[-3:] == ["14.4-45.5", "on", "track"]
    assert "Andrew Shaw" in credit and "dawn-bench-entries" in credit


def test_the_json_of_a_run_that_fell_behind(cli, tmp_path):
    run = make_imagenet_run(tmp_path / "run", DAWN, [4.0, 7.0, 7.5, 8.0, 9.0])
    found = cli("report", run, "--json").json()[0]["published_curve"]
    assert (found["recipe"], found["verdict"], found["epochs"]) == (DAWN, "below", 5)
    assert (found["epochs_below"], found["epochs_above"]) == ([4, 5], [])
    assert found["published_top1"] == 23.95
    assert found["band"] == pytest.approx({"low": 0.6 * 23.95, "high": 27.47 + 18})
    assert "the right labels" in found["explanation"]


def test_a_leak_is_still_told_when_the_band_has_caught_up(cli, tmp_path):
    early = cli("report", make_imagenet_run(tmp_path / "early", DAWN, [75.0] * 2)).ok().out
    assert "far above" in early and "no validation images are among the training images" in early
    late = cli("report", make_imagenet_run(tmp_path / "late", DAWN, [75.0] * 37)).ok().out
    assert "On track" in late and "It was above the band at" in late


def test_a_run_that_diverged_is_not_on_track(cli, tmp_path):
    run = make_imagenet_run(tmp_path / "run", DAWN, DAWN_LOG[:5])
    record_divergence(run, 5, "gradients keep overflowing")
    assert cli("report", run, "--json").json()[0]["published_curve"]["verdict"] == "diverged"
    assert "Not on track: the run diverged" in cli("report", run).ok().out


def test_a_comparison_and_its_plot_have_each_verdict_and_each_curve_once(cli, tmp_path):
    runs = [
        make_imagenet_run(tmp_path / "good", DAWN, DAWN_LOG),
        make_imagenet_run(tmp_path / "bad", DAWN, [0.1] * 5, seed=1),
        make_imagenet_run(tmp_path / "new", "mlperf-4.0", []),
        make_run(tmp_path / "other"),
    ]
    printed = cli("report", *runs, "--plot", tmp_path / "plot.svg").ok().out
    cells = [line.rpartition("  ")[2].strip() for line in printed.splitlines()[:5]]
    assert cells == ["published curve", "on track", "below", "too early", "-"]
    assert "bad: Not on track: below" in printed and printed.count("Andrew Shaw") == 1
    drawn = (tmp_path / "plot.svg").read_text()
    text = " ".join(ElementTree.fromstring(drawn).itertext())
    assert drawn.count("mark-area role-mark published_") == text.count("Best top-1 so far") == 2
    assert text.count("Bulatov") == text.count("MLCommons") == 1
