"""The record of the user's code, and of the weights that it brings."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fastimagenet import user_code
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError, some_of
from fastimagenet.models.build import build_model
from fastimagenet.models.initialise import LoadedWeights, looks_trained
from fastimagenet.models.lent_weights import has_values, origins_of
from fastimagenet.runs.inputs import Code, code_name, short_digest
from fastimagenet.runs.origin import Origin
from fastimagenet.schedule import Recipe
from fastimagenet.training.fingerprint import CODE_OF, Fingerprint, digest_of_tensors

# A run changes the objects that it is given: a callback may count or schedule something, and a layer may be trained
# in place. For each run, this maps a digest that it left to the one that it found, so that the same call resumes it.
_as_found: dict[tuple[str, str, str], str] = {}
_TENSORS, _TRAINED = "its tensors", "its trained tensors"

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
        reached = Fingerprint(user_code.load(key, reference))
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
        with _uncast_afterwards(user_code.load("objective", recipe.objective) if recipe.objective else None):
            yield _agreed(record, world), {f"in code {each.record.digest}": each for each in origins}
    finally:
        for (key, reference), before in found.items():
            after = _digests_of(Fingerprint(user_code.load(key, reference)))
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


def _digests_of(reached: Fingerprint) -> dict[str, str]:
    tensors = digest_of_tensors(reached.tensors)
    trained = digest_of_tensors(_trained_in(reached.modules))
    return reached.parts() | {_TENSORS: tensors or "", _TRAINED: trained or ""}


def _weights_read_by(key: str, reference: str, recipe: Recipe, classes: int) -> list[nn.Parameter]:
    """Return the weights that a function or a class loads when it is called."""
    code = user_code.load(key, reference)
    if key in ("objective", "augment") and inspect.isclass(code) and not user_code.is_library_code(code):
        user_code.require_signature(key, reference, code)
        modules = Fingerprint(code()).modules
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
    if user_code.is_supplied(key, reference):
        return None
    on_disk = user_code.file_digests(reference)
    imported = user_code.digests_when_imported(key, reference) or on_disk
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
        return code.files or {name: digest for name, digest in code.parts.items() if name.startswith(CODE_OF)}

    first, *others = world.from_each(lambda: record)
    if differing := {name for other in others for name in first if source(first[name]) != source(other[name])}:
        raise UserError(f"The ranks have different code for {some_of(sorted(differing))}. Give all the same files.")
    return first
