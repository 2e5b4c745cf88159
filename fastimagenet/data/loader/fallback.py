"""Using a Triton kernel only if it runs and agrees with its twin in plain torch."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

Function = TypeVar("Function")

log = logging.getLogger(__name__)


def kernel_or_twin(
    import_kernel: Callable[[], Function],
    twin: Function,
    trial: Callable[[Function, torch.Tensor], torch.Tensor],
    device: torch.device,
    job: str,
) -> Function:
    """Return the kernel if `trial` makes the same pixels with it as with `twin`. Otherwise warn, and return `twin`.

    `trial` is given 28 images of noise to work on. A launch needs Triton, a C compiler and Python's headers.
    """
    pixels = torch.randint(256, (28, 24, 24, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    try:
        with torch.cuda.device(device):
            kernel = import_kernel()
            error = grey_levels_between(*(trial(each, pixels.to(device, copy=True)) for each in (kernel, twin)))
    except Exception as failure:  # whatever importing it or building its launcher raises
        fault = f"Triton does not run here: {failure}"
    else:
        if error <= 1:
            return kernel
        fault = f"Triton's kernel differs from it by up to {error} grey levels."
    log.warning("%s with plain torch, which is slower, since %s", job, fault)
    return twin


def grey_levels_between(pixels: torch.Tensor, expected: torch.Tensor) -> int:
    return int((pixels.cpu().int() - expected.cpu()).abs().max())
