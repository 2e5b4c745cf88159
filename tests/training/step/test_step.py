import copy
import itertools

import pytest
import tiny
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from stepping import BATCH, advance, batches, make_step
from torch import nn

from fastimagenet import UserError
from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.models.build import build_model
from fastimagenet.models.initialise import init_bn0
from fastimagenet.models.layers import DTYPES
from fastimagenet.training.checkpoint import snapshot
from fastimagenet.training.data import shards_of
from fastimagenet.training.optimizers import master_weights
from fastimagenet.training.optimizers.master_weights import LossScale

pytestmark = pytest.mark.usefixtures("exact_convolutions")


def weights_and_momenta(state):
    return {name: tensor for name, tensor in state.items() if not name.startswith("scale.")}


@pytest.mark.parametrize("ranks", [1, 3])
def test_updates_are_those_of_a_plain_pytorch_loop(device, ranks):
    step = make_step(device, f"ranks={ranks}")
    plain, feed = copy.deepcopy(step.network), batches(device)
    norms = [each for module in plain.modules() if isinstance(module, nn.BatchNorm2d) for each in module.parameters()]
    others = [each for each in plain.parameters() if not any(each is norm for norm in norms)]
    optimizer = torch.optim.SGD([{"params": others, "weight_decay": 0.05}, {"params": norms}], momentum=0.9)
    for number in range(4):
        replicas = [copy.deepcopy(plain) for _ in range(ranks)]
        for replica, (images, labels, *_) in zip(replicas, feed, strict=False):
            F.cross_entropy(replica(images), labels).backward()
        for name, parameter in plain.named_parameters():
            parameter.grad = sum(replica.get_parameter(name).grad for replica in replicas) / ranks
        for name, buffer in plain.named_buffers():
            buffer.copy_(sum(replica.get_buffer(name) for replica in replicas) / ranks)
        for group in optimizer.param_groups:
            group["lr"] = 0.1 / (number + 1)
        optimizer.step()
    advance(step, 4, ranks)
    torch.testing.assert_close(step.weights.state(), dict(plain.state_dict()))
    torch.testing.assert_close(dict(step.network.state_dict()), dict(plain.state_dict()))


@pytest.mark.parametrize(("name", "tolerance"), [("fp16", 0.05), ("bf16", 0.25)])
def test_half_precision_follows_fp32(device, name, tolerance):
    def change(step):
        before, after = snapshot(step.state()), advance(step, 3, ranks=2)
        return torch.cat([(after[key] - before[key]).flatten() for key in after if key.endswith(("weight", "bias"))])

    half = make_step(device, f"precision={name}", "ranks=2")
    exact = change(make_step(device, "ranks=2"))
    assert 0 < (change(half) - exact).norm() / exact.norm() < tolerance
    for module in half.network.modules():
        for parameter in module.parameters(recurse=False):
            master = half.weights.master_of[parameter]
            assert parameter.dtype == (torch.float32 if isinstance(module, nn.BatchNorm2d) else DTYPES[name])
            assert master.dtype == torch.float32
            assert torch.equal(parameter, master.to(parameter.dtype))


def test_masters_keep_updates_too_small_for_fp16(device):
    step = make_step(device, "precision=fp16")
    head = step.network[-1].weight
    before, master_before = head.clone(), step.weights.master_of[head].clone()
    step(0, 1e-6, shards_of(0, 1, 1, BATCH), batches(device, torch.float16).__next__)
    assert (head == before).float().mean() > 0.9
    assert (step.weights.master_of[head] != master_before).float().mean() > 0.5


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_overflow_in_the_very_first_step_changes_nothing_but_the_count(device, where):
    step = make_step(device, "precision=fp16")
    before, (images, labels, *_) = snapshot(step.state()), next(batches(device, torch.float16))
    step.scale.value.fill_(1e30 if where == "backward" else 1024)
    after = advance(step, 1, feed=iter([Batch(images * (6e4 if where == "forward" else 1), labels, labels)]))
    torch.testing.assert_close(weights_and_momenta(after), weights_and_momenta(before), rtol=0, atol=0)
    assert after["scale.skipped"] == 1
    step.scale.value.fill_(1024)
    expected = advance(make_step(device, "precision=fp16"), 2)
    torch.testing.assert_close(weights_and_momenta(advance(step, 2)), weights_and_momenta(expected))


def test_a_dry_run_changes_nothing(device):
    step = make_step(device, "precision=fp16", "loss_scale=dynamic", "ranks=2")
    before = advance(step, 2, ranks=2)
    torch.testing.assert_close(advance(step, 2, ranks=2, dry_run=True), before, rtol=0, atol=0)


def test_a_trial_leaves_nothing_in_the_logged_terms():
    def objective(network, batch):
        return {"loss": F.cross_entropy(network(batch.images), batch.labels), "three": torch.tensor(3.0)}

    step = make_step("cpu", objective=objective)
    with step.trial():
        advance(step, 2, dry_run=True)
    loss = step(0, 0.1, shards_of(0, 1, 1, BATCH), batches("cpu").__next__)
    assert step.read_metrics([loss])["three"] == 3


