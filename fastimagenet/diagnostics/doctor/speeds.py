"""The loader and the model, set up as a run would set them up, and timed alone and together."""

import copy
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from fastimagenet.data.loader.plans import Plan, ValidationPlanner
from fastimagenet.data.loader.prefetch import Prefetcher
from fastimagenet.data.loader.renderer import BATCHES_AHEAD
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.distributed.timing import mean_seconds, seconds_for
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError, root_cause
from fastimagenet.inference.validation import evaluating
from fastimagenet.options import Options
from fastimagenet.recipe import Phase, Recipe
from fastimagenet.training.context import build_step
from fastimagenet.training.data import Shard, shards_of, training_planner
from fastimagenet.training.kernels.resnet import kernels_to_try
from fastimagenet.training.objective import Objective
from fastimagenet.training.step.step import Step, pass_kinds
from fastimagenet.training.timing import PassTimer

# Enough different batches to overflow a processor's caches.
WARM_BATCHES = 16
# A batch is never cut to make a pass shorter than this: the fixed cost of a step would distort its speed.
PASS_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmLoader:
    """The loader, cycling over a few batches that are in the page cache. The disk is measured by itself."""

    prefetcher: Prefetcher
    recipe: Recipe
    world: World

    def train_on(self, images: StoredImages, phase: Phase, batch: int, seconds: float) -> None:
        planner = training_planner(images, self.recipe, phase, 0)
        first = self.world.rank * WARM_BATCHES
        self.cycle_over([planner.plan(0, (first + n) * batch, batch) for n in range(WARM_BATCHES)], seconds)

    def cycle_over(self, plans: Sequence[Plan], seconds: float) -> None:
        """Read as many of `plans` as `seconds` allow, and from then on repeat those."""
        warm = []
        deadline = time.monotonic() + seconds
        for plan in plans:
            self.prefetcher.follow([plan])
            self.prefetcher.take()
            warm.append(plan)
            if time.monotonic() > deadline:
                break
        self.prefetcher.follow(itertools.cycle(warm))
        self.world.greatest(0)
        self.drain()

    def drain(self) -> None:
        """Use up the batches that are ready, which would flatter a slow loader."""
        for _ in range(BATCHES_AHEAD):
            self.prefetcher.take()

    def pause(self) -> None:
        self.prefetcher.follow(())


