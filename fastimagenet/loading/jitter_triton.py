"""`jitter.blend_with_torch` as one Triton kernel, with a program for each image."""

import torch
import triton
import triton.language as tl

BLOCK = 2048  # pixels that a program takes at once


def blend_with_kernel(pixels: torch.Tensor, blends: torch.Tensor) -> None:
    count, height, width, _ = pixels.shape
    jitter_kernel[(count,)](pixels, blends, height * width, BLOCK, num_warps=8)


@triton.jit
def _blend(values: tl.tensor, weight: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values * weight + other, 0.0), 255.0)


@triton.jit
def _jittered(reds: tl.tensor, wanted: tl.tensor, blends: tl.tensor, mean: tl.tensor) -> tuple:
    """Return the pixels' new colours, and their grey just before the contrast changes, which `mean` does not affect."""
    red = tl.load(reds, wanted, 0).to(tl.float32)
    green = tl.load(reds + 1, wanted, 0).to(tl.float32)
    blue = tl.load(reds + 2, wanted, 0).to(tl.float32)
    before_contrast = tl.zeros_like(red)
    for row in tl.static_range(3):
        of_image, of_mean = tl.load(blends + 3 * row), tl.load(blends + 3 * row + 1)
        grey = 0.2989 * red + 0.587 * green + 0.114 * blue
        before_contrast = tl.where(of_mean != 0, grey, before_contrast)
        other = of_mean * mean + tl.load(blends + 3 * row + 2) * grey
        red, green, blue = _blend(red, of_image, other), _blend(green, of_image, other), _blend(blue, of_image, other)
    return red, green, blue, before_contrast


@triton.jit(do_not_specialize=["area"])
def jitter_kernel(pixels: tl.tensor, blends: tl.tensor, area: int, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64)
    image, own = pixels + 3 * index * area, blends + 9 * index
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
