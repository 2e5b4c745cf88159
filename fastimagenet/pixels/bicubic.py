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
    # A loop, since each call would compile a copy of its pass.
    pixels, corner, target = source, (rows.start - top) * source.shape[1] + 3 * (columns.start - left), between
    for down in (down_first, not down_first):
        taps = rows if down else columns
        weights = _cubic_weights(taps)
        if down:
            _blend(pixels, corner, taps.first, taps.start, weights, target)
        else:
            _blend_across(pixels, corner, length, taps.first, taps.start, weights, target)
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
def _blend(
    source: np.ndarray, corner: int, first: np.ndarray, start: int, weights: np.ndarray, out: np.ndarray
) -> None:
    """Make each row of `out` from rows of `source`. Row `start` begins at the flat index `corner`."""
    stride, length = source.shape[1], out.shape[1]
    for y in range(len(out)):
        begin = corner + (first[y] - start) * stride
        if length < RUN:
            row, column = divmod(begin, stride)
            for x in range(length):
                value = np.float32(0.5)
                for tap in range(len(weights)):
                    value += weights[tap, y] * np.float32(source[row + tap, column + x])
                out[y, x] = min(max(int(value), 0), 255)
            continue
        for run in range(0, length, RUN):
            x, total = min(run, length - RUN), halves()  # the last run overlaps the one before
            for tap in range(len(weights)):
                total = add_weighted(total, source, begin + tap * stride + x, weights[tap, y])
            store_bytes(out, y * length + x, total)


@kernel
def _blend_across(
    source: np.ndarray, corner: int, length: int, first: np.ndarray, start: int, weights: np.ndarray, out: np.ndarray
) -> None:
    band, out_length = min(TILE, len(out)), out.shape[1]
    # On its side, a band has a row for each column of pixels: their reds, greens and blues.
    turned, blended = np.empty((length // 3, 3 * band), np.uint8), np.empty((len(first), 3 * band), np.uint8)
    for row in range(0, len(out), band):
        y = min(row, len(out) - band)
        _transpose(source, corner + y * source.shape[1], source.shape[1], band, length, turned, 0)
        _blend(turned, 0, first, start, weights, blended)
        _transpose(blended, 0, band, out_length, band, out, y * out_length)


@kernel
def _transpose(source: np.ndarray, corner: int, stride: int, rows: int, columns: int, out: np.ndarray, at: int) -> None:
    """Write a rectangle of bytes, column after column, from the flat index `at` on."""
    if min(rows, columns) < TILE:
        for y in range(rows):
            for x in range(columns):
                out.flat[at + x * rows + y] = source.flat[corner + y * stride + x]
        return
    for row in range(0, rows, TILE):
        for column in range(0, columns, TILE):
            y, x = min(row, rows - TILE), min(column, columns - TILE)
            transpose_tile(source, corner + y * stride + x, stride, out, at + x * rows + y, rows)
