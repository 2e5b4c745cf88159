"""Kept checkpoints and --continue-from in sweeps, in copies of a run, and over ssh."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import tomli_w
from network import private_network
from support import FASTIMAGENET, ROOT, assert_same_run, files_of, metrics_of, rows_of, run

import fastimagenet as fi
from fastimagenet.launchers.node_requests import receive_run, send_run

STEADY = 'arch = "tiny:resnet"\nranks = 1\nprecision = "fp32"\n[[phase]]\nepochs = 3\nsize = 16\nbatch = 50\nlr = 0.1\n'
FOCAL = """
import torch
import torch.nn.functional as F

def focal(network, batch, gamma):
    losses = F.cross_entropy(network(batch.images), batch.targets, reduction="none")
    return {"loss": ((1 - (-losses).exp()) ** gamma * losses).mean(), "gamma": torch.tensor(float(gamma))}
"""
FIRST = "kept/epoch-00001.safetensors"


@pytest.fixture
def parent(store, tmp_path, monkeypatch):
    """The run `long` of steady.toml, with seed 4, in the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("steady.toml").write_text(STEADY)
    Path("focal_loss.py").write_text(FOCAL)
    fi.train(store, "steady.toml", "long", seed=4, keep_epochs=[1], device="cpu")
    return tmp_path / "long"


@pytest.fixture
def sweep(cli, store, parent):
    return lambda *more: cli("sweep", store, "--schedule=steady.toml", "--out=out", "--device=cpu", "--jobs=1", *more)


def test_a_copy_brings_kept_checkpoints_and_never_deletes_one(parent, tmp_path):
    def copy(source, target):
        with open("stream", "w+b") as stream:
            send_run(source, stream)
            stream.seek(0)
            receive_run(target, stream)

    kept = (parent / FIRST).read_bytes()
    copy(parent, tmp_path / "here")
    shutil.rmtree(parent / "kept")  # as on a machine that joined late
    copy(parent, tmp_path / "here")
    assert (tmp_path / "here" / FIRST).read_bytes() == kept


def test_a_sweep_names_its_runs_by_their_checkpoint_and_takes_its_seed(sweep):
    def planned(*more):
        return re.findall(r"--out=out/(\S+) .*--continue-from=\S*long/(\S+)", sweep("--dry-run", *more).ok().out)

    newest = "checkpoints/epoch-00003-step-0000000.safetensors"
    assert planned("--continue-from=long", "--epochs=5", "--seeds=2") == [
        (f"steady_from-3_seed-{seed}", newest) for seed in (4, 5)
    ]
    assert planned(f"--continue-from=long/{FIRST}", "--cool-down=2", "--first-seed=0") == [
        ("steady_from-1_cool-down-2_seed-0", FIRST)
    ]


def test_a_sweep_that_cannot_work_starts_nothing(sweep):
    own = "--set=objective=focal_loss:focal"
    sweep(own, "--vary=objective_options.gama=1,2").refused("'gama'", "takes: gamma.", "Nothing was started")
    sweep("--continue-from=long", "--cool-down=1", "--vary=lr_shape=constant,cosine").refused("lr_shape=cosine")
    sweep("--continue-from=long", "--vary=epochs=3,5").refused("has done 3 epochs", "--epochs 3")
    assert not Path("out").exists()


@pytest.mark.lengthy
def test_a_sweep_cools_a_run_down_with_each_option_of_a_loss(cli, sweep, parent):
    words = ("--continue-from=long", "--cool-down=1", "--set=objective=focal_loss:focal")
    words += ("--vary=objective_options.gamma=1,2",)
    sweep(*words).ok()
    runs = sorted(Path("out").glob("steady*"))
    assert [[each[key] for each in metrics_of(run, "steps") for key in ("epoch", "lr", "gamma")] for run in runs] == [
        [3, 0, 1],
        [3, 0, 2],
    ]
    assert "objective_options" in cli("report", "out").ok().out
    shutil.rmtree(parent)
    assert "0 of 2 runs to do" in sweep(*words).ok().err


@pytest.mark.lengthy
def test_the_guide_can_be_followed(cli, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/guides/extend-a-run.md").read_text().replace("\\\n", " ")
    Path("mine.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    Path("DATA").symlink_to(store)
    small = [f"--set={each}" for each in ("arch=tiny:resnet", "ranks=1", "size=16", "batch=100", "precision=fp32")]
    for words in map(shlex.split, re.findall(r"^\$ fastimagenet (.*)", page, re.MULTILINE)):
        cli(*words, *small, "--device=cpu", *["--dry-run"] * (words[0] == "sweep")).ok()
    assert [len(rows_of(Path("runs", name))) for name in ("long", "15", "long-36-epochs")] == [30, 15, 36]
    fi.train(store, "runs/15/schedule.toml", "whole", device="cpu")
    assert_same_run(Path("runs/15"), Path("whole"))


@pytest.mark.lengthy
def test_a_run_that_is_only_here_is_cooled_down_over_ssh(store, parent, tmp_path):
    (tmp_path / "net").mkdir()
    before = files_of(parent)
    with private_network(tmp_path / "net") as network:
        network.add_machine().boot()
        Path("cluster.toml").write_text(tomli_w.dumps(network.cluster_keys()))
        words = ("--schedule=steady.toml", "--out=cooled", f"--continue-from=long/{FIRST}", "--cool-down=2")
        run(*FASTIMAGENET, "launch", "cluster", "cluster.toml", store, *words, "--keep-every=2").ok()
    fi.train(store, "steady.toml", "whole", overrides={"decay_epochs": 2}, seed=4, device="cpu")
    assert_same_run(tmp_path / "cooled", tmp_path / "whole")
    assert [path.name for path in tmp_path.glob("cooled/kept/*")] == ["epoch-00002.safetensors"]
    assert files_of(parent) == before
