"""Which label each class gets: by a class list, by the source's own order or numbers, or else by sorting."""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastimagenet.data.sources.base import Classes
from fastimagenet.data.sources.containers import File, LocalFile, read_text
from fastimagenet.data.sources.imagenet import NUMBERED_CLASSES, WNID
from fastimagenet.data.sources.names import UNPRINTABLE, composed, is_class_name
from fastimagenet.errors import UserError, some_of

Found = Mapping[str, Collection[str]]  # the source's names for its classes, by split
Entries = list[tuple[str, str]]  # each class's name and title, in label order

MAX_CLASSES = 1_000_000
_JSON = re.compile(r'\s*(\{\s*"|\[\s*["[{\]]|\[\s*\d+\s*,)')
_FIRST_WORD = re.compile(r'(?:"([^"]+)"|(\S+))\s*(.*)')
_FIRST_CELL = re.compile(r'(?:"([^"]+)"|([^\t,;]+))\s*[\t,;]?\s*(.*)')
_NUMBER_FIRST = re.compile(r"""\{?("?)(?P<number>\d{1,9})(\.0)?\1[\s,;:]+(?P<name>[^\s,;:].*)""")
_NUMBER_LAST = re.compile(r"(?P<name>.*[^\s,;:])[\s,;:]+(?P<number>\d{1,9})(\.0)?")
_IDENTIFIER = re.compile(r"(?=.*[\d_/])[\w/.-]+")  # as n01440764 is, and no word of a name
_HEADING = re.compile(
    r"(class|label|name|category|synset|wnid|id|idx|index|number)(e?s|[ _]?(names?|id|index))?", re.IGNORECASE
)
_MAX_NUMBERED_CLASSES = 100_000  # larger numbers are identifiers, not positions

log = logging.getLogger(__name__)


class LabelOrder(NamedTuple):
    classes: list[str]
    label_of: dict[str, int]  # by the source's name for the class


def label_order(found: Found, own: Classes, listed: list[str] | None, *, gaps_in_val: bool = False) -> LabelOrder:
    """The order of `listed`, else the source's own, else sorted."""
    everywhere = _all_of(found)
    if listed and listed[0] not in everywhere and _is_header(listed[0]):
        raise UserError(f"The class list has the header {listed[0]!r}, which would shift every label. Remove it.")
    numbers = _numbers(found, own)
    if numbers and numbers == everywhere:
        order = _order_of_numbers(numbers, own.names, listed)
    else:
        classes = listed or own.names or sorted(everywhere - numbers)
        names = names_by_number(found, own, listed)
        _require_names(numbers, names)
        order = _order_by_name(classes, {name: names[int(name)] if name in numbers else name for name in everywhere})
    may_lack = gaps_in_val or numbers or own.numbered or listed or own.names
    for split, present in found.items():
        # Validation may leave out classes that a list or a number gives; a class that is never trained is a mistake.
        labels = {order.label_of[name] for name in present}
        lacking = [name for name in everywhere if order.label_of[name] not in labels]
        if lacking and (split == "train" or not may_lack):
            raise UserError(
                f"The training and validation classes differ: {split} has no {some_of(sorted(lacking))}. "
                "Make the classes match"
                + ("." if split == "train" else ", or list all classes with --classes FILE to accept the gap.")
            )
    return order


def names_by_number(found: Found, own: Classes, listed: list[str] | None) -> list[str]:
    """Return the classes that numbers in the source are positions in, as far as anything tells."""
    return own.names or listed or sorted({name for names in found.values() for name in names if not name.isdecimal()})


def warn_of_surprises(order: LabelOrder, found: Found, own: Classes, listed: list[str] | None) -> None:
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
    if len(classes) == 1:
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


