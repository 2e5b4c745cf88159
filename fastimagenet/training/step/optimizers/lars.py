"""LARS (You, Gitman and Ginsburg, 2017). torch has none, and timm's cannot skip a step without the host."""

import torch

from fastimagenet.training.step.master_weights import Block
from fastimagenet.training.step.optimizers.sgd import Sgd


class Lars(Sgd):
    """SGD in which each weight matrix moves in proportion to its own norm. Biases and norms get plain SGD."""

    def _build(self) -> None:
        super()._build()
        self._matrices = [
            (block, list(block.views(block.master).values()), list(block.views(block.gradient).values()))
            for block in self._weights.blocks
            if block.kind == "matrix"
        ]

    def _decay(self, block: Block) -> float:
        return 0.0 if block.kind == "matrix" else super()._decay(block)  # a matrix's is scaled with its gradient

    def _step(self, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        for block, masters, gradients in self._matrices:
            decay = super()._decay(block)
            sizes, slopes = torch.stack(torch._foreach_norm(masters)), torch.stack(torch._foreach_norm(gradients))
            trust = self._recipe.lars_trust * sizes / (slopes / divisor + decay * sizes)
            block.gradient.addcmul_(block.master, divisor, value=decay)
            torch._foreach_mul_(gradients, torch.where((sizes > 0) & (slopes > 0), trust, 1.0).unbind())
        super()._step(divisor, skip)
