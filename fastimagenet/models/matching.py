"""Matching trained weights to a store: which class each output is, and whether pictures look the same."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from fastimagenet.data.sources import imagenet
from fastimagenet.data.sources.classes import read_class_list
from fastimagenet.data.store.appearance import colour_name
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import UserError, some_of
from fastimagenet.models import from_timm, from_torchvision
from fastimagenet.models.trained import Trained
from fastimagenet.models.weight_files import Description
from fastimagenet.utils.files import user_path

# Such a name means something else in each data set.
_JUST_A_NUMBER = re.compile(r"(?i)(c|class|label|category)?[ _-]?\d+")

log = logging.getLogger(__name__)


def outputs_by_class(classes: list[str], needed: Collection[str], trained: Trained) -> dict[str, int]:
    """Return the output for each of the `needed` among a store's `classes`. What is only assumed gets a warning."""
    named = _outputs_by_name(trained.classes or [])
    if not (unknown := [name for name in needed if name not in named]):
        if classes != trained.classes:
            log.info("The store's classes are matched to the network's %d outputs by name.", trained.outputs)
        return named
    if all(map(imagenet.WNID.fullmatch, needed)) and _has_imagenets_words(trained.classes or []):
        is_whole = len(classes) == imagenet.CLASSES and all(map(imagenet.WNID.fullmatch, classes))
        wnids = sorted(classes) if is_whole else from_timm.imagenet_classes()
        if set(needed) <= set(wnids):
            log.info("The weights name ImageNet's classes in words, which are matched to the store's wnids.")
            return {name: output for output, name in enumerate(wnids, trained.outputs - imagenet.CLASSES)}
    in_label_order = {name: label for label, name in enumerate(classes)}
    numbered = set(classes) == set(map(str, range(len(classes))))
    if trained.outputs == len(classes):
        if numbered and named and named.keys().isdisjoint(classes):
            log.warning("The store's classes are numbers. Taking class 0 to be %s, and so on.", next(iter(named)))
            return {name: int(name) for name in classes}
        if not trained.description and all(named.get(name, label) == label for name, label in in_label_order.items()):
            log.warning(
                "The weights do not name the store's classes. Taking label order to be the network's output order.%s",
                _unusual_order(classes, numbered),
            )
            return in_label_order
    elif not named and trained.outputs == imagenet.CLASSES and all(map(imagenet.WNID.fullmatch, needed)):
        usual = {name: output for output, name in enumerate(from_timm.imagenet_classes())}
        if not (unknown := [name for name in needed if name not in usual]):
            log.warning("The weights do not name their classes. Taking them to be ImageNet's 1,000, sorted by wnid.")
            return usual
    raise UserError(
        f"The network has {trained.outputs} classes, and the store has {len(classes)}, among them "
        f"{some_of(unknown, 3)}, which the weights do not name. Pack the images with --classes FILE, "
        "listing the network's classes in its order."
    )


def shared_outputs(names: list[str], classes: list[str]) -> dict[int, int]:
    """Return, for the label of each of `classes` that some weights know, its output among their `names`."""
    if any(map(imagenet.WNID.fullmatch, classes)) and _has_imagenets_words(names):
        with suppress(UserError):  # timm, which has the list, is not installed
            names = names[: -imagenet.CLASSES] + from_timm.imagenet_classes()
    named = _outputs_by_name(names)
    if named.keys() != set(classes):
        named = {name: output for name, output in named.items() if not _JUST_A_NUMBER.fullmatch(name)}
    return {label: named[name] for label, name in enumerate(classes) if name in named}


def _outputs_by_name(names: list[str]) -> dict[str, int]:
    """A name that two outputs have tells neither."""
    counts = Counter(names)
    return {name: output for output, name in enumerate(names) if counts[name] == 1}


def _has_imagenets_words(names: list[str]) -> bool:
    """Whether these are ImageNet's classes in the usual order, perhaps after a background class. Spellings vary."""
    if len(names) - imagenet.CLASSES not in (0, 1):
        return False
    pairs = zip(names[-imagenet.CLASSES :], from_torchvision.imagenet_words(), strict=True)
    return sum(usual.lower() in name.lower().replace("_", " ") for name, usual in pairs) >= 0.98 * imagenet.CLASSES


