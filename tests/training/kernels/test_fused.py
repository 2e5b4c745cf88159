"""The fused ResNet kernels against torch in fp64: on a GPU, and in Triton's interpreter."""

import copy
import os
import sys

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import run
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from fastimagenet.models.blurpool import add_blurpool, blurred
from fastimagenet.models.layers import cast_network
from fastimagenet.training.kernels.resnet import can_fuse, fused_forward

pytest.importorskip("triton")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def assert_near(ours, exact, tolerance):
    for number, (own, expected) in enumerate(zip(ours, exact, strict=True)):
        same_shape, error, size = own.shape == expected.shape, (own - expected).norm().item(), expected.norm().item()
        assert same_shape
        assert error <= tolerance * size and (size > 0 or number), f"result {number}"


def compare(fused, reference, inputs, tolerance, modules=(None, None)):
    """The outputs, the inputs' gradients and, with `modules`, their parameters' gradients and running statistics."""
    results = []
    for function, module, dtype in zip((fused, reference), modules, (inputs[0].dtype, torch.float64), strict=True):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        outputs, generator = function(*leaves), torch.Generator().manual_seed(1)
        slopes = [torch.randn(each.shape, generator=generator).to(inputs[0]).to(dtype) for each in outputs]
        gradients = torch.autograd.grad(outputs, [*leaves, *(module.parameters() if module else ())], slopes)
        moments = [each for name, each in module.named_buffers() if "running" in name] if module else []
        results.append([*outputs, *gradients, *moments])
    assert_near(*results, tolerance)


def check_batch_norm(device, dtype, shape):
    from fastimagenet.training.kernels.batch_norm import batch_norm, batch_norm_add_relu

    torch.manual_seed(0)
    # A mean of 20 deviations, which a careless variance would not survive.
    x, residual = ((torch.randn(shape) + mean).to(device, dtype, memory_format=torch.channels_last) for mean in (20, 0))
    norm = nn.BatchNorm2d(shape[1], eps=0.01, momentum=0.3).to(device)
    for each in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(each)
    exact = copy.deepcopy(norm).double()
    for fused, reference, inputs in (
        (lambda x: [batch_norm(x, norm, relu=False)], lambda x: [exact(x)], [x]),
        (lambda x: [batch_norm(x, norm, relu=True)], lambda x: [exact(x).relu()], [x]),
        (lambda x, y: batch_norm_add_relu(x, norm, y), lambda x, y: [(exact(x) + y).relu()] * 2, [x, residual]),
        (lambda x, y: batch_norm_add_relu(x, norm, y)[1:], lambda x, y: [(exact(x) + y).relu()], [x, residual]),
    ):
        # Among millions of values, a few lie within fp32's rounding of the ReLU's kink.
        compare(fused, reference, inputs, max(TOLERANCES[dtype], 3e-3 * (x.numel() > 1e5)), (norm, exact))


def check_pooling(device, dtype, shape):
    from fastimagenet.training.kernels.pooling import blur, max_pool

    torch.manual_seed(0)
    x = (2 * torch.randn(shape)).round().to(device, dtype, memory_format=torch.channels_last)  # with many ties
    taps = torch.tensor([[1, 2, 1], [2, 4, 2], [1, 2, 1]], device=device) / 16
    compare(
        lambda x: [max_pool(x, 1), max_pool(x, 2), blur(x, taps.to(dtype), 2)],
        lambda x: [F.max_pool2d(x, 3, 1, 1), F.max_pool2d(x, 3, 2, 1), blurred(x, taps.double(), 2)],
        [x],
        TOLERANCES[dtype],
    )


def check_network(device, block, blurpool, folded=False):
    torch.manual_seed(0)
    network = ResNet(block, [2, 1, 1, 1], num_classes=5)
    network.layer3, network.layer4 = nn.Sequential(), nn.Sequential()  # they are the same again, and slow to interpret
    network.fc = nn.Linear(128 * block.expansion, 5)
    if blurpool:
        add_blurpool(network, True)
    exact = copy.deepcopy(cast_network(network, torch.device(device), torch.float32)).double()
    width = 12 if blurpool else 13  # the first convolution has another form for even sizes
    images = torch.randn(2, 18, width, 3, device=device).permute(0, 3, 1, 2)
    assert can_fuse(network)
    compare(
        lambda x: [fused_forward(network, x, folded=folded)], lambda x: [exact(x)], [images], 1e-3, (network, exact)
    )


def check_in_the_interpreter():
    from fastimagenet.training.kernels import batch_norm

    for dtype, shape in ((torch.float32, (3, 128, 7, 10)), (torch.float16, (5, 64, 1, 3))):
        check_batch_norm("cpu", dtype, shape)
        check_pooling("cpu", dtype, shape)
    batch_norm.TOTAL_CHANNELS = batch_norm.tl.constexpr(64)  # fewer programs to interpret
    check_network("cpu", Bottleneck, blurpool=True)
    check_network("cpu", BasicBlock, blurpool=False)
    print("checked")


@pytest.mark.lengthy
def test_the_kernels_agree_in_tritons_interpreter():
    program = "from training.kernels import test_fused; test_fused.check_in_the_interpreter()"
    assert run(sys.executable, "-c", program, env=os.environ | {"TRITON_INTERPRET": "1"}).ok().out == "checked\n"


@pytest.mark.gpu
@pytest.mark.usefixtures("exact_convolutions")
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_kernels_agree_on_a_gpu(dtype):
    for shape in ((5, 64, 1, 3), (3, 2048, 7, 10), (61, 64, 57, 56)):
        check_batch_norm("cuda", dtype, shape)
        check_pooling("cuda", dtype, shape)
    if dtype == torch.float32:
        check_network("cuda", Bottleneck, blurpool=True)
        check_network("cuda", BasicBlock, blurpool=False)


@pytest.mark.parametrize(
    "alter",
    [
        lambda network: network.layer2[0].register_forward_hook(print),
        lambda network: network.bn1.eval(),
        lambda network: setattr(network.layer1[1], "relu", nn.SiLU()),
        lambda network: setattr(network.layer1[1], "bn2", nn.GroupNorm(8, 64)),
        lambda network: setattr(network.layer1[1].bn1, "momentum", None),
        lambda network: setattr(network.layer1[0], "forward", abs),
        lambda network: setattr(network, "maxpool", nn.Identity()),
        lambda network: setattr(network, "maxpool", nn.MaxPool2d(2)),
        lambda network: network.layer3.append(nn.Dropout()),
        lambda network: network.layer3[0].downsample.insert(0, nn.AvgPool2d(2)),
    ],
)
def test_only_a_stock_resnet_is_fused(alter):
    with torch.device("meta"):
        network = torchvision.models.resnet18()
    assert can_fuse(network)
    alter(network)
    assert not can_fuse(network)
