"""The ways in which a step can run: on which kernels, whether compiled, and whether captured as CUDA graphs."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from fastimagenet.options import Kernels
from fastimagenet.training.data import Shard
from fastimagenet.training.kernels.resnet import fused_forward
from fastimagenet.utils.files import cache_folder

# Each phase brings a shape or two, and at torch's own limit of 8 it would go back to eager without failing.
RECOMPILE_LIMIT = 256


class PassKind(NamedTuple):
    """Passes of one kind run the same kernels, so one graph serves them all."""

    images: int
    size: int
    last: bool  # of its step, so that the all-reduce and the update follow


def pass_kinds(shards: Sequence[Shard], size: int) -> list[PassKind]:
    return list(dict.fromkeys(PassKind(shard.images, size, shard is shards[-1]) for shard in shards))


class StepPath(NamedTuple):
    """What `Step.use` takes. The defaults are the plain path, on which Python launches each of torch's kernels."""

    kernels: Kernels = "torch"  # any others are for a network that `can_fuse`
    compiled: frozenset[tuple[int, int]] = frozenset()  # the passes, by images and size, that torch.compile runs
    captured: Sequence[PassKind] = ()  # the passes that are replayed as CUDA graphs


class NetworkOnPath(nn.Module):
    """The network as training calls it. Validation calls the network itself, so its many shapes compile nothing."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.step_path = StepPath()
        self._compiled: Callable[..., Any] | None = None

    def __getattr__(self, name: str) -> Any:
        """An objective may use the network's own layers and methods."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("network"), name)

    def forward(self, images: torch.Tensor, *more: Any, **options: Any) -> Any:
        path = self.step_path
        if more or options:
            return self.network(images, *more, **options)
        if path.kernels != "torch":
            return fused_forward(self.network, images, folded=path.kernels == "folded")
        if (len(images), images.shape[-1]) not in path.compiled:
            return self.network(images)
        if self._compiled is None:
            self._compiled = compile_static(self._eager)
        return self._compiled(images)

    def _eager(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)


def compile_static(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile, with static shapes and a cache that outlives a reboot."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch writes its default, in /tmp, into this variable when it is imported; any other value is the user's.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "inductor")
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)
    # With dynamic shapes, which the second size would bring, convolutions lose their layout optimisation.
    # With fallback_random, dropout draws the numbers that it would draw in eager mode.
    return torch.compile(function, dynamic=False, options={"fallback_random": True})
