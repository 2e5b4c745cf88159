"""Putting a run's shapes through torch.compile: all of them, or those that repay it."""

import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.utils import counters

from fastimagenet.errors import first_line, some_of
from fastimagenet.training.fast_path.compile_costs import CompileCosts, Estimate
from fastimagenet.training.fast_path.self_check import SelfCheck
from fastimagenet.training.preflight import Preflight
from fastimagenet.training.shapes import Shape
from fastimagenet.training.step.step import Step

# Finding out what compiling costs takes seconds itself, which a run shorter than this should not spend.
LEAST_SECONDS_TO_PROBE = 60.0

log = logging.getLogger(__name__)


class Compiling:
    """Each shape gets code of its own, so each has to pass its own self-check."""

    def __init__(
        self,
        step: Step,
        preflight: Preflight,
        check_of: Callable[..., SelfCheck],
        fault: Callable[[SelfCheck], str | None],
        note: Callable[[str], None],
        say: Callable[[str], None],
    ) -> None:
        self._step, self._preflight, self._world = step, preflight, step.world
        self._check_of, self._fault, self._note, self._say = check_of, fault, note, say
        self.seconds = 0.0

    def covers(self, shape: Shape) -> bool:
        return _keys(shape) <= self._step.forward.compiled_shapes

    def every_shape(self) -> None:
        for shape in self._preflight.shapes:
            check = self._check_of(shape, other_kernels=True)
            with self._preflight.explained(shape):
                self._compile(shape)
            if fault := self._fault(check):
                self._step.forward.compiled_shapes -= _keys(shape)
                return self._give_up(f"the compiled step {fault}")

    def where_it_pays(self, captures: bool) -> None:
        step, passed_over = self._step, []
        # Without graphs, the host's time counts too.
        seconds_of = Shape.seconds_for_passes if captures else Shape.seconds_a_step
        costs = CompileCosts(step, captures) if self._world.leads else None
        training = {shape: shape.steps * seconds_of(shape, step) for shape in self._preflight.shapes}
        # The longest first: what it costs and saves is then known for the others.
        for shape in sorted(training, key=training.__getitem__, reverse=True):
            estimate, failure = self._estimate(costs, shape, training[shape])
            if not failure and estimate and estimate.saving * training[shape] > estimate.seconds:
                failure = self._try(shape, costs, seconds_of, training[shape] / shape.steps)
            elif not failure:
                passed_over.append(shape)
            if failure:
                self._give_up(failure)
                break
        if passed_over:
            sizes = some_of(sorted({each.size for each in passed_over}))
            seconds = sum(training[each] for each in passed_over)
            log.info("Not compiling for %s pixels: %.0f s of training would not repay it.", sizes, seconds)

    def _compile(self, shape: Shape) -> float:
        self._say(f"compiling for {shape}")
        started = time.monotonic()
        self._step.forward.compiled_shapes |= _keys(shape)
        for images, size in sorted(_keys(shape)):
            self._step.dry_run_alone(images, size)
        self._world.synchronize()
        seconds = time.monotonic() - started
        self.seconds += seconds
        log.info("Compiled for %s in %.0f s.", shape, seconds)
        return seconds

    def _estimate(
        self, costs: CompileCosts | None, shape: Shape, training_seconds: float
    ) -> tuple[Estimate | None, str | None]:
        """Return what compiling `shape` should cost and save, and any failure of torch.compile."""
        known = self._world.from_rank(0, costs.known(shape) if costs else None)
        if known or training_seconds < LEAST_SECONDS_TO_PROBE:
            return known, None
        self._say("measuring what compiling would cost")
        started = time.monotonic()
        found = self._on_all_ranks(lambda: costs and costs.probe(shape))
        self.seconds += time.monotonic() - started
        return found

    def _try(
        self, shape: Shape, costs: CompileCosts | None, seconds_of: Callable[[Shape, Step], float], eager: float
    ) -> str | None:
        """Compile `shape`, and keep that if it is faster. Returns why nothing more should be compiled, if so."""
        check, misses = self._check_of(shape, other_kernels=True), counters["inductor"]["fxgraph_cache_miss"]
        cost, failure = self._on_all_ranks(lambda: self._compile(shape))
        if not failure and (fault := self._fault(check)):
            failure = f"the compiled step {fault}"
        saving = 0.0 if failure else 1 - seconds_of(shape, self._step) / eager
        if costs and cost:
            costs.record(shape, Estimate(cost, saving), from_cache=misses == counters["inductor"]["fxgraph_cache_miss"])
        if saving > 0:
            log.info("That saves %.0f%% of a step.", 100 * saving)
            return None
        if not failure:
            log.info("That is no faster, and will not be used.")
        self._step.forward.compiled_shapes -= _keys(shape)
        return failure

    def _give_up(self, reason: str) -> None:
        self._note(f"Not compiling{' more' * bool(self._step.forward.compiled_shapes)}, because {reason}.")

    def _on_all_ranks(self, compiling: Callable[[], Any]) -> tuple[Any, str | None]:
        """The first rank's result, and the first failure of torch.compile on any rank."""

        def attempt() -> tuple[Any, str | None]:
            try:
                return compiling(), None
            except torch._dynamo.exc.TorchDynamoException as error:
                return None, f"torch.compile failed: {first_line(error)}"

        results = self._world.from_each(attempt)
        return results[0][0], next((failure for _, failure in results if failure), None)


def _keys(shape: Shape) -> set[tuple[int, int]]:
    return {(shard.images, shape.size) for shard in shape.shards}
