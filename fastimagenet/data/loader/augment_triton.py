"""Colour jitter and RandAugment as Triton kernels. augment.py has their references in plain torch.

RandAugment takes two. The first makes each image's look-up tables, and the second moves its pixels, looks them up and
blends them. Their arithmetic is in torchvision's order, since results are truncated and a later operation can magnify
one grey level.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from fastimagenet.data.loader.plans import OperationKind
from fastimagenet.data.loader.transfer import Transfer

JITTER_BLOCK = 2048  # pixels that a program takes at once
BLOCK = 1024  # pixels that a program counts at once, and bytes that a program transforms

CONTRAST = tl.constexpr(OperationKind.CONTRAST.value)
AUTOCONTRAST = tl.constexpr(OperationKind.AUTOCONTRAST.value)
EQUALIZE = tl.constexpr(OperationKind.EQUALIZE.value)
SATURATION = tl.constexpr(OperationKind.SATURATION.value)
SHARPNESS = tl.constexpr(OperationKind.SHARPNESS.value)


def jitter(pixels: torch.Tensor, blends: torch.Tensor) -> None:
    count, height, width, _ = pixels.shape
    jitter_kernel[(count,)](pixels, blends, height * width, JITTER_BLOCK, num_warps=8)


def randaugment(
    pixels: torch.Tensor, drawn: np.ndarray, tables: Sequence[torch.Tensor], transfer: Transfer
) -> torch.Tensor:
    """Apply each image's `drawn` operations, which are rows of the `tables` of `augment.tabulate`."""
    count, height, width, _ = pixels.shape
    kinds, weights, sources, levels = tables
    lookups = transfer.device_buffer((count, 3, 256), torch.uint8)
    out = transfer.device_buffer(pixels.shape, torch.uint8)
    for choices in transfer.upload(drawn.T.astype(np.int32, order="C")):
        lookup_kernel[count, 3](pixels, choices, kinds, weights, levels, lookups, height * width, BLOCK)
        transform_kernel[count, triton.cdiv(3 * height * width, BLOCK)](
            pixels, choices, kinds, weights, sources, lookups, out, height, width, BLOCK
        )
        pixels, out = out, pixels
    return pixels


@triton.jit
def _mix(values: tl.tensor, weight: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values * weight + other, 0.0), 255.0)


@triton.jit
def _jittered(reds: tl.tensor, wanted: tl.tensor, blends: tl.tensor, mean: tl.tensor) -> tuple:
    """Return the pixels' new colours, and their grey just before the contrast changes, which `mean` does not affect."""
    red = tl.load(reds, wanted, 0).to(tl.float32)
    green = tl.load(reds + 1, wanted, 0).to(tl.float32)
    blue = tl.load(reds + 2, wanted, 0).to(tl.float32)
    before_contrast = tl.zeros_like(red)
    for row in tl.static_range(3):
        of_image = tl.load(blends + 3 * row)
        of_mean = tl.load(blends + 3 * row + 1)
        grey = 0.2989 * red + 0.587 * green + 0.114 * blue
        before_contrast = tl.where(of_mean != 0, grey, before_contrast)
        other = of_mean * mean + tl.load(blends + 3 * row + 2) * grey
        red = _mix(red, of_image, other)
        green = _mix(green, of_image, other)
        blue = _mix(blue, of_image, other)
    return red, green, blue, before_contrast


@triton.jit(do_not_specialize=["area"])
def jitter_kernel(pixels: tl.tensor, blends: tl.tensor, area: int, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64)
    image = pixels + 3 * index * area
    own = blends + 9 * index
    totals = tl.zeros((BLOCK,), tl.float32)
    start = 0
    while start < area:
        place = start + tl.arange(0, BLOCK)
        # Places past the end are black, and stay so while the mean is 0.
        totals += _jittered(image + 3 * place, place < area, own, 0.0)[3]
        start += BLOCK
    mean = tl.sum(totals) / area
    start = 0
    while start < area:
        place = start + tl.arange(0, BLOCK)
        colours = _jittered(image + 3 * place, place < area, own, mean)
        for channel in tl.static_range(3):
            tl.store(image + 3 * place + channel, (colours[channel] + 0.5).to(tl.int32).to(tl.uint8), place < area)
        start += BLOCK


