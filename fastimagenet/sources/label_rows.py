"""Which columns of a table give an image's name, its class and its split."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from fastimagenet.errors import UserError, some_of
from fastimagenet.sources.imagenet import IMAGES, WNID, validation_name
from fastimagenet.sources.names import SPLIT_NAMES, TEST_NAMES, is_image
from fastimagenet.sources.tables import HEAD_ROWS, Table, is_class_name

# Best first. Headings are compared in lower case, without spaces or punctuation.
NAME_HEADINGS = (
    *("filepath", "imagepath", "path", "filename", "file", "imagename", "imagefile", "image", "img", "fname"),
    *("imageid", "name", "id"),
)
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target", "classid", "wnid", "predictionstring")
ONE_HOT_FILE = "_classes.csv"  # Roboflow's
NO_COLUMN = "none"
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_SPLIT_WORDS = SPLIT_NAMES | {"dev": "val"} | dict.fromkeys(TEST_NAMES, "test")
_IS_VAL = {word: "val" if truth else "train" for word, truth in _TRUTH.items()}
_IS_TRAIN = {word: "train" if truth else "val" for word, truth in _TRUTH.items()}
_VAGUE_HEADINGS = ("subset", "set", "dataset")
_SPLIT_COLUMNS = {  # each heading, with the split that each of its values means
    **dict.fromkeys(("split", "partition", *_VAGUE_HEADINGS), _SPLIT_WORDS),
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), _IS_VAL),
    **dict.fromkeys(("istrain", "istraining"), _IS_TRAIN),
}
_FLOAT = re.compile(r"\d{1,15}\.0+|\d{1,15}(\.\d+)?[eE]\+\d\d")

log = logging.getLogger(__name__)


class Row(NamedTuple):
    name: str
    label: str  # may be empty for a test image, and in a list that only gives splits
    split: str | None = None


class _Header(NamedTuple):
    line: int  # the rows follow it
    headings: list[str]  # empty strings where the table has no header
    name: int  # the column of the images' names


def label_rows(
    table: Table,
    column: str | None = None,
    split_column: str | None = None,
    *,
    chosen_by_user: bool = True,
    beside_classes: bool = False,
) -> Iterator[Row]:
    """Yield a label list's rows. Only in a list that the user chose is a column of any heading taken for classes.

    A list that lies `beside_classes` may give only splits. It has no rows if it gives neither, as a list of captions.
    """
    head = list(islice(table, HEAD_ROWS))
    if head and all(len(cells) == 1 for _, cells in head) and not column:
        yield from _imagenet_validation(table)
        return
    header = _header(table, head, column)
    splits_at, meanings = _split_column(table, header, column, split_column)
    others = [n for n in range(len(header.headings)) if n not in (header.name, splits_at)]
    has_labels = not beside_classes or column or _has_labels(table, header.headings)
    if not has_labels and splits_at is None:
        return
    read_label = _label_reader(table, header, others, column, chosen_by_user) if has_labels else None
    for number, cells in _body(table, header):
        split, label = None, ""
        if splits_at is not None and not (split := meanings.get(_number(value := cells[splits_at]).lower())):
            raise UserError(
                f"Line {number} of {table.location} has {value[:30]!r} under {header.headings[splits_at]}, which is "
                "not train, val or test. Mend that line, or give --split-column none."
            )
        if read_label:
            try:
                label = read_label(number, cells)
            except UserError:
                if split != "test":  # test images often have no class
                    raise
        label = label if is_class_name(label) else ""
        if (
            len(cells) > len(header.headings)
            or not cells[header.name]
            or (read_label and not label and split != "test")
        ):
            raise table.fault(number, "is not an image's name and one label")
        yield Row(cells[header.name], label, split)


def has_label_or_split(table: Table) -> bool:
    """Return whether a table's header has a usual heading for classes or for splits."""
    headings = _header(table, list(islice(table, HEAD_ROWS)), None).headings
    return _has_labels(table, headings) or any(_plain(each) in _SPLIT_COLUMNS for each in headings)


def _has_labels(table: Table, headings: Sequence[str]) -> bool:
    plain = list(map(_plain, headings))
    return table.location.endswith(ONE_HOT_FILE) or any(each in LABEL_HEADINGS or "label" in each for each in plain)


def label_column(location: str, headings: Sequence[str], asked: str | None, usual: Sequence[str]) -> int | None:
    """Return the position of the heading that was asked for, or else of the best of the `usual` ones."""
    plain = list(map(_plain, headings))
    if asked:
        return _position(location, headings, asked, "--label-column")
    best = next((plain.index(each) for each in usual if each in plain), None)
    rivals = [headings[n] for n, each in enumerate(plain) if n != best and (each in usual or "label" in each)]
    if best is not None and rivals:
        log.warning(
            "The classes are taken from the column %s of %s. For %s, give --label-column.",
            *(headings[best], location, some_of(rivals)),
        )
    return best


def _position(location: str, headings: Sequence[str], asked: str, option: str) -> int:
    found = [n for n, each in enumerate(headings) if each == asked]
    found = found or [n for n, each in enumerate(map(_plain, headings)) if each and each == _plain(asked)]
    if len(found) != 1:
        has = f"the columns {some_of(filter(None, headings), 12)}" if any(headings) else "no header"
        raise UserError(f"{location} has {has}. Give {option} a heading that it has once, not {asked}.")
    return found[0]


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _number(cell: str) -> str:
    """Return 2.0 and 2.0E+00, as spreadsheets and numpy write numbers, as 2, and any other cell as it is."""
    return str(int(float(cell))) if _FLOAT.fullmatch(cell) and float(cell).is_integer() else cell


