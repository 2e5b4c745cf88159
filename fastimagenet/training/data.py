"""The batches of a whole run: which stored images it reads, how its ranks share a step, and in what order."""

import logging
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.filesize import decimal

from fastimagenet.data.loader.framing import Framing
from fastimagenet.data.loader.plans import Place, Plan, TrainingPlanner, ValidationPlanner
from fastimagenet.data.loader.prefetch import Batch, Prefetcher
from fastimagenet.data.loader.renderer import PhaseGroup, Renderer
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.format import Size, parse_size, size_rank, sorted_sizes
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError, some_of
from fastimagenet.inference.options import VAL_BATCH
from fastimagenet.inference.validation import scored_labels, warn_if_lossy
from fastimagenet.recipe import Epoch, Phase, Recipe, plan_epochs
from fastimagenet.runs.inputs import ChosenSize
from fastimagenet.runs.locate import local_store
from fastimagenet.runs.metrics import HELD_OUT_NOTICE, Target, measures_for

LONG_RATIO = 1.9  # 16:9 passes, and 2:1 does not
MOST_LONG_SHARE = 0.25
# After each epoch of a schedule-free run, its first batches come again, to measure BatchNorm's statistics anew.
AGAIN = "train again"  # which sorts between "train" and "val"
IMAGES_AGAIN = 8192
MOST_STEPS_AGAIN = 50
PLANNER_KEYS = {
    *("ranks", "repeats", "crop_ratio", "flip", "auto_augment", "randaugment", "randaugment_ops", "color_jitter"),
    *("random_erasing", "erasing_mode", "erasing_count"),
}

ChosenSizes = dict[str, dict[str, ChosenSize]]  # by split, then by the size that the recipe asks for
Take = Callable[[], Batch]

log = logging.getLogger(__name__)


class Shard(NamedTuple):
    """One forward and backward pass: what one of the recipe's ranks does in a step."""

    number: int  # the recipe's rank
    start: int  # in the global batch
    images: int
    weight: float  # its images over the mean shard's


class RunData:
    """`plans` is the one order of a run's batches. A single prefetcher follows it, and so never pauses between them."""

    def __init__(
        self, store: Store, sizes: ChosenSizes, recipe: Recipe, seed: int, world: World, framing: Framing | None = None
    ) -> None:
        images = {
            (split, wanted): _open_chosen(store, split, wanted, chosen)
            for split, by_size in sizes.items()
            for wanted, chosen in by_size.items()
        }
        self.sources = list(images.values())
        self.classes = len(store.classes)
        self._most_steps_again = MOST_STEPS_AGAIN if recipe.optimizer == "schedule-free-adamw" else 0
        if recipe.holdout:
            log.info("Accuracies are on %d %s.", store.split("val").images, HELD_OUT_NOTICE)
        else:
            for each in {each.size: each for each in self.sources if each.split == "val"}.values():
                warn_if_lossy(each)
        if store.multi_label and "val" in sizes:
            _announce_multi_label(next(each for each in self.sources if each.split == "val"))
        self.shards: dict[Phase, list[Shard]] = {}
        self.training: dict[Phase, TrainingPlanner] = {}
        self.validation: dict[Phase, ValidationPlanner] = {}
        for phase in {epoch.phase for epoch in plan_epochs(recipe, store.split("train").images)}:
            self.shards[phase] = shards_of(world.rank, world.size, recipe.ranks, phase.batch)
            self.training[phase] = training_planner(images["train", str(phase.source)], recipe, phase, seed, framing)
            if "val" in sizes:
                self.validation[phase] = validation_planner(images["val", str(phase.val_source)], phase, world, framing)
        self._coming: deque[tuple[int, str]] = deque()  # the epoch and split of each batch that the prefetcher has

    def plans(self, epochs: Sequence[Epoch], first_step: int) -> Iterator[Plan]:
        for epoch in epochs:
            for step in range(first_step if epoch is epochs[0] else 0, epoch.steps):
                for shard in self.shards[epoch.phase]:
                    yield plan_of_shard(self.training[epoch.phase], epoch, step, shard)
            for step in range(min(epoch.steps, self._most_steps_again, math.ceil(IMAGES_AGAIN / epoch.global_batch))):
                for shard in self.shards[epoch.phase]:
                    plan = plan_of_shard(self.training[epoch.phase], epoch, step, shard)
                    yield replace(plan, place=Place(AGAIN, epoch.number, step))
            validation = self.validation[epoch.phase]
            for step, batch in enumerate(validation.batches if epoch.validates else ()):
                yield replace(validation.plan(batch), place=Place("val", epoch.number, step))

    def follow(self, prefetcher: Prefetcher, epochs: Sequence[Epoch], first_step: int) -> None:
        """Set `prefetcher` to work on `epochs`. The two methods below then `take` from it."""

        def noted_plans() -> Iterator[Plan]:
            for plan in self.plans(epochs, first_step):
                assert plan.place
                self._coming.append((plan.place.epoch, plan.place.split))
                yield plan

        prefetcher.follow(noted_plans())

    def steps(self, epoch: Epoch, take: Take) -> Iterator[tuple[int, Take]]:
        """Yield the number of each step that `epoch` has left, and what takes its batches, one for each shard."""
        for number, batches in groupby(self._batches(epoch, "train", take), attrgetter("place.step")):
            yield number, partial(_next_batch, batches)

    def batches_again(self, epoch: Epoch, take: Take) -> Iterator[Batch]:
        return self._batches(epoch, AGAIN, take)

    def validation_batches(self, epoch: Epoch, take: Take) -> Take:
        return partial(_next_batch, self._batches(epoch, "val", take))

    def phase_groups(self, epochs: Sequence[Epoch]) -> list[PhaseGroup]:
        """Group `epochs` by the stored sizes that they read."""

        def sources(epoch: Epoch) -> list[StoredImages]:
            return [self.training[epoch.phase].images, self.validation[epoch.phase].images]

        groups = [list(group) for _, group in groupby(epochs, lambda epoch: [each.size for each in sources(epoch)])]
        return [
            PhaseGroup(
                sources(group[0])[: 1 + any(epoch.validates for epoch in group)],
                sorted({epoch.phase_number for epoch in group}),
            )
            for group in groups
        ]

    def _batches(self, epoch: Epoch, split: str, take: Take) -> Iterator[Batch]:
        """Earlier batches that the loop has left out are dropped."""
        wanted = epoch.number, split
        while self._coming and self._coming[0] <= wanted:  # "train" sorts before "val"
            if self._coming.popleft() == wanted:
                yield take()
            else:
                take()


