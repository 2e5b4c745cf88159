"""Which label each class gets."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from fastimagenet.data.sources.base import Classes
from fastimagenet.data.sources.class_lists import ClassList, parse_class_list
from fastimagenet.data.sources.containers import LocalFile
from fastimagenet.data.sources.imagenet import NUMBERED_CLASSES, WNID
from fastimagenet.data.sources.tables import read_text
from fastimagenet.errors import UserError, some_of

Found = Mapping[str, Collection[str]]  # the source's names for its classes, by split

MAX_NUMBERED_CLASSES = 100_000  # larger numbers are identifiers, not positions
_HEADER = re.compile(
    r"(class|label|name|category|synset|wnid|id|index)(e?s|[ _]?names?|[ _]?id)?($|[,;\t])", re.IGNORECASE
)

log = logging.getLogger(__name__)


class LabelOrder(NamedTuple):
    classes: list[str]
    label_of: dict[str, int]  # by the source's name for the class


def read_class_list(path: Path) -> ClassList:
    return parse_class_list(read_text(LocalFile(path.name, str(path))), str(path))


def listed_classes(classes: ClassList, found: Found, own: Classes, earlier: list[str]) -> dict[str, str]:
    """Return the listed classes with their titles, in the reading that suits the source."""
    names = set[str]().union(*found.values())
    numbered = are_numbered(found, own)
    return classes.choose((numbered and own.names) or names - _numbers_beside_names(found, own), numbered, earlier)


def are_numbered(found: Found, own: Classes) -> bool:
    """Return whether the classes are the labels themselves. Folders are, if they are ImageNet's 0 to 999."""
    everywhere = set[str]().union(*found.values())
    return (own.numbered and all(name.isdecimal() for name in everywhere)) or everywhere == NUMBERED_CLASSES


def names_by_number(found: Found, own: Classes, listed: list[str] | None) -> list[str]:
    """Return the classes that numbers in the source are positions in, as far as anything tells."""
    return own.names or listed or sorted({name for names in found.values() for name in names if not name.isdecimal()})


def label_order(found: Found, own: Classes, listed: list[str] | None, *, gaps_in_val: bool = False) -> LabelOrder:
    """The order of `listed`, else the source's own, else sorted."""
    everywhere = set[str]().union(*found.values())
    if listed and listed[0] not in everywhere and _HEADER.match(listed[0]):
        raise UserError(f"The class list has the header {listed[0]!r}, which would shift every label. Remove it.")
    numbered = are_numbered(found, own)
    numbers = _numbers_beside_names(found, own)
    order = _of_numbers(everywhere, own.names, listed) if numbered else None
    if order is None:
        classes = listed or own.names or sorted(everywhere - numbers, key=int if numbered else str)
        check_listed(everywhere - numbers, classes)
        order = LabelOrder(classes, {name: label for label, name in enumerate(classes)})
        names = names_by_number(found, own, listed)
        if max(map(int, numbers), default=0) >= len(names) and numbers:
            raise _too_few_names(max(map(int, numbers)), names)
        check_listed([names[int(number)] for number in numbers], classes)
        order.label_of.update({number: order.label_of[names[int(number)]] for number in numbers})
    labels_are_fixed = numbered or own.numbered or listed is not None or own.names is not None
    for split, present in found.items():
        # Validation may leave out classes that a list or a number gives; a class that is never trained is a mistake.
        labels = {order.label_of[name] for name in present}
        lacking = [name for name in everywhere if order.label_of[name] not in labels]
        if lacking and (split == "train" or not (labels_are_fixed or gaps_in_val)):
            raise UserError(
                f"The training and validation classes differ: {split} has no {some_of(sorted(lacking))}. "
                "Make the classes match"
                + ("." if split == "train" else ", or list all classes with --classes FILE to accept the gap.")
            )
    return order


def check_listed(found: Collection[str], listed: Collection[str]) -> None:
    if unlisted := set(found) - set(listed):
        raise UserError(
            f"The class list lacks {some_of(sorted(unlisted))}; it starts {some_of(listed, 3)}. "
            "Give --classes a file with a line for each class."
        )


