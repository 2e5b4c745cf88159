"""Antialiased bilinear resizing: Pillow's triangle filter, applied down the columns and then along the rows.

It works in 16-bit fixed point, which puts twice as many values in an instruction as floats would: pixels in 256ths
of a grey level, and weights in 65536ths.
"""

import numpy as np

from fastimagenet.pixels.jit import kernel
from fastimagenet.pixels.taps import Taps, place_taps
from fastimagenet.pixels.vectors import PAIR, STRETCH, add, fold_pair, load_pair, load_stretch, repeat, store, weighted

_WHOLE_WEIGHT = 65535


@kernel
def _triangle_weights(taps: Taps) -> np.ndarray:
    """Return a row for each output pixel."""
    weights, radius = np.zeros((len(taps.first), taps.depth), np.uint16), taps.spread
    for i in range(len(weights)):
        if taps.inside[i]:
            begin, centre, total = taps.first[i], taps.centres[i], 0.0
            for tap in range(taps.depth):
                total += max(radius - abs(begin + tap + 0.5 - centre), 0.0)
            # Rounding the running sum, and not each weight, keeps their total exact.
            reached, given, unit = 0.0, 0, _WHOLE_WEIGHT / total
            for tap in range(taps.depth):
                reached += max(radius - abs(begin + tap + 0.5 - centre), 0.0)
                weights[i, tap] = int(reached * unit + 0.5) - given
                given = int(reached * unit + 0.5)
    return weights


@kernel
def resample(source: np.ndarray, top: int, left: int, rows: Taps, columns: Taps, out: np.ndarray) -> None:
    """Fill `out` from `source`, a part of an image that starts at (`top`, `left`). Both hold rows of RGB bytes.

    The taps must lie within `source`, which must be contiguous.
    """
    row_weights, column_weights = _triangle_weights(rows), _triangle_weights(columns)
    width, taps = column_weights.shape
    pairs, offsets = (taps + 1) // 2, 3 * (columns.first - columns.start)
    weights = np.zeros(width * pairs * PAIR, np.uint16)
    for x in range(width):
        for tap in range(taps):
            for channel in range(3):
                weights[(x * pairs + tap // 2) * PAIR + tap % 2 * 3 + channel] = column_weights[x, tap]
    # With room for the lanes that reach past the last pixel.
    tall = np.zeros(3 * (columns.stop - columns.start) + PAIR, np.uint16)
    done = np.empty(3 * width + PAIR, np.uint16)
    # Half a level, and the half unit that each product loses on average. White leaves room for 255 in all.
    rounding = np.uint16(128 + min((taps + rows.depth) // 2, 127))
    length, stride, depth = len(tall) - PAIR, source.shape[1], rows.depth
    for y in range(len(out)):
        corner = (rows.first[y] - top) * stride + 3 * (columns.start - left)
        # With a constant count the inner loops unroll; these cover the usual crops.
        if length < STRETCH:
            _blend_short_rows(source, corner, length, row_weights, y, tall)
        elif depth == 2:
            _blend_rows(source, corner, length, row_weights, y, 2, tall)
        elif depth == 3:
            _blend_rows(source, corner, length, row_weights, y, 3, tall)
        else:
            _blend_rows(source, corner, length, row_weights, y, depth, tall)
        if pairs == 1:
            _blend_columns(tall, offsets, weights, 1, done)
        elif pairs == 2:
            _blend_columns(tall, offsets, weights, 2, done)
        elif pairs == 3:
            _blend_columns(tall, offsets, weights, 3, done)
        else:
            _blend_columns(tall, offsets, weights, pairs, done)
        for x in range(3 * width):
            out[y, x] = np.uint16(done[x] + rounding) >> 8


@kernel
def _blend_rows(
    source: np.ndarray, corner: int, length: int, weights: np.ndarray, y: int, taps: int, tall: np.ndarray
) -> None:
    stride, first = source.shape[1], repeat(weights[y, 0])
    for start in range(0, length, STRETCH):
        x = min(start, length - STRETCH)  # the last stretch overlaps the one before, and so stays within the row
        total = weighted(load_stretch(source, corner + x), first)
        for tap in range(1, taps):
            total = add(total, weighted(load_stretch(source, corner + tap * stride + x), repeat(weights[y, tap])))
        store(tall, x, total)


@kernel
def _blend_short_rows(
    source: np.ndarray, corner: int, length: int, weights: np.ndarray, y: int, tall: np.ndarray
) -> None:
    row, column = divmod(corner, source.shape[1])
    for x in range(length):
        tall[x] = 0
        for tap in range(weights.shape[1]):
            tall[x] += np.intp(source[row + tap, column + x]) * np.intp(weights[y, tap]) >> 8


@kernel
def _blend_columns(tall: np.ndarray, offsets: np.ndarray, weights: np.ndarray, pairs: int, done: np.ndarray) -> None:
    for x in range(len(offsets)):
        source, own = offsets[x], x * pairs * PAIR
        total = weighted(load_pair(tall, source), load_pair(weights, own))
        for pair in range(1, pairs):
            total = add(total, weighted(load_pair(tall, source + 6 * pair), load_pair(weights, own + pair * PAIR)))
        store(done, 3 * x, fold_pair(total))  # the next pixel overwrites the lanes that mean nothing


@kernel
def resize(source: np.ndarray, top: int, left: int, height: int, width: int, shape: tuple[int, int]) -> np.ndarray:
    """The whole of an image, given as rows of RGB bytes, at `shape`."""
    out = np.empty((shape[0], 3 * shape[1]), np.uint8)
    rows = place_taps(0.0, float(height), 0, height, shape[0], False, False)
    columns = place_taps(0.0, float(width), 0, width, shape[1], False, False)
    resample(np.ascontiguousarray(source), top, left, rows, columns, out)
    return out
