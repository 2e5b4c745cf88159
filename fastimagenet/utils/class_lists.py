"""Reading a file that lists classes, for prep, for `predict` and for a recipe."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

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
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]")
_LONGEST_CLASS_NAME = 1000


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

    def choose(self, found: Collection[str], numbered: bool, earlier: Sequence[str] = ()) -> dict[str, str]:
        """Return each class with its title, in the reading that is a store's `earlier` one or lists the most `found`.

        With `numbered`, the list's lines name the source's labels, and need not be among `found`.
        """
        by_position = numbered and all(map(str.isdecimal, found))

        def fit(entries: Entries) -> tuple[bool, int, bool]:
            names = _told_apart(entries)
            listed = sum(name in names for name in found)
            if numbered:  # then any names will do, except other numbers than the source's
                listed = listed == len(found) or (by_position and not all(map(str.isdecimal, names)))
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
            if not is_class_name(name) or _UNPRINTABLE.search(" ".join(title.split())):
                raise UserError(
                    f"{self._location} lists {name[:80]!r}, which is not a class. Mend or remove that entry."
                )
        repeated = [name for name, count in Counter(name for name, _ in entries).items() if count > 1]
        if repeated and (not numbered or any(re.fullmatch(r"n?\d+", name) for name in repeated)):
            raise UserError(f"{self._location} lists {some_of(repeated)} more than once. Give each class one line.")
        return classes

    def _of_lines(self, text: str) -> Iterator[Entries]:
        lines = _lines(text)
        # A spreadsheet fills every row with separators if any row is wider. Elsewhere, a comma may be a class.
        padding = "".join(mark for mark in ",;" if all(mark in line for line in lines))
        lines = [line.rstrip(",;\t ") or line for line in lines if line.strip(f"{padding}\t ")]
        for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
            matches = [match for line in lines if (match := pattern.fullmatch(line))]
            numbers = [int(match["number"]) for match in matches]
            if len(matches) < max(len(lines) / 2, 2) or not _count_up(numbers):
                continue
            others = [line for line in lines if not pattern.fullmatch(line)]
            header = others.pop(0) if others[:1] == lines[:1] and is_header(lines[0]) else ""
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
            return _either_way(list(map(self._entry, value)))
        if all(type(each) is int for each in value.values()):
            numbered = [(number, (name, "")) for name, number in value.items()]
        elif any(map(str.isdecimal, value)):
            numbered = [
                (int(key) if key.isdecimal() and len(key) < 10 else -1, self._entry(value[key])) for key in value
            ]
        else:
            return _either_way([(name, self._entry(title)[0]) for name, title in value.items()])
        if not _count_up([number for number, _ in numbered]):
            raise UserError(
                f"{self._location} does not number its classes one by one from 0 or 1. Give each its number."
            )
        return _with_numbers(_either_way([entry for _, entry in sorted(numbered)]), min(dict(numbered), default=0))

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


def first_words(text: str) -> Entries:
    """Read a list in which each line begins with its name, as one word or in double quotes."""
    return _split(_FIRST_WORD, _lines(composed(text)))


def is_header(line: str) -> bool:
    cells = [cell.strip(' "#') for cell in re.split("[,;\t]", line)]
    return any(map(_HEADING.fullmatch, cells)) or all(map(_HEADING.fullmatch, line.lstrip("#").split() or [""]))


def is_class_name(text: str) -> bool:
    return 0 < len(text) <= _LONGEST_CLASS_NAME and not _UNPRINTABLE.search(text)


def composed(name: str) -> str:
    """Return `name` with each accent joined to its letter, since macOS stores them apart."""
    return unicodedata.normalize("NFC", name)


def _lines(text: str) -> list[str]:
    return [line for line in map(str.strip, text.split("\n")) if line]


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


def _either_way(entries: Entries) -> list[Entries]:
    """Folders may be named by the words of Keras's [wnid, words] as well as by the wnid."""
    return [entries, [(title, name) for name, title in entries]] if all(title for _, title in entries) else [entries]


def _with_numbers(readings: list[Entries], first: int) -> list[Entries]:
    """Add the reading in which the numbers are the names. It is the likeliest where they count from 1."""
    numbers = [(str(number), title or name) for number, (name, title) in enumerate(readings[0], first)]
    return [numbers, *readings] if first else [*readings, numbers]


def _split(pattern: re.Pattern[str], lines: list[str]) -> Entries:
    return [(match[1] or match[2], match[3]) if (match := pattern.match(line)) else (line, "") for line in lines]


def _cells(lines: list[str]) -> Entries:
    return [(name, _bare(title)) for name, title in _split(_FIRST_CELL, lines)]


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
