"""Text files as rows of cells: CSV and its kin, `name label` lines, and JSON records."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from fastimagenet.data.sources.containers import File
from fastimagenet.data.sources.names import IMAGE_SUFFIXES
from fastimagenet.errors import UserError

MAX_TEXT_BYTES = 128 << 20
MAX_NAME_LENGTH = 1000
HEAD_ROWS = 30
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]")
_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')
_NAME_THEN_LABEL = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.*)", re.IGNORECASE)
_PATH = re.compile(r'[^\t;|"/\\]*[/\\][^\t;|"]*')
# What follows an image's name, where that is several columns and not one class with spaces.
_MORE_COLUMNS = re.compile(r"\d+(\s+\d+)+|\S+\s+(train|val|valid|validation|test)")


def read_text(file: File) -> str:
    if file.nbytes > MAX_TEXT_BYTES:
        raise UserError(f"{file.location} is over {MAX_TEXT_BYTES >> 20} MiB, too large for a list. Give a text file.")
    try:
        with io.TextIOWrapper(file.open(), encoding="utf-8-sig") as text:
            return text.read()
    except UnicodeDecodeError:
        raise UserError(f"{file.location} is not UTF-8 text. Save it again as text or CSV in UTF-8.") from None


def parse_json(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{location} is not valid JSON ({error}). Mend it, or download it again.") from None


def is_class_name(text: str) -> bool:
    return 0 < len(text) <= MAX_NAME_LENGTH and not UNPRINTABLE.search(text)


class Table:
    """Iterating gives each row's line number and cells, without blank rows. It parses anew, to save memory."""

    def __init__(self, text: str, location: str) -> None:
        self.location = location
        records = _RECORDS.match(text)
        self.is_json = bool(records)
        self._array = parse_json(text, location) if records and records[1] else None
        self._lines = [] if self._array else text.split("\n")

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        for number, row in self._records() if self.is_json else self._split_lines():
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells

    def paths(self) -> list[str]:
        """Return the lines if each is only a path with a folder, and otherwise nothing."""
        lines = [line for line in map(str.strip, self._lines) if line]
        if self.is_json or not all(map(_PATH.fullmatch, lines)):
            return []
        # A space or a comma may be part of a name, unless it could as well set a label apart in every line.
        doubtful = [line for line in lines if re.search(r"[ ,]", line)]
        if any(_NAME_THEN_LABEL.fullmatch(line) for line in doubtful):
            return []
        return lines if len(doubtful) < len(lines) else []

    def fault(self, number: int, problem: str) -> UserError:
        if self._array:
            return UserError(f"Record {number} of {self.location} {problem}. Mend or remove it.")
        line = self._lines[number - 1][:80]
        return UserError(f"Line {number} of {self.location} {problem}: {line!r}. Mend or remove that line.")

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the first record's keys as a header, and then each record's values."""
        keys = None
        for number, record in enumerate(self._array or self._lines, 1):
            if not self._array:
                if not record.strip():
                    continue
                record = parse_json(record, f"Line {number} of {self.location}")
            if not isinstance(record, dict):
                raise self.fault(number, "is not a JSON object")
            if keys is None:
                yield 0, (keys := list(record))
            yield number, [_cell(record.get(key)) for key in keys]

    def _split_lines(self) -> Iterator[tuple[int, list[str]]]:
        head = [re.sub(r'"[^"]*"', "", line.strip()) for line in islice(filter(str.strip, self._lines), HEAD_ROWS)]
        # The separator is the mark that most of the first rows have outside quotes.
        if not (separator := next((mark for mark in "\t;,|" if 2 * sum(mark in x for x in head) > len(head)), None)):
            labels = [match[2] for line in head if (match := _NAME_THEN_LABEL.fullmatch(line))]
            split = str.split if labels and all(map(_MORE_COLUMNS.fullmatch, labels)) else _name_and_label
            yield from enumerate(map(split, self._lines), 1)
            return
        rows = csv.reader((f"{line}\n" for line in self._lines), delimiter=separator, skipinitialspace=True)
        number = 1
        try:
            for row in rows:
                yield number, row
                number = rows.line_num + 1  # a quoted cell may span lines
        except csv.Error as error:
            raise UserError(f"{self.location} is not a table ({error}). Check its quotes.") from None


def _name_and_label(line: str) -> list[str]:
    return list(match.groups()) if (match := _NAME_THEN_LABEL.fullmatch(line)) else line.rsplit(None, 1)


def _cell(value: object) -> str:
    """Return a JSON value as text. A list of several values is no one class, and reads as an empty cell."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return str(value) if isinstance(value, str | int | float) else ""
