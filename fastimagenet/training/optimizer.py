"""The update of the master weights."""

import torch

from fastimagenet.schedule import Recipe
from fastimagenet.training.masters import MasterWeights
from fastimagenet.training.model import batch_norms


class Sgd:
    """torch's fused SGD. Unscaling and skipping happen inside its kernel, so the host never asks which it was."""

    def __init__(self, weights: MasterWeights, recipe: Recipe) -> None:
        self._weights = weights
        # As a tensor, a new rate is no reason to recompile or recapture anything.
        self.rate = torch.zeros((), device=weights.gradient.device)
        self.optimizer = torch.optim.SGD(decay_groups(weights, recipe), self.rate, recipe.momentum, fused=True)
        # Left to itself, torch makes these empty on the first step, and leaves them so if that step is skipped.
        self.momenta = {name: torch.zeros_like(master) for name, master in weights.masters.items()}
        for name, master in weights.masters.items():
            self.optimizer.state[master]["momentum_buffer"] = self.momenta[name]

    def update(self, divisor: torch.Tensor, skip: torch.Tensor) -> None:
        """Step along the gradient over `divisor` and refresh the network, unless `skip`."""
        self.optimizer.grad_scale, self.optimizer.found_inf = divisor, skip.float()  # type: ignore[attr-defined]
        self.optimizer.step()
        self._weights.refresh_network()

    def state(self) -> dict[str, torch.Tensor]:
        return {f"momentum.{name}": momentum for name, momentum in self.momenta.items()}


def decay_groups(weights: MasterWeights, recipe: Recipe) -> list[dict]:
    norms = batch_norms(weights.network) if recipe.no_bn_wd else []
    exempt = {parameter for norm in norms for parameter in norm.parameters(recurse=False)}
    groups = [
        {
            "params": [master for each, master in weights.master_of.items() if (each in exempt) == spared],
            "weight_decay": decay,
        }
        for spared, decay in ((False, recipe.weight_decay), (True, 0.0))
    ]
    return [group for group in groups if group["params"]]
