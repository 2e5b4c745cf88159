"""Keeping the next few batches ready on the device."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from fastimagenet.loading.erasing import erase, erase_padding
from fastimagenet.loading.jitter import jitter
from fastimagenet.loading.normalise import Normalisation, Normaliser
from fastimagenet.loading.plans import Place, Plan
from fastimagenet.loading.readahead import ReadAhead
from fastimagenet.loading.renderers.base import BATCHES_AHEAD, Finish, Renderer, Setting, Stage


class Batch(NamedTuple):
    images: torch.Tensor  # N x 3 x H x W, channels_last
    labels: torch.Tensor
    indices: torch.Tensor  # each image's position in its split of the whole store
    place: Place | None = None


class Prefetcher:
    """Renders a stream of plans ahead of the loop. The stream runs across epochs, so no epoch begins with a pause."""

    def __init__(self, renderer: Renderer, normalisation: Normalisation | None, read_ahead: bool | None = None) -> None:
        self._renderer, self._transfer = renderer, renderer.transfer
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
        first_objection: Callable[[str | None], str | None] = lambda own: own,
    ) -> None:
        """Have the renderer choose a path for each stage. `Setting` explains the arguments."""
        self._renderer.prepare(Setting(stages, self._normalise, room, first_objection))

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
                from fastimagenet.loading.randaugment import augment  # the Loader alone needs no torchvision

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
