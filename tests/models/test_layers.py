"""Casting a network for its device."""

import copy

import pytest
import torch
from torch import nn

from fastimagenet.models.layers import cast_network


@pytest.mark.parametrize("channels", [3, 8, 15, 16])
def test_a_narrow_strided_pointwise_convolution_trains_on_a_cpu(channels):
    torch.manual_seed(0)
    plain = nn.Conv2d(channels, 16, 1, 2)
    cast = cast_network(copy.deepcopy(plain), torch.device("cpu"), torch.float32)
    for side in (28, 57, 112):
        images = torch.randn(25, channels, side, side)
        plain(images).square().mean().backward()
        cast(images.contiguous(memory_format=torch.channels_last)).square().mean().backward()
        torch.testing.assert_close(cast.weight.grad, plain.weight.grad, rtol=1e-3, atol=1e-5)
