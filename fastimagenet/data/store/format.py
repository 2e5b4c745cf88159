"""The files of a store. docs/reference/formats.md describes them for readers in other languages."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, Field

from fastimagenet.data.sources.tags import Label, classes_in
from fastimagenet.errors import UserError
from fastimagenet.utils.checksums import HOW_TO_KEEP_AN_EDIT, WrongChecksumError, checked, with_checksum
from fastimagenet.utils.files import write_atomically

FORMAT = 3  # only multi-label stores have it, so that earlier releases still read the others
SINGLE_LABEL_FORMAT = 2  # format 1 lacks only the blocks encoding
MANIFEST_NAME = "store.json"  # written last: only what it lists is whole
JOURNAL_NAME = "unfinished.json"
LABELS_NAME = "labels.bin"
CATALOG = "catalog"
THUMBNAILS = "thumbnails"  # a column that only an unfinished store has
COPY_OR_PACK_AGAIN = "Copy the store again, or pack it into a new folder."

INDEX_RECORD = np.dtype([("offset", "<u8"), ("length", "<u4"), ("height", "<u4"), ("width", "<u4"), ("crc", "<u4")])
LABEL = np.dtype("<i4")

Size = int | Literal["full"]
Encoding = Literal["jpeg", "blocks", "raw"]
Exif = Literal["apply", "ignore"]
SplitBy = Literal["position", "content"]
HoldoutBy = SplitBy | Literal["likeness"]  # by content, with near copies as one picture
Level = Annotated[int, Field(ge=0, le=255)]
Colour = tuple[Level, Level, Level]
_MIN_SIZE = 8
_MAX_SIZE = 8192


class Codec(BaseModel, frozen=True):
    encoding: Encoding = "jpeg"
    quality: int | None = None  # of JPEGs that prep encodes
    full_chroma: bool = False  # those are not subsampled; at the size `full` they never are

    def __str__(self) -> str:
        if self.encoding != "jpeg":
            return self.encoding
        return f"JPEG quality {self.quality}" + ", full chroma" * self.full_chroma


class ColumnInfo(BaseModel):
    """A column is a `.data` file of one item an image, back to back, and an `.index` file that locates them."""

    data_bytes: int
    index_crc: int
    codec: Codec | None = None  # the catalog has none


class Skipped(BaseModel, frozen=True):
    """An unreadable image that --skip-bad left out."""

    name: str
    archive: str | None
    nbytes: int
    reason: str
    position: int  # of the image that came after it


class Appearance(BaseModel, frozen=True):
    """How transparent and 16-bit pictures become 8-bit RGB. The defaults are what Pillow's own conversion does."""

    background: Colour | None = None  # None drops alpha
    # None scales each picture by the bit depth that it needs.
    white_level: int | None = Field(default=65535, ge=1, lt=2**31)


PLAIN = Appearance()
AS_SEEN = Appearance(background=(255, 255, 255), white_level=None)  # for weights that record no appearance


class Reading(BaseModel):
    """How the source was read. Every size has to be made the same way."""

    exif: Exif = "ignore"
    appearance: Appearance = AS_SEEN
    val_fraction: float = 0.0
    seed: int = 0
    split_by: SplitBy = "content"  # what decides an image's side, for val_fraction and for a recipe's holdout
    labels: str | None = None  # the first label list
    more_labels: list[str] = []
    label_column: str | None = None
    split_column: str | None = None
    sidecar: bool = False  # a list beside the images was read
    # Only format 3 has these two.
    multi_label: bool = False
    label_separator: str | None = None

    def label_options(self) -> list[str]:
        """Return the options of prep that read the labels in the same way again."""
        lists = [self.labels, *self.more_labels] if self.labels else []
        column = ["--label-column", self.label_column] if self.label_column else []
        if self.split_column and (lists or self.sidecar):
            column += ["--split-column", self.split_column]
        return [*(word for each in lists for word in ("--labels", each)), *column]


class SplitInfo(BaseModel):
    images: int
    fingerprint: str  # of the source's bytes, their labels and how they were read; stored sizes do not change it
    labels_crc: int
    columns: dict[str, ColumnInfo]  # the catalog, and one for each size
    skipped: list[Skipped] = []
    has_transparency: bool | None = None  # None in a store that did not record it

    @property
    def sizes(self) -> list[Size]:
        return sorted_sizes(parse_size(name) for name in self.columns if name != CATALOG)


class Manifest(BaseModel):
    source: str
    form: str = ""
    reading: Reading = Reading()
    classes: list[str]
    titles: dict[str, str] = {}  # words for classes whose names are codes
    splits: dict[str, SplitInfo] = {}
    # Groups of image keys. They are found when the images are first packed and never again, since splits rest on them.
    near_copies: list[str] = []

    @property
    def holdout_by(self) -> HoldoutBy:
        return "likeness" if self.near_copies else self.reading.split_by

    def codecs(self) -> Iterator[tuple[str, Size, Codec]]:
        return _codecs_of({split: info.columns for split, info in self.splits.items()})


