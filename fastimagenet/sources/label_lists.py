"""Files that give each image its class: CSV, TSV, or `name label` lines."""

import csv
import io
import logging
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice

from fastimagenet.errors import UserError, some_of
from fastimagenet.sources.containers.base import File
from fastimagenet.sources.names import IMAGE_SUFFIXES, composed, is_image, path_parts

MAX_TEXT_BYTES = 128 << 20
# Best first. Headings are compared in lower case, without spaces or punctuation.
NAME_HEADINGS = (
    *("filepath", "imagepath", "path", "filename", "file", "imagename", "imagefile", "image", "img", "fname"),
    *("imageid", "name", "id"),
)
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "classid", "wnid", "predictionstring")
_HEAD_ROWS = 30
_MOST_CLASSES_OF_ONE = 1000  # a sample of ImageNet may well have one image a class, in order
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_FLOAT = re.compile(r"\d+\.0+|\d+(\.\d+)?[eE]\+\d\d")
_NAME_THEN_LABEL = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.*)", re.IGNORECASE)

log = logging.getLogger(__name__)


class LabelList:
    """Finds an image's class by its path, the end of its path, or either without the suffix."""

    def __init__(self, location: str, rows: Iterable[tuple[str, str]]) -> None:
        self.location = location
        self._classes: dict[str, str] = {}
        for name, label in rows:
            key, label = composed("/".join(path_parts(name))), sys.intern(composed(label))
            if self._classes.setdefault(key, label) != label:
                raise UserError(f"{location} labels {name} both {self._classes[key]} and {label}. Keep one row.")
        if not self._classes:
            raise UserError(f"{location} has no rows of labels. Give a row for each image, with its name and class.")
        numbered = enumerate(self._classes.values(), 1)
        if len(self._classes) > _MOST_CLASSES_OF_ONE and all(label == str(number) for number, label in numbered):
            raise UserError(
                f"The numbers in {location} only count its rows, and are not labels. Give a list of each image's "
                "class; for Kaggle's ImageNet, that is LOC_val_solution.csv."
            )
        self._by_ending: dict[str, str | None] | None = None
        self._users: dict[str, int] = {}

    def class_of(self, path: str) -> str:
        row = self._row_of(composed(path))
        if row is None:
            raise UserError(
                f"{self.location} has no label for {path}; it names {some_of(islice(self._classes, 2))} "
                "and so on. Add a row for that image, or remove the image."
            )
        if self._users.setdefault(row, hash(path)) != hash(path):
            raise UserError(
                f"The row {row} of {self.location} fits {path} and another image. Give each image's folder and suffix."
            )
        return self._classes[row]

    def warn_of_doubts(self) -> None:
        """Call this when every image has been looked up."""
        if unused := [row for row in self._classes if row not in self._users]:
            log.warning("%s has rows that fit no image: %s.", self.location, some_of(unused, 3))
        names = sorted({self._classes[row] for row in self._users})
        if 0 < 2 * len(words := [name for name in names if not name.isdecimal()]) < len(names):
            log.warning("%s has %s among numbers, so all its labels are sorted as text.", self.location, some_of(words))
        spellings: dict[str, str] = {}
        for name in names:
            plain = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())
            if (other := spellings.setdefault(plain or name, name)) != name:
                log.warning("%s has both %r and %r, which become two classes.", self.location, other, name)

    def _row_of(self, path: str) -> str | None:
        for ending in _endings(path):
            for name in (ending, ending.rpartition(".")[0]):
                if name in self._classes:
                    return name
        if self._by_ending is None:  # the list's paths may start above SRC
            self._by_ending = {}
            for row in self._classes:
                for ending in islice(_endings(row), 1, None):
                    self._by_ending[ending] = None if ending in self._by_ending else row
        return self._by_ending.get(path) or self._by_ending.get(path.rpartition(".")[0])