def _body(table: Table, header: _Header) -> Iterator[tuple[int, list[str]]]:
    width = len(header.headings)
    return ((number, cells + [""] * (width - len(cells))) for number, cells in table if number > header.line)


def _imagenet_validation(table: Table) -> Iterator[Row]:
    """Read a list without names, such as TensorFlow's, in which line n is for ImageNet's validation image n."""
    labels = [" ".join(cells) for _, cells in table]
    numbers = len(labels) == IMAGES["val"] and all(each.isdecimal() and is_class_name(each) for each in labels)
    if not (numbers or all(map(WNID.fullmatch, labels))):
        raise UserError(
            f"{table.location} has one column. Give each row an image's name and its class, or class/image.jpg."
        )
    return (Row(validation_name(number), label) for number, label in enumerate(labels, 1))


def _header(table: Table, head: list[tuple[int, list[str]]], column: str | None) -> _Header:
    if not head:
        raise UserError(f"{table.location} has no rows. Give a row for each image, with its name and class.")
    above = list(takewhile(lambda row: not any(map(is_image, row[1])), head))
    number, first = head[len(above)] if len(above) < len(head) else (None, [])
    above = above[:1] if table.is_json else above
    named = None
    for line, cells in above:
        plain = list(map(_plain, cells))
        names = [plain.index(each) for each in NAME_HEADINGS if each in plain and each != _plain(column or "")]
        labels = [plain.index(each) for each in ((_plain(column),) if column else LABEL_HEADINGS) if each in plain]
        if names and (labels or len(cells) == 2):
            return _Header(line, cells, names[0])
        if labels and len(cells) == 2:
            return _Header(line, cells, 1 - labels[0])
        if names and len(cells) > 2:
            named = _Header(line, cells, names[0])
    if named:
        return named
    name = next((n for n, cell in enumerate(first) if is_image(cell)), 0)
    if above and len(above[-1][1]) >= len(first) > 1:
        return _Header(*above[-1], name)
    if (width := len(head[-1][1])) != 2 or name > 1 or table.is_json:
        found = "one column" if width == 1 else f"{width} columns and no header that tells them apart"
        raise UserError(
            f"{table.location} has {found}. Give two columns, or head the right ones `filename` and `label`."
        )
    return _Header((number or 1) - 1, ["", ""], name)


def _split_column(
    table: Table, header: _Header, column: str | None, asked: str | None
) -> tuple[int | None, Mapping[str, str]]:
    """Return the position of the column of splits, if there is one, and the split that each of its values means."""
    if asked == NO_COLUMN:
        return None, {}
    if asked:
        position = _position(table.location, header.headings, asked, "--split-column")
        return position, _SPLIT_COLUMNS.get(_plain(asked), _SPLIT_WORDS)
    for position, heading in enumerate(header.headings):
        if (meanings := _SPLIT_COLUMNS.get(_plain(heading))) and _plain(heading) != _plain(column or ""):
            values = {_number(cells[position]).lower() for _, cells in _body(table, header)}
            splits = {meanings.get(value) for value in values}
            # Under a vague heading and beside train alone, a word such as `extra` tells where an image came from.
            if splits & {"train", "val"} and not (_plain(heading) in _VAGUE_HEADINGS and splits == {"train", None}):
                return position, meanings
            others = sorted(repr(value[:30]) for value in values if meanings.get(value) != "train")
            log.warning(
                "The column %s of %s holds %s, and not train or val, so it does not decide the split.",
                *(heading, table.location, some_of(others, 3)),
            )
    return None, {}


def _label_reader(
    table: Table, header: _Header, others: list[int], column: str | None, chosen_by_user: bool
) -> Callable[[int, list[str]], str]:
    """Return a function of a row's line number and cells that gives its class, from some of the columns `others`."""
    headings = [each if n in others else "" for n, each in enumerate(header.headings)]
    if any(header.headings):  # pandas writes its index without a heading, and reads that as "Unnamed: 0"
        others = [n for n in others if _plain(headings[n]) not in ("", "unnamed0")] or others
    usual = () if table.location.endswith(ONE_HOT_FILE) and len(others) > 1 else LABEL_HEADINGS
    position = label_column(table.location, headings if usual or column else [], column, usual)
    if position is None and len(others) == 1 and chosen_by_user:
        position = others[0]
    if position is not None:
        if _plain(headings[position]) == "predictionstring":
            # Kaggle's predictions are a wnid and a box, once for each object. An image's objects are of one class.
            return lambda _, cells: cells[position].partition(" ")[0]
        return lambda _, cells: _number(cells[position])
    sample = [_number(cells[n] or "0").lower() for _, cells in islice(_body(table, header), HEAD_ROWS) for n in others]
    if len(others) < 2 or 2 * sum(mark in _TRUTH for mark in sample) <= len(sample):
        raise UserError(
            f"{table.location} has the columns {some_of(header.headings, 12)}, and none is headed `label`. "
            "Name the column of classes with --label-column."
        )

    def one_hot(number: int, cells: list[str]) -> str:
        marks = [_TRUTH.get(_number(cells[n] or "0").lower()) for n in others]
        if None in marks or marks.count(True) != 1:
            raise table.fault(number, "needs a 1 for one class and a 0 for each other, unless --label-column is given")
        return headings[others[marks.index(True)]]

    return one_hot
