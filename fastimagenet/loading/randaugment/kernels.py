"""`operations.augment_in_groups` in Triton, with two kernels for each of an image's operations, whichever it drew.

The first makes each image's look-up tables. The second moves its pixels, looks them up and blends them. The arithmetic
is in torchvision's order, since results are truncated and a later operation can magnify one grey level.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from fastimagenet.loading.plans import Augmentation
from fastimagenet.loading.randaugment.operations import Kind
from fastimagenet.loading.randaugment.tables import tabulate
from fastimagenet.loading.transfer import Transfer

BLOCK = 1024  # pixels that a program counts at once, and bytes that a program transforms

CONTRAST = tl.constexpr(Kind.CONTRAST.value)
AUTOCONTRAST = tl.constexpr(Kind.AUTOCONTRAST.value)
EQUALIZE = tl.constexpr(Kind.EQUALIZE.value)
SATURATION = tl.constexpr(Kind.SATURATION.value)
SHARPNESS = tl.constexpr(Kind.SHARPNESS.value)


def augment_with_kernels(pixels: torch.Tensor, augmentation: Augmentation, transfer: Transfer) -> torch.Tensor:
    count, height, width, _ = pixels.shape
    kinds, weights, sources, levels = tabulate(augmentation.magnitude, height, width, transfer)
    rounds = transfer.upload(torch.from_numpy(augmentation.choices.T.astype(np.int32, order="C")))
    lookups = transfer.device_buffer((count, 3, 256), torch.uint8)
    pixels, out = pixels.contiguous(), transfer.device_buffer(pixels.shape, torch.uint8)
    for choices in rounds:
        lookup_kernel[count, 3](pixels, choices, kinds, weights, levels, lookups, height * width, BLOCK)
        transform_kernel[count, triton.cdiv(3 * height * width, BLOCK)](
            pixels, choices, kinds, weights, sources, lookups, out, height, width, BLOCK
        )
        pixels, out = out, pixels
    return pixels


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
    index, channel = tl.program_id(0).to(tl.int64), tl.program_id(1)
    image, choice = pixels + 3 * index * area, tl.load(choices + index)
    kind, level = tl.load(kinds + choice), tl.arange(0, 256)
    lookup = tl.load(levels + 256 * choice + level).to(tl.float32)
    if kind == CONTRAST:
        lookup = _blend(lookup, _mean_grey(image, area, BLOCK), weights + 2 * choice)
    if (kind == AUTOCONTRAST) | (kind == EQUALIZE):
        counts = _histogram(image + channel, area, BLOCK)
        darkest, lightest = tl.min(tl.where(counts > 0, level, 255)), tl.max(tl.where(counts > 0, level, 0))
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
    index, area = tl.program_id(0).to(tl.int64), height * width
    image, choice = pixels + 3 * index * area, tl.load(choices + index)
    kind, byte = tl.load(kinds + choice), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place, channel, inside = byte // 3, byte % 3, byte < 3 * area
    source = tl.load(sources + choice * area + place, inside, -1)
    level = tl.load(image + 3 * source + channel, source >= 0, 0).to(tl.int32)
    value = tl.load(lookups + 256 * (3 * index + channel) + level).to(tl.float32)
    if kind == SATURATION:
        value = _blend(value, _grey(image + 3 * place, inside), weights + 2 * choice)
    if kind == SHARPNESS:
        row, column = place // width, place % width
        interior = (row > 0) & (row < height - 1) & (column > 0) & (column < width - 1)
        blurring = tl.where(interior, _blurred(image + byte, width, interior) - value, 0.0)
        value = tl.fma(blurring, tl.load(weights + 2 * choice + 1), value)
    tl.store(out + 3 * index * area + byte, _to_bytes(value), inside)
