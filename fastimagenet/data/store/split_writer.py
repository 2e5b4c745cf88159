"""Filling in what one split lacks, while holding the source against what is already packed."""

import hashlib
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from fastimagenet.data.sources.base import SourceImage
from fastimagenet.data.store.format import (
    CATALOG,
    INDEX_RECORD,
    LABEL,
    LABELS_NAME,
    PLAIN,
    THUMBNAILS,
    CatalogEntry,
    Codec,
    ColumnInfo,
    Journal,
    Reading,
    Size,
    Skipped,
    SplitInfo,
    UnfinishedColumn,
    column_paths,
)
from fastimagenet.data.store.workers import Rendered
from fastimagenet.errors import UserError
from fastimagenet.utils.files import write_atomically

_RECORD = struct.Struct("<QIIII")
assert _RECORD.size == INDEX_RECORD.itemsize


class SplitWriter:
    """Call `lacking` for each source image in order, and later `append` or `skip` in the same order."""

    def __init__(
        self,
        folder: Path,
        finished: SplitInfo | None,
        codecs: dict[Size, Codec],
        keeps_thumbnails: bool,
        journal: Journal,
        files: ExitStack,
    ) -> None:
        self._folder = folder
        self._finished = finished
        self._codecs = codecs
        lists = [] if finished else [CATALOG, THUMBNAILS] if keeps_thumbnails else [CATALOG]
        to_write: dict[str, Codec | None] = dict.fromkeys(lists)
        to_write.update({str(size): codec for size, codec in codecs.items()})
        self._first_transparent = journal.first_transparent.get(folder.name)
        begun = journal.splits.get(folder.name, {})
        self.columns = {
            name: _ColumnWriter(folder, name, codec, begun.get(name), files) for name, codec in to_write.items()
        }
        self._catalogued = finished.images if finished else min(self.columns[name].images for name in lists)
        self._cut_to(self._catalogued)
        self._earlier = read_catalog(folder, self._catalogued)
        # Those after the last packed image are simply tried again.
        skipped = [each for each in journal.skipped.get(folder.name, ()) if each.position < self._catalogued]
        before = finished.skipped if finished else skipped
        self._skipped_before = {(each.position, each.name, each.nbytes): each for each in before}
        self.skipped: list[Skipped] = []
        self._seen = 0
        self.rewound = False

    def lacking(self, image: SourceImage) -> tuple[dict[Size, Codec], int | None]:
        """The sizes still to make of this image, and the checksum that its bytes had if it was packed."""
        position = self._seen
        if skipped := self._skipped_before.pop((position, image.name, image.nbytes), None):
            self.skipped.append(skipped)
            return {}, None
        if position < self._catalogued:
            entry = next(self._earlier)
            if (entry.name, entry.class_name, entry.nbytes) == (image.name, image.class_name, image.nbytes):
                self._seen += 1
                sizes = self._codecs.items()
                return {size: codec for size, codec in sizes if self.columns[str(size)].images <= position}, entry.crc
            self._source_changed(position, f"{image.name} is new or changed, or {entry.name} is gone")
        elif self._finished:
            self._source_changed(position, f"{image.name} is new")
        return self._codecs, None

    def append(self, new: CatalogEntry | None, image: Rendered) -> None:
        if new:
            if image.traits.transparent and self._first_transparent is None:
                self._first_transparent = self.columns[CATALOG].images
            self.columns[CATALOG].append(new.encode(), *divmod(image.digest, 2**32))  # in place of height and width
            if image.thumbnail:
                self.columns[THUMBNAILS].append(image.thumbnail)
        for size, stored in image.stored.items():
            self.columns[str(size)].append(*stored)

    def skip(self, image: SourceImage, reason: str) -> None:
        position = self.columns[CATALOG].images
        self.skipped.append(
            Skipped(name=image.name, archive=image.archive, nbytes=image.nbytes, reason=reason, position=position)
        )

    def commit(self, journal: Journal) -> None:
        """Flush what was appended to the disk, and note that in `journal`."""
        split = self._folder.name
        journal.splits[split] = {name: column.commit() for name, column in self.columns.items()}
        journal.skipped[split] = [*self.skipped, *self._skipped_before.values()]
        if self._first_transparent is not None:
            journal.first_transparent[split] = self._first_transparent

    def end_of_source(self) -> None:
        if self._seen < self._catalogued:
            self._source_changed(self._seen, f"{next(self._earlier).name} is gone")

    def finish(self, label_of: Mapping[str, int], reading: Reading) -> SplitInfo:
        """Write the labels and describe the split, after the last `commit`."""
        columns = {name: column.info() for name, column in self.columns.items() if name != THUMBNAILS}
        if self._finished:
            return self._finished.model_copy(update={"columns": self._finished.columns | columns})
        if not (images := self.columns[CATALOG].images):
            raise UserError(f"None of the {self._folder.name} images can be read. Give a source that has sound ones.")
        fingerprint = hashlib.sha256(self._choices(reading).encode())
        lengths = []
        labels = []
        for entry in read_catalog(self._folder, images):
            own = sorted({label_of[name] for name in entry.class_names})
            lengths.append(len(own))
            labels.extend(own)
            fingerprint.update(f"{own if reading.multi_label else own[0]} {entry.nbytes} {entry.crc}\n".encode())
        content = np.array(lengths + labels if reading.multi_label else labels, LABEL).tobytes()
        write_atomically(self._folder / LABELS_NAME, content)
        return SplitInfo(
            images=images,
            fingerprint=fingerprint.hexdigest(),
            labels_crc=zlib.crc32(content),
            columns=columns,
            skipped=self.skipped,
            has_transparency=self._first_transparent is not None,
        )

    def _choices(self, reading: Reading) -> str:
        """Return the choices that shaped the pixels. Those that changed no picture leave the fingerprint alone."""
        background = reading.appearance.background
        level = reading.appearance.white_level
        lines: list[str] = [reading.exif]
        if background and self._first_transparent is not None:
            lines.append("background {} {} {}".format(*background))
        if level not in (None, PLAIN.white_level):
            lines.append(f"white_level {level}")
        return "".join(f"{line}\n" for line in lines)

    def _source_changed(self, position: int, how: str) -> None:
        if self._finished:
            raise different_source(self._folder.parent, how)
        # Typically the user has mended what stopped the last attempt. All before this image still holds.
        self._catalogued = position
        self._cut_to(position)
        self._skipped_before.clear()
        self.rewound = True

    def _cut_to(self, images: int) -> None:
        if self._first_transparent is not None and self._first_transparent >= images:
            self._first_transparent = None
        for column in self.columns.values():
            column.cut_to(min(column.images, images))


