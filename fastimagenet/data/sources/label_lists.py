"""Finding each image's class, and perhaps its split, among the rows of label lists."""

import logging
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Literal

from fastimagenet.data.sources.containers import File, read_text
from fastimagenet.data.sources.imagenet import first_validation_classes
from fastimagenet.data.sources.names import is_under_letter, path_parts, plain, split_of_list
from fastimagenet.data.sources.parquet import as_json_lines, is_parquet
from fastimagenet.data.sources.tables import LabelRow, label_rows
from fastimagenet.data.sources.tags import (
    ONE_LABEL,
    TO_READ_TAGS,
    Label,
    TagOptions,
    classes_in,
    read_tags,
    refuse_tags,
)
from fastimagenet.data.sources.text_table import TextTable
from fastimagenet.errors import UserError, some_of
from fastimagenet.utils.class_lists import composed, is_class_name

_MOST_CLASSES_OF_ONE = 1000  # a sample of ImageNet may well have one image a class, in order
_MOST_FOLDERS = 32  # of a row's path that may lie above SRC
_TO_LEAVE_TESTS = " To leave them out, give --val-fraction 0.1."

log = logging.getLogger(__name__)


class LabelList:
    """Finds an image's row by its path, the end of its path, or either without the suffix."""

    def __init__(
        self,
        lists: Mapping[str, Iterable[LabelRow]],
        *,
        unlisted: Literal["refuse", "leave", "keep"] = "refuse",
        tests_validate: bool = False,
    ) -> None:
        """`lists` are the rows of each file, by its location.

        An image without a row is refused, left out, or kept in its split and its folder's class, as `unlisted` says.
        With `tests_validate`, the test images are the validation split if neither a list nor a folder gives one.
        """
        self.location = " with ".join(lists)
        self._unlisted = unlisted
        # Each by the split that the rows name, and then by a row's name.
        self._labels: dict[str | None, dict[str, Label]] = {}
        self._users: dict[str | None, dict[str, int]] = defaultdict(dict)  # the hash of the path that has the row
        self._by_ending: dict[str | None, dict[str, str | None]] = {}
        self._names_in: dict[str, dict[str | None, list[str]]] = {file: defaultdict(list) for file in lists}
        self._folder_of: dict[Label, str | None] = {}  # of each class's training images, if they share one
        self._left_out: set[str] = set()
        self._moved: set[str] = set()
        self._tests_kept = False
        for file, rows in lists.items():
            for name, label, split in rows:
                key = composed("/".join(path_parts(name)))
                label = sys.intern(composed(label)) if isinstance(label, str) else label
                if (other := self._labels.setdefault(split, {}).setdefault(key, label)) != label:
                    if isinstance(label, tuple):
                        self._labels[split][key] = tuple(sorted({*other, *label}))
                    elif split != "test":
                        raise UserError(
                            f"{self.location} labels {name} both {other} and {label}. Keep one row. {TO_READ_TAGS}"
                        )
                self._names_in[file][split].append(key)
        self.counts = {split: len(labels) for split, labels in self._labels.items()}
        self.tests_validate = tests_validate and "test" in self.counts and "val" not in self.counts
        if unlisted != "keep" and not self.counts.keys() - {"test"}:
            raise UserError(
                f"{self.location} has no rows of labels. Give a row for each image, with its name and class."
            )
        for labels in self._labels.values():
            if len(labels) > _MOST_CLASSES_OF_ONE and all(each == str(n) for n, each in enumerate(labels.values(), 1)):
                raise UserError(
                    f"The numbers in {self.location} only count its rows, and are not labels. Give a list of each "
                    "image's class; for Kaggle's ImageNet, that is LOC_val_solution.csv."
                )

    def has_class(self, name: str) -> bool:
        return any(name in labels.values() for labels in self._labels.values())

    def row_for(self, path: str, split: str) -> LabelRow | None:
        """Return the row that fits an image of `split`, without giving the row to that image."""
        return next(iter(self._fitting(path, split)), None)

    def is_used(self, row: LabelRow) -> bool:
        return row.name in self._users[row.split]

    def place(self, path: str, split: str, *, in_split_folder: bool = False) -> tuple[str, Label]:
        """Return an image's split and class. It stays in `split` unless its row names another."""
        if not (found := self._fitting(path, split)):
            if self._unlisted == "keep":
                return split, ""
            if self._unlisted == "leave":
                self._left_out.add(path)
                return "test", ""
            examples = islice(self._labels.get(split) or next(iter(self._labels.values())), 2)
            raise UserError(
                f"{self.location} has no label for {path}; it names {some_of(examples)} "
                "and so on. Add a row for that image, or remove the image."
            )
        name, label, listed = found[0]
        if len(found) > 1 and not (in_split_folder and listed == split and found[1].split):
            raise UserError(f"{self.location} has rows for {path} in two splits. Keep one, or give each row's folder.")
        if self._users[listed].setdefault(name, hash(path)) != hash(path):
            raise UserError(
                f"The row {name} of {self.location} fits {path} and another image. Give each image's folder and suffix."
            )
        # In a validation folder, a list without validation rows has only another word for the same images.
        if listed == "test" and (
            split == "val" and label != "" and "val" not in self.counts if in_split_folder else self.tests_validate
        ):
            self._tests_kept = True
            return "val", label
        if in_split_folder and listed not in (None, split):
            self._moved.add(path)
        folder = path.rpartition("/")[0].rpartition("/")[2]
        if (listed or split) == "train" and self._folder_of.setdefault(label, folder) != folder:
            self._folder_of[label] = None
        return listed or split, label

    def first_validation_classes(self) -> dict[int, str]:
        return first_validation_classes(row for labels in self._labels.values() for row in labels.items())

    # The next three are for when every image has been placed.

    def folders_by_label(self) -> list[str] | None:
        """Return the folder of each label from 0, if the training images are in one folder a label."""
        folders = [self._folder_of.get(str(label)) for label in range(len(self._folder_of))]
        names = [composed(folder) for folder in folders if folder]
        return names if len(set(names)) == len(folders) > 1 else None

    def require_used(self) -> None:
        for file, by_split in self._names_in.items():
            used = (name in self._users[split] for split, names in by_split.items() for name in names)
            if by_split.keys() - {"test"} and not any(used):
                raise UserError(
                    f"{file} labels none of the images: it names {some_of(next(iter(by_split.values()))[:2])} and so "
                    "on. Give a list of this source's images, or leave this one out."
                )

    def log_warnings(self) -> None:
        where = self.location
        if self._left_out:
            log.warning("Leaving out the images that %s does not list: %s.", where, some_of(sorted(self._left_out), 3))
        if self._tests_kept:
            log.info("The test images are the validation split.%s", _TO_LEAVE_TESTS * self.tests_validate)
        elif "test" in self.counts:
            log.info(
                "Leaving out the %s test images of %s; --split-column none ignores a column of splits.",
                *(f"{self.counts['test']:,}", where),
            )
        if self._moved:
            log.warning(
                "%s puts %s in another split than their folders do. The list decides, unless --split-column is none.",
                *(where, some_of(sorted(self._moved), 3)),
            )
        splits = [split for split in self._labels if split != "test" or self._tests_kept]
        if unused := [name for split in splits for name in self._labels[split] if name not in self._users[split]]:
            log.warning("%s has rows that fit no image: %s.", where, some_of(unused, 3))
        labels = {self._labels[split][name] for split in splits for name in self._users[split]}
        classes = sorted({name for label in labels for name in classes_in(label)})
        if 0 < 2 * len(words := [name for name in classes if not name.isdecimal()]) < len(classes):
            log.warning("%s has %s among numbers, so all its labels are sorted as text.", where, some_of(words))
        spellings: dict[str, str] = {}
        for name in classes:
            if (other := spellings.setdefault(plain(unicodedata.normalize("NFKC", name)) or name, name)) != name:
                log.warning("%s has both %r and %r, which become two classes.", where, other, name)

    def _fitting(self, path: str, split: str) -> list[LabelRow]:
        """Return the rows that fit the most of `path`: at most one for each split, with that of `split` first."""
        path = composed(path)
        splits = [
            each for each in (split, None, "val" if split == "train" else "train", "test") if each in self._labels
        ]
        for ending in _endings(path):
            found = []
            for each in splits:
                labels = self._labels[each]
                if (name := ending if ending in labels else ending.rpartition(".")[0]) and name in labels:
                    found.append(LabelRow(name, labels[name], each))
            if found:
                return found
        longer = ((self._ending_in(path, each), each) for each in splits)
        return [LabelRow(name, self._labels[each][name], each) for name, each in longer if name]

    def _ending_in(self, path: str, split: str | None) -> str | None:
        """Return the one name that ends in `path`, since the list's paths may start above SRC."""
        if (index := self._by_ending.get(split)) is None:
            index = self._by_ending[split] = {}
            for name in self._labels[split]:
                for ending in islice(_endings(name), 1, _MOST_FOLDERS):
                    index[ending] = None if ending in index else name
        return index.get(path) or index.get(path.rpartition(".")[0])


