"""Sets that come as numbered shards: Hugging Face's parquet files, and WebDataset's tars."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

from fastimagenet.data.sources.base import Classes, Source, SourceImage, SplitSurvey, Survey, first_few, survey_stream
from fastimagenet.data.sources.containers import (
    Absent,
    File,
    Listing,
    Member,
    UnreadableImageError,
    members,
    read_content,
)
from fastimagenet.data.sources.label_lists import label_column
from fastimagenet.data.sources.names import is_image, is_tar, split_mentioned, split_named
from fastimagenet.errors import UserError, require, some_of

log = logging.getLogger(__name__)


_MOST_FOLDERS = 12  # more are classes, and not worth listing here
_MOST_SHARDS = 100_000  # larger numbers are dates or the like
_DEPTH = 2
_NUMBERED = re.compile(r"(.*?)(\d+)(?:-of-(\d+)\b.*|\.[a-z.]+)")


class Shards(NamedTuple):
    by_split: dict[str, list[File]]
    folders: dict[str, set[str]]  # that each split's shards are in
    left_out: list[File]

    @property
    def first(self) -> File:
        return next(iter(self.by_split.values()))[0]

    def check(self) -> None:
        """Refuse shards from several data sets, and warn of gaps in their numbering."""
        if names := [file.name for file in self.left_out]:
            log.warning("Leaving out %s, named for neither training nor validation.", some_of(names))
        for split, files in self.by_split.items():
            if len(places := sorted(self.folders[split])) > 1:
                raise UserError(f"There are {split} shards in each of {some_of(places)}. Give one set's folder as SRC.")
            warn_of_gaps(split, files)


def find_shards(here: Listing, is_shard: Callable[[str], bool]) -> Shards | None:
    """Find the training and validation shards. If no shard is named for a split, all are for training."""
    found = list(_search(here, is_shard, _DEPTH))
    unnamed = None if any(split for split, _, _ in found) else "train"
    shards = Shards({}, {}, [])
    for named, folder, file in sorted(found, key=lambda each: each[0] or ""):
        if (split := named or unnamed) is None:
            shards.left_out.append(file)
        elif split != "test":
            shards.by_split.setdefault(split, []).append(file)
            shards.folders.setdefault(split, set()).add(folder)
    return shards if shards.by_split else None


def warn_of_gaps(split: str, files: list[File]) -> None:
    if missing := _missing_numbers(files):
        log.warning("The %s shards numbered %s are missing.", split, some_of(missing))


def _missing_numbers(files: list[File]) -> list[int]:
    matches = [match for file in files if (match := _NUMBERED.fullmatch(file.name))]
    if len({match[1] for match in matches}) != 1:
        return []
    numbers = {int(match[2]) for match in matches}
    stated = int(matches[0][3] or 0)
    first = int(stated in numbers) if stated else min(numbers)
    expected = range(first, first + stated if stated else max(numbers))
    return [number for number in expected if number not in numbers] if len(expected) <= _MOST_SHARDS else []


def _search(here: Listing, is_shard: Callable[[str], bool], depth: int) -> Iterator[tuple[str | None, str, File]]:
    found = [file for file in here.files if is_shard(file.name)]
    yield from ((split_mentioned(file.name) or split_named(here.name), here.location, file) for file in found)
    if depth and not found and len(here.folders) <= _MOST_FOLDERS:
        for folder in here.folders:
            yield from _search(folder.listing(), is_shard, depth - 1)


LABEL_COLUMNS = ("label", "labels", "finelabel", "class", "target", "cls")
BATCH_BYTES = 4 << 20
MAX_BATCH_ROWS = 64


class ParquetShards(Source):
    def __init__(self, shards: dict[str, list[File]], column: str | None) -> None:
        self._shards = shards
        self._first = next(iter(shards.values()))[0]
        with _opened(self._first) as table:
            self._column = _label_column(table, self._first, column)
            names = _label_names(table, self._column)
        super().__init__("Hugging Face parquet", Classes(numbered=True, names=names))
        self.label_column = column
        self.imagenet = bool(names and len(names) == 1000 and names[0].startswith("tench"))

    def survey(self) -> Survey:
        survey = {}
        for split, files in self._shards.items():
            images = 0
            for file in files:
                with _opened(file) as table:
                    images += table.metadata.num_rows
                    if _label_names(table, _label_column(table, file, self._column)) not in (None, self.classes.names):
                        raise UserError(
                            f"{file.location} and {self._first.name} number their classes differently. "
                            "Give the shards of one data set."
                        )
            survey[split] = SplitSurvey(images, first_few(self._read(split)))
        return survey

    def images(self) -> Iterator[SourceImage]:
        for split in self._shards:
            yield from self._read(split)

    def _read(self, split: str) -> Iterator[SourceImage]:
        for file in self._shards[split]:
            for row, (image, label) in enumerate(_rows(file, self._column)):
                content, path = (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, None)
                name = path or f"{file.name}/row {row}"
                if label is None or (isinstance(label, int) and label < 0):
                    raise UserError(f"{name} in {file.location} has no label ({label}). Give shards that have labels.")
                held = Absent("its row has no bytes") if content is None else content
                yield SourceImage(split, name, str(label), len(content or b""), held, file.location)


def find_parquet(here: Listing, column: str | None = None) -> Source | None:
    shards = find_shards(here, lambda name: name.lower().endswith(".parquet"))
    if shards is None:
        return None
    with _opened(shards.first) as table:
        if not _image_columns(table) and here.has_images():
            return None  # a table about the images beside it
    shards.check()
    return ParquetShards(shards.by_split, column)


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    arrow, parquet = (require(module, "parquet", "parquet") for module in ("pyarrow", "pyarrow.parquet"))
    try:
        with file.open() as stream:
            # Buffered reading takes a page at a time; the default takes a whole row group, of any size.
            yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    except (arrow.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise UserError(
            f"{file.location} is cut short or is not parquet ({str(error).strip()}). Download it again "
            "(in a git clone, with `git lfs pull`); finished work is kept."
        ) from None


def _rows(file: File, column: str) -> Iterator[tuple[Any, Any]]:
    with _opened(file) as table:
        columns = [_image_column(table, file), _label_column(table, file, column)]
        rows = min(max(BATCH_BYTES * table.metadata.num_rows // file.nbytes, 1), MAX_BATCH_ROWS)
        for group in range(table.num_row_groups):
            for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                yield from zip(*(batch[name].to_pylist() for name in columns), strict=True)


def _image_columns(table: Any) -> list[str]:
    binary = ("binary", "large_binary")
    return [
        field.name
        for field in table.schema_arrow
        if str(field.type) in binary or any(field.type.field(n).name == "bytes" for n in range(field.type.num_fields))
    ]


def _image_column(table: Any, file: File) -> str:
    images = [name for name in _image_columns(table) if name == "image"] or _image_columns(table)
    if len(images) != 1:
        raise _lacks_columns(table, file)
    return images[0]


def _label_column(table: Any, file: File, asked: str | None) -> str:
    types = require("pyarrow.types", "parquet", "parquet")
    image = _image_column(table, file)
    names = [field.name for field in table.schema_arrow if field.name != image and not types.is_nested(field.type)]
    if (position := label_column(file.location, names, asked, LABEL_COLUMNS)) is None:
        raise _lacks_columns(table, file)
    return names[position]


def _lacks_columns(table: Any, file: File) -> UserError:
    return UserError(
        f"{file.location} has the columns {some_of(table.schema_arrow.names, 10)}. It needs `image`, with each image's "
        "bytes, and `label` or the column that --label-column names, with one class a row."
    )


def _label_names(table: Any, column: str) -> list[str] | None:
    described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features", {}).get(column, {}).get("names")


_MEMBERS_TO_LOOK_AT = 12
_MOST_PARTS = 1000  # of a sample, which is held in memory


class WebDataset(Source):
    def __init__(self, shards: dict[str, list[File]]) -> None:
        super().__init__("WebDataset shards", Classes(numbered=True))
        self._shards = shards
        self.imagenet = all(file.name.lower().startswith("imagenet") for files in shards.values() for file in files)

    def survey(self) -> Survey:
        return {
            split: survey_stream(self._read(split), sum(file.nbytes for file in files))
            for split, files in self._shards.items()
        }

    def images(self) -> Iterator[SourceImage]:
        for split in self._shards:
            yield from self._read(split)

    def _read(self, split: str) -> Iterator[SourceImage]:
        for file in self._shards[split]:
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
                if not images or not labels or (label := _label(labels[0])) is None:
                    raise UserError(
                        f"{'/'.join(sample[0].path)} in {file.location} has no {'label' if images else 'image'}. Each "
                        "image needs beside it a .cls file with its class, or a .json file with a label of 0 or more."
                    )
                path, nbytes, content, archive = images[0]
                yield SourceImage(split, "/".join(path), label, nbytes, content, archive)


def find_webdataset(here: Listing) -> Source | None:
    shards = find_shards(here, is_tar)
    if shards is None:
        return None
    start = _samples(islice(members(shards.first), _MEMBERS_TO_LOOK_AT))
    if not any(_suffix(each) == "cls" or (len(sample) > 1 and _label(each)) for sample in start for each in sample):
        return None
    shards.check()
    return WebDataset(shards.by_split)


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
        return json.loads(read_content(member.content))["label"] if _suffix(member) == "json" else None
    except (KeyError, TypeError, ValueError, UnreadableImageError):
        return None


def _label(member: Member) -> str | None:
    label = _value(member)
    return str(label) if type(label) in (int, str) and label != "" and not str(label).startswith("-") else None