def _numbers_beside_names(found: Found, own: Classes) -> set[str]:
    """Return the numbers of a split whose list has only numbers, where the other split has only names, as Caffe's."""
    numbers = [set(names) for names in found.values() if all(name.isdecimal() for name in names)]
    words = [names for names in found.values() if not any(name.isdecimal() for name in names)]
    return numbers[0] if own.numbered and numbers and words else set()


def _too_few_names(label: int, names: Collection[str]) -> UserError:
    return UserError(
        f"The source has the label {label} and names only {len(names):,} classes. Give labels that count from 0."
    )


def _of_numbers(found: set[str], own: list[str] | None, listed: list[str] | None) -> LabelOrder | None:
    """Order classes that are numbers. Each is its own label, unless `listed` puts the same ones in another order."""
    count = max(map(int, found), default=0) + 1
    if own and count > len(own):
        raise _too_few_names(count - 1, own)
    name_of = {number: own[int(number)] if own else number for number in found}
    if listed and listed != own and set(listed).issuperset(name_of.values()):
        position = {name: label for label, name in enumerate(listed)}
        return LabelOrder(listed, {number: position[name] for number, name in name_of.items()})
    position = {name: label for label, name in enumerate(own or ())}
    if listed and listed != own and any(position.get(name, label) != label for label, name in enumerate(listed)):
        check_listed(list(name_of.values()), listed)  # it is meant as an order, not as new names
    if listed and count > len(listed):
        raise UserError(
            f"The source has the label {count - 1}, and the class list only {len(listed):,} lines. "
            "Give --classes a line for each label, from 0."
        )
    if count > MAX_NUMBERED_CLASSES and not (listed or own):
        return None
    return LabelOrder(listed or own or list(map(str, range(count))), {number: int(number) for number in found})


def tell_meaning_of_numbers(order: LabelOrder, found: Found, own: Classes, titles: Mapping[str, str]) -> None:
    """Say how a class list was read, where the source has only numbers and so cannot confirm it."""
    names = set[str]().union(*found.values()) if are_numbered(found, own) else _numbers_beside_names(found, own)
    numbers = sorted(names, key=int)
    meanings = []
    for number in dict.fromkeys(numbers[:1] + numbers[-1:]):
        name = order.classes[order.label_of[number]]
        meanings.append(f"label {number} is {titles.get(name, name) if name.isdecimal() else name!r}")
    if meanings:
        log.info("By the class list, the source's %s.", " and ".join(meanings))


def warn_of_surprises(order: LabelOrder, found: Found, own: Classes, listed: list[str] | None) -> None:
    used = {order.label_of[name] for names in found.values() for name in names}
    if _numbers_beside_names(found, own) and not (listed or own.names or all(map(WNID.fullmatch, order.classes))):
        log.warning(
            "The list's numbers are taken as positions among the sorted classes, from 0: %s. "
            "For another order, give --classes FILE.",
            some_of(order.classes, 3),
        )
    are_positions = are_numbered(found, own) and all(
        label == int(name) for name, label in order.label_of.items() if name.isdecimal()
    )
    if listed and are_positions and used == set(range(len(listed) - 1)) and listed != own.names:
        log.warning(
            "The class list has one line more than there are labels. If %r is not label 0, remove it.", listed[0]
        )
    if remarks := [name for label, name in enumerate(order.classes) if name.startswith("#") and label not in used]:
        log.warning("A class list has no comments, so %r is a class. If it is not one, remove it.", remarks[0])
    if len(order.classes) == 1:
        log.warning("Every image is of the class %r. If that is no class, give --labels FILE.", order.classes[0])
    if listed is not None or not all(name.isdecimal() for name in order.classes):
        return
    if order.classes != sorted(order.classes, key=int):
        log.warning(
            "Class folders sort as text, as in torchvision: %s. For another order, give --classes FILE.",
            some_of(order.classes, 4),
        )
    if unused := [name for label, name in enumerate(order.classes) if label not in used]:
        log.warning("Labels count from 0, and no image has %s. They stay, as classes without images.", some_of(unused))
