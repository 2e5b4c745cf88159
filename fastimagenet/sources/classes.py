"""Which label each class gets."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from fastimagenet.errors import UserError, some_of
from fastimagenet.sources.base import Classes
from fastimagenet.sources.containers.local import LocalFile
from fastimagenet.sources.label_lists import read_text
from fastimagenet.sources.names import composed

MAX_NUMBERED_CLASSES = 100_000  # larger numbers are identifiers, not positions
_HEADER = re.compile(r"(class|label|name|category|synset|wnid)(e?s|_?name|_?id)?($|[,;])", re.IGNORECASE)
_NAME_THEN_TITLE = re.compile(r'\s*(?:"([^"]+)"|(\S+))\s*(.*)')

log = logging.getLogger(__name__)


class LabelOrder(NamedTuple):
    classes: list[str]
    label_of: dict[str, int]  # by the source's name for the class


def read_class_list(path: Path) -> dict[str, str]:
    return parse_class_list(read_text(LocalFile(path.name, str(path))), str(path))


def parse_class_list(text: str, location: str) -> dict[str, str]:
    """Class names in label order, from the first word of each line, each with the rest of its line."""
    lines = [match for line in composed(text).split("\n") if (match := _NAME_THEN_TITLE.match(line))]
    names = [line[1] or line[2] for line in lines]
    if not names:
        raise UserError(f"{location} lists no classes. Give a text file with one class a line.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(
            f"{location} lists {some_of(repeated)} more than once. Start each line with a different class, "
            "in double quotes if it has spaces."
        )
    return {name: line[3].strip() for name, line in zip(names, lines, strict=True)}


def label_order(
    found: Mapping[str, Collection[str]], own: Classes, listed: list[str] | None, *, gaps_in_val: bool = False
) -> LabelOrder:
    """The order of `listed`, else the source's own, else sorted. `found` are the class names by split."""
    everywhere = set[str]().union(*found.values())
    if listed and listed[0] not in everywhere and _HEADER.match(listed[0]):
        raise UserError(f"The class list has the header {listed[0]!r}, which would shift every label. Remove it.")
    numbered = own.numbered and all(name.isdecimal() for name in everywhere)
    order = _of_numbers(everywhere, own.names, listed) if numbered else None
    if order is None:
        classes = listed or own.names or sorted(everywhere, key=int if numbered else str)
        check_listed(everywhere, classes)
        order = LabelOrder(classes, {name: label for label, name in enumerate(classes)})
    labels_are_fixed = numbered or listed is not None or own.names is not None
    for split, names in found.items():
        # Validation may leave out classes whose labels are fixed; a class that is never trained is a mistake.
        if (lacking := everywhere - set(names)) and (split == "train" or not (labels_are_fixed or gaps_in_val)):
            raise UserError(
                f"The training and validation classes differ: {split} has no {some_of(sorted(lacking))}. "
                "Make the classes match"
                + ("." if split == "train" else ", or list all classes with --classes FILE to accept the gap.")
            )
    return order


def check_listed(found: Collection[str], listed: Collection[str]) -> None:
    if unlisted := set(found) - set(listed):
        raise UserError(
            f"The class list lacks {some_of(sorted(unlisted))}. Give --classes a file in which each class "
            "is the first word of a line, in double quotes if it has spaces."
        )


def _of_numbers(found: set[str], own: list[str] | None, listed: list[str] | None) -> LabelOrder | None:
    """Order classes that are numbers. Each is its own label, unless `listed` puts the same ones in another order."""
    count = max(map(int, found), default=0) + 1
    if own and count > len(own):
        raise UserError(f"The source has the label {count - 1} and names only {len(own):,} classes. Mend its labels.")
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


def warn_of_surprises(order: LabelOrder, found: Mapping[str, Collection[str]], listed: list[str] | None) -> None:
    if len(order.classes) == 1:
        log.warning("Every image is of the class %r. If that is no class, give --labels FILE.", order.classes[0])
    if listed is not None or not all(name.isdecimal() for name in order.classes):
        return
    if order.classes != sorted(order.classes, key=int):
        log.warning(
            "Class folders sort as text, as in torchvision: %s. For another order, give --classes FILE.",
            some_of(order.classes, 4),
        )
    used = {order.label_of[name] for names in found.values() for name in names}
    if unused := [name for label, name in enumerate(order.classes) if label not in used]:
        log.warning("Labels count from 0, and no image has %s. They stay, as classes without images.", some_of(unused))
