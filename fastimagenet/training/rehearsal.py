"""Trying every phase's shapes before the first step, so that a run fails in its first minute or not at all."""

import math
from collections.abc import Callable, Sequence

import torch

from fastimagenet.loading.prefetch import Batch
from fastimagenet.schedule import Phase, Recipe
from fastimagenet.training.data import RunData
from fastimagenet.training.evaluation import evaluating
from fastimagenet.training.failures import explained
from fastimagenet.training.step import Step


def rehearse(step: Step, recipe: Recipe, phases: Sequence[Phase], data: RunData, say: Callable[[str], None]) -> None:
    """Run the real step and validation once at each shape among `phases`. No state changes."""
    trained, validated = set(), set()
    for phase in phases:
        number = recipe.phases.index(phase) + 1
        if (phase.size, phase.batch) not in trained:
            trained.add((phase.size, phase.batch))
            say(f"trying phase {number}: {phase.batch} images of {phase.size} pixels")
            what = f"Phase {number} ({recipe.arch} on {phase.batch} images of {phase.size} pixels)"
            with explained(what, _memory_advice(recipe), "Change that phase's size or batch, or the arch."):
                # Two shards take every path that more would.
                shards = data.shards[phase][:2]
                batches = (_noise(step, shard.images, (phase.size, phase.size)) for shard in shards)
                step(0, 0.0, shards, batches.__next__, rehearsal=True)
                step.world.synchronize()

        planner = data.validation[phase]
        samples, shape = max(planner.all_batches, key=lambda batch: len(batch.samples) * math.prod(batch.shape))
        if (len(samples), shape) not in validated:
            validated.add((len(samples), shape))
            what = f"Phase {number}'s validation ({len(samples)} images of {shape[0]} x {shape[1]} pixels)"
            advice = "Change that phase's val_size or rect_val, or the arch."
            with explained(what, _memory_advice(recipe), advice), evaluating(step.network, planner):
                step.network(_noise(step, len(samples), shape).images)
                step.world.synchronize()


def _noise(step: Step, count: int, shape: tuple[int, int]) -> Batch:
    images = torch.randn(count, *shape, 3, device=step.world.device, dtype=step.dtype).permute(0, 3, 1, 2)
    return Batch(images, torch.zeros(count, dtype=torch.int64, device=step.world.device))


def _memory_advice(recipe: Recipe) -> str:
    if any(phase.batch % 2 for phase in recipe.phases):
        return "Lower its batch or size, and raise ranks to keep the global batch."
    halves = " ".join(f"--set phase.{n}.batch={phase.batch // 2}" for n, phase in enumerate(recipe.phases, 1))
    return f"Keep the global batch and rates, in passes of half the size:\n  --set ranks={2 * recipe.ranks} {halves}"