class _ColumnWriter:
    def __init__(
        self, folder: Path, name: str, codec: Codec | None, earlier: UnfinishedColumn | None, files: ExitStack
    ) -> None:
        """Continue the column where the journal says it got to, or from the start if the files do not agree."""
        folder.mkdir(parents=True, exist_ok=True)
        self.codec = codec
        self.images = 0
        self._data_bytes = 0
        self._index_crc = 0
        data_path, self._index_path = column_paths(folder, name)
        self._data = files.enter_context(data_path.open("ab"))
        self._index = files.enter_context(self._index_path.open("ab"))
        self.cut_to(earlier.images if earlier and self._can_continue(earlier) else 0)

    def append(self, content: bytes, height: int = 0, width: int = 0) -> None:
        record = _RECORD.pack(self._data_bytes, len(content), height, width, zlib.crc32(content))
        self._data.write(content)
        self._index.write(record)
        self._data_bytes += len(content)
        self._index_crc = zlib.crc32(record, self._index_crc)
        self.images += 1

    def cut_to(self, images: int) -> None:
        self._data.flush()
        self._index.flush()
        self.images = images
        self._data_bytes = self._end_of(images)
        self._index_crc = self._crc_of(images)
        self._data.truncate(self._data_bytes)
        self._index.truncate(images * _RECORD.size)

    def commit(self) -> UnfinishedColumn:
        for file in (self._data, self._index):
            file.flush()
            os.fsync(file.fileno())
        return UnfinishedColumn(images=self.images, codec=self.codec, index_crc=self._index_crc)

    def info(self) -> ColumnInfo:
        return ColumnInfo(data_bytes=self._data_bytes, index_crc=self._index_crc, codec=self.codec)

    def _can_continue(self, earlier: UnfinishedColumn) -> bool:
        return (
            earlier.codec == self.codec
            and self._index.tell() >= earlier.images * _RECORD.size
            and earlier.index_crc == self._crc_of(earlier.images)
            and self._data.tell() >= self._end_of(earlier.images)
        )

    def _crc_of(self, images: int) -> int:
        return zlib.crc32(np.fromfile(self._index_path, INDEX_RECORD, count=images).data)

    def _end_of(self, images: int) -> int:
        if images == 0:
            return 0
        last = np.fromfile(self._index_path, INDEX_RECORD, count=1, offset=(images - 1) * _RECORD.size)[0]
        return int(last["offset"]) + int(last["length"])


def read_catalog(folder: Path, images: int) -> Iterator[CatalogEntry]:
    """Read the first `images` entries, also of a catalog that the manifest does not list yet."""
    data_path, index_path = column_paths(folder, CATALOG)
    records = np.fromfile(index_path, INDEX_RECORD, count=images)
    with data_path.open("rb") as lines:
        for crc in records["crc"].tolist():
            yield CatalogEntry.decode(lines.readline(), crc, data_path)


def different_source(root: Path, how: str) -> UserError:
    return UserError(f"{root} was packed from other images: {how}. Pack this source into a new folder.")
