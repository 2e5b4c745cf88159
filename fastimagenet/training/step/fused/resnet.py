"""torchvision's ResNet, run through the fused kernels with the network's own weights and statistics."""

from typing import Any

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from fastimagenet.models.blurpool import MaxBlurPool, blur_input

_CHANNEL_MULTIPLE = 64
_BLOCK_PARTS = {BasicBlock: "conv1 bn1 relu conv2 bn2", Bottleneck: "conv1 bn1 conv2 bn2 conv3 bn3 relu"}


def can_fuse(network: Any) -> bool:
    """Whether `network` is a stock ResNet, ResNeXt or Wide ResNet, apart from blurpool and its head."""
    if type(network) is not ResNet or any(map(_is_altered, network.modules())):
        return False
    blocks, pool = _blocks(network), network.maxpool.dense if type(network.maxpool) is MaxBlurPool else network.maxpool
    if any(type(block) not in _BLOCK_PARTS for block in blocks) or type(pool) is not nn.MaxPool2d:
        return False
    parts = [(name, getattr(block, name)) for block in blocks for name in _BLOCK_PARTS[type(block)].split()]
    parts += [(name, getattr(network, name)) for name in ("conv1", "bn1", "relu")]
    for shortcut in (block.downsample for block in blocks if block.downsample is not None):
        if type(shortcut) is not nn.Sequential or len(shortcut) != 2:
            return False
        parts += zip(("conv", "bn"), shortcut, strict=True)
    strides = {pool.stride, network.maxpool.stride}
    stock_pool = (pool.kernel_size, pool.padding, pool.dilation, pool.ceil_mode) == (3, 1, 1, False)
    return stock_pool and strides <= {1, 2} and all(_is_stock(name, layer) for name, layer in parts)


def fused_forward(network: Any, images: torch.Tensor) -> torch.Tensor:
    """What `network(images)` gives in training mode, to rounding. BatchNorm's counters are left to the step."""
    from fastimagenet.training.step.fused.batch_norm import batch_norm, batch_norm_add_relu
    from fastimagenet.training.step.fused.pooling import blur, max_pool

    def convolve(conv: Any, features: torch.Tensor) -> torch.Tensor:
        return conv.forward(blur(features, conv.blur, conv.blur_stride[0]) if hasattr(conv, "blur") else features)

    pool, features = network.maxpool, batch_norm(convolve(network.conv1, images), network.bn1, relu=True)
    if isinstance(pool, MaxBlurPool):
        features = blur(max_pool(features, 1), pool.blur, pool.stride)
    else:
        features = max_pool(features, pool.stride)
    shortcut = features
    for block in _blocks(network):
        depths = (1, 2, 3) if isinstance(block, Bottleneck) else (1, 2)
        *inner, (last_conv, last_norm) = ((getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in depths)
        for conv, norm in inner:
            features = batch_norm(convolve(conv, features), norm, relu=True)
        if block.downsample is not None:
            shortcut = batch_norm(convolve(block.downsample[0], shortcut), block.downsample[1], relu=False)
        features, shortcut = batch_norm_add_relu(convolve(last_conv, features), last_norm, shortcut)
    return network.fc(network.avgpool(features).flatten(1))


def _blocks(network: ResNet) -> list[Any]:
    stages = (network.layer1, network.layer2, network.layer3, network.layer4)
    return [block for stage in stages for block in (stage if type(stage) is nn.Sequential else [stage])]


def _is_altered(module: nn.Module) -> bool:
    """Whether the user has hooked into `module`, replaced its forward, or frozen it in evaluation mode."""
    tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    hooks = {hook for table in tables for hook in table.values()}
    return bool(hooks - {blur_input}) or "forward" in vars(module) or not module.training


def _is_stock(name: str, layer: nn.Module) -> bool:
    if type(layer) is nn.BatchNorm2d and name.startswith("bn"):
        tracks = layer.track_running_stats and layer.momentum is not None
        return tracks and layer.affine and layer.num_features % _CHANNEL_MULTIPLE == 0
    if type(layer) is nn.Conv2d and name.startswith("conv"):
        return getattr(layer, "blur_stride", (1, 1)) in ((1, 1), (2, 2))
    return type(layer) is nn.ReLU and name == "relu"
