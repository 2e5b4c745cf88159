"""What is known of ImageNet, by which a copy is recognised and held against the original: its counts and labels."""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from fastimagenet.errors import UserError, some_of

CLASSES = 1000
IMAGES = {"train": 1_281_167, "val": 50_000}
_IMAGES_A_CLASS = {"train": (732, 1300), "val": (50, 50)}
NUMBERED_CLASSES = frozenset(map(str, range(CLASSES)))
DEVKIT = "ILSVRC2012_devkit_t12"
WNID = re.compile(r"n\d{8}")
IMAGE_NAME = re.compile(r"(^|/)(ILSVRC201\d_|n\d{8}_\d+)[^/]*$")
_VALIDATION_FILE = re.compile(r"ILSVRC2012_val_(\d{8})")
_FIRST_VALIDATION_FILE = re.compile(r"ILSVRC2012_val_0000000([1-5])(?!\d)")
# Of the 1,000 wnids, sorted, with a space between them.
_WNIDS_SHA256 = "791ce0333040dd249d13133f90d28ef0263ffc01e5de0afd85b3e32048d7d456"
# Of validation images 1 to 5.
_STANDARD = (65, 970, 230, 809, 516)
_DEVKIT_IDS = (490, 361, 171, 822, 297)
_WNIDS = ("n01751748", "n09193705", "n02105855", "n04263257", "n03125729")
_WORDS = ("seasnake", "alp", "shetlandsheepdog", "soupbowl", "cradle")
_IN_SORTED_ORDER = "positions among the sorted wnids"
_TENSORFLOWS = "TensorFlow's labels, which count from 1"
_NUMBERINGS = {
    _IN_SORTED_ORDER: _STANDARD,
    _TENSORFLOWS: tuple(label + 1 for label in _STANDARD),
    "the devkit's ids": _DEVKIT_IDS,
    "the devkit's ids minus 1": tuple(number - 1 for number in _DEVKIT_IDS),
}


def validation_name(number: int) -> str:
    return f"ILSVRC2012_val_{number:08}"


def first_validation_classes(images: Iterable[tuple[str, object]]) -> dict[int, str]:
    """Return the classes of validation images 1 to 5 by their numbers, out of (name, class) pairs."""
    found = ((_FIRST_VALIDATION_FILE.search(name), label) for name, label in images if isinstance(label, str))
    return {int(match[1]): class_name for match, class_name in found if match and class_name}


def has_imagenet_classes(classes: Collection[str], from_imagenet: bool) -> bool:
    if len(classes) != CLASSES:
        return False
    if all(map(WNID.fullmatch, classes)):
        return hashlib.sha256(" ".join(sorted(classes)).encode()).hexdigest() == _WNIDS_SHA256
    return from_imagenet  # its classes go by numbers or words in some forms


def differences(split: str, counts: Mapping[str, int], names: Iterable[str] = ()) -> str | None:
    """Describe how a split differs from ImageNet's, if it does. `counts` are by class, and `names` are images'."""
    total = sum(counts.values())
    least, most = _IMAGES_A_CLASS[split]
    short = [f"{name} ({count})" for name, count in counts.items() if count < least]
    long = [f"{name} ({count:,})" for name, count in counts.items() if count > most]
    if total == IMAGES[split] and not short and not long:
        return None
    text = f"This set has ImageNet's 1,000 classes, but {total:,} {split} images where ImageNet has {IMAGES[split]:,}"
    text += f": {IMAGES[split] - total:,} are missing." if total < IMAGES[split] else "."
    if short:
        text += f" Classes with fewer than {least}: {some_of(short)}."
    if long:
        text += f" Classes with more than {most:,}: {some_of(long)}."
    if split == "val" and (numbers := {int(match[1]) for name in names if (match := _VALIDATION_FILE.search(name))}):
        absent = [validation_name(number) for number in range(1, IMAGES["val"] + 1) if number not in numbers]
        text += f" Missing: {some_of(absent)}." if absent else ""
    return f"{text} Accuracy will not be comparable with published figures."


def check_numbering(first: Mapping[int, str], names: Sequence[str], trains: bool) -> str | None:
    """Refuse labels that are sure to be wrong, and return a warning for those that only differ from the usual ones.

    `first` has the classes of the first validation images, by the images' numbers. A class that is a number is a
    position in `names`, if there are any. `trains` tells whether the source has training images as well.
    """
    label_of = {name: label for label, name in enumerate(names)}
    if all(name.isdecimal() for name in first.values()) and not label_of.keys() >= set(first.values()):
        labels = {image: int(name) for image, name in sorted(first.items())}
    else:
        labels = {image: label_of.get(name, -1) for image, name in sorted(first.items())}
    known = {
        name if WNID.fullmatch(name) else re.sub(r"[^a-z]", "", name.partition(",")[0].lower()): label
        for name, label in label_of.items()
    }
    true = {image: known.get(_WNIDS[image - 1], known.get(_WORDS[image - 1])) for image in labels}
    named = {image: label for image, label in true.items() if label is not None}
    if len(labels) < 2 or (named and named.items() <= labels.items()):
        return None
    found = f"ImageNet's first validation images have the labels {some_of(labels.values())} here"
    usual = f"Published networks give them {some_of(_STANDARD[image - 1] for image in labels)}"
    numbering = next(
        (name for name, each in _NUMBERINGS.items() if all(each[n - 1] == labels[n] for n in labels)), None
    )
    if numbering is None:  # a small set that only borrows ImageNet's file names is no mistake
        return f"{found}. {usual}. Check the labels." if len(labels) == len(_WNIDS) and len(names) >= CLASSES else None
    if numbering == _IN_SORTED_ORDER:
        if named:
            raise UserError(
                f"{found}, which are {numbering}, but the classes are listed in another order, or are only some of "
                "them. Give --classes the 1,000 classes sorted by wnid, as LOC_synset_mapping.txt has them."
            )
        return None
    if named or not (trains or numbering == _TENSORFLOWS):
        raise UserError(
            f"{found}, which are {numbering}. {usual}. Give --labels LOC_val_solution.csv or Caffe's val.txt, "
            "or give --classes a list of wnids in which line n, counted from 0, is for label n."
        )
    return f"{found}, which are {numbering}. {usual}, so such networks will score near 0 on this store."


def unusual_order(classes: Sequence[str]) -> str | None:
    """Return a warning if `classes` are ImageNet's, by wnid or by number, in another order than the usual one."""
    numbers = set(classes) == NUMBERED_CLASSES
    if not (numbers or has_imagenet_classes(classes, from_imagenet=False)):
        return None
    if list(classes) == sorted(classes, key=int if numbers else str):
        return None
    return (
        f"The classes start {some_of(classes, 3)}, and are not in the sorted order of published ImageNet networks. "
        "To evaluate such a network, pack into a new folder without --classes."
    )
