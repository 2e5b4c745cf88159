"""What checking the images costs the loader: in its first pass over a store, and once every image has been checked.

Usage: python -m benchmarks.checksums PHOTOGRAPHS
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.harness import compare, link_photographs
from benchmarks.loader import CASES
from benchmarks.pipelines import BATCH, endless, images_per_second
from fastimagenet import Loader
from fastimagenet.data.loader import stored
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack
from fastimagenet.utils.limits import available_cpus


def always_new(check_items):
    """Have the workers' checks find that no image has been seen, and the check at delivery that all have."""

    def check(images, samples):
        images.checked[samples] = False
        check_items(images.column.data, images.column.index, samples, images.checked)

    def confirm(images, samples):
        images.column.file.is_whole(), images.column.file.last_written()
        check_items(images.column.data, images.column.index, samples, np.ones(len(images), bool))

    return {"check": check, "confirm": confirm}


def measure(data: Path, source: int, rounds: int, seconds: float) -> list[float]:
    """Return the unchecked rate, and the steady and first-pass rates as median ratios to it within a round."""
    modes = {
        "unchecked": dict.fromkeys(("check", "confirm"), lambda *_: None),
        "steady": {"check": stored.StoredImages.check},
        "first pass": always_new(stored.check_items),
    }
    with Loader(data, size=CASES[source], source=source, batch=BATCH) as loader:
        list(loader)
        batches = endless(loader)

        def rate(methods: dict) -> float:
            with mock.patch.multiple(stored.StoredImages, **methods):
                return images_per_second(batches, seconds)

        unchecked, *others = compare({name: partial(rate, each) for name, each in modes.items()}, rounds).values()
    return [statistics.median(unchecked), *(float(np.median(np.divide(each, unchecked))) for each in others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder or tar of unresized JPEGs")
    parser.add_argument("--images", type=int, default=3200)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.3, help="of each turn")
    arguments = parser.parse_args()
    print(f"\nChecking images, on {available_cpus()} cores\n")
    print("| store | unchecked, images/s | steady | first pass |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folders = link_photographs(arguments.photographs, Path(scratch), arguments.images)
        for encoding in ("jpeg", "blocks", "raw"):
            data = pack(open_source(folders), Path(scratch, encoding), {"train": list(CASES)}, encoding=encoding).root
            for source, size in CASES.items():
                rate, steady, first = measure(data, source, arguments.rounds, arguments.seconds)
                print(f"| {encoding}, {source} -> {size} | {rate:,.0f} | {steady:.2f} | {first:.2f} |", flush=True)


if __name__ == "__main__":
    main()
