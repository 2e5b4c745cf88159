"""Whether a faster step computes the same updates as the plain one.

No fixed tolerance would do. In half precision, rounding alone can move a gradient by a third, and in fp32 a fault of
one percent stands out. So the plain step also runs with other rounding, and that sets how far the fast one may stray.
"""

import math

import torch

from fastimagenet.loading.prefetch import Batch
from fastimagenet.models.layers import batch_norms
from fastimagenet.training.shapes import Shape
from fastimagenet.training.step.step import Step

# Each step's share of the recipe's peak rate. Larger early ones would blow rounding up. At None, a step overflows.
RATE_SHARES = (0.02, 0.05, None, 0.2)
SAMPLED_VALUES = 4096  # of each tensor
# Rounding cannot be estimated from fewer values than this, so smaller tensors are judged together.
FEWEST_VALUES = 32
# A tensor's change may be off by this many times what rounding did to it. Its length, which rounding moves less, may
# be off by fewer. Both may also be off by a share of the change itself.
ERROR_MARGIN, GROWTH_MARGIN, LEAST_TOLERANCE = 3.0, 1.5, 0.02
# Where rounding moves a gradient by more than this share, the margins would let even a lost one through. A few are
# always that noisy, since they nearly cancel, so this has to hold for nine in ten.
MOST_ROUNDING, SHARP_SHARE = 0.6, 0.9
# A chaotic network is calmed by raising BatchNorm's outputs by this many deviations, and by this share of the rates.
CALMING_SHIFT, CALMING_RATE = 1.5, 0.05
# A dynamic scale starts so high that every step here might be skipped.
HIGHEST_DYNAMIC_SCALE = 1024.0

Changes = dict[str, torch.Tensor]


class SelfCheck:
    """Make it while `step` is on the plain path for `shape`, and ask for its `fault` on the fast one."""

    def __init__(self, step: Step, shape: Shape, *, other_kernels: bool) -> None:
        self._step, self._shape = step, shape
        # A deep network with BatchNorm and ReLU is chaotic at its random start, and much less so with most ReLUs open.
        for self._calmed in (False, True):
            self._expected = self._take_steps()
            # A graph runs the same kernels, and only sums the ranks in another order. Other kernels round otherwise.
            self._rounded_otherwise = self._take_steps(disturb_backward=True, disturb_forward=other_kernels)
            self._too_noisy = step.world.greatest(self._typical_rounding()) > MOST_ROUNDING
            if not self._too_noisy:
                break

    def fault(self) -> str | None:
        """What is wrong with the step as it now runs, by any rank's finding. All ranks call this together."""
        return self._step.world.first_objection(self._compare(self._take_steps()))

    def _typical_rounding(self) -> float:
        """Return how far other rounding moved most of the optimizer's state, which follows the gradients."""
        part = "optimizer." if any(name.startswith("optimizer.") for name in self._expected) else "model."
        shares = [
            ((self._rounded_otherwise[name] - change).norm() / change.norm()).nan_to_num(math.inf).item()
            for name, change in self._expected.items()
            if name.startswith(part) and change.any()
        ]
        return sorted(shares)[int(SHARP_SHARE * (len(shares) - 1))] if shares else 0.0

    def _compare(self, changes: Changes) -> str | None:
        if self._expected["scale.skipped"] >= len(RATE_SHARES):
            return "could not be checked, since every trial step overflowed"
        if self._too_noisy:
            return f"could not be checked, since rounding alone changes the gradients too much at {self._shape}"
        for name, expected in self._expected.items():
            error, size = (changes[name] - expected).norm(), expected.norm()
            rounding = (self._rounded_otherwise[name] - expected).norm()
            growth, least = (changes[name].norm() - size).abs(), LEAST_TOLERANCE * size
            if not (error <= ERROR_MARGIN * rounding + least and growth <= GROWTH_MARGIN * rounding + least):
                return f"disagreed with the plain step on {name}, at {self._shape}"
        return None

    def _take_steps(self, disturb_backward: bool = False, disturb_forward: bool = False) -> Changes:
        """Train on noise, return a sample of how each tensor changed, and put everything back."""
        step, state = self._step, self._step.state()
        original, scale = {name: tensor.clone() for name, tensor in state.items()}, step.scale.value.clone()
        if self._calmed:
            self._open_relus()
        before = {name: tensor.clone() for name, tensor in state.items()} if self._calmed else original
        if step.scale.dynamic:
            step.scale.value.clamp_(max=HIGHEST_DYNAMIC_SCALE)
        if disturb_backward:
            step.scale.value.mul_(0.9)
        generator, losses = torch.Generator(step.world.device).manual_seed(step.world.rank), []
        peak_rate = step.recipe.peak_rate * (CALMING_RATE if self._calmed else 1)
        with step.buffers_kept():
            for number, share in enumerate(RATE_SHARES):
                shards = self._shape.sample
                batches = [self._noise(shard.images, generator, disturb_forward) for shard in shards]
                if share is None and step.world.leads:  # through the loss, so that no layer's own state sees a NaN
                    shards[0] = shards[0]._replace(weight=math.nan)
                losses.append(step(number, peak_rate * (share or 1), shards, iter(batches).__next__))
            changes = self._changes(state, before)
        changes["the loss"] = torch.stack([loss for loss, share in zip(losses, RATE_SHARES, strict=True) if share])
        step.load_state(original)
        step.scale.value.copy_(scale)
        on_host = torch.cat(list(changes.values())).cpu().split([len(each) for each in changes.values()])
        return dict(zip(changes, on_host, strict=True))

    def _open_relus(self) -> None:
        masters = self._step.weights.master_of
        for norm in batch_norms(self._step.network):
            if norm.bias in masters:
                masters[norm.bias].add_(norm.weight.detach().abs(), alpha=CALMING_SHIFT)
        self._step.weights.refresh_network()

    def _changes(self, state: Changes, before: Changes) -> Changes:
        groups: dict[str, list[torch.Tensor]] = {}
        for name, tensor in state.items():
            part = name.partition(".")[0]
            alone = tensor.numel() >= FEWEST_VALUES or part == "scale"
            groups.setdefault(name if alone else f"the {part}'s small tensors", []).append(
                _sample(tensor) - _sample(before[name])
            )
        changes = {name: torch.cat(group) for name, group in groups.items()}
        changes["the network's copy of the weights"] = torch.cat(
            [_sample(block.weights - block.master.to(block.weights.dtype)) for block in self._step.weights.blocks]
        )
        return changes

    def _noise(self, count: int, generator: torch.Generator, disturbed: bool) -> Batch:
        batch = self._step.noise(count, (self._shape.size,) * 2, generator)
        images = batch.images
        # A GPU's fp32 convolutions round as fp16 does.
        rounding = torch.finfo(torch.float16 if images.is_cuda and images.itemsize == 4 else images.dtype).eps
        return batch._replace(images=images + rounding * images.flip(0)) if disturbed else batch


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced values. The stride is odd, so that they do not all fall in one channel."""
    # An infinity, as in a mask, would make its own change NaN.
    return tensor.flatten()[:: tensor.numel() // SAMPLED_VALUES | 1].double().nan_to_num(math.nan, 0, 0)
