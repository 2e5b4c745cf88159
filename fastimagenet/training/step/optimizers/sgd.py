"""SGD with momentum, in two implementations that compute the same."""

import torch

from fastimagenet.schedule import Recipe
from fastimagenet.training.step.compilation import compile_static
from fastimagenet.training.step.master_weights import MasterWeights
from fastimagenet.training.step.optimizers.base import Optimizer, step_fused

SGD_BUFFERS = {"momentum_buffer": "momentum"}


class FusedSgd(Optimizer):
    """torch's."""

    def __init__(self, weights: MasterWeights, recipe: Recipe) -> None:
        super().__init__(weights, recipe)
        options = {"lr": self._rate, "momentum": recipe.momentum, "nesterov": recipe.nesterov, "fused": True}
        self._sgd = self._adopt(torch.optim.SGD, weights.blocks, SGD_BUFFERS, **options)

    def _step(self, rate: float, momentum: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        step_fused(self._sgd, divisor, skip, momentum=momentum)
        self._weights.refresh_network()


class CompiledSgd(Optimizer):
    """One pass over memory that also writes the network's copy of the weights."""

    def __init__(self, weights: MasterWeights, recipe: Recipe) -> None:
        super().__init__(weights, recipe)
        self._parts = [(block, self._buffer("momentum", block), self._decay(block)) for block in weights.blocks]
        self._momentum, self._nesterov = torch.zeros_like(self._rate), recipe.nesterov
        self._compiled = compile_static(self._update)

    def _step(self, rate: float, momentum: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        self._momentum.fill_(momentum)
        self._compiled(divisor, skip)

    def _update(self, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        for block, momentum, decay in self._parts:
            gradient = block.gradient / divisor + decay * block.master
            velocity = self._momentum * momentum + gradient
            direction = gradient + self._momentum * velocity if self._nesterov else velocity
            momentum.copy_(torch.where(skip, momentum, velocity))
            block.master.copy_(torch.where(skip, block.master, block.master - self._rate * direction))
            block.weights.copy_(block.master)
