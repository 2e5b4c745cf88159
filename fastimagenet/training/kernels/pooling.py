"""Max pooling and blurring over 3 x 3 windows, where torch's kernels take several times as long as the memory would."""

from typing import Any

import torch
import triton
import triton.language as tl

from fastimagenet.models.blurpool import blurred
from fastimagenet.training.kernels.batch_norm import CHANNELS, dense
from fastimagenet.training.kernels.launching import first_order, launch

PIXELS = tl.constexpr(16)  # of a program


def max_pool(features: torch.Tensor, stride: int) -> torch.Tensor:
    return _MaxPool.apply(features, stride)


def blur(features: torch.Tensor, taps: torch.Tensor, stride: int) -> torch.Tensor:
    """`taps` is blurpool's binomial filter."""
    # cuDNN is slow only in the backward pass of a strided blur.
    return blurred(features, taps, 1) if stride == 1 else _Blur.apply(features, taps, stride)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, stride: int) -> torch.Tensor:
        y = channels_last((*x.shape[:2], *((side - 1) // stride + 1 for side in x.shape[2:])), x)
        winners = torch.empty_like(y, dtype=torch.uint8)
        launch(_pool, _grid(y), dense(x), y, winners, *_extent(y), *x.shape[2:], STRIDE=stride)
        ctx.save_for_backward(winners)
        ctx.shape = x.shape
        ctx.stride = stride
        return y

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        return _back(ctx, gradients[0], ctx.saved_tensors[0]), None


class _Blur(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, taps: torch.Tensor, stride: int) -> torch.Tensor:
        ctx.shape = x.shape
        ctx.stride = stride
        return blurred(x, taps, stride)

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        return _back(ctx, gradients[0], None), None, None


def _back(ctx: Any, gradient: torch.Tensor, winners: torch.Tensor | None) -> torch.Tensor:
    for_x = channels_last(ctx.shape, gradient)
    sizes = *_extent(for_x), *gradient.shape[2:]
    launch(_spread, _grid(for_x), dense(gradient), winners, for_x, *sizes, STRIDE=ctx.stride)
    return for_x


def channels_last(shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _extent(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its pixels, channels, height and width."""
    return tensor.numel() // tensor.shape[1], *tensor.shape[1:]


def _grid(tensor: torch.Tensor) -> tuple[int]:
    return (triton.cdiv(_extent(tensor)[0], PIXELS.value) * (tensor.shape[1] // CHANNELS.value),)


@triton.jit
def _place(channels: tl.tensor, height: tl.tensor, width: tl.tensor) -> tuple:
    """This program's pixels, each one's image, row and column, and its channels."""
    across = channels // CHANNELS
    pixel = tl.program_id(0) // across * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return pixel, pixel // (height * width), pixel // width % height, pixel % width, channel


@triton.jit(do_not_specialize=["pixels", "height", "width", "x_height", "x_width"])
def _pool(
    x: tl.tensor,
    y: tl.tensor,
    winners: tl.tensor,
    pixels: int,
    channels: int,
    height: int,
    width: int,
    x_height: int,
    x_width: int,
    STRIDE: tl.constexpr,
) -> None:
    """Of equal values the first wins, as in torch. A NaN is dropped: the batch norm before has already seen it."""
    pixel, image, row, column, channel = _place(channels, height, width)
    best = tl.full((PIXELS, CHANNELS), float("-inf"), tl.float32)
    winner = tl.full((PIXELS, CHANNELS), 4, tl.int32)
    for tap in tl.static_range(9):
        x_row = row * STRIDE + (tap // 3 - 1)
        x_column = column * STRIDE + (tap % 3 - 1)
        inside = (pixel < pixels) & (x_row >= 0) & (x_row < x_height) & (x_column >= 0) & (x_column < x_width)
        source = ((image * x_height + x_row) * x_width + x_column).to(tl.int64) * channels + channel
        value = tl.load(x + source, inside, float("-inf")).to(tl.float32)
        winner = tl.where(value > best, tap, winner)
        best = tl.maximum(value, best)
    target = pixel.to(tl.int64) * channels + channel
    tl.store(y + target, best, pixel < pixels)
    tl.store(winners + target, winner.to(tl.uint8), pixel < pixels)


@triton.jit(do_not_specialize=["pixels", "height", "width", "y_height", "y_width"])
def _spread(
    gradient: tl.tensor,
    winners: tl.tensor,
    for_x: tl.tensor,
    pixels: int,
    channels: int,
    height: int,
    width: int,
    y_height: int,
    y_width: int,
    STRIDE: tl.constexpr,
) -> None:
    """Each input pixel gathers from the windows over it: from those that it won, or else by the blur's weights."""
    pixel, image, row, column, channel = _place(channels, height, width)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for up in tl.static_range((2 + STRIDE) // STRIDE):
        for left in tl.static_range((2 + STRIDE) // STRIDE):
            y_row = (row + 1) // STRIDE - up
            y_column = (column + 1) // STRIDE - left
            tap_row = row + 1 - y_row * STRIDE
            tap_column = column + 1 - y_column * STRIDE
            inside = (pixel < pixels) & (tap_row < 3) & (tap_column < 3)
            inside &= (y_row >= 0) & (y_row < y_height) & (y_column >= 0) & (y_column < y_width)
            source = ((image * y_height + y_row) * y_width + y_column).to(tl.int64) * channels + channel
            slope = tl.load(gradient + source, inside, 0.0).to(tl.float32)
            tap = 3 * tap_row + tap_column
            if winners is not None:
                total += tl.where(tl.load(winners + source, inside, 0).to(tl.int32) == tap, slope, 0.0)
            else:
                total += slope * (tl.where(tap_row == 1, 0.5, 0.25) * tl.where(tap_column == 1, 0.5, 0.25))
    tl.store(for_x + pixel.to(tl.int64) * channels + channel, total, pixel < pixels)
