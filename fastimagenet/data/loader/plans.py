"""What each batch holds: which images, and which crop of each. No pixel is touched here."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastimagenet.data.loader.framing import Framing
from fastimagenet.data.loader.policies import draw_operations, jitter_operations
from fastimagenet.data.loader.sampling import (
    CROP_RATIO,
    RANDAUGMENT_CHOICES,
    WeightedImages,
    derive_key,
    draw_crops,
    draw_erased_boxes,
    draw_jitter,
    integers,
    shuffle,
    uniforms,
)
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import IMAGENET_MEAN
from fastimagenet.data.pixels.crops import CROP, find_regions
from fastimagenet.recipe.keys import ErasingMode, Flip, Interpolation, ResizeMode

RECT_GROUP = 128  # fixed, so that accuracy does not depend on the hardware
RECT_MULTIPLE = 8
MAX_RECT_RATIO = 5  # of the long side to the short one
IMAGENET_VAL = (50_000, 1_000)  # images and classes
_FINE_SQUARE = 4096  # pixels, so that a crop's share of a side is exact


class Augmentation(NamedTuple):
    """torchvision's RandAugment for one batch."""

    magnitude: int
    choices: np.ndarray  # for each image, the operations to apply, in order


class Place(NamedTuple):
    """Where a batch belongs in a run."""

    split: str
    epoch: int
    step: int  # within that epoch's training or validation


