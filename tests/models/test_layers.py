"""Casting a network for its device."""

import copy

import torch
from torch import nn

from fastimagenet.models.layers import cast_network


def test_the_stem_of_a_repvgg_trains_on_a_cpu():
    torch.manual_seed(0)
    plain = nn.Conv2d(3, 16, 1, 2)
    cast = cast_network(copy.deepcopy(plain), torch.device("cpu"), torch.float32)
    for side in (28, 57, 112):
        images = torch.randn(25, 3, side, side)
        plain(images).square().mean().backward()
        cast(images.contiguous(memory_format=torch.channels_last)).square().mean().backward()
        torch.testing.assert_close(cast.weight.grad, plain.weight.grad, rtol=1e-3, atol=1e-5)
