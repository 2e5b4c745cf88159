"""Loading a store that is larger than memory: under a cgroup's memory cap, from a cold page cache. Needs root.

Usage: python -m benchmarks.cold_cache PHOTOGRAPHS [--cap-mb N]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import compare, control_group, link_photographs, print_comparison
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack

SOURCE, SIZE, BATCH, SECONDS = 352, 224, 128, 6


def measure(data: str, mode: str, join: str) -> None:
    """In a process of its own. It joins the cgroup after its imports, so the cap is on buffers and page cache."""
    from fastimagenet import Loader

    with Loader(data, size=SIZE, source=SOURCE, batch=2, read_ahead=True) as compiled:
        next(iter(compiled))
    del compiled
    if mode != "cached":
        with (Path(data) / "train" / f"{SOURCE}.data").open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        Path(join).write_text(str(os.getpid()))
    else:
        with (Path(data) / "train" / f"{SOURCE}.data").open("rb") as file:
            while file.read(1 << 24):
                pass
    loader = Loader(
        data, size=SIZE, source=SOURCE, batch=BATCH, normalize=False, read_ahead=False if mode == "off" else None
    )
    started, images = time.perf_counter(), 0
    while time.perf_counter() - started < SECONDS:
        for _, labels in loader:
            images += len(labels)
            if time.perf_counter() - started >= SECONDS:
                break
    print(images / (time.perf_counter() - started), flush=True)
    os._exit(0)  # without waiting for batches that nobody will take


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder or tar of unresized JPEGs")
    parser.add_argument("--images", type=int, default=16_000)
    parser.add_argument("--cap-mb", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", help="a folder on the disk to measure")
    arguments = parser.parse_args()
    cap = str(arguments.cap_mb * 10**6)
    capped = control_group("memory", ("memory.limit_in_bytes", cap), ("memory.max", cap))
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch, capped as join:
        source = link_photographs(arguments.photographs, Path(scratch), arguments.images)
        store = pack(open_source(source), Path(scratch) / "data", {"train": [SOURCE]})

        def contender(mode: str):
            program = "import sys; from benchmarks.cold_cache import measure; measure(*sys.argv[1:])"
            return lambda: float(subprocess.check_output([sys.executable, "-c", program, store.root, mode, join]))

        modes = {"capped and cold, no read-ahead": "off", "capped and cold": "auto", "in the page cache": "cached"}
        megabytes = len(store.column("train", SOURCE).data) // 10**6
        print_comparison(
            f"Loading {SOURCE} -> {SIZE} from {megabytes} MB, with a cap of {arguments.cap_mb} MB",
            compare({title: contender(mode) for title, mode in modes.items()}, arguments.rounds),
        )


if __name__ == "__main__":
    main()
