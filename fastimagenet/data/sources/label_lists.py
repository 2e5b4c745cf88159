"""Finding an image's class, and perhaps its split, in lists of labels."""

import logging
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice, takewhile
from typing import Literal, NamedTuple

from fastimagenet.data.sources.containers import File
from fastimagenet.data.sources.imagenet import IMAGES, WNID, first_validation_classes, validation_name
from fastimagenet.data.sources.layouts import is_under_letter
from fastimagenet.data.sources.names import SPLIT_NAMES, TEST_NAMES, composed, is_image, path_parts, split_of_list
from fastimagenet.data.sources.tables import HEAD_ROWS, Table, is_class_name, read_text
from fastimagenet.errors import UserError, some_of

log = logging.getLogger(__name__)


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
        split = None
        label = ""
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


_MOST_CLASSES_OF_ONE = 1000  # a sample of ImageNet may well have one image a class, in order
_MOST_FOLDERS = 32  # of a row's path that may lie above SRC


class _Rows:
    """The rows of one split, or those that name no split."""

    def __init__(self, split: str | None) -> None:
        self.split = split
        self.classes: dict[str, str] = {}
        self.users: dict[str, int] = {}  # the hash of the path that each row has been given to
        self._by_ending: dict[str, str | None] | None = None

    def ending_in(self, path: str) -> str | None:
        """Return the one row that ends in `path`, since the list's paths may start above SRC."""
        if self._by_ending is None:
            self._by_ending = {}
            for row in self.classes:
                for ending in islice(_endings(row), 1, _MOST_FOLDERS):
                    self._by_ending[ending] = None if ending in self._by_ending else row
        return self._by_ending.get(path) or self._by_ending.get(path.rpartition(".")[0])


