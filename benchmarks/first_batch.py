"""Time and private memory to the first batch of a store with as many (tiny) images as ImageNet.

Usage: python -m benchmarks.first_batch
"""

import io
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from fastimagenet.data.store import format as layout
from fastimagenet.recipe import IMAGENET_TRAIN_IMAGES

SIZE, BATCH = 16, 512
CASES = {
    "the whole store": dict,
    "100 classes": lambda: {"classes": [str(label) for label in range(0, 1000, 10)]},
    "a tenth of each class": lambda: {"fraction": 0.1},
    "balanced sampling": lambda: {"weights": "balanced"},
    "a weight for each image": lambda: {"weights": np.random.default_rng(0).random(IMAGENET_TRAIN_IMAGES)},
    "nine tenths, balanced": lambda: {"fraction": 0.9, "weights": "balanced"},
}


def write_store(root: Path, images: int = IMAGENET_TRAIN_IMAGES) -> Path:
    """One JPEG over and over, written directly since only reading is measured."""
    file = io.BytesIO()
    Image.effect_noise((SIZE, SIZE), 30).convert("RGB").save(file, "JPEG", optimize=True)
    jpeg, index = file.getvalue(), np.zeros(images, layout.INDEX_RECORD)
    index[:] = (0, len(jpeg), SIZE, SIZE, zlib.crc32(jpeg))
    index["offset"] = np.arange(images) * len(jpeg)
    return write_column(root, SIZE, layout.Codec(quality=75), jpeg * images, index)


def write_column(root: Path, size: int, codec: layout.Codec, data: bytes, index: np.ndarray) -> Path:
    """Write a store that has only these training images, in 1,000 classes."""
    images = len(index)
    # Mixed up, as from shards, which is the slower case for subsets and weights.
    labels = np.random.default_rng(0).permutation(np.arange(images) * 1000 // images).astype(layout.LABEL)
    (root / "train").mkdir(parents=True)
    data_path, index_path = layout.column_paths(root / "train", str(size))
    data_path.write_bytes(data)
    index.tofile(index_path)
    labels.tofile(root / "train" / layout.LABELS_NAME)
    column = layout.ColumnInfo(data_bytes=len(data), index_crc=zlib.crc32(index), codec=codec)
    split = layout.SplitInfo(images=images, fingerprint="", labels_crc=zlib.crc32(labels), columns={str(size): column})
    manifest = layout.Manifest(source="", classes=[str(label) for label in range(1000)], splits={"train": split})
    layout.write_document(root / layout.MANIFEST_NAME, manifest)
    return root


def measure(data: str, case: str) -> None:
    """In a fresh process. Prints the seconds after the imports, and the megabytes beyond torch's."""
    import torch  # noqa: F401

    def private_bytes() -> int:
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    with_torch = private_bytes()
    from fastimagenet import Loader

    options = CASES[case]()
    started = time.perf_counter()
    batches = iter(Loader(data, size=SIZE, batch=BATCH, **options))
    next(batches)
    seconds = time.perf_counter() - started
    for _ in range(100):
        next(batches)
    print(seconds, (private_bytes() - with_torch) / 10**6)


def first_batch(data: Path, case: str = "the whole store") -> tuple[float, float]:
    program = "import sys; from benchmarks.first_batch import measure; measure(*sys.argv[1:])"
    seconds, megabytes = map(float, subprocess.check_output([sys.executable, "-c", program, data, case]).split())
    return seconds, megabytes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        store = write_store(Path(scratch))
        print(f"\nThe first batch of {IMAGENET_TRAIN_IMAGES:,} images, at worst of three fresh processes\n")
        print("| | seconds after the imports | MB of private memory beyond torch |\n|---|---|---|")
        for case in CASES:
            seconds, megabytes = np.max([first_batch(store, case) for _ in range(3)], axis=0)
            print(f"| {case} | {seconds:.2f} | {megabytes:.0f} |", flush=True)