def read_label_lists(
    files: Mapping[File, str | None],
    column: str | None = None,
    split_column: str | None = None,
    *,
    tests_validate: bool = False,
    tags: TagOptions = ONE_LABEL,
) -> LabelList:
    """Read lists as one. Each comes with the split of those of its rows that name none, if it is for one split."""
    lists: dict[str, list[LabelRow]] = {}
    only_paths = True
    has_test_list = False
    for file, split in files.items():
        table = read_table(file, tags)
        if not column and (paths := table.paths()):
            split = split or split_of_list(file.name)
            split = "val" if split == "test" and len(files) == 1 else split
            rows: Iterable[LabelRow] = (LabelRow(path, _folder_as_class(path, file)) for path in paths)
        else:
            rows = label_rows(table, column, split_column)
            only_paths = False
        lists[file.location] = [row if row.split or not split else row._replace(split=split) for row in rows]
        has_test_list |= split == "test"
    if not only_paths or tags.multi_label:
        lists = with_classes(lists, tags)
    labelled = all(row.label != "" for rows in lists.values() for row in rows)
    tests_validate = tests_validate and has_test_list and labelled
    return LabelList(lists, unlisted="leave" if only_paths else "refuse", tests_validate=tests_validate)


def with_classes(lists: dict[str, list[LabelRow]], tags: TagOptions) -> dict[str, list[LabelRow]]:
    """Return `lists` with each label as a tuple of classes, or else make sure that each is one class."""
    location = " with ".join(lists)
    rows = [row for each in lists.values() for row in each]
    if not tags.multi_label:
        refuse_tags((row.label for row in rows), tags, location)
        return lists
    rows_repeat = len(set(rows)) > len({(row.name, row.split) for row in rows})
    classes = read_tags((row.label for row in rows), tags, location, rows_repeat=rows_repeat)
    # Test rows that are all empty are those whose classes are kept secret.
    secret = () if any(classes[row.label] for row in rows if row.split == "test") else ("test",)
    return {
        file: [row._replace(label="" if row.split in secret else classes[row.label]) for row in each]
        for file, each in lists.items()
    }


def read_table(file: File, tags: TagOptions = ONE_LABEL) -> TextTable:
    return TextTable(as_json_lines(file) if is_parquet(file.name) else read_text(file), file.location, tags)


def _folder_as_class(path: str, file: File) -> str:
    folders = path_parts(path)[:-1]
    name = "/".join(folders if is_under_letter(folders) else folders[-1:])
    if not is_class_name(name):
        raise UserError(f"{file.location} gives {path[:80]!r} no class. Write it as class/image.jpg, or add a label.")
    return name


def _endings(path: str) -> Iterator[str]:
    """List a path and each shorter end of it: `a/b/c`, `b/c`, `c`."""
    while path:
        yield path
        path = path.partition("/")[2]
