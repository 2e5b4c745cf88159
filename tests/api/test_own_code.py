"""The user's objective, augmentation and callbacks, as objects and by name."""

import importlib
import json
import os
import random
import signal
import sys
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from ranks import on_ranks
from safetensors.torch import load_file
from support import assert_same_run, metrics_of
from torch import nn
from torch.nn.utils import prune
from torchvision.transforms import v2
from tracing import trace_in_place_of_capturing

import fastimagenet as fi
from fastimagenet import user_code


def cross_entropy(network, batch):
    return F.cross_entropy(network(batch.images).float(), batch.targets)


def with_terms(network, batch):
    """Calls the layers itself, and reads everything that a batch carries."""
    logits = batch.images
    for layer in network.children():
        logits = layer(logits)
    loss = (F.cross_entropy(logits.float(), batch.targets, reduction="none") * (1 + batch.indices % 2)).mean()
    return {"loss": loss / (1 + batch.step), "at_epoch": batch.epoch, "mean_index": batch.indices.float().mean()}


def shake(images, labels):
    return images * random.uniform(0.5, 1) + np.random.rand() * torch.randn_like(images)


class Count(fi.Callback):
    def __init__(self):
        self.seen = {"steps": 0, "sum": torch.zeros(())}

    def on_step(self, run):
        self.seen["steps"] += 1
        self.seen["sum"] += run.step
        if os.environ.get("STOP_AT") == str(run.step):
            signal.raise_signal(signal.SIGTERM)

    def on_epoch(self, run, metrics):
        metrics |= {"counted": self.seen["steps"], "sum": self.seen["sum"], "top1": -1}

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


def choice_in(run):
    return json.loads((run / "run.json").read_text())["starts"][-1]["step"]


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes mine.py into the current folder, and forgets the one imported before."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text, name="mine"):
        (tmp_path / f"{name}.py").write_text(text)
        for each in ("mine", name):
            sys.modules.pop(each, None)

    return write


def test_an_objective_equal_to_the_built_in_one_gives_the_same_weights(quick_train, tmp_path):
    quick_train("built-in", {"mixup": 0.5})
    quick_train("own", {"mixup": 0.5}, objective=cross_entropy)
    assert_same_run(tmp_path / "own", tmp_path / "built-in")


@pytest.mark.lengthy
def test_code_by_name_resumes_exactly_and_is_the_same_on_any_processes(store, recipe, tmp_path):
    names = {"objective": "with_terms", "augment": "shake"}
    keys = [f"--set={key}=api.test_own_code:{name}" for key, name in names.items()]
    keys += ['--set=callbacks=["api.test_own_code:Count"]', "--device=cpu", "--checkpoint-minutes=0"]
    command = ("train", store, "--schedule", recipe, *keys, "--out")
    on_ranks(1, *command, tmp_path / "one").ok()
    on_ranks(2, *command, tmp_path / "two").ok()
    assert on_ranks(2, *command, tmp_path / "resumed", STOP_AT=6).code == 75
    on_ranks(2, *command, tmp_path / "resumed").ok()
    assert_same_run(tmp_path / "resumed", tmp_path / "two")
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("one", "two")), atol=1e-4, rtol=0
    )
    epochs = metrics_of(tmp_path / "resumed", "epoch")
    assert [(each["counted"], each["sum"]) for each in epochs] == [(4, 10), (8, 36), (12, 78), (19, 190)]
    table = (tmp_path / "resumed/log.tsv").read_text().splitlines()[1:]
    validated = [float(line.split("\t")[2]) for line in table]
    assert [each["top1"] for each in epochs] == pytest.approx(validated, abs=1e-3)
    assert -1 not in validated  # which `Count` wrote over its top-1
    one, two = (
        [(each["at_epoch"], each["mean_index"]) for each in metrics_of(tmp_path / name, "steps")]
        for name in ("one", "two")
    )
    assert np.allclose(one, two)
    assert [epoch for epoch, _ in two] == [0] * 4 + [1] * 4 + [2] * 4 + [3] * 7


