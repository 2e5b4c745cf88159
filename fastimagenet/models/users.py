"""A network of the user's own, named as `module:function` or given as an object."""

import copy
import inspect
import logging
from functools import partial
from typing import Any

import torch
from torch import nn

from fastimagenet import user_code
from fastimagenet.errors import UserError, some_of

log = logging.getLogger(__name__)


def is_object(arch: str) -> bool:
    """Whether `arch` stands for a network that is already built, and not for a function that builds one."""
    return user_code.is_reference(arch) and isinstance(user_code.load("arch", arch), nn.Module)


def build_users_model(arch: str, classes: int, options: dict[str, Any]) -> nn.Module:
    build, arguments = user_code.load("arch", arch), {"num_classes": classes, **copy.deepcopy(options)}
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
