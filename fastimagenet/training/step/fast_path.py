"""Choosing how the step runs: on which kernels, and whether as CUDA graphs."""

import copy
import hashlib
import logging
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

import torch

from fastimagenet.distributed.ranks import cpus_per_rank
from fastimagenet.distributed.world import World
from fastimagenet.errors import RestartError, UserError, root_cause
from fastimagenet.options import Kernels, Options
from fastimagenet.training.kernels.launching import take_compile_jobs
from fastimagenet.training.kernels.resnet import fused_features, kernels_for, kernels_to_try
from fastimagenet.training.preflight import Preflight, Shape
from fastimagenet.training.step.compiling import Compiling
from fastimagenet.training.step.self_check import SelfCheck
from fastimagenet.training.step.step import Step
from fastimagenet.training.stopping import Watchdog, stop_signals

log = logging.getLogger(__name__)


# From the fastest path down. Below the last, which is torch's kernels captured or compiled, there is the plain one.
PATHS: tuple[Kernels, ...] = get_args(Kernels)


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


@contextmanager
def compiling_ahead(step: Step, kinds: Sequence[Kernels], shapes: Sequence[Shape]) -> Iterator[None]:
    """Within this, compile what those `kinds` of kernels launch for `shapes`. It waits for them at its end.

    Whatever fails here fails again at its first launch, which reports it.
    """

    def compile_one(job: Callable[[], object]) -> None:
        with torch.cuda.device(step.world.device):
            job()

    threads = ThreadPoolExecutor(cpus_per_rank(), "fastimagenet-compile")
    try:
        if step.world.device.type == "cuda":
            with suppress(Exception):
                _launch_on_meta(step, kinds, shapes)
            for job in take_compile_jobs():
                threads.submit(compile_one, job)
        yield
        threads.shutdown()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _launch_on_meta(step: Step, kinds: Sequence[Kernels], shapes: Sequence[Shape]) -> None:
    tensors = (*step.network.parameters(), *step.network.buffers())
    stand_ins = {id(each): torch.empty_like(each, device="meta").requires_grad_(each.requires_grad) for each in tensors}
    network = copy.deepcopy(step.network, stand_ins)
    kernels = kernels_for(torch.device("meta"))
    for kind in kinds:
        for shape in shapes if kind == "folded" else shapes[:1]:  # which blocks are folded depends on the shape
            images = torch.empty(shape.shards[-1].images, shape.size, shape.size, 3, dtype=step.dtype, device="meta")
            features = fused_features(kernels, network, images.movedim(3, 1), folded=kind == "folded")
            features.backward(features.detach())


