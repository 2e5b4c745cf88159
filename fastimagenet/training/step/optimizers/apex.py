"""NVIDIA apex's FusedSGD."""

import importlib.util

import torch

from fastimagenet.errors import UserError
from fastimagenet.training.step.optimizers.base import Optimizer
from fastimagenet.training.step.optimizers.sgd import SGD_BUFFERS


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
        rate, momentum = float(self._scalars.rate), float(self._scalars.momentum)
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
