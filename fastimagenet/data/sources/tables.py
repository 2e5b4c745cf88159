"""A label list's text as rows of (image, class, split): CSV and its kin, `name label` lines, or JSON lines."""

import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from fastimagenet.data.sources.imagenet import IMAGES, WNID, validation_name
from fastimagenet.data.sources.names import IMAGE_SUFFIXES, ONE_HOT_FILE, SPLIT_WORDS, is_image, plain, whole_number
from fastimagenet.data.sources.tags import (
    ONE_LABEL,
    TO_READ_TAGS,
    ClassColumns,
    Label,
    TagOptions,
    columns_named,
    is_mark,
    several_classes,
)
from fastimagenet.errors import UserError, some_of
from fastimagenet.utils.class_lists import is_class_name

NO_COLUMN = "none"
_HEAD_ROWS = 30
# Best first. Headings are compared in lower case, without spaces or punctuation.
_NAME_HEADINGS = (
    *("filepath", "imagepath", "path", "filename", "file", "imagename", "imagefile", "image", "img", "fname"),
    *("imageid", "name", "id"),
)
_LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "classid", "wnid", "predictionstring")
_TAG_HEADINGS = ("labels", "tags", "classes", "categories", *_LABEL_HEADINGS, "tag")
_INDEX_HEADINGS = ("", "unnamed0")  # pandas writes its index without a heading, and reads that as "Unnamed: 0"
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_SPLIT_HEADING = re.compile(r"split|partition|subset|set|dataset|is(val|valid|validation|train|training)")
_SUFFIX = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_NAME_THEN_LABEL = re.compile(rf"(.*?{_SUFFIX})\s+(.*)", re.IGNORECASE)
_AFTER_NAME = re.compile(rf".*{_SUFFIX}( *[\t;,|]| )", re.IGNORECASE)
_BY_NAME = re.compile(rf'\s*\{{\s*"[^"]*{_SUFFIX}"\s*:', re.IGNORECASE)
_PATH = re.compile(r'[^\t;|"/\\]*[/\\][^\t;|"]*')
# What follows an image's name, where that is several columns and not one class with spaces.
_MORE_COLUMNS = re.compile(r"-?\d+(\s+-?\d+)+|\S+\s+(train|val|valid|validation|test)")

log = logging.getLogger(__name__)


class LabelRow(NamedTuple):
    name: str
    label: Label  # may be "" for a test image, and in a list that only gives splits
    split: str | None = None


class TextTable:
    """Iterating gives each row's line number and cells, without blank rows. It parses anew, to save memory."""

    def __init__(self, text: str, location: str, tags: TagOptions = ONE_LABEL) -> None:
        self.location = location
        self.tags = tags
        start = re.match(r'\s*(\[\s*)?\{\s*"', text)
        self._lines = text.split("\n")
        if start and start[1]:  # an array, whose records then count as its lines
            with suppress(ValueError, RecursionError):  # reading its first line reports that
                self._lines = list(map(json.dumps, json.loads(text)))
        elif _BY_NAME.match(text):
            with suppress(ValueError, RecursionError):
                self._lines = [json.dumps({"file": name, "label": each}) for name, each in json.loads(text).items()]
        head = islice(filter(str.strip, self._lines), _HEAD_ROWS)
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


