"""What the prefetcher needs from a renderer, and the worker threads that renderers share."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from fastimagenet.loading.plans import Plan, StoredImages
from fastimagenet.loading.transfer import Transfer

BATCHES_AHEAD = 4

# Waits for a batch and gives it as N x H x W x 3 bytes on the device. Each is called once, in order, on the side
# stream, until the renderer is closed.
Finish = Callable[[], torch.Tensor]


class Renderer:
    def __init__(self, transfer: Transfer, workers: int) -> None:
        self.transfer, self.workers = transfer, workers
        self._threads = ThreadPoolExecutor(workers, "fastimagenet-worker")

    def prepare(self, sources: Sequence[StoredImages]) -> None:
        """Get ready for plans over `sources`, or raise UserError if this renderer cannot read them."""

    def start(self, plan: Plan) -> Finish:
        """Start rendering `plan` in the background, and return a function that waits for its pixels."""
        raise NotImplementedError

    def close(self, wait: bool) -> None:
        self._threads.shutdown(wait, cancel_futures=True)

    def _in_parts(self, plan: Plan, work: Callable[[slice], int]) -> Callable[[], None]:
        """Share `plan` among the threads. `work` returns -1, or where in its part an image did not decode."""
        # Each part takes the GIL for a moment, so there are only enough to give every thread two.
        count = min(self.workers, max(2, math.ceil(2 * self.workers / BATCHES_AHEAD)))
        length = math.ceil(len(plan) / count)
        starts = range(0, len(plan), length)
        parts = [self._threads.submit(work, slice(start, start + length)) for start in starts]

        def wait() -> None:
            for start, part in zip(starts, parts, strict=True):
                if (failed := part.result()) >= 0:
                    raise plan.images.damaged(plan.samples[start + failed])

        return wait
