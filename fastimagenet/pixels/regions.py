"""The part of each image that its crop reads, for renderers that resize somewhere else."""

import math

import numpy as np
from numba import intp

from fastimagenet.pixels.jit import kernel
from fastimagenet.pixels.jpeg import SLACK_BYTES, decode_region

# Columns of the table of regions, in whole pixels of the stored image.
TOP, LEFT, HEIGHT, WIDTH = range(4)


@kernel
def find_regions(records: np.ndarray, crops: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    regions = np.empty((len(crops), 4), np.int64)
    for i in range(len(crops)):
        crop, record, confined = crops[i], records[i], crops[i]["confined"]
        regions[i, TOP], regions[i, HEIGHT] = _reach(crop["top"], crop["height"], shape[0], record["height"], confined)
        regions[i, LEFT], regions[i, WIDTH] = _reach(crop["left"], crop["width"], shape[1], record["width"], confined)
    return regions


@kernel
def _reach(origin: float, extent: float, count: int, side: int, confined: bool) -> tuple[int, int]:
    radius = 0.0 if confined else max(extent / count, 1.0)
    start = max(math.floor(origin - radius), 0)
    return start, min(math.ceil(origin + extent + radius), intp(side)) - start


@kernel
def copy_regions(
    data: np.ndarray, records: np.ndarray, raw: bool, regions: np.ndarray, starts: np.ndarray, out: np.ndarray
) -> int:
    """Write the RGB bytes of region `i` to `out`, from `starts[i]` on. Returns -1, or the first `i` that fails."""
    for i in range(len(records)):
        height, width = intp(records[i]["height"]), intp(records[i]["width"])
        top, left, rows, columns = regions[i]
        content = data[intp(records[i]["offset"]) :][: intp(records[i]["length"]) + (0 if raw else SLACK_BYTES)]
        if raw:
            _copy(content.reshape(height, 3 * width)[top : top + rows], 3 * left, 3 * columns, out[starts[i] :])
        else:
            pixels, first = decode_region(content, height, width, top, top + rows, left, left + columns)
            if first < 0:
                return i
            _copy(pixels, 3 * (left - first), 3 * columns, out[starts[i] :])
    return -1


@kernel
def _copy(source: np.ndarray, begin: int, count: int, out: np.ndarray) -> None:
    for row in range(len(source)):
        for x in range(np.uintp(count)):
            out[np.uintp(row * count) + x] = source[row, np.uintp(begin) + x]
