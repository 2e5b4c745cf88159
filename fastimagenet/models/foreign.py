"""Another program's checkpoint: reading it without running its code, and finding a network's weights within it."""

import logging
import re
import warnings
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch._weights_only_unpickler import get_globals_in_pkl

from fastimagenet.errors import UserError, root_cause, some_of
from fastimagenet.models.blurpool import FILTER_NAME, binomial
from fastimagenet.models.layers import HEAD, TRAINING_ONLY, Tensors

_ZIP = b"PK\x03\x04"
_PICKLE = b"\x80"
_FOLDER_BIT = 0x10
_RESAVE = "Load it where you trust it, and save it again with torch.save(model.state_dict(), FILE)."
# What is taken for weights and is none: where its mark lies, the mark, and what to say.
_MISTAKEN = (
    (0, b"version https://git-lfs", "is a Git LFS pointer, and holds no weights. Fetch them with `git lfs pull`."),
    (0, b"<!doctype html", "is a web page. Download the weights again, from the link to the file itself."),
    (257, b"ustar", f"is a tar archive. Unpack it, unless it has the format of torch 0.1. If so: {_RESAVE}"),
)

# Other programs' names for a tensor. A rule is used only if more of the network's names are then found.
# fast.ai's ResNets with `features.N` are left out: under the same names, some apply BatchNorm in another order.
_RENAMINGS = (
    (r"(^|(?<=\.))_orig_mod\.", ""),  # torch.compile, around the network or around its blocks
    (r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),  # torchvision's published DenseNets
)
# What lies beside a network in a state dict, and has no part in its outputs.
_LOSSES_AND_METRICS = re.compile(
    r"(^|[._])(criterion|loss(es)?|metrics?|optimizers?|acc(uracy)?\d*)[._]", re.IGNORECASE
)
_LAYER = re.compile(r"(^|\.)weight$")
_AVERAGE = re.compile(r"(^|[._])(ema|swa|shadow)[._]", re.IGNORECASE)
_NORMALISATION = re.compile(r"(?<!running)[._](mean|std)$")
# Of several copies of a network, the one whose key has the highest sum is taken: the average, where there is one.
# Lightning keeps its average under `state_dict`, and the plain weights under `current_model_state`. MoCo's key encoder,
# `encoder_k` or `momentum_encoder`, only serves its training.
_PREFERENCE = {"ema": 1, "swa": 1, "averaged": 1, "current": -1, "k": -1, "momentum": -1}

log = logging.getLogger(__name__)


def is_torch_file(path: Path) -> bool:
    """Tell by the content, since .pth, .pt, .bin, .ckpt and .pth.tar are all in use."""
    with path.open("rb") as file:
        start = file.read(512).lower()
    if start[8:9] == b"{":  # safetensors, whose first eight bytes are a length and can look like anything
        return False
    for offset, mark, problem in _MISTAKEN:
        if start.startswith(mark, offset):
            raise UserError(f"{path} {problem}")
    return start.startswith((_ZIP.lower(), _PICKLE))


