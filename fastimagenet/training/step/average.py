"""An exponential moving average of the weights and of BatchNorm's statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastimagenet.training.step.master_weights import MasterWeights
from fastimagenet.training.step.statistics import RunningStatistics


class MovingAverage:
    def __init__(self, weights: MasterWeights, statistics: RunningStatistics) -> None:
        self._weights, self._statistics = weights, statistics
        self._live = [*(block.master for block in weights.blocks), statistics.moments]
        self._averages = [flat.clone() for flat in self._live]

    def update(self, weight: torch.Tensor) -> None:
        """Move the average towards the current weights, by the share `weight` of the way."""
        for average, live in zip(self._averages, self._live, strict=True):
            average.lerp_(live, weight)

    def state(self) -> dict[str, torch.Tensor]:
        """Return the averages, without copying them, under their names in the network's state dict."""
        *masters, moments = self._averages
        parts = [block.views(flat) for block, flat in zip(self._weights.blocks, masters, strict=True)]
        return {name: view for part in (*parts, self._statistics.views(moments)) for name, view in part.items()}

    @contextmanager
    def in_network(self) -> Iterator[None]:
        """Within this, the network computes with the average."""
        *masters, moments = self._averages
        live = [block.weights for block in self._weights.blocks]
        own = [weights.clone() for weights in live]
        torch._foreach_copy_(live, masters)
        try:
            with self._statistics.replaced_by(moments):
                yield
        finally:
            torch._foreach_copy_(live, own)
