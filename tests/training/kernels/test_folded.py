"""The folded kernels against torch's own layers in fp64: their reference, in Triton's interpreter, and on a GPU."""

import copy
import itertools
import json
import os
import sys

import pytest
import tiny
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from stepping import advance, make_step
from support import FASTIMAGENET, metrics_of, run
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck
from training.kernels.test_fused import TOLERANCES, check_network, compare

from fastimagenet.models.blurpool import binomial, blurred
from fastimagenet.models.layers import cast_network
from fastimagenet.training.kernels import folding
from fastimagenet.training.kernels.folding import Branch, should_fold
from fastimagenet.training.kernels.resnet import kernels_for
from fastimagenet.training.self_check import layer_fault

pytest.importorskip("triton")
INTERPRETED = os.environ | {"TRITON_INTERPRET": "1"}


class Tail(nn.Module):
    """A bottleneck's end. Its shortcut is a tensor, or with a `stride` a convolution of one."""

    def __init__(self, narrow, wide, stride, followed):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(narrow, wide, 1, bias=False), nn.BatchNorm2d(wide, eps=0.01, momentum=0.3)
        self.side = (
            nn.Sequential(nn.Conv2d(2 * narrow, wide, 1, stride, bias=False), nn.BatchNorm2d(wide)) if stride else None
        )
        self.following = nn.Conv2d(wide, narrow, 1, bias=False) if followed else None
        for norm in (each for each in self.modules() if isinstance(each, nn.BatchNorm2d)):
            for each in (norm.weight, norm.bias, norm.running_mean):
                nn.init.normal_(each)
            norm.weight.data[::5] = 0  # as `init_bn0` leaves them

    def forward(self, x, shortcut):
        y = (self.norm(self.conv(x)) + (self.side(shortcut) if self.side else shortcut)).relu()
        return [y, self.following(y)] if self.following else [y]

    def folded(self, x, shortcut):
        branches = [Branch(x, self.conv, self.norm), *([Branch(shortcut, *self.side)] if self.side else [])]
        results = kernels_for(x.device).fold(branches, None if self.side else shortcut, self.following)
        return [each for each in results if each is not None]


def make_tail(device, dtype, shape, wide, stride, followed):
    """The layers, the same in fp64, and inputs whose channels are correlated and far from a mean of 0."""
    torch.manual_seed(0)
    images, narrow, height, width = shape
    tail = Tail(narrow, wide, stride, followed)
    tail = tail.double() if dtype == torch.float64 else cast_network(tail, torch.device(device), dtype)
    side = (images, 2 * narrow, (height - 1) * stride + 1, width * stride) if stride else (images, wide, height, width)
    inputs = [(torch.randn(each) + torch.randn(each[0], 1, *each[2:]) + 1).relu() for each in (shape, side)]
    return tail, copy.deepcopy(tail).double(), [x.to(device, dtype, memory_format=torch.channels_last) for x in inputs]


def check_tail(device, dtype, shape, wide, stride, followed, tolerance=None):
    tail, exact, inputs = make_tail(device, dtype, shape, wide, stride, followed)
    # Among millions of values, a few lie within fp32's rounding of the ReLU's kink.
    tolerance = tolerance or max(TOLERANCES[dtype], 8e-3 * (inputs[1].numel() > 1e5))
    compare(tail.folded, exact, inputs, tolerance, (tail, exact))


def check_range_of_fp16(device, gamma, slope):
    """Scales and gradients so small, or so large, that their products do not fit in fp16."""
    tail, exact, inputs = make_tail(device, torch.float16, (4, 64, 9, 8), 128, 0, False)
    for norm in (tail.norm, exact.norm):
        norm.weight.data.fill_(gamma)
    errors, gradients = [], []
    for layers, forward in ((exact, exact), (tail, tail), (tail, tail.folded)):
        x, shortcut = (each.to(layers.conv.weight.dtype, copy=True).requires_grad_() for each in inputs)
        (y,) = forward(x, shortcut)
        slopes = slope * (torch.randn(y.shape, generator=torch.Generator().manual_seed(1)) + 0.5)
        gradients.append(torch.autograd.grad(y, [x, *layers.parameters()], slopes.half().to(y)))
        errors.append(
            [(own - true).norm() / true.norm() for own, true in zip(gradients[-1], gradients[0], strict=True)]
        )
    assert errors[0][0] == 0 < errors[2][0]
    for plain, folded in zip(*errors[1:], strict=True):
        assert folded < 2 * plain + 1e-3


