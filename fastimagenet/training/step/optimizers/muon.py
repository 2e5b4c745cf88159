"""Muon (Jordan and others, 2024), with the step size of AdamW (Liu and others, 2025), so that one rate serves both.

torch's takes no convolutions, cannot skip a step without the host, and works in bf16, which crawls on most CPUs.
"""

import torch

from fastimagenet.training.step.master_weights import Block
from fastimagenet.training.step.optimizers.adamw import AdamW
from fastimagenet.training.step.optimizers.base import unscaled_gradient
from fastimagenet.training.step.optimizers.orthogonalise import Orthogonaliser, working_dtype


class Muon(AdamW):
    """Weight matrices step along their orthogonalised momentum. Biases, norms and embeddings get AdamW."""

    def _takes(self, block: Block) -> bool:
        return block.kind != "matrix"

    def _build(self) -> None:
        super()._build()
        self._matrices = []
        for block in self._weights.blocks:
            if not self._takes(block):
                # In fp32, each matrix's direction is worked out in the place of its gradient.
                direction = block.gradient.to(working_dtype(self._world.device))
                orthogonalise = Orthogonaliser(block.views(direction), self._world)
                self._matrices.append((block, self._buffer("muon_average", block), direction, orthogonalise))

    def _step(self, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        rate, momentum, nesterov = self._scalars.rate * ~skip, self._scalars.momentum, self._recipe.nesterov
        for block, average, direction, orthogonalise in self._matrices:
            if self.fused:
                from fastimagenet.training.step.fused.muon import muon_direction, muon_step

                muon_direction(block.gradient, average, direction, divisor, momentum, skip, nesterov)
                orthogonalise()
                muon_step(block.master, direction, block.weights, block.scaled(rate), self._decay(block))
            else:
                gradient = unscaled_gradient(block, divisor, skip)
                average.lerp_(gradient, (1 - momentum) * ~skip)
                direction.copy_(gradient.lerp_(average, momentum) if nesterov else average)
                orthogonalise()
                change = torch.add(direction, block.master, alpha=self._decay(block), out=gradient)
                block.master.addcmul_(change, block.scaled(rate), value=-1)
        super()._step(divisor, skip)

    def _refresh_network(self) -> None:
        for block in self._weights.blocks:
            if self._takes(block) or not self.fused:
                block.refresh_weights()
