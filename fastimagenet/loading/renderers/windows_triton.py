"""`windows.resize_windows` as one Triton kernel."""

import torch
import triton
import triton.language as tl

BLOCK = 256  # output pixels a program


def resize_windows(pixels: torch.Tensor, table: torch.Tensor, taps: tuple[int, int], out: torch.Tensor) -> None:
    """Each crop takes only its own number of taps, so `taps` is not needed."""
    count, height, width, _ = out.shape
    resize_kernel[count, triton.cdiv(height * width, BLOCK)](pixels, table, out, height, width, BLOCK)


@triton.jit
def _axis(entry: tl.tensor, index: tl.tensor) -> tuple:
    length, step = tl.load(entry).to(tl.float32), tl.load(entry + 2)
    # In fp64 as far as the centre, which decides whether a pixel at the very edge is black.
    centre = (tl.load(entry + 1) + (index.to(tl.float64) + 0.5) * step).to(tl.float32)
    radius = tl.maximum(tl.abs(step).to(tl.float32), 1.0)
    return length, centre, radius, tl.floor(centre - radius + 0.5)


@triton.jit
def _weight(source: tl.tensor, length: tl.tensor, centre: tl.tensor, radius: tl.tensor) -> tl.tensor:
    usable = (source >= 0) & (source < length) & (centre >= 0) & (centre <= length)
    return tl.where(usable, tl.maximum(radius - tl.abs(source + 0.5 - centre), 0.0), 0.0)


@triton.jit(do_not_specialize=["height", "width"])
def resize_kernel(
    pixels: tl.tensor, table: tl.tensor, out: tl.tensor, height: int, width: int, BLOCK: tl.constexpr
) -> None:
    image = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = place < height * width
    entry = table + 8 * image
    start, stride = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64)
    rows, row_centre, row_radius, first_row = _axis(entry + 2, place // width)
    columns, column_centre, column_radius, first_column = _axis(entry + 5, place % width)

    channel = tl.arange(0, 4)[None, :]  # Triton's sizes are powers of two
    total = tl.zeros((BLOCK, 4), tl.float32)
    weights = tl.zeros((BLOCK,), tl.float32)
    down = 0
    while down < 2 * row_radius:
        row = first_row + down
        row_weight = _weight(row, rows, row_centre, row_radius)
        across = 0
        while across < 2 * column_radius:
            column = first_column + across
            weight = row_weight * _weight(column, columns, column_centre, column_radius)
            byte = start + row.to(tl.int64) * stride + 3 * column.to(tl.int64)
            wanted = (inside & (weight > 0))[:, None] & (channel < 3)
            total += weight[:, None] * tl.load(pixels + byte[:, None] + channel, wanted, 0).to(tl.float32)
            weights += weight
            across += 1
        down += 1
    result = (total / tl.maximum(weights, 1e-9)[:, None] + 0.5).to(tl.int32).to(tl.uint8)
    tl.store(out + 3 * (image * height * width + place)[:, None] + channel, result, inside[:, None] & (channel < 3))
