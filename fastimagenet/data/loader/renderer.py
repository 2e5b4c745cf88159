"""What the prefetcher needs from a renderer, which turns a plan into pixels, and the renderer of the CPU."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from fastimagenet.data.loader.normalise import Normaliser
from fastimagenet.data.loader.plans import Plan
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import Transfer
from fastimagenet.data.pixels.crops import render_crops
from fastimagenet.options import RendererName

BATCHES_AHEAD = 4

# Waits for a batch and gives it as N x H x W x 3 values on the device. Each is called once, in order, on the side
# stream, until the renderer is closed.
Finish = Callable[[], torch.Tensor]


class Stage(NamedTuple):
    """Phases in a row that read the same stored sizes."""

    sources: Sequence[StoredImages]  # the training images first
    phases: Sequence[int] = ()  # their numbers


class Setting(NamedTuple):
    """What a renderer is told before its first batch."""

    stages: Sequence[Stage]  # in the order in which they come
    normaliser: Normaliser | None
    room: int | None  # bytes of the device's memory that the network leaves, if that was measured
    first_error: Callable[[str | None], str | None]  # among all the ranks, so that they choose alike


class Renderer:
    may_hold = False  # images in the device's memory

    def __init__(self, transfer: Transfer, workers: int) -> None:
        self.transfer = transfer
        self.workers = workers
        self._threads = ThreadPoolExecutor(workers, "fastimagenet-worker")

    def check(self, sources: Sequence[StoredImages]) -> None:
        """Raise UserError if this renderer is of no use for `sources`."""

    def prepare(self, setting: Setting) -> None:
        """Choose each stage's path, and get it ready."""

    def path_of(self, images: StoredImages, stage: int) -> RendererName:
        raise NotImplementedError

    def holds(self, images: StoredImages) -> bool:
        """Whether batches of `images` now need nothing from the store's files."""
        return False

    def start(self, plan: Plan, normaliser: Normaliser | None = None) -> Finish:
        """Start rendering `plan` in the background, and return a function that waits for its pixels.

        They are bytes, unless the renderer can apply `normaliser` on the way.
        """
        raise NotImplementedError

    def close(self, wait: bool) -> None:
        self._threads.shutdown(wait, cancel_futures=True)

    def _in_parts(self, plan: Plan, work: Callable[[slice], int]) -> Callable[[], None]:
        """Share `plan` among the threads. `work` returns -1, or where in its part an image did not decode."""

        def check_and_work(part: slice) -> int:
            plan.images.check(plan.samples[part])
            return work(part)

        # Each part takes the GIL for a moment, so there are only enough to give every thread two.
        count = min(self.workers, max(2, math.ceil(2 * self.workers / BATCHES_AHEAD)))
        length = math.ceil(len(plan) / count)
        starts = range(0, len(plan), length)
        parts = [self._threads.submit(check_and_work, slice(start, start + length)) for start in starts]

        def wait() -> None:
            for start, part in zip(starts, parts, strict=True):
                if (failed := part.result()) >= 0:
                    raise plan.images.damaged(plan.samples[start + failed])

        return wait


class CpuRenderer(Renderer):
    def path_of(self, images: StoredImages, stage: int) -> RendererName:
        return "cpu"

    def start(self, plan: Plan, normaliser: Normaliser | None = None) -> Finish:
        (height, width) = plan.shape
        data = plan.images.column.data
        layout = plan.images.layout
        affine = None
        dtype = torch.uint8
        # A GPU is sent bytes, and numba has no 16-bit floats.
        if normaliser and normaliser.affine.is_cpu and normaliser.dtype == torch.float32:
            affine = np.tile(normaliser.affine.numpy(), width)
            dtype = normaliser.dtype
        pixels = self.transfer.host_buffer((len(plan), height, width, 3), dtype)
        rows = pixels.numpy().reshape(len(plan), height, -1)
        wait = self._in_parts(
            plan, lambda part: render_crops(data, plan.records[part], layout, plan.crops[part], affine, rows[part])
        )

        def finish() -> torch.Tensor:
            wait()
            return self.transfer.upload(pixels)

        return finish
