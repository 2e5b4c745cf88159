"""Muon's work on every value of the weight matrices, as one pass before the orthogonalisation and one after it."""

import torch
import triton
import triton.language as tl

from fastimagenet.training.kernels.launching import launch

VALUES = tl.constexpr(1024)  # of a program


def muon_direction(
    gradient: torch.Tensor,
    average: torch.Tensor,
    direction: torch.Tensor,
    divisor: torch.Tensor,
    momentum: torch.Tensor,
    skip: torch.Tensor,
    nesterov: bool,
) -> None:
    """Move `average` towards the unscaled gradient, and fill `direction` with what is to be orthogonalised."""
    grid = (triton.cdiv(len(gradient), VALUES.value),)
    tensors = (gradient, average, direction, divisor, momentum, skip)
    launch(_muon_direction, grid, *tensors, len(gradient), NESTEROV=nesterov)


def muon_step(
    master: torch.Tensor, direction: torch.Tensor, weights: torch.Tensor, rate: torch.Tensor, decay: float
) -> None:
    """Step `master` along `direction`, and round it into the network's `weights`."""
    copy = None if weights is master else weights
    launch(_muon_step, (triton.cdiv(len(master), VALUES.value),), master, direction, copy, rate, decay, len(master))


@triton.jit
def _muon_direction(
    gradient: tl.tensor,
    average: tl.tensor,
    direction: tl.tensor,
    divisor: tl.tensor,
    momentum: tl.tensor,
    skip: tl.tensor,
    length: int,
    NESTEROV: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    old = tl.load(average + place, place < length)
    share = 1 - tl.load(momentum)
    # In a skipped step the gradient may be infinite, and the average has to stay as it is.
    slope = tl.where(tl.load(skip), old, tl.load(gradient + place, place < length) / tl.load(divisor))
    new = old + share * (slope - old)
    tl.store(average + place, new, place < length)
    tl.store(direction + place, new + share * (slope - new) if NESTEROV else new, place < length)


@triton.jit
def _muon_step(
    master: tl.tensor, direction: tl.tensor, weights: tl.tensor, rate: tl.tensor, decay: float, length: int
) -> None:
    place = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    old = tl.load(master + place, place < length)
    new = old - tl.load(rate) * (tl.load(direction + place, place < length).to(tl.float32) + decay * old)
    tl.store(master + place, new, place < length)
    if weights is not None:
        tl.store(weights + place, new, place < length)
