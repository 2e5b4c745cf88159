"""The bytes and operations of a recipe's step on each set of kernels, and the least time that an H100 could take.

Usage: python -m benchmarks.traffic [RECIPE ...] [--sizes 96 128 224] [--by-kernel] [--json FILE]
These are counts, and no speed. Without a GPU they come from the null GPU. On a real one, each kernel is also timed.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import torch

from benchmarks.harness import null_gpu, require_some_gpu
from benchmarks.kernel_counts import Launch, counting_launches
from benchmarks.step import step_for
from fastimagenet.cli.output import reporting_failures
from fastimagenet.distributed.world import World, join_world
from fastimagenet.options import Kernels
from fastimagenet.recipe import load_recipe
from fastimagenet.training.data import shards_of
from fastimagenet.training.kernels.resnet import can_fuse
from fastimagenet.training.step.paths import StepPath
from fastimagenet.training.step.step import Step


def count_step(step: Step, batch: int, size: int) -> dict:
    """Return the totals of one step, and under "kernels" those of each kind of kernel, the most bytes first."""
    shards, images, kept = shards_of(0, 1, 1, batch), step.noise(batch, (size, size)), {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):  # this also warms up
        step(0, 0.0, shards, lambda: images, dry_run=True)
    for tensor in (*step.network.parameters(), *step.network.buffers()):
        kept.pop(tensor.untyped_storage().data_ptr(), None)
    with counting_launches() as launches:
        step(0, 0.0, shards, lambda: images, dry_run=True)
    names = {each.name for each in launches}
    by_name = [{"name": name} | _totals([each for each in launches if each.name == name]) for name in names]
    by_name.sort(key=lambda each: each["bytes"], reverse=True)
    return _totals(launches) | {"kept_bytes": sum(kept.values()), "kernels": by_name}


def count_recipe(name: str, keys: Sequence[str], world: World, batch: int, sizes: Sequence[int]) -> list[dict]:
    step, rows = step_for(load_recipe(name, ["ranks=1", *keys]), world), []
    for size in sizes:
        for kernels in reversed(get_args(Kernels)) if can_fuse(step.network) else ["torch"]:
            step.use(StepPath(kernels))
            rows.append({"recipe": name, "size": size, "path": kernels} | count_step(step, batch, size))
    return rows


def _totals(launches: Sequence[Launch]) -> dict:
    seconds = sum(each.seconds() for each in launches)  # the null GPU runs that code too, to no effect
    return {
        "launches": len(launches),
        "bytes": sum(each.nbytes for each in launches),
        "operations": sum(each.operations for each in launches),
        "h100_floor_seconds": sum(each.h100_floor for each in launches),
        "seconds": None if null_gpu.is_loaded() else seconds,
    }


def _cells(totals: dict) -> str:
    measured = "not measured" if totals["seconds"] is None else f"{1000 * totals['seconds']:.2f}"
    counts = f"{totals['launches']} | {totals['bytes'] / 1e9:.2f} | {totals['operations'] / 1e9:,.0f}"
    return f"{counts} | {1000 * totals['h100_floor_seconds']:.2f} | {measured}"


def print_rows(rows: Sequence[dict], batch: int, by_kernel: bool) -> None:
    columns = "calls | GB moved | GFLOP | H100's floor, ms | measured, ms"
    for row in rows if by_kernel else ():
        print(f"\n{row['recipe']} at {row['size']} pixels, on the {row['path']} kernels\n\n| kernel | {columns} |")
        print("|---" * 6 + "|", *(f"| {each['name']} | {_cells(each)} |" for each in row["kernels"]), sep="\n")
    print(f"\nA count for a step of {batch} images. Only the column `measured` is a GPU's speed.\n")
    print(f"| recipe | pixels | kernels | {columns} | GB kept |", "|---" * 9 + "|", sep="\n")
    for row in rows:
        print(f"| `{row['recipe']}` | {row['size']} | {row['path']} | {_cells(row)} | {row['kept_bytes'] / 1e9:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=["dawn-1-machine", "fast-resnet50"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[96, 128, 224])
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--by-kernel", action="store_true", help="also print a table for each row")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the recipe")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments, rows = parser.parse_args(), []
    if arguments.batch < 2 or min(arguments.sizes) < 32:
        parser.error("give a batch of 2 or more, and sizes of 32 or more")
    require_some_gpu()
    with join_world("cuda") as world:
        for name in arguments.recipes:
            rows += count_recipe(name, arguments.set, world, arguments.batch, arguments.sizes)
            if arguments.json:
                arguments.json.write_text(json.dumps(rows))
    print_rows(rows, arguments.batch, arguments.by_kernel)


if __name__ == "__main__":
    with reporting_failures(owns_process=False):
        main()
