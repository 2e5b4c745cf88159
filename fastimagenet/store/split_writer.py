"""Filling in what one split lacks, while holding the source against what is already packed."""

import hashlib
import itertools
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from fastimagenet.errors import UserError
from fastimagenet.files import write_atomically
from fastimagenet.sources import SourceImage
from fastimagenet.store.columns import ColumnWriter
from fastimagenet.store.format import (
    CATALOG,
    LABEL,
    LABELS_NAME,
    CatalogEntry,
    Codec,
    Size,
    SplitInfo,
    UnfinishedColumn,
    column_paths,
)
from fastimagenet.store.images import StoredImage


class SplitWriter:
    """Call `lacking` for each source image in order, and later `append` with the same images in the same order."""

    def __init__(
        self,
        folder: Path,
        finished: SplitInfo | None,
        codecs: Mapping[Size, Codec],
        unfinished: Mapping[str, UnfinishedColumn],
        files: ExitStack,
    ) -> None:
        self._folder, self._finished, self._codecs = folder, finished, codecs
        to_write: dict[str, Codec | None] = {} if finished else {CATALOG: None}
        to_write.update({str(size): codec for size, codec in codecs.items()})
        self.columns: dict[str, ColumnWriter] = {}
        for name, codec in to_write.items():
            keep = unfinished[name].images if name in unfinished and unfinished[name].codec == codec else 0
            self.columns[name] = ColumnWriter(folder, name, codec, keep)
            files.callback(self.columns[name].close)
        self._catalogued = finished.images if finished else self.columns[CATALOG].images
        self._cut_to(self._catalogued)
        self._earlier = self._read_catalog(self._catalogued)
        self._seen = 0
        self.rewound = False

    def lacking(self, image: SourceImage) -> tuple[int, dict[Size, Codec], int | None]:
        """This image's position, the sizes still to make of it, and the checksum its bytes had if it was packed."""
        position, crc = self._seen, None
        self._seen += 1
        if position < self._catalogued:
            entry = next(self._earlier)
            if (entry.name, entry.class_name, entry.nbytes) == (image.name, image.class_name, image.nbytes):
                crc = entry.crc
            else:
                self._source_changed(position, f"{image.name} is new or changed, or {entry.name} is gone")
        elif self._finished:
            self._source_changed(position, f"{image.name} is new")
        sizes = {size: codec for size, codec in self._codecs.items() if self.columns[str(size)].images <= position}
        return position, sizes, crc

    def append(self, position: int, entry: CatalogEntry, stored: Mapping[Size, StoredImage]) -> None:
        if CATALOG in self.columns and self.columns[CATALOG].images == position:
            self.columns[CATALOG].append(entry.encode())
        for size, image in stored.items():
            self.columns[str(size)].append(*image)

    def commit(self) -> dict[str, UnfinishedColumn]:
        """Make all that was appended durable, and say how much that is."""
        for column in self.columns.values():
            column.flush(durably=True)
        return {name: UnfinishedColumn(images=each.images, codec=each.codec) for name, each in self.columns.items()}

    def end_of_source(self) -> None:
        if self._seen < self._catalogued:
            self._source_changed(self._seen, f"{next(self._earlier).name} is gone")

    def finish(self, classes: list[str]) -> SplitInfo:
        columns = {name: column.info() for name, column in self.columns.items()}
        if self._finished:
            return self._finished.model_copy(update={"columns": self._finished.columns | columns})
        label_of = {name: label for label, name in enumerate(classes)}
        labels = np.empty(self._seen, LABEL)
        fingerprint = hashlib.sha256()
        for position, entry in enumerate(self._read_catalog(self._seen)):
            labels[position] = label = label_of[entry.class_name]
            fingerprint.update(f"{label} {entry.nbytes} {entry.crc}\n".encode())
        write_atomically(self._folder / LABELS_NAME, labels.tobytes())
        return SplitInfo(
            images=self._seen, fingerprint=fingerprint.hexdigest(), labels_crc=zlib.crc32(labels.data), columns=columns
        )

    def _source_changed(self, position: int, how: str) -> None:
        if self._finished:
            raise different_source(self._folder.parent, how)
        # Typically the user has mended what stopped the last attempt. All before this image still holds.
        self._catalogued = position
        self._cut_to(position)
        self.rewound = True

    def _cut_to(self, images: int) -> None:
        for column in self.columns.values():
            column.cut_to(min(column.images, images))

    def _read_catalog(self, images: int) -> Iterator[CatalogEntry]:
        with column_paths(self._folder, CATALOG)[0].open("rb") as lines:
            yield from map(CatalogEntry.decode, itertools.islice(lines, images))


def different_source(root: Path, how: str) -> UserError:
    return UserError(f"{root} was packed from other images: {how}. Pack this source into a new folder.")