@triton.jit
def _grey(reds: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    red = tl.load(reds, wanted, 0).to(tl.float32)
    green = tl.load(reds + 1, wanted, 0).to(tl.float32)
    blue = tl.load(reds + 2, wanted, 0).to(tl.float32)
    return tl.floor(tl.fma(blue, 0.114, tl.fma(green, 0.587, red * 0.2989)))


@triton.jit
def _blend(values: tl.tensor, other: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.fma(other, tl.load(weights + 1), values * tl.load(weights))


@triton.jit
def _to_bytes(values: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values, 0.0), 255.0).to(tl.int32).to(tl.uint8)


@triton.jit
def _mean_grey(image: tl.tensor, area: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    totals = tl.zeros((BLOCK,), tl.int32)
    start = 0
    while start < area:
        place = start + tl.arange(0, BLOCK)
        totals += _grey(image + 3 * place, place < area).to(tl.int32)
        start += BLOCK
    return tl.div_rn(tl.sum(totals.to(tl.int64)).to(tl.float32), area.to(tl.float32))


@triton.jit
def _histogram(channel: tl.tensor, area: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((256,), tl.int32)
    start = 0
    while start < area:
        place = start + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(channel + 3 * place, place < area, 0).to(tl.int32), 256)
        start += BLOCK
    # Places past the end were counted as black.
    return counts - tl.where(tl.arange(0, 256) == 0, start - area, 0)


# No size, batch or offset into the choices is specialised on, so each kernel is compiled once.
@triton.jit(do_not_specialize=["choices", "area"])
def lookup_kernel(
    pixels: tl.tensor,
    choices: tl.tensor,
    kinds: tl.tensor,
    weights: tl.tensor,
    levels: tl.tensor,
    lookups: tl.tensor,
    area: int,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1)
    image = pixels + 3 * index * area
    choice = tl.load(choices + index)
    kind = tl.load(kinds + choice)
    level = tl.arange(0, 256)
    lookup = tl.load(levels + 256 * choice + level).to(tl.float32)
    if kind == CONTRAST:
        lookup = _blend(lookup, _mean_grey(image, area, BLOCK), weights + 2 * choice)
    if (kind == AUTOCONTRAST) | (kind == EQUALIZE):
        counts = _histogram(image + channel, area, BLOCK)
        darkest = tl.min(tl.where(counts > 0, level, 255))
        lightest = tl.max(tl.where(counts > 0, level, 0))
        spread = tl.maximum(lightest - darkest, 1).to(tl.float32) * (1 / 255)
        stretched = tl.div_rn((level - darkest).to(tl.float32), spread)
        lookup = tl.where((kind == AUTOCONTRAST) & (lightest > darkest), stretched, lookup)
        step = tl.sum(tl.where(level < lightest, counts, 0)) // 255
        equalized = (tl.cumsum(counts, 0) - counts + step // 2) // tl.maximum(step, 1)
        lookup = tl.where((kind == EQUALIZE) & (step > 0), equalized.to(tl.float32), lookup)
    tl.store(lookups + 256 * (3 * index + channel) + level, _to_bytes(lookup))


@triton.jit
def _blurred(centres: tl.tensor, width: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Return the rounded mean of 3 x 3 pixels, of which the centre counts five times."""
    total = 4 * tl.load(centres, wanted, 0).to(tl.int32)
    for down in tl.static_range(3):
        for across in tl.static_range(3):
            total += tl.load(centres + 3 * (width * (down - 1) + (across - 1)), wanted, 0).to(tl.int32)
    return ((total + 6) // 13).to(tl.float32)


@triton.jit(do_not_specialize=["choices", "height", "width"])
def transform_kernel(
    pixels: tl.tensor,
    choices: tl.tensor,
    kinds: tl.tensor,
    weights: tl.tensor,
    sources: tl.tensor,
    lookups: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    area = height * width
    image = pixels + 3 * index * area
    choice = tl.load(choices + index)
    kind = tl.load(kinds + choice)
    byte = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = byte // 3
    channel = byte % 3
    inside = byte < 3 * area
    source = tl.load(sources + choice * area + place, inside, -1)
    level = tl.load(image + 3 * source + channel, source >= 0, 0).to(tl.int32)
    value = tl.load(lookups + 256 * (3 * index + channel) + level).to(tl.float32)
    if kind == SATURATION:
        value = _blend(value, _grey(image + 3 * place, inside), weights + 2 * choice)
    if kind == SHARPNESS:
        row = place // width
        column = place % width
        interior = (row > 0) & (row < height - 1) & (column > 0) & (column < width - 1)
        blurring = tl.where(interior, _blurred(image + byte, width, interior) - value, 0.0)
        value = tl.fma(blurring, tl.load(weights + 2 * choice + 1), value)
    tl.store(out + 3 * index * area + byte, _to_bytes(value), inside)