def read_torch_file(path: Path, name: str) -> object:
    """Return what was saved. Each object of a class that torch does not trust becomes a dict of its attributes."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        is_zip = file.read(len(_ZIP)) == _ZIP
        try:
            named = _globals_in_zip(file, name) if is_zip else _globals_in_old_format(file)
            file.seek(0)
            with torch.serialization.safe_globals([(_Inert, each) for each in named]):
                return torch.load(file, "cpu", weights_only=True, mmap=False)
        except UserError:
            raise
        except Exception as error:  # a wrong byte in a pickle can raise anything
            raise UserError(
                f"{name} is damaged, or cannot be read without running its code ({root_cause(error)}). "
                f"Copy it again, if it is damaged. Otherwise: {_RESAVE}"
            ) from None


class _Inert:
    """Stands in for every class and function that torch would refuse, and calls none of them."""

    def __new__(cls, *_: object) -> Any:
        # Of the types that torch's unpickler will fill, only Counter takes both items and a state of any shape.
        stand_in: Any = Counter()
        stand_in.__setstate__ = partial(_keep_attributes, stand_in)
        return stand_in


def _keep_attributes(stand_in: dict[str, object], state: object) -> None:
    if isinstance(state, dict):
        dict.update(stand_in, state)


def _globals_in_zip(file: IO[bytes], name: str) -> set[str]:
    try:
        archive = zipfile.ZipFile(file)
        members = archive.infolist()
        has_crcs = any(member.CRC for member in members)  # `set_crc32_options` can turn them off
        # torch checks no CRC, and leaves a tensor unread if its entry is marked as a folder.
        unread = any(member.file_size and member.external_attr & _FOLDER_BIT for member in members)
        damaged = unread or bool(has_crcs and archive.testzip())
    except Exception:  # zipfile raises many types
        damaged = True
    if damaged:
        raise UserError(f"{name} is damaged: it is cut short, or a checksum is wrong. Copy or download it again.")
    inside = {member.filename.partition("/")[2] for member in members}
    if "constants.pkl" in inside:
        raise UserError(f"{name} is TorchScript, which holds code. {_RESAVE}")
    if "data.pkl" not in inside:
        raise UserError(f"{name} is a zip archive, and not one of torch.save's. Unpack it, and give the weights in it.")
    file.seek(0)
    return set(torch.serialization.get_unsafe_globals_in_checkpoint(file))


def _globals_in_old_format(file: IO[bytes]) -> set[str]:
    """Before torch 1.6, a file began with four pickles: a magic number, a version, a note and the content."""
    file.seek(0)
    return {each for _ in range(4) for each in get_globals_in_pkl(file)}


def state_dicts_in(content: object) -> list[Tensors]:
    """Return the tensors of each dict within `content`, named by their whole paths."""
    found = []
    seen = set()
    waiting = deque([("", content)])
    while waiting:
        path, node = waiting.popleft()
        items = list(_items_of(node))
        if tensors := {path + key: each for key, each in items if _is_plain_tensor(each)}:
            found.append(tensors)
        if id(node) not in seen:  # objects refer to their parents
            seen.add(id(node))
            waiting.extend((f"{path}{key}.", each) for key, each in items if isinstance(each, dict | list | tuple))
    return found


def _items_of(node: Any, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    parts = [node.get(key) for key in ("_parameters", "_buffers", "_modules")] if isinstance(node, dict) else [None]
    if all(isinstance(part, dict) for part in parts):  # a whole module was saved, and these are its attributes
        unsaved = node.get("_non_persistent_buffers_set")
        own = node["_parameters"] | node["_buffers"]
        yield from ((str(key), each) for key, each in own.items() if not (isinstance(unsaved, set) and key in unsaved))
        for name, child in node["_modules"].items() if id(node) not in within else ():
            yield from ((f"{name}.{key}", each) for key, each in _items_of(child, (*within, id(node))))
    elif isinstance(node, dict | list | tuple):
        yield from ((str(key), each) for key, each in (node.items() if isinstance(node, dict) else enumerate(node)))


def _is_plain_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_nested)


class Wanted(NamedTuple):
    """The network to look for."""

    state: Tensors
    head: Sequence[str] = ()  # the names that depend on the classes
    convert: Callable[[Tensors], Tensors] = lambda tensors: tensors  # as its library reads other programs' files
    for_new_head: bool = False


def weights_for(wanted: Wanted, state_dicts: list[Tensors], file: str, key: str | None) -> Tensors:
    """Return the tensors of the part of a file that has the most of the `wanted` names, or of the part `key`.

    Any that the network lacks are returned too, so that the caller leaves them out or refuses them.
    """
    expected = wanted.state
    names = {name for name in expected if not name.endswith("num_batches_tracked")}  # older files have none
    state_dicts = _renamed(state_dicts, names)
    body = names - set(wanted.head)
    if max(_coverage(state_dicts, body).values(), default=0) < len(body):
        state_dicts = [_converted(each, body, wanted.convert) for each in state_dicts]
    flat = {name: tensor for each in state_dicts for name, tensor in each.items()}
    coverage = _coverage(state_dicts, names)
    if not coverage:
        return flat
    copies = _most_complete(coverage)
    candidates = copies
    scope = f"{key}." if key else ""
    if key is not None:
        within = Counter({prefix: count for prefix, count in coverage.items() if prefix.startswith(scope)})
        if not within:
            raise UserError(f"{file} has no weights of this network under {key!r}. Give {_choices(file, copies)}.")
        candidates = [scope] if scope in _most_complete(within) else _most_complete(within)
    preference = partial(_preference, unscored=_unscored_key(flat))
    prefix = max(candidates, key=preference)
    # Tensors that share a dict with the chosen ones, by the copy that they belong to.
    owners = sorted({*copies, *candidates}, key=len, reverse=True)
    owned = dict[str | None, Tensors]()
    for each in state_dicts:
        if any(prefix + name in each for name in names):
            for name, tensor in each.items():
                owned.setdefault(next(filter(name.startswith, owners), None), {})[name] = tensor
    chosen = {name.removeprefix(prefix): tensor for name, tensor in owned.get(prefix, {}).items()}
    alike = any(name in chosen and chosen[name].shape == expected[name].shape for name in names)
    if coverage[prefix] < (len(names) / 2 if alike else len(names)):  # it is another network, which the caller says
        return chosen

    ties = [each for each in candidates if each != prefix and preference(each) == preference(prefix)]
    if not all(_same(flat.get(tie + name), chosen.get(name)) for tie in ties for name in names):
        raise UserError(f"{file} holds the network more than once. Give {_choices(file, [prefix, *ties])}.")
    beside = {
        name: tensor
        for name, tensor in owned.get(None, {}).items()
        if name.startswith(scope) and tensor.ndim and (_is_layer(name, tensor) or not _LOSSES_AND_METRICS.search(name))
    }
    # A wrapper's own layers or normalisation change the outputs, and would be lost. But a head beside a network that
    # has none may be that network's, and a new head takes the place of all that follows the body.
    takes_head = wanted.for_new_head or chosen.keys().isdisjoint(wanted.head)
    if needed := [
        name
        for name in beside
        if not (TRAINING_ONLY.search(name) or (takes_head and HEAD.search(name)))
        and (_NORMALISATION.search(name) or not wanted.for_new_head)
    ]:
        raise UserError(
            f"{file} has weights beside the network's: {some_of(needed, 3)}. If the network does not need them, "
            f"give {_choices(file, [prefix])}."
        )
    chosen |= {name: each for name, each in beside.items() if TRAINING_ONLY.search(name) or HEAD.search(name)}
    if key is None:
        _warn_of_unused(
            {
                name: each
                for name, each in flat.items()
                if not (name.startswith(tuple(copies)) or name in chosen or TRAINING_ONLY.search(name))
            },
            file,
        )
    if others := [each for each in copies if each != prefix and key is None]:
        log.warning("Taking the weights under %r. For the others, give %s.", prefix[:-1], _choices(file, others))
    elif prefix:
        log.info("Taking the weights under %r in %s.", prefix[:-1], file)
    return chosen


def _is_layer(name: str, tensor: torch.Tensor) -> bool:
    """A loss may have a `weight` too, but only a number for each class."""
    return tensor.ndim > 1 and bool(_LAYER.search(name))


def _warn_of_unused(elsewhere: Tensors, file: str) -> None:
    """A checkpoint may hold a head or an average under another key, or another network that plays no part."""
    if averaged := [name for name, each in elsewhere.items() if each.ndim > 1 and _AVERAGE.search(name)]:
        log.warning("%s has an average that is no whole state dict (%s). It is not used.", file, some_of(averaged, 2))
    elif layers := [name for name, each in elsewhere.items() if _is_layer(name, each)]:
        log.warning(
            "%s has layers that are not used: %s. If they belong to the network, its outputs are wrong without them.",
            *(file, some_of(layers, 3)),
        )


def _renamed(state_dicts: list[Tensors], names: Collection[str]) -> list[Tensors]:
    def found(dicts: list[Tensors]) -> tuple[int, int]:
        counts = _coverage(dicts, names)
        return (max(counts.values()), len(_most_complete(counts))) if counts else (0, 0)

    state_dicts = [_with_our_blurpool(each) for each in state_dicts]
    for pattern, new in _RENAMINGS:
        renamed = [{re.sub(pattern, new, name): tensor for name, tensor in each.items()} for each in state_dicts]
        state_dicts = max(state_dicts, renamed, key=found)
    return state_dicts


def _with_our_blurpool(tensors: Tensors) -> Tensors:
    """FFCV wraps a strided convolution X as `X.conv`, after a filter for each channel in `X.blur_filter`."""
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith(".blur_filter")]:
        layer = name.removesuffix("blur_filter")
        taps = tensors[name]
        # Composer has the same names and a single filter, which it may apply after the convolution.
        if taps.shape[1:] == (1, 3, 3) and len(taps) > 1 and taps.is_floating_point() and (taps == binomial()).all():
            tensors[layer + FILTER_NAME] = tensors.pop(name)[0, 0]
            for part in ("weight", "bias"):
                if f"{layer}conv.{part}" in tensors:
                    tensors[layer + part] = tensors.pop(f"{layer}conv.{part}")
    return tensors


def _coverage(state_dicts: list[Tensors], names: Collection[str]) -> Counter[str]:
    """Count, for each prefix, how many of `names` follow it."""
    return Counter(
        path[:start] for each in state_dicts for path in each for start in _word_starts(path) if path[start:] in names
    )


def _word_starts(path: str) -> list[int]:
    return [0, *(dot.end() for dot in re.finditer(r"\.", path))]


def _most_complete(coverage: Counter[str]) -> list[str]:
    most = max(coverage.values())
    return [prefix for prefix, count in coverage.items() if count == most]


def _converted(tensors: Tensors, names: set[str], convert: Callable[[Tensors], Tensors]) -> Tensors:
    """Return `tensors` as `convert` names them, if more of `names` are then found. Their path is kept from it."""
    best = tensors
    if len(tensors) >= len(names) / 3:  # and so not an optimizer's state
        path = next(iter(tensors))
        for start in _word_starts(path):
            if not all(name.startswith(path[:start]) for name in tensors):
                break
            inner = convert({name[start:]: each for name, each in tensors.items()})
            if len(names & inner.keys()) > max(_coverage([best], names).values(), default=0):
                best = {path[:start] + name: each for name, each in inner.items()}
    return best


def _unscored_key(flat: Tensors) -> str | None:
    """Return the key that is named for an average, in a file whose trainer scores the other weights."""
    if "ema_state_dict.steps" in flat:  # MMEngine swaps the two when it saves
        return "ema_state_dict."
    # DeiT and its descendants. torchvision's references have the same keys and a count of steps, and score the average.
    is_deits = any(name.startswith("model.") for name in flat) and "model_ema.n_averaged" not in flat
    return "model_ema." if is_deits else None


def _preference(prefix: str, unscored: str | None) -> int:
    if unscored and prefix.startswith(unscored):
        return -1
    return sum(_PREFERENCE.get(word, 0) for word in re.split(r"[._-]", prefix.lower()))


def _same(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.dtype == second.dtype and torch.equal(first, second)


def _choices(file: str, prefixes: list[str]) -> str:
    return " or ".join(f"{file}#{prefix[:-1]}" if prefix or len(prefixes) > 1 else file for prefix in prefixes[:5])
