"""Keeping the next few batches ready on the device, and choosing the renderer that makes them."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, Self, get_args

import numpy as np
import torch

from fastimagenet.data.loader.augment import augment
from fastimagenet.data.loader.gpu_renderer import GpuRenderer
from fastimagenet.data.loader.plans import Place, Plan
from fastimagenet.data.loader.renderer import BATCHES_AHEAD, Finish, FirstError, PhaseGroup, Renderer
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import Normalisation, Normaliser, transfer_to
from fastimagenet.data.pixels.crops import HEIGHT, JPEG, TOP, covering_units
from fastimagenet.data.pixels.pages import request_pages
from fastimagenet.distributed.ranks import cpus_per_rank
from fastimagenet.errors import UserError
from fastimagenet.options import RendererName
from fastimagenet.utils.limits import usable_memory

BATCHES_REQUESTED = 4  # from the disk, beyond those that are being rendered
# A smaller file stays in the page cache, and the kernel's own large reads fill that sooner than ours would.
CACHEABLE_SHARE = 0.5

log = logging.getLogger(__name__)


class Batch(NamedTuple):
    images: torch.Tensor  # N x 3 x H x W, channels_last
    labels: torch.Tensor  # from a multi-label store, N x classes: 1.0 for each class that an image has, and else 0.0
    indices: torch.Tensor  # each image's position in its split of the whole store
    place: Place | None = None


class Prefetcher:
    """Renders a stream of plans ahead of the loop. The stream runs across epochs, so no epoch begins with a pause."""

    def __init__(self, renderer: Renderer, normalisation: Normalisation | None, read_ahead: bool | None = None) -> None:
        """By default, it reads ahead only in files that are too large to stay in memory."""
        self.workers = renderer.workers
        self._renderer = renderer
        self._transfer = renderer.transfer
        self._normaliser = Normaliser(normalisation, self._transfer) if normalisation else None
        self._read_ahead_from = {None: CACHEABLE_SHARE * usable_memory(), True: 0, False: float("inf")}[read_ahead]
        self._reader = ThreadPoolExecutor(1, "fastimagenet-readahead")
        self._finisher = ThreadPoolExecutor(1, "fastimagenet-prefetch")
        self._plans: Iterator[Plan] = iter(())
        self._pending: deque[Future[tuple[Batch, Any]]] = deque()

    def prepare(
        self, groups: Sequence[PhaseGroup], room: int | None = None, first_error: FirstError = lambda own: own
    ) -> None:
        """Have the renderer check its pixels, and choose a path for each of `groups`, which are in the run's order.

        `room` is the bytes of the device's memory that the network leaves, if that was measured. With a World's
        `first_error`, all the ranks choose alike.
        """
        self._renderer.prepare(groups, self._normaliser, room, first_error)

    def follow(self, plans: Iterable[Plan]) -> None:
        """Drop what is queued and start on `plans`."""
        while self._pending:
            # Waiting keeps a run of early exits from piling up abandoned work and its buffers.
            self._pending.popleft().exception()
        self._plans = self._reading_ahead(plans)
        self._top_up()

    def take(self) -> Batch:
        """Return the next batch, or raise its error. With `__next__`, a StopIteration could pass for the end."""
        batch, ready = self._pending.popleft().result()
        self._top_up()
        self._transfer.hand_over([batch.images, batch.labels, batch.indices], ready)
        return batch

    def close(self, wait: bool = True) -> None:
        self._finisher.shutdown(wait, cancel_futures=True)
        self._renderer.close(wait)
        self._reader.shutdown(wait, cancel_futures=True)
        self._pending.clear()
        self._plans = iter(())  # the generator refers to this object, and would keep its buffers from being freed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _top_up(self) -> None:
        for plan in islice(self._plans, BATCHES_AHEAD - len(self._pending)):
            needs_bytes = plan.augmentation or plan.operations is not None or plan.jitter is not None
            reads_file = not self._renderer.holds(plan.images)
            finish = self._renderer.start(plan, None if needs_bytes else self._normaliser)
            self._pending.append(self._finisher.submit(self._deliver, plan, finish, reads_file))

    def _deliver(self, plan: Plan, finish: Finish, reads_file: bool) -> tuple[Batch, Any]:
        with self._transfer.side_stream():
            pixels = finish()
            if reads_file:
                plan.images.confirm(plan.samples)
            images = augment(pixels, plan, self._normaliser, self._transfer)
            if plan.images.store.multi_label:
                labels = self._transfer.upload(plan.labels).float()
                indices = self._transfer.upload(plan.indices.astype(np.int64))
            else:
                labels, indices = self._transfer.upload(np.stack([plan.labels, plan.indices]))
            return Batch(images.permute(0, 3, 1, 2), labels, indices, plan.place), self._transfer.ready_event()

    def _reading_ahead(self, plans: Iterable[Plan]) -> Iterator[Plan]:
        """Yield the same plans, and ask the kernel for each one's bytes a few plans before it is yielded."""
        requested: deque[Plan] = deque()
        for plan in plans:
            requested.append(plan)
            if len(plan.images.column.data) >= self._read_ahead_from and not self._renderer.holds(plan.images):
                self._reader.submit(_request, plan)
            if len(requested) > BATCHES_REQUESTED:
                yield requested.popleft()
        yield from requested


def _request(plan: Plan) -> None:
    starts = plan.records["offset"].astype(np.int64)
    lengths = plan.records["length"].astype(np.int64)
    if plan.images.layout != JPEG:
        units = covering_units(plan.regions(), plan.images.layout[0])
        row_bytes = plan.row_bytes()
        checked = plan.images.checked[plan.samples]  # the others are read whole, for their checksums
        starts += np.where(checked, units[:, TOP] * row_bytes, 0)
        lengths = np.where(checked, units[:, HEIGHT] * row_bytes, lengths)
    request_pages(plan.images.column.data, starts, starts + lengths)


def make_renderer(
    name: RendererName, device: str | torch.device, workers: int | None, sources: Sequence[StoredImages]
) -> Renderer:
    """Return the renderer that `--loader name` asks for, for plans over `sources`."""
    transfer = transfer_to(device)
    workers = workers or default_workers(device)
    training_layouts = {images.layout for images in sources if images.split == "train"}
    gpu_can_help = transfer.device.type == "cuda" and any(images.layout != JPEG for images in sources)
    if name not in get_args(RendererName):
        raise UserError(f"There is no loader {name!r}. Choose from {', '.join(get_args(RendererName))}.")
    if name == "resident" and training_layouts == {JPEG}:
        raise UserError(
            "The resident loader cannot hold JPEGs. Pack with --encoding blocks or --encoding raw, "
            "or use the cpu loader."
        )
    if name == "dali":
        from fastimagenet.data.loader.dali_renderer import DaliRenderer

        if training_layouts and JPEG not in training_layouts:
            log.warning("DALI decodes only JPEGs, and these images are not. The cpu loader takes its place.")
        return DaliRenderer(transfer, workers)
    if name == "cpu" or (name == "auto" and not gpu_can_help):
        return Renderer(transfer, workers)
    return GpuRenderer(transfer, workers, name)


def default_workers(device: str | torch.device) -> int:
    """Return this rank's share of the cores, less one on a GPU for the thread that launches its kernels."""
    return max(1, cpus_per_rank() - (torch.device(device).type == "cuda"))
