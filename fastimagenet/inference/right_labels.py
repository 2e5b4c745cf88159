"""Reading a file that gives each image several right labels: ImageNet-ReaL's real.json, or one keyed by name."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fastimagenet.data.sources import imagenet
from fastimagenet.data.sources.names import path_parts
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import UserError, did_you_mean, first_line, some_of
from fastimagenet.models import from_timm
from fastimagenet.utils.class_lists import composed

FORMS = 'Give ImageNet-ReaL\'s real.json, or JSON such as {"cat/1.jpg": ["cat", "sofa"]}.'
_NUMBERED_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})(?!\d)")

log = logging.getLogger(__name__)


def read_labels_file(path: Path) -> list[list[int]] | dict[str, list]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
            raise UserError(f"{path} lists {some_of(repeated)} more than once. Give each image one list of labels.")
        return dict(pairs)

    try:
        found = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. {FORMS}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {first_line(error)}. {FORMS}") from None
    if isinstance(found, dict):
        for name, labels in found.items():
            if not (isinstance(labels, list) and all(type(label) in (str, int) for label in labels)):
                raise UserError(f"{path} does not give {name} a list of class names. {FORMS}")
    elif not (
        isinstance(found, list)
        and len(found) == imagenet.IMAGES["val"]
        and all(isinstance(labels, list) for labels in found)
        and all(type(label) is int and 0 <= label < imagenet.CLASSES for labels in found for label in labels)
    ):
        raise UserError(f"{path} is neither keyed by image name, nor 50,000 lists of numbers from 0 to 999. {FORMS}")
    return found


def match_labels(
    path: Path, found: list[list[int]] | dict[str, list], store: Store, indices: np.ndarray, known: Collection[str]
) -> dict[int, list[str]]:
    """Return the right classes by position in `indices`, for the images that have any.

    `store` is the whole store, since a short name that is unique in a subset may mean an image outside it.
    `known` names the network's classes.
    """
    names = [entry.name for entry in store.catalog("val", range(store.split("val").images))]
    if isinstance(found, dict):
        by_index = _by_name(path, found, names, {*store.classes, *known})
    else:
        by_index = _by_number(path, found, names, store, known)
    if absent := [names[index] for index in indices if index not in by_index]:
        log.warning(
            "%s does not list %d of the %d images, and its score leaves them out: %s.",
            *(path, len(absent), len(indices), some_of(absent, 3)),
        )
    right = {row: by_index[index] for row, index in enumerate(indices.tolist()) if by_index.get(index)}
    if not right:
        raise UserError(
            f"{path} has no label for any of the images, which have names such as {names[indices[0]]}. "
            "Give the file that belongs to these images."
        )
    return right


def _by_name(path: Path, found: dict[str, list], names: list[str], classes: set[str]) -> dict[int, list[str]]:
    """A key is an image's whole name, or else the end of it, with or without the extension."""
    whole: dict[str, set[int]] = defaultdict(set)
    ends: dict[str, set[int]] = defaultdict(set)
    for index, name in enumerate(names):
        parts = path_parts(composed(name))
        whole["/".join(parts)].add(index)
        for end in ("/".join(parts[start:]) for start in range(len(parts))):
            ends[end].add(index)
            ends[end.removesuffix(PurePosixPath(end).suffix)].add(index)
    spelt = {composed(name): name for name in classes}
    right: dict[int, list[str]] = {}
    unmatched = []
    for key, labels in found.items():
        plain = "/".join(path_parts(composed(key)))
        if not (meant := sorted(whole.get(plain) or ends.get(plain, set()))):
            unmatched.append(key)
            continue
        if len(meant) > 1:
            raise UserError(
                f"{key} in {path} could be {some_of((names[index] for index in meant), 3)}. Give the folder too."
            )
        if meant[0] in right:
            raise UserError(f"{path} lists {names[meant[0]]} under two names. Give each image one list of labels.")
        if unknown := [label for label in labels if composed(str(label)) not in spelt]:
            raise UserError(
                f"{path} gives {key} the class {unknown[0]!r}, which neither the store nor the weights have."
                f"{did_you_mean(str(unknown[0]), classes)} Use their names, such as {some_of(sorted(classes), 3)}."
            )
        right[meant[0]] = [spelt[composed(str(label))] for label in labels]
    if unmatched:
        log.warning("%d names in %s match no validation image: %s.", len(unmatched), path, some_of(unmatched, 3))
    return right


def _by_number(
    path: Path, found: list[list[int]], names: list[str], store: Store, known: Collection[str]
) -> dict[int, list[str]]:
    """The first list belongs to ILSVRC2012_val_00000001, and a label counts through the sorted wnids."""
    matches = ((index, _NUMBERED_IMAGE.search(name.rpartition("/")[2])) for index, name in enumerate(names))
    numbers = {index: int(match[1]) for index, match in matches if match and 1 <= int(match[1]) <= len(found)}
    if not numbers:
        raise UserError(
            f"{path} is for images with names such as {imagenet.validation_name(1)}.JPEG, and the store's have names "
            f"such as {names[0]}. Pack a copy of ImageNet that keeps the names, or give a file keyed by name."
        )
    if repeated := [number for number, count in Counter(numbers.values()).items() if count > 1]:
        raise UserError(
            f"The store has {imagenet.validation_name(repeated[0])} more than once, so {path} does not fit it. "
            "Pack each image once, or give a file keyed by name."
        )
    by_wnid = all(map(imagenet.WNID.fullmatch, store.classes))
    classes = _wnids(store.classes, known) if by_wnid else _assumed_order(path, store.classes)
    right = {index: [classes[label] for label in found[number - 1]] for index, number in numbers.items()}
    labels = store.labels("val")
    agree = [store.classes[labels[index]] in listed for index, listed in right.items() if listed]
    if 2 * sum(agree) < len(agree):
        warning = (
            f"{path} has the store's label for only {sum(agree):,} of {len(agree):,} images, and ImageNet-ReaL keeps 9 "
            "in 10 of ImageNet's labels. Check the file, and pack the images with wnids as their classes."
        )
        if not by_wnid:
            raise UserError(warning)
        log.warning("%s", warning)
    return right


def _wnids(*candidates: Collection[str]) -> list[str]:
    for classes in candidates:
        if imagenet.has_imagenet_classes(classes, from_imagenet=False):
            return sorted(classes)
    return from_timm.imagenet_classes()


def _assumed_order(path: Path, classes: list[str]) -> list[str]:
    """Return ImageNet's classes as a store of numbers or words has them. The caller checks this against the labels."""
    if imagenet.NUMBERED_CLASSES.issuperset(classes):
        return [str(number) for number in range(imagenet.CLASSES)]
    if len(classes) != imagenet.CLASSES:
        raise UserError(
            f"{path} numbers ImageNet's 1,000 classes, and the store has {some_of(classes, 3)}. "
            "Pack the images with wnids as their classes, or give a file keyed by name."
        )
    return sorted(classes, key=int) if all(name.isdecimal() for name in classes) else classes
