"""Timing a step and a validation of each shape before training begins, for the forecast."""

from fastimagenet.diagnostics.forecast import Costs
from fastimagenet.distributed.timing import seconds_for
from fastimagenet.distributed.world import World
from fastimagenet.loading.plans import Plan
from fastimagenet.loading.prefetch import Prefetcher
from fastimagenet.loading.renderers.base import BATCHES_AHEAD
from fastimagenet.schedule import Epoch
from fastimagenet.training.data import RunData, training_shape, validation_shape
from fastimagenet.training.preflight import Preflight

# The loader is timed on a part of a batch.
IMAGES_A_WORKER = 8


def measure_step_times(
    epochs: list[Epoch], preflight: Preflight, data: RunData, prefetcher: Prefetcher, world: World
) -> tuple[Costs, Costs]:
    """Return the times of a step and of a validation, by shape. This leaves the prefetcher idle."""

    def together(network: float, loader: float) -> float:
        # A GPU works while the cores load. Without one, the same cores do both.
        return world.greatest(max(network, loader) if world.device.type == "cuda" else network + loader)

    training, validation, enough = Costs(), Costs(), IMAGES_A_WORKER * prefetcher.workers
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
