"""A network of the user's own, named as `module:function`."""

import copy
import inspect
import logging

import torch
from torch import nn

from fastimagenet import user_code
from fastimagenet.errors import UserError

log = logging.getLogger(__name__)


def build_users_model(arch: str, classes: int) -> nn.Module:
    build, function = user_code.load("arch", arch), arch.partition(":")[2]
    if isinstance(build, nn.Module):  # given to `train`, and copied so that the caller's keeps its weights and type
        model = copy.deepcopy(build)
        _reset_before_each_batch(model, arch)
        return model
    if not _can_call(build, num_classes=classes):
        raise UserError(f"arch {arch!r} cannot be called as {function}(num_classes={classes}). Make it take that.")
    model = build(num_classes=classes)
    if not isinstance(model, nn.Module):
        raise UserError(f"arch {arch!r} returned a {type(model).__name__}. It must return a torch.nn.Module.")
    _reset_before_each_batch(model, arch)
    return model


def _reset_before_each_batch(model: nn.Module, arch: str) -> None:
    """Modules with state, such as SpikingJelly's neurons, clear it in `reset()`."""
    stateful = [name for name, each in model.named_modules() if _can_call(getattr(each, "reset", None))]
    if not stateful:
        return

    def reset(root: nn.Module, *_: object) -> None:
        # By name, so that a copy of the network resets its own modules.
        for name in stateful:
            root.get_submodule(name).reset()  # type: ignore[operator]

    before = [parameter.clone() for parameter in model.parameters()]
    reset(model)
    if not all(map(torch.equal, before, model.parameters())):
        raise UserError(f"A reset() in {arch} changes weights, and is called before each batch. Rename it.")
    model.register_forward_pre_hook(reset)
    log.info("Calling reset() on %d modules of %s before each batch.", len(stateful), arch)


def _can_call(function: object, **arguments: object) -> bool:
    try:
        inspect.signature(function).bind(**arguments)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True
