"""The numbers that change from one pass to the next."""

import torch

from fastimagenet.schedule import Recipe


class Scalars:
    """Each is a tensor on the device, because a captured graph would replay a Python number's first value for ever."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self._recipe, self._peak_rate = recipe, recipe.peak_rate
        self._all = torch.zeros(9, device=device)
        (
            self.rate,
            self.momentum,
            self.decoupled_decay,  # the share of each weight that this step takes away
            self.average_weight,  # of this step's weights in the moving average
            self.shard_weight,
            self.passes,  # that this process makes in this step
            self.dry_run,
            self.epoch,
            self.step,
        ) = self._all.unbind()

    def set(
        self,
        number: int,
        rate: float,
        shard_weight: float = 1.0,
        passes: int = 1,
        dry_run: bool = False,
        epoch: int = 0,
    ) -> None:
        """Send the values for a pass of step `number` to the device, in one copy that the host does not wait for."""
        recipe = self._recipe
        share_of_peak = rate / self._peak_rate if self._peak_rate else 0.0
        highest = recipe.max_momentum or recipe.momentum
        momentum = highest - (highest - recipe.momentum) * share_of_peak
        # Early on the average forgets faster, or a short run would end with much of its random start.
        average_weight = 1 - min(recipe.ema, (1 + number) / (10 + number))
        values = [rate, momentum, recipe.weight_decay * share_of_peak, average_weight, shard_weight, passes, dry_run]
        values += [epoch, number]
        self._all.copy_(torch.tensor(values, dtype=self._all.dtype, pin_memory=self._all.is_cuda), non_blocking=True)
