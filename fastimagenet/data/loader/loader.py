"""The loader for other people's training loops."""

import itertools
import logging
import math
import operator
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, SupportsInt, get_args

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from fastimagenet.data.loader.framing import Framing, centre_filter
from fastimagenet.data.loader.normalise import IMAGENET_MEAN, IMAGENET_STD, Normalisation
from fastimagenet.data.loader.plans import Plan, TrainingPlanner, ValidationBatch, ValidationPlanner, joined
from fastimagenet.data.loader.prefetch import Batch, Prefetcher, make_renderer
from fastimagenet.data.loader.renderer import Stage
from fastimagenet.data.loader.sampling import WeightedImages
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.format import Size, parse_size, size_rank
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset
from fastimagenet.distributed import ranks
from fastimagenet.errors import UserError
from fastimagenet.options import RendererName
from fastimagenet.recipe.recipe import Interpolation, ResizeMode
from fastimagenet.utils.files import user_path

log = logging.getLogger(__name__)


class PassPlanner:
    """Combines either order, shuffled or stored, with either kind of crop, random or central."""

    def __init__(
        self,
        random: TrainingPlanner,
        framing: Framing,
        batch: int,
        rank: int,
        world_size: int,
        *,
        shuffle: bool,
        augment: bool,
        rect: bool,
        views: int,
        drop_last: bool,
    ) -> None:
        self._random = random
        self._batch = batch
        self._rank = rank
        self._world_size = world_size
        self._shuffle = shuffle
        self._augment = augment
        self._views = views
        self._ordered = ValidationPlanner(random.images, random.size, batch, rect, rank, world_size, framing)
        if drop_last:
            self.steps = len(random.images) // (batch * world_size)
        else:
            self.steps = math.ceil(len(random.images) / (batch * world_size)) if shuffle else len(self._ordered.batches)
        self.images = self.steps * batch if shuffle or drop_last else sum(len(b.samples) for b in self._ordered.batches)

    def samples(self, epoch: int, step: int) -> np.ndarray:
        if self._shuffle:
            return self._random.samples(epoch, self._start(step), self._batch)
        return self._ordered.batches[step].samples

    def plan(self, epoch: int, step: int) -> Plan:
        """Plan one batch. With several views, it holds all the first views, then all the second, and so on."""
        samples = self.samples(epoch, step)
        size = self._random.size
        if self._augment:
            return joined([self._random.crop(samples, epoch, self._start(step), view) for view in range(self._views)])
        shape = (size, size) if self._shuffle else self._ordered.batches[step].shape
        return self._ordered.plan(ValidationBatch(samples, shape))

    def plans_from(self, first_epoch: int, first_step: int) -> Iterator[Plan]:
        for epoch in itertools.count(first_epoch):
            for step in range(first_step if epoch == first_epoch else 0, self.steps):
                yield self.plan(epoch, step)

    def _start(self, step: int) -> int:
        return (step * self._world_size + self._rank) * self._batch


class Position(NamedTuple):
    epoch: int
    step: int


class Dataset:
    """Describes a Loader's images on all ranks, in the store's order. Only the Loader gives their pixels."""

    def __init__(self, images: StoredImages) -> None:
        self._images = images
        self.classes = images.store.classes

    def __len__(self) -> int:
        return len(self._images)

    @cached_property
    def targets(self) -> torch.Tensor:
        """The label of each image."""
        return torch.from_numpy(self._images.labels.astype(np.int64))

    @cached_property
    def indices(self) -> torch.Tensor:
        """The position of each image in its split of the whole store."""
        return torch.from_numpy(self._images.store.indices(self._images.split, np.arange(len(self))))


class Sampler:
    """Holds a Loader's epoch. Iterating gives this rank's images of the next pass, as positions in `dataset`."""

    def __init__(self, planner: PassPlanner, dataset: Dataset) -> None:
        self._planner = planner
        self.dataset = dataset
        self.start = Position(0, 0)  # of the next pass
        self.reached = Position(0, 0)  # after the last batch that was taken

    def set_epoch(self, epoch: Any) -> None:
        """Choose the order and crops of the next pass."""
        try:
            whole = int(epoch) == epoch
        except (TypeError, ValueError, OverflowError, RuntimeError):
            whole = False
        if not whole:
            raise UserError(f"The epoch cannot be {epoch!r}. Give set_epoch a whole number.")
        if int(epoch) != self.start.epoch:  # or a loaded state would lose its place within the epoch
            self.start = Position(int(epoch), 0)
        self.reached = self.start

    def __len__(self) -> int:
        return self._planner.images

    def __iter__(self) -> Iterator[int]:
        epoch, first_step = self.start
        for step in range(first_step, self._planner.steps):
            yield from self._planner.samples(epoch, step).tolist()


