"""Cutting many crops out of stored images in one call, whatever their encoding.

`render_crops` resizes them too. For the GPU renderer, `copy_regions` only gathers the bytes that they cover.
Raw pixels and blocks are both grids of units that have a fixed size, so a region is found without decoding.
"""

import math
from typing import Any

import numpy as np
from numba import intp

from fastimagenet.data.pixels.blocks import BLOCK_BYTES, SIDE, unpack_region
from fastimagenet.data.pixels.jit import kernel
from fastimagenet.data.pixels.jpeg import SLACK_BYTES, decode_region
from fastimagenet.data.pixels.resize import Taps, filter_radius, is_down_first, place_taps, resample, resample_bicubic

# The side in pixels and the bytes of a unit. A JPEG has none.
Layout = tuple[int, int]
JPEG = (0, 0)
RAW = (1, 3)
BLOCKS = (SIDE, BLOCK_BYTES)
LAYOUTS = {"jpeg": JPEG, "raw": RAW, "blocks": BLOCKS}

# A window of a stored image, in its pixels. The filter reads beyond the window's edge unless it is `confined`:
# cropping and then resizing confines it, resizing and then cropping does not.
CROP = np.dtype(
    [(name, "f8") for name in ("top", "left", "height", "width")]
    + [(name, "?") for name in ("flip", "confined", "bicubic")],
    align=True,
)
# Columns of the table of regions, in whole pixels of the stored image.
TOP, LEFT, HEIGHT, WIDTH = range(4)
# How a crop is resized: bilinear, or bicubic with one pass or the other first.
BILINEAR, ACROSS_FIRST, DOWN_FIRST = range(3)
_NO_AFFINE = np.empty((2, 0), np.float32)
_NO_FLOATS = np.empty((0, 0, 0), np.float32)


def render_crops(
    data: np.ndarray, records: np.ndarray, layout: Layout, crops: np.ndarray, affine: np.ndarray | None, out: np.ndarray
) -> int:
    """Write crop `i` of the image that `records[i]` locates in `data` to `out[i]`, as rows of RGB values.

    They are bytes, or floats if `affine` gives a shift and a scale for each value of a row.
    Returns -1, or the first `i` whose image does not decode.
    """
    if not out.flags.c_contiguous:
        raise ValueError("The crops' array must be contiguous.")
    if affine is None:
        return crops_kernel(data, records, layout, crops, out, _NO_AFFINE, _NO_FLOATS)
    return crops_kernel(data, records, layout, crops, np.empty((1, *out.shape[1:]), np.uint8), affine, out)


@kernel
def crops_kernel(
    data: np.ndarray,
    records: np.ndarray,
    layout: Layout,
    crops: np.ndarray,
    levels: np.ndarray,
    affine: np.ndarray,
    floats: np.ndarray,
) -> int:
    """Fill `levels`, or else `floats` by way of `levels[0]`.

    It is one function with one set of types, since numba compiles all that it calls again for each caller.
    """
    out_height = levels.shape[1]
    out_width = levels.shape[2] // 3
    for i in range(len(records)):
        record = records[i]
        crop = crops[i]
        out = levels[0 if len(floats) else i]
        if not is_within(record, layout, len(data)):
            return i
        height = intp(record["height"])
        width = intp(record["width"])
        content = _bytes_of(data, record, layout)
        rows, columns = _crop_taps(crop, height, width, out_height, out_width)
        if layout == RAW:
            pixels = content.reshape(height, 3 * width)
            top = 0
            left = 0
        elif layout == BLOCKS:
            pixels = unpack_region(content, width, rows.start, rows.stop, columns.start, columns.stop)
            top = rows.start // SIDE * SIDE
            left = columns.start // SIDE * SIDE
        else:
            pixels, left = decode_region(content, height, width, rows.start, rows.stop, columns.start, columns.stop)
            top = rows.start
        if left < 0:
            return i
        if crop["bicubic"]:
            down_first = is_down_first(crop, height, width, out_height, out_width)
            resample_bicubic(pixels, top, left, rows, columns, down_first, out)
        else:
            resample(pixels, top, left, rows, columns, out)
        if len(floats):
            _normalise(out, affine[0], affine[1], floats[i])  # while the crop is still in the cache
    return -1


