"""The step on a CPU in fp32, beside a plain PyTorch loop.

Usage: python -m benchmarks.cpu_step [PHOTOGRAPHS] [--rounds N]
Our step reads its batches from a store, and the plain loop is handed one ready batch for free. Each has a process of
its own, since ours sets up the allocator, and they take short turns.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.harness import compare, print_comparison
from benchmarks.step import PlainLoop, ours, source_images, step_for
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack
from fastimagenet.data.store.reader import Store
from fastimagenet.distributed.world import World
from fastimagenet.recipe import load_recipe
from fastimagenet.training.cpu_tuning import keeping_freed_memory

NETWORKS = ("resnet18", "benchmarks.accuracy.network:small_resnet")
PLAIN, PLAIN_WITH_ALLOCATOR, OURS = "plain PyTorch loop", "the same with our allocator settings", "fastimagenet"
TURN_SECONDS = 0.5


def serve(name: str, arch: str, data: Path, pipe: Connection) -> None:
    """Take a turn whenever asked, and answer with its images a second."""
    recipe, world = load_recipe("imagenette-cpu", ["ranks=1", f"arch={arch}"]), World(torch.device("cpu"))
    allocator = nullcontext() if name == PLAIN else keeping_freed_memory(world.device)
    contender = partial(ours, step_for(recipe, world), Store(data)) if name == OURS else PlainLoop(recipe, world)
    with allocator, contender(phase := recipe.phases[-1]) as (step, _):
        while pipe.recv():
            step()  # refills the caches
            steps, started = 0, time.perf_counter()
            while (seconds := time.perf_counter() - started) < TURN_SECONDS:
                step()
                steps += 1
            time.sleep(0.05)  # until the loader's and OpenMP's threads are idle
            pipe.send(steps * phase.batch / seconds)


def take_turn(pipe: Connection) -> float:
    pipe.send(True)
    return pipe.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, nargs="?", help="a folder or tar of unresized JPEGs")
    parser.add_argument("--rounds", type=int, default=40)
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch:
        source = open_source(source_images(arguments.photographs, Path(scratch), 400))
        data = pack(source, Path(scratch) / "data", {"train": [96]}, encoding="blocks").root
        for arch in NETWORKS:
            with ExitStack() as running:
                turns = {}
                for name in (PLAIN, PLAIN_WITH_ALLOCATOR, OURS):
                    pipe, theirs = context.Pipe()
                    context.Process(target=serve, args=(name, arch, data, theirs)).start()
                    theirs.close()
                    running.callback(pipe.send, False)
                    turns[name] = partial(take_turn, pipe)
                compare(turns, 3)
                rates = compare(turns, arguments.rounds)
            print_comparison(f"Training {arch} at 64 pixels, batch 32", rates)
            ratios = [own / plain for own, plain in zip(rates[OURS], rates[PLAIN], strict=True)]
            quartiles = ", ".join(f"{each:.2f}" for each in statistics.quantiles(ratios))
            print(f"\nThe quartiles of our ratio within a round: {quartiles}")


if __name__ == "__main__":
    main()