def check_stem(device, dtype, shape):
    torch.manual_seed(0)
    x = (2 * torch.randn(shape) + 20).round().to(device, dtype, memory_format=torch.channels_last)  # with many ties
    norm, taps = nn.BatchNorm2d(shape[1], eps=0.01, momentum=0.3).to(device), binomial().to(device)
    for each in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(each)
    exact, fused = copy.deepcopy(norm).double(), kernels_for(x.device).norm_relu_pool
    for ours, theirs in (
        (lambda x: [fused(x, norm, None)], lambda x: [F.max_pool2d(exact(x).relu(), 3, 2, 1)]),
        (
            lambda x: [fused(x, norm, taps)],
            lambda x: [blurred(F.max_pool2d(exact(x).relu(), 3, 1, 1), taps.double(), 2)],
        ),
    ):
        compare(ours, theirs, [x], max(TOLERANCES[dtype], 3e-3 * (x.numel() > 1e5)), (norm, exact))


def check_muon(device, precision, nesterov):
    states = []
    for fused in (False, True):
        step = make_step(device, "optimizer=muon", f"precision={precision}", f"nesterov={nesterov}", "loss_scale=8")
        step.optimizer.fused, before = fused, advance(step, 0)
        advance(step, 1)
        skipped = advance(step, 1, dry_run=True)
        torch.testing.assert_close(advance(step, 1, dry_run=True), skipped, rtol=0, atol=0)
        states.append(advance(step, 2))
        assert all(torch.equal(each.weights, each.master.to(each.weights)) for each in step.weights.blocks)
    for name in (name for name in before if before[name].ndim > 1):
        plain, ours = (state[name] - before[name] for state in states)
        assert (ours - plain).norm() <= (1e-3 if (device, precision) == ("cpu", "fp32") else 0.1) * plain.norm(), name


def check_that_a_planted_error_is_found(device, dtype):
    """Noise of 3% in one gradient, which rounding would hide in a comparison of whole steps."""
    torch.manual_seed(0)
    network = cast_network(tiny.bottlenecks(10), torch.device(device), dtype)
    images = torch.randn(3, 30, 22, 3, device=device).to(dtype).movedim(3, 1)
    assert layer_fault(network, images, folded=True) is None
    kernels = kernels_for(images.device)
    (sound,) = kernels.fold.args

    def noisy(*arguments):
        for_weight, *others = sound.unfold_gradients(*arguments)
        return for_weight * (1 + 0.03 * torch.randn_like(for_weight)), *others

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "fold", lambda *given: folding.fold_with(sound._replace(unfold_gradients=noisy), *given))
        assert "differed from torch in fp32 by 3." in str(layer_fault(network, images, folded=True))


def check_in_the_interpreter():
    from fastimagenet.training.kernels import batch_norm

    check_tail("cpu", torch.float32, (5, 64, 7, 5), 256, 0, True)
    check_tail("cpu", torch.float32, (2, 128, 3, 5), 320, 2, False)
    check_tail("cpu", torch.float16, (3, 64, 7, 9), 128, 1, True)
    with pytest.MonkeyPatch.context() as patch:  # as on a GPU, several programs share each sum
        patch.setattr("fastimagenet.training.kernels.products.multiprocessors", lambda _: 8)
        check_tail("cpu", torch.float16, (7, 64, 15, 15), 128, 0, True, tolerance=3e-3)
    for gamma, slope in ((1e-5, 100), (1, 1e-3), (30, 10)):
        check_range_of_fp16("cpu", gamma, slope)
    for dtype, shape in ((torch.float32, (2, 128, 5, 6)), (torch.float16, (3, 64, 4, 1))):
        check_stem("cpu", dtype, shape)
    for precision, nesterov in (("fp32", "true"), ("fp16", "false")):
        check_muon("cpu", precision, nesterov)
    batch_norm.TOTAL_CHANNELS = batch_norm.tl.constexpr(64)  # fewer programs to interpret
    check_that_a_planted_error_is_found("cpu", torch.float16)
    folding.CHANNEL_PAIRS_A_PIXEL = 1500  # all but the second stage's shortcut
    check_network("cpu", Bottleneck, blurpool=True, folded=True)
    print("checked")


@settings(max_examples=25)
@given(st.integers(2, 5), st.integers(1, 9), st.integers(1, 6), st.integers(1, 6), st.integers(0, 2), st.booleans())
def test_the_formulas_are_exact(images, narrow, height, width, stride, followed):
    check_tail("cpu", torch.float64, (images, narrow, height, width + 1), 3 * narrow + 1, stride, followed, 1e-9)