def _endings(path: str) -> Iterator[str]:
    """List a path and each shorter end of it: `a/b/c`, `b/c`, `c`."""
    while path:
        yield path
        path = path.partition("/")[2]


def read_text(file: File) -> str:
    if file.nbytes > MAX_TEXT_BYTES:
        raise UserError(f"{file.location} is over {MAX_TEXT_BYTES >> 20} MiB, too large for a list. Give a text file.")
    try:
        with io.TextIOWrapper(file.open(), encoding="utf-8-sig") as text:
            return text.read()
    except UnicodeDecodeError:
        raise UserError(f"{file.location} is not UTF-8 text. Save it again as text or CSV in UTF-8.") from None


def read_label_list(file: File) -> LabelList:
    return LabelList(file.location, _read_rows(file))


def _read_rows(file: File) -> Iterator[tuple[str, str]]:
    """Each row's (name, label)."""
    lines = read_text(file).split("\n")
    separator = _separator(lines)
    head = list(islice(_cells(file, lines, separator), _HEAD_ROWS))
    header, name, label, width = _columns(file, head)
    # Kaggle's predictions are a wnid and a box, once for each object. An image's objects are all of one class.
    has_boxes = header > 0 and "predictionstring" in lines[header - 1].lower()
    for number, cells in _cells(file, lines, separator):
        if number <= header:
            continue
        if not (max(name, label) < len(cells) <= width and cells[name] and cells[label]) or _CONTROL.search(
            cells[label]
        ):
            raise UserError(
                f"Line {number} of {file.location} is not an image's name and one label: {lines[number - 1][:80]!r}. "
                "Mend or remove that line."
            )
        class_name = cells[label].split()[0] if has_boxes else cells[label]
        if _FLOAT.fullmatch(class_name) and float(class_name).is_integer():  # as spreadsheets and numpy write them
            class_name = str(int(float(class_name)))
        yield cells[name], class_name


def _separator(lines: list[str]) -> str | None:
    """The mark that most of the first rows have outside quotes, or None for `name label` lines."""
    head = [re.sub(r'"[^"]*"', "", line.strip()) for line in islice(filter(str.strip, lines), _HEAD_ROWS)]
    return next((mark for mark in "\t;,|" if 2 * sum(mark in line for line in head) > len(head)), None)


def _cells(file: File, lines: list[str], separator: str | None) -> Iterator[tuple[int, list[str]]]:
    rows: Iterable[list[str]]
    if separator:
        rows = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    else:
        rows = (
            list(match.groups()) if (match := _NAME_THEN_LABEL.fullmatch(line)) else line.rsplit(None, 1)
            for line in lines
        )
    try:
        for number, row in enumerate(rows, 1):
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield number, cells
    except csv.Error as error:
        raise UserError(f"{file.location} is not a table ({error}). Check its quotes.") from None


def _columns(file: File, head: list[tuple[int, list[str]]]) -> tuple[int, int, int, int]:
    """The header's line (0 if there is none), the columns of names and of labels, and the number of columns."""
    for number, cells in head:
        if any(map(is_image, cells)):
            break
        headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
        names = [headings.index(each) for each in NAME_HEADINGS if each in headings]
        labels = [headings.index(each) for each in LABEL_HEADINGS if each in headings]
        if names and labels:
            return number, names[0], labels[0], len(cells)
        if len(cells) == 2 and (names or labels):
            name = names[0] if names else 1 - labels[0]
            return number, name, 1 - name, 2
    if not head or len(head[-1][1]) != 2:
        width = len(head[-1][1]) if head else 0
        found = (
            ("no rows", "one column")[width] if width < 2 else f"{width} columns and no header that tells them apart"
        )
        raise UserError(
            f"{file.location} has {found}. Give two columns, or head the right ones `filename` and `label`."
        )
    name = int(is_image(head[-1][1][1]) and not is_image(head[-1][1][0]))
    first = next((number for number, cells in head if any(map(is_image, cells))), 1)
    return first - 1, name, 1 - name, 2
