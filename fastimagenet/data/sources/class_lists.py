"""Files that list classes in label order. Most can be read in several ways, and the source's classes tell which."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastimagenet.data.sources.names import composed
from fastimagenet.data.sources.tables import UNPRINTABLE, is_class_name, parse_json
from fastimagenet.errors import UserError, some_of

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


class _Numbering(NamedTuple):
    """The lines of a list that count from 0 or 1."""

    names: dict[int, str]  # by their numbers, in the list's order
    header: str | None
    strays: list[str]  # the other lines
    as_placed: bool  # each number is its line's position, from 0


@dataclass(frozen=True)
class ClassList:
    location: str
    readings: list[Entries]  # the likeliest first
    plain: list[Entries]  # those that take no numbers for labels
    numbering: _Numbering | None

    def choose(self, found: Collection[str], numbered: bool, earlier: Sequence[str] = ()) -> dict[str, str]:
        """Return each class with its title, in the reading that is a store's `earlier` one or lists the most `found`.

        With `numbered`, the list's lines name the source's labels, and need not be among `found`.
        """
        labels = {int(name) for name in found} if numbered and _all_numbers(found) else set(range(len(found)))

        def fit(entries: Entries) -> tuple[bool, int, bool]:
            names = _told_apart(entries)
            listed = sum(name in names for name in found)
            if numbered:  # then any reading with enough lines will do, except other numbers than the source's
                enough = len(names) > max(labels, default=0)
                listed = listed == len(found) or (_all_numbers(found) and enough and not _all_numbers(names))
            return list(names) == list(earlier), listed, numbered or len(dict(entries)) == len(entries)

        # Numbers from 1 are not the labels of a source that has a label 0, and so must not reorder the lines.
        numbers = list(self.numbering.names) if self.numbering else []
        misleading = numbered and _all_numbers(found) and 0 in labels - set(numbers) and numbers != sorted(numbers)
        entries = max((misleading and self.plain) or self.readings, key=fit)
        if self.numbering and list(_told_apart(entries)) != list(earlier):
            self._check_numbering(self.numbering, entries, found, labels if numbered else None)
        repeated = [name for name, count in Counter(name for name, _ in entries).items() if count > 1]
        if repeated and (not numbered or any(re.fullmatch(r"n?\d+", name) for name in repeated)):
            raise UserError(f"{self.location} lists {some_of(repeated)} more than once. Give each class one line.")
        return _told_apart(entries)

    def _check_numbering(
        self, numbering: _Numbering, entries: Entries, found: Collection[str], labels: set[int] | None
    ) -> None:
        """Refuse to take a header or a stray line for a class, unless the source's classes or `labels` bear it out."""
        numbers = list(numbering.names)
        if len(entries) == len(numbers) or dict(entries).keys() >= set(found):
            return
        if not numbering.strays:
            raise UserError(
                f"{self.location} has {len(numbering.names):,} classes below its header, and they do not cover the "
                "source's. Give a line for each class, numbered as the source's labels are."
            )
        # As labels, the numbers in `studio, 1 bedroom` would say the same, and those in `stage 1, normal` cannot fit.
        cannot_fit = labels is not None and numbers == sorted(numbers) and not labels <= set(numbers)
        if numbering.header or labels is None or not (numbering.as_placed or cannot_fit):
            raise UserError(
                f"{self.location} numbers its classes, but not {numbering.strays[0][:80]!r}. Mend or remove that "
                "line; or, if the numbers are part of the names, put each line in double quotes."
            )


def parse_class_list(text: str, location: str) -> ClassList:
    is_json = _JSON.match(text)
    numbering = None
    by_number: list[Entries] = []
    if is_json:
        found: Iterable[Entries] = _of_json(parse_json(text, location), location)
    else:
        written = _lines(text, location)
        lines = _without_padding(written)
        first = _numbered(_NUMBER_FIRST, lines)
        numbering = first or _numbered(_NUMBER_LAST, lines)
        if numbering and not numbering.strays:
            by_number = list(_of_numbered(numbering, bool(first), lines))
        # The last reading is the only one that earlier versions had, and so the one that their stores need.
        found = [*by_number, *_of_names(lines), _split(_FIRST_WORD, written)]
    readings = [[(composed(name).strip(), composed(title).strip()) for name, title in each] for each in found]
    if not readings[0]:
        raise UserError(f"{location} lists no classes. Give a text file with one class a line.")
    faults = [
        [name for name, title in each if not is_class_name(name) or UNPRINTABLE.search(" ".join(title.split()))]
        for each in readings
    ]
    if all(faults) or (is_json and faults[0]):
        raise UserError(f"{location} lists {faults[0][0][:80]!r}, which is not a class. Mend or remove that entry.")
    sound = {n: each for n, each in enumerate(readings) if not faults[n]}
    return ClassList(location, list(sound.values()), [sound[n] for n in sound if n >= len(by_number)], numbering)


def parse_titles(text: str, location: str) -> dict[str, str]:
    """Return the rest of each line by its first word, as in the lists of words that come with ImageNet."""
    return dict(_split(_FIRST_WORD, _lines(composed(text), location)))


def _all_numbers(names: Iterable[str]) -> bool:
    return all(name.isdecimal() for name in names)


def _told_apart(entries: Entries) -> dict[str, str]:
    """ImageNet's words have "crane" twice, so a repeated name gets its label added."""
    classes: dict[str, str] = {}
    for label, (name, title) in enumerate(entries):
        while name in classes:
            name += f" ({label})"
        classes[name] = title
    return classes


def _lines(text: str, location: str) -> list[str]:
    _check_count(text.count("\n"), location)
    return [line for line in map(str.strip, text.split("\n")) if line]


