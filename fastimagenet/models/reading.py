"""Reading a weights file or a run folder, and working out which network its tensors are for."""

import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from fastimagenet.data.loader.transfer import IMAGENET_MEAN
from fastimagenet.errors import UserError, first_line, some_of
from fastimagenet.models import from_timm, from_torchvision, from_transformers
from fastimagenet.models.blurpool import FILTER_NAME
from fastimagenet.models.build import build_model, is_object, library_of
from fastimagenet.models.foreign import Wanted, is_torch_file, read_torch_file, state_dicts_in, weights_for
from fastimagenet.models.layers import HEAD, TRAINING_ONLY, Tensors
from fastimagenet.models.preprocessing import Parts
from fastimagenet.models.settings import Settings, settings_beside, settings_within
from fastimagenet.models.weight_files import (
    Description,
    Position,
    read_run_weights,
    read_tensors,
    require_trained_average,
    validated_weights,
)
from fastimagenet.runs.locate import local_copy, split_key
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.storage import location_of

# Common patch sizes and strides, of which a network's image size is a multiple.
_STRIDES = (32, 16, 14, 8)
_POSITIONS = re.compile(r"pos(itional)?_embed(ding)?$")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    """What a file holds, before it is known which network to look for."""

    file: str
    key: str | None  # of FILE#key
    state_dicts: list[Tensors]
    description: Description | None = None  # where they are ours
    within: Settings = field(default_factory=Settings)  # as another program's checkpoint records them
    beside: Settings | None = None  # from a JSON file in the same folder

    def settings_for(self, arch: str) -> Settings:
        if self.description:
            return Settings.of(self.description, self.file)
        if not self.within.is_for(arch):
            log.warning("%s says that it is for %s, and is loaded into %s.", self.file, self.within.arch, arch)
        if self.beside and self.beside.is_for(arch):
            return self.within.overridden_by(self.beside)
        if self.beside:
            log.warning("Ignoring %s, which is for %s and not for %s.", self.beside.origin, self.beside.arch, arch)
        return self.within.as_published(arch, self.file)


def read_weights(weights: str | Path) -> Weights:
    file, key = split_key(str(weights))
    with local_copy(file) as path:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give a run folder, a weights file, timm:NAME or hf:NAME.")
        content: object
        if is_folder := path.is_dir():
            content, description = read_run_weights(RunFolder(path))
        elif is_torch_file(path):
            content = read_torch_file(path, file)
            description = None
        else:
            tensors, description, metadata = read_tensors(path)
            content = tensors
            if description and "position" in metadata and not key:
                require_trained_average(tensors, Position.model_validate_json(metadata["position"]), file)
                content = validated_weights(tensors)
    if not (state_dicts := state_dicts_in(content)):
        raise UserError(f"{file} holds no weights. Save them with torch.save(model.state_dict(), FILE).")
    if description:
        return Weights(file, key, state_dicts, description)
    folder = location_of(file if is_folder else file[: file.rfind("/") + 1])
    return Weights(file, key, state_dicts, None, settings_within(content, file), settings_beside(folder))


class Recognised(NamedTuple):
    tensors: Tensors
    outputs: int  # 0 if the file has no head
    options: dict[str, Any]
    size: int  # that the network was built for


def recognise(
    found: Weights, settings: Settings, arch: str, given: Parts, options: dict[str, Any], for_new_head: bool
) -> Recognised:
    """Return the tensors of `arch`, and how it was built. The caller's `options` take the place of the file's.

    Parts that play no role in its answers are left out, and `for_new_head` also any head that is not the network's own.
    """
    options = ({} if is_object(arch) else settings.options_for(arch)) | options
    if (ours := found.description) and found.key is None:
        return Recognised(found.state_dicts[0], len(ours.classes), options, ours.built_for)
    if library_of(arch) == "transformers" and "model_type" not in options:
        options = from_transformers.options_of(from_transformers.read_config(arch)) | options
    has_usual_mean = given.get("mean", IMAGENET_MEAN) == IMAGENET_MEAN
    if arch in from_torchvision.INCEPTIONS and settings.transforms_input and has_usual_mean:
        options = {"transform_input": True} | options
        log.warning("Building %s with transform_input, as weights need that began with torchvision's.", arch)
    size = settings.built_for or (given | settings.parts).get("size") or settings.usual(arch).get("size", 224)

    network, head = _with_head_names(arch, size, options)
    if (own_size := _size_of(found, network.state_dict(), arch, options, size)) != size:
        size = own_size
        network = build_model(arch, 2, own_size, options=options)
    expected = network.state_dict()
    convert = partial(converted, arch, options, network=network)
    tensors = weights_for(Wanted(expected, head, convert, for_new_head), found.state_dicts, found.file, found.key)
    revealed = from_timm.variant_of(tensors, expected) if library_of(arch) == "timm" else {}
    if (variant := revealed | options) != options:
        with suppress(UserError):  # this family has no such option, and the caller names the difference
            network, head = _with_head_names(arch, size, variant)
            options = variant
            expected = network.state_dict()
            log.info("Building %s with %s, as %s has it.", arch, revealed, found.file)
    tensors = _without_training_parts(_with_own_head(tensors, expected, head), expected, head, for_new_head)
    if library_of(arch) == "transformers" and from_transformers.preprocessing_of(arch)[1]:
        tensors |= from_transformers.taking_rgb(tensors)
    rows = (len(tensors[name]) for name in head if name in tensors and tensors[name].ndim)
    return Recognised(tensors, next(rows, 0), options, size)