class LabelList:
    """Finds an image's row by its path, the end of its path, or either without the suffix."""

    def __init__(
        self,
        lists: Mapping[str, Iterable[Row]],
        *,
        unlisted: Literal["refuse", "leave", "keep"] = "refuse",
        tests_validate: bool = False,
    ) -> None:
        """`lists` are the rows of each file, by its location.

        An image without a row is refused, left out, or kept in its split and its folder's class, as `unlisted` says.
        With `tests_validate`, the test images are the validation split if neither a list nor a folder gives one.
        """
        self._unlisted = unlisted
        self._left_out: set[str] = set()
        self.location = location = " with ".join(lists)
        self._groups: dict[str | None, _Rows] = {}
        self._folder_of: dict[str, str | None] = {}  # of each class's training images, if they share one
        self._moved: set[str] = set()
        self._tests_kept: set[str] = set()
        self._validates_on_tests = False
        self._rows_of: dict[str, dict[str | None, list[str]]] = {each: defaultdict(list) for each in lists}
        for file, rows in lists.items():
            for name, label, split in rows:
                classes = (self._groups.get(split) or self._groups.setdefault(split, _Rows(split))).classes
                key = composed("/".join(path_parts(name)))
                label = sys.intern(composed(label))
                if classes.setdefault(key, label) != label and split != "test":
                    raise UserError(f"{location} labels {name} both {classes[key]} and {label}. Keep one row.")
                self._rows_of[file][split].append(key)
        self.tests_validate = tests_validate and "test" in self._groups and "val" not in self._groups
        if unlisted != "keep" and not self._groups.keys() - {"test"}:
            raise UserError(f"{location} has no rows of labels. Give a row for each image, with its name and class.")
        self._by_preference = {
            split: [self._groups[each] for each in (split, None, other, "test") if each in self._groups]
            for split, other in (("train", "val"), ("val", "train"))
        }
        for group in self._groups.values():
            numbered = enumerate(group.classes.values(), 1)
            if len(group.classes) > _MOST_CLASSES_OF_ONE and all(label == str(number) for number, label in numbered):
                raise UserError(
                    f"The numbers in {location} only count its rows, and are not labels. Give a list of each image's "
                    "class; for Kaggle's ImageNet, that is LOC_val_solution.csv."
                )

    @property
    def counts(self) -> dict[str | None, int]:
        """The number of rows by the split that they name."""
        return {split: len(group.classes) for split, group in self._groups.items()}

    def first_validation_classes(self) -> dict[int, str]:
        return first_validation_classes(row for group in self._groups.values() for row in group.classes.items())

    def row_for(self, path: str, split: str) -> tuple[str | None, str] | None:
        """Return the split and the name in the row that fits an image, without giving the row to that image."""
        found = self._fitting(composed(path), split)
        return (found[0][0].split, found[0][1]) if found else None

    def peek(self, path: str, split: str) -> tuple[str, str] | None:
        """Return what `place` would for an image, or None if no row fits, without giving the row to that image."""
        found = self._fitting(composed(path), split)
        return (found[0][0].split or split, found[0][0].classes[found[0][1]]) if found else None

    def class_of(self, path: str) -> str:
        return self.place(path, "val")[1]

    def place(self, path: str, split: str, *, in_split_folder: bool = False) -> tuple[str, str]:
        """Return an image's split and class. It stays in `split` unless its row names another."""
        found = self._fitting(composed(path), split)
        if not found and self._unlisted == "keep":
            return split, ""
        if not found and self._unlisted == "leave":
            self._left_out.add(path)
            return "test", ""
        if not found:
            examples = islice((self._groups.get(split) or next(iter(self._groups.values()))).classes, 2)
            raise UserError(
                f"{self.location} has no label for {path}; it names {some_of(examples)} "
                "and so on. Add a row for that image, or remove the image."
            )
        group, row = found[0]
        if len(found) > 1 and not (in_split_folder and group.split == split and found[1][0].split):
            raise UserError(f"{self.location} has rows for {path} in two splits. Keep one, or give each row's folder.")
        if group.users.setdefault(row, hash(path)) != hash(path):
            raise UserError(
                f"The row {row} of {self.location} fits {path} and another image. Give each image's folder and suffix."
            )
        if group.split == "test" and self.tests_validate and not in_split_folder:
            self._tests_kept.add(row)
            self._validates_on_tests = True
            return "val", group.classes[row]
        # A list without validation rows has only another word for the images of a validation folder.
        if (
            in_split_folder
            and (group.split, split) == ("test", "val")
            and "val" not in self._groups
            and group.classes[row]
        ):
            self._tests_kept.add(row)
            return split, group.classes[row]
        if in_split_folder and group.split not in (None, split):
            self._moved.add(path)
        split = group.split or split
        label = group.classes[row]
        folder = path.rpartition("/")[0].rpartition("/")[2]
        if split == "train" and self._folder_of.setdefault(label, folder) != folder:
            self._folder_of[label] = None
        return split, label

    def folders_by_label(self) -> list[str] | None:
        """Return the folder of each label from 0, if the training images so far are in one folder a label."""
        folders = [self._folder_of.get(str(label)) for label in range(len(self._folder_of))]
        names = [composed(folder) for folder in folders if folder]
        return names if len(set(names)) == len(folders) > 1 else None

    def require_used(self) -> None:
        """Refuse a list that has labelled no image. Call this when every image has been looked up."""
        for file, by_split in self._rows_of.items():
            used = (row in self._groups[split].users for split, rows in by_split.items() for row in rows)
            if by_split.keys() - {"test"} and not any(used):
                raise UserError(
                    f"{file} labels none of the images: it names {some_of(next(iter(by_split.values()))[:2])} and so "
                    "on. Give a list of this source's images, or leave this one out."
                )

    def warn_of_doubts(self) -> None:
        """Call this when every image has been looked up."""
        tests = self._groups.get("test")
        if self._left_out:
            log.warning(
                "Leaving out the images that %s does not list: %s.", self.location, some_of(sorted(self._left_out), 3)
            )
        if self._validates_on_tests:
            log.info("The test images are the validation split. To leave them out, give --val-fraction 0.1.")
        elif tests and (left_out := len(tests.classes) - len(self._tests_kept)):
            log.info(
                "Leaving out the %s test images of %s; --split-column none ignores a column of splits.",
                *(f"{left_out:,}", self.location),
            )
        if self._moved:
            moved = some_of(sorted(self._moved), 3)
            log.warning(
                "%s puts %s in another split than their folders do. The list decides, unless --split-column is none.",
                *(self.location, moved),
            )
        groups = [group for group in self._groups.values() if group is not tests or self._validates_on_tests]
        if unused := [row for group in groups for row in group.classes if row not in group.users]:
            log.warning("%s has rows that fit no image: %s.", self.location, some_of(unused, 3))
        names = sorted({group.classes[row] for group in groups for row in group.users})
        if 0 < 2 * len(words := [name for name in names if not name.isdecimal()]) < len(names):
            log.warning("%s has %s among numbers, so all its labels are sorted as text.", self.location, some_of(words))
        spellings: dict[str, str] = {}
        for name in names:
            plain = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())
            if (other := spellings.setdefault(plain or name, name)) != name:
                log.warning("%s has both %r and %r, which become two classes.", self.location, other, name)

    def _fitting(self, path: str, split: str) -> list[tuple[_Rows, str]]:
        """Return the rows that fit the most of `path`: at most one for each split, with that of `split` first."""
        groups = self._by_preference[split]
        for ending in _endings(path):
            stem = ending.rpartition(".")[0]
            found = []
            for group in groups:
                if (row := ending if ending in group.classes else stem) and row in group.classes:
                    found.append((group, row))
            if found:
                return found
        return [(group, longer) for group in groups if (longer := group.ending_in(path))]


def _endings(path: str) -> Iterator[str]:
    """List a path and each shorter end of it: `a/b/c`, `b/c`, `c`."""
    while path:
        yield path
        path = path.partition("/")[2]


def read_label_lists(
    files: Mapping[File, str | None],
    column: str | None = None,
    split_column: str | None = None,
    *,
    tests_validate: bool = False,
) -> LabelList:
    """Read lists as one. Each comes with the split of those of its rows that name none, if it is for one split."""
    lists: dict[str, list[Row]] = {}
    only_paths = True
    has_test_list = False
    for file, split in files.items():
        table = Table(read_text(file), file.location)
        if not column and (paths := table.paths()):
            split = split or split_of_list(file.name)
            split = "val" if split == "test" and len(files) == 1 else split
            rows: Iterable[Row] = (Row(path, _folder_as_class(path, file)) for path in paths)
        else:
            rows = label_rows(table, column, split_column)
            only_paths = False
        lists[file.location] = [row if row.split or not split else row._replace(split=split) for row in rows]
        has_test_list |= split == "test"
    labelled = all(row.label for rows in lists.values() for row in rows)
    return LabelList(
        lists,
        unlisted="leave" if only_paths else "refuse",
        tests_validate=tests_validate and has_test_list and labelled,
    )


def _folder_as_class(path: str, file: File) -> str:
    folders = path_parts(path)[:-1]
    name = "/".join(folders if is_under_letter(folders) else folders[-1:])
    if not is_class_name(name):
        raise UserError(f"{file.location} gives {path[:80]!r} no class. Write it as class/image.jpg, or add a label.")
    return name


def read_label_list(file: File) -> LabelList:
    return read_label_lists({file: None})
