"""Size, batch and learning rate as pure functions of (epoch, step)."""

import math
from dataclasses import dataclass

from fastimagenet.schedule.recipe import Phase, Recipe

IMAGENET_TRAIN_IMAGES = 1_281_167


@dataclass(frozen=True)
class Epoch:
    number: int  # in the run, from 0
    phase: Phase
    number_in_phase: int
    global_batch: int
    steps: int
    steps_before: int  # in the run's earlier epochs

    def rate(self, step: int) -> float:
        """The learning rate of this epoch's `step`, counted from 0. A ramp reaches its end on its last step."""
        first, last = self.phase.lr
        done = self.number_in_phase * self.steps + step + 1
        return max(first + (last - first) * done / (self.phase.epochs * self.steps), 0.0)


def plan_epochs(recipe: Recipe, images: int) -> list[Epoch]:
    epochs: list[Epoch] = []
    steps_before = 0
    for phase in recipe.phases:
        global_batch = recipe.ranks * phase.batch
        steps = math.ceil(images / global_batch)
        for number_in_phase in range(phase.epochs):
            epochs.append(Epoch(len(epochs), phase, number_in_phase, global_batch, steps, steps_before))
            steps_before += steps
    return epochs
