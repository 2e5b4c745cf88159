"""A run's progress bar, and the time that is left."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from fastimagenet.data.loader.plans import Plan
from fastimagenet.data.loader.renderer import BATCHES_AHEAD
from fastimagenet.distributed.world import seconds_for
from fastimagenet.recipe import Epoch
from fastimagenet.training.callbacks import Callback, Metrics, Run
from fastimagenet.training.context import OpenRun
from fastimagenet.training.data import training_shape, validation_shape
from fastimagenet.utils.console import Progress

IMAGES_A_WORKER = 8  # the loader is timed on a part of a batch


class ProgressBar(Callback):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def on_log(self, run: Run, metrics: Metrics) -> None:
        loss = math.nan if metrics["loss"] is None else metrics["loss"]
        left = metrics["eta_seconds"]
        place = f"epoch {run.epoch} step {run.step}/{run.total_steps}  {metrics['size']}px"
        share_done = metrics["hours"] / (metrics["hours"] + left / 3600)
        self._progress.show(f"{place}  loss {loss:.3f}  {metrics['images_per_second']:,.0f} img/s", share_done, left)


class TimeLeft(Callback):
    """Adds `eta_seconds` to the metrics."""

    def __init__(self, context: OpenRun) -> None:
        self._context = context
        self._epochs = context.epochs
        self._saves: list[dict[str, float]] = []  # each epoch's seconds, which gain its "save" after on_epoch

    def on_start(self, run: Run) -> None:
        self._steps_seen = run.step
        self._training, self._validation = measure_costs(self._context)

    def on_log(self, run: Run, metrics: Metrics) -> None:
        shape = training_shape(self._epochs[run.epoch].phase)
        self._training.add(shape, run.step - self._steps_seen, sum(metrics["seconds"].values()))
        self._steps_seen = run.step
        metrics["eta_seconds"] = self._seconds_left(run.epoch, metrics["step"])

    def on_epoch(self, run: Run, metrics: Metrics) -> None:
        if "validate" in metrics["seconds"]:
            self._validation.add(validation_shape(self._epochs[run.epoch].phase), 1, metrics["seconds"]["validate"])
        metrics["eta_seconds"] = self._seconds_left(run.epoch + 1, 0)
        self._saves.append(metrics["seconds"])

    def _seconds_left(self, epoch: int, steps_done: int) -> float:
        coming = self._epochs[epoch:]
        return (
            training_seconds(coming, lambda each: self._training.each(training_shape(each.phase)), steps_done)
            + validation_seconds(coming, lambda each: self._validation.each(validation_shape(each.phase)))
            + len(coming) * sum(each["save"] for each in self._saves) / max(len(self._saves), 1)
        )


def training_seconds(epochs: Sequence[Epoch], a_step: Callable[[Epoch], float], steps_done: int = 0) -> float:
    """Return the time of the steps of `epochs`, less the `steps_done` of the first."""
    return sum((epoch.steps - steps_done * (epoch is epochs[0])) * a_step(epoch) for epoch in epochs)


def validation_seconds(epochs: Sequence[Epoch], a_validation: Callable[[Epoch], float]) -> float:
    return sum(a_validation(epoch) for epoch in epochs if epoch.validates)


class Costs:
    """Seconds for one step or one validation, by shape."""

    def __init__(self, in_trial: dict[Hashable, float]) -> None:
        self._in_trial = in_trial
        self._counts = Counter[Hashable]()
        self._seconds = defaultdict[Hashable, float](float)

    def add(self, shape: Hashable, count: int, seconds: float) -> None:
        self._counts[shape] += count
        self._seconds[shape] += seconds

    def each(self, shape: Hashable) -> float:
        """Return the mean time so far, which keeps the estimate steady.

        A shape that has not run yet gets its trial's time, scaled by how far that was off for the others.
        """
        if shape in self._counts:
            return self._seconds[shape] / self._counts[shape]
        expected = sum(self._in_trial[seen] * count for seen, count in self._counts.items())
        return self._in_trial[shape] * (sum(self._seconds.values()) / expected if expected else 1.0)


def measure_costs(context: OpenRun) -> tuple[Costs, Costs]:
    """Return the times of a step and of a validation, for the shapes that remain. This leaves the prefetcher idle."""
    world = context.world
    prefetcher = context.prefetcher
    enough = IMAGES_A_WORKER * prefetcher.workers

    def load(plan: Plan, count: int) -> None:
        prefetcher.follow([plan] * count)
        for _ in range(count):
            prefetcher.take()

    def with_loading(network: float, plan: Plan, images: float) -> float:
        load(plan, 1)  # brings its images into the page cache
        loader = images * seconds_for(lambda: load(plan, BATCHES_AHEAD), world) / BATCHES_AHEAD / len(plan)
        # A GPU works while the cores load. Without one, the same cores do both.
        return world.greatest(max(network, loader) if world.device.type == "cuda" else network + loader)

    training = {}
    validation = {}
    phases = [epoch.phase for epoch in context.remaining]
    validated = [epoch.phase for epoch in context.remaining if epoch.validates]
    with context.step.trial():
        for shape, phase in {training_shape(each): each for each in phases}.items():
            first, *_ = shards = context.data.shards[phase]
            plan = context.data.training[phase].plan(0, first.start, min(first.images, enough))
            training[shape] = with_loading(context.preflight.seconds_a_step(phase), plan, len(shards) * first.images)
        for shape, phase in {validation_shape(each): each for each in validated}.items():
            planner = context.data.validation[phase]
            largest = planner.largest
            batches = planner.pixels / largest.pixels
            plan = planner.plan(largest._replace(samples=largest.samples[:enough]))
            network = batches * context.preflight.seconds_to_validate(phase)
            validation[shape] = with_loading(network, plan, batches * len(largest.samples))
    return Costs(training), Costs(validation)
