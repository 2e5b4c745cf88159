"""Choosing how the step runs: plainly or as CUDA graphs, and on torch's kernels, fused ones or compiled ones."""

import logging
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch._dynamo.utils import counters

from fastimagenet.errors import first_line, some_of
from fastimagenet.training.fast_path.compile_costs import CompileCosts, Estimate
from fastimagenet.training.fast_path.restart import TrialMark
from fastimagenet.training.fast_path.self_check import SelfCheck
from fastimagenet.training.options import Options
from fastimagenet.training.preflight import Preflight
from fastimagenet.training.shapes import Shape
from fastimagenet.training.step.fused.resnet import can_fuse
from fastimagenet.training.step.step import PassKind, Step
from fastimagenet.training.stopping import Watchdog

# Finding out what compiling costs takes seconds itself, which a run shorter than this should not spend.
LEAST_SECONDS_TO_PROBE = 60.0

log = logging.getLogger(__name__)


class PathChoice:
    """Leaves `step` on the fastest path that `options` allow and that passes its self-check. All ranks choose alike."""

    def __init__(
        self, step: Step, preflight: Preflight, options: Options, watchdog: Watchdog, say: Callable[[str], None]
    ) -> None:
        self._step, self._preflight, self._options, self._say = step, preflight, options, say
        self._world, self._shapes = step.world, preflight.shapes
        self._kinds = [kind for shape in self._shapes for kind in shape.kinds]
        self._watchdog = watchdog  # NCCL's own timeout does not cover graphs
        self._checks: dict[Shape, SelfCheck] = {}
        self._seconds: dict[Shape, dict[str, float]] = {shape: {} for shape in self._shapes}
        self._notes: list[str] = []
        self.compile_seconds = 0.0

    def make(self, mark: TrialMark) -> None:
        options = self._options
        if not self._shapes or (options.cuda_graphs is False and options.compile == "off"):
            return
        if failure := mark.earlier_failure():
            return self._note(f"Training on the plain path, because the last start failed on the fast one: {failure}.")
        with mark.trying():
            for shape in self._shapes:
                self._time(shape, "plain")
            captures = options.cuda_graphs is not False and self._is_capturable()
            # The fused kernels are never used unchecked, and leave torch.compile nothing to gain.
            may_fuse = captures and not options.cuda_graphs and options.compile != "on" and can_fuse(self._step.network)
            if not (may_fuse and self._try_fused()):
                self._capture_and_compile(captures)
            if self._captured:
                self._preflight.try_validation_memory()
                how = "as CUDA graphs" + " of fused kernels" * self._step.forward.fused
                checked = "" if options.cuda_graphs else " It agrees with the plain step."
                log.info(
                    "The step runs %s, %.1f times as fast as the plain one.%s",
                    how,
                    self._total("plain") / self._total(),
                    checked,
                )

    def describe(self) -> dict[str, Any]:
        """The choice and its reasons, for run.json."""
        shapes = [
            {"size": shape.size, "batch": shape.batch, "compiled": self._is_compiled(shape), "seconds": seconds}
            for shape, seconds in self._seconds.items()
        ]
        fast = self._captured or any(shape["compiled"] for shape in shapes)
        return {
            "captured": self._captured,
            "fused": self._step.forward.fused,
            "checked": fast and bool(self._checks),
            "notes": self._notes,
            "shapes": shapes,
        }

    @property
    def _captured(self) -> bool:
        return self._step.graph_pool is not None

    def _is_compiled(self, shape: Shape) -> bool:
        return _compile_keys(shape) <= self._step.forward.compiled_shapes

    def _is_capturable(self) -> bool:
        if reason := self._step.why_not_capturable(self._kinds):
            self._note(f"Training without CUDA graphs, because {reason}.")
        return not reason

    def _prepare_check(self, shape: Shape, *, other_kernels: bool) -> None:
        if not self._options.cuda_graphs:
            self._say(f"taking plain steps on {shape}, to compare with")
            self._checks[shape] = SelfCheck(self._step, shape, other_kernels=other_kernels)

    def _fault(self, shape: Shape) -> str | None:
        with self._watchdog.armed():
            return self._checks[shape].fault() if shape in self._checks else None

    def _try_fused(self) -> bool:
        step, last = self._step, self._shapes[-1]
        for shape in self._shapes:
            self._prepare_check(shape, other_kernels=True)
        self._capture_all()
        unfused = self._time_all()
        step.release_graphs()
        self._say("building the fused kernels")
        if not (failure := step.fuse(last.shards[-1].images, last.size)):
            self._capture_all()
            if fault := self._any_fault():
                failure = f"the fused step {fault}"
            elif self._time_all() >= min(unfused, self._total("plain")):
                failure = "they are no faster here"
        if failure:
            step.release_graphs()
            step.forward.fused = False
            self._note(f"Training without the fused kernels, because {failure}.")
        return not failure

    def _capture_and_compile(self, captures: bool) -> None:
        for shape in self._shapes:
            if captures:
                self._prepare_check(shape, other_kernels=self._options.compile == "on")
            if self._options.compile == "on":
                self._compile(shape)
        if captures:
            self._capture()
        if self._options.compile == "auto":
            self._compile_where_it_pays()

    def _capture_all(self) -> None:
        """Every shape is captured or none, since plain steps beside the graphs would need their memory again."""
        self._say("capturing the step")
        self._capture_kinds(self._kinds)

    def _capture_kinds(self, kinds: list[PassKind]) -> None:
        with self._watchdog.armed():
            self._step.capture(kinds)

    def _any_fault(self) -> str | None:
        return next(filter(None, map(self._fault, self._shapes)), None)

    def _capture(self) -> None:
        self._capture_all()
        if fault := self._any_fault():
            self._step.release_graphs()
            self._step.forward.compiled_shapes.clear()
            return self._note(f"Training on the plain path, because the captured step {fault}.")
        if self._time_all() >= self._total("plain") and not self._options.cuda_graphs:
            self._step.release_graphs()
            self._note("Training without CUDA graphs, because they are no faster here.")

    def _compile(self, shape: Shape) -> float:
        self._say(f"compiling for {shape}")
        started = time.monotonic()
        self._step.forward.compiled_shapes |= _compile_keys(shape)
        with self._preflight.explained(shape) if self._options.compile == "on" else nullcontext():
            for images, size in sorted(_compile_keys(shape)):
                self._step.dry_run_alone(images, size)
        self._world.synchronize()
        seconds = time.monotonic() - started
        self.compile_seconds += seconds
        log.info("Compiled for %s in %.0f s.", shape, seconds)
        return seconds

    def _compile_where_it_pays(self) -> None:
        step, captures = self._step, self._captured
        costs = CompileCosts(step, captures) if self._world.leads else None
        training = {shape: shape.steps * self._seconds[shape][self._path_of(shape)] for shape in self._shapes}
        passed_over = []
        # The longest first: what it costs and saves is then known for the others.
        for shape in sorted(training, key=training.__getitem__, reverse=True):
            estimate, failure = self._estimate(costs, shape, training[shape])
            if not failure and estimate and estimate.saving * training[shape] > estimate.seconds:
                step.release_graphs()
                failure = self._try_compiled(shape, captures, costs)
            elif not failure:
                passed_over.append(shape)
            if failure:
                self._note(f"Not compiling{' more' * bool(step.forward.compiled_shapes)}, because {failure}.")
                break
        if passed_over:
            sizes = some_of(sorted({each.size for each in passed_over}))
            seconds = sum(training[each] for each in passed_over)
            log.info("Not compiling for %s pixels: %.0f s of training would not repay it.", sizes, seconds)
        if captures and not self._captured:
            self._capture()

    def _estimate(
        self, costs: CompileCosts | None, shape: Shape, training_seconds: float
    ) -> tuple[Estimate | None, str | None]:
        """Return what compiling `shape` should cost and save, and any failure of torch.compile."""
        known = self._world.from_rank(0, costs.known(shape) if costs else None)
        if known or training_seconds < LEAST_SECONDS_TO_PROBE:
            return known, None
        self._say("measuring what compiling would cost")
        self._step.release_graphs()  # destroying the probe's graphs frees cuBLAS's workspace, which the step's use too
        started = time.monotonic()
        found = self._on_all_ranks(lambda: costs and costs.probe(shape))
        self.compile_seconds += time.monotonic() - started
        return found

    def _try_compiled(self, shape: Shape, captures: bool, costs: CompileCosts | None) -> str | None:
        """Compile `shape`, and keep that if it is faster. Returns why nothing more should be compiled, if so."""
        step, seconds, eager_check = self._step, self._seconds[shape], self._checks.get(shape)
        self._prepare_check(shape, other_kernels=True)
        misses = counters["inductor"]["fxgraph_cache_miss"]
        cost, failure = self._on_all_ranks(lambda: self._compile(shape))
        if not failure:
            if captures:
                self._capture_kinds(shape.kinds)
            failure = (fault := self._fault(shape)) and f"the compiled step {fault}"
        saving = 0.0 if failure else 1 - self._time(shape, "compiled") / seconds["captured" if captures else "plain"]
        step.release_graphs()
        if costs and cost:
            costs.record(shape, Estimate(cost, saving), from_cache=misses == counters["inductor"]["fxgraph_cache_miss"])
        if saving > 0:
            log.info("That saves %.0f%% of a step.", 100 * saving)
            return None
        if not failure:
            log.info("That is no faster, and will not be used.")
        step.forward.compiled_shapes -= _compile_keys(shape)
        self._checks.pop(shape, None)
        if eager_check:
            self._checks[shape] = eager_check
        return failure

    def _on_all_ranks(self, compiling: Callable[[], Any]) -> tuple[Any, str | None]:
        """The first rank's result, and the first failure of torch.compile on any rank."""

        def attempt() -> tuple[Any, str | None]:
            try:
                return compiling(), None
            except torch._dynamo.exc.TorchDynamoException as error:
                return None, f"torch.compile failed: {first_line(error)}"

        results = self._world.from_each(attempt)
        return results[0][0], next((failure for _, failure in results if failure), None)

    def _path_of(self, shape: Shape) -> str:
        if self._step.forward.fused:
            return "fused"
        return "compiled" if self._is_compiled(shape) else "captured" if self._captured else "plain"

    def _time(self, shape: Shape, path: str) -> float:
        with self._watchdog.armed():
            self._seconds[shape][path] = shape.seconds_a_step(self._step)
        return self._seconds[shape][path]

    def _time_all(self) -> float:
        """How long all the coming steps will take, as they now run."""
        return sum(shape.steps * self._time(shape, self._path_of(shape)) for shape in self._shapes)

    def _total(self, path: str | None = None) -> float:
        return sum(shape.steps * seconds[path or self._path_of(shape)] for shape, seconds in self._seconds.items())

    def _note(self, line: str) -> None:
        self._notes.append(line)
        log.warning("%s", line)


def _compile_keys(shape: Shape) -> set[tuple[int, int]]:
    return {(shard.images, shape.size) for shard in shape.shards}
