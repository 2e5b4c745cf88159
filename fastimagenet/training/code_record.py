"""The record of the user's code, and of the weights that it brings."""

import dis
import hashlib
import inspect
import logging
import marshal
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError, some_of
from fastimagenet.models.build import build_model
from fastimagenet.models.initialise import LoadedWeights, has_values, looks_trained, origins_of
from fastimagenet.options import Options
from fastimagenet.recipe import Recipe
from fastimagenet.runs.inputs import Code, code_name, short_digest
from fastimagenet.runs.origin import Origin
from fastimagenet.training.objective import users_objective
from fastimagenet.user_code import (
    digests_when_imported,
    file_digests,
    is_library_code,
    is_supplied,
    load,
    require_signature,
)

_CODE_OF = "the code of"
_PLAIN = (type(None), int, float, complex, str, bytes, range, slice, Enum, PurePath, np.generic, torch.dtype)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# `cast_network` may replace `_conv_forward` with an equivalent.
_TORCHS_OWN = {*vars(nn.Module()), "_conv_forward"} - {"_parameters", "_buffers", "_modules", *_HOOKS}
_MAX_DEPTH = 40
_MANY = 1000  # items, from which a container is worth trying in one piece
# A script's settings often hold these beside its objective's. They count only if the code mentions them.
_ABOUT_THE_RUN = {*vars(Options()), "seed", "out", "output_dir", "num_workers", "rank", "local_rank", "world_size"}
_TENSORS = "its tensors"
_TRAINED = "its trained tensors"

# A run changes the objects that it is given: a callback may count or schedule something, and a layer may be trained
# in place. For each run, this maps a digest that it left to the one that it found, so that the same call resumes it.
_as_found: dict[tuple[str, str, str], str] = {}

log = logging.getLogger(__name__)


@contextmanager
def recording_code(
    recipe: Recipe, classes: int, run: str, has_work: bool, world: World
) -> Iterator[tuple[dict[str, Code], dict[str, Origin]]]:
    """Yield the first rank's record, and the weights of ours that the code holds. The `run` goes within."""
    record: dict[str, Code] = {}
    origins: list[Origin] = []
    found: dict[tuple[str, str], dict[str, str]] = {}
    for key, reference in recipe.user_code():
        files = _files_that_run(key, reference)
        reached = Fingerprint(load(key, reference))
        parts = _digests_of(reached)
        if has_work:
            parts = {part: _as_found.get((run, part, digest), digest) for part, digest in parts.items()}
        found[key, reference] = dict(parts)
        read = _weights_read_by(key, reference, recipe, classes)
        own = {id(tensor) for tensor in reached.tensors}
        loaded = [parts.pop(_TRAINED), digest_of_tensors(tensor for tensor in read if id(tensor) not in own)]
        initial = parts.pop(_TENSORS) if key == "arch" else None
        record[code_name(key, reference)] = Code(
            files=files,
            parts=parts,
            loaded_weights=short_digest(loaded) if any(loaded) else None,
            initial_weights=initial or None,
        )
        origins += origins_of([*reached.tensors, *read])
    try:
        with _uncast_afterwards(load("objective", recipe.objective) if recipe.objective else None):
            yield _agreed(record, world), {f"in code {each.record.digest}": each for each in origins}
    finally:
        for (key, reference), before in found.items():
            after = _digests_of(Fingerprint(load(key, reference)))
            _as_found.update({(run, part, after[part]): before[part] for part in after.keys() & before.keys()})


@contextmanager
def _uncast_afterwards(objective: object) -> Iterator[None]:
    """The step moves and casts an objective in place, and the next seed's run has to find it as this one did."""
    modules = list(objective.modules()) if isinstance(objective, nn.Module) else []
    buffers = [(module, dict(module._buffers)) for module in modules]
    tensors = (each for module in modules for each in (*module.parameters(False), *module.buffers(False)))
    values = [(tensor, tensor.data) for tensor in tensors]
    try:
        yield
    finally:
        for module, own in buffers:
            module._buffers.update(own)
        for tensor, data in values:
            tensor.data = data


def _digests_of(reached: "Fingerprint") -> dict[str, str]:
    tensors = digest_of_tensors(reached.tensors)
    trained = digest_of_tensors(_trained_in(reached.modules))
    return reached.parts() | {_TENSORS: tensors or "", _TRAINED: trained or ""}


