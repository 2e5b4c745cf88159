"""The loader for other people's training loops."""

import itertools
import logging
import math
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.distributed as dist

from fastimagenet.distributed import ranks
from fastimagenet.errors import UserError
from fastimagenet.loading.normalise import IMAGENET_MEAN, IMAGENET_STD, Normalisation
from fastimagenet.loading.plans import VAL_RESIZE, Plan, StoredImages, TrainingPlanner, ValidationPlanner
from fastimagenet.loading.prefetch import Prefetcher
from fastimagenet.loading.renderers import RendererName
from fastimagenet.loading.renderers.choice import make_renderer
from fastimagenet.store.format import Size, parse_size, size_rank
from fastimagenet.store.reader import Store

log = logging.getLogger(__name__)


class LabelledImages(NamedTuple):
    images: torch.Tensor  # N x 3 x H x W, channels_last
    labels: torch.Tensor


class Loader:
    """Batches of (images, labels) from a packed store; images are N x 3 x H x W and channels_last.

    `split="train"` shuffles globally, cuts random resized crops, flips, and fills the last batch by wrapping
    round. Each pass is the next epoch unless `set_epoch` says otherwise. `split="val"` gives the centre crop of
    each image exactly once, with a short last batch.

    Args:
        size: The side of the crops.
        source: The stored size to cut them from, or else the smallest above it. Defaults to `size`, and for
            validation to one that needs no enlarging, if there is one.
        batch: Images in a batch of this rank.
        workers: Threads. Defaults to this rank's share of the cores, less one on a GPU.
        normalize: Whether to give `dtype` floats, less `mean` and over `std`, or uint8.
        min_scale: The least share of an image's area that a training crop covers.
        rect: Validate in rectangles that follow the images' aspect ratios.
        rank, world_size: This process's share of each epoch. They default to torch.distributed's or torchrun's.
        loader: Where the pixels are made: "cpu", "device", "dali" or "resident". All get the same crops.
        read_ahead: Whether to request images from the disk early. Defaults to yes for a store too large to cache.
    """

    def __init__(
        self,
        data: str | Path,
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
        min_scale: float = 0.08,
        rect: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        loader: RendererName = "auto",
        read_ahead: bool | None = None,
    ) -> None:
        rank, world_size = _share(rank, world_size)
        for holds, demand in (
            (size != "full" and parse_size(str(size)) == size, f"size must be a whole number of pixels, not {size!r}"),
            (isinstance(batch, int) and batch >= 1, f"batch must be a whole number from 1, not {batch!r}"),
            (workers is None or workers >= 1, f"workers must be 1 or more, not {workers}"),
            (0 < min_scale <= 1, f"min_scale must be above 0 and at most 1, not {min_scale}"),
            (0 <= rank < world_size, f"rank must be from 0 to {world_size - 1}, not {rank}"),
            (not rect or split != "train", 'rect is for split="val"'),
            (not normalize or dtype.is_floating_point, "dtype must be a float type; normalize=False gives uint8"),
            (len(mean) == len(std) == 3 and min(std) > 0, "mean and std must be three numbers each, std above 0"),
            (max(*mean, *std) <= 1, "mean and std are for pixels from 0 to 1, so divide them by 255"),
        ):
            if not holds:
                raise UserError(f"Loader: {demand}.")

        store = Store(data)
        images = StoredImages(store, split, _choose_source(store, split, size, source))
        self.classes, self.source, self.num_images = store.classes, images.size, len(images)
        self._plan: Callable[[int, int], Plan]
        if split == "train":
            training = TrainingPlanner(images, size, min_scale, seed)
            self._steps = math.ceil(len(images) / (batch * world_size))
            self._plan = lambda epoch, step: training.plan(epoch, (step * world_size + rank) * batch, batch)
        else:
            validation = ValidationPlanner(images, size, batch, rect, rank, world_size)
            self._steps = len(validation.batches)
            self._plan = lambda _, step: validation.plan(validation.batches[step])

        normalisation = Normalisation(dtype, mean, std) if normalize else None
        self._prefetcher = Prefetcher(make_renderer(loader, device, workers, [images]), normalisation, read_ahead)
        self._stop_threads = weakref.finalize(self, self._prefetcher.close, False)
        self._epoch, self._process = 0, os.getpid()
        self._queued_epoch: int | None = None  # the epoch whose first batches the prefetcher holds
        self._current_pass = object()

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and crops of the next pass."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[LabelledImages]:
        if self._process != os.getpid():
            raise UserError("A Loader's threads do not survive a fork. Make the Loader in the process that uses it.")
        if not self._stop_threads.alive:
            raise UserError("This Loader is closed. Make a new one.")
        epoch, self._epoch = self._epoch, self._epoch + 1
        if self._steps and self._queued_epoch != epoch:
            self._prefetcher.follow(_plans_from(epoch, self._steps, self._plan))
        self._queued_epoch, self._current_pass = None, object()
        return self._pass(epoch, self._current_pass)

    def close(self) -> None:
        """Stop the threads now, rather than when the loader is collected."""
        self._stop_threads.detach()
        self._current_pass = object()
        self._prefetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pass(self, epoch: int, this_pass: object) -> Iterator[LabelledImages]:
        for step in range(self._steps):
            if this_pass is not self._current_pass:
                raise UserError("This pass was ended by closing the Loader or starting another. Use one for each loop.")
            batch = self._prefetcher.take()
            if step == self._steps - 1:
                self._queued_epoch = epoch + 1
            yield LabelledImages(batch.images, batch.labels)


def _share(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        own, count = dist.get_rank(), dist.get_world_size()
    else:  # made before init_process_group, every rank would otherwise get the same batches
        own, count = ranks.global_rank(), ranks.world_size()
    if rank is None and world_size not in (None, 1, count):
        raise UserError(f"Loader: world_size is {world_size}, so rank has to be given too.")
    world_size = count if world_size is None else world_size
    return (own if world_size > 1 else 0) if rank is None else rank, world_size


def _choose_source(store: Store, split: str, size: int, source: Size | None) -> Size:
    chosen = store.size_at_least(split, parse_size(str(source or size)))
    if source is None and split != "train":
        sizes = store.split(split).sizes
        return next((each for each in sizes if size_rank(each) >= int(VAL_RESIZE * size)), sizes[-1])
    if size_rank(chosen) < size:
        log.warning("Every crop is enlarged: size %d is above the source %s.", size, chosen)
    return chosen


def _plans_from(first_epoch: int, steps: int, plan: Callable[[int, int], Plan]) -> Iterator[Plan]:
    # Not a method: a reference from the prefetcher back to its Loader would keep both, and their threads, alive.
    return (plan(epoch, step) for epoch in itertools.count(first_epoch) for step in range(steps))
