"""`gpu_renderer.resize_windows` as one Triton kernel, from the stored bytes to the normalised batch."""

import torch
import triton
import triton.language as tl

from fastimagenet.data.pixels.crops import BILINEAR, BLOCKS, DOWN_FIRST, Layout
from fastimagenet.data.pixels.resize import EDGE_SLACK

PIXELS = 256  # of the output, for each program
_BILINEAR, _DOWN_FIRST, _EDGE_SLACK = map(tl.constexpr, (BILINEAR, DOWN_FIRST, EDGE_SLACK))


def resize_windows(
    stored: torch.Tensor, layout: Layout, table: torch.Tensor, affine: torch.Tensor | None, out: torch.Tensor
) -> None:
    count, height, width, _ = out.shape
    grid = count, triton.cdiv(height * width, PIXELS)
    resize_kernel[grid](stored, len(stored), table, affine, out, height, width, layout == BLOCKS, PIXELS)


@triton.jit
def _axis(entry: tl.tensor, index: tl.tensor, REACH: tl.constexpr) -> tuple:
    low = tl.load(entry).to(tl.float32)
    high = tl.load(entry + 1).to(tl.float32)
    step = tl.load(entry + 3)
    # In fp64 as far as the centre, which decides whether a pixel at the very edge is black.
    exact = tl.load(entry + 2) + (index.to(tl.float64) + 0.5) * step
    radius = REACH * tl.maximum(tl.abs(step).to(tl.float32), 1.0)
    first = tl.floor(exact - radius + 0.5)
    # Counted from the first tap, it is exact enough in fp32 for an image of any size.
    centre = (exact - first).to(tl.float32)
    high = tl.where((exact + _EDGE_SLACK >= low) & (exact - _EDGE_SLACK <= high), high, low)
    return first.to(tl.int32), low.to(tl.int32), high.to(tl.int32), centre, radius


@triton.jit
def _weight(tap: int, source: tl.tensor, low: int, high: tl.tensor, centre: tl.tensor, radius: float) -> tl.tensor:
    return tl.where((source >= low) & (source < high), tl.maximum(radius - tl.abs(tap + 0.5 - centre), 0.0), 0.0)


@triton.jit
def _cubic(tap: int, source: tl.tensor, low: int, high: tl.tensor, centre: tl.tensor, unit: float) -> tl.tensor:
    x = tl.minimum(tl.abs(tap + 0.5 - centre) * unit, 2.0)
    weight = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2) * (x - 2))
    return tl.where((source >= low) & (source < high), weight, 0.0)


@triton.jit
def _from_raw(first: tl.tensor, room: int, stride: int, row: tl.tensor, column: tl.tensor, wanted: tl.tensor) -> tuple:
    at = row * stride + 3 * column
    wanted &= (at >= 0) & (at <= room - 3)
    return tl.load(first + at, wanted, 0), tl.load(first + at + 1, wanted, 0), tl.load(first + at + 2, wanted, 0)


@triton.jit
def _from_blocks(
    first: tl.tensor, room: int, stride: int, row: tl.tensor, column: tl.tensor, wanted: tl.tensor
) -> tuple:
    """A block is 11 words, and a pixel needs 4 of them. docs/reference/formats.md gives the bits."""
    at = (row >> 3) * (stride >> 2) + (column >> 3) * 11
    wanted &= (at >= 0) & (at <= (room >> 2) - 11)
    block = first.to(tl.pointer_type(tl.int32)) + at
    y = row & 7
    x = column & 7
    ends = tl.load(block, wanted, 0)
    more = tl.load(block + 1, wanted, 0)
    shade = (tl.load(block + 2, wanted, 0) >> ((y >> 1) * 8 + (x & 6))) & 3
    level = (tl.load(block + 3 + y, wanted, 0) >> (4 * x)) & 15
    return (
        _channel(ends & 255, (ends >> 24) & 255, (more << 11) >> 27, level, shade),
        _channel((ends >> 8) & 255, more & 255, (more << 6) >> 27, level, shade),
        _channel((ends >> 16) & 255, (more >> 8) & 255, (more << 1) >> 27, level, shade),
    )


@triton.jit
def _channel(low: tl.tensor, high: tl.tensor, tint: tl.tensor, level: tl.tensor, shade: tl.tensor) -> tl.tensor:
    total = low * (15 - level) + high * level + (4 * shade - 6) * tint * tl.abs(tint) + 7
    return tl.minimum((tl.maximum(total, 0) * 4370) >> 16, 255)  # divided by 15


@triton.jit
def _read(
    first: tl.tensor,
    room: int,
    stride: int,
    row: tl.tensor,
    column: tl.tensor,
    wanted: tl.tensor,
    IN_BLOCKS: tl.constexpr,
) -> tuple:
    if IN_BLOCKS:
        red, green, blue = _from_blocks(first, room, stride, row, column, wanted)
    else:
        red, green, blue = _from_raw(first, room, stride, row, column, wanted)
    return red.to(tl.float32), green.to(tl.float32), blue.to(tl.float32)


