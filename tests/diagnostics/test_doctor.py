"""The doctor on staged cases, whose delays are sleeps. benchmarks/doctor.py stages them on real work."""

import dataclasses
import os
import time

import pytest
from ranks import on_ranks

from fastimagenet.data.loader import renderer
from fastimagenet.diagnostics.doctor.machine import Disk, Machine, check_machines, file_system_of
from fastimagenet.diagnostics.doctor.speeds import Speeds
from fastimagenet.diagnostics.doctor.verdicts import find_bottlenecks, predict, shapes_to_measure
from fastimagenet.distributed.gpus import has_kernels
from fastimagenet.options import Options
from fastimagenet.recipe import load_recipe, plan_epochs
from fastimagenet.utils.limits import available_cpus

ONE_SHAPE = "arch = 'tiny:paced'\nranks = 2\n[[phase]]\nepochs = 2\nsize = 16\nsource = 32\nbatch = 8\nlr = 0.1\n"
GB = 10**9
SERVER = Machine("gpu0", "NVIDIA H100", True, 8, 12, 96, 96, None, 500 * GB, "ext4", {"torch": "2"}, (9, 0), ["sm_90"])


@pytest.fixture
def doctor(store, tmp_path, monkeypatch):
    if available_cpus() < 2:
        pytest.skip("one core is a finding")
    monkeypatch.setenv("PACE", "0.02")
    (tmp_path / "one.toml").write_text(ONE_SHAPE)
    return ("doctor", store, "--schedule", tmp_path / "one.toml", "--seconds=1", "--device=cpu")


def slowed(function, seconds):
    return lambda *arguments: time.sleep(seconds) or function(*arguments)


def test_a_healthy_run_gets_no_verdict_and_every_phase_its_figures(cli, store, recipe, monkeypatch, device):
    monkeypatch.setenv("PACE", "0.01")
    command = ("doctor", store, "--schedule", recipe, "--set=arch=tiny:paced", "--set=batch=64", "--set=ranks=1")
    found = cli(*command, "--seconds=1.5", f"--device={device}", "--no-cuda-graphs", "--json").json()
    # Beside a GPU, a network that sleeps holds up the host.
    assert found["bottleneck"] == (None if device == "cpu" else "host-bound")
    assert device == "cuda" or found["findings"] == []
    assert [(each["phases"], each["size"]) for each in found["shapes"]] == [([1], 16), ([2], 24), ([3], 32)]
    for shape in found["shapes"]:
        assert 0 < shape["model"] < 64 / 0.01
        assert 0 < shape["together"] < 64 / 0.01
        assert min(shape["loader"], shape["disk_warm"]) > shape["together"]
    assert found["seconds"]["training"] > 8 * 0.01
    assert found["predicted_seconds"] == pytest.approx(sum(found["seconds"].values()))


def test_pinned_to_one_core(cli, doctor):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        printed = cli(*doctor).ok().out
    finally:
        os.sched_setaffinity(0, allowed)
    assert "Bottleneck: cores" in printed
    assert f"may use 1 of {os.cpu_count()} cores, by CPU affinity" in printed
    assert "Predicted time for 2 epochs: 0:00:0" in printed


@pytest.mark.lengthy
def test_a_slow_source(cli, doctor, monkeypatch):
    monkeypatch.setattr(os, "preadv", slowed(os.preadv, 0.8))
    assert [each["bottleneck"] for each in cli(*doctor, "--json").json()["findings"]] == ["disk"]


@pytest.mark.lengthy
def test_a_slow_loader(cli, doctor, monkeypatch):
    monkeypatch.setattr(renderer, "render_crops", slowed(renderer.render_crops, 0.06))
    (finding,) = cli(*doctor, "--workers=1", "--json").json()["findings"]
    assert finding["bottleneck"] == "loader"
    assert "--workers" in finding["remedy"]


def test_a_heavy_model(cli, doctor, monkeypatch):
    monkeypatch.setenv("PACE", "0.15")
    found = cli(*doctor, "--set=batch=2", "--json").json()
    assert [each["bottleneck"] for each in found["findings"]] == ["model"]


@pytest.mark.lengthy
def test_a_slow_rank(doctor):
    found = on_ranks(2, *doctor, "--json", PACE="0.01,0.1").json()
    assert found["bottleneck"] == "rank"
    assert found["findings"][0]["evidence"].startswith("Rank 1 ")
    assert found["shapes"][0]["all_reduce"] > 0


def test_with_less_to_go_on_it_measures_less(cli, doctor, store):
    alone = cli("doctor", "--device=cpu", "--json").json()
    assert ([each["name"] for each in alone["checks"]], alone["shapes"]) == (["cores", "device", "versions"], [])
    data = cli("doctor", store, "--seconds=0.3", "--device=cpu").ok().out
    assert ("disk, warm" in data, "model" in data, " full " in data) == (True, False, True)
    (shape,) = cli("doctor", *doctor[2:], "--json").json()["shapes"]
    assert (shape["loader"], shape["model"] > 0) == (None, True)
    cli("doctor", store, "--set=size=8").refused("--schedule")
    cli("doctor", store.parent / "absent").refused("does not exist")
    cli(*doctor, "--set=arch=squeezenet1_0").refused("Phase 1", "too small")


