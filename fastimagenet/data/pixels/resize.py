"""Antialiased bilinear and bicubic resizing, with Pillow's filters.

The bilinear filter works in 16-bit fixed point, which puts twice as many values in an instruction as floats would:
pixels in 256ths of a grey level, and weights in 65536ths.

The bicubic filter works in floats, and rounds to bytes between its two passes as Pillow does. SIMD lanes can blend rows
but not neighbours in a row, so its pass across works on bands that are turned on their side.
"""

import math
from typing import NamedTuple

import numpy as np

from fastimagenet.data.pixels.jit import PILLOW_CHOOSES_ORDER, kernel
from fastimagenet.data.pixels.simd import (
    PAIR,
    RUN,
    STRETCH,
    TILE,
    add,
    add_weighted,
    fold_pair,
    halves,
    load_pair,
    load_stretch,
    repeat,
    store,
    store_bytes,
    transpose_tile,
    weighted,
)

# A pixel whose centre is on the image's edge is not black, however a renderer's arithmetic rounds.
EDGE_SLACK = 2**-20
_WHOLE_WEIGHT = 65535


class Taps(NamedTuple):
    """Output pixel `i` lies at `centres[i]`, and blends `depth` source pixels from `first[i]` on."""

    first: np.ndarray
    centres: np.ndarray
    inside: np.ndarray  # the other output pixels are black
    spread: float  # by which the filter is widened
    depth: int
    start: int
    stop: int  # the source pixels that are read


@kernel
def resize(source: np.ndarray, top: int, left: int, height: int, width: int, shape: tuple[int, int]) -> np.ndarray:
    """The whole of an image, given as rows of RGB bytes, at `shape`."""
    out = np.empty((shape[0], 3 * shape[1]), np.uint8)
    rows = place_taps(0.0, float(height), 0, height, shape[0], False, False)
    columns = place_taps(0.0, float(width), 0, width, shape[1], False, False)
    resample(np.ascontiguousarray(source), top, left, rows, columns, out)
    return out


@kernel
def filter_radius(scale: float, bicubic: bool) -> float:
    """In source pixels, of which `scale` go to an output pixel."""
    return max(scale, 1.0) * (2 if bicubic else 1)


@kernel
def place_taps(origin: float, extent: float, low: int, high: int, count: int, flip: bool, bicubic: bool) -> Taps:
    """Taps that fit the source span `origin:origin + extent` into `count` pixels, reading only `low:high`."""
    scale = extent / count
    radius = filter_radius(scale, bicubic)
    depth = min(math.ceil(2 * radius), high - low)
    first = np.empty(count, np.intp)
    centres = np.empty(count, np.float64)
    inside = np.empty(count, np.bool_)
    start = high
    stop = low
    for index in range(count):
        slot = count - 1 - index if flip else index
        centres[slot] = centre = origin + (index + 0.5) * scale
        first[slot] = begin = min(max(math.floor(centre - radius + 0.5), low), high - depth)
        inside[slot] = low - EDGE_SLACK <= centre <= high + EDGE_SLACK
        start = min(start, begin)
        stop = max(stop, begin + depth)
    return Taps(first, centres, inside, max(scale, 1.0), depth, start, stop)


@kernel
def _triangle_weights(taps: Taps) -> np.ndarray:
    """Return a row for each output pixel."""
    weights = np.zeros((len(taps.first), taps.depth), np.uint16)
    radius = taps.spread
    for i in range(len(weights)):
        if taps.inside[i]:
            begin = taps.first[i]
            centre = taps.centres[i]
            total = 0.0
            for tap in range(taps.depth):
                total += max(radius - abs(begin + tap + 0.5 - centre), 0.0)
            # Rounding the running sum, and not each weight, keeps their total exact.
            reached = 0.0
            given = 0
            unit = _WHOLE_WEIGHT / total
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
    row_weights = _triangle_weights(rows)
    column_weights = _triangle_weights(columns)
    width, taps = column_weights.shape
    pairs = (taps + 1) // 2
    offsets = 3 * (columns.first - columns.start)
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
    length = len(tall) - PAIR
    stride = source.shape[1]
    depth = rows.depth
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
    stride = source.shape[1]
    first = repeat(weights[y, 0])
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
        source = offsets[x]
        own = x * pairs * PAIR
        total = weighted(load_pair(tall, source), load_pair(weights, own))
        for pair in range(1, pairs):
            total = add(total, weighted(load_pair(tall, source + 6 * pair), load_pair(weights, own + pair * PAIR)))
        store(done, 3 * x, fold_pair(total))  # the next pixel overwrites the lanes that mean nothing