def test_a_capturable_objective_is_captured(quick_train, tmp_path, monkeypatch, device, exact_convolutions):
    arguments = {
        "objective": with_terms,
        "augment": v2.CutMix(num_classes=10),
        "device": device,
        "callbacks": [Count()],
    }
    quick_train("plain", cuda_graphs=False, **arguments)
    if device == "cpu":
        trace_in_place_of_capturing(monkeypatch.setattr)
    quick_train("fast", compile="off", **arguments)
    assert (choice_in(tmp_path / "fast")["captured"], choice_in(tmp_path / "fast")["checked"]) == (True, True)
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("fast", "plain")))
    fast, plain = ([each["mean_index"] for each in metrics_of(tmp_path / name, "steps")] for name in ("fast", "plain"))
    assert fast == plain


@pytest.mark.parametrize("kept_as", ["number", "tensor"])
def test_a_value_that_a_callback_changes_is_never_frozen(quick_train, tmp_path, monkeypatch, capsys, device, kept_as):
    def train(name, **options):
        setting = {"weight": 1.0 if kept_as == "number" else torch.ones((), device=device)}

        class Halve(fi.Callback):
            def on_epoch(self, run, metrics):
                setting["weight"] *= 0.5

        def weighted(network, batch):
            return setting["weight"] * cross_entropy(network, batch)

        quick_train(name, objective=weighted, callbacks=[Halve()], device=device, **options)
        return load_file(tmp_path / name / "model.safetensors")

    plain = train("plain", cuda_graphs=False)
    if device == "cpu":
        trace_in_place_of_capturing(monkeypatch.setattr)
    torch.testing.assert_close(train("fast", cuda_graphs=True), plain, atol=1e-3, rtol=0)
    assert ("a callback changed objective.setting.weight" in capsys.readouterr().err) == (kept_as == "number")


def test_a_callback_may_change_weights_and_forget_eval_mode(quick_train, tmp_path):
    class Prune(fi.Callback):
        def on_step(self, run):
            assert run.network.training
            run.network.eval()[0].weight.data[:2] = 0

    quick_train(keys={"precision": "bf16"}, callbacks=[Prune()], half_on_cpu=True)
    weights = load_file(tmp_path / "run/model.safetensors")["0.weight"]
    assert (weights[:2].any(), weights[2:].all()) == (False, True)
    assert not torch.equal(weights, weights.bfloat16().float())  # the others kept their fp32 masters


def calling(hook, change):
    return type("Change", (fi.Callback,), {hook: lambda self, run, *_: change(run.network)})()


def first(network, kind):
    return next(each for each in network.modules() if isinstance(each, kind))


@pytest.mark.parametrize(
    ("hook", "change", "phrase"),
    [
        ("on_step", lambda net: setattr(net[0].weight, "data", net[0].weight.data * 1), "unfroze 0.weight,"),
        ("on_step", lambda net: setattr(first(net, nn.BatchNorm2d), "running_var", torch.ones(8)), "running_var,"),
        ("on_start", lambda net: net[0].requires_grad_(False), "unfroze 0.weight,"),
        ("on_start", lambda net: net.append(nn.Linear(10, 10)), "replaced, added"),
        ("on_epoch_start", lambda net: prune.l1_unstructured(first(net, nn.Linear), "weight", 0.5), "weight_mask"),
        ("on_epoch", lambda net: net[0].weight.data.mul_(0.5), "changed 0.weight, so the saved weights would not"),
        ("on_validation", lambda net: net(torch.randn(2, 3, 32, 32)), "call eval() before"),
    ],
)
def test_a_change_that_would_give_a_wrong_accuracy_is_refused(quick_train, tmp_path, hook, change, phrase):
    with pytest.raises(fi.UserError) as refusal:
        quick_train(callbacks=[calling(hook, change)])
    assert phrase in str(refusal.value)
    assert not list(tmp_path.glob("run/*.safetensors"))


