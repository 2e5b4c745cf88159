"""AdamW. The recipe's momentum is its beta1."""

from collections.abc import Mapping

import torch

from fastimagenet.training.optimizers.base import Optimizer, unscaled_gradient
from fastimagenet.training.optimizers.master_weights import Block

_BUFFERS = {"exp_avg": "average", "exp_avg_sq": "square_average"}
_EPSILON = 1e-8


class AdamW(Optimizer):
    """torch's fused AdamW. It takes beta1 as a Python number, so a momentum schedule needs our own update."""

    def state(self) -> dict[str, torch.Tensor]:
        return super().state() | {f"steps.{block.kind}": steps for block, steps in self._steps.items()}

    def load_state(self, saved: Mapping[str, torch.Tensor]) -> None:
        super().load_state(saved)
        for block, steps in self._steps.items():  # blocks that differ only in their rate share one saved count
            steps.copy_(saved.get(f"steps.{block.kind}", steps))

    def _takes(self, block: Block) -> bool:
        return True

    def _build(self) -> None:
        self._steps = {block: block.master.new_zeros(()) for block in self._weights.blocks if self._takes(block)}
        options = {"betas": (self._recipe.momentum, self._recipe.beta2), "eps": _EPSILON, "fused": True}
        if self._steps:
            self._adamw = self._adopt(torch.optim.AdamW, list(self._steps), _BUFFERS, **options)
        for block, steps in self._steps.items():
            self._adamw.state[block.master]["step"] = steps

    def _step(self, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        if self._steps and not self._recipe.max_momentum:
            return self._step_fused(self._adamw, divisor, skip)
        taken = ~skip
        beta1 = self._scalars.momentum
        beta2 = self._recipe.beta2
        for block, steps in self._steps.items():
            gradient = unscaled_gradient(block, divisor, skip)
            rate = block.scaled(self._scalars.rate) * taken
            average = self._buffer("average", block).lerp_(gradient, (1 - beta1) * taken)
            squares = self._buffer("square_average", block).lerp_(gradient.square_(), (1 - beta2) * taken)
            count = steps.add_(taken).clamp(min=1).double()
            deviation = torch.div(squares, 1 - beta2**count, out=gradient).sqrt_().add_(_EPSILON)
            block.master.mul_(1 - rate * self._decay(block))
            block.master.addcdiv_(average * (rate / (1 - beta1**count)), deviation, value=-1)
