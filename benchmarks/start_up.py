"""The host's time from the command to fast-resnet50's first step on the null GPU, with empty and with filled caches.

Usage: python -m benchmarks.start_up [PHOTOGRAPHS] [--beside CHECKOUT] [--rounds N]
The null GPU computes nothing, so this leaves out the GPU's own time, most of which is cuDNN trying its kernels.
With --beside, another checkout of this project takes turns with this one.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import join_alone, null_gpu_environment
from benchmarks.step import source_images
from fastimagenet import pack

# The part of the caches that each start lacks. A long prep fills numba's.
EMPTIED = {"cold": ".", "with numba's cache alone": "triton", "warm": "nothing"}
# `train`, whose checks are taken as passed, up to its first step.
COMMAND = """
import os, runpy, sys, null_gpu
from null_gpu.trusting import after_import
null_gpu.trust_fast_paths()
after_import("fastimagenet.training.trainer", lambda module: setattr(module.Trainer, "_train", lambda *_: os._exit(42)))
runpy.run_module("fastimagenet", run_name="__main__")
"""


def seconds_to_first_step(checkout: Path, data: Path, caches: Path) -> float:
    join_alone()
    environment = null_gpu_environment()
    environment |= {"NUMBA_CACHE_DIR": str(caches / "numba"), "TRITON_CACHE_DIR": str(caches / "triton")}
    environment["PYTHONPATH"] = os.pathsep.join([str(checkout), environment["PYTHONPATH"]])
    with tempfile.TemporaryDirectory() as run:
        words = ["train", str(data), "--schedule=fast-resnet50", "--rescale", f"--out={run}"]
        started = time.perf_counter()
        ended = subprocess.run(
            [sys.executable, "-c", COMMAND, *words], cwd=checkout, env=environment, capture_output=True, text=True
        )
        seconds = time.perf_counter() - started
    if ended.returncode != 42 or "as CUDA graphs of" not in ended.stderr:
        sys.exit(f"{checkout} did not start on its fast path:\n{ended.stderr}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, nargs="?", help="a folder or tar of unresized JPEGs")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    checkouts = [each.resolve() for each in (arguments.beside, Path(__file__).parents[1]) if each]
    times: dict[Path, dict[str, list[float]]] = {each: {name: [] for name in EMPTIED} for each in checkouts}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        source = source_images(arguments.photographs, scratch, 1000)
        pack(source, scratch / "data", recipes="fast-resnet50", val_fraction=0.5)
        for _ in range(arguments.rounds):
            for checkout, by_cache in times.items():
                for name, seconds in by_cache.items():
                    shutil.rmtree(scratch / "caches" / EMPTIED[name], ignore_errors=True)
                    seconds.append(seconds_to_first_step(checkout, scratch / "data", scratch / "caches"))
    print(f"| seconds to the first step | {' | '.join(EMPTIED)} |", "|---" * 4 + "|", sep="\n")
    for checkout, by_cache in times.items():
        cells = (f"{statistics.median(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in by_cache.values())
        print(f"| {checkout} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