def _without_padding(lines: list[str]) -> list[str]:
    """A spreadsheet fills every row with separators if any row is wider. Elsewhere, a comma may be a class."""
    padding = "".join(mark for mark in ",;" if all(mark in line for line in lines))
    return [line.rstrip(",;\t ") or line for line in lines if line.strip(f"{padding}\t ")]


def _check_count(count: int, location: str) -> None:
    if count > MAX_CLASSES:
        raise UserError(f"{location} has over {MAX_CLASSES:,} entries, too many for classes. List each class once.")


def _split(pattern: re.Pattern[str], lines: Iterable[str]) -> Entries:
    return [(match[1] or match[2], match[3]) if (match := pattern.match(line)) else (line, "") for line in lines]


def _of_numbered(numbering: _Numbering, number_first: bool, lines: list[str]) -> Iterator[Entries]:
    names = numbering.names
    header = numbering.header
    first = min(numbering.names)
    rest = [names[number] for number in sorted(names)]
    if number_first:
        if not header and _all_numbers(dict(words := _split(_FIRST_WORD, lines))):
            yield words
        has_more_columns = len(re.split("[,;\t]", header or "")) > 2
        readings = [*([_cells(rest)] if has_more_columns else []), *_of_names(rest)]
        yield from _by_number(readings[0], first)
        yield from readings[1:]
    elif 2 * len(set(rest)) > len(lines):
        yield from _by_number([(name, "") for name in rest], first)


def _of_names(lines: list[str]) -> Iterator[Entries]:
    """A whole line is one name, unless an identifier, a tab or quotes set a title apart."""
    words = _split(_FIRST_WORD, lines)
    cells = _cells(lines)
    for entries in (words, cells):
        if all(_IDENTIFIER.fullmatch(name) for name, _ in entries) and len(dict(entries)) == len(lines):
            yield entries
    if any("\t" in line for line in lines):
        yield cells
    if any(line.startswith('"') and title for line, (_, title) in zip(lines, words, strict=True)):
        yield words
    yield from ([(_bare(line), "") for line in lines], words, cells)


def _cells(lines: list[str]) -> Entries:
    return [(name, _bare(title)) for name, title in _split(_FIRST_CELL, lines)]


def _numbered(pattern: re.Pattern[str], lines: list[str]) -> _Numbering | None:
    matches = [pattern.fullmatch(line) for line in lines]
    found = [(int(match["number"]), _bare(match["name"])) for match in matches if match]
    if len(found) < max(len(lines) / 2, 2) or not _count_up([number for number, _ in found]):
        return None
    strays = [line for line, match in zip(lines, matches, strict=True) if not match]
    # Even below a title, a header shows that the numbers are a column.
    header = next(filter(_is_header, lines[: next(n for n, match in enumerate(matches) if match)]), None)
    if header:
        strays.remove(header)
    as_placed = all(int(match["number"]) == n for n, match in enumerate(matches) if match)
    return _Numbering(dict(found), header, strays, as_placed)


def _is_header(line: str) -> bool:
    cells = [cell.strip(' "#') for cell in re.split("[,;\t]", line)]
    return any(map(_HEADING.fullmatch, cells)) or all(map(_HEADING.fullmatch, line.lstrip("#").split() or [""]))


def _count_up(numbers: list[int]) -> bool:
    return sorted(numbers) in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))


def _bare(name: str) -> str:
    """Remove the quotes of a spreadsheet or of a printed Python dict, and the slash of Places365's `/a/airfield`."""
    quoted = re.fullmatch(r"""(['"])(.*)\1\}?""", name)
    return (quoted[2] if quoted else name).removeprefix("/") or name


def _by_number(entries: Entries, first: int) -> list[Entries]:
    """Return two readings: the names, and the numbers as names, which is likelier where they count from 1."""
    numbers = [(str(number), title or name) for number, (name, title) in enumerate(entries, first)]
    return [numbers, entries] if first else [entries, numbers]


def _of_json(value: Any, location: str) -> list[Entries]:
    if isinstance(value, dict):
        value = value.get("id2label", value)  # as in a Hugging Face model's config.json
    if not isinstance(value, dict | list):
        raise _not_classes(value, location)
    _check_count(len(value), location)
    if isinstance(value, list):
        return _either_way([_entry(each, location) for each in value])
    if all(type(each) is int for each in value.values()):
        numbered = [(number, (name, "")) for name, number in value.items()]
    elif any(key.isdecimal() for key in value):
        numbered = [
            (int(key) if key.isdecimal() and len(key) < 10 else -1, _entry(value[key], location)) for key in value
        ]
    else:
        return _either_way([(name, _entry(title, location)[0]) for name, title in value.items()])
    if not _count_up([number for number, _ in numbered]):
        raise UserError(f"{location} does not number its classes one by one from 0 or 1. Give each class its number.")
    entries = [entry for _, entry in sorted(numbered)]
    return _by_number(entries, min(dict(numbered), default=0)) + _either_way(entries)[1:]


def _either_way(entries: Entries) -> list[Entries]:
    """Folders may be named by the words of Keras's [wnid, words] as well as by the wnid."""
    return [entries, [(title, name) for name, title in entries]] if all(title for _, title in entries) else [entries]


def _entry(value: Any, location: str) -> tuple[str, str]:
    parts = value if isinstance(value, list) else [value]
    if not 1 <= len(parts) <= 2 or not all(type(each) in (str, int) for each in parts):
        raise _not_classes(value, location)
    return str(parts[0]), str(parts[1]) if len(parts) == 2 else ""


def _not_classes(value: Any, location: str) -> UserError:
    return UserError(
        f"{location} has a JSON {type(value).__name__} where a class's name should be. "
        'Give a list of names, or an object such as {"0": "tench"}.'
    )
