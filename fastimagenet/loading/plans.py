"""What each batch holds: which images, and which crop of each. No pixel is touched here."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastimagenet.errors import UserError
from fastimagenet.loading.sampling import RANDAUGMENT_CHOICES, derive_key, draw_crops, draw_integers, shuffle
from fastimagenet.pixels.crops import CROP
from fastimagenet.pixels.regions import find_regions
from fastimagenet.schedule.recipe import Flip
from fastimagenet.store.format import INDEX_RECORD, Size
from fastimagenet.store.reader import Store

VAL_RESIZE = 1.14  # the short side, over the crop
RECT_GROUP = 128  # fixed, so that accuracy does not depend on the hardware
RECT_MULTIPLE = 8


class StoredImages:
    """One split at one stored size."""

    def __init__(self, store: Store, split: str, size: Size) -> None:
        self.store, self.split, self.size = store, split, size
        self.column = store.column(split, size)
        self.labels = store.labels(split)

    def __len__(self) -> int:
        return len(self.column)

    def damaged(self, sample: int) -> UserError:
        return UserError(
            f"{self.column.path} is damaged: {self.store.name_of(self.split, sample)} does not decode. "
            + self.store.repair_advice(self.split, self.size)
        )


class Augmentation(NamedTuple):
    """RandAugment for one batch."""

    magnitude: int
    choices: np.ndarray  # for each image, an operation for each turn


class Place(NamedTuple):
    """Where a batch belongs in a run."""

    split: str
    epoch: int
    step: int  # within that epoch's training or validation


@dataclass(frozen=True, eq=False)
class Plan:
    images: StoredImages
    samples: np.ndarray
    records: np.ndarray  # of the store's index, one for each sample
    crops: np.ndarray
    shape: tuple[int, int]  # height and width of the batch
    augmentation: Augmentation | None = None
    place: Place | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def regions(self) -> np.ndarray:
        return find_regions(self.records, self.crops, self.shape)

    @property
    def labels(self) -> np.ndarray:
        return self.images.labels.take(self.samples).astype(np.int64)


@dataclass(frozen=True)
class TrainingPlanner:
    images: StoredImages
    size: int
    min_scale: float
    seed: int
    flip: Flip = "random"
    randaugment: int = 0
    randaugment_ops: int = 2

    def plan(self, epoch: int, start: int, count: int) -> Plan:
        """Positions `start:start + count` of an epoch. Past the end the order wraps round, with fresh crops."""
        samples, crops = np.empty(count, np.intp), np.empty(count, CROP)
        shuffle(derive_key("order", self.seed, epoch), len(self.images), start, samples)
        records = self.images.column.index.take(samples)
        draw_crops(derive_key("crop", self.seed, epoch), start, records, float(self.min_scale), crops)
        if self.flip == "alternating":
            crops["flip"] = (_draw(derive_key("flip", self.seed), samples, 2, 1)[:, 0] + epoch) % 2
        elif self.flip == "none":
            crops["flip"] = False
        augmentation = None
        if self.randaugment:
            key, positions = derive_key("randaugment", self.seed, epoch), np.arange(start, start + count)
            choices = _draw(key, positions, RANDAUGMENT_CHOICES, self.randaugment_ops)
            augmentation = Augmentation(self.randaugment, choices)
        return Plan(self.images, samples, records, crops, (self.size, self.size), augmentation)


def _draw(key: int, counters: np.ndarray, below: int, each: int) -> np.ndarray:
    drawn = np.empty((len(counters), each), np.intp)
    draw_integers(key, counters, below, drawn)
    return drawn


# Compile the kernels, or load them from their cache, now and not on the way to the first batch.
shuffle(0, 1, 0, np.empty(0, np.intp))
draw_crops(0, 0, np.empty(0, INDEX_RECORD), 1.0, np.empty(0, CROP))


class ValidationBatch(NamedTuple):
    samples: np.ndarray
    shape: tuple[int, int]

    @property
    def pixels(self) -> int:
        return len(self.samples) * math.prod(self.shape)


class ValidationPlanner:
    """Each image exactly once. Ranks are dealt whole batches, so every batch is the same at any world size."""

    def __init__(
        self, images: StoredImages, size: int, batch: int, rect: bool, rank: int = 0, world_size: int = 1
    ) -> None:
        self.images, self.size = images, size
        groups = _by_aspect_ratio(images, size) if rect else [ValidationBatch(np.arange(len(images)), (size, size))]
        self.all_batches = [
            ValidationBatch(samples[start : start + batch], shape)
            for samples, shape in groups
            for start in range(0, len(samples), batch)
        ]
        self.batches = self.all_batches[rank::world_size]
        self.largest = max(self.all_batches, key=lambda each: each.pixels)
        self.pixels = sum(each.pixels for each in self.batches)

    def plan(self, batch: ValidationBatch) -> Plan:
        """What torchvision's Resize and then CenterCrop give, as one window of each stored image."""
        records = self.images.column.index.take(batch.samples)
        short = np.minimum(records["height"], records["width"])
        crops = np.zeros(len(records), CROP)
        for origin, side, wanted in (("top", "height", batch.shape[0]), ("left", "width", batch.shape[1])):
            resized = int(VAL_RESIZE * self.size) * records[side].astype(np.int64) // short
            # A rectangle can be longer than an image of its group, which then gets black bars.
            offset = np.where(resized >= wanted, np.rint((resized - wanted) / 2), -((wanted - resized) // 2))
            crops[origin], crops[side] = offset * records[side] / resized, wanted * (records[side] / resized)
        return Plan(self.images, batch.samples, records, crops, batch.shape)


def _by_aspect_ratio(images: StoredImages, size: int) -> list[ValidationBatch]:
    ratios = images.column.index["width"] / images.column.index["height"]
    order = np.argsort(ratios, kind="stable")
    groups = []
    for start in range(0, len(order), RECT_GROUP):
        samples = order[start : start + RECT_GROUP]
        ratio = float(ratios[samples].mean())
        long = int(size * max(ratio, 1 / ratio)) // RECT_MULTIPLE * RECT_MULTIPLE
        groups.append(ValidationBatch(samples, (long, size) if ratio < 1 else (size, long)))
    return groups
