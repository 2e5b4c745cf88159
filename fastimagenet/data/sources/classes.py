"""Which label each class gets: by a class list, by the source's own order or numbers, or else by sorting."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fastimagenet.data.sources.base import Classes
from fastimagenet.data.sources.containers import File, LocalFile, read_text
from fastimagenet.data.sources.imagenet import NUMBERED_CLASSES, WNID
from fastimagenet.errors import UserError, some_of
from fastimagenet.utils.class_lists import ClassList, first_words, is_header

Found = Mapping[str, Collection[str]]  # the source's names for its classes, by split


_MAX_NUMBERED_CLASSES = 100_000  # larger numbers are identifiers, not positions

log = logging.getLogger(__name__)


class LabelOrder(NamedTuple):
    classes: list[str]
    label_of: dict[str, int]  # by the source's name for the class


def label_order(
    found: Found, own: Classes, listed: list[str] | None, *, gaps_in_val: bool = False, multi_label: bool = False
) -> LabelOrder:
    """The order of `listed`, else the source's own, else sorted."""
    everywhere = _all_of(found)
    numbers = _numbers(found, own)
    if numbers and numbers == everywhere:
        order = _order_of_numbers(numbers, own.names, listed)
    else:
        classes = listed or own.names or sorted(everywhere - numbers)
        names = names_by_number(found, own, listed)
        _require_names(numbers, names)
        order = _order_by_name(classes, {name: names[int(name)] if name in numbers else name for name in everywhere})
    if multi_label and (listed or own.names):  # a published split may have a rare class on either side alone
        return order
    may_lack = gaps_in_val or multi_label or numbers or own.numbered or listed or own.names
    for split, present in found.items():
        # Validation may leave out classes that a list or a number gives; a class that is never trained is a mistake.
        labels = {order.label_of[name] for name in present}
        lacking = [name for name in everywhere if order.label_of[name] not in labels]
        if lacking and (split == "train" or not may_lack):
            to_accept = ", or list all classes with --classes FILE to accept the gap" * (
                multi_label or split != "train"
            )
            raise UserError(
                f"The training and validation classes differ: {split} has no {some_of(sorted(lacking))}. "
                f"Make the classes match{to_accept}."
            )
    return order


def listed_classes(classes: ClassList, found: Found, own: Classes, earlier: Sequence[str]) -> dict[str, str]:
    """Return the listed classes with their titles, in the reading that suits the source."""
    names = _all_of(found)
    numbers = _numbers(found, own)
    if numbers and numbers == names:
        return classes.choose(own.names or numbers, True, earlier)
    return classes.choose(names - numbers, False, earlier)


def refuse_header(first: str, found: Found) -> None:
    if first not in _all_of(found) and is_header(first):
        raise UserError(f"The class list has the header {first!r}, which would shift every label. Remove it.")


def names_by_number(found: Found, own: Classes, listed: list[str] | None) -> list[str]:
    """Return the classes that numbers in the source are positions in, as far as anything tells."""
    return own.names or listed or sorted({name for names in found.values() for name in names if not name.isdecimal()})


def warn_of_surprises(
    order: LabelOrder, found: Found, own: Classes, listed: list[str] | None, multi_label: bool
) -> None:
    classes = order.classes
    used = set(order.label_of.values())
    numbers = _numbers(found, own)
    if numbers and numbers != _all_of(found):
        if not (listed or own.names or all(map(WNID.fullmatch, classes))):
            log.warning(
                "The list's numbers are taken as positions among the sorted classes, from 0: %s. "
                "For another order, give --classes FILE.",
                some_of(classes, 3),
            )
    elif listed and listed != own.names and set(map(int, numbers)) == used == set(range(len(listed) - 1)):
        log.warning(
            "The class list has one line more than there are labels. If %r is not label 0, remove it.", listed[0]
        )
    if remarks := [name for label, name in enumerate(classes) if name.startswith("#") and label not in used]:
        log.warning("A class list has no comments, so %r is a class. If it is not one, remove it.", remarks[0])
    if len(classes) == 1 and not multi_label:
        log.warning("Every image is of the class %r. If that is no class, give --labels FILE.", classes[0])
    if listed or not _all_numbers(classes):
        return
    if classes != sorted(classes, key=int):
        log.warning(
            "Class folders sort as text, as in torchvision: %s. For another order, give --classes FILE.",
            some_of(classes, 4),
        )
    if unused := [name for label, name in enumerate(classes) if label not in used]:
        log.warning("Labels count from 0, and no image has %s. They stay, as classes without images.", some_of(unused))


