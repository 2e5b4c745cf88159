"""LARS (You, Gitman and Ginsburg, 2017). torch has none, and timm's cannot skip a step without the host."""

import torch

from fastimagenet.schedule import Recipe
from fastimagenet.training.step.master_weights import Block, MasterWeights
from fastimagenet.training.step.optimizers.sgd import FusedSgd


class Lars(FusedSgd):
    """SGD in which each weight matrix moves in proportion to its own norm. Biases and norms get plain SGD."""

    def __init__(self, weights: MasterWeights, recipe: Recipe) -> None:
        super().__init__(weights, recipe)
        self._matrices = [
            (block, list(block.views(block.master).values()), list(block.views(block.gradient).values()))
            for block in weights.blocks
            if block.kind == "matrix"
        ]

    def _decay(self, block: Block) -> float:
        return 0.0 if block.kind == "matrix" else super()._decay(block)  # a matrix's is scaled with its gradient

    def _step(self, rate: float, momentum: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        for block, masters, gradients in self._matrices:
            decay = super()._decay(block)
            sizes, slopes = torch.stack(torch._foreach_norm(masters)), torch.stack(torch._foreach_norm(gradients))
            trust = self._recipe.lars_trust * sizes / (slopes / divisor + decay * sizes)
            block.gradient.addcmul_(block.master, divisor, value=decay)
            torch._foreach_mul_(gradients, torch.where((sizes > 0) & (slopes > 0), trust, 1.0).unbind())
        super()._step(rate, momentum, divisor, skip)