def label_rows(
    table: TextTable,
    column: str | None = None,
    split_column: str | None = None,
    *,
    chosen_by_user: bool = True,
    beside_classes: bool = False,
) -> Iterator[LabelRow]:
    """Yield a label list's rows. Only in a list that the user chose is a column of any heading taken for classes.

    A list that lies `beside_classes` may give only splits. It has no rows if it gives neither, as a list of captions.
    """
    head = list(islice(table, _HEAD_ROWS))
    if not head:
        raise UserError(f"{table.location} has no rows. Give a row for each image, with its name and class.")
    if all(len(cells) == 1 for _, cells in head):
        yield from _imagenet_validation(table)
        return
    header_line, headings, name_at = _header(table, head, column)

    def body() -> Iterator[tuple[int, list[str]]]:
        return (
            (number, cells + [""] * (len(headings) - len(cells))) for number, cells in table if number > header_line
        )

    split_at, split_of = _split_column(table.location, headings, body, column, split_column)
    others = {n: each for n, each in enumerate(headings) if n not in (name_at, split_at)}
    is_one_hot = table.location.endswith(ONE_HOT_FILE) and len(others) > 1 and not column
    label_of: Callable[[list[str]], Label | None] | None = None
    label_at = None
    if table.tags.multi_label:
        rows = [cells for number, cells in head if number > header_line]
        ignored = _SPLIT_HEADING.fullmatch if split_column == NO_COLUMN else lambda _: False
        others = {n: each for n, each in others.items() if not ignored(plain(each))}
        label_of = _tag_reader(table, others, len(headings), rows, column, chosen_by_user)
    elif not beside_classes or is_one_hot or any(_may_head_labels(each, _LABEL_HEADINGS) for each in headings):
        candidates = [others.get(n, "") for n in range(len(headings))]
        label_at = None if is_one_hot else label_column(table.location, candidates, column, _LABEL_HEADINGS)
        label_of = _label_reader(others, label_at, chosen_by_user)
    elif split_at is None:
        return
    are_tags = "tags" in map(plain, headings if label_at is None else [headings[label_at]]) and not table.tags.separator
    for number, cells in body():
        split = None
        if split_at is not None and not (split := split_of.get(_word(cells[split_at]))):
            problem = f"has {cells[split_at][:30]!r} under {headings[split_at]}, which is not train, val or test"
            raise table.fault(number, problem, "Mend that line, or give --split-column none.")
        try:
            label = label_of(cells) if label_of else ""
        except ValueError as error:
            remedy = "Mend that line, or give --label-column the column of labels, or those of the classes as in a,b,c."
            raise table.fault(number, str(error), remedy) from None
        if table.tags.multi_label:
            if not cells[name_at]:
                raise table.fault(number, "has no image's name")
            yield LabelRow(cells[name_at], label or "", split)
            continue
        needs_label = label_of and split != "test"
        if label is None and needs_label:
            raise table.fault(
                number,
                f"has no `label` among {some_of(headings, 12)}, nor a 1 for one class and a 0 for each other",
                f"Name the column of classes with --label-column, or mend that line. {TO_READ_TAGS}",
            )
        label = label if isinstance(label, str) and is_class_name(label) else ""
        if len(cells) > len(headings) or not cells[name_at] or (needs_label and not label):
            raise table.fault(number, "is not an image's name and one label", f"Mend or remove it. {TO_READ_TAGS}")
        if are_tags and re.search("[ ,]", label):
            raise several_classes(label, table.location)
        yield LabelRow(cells[name_at], label, split)


def label_column(location: str, headings: Sequence[str], asked: str | None, usual: Sequence[str]) -> int | None:
    """Return the position of the heading that was asked for, or else of the best of the `usual` ones."""
    if asked:
        return _position(location, headings, asked, "--label-column")
    best = _best(headings, usual)
    rivals = [each for n, each in enumerate(headings) if n != best and _may_head_labels(each, usual)]
    if best is not None and rivals:
        log.warning(
            "The classes are taken from the column %s of %s. For %s, give --label-column.",
            *(headings[best], location, some_of(rivals)),
        )
    return best


def _separator(head: list[str]) -> str:
    """Return the mark that follows the images' names in the first lines, or else the one that most of them have."""
    going_on = [line for line in head if not is_image(line)]
    after = Counter(match[1][-1] for line in going_on if (match := _AFTER_NAME.match(line)))
    if 2 * after.total() >= len(going_on) > 0:
        return after.most_common(1)[0][0]
    lines_with = {mark: sum(mark in line for line in head) for mark in "\t;,|"}
    best = max(lines_with, key=lines_with.__getitem__)
    return best if 2 * lines_with[best] > len(head) else " "


