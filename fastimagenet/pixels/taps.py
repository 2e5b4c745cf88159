"""Which source pixels each output pixel reads, along one axis and for either filter."""

import math
from typing import NamedTuple

import numpy as np

from fastimagenet.pixels.jit import kernel

# A pixel whose centre is on the image's edge is not black, however a renderer's arithmetic rounds.
EDGE_SLACK = 2**-20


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
def filter_radius(scale: float, bicubic: bool) -> float:
    """In source pixels, of which `scale` go to an output pixel."""
    return max(scale, 1.0) * (2 if bicubic else 1)


@kernel
def place_taps(origin: float, extent: float, low: int, high: int, count: int, flip: bool, bicubic: bool) -> Taps:
    """Taps that fit the source span `origin:origin + extent` into `count` pixels, reading only `low:high`."""
    scale = extent / count
    radius = filter_radius(scale, bicubic)
    depth = min(math.ceil(2 * radius), high - low)
    first, centres, inside = np.empty(count, np.intp), np.empty(count, np.float64), np.empty(count, np.bool_)
    start, stop = high, low
    for index in range(count):
        slot = count - 1 - index if flip else index
        centres[slot] = centre = origin + (index + 0.5) * scale
        first[slot] = begin = min(max(math.floor(centre - radius + 0.5), low), high - depth)
        inside[slot] = low - EDGE_SLACK <= centre <= high + EDGE_SLACK
        start, stop = min(start, begin), max(stop, begin + depth)
    return Taps(first, centres, inside, max(scale, 1.0), depth, start, stop)
