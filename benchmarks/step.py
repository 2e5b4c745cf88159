"""Training from the store, end to end, beside a plain PyTorch loop that is handed one ready batch for free.

Usage: python -m benchmarks.step [PHOTOGRAPHS] [--budget SECONDS]
On a GPU this is ResNet-50 in fp16. A CPU gets ResNet-18 in fp32 on small images.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision

from benchmarks.harness import compare, link_photographs, print_comparison
from fastimagenet.loading.normalise import Normalisation
from fastimagenet.loading.plans import StoredImages, TrainingPlanner
from fastimagenet.loading.prefetch import Prefetcher
from fastimagenet.loading.renderers.choice import make_renderer
from fastimagenet.schedule import load_recipe
from fastimagenet.sources import open_source
from fastimagenet.sources.synthetic import draw_image_set
from fastimagenet.store.pack import pack
from fastimagenet.training.shards import shards_of
from fastimagenet.training.step.precision import DTYPES
from fastimagenet.training.step.step import Step
from fastimagenet.training.timing import PassTimer
from fastimagenet.training.world import World, join_world

ON_GPU = torch.cuda.is_available()
ARCH, PRECISION = ("resnet50", "fp16") if ON_GPU else ("resnet18", "fp32")
# Crop, stored size and batch. The one that runs first is sure to fit the time budget.
CASES = [(224, 352, 256), (128, 160, 512), (160, 224, 512)] if ON_GPU else [(64, 96, 32)]
STEPS, RATE = 15 if ON_GPU else 4, 0.01


class Timed:
    def __init__(self, world: World, batch: int) -> None:
        self.world, self.batch = world, batch

    def step(self) -> None:
        raise NotImplementedError

    def run(self, steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            self.step()
        self.world.synchronize()
        return time.perf_counter() - started

    def __call__(self) -> float:
        return STEPS * self.batch / self.run(STEPS)


class Plain(Timed):
    """Autocast, channels_last, eager."""

    def __init__(self, world: World, size: int, batch: int) -> None:
        super().__init__(world, batch)
        self._model = torchvision.models.get_model(ARCH).to(world.device, memory_format=torch.channels_last)
        self._sgd = torch.optim.SGD(self._model.parameters(), RATE, momentum=0.9, weight_decay=1e-4)
        self._scaler = torch.amp.GradScaler(enabled=ON_GPU)
        self._images = torch.randn(batch, size, size, 3, device=world.device).permute(0, 3, 1, 2)
        self._labels = torch.randint(1000, (batch,), device=world.device)

    def step(self) -> None:
        self._sgd.zero_grad()
        with torch.autocast(self.world.device.type, torch.float16, enabled=ON_GPU):
            loss = F.cross_entropy(self._model(self._images), self._labels)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._sgd)
        self._scaler.update()


class Ours(Timed):
    def __init__(
        self, world: World, size: int, batch: int, prefetcher: Prefetcher, compiled: bool, graphs: bool
    ) -> None:
        super().__init__(world, batch)
        recipe = load_recipe("dawn-1-machine", ["ranks=1"])
        network = torchvision.models.get_model(ARCH, zero_init_residual=True)
        self._step = Step(network, recipe, world, DTYPES[PRECISION], 0, compiled_update=compiled, cuda_graphs=graphs)
        if compiled:
            self._step.forward.compiled_shapes.add((batch, size))
        self._timer = PassTimer(prefetcher.take, self._step.network, world.device)
        self._shards = shards_of(0, 1, 1, batch)
        self.waits: list[float] = []

    def step(self) -> None:
        self._step(0, RATE, self._shards, self._timer.take)

    def __call__(self) -> float:
        self.run(4 if ON_GPU else 0)  # uses up the batches that were made during the others' turns
        self._timer.waiting.lap()
        rate = super().__call__()
        self.waits.append(self._timer.waiting.lap() * rate / (STEPS * self.batch))
        return rate


def run_case(world: World, images: StoredImages, size: int, batch: int, rounds: int, deadline: float) -> None:
    modes = {"eager": (False, False), "--compile on": (True, False)}
    if ON_GPU and size == min(case[0] for case in CASES):  # where launching kernels costs the most
        modes["--compile on --cuda-graphs"] = (True, True)
    contenders: dict[str, Timed] = {"plain PyTorch loop": Plain(world, size, batch)}
    contenders["plain PyTorch loop"].run(3)
    planner, notes = TrainingPlanner(images, size, 0.08, seed=0), {}
    with ExitStack() as running:
        for title, (compiled, graphs) in modes.items():
            if compiled and time.monotonic() > deadline:
                print(f"\nNot checked for want of time: {title} at {size} pixels. A second run finds the cache warm.")
                continue
            renderer = make_renderer("cpu", world.device, None, [images])
            prefetcher = running.enter_context(Prefetcher(renderer, Normalisation(DTYPES[PRECISION])))
            prefetcher.follow(planner.plan(0, start, batch) for start in itertools.count(0, batch))
            contenders[title] = Ours(world, size, batch, prefetcher, compiled, graphs)
            notes[title] = f"ready in {contenders[title].run(3):.0f} s"
        device = torch.cuda.get_device_name() if ON_GPU else "CPU"
        title = f"Training {ARCH} in {PRECISION} at {size} pixels, batch {batch}, {device}"
        print_comparison(title, compare(contenders, rounds))
    for title, note in notes.items():
        print(f"\n{title}: {note}; waited for data {statistics.median(contenders[title].waits):.1%} of the time")


def source_images(photographs: Path | None, scratch: Path, count: int) -> Path:
    if photographs is None or not photographs.exists():
        print("No photographs were given. Drawn images decode faster, so the waits below are too low.")
        draw_image_set(photographs := scratch / "drawn", train_per_class=20, val_per_class=0, short_side=375)
    return link_photographs(photographs, scratch, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, nargs="?", help="a folder or tar of unresized JPEGs")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", type=float, default=3600, help="seconds after which nothing more is compiled")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.budget
    with tempfile.TemporaryDirectory() as scratch, join_world() as world:
        source = source_images(arguments.photographs, Path(scratch), 4000 if ON_GPU else 400)
        store = pack(open_source(source), Path(scratch) / "data", {"train": [case[1] for case in CASES]})
        for size, stored, batch in CASES:
            run_case(world, StoredImages(store, "train", stored), size, batch, arguments.rounds, deadline)
            torch.compiler.reset()


if __name__ == "__main__":
    main()
