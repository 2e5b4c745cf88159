"""Where the time goes, and how much is still to come."""

import time
from collections.abc import Callable, Sequence

import torch

from fastimagenet.loading.prefetch import Batch
from fastimagenet.schedule import Epoch, Phase

# Validation has no backward pass.
_VALIDATION_COST = 1 / 3


class WaitTimer:
    """Takes batches, and adds up how long the device stood idle for want of them."""

    def __init__(self, take: Callable[[], Batch], device: torch.device) -> None:
        self._take, self._on_gpu = take, device.type == "cuda"
        self._seconds = 0.0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def take(self) -> Batch:
        if not self._on_gpu:
            started = time.perf_counter()
            batch = self._take()
            self._seconds += time.perf_counter() - started
            return batch
        # The host runs ahead of a GPU, so its own waiting says nothing. The gap in the GPU's stream does.
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before.record()
        batch = self._take()
        after.record()
        self._events.append((before, after))
        return batch

    def lap(self) -> float:
        """Seconds waited since the last lap. The device must have caught up."""
        seconds = self._seconds + sum(before.elapsed_time(after) for before, after in self._events) / 1000
        self._seconds, self._events = 0.0, []
        return seconds


class Forecast:
    """The time that the rest of a run will take. A shape that has not run yet is priced by its pixels."""

    def __init__(self, epochs: Sequence[Epoch], val_images: int) -> None:
        self._epochs, self._val_images = epochs, val_images
        self._training, self._validation = _Costs(), _Costs()

    def trained(self, epoch: Epoch, steps: int, seconds: float) -> None:
        self._training.add(epoch.phase.size, steps * epoch.global_batch, seconds)

    def validated(self, phase: Phase, seconds: float) -> None:
        self._validation.add(phase.val_size, self._val_images, seconds)

    def seconds_left(self, epoch: Epoch, steps_done: int) -> float:
        left = -steps_done * epoch.global_batch * self._training.per_image(epoch.phase.size)
        for coming in self._epochs[epoch.number :]:
            size = coming.phase.val_size
            left += coming.steps * coming.global_batch * self._training.per_image(coming.phase.size)
            left += self._val_images * (
                self._validation.per_image(size) or _VALIDATION_COST * self._training.per_image(size)
            )
        return left


class _Costs:
    """Seconds an image by size, averaged over all that has run so that the forecast stays steady."""

    def __init__(self) -> None:
        self._totals: dict[int, tuple[int, float]] = {}

    def add(self, size: int, images: int, seconds: float) -> None:
        earlier_images, earlier_seconds = self._totals.get(size, (0, 0.0))
        self._totals[size] = (earlier_images + images, earlier_seconds + seconds)

    def per_image(self, size: int) -> float:
        if not self._totals:
            return 0.0
        nearest = min(self._totals, key=lambda known: abs(known - size))
        images, seconds = self._totals[nearest]
        return seconds / images * (size / nearest) ** 2
