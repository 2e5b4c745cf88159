"""Kills, signals, hangs and lost machines, on real processes."""

import os
import random
import shutil
import signal
import sys
import time
from functools import partial

import pytest
import torch
from ranks import on_ranks
from safetensors.torch import load_file
from support import assert_same_run, checkpoints_in, files_of, run, wait_until

from fastimagenet.models.weight_files import newest_checkpoint
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training import trainer


@pytest.fixture
def command(store, long_recipe):
    return lambda out, *more: ("train", store, "--schedule", long_recipe, "--out", out, "--device", "cpu", *more)


def die_halfway_through_the_second_checkpoint():
    sync, written = os.fsync, []

    def sync_or_die(descriptor):
        if "/checkpoints/" in (path := os.readlink(f"/proc/self/fd/{descriptor}")):
            written.append(path)
            if len(written) == 2:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
                signal.raise_signal(signal.SIGKILL)
        sync(descriptor)

    os.fsync = sync_or_die


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.lengthy
def test_kills_at_random_moments_change_nothing(command, unbroken, tmp_path, kills):
    chance, run = random.Random(0), tmp_path / "run"

    def kill_one(ranks):
        before = checkpoints_in(run)[-1:]
        if number % 4 == 0:
            time.sleep(chance.uniform(0, 0.6))  # while it starts, or soon after
        else:
            wait_until(lambda: checkpoints_in(run)[-1:] != before, pause=0)
            time.sleep(chance.uniform(0, 0.01))
        if number % 4 == 1:  # in the middle of a checkpoint
            wait_until(lambda: any(run.glob("checkpoints/*.partial")), pause=0)
        ranks[0 if number % 4 == 1 else chance.randrange(2)].kill()

    # Kills from outside may all miss that instant.
    saving = command(run, "--checkpoint-minutes", 0)
    assert on_ranks(2, *saving, before=die_halfway_through_the_second_checkpoint).code != 0
    assert len(checkpoints_in(run)) == len(list(run.glob("checkpoints/*.partial"))) == 1
    for number in range(kills):  # noqa: B007 (read by kill_one)
        assert on_ranks(2, *saving, meddle=kill_one).code != 0
    on_ranks(2, *command(run)).ok()
    assert_same_run(run, unbroken)
    records = RunFolder(run).read_metrics()
    assert any(record["kind"] == "start" and record["step"] for record in records)  # some resumed in mid-epoch
    epochs, expected = (
        [r for r in each if r["kind"] == "epoch"] for each in (records, RunFolder(unbroken).read_metrics())
    )
    assert [each["loss"] for each in epochs] == pytest.approx([each["loss"] for each in expected])


@pytest.mark.parametrize("name", ["SIGTERM", pytest.param("SIGUSR1", marks=pytest.mark.slow)])
@pytest.mark.lengthy
def test_a_signal_to_one_rank_stops_all_at_the_same_step(store, recipe, tmp_path, name):
    def command(out):
        return ("train", store, "--schedule", recipe, "--out", tmp_path / out, "--device", "cpu")

    outcome = on_ranks(2, *command("run"), TROUBLE=f"{name}:1:10")
    assert (outcome.code, "Saved after step 2 of epoch 1" in outcome.err) == (75, True)
    assert checkpoints_in(tmp_path / "run")[-1] == "epoch-00001-step-0000002.safetensors"
    shutil.copytree(tmp_path / "run", tmp_path / "moved")
    for processes, out in ((2, "run"), (2, "unbroken"), (4, "moved")):
        on_ranks(processes, *command(out)).ok()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    moved, expected = (load_file(tmp_path / out / "model.safetensors") for out in ("moved", "run"))
    torch.testing.assert_close(moved, expected, rtol=1e-4, atol=1e-5)


def test_a_stop_during_validation_does_not_wait_for_it(cli, store, recipe, tmp_path, monkeypatch):
    command = ("train", store, "--schedule", recipe, "--device", "cpu", "--out")
    validate, asks = trainer.validate, iter([False, True, True])
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "validate", lambda *given, **_: validate(*given[:-1], lambda: next(asks)))
        assert cli(*command, tmp_path / "run").code == 75
    assert checkpoints_in(tmp_path / "run") == ["epoch-00000-step-0000004.safetensors"]
    for out in ("run", "unbroken"):
        cli(*command, tmp_path / out).ok()
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.lengthy
@pytest.mark.parametrize(("processes", "phrase"), [(1, "no progress for 4 s"), (2, "Timed out")])
def test_a_hang_ends_with_a_message(store, recipe, tmp_path, processes, phrase):
    command = ("train", store, "--schedule", recipe, "--out", tmp_path, "--device", "cpu", "--timeout", 3)
    outcome = on_ranks(processes, *command, TROUBLE=f"hang:{processes - 1}:3")
    assert outcome.code != 0
    assert phrase in outcome.err and "raise --timeout" in outcome.err and "Traceback" not in outcome.err
    assert processes == 2 or "tiny.py" in outcome.err


@pytest.mark.lengthy
def test_machines_keep_their_own_copies_and_any_one_is_enough(command, unbroken, tmp_path):
    homes = [tmp_path / name for name in "abc"]
    for home in homes:
        home.mkdir()

    def kill_midway(ranks):
        wait_until(lambda: all(checkpoints_in(home / "run")[-1:] > ["epoch-00002"] for home in homes[:2]), pause=0)
        ranks[0].kill()

    assert on_ranks(2, *command("run"), homes=homes[:2], meddle=kill_midway, GATE=tmp_path).code != 0
    assert newest_checkpoint(RunFolder(homes[1] / "run")).position.epoch >= 2
    assert "Resuming at epoch" in on_ranks(2, *command("run"), homes=[homes[2], homes[1]]).ok().err
    on_ranks(2, *command("run"), homes=homes[:2]).ok()  # the lost one catches up
    for home in homes:
        assert_same_run(home / "run", unbroken)
        assert sum(record["kind"] == "epoch" for record in RunFolder(home / "run").read_metrics()) == 12


def test_machines_that_share_the_folder_have_one_writer(command, unbroken, tmp_path):
    on_ranks(2, *command(tmp_path / "run"), homes=[tmp_path, tmp_path]).ok()
    assert_same_run(tmp_path / "run", unbroken)
    assert files_of(tmp_path / "run").keys() == files_of(unbroken).keys()


def test_nohup_keeps_a_closed_terminal_from_stopping_the_run():
    program = "from fastimagenet.training.stopping import stop_signals; print(stop_signals())"
    for setting in (signal.SIG_DFL, signal.SIG_IGN):
        outcome = run(sys.executable, "-c", program, preexec_fn=partial(signal.signal, signal.SIGHUP, setting))
        assert ("SIGHUP" in outcome.ok().out) == (setting == signal.SIG_DFL)
