"""The loader for other people's training loops."""

import itertools
import logging
import math
import operator
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self, SupportsInt, get_args

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from fastimagenet.data.loader.framing import Framing, centre_filter
from fastimagenet.data.loader.plans import Plan, TrainingPlanner, ValidationBatch, ValidationPlanner
from fastimagenet.data.loader.prefetch import Batch, Prefetcher, make_renderer
from fastimagenet.data.loader.renderer import PhaseGroup
from fastimagenet.data.loader.sampling import CROP_RATIO, WeightedImages
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import IMAGENET_MEAN, IMAGENET_STD, Normalisation
from fastimagenet.data.store.format import Size, parse_size, size_rank
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset
from fastimagenet.distributed import ranks
from fastimagenet.errors import UserError
from fastimagenet.options import RendererName
from fastimagenet.recipe.auto_augment import parse_auto_augment
from fastimagenet.recipe.keys import ErasingMode, Interpolation, ResizeMode
from fastimagenet.utils.files import user_path

EpochAndStep = tuple[int, int]

log = logging.getLogger(__name__)


class LabelledImages(NamedTuple):
    images: Any  # an N x 3 x H x W tensor, channels_last; with several views, a tuple of them
    labels: torch.Tensor


class IndexedImages(NamedTuple):
    images: Any
    labels: torch.Tensor
    indices: torch.Tensor  # each image's position in its split of the whole store


