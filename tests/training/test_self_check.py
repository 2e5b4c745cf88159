"""What the self-check finds in a ResNet in bf16, where `init_bn0` has switched every residual branch off."""

import pytest
import torch
import torchvision
from stepping import advance, make_step
from torch import nn

from benchmarks.accuracy.network import short_resnet50
from fastimagenet.models.initialise import init_bn0
from fastimagenet.recipe import plan_epochs
from fastimagenet.training import self_check
from fastimagenet.training.checkpoint import snapshot
from fastimagenet.training.data import shards_of
from fastimagenet.training.kernels import folding, reference
from fastimagenet.training.preflight import StepShape
from fastimagenet.training.self_check import SelfCheck
from fastimagenet.training.step.paths import StepPath

RECIPES = {"muon": "optimizer=muon nesterov=true lr=0.01 ema=0.995", "sgd": "lr=2"}


def check_of(step, images=8):
    return SelfCheck(step, StepShape(plan_epochs(step.recipe, 100)[0], shards_of(0, 1, 1, images)), other_kernels=True)


def without_its_branch(fold):
    """Only the forward pass loses it, so that every gradient still arrives."""

    def faulty(branches, residual, following):
        y, _ = fold(branches, residual, None)
        y = y if residual is None else y + (residual.relu() - y).detach()
        return y, following(y) if following else None

    return faulty


def with_a_gradient_off(fold, position):
    (sound,) = fold.args

    def unfold(*arguments):
        results = list(sound.unfold_gradients(*arguments))
        results[position] = 1.05 * results[position]
        return results

    return lambda *given: folding.fold_with(sound._replace(unfold_gradients=unfold), *given)


def find_planted_faults(network, keys, images):
    step = make_step("cpu", "precision=bf16", "size=32", *keys.split(), network=network)
    before, check = snapshot(step.state()), check_of(step, images)
    step.use(StepPath("folded"))
    found, sound = {}, reference.fold
    for name, fold in {
        "none": sound,
        "a lost branch": without_its_branch(sound),
        "a weight's gradient": with_a_gradient_off(sound, 0),
        "an input's gradient": with_a_gradient_off(sound, 3),
    }.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(reference, "fold", fold)
            found[name] = "disagreed with the plain step" in (check.fault() or "")
    assert found == {name: name != "none" for name in found}
    torch.testing.assert_close(snapshot(step.state()), before, rtol=0, atol=0)


@pytest.mark.lengthy
@pytest.mark.parametrize("keys", RECIPES.values(), ids=RECIPES)
def test_it_finds_a_lost_branch_and_a_gradient_that_is_5_percent_off(keys):
    torch.manual_seed(0)
    init_bn0(network := short_resnet50(10))
    find_planted_faults(network, keys, 8)


@pytest.mark.lengthy
@pytest.mark.parametrize("optimizer", ["lamb", "schedule-free-adamw"])
def test_it_finds_a_frozen_rate_and_passes_our_kernels(optimizer, monkeypatch):
    torch.manual_seed(0)
    init_bn0(network := short_resnet50(10))
    step = make_step("cpu", "precision=bf16", "size=32", f"optimizer={optimizer}", "lr=0.01", network=network)
    before, check = snapshot(step.state()), check_of(step)
    step.use(StepPath("folded"))
    assert check.fault() is None
    monkeypatch.setattr(step.scalars, "rate", torch.tensor(1e-5))
    assert "disagreed with the plain step" in check.fault()
    torch.testing.assert_close(snapshot(step.state()), before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("keys", RECIPES.values(), ids=RECIPES)
def test_it_finds_them_in_resnet50(keys):
    torch.manual_seed(0)
    init_bn0(network := torchvision.models.resnet50(num_classes=10))
    find_planted_faults(network, f"{keys} size=64", 16)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("keys", [*RECIPES.values(), "optimizer=adamw lr=0.001"])
def test_it_is_as_sharp_from_trained_weights(keys):
    network = torchvision.models.resnet50()
    network.load_state_dict(pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True).state_dict())
    network.fc = nn.Linear(2048, 10)
    find_planted_faults(network, f"{keys} size=96", 16)