def test_a_change_at_each_epochs_start_is_made_once_and_validated(quick_train, store, tmp_path, monkeypatch):
    def train(name):
        return quick_train(
            name, callbacks=[calling("on_epoch_start", lambda net: net[0].weight.data.mul_(0.5)), Count()]
        )

    result = train("unbroken")
    assert fi.evaluate(store, result.out, arch="tiny:troubled", device="cpu").top1 == result.top1
    for step in (3, 4):  # within an epoch, and after its last step
        monkeypatch.setenv("STOP_AT", str(step))
        with pytest.raises(fi.StoppedError):
            train("resumed")
    train("resumed")
    assert_same_run(tmp_path / "resumed", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("augment", "warned"), [(v2.RandomApply([v2.ColorJitter(0.1)]), True), (v2.RandomRotation(15), False)]
)
def test_an_augmentation_that_takes_pixels_to_be_from_0_to_1_is_pointed_out(quick_train, capsys, augment, warned):
    quick_train(augment=augment, epochs=3)
    assert ("cuts the normalised images down" in capsys.readouterr().err) == warned


class Record(fi.Callback):
    def __init__(self, stops_on_rank=0):
        self.calls, self.stops_on_rank = [], stops_on_rank
        for hook in ("on_start", "on_epoch_start", "on_log", "on_validation", "on_epoch", "on_end", "on_error"):
            setattr(self, hook, partial(self.note, hook))

    def note(self, hook, run, *_):
        self.calls.append((hook.removeprefix("on_"), run.epoch, run.step))
        if hook == "on_log" and run.rank == self.stops_on_rank:
            run.stop()


def test_hooks_come_in_order_and_stop_waits_for_a_validation(quick_train):
    result = quick_train(keys={"val_every": 2}, callbacks=[record := Record()])
    first_epoch = [("epoch_start", 0, 0), ("log", 0, 2), ("epoch", 0, 2)]
    second_epoch = [("epoch_start", 1, 2), ("log", 1, 4), ("validation", 1, 4), ("epoch", 1, 4)]
    assert record.calls == [("start", 0, 0), *first_epoch, *second_epoch, ("end", 1, 4)]
    assert [row.epoch for row in result.history] == [1]


def stop_from_the_last_rank(store, recipe, out):
    callbacks = [Record(stops_on_rank=1)] if os.environ["RANK"] == "1" else []
    assert len(fi.train(store, recipe, out, callbacks=callbacks, device="cpu").history) == 1


@pytest.mark.lengthy
def test_a_callback_on_one_rank_stops_all(store, recipe, tmp_path):
    on_ranks(2, before=partial(stop_from_the_last_rank, store, recipe, tmp_path)).ok()


class TwoHeads(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body, self.other = tiny.resnet(num_classes), nn.Linear(num_classes, 1)

    def forward(self, images):
        logits = self.body(images)
        return {"logits": logits, "other": self.other(logits)}


def test_a_network_may_return_anything_that_has_logits(quick_train, tmp_path):
    def both(network, batch):
        output = network(batch.images)
        return F.cross_entropy(output["logits"], batch.targets) + output["other"].square().mean()

    network = TwoHeads(10)
    before = network.other.weight.clone()
    assert quick_train(network=network, objective=both).top5 > 0
    assert torch.equal(network.other.weight, before)
    assert not torch.equal(load_file(tmp_path / "run/model.safetensors")["other.weight"], before)
    with pytest.raises(fi.UserError, match=r"does not depend on other\.weight"):
        quick_train("unused", network=TwoHeads)


def test_a_librarys_network_gets_advice_though_it_was_given_as_an_object(quick_train):
    with pytest.raises(fi.UserError, match="Change that phase's size"):
        quick_train(network=nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 10)))


class Forgetful(fi.Callback):
    def state_dict(self):
        return {"best": np.float32(1)}


