"""Antialiased bilinear resizing: Pillow's triangle filter, applied down the columns and then along the rows."""

import math
from typing import NamedTuple

import numpy as np

from fastimagenet.pixels.jit import kernel
from fastimagenet.pixels.vectors import LANES, add_product, black, load, store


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
    weights = np.zeros((count, taps), np.float32)
    start, stop = high, low
    for index in range(count):
        centre = origin + (index + 0.5) * scale
        slot = count - 1 - index if flip else index
        first[slot] = begin = min(max(math.floor(centre - radius + 0.5), low), high - taps)
        start, stop = min(start, begin), max(stop, begin + taps)
        if low <= centre <= high:
            total = 0.0
            for tap in range(taps):
                weight = max(radius - abs(begin + tap + 0.5 - centre), 0.0)
                weights[slot, tap] = weight
                total += weight
            for tap in range(taps):
                weights[slot, tap] *= 1 / total
    return Taps(first, weights, start, stop)


@kernel
def resample(source: np.ndarray, top: int, left: int, rows: Taps, columns: Taps, out: np.ndarray) -> None:
    """Fill `out` from `source`, a part of an image that starts at (`top`, `left`). Both hold rows of RGB bytes."""
    width, taps = columns.weights.shape
    offsets = 3 * (columns.first - columns.start)
    weights = np.empty(width * taps * LANES, np.float32)
    for index in range(width):
        for tap in range(taps):
            for lane in range(LANES):
                weights[(index * taps + tap) * LANES + lane] = columns.weights[index, tap]
    # One float more than the pixels need, for the last pixel's fourth lane.
    tall = np.zeros(3 * (columns.stop - columns.start) + 1, np.float32)
    done = np.empty(3 * width + 1, np.float32)
    for y in range(len(out)):
        _blend_rows(source, rows.first[y] - top, 3 * (columns.start - left), rows.weights, y, tall)
        # With a constant count of taps the inner loop unrolls; these cover shrinking to a third.
        if taps == 2:
            _blend_columns(tall, offsets, weights, 2, done)
        elif taps == 3:
            _blend_columns(tall, offsets, weights, 3, done)
        elif taps == 4:
            _blend_columns(tall, offsets, weights, 4, done)
        elif taps == 5:
            _blend_columns(tall, offsets, weights, 5, done)
        elif taps == 6:
            _blend_columns(tall, offsets, weights, 6, done)
        else:
            _blend_columns(tall, offsets, weights, taps, done)
        for x in range(3 * width):
            out[y, x] = np.int32(done[x] + np.float32(0.5))


@kernel
def _blend_rows(source: np.ndarray, row: int, column: int, weights: np.ndarray, y: int, tall: np.ndarray) -> None:
    # Unsigned indices spare the test for negative ones, which would keep these loops from being vectorised.
    count, begin, taps = np.uintp(len(tall) - 1), np.uintp(column), weights.shape[1]
    while taps > 1 and weights[y, taps - 1] == 0:
        taps -= 1
    # Two source rows a pass halves the traffic through `tall`. An odd one goes first.
    done = 2 - taps % 2
    upper = weights[y, 0]
    if done == 1:
        for x in range(count):
            tall[x] = upper * source[row, begin + x]
    else:
        lower = weights[y, 1]
        for x in range(count):
            tall[x] = upper * source[row, begin + x] + lower * source[row + 1, begin + x]
    for tap in range(done, taps, 2):
        upper, lower = weights[y, tap], weights[y, tap + 1]
        for x in range(count):
            tall[x] = tall[x] + upper * source[row + tap, begin + x] + lower * source[row + tap + 1, begin + x]


@kernel
def _blend_columns(tall: np.ndarray, offsets: np.ndarray, weights: np.ndarray, taps: int, done: np.ndarray) -> None:
    for x in range(len(offsets)):
        total = black()
        for tap in range(taps):
            total = add_product(total, load(tall, offsets[x] + 3 * tap), load(weights, (x * taps + tap) * LANES))
        store(done, 3 * x, total)


@kernel
def resize(source: np.ndarray, top: int, left: int, height: int, width: int, shape: tuple[int, int]) -> np.ndarray:
    """The whole of an image, given as rows of RGB bytes, at `shape`."""
    out = np.empty((shape[0], 3 * shape[1]), np.uint8)
    rows = triangle_taps(0.0, float(height), 0, height, shape[0], False)
    columns = triangle_taps(0.0, float(width), 0, width, shape[1], False)
    resample(source, top, left, rows, columns, out)
    return out
