"""A network's parameters, and its multiply-adds for one image, as papers give them."""

import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

log = logging.getLogger(__name__)


def count_network(network: nn.Module, size: int, dtype: torch.dtype, device: torch.device) -> dict[str, int | None]:
    """Return what run.json records as `network`. Multiply-adds that cannot be counted are None.

    They are those of the convolutions, matrix products and attention in validating an image of `size` pixels square.
    """
    sized = (each for each in network.parameters() if not nn.parameter.is_lazy(each))
    return {
        "parameters": sum(each.numel() for each in sized),
        "multiply_adds": _multiply_adds(network, size, dtype, device),
        "image_size": size,
    }


def _multiply_adds(network: nn.Module, size: int, dtype: torch.dtype, device: torch.device) -> int | None:
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton

    if any(isinstance(module, nn.RNNBase) for module in network.modules()):
        return None  # the counter would pass over their fused kernels
    for count in (1, 2):  # some networks cannot take a lone image
        try:
            with _leaving_no_trace(network, device), _in_plain_operations(), FlopCounterMode(display=False) as counter:
                counter.mod_tracker.__exit__()  # it fails on a layer that is handed a view of a parameter, as in PiT
                images = torch.randn(count, size, size, 3, dtype=dtype, device=device).permute(0, 3, 1, 2)
                network.eval()
                network(images)
            return counter.get_total_flops() // (2 * count)  # it counts a multiplication and an addition apart
        except Exception as error:  # a figure for a table is never worth a run
            log.debug("Could not count the network's operations: %s", error)
    return None


@contextmanager
def _in_plain_operations() -> Iterator[None]:
    """The counter takes fused attention to be free. Nothing is compiled or tuned for this one pass, either."""
    fused = torch.backends.mha.get_fastpath_enabled()
    tuning = torch.backends.cudnn.benchmark
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.cudnn.benchmark = False
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        torch.backends.cudnn.benchmark = tuning


@contextmanager
def _leaving_no_trace(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Put back the random generators, and the layers' modes and other attributes. Buffers are left to the caller."""
    attributes = [(module, dict(vars(module))) for module in network.modules()]
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, before in attributes:
            vars(module).clear()
            vars(module).update(before)
