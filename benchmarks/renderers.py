"""Each `--loader` path by itself, delivering normalised batches to the GPU, or to the CPU where there is none.

Usage: python -m benchmarks.renderers [PHOTOGRAPHS]
"""

import argparse
import importlib.util
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import compare, null_gpu, print_comparison
from benchmarks.pipelines import WARM_UP_BATCHES, endless
from benchmarks.step import source_images
from fastimagenet import Loader
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack

ON_GPU = torch.cuda.is_available()
SOURCE, SIZE, BATCH, SECONDS = 160, 128, 512 if ON_GPU else 32, 0.7
PATHS = {"jpeg": ("cpu", "device", "dali"), "blocks": ("cpu", "device", "resident"), "raw": ("device", "resident")}


def images_per_second(data: Path, name: str) -> float:
    device, dtype = ("cuda", torch.float16) if ON_GPU else ("cpu", torch.float32)
    with Loader(data, size=SIZE, source=SOURCE, batch=BATCH, device=device, dtype=dtype, loader=name) as loader:
        batches, images = endless(loader), 0
        for _ in range(WARM_UP_BATCHES):
            next(batches)
        started = time.perf_counter()
        while time.perf_counter() - started < SECONDS:
            images += len(next(batches).labels)
            if ON_GPU:
                torch.cuda.current_stream().synchronize()
        return images / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, nargs="?", help="a folder or tar of unresized JPEGs")
    parser.add_argument("--images", type=int, default=4000 if ON_GPU else 400, help="in the store")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    has_dali = (
        importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali") and not null_gpu.is_loaded()
    )
    if not has_dali:
        print("DALI does not run here, so its path is left out.")
    with tempfile.TemporaryDirectory() as scratch:
        source = open_source(source_images(arguments.photographs, Path(scratch), arguments.images))
        stores = {each: pack(source, Path(scratch) / each, {"train": [SOURCE]}, encoding=each) for each in PATHS}
        contenders = {
            f"--loader {name}, {encoding}": partial(images_per_second, stores[encoding].root, name)
            for encoding, names in PATHS.items()
            for name in names
            if name != "dali" or has_dali
        }
        rates = compare(contenders, arguments.rounds)
    print_comparison(f"Loading {SOURCE} -> {SIZE} to the {'GPU' if ON_GPU else 'CPU'}", rates)
    if arguments.json:
        arguments.json.write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
