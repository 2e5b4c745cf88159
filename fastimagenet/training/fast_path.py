"""Choosing the step's path: the fastest that the options allow and that agrees with the plain step."""

import hashlib
import logging
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, get_args

import torch

from fastimagenet.distributed.world import World
from fastimagenet.errors import RestartError, UserError, first_line, root_cause, some_of
from fastimagenet.options import Kernels, Options
from fastimagenet.training.kernels.launching import SecondDerivativeError
from fastimagenet.training.kernels.resnet import compiling_ahead, kernels_to_try
from fastimagenet.training.preflight import Preflight, StepShape
from fastimagenet.training.self_check import SelfCheck
from fastimagenet.training.step.graphs import PythonValues, why_not_recordable
from fastimagenet.training.step.paths import PassKind, StepPath
from fastimagenet.training.step.step import Step
from fastimagenet.training.stopping import Watchdog, stop_signals

log = logging.getLogger(__name__)

# From the fastest path down. Below the last, which is torch's kernels captured or compiled, there is the plain one.
PATHS: tuple[Kernels, ...] = get_args(Kernels)
# `--compile auto` compiles a shape that has this much training ahead of it. On an H200, a ResNet-50 took two minutes to
# compile and became a tenth faster, which twenty minutes repay.
LEAST_SECONDS_TO_COMPILE = 30 * 60