class ClassList:
    """Classes in label order. Most lists can be read in several ways, and the source's classes tell which."""

    def __init__(self, text: str, location: str) -> None:
        self._location = location
        self._unnumbered: str | None = None  # a line without a number, among lines that count up
        self._is_shuffled_from_1 = False
        self._require_few(text.count("\n"))
        self._readings = [  # the likeliest first
            [(composed(name).strip(), composed(title).strip()) for name, title in entries]
            for entries in (self._of_json(text) if _JSON.match(text) else self._of_lines(text))
        ]
        if not self._readings[0]:
            raise UserError(f"{location} lists no classes. Give a text file with one class a line.")

    def for_source(self, found: Found, own: Classes, earlier: Sequence[str] = ()) -> dict[str, str]:
        names = _all_of(found)
        numbers = _numbers(found, own)
        if numbers and numbers == names:
            return self.choose(own.names or numbers, True, earlier)
        return self.choose(names - numbers, False, earlier)

    def choose(self, found: Collection[str], numbered: bool, earlier: Sequence[str] = ()) -> dict[str, str]:
        """Return each class with its title, in the reading that is a store's `earlier` one or lists the most `found`.

        With `numbered`, the list's lines name the source's labels, and need not be among `found`.
        """
        by_position = numbered and _all_numbers(found)

        def fit(entries: Entries) -> tuple[bool, int, bool]:
            names = _told_apart(entries)
            listed = sum(name in names for name in found)
            if numbered:  # then any names will do, except other numbers than the source's
                listed = listed == len(found) or (by_position and not _all_numbers(names))
            return list(names) == list(earlier), listed, numbered or len(dict(entries)) == len(entries)

        entries = max(self._readings, key=fit)
        classes = _told_apart(entries)
        is_confirmed = list(classes) == list(earlier) or classes.keys() >= set(found)
        if not is_confirmed and (self._unnumbered or (by_position and self._is_shuffled_from_1)):
            problem = f", but not {self._unnumbered[:80]!r}" if self._unnumbered else " from 1, unlike the source"
            raise UserError(
                f"{self._location} numbers its classes{problem}. Number each line as the source's labels are; or, "
                "if the numbers are part of the names, put each line in double quotes."
            )
        for name, title in entries:
            if not is_class_name(name) or UNPRINTABLE.search(" ".join(title.split())):
                raise UserError(
                    f"{self._location} lists {name[:80]!r}, which is not a class. Mend or remove that entry."
                )
        repeated = [name for name, count in Counter(name for name, _ in entries).items() if count > 1]
        if repeated and (not numbered or any(re.fullmatch(r"n?\d+", name) for name in repeated)):
            raise UserError(f"{self._location} lists {some_of(repeated)} more than once. Give each class one line.")
        return classes

    def _of_lines(self, text: str) -> Iterator[Entries]:
        lines = [line for line in map(str.strip, text.split("\n")) if line]
        # A spreadsheet fills every row with separators if any row is wider. Elsewhere, a comma may be a class.
        padding = "".join(mark for mark in ",;" if all(mark in line for line in lines))
        lines = [line.rstrip(",;\t ") or line for line in lines if line.strip(f"{padding}\t ")]
        for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
            matches = [match for line in lines if (match := pattern.fullmatch(line))]
            numbers = [int(match["number"]) for match in matches]
            if len(matches) < max(len(lines) / 2, 2) or not _count_up(numbers):
                continue
            others = [line for line in lines if not pattern.fullmatch(line)]
            header = others.pop(0) if others[:1] == lines[:1] and _is_header(lines[0]) else ""
            names = [_bare(match["name"]) for match in sorted(matches, key=lambda match: int(match["number"]))]
            self._unnumbered = next(iter(others), None)
            self._is_shuffled_from_1 = min(numbers) == 1 and numbers != sorted(numbers)
            # In `stage 1, stage 2`, the numbers are what tells the names apart.
            if not others and (pattern is _NUMBER_FIRST or 2 * len(set(names)) > len(names)):
                has_titles = len(re.split("[,;\t]", header)) > 2
                yield from _with_numbers([_cells(names)] * has_titles + _of_names(names), min(numbers))
            break
        yield from _of_names(lines)

    def _of_json(self, text: str) -> list[Entries]:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self._location} is not valid JSON ({error}). Mend it, or download it again.") from None
        if isinstance(value, dict) and isinstance(value.get("id2label"), dict):  # a Hugging Face model's config.json
            value = value["id2label"]
        self._require_few(len(value))
        if isinstance(value, list):
            return [list(map(self._entry, value))]
        if all(type(each) is int for each in value.values()):
            numbered = [(number, (name, "")) for name, number in value.items()]
        elif any(map(str.isdecimal, value)):
            numbered = [
                (int(key) if key.isdecimal() and len(key) < 10 else -1, self._entry(value[key])) for key in value
            ]
        else:
            return [[(name, self._entry(title)[0]) for name, title in value.items()]]
        if not _count_up([number for number, _ in numbered]):
            raise UserError(
                f"{self._location} does not number its classes one by one from 0 or 1. Give each its number."
            )
        return _with_numbers([[entry for _, entry in sorted(numbered)]], min(dict(numbered), default=0))

    def _entry(self, value: Any) -> tuple[str, str]:
        parts = value if isinstance(value, list) else [value]
        if not 1 <= len(parts) <= 2 or not all(type(each) in (str, int) for each in parts):
            raise UserError(
                f"{self._location} has a JSON {type(value).__name__} where a class's name should be. "
                'Give a list of names, or an object such as {"0": "tench"}.'
            )
        return str(parts[0]), str(parts[1]) if len(parts) == 2 else ""

    def _require_few(self, count: int) -> None:
        if count > MAX_CLASSES:
            raise UserError(f"{self._location} has over {MAX_CLASSES:,} entries, too many for classes. List each once.")


