"""Blurring before subsampling (Zhang, 2019), as FFCV's and MosaicML's recipes do it."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fastimagenet.recipe.keys import Blurpool

# Blurring the image itself, before the first convolution, would only lose detail.
MIN_CHANNELS = 16
# Stock models have no tensor of this name, so they refuse these weights and do not quietly score worse.
FILTER_NAME = "blur"


def add_blurpool(network: nn.Module, where: Blurpool) -> int:
    """Blur before strided convolutions and, unless `where` is "convs", within max pools. Returns how many."""
    changed = 0
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Conv2d) and max(layer.stride) > 1 and layer.in_channels >= MIN_CHANNELS:
            _blur_before(layer)
        elif isinstance(layer, nn.MaxPool2d) and where is True and layer.stride not in (1, (1, 1)):
            network.set_submodule(name, MaxBlurPool(layer))
        else:
            continue
        changed += 1
    return changed


def blurpool_in(names: Collection[str], network: nn.Module) -> Blurpool:
    """Return the blurring that a state dict with these `names` has, and that `network` lacks."""
    own = network.state_dict()
    layers = dict(network.named_modules())
    added = (name.rpartition(".") for name in names if name not in own)
    kinds = {type(layers.get(layer)) for layer, _, last in added if last == FILTER_NAME}
    return nn.MaxPool2d in kinds or ("convs" if kinds else False)


def _blur_before(conv: Any) -> None:
    conv.blur_stride = (1, 1)
    if conv.kernel_size == (1, 1) and conv.padding == (0, 0):
        # It reads only the pixels that its stride lands on, so only those need blurring.
        conv.blur_stride = conv.stride
        conv.stride = (1, 1)
    conv.register_buffer(FILTER_NAME, binomial())
    conv.register_forward_pre_hook(blur_input)


def blur_input(conv: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return blurred(inputs[0], conv.blur, conv.blur_stride)


class MaxBlurPool(nn.Module):
    blur: torch.Tensor

    def __init__(self, pool: nn.MaxPool2d) -> None:
        super().__init__()
        self.stride: Any = pool.stride
        self.dense = nn.MaxPool2d(pool.kernel_size, 1, pool.padding, pool.dilation)
        self.register_buffer(FILTER_NAME, binomial())

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return blurred(self.dense(features), self.blur, self.stride)


def binomial() -> torch.Tensor:
    taps = torch.tensor([1.0, 2.0, 1.0]) / 4
    return torch.outer(taps, taps)


def blurred(features: torch.Tensor, taps: torch.Tensor, stride: int | tuple[int, int]) -> torch.Tensor:
    channels = features.shape[1]
    return F.conv2d(features, taps.repeat(channels, 1, 1, 1), stride=stride, padding=1, groups=channels)