def _weights_read_by(key: str, reference: str, recipe: Recipe, classes: int) -> list[nn.Parameter]:
    """Return the weights that a function or a class loads when it is called."""
    code = load(key, reference)
    if key in ("objective", "augment") and inspect.isclass(code) and not is_library_code(code):
        if key == "objective":
            made: object = users_objective(reference, recipe.objective_options)
        else:
            require_signature(key, reference, code)
            made = code()
        modules = Fingerprint(made).modules
        ours = [each for module in modules for each in module.parameters(False) if origins_of([each])]
        return _trained_in(modules) + ours
    if key != "arch" or isinstance(code, nn.Module) or recipe.pretrained:
        return []

    def build() -> nn.Module:
        return build_model(reference, classes, recipe.phases[-1].val_size, [], recipe.arch_options, recipe.drop_path)

    return LoadedWeights(build(), build).parameters()


def _trained_in(modules: list[nn.Module]) -> list[nn.Parameter]:
    pairs = ((module, tensor) for module in modules for tensor in module.parameters(recurse=False))
    return [each for module, each in pairs if has_values(each) and looks_trained(module, each)]


def _files_that_run(key: str, reference: str) -> dict[str, str] | None:
    if is_supplied(key, reference):
        return None
    on_disk = file_digests(reference)
    imported = digests_when_imported(key, reference) or on_disk
    if imported != on_disk:
        log.warning(
            "The files of %s were edited after Python imported them, so the old code runs. Restart Python to use the "
            "new code.",
            reference,
        )
    return imported


def _agreed(record: dict[str, Code], world: World) -> dict[str, Code]:
    """Values may differ among the ranks, as a device's number does, but not the code."""

    def source(code: Code) -> object:
        return code.files or {name: digest for name, digest in code.parts.items() if name.startswith(_CODE_OF)}

    first, *others = world.from_each(lambda: record)
    if differing := {name for other in others for name in first if source(first[name]) != source(other[name])}:
        raise UserError(f"The ranks have different code for {some_of(sorted(differing))}. Give all the same files.")
    return first


