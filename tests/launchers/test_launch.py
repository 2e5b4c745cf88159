"""The launcher, on real torchrun."""

import json
import os
import signal
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file
from slow_saving import SET_CALLBACK, slow_down_saving
from support import FASTIMAGENET, checkpoints_in, rows_of, run, start, wait_until

from fastimagenet.data.synthetic import draw_image_set
from fastimagenet.distributed.world import collective_failure
from fastimagenet.errors import LostPeerError

LAUNCH = ("launch", "one-machine")


@pytest.mark.lengthy
def test_the_demo_learns(tmp_path):
    outcome = run(*FASTIMAGENET, "demo", "--out", tmp_path / "my $demo").ok()
    assert "synthetic" in outcome.err
    assert "reached 80% top-1" in outcome.out
    info = json.loads((tmp_path / "my $demo/run/run.json").read_text())
    assert info["starts"][0]["hardware"]["processes"] == 2


def test_mistakes_are_caught_before_any_process_starts(cli, store, recipe, tmp_path):
    train = (store, "--schedule", recipe, "--out", tmp_path / "run")
    cli(*LAUNCH, "--gpus", "64", *train).refused("needs 64 GPUs", f"sees {torch.cuda.device_count()}", "--procs")
    cli(*LAUNCH, "--gpus", "1", "--procs", "1", *train).refused("exclude each other")
    cli(*LAUNCH, "--procs", "2", *train, "--sed", "3").refused("--sed")
    cli(*LAUNCH, "--procs", "2", *train, "--set", "ranks=0").refused("ranks cannot be 0")
    cli(*LAUNCH, "--procs", "2", tmp_path, *train[1:]).refused("not a packed store")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("procs", "trouble", "phrase"),
    [
        (2, "memory:1:32", "does not fit in memory"),
        pytest.param(1, "kill:0:2", "was killed by SIGKILL", marks=pytest.mark.slow),
        pytest.param(2, "kill:1:2", "was killed by SIGKILL", marks=pytest.mark.slow),
    ],
)
@pytest.mark.lengthy
def test_one_ranks_failure_ends_all_with_its_message_alone(store, recipe, tmp_path, procs, trouble, phrase):
    restarts = "3" if "memory" in trouble else "1"
    command = (*LAUNCH, "--procs", procs, "--max-restarts", restarts, store, "--schedule", recipe, "--out", tmp_path)
    outcome = run(*FASTIMAGENET, *command, env=os.environ | {"TROUBLE": trouble})
    outcome.refused(phrase)
    assert "gloo" not in outcome.err
    assert outcome.err.count("Restarting") == ("kill" in trouble)  # and never for what the user has to mend


@pytest.mark.lengthy
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_no_rank_outlives_the_launcher(store, recipe, tmp_path, how):
    command = (*LAUNCH, "--procs", "1", store, "--schedule", recipe, "--out", tmp_path, "--set", "epochs=3000")
    with start(*FASTIMAGENET, *command) as launcher:
        wait_until(lambda: list(tmp_path.glob("checkpoints/*.safetensors")))
        ranks = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(how)
        _, err = launcher.communicate(timeout=60)
    assert launcher.returncode != 0
    assert "Traceback" not in err
    assert ("Saved after step" in err and "Stopped on request" in err) == (how == signal.SIGINT)
    assert ranks
    wait_until(lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks), 10)


@pytest.fixture
def stopping(store, long_recipe, tmp_path):
    """Launches two ranks, and returns the launcher once it has been told to stop, with a save that is under way."""

    def launch(trouble, *options):
        folder = tmp_path / "run"
        command = (*LAUNCH, "--procs=2", store, "--schedule", long_recipe, "--out", folder, SET_CALLBACK, *options)
        launchers.append(launcher := start(*FASTIMAGENET, *command, env=os.environ | {"GATE": str(gate)}))
        wait_until(lambda: checkpoints_in(folder))
        note = slow_down_saving(gate, trouble)
        launcher.terminate()
        wait_until(lambda: not note.exists())
        return launcher

    launchers = []
    (gate := tmp_path / "gate").touch()
    yield launch
    for each in launchers:
        each.kill()


