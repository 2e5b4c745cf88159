"""Building a network from its name: one of torchvision, timm or transformers, or the user's own."""

import copy
import inspect
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from fastimagenet import user_code
from fastimagenet.errors import UserError, some_of
from fastimagenet.models import from_timm, from_torchvision, from_transformers

# The arguments with which timm and torchvision read or download weights.
_LOADING_OPTIONS = {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir", "weights"}

log = logging.getLogger(__name__)


class FixedSizeError(UserError):
    pass


def library_of(arch: str) -> Literal["torchvision", "timm", "transformers", "own"]:
    if user_code.is_reference(arch):
        return "own"
    if arch.startswith(from_timm.PREFIX):
        return "timm"
    return "transformers" if from_transformers.is_named_by(arch) else "torchvision"


def build_model(
    arch: str,
    classes: int,
    size: int,
    needed_shapes: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    drop_path: float | None = None,
) -> nn.Module:
    """Return a torchvision classifier, `timm:NAME`, `hf:NAME`, or what `module:function` returns for `num_classes`.

    Some architectures are built for one image `size`. `needed_shapes` names any other shapes that they will be given.
    `options` are a recipe's `arch_options`.
    """
    options = dict(options or {})
    _check_options(options)
    if user_code.is_reference(arch):
        return _build_users_model(arch, classes, options | ({} if drop_path is None else {"drop_path": drop_path}))
    if library_of(arch) == "transformers":
        return from_transformers.build(arch, classes, options, drop_path)
    if library_of(arch) == "timm":
        network, resizable = from_timm.build(arch, classes, size, options, drop_path, bool(needed_shapes))
    else:
        network = from_torchvision.build(arch, classes, size, options, drop_path)
        resizable = not from_torchvision.takes_one_size(arch)
    if needed_shapes and not resizable:
        raise FixedSizeError(
            f"{arch} takes one fixed image size, here {size}, and would also be given {some_of(needed_shapes)}. "
            f"Use that size throughout (--set size={size} --set val_size={size} --set rect_val=false), or a model "
            "that timm can resize, such as timm:vit_small_patch16_224."
        )
    return network


def require_known(arch: str) -> None:
    """Check what can be checked of a name without building or downloading anything."""
    if library_of(arch) == "timm":
        from_timm.require_known(arch)
    elif library_of(arch) == "torchvision":
        from_torchvision.require_known(arch)


def _check_options(options: Mapping[str, Any]) -> None:
    """A weights file brings its own options, so they must not be able to make a builder read or download anything."""
    if "num_classes" in options:
        raise UserError("arch_options cannot set num_classes, which the store decides. Remove it.")
    if loading := [name for name, value in options.items() if _names_a_source({name: value})]:
        raise UserError(
            f"arch_options cannot load weights or name a file or address, as {some_of(loading)} may: weights files "
            "keep these options, and loading one must read nothing else. Text in them has to be a plain word. Use "
            "the recipe's pretrained, or read the file within a network function of your own."
        )


def _names_a_source(value: Any) -> bool:
    if isinstance(value, dict):
        return not _LOADING_OPTIONS.isdisjoint(value) or any(map(_names_a_source, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_names_a_source, value))
    return isinstance(value, str) and not from_transformers.PLAIN_WORD.fullmatch(value)


def is_object(arch: str) -> bool:
    """Whether `arch` stands for a network that is already built, and not for a function that builds one."""
    return user_code.is_reference(arch) and isinstance(user_code.load("arch", arch), nn.Module)


def _build_users_model(arch: str, classes: int, options: dict[str, Any]) -> nn.Module:
    build = user_code.load("arch", arch)
    arguments = {"num_classes": classes, **copy.deepcopy(options)}
    if isinstance(build, nn.Module):
        if options:
            raise UserError(
                f"The network is already built, so {some_of(options)} cannot apply. Remove drop_path and arch_options, "
                "or give a function that builds the network."
            )
        model = copy.deepcopy(build)  # so that the caller's keeps its weights and type
        if not model.training:  # as load_model returns it; single layers in eval mode are meant to stay so
            model.train()
    elif _can_call(build, **arguments):
        model = build(**arguments)
    else:
        call = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        raise UserError(f"arch {arch!r} cannot be called as {arch.partition(':')[2]}({call}). Make it take that.")
    if not isinstance(model, nn.Module):
        raise UserError(f"arch {arch!r} returned a {type(model).__name__}. It must return a torch.nn.Module.")
    _reset_before_each_batch(model, arch)
    return model


def _reset_before_each_batch(model: nn.Module, arch: str) -> None:
    """Modules with state, such as SpikingJelly's neurons, clear it in `reset()`."""
    stateful = [name for name, each in model.named_modules() if _can_call(getattr(each, "reset", None))]
    if not stateful:
        return
    before = [parameter.clone() for parameter in model.parameters()]
    _reset(stateful, model)
    if not all(map(torch.equal, before, model.parameters())):
        raise UserError(f"A reset() in {arch} changes weights, and is called before each batch. Rename it.")
    model.register_forward_pre_hook(partial(_reset, stateful))
    log.info("Calling reset() on %d modules of %s before each batch.", len(stateful), arch)


def _reset(names: list[str], root: nn.Module, *_: object) -> None:
    # By name, so that a copy of the network resets its own modules.
    for name in names:
        root.get_submodule(name).reset()  # type: ignore[operator]


def _can_call(function: object, /, **arguments: object) -> bool:
    try:
        inspect.signature(function).bind(**arguments)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True