def _announce_multi_label(validation: StoredImages) -> None:
    store = validation.store
    scored = scored_labels(validation).counts()
    log.info("The store is multi-label: each class has a sigmoid of its own, and the scores are mAP and micro F1.")
    for split, counts, effect in (
        ("training", store.class_sets("train").counts(), "cannot be learnt"),
        ("validation", scored, "mAP leaves out"),
    ):
        if missing := [store.classes[label] for label in np.flatnonzero(counts == 0)]:
            log.warning("No %s image has %s, which %s.", split, some_of(missing), effect)


def _next_batch(batches: Iterator[Batch]) -> Batch:
    """A StopIteration could pass for the end of some loop."""
    if (batch := next(batches, None)) is None:
        raise RuntimeError("A step or a validation ran out of batches.")
    return batch


def plan_of_shard(planner: TrainingPlanner, epoch: Epoch, step: int, shard: Shard) -> Plan:
    plan = planner.plan(epoch.number, step * epoch.global_batch + shard.start, shard.images)
    return replace(plan, place=Place("train", epoch.number, step))


def training_planner(
    images: StoredImages, recipe: Recipe, phase: Phase, seed: int, framing: Framing | None = None
) -> TrainingPlanner:
    options = recipe.model_dump(include=PLANNER_KEYS)
    weighted = images.balanced if recipe.sampling == "balanced" else None
    fitting = {"interpolation", "resize_mode", "mean"}
    options |= (framing or Framing()).model_dump(include=fitting)
    options |= {key: value for key, value in recipe.model_dump(include=fitting).items() if value}
    return TrainingPlanner(images, phase.size, phase.min_scale, seed, weighted=weighted, batch=phase.batch, **options)


def validation_planner(
    images: StoredImages, phase: Phase, world: World, framing: Framing | None = None
) -> ValidationPlanner:
    batch = min(phase.batch, VAL_BATCH)
    return ValidationPlanner(images, phase.val_size, batch, phase.rect_val, world.rank, world.size, framing)


def training_shape(phase: Phase) -> Hashable:
    """Return a key that is equal for phases whose steps take the same time."""
    return phase.size, phase.batch, phase.source


