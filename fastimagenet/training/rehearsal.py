"""Trying every phase's shapes before the first step, so that a run fails in its first minute or not at all."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from fastimagenet.errors import UserError
from fastimagenet.loading.prefetch import Batch
from fastimagenet.schedule import Epoch, Phase, Recipe
from fastimagenet.training.data import RunData
from fastimagenet.training.evaluation import evaluating
from fastimagenet.training.failures import explained, explained_training, memory_advice, shape_advice
from fastimagenet.training.forecast import validation_shape
from fastimagenet.training.options import CompileChoice
from fastimagenet.training.step.step import Step

# What `--compile auto` assumes until this run has compiled a shape and measured both.
ASSUMED_COMPILE_SECONDS = 90.0
ASSUMED_SAVING = 0.25
# A timing is the best of this many tries, or of as many as begin within this time.
TRIES, TRIES_SECONDS = 3, 1.0

log = logging.getLogger(__name__)


class Rehearsal:
    """Runs the real step and validation on noise, and compiles on the way. No state changes."""

    def __init__(self, step: Step, recipe: Recipe, data: RunData, say: Callable[[str], None], rescaled: bool) -> None:
        self._step, self._recipe, self._data, self._say = step, recipe, data, say
        self._rescaled = rescaled
        self._cost, self._saving = ASSUMED_COMPILE_SECONDS, ASSUMED_SAVING
        self._numbers: dict[Phase, int] = {}
        self.compile_seconds = 0.0

    def run(self, epochs: Sequence[Epoch], compile_choice: CompileChoice) -> None:
        first_of: dict[tuple[int, int], Phase] = {}
        steps = Counter[Phase]()
        for epoch in epochs:
            self._numbers.setdefault(epoch.phase, epoch.phase_number)
            steps[first_of.setdefault((epoch.phase.size, epoch.phase.batch), epoch.phase)] += epoch.steps
        # The longest first: what compiling it costs and saves is then known for the others.
        by_work = sorted(steps, key=lambda phase: -steps[phase] * phase.batch * phase.size**2)
        for phase in by_work if compile_choice == "auto" else steps:
            self._say(f"trying {phase.batch} images of {phase.size} pixels")
            if compile_choice == "on":
                self._compile(phase)
            else:
                self._train(phase)
            if compile_choice == "auto":
                self._compile_if_it_pays(phase, steps[phase])
        for phase in {validation_shape(epoch.phase): epoch.phase for epoch in epochs if epoch.validates}.values():
            self._validate(phase)
            planner = self._data.validation[phase]
            # The largest tries the memory, but a network may take that shape and not the others.
            for shape in sorted({batch.shape for batch in planner.batches} - {planner.largest.shape}):
                self._score(phase, 2, shape)

    def seconds_a_step(self, phase: Phase) -> float:
        return self._best_of(self._train, phase) * max(len(self._data.shards[phase]) / 2, 1)

    def seconds_to_validate(self, phase: Phase) -> float:
        """The network's, for the largest batch."""
        return self._best_of(self._validate, phase) * (2 if self._recipe.flip_average else 1)

    def _compile(self, phase: Phase) -> float:
        self._say(f"compiling for {phase.batch} images of {phase.size} pixels")
        self._step.forward.compiled_shapes.update((shard.images, phase.size) for shard in self._data.shards[phase])
        # CUDA graphs are recorded on the second call.
        seconds = self._train(phase) + self._train(phase)
        self.compile_seconds += seconds
        log.info("Compiled for %d images of %d pixels in %.0f s.", phase.batch, phase.size, seconds)
        return seconds

    def _compile_if_it_pays(self, phase: Phase, steps: int) -> None:
        eager = self.seconds_a_step(phase)
        if eager * steps * self._saving < self._cost:
            log.info(
                "Not compiling for %d pixels: its %.0f s of training would not repay that.", phase.size, eager * steps
            )
            return
        before = set(self._step.forward.compiled_shapes)
        spent = self._compile(phase)
        self._cost = self._step.world.from_rank(0, spent)
        self._saving = 1 - self.seconds_a_step(phase) / eager
        if self._saving > 0:
            log.info(
                "That saves %.0f%% of a step, about %.0f s in all.", 100 * self._saving, eager * steps * self._saving
            )
        else:
            log.info("That is no faster, and will not be used.")
            self._step.forward.compiled_shapes = before

    def _best_of(self, timed: Callable[[Phase], float], phase: Phase) -> float:
        """The slowest rank's figure, so that all ranks decide alike."""
        tries: list[float] = []
        while len(tries) < TRIES and sum(tries) < TRIES_SECONDS:
            tries.append(self._step.world.greatest(timed(phase)))
        return min(tries)

    def _train(self, phase: Phase) -> float:
        # The smallest and the largest shard take every path and shape that all would.
        shards = sorted(self._data.shards[phase], key=lambda shard: shard.images)
        del shards[1:-1]
        with explained_training(self._recipe, self._numbers[phase], phase, self._rescaled):
            batches = [noise_for(self._step, shard.images, (phase.size, phase.size)) for shard in shards]
            started = time.monotonic()
            self._step(0, 0.0, shards, iter(batches).__next__, rehearsal=True)
            self._step.world.synchronize()
        return time.monotonic() - started

    def _validate(self, phase: Phase) -> float:
        samples, shape = self._data.validation[phase].largest
        return self._score(phase, len(samples), shape)

    def _score(self, phase: Phase, count: int, shape: tuple[int, int]) -> float:
        planner, network = self._data.validation[phase], self._step.network
        what = f"Phase {self._numbers[phase]}'s validation ({count} images of {shape[0]} x {shape[1]} pixels)"
        advice = memory_advice(self._recipe, self._rescaled), shape_advice(self._recipe, "val_size or rect_val")
        with explained(what, *advice), evaluating(network, planner):
            images = noise_for(self._step, count, shape).images
            started = time.monotonic()
            outputs = network(images)
            self._step.world.synchronize()
        if outputs.shape != (count, self._data.classes):
            raise UserError(
                f"{self._recipe.arch} gives outputs of shape {list(outputs.shape)} for {count} images of "
                f"{self._data.classes} classes. Make it give num_classes figures an image."
            )
        return time.monotonic() - started


def noise_for(step: Step, count: int, shape: tuple[int, int]) -> Batch:
    images = torch.randn(count, *shape, 3, device=step.world.device, dtype=step.dtype).permute(0, 3, 1, 2)
    return Batch(images, torch.zeros(count, dtype=torch.int64, device=step.world.device))
