"""Kept checkpoints, and runs that extend, branch from or cool down another."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from support import assert_same_run, checkpoints_in, files_of, metrics_of, rows_of

import fastimagenet as fi
from fastimagenet.models.weight_files import read_checkpoint
from fastimagenet.utils.console import show_messages

STEADY = (
    'arch = "tiny:resnet"\nranks = 2\nprecision = "fp32"\nwarmup_epochs = 1\n'
    "[[phase]]\nepochs = 4\nsize = 16\nsource = 32\nbatch = 25\nlr = 0.02\n"
)
MIXED = {"ema": 0.9, "mixup": 0.4, "cutmix": 1.0}
# All that is counted in epochs or measured against the peak rate.
BY_LENGTH = {"ema_warmup": "follow", "mix_off_epoch": 2, "max_momentum": 0.95, "decoupled_decay": True, "lr_floor": 0.1}
SECOND = "kept/epoch-00002.safetensors"


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    path = tmp_path_factory.mktemp("steady") / "steady.toml"
    path.write_text(STEADY)
    return path


@pytest.fixture(scope="module")
def parent(store, steady, tmp_path_factory):
    """A finished run of `steady` with seed 3, never to be changed."""
    out = tmp_path_factory.mktemp("parent")
    fi.train(store, steady, out, seed=3, keep_epochs=[2], device="cpu")
    return out


@pytest.fixture
def command(store, steady, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    show_messages(True)
    return lambda out, *more: ("train", store, "--schedule", steady, "--device=cpu", "--out", out, *more)


class Interrupt(fi.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, run):
        if run.step == self.step:
            raise KeyboardInterrupt


def kept_in(run):
    return sorted(int(path.stem[-5:]) for path in Path(run).glob("kept/*"))


def assert_same_state(run, expected):
    """The weights, their averages, the optimizer's state, the loss scale and the unrounded table."""
    ours, theirs = (read_checkpoint(max(each.glob("checkpoints/*"))) for each in (run, expected))
    assert ours.tensors.keys() == theirs.tensors.keys()
    assert {name.partition(".")[0] for name in ours.tensors} == {"model", "ema", "optimizer", "scale"}
    assert [name for name, each in ours.tensors.items() if not torch.equal(each, theirs.tensors[name])] == []
    assert [row._replace(hours=0) for row in ours.position.rows] == [r._replace(hours=0) for r in theirs.position.rows]
    assert_same_run(run, expected)


@pytest.mark.parametrize(
    ("processes", "keys"),
    [
        (1, {"optimizer": "sgd"} | BY_LENGTH),
        (1, {"optimizer": "adamw", "lr_shape": "cosine", "decay_epochs": 1, "lr_at": "epoch-start", "val_every": 3}),
        (1, {"optimizer": "muon", "ema_warmup": "none"}),
        pytest.param(1, {"optimizer": "torch:RMSprop"}, marks=pytest.mark.lengthy),
        pytest.param(2, {"optimizer": "sgd"}, marks=pytest.mark.lengthy),
        pytest.param(2, {"optimizer": "adamw"} | BY_LENGTH, marks=pytest.mark.lengthy),
        pytest.param(2, {"optimizer": "muon"} | BY_LENGTH, marks=pytest.mark.lengthy),
    ],
    ids=lambda value: value["optimizer"] if isinstance(value, dict) else value,
)
def test_a_cooled_down_run_equals_one_with_that_schedule_from_the_start(cli, command, tmp_path, processes, keys):
    def train(out, *more):
        words = command(tmp_path / out, *(f"--set={key}={json.dumps(each)}" for key, each in (MIXED | keys).items()))
        return (cli(*words, *more) if processes == 1 else on_ranks(processes, *words, *more)).ok()

    train("long", "--keep-epochs=2", "--seed=5")
    said = train("cooled", "--continue-from", tmp_path / "long" / SECOND, "--cool-down=1").err
    train("whole", "--set=epochs=3", "--set=decay_epochs=1", "--seed=5")
    assert_same_state(tmp_path / "cooled", tmp_path / "whole")
    assert metrics_of(tmp_path / "cooled", "epoch")[-1]["lr"] == pytest.approx(0.02 * keys.get("lr_floor", 0))
    assert "jumps" not in said and "afresh" not in said and "another result" not in said


@pytest.mark.lengthy
def test_a_dynamic_loss_scale_goes_on_in_a_cool_down_and_starts_afresh_under_another_recipe(
    store, steady, tmp_path, monkeypatch
):
    monkeypatch.setattr("fastimagenet.training.context.dtype_for", lambda *_: torch.float16)

    def train(out, keys=None, **more):
        keys = MIXED | {"precision": "fp16", "loss_scale": "dynamic"} | (keys or {})
        fi.train(store, steady, tmp_path / out, overrides=keys, device="cpu", half_on_cpu=True, **more)
        return read_checkpoint(max(tmp_path.glob(f"{out}/checkpoints/*"))).tensors

    monkeypatch.setattr("fastimagenet.training.optimizers.master_weights.DYNAMIC_START", 16.0)
    monkeypatch.setattr("fastimagenet.training.optimizers.master_weights.DYNAMIC_GROWTH_STEPS", 3)
    train("long", {"epochs": 2})
    assert train("cooled", continue_from=tmp_path / "long", cool_down=1)["scale.value"] == 64
    train("whole", {"epochs": 3, "decay_epochs": 1})
    assert_same_state(tmp_path / "cooled", tmp_path / "whole")
    assert train("lower", {"epochs": 3, "lr": 0.01}, continue_from=tmp_path / "long")["scale.value"] == 16