@triton.jit
def _levels(reds: tl.tensor, greens: tl.tensor, blues: tl.tensor, weights: tl.tensor) -> tuple:
    """Weighted sums as whole grey levels."""
    share = 1 / tl.maximum(weights, 1e-9)
    return _level(reds * share), _level(greens * share), _level(blues * share)


@triton.jit
def _level(value: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.floor(value + 0.5), 0.0), 255.0)


@triton.jit
def _bilinear(
    start: tl.tensor,
    room: int,
    stride: int,
    entry: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    inside: tl.tensor,
    IN_BLOCKS: tl.constexpr,
) -> tuple:
    first_row, top, bottom, row_centre, row_radius = _axis(entry + 2, y, 1)
    first_column, left, right, column_centre, column_radius = _axis(entry + 6, x, 1)
    weights = tl.zeros(y.shape, tl.float32)
    reds = weights
    greens = weights
    blues = weights
    down = 0
    while down < 2 * row_radius:
        row = first_row + down
        row_weight = _weight(down, row, top, bottom, row_centre, row_radius)
        across = 0
        while across < 2 * column_radius:
            column = first_column + across
            weight = row_weight * _weight(across, column, left, right, column_centre, column_radius)
            red, green, blue = _read(start, room, stride, row, column, inside & (weight > 0), IN_BLOCKS)
            reds += weight * red
            greens += weight * green
            blues += weight * blue
            weights += weight
            across += 1
        down += 1
    return _levels(reds, greens, blues, weights)


@triton.jit
def _bicubic(
    start: tl.tensor,
    room: int,
    stride: int,
    entry: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    inside: tl.tensor,
    down_first: tl.tensor,
    IN_BLOCKS: tl.constexpr,
) -> tuple:
    """The inner loop is Pillow's first pass, which ends in bytes, and the outer loop is its second."""
    swap = 4 * down_first.to(tl.int32)
    first_line, low_line, high_line, line_centre, line_radius = _axis(entry + 2 + swap, tl.where(down_first, x, y), 2)
    first, low, high, centre, radius = _axis(entry + 6 - swap, tl.where(down_first, y, x), 2)
    line_unit = 2 / line_radius
    unit = 2 / radius
    zeros = tl.zeros(y.shape, tl.float32)
    reds = zeros
    greens = zeros
    blues = zeros
    weights = zeros
    outer = 0
    while outer < 2 * line_radius:
        line = first_line + outer
        line_weight = _cubic(outer, line, low_line, high_line, line_centre, line_unit)
        line_reds = zeros
        line_greens = zeros
        line_blues = zeros
        line_weights = zeros
        inner = 0
        while inner < 2 * radius:
            along = first + inner
            weight = _cubic(inner, along, low, high, centre, unit)
            row = tl.where(down_first, along, line)
            column = tl.where(down_first, line, along)
            wanted = inside & (line_weight != 0) & (weight != 0)
            red, green, blue = _read(start, room, stride, row, column, wanted, IN_BLOCKS)
            line_reds += weight * red
            line_greens += weight * green
            line_blues += weight * blue
            line_weights += weight
            inner += 1
        line_reds, line_greens, line_blues = _levels(line_reds, line_greens, line_blues, line_weights)
        reds += line_weight * line_reds
        greens += line_weight * line_greens
        blues += line_weight * line_blues
        weights += line_weight
        outer += 1
    return _levels(reds, greens, blues, weights)


@triton.jit
def _store(out: tl.tensor, affine: tl.tensor, channel: int, level: tl.tensor, inside: tl.tensor) -> None:
    if affine is None:
        tl.store(out + channel, level.to(tl.int32).to(tl.uint8), inside)
    else:
        tl.store(out + channel, tl.load(affine + channel) + level * tl.load(affine + 3 + channel), inside)


@triton.jit(do_not_specialize=["stored_bytes", "height", "width"])
def resize_kernel(
    stored: tl.tensor,
    stored_bytes: tl.int64,
    table: tl.tensor,
    affine: tl.tensor,
    out: tl.tensor,
    height: int,
    width: int,
    IN_BLOCKS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * PIXELS + tl.arange(0, PIXELS)
    inside = place < height * width
    entry = table + 11 * image
    # Only the start needs 64 bits. Whatever the table holds, nothing outside `stored` is read.
    start = tl.maximum(tl.load(entry).to(tl.int64), 0)
    stride = tl.load(entry + 1).to(tl.int32)
    if IN_BLOCKS:
        start = (start >> 2) << 2
    room = tl.minimum(tl.maximum(stored_bytes - start, 0), 2**31 - 1).to(tl.int32)
    y = place // width
    x = place % width
    method = tl.load(entry + 10)
    # A program works on one crop, so all its threads take the same branch.
    if method == _BILINEAR:
        reds, greens, blues = _bilinear(stored + start, room, stride, entry, y, x, inside, IN_BLOCKS)
    else:
        reds, greens, blues = _bicubic(
            stored + start, room, stride, entry, y, x, inside, method == _DOWN_FIRST, IN_BLOCKS
        )
    pixel = out + 3 * (image * height * width + place)
    _store(pixel, affine, 0, reds, inside)
    _store(pixel, affine, 1, greens, inside)
    _store(pixel, affine, 2, blues, inside)
