"""What the search for near copies keeps of a picture. All sums are of integers, so every machine makes the same."""

import numpy as np

from fastimagenet.data.pixels.jit import kernel
from fastimagenet.data.pixels.resize import place_taps, resample, resize
from fastimagenet.data.store.image_keys import scrambled

SIDE = 32
TILE = 4
TILES = SIDE // TILE  # along each side
HASH_BITS = 512
ENOUGH_PIXELS = 128  # a longer short side than this makes a thumbnail no more exact
ENOUGH_ROWS = 512  # of a large picture, whose others are skipped
MIN_DETAIL = 4  # in grey levels
THUMBNAIL = np.dtype(
    [
        ("hash", "u1", (HASH_BITS // 8,)),
        ("grey", "u1", (SIDE, SIDE)),
        ("tint", "<i2", (2, TILES, TILES)),
        ("short_side", "u1"),
        ("detailed_tiles", "u1"),
    ]
)

_SIGNS = np.where(scrambled(np.arange(1, 2 * HASH_BITS + 1, dtype=np.uint64)) >> np.uint64(63), 1, -1).reshape(2, -1)


def thumbnail_of(rows: np.ndarray) -> bytes:
    """Describe an image that is given as rows of RGB bytes. It is made square, so a squashed copy looks the same."""
    height = len(rows)
    width = rows.shape[1] // 3
    step = max(height // ENOUGH_ROWS, 1)
    some = np.ascontiguousarray(rows[step // 2 :: step])
    return describe(resize(some, 0, 0, len(some), width, (SIDE, SIDE)), min(height, width))


def shrink(rows: np.ndarray, height: float, width: float) -> np.ndarray:
    """Return the square for `describe`, of an image that may fill only a part of its last row and column."""
    square = np.empty((SIDE, 3 * SIDE), np.uint8)
    down = place_taps(0.0, height, 0, len(rows), SIDE, False, False)
    across = place_taps(0.0, width, 0, rows.shape[1] // 3, SIDE, False, False)
    resample(rows, 0, 0, down, across, square)
    return square


def describe(square: np.ndarray, short_side: int) -> bytes:
    thumbnail = np.zeros(1, THUMBNAIL)
    _describe(square, min(short_side, ENOUGH_PIXELS), thumbnail)
    return thumbnail.tobytes()


def compile_kernels() -> None:
    """Call this before workers fork, so that they inherit the kernels."""
    pixel = np.zeros((1, 3), np.uint8)
    thumbnail_of(pixel)
    shrink(pixel, 1.0, 1.0)


@kernel
def _describe(square: np.ndarray, short_side: int, out: np.ndarray) -> None:
    thumbnail = out[0]
    grey = np.empty((SIDE, SIDE), np.int64)
    for row in range(TILES):
        for column in range(TILES):
            redness = blueness = 0
            for y in range(row * TILE, (row + 1) * TILE):
                for x in range(column * TILE, (column + 1) * TILE):
                    red = np.int64(square[y, 3 * x])
                    blue = np.int64(square[y, 3 * x + 2])
                    grey[y, x] = (77 * red + 150 * np.int64(square[y, 3 * x + 1]) + 29 * blue + 128) >> 8
                    thumbnail["grey"][y, x] = grey[y, x]
                    redness += red - grey[y, x]
                    blueness += blue - grey[y, x]
            thumbnail["tint"][0, row, column] = redness // TILE**2
            thumbnail["tint"][1, row, column] = blueness // TILE**2
    thumbnail["short_side"] = short_side
    # An even slope is no detail, and neither is anything in the outer tiles, where frames and captions are.
    for top in range(TILE, SIDE - TILE, TILE):
        for left in range(TILE, SIDE - TILE, TILE):
            bends = 0
            for y in range(top, top + TILE):
                for x in range(left, left + TILE):
                    down = grey[y - 1, x] - 2 * grey[y, x] + grey[y + 1, x]
                    across = grey[y, x - 1] - 2 * grey[y, x] + grey[y, x + 1]
                    bends += down * down + across * across
            thumbnail["detailed_tiles"] += bends >= (MIN_DETAIL * TILE) ** 2
    rotated = _rotated_slopes(grey)
    for bit in range(HASH_BITS):
        thumbnail["hash"][bit // 8] |= (rotated[bit] > 0) << (7 - bit % 8)


@kernel
def _rotated_slopes(grey: np.ndarray) -> np.ndarray:
    """Their signs are a SimHash: the share in which two pictures differ is their angle, as a share of 180 degrees.

    The slopes are those at half the size. Two Hadamard transforms with random signs stand for the random rotation.
    """
    side = SIDE // 2
    half = np.zeros((side, side), np.int64)
    for y in range(SIDE):
        for x in range(SIDE):
            half[y // 2, x // 2] += grey[y, x]
    values = np.zeros(HASH_BITS, np.int64)
    for step in range(side - 1):
        for line in range(side):
            values[step * side + line] = half[step + 1, line] - half[step, line]
            values[(side + line) * (side - 1) + step] = half[line, step + 1] - half[line, step]
    for turn in range(len(_SIGNS)):
        for place in range(HASH_BITS):
            values[place] *= _SIGNS[turn, place]
        span = HASH_BITS // 2
        while span:
            for start in range(0, HASH_BITS, 2 * span):
                for place in range(start, start + span):
                    lower = values[place + span]
                    values[place + span] = values[place] - lower
                    values[place] += lower
            span //= 2
    return values
