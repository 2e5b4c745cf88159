"""Comparing runs by their keys, over seeds."""

import shutil
import statistics

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from made_runs import event_points
from made_sweeps import make_seeds
from scipy import stats

from fastimagenet.reports.settings import welch_p_value
from fastimagenet.runs.inputs import RunInfo
from fastimagenet.runs.run_folder import RunFolder

SOURCES = {"train": {"32": {"size": 96, "checksum": 1}}}
ACCURACIES = st.lists(st.integers(0, 100_000).map(lambda each: each / 1000), min_size=2, max_size=12)


@pytest.mark.filterwarnings("ignore:Precision loss")
@given(ACCURACIES, ACCURACIES)
def test_welch_agrees_with_scipy(first, second):
    assume(statistics.variance(first) or statistics.variance(second))
    expected = stats.ttest_ind(first, second, equal_var=False).pvalue
    assert welch_p_value(first, second) == pytest.approx(expected, rel=1e-6, abs=1e-12)


def test_no_spread_gives_no_p_value():
    assert welch_p_value([70.0], [60.0, 61.0]) is None
    assert welch_p_value([70.0, 70.0], [60.0, 60.0]) is None


@pytest.fixture
def sweep(tmp_path):
    out = tmp_path / "sweep"
    make_seeds(out, "plain", [70.0, 71.0, 72.0])
    make_seeds(out, "close", [70.5, 69.0, 72.0], {"mixup": 0.2}, hours=1.2)
    make_seeds(out, "short", [60.0, 61.0, 60.5], epochs=3, hours=0.5)
    make_seeds(out, "alone", [65.0], {"mixup": 0.4}, hours=2)
    return make_seeds(out, "wild", [80.0, None], {"mixup": 1.0}, hours=0.1)


def settings_in(cli, *runs):
    return {each["name"].partition("_")[0]: each["setting"] for each in cli("report", *runs, "--json").json()}


def test_a_sweeps_folder_is_ranked_by_mean_final_accuracy(cli, sweep):
    found = settings_in(cli, sweep)
    assert {name: (each["number"], each["verdict"], each["best_trade_off"]) for name, each in found.items()} == {
        "plain": (1, "best", True),
        "close": (2, "within noise", False),
        "alone": (3, "cannot tell", False),
        "short": (4, "worse", True),
        "wild": (5, "diverged", False),
    }
    assert (found["plain"]["final_top1"], found["plain"]["best_top1"]) == ({"mean": 71, "sd": 1}, {"mean": 72, "sd": 1})
    assert found["short"]["keys"] == {"epochs": 3, "mixup": 0} and found["short"]["difference"] == -10.5
    assert found["close"]["p_value"] == pytest.approx(stats.ttest_ind([70, 71, 72], [70.5, 69, 72], equal_var=False)[1])
    assert found == settings_in(cli, *sorted(sweep.iterdir()))
    words = " ".join(cli("report", sweep).ok().out.split())
    assert "1 6 0 3 71.00 ± 1.00 72.00 ± 1.00 86.00 ± 1.00 1:00:36 * best" in words
    assert "-10.50, worse (p < 0.001)" in words and "One seed" in words
    assert "wild_seed-1 1 of 6, diverged" in words and "5 6 1 1 of 2 80.00" in words
    assert "It diverged in epoch 1: gradients keep" in cli("report", sweep / "wild_seed-1").ok().out


def test_repeated_and_unfinished_runs_are_not_counted(cli, sweep):
    shutil.copytree(sweep / "alone_seed-0", sweep / "alone_again")
    (sweep / "plain_seed-2/model.safetensors").unlink()
    RunFolder(sweep / "plain_seed-2").write_table(RunFolder(sweep / "plain_seed-2").read_table()[:1])
    (sweep / "failed").mkdir()
    (sweep / "failed/console.log").write_text("Error: no")
    found, printed = settings_in(cli, sweep), cli("report", sweep).ok()
    assert (found["alone"]["seeds"], found["plain"]["seeds"], found["failed"]["seeds"]) == ([0], [0, 1], [])
    assert "repeat a recipe and a seed" in printed.out and "failed before it began" in printed.err


