"""Where a stored image's pixels lie. Raw pixels and blocks are both grids of units that have a fixed size."""

import numpy as np
from numba import intp

from fastimagenet.data.pixels.blocks import BLOCK_BYTES, SIDE
from fastimagenet.data.pixels.jit import kernel
from fastimagenet.data.pixels.jpeg import SLACK_BYTES

# The side in pixels and the bytes of a unit. A JPEG has none.
Layout = tuple[int, int]
JPEG = (0, 0)
RAW = (1, 3)
BLOCKS = (SIDE, BLOCK_BYTES)
LAYOUTS = {"jpeg": JPEG, "raw": RAW, "blocks": BLOCKS}


@kernel
def units_along(pixels: int, side: int) -> int:
    return (intp(pixels) + side - 1) // side


@kernel
def is_within(record: np.void, layout: Layout, data_bytes: int) -> bool:
    """Whether an index record describes an image that lies within the data. Kernels read no other."""
    offset = intp(record["offset"])
    length = intp(record["length"])
    (side, unit_bytes) = layout
    if not (0 <= offset <= data_bytes - length and record["height"] and record["width"]):
        return False
    if layout == JPEG:
        return max(record["height"], record["width"]) < 1 << 16
    # Dividing, since the product of two damaged sides can wrap round to the right length.
    rows, rest = divmod(length, units_along(record["width"], side) * unit_bytes)
    return rest == 0 and rows == units_along(record["height"], side)


@kernel
def first_outside(records: np.ndarray, layout: Layout, data_bytes: int) -> int:
    """Return the position of the first record that fails `is_within`, or -1."""
    for i in range(len(records)):
        if not is_within(records[i], layout, data_bytes):
            return i
    return -1


@kernel
def bytes_of(data: np.ndarray, record: np.void, layout: Layout) -> np.ndarray:
    return data[intp(record["offset"]) :][: intp(record["length"]) + (SLACK_BYTES if layout == JPEG else 0)]
