"""The memory that a zip's index takes, with as many members, all empty, as Kaggle's ImageNet has.

Usage: python -m benchmarks.zip_index
"""

import resource
import tempfile
import time
import zipfile
from pathlib import Path

from benchmarks.sources import in_own_process
from fastimagenet.data.sources import imagenet
from fastimagenet.data.sources.detect import open_source

TEST_IMAGES, TRAIN_BOX_FILES = 100_000, 545_000


def write(path: Path) -> None:
    train = [f"train/n{n % 1000:08}/n{n % 1000:08}_{n // 1000}" for n in range(imagenet.IMAGES["train"])]
    val = [imagenet.validation_name(n + 1) for n in range(imagenet.IMAGES["val"])]
    with zipfile.ZipFile(path, "w") as archive:
        rows = "".join(f"{name},n{n % 1000:08} 1 2 3 4\n" for n, name in enumerate(val))
        archive.writestr("LOC_val_solution.csv", f"ImageId,PredictionString\n{rows}")
        val = [f"val/{name}" for name in val]
        names = [f"ILSVRC/Annotations/CLS-LOC/{name}.xml" for name in train[:TRAIN_BOX_FILES] + val]
        test = [f"test/ILSVRC2012_test_{n:08}" for n in range(TEST_IMAGES)]
        for name in names + [f"ILSVRC/Data/CLS-LOC/{name}.JPEG" for name in test + train + val]:
            archive.writestr(zipfile.ZipInfo(name), b"")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        in_own_process(write, path := Path(scratch) / "kaggle.zip")
        started = time.perf_counter()
        images = sum(split.images for split in open_source(path).survey().values())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        print(f"Listed {images:,} images in {time.perf_counter() - started:.0f} s, with a peak of {peak:,.0f} MB")


if __name__ == "__main__":
    main()
