"""The `blocks` encoding: every 8 x 8 pixels take 44 bytes, so any pixel can be read without the others.

A block's colours lie on a plane. Each pixel has a *level* from 0 to 15 between two end colours, and each cell of 2 x 2
pixels has a *shade* from 0 to 3 along a second direction, the *tint*. docs/reference/formats.md gives the bytes.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from fastimagenet.data.pixels.jit import kernel
from fastimagenet.data.pixels.simd import pointer_into, shuffled, vector_of

SIDE = 8
BLOCK_BYTES = 44
TOP_LEVEL = 15
TOP_SHADE = 3
# Where each part of a block starts. The two end colours come first.
TINT_AT = 6
SHADES_AT = 8
LEVELS_AT = 12
TINT_BITS = 5


# A row of a block is 24 bytes. The other lanes spill into the next block, which then overwrites them.
_LANES = 32
_WORDS = vector_of(16, _LANES)
_WIDE = vector_of(32, _LANES)
_CHANNELS = [lane % 3 for lane in range(_LANES)]
_COLUMNS = [lane // 3 % SIDE for lane in range(_LANES)]
# Multiplying by this and dropping 16 bits divides by 15 exactly, for every sum that gives a colour from 0 to 255.
_FIFTEENTH = 4370


@kernel
def unpack_region(content: np.ndarray, width: int, top: int, bottom: int, left: int, right: int) -> np.ndarray:
    """Return rows of RGB bytes that cover a region of an image. They start at the corner of its first block."""
    rows = range(top // SIDE, -(-bottom // SIDE))
    columns = range(left // SIDE, -(-right // SIDE))
    across = -(-width // SIDE)
    stride = 3 * SIDE * (len(columns) - 1) + _LANES
    pixels = np.empty((SIDE * len(rows), stride), np.uint8)
    for down, row in enumerate(rows):
        for along, column in enumerate(columns):
            corner = SIDE * (down * stride + 3 * along)
            _unpack_block(content, BLOCK_BYTES * (row * across + column), pixels, corner, stride)
    return pixels


@intrinsic
def _unpack_block(_context: Any, content: Any, _start: Any, out: Any, _corner: Any, _stride: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, start, target, corner, stride = arguments

        def load(at: int, bits: int, count: int) -> Any:
            place = source, builder.add(start, start.type(at))
            return builder.load(pointer_into(context, builder, content, place, vector_of(bits, count)), align=1)

        def every(value: int) -> Any:
            return _WORDS([value] * _LANES)

        def raised(words: Any, bits: int, positions: list[int]) -> Any:
            """Give each lane the word that holds its field of `bits` bits, with that field moved to the top."""
            chosen = shuffled(builder, words, [position // 16 for position in positions])
            return builder.mul(chosen, _WORDS([2 ** (16 - bits - position % 16) for position in positions]))

        ends = builder.zext(load(0, 8, 8), vector_of(16, 8))
        low, high = (shuffled(builder, ends, [first + channel for channel in _CHANNELS]) for first in (0, 3))
        tint = raised(load(TINT_AT, 16, 1), TINT_BITS, [TINT_BITS * channel for channel in _CHANNELS])
        tint = builder.ashr(tint, every(16 - TINT_BITS))
        tint = builder.mul(tint, builder.select(builder.icmp_signed("<", tint, every(0)), builder.neg(tint), tint))
        # The format's sum, rearranged as: base + step * level + shading * shade.
        base = builder.add(builder.sub(builder.mul(low, every(TOP_LEVEL)), builder.mul(tint, every(6))), every(7))
        step = builder.sub(high, low)
        shading = builder.mul(tint, every(4))

        for row in range(SIDE):
            if row % 2 == 0:
                cells = [8 * (row // 2 % 2) + column // 2 * 2 for column in _COLUMNS]
                shade = builder.lshr(raised(load(SHADES_AT + row // 4 * 2, 16, 1), 2, cells), every(14))
                shaded = builder.add(base, builder.mul(shading, shade))
            level = raised(load(LEVELS_AT + 4 * row, 16, 2), 4, [4 * column for column in _COLUMNS])
            total = builder.add(shaded, builder.mul(step, builder.lshr(level, every(12))))
            product = builder.mul(builder.sext(total, _WIDE), _WIDE([_FIFTEENTH] * _LANES))
            colour = builder.trunc(builder.ashr(product, _WIDE([16] * _LANES)), _WORDS)
            for comparison, limit in (("<", every(0)), (">", every(255))):
                colour = builder.select(builder.icmp_signed(comparison, colour, limit), limit, colour)
            colour = builder.trunc(colour, vector_of(8, _LANES))
            place = builder.add(corner, builder.mul(stride, stride.type(row)))
            builder.store(colour, pointer_into(context, builder, out, (target, place), colour.type), align=1)

    return types.void(content, types.intp, out, types.intp, types.intp), generate
