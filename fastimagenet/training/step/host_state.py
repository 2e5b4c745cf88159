"""The Python values that a step's code reads. A CUDA graph keeps those that it was recorded with."""

import inspect
import pickle
import random
from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import ModuleType

import numpy as np
import torch
from torch import nn

from fastimagenet import user_code

# How many attributes, closures and containers deep the search goes, and the most items that it reads of a container.
DEPTH, ITEMS = 4, 256


class HostState:
    """A snapshot of the numbers, random generators and tensors' identities that some named objects can reach."""

    def __init__(self, **roots: object) -> None:
        self._values = {name: value for key, root in roots.items() for name, value in _walk(key, root, DEPTH, set())}

    def changes_since(self, before: "HostState") -> list[str]:
        return [name for name, value in self._values.items() if _differs(value, before._values.get(name))]


def _walk(name: str, value: object, depth: int, seen: set[int]) -> Iterator[tuple[str, object]]:
    if isinstance(value, int | float | str):
        yield name, value
    elif isinstance(value, torch.Tensor):
        if not value.requires_grad:  # an activation that is kept for a later layer is no state
            yield name, value
    elif isinstance(value, np.ndarray | np.generic):
        yield name, value.flat[:ITEMS].tobytes()
    elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        yield name, pickle.dumps(value)
    elif isinstance(value, torch.Generator):
        yield name, value.get_state().numpy().tobytes()
    elif depth and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, list | set):
            yield f"the length of {name}", len(value)
        for key, member in _members(value):
            # A network may nest its layers to any depth.
            yield from _walk(f"{name}.{key}", member, depth - (not isinstance(member, nn.Module)), seen)


def _members(value: object) -> list[tuple[object, object]]:
    if isinstance(value, nn.Module):
        own = {key: each for key, each in vars(value).items() if key not in _TORCHS_OWN}
        return [*own.items(), *value.named_buffers(recurse=False), *value.named_children(), *_members(value.forward)]
    if isinstance(value, dict | list | tuple):
        return list(islice(value.items() if isinstance(value, dict) else enumerate(value), ITEMS))
    if isinstance(value, partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    if inspect.ismethod(value):
        return [("self", value.__self__), *_members(value.__func__)]
    if inspect.isfunction(value):
        if user_code.is_library_code(value):
            return []
        cells = inspect.getclosurevars(value).nonlocals
        return [*cells.items(), *((key, value.__globals__.get(key)) for key in value.__code__.co_names)]
    if isinstance(value, ModuleType | type) and user_code.is_library_code(value):
        return []
    call = getattr(type(value), "__call__", None)  # noqa: B004 (the method itself is wanted)
    members = [(key, each) for key, each in getattr(value, "__dict__", {}).items() if not key.startswith("__")]
    return members + (_members(call) if inspect.isfunction(call) else [])


def _differs(new: object, old: object) -> bool:
    return new is not old and (torch.is_tensor(new) or torch.is_tensor(old) or new != old)


_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}
