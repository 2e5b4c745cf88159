"""Sets that come as numbered shards: Hugging Face's parquet files, and WebDataset's tars."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from typing import Any

from fastimagenet.data.sources.base import Archives, Classes, Source, SourceImage, SplitSurvey, Survey, first_few
from fastimagenet.data.sources.containers import (
    Absent,
    File,
    Listing,
    Member,
    UnreadableImageError,
    members,
    read_content,
)
from fastimagenet.data.sources.names import is_image, is_tar, split_mentioned, split_named
from fastimagenet.data.sources.parquet import image_columns, is_parquet, label_names, opened
from fastimagenet.data.sources.tables import TAG_HEADINGS, label_column
from fastimagenet.data.sources.tags import (
    TO_READ_TAGS,
    ClassColumns,
    Label,
    TagOptions,
    columns_named,
    label_from,
    read_tags,
    refuse_tags,
)
from fastimagenet.errors import UserError, some_of

_Shards = dict[str, list[File]]  # by split

_MOST_FOLDERS = 12  # more are classes, and not worth listing here
_MOST_SHARDS = 100_000  # larger numbers are dates or the like
_NUMBERED = re.compile(r"(.*?)(\d+)(?:-of-(\d+)\b.*|\.[a-z.]+)")
_LABEL_COLUMNS = ("label", "labels", "finelabel", "class", "target", "cls")
_BATCH_BYTES = 4 << 20
_MOST_BATCH_ROWS = 64
_MEMBERS_TO_LOOK_AT = 12
_MOST_PARTS = 1000  # of a WebDataset sample, which is held in memory

log = logging.getLogger(__name__)


def find_parquet(here: Listing, column: str | None, tags: TagOptions) -> Source | None:
    def holds_images(file: File) -> bool:
        with opened(file) as table:
            return bool(image_columns(table)) or not here.has_images()  # or else it is about the images beside it

    shards = _find_shards(here, is_parquet, holds_images)
    return _ParquetShards(shards, column, tags) if shards else None


def find_webdataset(here: Listing, tags: TagOptions) -> Source | None:
    def has_labels(file: File) -> bool:
        start = _samples(islice(members(file), _MEMBERS_TO_LOOK_AT))
        return any(
            _suffix(each) == "cls" or (len(sample) > 1 and _label(each) not in (None, ""))
            for sample in start
            for each in sample
        )

    shards = _find_shards(here, is_tar, has_labels)
    return _WebDataset(shards, tags) if shards else None


def _find_shards(here: Listing, has_suffix: Callable[[str], bool], is_shard: Callable[[File], bool]) -> _Shards:
    """Find the training and validation shards, if the first `is_shard`. If none is named for a split, all train."""
    found = list(_search(here, has_suffix, depth=2))
    if not any(split for split, _, _ in found):
        found = [("train", folder, file) for _, folder, file in found]
    shards = {split: files for split in ("train", "val") if (files := [file for of, _, file in found if of == split])}
    if not shards or not is_shard(shards[min(shards)][0]):
        return {}
    if unnamed := [file.name for split, _, file in found if not split]:
        log.warning("Leaving out %s, named for neither training nor validation.", some_of(unnamed))
    for split, files in shards.items():
        if len(folders := sorted({folder for of, folder, _ in found if of == split})) > 1:
            raise UserError(f"There are {split} shards in each of {some_of(folders)}. Give one set's folder as SRC.")
        warn_of_gaps(split, files)
    return shards


def _search(here: Listing, has_suffix: Callable[[str], bool], depth: int) -> Iterator[tuple[str | None, str, File]]:
    found = [file for file in here.files if has_suffix(file.name)]
    yield from ((split_mentioned(file.name) or split_named(here.name), here.location, file) for file in found)
    if depth and not found and len(here.folders) <= _MOST_FOLDERS:
        for folder in here.folders:
            yield from _search(folder.listing(), has_suffix, depth - 1)


def warn_of_gaps(split: str, files: list[File]) -> None:
    matches = [match for file in files if (match := _NUMBERED.fullmatch(file.name))]
    if len({match[1] for match in matches}) != 1:
        return
    numbers = {int(match[2]) for match in matches}
    stated = int(matches[0][3] or 0)
    first = int(stated in numbers) if stated else min(numbers)
    expected = range(first, first + stated if stated else max(numbers))
    if len(expected) <= _MOST_SHARDS and (missing := sorted(set(expected) - numbers)):
        log.warning("The %s shards numbered %s are missing.", split, some_of(missing))


class _ParquetShards(Archives):
    def __init__(self, shards: _Shards, column: str | None, tags: TagOptions) -> None:
        self._first = shards[min(shards)][0]
        self._tags = tags
        with opened(self._first) as table:
            _, *self._columns = self._find_columns(table, self._first, [column] if column else [])
            names = label_names(table, self._columns[0]) if len(self._columns) == 1 else None
            are_numbers = "int" in str(table.schema_arrow.field(self._columns[0]).type)
        super().__init__("Hugging Face parquet", shards, self._read_shard, Classes(numbered=True, names=names))
        self.label_column = column
        self.multi_label = tags.multi_label
        self.imagenet = bool(names and len(names) == 1000 and names[0].startswith("tench"))
        self._marks = ClassColumns()
        labels = (label for files in shards.values() for file in files for label in self._labels_in(file))
        if tags.multi_label:
            self._classes_of = read_tags(labels, tags, self._first.location)
        elif not are_numbers:
            refuse_tags(labels, tags, self._first.location)

    def survey(self) -> Survey:
        return {
            split: SplitSurvey(sum(map(self._count, files)), first_few(self._images_of(split)))
            for split, files in self._files.items()
        }

    def _count(self, file: File) -> int:
        with opened(file) as table:
            _, column, *more = self._find_columns(table, file, self._columns)
            if not more and label_names(table, column) not in (None, self.classes.names):
                raise UserError(
                    f"{file.location} and {self._first.name} number their classes differently. "
                    "Give the shards of one data set."
                )
            return table.metadata.num_rows

    def _read_shard(self, split: str, file: File) -> Iterator[SourceImage]:
        for row, (image, *values) in enumerate(self._rows(file)):
            content, path = (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, None)
            name = path or f"{file.name}/row {row}"
            label = values[0]
            if self.multi_label:
                label = self._classes_of[self._label(values, file)]
            elif label is None or (isinstance(label, int) and label < 0):
                raise UserError(f"{name} in {file.location} has no label ({label}). Give shards that have labels.")
            else:
                label = str(label)
            held = Absent("its row has no bytes") if content is None else content
            yield SourceImage(split, name, label, len(content or b""), held, file.location)

    def _rows(self, file: File) -> Iterator[tuple[Any, ...]]:
        with opened(file) as table:
            columns = self._find_columns(table, file, self._columns)
            rows = min(max(_BATCH_BYTES * table.metadata.num_rows // file.nbytes, 1), _MOST_BATCH_ROWS)
            for group in range(table.num_row_groups):
                for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                    yield from zip(*(batch[name].to_pylist() for name in columns), strict=True)

    def _labels_in(self, file: File) -> Iterator[Label]:
        """Read a shard's labels without its images."""
        with opened(file) as table:
            _, *columns = self._find_columns(table, file, self._columns)
            for batch in table.iter_batches(columns=columns, use_threads=False):
                for values in zip(*(batch[name].to_pylist() for name in columns), strict=True):
                    yield self._label(values, file)

    def _label(self, values: Sequence[object], file: File) -> Label:
        if len(values) == 1:
            return label_from(values[0])
        try:
            cells = (str(label_from(value)) for value in values)
            return self._marks.classes_in(dict(zip(self._columns, cells, strict=True)))
        except ValueError as error:
            raise UserError(f"A row of {file.location} {error}. Mend it, or give --label-column others.") from None

    def _find_columns(self, table: Any, file: File, asked: list[str]) -> list[str]:
        """Return the names of the column of images, and of the column of labels or those of the classes."""
        multi_label = self._tags.multi_label
        images = [name for name in image_columns(table) if name == "image"] or image_columns(table)
        fields = [field for field in table.schema_arrow if field.name not in images]
        names = [each.name for each in fields if not each.type.num_fields or (multi_label and "list" in str(each.type))]
        if multi_label and len(asked) == 1:
            asked = columns_named(asked[0], names) or asked
        has_lists = any(each.name in asked and "list" in str(each.type) for each in fields)
        if has_lists and not multi_label:
            raise UserError(f"{file.location} has lists in its column {asked[0]}. {TO_READ_TAGS}")
        usual = TAG_HEADINGS if multi_label else _LABEL_COLUMNS
        positions = (label_column(file.location, names, each, usual) for each in asked or [""])
        columns = [names[position] for position in positions if position is not None]
        marks = [field.name for field in fields if str(field.type) == "bool"]
        if multi_label and not columns and len(marks) > 1:
            columns = marks
        if len(images) != 1 or not columns:
            if multi_label:
                labels = "a list of classes in each row, or the columns of the classes, as in --label-column a,b,c."
            else:
                labels = f"one class a row. {TO_READ_TAGS}"
            raise UserError(
                f"{file.location} has the columns {some_of(table.schema_arrow.names, 10)}. It needs `image`, with each "
                f"image's bytes, and `label` or the column that --label-column names, with {labels}"
            )
        return [*images, *columns]