class TimedModel:
    """One network for a rank alone, and one under DDP. Both do all of a step's work, and then skip its update."""

    def __init__(
        self,
        network: nn.Module,
        objective: Objective | None,
        recipe: Recipe,
        classes: int,
        world: World,
        options: Options,
    ) -> None:
        self._recipe = recipe
        self._world = world
        self._compiles = options.compile != "off"
        self.captured = options.cuda_graphs is not False
        self._kernels = kernels_to_try(network, options)
        self._forced = options.kernels != "auto"
        twin = copy.deepcopy(network) if world.grouped else None
        self._grouped = self._alone = build_step(network, recipe, classes, world, options, 0, objective)
        self.dtype = self._grouped.dtype
        if twin is not None:
            self._alone = Step(twin, recipe, World(world.device), self.dtype, 0, classes=classes, objective=objective)
        self.warming_seconds = 0.0  # of first passes and of compiling, which a run also has

    def shards_within(self, phase: Phase, seconds: float) -> list[Shard]:
        """Return this rank's part of a step, cut down to take about `seconds`. On a CPU the batch may shrink too."""
        shards = shards_of(self._world.rank, self._world.size, self._recipe.ranks, phase.batch)
        self.release_graphs()
        whole = int(self._world.greatest(max(shard.images for shard in shards)))
        images = whole if self._world.device.type == "cuda" else min(whole, 4)
        while True:
            step = self._on_noise(self._alone, phase, [Shard(0, 0, images, 1.0)])
            first, taken = (self._world.greatest(seconds_for(step, self._world)) for _ in range(2))
            more = min(whole, 4 * images, int(images * max(seconds, PASS_SECONDS) / taken))
            if more <= images or (more < whole and more < 2 * images):
                break
            images = more
        self.warming_seconds += max(first - taken, 0) + 5 * min(len(shards), 2) * taken * whole / images
        if self._compiles:
            for each in (self._alone, self._grouped):
                each.forward.compiled_shapes.add((images, phase.size))
        return [Shard(number, 0, images, 1.0) for number in range(max(min(len(shards), int(seconds / taken)), 1))]

    def seconds_alone(self, phase: Phase, shards: Sequence[Shard], seconds: float) -> float:
        preparing = seconds_for(lambda: self._prepare(self._alone, phase, shards), self._world)
        self.warming_seconds += self._world.greatest(preparing)
        return mean_seconds(self._on_noise(self._alone, phase, shards), seconds, self._world)

    def seconds_to_launch_an_image(self, phase: Phase, shards: Sequence[Shard]) -> float:
        """How long the host takes to hand an idle GPU its work. Call this after `seconds_alone`."""
        shards = shards[-2:]
        # A busy GPU makes the host wait once its queue is full, which the same kernels on two images never do.
        few = [shard._replace(images=2) for shard in shards]
        tries = []
        for step in [self._on_noise(self._alone, phase, each) for each in [shards] + [few] * (not self.captured)] * 3:
            self._world.synchronize()
            started = time.perf_counter()
            step()
            tries.append(time.perf_counter() - started)
        return min(tries) / sum(shard.images for shard in shards)

    def release_graphs(self) -> None:
        self._alone.release_graphs()
        self._grouped.release_graphs()

    def seconds_to_reduce(self, seconds: float) -> float:
        parameters = [each for each in self._grouped.network.parameters() if each.requires_grad]
        gradients = torch.zeros(sum(map(torch.numel, parameters)), dtype=self.dtype, device=self._world.device)
        self._world.sum_(gradients)
        return self._world.greatest(mean_seconds(lambda: self._world.sum_(gradients), seconds, self._world))

    def seconds_together(
        self, phase: Phase, feed: WarmLoader, shards: Sequence[Shard], seconds: float
    ) -> tuple[float, float]:
        """Return the seconds of a step, and the largest share of them that any rank waits for data."""
        if self._grouped is not self._alone:
            self._prepare(self._grouped, phase, shards)
        with PassTimer(self._grouped) as timer:

            def step() -> None:
                self._grouped(0, 0.0, shards, lambda: timer.take(feed.prefetcher.take), dry_run=True)

            seconds_for(step, self._world)
            feed.drain()
            seconds_for(step, self._world)
            timer.waiting.lap()
            started = time.perf_counter()
            each = mean_seconds(step, seconds, self._world)
            waiting = timer.waiting.lap() / (time.perf_counter() - started)
        return self._world.greatest(each), self._world.greatest(waiting)

    def seconds_to_validate(self, planner: ValidationPlanner, feed: WarmLoader, images: int, seconds: float) -> float:
        """Estimate a whole validation's time from that of up to `images` of its largest batch."""
        batch = planner.largest._replace(samples=planner.largest.samples[:images])
        network = self._alone.network
        feed.cycle_over([planner.plan(batch)], seconds)

        def score() -> None:
            crops = feed.prefetcher.take().images
            for _ in range(2 if self._recipe.flip_average else 1):
                network(crops)

        with evaluating(network, planner):
            seconds_for(score, self._world)
            each = mean_seconds(score, seconds, self._world)
        return self._world.greatest(each * planner.pixels / batch.pixels)

    def _prepare(self, step: Step, phase: Phase, shards: Sequence[Shard]) -> None:
        """Compile, fuse and capture `step` as a run would. Only one step holds graphs, to save memory."""
        self.release_graphs()
        for _ in range(2 * (self._compiles or self.captured)):  # DDP rebuilds its buckets in the second
            self._on_noise(step, phase, shards)()
        if self.captured and (reason := step.why_not_capturable(pass_kinds(shards, phase.size))):
            log.warning("Measuring without CUDA graphs, because %s.", reason)
            self.captured = False
        while self._kernels and (self.captured or self._forced):
            if not (
                failure := step.why_kernels_fail(
                    self._kernels[0], partial(step.dry_run_alone, shards[0].images, phase.size)
                )
            ):
                step.use_kernels(self._kernels[0])
                break
            log.warning("Measuring without the %s kernels, because %s.", self._kernels.pop(0), failure)
        if self.captured:
            try:
                step.capture(pass_kinds(shards, phase.size))
            except RuntimeError as error:
                raise UserError(f"Capturing the step failed: {root_cause(error)}. Add --no-cuda-graphs.") from None

    def _on_noise(self, step: Step, phase: Phase, shards: Sequence[Shard]) -> Callable[[], object]:
        batch = step.noise(shards[0].images, (phase.size, phase.size))
        return lambda: step(0, 0.0, shards, lambda: batch, dry_run=True)
