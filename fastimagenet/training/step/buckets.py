"""Averaging gradients over the ranks within a CUDA graph, where DDP cannot run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from fastimagenet.training.step.master_weights import Block, MasterWeights

# More buckets hide more of the all-reduce behind the backward pass, but torch.compile cannot fuse across them.
BUCKETS = 6
MIN_BUCKET_BYTES = 1 << 20


def bucket_bytes(weights: MasterWeights) -> int:
    return max(sum(block.weights.nbytes for block in weights.blocks) // BUCKETS, MIN_BUCKET_BYTES)


@dataclass(frozen=True)
class _Bucket:
    parameters: list[nn.Parameter]
    slots: list[torch.Tensor]  # each parameter's part of `gradient`
    gradient: torch.Tensor  # flat, in the network's precision
    master_gradient: torch.Tensor  # the same span of the fp32 gradients


class GradientBuckets:
    """Averages gradients over the ranks in the network's precision, a bucket at a time, during the backward pass."""

    def __init__(self, weights: MasterWeights, ranks: int) -> None:
        self._ranks, limit = ranks, bucket_bytes(weights)
        # Matrices come first. Biases and norms are small, and complete only when the pass ends.
        self._buckets = [bucket for block in weights.blocks for bucket in _cut(block, limit)]
        self._sent: list[dist.Work] = []

    @contextmanager
    def sending(self, passes: torch.Tensor | None) -> Iterator[None]:
        """Send each bucket as soon as the backward pass within this has filled it.

        With `passes`, the fp32 gradients hold the sum over a step's earlier passes, and the mean over all is sent.
        """
        number_of = {each: n for n, bucket in enumerate(self._buckets) for each in bucket.parameters}
        missing = [len(bucket.parameters) for bucket in self._buckets]
        self._sent = []

        def arrived(parameter: nn.Parameter) -> None:
            missing[number_of[parameter]] -= 1
            # In order, since every rank has to start the same collectives in the same order.
            while len(self._sent) < len(missing) and not missing[len(self._sent)]:
                self._sent.append(self._send(self._buckets[len(self._sent)], passes))

        hooks = [parameter.register_post_accumulate_grad_hook(arrived) for parameter in number_of]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def receive(self) -> None:
        """Put the averages into the fp32 gradients. The device waits for them, and the host does not."""
        sent, self._sent = self._sent, []
        for bucket, work in zip(self._buckets, sent, strict=True):
            work.wait()
            bucket.master_gradient.copy_(bucket.gradient)

    def _send(self, bucket: _Bucket, passes: torch.Tensor | None) -> dist.Work:
        torch._foreach_copy_(bucket.slots, [each.grad for each in bucket.parameters])  # type: ignore[misc]
        if passes is not None:
            bucket.gradient.copy_(bucket.master_gradient.add_(bucket.gradient).div_(passes))
        # Dividing first keeps the sum within fp16's range.
        return dist.all_reduce(bucket.gradient.div_(self._ranks), async_op=True)


def _cut(block: Block, limit: int) -> Iterator[_Bucket]:
    """Cut `block` into buckets of about `limit` bytes from its end, where the backward pass begins."""
    flat = torch.zeros_like(block.weights)
    slots, stop = block.views(flat), len(flat)
    names: list[str] = []
    for name in reversed(slots):
        names.append(name)
        start = int(slots[name].storage_offset())
        if not start or flat[start:stop].nbytes >= limit:
            parameters = [block.parameters[each] for each in names]
            yield _Bucket(parameters, [slots[each] for each in names], flat[start:stop], block.gradient[start:stop])
            names, stop = [], start
