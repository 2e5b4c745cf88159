"""Building a network from its name."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torchvision
from torch import nn
from torchvision.ops import StochasticDepth

from fastimagenet.errors import UserError, did_you_mean, first_line, some_of
from fastimagenet.models import from_timm
from fastimagenet.models.users import build_users_model
from fastimagenet.user_code import is_reference

# Auxiliary heads would need a loss of their own.
_WITHOUT_AUXILIARY_HEADS = {"aux_logits": False, "init_weights": True}
# The arguments with which timm and torchvision read or download weights.
_LOADING_OPTIONS = {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir", "weights"}


def build_model(
    arch: str,
    classes: int,
    size: int,
    needed_shapes: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    drop_path: float | None = None,
) -> nn.Module:
    """Return a torchvision classifier, `timm:NAME`, or what `module:function` returns for `num_classes`.

    Some architectures are built for one image `size`. `needed_shapes` names any other shapes that they will be given.
    `options` are a recipe's `arch_options`.
    """
    options = dict(options or {})
    _check_options(options)
    if is_reference(arch):
        return build_users_model(arch, classes, options | ({} if drop_path is None else {"drop_path": drop_path}))
    if arch.startswith(from_timm.PREFIX):
        network, resizable = from_timm.build_timm_model(arch, classes, size, options, drop_path, bool(needed_shapes))
    else:
        network = _from_torchvision(arch, classes, size, options, drop_path)
        resizable = not arch.startswith(("vit_", "maxvit_"))
    if needed_shapes and not resizable:
        raise UserError(
            f"{arch} takes one fixed image size, here {size}, and would also be given {some_of(needed_shapes)}. "
            f"Use that size throughout (--set size={size} --set val_size={size} --set rect_val=false), or a model "
            "that timm can resize, such as timm:vit_small_patch16_224."
        )
    return network


def require_known(arch: str) -> None:
    known = torchvision.models.list_models(torchvision.models)
    if arch not in known:
        raise UserError(
            f"arch {arch!r} is not one of torchvision's classifiers.{did_you_mean(arch.lower(), known)} "
            "timm's are written timm:NAME, and a network of your own module:function."
        )


def torchvision_options(arch: str, size: int) -> dict[str, object]:
    """Return the arguments that `torchvision.models.get_model` needs, besides `num_classes`."""
    if arch in ("googlenet", "inception_v3"):
        return dict(_WITHOUT_AUXILIARY_HEADS)
    if arch.startswith("vit_"):
        return {"image_size": size}
    return {"input_size": (size, size)} if arch.startswith("maxvit_") else {}


def _check_options(options: Mapping[str, Any]) -> None:
    """A weights file brings its own options, so they must not be able to make a builder read or download anything."""
    if "num_classes" in options:
        raise UserError("arch_options cannot set num_classes, which the store decides. Remove it.")
    if loading := [name for name, value in options.items() if any(_names_a_source({name: value}))]:
        raise UserError(
            f"arch_options cannot load weights or name a file or address, as {some_of(loading)} may: weights files "
            "keep these options, and loading one must read nothing else. Text in them has to be a plain word. Use "
            "the recipe's pretrained, or read the file within a network function of your own."
        )


def _names_a_source(value: Any) -> Iterator[bool]:
    if isinstance(value, dict):
        yield not _LOADING_OPTIONS.isdisjoint(value)
        value = list(value.values())
    if isinstance(value, list):
        yield from (found for each in value for found in _names_a_source(each))
    elif isinstance(value, str):
        yield not re.fullmatch(r"[\w+-]*", value)


def _from_torchvision(
    arch: str, classes: int, size: int, options: dict[str, Any], drop_path: float | None
) -> nn.Module:
    require_known(arch)
    arguments = torchvision_options(arch, size) | options
    if drop_path is not None and arch.startswith(("convnext_", "efficientnet_")):
        arguments["stochastic_depth_prob"], drop_path = drop_path, None
    try:
        network = torchvision.models.get_model(arch, num_classes=classes, **arguments)
    except Exception as error:  # a wrong option can raise anything
        if options:
            raise UserError(
                f"{arch} cannot be built with {options}: {first_line(error)}. Check arch_options."
            ) from None
        if isinstance(error, AssertionError | ValueError):
            raise UserError(f"{arch} cannot be built for {size}-pixel images: {error} Try size = 224.") from None
        raise
    if drop_path is not None:
        # Swin and MaxViT do not take the argument. Their rates rise in a line to the last block's.
        layers = [each for each in network.modules() if isinstance(each, StochasticDepth)]
        if drop_path and not layers:
            raise UserError(
                f"torchvision's {arch} has no stochastic depth. Remove drop_path, or choose a model that has it, such "
                "as timm:resnet50 or convnext_tiny."
            )
        highest = max((layer.p for layer in layers), default=0)
        for layer in layers:
            layer.p = layer.p / highest * drop_path
    return network
