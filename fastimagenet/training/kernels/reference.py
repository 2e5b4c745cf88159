"""What the Triton kernels compute, in plain torch and with the same rounding. A CPU runs folded blocks on these.

A folded block has an input x of `rows` pixels and narrow channels, and a `weight` of wide x narrow.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fastimagenet.models.blurpool import blurred
from fastimagenet.training.kernels.folding import Arithmetic, fold_with


def batch_norm(features: torch.Tensor, norm: nn.BatchNorm2d, *, relu: bool) -> torch.Tensor:
    return norm(features).relu() if relu else norm(features)


def batch_norm_add_relu(
    features: torch.Tensor, norm: nn.BatchNorm2d, residual: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    result = (norm(features) + residual).relu()
    return result, result


def max_pool(features: torch.Tensor, stride: int) -> torch.Tensor:
    return F.max_pool2d(features, 3, stride, 1)


def blur(features: torch.Tensor, taps: torch.Tensor, stride: int) -> torch.Tensor:
    return blurred(features, taps, stride)


def norm_relu_pool(features: torch.Tensor, norm: nn.BatchNorm2d, taps: torch.Tensor | None) -> torch.Tensor:
    opened = norm(features).relu()
    return max_pool(opened, 2) if taps is None else blur(max_pool(opened, 1), taps, 2)


def product(
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]],
    scales: torch.Tensor | None = None,
    shifts: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    *,
    relu: bool = False,
    gate: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    terms = [_wide(left) @ _wide(right).T for left, right in pairs]
    total: Any = terms[0]
    if scales is not None and shifts is not None:
        total = sum((term.mul_(scale) for term, scale in zip(terms, scales, strict=True)), shifts.sum(0))
    if residual is not None:
        total += residual
    if gate is not None:
        total *= gate
    return (total.relu_() if relu else total).to(pairs[0][0].dtype), total > 0 if relu else None


def sums_over_rows(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    left = _wide(left)
    return torch.cat([(left.T @ _wide(right)).flatten(), left.sum(0)])


def fold_norm(
    moments: torch.Tensor, rows: int, weight: torch.Tensor, norm: Any, scale: torch.Tensor, shift: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Fill `scale` and `shift` so that `norm(x @ weight.T)` is `scale * (x @ weight.T) + shift`.

    `moments` is `sums_over_rows(x, x)`. This updates the running statistics, and returns what the backward pass needs:
    the covariance of the outputs with x, and one over their deviations.
    """
    weight = _wide(weight)
    squares, x_mean = _split(moments / rows, weight.shape[1])
    spread = weight @ (squares - torch.outer(x_mean, x_mean))
    mean = weight @ x_mean
    variance = (spread * weight).sum(1).abs()
    inverse = (variance + norm.eps).rsqrt()
    scale.copy_(norm.weight * inverse)
    shift.copy_(norm.bias - scale * mean)
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * rows / (rows - 1), norm.momentum)
    return spread, inverse


def unfold_gradients(
    crossed: torch.Tensor,
    moments: torch.Tensor,
    rows: int,
    weight: torch.Tensor,
    spread: torch.Tensor,
    inverse: torch.Tensor,
    scale: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """Return the gradients of the weight and of the norm's weight and bias, and then what makes that of x.

    `crossed` is `sums_over_rows(g, x)`, where g is the gradient of the norm's output. The gradient of x is
    `product([(g, direct), (x, mixing)], scales, shifts)`.
    """
    dtype = weight.dtype
    weight = _wide(weight)
    products, for_beta = _split(crossed, len(weight))
    x_mean = moments[-weight.shape[1] :] / rows
    centred = products - torch.outer(for_beta, x_mean)
    for_gamma = (centred * weight).sum(1) * inverse
    pull = scale * inverse * for_gamma  # how the gradient acts through each output's variance
    for_weight = scale[:, None] * centred - pull[:, None] * spread
    # Both matrices can be far too small for fp16, whatever the loss scale, so each is stored in a unit of its own.
    largest = weight.abs().amax(1)
    direct_unit, mixing_unit = (each.abs().max().clamp(min=1e-20) for each in (scale * largest, pull * largest**2))
    direct = (weight.T * (scale / direct_unit)).to(dtype)
    mixing = (weight.T * (pull / mixing_unit) @ weight).to(dtype)
    # From the rounded matrices, so that the gradient of x still sums to 0 over the pixels.
    shift = (mixing_unit * (_wide(mixing) @ x_mean) - direct_unit * (_wide(direct) @ for_beta)) / rows
    scales = torch.stack([direct_unit, -mixing_unit / rows])[:, None]
    return for_weight.to(dtype), for_gamma, for_beta.clone(), direct, mixing, scales, shift[None]


fold = partial(fold_with, Arithmetic(product, sums_over_rows, fold_norm, unfold_gradients))


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _split(sums: torch.Tensor, height: int) -> tuple[torch.Tensor, torch.Tensor]:
    return sums[:-height].view(height, -1), sums[-height:]
