"""The batches of a whole run, in the order in which its loop takes them."""

import logging
import math
import shlex
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastimagenet.data.loader.framing import Framing
from fastimagenet.data.loader.plans import Place, Plan, TrainingPlanner, ValidationPlanner
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.format import parse_size, size_rank, sorted_sizes
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError
from fastimagenet.inference.validation import VAL_BATCH, warn_if_lossy
from fastimagenet.recipe import Epoch, Phase, Recipe, plan_epochs
from fastimagenet.runs.inputs import ChosenSize
from fastimagenet.runs.locate import local_store
from fastimagenet.runs.metrics import HELD_OUT_NOTICE

log = logging.getLogger(__name__)


class Shard(NamedTuple):
    """One forward and backward pass: what one of the recipe's ranks does in a step."""

    number: int  # the recipe's rank
    start: int  # in the global batch
    images: int
    weight: float  # its images over the mean shard's


def shards_per_process(ranks: int, processes: int) -> int:
    return math.ceil(ranks / processes)


def warn_unless_divided(ranks: int, processes: int) -> None:
    if ranks % processes:
        log.warning(
            "%d processes do not divide the recipe's %d ranks. The global batch is kept but cut into smaller "
            "batches, so BatchNorm sees other batches and the result will differ. --rescale keeps the batch instead.",
            processes,
            ranks,
        )


def check_processes(recipes: Sequence[Recipe], processes: int) -> None:
    """For a launcher: refuse or warn as the ranks would, but before a queue or a bill."""
    for recipe in recipes:
        for phase in recipe.phases:
            shards_of(0, processes, recipe.ranks, phase.batch)
    for ranks in {recipe.ranks for recipe in recipes}:
        warn_unless_divided(ranks, processes)


def shards_of(process: int, processes: int, ranks: int, batch: int) -> list[Shard]:
    """The shards of one process. Where `processes` does not divide `ranks` they are more, and no larger."""
    each = shards_per_process(ranks, processes)
    count = each * processes
    total = ranks * batch
    if count != ranks and total < 2 * count:
        raise UserError(
            f"A global batch of {total} is too small to share among {processes} processes. "
            f"Use a number that divides the recipe's {ranks} ranks, or --rescale."
        )
    shards = []
    for number in range(process * each, (process + 1) * each):
        start = total * number // count
        stop = total * (number + 1) // count
        shards.append(Shard(number, start, stop - start, (stop - start) * count / total))
    return shards


LONG_RATIO, MOST_LONG_SHARE = 1.9, 0.25  # 16:9 passes, and 2:1 does not

ChosenSizes = dict[str, dict[str, ChosenSize]]


def store_for(data: str | Path, recipe: Recipe, run: str | Path | None) -> Store:
    """Return the images that `recipe` trains and validates on, staged first if they are on S3."""
    return subset(local_store(data, recipe, run), recipe.classes or None, recipe.fraction, recipe.holdout)


def pin_sources(store: Store, recipe: Recipe, schedule_arguments: Sequence[str]) -> ChosenSizes:
    """Choose the stored size for each that `recipe` asks for. A resumed run reads the same, even if more are packed."""
    pins: ChosenSizes = {}
    for split, wanted_sizes in recipe.stored_sizes().items():
        pins[split] = {}
        for wanted in sorted_sizes(wanted_sizes):
            size = store.size_at_least(split, wanted, shlex.join(["--for", *schedule_arguments]))
            pins[split][str(wanted)] = ChosenSize(size=size, checksum=store.split(split).columns[str(size)].index_crc)
    return pins