class Fingerprint:
    """Digests of the code and values that an object reaches.

    It follows the code that runs, so comments and an edit to a file that is already imported change nothing. Of a
    module or of an object that only holds values, it takes the attributes that the user's code mentions. So a
    script's `args.workers` is left out, and the `args.smoothing` that its objective reads is not.
    """

    def __init__(self, root: object) -> None:
        self._mentioned: set[str] = set()
        while True:  # the code that one walk finds may mention attributes that lead to more
            known = len(self._mentioned)
            self._walk(root)
            if len(self._mentioned) == known:
                break

    def _walk(self, root: object) -> None:
        self.tensors: list[torch.Tensor] = []
        self.modules: list[nn.Module] = []
        self._texts: dict[str, list[str]] = {}
        self._seen: dict[int, object] = {}  # holding the objects keeps their ids from being used again
        self._pending: list[tuple[str, object]] = [("its settings", root)]
        while self._pending:
            name, value = self._pending.pop(0)
            text = self._definition(value) if name.startswith(_CODE_OF) else self._text(value, 0)
            self._texts.setdefault(name, []).append(text)

    def parts(self) -> dict[str, str]:
        """Return a digest under each name. The values of tensors are no part of them."""
        parts = {name: short_digest(texts) for name, texts in self._texts.items()}
        if any(name.startswith(_CODE_OF) for name in parts):
            parts = {"the version of Python": "{}.{}".format(*sys.version_info), **parts}  # each has its own bytecode
        return parts

    def _text(self, value: object, depth: int) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, FunctionType | type) and not is_library_code(value):
            if self._is_new(value):
                self._pending.append((f"{_CODE_OF} {value.__qualname__}", value))
            return value.__qualname__
        if not isinstance(value, tuple) and (depth > _MAX_DEPTH or not self._is_new(value)):
            return _name_of(value)
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return f"tensor {value.dtype} {not nn.parameter.is_lazy(value) and [*value.shape]} {value.requires_grad}"
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return (
                f"array {value.dtype} {value.shape} {short_digest(np.ascontiguousarray(value).ravel().view('B').data)}"
            )
        if isinstance(value, Set):
            return repr(sorted(repr(each) for each in value if isinstance(each, (*_PLAIN, tuple))))
        if isinstance(value, list | tuple | dict) and len(value) > _MANY:
            with suppress(ValueError):  # it holds more than numbers and text
                return short_digest(marshal.dumps(value, 2))  # later versions depend on which objects are shared
        members = []
        with suppress(Exception):  # such as a file that is closed; no value is worth ending the run for
            members = list(self._members(value))
        return f"{_name_of(value)}({', '.join(f'{key}={self._text(each, depth + 1)}' for key, each in members)})"

    def _members(self, value: object) -> Iterator[tuple[object, object]]:
        if not isinstance(value, type) and not is_library_code(type(value)):
            yield "class", type(value)
        if isinstance(value, Sequence):
            yield from enumerate(value)
        elif isinstance(value, Mapping) and value is not os.environ:
            yield from ((self._text(key, _MAX_DEPTH), member) for key, member in value.items() if self._counts(key))
        elif isinstance(value, partial):
            yield "call", (value.func, value.args, value.keywords)
        elif inspect.ismethod(value):
            yield "method", (value.__func__, value.__self__)
        elif isinstance(value, property):
            yield "getter", value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield "function", value.__func__
        elif not (isinstance(value, ModuleType | type) and is_library_code(value)):
            yield from self._attributes(value)

    def _attributes(self, value: object) -> Iterator[tuple[str, object]]:
        slots = (name for kind in type(value).__mro__ for name, each in vars(kind).items() if _is_slot(kind, each))
        own: dict[str, Any] = dict(getattr(value, "__dict__", {})) | {
            name: getattr(value, name, None) for name in slots
        }
        if isinstance(value, nn.Module):
            self.modules.append(value)
            for name, member in own.items():
                if name not in _TORCHS_OWN:  # a hook's key is a count over the whole process
                    yield name, list(member.values()) if name in _HOOKS else member
        else:
            is_read_whole = not isinstance(value, ModuleType) and self._mentioned & {"vars", "asdict", "__dict__"}
            is_whole = callable(value) or isinstance(value, torch.distributions.Distribution) or is_read_whole
            yield from (
                pair for pair in own.items() if (self._counts(pair[0]) if is_whole else pair[0] in self._mentioned)
            )

    def _counts(self, name: object) -> bool:
        return name not in _ABOUT_THE_RUN or name in self._mentioned

    def _definition(self, value: object) -> str:
        if isinstance(value, type):
            # Python and its libraries keep their bookkeeping under names that begin with an underscore.
            own = {
                name: member
                for name, member in vars(value).items()
                if isinstance(member, FunctionType)
                or (name in self._mentioned - {"__doc__"} if name.startswith("_") else self._counts(name))
            }
            return self._text((value.__bases__, own), 0)
        assert isinstance(value, FunctionType)
        instructions = list(_instructions(value.__code__))
        for operation, argument in instructions:
            if isinstance(argument, str):
                self._follow(operation, argument, value.__globals__)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                self._pending.append((f"the value of {name}", cell.cell_contents))
        defaults = self._text((value.__defaults__, value.__kwdefaults__), 0)
        return f"{[(operation, _constant(argument)) for operation, argument in instructions]} {defaults}"

    def _follow(self, operation: str, name: str, variables: dict[str, object]) -> None:
        self._mentioned.add(name)
        if operation in ("LOAD_GLOBAL", "LOAD_NAME") and name in variables:
            self._pending.append((f"the value of {name}", variables[name]))
        elif operation == "IMPORT_NAME" and name:  # within a function, so the module may not be there yet
            self._texts |= {file: [digest] for file, digest in file_digests(name, installed=False).items()}

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new


def digest_of_tensors(tensors: Iterable[torch.Tensor]) -> str | None:
    """Return None if there are none with values."""
    digests = [
        hashlib.sha256(
            tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
        ).hexdigest()
        for tensor in tensors
        if has_values(tensor)
    ]
    return short_digest(digests) if digests else None


def _instructions(code: CodeType) -> Iterator[tuple[str, object]]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)
        elif instruction.opname == "KW_NAMES":  # Python 3.11 leaves these out
            yield instruction.opname, code.co_consts[instruction.arg or 0]
        else:
            yield instruction.opname, instruction.argval


def _constant(value: object) -> object:
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value  # its order differs between processes


def _is_slot(kind: type, member: object) -> bool:
    return "__slots__" in vars(kind) and inspect.ismemberdescriptor(member)


def _name_of(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return (value if inspect.isroutine(value) or isinstance(value, type) else type(value)).__name__
