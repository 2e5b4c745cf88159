"""Antialiased bilinear resizing: Pillow's triangle filter, applied down the columns and then along the rows.

It works in 16-bit fixed point, which puts twice as many values in an instruction as floats would: pixels in 256ths
of a grey level, and weights in 65536ths.
"""

import math
from typing import NamedTuple

import numpy as np

from fastimagenet.pixels.jit import kernel
from fastimagenet.pixels.vectors import PAIR, STRETCH, add, fold_pair, load_pair, load_stretch, repeat, store, weighted

_WHOLE_WEIGHT = 65535


class Taps(NamedTuple):
    """Along one axis, output pixel `i` is the sum over `k` of `weights[i, k]` times source pixel `first[i] + k`."""

    first: np.ndarray
    weights: np.ndarray
    start: int
    stop: int  # the source pixels that are read


@kernel
def triangle_taps(origin: float, extent: float, low: int, high: int, count: int, flip: bool) -> Taps:
    """Taps that fit the source span `origin:origin + extent` into `count` pixels, reading only `low:high`.

    Output pixels that fall outside `low:high` come out black.
    """
    scale = extent / count
    radius = max(scale, 1.0)
    taps = min(math.ceil(2 * radius), high - low)
    first = np.empty(count, np.intp)
    weights = np.zeros((count, taps), np.uint16)
    start, stop = high, low
    for index in range(count):
        centre = origin + (index + 0.5) * scale
        slot = count - 1 - index if flip else index
        first[slot] = begin = min(max(math.floor(centre - radius + 0.5), low), high - taps)
        start, stop = min(start, begin), max(stop, begin + taps)
        if low <= centre <= high:
            total = 0.0
            for tap in range(taps):
                total += max(radius - abs(begin + tap + 0.5 - centre), 0.0)
            # Rounding the running sum, and not each weight, keeps their total exact.
            reached, given, unit = 0.0, 0, _WHOLE_WEIGHT / total
            for tap in range(taps):
                reached += max(radius - abs(begin + tap + 0.5 - centre), 0.0)
                weights[slot, tap] = int(reached * unit + 0.5) - given
                given = int(reached * unit + 0.5)
    return Taps(first, weights, start, stop)


@kernel
def resample(source: np.ndarray, top: int, left: int, rows: Taps, columns: Taps, out: np.ndarray) -> None:
    """Fill `out` from `source`, a part of an image that starts at (`top`, `left`). Both hold rows of RGB bytes.

    The taps must lie within `source`, which must be contiguous.
    """
    width, taps = columns.weights.shape
    pairs, offsets = (taps + 1) // 2, 3 * (columns.first - columns.start)
    weights = np.zeros(width * pairs * PAIR, np.uint16)
    for x in range(width):
        for tap in range(taps):
            for channel in range(3):
                weights[(x * pairs + tap // 2) * PAIR + tap % 2 * 3 + channel] = columns.weights[x, tap]
    # With room for the lanes that reach past the last pixel.
    tall = np.zeros(3 * (columns.stop - columns.start) + PAIR, np.uint16)
    done = np.empty(3 * width + PAIR, np.uint16)
    # Half a level, and the half unit that each product loses on average. White leaves room for 255 in all.
    rounding = np.uint16(128 + min((taps + rows.weights.shape[1]) // 2, 127))
    length, stride, depth = len(tall) - PAIR, source.shape[1], rows.weights.shape[1]
    for y in range(len(out)):
        corner = (rows.first[y] - top) * stride + 3 * (columns.start - left)
        # With a constant count the inner loops unroll; these cover the usual crops.
        if length < STRETCH:
            _blend_short_rows(source, corner, length, rows.weights, y, tall)
        elif depth == 2:
            _blend_rows(source, corner, length, rows.weights, y, 2, tall)
        elif depth == 3:
            _blend_rows(source, corner, length, rows.weights, y, 3, tall)
        else:
            _blend_rows(source, corner, length, rows.weights, y, depth, tall)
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
    rows = triangle_taps(0.0, float(height), 0, height, shape[0], False)
    columns = triangle_taps(0.0, float(width), 0, width, shape[1], False)
    resample(np.ascontiguousarray(source), top, left, rows, columns, out)
    return out