class RunData:
    def __init__(
        self, store: Store, pins: ChosenSizes, recipe: Recipe, seed: int, world: World, framing: Framing | None = None
    ) -> None:
        images = {
            (split, wanted): _open_pinned(store, split, wanted, pin)
            for split, by_size in pins.items()
            for wanted, pin in by_size.items()
        }
        self.sources = list(images.values())
        self.classes = len(store.classes)
        if recipe.holdout:
            log.info("Accuracies are on %d %s.", store.split("val").images, HELD_OUT_NOTICE)
        else:
            for each in {each.size: each for each in self.sources if each.split == "val"}.values():
                warn_if_lossy(each)
        phases = {epoch.phase for epoch in plan_epochs(recipe, store.split("train").images)}
        self.shards = {phase: shards_of(world.rank, world.size, recipe.ranks, phase.batch) for phase in phases}
        self.training = {
            phase: training_planner(images["train", str(phase.source)], recipe, phase, seed, framing)
            for phase in phases
        }
        self.validation = {
            phase: validation_planner(images["val", str(phase.val_source)], phase, world, framing) for phase in phases
        }

    def plans(self, epochs: Sequence[Epoch], first_step: int) -> Iterator[Plan]:
        for epoch in epochs:
            training = self.training[epoch.phase]
            validation = self.validation[epoch.phase]
            for step in range(first_step if epoch is epochs[0] else 0, epoch.steps):
                for shard in self.shards[epoch.phase]:
                    plan = training.plan(epoch.number, step * epoch.global_batch + shard.start, shard.images)
                    yield replace(plan, place=Place("train", epoch.number, step))
            for step, batch in enumerate(validation.batches if epoch.validates else ()):
                yield replace(validation.plan(batch), place=Place("val", epoch.number, step))


def training_planner(
    images: StoredImages, recipe: Recipe, phase: Phase, seed: int, framing: Framing | None = None
) -> TrainingPlanner:
    augmenting = recipe.model_dump(include={"flip", "randaugment", "randaugment_ops", "color_jitter", "random_erasing"})
    weighted = images.balanced if recipe.sampling == "balanced" else None
    fitting = (framing or Framing()).model_dump(include={"interpolation", "resize_mode"})
    fitting |= recipe.model_dump(include=set(fitting), exclude_none=True)
    return TrainingPlanner(images, phase.size, phase.min_scale, seed, weighted=weighted, **augmenting, **fitting)


def validation_planner(
    images: StoredImages, phase: Phase, world: World, framing: Framing | None = None
) -> ValidationPlanner:
    batch = min(phase.batch, VAL_BATCH)
    return ValidationPlanner(images, phase.val_size, batch, phase.rect_val, world.rank, world.size, framing)


def refuse_long_images(images: StoredImages, recipe: Recipe) -> None:
    """Crops are nearly square, so a network would never see the ends of such images."""
    index = images.column.index[:: len(images) // 10_000 + 1]
    height, width = index["height"], index["width"]
    share = (np.maximum(height, width) > LONG_RATIO * np.minimum(height, width)).mean()
    if share >= MOST_LONG_SHARE:
        squares = " --set rect_val=false" * any(phase.rect_val for phase in recipe.phases)
        raise UserError(
            f"{share:.0%} of the images are twice as long as they are wide or more, and crops would lose "
            f"their ends. To train on them whole, add --set resize_mode=squash{squares}, or pad to keep their shapes. "
            "If the ends do not matter, add --set resize_mode=crop."
        )


def _open_pinned(store: Store, split: str, wanted: str, pin: ChosenSize) -> StoredImages:
    column = store.split(split).columns.get(str(pin.size))
    if column is None or column.index_crc != pin.checksum:
        raise UserError(
            f"This run reads {split} images of size {pin.size}, and {store.root} "
            f"{'lacks them' if column is None else 'has them with other pixels'}. "
            "Use the store that the run began with, on every machine, or choose another --out."
        )
    size = parse_size(str(pin.size))
    if str(size) != wanted:
        which = "next size up" if size_rank(size) > size_rank(parse_size(wanted)) else "largest training size"
        log.info("The recipe asks for %s images of size %s; reading the %s, %s.", split, wanted, which, size)
    return StoredImages(store, split, size)


def training_shape(phase: Phase) -> Hashable:
    """Return a key that is equal for phases whose steps take the same time."""
    return phase.size, phase.batch, phase.source


def validation_shape(phase: Phase) -> Hashable:
    return phase.val_size, phase.batch, phase.val_source, phase.rect_val
