"""A recipe's own step at each of its sizes, on each path, beside a plain PyTorch loop.

Usage: python -m benchmarks.step [PHOTOGRAPHS] [--json FILE]
On a GPU this is fast-resnet50 as one rank under NCCL. A CPU gets ResNet-18 in fp32 on small images.
Our paths read their batches from a store. The plain loop is handed one ready batch for free.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision

from benchmarks.harness import link_photographs, print_comparison
from fastimagenet.loading.normalise import Normalisation
from fastimagenet.loading.plans import StoredImages
from fastimagenet.loading.prefetch import Prefetcher
from fastimagenet.loading.renderers.choice import make_renderer
from fastimagenet.schedule import Phase, Recipe, load_recipe
from fastimagenet.sources import open_source
from fastimagenet.sources.synthetic import draw_image_set
from fastimagenet.store.pack import pack
from fastimagenet.store.reader import Store
from fastimagenet.training.data import training_planner
from fastimagenet.training.models.blurpool import add_blurpool
from fastimagenet.training.models.for_run import model_for_run
from fastimagenet.training.options import Options
from fastimagenet.training.run import build_step
from fastimagenet.training.shards import shards_of
from fastimagenet.training.step.step import pass_kinds
from fastimagenet.training.timing import PassTimer
from fastimagenet.training.world import World, join_world

ON_GPU = torch.cuda.is_available()
STEPS, WARM_UP_STEPS, RATE = (20, 8, 1e-3) if ON_GPU else (4, 1, 0.01)
PLAIN_LOOP = "plain PyTorch loop"
# Whether each path is captured, and whether it is compiled.
PATHS = {"plain path": (False, False)} | (
    {"captured": (True, False), "captured and compiled": (True, True)} if ON_GPU else {"compiled": (False, True)}
)


def recipe_to_time() -> Recipe:
    if ON_GPU:
        return load_recipe("fast-resnet50", ["ranks=1"])
    recipe = load_recipe("imagenette-cpu", ["ranks=1"])
    return recipe.model_copy(update={"phases": recipe.phases[-1:]})


def plain_loop(recipe: Recipe, phase: Phase, device: torch.device, blurred: bool) -> Callable[[], None]:
    """A step of torchvision's network with SGD: eager, channels_last, and on a GPU under fp16 autocast."""
    model = torchvision.models.get_model(recipe.arch)
    if blurred:
        add_blurpool(model, recipe.blurpool)
    model.to(device, memory_format=torch.channels_last)
    sgd = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(enabled=ON_GPU, init_scale=128)
    images = torch.randn(phase.batch, phase.size, phase.size, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(1000, (phase.batch,), device=device)

    def step() -> None:
        sgd.zero_grad()
        with torch.autocast(device.type, torch.float16, enabled=ON_GPU):
            loss = F.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(sgd)
        scaler.update()

    return step


class Ours:
    """The step as a run takes it, fed by the loader."""

    def __init__(self, recipe: Recipe, phase: Phase, world: World, data: Path, held: ExitStack) -> None:
        network, _ = model_for_run(recipe, [str(number) for number in range(1000)], 0, world)
        self.step = build_step(network, recipe, 1000, world, Options(), 0)
        held.callback(self.step.release_graphs)
        self._phase, self._shards = phase, shards_of(0, 1, 1, phase.batch)
        images = StoredImages(Store(data), "train", phase.source)
        renderer, planner = (
            make_renderer("auto", world.device, None, [images]),
            training_planner(images, recipe, phase, 0),
        )
        prefetcher = held.enter_context(Prefetcher(renderer, Normalisation(self.step.dtype)))
        prefetcher.follow(planner.plan(0, start, phase.batch) for start in itertools.count(0, phase.batch))
        self.timer, self._numbers = PassTimer(prefetcher.take, self.step), itertools.count()

    def __call__(self) -> None:
        self.step(next(self._numbers), RATE, self._shards, self.timer.take)

    def take_path(self, captured: bool, compiled: bool) -> None:
        self.step.release_graphs()
        self.step.forward.compiled_shapes = {(self._phase.batch, self._phase.size)} if compiled else set()
        self()
        if captured:
            self.step.capture(pass_kinds(self._shards, self._phase.size))


def seconds_for(steps: int, step: Callable[[], None], world: World) -> tuple[float, float]:
    """Until the host has launched `steps` steps, and until the device has done them."""
    world.synchronize()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    launched = time.perf_counter() - started
    world.synchronize()
    return launched, time.perf_counter() - started


def join_alone() -> None:
    """Make this process a world of one, so that a GPU's step goes through DDP and NCCL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)


def time_phase(recipe: Recipe, phase: Phase, data: Path, rounds: int, turn, together) -> dict:
    """Runs in a process for each size. They compile side by side, and take a `turn` for all that is timed."""
    if ON_GPU:
        join_alone()
    with join_world() as world, ExitStack() as held:
        loops = {PLAIN_LOOP: plain_loop(recipe, phase, world.device, blurred=False)}
        if recipe.blurpool:
            loops["the same loop with blurpool"] = plain_loop(recipe, phase, world.device, blurred=True)
        ours = Ours(recipe, phase, world, data, held)
        with turn:  # cuDNN chooses its kernels by timing them
            for step in (*loops.values(), ours):
                seconds_for(2, step, world)
            torch.cuda.empty_cache()
        compile_seconds = seconds_for(1, lambda: ours.take_path(captured=False, compiled=True), world)[1]
        torch.cuda.empty_cache()
        together.wait()
        figures: dict = {name: {"images_per_second": [], "host_ms": [], "waiting": []} for name in (*loops, *PATHS)}
        with turn:
            for _, (name, own) in itertools.product(range(rounds), figures.items()):
                if name in PATHS:
                    ours.take_path(*PATHS[name])
                step = loops.get(name, ours)
                seconds_for(WARM_UP_STEPS, step, world)  # which also uses up the batches that were ready
                ours.timer.waiting.lap()
                seconds = seconds_for(STEPS, step, world)[1]
                own["images_per_second"].append(STEPS * phase.batch / seconds)
                own["waiting"].append(ours.timer.waiting.lap() / seconds)
                own["host_ms"] += [1000 * seconds_for(1, step, world)[0] for _ in range(3 * ON_GPU)]
                ours.step.release_graphs()
            torch.cuda.empty_cache()
        skipped = int(ours.step.scale.skipped)
    return {
        "size": phase.size,
        "batch": phase.batch,
        "compile_seconds": compile_seconds,
        "skipped": skipped,
        "paths": figures,
    }


def print_figures(recipe: Recipe, timed: dict) -> None:
    title = f"Training {recipe.arch} at {timed['size']} pixels, batch {timed['batch']}"
    print_comparison(title, {name: each["images_per_second"] for name, each in timed["paths"].items()})
    print(f"\nCompiling took {timed['compile_seconds']:.0f} s, beside the other sizes.")
    for name in PATHS:
        own = timed["paths"][name]
        host = f", and the host took {statistics.median(own['host_ms']):.2f} ms a step" if own["host_ms"] else ""
        print(f"{name}: waited for data {statistics.median(own['waiting']):.1%} of the time{host}")


def source_images(photographs: Path | None, scratch: Path, count: int) -> Path:
    if photographs is None or not photographs.exists():
        print("No photographs were given. Drawn images decode faster, so the waits below are too low.")
        draw_image_set(photographs := scratch / "drawn", train_per_class=20, val_per_class=0, short_side=375)
    return link_photographs(photographs, scratch, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, nargs="?", help="a folder or tar of unresized JPEGs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments, recipe, spawn = parser.parse_args(), recipe_to_time(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, spawn.Manager() as manager:
        source = source_images(arguments.photographs, Path(scratch), 2000 if ON_GPU else 400)
        data = pack(open_source(source), Path(scratch) / "data", {"train": list(recipe.stored_sizes()["train"])}).root
        turn, together = manager.Lock(), manager.Barrier(len(recipe.phases))
        with ProcessPoolExecutor(len(recipe.phases), spawn) as pool:
            timings = [
                pool.submit(time_phase, recipe, phase, data, arguments.rounds, turn, together)
                for phase in recipe.phases
            ]
            for timing in timings:
                timing.add_done_callback(lambda done: done.exception() and together.abort())
            results = [timing.result() for timing in timings]
    for timed in results:
        print_figures(recipe, timed)
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
