"""Recipes for a run that begins at another's checkpoint: cooling one down, and what changes from one to another."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from fastimagenet.recipe.keys import MAX_EPOCHS, Phase, RecipeError
from fastimagenet.recipe.plan import Epoch
from fastimagenet.recipe.recipe import Recipe

# These may differ between two recipes that train their first epochs alike.
_KEYS_BY_EPOCH = {
    *("phases", "warmup_epochs", "warmup_start", "warmup_mode", "decay_epochs", "cooldown_epochs", "mix_off_epoch"),
    *("lr_shape", "lr_at", "lr_floor", "lr_power", "lr_steps", "lr_step_factor", "patience", "stop_at", "val_every"),
}


def cooled_down(recipe: Recipe, done: int, epochs: int) -> Recipe:
    """Return the recipe that follows `recipe` for `done` epochs, and then decays the rate for `epochs` more."""
    if done + epochs > MAX_EPOCHS:
        raise RecipeError(f"--cool-down {epochs} would make {done + epochs} epochs. The limit is {MAX_EPOCHS}.")
    if fault := _unsteady_rate(recipe, done):
        raise RecipeError(f"--cool-down needs a steady learning rate at the checkpoint, and {fault}")
    *phases, last = _first_phases(recipe, done)
    steady = last.model_copy(update={"epochs": epochs, "start_size": None, "lr": (last.lr[1], last.lr[1])})
    if last.start_size or last.lr != steady.lr:
        phases += [last, steady]
    else:
        phases.append(last.model_copy(update={"epochs": last.epochs + epochs}))
    changes = {
        "phases": tuple(phases),
        "warmup_epochs": recipe.warmup_length,
        "decay_epochs": float(epochs),
        "cooldown_epochs": 0.0,
        "patience": 0,  # a decay gains most at its end
    }
    return recipe.model_copy(update=changes)


def _unsteady_rate(recipe: Recipe, done: int) -> str | None:
    if done > recipe.epochs:
        return f"the recipe ends before its {done} epochs. Give the --schedule and --epochs of the checkpoint's run."
    if not done or done < recipe.warmup_length:
        return f"after {done} epochs the run has not warmed up. Give a later checkpoint."
    if recipe.decay_epochs and done > recipe.decay_begins:
        return f"the decay began after {recipe.decay_begins:g} epochs. Give a checkpoint from that time or earlier."
    remedy = 'Train with one lr and lr_shape = "constant", or use --epochs in place of --cool-down.'
    if not recipe.decay_epochs and recipe.lr_shape != "constant":
        return f'lr_shape = "{recipe.lr_shape}" lowers it from the start. {remedy}'
    ends = itertools.accumulate(phase.epochs for phase in recipe.phases)
    phase, end = next((phase, end) for phase, end in zip(recipe.phases, ends, strict=True) if end >= done)
    if not phase.lr[1] or (end > done and phase.lr[0] != phase.lr[1]):
        return f"that phase has lr = {list(phase.lr)}. {remedy}"
    return None


def _first_phases(recipe: Recipe, epochs: int) -> Iterator[Phase]:
    """A ramp of sizes that is cut short would have other sizes, so it becomes a phase for each of them."""
    for phase in recipe.phases:
        if phase.epochs <= epochs:
            yield phase
        else:
            for size, same in itertools.groupby(phase.sizes()[:epochs]):
                yield phase.model_copy(update={"epochs": len(list(same)), "size": size, "start_size": None})
        epochs = max(epochs - phase.epochs, 0)


def only_lengthens(before: Recipe, after: Recipe) -> bool:
    """Whether `after` could be `before` with a higher --epochs."""
    free = {*_KEYS_BY_EPOCH, "ema"}
    return after.epochs > before.epochs and before.model_dump(exclude=free) == after.model_dump(exclude=free)


def train_alike(before: Sequence[Epoch], after: Sequence[Epoch]) -> bool:
    """Whether these epochs of two recipes make the same updates."""
    return [*map(_what_decides, before)] == [*map(_what_decides, after)]


def _what_decides(epoch: Epoch) -> list[Any]:
    recipe = epoch.recipe
    assert recipe
    steps = (0, epoch.steps // 2, epoch.steps - 1)
    return [
        recipe.model_dump(exclude=_KEYS_BY_EPOCH),
        epoch.phase.model_dump(include={"size", "source", "batch", "min_scale"}),
        [(epoch.rate(step), epoch.average_weight(step)) for step in steps],
        0 < recipe.mix_off_epoch <= epoch.number,
        recipe.peak_rate if recipe.max_momentum or recipe.decoupled_decay else None,
    ]
