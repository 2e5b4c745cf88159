"""torch's fused AdamW."""

from collections.abc import Sequence

import torch

from fastimagenet.schedule import Recipe
from fastimagenet.training.step.master_weights import Block, MasterWeights
from fastimagenet.training.step.optimizers.base import Optimizer, step_fused

_BUFFERS = {"exp_avg": "average", "exp_avg_sq": "square_average"}


class AdamW(Optimizer):
    """The recipe's momentum is beta1."""

    def __init__(self, weights: MasterWeights, recipe: Recipe, blocks: Sequence[Block] | None = None) -> None:
        super().__init__(weights, recipe)
        blocks = weights.blocks if blocks is None else blocks
        self._steps = {f"steps.{block.kind}": torch.zeros_like(self._rate) for block in blocks}
        self._adamw = self._adopt(torch.optim.AdamW, blocks, _BUFFERS, lr=self._rate, fused=True) if blocks else None
        for block, steps in zip(blocks, self._steps.values(), strict=True):
            self._adamw.state[block.master]["step"] = steps  # type: ignore[union-attr]

    def state(self) -> dict[str, torch.Tensor]:
        return super().state() | self._steps

    def _step(self, rate: float, momentum: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        if self._adamw:
            step_fused(self._adamw, divisor, skip, betas=(momentum, self._recipe.beta2))
        self._weights.refresh_network()
