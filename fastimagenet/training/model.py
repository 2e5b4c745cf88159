"""Building and initialising the network."""

import importlib
from collections.abc import Iterator

import torch
import torchvision
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision.models import efficientnet, mnasnet, mobilenetv2, mobilenetv3, regnet, resnet

from fastimagenet.errors import UserError, did_you_mean

# Auxiliary heads would need a loss of their own.
_WITHOUT_AUXILIARY_HEADS = {"aux_logits": False, "init_weights": True}


def build_model(arch: str, classes: int, size: int) -> nn.Module:
    """A fresh fp32 network: a torchvision classifier, or what `module:function` returns for `num_classes`.

    `size` is for the architectures that are built for one image size.
    """
    if ":" in arch:
        return _users_model(arch, classes)
    require_known(arch)
    options: dict[str, object] = {}
    if arch in ("googlenet", "inception_v3"):
        options.update(_WITHOUT_AUXILIARY_HEADS)
    elif arch.startswith("vit_"):
        options["image_size"] = size
    elif arch.startswith("maxvit_"):
        options["input_size"] = (size, size)
    try:
        return torchvision.models.get_model(arch, num_classes=classes, **options)
    except (AssertionError, ValueError) as error:
        raise UserError(f"{arch} cannot be built for {size}-pixel images: {error} Try size = 224.") from None


def require_known(arch: str) -> None:
    known = torchvision.models.list_models(torchvision.models)
    if arch not in known:
        raise UserError(
            f"arch {arch!r} is not one of torchvision's classifiers."
            + (did_you_mean(arch.lower(), known) or " Try resnet50, or module:function for a network of your own.")
        )


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """By type: names miss some, such as ResNet's `downsample.1`."""
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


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


def cast_network(model: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Move `model` to `device`, channels_last, with all but BatchNorm in `dtype`."""
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    for module in model.modules():
        if not isinstance(module, _BatchNorm):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.data = tensor.data.to(dtype)
    return model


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


def _users_model(arch: str, classes: int) -> nn.Module:
    module, _, function = arch.partition(":")
    try:
        build = getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot load arch {arch!r}: {error}. Write module:function, with the module's folder on PYTHONPATH."
        ) from None
    model = build(num_classes=classes)
    if not isinstance(model, nn.Module):
        raise UserError(f"arch {arch!r} returned a {type(model).__name__}. It must return a torch.nn.Module.")
    return model
