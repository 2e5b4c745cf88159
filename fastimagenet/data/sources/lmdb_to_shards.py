"""Rewrite ImageFolderLMDBs that prep cannot decode as WebDataset shards, which it reads.

Usage: python -I lmdb_to_shards.py train.lmdb [val.lmdb] FOLDER

This runs whatever the records' pickles name, so use it only on an LMDB that you trust. It imports nothing of
fastimagenet, so that it can run beside the old libraries that wrote the LMDB.
"""

import io
import pickle
import sys
import tarfile
from pathlib import Path
from typing import Any


def load(value: Any) -> Any:
    if value.startswith(b"\x80"):
        return pickle.loads(value)
    import pyarrow

    return pyarrow.deserialize(value)  # removed in pyarrow 12


def encoded(image: Any) -> bytes:
    if isinstance(image, list | tuple):
        (image,) = image
    if isinstance(image, bytes):
        return image
    import numpy
    from PIL import Image

    array = numpy.asarray(image).squeeze()
    if array.ndim == 1:
        return array.tobytes()
    png = io.BytesIO()
    Image.fromarray(array).save(png, "PNG")
    return png.getvalue()


def convert(database: Path, folder: Path) -> None:
    import lmdb

    partial = folder / f"{database.stem}.partial"
    with (
        lmdb.open(str(database), subdir=database.is_dir(), readonly=True, lock=False) as opened,
        opened.begin() as records,
        tarfile.open(partial, "w") as shard,
    ):
        for number, key in enumerate(load(records.get(b"__keys__"))):
            image, label = load(records.get(key))
            label = int(label.item() if hasattr(label, "item") else label)
            for suffix, content in (("jpg", encoded(image)), ("cls", b"%d" % label)):
                header = tarfile.TarInfo(f"{number:08}.{suffix}")
                header.size = len(content)
                shard.addfile(header, io.BytesIO(content))
    # Prep knows ImageNet's LMDBs by their last label, and its shards by their names.
    name = f"{'imagenet-' if label == 999 else ''}{database.stem}.tar"
    print(f"Wrote {partial.replace(folder / name)}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    *databases, out = map(Path, sys.argv[1:])
    out.mkdir(parents=True, exist_ok=True)
    for each in databases:
        convert(each, out)