class LabelledImages(NamedTuple):
    images: Any  # an N x 3 x H x W tensor, channels_last; with several views, a tuple of them
    labels: torch.Tensor


class IndexedImages(NamedTuple):
    images: Any
    labels: torch.Tensor
    indices: torch.Tensor  # each image's position in its split of the whole store


class Loader:
    """Batches of (images, labels) from a packed store; images are N x 3 x H x W and channels_last.

    `split="train"` shuffles globally, cuts random resized crops, flips, and fills the last batch by wrapping
    round. Each pass is the next epoch unless `set_epoch` says otherwise. `split="val"` gives the centre crop of
    each image exactly once, with a short last batch.

    Args:
        size: The side of the crops.
        source: The stored size to cut them from, or else the smallest above it. Defaults to `size`, and for
            centre crops to one that needs no enlarging, if there is one.
        batch: Images in a batch of this rank.
        workers: Threads. Defaults to this rank's share of the cores, less one on a GPU.
        normalize: Whether to give `dtype` floats, less `mean` and over `std`, or uint8.
        augment: Whether to cut random crops and flip them, or cut centre crops. Defaults to yes for "train".
        shuffle: Whether to shuffle, or give each image once in the store's order. Defaults to yes for "train".
        drop_last: Leave out the images that do not fill a last batch on every rank.
        indices: Give (images, labels, indices), with each image's position in its split of the whole store.
        views: The number of random crops of each image. With more than one, `images` is a tuple.
        classes: The names of the classes to keep. Labels count from 0 in this order.
        fraction: The share of each class's training images to keep.
        weights: How often to draw each image, relative to the others, or "balanced" for each class equally often.
        min_scale: The least share of an image's area that a random crop covers.
        color_jitter: How far brightness, contrast and saturation may change, such as 0.4.
        random_erasing: The share of images in which a random box is set to zero.
        rect: Cut centre crops as rectangles that follow the images' aspect ratios.
        crop_pct: The share of the resized image that a centre crop keeps. Defaults to 1 / 1.14, or to 1 with
            "squash" and "pad".
        interpolation: "bilinear", "bicubic", or "random" for either in random crops and bicubic in centre crops.
        resize_mode: "crop" cuts off a long image's ends, "squash" makes it a square, and "pad" fills it out to one.
        rank, world_size: This process's share of each epoch. They default to torch.distributed's or torchrun's.
        loader: Where the pixels are made: "auto", "cpu", "device", "dali" or "resident". All get the same crops.
            The attribute `path` says which is in use.
        read_ahead: Whether to request images from the disk early. Defaults to yes for a store too large to cache.
    """

    batch_sampler = None  # Lightning reads this from anything that has a sampler

    def __init__(
        self,
        data: str | os.PathLike[str],
        split: str = "train",
        size: int = 224,
        source: Size | None = None,
        batch: int = 256,
        workers: int | None = None,
        device: str | torch.device = "cpu",
        *,
        normalize: bool = True,
        dtype: torch.dtype = torch.float32,
        mean: tuple[float, ...] = IMAGENET_MEAN,
        std: tuple[float, ...] = IMAGENET_STD,
        augment: bool | None = None,
        shuffle: bool | None = None,
        drop_last: bool = False,
        indices: bool = False,
        views: int = 1,
        classes: Iterable[str] | None = None,
        fraction: float = 1.0,
        weights: ArrayLike | Literal["balanced"] | None = None,
        min_scale: float = 0.08,
        color_jitter: float = 0.0,
        random_erasing: float = 0.0,
        rect: bool = False,
        crop_pct: float | None = None,
        interpolation: Interpolation = "bilinear",
        resize_mode: ResizeMode = "crop",
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        loader: RendererName = "auto",
        read_ahead: bool | None = None,
    ) -> None:
        size, source, batch, workers, views, seed = map(_plain, (size, source, batch, workers, views, seed))
        self._default_share = _share(None, None) if rank is None and world_size is None else None
        rank, world_size = _share(_plain(rank), _plain(world_size))
        augment, shuffle = (split == "train" if each is None else each for each in (augment, shuffle))
        for holds, demand in (
            (size != "full" and parse_size(str(size)) == size, f"size must be a whole number of pixels, not {size!r}"),
            (isinstance(batch, int) and batch >= 1, f"batch must be a whole number from 1, not {batch!r}"),
            (isinstance(views, int) and views >= 1, f"views must be a whole number from 1, not {views!r}"),
            (workers is None or workers >= 1, f"workers must be 1 or more, not {workers}"),
            (0 < min_scale <= 1, f"min_scale must be above 0 and at most 1, not {min_scale}"),
            (0 <= color_jitter <= 1, f"color_jitter must be from 0 to 1, not {color_jitter}"),
            (0 <= random_erasing <= 1, f"random_erasing must be from 0 to 1, not {random_erasing}"),
            (0 <= rank < world_size, f"rank must be from 0 to {world_size - 1}, not {rank}"),
            (not rect or not (augment or shuffle), 'rect is for split="val", or augment=False with shuffle=False'),
            (crop_pct is None or 0.1 <= crop_pct <= 2, f"crop_pct must be from 0.1 to 2, not {crop_pct}"),
            (interpolation in get_args(Interpolation), 'interpolation must be "bilinear", "bicubic" or "random"'),
            (resize_mode in get_args(ResizeMode), 'resize_mode must be "crop", "squash" or "pad"'),
            (not rect or resize_mode == "crop", f'resize_mode="{resize_mode}" makes squares, so leave out rect'),
            (not (rect and drop_last), "rect makes batches of many sizes, so leave out drop_last"),
            (augment or views == 1, "several views of a centre crop would be equal, so give augment=True"),
            (augment or not (color_jitter or random_erasing), "color_jitter and random_erasing need augment=True"),
            (shuffle or weights is None, "weights need shuffle=True"),
            (not normalize or dtype.is_floating_point, "dtype must be a float type; normalize=False gives uint8"),
            (len(mean) == len(std) == 3 and min(std) > 0, "mean and std must be three numbers each, std above 0"),
            (max(*mean, *std) <= 1, "mean and std are for pixels from 0 to 1, so divide them by 255"),
        ):
            if not holds:
                raise UserError(f"Loader: {demand}.")

        framing = Framing(size=size).replace(
            crop_pct=crop_pct, interpolation=centre_filter(interpolation), resize_mode=resize_mode
        )
        store = subset(Store(user_path(data)), classes, fraction)
        images = StoredImages(store, split, _choose_source(store, split, framing, source, augment))
        self.classes = store.classes
        self.source = images.size
        self.num_images = len(images)
        self.batch_size = batch
        self.drop_last = drop_last
        self._global_batch = batch * world_size
        if drop_last and len(images) < self._global_batch:
            raise UserError(
                f"Loader: {len(images)} images do not fill a batch of {batch} on {world_size} ranks, so drop_last "
                "would drop them all. Lower batch, or leave out drop_last."
            )
        weighted = None if weights is None else _weighted(images, weights)
        random = TrainingPlanner(
            images,
            size,
            min_scale,
            seed,
            color_jitter=color_jitter,
            random_erasing=random_erasing,
            weighted=weighted,
            interpolation=interpolation,
            resize_mode=resize_mode,
        )
        self._planner = PassPlanner(
            random,
            framing,
            batch,
            rank,
            world_size,
            shuffle=shuffle,
            augment=augment,
            rect=rect,
            views=views,
            drop_last=drop_last,
        )
        self.dataset = Dataset(images)
        self.sampler = Sampler(self._planner, self.dataset)
        self._views = views
        self._with_indices = indices

        normalisation = Normalisation(dtype, mean, std) if normalize else None
        renderer = make_renderer(loader, device, workers, [images])
        self._prefetcher = Prefetcher(renderer, normalisation, read_ahead)
        self._stop_threads = weakref.finalize(self, self._prefetcher.close, False)
        self._prefetcher.prepare([Stage([images])])
        self.path = renderer.path_of(images, 0)
        self._process = os.getpid()
        self._queued: Position | None = None  # of the batch that the prefetcher gives next
        self._current_pass = object()

    def set_epoch(self, epoch: SupportsInt) -> None:
        """Choose the order and crops of the next pass, or of an iterator that has not given a batch yet."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Return the place after the last batch that was taken, which `load_state_dict` goes on from."""
        epoch, step = self.sampler.reached
        return {"epoch": epoch, "images": step * self._global_batch}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Begin the next pass where `state_dict` was called, unless `set_epoch` then names another epoch."""
        step = min(int(state["images"]) // self._global_batch, len(self))
        self.sampler.start = self.sampler.reached = Position(int(state["epoch"]), step)

    def __len__(self) -> int:
        return self._planner.steps

    def __iter__(self) -> Iterator[Any]:
        self._current_pass = object()
        self._check(self._current_pass)
        if self._default_share and self._default_share[1] < _share(None, None)[1]:
            log.warning(
                "This Loader was made before the process group, so the ranks get the same images. Make it after "
                "init_process_group (with Lightning, in train_dataloader), or give rank and world_size."
            )
            self._default_share = None
        self._queue(self.sampler.start)
        return self._pass(self._current_pass)

    def close(self) -> None:
        """Stop the threads now, rather than when the loader is collected."""
        self._stop_threads.detach()
        if self._process == os.getpid():  # a fork has no threads to stop, and may have copied a held lock
            self._prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pass(self, this_pass: object) -> Iterator[LabelledImages | IndexedImages]:
        # The epoch is settled only at the first batch, since Lightning calls `set_epoch` after `iter`.
        self._check(this_pass)
        epoch, first_step = self.sampler.start
        self.sampler.start = Position(epoch + 1, 0)
        for step in range(first_step, len(self)):
            self._check(this_pass)
            self._queue(Position(epoch, step))
            self._queued = None  # in case the batch fails
            batch = self._prefetcher.take()
            following = Position(epoch, step + 1) if step + 1 < len(self) else Position(epoch + 1, 0)
            self._queued = self.sampler.reached = following
            yield self._result(batch)

    def _queue(self, position: Position) -> None:
        if len(self) and self._queued != position:
            self._prefetcher.follow(self._planner.plans_from(*position))
            self._queued = position

    def _check(self, this_pass: object) -> None:
        if self._process != os.getpid():
            raise UserError("A Loader's threads do not survive a fork. Make the Loader in the process that uses it.")
        if not self._stop_threads.alive:
            raise UserError("This Loader is closed. Make a new one.")
        if this_pass is not self._current_pass:
            raise UserError("This pass was ended by starting another. Use one Loader for each loop.")

    def _result(self, batch: Batch) -> LabelledImages | IndexedImages:
        images: Any = batch.images
        labels = batch.labels
        indices = batch.indices
        if self._views > 1:
            count = len(labels) // self._views
            # With a plain split, changing one view in place would spoil the backward pass through another.
            images = tuple(images.unsafe_split(count))
            labels = labels[:count]
            indices = indices[:count]
        return IndexedImages(images, labels, indices) if self._with_indices else LabelledImages(images, labels)


def _plain(number: Any) -> Any:
    """Turn numpy's and torch's integers into Python's, and leave anything else for the checks."""
    try:
        return operator.index(number)
    except TypeError:
        return number


