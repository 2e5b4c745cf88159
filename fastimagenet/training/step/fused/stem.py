"""The stem's batch norm, ReLU, max pooling and blur as one kernel. Only the convolution's output is kept at full size.

An output pixel stands over a square of 2 x 2 input pixels, and places are counted from that square's top left. Without
a blur it is the maximum of the 3 x 3 window around (0, 0). With one, it blends those of the windows around (-1, -1) to
(1, 1). Triton loads a value only once, however often the unrolled loops name it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import nn

from fastimagenet.training.step.fused.batch_norm import (
    CHANNELS,
    by_channel,
    dense,
    normalising_terms,
    store_sums,
    total_gradients,
)
from fastimagenet.training.step.fused.launching import launch, multiprocessors
from fastimagenet.training.step.fused.pooling import channels_last

PIXELS = tl.constexpr(8)  # of the output, for a program; few, since each needs up to 25 inputs in registers
SUMMING_PROGRAMS = 8  # for each of the GPU's multiprocessors
NO_WINNER = tl.constexpr(9)  # the ReLU was closed in the whole window


def norm_relu_pool(features: torch.Tensor, norm: nn.BatchNorm2d, taps: torch.Tensor | None) -> torch.Tensor:
    """Pool with stride 2. With `taps`, which is blurpool's filter, pool with stride 1 and blur with stride 2."""
    return _NormReluPool.apply(features, norm.weight, norm.bias, norm, taps is not None)