def test_a_loss_term_that_ramps_up_counts():
    def objective(network, batch):
        outputs = network(batch.images)
        return nn.functional.cross_entropy(outputs, batch.labels) + batch.epoch * strength[0] * outputs.square().mean()

    strength = [1]
    check = check_of(make_step("cpu", objective=objective))
    assert check.fault() is None
    strength[0] = 0
    assert "disagreed" in check.fault()


class LayerScaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.scale = nn.Conv2d(64, 64, 1), nn.Parameter(torch.full((64, 1, 1), 1e-6))

    def forward(self, features):
        return features + self.scale * self.branch(features)


def test_a_branch_behind_a_layer_scale_counts():
    head = (nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    step = make_step("cpu", network=nn.Sequential(nn.Conv2d(3, 64, 4, 4), block := LayerScaled(), *head))
    check = check_of(step)
    assert check.fault() is None
    block.register_forward_hook(lambda _, inputs, output: output + (inputs[0] - output).detach())
    assert "disagreed" in check.fault()


def test_weight_decay_and_old_momentum_hide_no_error():
    step = make_step("cpu", "weight_decay=0.9")
    advance(step, 1)
    for name, momentum in step.optimizer.state().items():
        momentum.fill_(len(name))
    check = check_of(step)
    assert check.fault() is None
    step.network[3].conv2.weight.register_hook(lambda gradient: 1.05 * gradient)
    assert "disagreed with the plain step on optimizer.momentum.3.conv2.weight" in check.fault()


def test_adam_may_reverse_one_weight_whose_gradient_is_nearly_zero():
    def objective(network, batch):
        return nn.functional.cross_entropy(network(batch.images), batch.labels) + (network.extra * slopes).sum()

    network = nn.Sequential(nn.Conv2d(3, 10, 4, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network.extra = nn.Parameter(torch.ones(64))
    slopes = torch.tensor([1e-4] * 8 + [0.1] * 56)
    check = check_of(make_step("cpu", "optimizer=adamw", "lr=0.1", "ema=0.5", network=network, objective=objective))
    slopes[0] *= -1
    assert check.fault() is None
    slopes[:8] = -1e-4
    assert "disagreed with the plain step on model.extra" in check.fault()
    slopes[:8] = 1e-4
    slopes[8] *= -1
    assert "disagreed with the plain step on optimizer.average.extra" in check.fault()


@pytest.mark.parametrize(
    ("optimizer", "factor"), [("sgd", 0), ("lars", 0), ("muon", 0), ("schedule-free-adamw", 0), ("adamw", -3)]
)
def test_any_other_wrong_update_of_one_weight_is_found(optimizer, factor, monkeypatch):
    torch.manual_seed(0)
    head = (nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10))
    network = nn.Sequential(nn.Conv2d(3, 4, 4, 4, bias=False), nn.BatchNorm2d(4), *head)
    step = make_step("cpu", "size=16", "precision=fp32", f"optimizer={optimizer}", "lr=0.1", network=network)
    check = check_of(step)
    assert check.fault() is None
    # The one that moves most, since 2% of a tensor's change is always tolerated.
    weight = step.weights.master_of[network[5].weight].view(-1)[int(check._expected["model.5.weight"].abs().argmax())]
    sound = step.optimizer._step

    def faulty(*arguments):
        before = weight.clone()
        sound(*arguments)
        weight.copy_(before.lerp(weight, factor))

    monkeypatch.setattr(step.optimizer, "_step", faulty)
    assert "disagreed with the plain step on model.5.weight" in check.fault()


def test_a_chaotic_network_is_checked_sharply_or_not_at_all(monkeypatch):
    torch.manual_seed(0)
    layers = [each for _ in range(24) for each in (nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU())]
    network = nn.Sequential(nn.Conv2d(3, 16, 4, 4), *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    step = make_step("cpu", "precision=bf16", "lr=0.01", network=network)
    check = check_of(step)
    assert check.fault() is None
    network[4].weight.register_hook(torch.zeros_like)
    assert "disagreed with the plain step on" in check.fault()
    monkeypatch.setattr(self_check, "RELU_SHIFT", 0)
    assert "could not be checked" in check_of(step).fault()
