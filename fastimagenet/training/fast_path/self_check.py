"""Whether a faster step computes the same updates as the plain one.

No fixed tolerance would do. In half precision, rounding alone can move a gradient by a third, and in fp32 a fault of
one percent stands out. So the plain step also runs with other rounding, and that sets how far the fast one may stray.
"""

import math

import torch

from fastimagenet.loading.prefetch import Batch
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
# A dynamic scale starts so high that every step here might be skipped.
HIGHEST_DYNAMIC_SCALE = 1024.0

Changes = dict[str, torch.Tensor]


class SelfCheck:
    """Make it while `step` is on the plain path for `shape`, and ask for its `fault` on the fast one."""

    def __init__(self, step: Step, shape: Shape, *, other_kernels: bool) -> None:
        self._step, self._shape = step, shape
        self._expected = self._take_steps()
        # A graph runs the same kernels, and only sums the ranks in another order. Other kernels round otherwise.
        self._rounded_otherwise = self._take_steps(disturb_backward=True, disturb_forward=other_kernels)

    def fault(self) -> str | None:
        """What is wrong with the step as it now runs, by any rank's finding. All ranks call this together."""
        return self._step.world.first_objection(self._compare(self._take_steps()))

    def _compare(self, changes: Changes) -> str | None:
        if self._expected["scale.skipped"] >= len(RATE_SHARES):
            return "could not be checked, since every trial step overflowed"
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
        before, scale = {name: tensor.clone() for name, tensor in state.items()}, step.scale.value.clone()
        if step.scale.dynamic:
            step.scale.value.clamp_(max=HIGHEST_DYNAMIC_SCALE)
        if disturb_backward:
            step.scale.value.mul_(0.9)
        generator, losses = torch.Generator(step.world.device).manual_seed(step.world.rank), []
        for number, share in enumerate(RATE_SHARES):
            batches = [self._noise(shard.images, generator, disturb_forward) for shard in self._shape.sample]
            if share is None and step.world.leads:
                batches[0].images[0] = math.nan
            losses.append(
                step(number, step.recipe.peak_rate * (share or 1), self._shape.sample, iter(batches).__next__)
            )

        groups: dict[str, list[torch.Tensor]] = {}
        for name, tensor in state.items():
            part = name.partition(".")[0]
            alone = tensor.numel() >= FEWEST_VALUES or part == "scale"
            groups.setdefault(name if alone else f"the {part}'s small tensors", []).append(
                _sample(tensor) - _sample(before[name])
            )
        changes = {name: torch.cat(group) for name, group in groups.items()}
        changes["the loss"] = torch.stack([loss for loss, share in zip(losses, RATE_SHARES, strict=True) if share])
        changes["the network's copy of the weights"] = torch.cat(
            [_sample(block.weights - block.master.to(block.weights.dtype)) for block in step.weights.blocks]
        )
        step.load_state(before)
        step.scale.value.copy_(scale)
        on_host = torch.cat(list(changes.values())).cpu().split([len(each) for each in changes.values()])
        return dict(zip(changes, on_host, strict=True))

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
