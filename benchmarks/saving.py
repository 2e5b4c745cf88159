"""What a checkpoint costs the training thread, beside a copy for each tensor and `safetensors.torch.save`.

Usage: python -m benchmarks.saving [--rounds N]
The state is ResNet-50's with momentum and an average, on the GPU if there is one.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import safetensors.torch
import torch
import torchvision

from fastimagenet.distributed.world import World
from fastimagenet.models.weight_files import Description, Position
from fastimagenet.training.checkpoint import Checkpointer
from fastimagenet.utils.files import write_atomically

STALL_SECONDS = 0.001  # a turn of the busy loop takes microseconds
COLUMNS = {
    "save_ms": "in `save()`",
    "copying_ms": "GPU still copying",
    "longest_stall_ms": "longest stall",
    "stalled_ms": "all of these and every stall",
    "written_ms": "until written",
}


def training_state(device: torch.device) -> dict[str, torch.Tensor]:
    """Lay the tensors out as a run does: channels_last views of flat blocks, and the network's own buffers."""
    network = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    parameters, buffers = dict(network.named_parameters()), dict(network.named_buffers())
    moments = {name: buffer for name, buffer in buffers.items() if buffer.is_floating_point()}
    state = {f"model.{name}": buffer for name, buffer in buffers.items()}
    for part, tensors in {"model": parameters, "optimizer": parameters, "ema": parameters | moments}.items():
        *offsets, length = itertools.accumulate((tensor.numel() for tensor in tensors.values()), initial=0)
        flat = torch.randn(length, device=device)
        for (name, tensor), offset in zip(tensors.items(), offsets, strict=True):
            state[f"{part}.{name}"] = flat.as_strided(tensor.shape, tensor.stride(), offset)
    return state


def save_with_library(state: dict[str, torch.Tensor], path: Path, thread: ThreadPoolExecutor) -> Callable[[], None]:
    on_gpu = any(tensor.is_cuda for tensor in state.values())
    copies = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=on_gpu).copy_(tensor, non_blocking=True)
        for name, tensor in state.items()
    }
    copied = torch.cuda.current_stream().record_event() if on_gpu else None

    def write() -> None:
        if copied:
            copied.synchronize()
        write_atomically(path, safetensors.torch.save(copies))

    return thread.submit(write).result


def time_one(save: Callable[[], Callable[[], None]], device: torch.device) -> dict[str, float]:
    """Call `save`, then launch small operations until the function that it returned says that the file is written."""
    counter = torch.zeros(1, device=device).add_(1)
    with ThreadPoolExecutor(1) as watcher:
        watcher.submit(torch.get_device_module(device).synchronize).result()
        started = time.perf_counter()
        wait = save()
        saved = time.perf_counter()
        torch.get_device_module(device).synchronize()
        copied = last = time.perf_counter()
        written, stalls, done = watcher.submit(wait), [], False
        while not done:
            done = written.done()  # read first, so that a stall at the very end is counted
            counter.add_(1)
            before, last = last, time.perf_counter()
            if last - before > STALL_SECONDS:
                stalls.append(last - before)
        written.result()
    seconds = saved - started, copied - saved, max(stalls, default=0), copied - started + sum(stalls), last - started
    return {column: 1000 * each for column, each in zip(COLUMNS, seconds, strict=True)}


def measure(rounds: int = 3) -> dict:
    """Return the state's size, and the median of each of `COLUMNS` under "library" and under "ours"."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    state, steps = training_state(device), itertools.count()
    description = Description(arch="resnet50", classes=[], val_size=224, val_source="full", rect_val=False)
    with ExitStack() as held:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory()))
        thread = held.enter_context(ThreadPoolExecutor(1))
        writer = held.enter_context(Checkpointer(scratch, World(device)))

        def library() -> Callable[[], None]:
            return save_with_library(state, scratch / "library.safetensors", thread)

        def ours() -> Callable[[], None]:
            writer.save(description, Position(step=next(steps)), state)
            return writer.wait

        library()()  # so that neither is timed while it first pins memory
        writer.reserve(state)
        timed = [{"library": time_one(library, device), "ours": time_one(ours, device)} for _ in range(rounds)]
    megabytes = sum(tensor.nbytes for tensor in state.values()) / 1e6
    return {"device": device.type, "tensors": len(state), "megabytes": megabytes} | {
        way: {column: statistics.median(each[way][column] for each in timed) for column in COLUMNS} for way in timed[0]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    figures = measure(arguments.rounds)
    if arguments.json:
        arguments.json.write_text(json.dumps(figures))
    print(f"\nSaving {figures['megabytes']:.0f} MB in {figures['tensors']} tensors from {figures['device']}, in ms\n")
    print(f"| | {' | '.join(COLUMNS.values())} |\n|{'---|' * (len(COLUMNS) + 1)}")
    for way in ("library", "ours"):
        print(f"| {way} | {' | '.join(f'{each:,.0f}' for each in figures[way].values())} |")


if __name__ == "__main__":
    main()
