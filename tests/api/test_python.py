"""`pack`, `train` and `evaluate` from a program."""

import json
import sys
from itertools import takewhile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import assert_same_run, metrics_of, run

import fastimagenet as fi
from fastimagenet.data.synthetic import draw_image_set
from fastimagenet.training.data import RunData
from fastimagenet.training.trainer import Trainer

SCRIPT = """
import sys, fastimagenet as fi
source, folder, recipe = sys.argv[1:]
store = fi.pack(source, f"{folder}/data", recipes=recipe, workers=1)
result = fi.train(store, recipe, f"{folder}/run", device="cpu", epochs=3)
assert fi.evaluate(store, f"{folder}/run", arch="tiny:troubled", device="cpu").top1 == result.top1
assert fi.train(f"{folder}/data", recipe, f"{folder}/run", device="cpu", epochs=3) == result
print("done", result.top1)
"""


@pytest.mark.slow
def test_one_script_packs_trains_and_evaluates_under_torchrun(shapes, recipe, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d")
    local = ("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    outcome = run(*torchrun, *local, tmp_path / "script.py", shapes, tmp_path, recipe).ok()
    assert (outcome.out.count("done"), outcome.out.count("~~epoch"), outcome.err.count("Finished.")) == (2, 1, 1)


def test_every_public_name_exists_and_is_documented():
    assert [name for name in fi.__all__ if not getattr(fi, name).__doc__] == []


def test_a_program_and_the_command_line_give_the_same_run(cli, store, recipe, tmp_path):
    result = fi.train(
        store, recipe, tmp_path / "python", overrides={"mixup": 0.2}, epochs=3, seed=np.int64(4), device="cpu"
    )
    words = ("--set=mixup=0.2", "--epochs=3", "--seed=4", "--device=cpu")
    cli("train", store, "--schedule", recipe, "--out", tmp_path / "command", *words).ok()
    assert_same_run(tmp_path / "python", tmp_path / "command")
    assert [row.top1 for row in result.history] == [each["top1"] for each in metrics_of(tmp_path / "python", "epoch")]


def test_a_finished_run_gives_its_result_again_even_without_checkpoints(quick_train, tmp_path):
    result = quick_train()
    assert quick_train() == result
    for checkpoint in tmp_path.glob("run/checkpoints/*"):
        checkpoint.unlink()
    assert np.allclose(quick_train().history, result.history, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ({"tensorbord": True}, "Did you mean 'tensorboard'"),
        ({"lr": 0.1}, "overrides={'lr': 0.1}"),
        ({"device": "gpu"}, "device cannot be 'gpu'"),
        ({"log_every": 0}, "1 or more"),
        ({"seed": 0.5}, "seed cannot be 0.5"),
        ({"objective": "mine:loss"}, "overrides={'objective': 'mine:loss'}"),
        ({"callbacks": [fi.Callback]}, "Give an instance"),
        ({"keys": {"class_weights": [0.0] * 10}}, "no weight above 0"),
        ({"keys": {"class_weights": [1.0, 2.0]}}, "has 2 numbers, and the run has 10 classes"),
    ],
)
def test_bad_arguments_raise_with_the_cause_and_leave_no_run(quick_train, tmp_path, arguments, phrase):
    with pytest.raises(fi.UserError) as refusal:
        quick_train(**arguments)
    assert phrase in str(refusal.value)
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize("arguments", [{"encoding": "png"}, {"exif": "yes"}, {"quality": 500}, {"workers": 0}])
def test_pack_refuses_what_the_command_line_would(shapes, tmp_path, arguments):
    with pytest.raises(fi.UserError, match=f"{next(iter(arguments))} cannot be"):
        fi.pack(shapes, tmp_path / "data", 32, **arguments)
    assert not (tmp_path / "data").exists()


def test_a_loop_that_skips_a_validation_trains_on_the_same_images(quick_train, tmp_path, monkeypatch):
    quick_train("whole")
    validate = Trainer._validate
    monkeypatch.setattr(Trainer, "_validate", lambda trainer, epoch: epoch.number == 1 or validate(trainer, epoch))
    assert [row.epoch for row in quick_train().history] == [0, 2, 3]
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


@pytest.mark.parametrize(("split", "error"), [("train", "had batches for 0 steps"), ("val", "ran out of batches")])
def test_a_run_whose_batches_end_early_fails_and_has_no_result(quick_train, tmp_path, monkeypatch, split, error):
    plans = RunData.plans
    monkeypatch.setattr(
        RunData, "plans", lambda *each: takewhile(lambda plan: plan.place[:2] != (split, 1), plans(*each))
    )
    with pytest.raises(RuntimeError, match=error):
        quick_train(keys={"val_every": 1 if split == "val" else 9})
    assert not (tmp_path / "run/model.safetensors").exists()


def test_out_may_be_any_path_like_object(store, recipe, tmp_path, monkeypatch):
    class Folder:
        def __fspath__(self):
            return str(tmp_path / "run")

    monkeypatch.chdir(tmp_path)
    assert fi.train(store, recipe, Folder(), device="cpu").out == str(tmp_path / "run")
    assert (tmp_path / "run/model.safetensors").exists()


def test_validation_loss_and_per_class_accuracy_are_those_of_a_plain_loop(quick_train, store, tmp_path):
    quick_train(keys={"label_smoothing": 0.1})
    with fi.Loader(store, "val", size=16, source=32, batch=30) as loader, torch.no_grad():
        ((images, labels),) = loader
        logits = fi.load_model(tmp_path / "run", arch="tiny:resnet")(images)
    recalls = {
        name: 100 * (logits.argmax(1) == n)[labels == n].float().mean().item() for n, name in enumerate(loader.classes)
    }
    score, logged = (
        fi.evaluate(store, tmp_path / "run", arch="tiny:resnet", device="cpu"),
        metrics_of(tmp_path / "run", "epoch")[-1],
    )
    assert score.per_class == pytest.approx(recalls)
    assert [score.loss, logged["val_loss"]] == pytest.approx([F.cross_entropy(logits, labels).item()] * 2, rel=1e-5)
    assert logged["mean_per_class"] == pytest.approx(np.mean(list(recalls.values())))


def test_the_gradient_norm_is_what_moves_the_weights_in_any_precision(quick_train, tmp_path):
    class Moves(fi.Callback):
        def on_start(self, run):
            self.before = torch.nn.utils.parameters_to_vector(
                [each.contiguous() for each in run.network.parameters()]
            ).float()

        def on_log(self, run, metrics):
            before = self.before
            self.on_start(run)
            metrics["moved"] = (self.before - before).norm()

    keys = {"momentum": 0.0, "weight_decay": 0.0, "lr": 0.5}
    for precision, tolerance in (("fp32", 1e-4), ("fp16", 0.02)):
        quick_train(
            precision, keys | {"precision": precision}, callbacks=[Moves()], log_every=1, half_on_cpu=True, epochs=3
        )
        steps = metrics_of(tmp_path / precision, "steps")
        assert [each["moved"] for each in steps] == pytest.approx(
            [0.5 * each["gradient_norm"] for each in steps], rel=tolerance
        )


def stage_accuracies(monkeypatch, accuracies):
    from fastimagenet.training import trainer

    validate, staged = trainer.validate, iter(accuracies)
    monkeypatch.setattr(
        trainer, "validate", lambda *given, **more: validate(*given, **more)._replace(top1=next(staged))
    )


def test_patience_ends_the_run_and_the_best_weights_are_kept_across_a_resume(quick_train, tmp_path, monkeypatch):
    class Interrupt(fi.Callback):
        def on_epoch(self, run, metrics):
            if run.epoch == 3:
                raise KeyboardInterrupt

    keys = {"ema": 0.9, "patience": 3, "phase.3.epochs": 5}
    stage_accuracies(monkeypatch, [10, 30, 20, 30, *[30, 25], *[10, 30]])
    with pytest.raises(KeyboardInterrupt):
        quick_train(keys=keys, callbacks=[Interrupt()])
    result = quick_train(keys=keys)
    assert ([row.top1 for row in result.history], result.best_epoch, result.best_top1) == ([10, 30, 20, 30, 25], 1, 30)
    quick_train("short", keys | {"stop_at": "top1=30"})
    assert (tmp_path / "run/best.safetensors").read_bytes() == (tmp_path / "short/model.safetensors").read_bytes()

    (tmp_path / "run/model.safetensors").unlink()  # as after a kill between the last checkpoint and the weights
    assert quick_train(keys=keys).history == result.history
    assert load_file(tmp_path / "run/model.safetensors").keys() == load_file(tmp_path / "run/best.safetensors").keys()


def test_the_best_of_a_continued_run_is_among_its_own_epochs(quick_train, tmp_path, monkeypatch):
    stage_accuracies(monkeypatch, [10, 90, 20, 30, *[40, 50, 45, 44]])
    quick_train("first")
    keys = {"patience": 2, "phase.3.epochs": 8}
    for _ in range(2):  # the second finds it finished
        result = quick_train(keys=keys, continue_from=max(tmp_path.glob("first/checkpoints/*")))
        assert (len(result.history), result.best_epoch, result.best_top1) == (8, 5, 50)


@pytest.mark.usefixtures("quick_train")
def test_a_long_tail_is_warned_of_and_class_weights_take_the_warning_away(recipe, tmp_path, capsys):
    draw_image_set(tmp_path / "images", train_per_class=20, val_per_class=20, short_side=16)
    for split in ("train", "val"):
        for folder in sorted((tmp_path / "images" / split).iterdir())[1:]:
            for image in sorted(folder.iterdir())[1:]:
                image.unlink()
    data = fi.pack(tmp_path / "images", tmp_path / "data", 16, workers=1).root
    keys = {"size": 16, "source": 16, "ranks": 1, "batch": 8, "rect_val": False}
    result = fi.train(data, recipe, tmp_path / "run", overrides=keys, device="cpu")
    said = capsys.readouterr().err
    assert "from 1 to 20 training images" in said
    assert f"Top-1 is {result.top1:.1f}%, but the mean over the classes is only 10.0%, and 9 of 10 classes" in said
    fi.train(data, recipe, tmp_path / "weighted", overrides=keys | {"class_weights": "balanced"}, device="cpu")
    assert "training images, so" not in capsys.readouterr().err
    assert 'class_weights = "balanced"' in json.loads((tmp_path / "weighted/run.json").read_text())["recipe"]
