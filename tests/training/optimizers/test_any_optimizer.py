"""torch's, timm's and the user's optimizers, beside a plain PyTorch loop."""

import copy
import logging
from functools import partial
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from ranks import on_ranks
from safetensors.torch import load_file
from stepping import BATCH, advance, batches, make_step
from torch import nn

import fastimagenet as fi
from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.training.checkpoint import SnapshotBuffers, snapshot
from fastimagenet.training.data import shards_of
from fastimagenet.training.self_check import SelfCheck

pytestmark = pytest.mark.usefixtures("exact_convolutions")
PEAK = ("lr=0.1", "no_bias_wd=true")


class Odd(torch.optim.Optimizer):
    """Noisy SGD whose state comes late, has many types and layouts, and changes its shape."""

    def __init__(self, groups, lr, noise=0.01):
        super().__init__(groups, {"lr": lr, "noise": noise, "weight_decay": 0, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for each in group["params"]:
                state, gradient = self.state[each], each.grad.view(len(each), -1)
                state["sizes"] = [*state.get("sizes", []), float(gradient.norm())]
                if group["steps"] >= 3:
                    state["fine"] = state.get("fine", 1 / 3) + gradient.double().T / 7
                    state["coarse"] = state.get("coarse", 0) + gradient.bfloat16()
                    state["mode"] = "late"
                    gradient = gradient + (state["fine"].T - 1 / 3 + state["coarse"]).float() / 10
                noise = group["noise"] * torch.randn_like(each) * min(*state["sizes"], 1)
                each.data = each - group["lr"] * (gradient.view_as(each) + noise)


class Forgetful(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] /= self.steps
        super().step()


class ScheduleFree(torch.optim.SGD):
    train = eval = torch.optim.SGD.zero_grad


def unsavable(groups, lr):
    return torch.optim.SGD([group | {"hook": lambda: None} for group in groups], lr)


def first_group_only(groups, lr):
    return torch.optim.SGD(groups[:1], lr)


def flattening(groups, lr):
    return torch.optim.SGD([each for group in groups for each in group["params"]], lr)


def buggy(groups, lr):
    return groups[99]


def own(code):
    return f"optimizer={__name__}:{code.__name__}"


def timm_optimizer(name, **options):
    return lambda groups, lr: pytest.importorskip("timm.optim").create_optimizer_v2(groups, name, lr, **options)


REFERENCES = {
    "optimizer=torch:RMSprop optimizer_options.momentum=0.5": partial(torch.optim.RMSprop, momentum=0.5),
    "optimizer=torch:adafactor": torch.optim.Adafactor,
    "optimizer=timm:lamb optimizer_options={betas=[0.8,0.9]}": timm_optimizer("lamb", betas=(0.8, 0.9)),
    "optimizer=timm:lookahead_sgdp": timm_optimizer("lookahead_sgdp"),
}


@pytest.mark.parametrize("keys", REFERENCES)
def test_it_trains_as_in_a_plain_loop(device, keys):
    pytest.importorskip("timm")
    step = make_step(device, *PEAK, "clip_grad=0.1", "head_lr_factor=0.5", *keys.split())
    plain = copy.deepcopy(step.network)
    body, (weight, bias) = list(plain[:7].parameters()), plain[7].parameters()
    groups = [
        {"params": [each for each in body if each.ndim > 1], "weight_decay": 0.05, "factor": 1},
        {"params": [each for each in body if each.ndim == 1], "weight_decay": 0.0, "factor": 1},
        {"params": [weight], "weight_decay": 0.05, "factor": 0.5},
        {"params": [bias], "weight_decay": 0.0, "factor": 0.5},
    ]
    optimizer = REFERENCES[keys](groups, lr=0.1)
    for number, (images, labels, *_) in zip(range(3), batches(device), strict=False):
        plain.zero_grad()
        F.cross_entropy(plain(images), labels).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        for group in optimizer.param_groups:
            group["lr"] = group["factor"] * 0.1 / (number + 1)
        optimizer.step()
    advance(step, 3)
    torch.testing.assert_close(step.weights.state(), dict(plain.state_dict()), rtol=2e-3, atol=2e-4)


def resumes_exactly(device, keys, after):
    first, second = (make_step(device, *PEAK, "precision=fp16", *keys) for _ in range(2))
    advance(first, after)
    saved = SnapshotBuffers().begin(first.state())()
    advance(second, 4)  # loading has to take away what these steps made, as the self-check needs
    second.load_state(saved)
    ends = [advance(each, 3) for each in (first, second)]
    weights = [{name: each for name, each in end.items() if name.startswith("model.")} for end in ends]
    torch.testing.assert_close(*weights, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("after", [0, 1, 3])
@pytest.mark.parametrize("keys", [own(Odd), "optimizer=torch:NAdam"])
def test_it_resumes_bit_for_bit(device, keys, after):
    resumes_exactly(device, [keys], after)


@pytest.mark.slow
def test_each_of_torchs_and_timms_resumes_exactly_or_is_refused():
    names = [f"timm:{name}" for name in pytest.importorskip("timm.optim").list_optimizers()]
    names += [f"torch:{name}" for name in torch.optim.__all__ if name[0].isupper() and name != "Optimizer"]
    refused = set()
    for name in names:
        try:
            with torch.compiler.set_stance("force_eager"):  # Kron would compile for minutes
                resumes_exactly("cpu", [f"optimizer={name}"], 2)
        except fi.UserError:
            refused.add(name)
        except AssertionError as error:
            error.add_note(name)
            raise
    needs_a_gpu = {name for name in refused if name.startswith(("timm:bnb", "timm:fused"))}
    assert refused - needs_a_gpu == {"timm:adahessian", "torch:LBFGS", "torch:Muon", "torch:SparseAdam"}


def test_an_overflow_or_a_dry_run_changes_nothing(device):
    step = make_step(device, *PEAK, own(Odd), "decoupled_decay=true")
    before, (images, labels, *_) = advance(step, 3), next(batches(device))
    advance(step, 1, dry_run=True)
    step(2, 0.1, shards_of(0, 1, 1, BATCH), lambda: Batch(images * torch.inf, labels, labels))
    after = snapshot(step.state())
    assert after.pop("scale.skipped") == 1
    assert all(torch.equal(tensor, before[name]) for name, tensor in after.items() if not name.startswith("scale."))


class OneBatch:
    size, steps, first = 16, 1, SimpleNamespace(steps_before=0)
    sample = property(lambda _: shards_of(0, 1, 1, BATCH))


@pytest.mark.parametrize("steps_before", [0, 3])
def test_the_self_check_leaves_no_trace(device, steps_before):
    checked, left_alone = (make_step(device, *PEAK, own(Odd)) for _ in range(2))
    for step in (checked, left_alone):
        advance(step, steps_before)
    assert SelfCheck(checked, OneBatch(), other_kernels=False).fault() is None
    assert torch.equal(*(advance(step, 3)["model.0.weight"] for step in (checked, left_alone)))


def test_a_borrowed_checkpoint_does_not_bring_its_settings():
    theirs = advance(make_step("cpu", *PEAK, "optimizer=torch:Adam"), 2)
    weights_only = {name: each for name, each in theirs.items() if name.startswith("model.")}
    ends = []
    for saved in (theirs, weights_only):
        step = make_step("cpu", *PEAK, "optimizer=torch:Adam", "optimizer_options.eps=1")
        step.load_state(saved)
        ends.append(advance(step, 1)["model.0.weight"])
    assert torch.equal(*ends)


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ("optimizer=torch:LBFGS", "without a closure"),
        ("optimizer=torch:SparseAdam", "dense gradients"),
        ("optimizer=torch:Adamm", "Did you mean 'Adam'"),
        ("optimizer=torch:Adam optimizer_options.beta=0.9", "Did you mean 'betas'"),
        ("optimizer=torch:Adam optimizer_options.eps=-1", "Invalid epsilon"),
        (own(ScheduleFree), "schedule-free"),
        (own(unsavable), "a checkpoint cannot"),
        (own(first_group_only), "leaves out 7.bias"),
        (f"{own(flattening)} head_lr_factor=2", "Keep the groups apart"),
    ],
)
def test_what_cannot_work_is_refused_before_training(keys, phrase):
    with pytest.raises(fi.UserError, match=phrase):
        make_step("cpu", *keys.split())


def test_a_bug_in_the_users_optimizer_keeps_its_traceback():
    with pytest.raises(IndexError):
        make_step("cpu", own(buggy))


@pytest.mark.parametrize(
    ("keys", "phrase"), [(own(Forgetful), "outside its state_dict"), ("optimizer=torch:Rprop", "has no weight decay")]
)
def test_what_would_go_wrong_silently_gets_a_warning(keys, phrase, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fastimagenet"), "handlers", [caplog.handler])
    make_step("cpu", keys)
    assert phrase in caplog.text


def test_a_class_from_python_gives_the_weights_of_its_name(store, tmp_path):
    recipe = fi.Recipe(ranks=1, precision="fp32", phases=[{"epochs": 1, "size": 16, "batch": 50, "lr": 0.01}])
    fi.train(store, recipe, tmp_path / "class", network=tiny.resnet, optimizer=torch.optim.Adam, device="cpu")
    fi.train(store, recipe.replace(optimizer="torch:Adam"), tmp_path / "name", network=tiny.resnet, device="cpu")
    by_class, by_name = (load_file(tmp_path / run / "model.safetensors") for run in ("class", "name"))
    torch.testing.assert_close(by_class, by_name, rtol=0, atol=0)


@pytest.mark.slow
def test_a_killed_run_resumes_exactly_and_on_another_number_of_processes(store, recipe, tmp_path):
    def train(processes, out, **environment):
        keys = ("optimizer=timm:lamb", "lr=0.01", "freeze=1", "layer_decay=0.8")
        words = ("train", store, "--schedule", recipe, "--out", tmp_path / out, "--device=cpu")
        return on_ranks(processes, *words, *(f"--set={key}" for key in keys), **environment)

    pytest.importorskip("timm")
    train(2, "unbroken").ok()
    expected = load_file(tmp_path / "unbroken/model.safetensors")
    for processes, tolerance in ((2, 0), (1, 1e-3)):
        assert train(2, f"on {processes}", TROUBLE="kill:1:19").code == -9
        assert "Resuming at epoch" in train(processes, f"on {processes}").ok().err
        resumed = load_file(tmp_path / f"on {processes}/model.safetensors")
        torch.testing.assert_close(resumed, expected, rtol=0, atol=tolerance)