class PathChoice:
    """Leaves `step` on the fastest path that `options` allow and that passes its self-check. All ranks choose alike."""

    def __init__(
        self,
        step: Step,
        preflight: Preflight,
        options: Options,
        mark: "TrialMark",
        watchdog: Watchdog,
        say: Callable[[str], None],
    ) -> None:
        self._step = step
        self._preflight = preflight
        self._options = options
        self._mark = mark
        self._say = say
        self._watchdog = watchdog  # NCCL's own timeout does not cover graphs
        self._shapes = preflight.shapes
        # All are captured or none, since plain steps beside the graphs would need their memory again.
        self._to_capture = [kind for shape in self._shapes for kind in shape.kinds if options.cuda_graphs is not False]
        # A shape between these folds some of the blocks that the largest does, so only these are checked and timed.
        by_pixels = sorted(self._shapes, key=lambda shape: shape.batch * shape.size**2)
        self._tried = list(dict.fromkeys(by_pixels[:1] + by_pixels[-1:]))
        self._checks: dict[tuple[StepShape, bool], SelfCheck] = {}
        self._step_seconds: dict[StepShape, dict[str, float]] = {shape: {} for shape in self._shapes}
        self._pass_seconds: dict[StepShape, dict[str, float]] = {shape: {} for shape in self._shapes}
        self._notes: list[str] = []
        self._paths = self._paths_left()
        self._own: list[Kernels] = [path for path in self._paths if path != "torch"]
        self.compile_seconds = 0.0

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """The kernels that `make` will try are compiled beside the work within this."""
        if not self._own:
            yield
            return
        step = self._step
        shapes = [(shape.shards[-1].images, shape.size) for shape in self._tried]
        with self._mark.noting(self._own[0]), compiling_ahead(step.network, step.dtype, self._own, shapes):
            yield
            self._say("building the kernels")

    def make(self) -> None:
        step = self._step
        if not self._paths:
            return
        with self._mark.trying("torch"):
            if self._to_capture:
                self._time_steps("plain")  # first, since DDP waits for the device when it begins its second step
                if reason := why_not_capturable(step, self._to_capture):
                    self._note(f"Training without CUDA graphs, because {reason}.")
                    self._to_capture = []
            own = self._own if self._to_capture or self._options.kernels != "auto" else []
            for shape in self._tried if own else ():
                self._check_of(shape, other_kernels=True)
        if not any(map(self._try_kernels, self._fastest_first(own))):
            with self._mark.trying("torch"):
                if self._options.compile != "off":
                    self._compile()
                if self._to_capture and (fault := self._try(step.path)):
                    self._note(f"Training on the plain path, because the captured step {fault}.")
        kernels = step.path.kernels
        if step.path.captured:
            with self._mark.trying("torch"):
                self._preflight.try_validation_memory()
            how = "as CUDA graphs" + f" of {kernels} kernels" * (kernels != "torch")
            log.info(
                "The step runs %s, %.1f times as fast as the plain one. It agrees with the plain step.",
                how,
                self._speedup(),
            )
        elif kernels != "torch":
            log.info("The step runs on the %s kernels. It agrees with the plain step.", kernels)

    def describe(self) -> dict[str, Any]:
        """The choice and its reasons, for run.json."""
        path = self._step.path
        shapes = [
            {"size": shape.size, "batch": shape.batch, "compiled": _passes_of(shape) <= path.compiled}
            | {"seconds": self._step_seconds[shape], "pass_seconds": self._pass_seconds[shape]}
            for shape in self._shapes
        ]
        return {
            "captured": bool(path.captured),
            "fused": path.kernels != "torch",
            "kernels": path.kernels,
            "checked": path != StepPath(),
            "notes": self._notes,
            "shapes": shapes,
        }

    def _paths_left(self) -> list[Kernels]:
        """The paths that the options ask for, less those at or above one that ended the last start."""
        options = self._options
        paths = kernels_to_try(self._step.network, options)
        if options.cuda_graphs is not False or options.compile != "off":
            paths.append("torch")
        if not (paths and self._shapes):
            return []
        if not (failure := self._mark.earlier_failure()):
            return paths
        path, cause = failure
        how = "on the plain path" if path == "torch" else f"without the {path} kernels"
        self._note(f"Training {how}, because the last start failed on the fast path: {cause}.")
        return [each for each in paths if PATHS.index(each) > PATHS.index(path)]

    def _fastest_first(self, own: list[Kernels]) -> list[Kernels]:
        """Return those of our `own` kernels that run and, unless they are forced, beat torch's."""

        def take_passes() -> None:
            for shape in self._tried:
                self._step.pass_on_noise(shape.shards[-1].images, shape.size)()

        working = [kernels for kernels in own if self._works(kernels, take_passes)]
        if not working or self._options.kernels != "auto":
            return working
        for kernels in ("torch", *working):
            with self._mark.trying(kernels):
                self._step.use(StepPath(kernels))
                for shape in self._tried:
                    self._pass_seconds[shape][kernels] = shape.seconds_for_passes(self._step)
        self._step.use(StepPath())
        ranked = sorted(("torch", *working), key=lambda kernels: self._total(self._pass_seconds, kernels))
        for kernels in working:
            if PATHS.index(kernels) < PATHS.index(ranked[0]):
                self._note(f"Preferring the {ranked[0]} kernels, because the {kernels} ones are no faster here.")
        return ranked[: ranked.index("torch")]

    def _try_kernels(self, kernels: Kernels) -> bool:
        def layer_fault() -> str | None:
            faults = (self._checks[shape, True].layer_fault() for shape in self._tried)
            return next((f"they {fault}" for fault in faults if fault), None)

        self._say(f"checking the {kernels} kernels")
        if not self._works(kernels, layer_fault):
            return False
        with self._mark.trying(kernels):
            if fault := self._try(StepPath(kernels)):
                self._note(f"Training without the {kernels} kernels, because the step {fault}.")
        return not fault

    def _works(self, kernels: Kernels, trial: Callable[[], str | None]) -> bool:
        with self._mark.trying(kernels):
            if failure := why_kernels_fail(self._step, kernels, trial):
                self._note(f"Training without the {kernels} kernels, because {failure}.")
        return not failure

    def _try(self, path: StepPath) -> str | None:
        """Take `path`, captured if that is possible and faster. If it is wrong, take the plain one and say why."""
        step = self._step
        own = path.kernels != "torch"
        checks = [self._check_of(each, other_kernels=own or _passes_of(each) <= path.compiled) for each in self._tried]
        if self._to_capture:
            self._say("capturing the step")
        with self._watchdog.armed():
            step.use(path._replace(captured=tuple(self._to_capture)))
        if fault := next(filter(None, map(self._fault, checks)), None):
            step.use(StepPath())
        elif self._to_capture:
            self._time_steps(self._captured_name())
            if self._speedup() <= 1 and not self._options.cuda_graphs:
                self._note("Training without CUDA graphs, because they are no faster here.")
                # Our kernels were only timed as a graph would run them.
                step.use(path._replace(kernels="torch") if self._options.kernels == "auto" else path)
        return fault

    def _compile(self) -> None:
        """Compile every shape if that is forced, and otherwise those that train for long. Keep what is sound."""
        step = self._step
        forced = self._options.compile == "on"
        # Without graphs, the host's time counts too.
        seconds_of = StepShape.seconds_for_passes if self._to_capture else StepShape.seconds_a_step
        eager = {shape: seconds_of(shape, step) for shape in self._shapes if not forced}
        short = [shape for shape, seconds in eager.items() if shape.steps * seconds < LEAST_SECONDS_TO_COMPILE]
        if short:
            sizes = some_of(sorted({shape.size for shape in short}))
            log.info("Not compiling for %s pixels: the training there is too short to repay it.", sizes)
        for shape in self._shapes:
            if shape in short:
                continue
            before = step.path
            if failure := self._why_compiling_fails(shape):
                step.use(before)
                self._note(f"Not compiling{' more' * bool(before.compiled)}, because {failure}.")
                return
            if not forced and seconds_of(shape, step) >= eager[shape]:
                step.use(before)
                log.info("That is no faster, and will not be used.")

    def _why_compiling_fails(self, shape: StepShape) -> str | None:
        """Add `shape` to the compiled ones. It gets code of its own, so it has to pass a self-check of its own."""
        step = self._step
        check = self._check_of(shape, other_kernels=True)
        self._say(f"compiling for {shape}")
        started = time.monotonic()
        step.use(StepPath(compiled=step.path.compiled | _passes_of(shape)))
        failure = None
        try:
            # Only the passes: the self-check needs memory that training does not, so its failure is not the recipe's.
            with self._preflight.explained(shape) if self._options.compile == "on" else nullcontext():
                for images, size in sorted(_passes_of(shape)):
                    step.pass_on_noise(images, size)()
                step.world.synchronize()
        except torch._dynamo.exc.TorchDynamoException as error:
            failure = f"torch.compile failed: {first_line(error)}"
        if failure := step.world.first_error(failure):
            return failure
        seconds = time.monotonic() - started
        self.compile_seconds += seconds
        log.info("Compiled for %s in %.0f s.", shape, seconds)
        fault = self._fault(check)
        return fault and f"the compiled step {fault}"

    def _check_of(self, shape: StepShape, *, other_kernels: bool) -> SelfCheck:
        """The first call for a check has to come while `shape` is on the plain path."""
        if (shape, other_kernels) not in self._checks:
            self._say(f"taking plain steps on {shape}, to compare with")
            self._checks[shape, other_kernels] = SelfCheck(self._step, shape, other_kernels=other_kernels)
        return self._checks[shape, other_kernels]

    def _fault(self, check: SelfCheck) -> str | None:
        with self._watchdog.armed():
            return check.fault()

    def _time_steps(self, path: str) -> None:
        for shape in self._tried:
            with self._watchdog.armed():
                self._step_seconds[shape][path] = shape.seconds_a_step(self._step)

    def _total(self, seconds: dict[StepShape, dict[str, float]], path: str) -> float:
        return sum(shape.steps * seconds[shape][path] for shape in self._tried)

    def _captured_name(self) -> str:
        kernels = self._step.path.kernels
        return "captured" if kernels == "torch" else kernels

    def _speedup(self) -> float:
        return self._total(self._step_seconds, "plain") / self._total(self._step_seconds, self._captured_name())

    def _note(self, line: str) -> None:
        self._notes.append(line)
        log.warning("%s", line)


