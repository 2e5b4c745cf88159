"""Where a process's time goes."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch

from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.training.step.step import Step


class Stopwatch:
    """Adds up spans of the device's time. The host runs ahead of a GPU, so there they are marked in its stream."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self.started: Any = None
        self._spans: list[tuple[Any, Any]] = []

    def start(self) -> None:
        self.started = self._now()

    def stop(self) -> None:
        if self.started is not None:
            self._spans.append((self.started, self._now()))
            self.started = None

    def lap(self) -> float:
        """Seconds since the last lap. The device must have caught up."""
        spans = self._spans
        self._spans = []
        return sum(start.elapsed_time(stop) / 1000 if self._on_gpu else stop - start for start, stop in spans)

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class Lap(NamedTuple):
    """One rank's seconds over some steps."""

    waiting: float
    working: float


class PassTimer:
    """Takes batches, and times how long the device is `waiting` for them and working on them.

    Work ends with the first layer's gradient, so it leaves out the wait for other ranks that follows.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._passes = 0
        self.laps: list[Lap] = []
        self.waiting = Stopwatch(step.world.device)
        self._working = Stopwatch(step.world.device)

    def __enter__(self) -> Self:
        first = next(parameter for parameter in self._step.network.parameters() if parameter.requires_grad)
        self._hook = first.register_post_accumulate_grad_hook(lambda _: self._working.stop())
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()

    def take(self, take: Callable[[], Batch]) -> Batch:
        self.waiting.start()
        batch = take()
        self.waiting.stop()
        self._working.start()
        self._passes += 1
        return batch

    def lap_all_ranks(self) -> list[Lap]:
        """Return each rank's times since the last lap, and keep them as `laps`. The device must have caught up."""
        self.laps = [Lap(*row) for row in self._step.world.gather([self.waiting.lap(), self._working_lap()])]
        return self.laps

    def _working_lap(self) -> float:
        passes = self._passes
        self._passes = 0
        pool = self._step.graph_pool
        # A graph calls no hook, and keeps only its latest pass's time, which then stands for the others.
        return passes * pool.seconds_to_mark(self._working.started) if pool else self._working.lap()
