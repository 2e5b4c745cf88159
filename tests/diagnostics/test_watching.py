"""What a run says of itself as it goes: the time left, warnings of slowness, a trace and event files."""

import gzip
import json
import time
from types import SimpleNamespace

import pytest
from ranks import on_ranks

from fastimagenet.data.loader import renderer
from fastimagenet.diagnostics import progress, run_warnings
from fastimagenet.diagnostics.progress import Costs, TimeLeft
from fastimagenet.diagnostics.run_warnings import RankResources, SlownessWatch, Usage
from fastimagenet.recipe import load_recipe, plan_epochs
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.data import training_shape, validation_shape

HEALTHY = Usage(seconds=5, waiting=0.1, working=4.5, cpu=20, reads=0)


def test_the_time_left_corrects_the_trials_times_by_what_has_run(recipe, monkeypatch):
    epochs = plan_epochs(load_recipe(recipe, ["val_every=2"]), 3200)
    steps = Costs({training_shape(epochs[n].phase): seconds for n, seconds in ((0, 0.05), (2, 0.1), (3, 0.2))})
    validations = Costs({validation_shape(epochs[n].phase): n for n in (1, 3)})
    monkeypatch.setattr(progress, "measure_costs", lambda _: (steps, validations))
    left = TimeLeft(SimpleNamespace(epochs=epochs))
    left.on_start(SimpleNamespace(step=0))
    left.on_log(SimpleNamespace(epoch=0, step=50), line := {"step": 50, "seconds": {"data": 1, "compute": 4}})
    assert line["eta_seconds"] == pytest.approx(150 * 0.1 + 100 * 0.2 + 200 * 0.4 + 1 + 3)
    left.on_epoch(SimpleNamespace(epoch=1), line := {"seconds": {"validate": 2}})
    line["seconds"]["save"] = 0.5
    left.on_log(SimpleNamespace(epoch=3, step=150), line := {"step": 100, "seconds": {"compute": 3}})
    assert line["eta_seconds"] == pytest.approx(3 + 6 + 0.5)


@pytest.fixture
def warnings_from(monkeypatch):
    def watch(*windows):
        said, watching = [], SlownessWatch([RankResources(f"host{n}", 8, 8, 32) for n in range(3)])
        monkeypatch.setattr(run_warnings.log, "warning", lambda text, *values: said.append(text % values))
        for usage in windows:
            watching.observe([HEALTHY, HEALTHY, usage])
        return said

    return watch


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"waiting": 3, "cpu": 39}, ("60% of the last 15 s", "decoding")),
        ({"waiting": 3, "cpu": 4, "reads": 900}, ("60%", "the disk")),
        ({"waiting": 3, "cpu": 2}, ("too few cores: it gets 0.4 of the 32",)),
        ({"working": 9}, ("2.0 times as long",)),
    ],
)
def test_a_sustained_trouble_gives_one_warning_and_a_passing_one_none(warnings_from, changes, phrases):
    troubled = HEALTHY._replace(**changes)
    (warning,) = warnings_from(*[troubled] * 10)
    assert all(phrase in warning for phrase in ("Rank 2 on host2", *phrases))
    assert warnings_from(*[troubled, troubled, HEALTHY] * 4) == []


def test_a_starved_run_warns_once(cli, store, recipe, tmp_path, monkeypatch, device):
    render = renderer.render_crops
    monkeypatch.setattr(renderer, "render_crops", lambda *arguments: time.sleep(0.04) or render(*arguments))
    monkeypatch.setattr(run_warnings, "WINDOW_SECONDS", 0)
    settings = (
        "--set=ranks=1",
        "--set=size=16",
        "--set=batch=50",
        "--set=source=32",
        "--set=val_every=99",
        "--epochs=10",
    )
    outcome = cli(
        "train", store, "--schedule", recipe, "--out", tmp_path, "--workers=1", f"--device={device}", *settings
    )
    assert outcome.ok().err.count("has waited for data") == 1


@pytest.mark.lengthy
def test_a_straggler_is_named_once(store, recipe, tmp_path):
    command = ("train", store, "--schedule", recipe, "--out", tmp_path, "--device=cpu", "--set=arch=tiny:impatient")
    err = on_ranks(2, *command, PACE="0,0.04").ok().err
    assert err.count("times as long over a batch") == 1
    assert "Warning: Rank 1 on " in err


def test_a_trace_and_event_files_on_request(cli, store, recipe, tmp_path, device):
    pytest.importorskip("tensorboardX")
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    cli(
        "train", store, "--schedule", recipe, "--out", tmp_path, f"--device={device}", "--profile", "--tensorboard"
    ).ok()
    names = [
        event["name"] for event in json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    ]
    assert {name for name in names if name.startswith("ProfilerStep")} == {f"ProfilerStep#{n}" for n in range(10, 15)}
    assert ("aten::convolution_backward" if device == "cpu" else "cudaGraphLaunch") in names
    events = accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    epochs = [each for each in RunFolder(tmp_path).read_metrics() if each["kind"] == "epoch"]
    assert [each.step for each in events.Scalars("val/top1")] == [128, 256, 384, 496]
    assert [each.value for each in events.Scalars("val/top1")] == pytest.approx([each["top1"] for each in epochs])
    assert epochs[0]["eta_seconds"] > 0 == epochs[-1]["eta_seconds"]
