"""Prep against a Pillow script that makes each size in its own pass, on the same cores; then blocks against JPEG.

Usage: python -m benchmarks.prep PHOTOGRAPHS [--images N] [--rounds N]
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.harness import compare, link_photographs, print_comparison
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.codecs import DEFAULT_QUALITY
from fastimagenet.data.store.decoding import stored_shape
from fastimagenet.data.store.pack import pack
from fastimagenet.utils.limits import available_cpus

SIZES = (128, 160, 224)


def resize_one(path: Path, target: Path, size: int) -> None:
    image = Image.open(path).convert("RGB")
    height, width = stored_shape(image.height, image.width, size)
    target.parent.mkdir(parents=True, exist_ok=True)
    image.resize((width, height), Image.Resampling.BILINEAR).save(target, "JPEG", quality=DEFAULT_QUALITY)


def pillow_script(source: Path, out: Path, sizes: tuple[int, ...] = SIZES) -> None:
    paths = sorted(source.glob("*/*/*"))
    with multiprocessing.get_context("fork").Pool(available_cpus()) as pool:
        for size in sizes:
            pool.starmap(resize_one, [(path, out / str(size) / path.relative_to(source), size) for path in paths], 32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder or tar of unresized JPEGs")
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, out = link_photographs(arguments.photographs, Path(scratch), arguments.images), Path(scratch) / "out"

        def rate(job) -> float:
            shutil.rmtree(out, ignore_errors=True)
            started = time.perf_counter()
            job()
            return arguments.images / (time.perf_counter() - started)

        contenders = {
            "Pillow, a pass for each size": lambda: rate(lambda: pillow_script(source, out)),
            "fastimagenet": lambda: rate(lambda: pack(open_source(source), out, {"train": SIZES})),
        }
        print_comparison(f"Prep of {arguments.images} images to {SIZES}", compare(contenders, arguments.rounds))

        def prep(sizes: tuple[int, ...], encoding: str) -> float:
            return rate(lambda: pack(open_source(source), out, {"train": sizes}, encoding=encoding))

        for sizes in ((160,), (352,), SIZES):
            contenders = {encoding: partial(prep, sizes, encoding) for encoding in ("jpeg", "blocks")}
            print_comparison(f"Each encoding at {sizes}", compare(contenders, arguments.rounds))


if __name__ == "__main__":
    main()