def tell_meaning_of_numbers(order: LabelOrder, found: Found, own: Classes, titles: Mapping[str, str]) -> None:
    """Say how a class list was read, where the source has only numbers and so cannot confirm it."""
    if numbers := sorted(_numbers(found, own), key=int):
        ends = {number: order.classes[order.label_of[number]] for number in (numbers[0], numbers[-1])}
        meanings = (
            f"label {n} is {titles.get(name, name) if name.isdecimal() else name!r}" for n, name in ends.items()
        )
        log.info("By the class list, the source's %s.", " and ".join(meanings))


def _all_of(found: Found) -> set[str]:
    return set[str]().union(*found.values())


def _all_numbers(names: Collection[str]) -> bool:
    return all(map(str.isdecimal, names))


def _numbers(found: Found, own: Classes) -> set[str]:
    """Return the source's names that are labels: all of them, one split's as in Caffe's val.txt, or none."""
    numbers = {name for name in _all_of(found) if name.isdecimal()}
    if own.numbered and all(_all_numbers(names) or numbers.isdisjoint(names) for names in found.values()):
        return numbers
    return numbers if _all_of(found) == NUMBERED_CLASSES else set()  # ImageNet's folders 0 to 999


def _order_of_numbers(numbers: set[str], own: list[str] | None, listed: list[str] | None) -> LabelOrder:
    """Each number is its own label, unless `listed` puts the same classes in another order."""
    if own:
        _require_names(numbers, own)
    name_of = {number: own[int(number)] if own else number for number in numbers}
    position = {name: label for label, name in enumerate(own or ())}
    moves = any(position.get(name, label) != label for label, name in enumerate(listed or ()))
    if listed and listed != own and (moves or set(listed).issuperset(name_of.values())):
        return _order_by_name(listed, name_of)
    count = max(map(int, numbers)) + 1
    if count > _MAX_NUMBERED_CLASSES and not (listed or own):
        return _order_by_name(sorted(numbers, key=int), name_of)
    classes = listed or own or list(map(str, range(count)))
    _require_names(numbers, classes)
    return LabelOrder(classes, {number: int(number) for number in numbers})


def _order_by_name(classes: list[str], name_of: Mapping[str, str]) -> LabelOrder:
    """`name_of` gives the class that each of the source's names stands for."""
    position = {name: label for label, name in enumerate(classes)}
    if unlisted := set(name_of.values()) - position.keys():
        raise UserError(
            f"The class list lacks {some_of(sorted(unlisted))}; it starts {some_of(classes, 3)}. "
            "Give --classes a file with a line for each class."
        )
    return LabelOrder(classes, {found: position[name] for found, name in name_of.items()})


def _require_names(numbers: set[str], names: Collection[str]) -> None:
    if (highest := max(map(int, numbers), default=-1)) >= len(names):
        raise UserError(
            f"The source has the label {highest}, and there are only {len(names):,} classes. Give labels that count "
            "from 0, or give --classes a line for each label."
        )


def read_class_list(path: Path) -> ClassList:
    return ClassList(read_text(LocalFile(path.name, str(path))), str(path))


def read_titles(file: File | None) -> dict[str, str]:
    """Return the words for each wnid, from a list that comes with a data set, if that is there."""
    return dict(first_words(read_text(file))) if file else {}
