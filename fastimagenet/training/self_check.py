"""Whether a faster step computes the same updates as the plain one.

No fixed tolerance would do, since rounding moves a gradient by a millionth in fp32 and by several percent in bf16. So
the plain step also runs with other rounding, and that sets how far the fast one may stray. An error smaller than a
whole network's rounding would pass, so our own kernels are also compared layer by layer, where it cannot build up.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.models.initialise import closing_norms
from fastimagenet.models.layers import batch_norms
from fastimagenet.training.kernels import reference
from fastimagenet.training.kernels.resnet import fused_features, kernels_for
from fastimagenet.training.preflight import StepShape
from fastimagenet.training.step.step import Step

# Each step's share of the recipe's peak rate. Larger ones would blow rounding up. At None, a step overflows.
RATE_SHARES = (0.001, 0.0025, None, 0.01)
SAMPLED_VALUES = 4096  # of each tensor
# Rounding cannot be estimated from fewer values than this, so smaller tensors are judged together.
FEWEST_VALUES = 32
# From this many values on, a tensor's own rounding is a sure guide. A shorter one may just have been lucky.
MANY_VALUES = 2049
# A tensor's change may be off by this many times what rounding did to it. Its length, which rounding moves less, may
# be off by fewer. Both may also be off by a share of the change itself.
ERROR_MARGIN = 3.0
GROWTH_MARGIN = 1.5
LEAST_TOLERANCE = 0.02
# Where rounding moves a gradient by more than this share, the margins would let even a lost one through. A few are
# always that noisy, since they nearly cancel, so this has to hold for nine in ten.
MOST_ROUNDING = 0.6
SHARP_SHARE = 0.9
BRANCH_SCALE = 0.2  # of each residual branch, where `init_bn0` would start it at 0
# BatchNorm's outputs are raised by this many deviations. A value that rounding moves across a ReLU's kink changes its
# gradient completely, so few should lie there.
RELU_SHIFT = 2.0
# A parameter that scales its input by less than this hides the layers before it.
FAINT = 0.01
# A dynamic scale starts so high that every step here might be skipped.
HIGHEST_DYNAMIC_SCALE = 1024.0
# Within one layer, half precision's rounding stays at a few tenths of a percent.
LAYER_TOLERANCE = 0.01

Samples = dict[str, torch.Tensor]


class SelfCheck:
    """Make it while `step` is on the plain path for `shape`, and ask for its `fault` on the fast one."""

    def __init__(self, step: Step, shape: StepShape, *, other_kernels: bool) -> None:
        self._step = step
        self._shape = shape
        self._before, self._drift = self._change_without_gradients()
        self._expected = self._take_steps()
        # A graph runs the same kernels, and only sums the ranks in another order. Other kernels round otherwise.
        rounded = self._take_steps(disturb_backward=True, disturb_forward=other_kernels)
        self._rounding = {name: (rounded[name] - change).norm().item() for name, change in self._expected.items()}
        # The optimizer's state follows the gradients most closely, but for a schedule-free one's steps.
        part = "optimizer." if any(name.startswith("optimizer.") for name in self._expected) else "model."
        followers = [name for name in self._expected if name.startswith(part) and _kind(name)[1] != "lead"]
        self._too_noisy = step.world.greatest(self._typical_rounding(followers)) > MOST_ROUNDING
        short: dict[tuple[str, ...], list[str]] = {}
        for name, change in self._expected.items():
            if len(change) < MANY_VALUES or _carrying(change) < FEWEST_VALUES:
                short.setdefault(_kind(name), []).append(name)
        for names in short.values():
            typical = self._typical_rounding(names)
            self._rounding |= {name: max(self._rounding[name], typical * self._size(name)) for name in names}

    def fault(self) -> str | None:
        """What is wrong with the step as it now runs, by any rank's finding. All ranks call this together."""
        return self._step.world.first_error(self._compare(self._take_steps()))

    def layer_fault(self) -> str | None:
        """Which layer of the step's own kernels differs from torch in fp32, on this rank."""
        step = self._step
        count = self._shape.shards[-1].images

        def compare(count: int) -> str | None:
            images = self._noise(count, _generator(step, step.world.rank), disturbed=False).images
            fault = layer_fault(step.network, images, folded=step.path.kernels == "folded")
            return fault and f"{fault}, at {self._shape}"

        with _trial_state(step, relu_shift=0.0):
            with suppress(torch.OutOfMemoryError):  # one layer in fp32 can need more than a whole shallow network
                return compare(count)
            return compare(count // 4 + 1)

    def _trial_steps(self) -> list[tuple[int, int, float | None]]:
        """Each step's epoch, number and share of the rate. The last is a late one, since a loss term may ramp up."""
        late = (self._step.recipe.epochs - 1, self._shape.first.steps_before + max(self._shape.steps - 1, 0))
        places = [*((0, number) for number in range(len(RATE_SHARES) - 1)), late]
        return [(*place, share) for place, share in zip(places, RATE_SHARES, strict=True)]

    def _size(self, name: str) -> float:
        return self._expected[name].norm().item()

    def _typical_rounding(self, names: list[str]) -> float:
        """Return a share of its change that rounding stayed under for most of these tensors."""
        shares = [self._rounding[name] / size for name in names if (size := self._size(name))]
        ordered = sorted(math.inf if math.isnan(share) else share for share in shares)
        return ordered[int(SHARP_SHARE * (len(ordered) - 1))] if ordered else 0.0

    def _agrees(self, name: str, change: torch.Tensor) -> bool:
        part, _, key = name.partition(".")
        if part in ("model", "ema") and f"optimizer.average.{key}" in self._expected:  # only Adam keeps this average
            change = _without_one_reversal(change, self._expected[name])
        size = self._size(name)
        rounding = self._rounding[name]
        least = LEAST_TOLERANCE * size
        if name in self._before:  # a change can be as small as the rounding of what it is added to
            least += torch.finfo(torch.float32).eps * self._before[name].norm().item()
        margin = GROWTH_MARGIN
        if len(change) >= MANY_VALUES and size:  # among so many values, rounding is nearly at right angles to it
            margin = min(margin, max(0.15, 2.5 / math.sqrt(_carrying(self._expected[name]))) + rounding / size)
        error = (change - self._expected[name]).norm().item()
        growth = abs(change.norm().item() - size)
        return error <= ERROR_MARGIN * rounding + least and growth <= margin * rounding + least

    def _compare(self, changes: Samples) -> str | None:
        if self._expected["scale.skipped"] >= len(RATE_SHARES):
            return "could not be checked, since every trial step overflowed"
        if self._too_noisy:
            return f"could not be checked, since rounding alone changes the gradients too much at {self._shape}"
        for name, change in changes.items():
            if not self._agrees(name, change):
                return f"disagreed with the plain step on {name}, at {self._shape}"
        return None

    def _change_without_gradients(self) -> tuple[Samples, Samples]:
        """Return a sample of the trial state, and of what weight decay and old momentum alone do to the optimizer's.

        That part is left out of each change, since it can be far larger than the gradients' and would hide their error.
        """
        step = self._step
        with _trial_state(step, RELU_SHIFT) as state:
            before = _sample(state)
            for _, number, share in self._trial_steps():
                if share:
                    step.scalars.set(number, step.recipe.peak_rate * share)
                    step.weights.zero_gradients()
                    step.optimizer.update(step.scale.value, step.scalars.dry_run.bool(), step.weights.gradient_norm())
            after = _sample(state)
        return before, {name: after[name] - before[name] for name in after if "optimizer" in name.partition(".")[0]}

    def _take_steps(self, disturb_backward: bool = False, disturb_forward: bool = False) -> Samples:
        """Train on noise from the trial state, and return a sample of how each tensor changed."""
        step = self._step
        generator = _generator(step, step.world.rank)
        losses = []
        with _trial_state(step, RELU_SHIFT) as state:
            if disturb_backward:
                step.scale.value.mul_(0.9)
            before = _sample(state)
            for epoch, number, share in self._trial_steps():
                shards = self._shape.sample
                batches = [self._noise(shard.images, generator, disturb_forward) for shard in shards]
                if share is None and step.world.is_main:  # through the loss, so that no layer's own state sees a NaN
                    shards[0] = shards[0]._replace(weight=math.nan)
                rate = step.recipe.peak_rate * (share or 1)
                loss = step(number, rate, shards, iter(batches).__next__, epoch=epoch)
                losses += [loss] if share else []
            changes = {name: after - before[name] - self._drift.get(name, 0) for name, after in _sample(state).items()}
            stale = [_spaced(block.weights - block.master.to(block.weights.dtype)) for block in step.weights.blocks]
        changes["the network's copy of the weights"] = torch.cat(stale).cpu().double()
        return changes | {"the loss": torch.stack(losses).cpu().double()}

    def _noise(self, count: int, generator: torch.Generator, disturbed: bool) -> Batch:
        batch = self._step.noise(count, (self._shape.size,) * 2, generator)
        # Images of pure noise all look alike once they are pooled, and their gradients would nearly cancel.
        images = 0.5 * batch.images + batch.images[:, :, :1, :1]
        # A GPU's fp32 convolutions round as fp16 does.
        rounding = torch.finfo(torch.float16 if images.is_cuda and images.itemsize == 4 else images.dtype).eps
        return batch._replace(images=images + rounding * images.flip(0) if disturbed else images)


def _without_one_reversal(change: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Adam takes a full step even where a gradient is nearly zero, so rounding alone can reverse a weight's change."""
    worst, place = (change - expected).abs().max(0, keepdim=True)
    return change.index_put((place,), expected[place]) if worst <= 2 * expected.abs().max() else change


def _carrying(values: torch.Tensor) -> float:
    """About how many of `values` make up their length."""
    squares = values.square()
    return (squares.sum().square() / squares.square().sum()).nan_to_num(1).item()


def _kind(name: str) -> tuple[str, ...]:
    """Tensors of one kind hold the same thing for different layers, such as the momentum of their biases."""
    words = name.split(".")
    return *words[: 2 if words[0] == "optimizer" else 1], words[-1]


@contextmanager
def _trial_state(step: Step, relu_shift: float) -> Iterator[Samples]:
    """Within this, every branch of the network counts. It then puts everything back."""
    state = step.state()
    original = {name: tensor.clone() for name, tensor in state.items()}
    scale = step.scale.value.clone()
    masters = step.weights.master_of
    generator = _generator(step, 0)
    with step.trial():
        closing = set(closing_norms(step.network))
        done = set()
        for norm in (norms := batch_norms(step.network)):
            if norm.training and norm.weight in masters and norm.bias in masters:
                size = BRANCH_SCALE if norm in closing else masters[norm.weight].abs().mean().clamp(min=BRANCH_SCALE)
                masters[norm.weight].uniform_(0.5, 1.5, generator=generator).mul_(size)
                torch.mul(masters[norm.weight], relu_shift, out=masters[norm.bias])
                done |= {norm.weight, norm.bias}
        others = [master for parameter, master in masters.items() if parameter not in done]
        _redraw(others, generator, matrices=bool(norms) and all(norm.training for norm in norms))
        step.weights.refresh_network()
        if step.scale.dynamic:
            step.scale.value.clamp_(max=HIGHEST_DYNAMIC_SCALE)
        try:
            yield state
        finally:
            step.load_state(original)
            step.scale.value.copy_(scale)


def _redraw(parameters: list[torch.Tensor], generator: torch.Generator, matrices: bool) -> None:
    """Give random values to what starts at or near zero, as a layer scale does, and with `matrices` to those too.

    Trained matrices leave most of a gradient in a few values, from which no tolerance could be measured. Only batch
    statistics are sure to keep a network in range with other ones.
    """
    norms = torch.stack(torch._foreach_norm(parameters)).tolist() if parameters else []
    for parameter, norm in zip(parameters, norms, strict=True):
        size = norm / math.sqrt(parameter.numel())
        inputs = parameter[0].numel() if parameter.ndim else 1
        if size < FAINT / math.sqrt(inputs):
            parameter.normal_(0, BRANCH_SCALE / math.sqrt(inputs), generator=generator)
        elif matrices and inputs > 1 and math.isfinite(size):
            parameter.normal_(0, size, generator=generator)


def _generator(step: Step, seed: int) -> torch.Generator:
    return torch.Generator(step.world.device).manual_seed(seed)


def _sample(state: Samples) -> Samples:
    """Return some values of each tensor, on the host."""
    groups: dict[str, list[torch.Tensor]] = {}
    for name, tensor in state.items():
        part = name.partition(".")[0]
        alone = tensor.numel() >= FEWEST_VALUES or part == "scale"
        # Squaring would double a gradient's rounding, and leave most of it in a few values.
        values = _spaced(tensor).sqrt() if name.startswith("optimizer.square_average.") else _spaced(tensor)
        groups.setdefault(name if alone else f"the {part}'s small tensors", []).append(values)
    values = torch.cat([each for group in groups.values() for each in group]).cpu().double()
    # An infinity, as in a mask, would make its own change NaN.
    pieces = values.nan_to_num(math.nan, 0, 0).split([sum(map(len, each)) for each in groups.values()])
    return dict(zip(groups, pieces, strict=True))


def _spaced(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced values, in memory's order. The stride is odd, so that they do not all fall in one channel."""
    in_order = tensor.movedim(1, -1) if tensor.ndim == 4 else tensor
    return in_order.flatten()[:: tensor.numel() // SAMPLED_VALUES | 1].float()


def layer_fault(network: nn.Module, images: torch.Tensor, *, folded: bool) -> str | None:
    """Run `images` through the network, and say where a result or a gradient differs. Buffers are left changed."""
    kernels = kernels_for(images.device)
    if kernels is reference:
        return None
    comparing = _ComparingKernels(kernels, {module: name for name, module in network.named_modules()})
    with torch.no_grad(), _exact_products():
        fused_features(comparing, network, images, folded=folded)
    names, errors = zip(*comparing.errors, strict=True)
    for name, error in zip(names, torch.stack(errors).tolist(), strict=True):
        if not error <= LAYER_TOLERANCE:
            return f"differed from torch in fp32 by {error:.1%} in {name}"
    return None


class _ComparingKernels:
    """Stands in for the module `kernels`, and runs each of its layers beside the reference."""

    def __init__(self, kernels: Any, names: dict[nn.Module, str]) -> None:
        self._kernels = kernels
        self._names = names
        self.errors: list[tuple[str, torch.Tensor]] = []

    def __getattr__(self, layer: str) -> Callable[..., Any]:
        return partial(self._compare, layer)

    def _compare(self, layer: str, *arguments: Any, **options: Any) -> Any:
        modules = [each for each in tree_leaves(arguments) if isinstance(each, nn.Module)]
        parameters = [each for module in modules for each in module.parameters() if each.requires_grad]
        # The reference's `fold` widens its inputs itself, and has to round where the kernels do.
        widen = (lambda maps: maps) if layer == "fold" else torch.Tensor.float
        outputs, inputs = _run(getattr(self._kernels, layer), arguments, options, lambda maps: maps)
        expected, wide_inputs = _run(getattr(reference, layer), arguments, options, widen)
        # A pixel at which rounding has put a value on the other side of a ReLU's kink is left out of the gradients.
        alike = ((tree_leaves(outputs)[0] > 0) == (tree_leaves(expected)[0] > 0)).all(1, keepdim=True)
        slopes = [torch.randn_like(each) * alike / 64 for each in tree_leaves(outputs) if each is not None]
        ours = _with_gradients(outputs, [*inputs, *parameters], slopes)
        for own, true in zip(ours, _with_gradients(expected, [*wide_inputs, *parameters], slopes), strict=True):
            error, size = (torch.linalg.vector_norm(each, dtype=torch.float32) for each in (own - true, true))
            self.errors.append((self._names[modules[0]] if modules else layer, error / size.clamp(min=1e-30)))
        return tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)


def _run(layer: Callable[..., Any], arguments: Any, options: Any, convert: Callable[..., Any]) -> tuple[Any, list]:
    """Return the layer's outputs, and the feature maps among its arguments as leaves of their graph."""
    own = tree_map_only(torch.Tensor, lambda each: convert(each).detach().requires_grad_(each.ndim == 4), arguments)
    with torch.enable_grad():
        return layer(*own, **options), [each for each in tree_leaves(own) if getattr(each, "requires_grad", False)]


def _with_gradients(outputs: Any, inputs: list[torch.Tensor], slopes: list[torch.Tensor]) -> list[torch.Tensor]:
    results = [each for each in tree_leaves(outputs) if each is not None]
    typed = [slope.to(result.dtype) for slope, result in zip(slopes, results, strict=True)]
    return [*results, *torch.autograd.grad(results, inputs, typed)]


@contextmanager
def _exact_products() -> Iterator[None]:
    """A user's program may have allowed tf32. Tuning convolutions that only the reference runs would waste seconds."""
    matmul = torch.backends.cuda.matmul
    cudnn = torch.backends.cudnn
    before = matmul.fp32_precision, cudnn.benchmark
    matmul.fp32_precision = "ieee"
    cudnn.benchmark = False
    try:
        yield
    finally:
        matmul.fp32_precision, cudnn.benchmark = before
