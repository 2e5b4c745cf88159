"""Prep from each form against prep from class folders: speed, and the peak memory of all its processes together.

Usage: python -m benchmarks.sources PHOTOGRAPHS [--images N] [--rounds N] [--forms tar,zip]
"""

import argparse
import importlib
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.forms import WRITERS, Item
from benchmarks.harness import link_photographs
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.decoding import decode, render_sizes
from fastimagenet.data.store.format import Codec
from fastimagenet.data.store.pack import pack
from fastimagenet.utils.limits import available_cpus

SIZES = (128, 160, 224)
BASELINE = "class folders"
VAL_EVERY = 25  # about ImageNet's share


def items_in(folders: Path) -> list[Item]:
    items = []
    for number, path in enumerate(sorted(folders.glob("train/*/*"))):
        wnid = f"n{int(path.parent.name.removeprefix('class')):08}"
        if number % VAL_EVERY:
            items.append(Item("train", wnid, f"{wnid}_{number}.JPEG", path))
        else:
            items.append(Item("val", wnid, f"ILSVRC2012_val_{number // VAL_EVERY + 1:08}.JPEG", path))
    return items


def prep(src: Path, out: Path) -> None:
    labels = src / "labels.csv"
    pack(open_source(src, labels if labels.exists() else None), out, {"train": SIZES, "val": SIZES})


def in_own_process(job, *arguments) -> tuple[float, int]:
    """Seconds, and the peak of the resident memory summed over the process and its workers."""
    process = multiprocessing.get_context("fork").Process(target=job, args=arguments)
    started, peak = time.perf_counter(), 0
    process.start()
    while process.is_alive():
        with suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            peak = max(peak, sum(each.memory_info().rss for each in (parent, *parent.children())))
        process.join(0.2)
    if process.exitcode:
        raise SystemExit(process.exitcode)
    return time.perf_counter() - started, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder or tar of unresized JPEGs")
    parser.add_argument("--images", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--forms", default=",".join(name for name in WRITERS if name != BASELINE))
    parser.add_argument("--keep", type=Path, help="write the forms here, and use those that are there already")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        items = items_in(link_photographs(arguments.photographs, Path(scratch), arguments.images))
        # Loading kernels and libraries is paid once, and would weigh in a run of seconds as it does in no real one.
        content = items[0].path.read_bytes()
        render_sizes(content, {SIZES[0]: Codec(quality=90)}, decode(content, "ignore"))
        for library in ("lmdb", "pyarrow.parquet"):
            importlib.import_module(library)
        home, out = (arguments.keep or Path(scratch)) / str(arguments.images), Path(scratch) / "out"
        forms = [BASELINE, *arguments.forms.split(",")]
        for form in forms:
            if not (link := home / f"{form}.src").exists():
                in_own_process(lambda form=form, link=link: link.symlink_to(WRITERS[form](items, home / form)))
        os.sync()
        runs: dict[str, list[tuple[float, int]]] = {form: [] for form in forms}
        for form in forms * arguments.rounds:  # they take turns, so that a slow minute slows them all
            runs[form].append(in_own_process(prep, (home / f"{form}.src").resolve(), out))
            shutil.rmtree(out)
    if arguments.rounds:
        print(f"\nPrep of {len(items):,} images to {SIZES}, on {available_cpus()} cores\n")
        print("| form | images/s | lowest to highest | ratio | peak MB |\n|---|---|---|---|---|")
        rates = {form: sorted(len(items) / seconds for seconds, _ in each) for form, each in runs.items()}
        for form, each in rates.items():
            median, peak = statistics.median(each), max(peak for _, peak in runs[form]) / 1e6
            ratio = median / statistics.median(rates[BASELINE])
            print(f"| {form} | {median:,.0f} | {each[0]:,.0f} to {each[-1]:,.0f} | {ratio:.2f} | {peak:,.0f} |")


if __name__ == "__main__":
    main()