def test_a_step_never_reads_a_value_back_from_the_device(device):
    step = make_step(device, "precision=fp16", "loss_scale=dynamic", "ranks=2")
    feed = iter(list(itertools.islice(batches(device, torch.float16), 4)))
    advance(step, 1, ranks=2, feed=feed)

    class NoReading(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function.__name__ not in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__")
            return function(*args, **kwargs or {})

    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        with NoReading():
            step(1, 0.1, shards_of(0, 1, 2, BATCH), feed.__next__)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@given(st.lists(st.booleans(), max_size=14))
def test_the_dynamic_scale_moves_as_torchs(overflows):
    ours, theirs = LossScale("dynamic", torch.float16, torch.device("cpu")), torch.tensor([2.0**16])
    good_run = torch.zeros(1, dtype=torch.int32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(master_weights, "DYNAMIC_GROWTH_STEPS", 3)
        for overflowed in overflows:
            ours.update(torch.tensor(overflowed), unless=torch.tensor(False))
            torch._amp_update_scale_(theirs, good_run, torch.tensor([float(overflowed)]), 2.0, 0.5, 3)
            assert ours.value == theirs
    assert ours.skipped == sum(overflows)


@pytest.mark.parametrize(("every", "persistent"), [(1, True), (3, True), (10, False)])
def test_frequent_overflow_counts_as_persistent(every, persistent):
    scale = LossScale(1024, torch.float16, torch.device("cpu"))
    for number in range(400):
        scale.update(torch.tensor(number % every == 0 and number < 300), unless=torch.tensor(False))
    assert bool(scale.strain >= master_weights.STRAIN_LIMIT) == persistent


@given(st.integers(1, 16), st.integers(1, 16), st.integers(32, 70))
def test_shards_tile_the_global_batch(processes, ranks, batch):
    shards = [shard for process in range(processes) for shard in shards_of(process, processes, ranks, batch)]
    assert [n for shard in shards for n in range(shard.start, shard.start + shard.images)] == list(range(ranks * batch))
    assert max(shard.images for shard in shards) <= batch
    assert [shard.weight / len(shards) for shard in shards] == pytest.approx([s.images / ranks / batch for s in shards])
    if ranks % processes == 0:
        assert [(shard.number, shard.images) for shard in shards] == [(rank, batch) for rank in range(ranks)]


@pytest.mark.parametrize("no_bn_wd", ["true", "false"])
def test_only_batchnorm_is_spared_weight_decay(no_bn_wd):
    network = torchvision.models.resnet18()
    for parameter in network.parameters():
        nn.init.ones_(parameter)
    step = make_step("cpu", f"no_bn_wd={no_bn_wd}", network=network)
    step.scalars.set(0, rate=1.0)
    step.optimizer.update(torch.tensor(1.0), skip=torch.tensor(False), norm=torch.tensor(0.0))  # with gradients of zero
    for name, parameter in network.named_parameters():
        spared = no_bn_wd == "true" and ("bn" in name or "downsample.1" in name)
        assert parameter.unique().tolist() == [pytest.approx(1 if spared else 0.95)]


@pytest.mark.parametrize("arch", ["resnet18", "resnet50"])
def test_init_bn0_zeroes_what_torchvisions_option_does(arch):
    def zeroed(model):
        return [name for name, each in model.named_parameters() if name.endswith("weight") and not each.any()]

    ours = build_model(arch, 1000, 224)
    assert init_bn0(ours)
    assert zeroed(ours) == zeroed(torchvision.models.get_model(arch, zero_init_residual=True))
    assert ours.fc.weight.std().item() == pytest.approx(0.01, rel=0.02)


@pytest.mark.parametrize(
    ("arch", "residual"),
    [("squeezenet1_1", False), ("googlenet", False), ("mobilenet_v3_small", True), ("regnet_x_400mf", True)],
)
def test_other_torchvision_classifiers_train(arch, residual):
    network = build_model(arch, 10, 32)
    assert init_bn0(network) == residual
    step = make_step("cpu", network=network)
    before, after = snapshot(step.state()), advance(step, 1, feed=batches("cpu", size=32))
    assert after["scale.skipped"] == 0
    weights = [key for key in after if key.startswith("model") and after[key].ndim > 1]
    assert weights
    assert [key for key in weights if torch.equal(before[key], after[key])] == []


def test_bad_networks_are_explained():
    with pytest.raises(UserError, match="Did you mean 'resnet50'"):
        build_model("ResNet-50", 10, 224)
    with pytest.raises(UserError, match="Cannot load arch 'tiny:absent'"):
        build_model("tiny:absent", 10, 224)
    network = tiny.resnet(10)
    network.spare = nn.Parameter(torch.ones(1))
    with pytest.raises(UserError, match="does not depend on spare"):
        advance(make_step("cpu", network=network), 1)