class PathChoice:
    """Leaves `step` on the fastest path that `options` allow and that passes its self-check. All ranks choose alike."""

    def __init__(
        self,
        step: Step,
        preflight: Preflight,
        options: Options,
        mark: TrialMark,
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
        self._kinds = [kind for shape in self._shapes for kind in shape.kinds]
        # A shape between these folds some of the blocks that the largest does, so only these are checked and timed.
        by_pixels = sorted(self._shapes, key=lambda shape: shape.batch * shape.size**2)
        self._tried = list(dict.fromkeys(by_pixels[:1] + by_pixels[-1:]))
        self._checks: dict[tuple[Shape, bool], SelfCheck] = {}
        self._step_seconds: dict[Shape, dict[str, float]] = {shape: {} for shape in self._shapes}
        self._pass_seconds: dict[Shape, dict[str, float]] = {shape: {} for shape in self._shapes}
        self._notes: list[str] = []
        self._paths = self._paths_left()
        self._own: list[Kernels] = [path for path in self._paths if path != "torch"]
        self.compiling = Compiling(step, preflight, self._check_of, self._fault, self._note, say)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """The kernels that `make` will try are compiled beside the work within this."""
        if not self._own:
            yield
            return
        with self._mark.noting(self._own[0]), compiling_ahead(self._step, self._own, self._tried):
            yield
            self._say("building the kernels")

    def make(self) -> None:
        step = self._step
        options = self._options
        if not self._paths:
            return
        with self._mark.trying("torch"):
            if captures := options.cuda_graphs is not False:
                self._time_steps("plain")  # first, since DDP waits for the device when it begins its second step
                captures = self._is_capturable()
            own = self._own if captures or options.kernels != "auto" else []
            for shape in self._tried if own else ():
                self._check_of(shape, other_kernels=True)
        if not any(self._try_kernels(kernels, captures) for kernels in self._fastest_first(own)):
            with self._mark.trying("torch"):
                self._try_torchs_kernels(captures)
        if step.graph_pool:
            with self._mark.trying("torch"):
                self._preflight.try_validation_memory()
            how = "as CUDA graphs" + f" of {step.kernels} kernels" * (step.kernels != "torch")
            log.info(
                "The step runs %s, %.1f times as fast as the plain one. It agrees with the plain step.",
                *(how, self._total(self._step_seconds, "plain") / self._total(self._step_seconds, self._path)),
            )
        elif step.kernels != "torch":
            log.info("The step runs on the %s kernels. It agrees with the plain step.", step.kernels)

    def describe(self) -> dict[str, Any]:
        """The choice and its reasons, for run.json."""
        shapes = [
            {"size": shape.size, "batch": shape.batch, "compiled": self.compiling.covers(shape)}
            | {"seconds": self._step_seconds[shape], "pass_seconds": self._pass_seconds[shape]}
            for shape in self._shapes
        ]
        captured = bool(self._step.graph_pool)
        fused = self._step.kernels != "torch"
        return {
            "captured": captured,
            "fused": fused,
            "kernels": self._step.kernels,
            "checked": captured or fused or any(shape["compiled"] for shape in shapes),
            "notes": self._notes,
            "shapes": shapes,
        }

    @property
    def _path(self) -> str:
        """The name of the captured path that the step is on."""
        return "captured" if self._step.kernels == "torch" else self._step.kernels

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

    def _is_capturable(self) -> bool:
        if reason := self._step.why_not_capturable(self._kinds):
            self._note(f"Training without CUDA graphs, because {reason}.")
        return not reason

    def _fastest_first(self, own: list[Kernels]) -> list[Kernels]:
        """Return those of our `own` kernels that run and, unless they are forced, beat torch's."""
        working = [kernels for kernels in own if self._runs(kernels)]
        if not working or self._options.kernels != "auto":
            return working
        for kernels in ("torch", *working):
            with self._mark.trying(kernels), self._step.on_kernels(kernels):
                for shape in self._tried:
                    self._pass_seconds[shape][kernels] = shape.seconds_for_passes(self._step)
        ranked = sorted(("torch", *working), key=lambda kernels: self._total(self._pass_seconds, kernels))
        for kernels in working:
            if PATHS.index(kernels) < PATHS.index(ranked[0]):
                self._note(f"Preferring the {ranked[0]} kernels, because the {kernels} ones are no faster here.")
        return ranked[: ranked.index("torch")]

    def _runs(self, kernels: Kernels) -> bool:
        def take_passes() -> None:
            for shape in self._tried:
                self._step.dry_run_alone(shape.shards[-1].images, shape.size)

        with self._mark.trying(kernels):
            if failure := self._step.why_kernels_fail(kernels, take_passes):
                self._give_up(kernels, failure)
        return not failure

    def _try_kernels(self, kernels: Kernels, captures: bool) -> bool:
        def layer_fault() -> str | None:
            faults = (self._checks[shape, True].layer_fault() for shape in self._tried)
            return next((f"they {fault}" for fault in faults if fault), None)

        step = self._step
        self._say(f"checking the {kernels} kernels")
        with self._mark.trying(kernels):
            if not (failure := step.why_kernels_fail(kernels, layer_fault)):
                step.use_kernels(kernels)
                if captures:
                    self._capture()
                failure = (fault := self._first_fault(other_kernels=True)) and f"the step {fault}"
            if failure:
                step.release_graphs()
                step.use_kernels("torch")
                self._give_up(kernels, failure)
            elif captures and not self._keep_graphs_if_faster() and self._options.kernels == "auto":
                step.use_kernels("torch")  # ours were only timed as a graph would run them
        return not failure

    def _try_torchs_kernels(self, captures: bool) -> None:
        step = self._step
        if self._options.compile == "on":
            self.compiling.every_shape()
        elif self._options.compile == "auto":
            self.compiling.where_it_pays(captures)
        if not captures:
            return
        for shape in self._tried:
            self._check_of(shape, other_kernels=self.compiling.covers(shape))
        self._capture()
        if fault := self._first_fault(other_kernels=False):
            step.release_graphs()
            step.forward.compiled_shapes.clear()
            self._note(f"Training on the plain path, because the captured step {fault}.")
        else:
            self._keep_graphs_if_faster()

    def _capture(self) -> None:
        """Every shape is captured or none, since plain steps beside the graphs would need their memory again."""
        self._say("capturing the step")
        with self._watchdog.armed():
            self._step.capture(self._kinds)

    def _keep_graphs_if_faster(self) -> bool:
        self._time_steps(self._path)
        faster = self._total(self._step_seconds, self._path) < self._total(self._step_seconds, "plain")
        if not (keeps := bool(faster or self._options.cuda_graphs)):
            self._step.release_graphs()
            self._note("Training without CUDA graphs, because they are no faster here.")
        return keeps

    def _check_of(self, shape: Shape, *, other_kernels: bool) -> SelfCheck:
        """The first call for a check has to come while `shape` is on the plain path."""
        if (shape, other_kernels) not in self._checks:
            self._say(f"taking plain steps on {shape}, to compare with")
            self._checks[shape, other_kernels] = SelfCheck(self._step, shape, other_kernels=other_kernels)
        return self._checks[shape, other_kernels]

    def _fault(self, check: SelfCheck) -> str | None:
        with self._watchdog.armed():
            return check.fault()

    def _first_fault(self, *, other_kernels: bool) -> str | None:
        checks = (self._checks[shape, other_kernels or self.compiling.covers(shape)] for shape in self._tried)
        return next(filter(None, map(self._fault, checks)), None)

    def _time_steps(self, path: str) -> None:
        for shape in self._tried:
            with self._watchdog.armed():
                self._step_seconds[shape][path] = shape.seconds_a_step(self._step)

    def _total(self, seconds: dict[Shape, dict[str, float]], path: str) -> float:
        return sum(shape.steps * seconds[shape][path] for shape in self._tried)

    def _give_up(self, kernels: Kernels, reason: str) -> None:
        self._note(f"Training without the {kernels} kernels, because {reason}.")

    def _note(self, line: str) -> None:
        self._notes.append(line)
        log.warning("%s", line)
