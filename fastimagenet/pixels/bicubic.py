"""Antialiased bicubic resizing, in Pillow's two passes. Each is rounded and clipped to bytes, so their order shows.

SIMD lanes can blend rows but not neighbours in a row, so the pass across works on bands that are turned on their side.
"""

import numpy as np

from fastimagenet.pixels.floats import RUN, TILE, add_weighted, halves, store_bytes, transpose_tile
from fastimagenet.pixels.jit import PILLOW_CHOOSES_ORDER, kernel
from fastimagenet.pixels.taps import Taps


@kernel
def is_down_first(crop: np.void, height: int, width: int, out_height: int, out_width: int) -> bool:
    """Pillow 13 starts with the pass down if the picture loses over twice as many rows as columns."""
    rows, columns = crop["height"] - out_height, crop["width"] - out_width
    if not crop["confined"]:  # Pillow would be given the whole image
        rows, columns = rows * height / crop["height"], columns * width / crop["width"]
    return PILLOW_CHOOSES_ORDER and round(rows) > max(2 * round(columns), 0)


@kernel
def resample_bicubic(
    source: np.ndarray, top: int, left: int, rows: Taps, columns: Taps, down_first: bool, out: np.ndarray
) -> None:
    """As `resample.resample`. `out` must be contiguous too."""
    height, length = rows.stop - rows.start, 3 * (columns.stop - columns.start)
    between = np.empty((len(out), length) if down_first else (height, out.shape[1]), np.uint8)
    pixels, corner, target = source, (rows.start - top) * source.shape[1] + 3 * (columns.start - left), between
    for down in (down_first, not down_first):  # a loop, since each call would compile a copy of its pass
        taps = rows if down else columns
        weights = _cubic_weights(taps)
        if down:
            _blend_down(pixels, corner, taps, weights, target)
        else:
            _blend_across(pixels, corner, taps, weights, target)
        pixels, corner, target = between, 0, out


@kernel
def _cubic_weights(taps: Taps) -> np.ndarray:
    """Keys's cubic with a = -0.5. There is a row for each tap, which lets these loops be vectorised."""
    count, unit = len(taps.first), np.float32(1 / taps.spread)
    weights, totals = np.empty((taps.depth, count), np.float32), np.zeros(count, np.float32)
    for tap in range(taps.depth):
        for i in range(count):
            x = min(abs(np.float32(taps.first[i] + tap + 0.5 - taps.centres[i])) * unit, np.float32(2))
            near = (np.float32(1.5) * x - np.float32(2.5)) * x * x + np.float32(1)
            far = np.float32(-0.5) * (x - np.float32(1)) * (x - np.float32(2)) * (x - np.float32(2))
            weights[tap, i] = near if x < 1 else far
            totals[i] += weights[tap, i]
    for tap in range(taps.depth):
        for i in range(count):
            weights[tap, i] = weights[tap, i] / totals[i] if taps.inside[i] else np.float32(0)
    return weights


@kernel
def _blend_down(source: np.ndarray, corner: int, taps: Taps, weights: np.ndarray, out: np.ndarray) -> None:
    """`corner` is the flat index of the first byte that is read."""
    stride, length = source.shape[1], out.shape[1]
    for y in range(len(out)):
        begin = corner + (taps.first[y] - taps.start) * stride
        if length < RUN:
            for x in range(length):
                value = np.float32(0.5)
                for tap in range(taps.depth):
                    value += weights[tap, y] * np.float32(source.flat[begin + tap * stride + x])
                out[y, x] = min(max(int(value), 0), 255)
            continue
        for run in range(0, length, RUN):
            x, total = min(run, length - RUN), halves()  # the last run overlaps the one before
            for tap in range(taps.depth):
                total = add_weighted(total, source, begin + tap * stride + x, weights[tap, y])
            store_bytes(out, y * length + x, total)


@kernel
def _blend_across(source: np.ndarray, corner: int, taps: Taps, weights: np.ndarray, out: np.ndarray) -> None:
    stride, length, out_length = source.shape[1], 3 * (taps.stop - taps.start), out.shape[1]
    # On its side, a band has one run for each column of pixels: their reds, then greens, then blues.
    band = min(TILE, len(out))
    turned, blended = np.empty((length, TILE), np.uint8), np.empty((out_length, TILE), np.uint8)
    for row in range(0, len(out), band):
        y = min(row, len(out) - band)
        _transpose(source, corner + y * stride, band, length, turned)
        for x in range(len(taps.first)):
            begin, total = (taps.first[x] - taps.start) * RUN, halves()
            for tap in range(taps.depth):
                total = add_weighted(total, turned, begin + tap * RUN, weights[tap, x])
            store_bytes(blended, x * RUN, total)
        _transpose(blended, 0, out_length, band, out[y:])


@kernel
def _transpose(source: np.ndarray, corner: int, rows: int, columns: int, out: np.ndarray) -> None:
    """Write each column of a rectangle of bytes to the start of a row of `out`."""
    stride, out_stride = source.shape[1], out.shape[1]
    if min(rows, columns) < TILE:
        for y in range(rows):
            for x in range(columns):
                out[x, y] = source.flat[corner + y * stride + x]
        return
    for row in range(0, rows, TILE):
        for column in range(0, columns, TILE):
            y, x = min(row, rows - TILE), min(column, columns - TILE)
            transpose_tile(source, corner + y * stride + x, stride, out, x * out_stride + y, out_stride)