@dataclass(frozen=True, eq=False)
class Plan:
    """All that decides one batch's pixels."""

    images: StoredImages
    samples: np.ndarray  # positions in `images`
    records: np.ndarray  # of the store's index, one for each sample
    crops: np.ndarray
    shape: tuple[int, int]  # height and width of the batch
    augmentation: Augmentation | None = None
    place: Place | None = None
    jitter: np.ndarray | None = None  # three blends for each image
    erased: np.ndarray | None = None  # boxes for each image
    unpadded: np.ndarray | None = None  # the box that each image fills, where the rest is to have the mean colour
    operations: np.ndarray | None = None  # for each image, those of `auto_augment` in order

    def __len__(self) -> int:
        return len(self.samples)

    def regions(self) -> np.ndarray:
        """Return the (top, left, height, width) of the stored pixels that each crop reads."""
        return find_regions(self.records, self.crops, self.shape)

    def row_bytes(self) -> np.ndarray:
        """Return the bytes in a row of each image's pixels or blocks."""
        side, unit_bytes = self.images.layout
        return -(-self.records["width"].astype(np.int64) // side) * unit_bytes

    @property
    def labels(self) -> np.ndarray:
        return self.images.labels_of(self.samples)

    @property
    def indices(self) -> np.ndarray:
        return self.images.store.indices(self.images.split, self.samples)


@dataclass(frozen=True)
class TrainingPlanner:
    """Plans random crops of shuffled images. Any part of any epoch can be planned without the rest."""

    images: StoredImages
    size: int
    min_scale: float
    seed: int
    flip: Flip = "random"
    randaugment: int = 0
    randaugment_ops: int = 2
    color_jitter: float = 0.0
    random_erasing: float = 0.0
    weighted: WeightedImages | None = None
    interpolation: Interpolation = "bilinear"
    resize_mode: ResizeMode = "crop"
    crop_ratio: tuple[float, float] = CROP_RATIO
    auto_augment: str = ""
    mean: tuple[float, ...] = IMAGENET_MEAN  # the colour that timm's RandAugment fills with
    erasing_mode: ErasingMode = "const"
    erasing_count: int = 1
    repeats: int = 1
    ranks: int = 1  # that the repeats are dealt to
    batch: int = 1  # of each rank

    def plan(self, epoch: int, start: int, count: int) -> Plan:
        """Plan positions `start:start + count` of an epoch. Past the end the order wraps round, with fresh crops."""
        return self.crop(self.samples(epoch, start, count), epoch, start)

    def samples(self, epoch: int, start: int, count: int) -> np.ndarray:
        """Return the images at positions `start:start + count` of an epoch."""
        if self.repeats == 1:
            return self._in_order(epoch, start, count)
        # The order has each image several times in a row, and is dealt to the ranks like cards.
        step, within = np.divmod(np.arange(start, start + count), self.ranks * self.batch)
        rank, row = np.divmod(within, self.batch)
        places = ((step * self.batch + row) * self.ranks + rank) // self.repeats
        first = int(places.min())
        return self._in_order(epoch, first, int(places.max()) + 1 - first)[places - first]

    def _in_order(self, epoch: int, start: int, count: int) -> np.ndarray:
        shuffled = np.empty(count, np.intp)
        shuffle(derive_key("order", self.seed, epoch), len(self.images), start, shuffled)
        if self.weighted is None:
            return shuffled
        fractions = uniforms(derive_key("weighted", self.seed, epoch), np.arange(start, start + count), 1)
        return self.weighted.at(shuffled + fractions[:, 0])

    def crop(self, samples: np.ndarray, epoch: int, start: int, view: int = 0) -> Plan:
        """Draw a crop and augmentations for `samples`, which lie from position `start`. Each view has its own."""

        def key(purpose: str) -> int:
            return derive_key(purpose, self.seed, epoch, *([view] if view else []))

        records = self.images.column.index.take(samples)
        crops = np.zeros(len(samples), CROP)
        ratios = (float(self.crop_ratio[0]), float(self.crop_ratio[1]))
        if self.resize_mode == "crop":
            draw_crops(key("crop"), start, records, float(self.min_scale), ratios, crops)
        else:
            _draw_shares(key("crop"), start, records, float(self.min_scale), ratios, self.resize_mode == "pad", crops)
        if self.flip == "alternating":
            crops["flip"] = (integers(derive_key("flip", self.seed), samples, 2, 1)[:, 0] + epoch) % 2
        elif self.flip == "none":
            crops["flip"] = False
        positions = np.arange(start, start + len(samples))
        if self.interpolation == "random":
            crops["bicubic"] = integers(key("interpolation"), positions, 2, 1)[:, 0]
        else:
            crops["bicubic"] = self.interpolation == "bicubic"
        augmentation = operations = jitter = erased = None
        if self.randaugment:
            choices = integers(key("randaugment"), positions, RANDAUGMENT_CHOICES, self.randaugment_ops)
            augmentation = Augmentation(self.randaugment, choices)
        if self.color_jitter:
            jitter = draw_jitter(key("jitter"), positions, self.color_jitter)
        if self.auto_augment:
            operations = draw_operations(
                key("auto_augment"), positions, self.auto_augment, self.size, self.interpolation, self.mean
            )
            if jitter is not None:
                operations = np.hstack([operations, jitter_operations(jitter)])
                jitter = None
        if self.random_erasing:
            erased = draw_erased_boxes(
                key("erase"), positions, self.random_erasing, self.size, self.erasing_mode, self.erasing_count
            )
        shape = (self.size, self.size)
        unpadded = _filled_boxes(records, crops, shape) if self.resize_mode == "pad" else None
        return Plan(
            self.images, samples, records, crops, shape, augmentation, None, jitter, erased, unpadded, operations
        )


def _draw_shares(
    key: int,
    start: int,
    records: np.ndarray,
    min_scale: float,
    ratios: tuple[float, float],
    pad: bool,
    crops: np.ndarray,
) -> None:
    """Draw crops as if each image were a square, so that they reach all of it however long it is.

    With `pad`, each crop then grows about its centre until it no longer distorts the image.
    """
    squares = np.zeros_like(records)
    squares["height"] = squares["width"] = _FINE_SQUARE
    draw_crops(key, start, squares, min_scale, ratios, crops)
    for origin, side in (("top", "height"), ("left", "width")):
        first = crops[origin] / _FINE_SQUARE
        share = crops[side] / _FINE_SQUARE
        if pad:
            crops[side] = share * np.maximum(records["height"], records["width"])
            crops[origin] = (first + share / 2) * records[side] - crops[side] / 2
        else:
            crops[origin] = np.floor(first * records[side])
            crops[side] = np.ceil((first + share) * records[side]) - crops[origin]
    crops["confined"] = not pad


def _filled_boxes(records: np.ndarray, crops: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the (top, left, height, width) of the output pixels whose centres lie within each image."""
    starts = []
    lengths = []
    for origin, side, count in (("top", "height", shape[0]), ("left", "width", shape[1])):
        step = crops[side] / count
        starts.append(np.ceil(-crops[origin] / step - 0.5).clip(0, count))
        lengths.append(np.floor((records[side] - crops[origin]) / step + 0.5).clip(0, count) - starts[-1])
    starts[1] = np.where(crops["flip"], shape[1] - starts[1] - lengths[1], starts[1])
    return np.stack([*starts, *lengths], axis=1).astype(np.intp)


class ValidationBatch(NamedTuple):
    samples: np.ndarray
    shape: tuple[int, int]

    @property
    def pixels(self) -> int:
        return len(self.samples) * math.prod(self.shape)


class ValidationPlanner:
    """Plans each image exactly once. Ranks get whole batches, so every batch is the same at any world size."""

    def __init__(
        self,
        images: StoredImages,
        size: int,
        batch: int,
        rect: bool,
        rank: int = 0,
        world_size: int = 1,
        framing: Framing | None = None,
    ) -> None:
        self.images = images
        self.size = size
        self.framing = (framing or Framing()).replace(size=size)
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
        return centre_plan(self.images, self.framing, batch)


def centre_plan(images: StoredImages, framing: Framing, batch: ValidationBatch) -> Plan:
    records = images.column.index.take(batch.samples)
    crops, unpadded = centre_crops(records, framing, batch.shape)
    return Plan(images, batch.samples, records, crops, batch.shape, unpadded=unpadded)


def centre_crops(records: np.ndarray, framing: Framing, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return what resizing and then cutting the centre give, as one window of each image, and a plan's `unpadded`.

    A rectangle can be longer than an image of its group, which then gets black bars.
    """
    sides = np.stack([records["height"], records["width"]]).astype(np.int64)
    wanted = np.array(shape)[:, None]
    resized = framing.resized(sides)
    crops = np.zeros(len(records), CROP)
    crops["top"], crops["left"] = framing.margins(resized, wanted) * sides / resized
    crops["height"], crops["width"] = wanted * (sides / resized)
    crops["bicubic"] = framing.interpolation == "bicubic"
    return crops, _filled_boxes(records, crops, shape) if framing.resize_mode == "pad" else None


def own_rectangle(height: int, width: int, size: int) -> tuple[int, int]:
    """Return the rectangle that follows one picture's aspect ratio."""
    ratio = min(max(height, width) / min(height, width), MAX_RECT_RATIO)
    long = max(int(size * ratio) // RECT_MULTIPLE * RECT_MULTIPLE, size)
    return (long, size) if width < height else (size, long)


def _by_aspect_ratio(images: StoredImages, size: int) -> list[ValidationBatch]:
    """Give each group of similar images a rectangle of their mean shape."""
    ratios = images.column.index["width"] / images.column.index["height"]
    order = np.argsort(ratios, kind="stable")
    # Accuracies on ImageNet are published for the rectangles that all of its images give.
    limit = math.inf if (len(images), len(images.store.classes)) == IMAGENET_VAL else MAX_RECT_RATIO
    groups = []
    for start in range(0, len(order), RECT_GROUP):
        group = order[start : start + RECT_GROUP]
        # Banners get rectangles of their own. In the mean, one would give the rest of its group black bars.
        too_tall = ratios[group] < 1 / limit
        too_wide = ratios[group] > limit
        for samples in filter(len, (group[too_tall], group[~too_tall & ~too_wide], group[too_wide])):
            ratio = float(ratios[samples].mean())
            long = int(size * min(max(ratio, 1 / ratio), limit)) // RECT_MULTIPLE * RECT_MULTIPLE
            groups.append(ValidationBatch(samples, (long, size) if ratio < 1 else (size, long)))
    return groups