def read_class_list(path: Path) -> ClassList:
    return ClassList(read_text(LocalFile(path.name, str(path))), str(path))


def read_titles(file: File | None) -> dict[str, str]:
    """Return the words for each wnid, from a list that comes with a data set, if that is there."""
    return ClassList(read_text(file), file.location).choose((), numbered=False) if file else {}


def _of_names(lines: list[str]) -> list[Entries]:
    """A whole line is most likely one name, unless an identifier, a tab or quotes set a title apart."""
    words = _split(_FIRST_WORD, lines)
    cells = _cells(lines)
    likeliest = [
        entries
        for entries in (words, cells)
        if all(_IDENTIFIER.fullmatch(name) for name, _ in entries) and len(dict(entries)) == len(lines)
    ]
    if any("\t" in line for line in lines):
        likeliest.append(cells)
    if any(line.startswith('"') and title for line, (_, title) in zip(lines, words, strict=True)):
        likeliest.append(words)
    return [*likeliest, [(_bare(line), "") for line in lines], words, cells]


def _with_numbers(readings: list[Entries], first: int) -> list[Entries]:
    """Add the reading in which the numbers are the names. It is the likeliest where they count from 1."""
    numbers = [(str(number), title or name) for number, (name, title) in enumerate(readings[0], first)]
    return [numbers, *readings] if first else [*readings, numbers]


def _split(pattern: re.Pattern[str], lines: list[str]) -> Entries:
    return [(match[1] or match[2], match[3]) if (match := pattern.match(line)) else (line, "") for line in lines]


def _cells(lines: list[str]) -> Entries:
    return [(name, _bare(title)) for name, title in _split(_FIRST_CELL, lines)]


def _is_header(line: str) -> bool:
    cells = [cell.strip(' "#') for cell in re.split("[,;\t]", line)]
    return any(map(_HEADING.fullmatch, cells)) or all(map(_HEADING.fullmatch, line.lstrip("#").split() or [""]))


def _count_up(numbers: list[int]) -> bool:
    return sorted(numbers) in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))


def _bare(name: str) -> str:
    """Remove the quotes of a spreadsheet or of a printed Python dict, and the slash of Places365's `/a/airfield`."""
    quoted = re.fullmatch(r"""(['"])(.*)\1\}?""", name)
    return (quoted[2] if quoted else name).removeprefix("/") or name


def _told_apart(entries: Entries) -> dict[str, str]:
    """ImageNet's words have "crane" twice, so a repeated name gets its label added."""
    classes: dict[str, str] = {}
    for label, (name, title) in enumerate(entries):
        while name in classes:
            name += f" ({label})"
        classes[name] = title
    return classes
