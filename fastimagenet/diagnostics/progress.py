"""A run's progress bar, and the time that is left."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from fastimagenet.data.loader.plans import Plan
from fastimagenet.data.loader.prefetch import Prefetcher
from fastimagenet.data.loader.renderer import BATCHES_AHEAD
from fastimagenet.distributed.timing import seconds_for
from fastimagenet.distributed.world import World
from fastimagenet.recipe import Epoch, Phase
from fastimagenet.training.callbacks import Callback, Metrics, Run
from fastimagenet.training.context import Parts
from fastimagenet.training.data import RunData, training_shape, validation_shape
from fastimagenet.training.preflight import Preflight
from fastimagenet.utils.console import Progress


def training_seconds(epochs: Sequence[Epoch], a_step: Callable[[Epoch], float], steps_done: int = 0) -> float:
    """Return the time of the steps of `epochs`, less the `steps_done` of the first."""
    return sum((epoch.steps - steps_done * (epoch is epochs[0])) * a_step(epoch) for epoch in epochs)


def validation_seconds(epochs: Sequence[Epoch], a_validation: Callable[[Epoch], float]) -> float:
    return sum(a_validation(epoch) for epoch in epochs if epoch.validates)


@dataclass
class Costs:
    """Seconds for one step or one validation, by shape."""

    in_preflight: dict[Hashable, float] = field(default_factory=dict)
    _counts: Counter[Hashable] = field(default_factory=Counter)
    _seconds: dict[Hashable, float] = field(default_factory=dict)

    def add(self, shape: Hashable, count: int, seconds: float) -> None:
        self._counts[shape] += count
        self._seconds[shape] = self._seconds.get(shape, 0.0) + seconds

    def each(self, shape: Hashable) -> float:
        """Return the mean time so far, which keeps the forecast steady.

        A shape that has not run yet gets the preflight's time, scaled by how far that was off for the others.
        """
        if shape in self._seconds:
            return self._seconds[shape] / self._counts[shape]
        expected = sum(self.in_preflight[seen] * count for seen, count in self._counts.items())
        return self.in_preflight[shape] * (sum(self._seconds.values()) / expected if expected else 1.0)


class Forecast:
    def __init__(self, epochs: Sequence[Epoch], training: Costs, validation: Costs) -> None:
        self._epochs = epochs
        self._training = training
        self._validation = validation
        self._saves = 0
        self._save_seconds = 0.0

    def trained(self, epoch: Epoch, steps: int, seconds: float) -> None:
        self._training.add(training_shape(epoch.phase), steps, seconds)

    def validated(self, phase: Phase, seconds: float) -> None:
        self._validation.add(validation_shape(phase), 1, seconds)

    def saved(self, seconds: float) -> None:
        self._saves = self._saves + 1
        self._save_seconds = self._save_seconds + seconds

    def seconds_left(self, epoch: int, steps_done: int) -> float:
        coming = self._epochs[epoch:]
        return (
            training_seconds(coming, lambda each: self._training.each(training_shape(each.phase)), steps_done)
            + validation_seconds(coming, lambda each: self._validation.each(validation_shape(each.phase)))
            + len(coming) * self._save_seconds / max(self._saves, 1)
        )


class ProgressBar(Callback):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def on_log(self, run: Run, metrics: Metrics) -> None:
        loss = math.nan if metrics["loss"] is None else metrics["loss"]
        left = metrics["eta_seconds"]
        place = f"epoch {run.epoch} step {run.step}/{run.total_steps}  {metrics['size']}px"
        share_done = metrics["hours"] / (metrics["hours"] + left / 3600)
        self._progress.show(f"{place}  loss {loss:.3f}  {metrics['images_per_second']:,.0f} img/s", share_done, left)


# The loader is timed on a part of a batch.
IMAGES_A_WORKER = 8


def measure_step_times(
    epochs: list[Epoch], preflight: Preflight, data: RunData, prefetcher: Prefetcher, world: World
) -> tuple[Costs, Costs]:
    """Return the times of a step and of a validation, by shape. This leaves the prefetcher idle."""

    def together(network: float, loader: float) -> float:
        # A GPU works while the cores load. Without one, the same cores do both.
        return world.greatest(max(network, loader) if world.device.type == "cuda" else network + loader)

    training = Costs()
    validation = Costs()
    enough = IMAGES_A_WORKER * prefetcher.workers
    for shape, phase in {training_shape(epoch.phase): epoch.phase for epoch in epochs}.items():
        shards = data.shards[phase]
        plan = data.training[phase].plan(0, shards[0].start, min(shards[0].images, enough))
        loading = _seconds_to_load(plan, prefetcher, world) * shards[0].images / len(plan)
        training.in_preflight[shape] = together(preflight.seconds_a_step(phase), len(shards) * loading)
    for shape, phase in {validation_shape(epoch.phase): epoch.phase for epoch in epochs if epoch.validates}.items():
        planner = data.validation[phase]
        batches = planner.pixels / planner.largest.pixels
        plan = planner.plan(planner.largest._replace(samples=planner.largest.samples[:enough]))
        loading = _seconds_to_load(plan, prefetcher, world) * len(planner.largest.samples) / len(plan)
        validation.in_preflight[shape] = together(batches * preflight.seconds_to_validate(phase), batches * loading)
    return training, validation


def _seconds_to_load(plan: Plan, prefetcher: Prefetcher, world: World) -> float:
    def load(count: int) -> None:
        prefetcher.follow([plan] * count)
        for _ in range(count):
            prefetcher.take()

    load(1)  # brings its images into the page cache
    return seconds_for(lambda: load(BATCHES_AHEAD), world) / BATCHES_AHEAD


class TimeLeft(Callback):
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._epochs = parts.epochs
        self._saving: dict[str, float] | None = None

    def on_start(self, run: Run) -> None:
        parts = self._parts
        self._steps_seen = run.step
        with parts.step.buffers_kept():
            times = measure_step_times(
                parts.remaining, parts.preflight, parts.data, parts.prefetcher, parts.setup.world
            )
        self._forecast = Forecast(self._epochs, *times)

    def on_log(self, run: Run, metrics: Metrics) -> None:
        if self._saving:  # the last epoch's checkpoint came after its on_epoch
            self._forecast.saved(self._saving["save"])
        self._forecast.trained(self._epochs[run.epoch], run.step - self._steps_seen, sum(metrics["seconds"].values()))
        self._steps_seen = run.step
        self._saving = None
        metrics["eta_seconds"] = self._forecast.seconds_left(run.epoch, metrics["step"])

    def on_epoch(self, run: Run, metrics: Metrics) -> None:
        self._saving = metrics["seconds"]
        if "validate" in metrics["seconds"]:
            self._forecast.validated(self._epochs[run.epoch].phase, metrics["seconds"]["validate"])
        metrics["eta_seconds"] = self._forecast.seconds_left(run.epoch + 1, 0)
