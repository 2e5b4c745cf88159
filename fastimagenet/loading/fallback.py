"""Falling back from a Triton kernel to its plain torch twin."""

import logging
from collections.abc import Callable
from typing import TypeVar

import torch

Function = TypeVar("Function")

log = logging.getLogger(__name__)


def kernel_or_twin(try_kernel: Callable[[], Function], twin: Function, device: torch.device, job: str) -> Function:
    """Return what `try_kernel` does once it has imported and launched a kernel, or `twin` if it cannot.

    A launch needs Triton, a C compiler and Python's headers.
    """
    try:
        with torch.cuda.device(device):
            return try_kernel()
    except Exception as error:  # whatever importing it or building its launcher raises
        log.warning("%s with plain torch, which is slower, since Triton does not run here: %s", job, error)
        return twin