@pytest.mark.parametrize(("gamma", "slope"), [(1e-5, 100), (1, 1e-3), (30, 10)])
def test_they_err_no_more_than_torch_at_the_ends_of_fp16s_range(device, gamma, slope):
    check_range_of_fp16(device, gamma, slope)


@pytest.mark.parametrize("pairs", [32, 1500, 10**6], ids=["no block", "some", "all"])
@pytest.mark.parametrize(("block", "blurpool"), [(Bottleneck, True), (Bottleneck, False), (BasicBlock, True)])
def test_a_network_is_the_same_whichever_blocks_are_folded(
    device, exact_convolutions, monkeypatch, pairs, block, blurpool
):
    monkeypatch.setattr(folding, "CHANNEL_PAIRS_A_PIXEL", pairs)
    check_network(device, block, blurpool, folded=True)


def test_a_block_is_folded_only_where_it_widens_and_has_many_pixels():
    def folds(narrow, wide, side, kernel=1, stride=1):
        with torch.device("meta"):
            conv = nn.Conv2d(narrow, wide, kernel, stride, bias=False)
            return should_fold(Branch(torch.empty(256, narrow, side, side), conv, nn.BatchNorm2d(wide)))

    assert [folds(512, 2048, side) for side in (3, 4, 7)] == [False, False, True]
    assert (folds(256, 1024, 6), folds(512, 1024, 14, stride=2), folds(1024, 2048, 14, stride=2)) == (True, True, False)
    assert (folds(64, 64, 56), folds(64, 256, 56, kernel=3)) == (False, False)


@pytest.mark.lengthy
def test_the_kernels_agree_in_tritons_interpreter():
    program = "from training.kernels import test_folded; test_folded.check_in_the_interpreter()"
    assert run(sys.executable, "-c", program, env=INTERPRETED).ok().out == "checked\n"


@pytest.mark.lengthy
@pytest.mark.timeout(900)
def test_a_run_on_the_interpreted_kernels_follows_the_plain_one(store, tmp_path):
    keys = "arch=tiny:bottlenecks ranks=1 precision=fp16 optimizer=muon blurpool=true init_bn0=false"
    recipe = tmp_path / "recipe.toml"
    recipe.write_text("fraction = 0.3\n[[phase]]\nepochs = 1\nsize = 16\nbatch = 8\nlr = 0.002\n")
    words = ("launch", "one-machine", "--procs=1", store, "--schedule", recipe, "--half-on-cpu", "--log-every=1")
    words += tuple(f"--set={each}" for each in keys.split())
    run(*FASTIMAGENET, *words, "--out", tmp_path / "plain").ok()
    run(*FASTIMAGENET, *words, "--out", tmp_path / "folded", "--kernels=folded", env=INTERPRETED).ok()
    path = json.loads((tmp_path / "folded/run.json").read_text())["starts"][0]["step"]
    assert (path["kernels"], path["checked"], path["notes"]) == ("folded", True, [])
    plain, folded = ([each["loss"] for each in metrics_of(tmp_path / name, "steps")] for name in ("plain", "folded"))
    assert (len(plain), folded) == (4, pytest.approx(plain, abs=0.01))
    plain, folded = (load_file(tmp_path / name / "model.safetensors") for name in ("plain", "folded"))
    assert not torch.equal(plain["layer1.1.conv3.weight"], folded["layer1.1.conv3.weight"])
    torch.testing.assert_close(folded, plain, rtol=0.02, atol=0.01)


@pytest.mark.gpu
@pytest.mark.usefixtures("exact_convolutions")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", [(5, 64, 7, 5), (61, 64, 57, 56), (64, 256, 14, 13), (200, 512, 7, 7)], ids=str)
def test_the_products_agree_on_a_gpu(dtype, shape):
    for stride, followed in ((0, True), (2, True), (1, False)):
        check_tail("cuda", dtype, shape, 4 * shape[1], stride, followed)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_stem_agrees_on_a_gpu(dtype):
    for shape in ((3, 64, 4, 1), (2, 128, 5, 6), (31, 64, 112, 111)):
        check_stem("cuda", dtype, shape)


@pytest.mark.gpu
@pytest.mark.usefixtures("exact_convolutions")
def test_muons_kernels_agree_on_a_gpu():
    for precision, nesterov in itertools.product(("fp32", "fp16", "bf16"), ("true", "false")):
        check_muon("cuda", precision, nesterov)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_layer_check_finds_a_planted_error_on_a_gpu(dtype):
    check_that_a_planted_error_is_found("cuda", dtype)