@kernel
def _normalise(pixels: np.ndarray, shift: np.ndarray, scale: np.ndarray, out: np.ndarray) -> None:
    for y in range(len(pixels)):
        for x in range(pixels.shape[1]):
            out[y, x] = shift[x] + np.float32(pixels[y, x]) * scale[x]


@kernel
def _crop_taps(crop: np.void, height: int, width: int, out_height: int, out_width: int) -> tuple[Taps, Taps]:
    top = 0
    bottom = height
    left = 0
    right = width
    if crop["confined"]:
        top = int(crop["top"])
        bottom = int(crop["top"] + crop["height"])
        left = int(crop["left"])
        right = int(crop["left"] + crop["width"])
    unflipped: Any = np.bool_(False)  # a plain False would compile another copy of the function
    flip = bool(crop["flip"])
    bicubic = bool(crop["bicubic"])
    rows = place_taps(crop["top"], crop["height"], top, bottom, out_height, unflipped, bicubic)
    return rows, place_taps(crop["left"], crop["width"], left, right, out_width, flip, bicubic)


@kernel
def find_regions(records: np.ndarray, crops: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the pixels of each image that its crop's filter reads."""
    regions = np.empty((len(crops), 4), np.int64)
    for i in range(len(crops)):
        crop = crops[i]
        record = records[i]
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
            units[i, extent] = _units_along(regions[i, start] + regions[i, extent], side) - units[i, start]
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
        height = intp(records[i]["height"])
        width = intp(records[i]["width"])
        content = _bytes_of(data, records[i], layout)
        top, left, rows, columns = units[i]
        if layout == JPEG:
            pixels, first = decode_region(content, height, width, top, top + rows, left, left + columns)
            if first < 0:
                return i
            _copy(pixels, 3 * (left - first), 3 * columns, out[starts[i] :])
        else:
            side, unit_bytes = layout
            grid = content.reshape(_units_along(height, side), -1)
            _copy(grid[top : top + rows], unit_bytes * left, unit_bytes * columns, out[starts[i] :])
    return -1


@kernel
def _copy(source: np.ndarray, begin: int, count: int, out: np.ndarray) -> None:
    for row in range(len(source)):
        for x in range(np.uintp(count)):
            out[np.uintp(row * count) + x] = source[row, np.uintp(begin) + x]


@kernel
def _units_along(pixels: int, side: int) -> int:
    return (intp(pixels) + side - 1) // side


@kernel
def is_within(record: np.void, layout: Layout, data_bytes: int) -> bool:
    """Whether an index record describes an image that lies within the data. Kernels read no other."""
    offset = intp(record["offset"])
    length = intp(record["length"])
    side, unit_bytes = layout
    if not (0 <= offset <= data_bytes - length and record["height"] and record["width"]):
        return False
    if layout == JPEG:
        return max(record["height"], record["width"]) < 1 << 16
    # Dividing, since the product of two damaged sides can wrap round to the right length.
    rows, rest = divmod(length, _units_along(record["width"], side) * unit_bytes)
    return rest == 0 and rows == _units_along(record["height"], side)


@kernel
def first_outside(records: np.ndarray, layout: Layout, data_bytes: int) -> int:
    """Return the position of the first record that fails `is_within`, or -1."""
    for i in range(len(records)):
        if not is_within(records[i], layout, data_bytes):
            return i
    return -1


@kernel
def _bytes_of(data: np.ndarray, record: np.void, layout: Layout) -> np.ndarray:
    return data[intp(record["offset"]) :][: intp(record["length"]) + (SLACK_BYTES if layout == JPEG else 0)]
