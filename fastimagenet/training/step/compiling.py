"""Putting a run's shapes through torch.compile: all of them, or those that repay it."""

import copy
import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import nn
from torch._dynamo.utils import counters
from torch.utils._pytree import tree_leaves, tree_map_only

from fastimagenet.distributed.timing import best_seconds, device_seconds, seconds_for
from fastimagenet.distributed.world import World
from fastimagenet.errors import first_line, some_of
from fastimagenet.inference.validation import eval_mode
from fastimagenet.training.environment import describe_device
from fastimagenet.training.preflight import Preflight, Shape
from fastimagenet.training.step.compilation import cache_location, compile_static
from fastimagenet.training.step.self_check import SelfCheck
from fastimagenet.training.step.step import Step
from fastimagenet.utils.files import write_atomically

log = logging.getLogger(__name__)


class Estimate(NamedTuple):
    seconds: float  # to compile
    saving: float  # the share of a step


class _Measured(BaseModel):
    """One network's figures on one kind of device."""

    format: int = 1
    cold: Estimate | None = None  # from the last shape that the cache lacked
    warm_seconds: float = 0.0  # to load the last shape that it had
    savings: dict[str, float] = {}  # of the shapes that it has


class CompileCosts:
    """The figures are kept within torch's cache of compiled code, so that they are deleted with it."""

    def __init__(self, step: Step, captured: bool) -> None:
        self._step = step
        self._captured = captured
        world = step.world
        parts = (step.network, step.dtype, world.grouped, describe_device(world.device), torch.__version__)
        self._path = cache_location() / "costs" / f"{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}.json"
        self._measured = _Measured()
        with suppress(OSError, ValueError):
            self._measured = _Measured.model_validate_json(self._path.read_bytes())

    def known(self, shape: Shape) -> Estimate | None:
        saving = self._measured.savings.get(str(shape))
        return self._measured.cold if saving is None else Estimate(self._measured.warm_seconds, saving)

    def record(self, shape: Shape, measured: Estimate, *, from_cache: bool) -> None:
        self._measured.savings[str(shape)] = measured.saving
        if from_cache:
            self._measured.warm_seconds = measured.seconds
        else:
            self._measured.cold = measured
        self._save()

    def probe(self, shape: Shape) -> Estimate:
        """Compile one of the network's repeated blocks, and scale what that costs to the whole network."""
        step = self._step
        block = _typical_block(step.network)
        if block is None:
            return Estimate(0.0, 1.0)  # nothing smaller can be measured, so the first shape is the probe
        arguments = _arguments_of(block, step.network, step.noise(shape.shards[0].images, (shape.size,) * 2).images)
        block = copy.deepcopy(block)
        # The compiler's own start comes once, whatever it compiles.
        compile_static(torch.neg)(step.scalars.rate)
        eager = _pass_of(block, block, arguments)
        compiled = _pass_of(compile_static(block), block, arguments)
        eager()
        seconds = seconds_for(compiled, step.world) * _layers(step.network) / _layers(block)
        alone = World(step.world.device)
        timer = device_seconds if self._captured else seconds_for
        before, after = (best_seconds(partial(timer, work, alone), alone) for work in (eager, compiled))
        self._measured.cold = Estimate(seconds, 1 - after / before)
        self._save()
        return self._measured.cold

    def _save(self) -> None:
        with suppress(OSError):  # the next run then measures again
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, self._measured.model_dump_json())


def _typical_block(network: nn.Module) -> nn.Module | None:
    """The middle one of the repeated kind of module that holds the most layers between its copies."""
    containers = nn.Sequential | nn.ModuleList | nn.ModuleDict
    blocks = [each for each in network.modules() if _layers(each) > 1 and not isinstance(each, containers)]
    copies = Counter(map(type, blocks))
    layers = Counter[type]()
    for block in blocks:
        layers[type(block)] += _layers(block) * (copies[type(block)] > 1)
    kind = max(+layers, key=layers.__getitem__, default=None)
    return [each for each in blocks if type(each) is kind][copies[kind] // 2] if kind else None


def _layers(module: nn.Module) -> int:
    return sum(not list(each.children()) for each in module.modules())


def _arguments_of(block: nn.Module, network: nn.Module, images: torch.Tensor) -> tuple[Any, Any]:
    seen: list[tuple[Any, Any]] = []
    with block.register_forward_pre_hook(lambda _, *given: seen.append(given), with_kwargs=True), eval_mode(network):
        network(images)
    return tree_map_only(torch.Tensor, lambda each: each.clone().requires_grad_(each.is_floating_point()), seen[0])


def _pass_of(run: Callable[..., Any], block: nn.Module, arguments: tuple[Any, Any]) -> Callable[[], object]:
    def with_gradients(tree: Any) -> list[torch.Tensor]:
        return [each for each in tree_leaves(tree) if torch.is_tensor(each) and each.requires_grad]

    def forward_and_backward() -> object:
        outputs = with_gradients(run(*arguments[0], **arguments[1]))
        sources = with_gradients([arguments, list(block.parameters())])
        return torch.autograd.grad(outputs, sources, [each.detach() for each in outputs], allow_unused=True)

    return forward_and_backward


# Finding out what compiling costs takes seconds itself, which a run shorter than this should not spend.
LEAST_SECONDS_TO_PROBE = 60.0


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
        self._step = step
        self._preflight = preflight
        self._world = step.world
        self._check_of = check_of
        self._fault = fault
        self._note = note
        self._say = say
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
        step = self._step
        passed_over = []
        # Without graphs, the host's time counts too.
        seconds_of = Shape.seconds_for_passes if captures else Shape.seconds_a_step
        costs = CompileCosts(step, captures) if self._world.is_main else None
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
        check = self._check_of(shape, other_kernels=True)
        misses = counters["inductor"]["fxgraph_cache_miss"]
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