def converted(arch: str, options: Mapping[str, Any], tensors: Tensors, network: nn.Module) -> Tensors:
    """Return `tensors` as the network's own library would load them: renamed, and resized to its image size."""
    library = library_of(arch)
    try:
        if library == "timm":
            result = from_timm.converted(arch, options, tensors, network)
        elif library == "transformers":
            result = from_transformers.converted(tensors, network)
        else:
            result = from_torchvision.converted(tensors, network)
    except Exception as error:  # they are made for this network's weights, and can raise anything for another's
        log.info("The library of %s cannot convert these weights: %s.", arch, first_line(error))
        return tensors
    # timm would also resample the patches of another architecture, which then scores worse.
    kernels = (name for name, each in tensors.items() if name in result and each.ndim == 4 and name.endswith("weight"))
    return result | {name: tensors[name] for name in kernels if result[name].ndim == 4}


def class_dependent_names(arch: str, size: int, options: Mapping[str, Any]) -> list[str]:
    """Return the names of the tensors whose shapes depend on the number of classes. A built network has none."""
    two, three = (_shapes(arch, classes, size, options) for classes in (2, 3))
    return [name for name in two if two[name] != three[name]]


def _with_head_names(arch: str, size: int, options: Mapping[str, Any]) -> tuple[nn.Module, list[str]]:
    network = build_model(arch, 2, size, options=options)
    # A head of a fixed width is taken to be the last layer.
    last = [name.rpartition(".")[0] for name, each in network.named_parameters() if each.ndim > 1][-1:]
    fixed = [name for name in network.state_dict() if name.rpartition(".")[0] in last]
    return network, class_dependent_names(arch, size, options) or fixed


def _shapes(arch: str, classes: int, size: int, options: Mapping[str, Any]) -> dict[str, torch.Size]:
    def build() -> dict[str, torch.Size]:
        state = build_model(arch, classes, size, options=options).state_dict()
        return {name: each.shape for name, each in state.items()}

    if library_of(arch) != "own":
        # Drawing a large network's weights takes seconds. Some builders read values, and fail without them.
        with suppress(Exception), torch.device("meta"):
            return build()
    return build()


def _with_own_head(tensors: Tensors, expected: Tensors, head: list[str]) -> Tensors:
    """Take a lone classifier of another name, such as `head.fc` or `fc.1`, as the head that the file lacks."""
    others = [name for name in tensors if name not in expected and not TRAINING_ONLY.search(name)]
    others = [name for name in others if not name.endswith(FILTER_NAME)]
    ours, theirs = ({name.rpartition(".")[2]: name for name in names} for names in (head, others))
    is_lone = len(head) == len(ours) and len(others) == len(theirs) and ours.keys() == theirs.keys()
    if not (is_lone and all(map(HEAD.search, others))) or any(name in tensors for name in head):
        return tensors
    if any(tensors[theirs[part]].shape[1:] != expected[name].shape[1:] for part, name in ours.items()):
        return tensors
    # A projector could lie between the body and that classifier.
    if any(TRAINING_ONLY.search(name) and not re.search("(?i)aux", name) for name in tensors.keys() - expected.keys()):
        return tensors
    renamed = {theirs[part]: name for part, name in ours.items()}
    return {renamed.get(name, name): each for name, each in tensors.items()}


def _without_training_parts(tensors: Tensors, expected: Tensors, head: list[str], for_new_head: bool) -> Tensors:
    extra = [name for name in tensors if name not in expected and not name.endswith(FILTER_NAME)]
    left_out = [name for name in extra if TRAINING_ONLY.search(name)]
    if for_new_head and (old_head := [name for name in extra if HEAD.search(name) and name not in left_out]):
        left_out += old_head + [name for name in head if name in tensors]
    elif left_out and not any(name in tensors for name in head):
        left_out += [name for name in extra if HEAD.search(name)]  # it served the pretraining too
    if left_out:
        log.warning("Leaving out %s, as parts that served only the training.", some_of(left_out, 3))
    return {name: each for name, each in tensors.items() if name not in left_out}


def _size_of(found: Weights, expected: Tensors, arch: str, options: Mapping[str, Any], size: int) -> int:
    """Return the size whose position embedding is nearest to the file's, which may have a token more or fewer."""
    ours = next(filter(_POSITIONS.search, expected), None)
    theirs = [each.numel() for part in found.state_dicts for name, each in part.items() if _POSITIONS.search(name)]
    if not (ours and theirs) or theirs[0] == expected[ours].numel() or library_of(arch) in ("own", "transformers"):
        return size
    guess = size * math.sqrt(theirs[0] / expected[ours].numel())
    distances = {size: abs(expected[ours].numel() - theirs[0])}
    for other in dict.fromkeys(round(guess / stride) * stride for stride in _STRIDES):
        with suppress(UserError):
            if 0 < other <= 8192:
                distances[other] = abs(_shapes(arch, 2, other, options)[ours].numel() - theirs[0])
    # Sizes between two whole numbers of patches have the embedding of the smaller.
    return min(distances, key=lambda each: (distances[each], each != size, each))