@pytest.mark.parametrize(
    ("keys", "shown"),
    [
        ({"phase.2.lr": 0.5}, {"phase.2.lr": 0.5}),
        ({"batch": 16}, {"batch": 16}),
        ({"phase.1.size": [16, 24]}, {"phase.1.size": [16, 24]}),
        ({"phase.3.val_size": 48}, {"phase.3.val_size": 48}),
        ({"arch_options.width": 2}, {"arch_options.width": 2}),
        ({"phase.1.epochs": 1, "phase.2.epochs": 3}, {"epochs by phase": [1, 3, 2]}),
    ],
)
def test_only_the_keys_that_differ_are_shown(cli, tmp_path, keys, shown):
    make_seeds(make_seeds(tmp_path, "plain", [70.0]), "other", [71.0], keys)
    assert settings_in(cli, tmp_path)["other"]["keys"] == shown


def test_many_keys_are_listed_under_the_table_and_drawn(cli, tmp_path):
    out = make_seeds(make_seeds(tmp_path / "out", "a", [70.0]), "b", [71.0], {"teacher": "$\\oops$\x1b"})
    make_seeds(out, "c", [72.0, 73.0], schedule="fast-resnet50")
    printed = cli("report", out, "--plot", tmp_path / "plot.svg").ok().out
    assert "\n2: teacher=$\\oops$\\x1b\n3: the usual values\nThe usual values: " in printed
    drawn = (tmp_path / "plot.svg").read_text()
    assert "top-1 against time" in drawn and "teacher=$\\oops$" in drawn and "Learning rate" not in drawn


def test_accuracies_on_different_images_are_not_compared(cli, tmp_path):
    make_seeds(tmp_path, "val", [70.0, 70.1])
    make_seeds(tmp_path, "held", [60.0, 60.1], {"holdout": 0.1})
    make_seeds(tmp_path, "elsewhere", [50.0, 50.1], data="xyz")
    assert {each["verdict"] for each in settings_in(cli, tmp_path).values()} == {"best"}
    printed = cli("report", tmp_path).ok().out
    assert "scored on different images" in printed and "accuracies of #2 are on held-out" in printed


def test_a_held_out_accuracy_keeps_its_label(cli, tmp_path):
    run = make_seeds(tmp_path, "held", [80.0], {"holdout": 0.1}) / "held_seed-0"
    copy = shutil.copy(run / "log.tsv", tmp_path / "copy.tsv")
    for source in (run, copy):
        assert "top-1 (held-out)" in cli("report", source).ok().out
        cli("report", source, "--dawnbench", tmp_path / "entry", "--author", "A").refused("held-out")
    cli("report", copy, "--tensorboard", tmp_path / "events").ok()
    assert {tag for tag in event_points(tmp_path / "events/copy") if "val" in tag} == {
        "val/top1_held_out",
        "val/top5_held_out",
    }


@pytest.mark.parametrize(("content", "said"), [("{", "is damaged"), ('{"format": 2}', "too new")])
def test_an_unreadable_record_of_divergence_is_named(cli, sweep, content, said):
    (sweep / "wild_seed-1/diverged.json").write_text(content)
    assert said in cli("report", sweep).ok().err


def test_runs_of_one_recipe_with_other_code_or_pixels_are_not_taken_for_seeds(cli, tmp_path):
    make_seeds(tmp_path, "a", [70.0, 71.0, 50.0, 60.0])
    for seed, change in ((2, {"starts": [{"code": {"mine:net": {"files": "edited"}}}]}), (3, {"sources": SOURCES})):
        folder = RunFolder(tmp_path / f"a_seed-{seed}")
        folder.write_info(RunInfo.model_validate(folder.read_info().model_dump() | change))
    settings = [run["setting"] for run in cli("report", tmp_path, "--json").json()]
    assert [setting["seeds"] for setting in settings] == [[0, 1], [0, 1], [2], [3]]
    assert list(settings[0]["keys"]) == ["code", "stored pixels"]