def validation_shape(phase: Phase) -> Hashable:
    return phase.val_size, phase.batch, phase.val_source, phase.rect_val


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


def require_one_pass_for_sync_bn(recipe: Recipe, processes: int) -> None:
    """Passes that follow each other cannot share their statistics."""
    if recipe.sync_bn and processes < recipe.ranks:
        raise UserError(
            f"sync_bn needs the whole global batch at once, and so a process for each of the recipe's {recipe.ranks} "
            f"ranks, not {processes} in all. If it fits in memory, add --set ranks={processes} and multiply each batch "
            f"by {recipe.ranks / processes:g}, which keeps the statistics. Otherwise add --set sync_bn=false."
        )


def check_processes(recipes: Sequence[Recipe], processes: int) -> None:
    """For a launcher: refuse or warn as the ranks would, but before a queue or a bill."""
    for recipe in recipes:
        require_one_pass_for_sync_bn(recipe, processes)
        for phase in recipe.phases:
            shards_of(0, processes, recipe.ranks, phase.batch)
    for ranks in {recipe.ranks for recipe in recipes}:
        warn_unless_divided(ranks, processes)


def store_for(data: str | Path, recipe: Recipe, run: str | Path | None) -> Store:
    """Return the images that `recipe` trains and validates on, staged first if they are on S3."""
    store = subset(local_store(data, recipe, run), recipe.classes or None, recipe.fraction, recipe.holdout)
    main, second = measures = measures_for(store.multi_label)
    if recipe.stop_at and Target.parse(recipe.stop_at).measure not in measures:
        raise UserError(
            f'stop_at is "{recipe.stop_at}", and a run on this store measures {main.name} and {second.name}. Give one '
            f'of those, as with --set stop_at="{main.key}=80", or no target, with --set stop_at=""'
        )
    return store


def choose_sizes(
    store: Store, recipe: Recipe, prep_options: str | None = None, splits: Sequence[str] = ("train", "val")
) -> ChosenSizes:
    """Choose the stored size for each that `recipe` asks for. A resumed run reads the same, even if more are packed."""

    def choose(split: str, wanted: Size) -> ChosenSize:
        size = store.size_at_least(split, wanted, prep_options)
        return ChosenSize(size=size, checksum=store.split(split).columns[str(size)].index_crc)

    asked = recipe.stored_sizes()
    return {split: {str(wanted): choose(split, wanted) for wanted in sorted_sizes(asked[split])} for split in splits}


def _open_chosen(store: Store, split: str, wanted: str, chosen: ChosenSize) -> StoredImages:
    column = store.split(split).columns.get(str(chosen.size))
    if column is None or column.index_crc != chosen.checksum:
        raise UserError(
            f"This run reads {split} images of size {chosen.size}, and {store.root} "
            f"{'lacks them' if column is None else 'has them with other pixels'}. "
            "Use the store that the run began with, on every machine, or choose another --out."
        )
    size = parse_size(str(chosen.size))
    if str(size) != wanted:
        which = "next size up" if size_rank(size) > size_rank(parse_size(wanted)) else "largest training size"
        log.info("The recipe asks for %s images of size %s; reading the %s, %s.", split, wanted, which, size)
    return StoredImages(store, split, size)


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


def announce_loaders(renderer: Renderer, groups: Sequence[PhaseGroup]) -> list[dict[str, Any]]:
    """Say which path each group of phases takes, and return the same for run.json."""
    record = []
    lines = []
    for number, (sources, phases) in enumerate(groups):
        paths = {images: renderer.path_of(images, number) for images in sources}
        record.append({"phases": phases} | {images.split: path for images, path in paths.items()})
        title = f"phase {phases[0]}" if len(phases) == 1 else f"phases {phases[0]} to {phases[-1]}"
        lines.append(f"Loader for {title}: {', '.join(_described(*each) for each in paths.items())}.")
    all_on_cpu = {each.get(split, "cpu") for each in record for split in ("train", "val")} == {"cpu"}
    for line in ["Loader for every phase: cpu."] if all_on_cpu else lines:
        log.info("%s", line)
    return record


def _described(images: StoredImages, path: str) -> str:
    held = f", {decimal(images.column.nbytes)}" if path == "resident" else ""
    return f"{path} for {images} ({images.column.encoding}{held})"