class _NormReluPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: Any, bias: Any, norm: Any, blurs: bool) -> torch.Tensor:
        x = dense(x)
        terms, y = normalising_terms(x, norm), channels_last((*x.shape[:2], *((n + 1) // 2 for n in x.shape[2:])), x)
        winners = torch.empty_like(x if blurs else y, dtype=torch.uint8)
        across, down, extent = _plan(x, y)
        launch(_norm_relu_pool, (across * down,), x, terms, y, winners, *extent, BLURS=blurs)
        ctx.save_for_backward(x, terms, winners)
        ctx.blurs = blurs
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        (x, terms, winners), gradient = ctx.saved_tensors, dense(gradients[0])
        across, down, extent = _plan(x, gradient)
        sums = terms.new_empty(min(down, max(multiprocessors(x) * SUMMING_PROGRAMS // across, 1)), 2, x.shape[1])
        launch(_sum_pooled_gradients, (across, len(sums)), x, gradient, winners, terms, sums, *extent, BLURS=ctx.blurs)
        for_weight, for_bias, factors = total_gradients(sums, x, terms)
        for_x = torch.empty_like(x)
        launch(
            _pooled_input_gradient,
            (across * down,),
            *(x, gradient, winners, terms, factors, for_x, *extent),
            BLURS=ctx.blurs,
        )
        return for_x, for_weight, for_bias, None, None


def _plan(x: torch.Tensor, y: torch.Tensor) -> tuple[int, int, tuple[int, ...]]:
    """The tiles across the channels and down the output's pixels; then its pixels, and the input's other sizes."""
    pixels = y.numel() // y.shape[1]
    return x.shape[1] // CHANNELS.value, triton.cdiv(pixels, PIXELS.value), (pixels, *x.shape[1:])


@triton.jit
def _squares(
    down: tl.tensor, across: tl.tensor, pixels: tl.tensor, channels: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tuple:
    """A tile's squares, on the input's grid and on the output's, as `_at` takes them."""
    pixel, channel = down * PIXELS + tl.arange(0, PIXELS)[:, None], across * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    y_height, y_width = (height + 1) // 2, (width + 1) // 2
    image, column = pixel // (y_height * y_width), pixel % y_width
    row = tl.where(pixel < pixels, pixel // y_width % y_height, -8)  # so far up that all its places lie outside
    corner = ((image * height + 2 * row) * width + 2 * column).to(tl.int64) * channels + channel
    own = pixel.to(tl.int64) * channels + channel
    return (corner, 2 * row, 2 * column, height, width, channels), (own, row, column, y_height, y_width, channels)


@triton.jit
def _at(grid: tl.tuple, down: tl.constexpr, right: tl.constexpr) -> tuple:
    """The offsets of a place, and whether it lies within the image."""
    origin, row, column, height, width, channels = grid
    inside = (row + down >= 0) & (row + down < height) & (column + right >= 0) & (column + right < width)
    return origin + (down * width + right) * channels, inside


@triton.jit
def _row_maximum(x: tl.tensor, grid: tl.tuple, terms: tl.tuple, down: tl.constexpr, right: tl.constexpr) -> tuple:
    """The largest of three neighbours after the norm, and which it is. Of equal values the first wins, as in torch."""
    mean, scale, bias = terms
    best, winner = tl.zeros((PIXELS, CHANNELS), tl.float32), tl.zeros((PIXELS, CHANNELS), tl.int32)
    for tap in tl.static_range(3):
        offsets, inside = _at(grid, down, right + tap - 1)
        value = tl.where(inside, (tl.load(x + offsets, inside).to(tl.float32) - mean) * scale + bias, 0.0)
        winner, best = tl.where(value > best, tap, winner), tl.maximum(value, best)
    return best, winner


@triton.jit
def _maximum(x: tl.tensor, grid: tl.tuple, terms: tl.tuple, down: tl.constexpr, right: tl.constexpr) -> tuple:
    """A window's maximum after the ReLU, and its tap. A NaN is dropped: the norm's statistics have already seen it."""
    best, winner = tl.zeros((PIXELS, CHANNELS), tl.float32), tl.full((PIXELS, CHANNELS), NO_WINNER, tl.int32)
    for tap in tl.static_range(3):
        value, column = _row_maximum(x, grid, terms, down + tap - 1, right)
        winner, best = tl.where(value > best, 3 * tap + column, winner), tl.maximum(value, best)
    return best, winner.to(tl.uint8)


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def _norm_relu_pool(
    x: tl.tensor,
    terms: tl.tensor,
    y: tl.tensor,
    winners: tl.tensor,
    pixels: int,
    channels: int,
    height: int,
    width: int,
    BLURS: tl.constexpr,
) -> None:
    down, across = tl.program_id(0) // (channels // CHANNELS), tl.program_id(0) % (channels // CHANNELS)
    inputs, outputs = _squares(down, across, pixels, channels, height, width)
    own = (
        by_channel(terms, 0, across, channels),
        by_channel(terms, 1, across, channels),
        by_channel(terms, 2, across, channels),
    )
    target, exists = _at(outputs, 0, 0)
    if BLURS:
        result, found = tl.zeros((PIXELS, CHANNELS), tl.float32), ()
        for row in tl.static_range(-1, 2):
            for column in tl.static_range(-1, 2):
                best, winner = _maximum(x, inputs, own, row, column)
                result += tl.where(_at(inputs, row, column)[1], best, 0.0) / (4 << (row * row + column * column))
                if row >= 0 and column >= 0:
                    found += (winner,)
        for place in tl.static_range(4):  # only now, since values are loaded again after a store
            offsets, inside = _at(inputs, place // 2, place % 2)
            tl.store(winners + offsets, found[place], inside)
    else:
        result, winner = _maximum(x, inputs, own, 0, 0)
        tl.store(winners + target, winner, exists)
    tl.store(y + target, result, exists)


@triton.jit
def _output_slope(gradient: tl.tensor, outputs: tl.tuple, down: tl.constexpr, right: tl.constexpr) -> tl.tensor:
    offsets, inside = _at(outputs, down, right)
    return tl.load(gradient + offsets, inside, 0.0).to(tl.float32)


@triton.jit
def _window(
    gradient: tl.tensor,
    winners: tl.tensor,
    inputs: tl.tuple,
    outputs: tl.tuple,
    down: tl.constexpr,
    right: tl.constexpr,
    BLURS: tl.constexpr,
) -> tuple:
    """The gradient of the maximum of the window around a place, and the tap that gets it."""
    if BLURS:  # a place between two outputs gets half as much from each as one under an output gets from that
        offsets, inside = _at(inputs, down, right)
        slope = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for row in tl.static_range(down // 2, (down + 1) // 2 + 1):
            for column in tl.static_range(right // 2, (right + 1) // 2 + 1):
                slope += _output_slope(gradient, outputs, row, column)
        slope /= 4 << (down % 2 + right % 2)
    else:
        offsets, inside = _at(outputs, down // 2, right // 2)
        slope = _output_slope(gradient, outputs, down // 2, right // 2)
    return slope, tl.load(winners + offsets, inside, NO_WINNER)


@triton.jit
def _square_slopes(
    gradient: tl.tensor, winners: tl.tensor, inputs: tl.tuple, outputs: tl.tuple, BLURS: tl.constexpr
) -> tuple:
    """The gradients of the norm's output at the square's four pixels. Each gathers from the windows that it won."""
    slopes = ()
    for place in tl.static_range(4):
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for row in tl.static_range(place // 2 - 1, place // 2 + 2):
            for column in tl.static_range(place % 2 - 1, place % 2 + 2):
                if BLURS or (row % 2 == 0 and column % 2 == 0):
                    slope, winner = _window(gradient, winners, inputs, outputs, row, column, BLURS)
                    total += tl.where(winner == 3 * (place // 2 - row + 1) + place % 2 - column + 1, slope, 0.0)
        slopes += (total,)
    return slopes


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def _sum_pooled_gradients(
    x: tl.tensor,
    gradient: tl.tensor,
    winners: tl.tensor,
    terms: tl.tensor,
    sums: tl.tensor,
    pixels: int,
    channels: int,
    height: int,
    width: int,
    BLURS: tl.constexpr,
) -> None:
    across = tl.program_id(0)
    mean = by_channel(terms, 0, across, channels)
    first, second = tl.zeros((PIXELS, CHANNELS), tl.float32), tl.zeros((PIXELS, CHANNELS), tl.float32)
    down = (pixels - 1) // PIXELS - tl.program_id(1)
    while down >= 0:
        inputs, outputs = _squares(down, across, pixels, channels, height, width)
        slopes = _square_slopes(gradient, winners, inputs, outputs, BLURS)
        for place in tl.static_range(4):
            offsets, inside = _at(inputs, place // 2, place % 2)
            first += slopes[place]
            second += slopes[place] * (tl.load(x + offsets, inside, 0.0).to(tl.float32) - mean)
        down -= tl.num_programs(1)
    store_sums(sums, first, second, channels)


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def _pooled_input_gradient(
    x: tl.tensor,
    gradient: tl.tensor,
    winners: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    for_x: tl.tensor,
    pixels: int,
    channels: int,
    height: int,
    width: int,
    BLURS: tl.constexpr,
) -> None:
    down, across = tl.program_id(0) // (channels // CHANNELS), tl.program_id(0) % (channels // CHANNELS)
    inputs, outputs = _squares(down, across, pixels, channels, height, width)
    mean, scale = by_channel(terms, 0, across, channels), by_channel(terms, 1, across, channels)
    by_mean, by_variance = by_channel(factors, 0, across, channels), by_channel(factors, 1, across, channels)
    slopes = _square_slopes(gradient, winners, inputs, outputs, BLURS)
    for place in tl.static_range(4):
        offsets, inside = _at(inputs, place // 2, place % 2)
        centred = tl.load(x + offsets, inside).to(tl.float32) - mean
        tl.store(for_x + offsets, scale * (slopes[place] - by_mean - centred * by_variance), inside)