@kernel
def is_down_first(crop: np.void, height: int, width: int, out_height: int, out_width: int) -> bool:
    """Pillow 13 starts with the pass down if the picture loses over twice as many rows as columns."""
    rows = crop["height"] - out_height
    columns = crop["width"] - out_width
    if not crop["confined"]:  # Pillow would be given the whole image
        rows = rows * height / crop["height"]
        columns = columns * width / crop["width"]
    return PILLOW_CHOOSES_ORDER and round(rows) > max(2 * round(columns), 0)


@kernel
def resample_bicubic(
    source: np.ndarray, top: int, left: int, rows: Taps, columns: Taps, down_first: bool, out: np.ndarray
) -> None:
    """As `resample`. `out` must be contiguous too."""
    height = rows.stop - rows.start
    length = 3 * (columns.stop - columns.start)
    between = np.empty((len(out), length) if down_first else (height, out.shape[1]), np.uint8)
    pixels = source
    corner = (rows.start - top) * source.shape[1] + 3 * (columns.start - left)
    target = between
    for down in (down_first, not down_first):  # a loop, since each call would compile a copy of its pass
        taps = rows if down else columns
        weights = _cubic_weights(taps)
        if down:
            _blend_down(pixels, corner, taps, weights, target)
        else:
            _blend_across(pixels, corner, taps, weights, target)
        pixels = between
        corner = 0
        target = out


@kernel
def _cubic_weights(taps: Taps) -> np.ndarray:
    """Keys's cubic with a = -0.5. There is a row for each tap, which lets these loops be vectorised."""
    count = len(taps.first)
    unit = np.float32(1 / taps.spread)
    weights = np.empty((taps.depth, count), np.float32)
    totals = np.zeros(count, np.float32)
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
    stride = source.shape[1]
    length = out.shape[1]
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
    stride = source.shape[1]
    length = 3 * (taps.stop - taps.start)
    out_length = out.shape[1]
    # On its side, a band has one run for each column of pixels: their reds, then greens, then blues.
    band = min(TILE, len(out))
    turned = np.empty((length, TILE), np.uint8)
    blended = np.empty((out_length, TILE), np.uint8)
    for row in range(0, len(out), band):
        y = min(row, len(out) - band)
        _transpose(source, corner + y * stride, band, length, turned)
        for x in range(len(taps.first)):
            begin = (taps.first[x] - taps.start) * RUN
            total = halves()
            for tap in range(taps.depth):
                total = add_weighted(total, turned, begin + tap * RUN, weights[tap, x])
            store_bytes(blended, x * RUN, total)
        _transpose(blended, 0, out_length, band, out[y:])


@kernel
def _transpose(source: np.ndarray, corner: int, rows: int, columns: int, out: np.ndarray) -> None:
    """Write each column of a rectangle of bytes to the start of a row of `out`."""
    stride = source.shape[1]
    out_stride = out.shape[1]
    if min(rows, columns) < TILE:
        for y in range(rows):
            for x in range(columns):
                out[x, y] = source.flat[corner + y * stride + x]
        return
    for row in range(0, rows, TILE):
        for column in range(0, columns, TILE):
            y, x = min(row, rows - TILE), min(column, columns - TILE)
            transpose_tile(source, corner + y * stride + x, stride, out, x * out_stride + y, out_stride)
