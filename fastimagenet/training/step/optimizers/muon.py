"""Muon (Jordan and others, 2024), with the step size of AdamW (Liu and others, 2025), so that one rate serves both.

torch's takes no convolutions, cannot skip a step without the host, and works in bf16, which crawls on most CPUs.
"""

import math

import torch

from fastimagenet.schedule import Recipe
from fastimagenet.training.step.master_weights import MasterWeights
from fastimagenet.training.step.optimizers.adamw import AdamW

NEWTON_SCHULZ_STEPS = 5
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ADAMW_RMS = 0.2


class Muon(AdamW):
    """Weight matrices step along their orthogonalised momentum. Biases, norms and embeddings get AdamW."""

    def __init__(self, weights: MasterWeights, recipe: Recipe) -> None:
        super().__init__(weights, recipe, [block for block in weights.blocks if block.kind != "matrix"])
        self._matrices = [
            (each, self._buffer("muon_average", each)) for each in weights.blocks if each.kind == "matrix"
        ]
        on_ampere = self._rate.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        self._dtype = torch.bfloat16 if on_ampere else torch.float32
        # Matrices of one shape are orthogonalised as one batch, where their gradients were.
        self._by_shape: dict[torch.Size, list[torch.Tensor]] = {}
        for block, _ in self._matrices:
            for view in block.views(block.gradient).values():
                # Orthogonalising ignores the order of columns, so memory's order will do.
                rows = view.as_strided((len(view), view[0].numel()), (view[0].numel(), 1))
                self._by_shape.setdefault(rows.shape, []).append(rows)

    def _step(self, rate: float, momentum: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        for block, average in self._matrices:
            gradient = block.gradient.div_(divisor)
            torch.where(skip, average, average.lerp(gradient, 1 - momentum), out=average)
            gradient.lerp_(average, momentum if self._recipe.nesterov else 1.0)
        for shape, matrices in self._by_shape.items():
            directions = orthogonalise(torch.stack(matrices), self._dtype)
            torch._foreach_copy_(matrices, directions.mul_(_ADAMW_RMS * math.sqrt(max(shape))).unbind())
        for block, _ in self._matrices:
            change = block.gradient.add_(block.master, alpha=self._decay(block)).masked_fill_(skip, 0)
            block.master.sub_(change, alpha=rate)
        super()._step(rate, momentum, divisor, skip)


def orthogonalise(matrices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each matrix of a batch, with its singular values brought near 1 by Newton-Schulz iterations in `dtype`."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype).mT
    linear, cubic, quintic = _COEFFICIENTS
    estimate = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = estimate @ estimate.mT
        estimate = torch.baddbmm(
            estimate, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), estimate, beta=linear
        )
    return estimate.float()