class Loader:
    """Gives batches from a packed store to a training loop of your own.

    It takes the place of torchvision's `ImageFolder`, its transforms and the `DataLoader`. A batch is `(images,
    labels)`, already on `device`. The images are N x 3 x H x W, in the channels_last memory format. From a
    multi-label store, `labels` is N x classes, in float32: 1 for each class that an image has, and 0 for the others.

    ```python
    loader = fastimagenet.Loader(DATA, split="train", size=128, batch=512, device="cuda")
    for epoch in range(3):
        loader.set_epoch(epoch)
        for images, labels in loader:
            ...
    ```

    You may keep a batch for as long as you like, and leave a loop early. The loader's threads do not survive a fork, so
    make it in the process that uses it. They end when it is closed or collected.

    Args:
        data: The folder of a store that `fastimagenet prep` or `fastimagenet.pack` made.
        split: `"train"` or `"val"`. It also sets the defaults of `augment` and `shuffle`.
        size: The side of the crops, in pixels.
        source: The stored size to cut the crops from, such as `160` or `"full"`. If the store lacks it, the next size
            up is read. The default is `size` for random crops. For centre crops it is `size / crop_pct`, or the
            largest size if none is that large.
        batch: The number of images in a batch, on this rank.
        workers: The number of threads. The default is this rank's share of the cores, less one on a GPU.
        device: Where the batches are delivered: `"cpu"`, `"cuda"` or `"cuda:N"`.
        normalize: Whether to scale pixels to the range 0 to 1, subtract `mean` and divide by `std`. If not, the images
            are uint8.
        dtype: The float type of normalised images.
        mean: The mean of red, green and blue, for pixels from 0 to 1. The default is ImageNet's.
        std: Their standard deviations, likewise.
        augment: Whether to cut random crops, as torchvision's `RandomResizedCrop` does, and flip half of them. If not,
            each image is resized and its centre is cut out. The default is true for `"train"`.
        shuffle: Whether each epoch has a new order. The last batch is then filled with images from the start of the
            epoch, so that every batch is full and every rank has as many. If not, each image comes exactly once, in
            the store's order, so the last batch is short and one rank may get fewer batches than another. The default
            is true for `"train"`.
        drop_last: Whether to leave out the images that do not fill a last batch on every rank.
        indices: Whether a batch is `(images, labels, indices)`. An index is the image's position in its split of the
            store, and is the same in every epoch and every subset.
        views: The number of random crops of each image. With 2 or more, `images` is a tuple of that many batches, each
            with its own crops, flips and augmentation.
        classes: The names of the classes to keep. Their labels count from 0 in this order. The default is all. A
            multi-label store keeps the images that have none of them.
        fraction: The share of each class's training images to keep. They are the same images for every seed, and
            those of a smaller fraction are among those of a larger one. It does not change validation.
        weights: How often to draw each image. `"balanced"` draws each class equally often. Or give a number for each
            image of the subset, or of the whole split: an image is drawn in proportion to it, and never if it is 0.
            An epoch keeps its length. It needs `shuffle`, and a multi-label store takes only numbers.
        repeats: Repeated augmentation, as by timm's `RepeatAugSampler`. An epoch keeps its length, and shows a part of
            the images this many times each, with different crops and on neighbouring ranks. So the order then depends
            on `batch` and `world_size`. It needs `shuffle` and `augment`.
        min_scale: The least share of an image's area that a random crop covers.
        crop_ratio: The least and the greatest width of a random crop, over its height.
        auto_augment: timm's RandAugment by its string, such as `"rand-m9-mstd0.5-inc1"`, torchvision's
            TrivialAugmentWide (`"ta_wide"`), or DeiT III's 3-Augment (`"3a"`). It needs `augment`.
        color_jitter: With a value S, brightness, contrast and saturation are each scaled by a random factor from 1 - S
            to 1 + S, as by torchvision's `ColorJitter(S, S, S)`. It needs `augment`.
        random_erasing: The share of the images in which a random box is set to zero, after normalising, as by
            torchvision's `RandomErasing`. It needs `augment`.
        erasing_mode: What fills that box, by timm's names: zeros (`"const"`), one colour from a normal distribution
            (`"rand"`), or such noise in each pixel (`"pixel"`). The last two need `normalize`.
        erasing_count: An erased image gets from 1 to this many boxes, which share the area of one.
        rect: Whether centre crops are rectangles with a short side of `size`. The images are then sorted by aspect
            ratio into groups of 128, and each group is cropped to its mean shape.
        crop_pct: The share of the resized image that a centre crop keeps: the short side is resized to `size /
            crop_pct`. The default is 1 / 1.14, or 1 with `"squash"` and `"pad"`.
        interpolation: The filter for resizing, `"bilinear"` or `"bicubic"`. `"random"` takes either for each random
            crop, and bicubic for centre crops.
        resize_mode: How a long image becomes a square. `"crop"` cuts off its ends, `"squash"` resizes both sides to
            the same length, and `"pad"` fits the long side and fills the rest with the mean colour.
        seed: Decides the order, the crops and the augmentation, together with the epoch. The numbers of threads and
            ranks and the batch size do not change them.
        rank: This process's number, from 0. Each rank gets its own share of the images, in validation too. The default
            is torch.distributed's, or else torchrun's.
        world_size: The number of ranks, with the same default. Give 1 for all the images on this rank.
        loader: Where the pixels are made. Every choice gets the same order and crops. `"cpu"` decodes and resizes in
            the threads. `"device"` copies each crop's stored bytes to the GPU and resizes there. `"resident"` keeps
            all the images on the GPU if they fit in 80% of its free memory, and needs a store in blocks or raw pixels.
            `"dali"` decodes JPEGs with NVIDIA DALI, and needs the `dali` extra. `"auto"` takes `"device"` for blocks
            and raw pixels on a GPU, if its pixels agree with the CPU's, and otherwise `"cpu"`.
        read_ahead: Whether to ask the disk for each batch's bytes a few batches early. The default is true where the
            stored size takes over half of the memory.

    Attributes:
        classes: The class names, in the order of their labels.
        source: The stored size that is read.
        path: Where the pixels are made: `"cpu"`, `"device"`, `"resident"` or `"dali"`.
        num_images: The number of images, on all ranks together.
        batch_size: The argument `batch`.
        drop_last: The argument of that name.
        dataset: Has a length, `classes`, and the `targets` and `indices` of all the images. It cannot give pixels.
        sampler: Has `set_epoch` and a length, and lists this rank's next epoch as positions in `dataset`.

    Raises:
        UserError: If an argument or the store is unusable, and later if an image turns out to be damaged.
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
        repeats: int = 1,
        min_scale: float = 0.08,
        crop_ratio: tuple[float, float] = CROP_RATIO,
        auto_augment: str = "",
        color_jitter: float = 0.0,
        random_erasing: float = 0.0,
        erasing_mode: ErasingMode = "const",
        erasing_count: int = 1,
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
        repeats, erasing_count = map(_plain, (repeats, erasing_count))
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
            (erasing_mode in get_args(ErasingMode), 'erasing_mode must be "const", "rand" or "pixel"'),
            (normalize or erasing_mode == "const", f'erasing_mode="{erasing_mode}" needs normalize=True'),
            (_is_whole(erasing_count, 8), f"erasing_count must be a whole number from 1 to 8, not {erasing_count!r}"),
            (
                random_erasing or (erasing_mode, erasing_count) == ("const", 1),
                "erasing_mode and erasing_count need random_erasing",
            ),
            (_is_whole(repeats, 64), f"repeats must be a whole number from 1 to 64, not {repeats!r}"),
            (repeats == 1 or (shuffle and augment), "repeats need shuffle=True and augment=True"),
            (_is_range(crop_ratio), f"crop_ratio must be (least, greatest), each from 0.01 to 100, not {crop_ratio!r}"),
            (not auto_augment or isinstance(auto_augment, str), 'auto_augment must be a string, such as "ta_wide"'),
            (augment or not auto_augment, "auto_augment needs augment=True"),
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
        if auto_augment:
            parse_auto_augment(auto_augment)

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
            crop_ratio=crop_ratio,
            auto_augment=auto_augment,
            mean=mean,
            erasing_mode=erasing_mode,
            erasing_count=erasing_count,
            repeats=repeats,
            ranks=world_size,
            batch=batch,
        )
        ordered = ValidationPlanner(images, size, batch, rect, rank, world_size, framing)
        self.dataset = Dataset(images)
        self.sampler = Sampler(
            self.dataset, random, ordered, batch, rank, world_size, shuffle, augment, views, drop_last
        )
        self._with_indices = indices

        normalisation = Normalisation(dtype, mean, std) if normalize else None
        renderer = make_renderer(loader, device, workers, [images])
        self._prefetcher = Prefetcher(renderer, normalisation, read_ahead)
        self._stop_threads = weakref.finalize(self, self._prefetcher.close, False)
        self._prefetcher.prepare([PhaseGroup([images])])
        self.path = renderer.path_of(images, 0)
        self._process = os.getpid()
        self._queued: EpochAndStep | None = None  # of the batch that the prefetcher gives next
        self._current_pass = object()

    def set_epoch(self, epoch: SupportsInt) -> None:
        """Choose the order and crops of the next loop over the loader, or of one that has not given a batch yet.

        Without this call, each loop is the next epoch.

        Args:
            epoch: The epoch's number, from 0. Give every rank the same.
        """
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        """Return the place after the last batch that was taken, to save with a checkpoint.

        Returns:
            The `epoch`, and how many of its `images` all the ranks together have taken.
        """
        epoch, step = self.sampler.reached
        return {"epoch": epoch, "images": step * self._global_batch}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next loop go on from a saved place, unless `set_epoch` then names another epoch.

        Args:
            state: What `state_dict` returned.
        """
        step = min(int(state["images"]) // self._global_batch, len(self))
        self.sampler.start = self.sampler.reached = (int(state["epoch"]), step)

    def __len__(self) -> int:
        """Return the number of batches in an epoch, on this rank."""
        return self.sampler.steps

    def __iter__(self) -> Iterator[Any]:
        """Begin a loop over one epoch. This ends any earlier loop over the same loader."""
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
        """Stop the threads now, rather than when the loader is collected. Leaving a `with` block does the same."""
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
        self.sampler.start = (epoch + 1, 0)
        for step in range(first_step, len(self)):
            self._check(this_pass)
            self._queue((epoch, step))
            self._queued = None  # in case the batch fails
            batch = self._prefetcher.take()
            following = (epoch, step + 1) if step + 1 < len(self) else (epoch + 1, 0)
            self._queued = self.sampler.reached = following
            yield self._result(batch)

    def _queue(self, position: EpochAndStep) -> None:
        if len(self) and self._queued != position:
            self._prefetcher.follow(self.sampler.plans_from(*position))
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
        count = len(images) // self.sampler.views
        if self.sampler.views > 1:
            # With a plain split, changing one view in place would spoil the backward pass through another.
            images = tuple(images.unsafe_split(count))
        if self._with_indices:
            return IndexedImages(images, batch.labels[:count], batch.indices[:count])
        return LabelledImages(images, batch.labels[:count])


class Dataset:
    """Describes a Loader's images on all ranks, in the store's order. Only the Loader gives their pixels."""

    def __init__(self, images: StoredImages) -> None:
        self._images = images
        self.classes = images.store.classes

    def __len__(self) -> int:
        return len(self._images)

    @cached_property
    def targets(self) -> torch.Tensor:
        """The labels of all the images, as batches have them."""
        labels = torch.from_numpy(self._images.labels_of(np.arange(len(self))))
        return labels.float() if self._images.store.multi_label else labels

    @cached_property
    def indices(self) -> torch.Tensor:
        """The position of each image in its split of the whole store."""
        return torch.from_numpy(self._images.store.indices(self._images.split, np.arange(len(self))))


@dataclass(eq=False, repr=False)
class Sampler:
    """A Loader's batches on this rank: in shuffled or stored order, with random or centre crops.

    Iterating gives the images of the next pass, as positions in `dataset`.
    """

    dataset: Dataset
    random: TrainingPlanner
    ordered: ValidationPlanner
    batch: int
    rank: int
    world_size: int
    shuffle: bool
    augment: bool
    views: int
    drop_last: bool
    start: EpochAndStep = (0, 0)  # of the next pass
    reached: EpochAndStep = (0, 0)  # after the last batch that was taken

    @cached_property
    def steps(self) -> int:
        batches = len(self.dataset) / (self.batch * self.world_size)
        if self.drop_last:
            return math.floor(batches)
        return math.ceil(batches) if self.shuffle else len(self.ordered.batches)

    def set_epoch(self, epoch: Any) -> None:
        """Choose the order and crops of the next pass."""
        try:
            whole = int(epoch) == epoch
        except (TypeError, ValueError, OverflowError, RuntimeError):
            whole = False
        if not whole:
            raise UserError(f"The epoch cannot be {epoch!r}. Give set_epoch a whole number.")
        if int(epoch) != self.start[0]:  # or a loaded state would lose its place within the epoch
            self.start = (int(epoch), 0)
        self.reached = self.start

    def __len__(self) -> int:
        if self.shuffle or self.drop_last:
            return self.steps * self.batch
        return sum(len(each.samples) for each in self.ordered.batches)

    def __iter__(self) -> Iterator[int]:
        epoch, first_step = self.start
        for step in range(first_step, self.steps):
            yield from self._batch_at(epoch, step).samples.tolist()

    def plans_from(self, first_epoch: int, first_step: int) -> Iterator[Plan]:
        for epoch in itertools.count(first_epoch):
            for step in range(first_step if epoch == first_epoch else 0, self.steps):
                batch = self._batch_at(epoch, step)
                if self.augment:
                    position = self._position(step)
                    yield _joined(
                        [self.random.crop(batch.samples, epoch, position, view) for view in range(self.views)]
                    )
                else:
                    yield self.ordered.plan(batch)

    def _batch_at(self, epoch: int, step: int) -> ValidationBatch:
        if self.shuffle:
            return ValidationBatch(
                self.random.samples(epoch, self._position(step), self.batch), (self.random.size,) * 2
            )
        return self.ordered.batches[step]

    def _position(self, step: int) -> int:
        return (step * self.world_size + self.rank) * self.batch


def _joined(views: list[Plan]) -> Plan:
    """Return one plan with all the first views, then all the second, and so on."""
    if len(views) == 1:
        return views[0]
    names = [name for name, value in vars(views[0]).items() if isinstance(value, np.ndarray)]
    fields: dict = {name: np.concatenate([getattr(plan, name) for plan in views]) for name in names}
    return replace(views[0], **fields)


def _plain(number: Any) -> Any:
    """Turn numpy's and torch's integers into Python's, and leave anything else for the checks."""
    try:
        return operator.index(number)
    except TypeError:
        return number


def _is_whole(number: Any, most: int) -> bool:
    return isinstance(number, int) and 1 <= number <= most


def _is_range(ratios: Any) -> bool:
    return np.shape(ratios) == (2,) and 0.01 <= ratios[0] <= ratios[1] <= 100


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
    return images.weighted(values)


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
