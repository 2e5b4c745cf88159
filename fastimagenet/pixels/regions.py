"""The part of each image that its crop reads, for renderers that resize somewhere else."""

import math

import numpy as np
from numba import intp

from fastimagenet.pixels.bicubic import is_down_first
from fastimagenet.pixels.jit import kernel
from fastimagenet.pixels.jpeg import decode_region
from fastimagenet.pixels.layouts import JPEG, Layout, bytes_of, is_within, units_along
from fastimagenet.pixels.taps import filter_radius

# Columns of the table of regions, in whole pixels of the stored image.
TOP, LEFT, HEIGHT, WIDTH = range(4)
# How a crop is resized: bilinear, or bicubic with one pass or the other first.
BILINEAR, ACROSS_FIRST, DOWN_FIRST = range(3)


@kernel
def find_regions(records: np.ndarray, crops: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    regions = np.empty((len(crops), 4), np.int64)
    for i in range(len(crops)):
        crop, record = crops[i], records[i]
        regions[i, TOP], regions[i, HEIGHT] = _reach(crop, crop["top"], crop["height"], shape[0], record["height"])
        regions[i, LEFT], regions[i, WIDTH] = _reach(crop, crop["left"], crop["width"], shape[1], record["width"])
    return regions


@kernel
def _reach(crop: np.void, origin: float, extent: float, count: int, side: int) -> tuple[int, int]:
    """At least one pixel, even if the crop misses the image."""
    radius = 0.0 if crop["confined"] else filter_radius(extent / count, crop["bicubic"])
    start = max(min(math.floor(origin - radius), intp(side) - 1), 0)
    return start, max(min(math.ceil(origin + extent + radius), intp(side)) - start, 1)


@kernel
def find_methods(records: np.ndarray, crops: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    methods = np.empty(len(crops), np.int64)
    for i in range(len(crops)):
        down_first = is_down_first(crops[i], intp(records[i]["height"]), intp(records[i]["width"]), *shape)
        methods[i] = (DOWN_FIRST if down_first else ACROSS_FIRST) if crops[i]["bicubic"] else BILINEAR
    return methods


@kernel
def covering_units(regions: np.ndarray, side: int) -> np.ndarray:
    """Return the same table in units of `side` pixels: for each region, the units that cover it."""
    units = np.empty_like(regions)
    for i in range(len(regions)):
        for start, extent in ((TOP, HEIGHT), (LEFT, WIDTH)):
            units[i, start] = regions[i, start] // side
            units[i, extent] = units_along(regions[i, start] + regions[i, extent], side) - units[i, start]
    return units


@kernel
def copy_regions(
    data: np.ndarray, records: np.ndarray, layout: Layout, units: np.ndarray, starts: np.ndarray, out: np.ndarray
) -> int:
    """Write the `units[i]` of image `i` to `out`, from `starts[i]` on. A JPEG's are decoded to raw pixels.

    Returns -1, or the first `i` that fails.
    """
    for i in range(len(records)):
        if not is_within(records[i], layout, len(data)):
            return i
        height, width = intp(records[i]["height"]), intp(records[i]["width"])
        content, (top, left, rows, columns) = bytes_of(data, records[i], layout), units[i]
        if layout == JPEG:
            pixels, first = decode_region(content, height, width, top, top + rows, left, left + columns)
            if first < 0:
                return i
            _copy(pixels, 3 * (left - first), 3 * columns, out[starts[i] :])
        else:
            side, unit_bytes = layout
            grid = content.reshape(units_along(height, side), -1)
            _copy(grid[top : top + rows], unit_bytes * left, unit_bytes * columns, out[starts[i] :])
    return -1


@kernel
def _copy(source: np.ndarray, begin: int, count: int, out: np.ndarray) -> None:
    for row in range(len(source)):
        for x in range(np.uintp(count)):
            out[np.uintp(row * count) + x] = source[row, np.uintp(begin) + x]
