"""Falling back from a Triton kernel to its equivalent in plain torch."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

Function = TypeVar("Function")

log = logging.getLogger(__name__)


def kernel_or_twin(try_kernel: Callable[[], Function], twin: Function, device: torch.device, job: str) -> Function:
    """Call `try_kernel`, which launches a kernel and returns it. If that fails, warn and return the plain `twin`.

    A launch needs Triton, a C compiler and Python's headers.
    """
    try:
        with torch.cuda.device(device):
            return try_kernel()
    except Exception as error:  # whatever importing it or building its launcher raises
        log.warning("%s with plain torch, which is slower, since Triton does not run here: %s", job, error)
        return twin
