"""Trying every phase's shapes before the first step, so that a run fails in its first minute or not at all."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from fastimagenet.data.loader.renderer import BATCHES_AHEAD
from fastimagenet.distributed.world import best_seconds, device_seconds, seconds_for
from fastimagenet.errors import UserError
from fastimagenet.inference.validation import evaluating
from fastimagenet.models.failures import explained, explained_training, memory_advice, shape_advice
from fastimagenet.models.layers import logits_of
from fastimagenet.recipe import Epoch, Phase
from fastimagenet.training.data import RunData, Shard, validation_shape
from fastimagenet.training.step.paths import PassKind, pass_kinds
from fastimagenet.training.step.step import Step

# Of a GPU's memory, for what no trial shows: fragmentation, an optimizer's first step, and the user's callbacks.
MARGIN_SHARE = 0.05
BATCH_BYTES_A_PIXEL = 16  # in fp32, with the bytes that it is made from


@dataclass(eq=False)
class StepShape:
    """One image size and batch."""

    first: Epoch  # that has it
    shards: Sequence[Shard]  # of this process
    steps: int = 0  # that are still to come

    @property
    def size(self) -> int:
        return self.first.phase.size

    @property
    def batch(self) -> int:
        return self.first.phase.batch

    @property
    def kinds(self) -> list[PassKind]:
        return pass_kinds(self.shards, self.size)

    @property
    def sample(self) -> list[Shard]:
        """At most three shards, which between them make every kind of pass that all would."""
        early = sorted(self.shards[:-1], key=lambda shard: shard.images)
        del early[1:-1]
        return [*early, self.shards[-1]]

    def __str__(self) -> str:
        return f"{self.batch} images of {self.size} pixels"

    def dry_run(self, step: Step) -> float:
        """Take a step that changes nothing, and return about how long a whole one would take this rank."""
        sample = self.sample
        batches = [step.noise(shard.images, (self.size, self.size)) for shard in sample]
        seconds = seconds_for(lambda: step(0, 0.0, sample, iter(batches).__next__, dry_run=True), step.world)
        return seconds * len(self.shards) / len(sample)

    def seconds_a_step(self, step: Step) -> float:
        return best_seconds(lambda: self.dry_run(step), step.world)

    def seconds_for_passes(self, step: Step) -> float:
        """About how long a step's forward and backward passes would take as graphs, without capturing them."""
        return len(self.shards) * device_seconds(step.pass_on_noise(self.shards[-1].images, self.size), step.world)


def shapes_of(epochs: Sequence[Epoch], shards: Mapping[Phase, Sequence[Shard]]) -> dict[tuple[int, int], StepShape]:
    """The shapes of `epochs` in order of appearance, by size and batch."""
    shapes: dict[tuple[int, int], StepShape] = {}
    for epoch in epochs:
        phase = epoch.phase
        shapes.setdefault((phase.size, phase.batch), StepShape(epoch, shards[phase])).steps += epoch.steps
    return shapes


class Preflight:
    """Runs the real step and validation of `epochs` on noise. No weight changes."""

    def __init__(self, step: Step, epochs: Sequence[Epoch], data: RunData, rescaled: bool) -> None:
        self._step = step
        self._recipe = step.recipe
        self._data = data
        self._rescaled = rescaled
        self._shapes = shapes_of(epochs, data.shards)
        self.shapes = list(self._shapes.values())
        self._validated = {validation_shape(epoch.phase): epoch for epoch in epochs if epoch.validates}.values()

    def run(self, say: Callable[[str], None]) -> None:
        for shape in self.shapes:
            say(f"trying {shape}")
            with self.explained(shape):
                shape.dry_run(self._step)
        for shape in self.shapes[:1] if self._recipe.augment else ():
            self._step.augmentation.warn_if_clamping(self._step.noise(shape.shards[0].images, (shape.size, shape.size)))
        for epoch in self._validated:
            planner = self._data.validation[epoch.phase]
            # The largest tries the memory, but a network may take that shape and not the others.
            counts = dict.fromkeys(sorted(batch.shape for batch in planner.batches), 2)
            for (height, width), count in (counts | {planner.largest.shape: len(planner.largest.samples)}).items():
                what = f"Phase {epoch.phase_number}'s validation ({count} images of {height} x {width} pixels)"
                for_memory = memory_advice(self._recipe, self._rescaled)
                with explained(what, for_memory, shape_advice(self._recipe, "val_size or rect_val")):
                    self._score(epoch.phase, count, (height, width))

    def try_validation_memory(self) -> None:
        """Run each validation's largest batch again, now that graphs may be holding memory."""
        for epoch in self._validated:
            self._score_largest(epoch.phase)

    def spare_bytes(self) -> int | None:
        """Return the GPU memory that the run leaves unused, on the path that the step now takes."""
        device = self._step.world.device
        if device.type != "cuda":
            return None
        # What is reserved after this is what the run needs, without what was only tried.
        torch.cuda.empty_cache()
        for shape in self.shapes:
            with self.explained(shape):
                shape.dry_run(self._step)
        self.try_validation_memory()
        free, total = torch.cuda.mem_get_info(device)
        pixels = [shape.batch * shape.size**2 for shape in self.shapes]
        pixels += [self._data.validation[epoch.phase].largest.pixels for epoch in self._validated]
        batches = (BATCHES_AHEAD + 2) * max(pixels, default=0) * BATCH_BYTES_A_PIXEL
        return max(free - batches - int(MARGIN_SHARE * total), 0)

    def explained(self, shape: StepShape) -> AbstractContextManager[None]:
        return explained_training(self._recipe, shape.first.phase_number, shape.first.phase, self._rescaled)

    def seconds_a_step(self, phase: Phase) -> float:
        return self._shapes[phase.size, phase.batch].seconds_a_step(self._step)

    def seconds_to_validate(self, phase: Phase) -> float:
        """How long the network takes over the largest validation batch."""
        seconds = best_seconds(lambda: self._score_largest(phase), self._step.world)
        return seconds * (2 if self._recipe.flip_average else 1)

    def _score_largest(self, phase: Phase) -> float:
        samples, shape = self._data.validation[phase].largest
        return self._score(phase, len(samples), shape)

    def _score(self, phase: Phase, count: int, shape: tuple[int, int]) -> float:
        network = self._step.network
        with evaluating(network, self._data.validation[phase]):
            images = self._step.noise(count, shape).images
            started = time.monotonic()
            outputs = logits_of(network(images))
            self._step.world.synchronize()
        if outputs.shape != (count, self._data.classes):
            raise UserError(
                f"{self._recipe.arch} gives outputs of shape {list(outputs.shape)} for {count} images of "
                f"{self._data.classes} classes. Make it give num_classes figures an image."
            )
        return time.monotonic() - started
