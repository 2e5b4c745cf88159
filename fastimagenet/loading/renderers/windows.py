"""Resizing, flipping and normalising a batch of crops of different sizes on the device, in plain torch.

This is the twin of the Triton kernel in windows_triton.py, which does the same in one pass.
"""

import math
from functools import partial
from itertools import product

import numpy as np
import torch

from fastimagenet.loading.plans import Plan
from fastimagenet.pixels.blocks import BLOCK_BYTES, LEVELS_AT, SHADES_AT, SIDE, TINT_AT, TINT_BITS, TOP_LEVEL
from fastimagenet.pixels.layouts import BLOCKS, Layout
from fastimagenet.pixels.regions import BILINEAR, DOWN_FIRST, HEIGHT, LEFT, TOP, WIDTH, find_methods
from fastimagenet.pixels.taps import EDGE_SLACK


def window_table(plan: Plan, regions: np.ndarray, starts: np.ndarray, strides: np.ndarray, side: int) -> torch.Tensor:
    """Return a row for each crop, whose region is covered by units of `side` pixels.

    The first of those units is at byte `starts` of a buffer, and their rows are `strides` bytes apart. The columns are
    the start and the stride; then, down and across, where the region begins and ends, the crop's origin, and the source
    pixels to an output pixel; and last the method of resizing. Positions count from the first unit. A flipped crop
    steps backwards from its right edge.
    """
    crops, (height, width) = plan.crops, plan.shape
    top, left = regions[:, TOP] % side, regions[:, LEFT] % side
    down = (top, top + regions[:, HEIGHT], crops["top"] - (regions[:, TOP] - top), crops["height"] / height)
    origin = crops["left"] - (regions[:, LEFT] - left) + crops["flip"] * crops["width"]
    across = (left, left + regions[:, WIDTH], origin, np.where(crops["flip"], -1, 1) * crops["width"] / width)
    methods = find_methods(plan.records, crops, plan.shape)
    # float64 holds every byte offset exactly.
    return torch.from_numpy(np.stack([starts, strides, *down, *across, methods], axis=1, dtype=np.float64))


def most_taps(plan: Plan) -> tuple[int, int]:
    """Return the most source pixels that an output pixel needs, down and across."""
    crops, (height, width) = plan.crops, plan.shape
    support = np.where(crops["bicubic"], 4, 2)
    down, across = (support * np.maximum(scale, 1) for scale in (crops["height"] / height, crops["width"] / width))
    return math.ceil(down.max()), math.ceil(across.max())


def resize_windows(
    stored: torch.Tensor,
    layout: Layout,
    table: torch.Tensor,
    taps: tuple[int, int],
    affine: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """Fill `out`, N x H x W x 3, from the flat bytes `stored`. No pixel needs more than `taps`, down and across.

    `affine` holds a shift and then a scale for each channel. Without it, `out` gets bytes.
    """
    levels, unpack = torch.empty(out.shape, device=out.device), _from_blocks if layout == BLOCKS else _from_raw
    methods = table.cpu()[:, 10]
    for method in methods.unique().tolist():
        (chosen,) = torch.where(methods == method)
        own, bicubic = table[chosen], method != BILINEAR
        rows = [each[:, :, None, None] for each in _taps(own[:, 2:6], out.shape[1], taps[0], bicubic)]
        columns = [each[:, None, :, None] for each in _taps(own[:, 6:10], out.shape[2], taps[1], bicubic)]
        down, across = ([*zip(places.unbind(4), weights.unbind(4), strict=True)] for places, weights in (rows, columns))
        starts, strides = own[:, :2, None, None, None].long().unbind(1)
        read = partial(unpack, stored, starts, strides)
        total = levels.new_full((len(own), *out.shape[1:]), 0.5)
        if method == BILINEAR:
            for (row, row_weight), (column, column_weight) in product(down, across):
                total.addcmul_(row_weight * column_weight, read(row, column))
        else:
            first, second = (down, across) if method == DOWN_FIRST else (across, down)
            for outer, outer_weight in second:
                line = torch.full_like(total, 0.5)
                for inner, weight in first:
                    line.addcmul_(weight, read(inner, outer) if method == DOWN_FIRST else read(outer, inner))
                total.addcmul_(outer_weight, line.floor_().clamp_(0, 255))  # Pillow keeps bytes between its passes
        levels[chosen] = total.floor_().clamp_(0, 255)
    out.copy_(levels if affine is None else torch.addcmul(affine[0], levels, affine[1]))


def _taps(axis: torch.Tensor, count: int, taps: int, bicubic: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The source pixels of each output pixel along one axis, and their weights: both N x `count` x `taps`."""
    low, high, origin, step = axis[:, :, None, None].unbind(1)
    spread = step.abs().clamp(min=1)
    centre = origin + (torch.arange(count, device=axis.device)[:, None] + 0.5) * step
    source = (centre - (1 + bicubic) * spread + 0.5).floor() + torch.arange(taps, device=axis.device)
    usable = (source >= low) & (source < high) & (centre + EDGE_SLACK >= low) & (centre - EDGE_SLACK <= high)
    distance = (source + 0.5 - centre).abs()
    weights = (_cubic(distance / spread) if bicubic else (spread - distance).clamp(min=0)) * usable
    return (source * usable).long(), (weights / weights.sum(2, keepdim=True).clamp(min=1e-9)).float()


def _cubic(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2).clamp(max=0) ** 2)


def _bytes_at(stored: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return stored[places.clamp(0, len(stored) - 1)].int()


def _from_raw(
    stored: torch.Tensor, starts: torch.Tensor, strides: torch.Tensor, row: torch.Tensor, column: torch.Tensor
) -> torch.Tensor:
    return _bytes_at(stored, starts + strides * row + (3 * column + torch.arange(3, device=stored.device)))


def _from_blocks(
    stored: torch.Tensor, starts: torch.Tensor, strides: torch.Tensor, row: torch.Tensor, column: torch.Tensor
) -> torch.Tensor:
    block = starts + strides * (row // SIDE) + BLOCK_BYTES * (column // SIDE)
    y, x, channel = row % SIDE, column % SIDE, torch.arange(3, device=stored.device)
    low, high = _bytes_at(stored, block + channel), _bytes_at(stored, block + 3 + channel)
    level = _bytes_at(stored, block + LEVELS_AT + 4 * y + x // 2) >> x % 2 * 4 & 15
    shade = _bytes_at(stored, block + SHADES_AT + y // 2) >> x // 2 * 2 & 3
    tints = _bytes_at(stored, block + TINT_AT) | _bytes_at(stored, block + TINT_AT + 1) << 8
    tint = ((tints >> TINT_BITS * channel & 31) ^ 16) - 16
    total = low * (TOP_LEVEL - level) + high * level + (4 * shade - 6) * tint * tint.abs()
    return ((total + 7) // TOP_LEVEL).clamp(0, 255)