def _header(table: TextTable, head: list[tuple[int, list[str]]], column: str | None) -> tuple[int, list[str], int]:
    """Return the header's line number, its headings (empty if there is none), and the column of the images' names."""
    names = [each for each in _NAME_HEADINGS if each != plain(column or "")]
    header = None
    above = None
    name_at = 0
    usual = _TAG_HEADINGS if table.tags.multi_label else _LABEL_HEADINGS
    for line, cells in head:
        if any(map(is_image, cells)):
            name_at = list(map(is_image, cells)).index(True)
            if not header and above and len(above[1]) >= max(len(cells), 2):
                header = (*above, name_at)
            elif not header and above and table.separator == " " and len(above[1]) == len(cells) - 1 > 2:
                header = (above[0], ["", *above[1]], name_at)  # CelebA's has no heading for the names
            elif header and table.tags.multi_label:  # a class may be called `file` or `image`
                header = (header[0], header[1], name_at)
            break
        named = _best(cells, names)
        labelled = _best(cells, [plain(column)] if column else usual)
        if named is not None and len(cells) > 1:
            header = (line, cells, named)
            if labelled is not None or len(cells) == 2:
                break
        elif labelled is not None and len(cells) == 2:
            return line, cells, 1 - labelled
        above = (line, cells)
    else:
        line = 1
    if header:
        return header
    width = len(head[-1][1])
    if table.tags.multi_label and _are_names_and_tags([cells for number, cells in head if number >= line]):
        width = 2
    if width != 2 or name_at > 1 or head[0][0] == 0:  # only JSON's keys have line 0
        raise UserError(
            f"{table.location} has {width} columns and no header that tells them apart. Give two columns, or head the "
            "right ones `filename` and `label`." + f" {TO_READ_TAGS}" * (not table.tags.multi_label)
        )
    return line - 1, ["", ""], name_at


def _are_names_and_tags(rows: list[list[str]]) -> bool:
    """Return whether all that follows a name in rows without a header is its classes, and not, say, a box."""
    if max(map(len, rows)) <= 2:
        return True
    are_marks = all(is_mark(cell) for cells in rows for cell in cells[1:])
    return is_image(rows[0][0]) and (are_marks or len(set(map(len, rows))) > 1)


def _split_column(
    location: str,
    headings: list[str],
    body: Callable[[], Iterator[tuple[int, list[str]]]],
    column: str | None,
    asked: str | None,
) -> tuple[int | None, Mapping[str, str]]:
    """Return the position of the column of splits, if there is one, and the split that each of its values means."""
    if asked and asked != NO_COLUMN:
        return _position(location, headings, asked, "--split-column"), _splits_under(asked)
    for position, heading in enumerate(headings):
        if not asked and _SPLIT_HEADING.fullmatch(plain(heading)) and plain(heading) != plain(column or ""):
            split_of = _splits_under(heading)
            values = {_word(cells[position]) for _, cells in body()}
            if {"train", "val"}.intersection(map(split_of.get, values)):
                return position, split_of
            log.warning(
                "The column %s of %s holds %s, and not train or val, so it does not decide the split.",
                *(heading, location, some_of(sorted(repr(value[:30]) for value in values), 3)),
            )
    return None, {}


def _splits_under(heading: str) -> Mapping[str, str]:
    if not ((match := _SPLIT_HEADING.fullmatch(plain(heading))) and match[1]):
        return SPLIT_WORDS | {"dev": "val"}
    is_train = SPLIT_WORDS[match[1]] == "train"
    return {word: "train" if truth == is_train else "val" for word, truth in _TRUTH.items()}


def _label_reader(
    others: Mapping[int, str], position: int | None, chosen_by_user: bool
) -> Callable[[list[str]], str | None]:
    """Return a function that gives a row's class. Without a `position`, that is in `others`: alone, or as one-hot."""
    headed = [n for n, heading in others.items() if plain(heading) not in _INDEX_HEADINGS] or list(others)
    if position is None and len(headed) == 1 and chosen_by_user:
        position = headed[0]
    has_boxes = position is not None and plain(others[position]) == "predictionstring"

    def label_of(cells: list[str]) -> str | None:
        if position is None:
            marks = [_TRUTH.get(_word(cells[n] or "0")) for n in headed]
            is_one_hot = len(marks) > 1 and None not in marks and marks.count(True) == 1
            return others[headed[marks.index(True)]] if is_one_hot else None
        if has_boxes:  # Kaggle's: a wnid and a box for each object, of one class
            return cells[position].partition(" ")[0]
        return whole_number(cells[position])

    return label_of