class Unsavable(Forgetful):
    def load_state_dict(self, state):
        self.best = state["best"]


class Trainable(nn.Linear):
    def forward(self, network, batch):
        return cross_entropy(network, batch)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ({"objective": lambda outputs, targets, weights: 0}, "cannot be called as <lambda>(network, batch)"),
        ({"objective": lambda network, batch: network(batch.images).sum(1)}, "'loss' has the shape [25]"),
        ({"objective": lambda network, batch: {"total": cross_entropy(network, batch)}}, 'has the key "loss"'),
        ({"objective": lambda network, batch: cross_entropy(network, batch).detach()}, "Do not detach"),
        ({"objective": lambda *given: dict.fromkeys(["loss", "lr"], cross_entropy(*given))}, "a term named 'lr'"),
        ({"objective": Trainable(1, 1)}, "only the network's are trained"),
        ({"augment": lambda images, labels: images[:, :, :8]}, "images of the shape that it was given"),
        ({"augment": lambda images, labels: (images, labels.float())}, "shares of shape [25, 10]"),
        ({"callbacks": [Unsavable()]}, "Unsavable.state_dict() holds something"),
        ({"callbacks": [Forgetful()]}, "only one of state_dict and load_state_dict"),
        ({"objective": nn.CrossEntropyLoss()}, "is a loss of (outputs, targets)"),
        ({"objective": F.cross_entropy}, "is a loss of (outputs, targets)"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "Give the optimizer's class, SGD"),
        ({"keys": {"objective": "absent:loss"}}, "No module named 'absent'"),
        ({"keys": {"callbacks": ["tiny:Neuron"]}}, "is not a callback"),
    ],
)
def test_code_that_does_not_fit_is_refused_with_the_cause(quick_train, arguments, phrase):
    with pytest.raises(fi.UserError) as refusal:
        quick_train(**arguments)
    assert phrase in str(refusal.value)


BUGS = {
    "arch": "import tiny\ndef code(num_classes):\n    network = tiny.resnet(num_classes)\n"
    "    network.register_forward_pre_hook(lambda _, inputs: inputs[0].view(7))\n    return network\n",
    "objective": "\n\ndef code(network, batch):\n    open('absent.txt')\n",
    "augment": "\n\n\nimport absent_library\n",
}


@pytest.mark.parametrize("key", BUGS)
def test_a_bug_in_the_users_code_keeps_its_line(cli, module, store, recipe, tmp_path, key):
    module(BUGS[key])
    with pytest.raises((RuntimeError, FileNotFoundError, ImportError)) as failure:
        cli("train", store, "--schedule", recipe, "--out", tmp_path / "run", f"--set={key}=mine:code", "--device=cpu")
    assert [entry.lineno + 1 for entry in failure.traceback if str(entry.path).endswith("mine.py")] == [4]


def test_a_change_in_the_code_or_in_what_it_imports_is_refused(quick_train, module, tmp_path):
    def start():
        (tmp_path / "run/model.safetensors").unlink(missing_ok=True)
        quick_train(keys={"objective": "mine:loss"})

    module("SCALE = 1", "scales")
    module("from scales import SCALE\ndef loss(network, batch):\n    return SCALE * network(batch.images).mean()\n")
    start()
    module("# A comment changes nothing.\nSCALE = (1)", "scales")
    start()
    module("SCALE = 2", "scales")
    with pytest.raises(fi.UserError, match=r"scales\.py \(objective mine:loss\)"):
        start()
    with pytest.raises(fi.UserError, match="objective was mine:loss, now"):
        quick_train(objective=cross_entropy)


def scaled(network, batch, scale):
    return scale * cross_entropy(network, batch)


def head(layer):
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), layer, nn.Linear(12, 10))


