"""BatchNorm's running statistics, and the moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from fastimagenet.distributed.world import World
from fastimagenet.models.fine_tuning import is_frozen
from fastimagenet.models.layers import batch_norms
from fastimagenet.training.optimizers.master_weights import MasterWeights


class RunningStatistics:
    """Each batch of a step updates the statistics from the step's starting values, and the results are averaged."""

    def __init__(self, network: nn.Module, world: World) -> None:
        self._world = world
        norms = [norm for norm in batch_norms(network) if norm.track_running_stats and not is_frozen(norm)]
        moments = [each for norm in norms for each in (norm.running_mean, norm.running_var) if each is not None]
        counters = [norm.num_batches_tracked for norm in norms if norm.num_batches_tracked is not None]
        self.moments = _Mirror(moments, world.device)
        self._counters = _Mirror(counters, world.device)
        self._sum = torch.zeros_like(self.moments.flat)
        name_of = {buffer: name for name, buffer in network.named_buffers()}
        self._lengths = {name_of[moment]: len(moment) for moment in moments}

    def views(self, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return each mean's and variance's part of a flat tensor with the layout of `moments`."""
        return dict(zip(self._lengths, flat.split(list(self._lengths.values())), strict=True)) if self._lengths else {}

    def clear_sum(self) -> None:
        self._sum.zero_()

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """After the forward pass within this, add the updated statistics to the step's sum and restore the old ones."""
        self.moments.read()
        self._counters.read()
        try:
            yield
            self._sum += self.moments.current()
        finally:
            self.moments.write()
            self._counters.write()

    def average(self, batches: torch.Tensor) -> torch.Tensor:
        """Average the statistics over all ranks' `batches`. Return their total, which shows whether all are finite."""
        self._world.sum_(self._sum).div_(batches * self._world.size)
        return self._sum.sum()

    def end_step(self, skipped: torch.Tensor) -> None:
        """Write the averaged statistics into the network, unless the step was skipped."""
        self.moments.flat.copy_(torch.where(skipped, self.moments.flat, self._sum))
        self._counters.flat += ~skipped
        self.moments.write()
        self._counters.write()


class _Mirror:
    """A flat copy of many small tensors, which one kernel can then work on."""

    def __init__(self, tensors: list[torch.Tensor], device: torch.device) -> None:
        self._tensors = [tensor.view(-1) for tensor in tensors] or [torch.zeros(1, device=device)]
        self.flat = self.current()
        self._pieces = list(self.flat.split([len(tensor) for tensor in self._tensors]))

    def current(self) -> torch.Tensor:
        return torch.cat(self._tensors)

    def read(self) -> None:
        torch._foreach_copy_(self._pieces, self._tensors)

    def write(self) -> None:
        torch._foreach_copy_(self._tensors, self._pieces)


class MovingAverage:
    """The exponential moving average of the master weights and of BatchNorm's statistics."""

    def __init__(self, weights: MasterWeights, statistics: RunningStatistics) -> None:
        self._weights = weights
        self._statistics = statistics
        self._live = [*(block.master for block in weights.blocks), statistics.moments.flat]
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
        moments = self._statistics.moments
        moments.read()
        live = [*(block.weights for block in self._weights.blocks), moments.flat]
        own = [flat.clone() for flat in live]

        def put(values: list[torch.Tensor]) -> None:
            torch._foreach_copy_(live, values)
            moments.write()

        put(self._averages)
        try:
            yield
        finally:
            put(own)