class _WebDataset(Archives):
    def __init__(self, shards: _Shards, tags: TagOptions) -> None:
        super().__init__("WebDataset shards", shards, self._read_shard, Classes(numbered=True))
        files = [file for each in shards.values() for file in each]
        self.imagenet = all(file.name.lower().startswith("imagenet") for file in files)
        self.multi_label = tags.multi_label
        self._tags = tags
        if tags.multi_label:
            labels = (image.class_name for file in files for image in _read_webdataset("", file, may_be_bare=True))
            self._classes_of = read_tags(labels, tags, files[0].location)

    def _read_shard(self, split: str, file: File) -> Iterator[SourceImage]:
        for image in _read_webdataset(split, file, may_be_bare=self.multi_label):
            if self.multi_label:
                image = image._replace(class_name=self._classes_of[image.class_name])
            elif isinstance(image.class_name, tuple):
                raise UserError(f"{image.name} in {file.location} has a list of labels. {TO_READ_TAGS}")
            elif not image.class_name.isdecimal():
                refuse_tags([image.class_name], self._tags, file.location)
            yield image


def _read_webdataset(split: str, file: File, may_be_bare: bool) -> Iterator[SourceImage]:
    for sample in _samples(members(file)):
        images = [member for member in sample if is_image(member.path[-1])]
        if not images and "cls" not in map(_suffix, sample):
            continue
        images = [each for each in images if "." not in _stem(each)] or images
        labels = _labels(sample, _stem(images[0]) if images else "")
        for kind, rivals in (("image", images), ("label", labels)):
            if len(rivals) > 1:
                raise UserError(
                    f"{some_of('/'.join(each.path) for each in rivals)} in {file.location} could each be the "
                    f"{kind} of one sample. Keep one, or name only that one with a single dot."
                )
        if not images or not labels or (label := _label(labels[0])) is None or (label == "" and not may_be_bare):
            raise UserError(
                f"{'/'.join(sample[0].path)} in {file.location} has no {'label' if images else 'image'}. Each "
                "image needs beside it a .cls file with its class, or a .json file with a label of 0 or more."
            )
        path, nbytes, content, archive = images[0]
        yield SourceImage(split, "/".join(path), label, nbytes, content, archive)