@pytest.mark.parametrize(
    ("key", "make"),
    [
        ("objective", lambda setting: partial(scaled, scale=setting)),
        ("objective", lambda setting: lambda network, batch: scaled(network, batch, setting)),
        ("augment", v2.RandomRotation),
        ("network", lambda setting: head(nn.ReLU() if setting == 1 else nn.Tanh())),
    ],
)
def test_a_finished_run_refuses_an_object_with_other_settings(quick_train, key, make):
    def made(setting):
        torch.manual_seed(0)
        return {key: make(setting)}

    result = quick_train(epochs=3, **(used := made(1)))
    assert quick_train(epochs=3, **used) == quick_train(epochs=3, **made(1)) == result
    with pytest.raises(fi.UserError, match=rf"inputs have changed since it began: .* \({key} "):
        quick_train(epochs=3, **made(2))


def test_code_that_was_an_object_and_is_now_named_has_not_changed(quick_train, capsys):
    quick_train(objective=cross_entropy, epochs=3)
    quick_train(keys={"objective": f"{__name__}:cross_entropy"}, epochs=3)
    assert "changed" not in capsys.readouterr().err


def test_a_file_edited_after_its_import_is_not_recorded_as_what_ran(quick_train, module, tmp_path, capsys):
    def train(name):
        quick_train(name, {"objective": "mine:loss"}, epochs=3)
        code = json.loads((tmp_path / name / "run.json").read_text())["code"]
        return code, "the old code runs" in capsys.readouterr().err

    module(text := "def loss(network, batch):\n    return network(batch.images).square().mean()\n")
    old, _ = train("first")
    (tmp_path / "mine.py").write_text(text.replace("square", "abs"))
    assert train("stale") == (old, True)
    importlib.reload(sys.modules["mine"])
    new, warned = train("reloaded")
    assert (new == old, warned) == (False, False)


def test_resuming_with_a_network_of_another_shape_is_refused(quick_train, tmp_path):
    quick_train(network=head(nn.ReLU()), epochs=3)
    (tmp_path / "run/model.safetensors").unlink()
    with pytest.raises(fi.UserError, match=r"its settings \(network"):
        quick_train(network=head(nn.Linear(12, 12)), epochs=3)


def test_settings_that_the_recipe_overrules_are_pointed_out(quick_train, capsys):
    network = head(nn.ReLU())
    network.classes = list("abcdefghij")
    keys = {"sampling": "balanced", "class_weights": "balanced", "weight_decay": 0.001}
    quick_train(keys=keys, optimizer=partial(torch.optim.SGD, lr=1e-9, weight_decay=0), network=network, epochs=3)
    said = capsys.readouterr().err
    phrases = ["lr overrules", "weight_decay of 0.001 overrules", "rare classes twice", "wrong head"]
    assert [phrase for phrase in phrases if phrase not in said] == []


def test_the_files_of_a_package_are_found_without_running_it(module, tmp_path):
    files = {
        "lab/__init__.py": "raise SystemExit",
        "lab/losses/main.py": "import fastimagenet\nfrom . import near\nfrom ..far import x\ndef f(): import top",
        **dict.fromkeys(["lab/losses/near.py", "lab/far.py", "top.py", "lab/unused.py"], ""),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert user_code.source_files("lab.losses.main:f").keys() == files.keys() - {"lab/unused.py"}


def test_a_misspelt_hook_is_pointed_out(quick_train, capsys):
    class Watch(fi.Callback):
        def on_epoch_end(self, run, metrics):
            pass

    quick_train(callbacks=[Watch()], epochs=3)
    assert "Watch.on_epoch_end is not a hook" in capsys.readouterr().err


def test_a_run_stays_in_its_folder_when_the_working_directory_changes(store, recipe, tmp_path, monkeypatch):
    class Move(fi.Callback):
        def on_start(self, run):
            os.chdir("elsewhere")

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    fi.train(store, recipe, "run", overrides={"size": 16}, device="cpu", tensorboard=True, callbacks=[Move()])
    assert not list((tmp_path / "elsewhere").iterdir())
    assert (tmp_path / "run/model.safetensors").exists()
    assert list((tmp_path / "run/tensorboard").iterdir())
