"""Predict's speed as a ratio to the network's own on ready tensors, and its peak memory at two numbers of pictures.

Usage: python -m benchmarks.predict PHOTOGRAPHS
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import compare, link_photographs
from fastimagenet import load_model
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack
from fastimagenet.distributed.gpus import claim_device
from fastimagenet.inference.predict import Labelling
from fastimagenet.models.build import build_model
from fastimagenet.models.layers import DTYPES, cast_network
from fastimagenet.models.weight_files import Description, write_tensors
from fastimagenet.utils.console import show_messages
from fastimagenet.utils.limits import available_cpus

CLASSES = 1000
# The child reads its own peak, since the one that wait4 gives starts from its parent's.
WITH_PEAK = (
    "import atexit, sys; from fastimagenet.cli.app import main; "
    "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); main()"
)


def untrained_weights(path: Path, arch: str, size: int) -> Path:
    classes = [f"class{number}" for number in range(CLASSES)]
    description = Description(arch=arch, classes=classes, val_size=size, val_source="full", rect_val=False)
    write_tensors(path, build_model(arch, CLASSES, size).state_dict(), description)
    return path


def print_speeds(scratch: Path, arguments: argparse.Namespace) -> None:
    batch, size, dtype = arguments.batch, arguments.size, DTYPES[arguments.precision]
    count, device = arguments.batches * batch, claim_device(arguments.device)
    folders = link_photographs(arguments.photographs, scratch, count)
    store = pack(open_source(folders), scratch / "data", {"train": ["full"]}).root
    weights = untrained_weights(scratch / "weights.safetensors", arguments.arch, size)
    network = cast_network(load_model(weights), device, dtype)
    ready = torch.randn(batch, size, size, 3, device=device, dtype=dtype).permute(0, 3, 1, 2)

    @torch.no_grad()
    def alone() -> float:
        started = time.perf_counter()
        for _ in range(arguments.batches):
            logits = network(ready)
        logits.cpu()
        return count / (time.perf_counter() - started)

    def predicting(pictures: Path) -> float:
        """From the first read to the last answer, without loading the weights."""
        labelling = Labelling(pictures, weights, batch=batch, precision=arguments.precision, device=arguments.device)
        started = time.perf_counter()
        return sum(not each.error for each in labelling) / (time.perf_counter() - started)

    contenders = {
        "the network alone": alone,
        "predict, from files": partial(predicting, folders),
        "predict, from a store": partial(predicting, store),
    }
    alone()  # warms up
    rates = compare(contenders, arguments.rounds)
    where = f"{torch.cuda.get_device_name(device)} and " if device.type == "cuda" else ""
    print(f"\n{arguments.arch} at {size} in {arguments.precision}, on {where}{available_cpus()} cores\n")
    print("| | images/s | ratio within a round | lowest to highest |\n|---|---|---|---|")
    for name, each in rates.items():
        ratios = [rate / own for rate, own in zip(each, rates["the network alone"], strict=True)]
        figures = f"{statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {statistics.median(each):,.1f} | {figures} |", flush=True)


def peak_megabytes(scratch: Path, photographs: Path, count: int) -> float:
    """Of the whole command, with a small network that makes 8 kB of logits and features a picture."""
    folders = link_photographs(photographs, scratch, count)
    weights = untrained_weights(scratch / "weights.safetensors", "shufflenet_v2_x0_5", 32)
    files = [f"--{key}={scratch / key}.npz" for key in ("logits", "features")]
    command = [sys.executable, "-c", WITH_PEAK, "predict", str(folders), f"--weights={weights}", "--json", *files]
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return int(done.stderr.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, help="a folder or tar of unresized JPEGs")
    parser.add_argument("--arch", default="resnet50")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--batches", type=int, default=8, help="in each turn; a GPU needs a hundred or more")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", choices=list(DTYPES), default="fp32")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--counts", type=int, nargs=2, default=[2000, 20000], help="of pictures, for the memory")
    arguments = parser.parse_args()
    show_messages(False)
    with tempfile.TemporaryDirectory() as scratch:
        print_speeds(Path(scratch), arguments)
    print("\n| pictures | peak memory, MB |\n|---|---|")
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| {count:,} | {peak_megabytes(Path(scratch), arguments.photographs, count):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
