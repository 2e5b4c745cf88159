"""Size, batch and learning rate as pure functions of (epoch, step)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fastimagenet.recipe.keys import Phase
from fastimagenet.recipe.recipe import Recipe

IMAGENET_TRAIN_IMAGES = 1_281_167
_REPEATED_EPOCH_MULTIPLE = 256
_MOST_STALE_SHARE = 0.2
_MOST_UNAVERAGED_SHARE = 0.02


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
    recipe: Recipe | None = None  # for its lr_shape and ema
    averagings_before: int = 0  # updates of the moving average

    def rate(self, step: int) -> float:
        """The learning rate of this epoch's `step`, counted from 0. A ramp reaches its end on its last step."""
        first, last = self.phase.lr
        done = self.number_in_phase * self.steps + step + 1
        rate = max(first + (last - first) * done / (self.phase.epochs * self.steps), 0.0)
        return rate * _lr_shape(self.recipe, self.number, step, self.steps) if self.recipe else rate

    def average_weight(self, step: int) -> float:
        """The share of the way that the moving average goes towards the weights after this epoch's `step`."""
        recipe = self.recipe
        if not recipe or step % recipe.ema_every:
            return 0.0
        updates = self.averagings_before + step // recipe.ema_every
        match recipe.ema_warmup:
            case "ramp":
                limit = (1 + updates) / (10 + updates)
            case "power":
                limit = 1 - (1 + updates) ** (-2 / 3)
            case "copy":
                limit = float(updates > 0)
            case "follow":
                limit = float((self.number, step) > (math.ceil(recipe.warmup_epochs), 0))
            case "none":
                limit = 1.0
        return 1 - min(recipe.ema, limit)


def plan_epochs(recipe: Recipe, images: int) -> list[Epoch]:
    epochs: list[Epoch] = []
    steps_before = 0
    images_before = 0
    averagings_before = 0
    total = recipe.epochs
    for phase_number, phase in enumerate(recipe.phases, 1):
        global_batch = recipe.ranks * phase.batch
        steps = _steps_in_epoch(recipe, phase, images)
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
                    averagings_before=averagings_before,
                )
            )
            steps_before += steps
            images_before += steps * global_batch
            averagings_before += math.ceil(steps / recipe.ema_every)
    return epochs


def plan_warnings(epochs: Sequence[Epoch]) -> Iterator[str]:
    """Yield a warning for each setting that does not suit the number of steps in a whole run's `epochs`."""
    recipe = epochs[0].recipe
    if not (recipe and recipe.ema):
        return
    steps = sum(epoch.steps for epoch in epochs)
    if (missed := (epochs[-1].steps - 1) % recipe.ema_every) > _MOST_UNAVERAGED_SHARE * steps:
        yield (
            f"With ema_every = {recipe.ema_every}, the weights that are validated and saved would lack the last "
            f"{missed:,} of the run's {steps:,} steps. Set ema_every = 1."
        )
    later = epochs[len(epochs) // 2 :]
    stale = math.prod((1 - epoch.average_weight(0)) ** math.ceil(epoch.steps / recipe.ema_every) for epoch in later)
    if stale > _MOST_STALE_SHARE and recipe.ema_warmup != "ramp":
        yield (
            f"ema = {recipe.ema:g} is too slow for {steps:,} steps: {stale:.0%} of the weights that are validated and "
            'saved would be from the first half of the run. Set ema_warmup = "ramp", or lower ema.'
        )


def _steps_in_epoch(recipe: Recipe, phase: Phase, images: int) -> int:
    """As many as torch's DataLoader makes with a DistributedSampler, or with the sampler of repeated augmentation."""
    for_each_rank = math.ceil(images / recipe.ranks)
    if recipe.repeats > 1 and images >= _REPEATED_EPOCH_MULTIPLE:
        for_each_rank = (images - images % _REPEATED_EPOCH_MULTIPLE) // recipe.ranks
    steps = for_each_rank // phase.batch if recipe.drop_last else math.ceil(for_each_rank / phase.batch)
    return max(steps, 1)


def _lr_shape(recipe: Recipe, epoch: int, step: int, steps: int) -> float:
    """Return what a phase's `lr` is multiplied by. It goes by epochs, so a change of batch does not bend it."""
    now = {
        "step-end": epoch + (step + 1) / steps,
        "step-start": epoch + step / steps,
        "epoch-start": epoch,
        "previous-epoch": max(epoch - 1, 0),
    }[recipe.lr_at]
    warmup = recipe.warmup_length
    if now < warmup:
        rise = warmup - 1 / steps if recipe.warmup_mode == "inclusive" else warmup
        risen = min(now / rise, 1.0) if rise > 0 and recipe.warmup_mode != "constant" else 0.0
        return recipe.warmup_start + (1 - recipe.warmup_start) * risen
    begin = 0.0 if recipe.warmup_mode == "overlap" else warmup
    if recipe.decay_epochs:
        begin = recipe.decay_begins
        now = epoch + (step + (recipe.lr_at != "step-start")) / steps  # or a decay of one epoch would be none
        if now <= begin:
            return 1.0  # exactly, whatever the floor
    left = max(1 - (now - begin) / (recipe.epochs - recipe.cooldown_epochs - begin), 0.0)
    match recipe.lr_shape:
        case "constant" if not recipe.decay_epochs:
            return 1.0
        case "step":
            # A step that ends with an epoch still belongs to it.
            drops = sum(now > drop if recipe.lr_at == "step-end" else now >= drop for drop in recipe.lr_steps)
            return recipe.lr_step_factor**drops
        case "cosine":
            height = (1 - math.cos(math.pi * left)) / 2
        case "polynomial":
            height = left**recipe.lr_power
        case _:
            height = left
    return recipe.lr_floor + (1 - recipe.lr_floor) * height
