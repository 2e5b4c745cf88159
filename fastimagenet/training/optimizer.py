"""The update of the master weights: SGD with momentum, in three implementations that compute the same."""

import importlib.util
from typing import Any

import torch

from fastimagenet.errors import UserError
from fastimagenet.schedule import Recipe
from fastimagenet.training.compilation import compile_static
from fastimagenet.training.masters import MasterWeights


class Optimizer:
    def __init__(self, weights: MasterWeights, recipe: Recipe) -> None:
        self._weights = weights
        self._decays = [
            0.0 if block.batch_norm and recipe.no_bn_wd else recipe.weight_decay for block in weights.blocks
        ]
        # Left to itself, fused SGD makes these empty on the first step, and leaves them so if that step is skipped.
        self._momenta = [torch.zeros_like(block.master) for block in weights.blocks]
        # As a tensor, a new rate is no reason to recompile anything.
        self._rate = self._momenta[0].new_zeros(())

    def update(self, rate: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        """Step along the gradient over `divisor` and refresh the network, unless `skip`."""
        raise NotImplementedError

    def state(self) -> dict[str, torch.Tensor]:
        """Live tensors, by parameter, whichever implementation holds them."""
        by_block = (block.views(flat) for block, flat in zip(self._weights.blocks, self._momenta, strict=True))
        return {f"momentum.{name}": view for views in by_block for name, view in views.items()}

    def _adopt(self, kind: Any, **options: Any) -> Any:
        """An optimizer with torch's interface, over our masters and momenta."""
        masters = [block.master for block in self._weights.blocks]
        groups = [{"params": [each], "weight_decay": decay} for each, decay in zip(masters, self._decays, strict=True)]
        optimizer = kind(groups, **options)
        for master, momentum in zip(masters, self._momenta, strict=True):
            optimizer.state[master]["momentum_buffer"] = momentum
        return optimizer


class FusedSgd(Optimizer):
    """torch's. Unscaling and skipping happen inside its kernel, so the host never asks which it was."""

    def __init__(self, weights: MasterWeights, recipe: Recipe) -> None:
        super().__init__(weights, recipe)
        self._sgd = self._adopt(torch.optim.SGD, lr=self._rate, momentum=recipe.momentum, fused=True)

    def update(self, rate: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        self._rate.fill_(rate)
        self._sgd.grad_scale, self._sgd.found_inf = divisor, skip.float()
        self._sgd.step()
        self._weights.refresh_network()


class CompiledSgd(Optimizer):
    """One pass over memory that also writes the network's copy of the weights."""

    def __init__(self, weights: MasterWeights, recipe: Recipe) -> None:
        super().__init__(weights, recipe)
        self._momentum = recipe.momentum
        self._compiled = compile_static(self._update)

    def update(self, rate: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        self._rate.fill_(rate)
        self._compiled(divisor, skip)

    def _update(self, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        for block, momentum, decay in zip(self._weights.blocks, self._momenta, self._decays, strict=True):
            velocity = self._momentum * momentum + (block.gradient / divisor + decay * block.master)
            momentum.copy_(torch.where(skip, momentum, velocity))
            block.master.copy_(torch.where(skip, block.master, block.master - self._rate * velocity))
            block.weights.copy_(block.master)


class ApexSgd(Optimizer):
    """NVIDIA apex's FusedSGD. It has no public way to skip a step, so the host waits to see whether to call it."""

    def __init__(self, weights: MasterWeights, recipe: Recipe) -> None:
        super().__init__(weights, recipe)
        if importlib.util.find_spec("apex") is None:
            raise _no_apex("apex is not installed")
        try:
            from apex.optimizers import FusedSGD
        except ImportError as error:
            raise _no_apex(f"the installed apex is broken, or is the unrelated PyPI package ({error})") from None
        try:
            self._sgd = self._adopt(FusedSGD, lr=0.0, momentum=recipe.momentum)
        except RuntimeError as error:
            raise _no_apex(f"this apex cannot run here ({error})") from None

    def update(self, rate: float, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        if skip:
            return
        for block, group in zip(self._weights.blocks, self._sgd.param_groups, strict=True):
            block.gradient.div_(divisor)
            group["lr"] = rate
        self._sgd.step()
        self._weights.refresh_network()


def make_optimizer(weights: MasterWeights, recipe: Recipe, *, compiled: bool) -> Optimizer:
    kind = ApexSgd if recipe.optimizer == "apex-sgd" else CompiledSgd if compiled else FusedSgd
    return kind(weights, recipe)


def _no_apex(cause: str) -> UserError:
    return UserError(
        f'optimizer = "apex-sgd" needs a GPU and NVIDIA apex with its CUDA extensions, but {cause}. Build it from '
        "github.com/NVIDIA/apex (`pip install apex` is another project), or use --set optimizer=sgd, which "
        "computes the same update."
    )
