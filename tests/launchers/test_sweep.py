import json
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from support import FASTIMAGENET, assert_same_run, files_of, run, start, wait_until

import fastimagenet as fi
from fastimagenet.launchers.sweep import local
from fastimagenet.launchers.sweep.grid import Grid, GridPoint, split_values
from fastimagenet.launchers.sweep.plan import place_runs

RECIPE = 'arch = "tiny:resnet"\nranks = 1\nprecision = "fp32"\n[[phase]]\nepochs = 2\nsize = 16\nbatch = 10\nlr = 0.1\n'
TEXT = st.text("a1 ,[]{}'\"\\=/.\né$", max_size=6)
VALUES = st.recursive(st.integers() | TEXT, lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@pytest.fixture
def schedule(tmp_path):
    (tmp_path / "tiny.toml").write_text(RECIPE)
    return tmp_path / "tiny.toml"


@pytest.fixture
def words(store, schedule, tmp_path):
    return ["sweep", store, "--schedule", schedule, "--out", tmp_path / "out", "--device", "cpu"]


def planned(outcome):
    """The folders' names in a dry run."""
    return [Path(re.search(r"--out=(\S+)", line)[1]).name for line in outcome.ok().out.splitlines()[1:]]


@given(st.lists(VALUES, min_size=1, max_size=4))
def test_values_are_split_only_between_them(values):
    written = [tomli_w.dumps({"v": value}).removeprefix("v = ").strip() for value in values]
    assert split_values(",".join(written)) == written


@given(st.lists(st.text(max_size=4) | st.text("aA/", min_size=120, max_size=300), min_size=1, max_size=5))
def test_names_are_safe_and_unique(tmp_path_factory, labels):
    base, out = fi.Recipe.load("demo"), tmp_path_factory.getbasetemp() / "absent"
    settings = [GridPoint(base.replace(patience=n), [], [label, label]) for n, label in enumerate(labels)]
    names = [str(run.folder.relative_to(out)) for run in place_runs(out, settings, range(2), "data", None)]
    assert len({name.lower() for name in names}) == 2 * len(labels)
    assert all(re.fullmatch(r"\w[\w.-]{0,200}", name, re.ASCII) for name in names)


def test_a_dry_run_lists_the_grid_with_seeds_outermost(cli, words, tmp_path):
    grid = ["--vary", "lr=[0.1,0], [0.2,0]", "--vary=epochs=3", "--seeds=2", "--first-seed=4", "--log-every=7"]
    outcome = cli(*words, *grid, "--holdout=0.2", "--dry-run")
    assert planned(outcome) == [f"tiny_lr-{lr}-0_epochs-3_seed-{seed}" for seed in (4, 5) for lr in (0.1, 0.2)]
    last = shlex.split(outcome.out.splitlines()[-1])
    assert {"holdout=0.2", "lr=[0.2,0]", "--epochs", "--seed=5", "--log-every=7"} <= set(last)
    assert not (tmp_path / "out").exists()


def test_schedules_tables_and_equal_recipes(schedule):
    vary = ["phase.1.lr=0.5", "lr=0.2,0.20", "arch_options={a = 1, b = 2},{a = 3}"]
    recipes = [each.recipe for each in Grid([str(schedule), "demo"], vary).points()]
    assert [(each.epochs, each.arch_options) for each in recipes] == [
        (epochs, options) for epochs in (2, 6) for options in ({"a": 1, "b": 2}, {"a": 3})
    ]
    assert [phase.lr[0] for phase in recipes[-1].phases] == [0.5, 0.2, 0.2]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("--vary mixupp=0,1", "Did you mean 'mixup'"),
        ("--vary mixup=0,-1", "mixup=-1"),
        ("--vary mixup=0,", "empty"),
        ("--vary mixup", "KEY=A,B"),
        ("--vary lr=[0.1,0.2", "lr cannot be"),
        ("--vary seed=1,2", "--seeds"),
        ("--vary mixup=0,1 --set mixup=1", "twice"),
        ("--vary lr=1,2 --set phase.1.lr=1", "undo"),
        ("--vary epochs=1,2 --epochs 3", "twice"),
        ("--vary epochs=1,2.5", "whole number"),
        ("--vary arch=resnet18,resnett50", "Did you mean 'resnet50'"),
        ("--vary optimizer=sgd,torch:Adamm", "no optimizer"),
        ("--vary objective='\"\",absent:loss'", "Cannot load objective"),
        ("--vary pretrained=false,absent.pth", "does not exist"),
        ("--vary classes=[],[unicorn]", "no class 'unicorn'"),
        ("--holdout 1", "holdout cannot be"),
        ("--vary mixup=0,1 --seeds 501", "1,002 runs, and the limit is 1,000"),
        ("--gpus-per-run 2", "0 GPUs"),
        ("--out s3://bucket/sweep", "local folder"),
    ],
)
def test_a_bad_grid_starts_nothing(cli, words, tmp_path, more, said):
    cli(*words, *shlex.split(more)).refused(said)
    assert not (tmp_path / "out").exists()


