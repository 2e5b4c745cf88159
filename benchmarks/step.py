"""fast-resnet50's step on a GPU, on each path, beside a plain PyTorch loop.

Usage: python -m benchmarks.step [PHOTOGRAPHS] [--sizes 96 224] [--compile] [--json FILE]
It runs as one rank under NCCL. Our paths read their batches from a store, and the plain loop is handed one for free.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.harness import join_alone, link_photographs, print_comparison
from fastimagenet.data.loader.prefetch import Prefetcher, make_renderer
from fastimagenet.data.loader.renderer import PhaseGroup
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import Normalisation
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack
from fastimagenet.data.store.reader import Store
from fastimagenet.data.synthetic import draw_image_set
from fastimagenet.distributed.world import World, join_world
from fastimagenet.models.for_run import model_for_run
from fastimagenet.options import Kernels, Options
from fastimagenet.recipe import Phase, Recipe, load_recipe
from fastimagenet.training.context import RunContext
from fastimagenet.training.data import shards_of, training_planner
from fastimagenet.training.step.paths import StepPath, pass_kinds
from fastimagenet.training.step.step import Step
from fastimagenet.training.timing import PassTimer

STEPS, WARM_UP_STEPS, RATE = 12, 5, 1e-3
PLAIN_LOOP, COMPILED_LOOP, DEFAULT_PATH = "plain PyTorch loop", "the plain loop with torch.compile", "captured, folded"
# The plain loop's own network and optimizer, as the DAWNBench recipes have them.
STOCK = {"blurpool": False, "optimizer": "sgd", "precision": "fp16", "weight_decay": 1e-4, "ema": 0.0}
STOCK_PATH = "captured, folded, with SGD and no blurpool"
CLASSES = [str(number) for number in range(1000)]

# Sets itself up for a phase, and gives a function that takes a step and one that says how long it waited for data.
Contender = Callable[[Phase], AbstractContextManager[tuple[Callable[[], object], Callable[[], float]]]]


class PlainLoop:
    """The stock network with SGD: channels_last, and on a GPU under fp16 autocast."""

    def __init__(self, recipe: Recipe, world: World, blurred: bool = False, compiled: bool = False) -> None:
        self._model, *_ = model_for_run(recipe.replace(blurpool=blurred), CLASSES, 0, World(world.device))
        self._model.to(world.device, memory_format=torch.channels_last)
        self._forward = torch.compile(self._model, dynamic=False) if compiled else self._model
        self._sgd = torch.optim.SGD(self._model.parameters(), RATE, momentum=0.9, weight_decay=1e-4)
        self._device, self._on_gpu = world.device, world.device.type == "cuda"
        self._scaler = torch.amp.GradScaler(enabled=self._on_gpu, init_scale=128)

    @contextmanager
    def __call__(self, phase: Phase) -> Iterator[tuple]:
        images = torch.randn(phase.batch, phase.size, phase.size, 3, device=self._device).permute(0, 3, 1, 2)
        yield partial(self._step, images, torch.randint(1000, (phase.batch,), device=self._device)), lambda: 0.0

    def _step(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self._sgd.zero_grad()
        with torch.autocast(self._device.type, torch.float16, enabled=self._on_gpu):
            loss = F.cross_entropy(self._forward(images), labels)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._sgd)
        self._scaler.update()


def step_for(recipe: Recipe, world: World) -> Step:
    return RunContext(recipe, Options(), world, ExitStack(), store=None).step


@contextmanager
def ours(step: Step, store: Store, phase: Phase, captured: bool = False, kernels: Kernels = "torch") -> Iterator[tuple]:
    """The step as a run takes it, fed by the loader."""
    images, shards = StoredImages(store, "train", phase.source), shards_of(0, 1, 1, phase.batch)
    step.use(StepPath(kernels, captured=pass_kinds(shards, phase.size) if captured else ()))
    planner, numbers = training_planner(images, step.recipe, phase, 0), itertools.count()
    with Prefetcher(make_renderer("auto", step.world.device, None, [images]), Normalisation(step.dtype)) as prefetcher:
        prefetcher.prepare([PhaseGroup([images])])
        prefetcher.follow(planner.plan(0, start, phase.batch) for start in itertools.count(0, phase.batch))
        with PassTimer(step) as timer:
            yield lambda: step(next(numbers), RATE, shards, partial(timer.take, prefetcher.take)), timer.waiting.lap
    step.use(StepPath())


def contenders_for(recipe: Recipe, store: Store, world: World, compiles: bool) -> dict[str, Contender]:
    if compiles:  # it takes minutes, and so runs apart from the others
        return {PLAIN_LOOP: PlainLoop(recipe, world), COMPILED_LOOP: PlainLoop(recipe, world, compiled=True)}
    path, stock = (partial(ours, step_for(each, world), store) for each in (recipe, recipe.replace(**STOCK)))
    return {
        PLAIN_LOOP: PlainLoop(recipe, world),
        "the plain loop with blurpool": PlainLoop(recipe, world, blurred=True),
        "plain path": path,
        "captured": partial(path, captured=True),
        "captured, fused": partial(path, captured=True, kernels="fused"),
        DEFAULT_PATH: partial(path, captured=True, kernels="folded"),
        STOCK_PATH: partial(stock, captured=True, kernels="folded"),
    }


def seconds_for(steps: int, step: Callable[[], object], world: World) -> tuple[float, float]:
    """Until the host has launched `steps` steps, and until the device has done them."""
    world.synchronize()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    launched = time.perf_counter() - started
    world.synchronize()
    return launched, time.perf_counter() - started


def time_phase(contenders: dict[str, Contender], phase: Phase, world: World, rounds: int) -> dict:
    figures: dict = {name: {"images_per_second": [], "host_ms": [], "waiting": []} for name in contenders}
    for _, (name, own) in itertools.product(range(rounds), figures.items()):
        started = time.perf_counter()
        with contenders[name](phase) as (step, waited):
            seconds_for(WARM_UP_STEPS, step, world)  # which also uses up the batches that were ready
            own.setdefault("ready_seconds", time.perf_counter() - started)
            waited()
            seconds = seconds_for(STEPS, step, world)[1]
            own["images_per_second"].append(STEPS * phase.batch / seconds)
            own["waiting"].append(waited() / seconds)
            own["host_ms"] += [1000 * seconds_for(1, step, world)[0] for _ in range(2)]
    return {"size": phase.size, "batch": phase.batch, "paths": figures}


def print_figures(recipe: Recipe, timed: dict) -> None:
    title = f"Training {recipe.arch} at {timed['size']} pixels, batch {timed['batch']}"
    print_comparison(title, {name: each["images_per_second"] for name, each in timed["paths"].items()})
    for name, own in timed["paths"].items():
        host = f", {statistics.median(own['host_ms']):.2f} ms of the host's a step"
        waiting = f"waited for data {statistics.median(own['waiting']):.1%} of the time"
        print(f"{name}: ready in {own['ready_seconds']:.1f} s, {waiting}{host}", flush=True)


def source_images(photographs: Path | None, scratch: Path, count: int) -> Path:
    if photographs is None or not photographs.exists():
        print("No photographs were given. Drawn images decode faster, so the waits below are too low.")
        draw_image_set(photographs := scratch / "drawn", train_per_class=20, val_per_class=0, short_side=375)
    return link_photographs(photographs, scratch, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, nargs="?", help="a folder or tar of unresized JPEGs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sizes", type=int, nargs="+", default=[96, 128, 224, 288], choices=[96, 128, 224, 288])
    parser.add_argument("--images", type=int, default=2000, help="in the store")
    parser.add_argument("--compile", action="store_true", help="time the plain loop with torch.compile instead")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the recipe")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments, results = parser.parse_args(), []
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU. benchmarks.cpu_step times the step on a CPU.")
    recipe = load_recipe("fast-resnet50", ["ranks=1", *arguments.set])
    phases = [phase for phase in recipe.phases if phase.size in arguments.sizes]
    join_alone()
    with tempfile.TemporaryDirectory() as scratch:
        source = open_source(source_images(arguments.photographs, Path(scratch), arguments.images))
        store = pack(source, Path(scratch) / "data", {"train": list({each.source for each in phases})})
        with join_world() as world:
            contenders = contenders_for(recipe, store, world, arguments.compile)
            for phase in phases:
                results.append(time_phase(contenders, phase, world, arguments.rounds))
                print_figures(recipe, results[-1])
                if arguments.json:
                    arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
