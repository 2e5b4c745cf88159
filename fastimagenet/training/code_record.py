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
from fastimagenet.models.trained import origins_of
from fastimagenet.runs.inputs import Code, code_name, short_digest
from fastimagenet.runs.origin import Origin
from fastimagenet.schedule import Recipe
from fastimagenet.training.fingerprint import CODE_OF, Fingerprint, digest_of_tensors, has_values

# A run changes the objects that it is given: it casts an objective, and a callback may count or schedule something.
# This maps each digest that a run left to the one that it found, so that the same call is still the same run.
_as_found: dict[tuple[str, str], str] = {}
_TENSORS, _TRAINED = "its tensors", "its trained tensors"

log = logging.getLogger(__name__)


@contextmanager
def recording_code(recipe: Recipe, classes: int, world: World) -> Iterator[tuple[dict[str, Code], dict[str, Origin]]]:
    """Yield the first rank's record, and the weights that the code has from `load_model`. The run goes within."""
    record: dict[str, Code] = {}
    origins: dict[str, Origin] = {}
    found: dict[tuple[str, str], dict[str, str]] = {}
    for key, reference in recipe.user_code():
        name = code_name(key, reference)
        files = _files_that_run(key, reference)
        reached = Fingerprint(user_code.load(key, reference))
        parts = {part: _as_found.get((part, each), each) for part, each in _digests_of(reached).items()}
        found[key, reference] = dict(parts)
        made, read = _what_it_makes(key, reference, recipe, classes)
        own = {id(tensor) for tensor in reached.tensors}
        loaded = [parts.pop(_TRAINED), digest_of_tensors(tensor for tensor in read if id(tensor) not in own)]
        initial = parts.pop(_TENSORS) if key == "arch" else None
        record[name] = Code(
            files=files,
            parts=parts,
            loaded_weights=short_digest(loaded) if any(loaded) else None,
            initial_weights=initial or None,
        )
        origins |= {f"{name}, file {n}": each for n, each in enumerate(origins_of([*reached.modules, *made]), 1)}
    try:
        yield _agreed(record, world), origins
    finally:
        for (key, reference), before in found.items():
            after = _digests_of(Fingerprint(user_code.load(key, reference)))
            _as_found.update({(part, after[part]): before[part] for part in after.keys() & before.keys()})


def _digests_of(reached: Fingerprint) -> dict[str, str]:
    tensors = digest_of_tensors(reached.tensors)
    trained = digest_of_tensors(_trained_in(reached.modules))
    return reached.parts() | {_TENSORS: tensors or "", _TRAINED: trained or ""}


def _what_it_makes(
    key: str, reference: str, recipe: Recipe, classes: int
) -> tuple[list[nn.Module], list[nn.Parameter]]:
    """A function or a class may read weights when it is called. Return the modules that it makes, and those weights."""
    code = user_code.load(key, reference)
    if key in ("objective", "augment") and inspect.isclass(code) and not user_code.is_library_code(code):
        user_code.require_signature(key, reference, code)
        modules = Fingerprint(code()).modules
        return modules, _trained_in(modules)
    if key != "arch" or isinstance(code, nn.Module) or recipe.pretrained:
        return [], []

    def build() -> nn.Module:
        return build_model(reference, classes, recipe.phases[-1].val_size, [], recipe.arch_options, recipe.drop_path)

    network = build()
    return list(network.modules()), LoadedWeights(network, build).parameters()


def _trained_in(modules: list[nn.Module]) -> list[nn.Parameter]:
    pairs = ((module, tensor) for module in modules for tensor in module.parameters(recurse=False))
    return [tensor for module, tensor in pairs if has_values(tensor) and looks_trained(module, tensor)]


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
