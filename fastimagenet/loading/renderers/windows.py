"""Resizing and flipping a batch of crops of different sizes on the device, in plain torch.

This is the twin of the Triton kernel in windows_triton.py, which does the same in one pass.
"""

import numpy as np
import torch

from fastimagenet.loading.plans import Plan
from fastimagenet.pixels.regions import HEIGHT, LEFT, TOP, WIDTH


def window_table(plan: Plan, regions: np.ndarray, starts: np.ndarray, strides: np.ndarray) -> torch.Tensor:
    """One row a crop, for regions that begin at byte `starts` of a buffer and whose rows are `strides` bytes apart.

    The columns are the start and the stride; then, down and across, the region's length, the crop's origin in
    it and the source pixels to an output pixel. A flipped crop begins at its right edge and steps backwards.
    """
    crops, (height, width) = plan.crops, plan.shape
    down = (regions[:, HEIGHT], crops["top"] - regions[:, TOP], crops["height"] / height)
    origin = crops["left"] - regions[:, LEFT] + crops["flip"] * crops["width"]
    across = (regions[:, WIDTH], origin, np.where(crops["flip"], -1, 1) * crops["width"] / width)
    # float64 holds every byte offset exactly.
    return torch.from_numpy(np.stack([starts, strides, *down, *across], axis=1, dtype=np.float64))


def resize_windows(pixels: torch.Tensor, table: torch.Tensor, taps: tuple[int, int], out: torch.Tensor) -> None:
    """Fill `out`, N x H x W x 3 bytes, from the flat `pixels`. No pixel needs more than `taps`, down and across."""
    rows, row_weights = _taps(table[:, 2:5], out.shape[1], taps[0])
    columns, column_weights = _taps(table[:, 5:8], out.shape[2], taps[1])
    starts, strides = table[:, :2, None, None].long().unbind(1)
    row_bytes = starts + strides * rows
    column_bytes = (3 * columns[..., None] + torch.arange(3, device=out.device)).transpose(1, 2)
    total = torch.full(out.shape, 0.5, device=out.device)
    for down in range(taps[0]):
        for across in range(taps[1]):
            weight = row_weights[:, :, down, None, None] * column_weights[:, None, :, across, None]
            total.addcmul_(weight, pixels[row_bytes[:, :, down, None, None] + column_bytes[:, None, across]])
    out.copy_(total)


def _taps(axis: torch.Tensor, count: int, taps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The source pixels of each output pixel along one axis, and their weights: both N x `count` x `taps`."""
    length, origin, step = axis[:, :, None, None].unbind(1)
    radius = step.abs().clamp(min=1)
    centre = origin + (torch.arange(count, device=axis.device)[:, None] + 0.5) * step
    source = (centre - radius + 0.5).floor() + torch.arange(taps, device=axis.device)
    usable = (source >= 0) & (source < length) & (centre >= 0) & (centre <= length)
    weights = (radius - (source + 0.5 - centre).abs()).clamp(min=0) * usable
    return (source * usable).long(), (weights / weights.sum(2, keepdim=True).clamp(min=1e-9)).float()
