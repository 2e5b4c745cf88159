"""A list's text as rows of cells: CSV and its kin, `name label` lines, or JSON."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from fastimagenet.data.sources.names import IMAGE_SUFFIXES, is_image
from fastimagenet.data.sources.tags import ONE_LABEL, TagOptions
from fastimagenet.errors import UserError, some_of

HEAD_ROWS = 30
_SUFFIX = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_NAME_THEN_LABEL = re.compile(rf"(.*?{_SUFFIX})\s+(.*)", re.IGNORECASE)
_AFTER_NAME = re.compile(rf".*{_SUFFIX}( *[\t;,|]| )", re.IGNORECASE)
_PATH = re.compile(r'[^\t;|"/\\]*[/\\][^\t;|"]*')
# What follows an image's name, where that is several columns and not one class with spaces.
_MORE_COLUMNS = re.compile(r"-?\d+(\s+-?\d+)+|\S+\s+(train|val|valid|validation|test)")


class TextTable:
    """Iterating gives each row's line number and cells, without blank rows. It parses anew, to save memory."""

    def __init__(self, text: str, location: str, tags: TagOptions = ONE_LABEL) -> None:
        self.location = location
        self.tags = tags
        start = re.match(r'\s*(\[\s*)?\{\s*"', text)
        self._lines = text.split("\n")
        if start:
            with suppress(ValueError, RecursionError):  # it has a record on each line, or else reading it says why not
                self._lines = list(map(json.dumps, _records_in(json.loads(text), location)))
        head = islice(filter(str.strip, self._lines), HEAD_ROWS)
        self._head = [re.sub(r'"[^"]*"', "", line.strip()) for line in head]
        self.separator = _separator(self._head)
        # JSON below a comment is still JSON, so that the comment is what gets named.
        self._is_json = bool(start) or any(re.match(r"\{\s*:|[{\[]$", line) for line in self._head)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        for number, row in self._records() if self._is_json else self._split_lines():
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells

    def paths(self) -> list[str]:
        """Return the lines if each is only a path with a folder, and otherwise nothing."""
        lines = [line for line in map(str.strip, self._lines) if line]
        if self._is_json or not all(map(_PATH.fullmatch, lines)):
            return []
        # A space or a comma may be part of a name, unless it could as well set a label apart in every line.
        divided = [line for line in lines if re.search(r"[ ,]", line)]
        return [] if len(divided) == len(lines) or any(map(_NAME_THEN_LABEL.fullmatch, divided)) else lines

    def fault(self, number: int, problem: str, remedy: str = "Mend or remove that line.") -> UserError:
        return UserError(f"Line {number} of {self.location} {problem}: {self._lines[number - 1][:80]!r}. {remedy}")

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the first record's keys as a header, and then each record's values."""
        keys = None
        for number, line in enumerate(self._lines, 1):
            if not line.strip():
                continue
            try:
                record = {**json.loads(line)}
            except (ValueError, TypeError, RecursionError):
                raise self.fault(number, "is not a JSON object", "Give one whole object on each line.") from None
            if keys is None:
                yield 0, (keys := list(record))
            yield number, [_cell(record.get(key), self.tags.multi_label) for key in keys]

    def _split_lines(self) -> Iterator[tuple[int, list[str]]]:
        if self.separator == " ":
            labels = [match[2] for line in self._head if (match := _NAME_THEN_LABEL.fullmatch(line))]
            has_columns = labels and all(map(_MORE_COLUMNS.fullmatch, labels))
            for number, line in enumerate(self._lines, 1):
                if self.tags.multi_label and labels and is_image(line.strip()):
                    yield number, [line]
                else:
                    yield number, line.split() if has_columns else _name_and_label(line)
            return
        rows = csv.reader((f"{line}\n" for line in self._lines), delimiter=self.separator, skipinitialspace=True)
        number = 1
        try:
            for row in rows:
                yield number, row
                number = rows.line_num + 1  # a quoted cell may span lines
        except csv.Error as error:
            raise UserError(f"{self.location} is not a table ({error}). Check its quotes.") from None


def _records_in(whole: list[object] | dict[str, object], location: str) -> list[object]:
    """Return the records of a JSON document, which then count as its lines."""
    if isinstance(whole, list):
        return whole
    if is_image(next(iter(whole))):
        return [{"file": name} | (each if isinstance(each, dict) else {"label": each}) for name, each in whole.items()]
    if all(isinstance(each, list | dict) for each in whole.values()):
        raise UserError(
            f"{location} is one JSON object with the keys {some_of(whole, 4)}, and not a record for each image. Save "
            """it as pandas' to_json(orient="records") does, or as in {"a.jpg": "cat"}, with the images' suffixes."""
        )
    return [whole]


def _separator(head: list[str]) -> str:
    """Return the mark that follows the images' names in the first lines, or else the one that most of them have."""
    going_on = [line for line in head if not is_image(line)]
    after = Counter(match[1][-1] for line in going_on if (match := _AFTER_NAME.match(line)))
    if 2 * after.total() >= len(going_on) > 0:
        return after.most_common(1)[0][0]
    lines_with = {mark: sum(mark in line for line in head) for mark in "\t;,|"}
    best = max(lines_with, key=lines_with.__getitem__)
    return best if 2 * lines_with[best] > len(head) else " "


def _name_and_label(line: str) -> list[str]:
    return list(match.groups()) if (match := _NAME_THEN_LABEL.fullmatch(line)) else line.rsplit(None, 1)


def _cell(value: object, keeps_lists: bool) -> str:
    """Return a JSON value as text. Where one class is wanted, a list of several values reads as an empty cell."""
    if keeps_lists and isinstance(value, list | dict):
        return json.dumps(value if isinstance(value, list) else [value])
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return str(value) if isinstance(value, str | int | float) else ""
