"""Finding an image's class, and perhaps its split, in lists of labels."""

import logging
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Literal

from fastimagenet.errors import UserError, some_of
from fastimagenet.sources.containers.base import File
from fastimagenet.sources.imagenet import first_validation_classes
from fastimagenet.sources.label_rows import Row, label_rows
from fastimagenet.sources.layouts import is_under_letter
from fastimagenet.sources.names import composed, path_parts, split_of_list
from fastimagenet.sources.tables import Table, is_class_name, read_text

_MOST_CLASSES_OF_ONE = 1000  # a sample of ImageNet may well have one image a class, in order
_MOST_FOLDERS = 32  # of a row's path that may lie above SRC

log = logging.getLogger(__name__)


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
                key, label = composed("/".join(path_parts(name))), sys.intern(composed(label))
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
        split, label = group.split or split, group.classes[row]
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
            stem, found = ending.rpartition(".")[0], []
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
    only_paths, has_test_list = True, False
    for file, split in files.items():
        table = Table(read_text(file), file.location)
        if not column and (paths := table.paths()):
            split = split or split_of_list(file.name)
            split = "val" if split == "test" and len(files) == 1 else split
            rows: Iterable[Row] = (Row(path, _folder_as_class(path, file)) for path in paths)
        else:
            rows, only_paths = label_rows(table, column, split_column), False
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
