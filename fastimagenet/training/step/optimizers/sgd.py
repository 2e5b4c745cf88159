"""SGD with momentum."""

import torch

from fastimagenet.training.step.optimizers.base import Optimizer, unscaled_gradient

SGD_BUFFERS = {"momentum_buffer": "momentum"}


class Sgd(Optimizer):
    """torch's fused SGD. It takes the momentum as a Python number, so a momentum schedule needs our own update."""

    def _build(self) -> None:
        options = {"momentum": self._recipe.momentum, "nesterov": self._recipe.nesterov, "fused": True}
        self._sgd = self._adopt(torch.optim.SGD, self._weights.blocks, SGD_BUFFERS, **options)

    def _step(self, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        if not self._recipe.max_momentum:
            return self._step_fused(self._sgd, divisor, skip)
        rate, momentum = self._scalars.rate * ~skip, self._scalars.momentum.masked_fill(skip, 1)
        for block in self._weights.blocks:
            gradient = unscaled_gradient(block, divisor, skip).addcmul_(block.master, self._decay(block) * ~skip)
            velocity = self._buffer("momentum", block)
            torch.addcmul(gradient, velocity, momentum, out=velocity)
            direction = gradient.addcmul_(velocity, momentum) if self._recipe.nesterov else velocity
            block.master.addcmul_(direction, block.scaled(rate), value=-1)