def _weighted(images: StoredImages, weights: Any) -> WeightedImages:
    if isinstance(weights, str) and weights == "balanced":
        return images.balanced
    try:
        values = np.asarray(weights.detach().cpu().double() if torch.is_tensor(weights) else weights, np.float64)
    except (TypeError, ValueError):
        raise UserError('Loader: weights must be "balanced", or a number for each image.') from None
    if values.shape == (images.store.manifest.splits[images.split].images,):
        values = values[images.store.indices(images.split, np.arange(len(images)))]
    if values.shape != (len(images),):
        raise UserError(
            f"Loader: weights has the shape {list(values.shape)}, and there are {len(images):,} images. Give a number "
            "for each image; for weights by class, give class_weights[loader.dataset.targets]."
        )
    if not (np.isfinite(values).all() and values.min() >= 0 and values.max() > 0):
        raise UserError("Loader: weights must be finite and 0 or more, and at least one must be above 0.")
    return WeightedImages(values, images.labels)


def _share(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        own = dist.get_rank()
        count = dist.get_world_size()
    else:  # made before init_process_group, every rank would otherwise get the same batches
        own = ranks.global_rank()
        count = ranks.world_size()
    if rank is None and world_size not in (None, 1, count):
        raise UserError(f"Loader: world_size is {world_size}, so rank has to be given too.")
    world_size = count if world_size is None else world_size
    return (own if world_size > 1 else 0) if rank is None else rank, world_size


def _choose_source(store: Store, split: str, framing: Framing, source: Size | None, augment: bool) -> Size:
    size = framing.size
    chosen = store.size_at_least(split, parse_size(str(source or size)))
    if source is None and not augment:
        sizes = store.split(split).sizes
        return next((each for each in sizes if size_rank(each) >= framing.resized_side), sizes[-1])
    if size_rank(chosen) < size:
        log.warning("Every crop is enlarged: size %d is above the source %s.", size, chosen)
    return chosen