def findings_for(machine=SERVER, name="dawn-1-machine", **changes):
    """For 8 GPUs that take 16,000 images/s at any size, unless `changes` say otherwise."""
    recipe = load_recipe(name)
    epochs = plan_epochs(recipe, 1_281_167)
    healthy = {"disk": Disk(3e4, 3e4, 1e6, 140 * GB), "loaders": [5e3] * 8, "models": [2e3] * 8, "all_reduce": 4e5}
    speeds = [Speeds(each.phase, **healthy | {"together": 15_500} | changes) for each in shapes_to_measure(epochs)]
    prediction = predict(epochs, speeds, 30, machine.memory)
    return [each.bottleneck for each in find_bottlenecks(prediction, [machine] * 8, recipe, Options())], prediction


def test_verdicts_on_eight_gpus():
    starved = {"loaders": [250] * 8, "together": 2000, "waiting": 0.87}
    slow_disk = Disk(3000, 3000, 1e6, 140 * GB)
    assert findings_for()[0] == []
    assert findings_for(dataclasses.replace(SERVER, affinity=2), **starved)[0] == ["cores"]
    assert findings_for(**starved)[0] == ["loader"]
    # A loader that shares the model's device slows it, and is not waited for.
    assert findings_for(loaders=[1500] * 8, together=6800)[0] == ["loader"]
    assert findings_for(all_reduce=2e4, together=9000)[0] == ["network"]
    assert findings_for(models=[2e3] * 7 + [1e3], together=7900)[0] == ["rank"]
    assert findings_for(models=[300] * 8, together=2350)[0] == ["model"]
    assert findings_for(host=17_000)[0] == ["host-bound"]
    assert findings_for(host=40_000)[0] == []
    # A slow disk costs one epoch, unless the store does not fit in memory.
    assert findings_for(disk=slow_disk)[0] == []
    assert findings_for(dataclasses.replace(SERVER, memory=60 * GB), disk=slow_disk)[0] == ["disk"]


def test_the_prediction_adds_up_and_interpolates_a_ramp():
    _, prediction = findings_for(validation_seconds=5)
    assert prediction.total == pytest.approx(30 + 35 * (1_281_167 / 15_500 + 5), rel=0.003)
    recipe = load_recipe("mosaic-mild")
    epochs = plan_epochs(recipe, 2048)
    measured = [(each.phase, 2048 * (224 / each.phase.size) ** 2) for each in shapes_to_measure(epochs)]
    speeds = [Speeds(phase, Disk(1e9, 1e9, 1e9, 1), [1e9], [speed], together=speed) for phase, speed in measured]
    assert len(speeds) == 2
    assert predict(epochs, speeds, 0, GB).total == pytest.approx(recipe.cost)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"quota": 2.0}, "2 of 96 cores, by a cgroup quota"),
        ({"workers": 32}, "leave out --workers"),
        ({"memory": 64 * GB}, "will read from the disk"),
        ({"file_system": "nfs4"}, "nfs4"),
        ({"file_system": "fuse.s3fs"}, "fuse.s3fs"),
        ({"capability": (7, 0)}, "no kernels for"),
        ({"capability": None, "versions": {"torch": "2", "driver": "550.54", "cuda": "13.0"}}, "580 or later"),
    ],
)
def test_a_check_names_the_machine_that_fails_it(changes, phrase):
    assert all(check.ok for check in check_machines([SERVER], 140 * GB))
    other = dataclasses.replace(SERVER, host="gpu1", **changes)
    (failed,) = (check.text for check in check_machines([SERVER, other], 140 * GB) if not check.ok)
    assert failed.startswith("On gpu1: ")
    assert phrase in failed


def test_machines_with_other_versions_are_noticed():
    checks = check_machines([SERVER, dataclasses.replace(SERVER, host="gpu1", versions={"torch": "3"})], None)
    assert [check.text for check in checks if not check.ok] == ["The machines differ in torch. Make them the same."]


def test_kernels_follow_cudas_rules_of_compatibility():
    built = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_120"]
    served = [(7, 5), (8, 0), (8, 9), (9, 0), (10, 3), (12, 0), (13, 1)]
    assert [each for each in [(7, 0), (9, 1), (11, 0), *served] if has_kernels(each, built)] == served


def test_the_file_system_is_that_of_the_innermost_mount(tmp_path):
    (tmp_path / "link").symlink_to("/proc/self")
    assert file_system_of(tmp_path / "link") == "proc" != file_system_of(tmp_path)
