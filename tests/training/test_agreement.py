"""What the ranks have to agree on: their weights, and when to stop."""

import os
import signal

import pytest
import torch
from ranks import on_ranks
from support import assert_same_run, checkpoints_in

import fastimagenet as fi
from fastimagenet.training.context import OpenRun


class FlipOneBit(fi.Callback):
    def on_step(self, run):
        if run.rank == 1 and run.step == 8:  # the last of the second epoch
            run.network.state_dict()[os.environ["TENSOR"]].view(torch.int32)[0].bitwise_xor_(torch.tensor(1))


@pytest.mark.parametrize("tensor", ["0.weight", "1.running_var"])
def test_ranks_that_differ_in_one_bit_stop_before_they_validate_or_save(store, recipe, tmp_path, tensor):
    words = ("train", store, "--schedule", recipe, "--out", tmp_path, "--device=cpu", "--set=arch=tiny:resnet")
    outcome = on_ranks(2, *words, f"--set=callbacks={__name__}:FlipOneBit", TENSOR=tensor)
    outcome.refused("Stopped in epoch 1: the weights on rank 1 differ from those on rank 0")
    assert (checkpoints_in(tmp_path), outcome.out.count("~~1")) == (["epoch-00001-step-0000000.safetensors"], 0)


class AskToStop(fi.Callback):
    def on_step(self, run):
        if run.step == int(os.environ["STOP_AT"]):
            os.kill(os.getpid(), signal.SIGTERM)


def test_a_request_to_stop_is_heeded_in_an_epoch_too_short_for_a_poll(quick_train, tmp_path, monkeypatch):
    def train(name, stop_at):
        monkeypatch.setenv("STOP_AT", str(stop_at))
        return quick_train(name, {"val_every": 10}, callbacks=[AskToStop()])

    monkeypatch.setattr(OpenRun, "log_and_poll_steps", lambda _: (50, 50))  # as on a GPU
    with pytest.raises(fi.StoppedError):
        train("run", 1)
    assert checkpoints_in(tmp_path / "run") == ["epoch-00001-step-0000000.safetensors"]
    train("run", 0)
    train("unbroken", 0)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