def _passes_of(shape: StepShape) -> set[tuple[int, int]]:
    return {(shard.images, shape.size) for shard in shape.shards}


def why_not_capturable(step: Step, kinds: Sequence[PassKind]) -> str | None:
    """Why graphs could not repeat passes of these `kinds`, which have all run before. All ranks call this."""
    if step.optimizer.waits_for_the_device:
        return f"{step.recipe.optimizer} makes the host wait for each step's overflow check"
    # Every kind, since a layer may keep a table for one input size and replace it for the next.
    works = (step.pass_on_noise(kind.images, kind.size) for kind in kinds)
    device = step.world.device
    reasons = (why_not_recordable(work, PythonValues(step.network, step.objective), device) for work in works)
    return step.world.first_error(next(filter(None, reasons), None))


def why_kernels_fail(step: Step, kernels: Kernels, trial: Callable[[], str | None]) -> str | None:
    """Run `trial`, which involves no other rank, on `kernels`. Return any rank's finding or error."""
    before = step.path
    step.use(StepPath(kernels))
    try:
        failure = trial()
    except SecondDerivativeError:
        failure = "the objective takes second derivatives, which they lack"
    except torch.OutOfMemoryError:
        failure = "trying them ran out of memory"
    except Exception as error:  # whatever importing Triton, or building its launcher with a C compiler, raises
        failure = f"Triton does not run them here: {first_line(error)}"
    step.use(before)
    return step.world.first_error(failure)


