"""Cutting many crops out of stored images in one call."""

from typing import Any

import numpy as np
from numba import intp

from fastimagenet.pixels.bicubic import is_down_first, resample_bicubic
from fastimagenet.pixels.blocks import SIDE
from fastimagenet.pixels.blocks.unpack import unpack_region
from fastimagenet.pixels.jit import kernel
from fastimagenet.pixels.jpeg import decode_region
from fastimagenet.pixels.layouts import BLOCKS, RAW, Layout, bytes_of, is_within
from fastimagenet.pixels.resample import resample
from fastimagenet.pixels.taps import Taps, place_taps

# A window of a stored image, in its pixels. The filter reads beyond the window's edge unless it is `confined`:
# cropping and then resizing confines it, resizing and then cropping does not.
CROP = np.dtype(
    [(name, "f8") for name in ("top", "left", "height", "width")]
    + [(name, "?") for name in ("flip", "confined", "bicubic")],
    align=True,
)
_NO_AFFINE, _NO_FLOATS = np.empty((2, 0), np.float32), np.empty((0, 0, 0), np.float32)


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
    out_height, out_width = levels.shape[1], levels.shape[2] // 3
    for i in range(len(records)):
        record, crop, out = records[i], crops[i], levels[0 if len(floats) else i]
        if not is_within(record, layout, len(data)):
            return i
        height, width, content = intp(record["height"]), intp(record["width"]), bytes_of(data, record, layout)
        rows, columns = crop_taps(crop, height, width, out_height, out_width)
        if layout == RAW:
            pixels, top, left = content.reshape(height, 3 * width), 0, 0
        elif layout == BLOCKS:
            pixels = unpack_region(content, width, rows.start, rows.stop, columns.start, columns.stop)
            top, left = rows.start // SIDE * SIDE, columns.start // SIDE * SIDE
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
def crop_taps(crop: np.void, height: int, width: int, out_height: int, out_width: int) -> tuple[Taps, Taps]:
    top, bottom, left, right = 0, height, 0, width
    if crop["confined"]:
        top, bottom = int(crop["top"]), int(crop["top"] + crop["height"])
        left, right = int(crop["left"]), int(crop["left"] + crop["width"])
    unflipped: Any = np.bool_(False)  # a plain False would compile another copy of the function
    flip, bicubic = bool(crop["flip"]), bool(crop["bicubic"])
    rows = place_taps(crop["top"], crop["height"], top, bottom, out_height, unflipped, bicubic)
    return rows, place_taps(crop["left"], crop["width"], left, right, out_width, flip, bicubic)