@pytest.mark.lengthy
def test_a_cool_down_resumes_without_its_checkpoint_and_outlasts_patience(store, steady, parent, tmp_path):
    def train(out, **more):
        return fi.train(store, steady, tmp_path / out, overrides={"patience": 1, "lr": 1e-12}, device="cpu", **more)

    cooling = {"continue_from": shutil.copytree(parent, tmp_path / "parent"), "cool_down": 4}
    assert len(train("whole", **cooling).history) == 8
    with pytest.raises(KeyboardInterrupt):
        train("broken", callbacks=[Interrupt(12)], checkpoint_minutes=0, **cooling)
    shutil.rmtree(tmp_path / "parent")
    train("broken", **cooling)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_kept_checkpoints_outlive_pruning_and_a_resumed_run_goes_on_keeping(store, steady, tmp_path):
    def train(**more):
        fi.train(store, steady, tmp_path, overrides={"epochs": 7}, device="cpu", checkpoint_minutes=0, **more)

    with pytest.raises(KeyboardInterrupt):
        train(keep_epochs="1", keep_every=2, callbacks=[Interrupt(10)])
    before = files_of(tmp_path / "kept")
    assert kept_in(tmp_path) == [1, 2, 4]
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[Interrupt(13)])
    assert kept_in(tmp_path) == [1, 2, 4, 6]
    train(keep_epochs=[7])
    assert kept_in(tmp_path) == [1, 2, 4, 6, 7]
    assert files_of(tmp_path / "kept").items() > before.items()
    assert len(checkpoints_in(tmp_path)) == 2
    assert read_checkpoint(tmp_path / SECOND).position.model_dump(include={"epoch", "step"}) == {"epoch": 2, "step": 0}
    assert fi.evaluate(store, tmp_path / SECOND, arch="tiny:resnet", device="cpu").top1 == pytest.approx(
        rows_of(tmp_path)[1].top1, abs=1e-3
    )


@pytest.mark.lengthy
def test_a_run_on_s3_keeps_its_checkpoints_and_is_continued_from_there(cli, command, store, steady, bucket, tmp_path):
    def names():
        return {each.key.removeprefix("long/") for each in bucket.objects.filter(Prefix="long/")}

    with pytest.raises(KeyboardInterrupt):
        fi.train(store, steady, "s3://mine/long", device="cpu", keep_every=1, callbacks=[Interrupt(5)])
    cli(*command("s3://mine/long")).ok()
    assert {name for name in names() if "kept" in name} == {f"kept/epoch-0000{each}.safetensors" for each in "1234"}
    said = cli(*command("s3://mine/long", "--epochs=5")).err
    assert "epoch-00004-step-0000000.safetensors, after 4 of" in cli(*shlex.split(said.splitlines()[-1])[1:]).ok().err
    assert bucket.Object("long-5-epochs/model.safetensors").content_length
    cli(*command("cooled", f"--continue-from=s3://mine/long/{SECOND}", "--cool-down=1")).ok()
    assert len(rows_of(tmp_path / "cooled")) == 3
    cli(*command("none", "--continue-from=s3://mine/lon")).refused("no run or checkpoint at s3://mine/lon")


def test_raising_epochs_gives_a_command_that_works_when_pasted(cli, command, tmp_path):
    words = command("-my 'run'", "--set=lr_shape=linear", "--seed=3")
    cli(*words).ok()
    before = files_of(tmp_path / "-my 'run'")
    refusal = cli(*words, "--epochs", 6)
    refusal.refused("of 4 epochs and not 6", "Repeat its command to resume it")
    program, *pasted = shlex.split(refusal.err.splitlines()[-1])
    assert program == "fastimagenet"
    said = cli(*pasted).ok().err
    assert "Warning: The learning rate jumps from 0 to 0.00667" in said
    assert "warmup_epochs was 1.0, now 1.5, phase 1 epochs was 4, now 6" in said
    assert "running it from the start gives another result" in said
    longer = tmp_path / "-my 'run'-6-epochs"
    assert rows_of(longer)[:4] == rows_of(tmp_path / "-my 'run'") and len(rows_of(longer)) == 6
    assert files_of(tmp_path / "-my 'run'") == before
    assert "already finished" in cli(*pasted).ok().err
    again = shlex.split(cli(*pasted, "--epochs=7").err.splitlines()[-1])[1:]
    assert "after 6 of this run's 7 epochs" in cli(*again).ok().err
    assert "--continue-from" not in cli(*words, "--epochs=6", "--set=arch=tiny:wide").err