class UnfinishedColumn(BaseModel):
    images: int  # known to be on disk
    codec: Codec | None
    index_crc: int  # of those images' records


class Journal(BaseModel):
    """How far a prep has come with the columns that the manifest does not list yet."""

    reading: Reading | None = None
    splits: dict[str, dict[str, UnfinishedColumn]] = {}
    skipped: dict[str, list[Skipped]] = {}
    first_transparent: dict[str, int] = {}  # the position of such an image, in each split that has one
    finds_white_level: bool = False  # it was not given, so it follows the source if that changes

    def codecs(self) -> Iterator[tuple[str, Size, Codec]]:
        return _codecs_of(self.splits)


def _codecs_of(splits: Mapping[str, Mapping[str, ColumnInfo | UnfinishedColumn]]) -> Iterator[tuple[str, Size, Codec]]:
    for split, columns in splits.items():
        yield from ((split, parse_size(name), column.codec) for name, column in columns.items() if column.codec)


class CatalogEntry(NamedTuple):
    """Where an image came from."""

    name: str
    class_name: Label  # as the source has it; in a multi-label store, any number of them
    nbytes: int
    crc: int

    @property
    def class_names(self) -> tuple[str, ...]:
        return classes_in(self.class_name)

    def encode(self) -> bytes:
        return json.dumps(self).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes, crc: int, path: Path) -> "CatalogEntry":
        """Return the entry in a `line` of the catalog at `path`, for which the index gives `crc`."""
        if zlib.crc32(line) != crc:
            raise UserError(f"{path} is damaged: a line fails its checksum. {COPY_OR_PACK_AGAIN}")
        name, classes, *numbers = json.loads(line)
        return cls(name, tuple(classes) if isinstance(classes, list) else classes, *numbers)


def column_paths(folder: Path, column: str) -> tuple[Path, Path]:
    return folder / f"{column}.data", folder / f"{column}.index"


def parse_size(text: str) -> Size:
    text = text.strip().lower()
    if text == "full":
        return "full"
    if not text.isdecimal() or not _MIN_SIZE <= int(text) <= _MAX_SIZE:
        raise UserError(f"{text!r} is not a size. Give a short side from {_MIN_SIZE} to {_MAX_SIZE} pixels, or full.")
    return int(text)


def parse_sizes(text: str | None) -> list[Size]:
    """A list such as `128,160,full`."""
    return [] if text is None else [parse_size(word) for word in text.replace(",", " ").split() or [text]]


def size_rank(size: Size) -> float:
    return float("inf") if size == "full" else size


def sorted_sizes(sizes: Iterable[Size]) -> list[Size]:
    return sorted(set(sizes), key=size_rank)


Document = TypeVar("Document", Manifest, Journal)


def read_document(path: Path, kind: type[Document]) -> Document | None:
    """The manifest or journal at `path`, or None if there is no such file."""
    return parse_document(path.read_bytes(), path, kind) if path.exists() else None


def parse_document(text: bytes, origin: str | Path, kind: type[Document]) -> Document:
    try:
        content = json.loads(text)
        if content["format"] > FORMAT:
            raise UserError(
                f"{origin} has store format {content['format']}, and this version reads up to {FORMAT}. "
                "Upgrade fastimagenet."
            )
        return kind.model_validate(upgrade(checked(content), kind))
    except WrongChecksumError as error:
        raise UserError(f"{origin} is damaged: {error}. {COPY_OR_PACK_AGAIN} {HOW_TO_KEEP_AN_EDIT}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{origin} is damaged. {COPY_OR_PACK_AGAIN}") from None


def upgrade(content: dict[str, Any], kind: type[Document]) -> dict[str, Any]:
    """Return a manifest or journal of any release as today's. Nothing else knows which keys an old one lacks."""
    reading = content.get("reading", {} if kind is Manifest else None)
    if reading is not None:
        # Alpha was dropped, images were held out by their position in their class, and no list gave splits.
        content["reading"] = {"appearance": PLAIN, "split_by": "position", "split_column": "none"} | reading
    if kind is Journal:
        if reading is not None:  # a finished store's manifest overrules this, and any other has no split to keep to yet
            content["reading"]["split_by"] = "content"
        for columns in content["splits"].values():
            for column in columns.values():
                if "index_crc" not in column:  # its records cannot be checked, so it begins again
                    column.update(images=0, index_crc=0)
    return content


def write_document(path: Path, document: Manifest | Journal) -> None:
    if document.reading and document.reading.multi_label:
        content = document.model_dump() | {"format": FORMAT}
    else:
        content = document.model_dump(exclude={"reading": {"multi_label", "label_separator"}})
        content["format"] = SINGLE_LABEL_FORMAT
    if not content.get("near_copies"):
        content.pop("near_copies", None)
    write_atomically(path, json.dumps(with_checksum(content), indent=1, sort_keys=True) + "\n")
