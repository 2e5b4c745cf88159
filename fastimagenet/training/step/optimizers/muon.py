"""Muon (Jordan and others, 2024), with the step size of AdamW (Liu and others, 2025), so that one rate serves both.

torch's takes no convolutions, cannot skip a step without the host, and works in bf16, which crawls on most CPUs.
"""

import torch

from fastimagenet.training.step.master_weights import Block
from fastimagenet.training.step.optimizers.adamw import AdamW
from fastimagenet.training.step.optimizers.base import unscaled_gradient
from fastimagenet.training.step.optimizers.orthogonalise import Orthogonaliser


class Muon(AdamW):
    """Weight matrices step along their orthogonalised momentum. Biases, norms and embeddings get AdamW."""

    def _takes(self, block: Block) -> bool:
        return block.kind != "matrix"

    def _build(self) -> None:
        super()._build()
        # Each matrix's direction is worked out in the place of its gradient.
        self._matrices = [
            (block, self._buffer("muon_average", block), Orthogonaliser(block.views(block.gradient), self._world))
            for block in self._weights.blocks
            if not self._takes(block)
        ]

    def _step(self, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        rate, momentum = self._scalars.rate * ~skip, self._scalars.momentum
        for block, average, orthogonalise in self._matrices:
            direction = unscaled_gradient(block, divisor, skip)
            average.lerp_(direction, (1 - momentum) * ~skip)
            direction.lerp_(average, momentum) if self._recipe.nesterov else direction.copy_(average)
            orthogonalise()
            block.master.addcmul_(direction.add_(block.master, alpha=self._decay(block)), block.scaled(rate), value=-1)
        super()._step(divisor, skip)