def test_a_launcher_gives_its_own_command_and_checks_the_checkpoint(cli, store, steady, parent):
    words = ["launch", "one-machine", "--procs=2", "--dry-run", store, "--schedule", steady, "--seed=3"]
    pasted = shlex.split(cli(*words, "--out", parent, "--epochs=6").err.splitlines()[-1])
    assert pasted[:4] == ["fastimagenet", "launch", "one-machine", "--procs=2"]
    assert f"--continue-from={parent} " in cli(*pasted[1:]).ok().out
    cli(*words, f"--out={parent}-new", "--continue-from", parent, "--cool-down=1", "--set=lr_shape=cosine").refused(
        "lowers it from the start"
    )


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        (["--set=optimizer=adamw"], ["optimizer was sgd, now adamw", "The optimizer's state starts afresh"]),
        (["--set=ema=0.9", "--seed=4"], ["the seed was 3, now 4", "The average of the weights starts from"]),
    ],
)
def test_a_branch_says_what_changes(cli, command, parent, change, phrases):
    said = cli(*command("branch", "--continue-from", parent / SECOND, "--set=epochs=3", *change)).ok().err
    assert [each for each in [*phrases, "was 0.02, goes on at 0.02"] if each not in said] == []


def test_what_cannot_be_continued_is_refused(cli, command, parent, store, tmp_path):
    bare = shutil.copytree(parent, tmp_path / "bare", ignore=shutil.ignore_patterns("checkpoints"))
    for words, phrase in (
        (["--continue-from=absent"], "no run or checkpoint at"),
        (["--continue-from", store], "is not a run folder or"),
        (["--continue-from", bare], "nothing in checkpoints/"),
        (["--continue-from", parent / "model.safetensors"], "--set pretrained=FILE"),
        (["--continue-from", parent], "--epochs counts those too"),
        (["--cool-down=2"], "Name that with --continue-from"),
        (["--keep-epochs=2-4"], "such as 30,60"),
        (["--keep-epochs=0"], "from 1"),
    ):
        cli(*command("new", *words)).refused(phrase)
    assert not (tmp_path / "new/run.json").exists()


@pytest.mark.lengthy
def test_a_run_that_was_shortened_with_a_rate_by_epochs_resumes_with_it(cli, command, steady, tmp_path):
    steady_by_epoch = tmp_path / "by-epoch.toml"
    steady_by_epoch.write_text(f'lr_at = "epoch-start"\n{STEADY}')
    shortened = ("--schedule", steady_by_epoch, "--epochs=2")
    cli(*command("earlier", *shortened, "--set=lr_at=epoch-start")).ok()
    assert "already finished" in cli(*command("earlier", *shortened)).ok().err
    cli(*command("new", *shortened, "--log-every=1")).ok()
    assert [metrics_of(tmp_path / run, "steps")[0]["lr"] for run in ("earlier", "new")] == [0, 0.02]


def test_a_schedule_free_run_has_no_weights_within_its_first_epoch(store, steady, tmp_path):
    def train_until(step):
        with pytest.raises(KeyboardInterrupt):
            keys = {"optimizer": "schedule-free-adamw"}
            fi.train(store, steady, tmp_path, overrides=keys, checkpoint_minutes=0, callbacks=[Interrupt(step)])

    train_until(2)
    for weights in (tmp_path, max(tmp_path.glob("checkpoints/*"))):
        with pytest.raises(fi.UserError, match="within the first epoch of a schedule-free run"):
            fi.evaluate(store, weights, arch="tiny:resnet", device="cpu")
    train_until(4)
    score = fi.evaluate(store, max(tmp_path.glob("checkpoints/*")), arch="tiny:resnet", device="cpu")
    assert score.top1 == pytest.approx(rows_of(tmp_path)[0].top1, abs=1e-3)


def focal(network, batch, gamma, scale=1.0):
    losses = F.cross_entropy(network(batch.images), batch.targets, reduction="none")
    return {"loss": scale * ((1 - (-losses).exp()) ** gamma * losses).mean(), "gamma": torch.tensor(float(gamma))}


def test_an_objective_gets_its_options_from_the_command_line(cli, command, tmp_path):
    own = (f"--set=objective={__name__}:focal", "--epochs=1")
    cli(*command("run", *own, "--set=objective_options.gamma=2")).ok()
    assert metrics_of(tmp_path / "run", "steps")[0]["gamma"] == 2
    cli(*command("run", *own, "--set=objective_options.gamma=3")).refused("objective_options was {'gamma': 2}")
    cli(*command("new", *own, "--set=objective_options.gama=2")).refused("'gama'", "takes: gamma, scale.")
    cli(*command("new", *own, "--set=objective_option.gamma=2")).refused("Did you mean 'objective_options'")
