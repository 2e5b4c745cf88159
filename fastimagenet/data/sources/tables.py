"""Finding the names, classes and splits among the columns of a label list."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from fastimagenet.data.sources.imagenet import IMAGES, WNID, validation_name
from fastimagenet.data.sources.names import ONE_HOT_FILE, SPLIT_WORDS, is_image, plain, whole_number
from fastimagenet.data.sources.tags import (
    TO_READ_TAGS,
    ClassColumns,
    Label,
    columns_named,
    is_mark,
    several_classes,
)
from fastimagenet.data.sources.text_table import HEAD_ROWS, TextTable
from fastimagenet.errors import UserError, some_of
from fastimagenet.utils.class_lists import is_class_name

NO_COLUMN = "none"
# Best first. Headings are compared in lower case, without spaces or punctuation.
_NAME_HEADINGS = (
    *("filepath", "imagepath", "path", "filename", "file", "imagename", "imagefile", "image", "img", "fname"),
    *("imageid", "name", "id"),
)
_LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "classid", "wnid", "predictionstring")
TAG_HEADINGS = ("labels", "tags", "classes", "categories", *_LABEL_HEADINGS, "tag")
_INDEX_HEADINGS = ("", "unnamed0")  # pandas writes its index without a heading, and reads that as "Unnamed: 0"
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_SPLIT_HEADING = re.compile(r"split|partition|subset|set|dataset|is(val|valid|validation|train|training)")

log = logging.getLogger(__name__)


class LabelRow(NamedTuple):
    name: str
    label: Label  # may be "" for a test image, and in a list that only gives splits
    split: str | None = None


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
    head = list(islice(table, HEAD_ROWS))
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
    if best is not None and rivals and usual is TAG_HEADINGS:  # the others may hold more of the image's classes
        raise UserError(
            f"{location} has the columns {some_of([headings[best], *rivals])}, which could each hold classes. Give "
            "--label-column one that has all of an image's classes."
        )
    if best is not None and rivals:
        log.warning(
            "The classes are taken from the column %s of %s. For %s, give --label-column.",
            *(headings[best], location, some_of(rivals)),
        )
    return best


def _header(table: TextTable, head: list[tuple[int, list[str]]], column: str | None) -> tuple[int, list[str], int]:
    """Return the header's line number, its headings (empty if there is none), and the column of the images' names."""
    names = [each for each in _NAME_HEADINGS if each != plain(column or "")]
    header = None
    above = None
    name_at = 0
    usual = TAG_HEADINGS if table.tags.multi_label else _LABEL_HEADINGS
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
        position = label_column(table.location, headings, column, TAG_HEADINGS)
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
