"""SGD with momentum, LARS, and apex's FusedSGD."""

import importlib.util

import torch

from fastimagenet.errors import UserError
from fastimagenet.training.optimizers.base import Optimizer, unscaled_gradient
from fastimagenet.training.optimizers.master_weights import Block

SGD_BUFFERS = {"momentum_buffer": "momentum"}


class Sgd(Optimizer):
    """torch's fused SGD. It takes the momentum as a Python number, so a momentum schedule needs our own update."""

    def _build(self) -> None:
        options = {"momentum": self._recipe.momentum, "nesterov": self._recipe.nesterov, "fused": True}
        self._sgd = self._adopt(torch.optim.SGD, self._weights.blocks, SGD_BUFFERS, **options)

    def _step(self, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        if not self._recipe.max_momentum:
            return self._step_fused(self._sgd, divisor, skip)
        rate = self._scalars.rate * ~skip
        momentum = self._scalars.momentum.masked_fill(skip, 1)
        for block in self._weights.blocks:
            gradient = unscaled_gradient(block, divisor, skip).addcmul_(block.master, self._decay(block) * ~skip)
            velocity = self._buffer("momentum", block)
            torch.addcmul(gradient, velocity, momentum, out=velocity)
            direction = gradient.addcmul_(velocity, momentum) if self._recipe.nesterov else velocity
            block.master.addcmul_(direction, block.scaled(rate), value=-1)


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
            sizes = torch.stack(torch._foreach_norm(masters))
            slopes = torch.stack(torch._foreach_norm(gradients))
            trust = self._recipe.lars_trust * sizes / (slopes / divisor + decay * sizes)
            block.gradient.addcmul_(block.master, divisor, value=decay)
            torch._foreach_mul_(gradients, torch.where((sizes > 0) & (slopes > 0), trust, 1.0).unbind())
        super()._step(divisor, skip)


class ApexSgd(Optimizer):
    """It has no public way to skip a step, so the host waits to see whether to call it."""

    waits_for_the_device = True

    def _build(self) -> None:
        if importlib.util.find_spec("apex") is None:
            raise _no_apex("apex is not installed")
        try:
            from apex.optimizers import FusedSGD
        except ImportError as error:
            raise _no_apex(f"the installed apex is broken, or is the unrelated PyPI package ({error})") from None
        options = {"momentum": self._recipe.momentum, "nesterov": self._recipe.nesterov}
        try:
            self._sgd = self._adopt(FusedSGD, self._weights.blocks, SGD_BUFFERS, **options)
        except RuntimeError as error:
            raise _no_apex(f"this apex cannot run here ({error})") from None

    def _step(self, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        if skip:
            return
        rate = float(self._scalars.rate)
        momentum = float(self._scalars.momentum)
        for block, group in zip(self._weights.blocks, self._sgd.param_groups, strict=True):
            block.gradient.div_(divisor)
            group.update(lr=rate * block.rate_factor, momentum=momentum)
        self._sgd.step()


def _no_apex(cause: str) -> UserError:
    return UserError(
        f'optimizer = "apex-sgd" needs a GPU and NVIDIA apex with its CUDA extensions, but {cause}. Build it from '
        "github.com/NVIDIA/apex (`pip install apex` is another project), or use --set optimizer=sgd, which "
        "computes the same update."
    )
