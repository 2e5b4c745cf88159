"""Write FFCV's file from a raw store, so that both hold the same pixels. Runs in the peers' environment.

Usage: python -m benchmarks.write_ffcv STORE SIZE jpg|raw QUALITY OUT
"""

import sys

from ffcv.fields import IntField, RGBImageField
from ffcv.writer import DatasetWriter

from fastimagenet.data.store.reader import Store


class RawImages:
    def __init__(self, store: Store, size: str) -> None:
        self._column, self._labels = store.column("train", size), store.labels("train")

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, position: int):
        record = self._column.index[position]
        return self._column[position].reshape(record["height"], record["width"], 3).copy(), int(self._labels[position])


if __name__ == "__main__":
    store, size, mode, quality, out = sys.argv[1:]
    fields = {"image": RGBImageField(write_mode=mode, jpeg_quality=int(quality)), "label": IntField()}
    DatasetWriter(out, fields, num_workers=2).from_indexed_dataset(RawImages(Store(store), size))
