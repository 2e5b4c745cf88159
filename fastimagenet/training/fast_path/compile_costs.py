"""What compiling a shape will cost and save, from what this machine has measured."""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastimagenet.distributed.timing import best_seconds, device_seconds, seconds_for
from fastimagenet.distributed.world import World
from fastimagenet.evaluation.validation import eval_mode
from fastimagenet.files import write_atomically
from fastimagenet.training.environment import describe_device
from fastimagenet.training.shapes import Shape
from fastimagenet.training.step.compilation import cache_location, compile_static
from fastimagenet.training.step.step import Step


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
        self._step, self._captured, world = step, captured, step.world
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
        eager, compiled = _pass_of(block, block, arguments), _pass_of(compile_static(block), block, arguments)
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
    copies, layers = Counter(map(type, blocks)), Counter[type]()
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
