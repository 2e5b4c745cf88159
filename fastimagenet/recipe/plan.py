"""Size, batch and learning rate as pure functions of (epoch, step)."""

import math
from dataclasses import dataclass

from fastimagenet.recipe.keys import Phase
from fastimagenet.recipe.recipe import Recipe

IMAGENET_TRAIN_IMAGES = 1_281_167


@dataclass(frozen=True)
class Epoch:
    number: int  # in the run, from 0
    phase: Phase  # with this epoch's size, where the phase ramps it
    number_in_phase: int
    global_batch: int
    steps: int
    steps_before: int  # in the run's earlier epochs
    images_before: int = 0
    phase_number: int = 1
    validates: bool = True
    recipe: Recipe | None = None  # for its lr_shape

    def rate(self, step: int) -> float:
        """The learning rate of this epoch's `step`, counted from 0. A ramp reaches its end on its last step."""
        first, last = self.phase.lr
        done = self.number_in_phase * self.steps + step + 1
        rate = max(first + (last - first) * done / (self.phase.epochs * self.steps), 0.0)
        return rate * _lr_shape(self.recipe, self.number + (step + 1) / self.steps) if self.recipe else rate


def plan_epochs(recipe: Recipe, images: int) -> list[Epoch]:
    epochs: list[Epoch] = []
    steps_before = 0
    images_before = 0
    total = recipe.epochs
    for phase_number, phase in enumerate(recipe.phases, 1):
        global_batch = recipe.ranks * phase.batch
        steps = math.ceil(images / global_batch)
        for number_in_phase, size in enumerate(phase.sizes()):
            done = len(epochs) + 1
            epochs.append(
                Epoch(
                    number=len(epochs),
                    phase=phase.model_copy(update={"size": size, "start_size": None}),
                    number_in_phase=number_in_phase,
                    global_batch=global_batch,
                    steps=steps,
                    steps_before=steps_before,
                    images_before=images_before,
                    phase_number=phase_number,
                    validates=done % recipe.val_every == 0 or done == total,
                    recipe=recipe,
                )
            )
            steps_before += steps
            images_before += steps * global_batch
    return epochs


def _lr_shape(recipe: Recipe, epochs_done: float) -> float:
    """Return what a phase's `lr` is multiplied by. It goes by epochs, so a change of batch does not bend it."""
    epochs = recipe.epochs
    warmup = recipe.warmup_epochs or (epochs / 2 if recipe.lr_shape == "triangular" else 0.0)
    if epochs_done < warmup:
        return epochs_done / warmup
    left = 1 - (epochs_done - warmup) / (epochs - warmup)
    match recipe.lr_shape:
        case "constant":
            return 1.0
        case "step":
            return recipe.lr_step_factor ** sum(epochs_done > epoch for epoch in recipe.lr_steps)
        case "cosine":
            height = (1 - math.cos(math.pi * left)) / 2
        case "polynomial":
            height = left**recipe.lr_power
        case "linear" | "triangular":
            height = left
    return recipe.lr_floor + (1 - recipe.lr_floor) * height