def test_runs_are_known_by_their_recipes(cli, words, store, schedule, tmp_path):
    out = tmp_path / "out"
    fi.train(store, schedule, out / "tiny_mixup-0_seed-0", device="cpu")
    fi.train(store, schedule, out / "renamed", overrides={"mixup": 0.2}, device="cpu")
    assert planned(cli(*words, "--vary=mixup=0.20,0,1", "--dry-run")) == ["tiny_mixup-1_seed-0"]
    (other,) = planned(cli(*words, "--vary=mixup=0", "--set=ema=0.5", "--dry-run"))
    assert re.fullmatch(r"tiny_mixup-0_[0-9a-f]{6}_seed-0", other)
    fi.train(store, schedule, out / "rescaled", overrides={"ranks": 4}, rescale=True, device="cpu")
    assert planned(cli(*words, "--set=ranks=4", "--rescale", "--dry-run")) == []
    cli(*words, "--out", out / "renamed").refused("a folder of its own")
    shutil.copytree(Path(__file__).parents[1] / "format-1/run", out / "foreign")
    cli(*words).refused("different data set")


def test_gpus_are_shared_out(monkeypatch):
    monkeypatch.setattr(local, "count_processes", lambda *_: 5)
    monkeypatch.setattr(local, "available_cpus", lambda: 12)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, 3,GPU-ab,1,0")
    pairs = local.make_slots("cuda", None, 2)
    assert [(each.environment()["CUDA_VISIBLE_DEVICES"], each.cores) for each in pairs] == [("7,3", 3), ("GPU-ab,1", 3)]
    assert pairs[0].command() == ["launch", "one-machine", "--gpus=2"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert [each.gpus for each in local.make_slots("cuda", 6, 1)] == [(name,) for name in "012340"]
    assert local.make_slots("cpu", 3, 1) == [local.Slot((), 4)] * 3


@pytest.mark.slow
def test_a_divergence_is_kept_and_a_failure_tried_again(cli, words, tmp_path, monkeypatch):
    out, grid = tmp_path / "out", ["--holdout=0.2", "--set=arch=tiny:troubled", "--jobs=1"]
    monkeypatch.setenv("TROUBLE", "kill:0:9")  # after the wild rate has diverged
    failed = cli(*words, *grid, "--vary=lr=1e30,0.1")
    failed.refused("1 of 2 runs failed: tiny_lr-0.1_seed-0")
    assert "diverged in epoch 0" in failed.err and "killed by signal 9" in failed.err
    diverged = files_of(out / "tiny_lr-1e30_seed-0")
    assert json.loads((out / "tiny_lr-1e30_seed-0/diverged.json").read_text())["format"] == 1
    monkeypatch.delenv("TROUBLE")
    assert "1 of 2 runs to do" in cli(*words, *grid, "--vary=lr=0.1,1e30").ok().err
    assert files_of(out / "tiny_lr-1e30_seed-0") == diverged
    assert [each["setting"]["verdict"] for each in cli("report", out, "--json").json()] == ["best", "diverged"]
    assert cli("report", out / "tiny_lr-0.1_seed-0/console.log", "--json").json()[0]["held_out"]


@pytest.mark.lengthy
def test_stopping_leaves_no_process_and_loses_nothing(cli, words, store, schedule, tmp_path):
    out, gate = tmp_path / "out", tmp_path / "gate"
    command = [*words, "--set=arch=tiny:unhurried", "--epochs=9", "--seeds=3", "--jobs=2"]
    gate.touch()
    sweep = start(*FASTIMAGENET, *command, env=os.environ | {"GATE": str(gate)}, start_new_session=True)
    try:
        wait_until(lambda: len(list(out.glob("*/checkpoints"))) == 2)
        children = psutil.Process(sweep.pid).children(recursive=True)
        cli(*command).refused("Another fastimagenet process")
        os.killpg(sweep.pid, signal.SIGINT)  # as a terminal does
        said = sweep.communicate()[1]
    finally:
        sweep.kill()
    assert sweep.returncode == 75 and said.count(" stopped.") == 2, said
    assert len(children) >= 2 and not any(each.is_running() for each in children)
    assert not (out / "tiny_seed-2").exists()
    assert "Resuming tiny_seed-1" in cli(*command, "--first-seed=1", "--seeds=1").ok().err
    fi.train(store, schedule, tmp_path / "plain", overrides=["arch=tiny:unhurried"], epochs=9, seed=1, device="cpu")
    assert_same_run(out / "tiny_seed-1", tmp_path / "plain")


@pytest.mark.slow
def test_runs_do_not_outlive_a_killed_sweep(words, tmp_path):
    sweep = start(*FASTIMAGENET, *words, "--epochs=10000")
    try:
        wait_until((tmp_path / "out/tiny_seed-0/console.log").exists)
        wait_until(lambda: any("train" in each.cmdline() for each in psutil.Process(sweep.pid).children()))
        (child,) = psutil.Process(sweep.pid).children()
    finally:
        sweep.kill()
        sweep.communicate()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert not (tmp_path / "out/tiny_seed-0/model.safetensors").exists()


def test_runs_of_other_code_pixels_or_weights_are_refused(cli, words, store, stores, schedule, tmp_path, monkeypatch):
    teacher = tmp_path / "teacher.safetensors"
    for seed in (0, 1):
        fi.train(store, schedule, tmp_path / f"seed{seed}", seed=seed, device="cpu")
    shutil.copy(tmp_path / "seed0/model.safetensors", teacher)
    keys = [f"teacher={teacher}", "teacher_arch=tiny:resnet"]
    fi.train(store, schedule, tmp_path / "out/earlier", overrides=keys, device="cpu")
    words += ["--dry-run", *(f"--set={key}" for key in keys)]
    assert "0 of 1 runs" in cli(*words).ok().out
    cli(*words, "--holdout=0.3").refused(teacher, "trained on all the held-out images", "Nothing was started")
    cli("sweep", stores["raw"], *words[2:]).refused("out/earlier", "the stored pixels")
    with monkeypatch.context() as patch:
        patch.setattr("fastimagenet.user_code.file_digests", lambda reference: {"tiny.py": "edited"})
        cli(*words).refused("out/earlier", "tiny.py (network tiny:resnet)")
    shutil.copy(tmp_path / "seed1/model.safetensors", teacher)
    cli(*words).refused("out/earlier", f"{teacher} (teacher)")


@pytest.mark.lengthy
def test_a_sweep_reads_its_inputs_once(cli, words, store, schedule, tmp_path, monkeypatch):
    """Each run edits the recipe and the code at its end, and the second also replaces the pretrained weights."""
    for seed in (0, 1):
        fi.train(store, schedule, tmp_path / f"seed{seed}", seed=seed, device="cpu")
    shutil.copy(tmp_path / "seed0/model.safetensors", tmp_path / "start.safetensors")
    (tmp_path / "editor.py").write_text(
        "import pathlib, shutil, fastimagenet as fi\n"
        "class Edit(fi.Callback):\n"
        "    def on_end(self, run):\n"
        "        for file in map(pathlib.Path, ['tiny.toml', 'editor.py']):\n"
        "            file.write_text(file.read_text().replace('lr = 0.1', 'lr = 0.5'))\n"
        "        if run.seed:\n"
        "            shutil.copy('seed1/model.safetensors', 'start.safetensors')\n"
    )
    keys = ["--set=callbacks=editor:Edit", "--set=pretrained=start.safetensors", "--seeds=3", "--jobs=1"]
    run(*FASTIMAGENET, *words, *keys, cwd=tmp_path).refused("start.safetensors changed", "1 of the runs")
    assert "lr = 0.5" in schedule.read_text()
    assert [each["setting"]["seeds"] for each in cli("report", tmp_path / "out", "--json").json()] == [[0, 1]] * 2


@pytest.mark.lengthy
def test_a_run_that_fails_at_its_start_is_among_the_settings(cli, words, tmp_path):
    assert "1 of 2 runs failed" in cli(*words, "--vary=arch_options.dropout=0.5,7", "--jobs=1").err
    settings = [each["setting"] for each in cli("report", tmp_path / "out", "--json").json()]
    assert [(each["keys"], each["verdict"]) for each in settings] == [
        ({"arch_options.dropout": 0.5}, "best"),
        ({"arch_options.dropout": 7}, "not started"),
    ]
