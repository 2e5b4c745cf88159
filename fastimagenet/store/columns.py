"""Append-only column files that can be cut back to any earlier image."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np

from fastimagenet.store.format import INDEX_RECORD, Codec, ColumnInfo, column_paths

_RECORD = struct.Struct("<QIIII")
assert _RECORD.size == INDEX_RECORD.itemsize


class ColumnWriter:
    def __init__(self, folder: Path, name: str, codec: Codec | None, keep: int) -> None:
        """Continue the column after its first `keep` images, or from the start if the files do not hold them."""
        folder.mkdir(parents=True, exist_ok=True)
        self.codec = codec
        self._data_path, self._index_path = column_paths(folder, name)
        self._data, self._index = self._data_path.open("ab"), self._index_path.open("ab")
        on_disk = self._index.tell() >= keep * _RECORD.size and self._data.tell() >= self._end_of(keep)
        self.cut_to(keep if on_disk else 0)

    def append(self, content: bytes, height: int = 0, width: int = 0) -> None:
        self._data.write(content)
        self._index.write(_RECORD.pack(self._data_bytes, len(content), height, width, zlib.crc32(content)))
        self._data_bytes += len(content)
        self.images += 1

    def cut_to(self, images: int) -> None:
        self.flush()
        self.images, self._data_bytes = images, self._end_of(images)
        self._data.truncate(self._data_bytes)
        self._index.truncate(images * _RECORD.size)

    def flush(self, *, durably: bool = False) -> None:
        for file in (self._data, self._index):
            file.flush()
            if durably:
                os.fsync(file.fileno())

    def info(self) -> ColumnInfo:
        self.flush()
        index_crc = zlib.crc32(self._index_path.read_bytes())
        return ColumnInfo(data_bytes=self._data_bytes, index_crc=index_crc, codec=self.codec)

    def close(self) -> None:
        try:
            self._data.close()
        finally:
            self._index.close()

    def _end_of(self, images: int) -> int:
        if images == 0:
            return 0
        last = np.fromfile(self._index_path, INDEX_RECORD, count=1, offset=(images - 1) * _RECORD.size)[0]
        return int(last["offset"]) + int(last["length"])