class TrialMark:
    """A file that names the path which this rank is trying, so that the next start learns even of a hard crash."""

    def __init__(self, run: str, world: World) -> None:
        self._world = world
        name = hashlib.sha256(os.fsencode(f"{os.getuid()} {os.getcwd()} {run} {world.rank}")).hexdigest()[:16]
        self._path = Path(tempfile.gettempdir()) / f"fastimagenet-trial-{name}"

    def earlier_failure(self) -> tuple[Kernels, str] | None:
        """The lowest path on which any rank failed in the last start, and how. That counts for this start only."""
        own = self._path.read_text(errors="replace").partition("\n")[::2] if self._path.exists() else None
        self._path.unlink(missing_ok=True)
        failures = dict(filter(None, reversed(self._world.from_each(lambda: own))))
        return next(((path, failures[path]) for path in reversed(PATHS) if path in failures), None)

    @contextmanager
    def noting(self, path: Kernels) -> Iterator[None]:
        """If the process dies within this, the next start leaves out `path` and those above it."""
        self._path.write_text(f"{path}\nits process died")
        try:
            with self._removed_on_termination():
                yield
        finally:
            self._path.unlink(missing_ok=True)

    @contextmanager
    def trying(self, path: Kernels) -> Iterator[None]:
        """As `noting`, and an unforeseen error asks for a restart, since CUDA or other ranks may be stuck for good."""
        try:
            with self.noting(path):
                yield
                self._world.synchronize()  # a kernel's fault shows only later
        except UserError:
            raise
        except Exception as error:
            cause = root_cause(error)
            self._path.write_text(f"{path}\n{cause}")
            raise RestartError(
                f"The fast path failed: {cause}. The next start of this run takes the next path down."
            ) from None

    @contextmanager
    def _removed_on_termination(self) -> Iterator[None]:
        """Being stopped from outside is no fault of the fast path."""

        def terminate(number: int, _: object) -> None:
            self._path.unlink(missing_ok=True)
            signal.signal(number, before[number])
            signal.raise_signal(number)

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {int(number): signal.signal(number, terminate) for number in stop_signals()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