def _samples(stream: Iterable[Member]) -> Iterator[list[Member]]:
    """Yield each sample's members, whose names agree up to the first dot, as `a.input.jpg` and `a.cls` do.

    People also write `a.1.jpg` with `a.1.cls`, so a second such pair starts a new sample.
    """
    runs: list[list[Member]] = []
    key = None
    for (folder, stem), neighbours in groupby(stream, lambda member: (member.path[:-1], _stem(member))):
        run = list({_suffix(member): member for member in neighbours}.values())
        previous = key
        key = (folder, stem.partition(".")[0])
        if runs and (key != previous or len(runs) == _MOST_PARTS or (_is_pair(run) and any(map(_is_pair, runs)))):
            yield list(chain.from_iterable(runs))
            runs = []
        runs.append(run)
    if runs:
        yield list(chain.from_iterable(runs))


def _stem(member: Member) -> str:
    return member.path[-1].rpartition(".")[0]


def _suffix(member: Member) -> str:
    return member.path[-1].rpartition(".")[2].lower()


def _is_pair(run: list[Member]) -> bool:
    return any(is_image(member.path[-1]) for member in run) and bool(_labels(run, _stem(run[0])))


def _labels(sample: list[Member], stem: str) -> list[Member]:
    """Return the members with the best claim to be the label: named as the image is, or else with a single dot."""
    for wanted in (stem, stem.partition(".")[0]):
        for suffix in ("cls", "json"):
            named = (each for each in sample if (_stem(each), _suffix(each)) == (wanted, suffix))
            if found := list(filter(_has_label, named)):
                return found
    return list(filter(_has_label, sample))


def _has_label(member: Member) -> bool:
    return _suffix(member) == "cls" or _value(member) is not None


def _value(member: Member) -> object:
    try:
        if _suffix(member) == "cls":
            return read_content(member.content).decode().strip()
        if _suffix(member) != "json":
            return None
        record = json.loads(read_content(member.content))
        return record["labels"] if "label" not in record and isinstance(record["labels"], list) else record["label"]
    except (KeyError, TypeError, ValueError, UnreadableImageError):
        return None


def _label(member: Member) -> Label | None:
    label = _value(member)
    if isinstance(label, list):
        return label_from(label)
    return str(label) if type(label) in (int, str) and not str(label).startswith("-") else None
