"""Keeping the next few batches ready on the device."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, Self, get_args

import numpy as np
import torch

from fastimagenet.data.loader.augment import erase, erase_padding, jitter
from fastimagenet.data.loader.gpu_renderer import AutoRenderer, DeviceRenderer, ResidentRenderer
from fastimagenet.data.loader.normalise import Normalisation, Normaliser
from fastimagenet.data.loader.plans import Place, Plan
from fastimagenet.data.loader.renderer import BATCHES_AHEAD, CpuRenderer, Finish, Renderer, Setting, Stage
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import transfer_to
from fastimagenet.data.pixels.crops import HEIGHT, TOP, covering_units
from fastimagenet.data.pixels.layouts import JPEG
from fastimagenet.data.pixels.pages import request_pages
from fastimagenet.distributed.ranks import cpus_per_rank
from fastimagenet.errors import UserError
from fastimagenet.options import RendererName
from fastimagenet.utils.limits import usable_memory

BATCHES_REQUESTED = 4  # beyond those that are being rendered
# A smaller file stays in the page cache, and the kernel's own large reads fill that sooner than ours would.
CACHEABLE_SHARE = 0.5


class ReadAhead:
    def __init__(self, enabled: bool | None = None) -> None:
        """By default, it reads ahead only in files that are too large to stay in memory."""
        self._from_bytes = {None: CACHEABLE_SHARE * usable_memory(), True: 0, False: float("inf")}[enabled]
        self._thread = ThreadPoolExecutor(1, "fastimagenet-readahead")

    def over(
        self, plans: Iterable[Plan], is_held: Callable[[StoredImages], bool] = lambda images: False
    ) -> Iterator[Plan]:
        """Yield the same plans, and ask the kernel for each one's bytes a few plans before it is yielded."""
        requested: deque[Plan] = deque()
        for plan in plans:
            requested.append(plan)
            if len(plan.images.column.data) >= self._from_bytes and not is_held(plan.images):
                self._thread.submit(_request, plan)
            if len(requested) > BATCHES_REQUESTED:
                yield requested.popleft()
        yield from requested

    def close(self, wait: bool) -> None:
        self._thread.shutdown(wait, cancel_futures=True)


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


def default_workers(device: str | torch.device) -> int:
    """Return this rank's share of the cores, less one on a GPU for the thread that launches its kernels."""
    return max(1, cpus_per_rank() - (torch.device(device).type == "cuda"))


def make_renderer(
    name: RendererName, device: str | torch.device, workers: int | None, sources: Sequence[StoredImages]
) -> Renderer:
    """Return a renderer for plans over `sources`. Its prefetcher's `prepare` then chooses the path of each."""
    transfer = transfer_to(device)
    gpu_can_help = transfer.device.type == "cuda" and any(images.layout != JPEG for images in sources)
    kinds: dict[str, type[Renderer]] = {
        "auto": AutoRenderer if gpu_can_help else CpuRenderer,
        "cpu": CpuRenderer,
        "device": DeviceRenderer,
        "resident": ResidentRenderer,
    }
    if name == "dali":
        from fastimagenet.data.loader.dali_renderer import DaliRenderer

        kinds[name] = DaliRenderer
    if name not in kinds:
        raise UserError(f"There is no loader {name!r}. Choose from {', '.join(get_args(RendererName))}.")
    renderer = kinds[name](transfer, workers or default_workers(device))
    renderer.check(sources)
    return renderer


class Batch(NamedTuple):
    images: torch.Tensor  # N x 3 x H x W, channels_last
    labels: torch.Tensor
    indices: torch.Tensor  # each image's position in its split of the whole store
    place: Place | None = None


class Prefetcher:
    """Renders a stream of plans ahead of the loop. The stream runs across epochs, so no epoch begins with a pause."""

    def __init__(self, renderer: Renderer, normalisation: Normalisation | None, read_ahead: bool | None = None) -> None:
        self._renderer = renderer
        self._transfer = renderer.transfer
        self.workers = renderer.workers
        self._normalise = Normaliser(normalisation, self._transfer) if normalisation else None
        self._read_ahead = ReadAhead(read_ahead)
        self._finisher = ThreadPoolExecutor(1, "fastimagenet-prefetch")
        self._plans: Iterator[Plan] = iter(())
        self._pending: deque[Future[tuple[Batch, Any]]] = deque()

    def prepare(
        self,
        stages: Sequence[Stage],
        room: int | None = None,
        first_error: Callable[[str | None], str | None] = lambda own: own,
    ) -> None:
        """Have the renderer choose a path for each stage. `Setting` explains the arguments."""
        self._renderer.prepare(Setting(stages, self._normalise, room, first_error))

    def follow(self, plans: Iterable[Plan]) -> None:
        """Drop what is queued and start on `plans`."""
        while self._pending:
            # Waiting keeps a run of early exits from piling up abandoned work and its buffers.
            self._pending.popleft().exception()
        self._plans = self._read_ahead.over(plans, self._renderer.holds)
        self._top_up()

    def take(self) -> Batch:
        """Return the next batch, or raise its error. With `__next__`, a StopIteration could pass for the end."""
        batch, ready = self._pending.popleft().result()
        self._top_up()
        self._transfer.hand_over([batch.images, batch.labels], ready)  # the indices share the labels' memory
        return batch

    def close(self, wait: bool = True) -> None:
        self._finisher.shutdown(wait, cancel_futures=True)
        self._renderer.close(wait)
        self._read_ahead.close(wait)
        self._pending.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _top_up(self) -> None:
        for plan in islice(self._plans, BATCHES_AHEAD - len(self._pending)):
            needs_bytes = plan.augmentation or plan.jitter is not None
            reads_file = not self._renderer.holds(plan.images)
            finish = self._renderer.start(plan, None if needs_bytes else self._normalise)
            self._pending.append(self._finisher.submit(self._deliver, plan, finish, reads_file))

    def _deliver(self, plan: Plan, finish: Finish, reads_file: bool) -> tuple[Batch, Any]:
        with self._transfer.side_stream():
            pixels = finish()
            if reads_file:
                plan.images.confirm(plan.samples)
            if plan.augmentation:
                from fastimagenet.data.loader.augment import augment  # the Loader alone needs no torchvision

                pixels = augment(pixels, plan.augmentation, self._transfer)
            if plan.jitter is not None:
                pixels = jitter(pixels, plan.jitter, self._transfer)
            images = self._normalise(pixels) if self._normalise and pixels.dtype == torch.uint8 else pixels
            if plan.unpadded is not None:
                erase_padding(images, plan.unpadded, self._transfer)
            if plan.erased is not None:
                erase(images, plan.erased, self._transfer)
            labels, indices = self._transfer.upload(torch.from_numpy(np.stack([plan.labels, plan.indices])))
            return Batch(images.permute(0, 3, 1, 2), labels, indices, plan.place), self._transfer.ready_event()
