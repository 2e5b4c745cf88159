"""Working out which network a file's tensors are for: its variant, its head and its image size."""

import logging
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fastimagenet.errors import UserError, first_line, some_of
from fastimagenet.models import from_timm, from_torchvision, from_transformers
from fastimagenet.models.blurpool import FILTER_NAME
from fastimagenet.models.build import build_model, library_of
from fastimagenet.models.foreign import HEAD, NO_ROLE, Tensors, Wanted
from fastimagenet.models.reading import Weights

# Common patch sizes and strides, of which a network's image size is a multiple.
_STRIDES = (32, 16, 14, 8)
_POSITIONS = re.compile(r"pos(itional)?_embed(ding)?$")

log = logging.getLogger(__name__)


class Recognised(NamedTuple):
    tensors: Tensors
    outputs: int  # 0 if the file has no head
    options: dict[str, Any]
    size: int  # that the network was built for


def recognise(found: Weights, arch: str, options: Mapping[str, Any], size: int, *, for_new_head: bool) -> Recognised:
    """Return the tensors of `arch` in a file that does not describe them, trying `size` first.

    Parts that play no role in its answers are left out, and `for_new_head` also any head that is not the network's own.
    """
    network, head = _with_head_names(arch, size, options)
    if (own_size := _size_of(found, network.state_dict(), arch, options, size)) != size:
        size = own_size
        network = build_model(arch, 2, own_size, options=options)
    expected = network.state_dict()
    convert = partial(converted, arch, options, network=network)
    tensors = found.tensors_for(Wanted(expected, head, convert, for_new_head))
    revealed = from_timm.variant_of(tensors, expected) if library_of(arch) == "timm" else {}
    if (variant := revealed | dict(options)) != options:
        with suppress(UserError):  # this family has no such option, and the caller names the difference
            network, head = _with_head_names(arch, size, variant)
            options = variant
            expected = network.state_dict()
            log.info("Building %s with %s, as %s has it.", arch, revealed, found.file)
    tensors = _with_own_head(tensors, expected, head)

    extra = [name for name in tensors if name not in expected and not name.endswith(FILTER_NAME)]
    left_out = [name for name in extra if NO_ROLE.search(name)]
    if for_new_head and (old_head := [name for name in extra if HEAD.search(name) and name not in left_out]):
        left_out += old_head + [name for name in head if name in tensors]
    elif left_out and not any(name in tensors for name in head):
        left_out += [name for name in extra if HEAD.search(name)]  # it served the pretraining too
    if left_out:
        log.warning("Leaving out %s, as parts that served only the training.", some_of(left_out, 3))
        tensors = {name: each for name, each in tensors.items() if name not in left_out}

    rows = (len(tensors[name]) for name in head if name in tensors and tensors[name].ndim)
    return Recognised(tensors, next(rows, 0), dict(options), size)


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


def names_that_grow(arch: str, size: int, options: Mapping[str, Any]) -> list[str]:
    """Return the names of the tensors whose shapes depend on the number of classes. A built network has none."""
    two, three = (_shapes(arch, classes, size, options) for classes in (2, 3))
    return [name for name in two if two[name] != three[name]]


def _with_head_names(arch: str, size: int, options: Mapping[str, Any]) -> tuple[nn.Module, list[str]]:
    network = build_model(arch, 2, size, options=options)
    # A head that does not grow is taken to be the last layer.
    last = [name.rpartition(".")[0] for name, each in network.named_parameters() if each.ndim > 1][-1:]
    fixed = [name for name in network.state_dict() if name.rpartition(".")[0] in last]
    return network, names_that_grow(arch, size, options) or fixed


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
    others = [name for name in tensors if name not in expected and not NO_ROLE.search(name)]
    others = [name for name in others if not name.endswith(FILTER_NAME)]
    ours, theirs = ({name.rpartition(".")[2]: name for name in names} for names in (head, others))
    is_lone = len(head) == len(ours) and len(others) == len(theirs) and ours.keys() == theirs.keys()
    if not (is_lone and all(map(HEAD.search, others))) or any(name in tensors for name in head):
        return tensors
    if any(tensors[theirs[part]].shape[1:] != expected[name].shape[1:] for part, name in ours.items()):
        return tensors
    # A projector could lie between the body and that classifier.
    if any(NO_ROLE.search(name) and not re.search("(?i)aux", name) for name in tensors.keys() - expected.keys()):
        return tensors
    renamed = {theirs[part]: name for part, name in ours.items()}
    return {renamed.get(name, name): each for name, each in tensors.items()}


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