def _tag_reader(
    table: TextTable, others: Mapping[int, str], width: int, rows: list[list[str]], column: str | None, by_user: bool
) -> Callable[[list[str]], Label]:
    """Return a function that gives a row's classes: from one cell, or from a column for each. `rows` are the first."""
    headings = [others.get(n, "") for n in range(width)]
    headed = [n for n, each in others.items() if plain(each) not in (*_INDEX_HEADINGS, "id", "index")] or list(others)
    are_marks = len(headed) > 1 and all(is_mark(cell) for row in rows for n, cell in enumerate(row) if n in headed)
    position = None
    if named := columns_named(column, headings):
        headed = [_position(table.location, headings, each, "--label-column") for each in named]
    elif column or not (are_marks or table.location.endswith(ONE_HOT_FILE)):
        position = label_column(table.location, headings, column, _TAG_HEADINGS)
        if position is None and len(headed) == 1 and by_user:
            position = headed[0]
    confidence_at = _best(headings, ["confidence"])
    columns = ClassColumns()

    def tags_of(cells: list[str]) -> Label:
        if len(cells) > width and position != width - 1:
            raise ValueError("has more cells than there are headings")
        if position is None:
            return columns.classes_in({headings[n]: cells[n] for n in headed})
        if confidence_at is not None and _word(cells[confidence_at]) == "0":  # Open Images lists absent classes too
            return ""
        if plain(headings[position]) == "predictionstring":
            return tuple(cells[position].split()[::5])
        # A last cell without quotes has been cut where its classes are separated.
        return table.separator.join(cells[position:]) if len(cells) > width else whole_number(cells[position])

    return tags_of


def _imagenet_validation(table: TextTable) -> Iterator[LabelRow]:
    """Read a list without names, such as TensorFlow's, in which line n is for ImageNet's validation image n."""
    labels = [" ".join(cells) for _, cells in table]
    numbers = len(labels) == IMAGES["val"] and all(each.isdecimal() and is_class_name(each) for each in labels)
    if not (numbers or all(map(WNID.fullmatch, labels))):
        raise UserError(
            f"{table.location} has one column. Give each row an image's name and its class, or class/image.jpg."
        )
    return (LabelRow(validation_name(number), label) for number, label in enumerate(labels, 1))


def _best(headings: Sequence[str], wanted: Sequence[str]) -> int | None:
    found = list(map(plain, headings))
    return next((found.index(each) for each in wanted if each in found), None)


def _may_head_labels(heading: str, usual: Sequence[str]) -> bool:
    return plain(heading) in usual or "label" in heading.lower()


def _position(location: str, headings: Sequence[str], asked: str, option: str) -> int:
    found = [n for n, each in enumerate(headings) if each == asked]
    found = found or [n for n, each in enumerate(map(plain, headings)) if each and each == plain(asked)]
    if len(found) != 1:
        has = f"the columns {some_of(filter(None, headings), 12)}" if any(headings) else "no header"
        hint = " For a column for each class, give --multi-label." * ("," in asked)
        raise UserError(f"{location} has {has}. Give {option} a heading that it has once, not {asked}.{hint}")
    return found[0]


def _word(cell: str) -> str:
    return whole_number(cell).lower()


def _name_and_label(line: str) -> list[str]:
    return list(match.groups()) if (match := _NAME_THEN_LABEL.fullmatch(line)) else line.rsplit(None, 1)


def _cell(value: object, keeps_lists: bool) -> str:
    """Return a JSON value as text. Where one class is wanted, a list of several values reads as an empty cell."""
    if keeps_lists and isinstance(value, list | dict):
        return json.dumps(value if isinstance(value, list) else [value])
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return str(value) if isinstance(value, str | int | float) else ""