def _unusual_order(classes: list[str], numbered: bool) -> str:
    """Say so if the store's order is not the one that nearly all networks have for these classes."""
    if not (numbered or all(map(imagenet.WNID.fullmatch, classes))):
        return ""
    if classes == (usual := sorted(classes, key=int if numbered else str)):
        return ""
    return (
        f" That is {some_of(classes, 3)}, where most networks have {some_of(usual, 3)}. If this one does too, the "
        "score is wrong: pack the images with --classes FILE, listing them in that order."
    )


def output_names(trained: Trained, output_of: dict[str, int], unnamed: str = "{}") -> list[str]:
    """Name each output as `output_of` does, or else as the weights do, or else by its number within `unnamed`."""
    names = dict(enumerate(trained.classes or ())) | {output: name for name, output in output_of.items()}
    return [names.get(output, unnamed.format(output)) for output in range(trained.outputs)]


def listed_names(trained: Trained, classes: str | os.PathLike[str] | Sequence[str]) -> list[str]:
    """Return the names that the user gave to the outputs, as a list or in a file."""
    if isinstance(classes, str | os.PathLike):
        names = list(read_class_list(user_path(classes)).choose(set(trained.classes or ()), False, []))
    else:
        names = [str(name) for name in classes]
    if len(names) != trained.outputs:
        raise UserError(
            f"The network has {trained.outputs} outputs, and the class list has {len(names)} names. List one for each."
        )
    own = {name: output for output, name in enumerate(trained.classes or ())}
    if moved := [name for output, name in enumerate(names) if own.get(name, output) != output]:
        raise UserError(
            f"The weights have {some_of(moved, 3)} in other places than the class list. Leave the list out."
        )
    return names


def names_in_store(trained: Trained, store: Store, split: str) -> list[str]:
    """Name the outputs as `evaluate` matches them. Unlike there, a store of other classes is no error."""
    present = [store.classes[label] for label in np.flatnonzero(store.class_sets(split).counts())]
    try:
        return output_names(trained, outputs_by_class(store.classes, present, trained))
    except UserError:
        return own_names(trained)


def own_names(trained: Trained) -> list[str]:
    if trained.classes:
        return trained.classes
    names = [str(output) for output in range(trained.outputs)]
    taken = "Numbering them from 0"
    if trained.outputs == imagenet.CLASSES:
        with suppress(UserError):  # timm, which has the list, is not installed
            names = from_timm.imagenet_classes()
            taken = "Taking them to be ImageNet's 1,000, sorted by wnid"
    log.warning("The weights do not name their classes. %s. To name them, add --classes FILE.", taken)
    return names


def require_same_appearance(ours: Description | None, store: Store, split: str) -> None:
    if ours is None:
        return
    trained = ours.appearance
    stored = store.manifest.reading.appearance
    if trained.white_level and stored.white_level not in (None, trained.white_level):
        raise UserError(
            f"The weights were trained with {trained.white_level} as the white of 16-bit pictures, and this store has "
            f"{stored.white_level}. Pack the pictures into a new store with --white-level {trained.white_level}."
        )
    # ImageNet drops alpha and has a few such pictures, which tells nothing about its weights.
    transparency = {ours.had_transparency if trained.background else None, store.split(split).has_transparency}
    if trained.background != stored.background and True in transparency and False not in transparency:
        difference = (
            f"The weights were trained with {colour_name(trained.background)} as the background of transparent "
            f"pictures, and this store has {colour_name(stored.background)}."
        )
        remedy = f"the pictures into a new store with --background {colour_name(trained.background)}."
        if None not in transparency:
            raise UserError(f"{difference} Pack {remedy}")
        # One side does not say whether it has any, and a stray PNG among photographs changes nothing.
        log.warning("%s If many are transparent, the answers are wrong: pack %s", difference, remedy)
