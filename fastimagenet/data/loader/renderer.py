"""Turning a plan into pixels on the CPU. The other renderers extend this one, and leave to it what they cannot do."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from fastimagenet.data.loader.plans import Plan
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import Normaliser, Transfer
from fastimagenet.data.pixels.crops import render_crops
from fastimagenet.options import RendererName

BATCHES_AHEAD = 4

# Waits for a batch and gives it as N x H x W x 3 values on the device. Each is called once, in order, on the side
# stream, until the renderer is closed.
Finish = Callable[[], torch.Tensor]
# Takes this rank's error, if it has one, and returns the first among all the ranks.
FirstError = Callable[[str | None], str | None]


class PhaseGroup(NamedTuple):
    """Phases in a row that read the same stored sizes."""

    sources: Sequence[StoredImages]  # the training images first
    phases: Sequence[int] = ()  # their numbers


class Renderer:
    """Threads decode, resize and flip each crop, and the finished batch is copied to the device."""

    may_hold = False  # images in the device's memory

    def __init__(self, transfer: Transfer, workers: int) -> None:
        self.transfer = transfer
        self.workers = workers
        self._threads = ThreadPoolExecutor(workers, "fastimagenet-worker")

    def start(self, plan: Plan, normaliser: Normaliser | None = None) -> Finish:
        """Start rendering `plan` in the background, and return a function that waits for its pixels.

        They are bytes, unless the renderer can apply `normaliser` on the way.
        """
        height, width = plan.shape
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

    def prepare(
        self, groups: Sequence[PhaseGroup], normaliser: Normaliser | None, room: int | None, first_error: FirstError
    ) -> None:
        """Do the work of `Prefetcher.prepare`. The CPU has nothing to choose."""

    def path_of(self, images: StoredImages, group: int) -> RendererName:
        """Return where the pixels of `images` are made, in the phase group of that number."""
        return "cpu"

    def holds(self, images: StoredImages) -> bool:
        """Whether batches of `images` now need nothing from the store's files."""
        return False

    def close(self, wait: bool) -> None:
        self._threads.shutdown(wait, cancel_futures=True)

    def _in_parts(self, plan: Plan, work: Callable[[slice], int]) -> Callable[[], None]:
        """Share `plan` among the threads. `work` returns -1, or where in its part an image did not decode."""

        def work_on(part: slice) -> None:
            samples = plan.samples[part]
            plan.images.check(samples)
            if (failed := work(part)) >= 0:
                raise plan.images.damaged(samples[failed])

        # Each part takes the GIL for a moment, so there are only enough to give every thread two.
        count = min(self.workers, max(2, math.ceil(2 * self.workers / BATCHES_AHEAD)))
        length = math.ceil(len(plan) / count)
        parts = [self._threads.submit(work_on, slice(start, start + length)) for start in range(0, len(plan), length)]

        def wait() -> None:
            for part in parts:
                part.result()

        return wait


def grey_levels_between(pixels: torch.Tensor, expected: torch.Tensor) -> np.ndarray:
    """Return the largest difference within each image of two batches of bytes."""
    return (pixels.cpu().int() - expected.cpu()).abs().amax((1, 2, 3)).numpy()
