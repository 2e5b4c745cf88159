"""torch.compile, with static shapes and a cache that outlives the process and a reboot."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastimagenet.options import Kernels
from fastimagenet.training.kernels.resnet import fused_forward
from fastimagenet.utils.files import cache_folder

# Each phase brings a shape or two, and at torch's own limit of 8 it would go back to eager without failing.
RECOMPILE_LIMIT = 256


def compile_static(function: Any) -> Callable[..., Any]:
    cache_location()
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILE_LIMIT)
    # fallback_random: dropout draws the numbers that it would draw in eager mode.
    options: dict[str, Any] = {"fallback_random": True}
    # With dynamic shapes, which the second size would bring, convolutions lose their layout optimisation.
    return torch.compile(function, dynamic=False, options=options)


class Forward(nn.Module):
    """The network as training calls it: on our `kernels`, compiled for its `compiled_shapes`, or eager.

    Validation calls the network itself, so its many shapes compile nothing.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.kernels: Kernels = "torch"
        self.compiled_shapes: set[tuple[int, int]] = set()
        self._compiled: Callable[..., Any] | None = None

    def __getattr__(self, name: str) -> Any:
        """An objective may use the network's own layers and methods."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("network"), name)

    def forward(self, images: torch.Tensor, *more: Any, **options: Any) -> Any:
        if more or options:
            return self.network(images, *more, **options)
        if self.kernels != "torch":
            return fused_forward(self.network, images, folded=self.kernels == "folded")
        if (len(images), images.shape[-1]) not in self.compiled_shapes:
            return self.network(images)
        if self._compiled is None:
            self._compiled = compile_static(self._eager)
        return self._compiled(images)

    def _eager(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(images)


def cache_location() -> Path:
    """Move torch's cache of compiled code out of /tmp, and return where it is."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch writes its default, in /tmp, into this variable when it is imported; any other value is the user's.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "inductor")
    return Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
