"""What all optimizers share: clipping, the momentum schedule, decoupled decay, and state by parameter."""

from collections.abc import Sequence
from typing import Any

import torch

from fastimagenet.schedule import Recipe
from fastimagenet.training.step.master_weights import Block, MasterWeights


class Optimizer:
    def __init__(self, weights: MasterWeights, recipe: Recipe) -> None:
        self._weights, self._recipe, self._peak_rate = weights, recipe, recipe.peak_rate
        self._spared = {"batch norm": recipe.no_bn_wd, "other": recipe.no_bias_wd, "matrix": False}
        self._buffers: dict[str, dict[Block, torch.Tensor]] = {}
        # As a tensor, a new rate is no reason to recompile anything.
        self._rate = weights.blocks[0].master.new_zeros(())

    def update(self, rate: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        """Step along the gradient over `divisor` and refresh the network, unless `skip`."""
        recipe, share_of_peak = self._recipe, rate / self._peak_rate if self._peak_rate else 0.0
        if recipe.clip_grad:
            norm = torch.nn.utils.get_total_norm([block.gradient for block in self._weights.blocks])
            divisor = torch.maximum(divisor, norm / recipe.clip_grad)
        if recipe.decoupled_decay:
            for block in self._weights.blocks:
                if not self._spared[block.kind]:
                    block.master.mul_(1 - recipe.weight_decay * share_of_peak * ~skip)
        highest = recipe.max_momentum or recipe.momentum
        self._rate.fill_(rate)
        self._step(rate, highest - (highest - recipe.momentum) * share_of_peak, divisor, skip)

    def state(self) -> dict[str, torch.Tensor]:
        """Live tensors, by parameter, whichever implementation holds them."""
        return {
            f"{kind}.{name}": view
            for kind, by_block in self._buffers.items()
            for block, flat in by_block.items()
            for name, view in block.views(flat).items()
        }

    def _step(self, rate: float, momentum: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        raise NotImplementedError

    def _decay(self, block: Block) -> float:
        """The decay that the optimizer itself has to apply."""
        return 0.0 if self._recipe.decoupled_decay or self._spared[block.kind] else self._recipe.weight_decay

    def _buffer(self, kind: str, block: Block) -> torch.Tensor:
        """Zeros in `block`'s layout, which checkpoints will hold."""
        # Left to itself, fused SGD makes its buffers empty on the first step, and leaves them so if that is skipped.
        return self._buffers.setdefault(kind, {}).setdefault(block, torch.zeros_like(block.master))

    def _adopt(self, kind: Any, blocks: Sequence[Block], buffers: dict[str, str], **options: Any) -> Any:
        """An optimizer with torch's interface over `blocks`. `buffers` maps its names for its state to ours."""
        optimizer = kind([{"params": [each.master], "weight_decay": self._decay(each)} for each in blocks], **options)
        for block in blocks:
            optimizer.state[block.master] = {theirs: self._buffer(ours, block) for theirs, ours in buffers.items()}
        return optimizer


def step_fused(optimizer: Any, divisor: torch.Tensor, skip: torch.Tensor, **settings: Any) -> None:
    """Unscaling and skipping happen inside the kernels of torch's fused optimizers."""
    for group in optimizer.param_groups:
        group.update(settings)
    optimizer.grad_scale, optimizer.found_inf = divisor, skip.float()
    optimizer.step()
