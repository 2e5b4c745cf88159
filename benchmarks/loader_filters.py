"""The CPU kernel's two filters on one thread, beside the bilinear filter of another commit.

Usage: python -m benchmarks.loader_filters PHOTOGRAPHS [--against COMMIT]

It counts the thread's processor time in many short turns, so it also works on a busy machine.
"""

import argparse
import importlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np

from benchmarks.harness import link_photographs
from benchmarks.loader import CASES
from fastimagenet.data.loader.plans import Plan, TrainingPlanner
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.pixels import crops as our_kernels
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack

IMAGES = 200


def kernels_of(commit: str, scratch: Path) -> ModuleType:
    """Import that commit's crop kernels, from a package of another name."""
    command = ["git", "-C", str(Path(__file__).parents[1]), "archive", f"{commit}:fastimagenet"]
    (package := scratch / "earlier").mkdir()
    subprocess.run(["tar", "-xC", package], input=subprocess.check_output(command), check=True)
    for path in package.rglob("*.py"):
        path.write_text(path.read_text().replace("fastimagenet", package.name))
    (package / "__init__.py").write_text("")
    sys.path.append(str(scratch))
    return importlib.import_module(f"{package.name}.data.pixels.crops")


def renderer(kernels: ModuleType, plan: Plan, out: np.ndarray, bicubic: bool = False) -> Callable[[], int]:
    crops = np.zeros(len(plan), kernels.CROP)
    for name in kernels.CROP.names:
        crops[name] = bicubic if name == "bicubic" else plan.crops[name]
    return partial(kernels.render_crops, plan.images.column.data, plan.records, plan.images.layout, crops, None, out)


def seconds_of(contenders: list[Callable[[], int]], rounds: int) -> np.ndarray:
    """Return a row for each contender. They take turns in a random order, after one round that is not counted."""
    seconds, chance = np.empty((len(contenders), rounds + 1)), np.random.default_rng(0)
    for turn in range(rounds + 1):
        for number in chance.permutation(len(contenders)):
            started = time.thread_time()
            if contenders[number]() >= 0:
                raise SystemExit("An image did not decode.")
            seconds[number, turn] = time.thread_time() - started
    return seconds[:, 1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder or tar of unresized JPEGs")
    parser.add_argument("--against", default="HEAD", metavar="COMMIT")
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, lines = Path(folder), []
        earlier = kernels_of(arguments.against, scratch)
        photographs = open_source(link_photographs(arguments.photographs, scratch, IMAGES))
        for encoding in ("jpeg", "blocks", "raw"):
            store = pack(photographs, scratch / encoding, {"train": list(CASES)}, encoding=encoding)
            for source, size in CASES.items():
                plan = TrainingPlanner(StoredImages(store, "train", source), size, 0.08, seed=0).plan(0, 0, IMAGES)
                outs = np.empty((3, IMAGES, size, 3 * size), np.uint8)
                contenders = [renderer(our_kernels, plan, outs[each], bicubic=bool(each)) for each in (0, 1)]
                bilinear, bicubic, before = seconds_of(
                    [*contenders, renderer(earlier, plan, outs[2])], arguments.rounds
                )
                lines.append(
                    f"| {encoding}, {source} -> {size} | {IMAGES / np.median(bilinear):,.0f} "
                    f"| {np.median(bilinear / bicubic):.2f} | {np.median(before / bilinear):.2f} "
                    f"| {np.count_nonzero(outs[0] != outs[2])} |"
                )
    titles = f"bilinear, images/s | bicubic's rate to that | bilinear's to {arguments.against}'s | values that differ"
    print(f"\n| | {titles} |", "|---|---|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