@pytest.mark.slow
def test_a_save_may_take_over_30_seconds_and_further_signals_do_not_cut_it_short(stopping):
    launcher = stopping(36)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        time.sleep(1)
        launcher.send_signal(number)
    _, err = launcher.communicate(timeout=100)
    assert launcher.returncode == 75
    assert "Saved after step" in err and "Stopped on request" in err


@pytest.mark.slow
def test_ctrl_c_during_the_save_kills_the_ranks_and_says_so(stopping):
    launcher = stopping(600)
    time.sleep(1)
    launcher.send_signal(signal.SIGINT)
    _, err = launcher.communicate(timeout=20)
    assert launcher.returncode == 75
    assert "killed at a second Ctrl-C" in err and "may not have saved" in err and "Saved" not in err


@pytest.mark.slow
def test_ranks_that_never_save_are_killed_after_twice_the_timeout(stopping):
    launcher = stopping("freeze", "--timeout=10")
    _, err = launcher.communicate(timeout=60)
    assert launcher.returncode == 75
    assert "killed 20 s after the stop" in err and "may not have saved" in err and "Saved" not in err


@pytest.mark.lengthy
def test_a_save_that_fails_at_a_stop_is_an_error(stopping):
    launcher = stopping("refuse")
    _, err = launcher.communicate(timeout=60)
    assert (launcher.returncode, "The disk is full" in err, "Stopped" in err) == (1, True, False), err


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "fast"),
    [
        ("precision=fp32", ("--no-cuda-graphs",)),
        ("precision=fp16", ()),
        ("precision=fp16", ("--compile", "on", "--cuda-graphs")),
    ],
    ids=["plain", "default", "compiled"],
)
def test_nccl_gives_the_model_of_one_plain_process(cli, store, recipe, tmp_path, settings, fast):
    """On one GPU too, a launched rank goes through DDP and NCCL."""
    gpus = max(count for count in (1, 2, 4) if count <= torch.cuda.device_count())
    overrides = (f"--set={each}" for each in (settings, "arch=tiny:wide", "lr=0.02", "phase.2.size=16"))
    train = (store, "--schedule", recipe, *overrides, "--out")
    run(*FASTIMAGENET, *LAUNCH, "--gpus", gpus, *train, tmp_path / "nccl", *fast).ok()
    cli("train", *train, tmp_path / "alone", "--no-cuda-graphs").ok()
    together, alone = (load_file(tmp_path / name / "model.safetensors") for name in ("nccl", "alone"))
    torch.testing.assert_close(together, alone, rtol=1e-2, atol=5e-3)


@pytest.mark.gpu
def test_an_fp16_resnet_learns_drawn_shapes_on_a_gpu(cli, tmp_path):
    """Needs no data from outside, unlike the run on Imagenette."""
    draw_image_set(tmp_path / "images", train_per_class=160, val_per_class=40)
    cli("prep", "resize-imagenet", tmp_path / "images", tmp_path / "data", "--for", "demo").ok()
    settings = ("--set=arch=resnet18", "--set=precision=fp16", "--set=init_bn0=true")
    train = (tmp_path / "data", "--schedule", "demo", *settings, "--out", tmp_path / "run")
    run(*FASTIMAGENET, *LAUNCH, "--gpus", 1, *train).ok()
    assert rows_of(tmp_path / "run")[-1].top1 > 80


NCCL_FAILURE = (
    "NCCL error in: NCCLUtils.cpp:93, NCCL version 2.28.9\n{}: It failed. \nLast error:\n{}\nException raised"
)


@pytest.mark.parametrize(
    ("kind", "last_error", "starting", "restarts"),
    [
        ("ncclInvalidUsage", "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000", True, False),
        ("ncclSystemError", "Error while creating shared memory segment /dev/shm/nccl-Xx (size 9637888)", False, False),
        ("ncclRemoteError", "socketProgress: Connection closed by remote peer b<47862>", True, True),
        ("ncclSystemError", "NET/IB : Got completion with error 12", False, True),
    ],
)
def test_nccls_last_error_is_kept_and_only_a_lost_peer_is_worth_a_restart(
    monkeypatch, kind, last_error, starting, restarts
):
    monkeypatch.setenv("RANK", "3")
    failure = collective_failure(RuntimeError(NCCL_FAILURE.format(kind, last_error)), starting)
    assert f"Last error: {last_error}." in str(failure)
    assert isinstance(failure, LostPeerError) == restarts
