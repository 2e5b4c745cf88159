"""The first weights of a network that is trained from nothing."""

import math
from collections.abc import Iterator

from torch import nn
from torchvision.models import efficientnet, mnasnet, mobilenetv2, mobilenetv3, regnet, resnet

from fastimagenet.models.layers import batch_norms


def init_bce_bias(model: nn.Module, classes: int) -> None:
    """Start each class at a probability of about 1 / classes. From 1/2, the first steps' gradients are enormous."""
    layers = [each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    if layers and (bias := layers[-1].bias) is not None and len(bias) == classes:
        nn.init.constant_(bias, -math.log(classes))


def init_bn0(model: nn.Module) -> bool:
    """Start each residual block as the identity, and Linear weights small. False if there is no such block."""
    closing = [norms[-1] for branch in _residual_branches(model) if (norms := batch_norms(branch))]
    if not closing:
        return False
    for norm in closing:
        nn.init.zeros_(norm.weight)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.01)
    return True


def _residual_branches(model: nn.Module) -> Iterator[nn.Module]:
    inverted = (
        mobilenetv2.InvertedResidual,
        mobilenetv3.InvertedResidual,
        efficientnet.MBConv,
        efficientnet.FusedMBConv,
    )
    for block in model.modules():
        if isinstance(block, resnet.BasicBlock):
            yield block.bn2
        elif isinstance(block, resnet.Bottleneck):
            yield block.bn3
        elif isinstance(block, regnet.ResBottleneckBlock):
            yield block.f
        elif (isinstance(block, inverted) and block.use_res_connect) or (
            isinstance(block, mnasnet._InvertedResidual) and block.apply_residual
        ):
            yield block
