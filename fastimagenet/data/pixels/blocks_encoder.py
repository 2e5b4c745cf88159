"""Writing the `blocks` encoding: each block's two main colour directions, refined by least squares.

The arithmetic is on squares, which are SIMD values with a float for each of a block's pixels. Sums are taken in a fixed
order, so every machine writes the same bytes, whatever the width of its registers.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from fastimagenet.data.pixels.blocks import (
    BLOCK_BYTES,
    LEVELS_AT,
    SHADES_AT,
    SIDE,
    TINT_AT,
    TINT_BITS,
    TOP_LEVEL,
    TOP_SHADE,
)
from fastimagenet.data.pixels.jit import exact_kernel
from fastimagenet.data.pixels.simd import Vector, broadcast, pointer_into, shuffled, vector_of

Square = Any
Colour = tuple[Any, Any, Any]  # red, green and blue, as numbers or as squares

_PIXELS = SIDE * SIDE
_TINY = 1e-3  # keeps a flat block from dividing by zero
_MIDDLE_SHADE = TOP_SHADE / 2
# A stored tint of t moves a colour by t * |t| times this for each shade.
_TINT_UNIT = 4 / TOP_LEVEL
_LARGEST_TINT = 2 ** (TINT_BITS - 1) - 1


def encode_blocks(rows: np.ndarray) -> bytes:
    """Encode an image that is given as rows of RGB bytes. Blocks at its edges repeat its last row and column."""
    pixels = rows.reshape(len(rows), -1, 3)
    height, width, _ = pixels.shape
    padded = np.empty((height + -height % SIDE, width + -width % SIDE, 3), np.uint8)
    padded[:height, :width] = pixels
    padded[:height, width:] = pixels[:, -1:]
    padded[height:] = padded[height - 1]
    return _encode(padded).tobytes()


@exact_kernel
def _encode(pixels: np.ndarray) -> np.ndarray:
    out = np.empty((len(pixels) // SIDE, pixels.shape[1] // SIDE, BLOCK_BYTES), np.uint8)
    levels = np.empty(_PIXELS, np.uint8)
    shades = np.empty(_PIXELS, np.uint8)
    stride = pixels.strides[0]
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            colours = _load_colours(pixels, SIDE * (row * stride + 3 * column), stride)
            low, high, tint, level, shade = _encode_block(colours)
            _store_bytes(levels, level)
            _store_bytes(shades, shade)
            block = out[row, column]
            tints = 0
            for channel in range(3):
                block[channel] = low[channel]
                block[3 + channel] = high[channel]
                tints |= (int(tint[channel]) & 2**TINT_BITS - 1) << TINT_BITS * channel
            block[TINT_AT] = tints & 255
            block[TINT_AT + 1] = tints >> 8
            for cells in range(SIDE // 2):
                at = 2 * SIDE * cells
                block[SHADES_AT + cells] = shades[at] | shades[at + 2] << 2 | shades[at + 4] << 4 | shades[at + 6] << 6
            for pair in range(_PIXELS // 2):
                block[LEVELS_AT + pair] = levels[2 * pair] | levels[2 * pair + 1] << 4
    return out


@exact_kernel
def _encode_block(colours: Colour) -> tuple[Colour, Colour, Colour, Square, Square]:
    """Return the two end colours, the stored tint, and each pixel's level and shade."""
    mean = _times((_total(colours[0]), _total(colours[1]), _total(colours[2])), 1 / _PIXELS)
    centred = _minus(colours, mean)
    direction = _main_direction(centred)
    along = _dot(centred, direction)
    rest = _minus(centred, _times(direction, along))
    rest = _cell_means(rest[0]), _cell_means(rest[1]), _cell_means(rest[2])
    level = _spread(along, TOP_LEVEL)
    shade = _spread(_dot(rest, _main_direction(rest)), TOP_SHADE)
    # Fitting a second time would add 0.2 dB, and half as much time again.
    low, high, tint = _fit(mean, centred, level, shade)
    rest = _minus(colours, low)
    step = _times(_minus(high, low), 1 / TOP_LEVEL)
    shading = _shading(tint)
    shade = _nearest_up_to(_cell_means(_steps(_minus(rest, _times(step, level)), shading)) + _MIDDLE_SHADE, TOP_SHADE)
    level = _nearest_up_to(_steps(_minus(rest, _times(shading, shade - _MIDDLE_SHADE)), step), TOP_LEVEL)
    return low, high, tint, level, shade


@exact_kernel
def _main_direction(centred: Colour) -> Colour:
    """Return the unit vector along which the colours vary most, by power iteration from the widest channel."""
    red, green, blue = centred
    reds = _total(red * red), _total(red * green), _total(red * blue)
    greens = reds[1], _total(green * green), _total(green * blue)
    blues = reds[2], greens[2], _total(blue * blue)
    widest = reds if reds[0] >= max(greens[1], blues[2]) else greens if greens[1] >= blues[2] else blues
    direction = _times(widest, 1.0)  # in 64 bits, which the products need
    for _ in range(2):
        direction = _dot(reds, direction), _dot(greens, direction), _dot(blues, direction)
    return _times(direction, 1 / (math.sqrt(_dot(direction, direction)) + _TINY))


@exact_kernel
def _fit(mean: Colour, centred: Colour, level: Square, shade: Square) -> tuple[Colour, Colour, Colour]:
    """Return the end colours and the tint, rounded as they are stored, that fit these levels and shades best."""
    mean_level = _total(level) / _PIXELS
    mean_shade = _total(shade) / _PIXELS
    level = level - mean_level
    shade = shade - mean_shade
    levels = _total(level * level) + _TINY
    shades = _total(shade * shade) + _TINY
    mixed = _total(level * shade)
    by_level = _total(centred[0] * level), _total(centred[1] * level), _total(centred[2] * level)
    by_shade = _total(centred[0] * shade), _total(centred[1] * shade), _total(centred[2] * shade)
    shared = mixed / levels
    shading = _times(_minus(by_shade, _times(by_level, shared)), 1 / max(shades - shared * mixed, _TINY))
    tint = _as_tint(shading[0]), _as_tint(shading[1]), _as_tint(shading[2])
    step = _times(_minus(by_level, _times(_shading(tint), mixed)), 1 / levels)
    low = _minus(_minus(mean, _times(step, mean_level)), _times(_shading(tint), mean_shade - _MIDDLE_SHADE))
    return _as_bytes(low), _as_bytes(_minus(low, _times(step, -TOP_LEVEL))), tint


@exact_kernel
def _spread(values: Square, top: int) -> Square:
    """Scale `values` to whole numbers from 0 to `top`."""
    lowest = _least(values)
    return _nearest_up_to((values - lowest) * (top / (_greatest(values) - lowest + _TINY)), top)


@exact_kernel
def _steps(colours: Colour, step: Colour) -> Square:
    """Return how many times `step` comes nearest to each of `colours`."""
    return _dot(colours, _times(step, 1 / (_dot(step, step) + _TINY**2)))


@exact_kernel
def _as_tint(shading: float) -> float:
    return math.copysign(min(np.rint(math.sqrt(abs(shading) / _TINT_UNIT)), _LARGEST_TINT), shading)


@exact_kernel
def _shading(tint: Colour) -> Colour:
    return _times((tint[0] * abs(tint[0]), tint[1] * abs(tint[1]), tint[2] * abs(tint[2])), _TINT_UNIT)


@exact_kernel
def _as_bytes(colour: Colour) -> Colour:
    red, green, blue = colour
    return np.rint(min(max(red, 0), 255)), np.rint(min(max(green, 0), 255)), np.rint(min(max(blue, 0), 255))


@exact_kernel
def _dot(left: Colour, right: Colour) -> Any:
    return left[0] * right[0] + left[1] * right[1] + left[2] * right[2]


@exact_kernel
def _minus(left: Colour, right: Colour) -> Colour:
    return left[0] - right[0], left[1] - right[1], left[2] - right[2]


@exact_kernel
def _times(colour: Colour, factor: Any) -> Colour:
    return colour[0] * factor, colour[1] * factor, colour[2] * factor


_FLOATS = ir.VectorType(ir.FloatType(), _PIXELS)
_SQUARE = Vector("Square", _FLOATS)


def _lane_by_lane(operation: Callable[..., Any]) -> Any:
    """Return a function of two squares, either of which may be a number."""

    @intrinsic
    def apply(_context: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            def as_square(value: Any, kind: Any) -> Any:
                if kind == _SQUARE:
                    return value
                return broadcast(builder, context.cast(builder, value, kind, types.float32), _PIXELS)

            return operation(builder, *map(as_square, arguments, signature.args))

        return _SQUARE(left, right), generate

    return apply


def _overload(symbol: Any, operation: Callable[..., Any]) -> None:
    apply = _lane_by_lane(operation)
    overload(symbol)(lambda left, right: (lambda left, right: apply(left, right)) if _SQUARE in (left, right) else None)


def _reduction(operation: Callable[..., Any]) -> Any:
    @intrinsic
    def reduce(_context: Any, _square: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            (values,) = arguments
            while half := values.type.count // 2:
                values = operation(builder, *(shuffled(builder, values, range(at, at + half)) for at in (0, half)))
            return builder.extract_element(values, ir.IntType(32)(0))

        return types.float32(_SQUARE), generate

    return reduce


def _smaller(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _nearest(builder: Any, values: Any, top: Any) -> Any:
    rint = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_FLOATS, [_FLOATS]), "llvm.rint.v64f32")
    return builder.call(rint, [_smaller(builder, _larger(builder, values, _FLOATS(None)), top)])


_overload(operator.add, ir.IRBuilder.fadd)
_overload(operator.sub, ir.IRBuilder.fsub)
_overload(operator.mul, ir.IRBuilder.fmul)
_total, _least, _greatest = map(_reduction, (ir.IRBuilder.fadd, _smaller, _larger))
_nearest_up_to = _lane_by_lane(_nearest)  # the nearest whole number from 0 to the second argument


@intrinsic
def _cell_means(_context: Any, _square: Any) -> Any:
    """Give each pixel the mean of its cell of 2 x 2."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (values,) = arguments
        for neighbour in (1, SIDE):
            values = builder.fadd(values, shuffled(builder, values, [lane ^ neighbour for lane in range(_PIXELS)]))
        return builder.fmul(values, _FLOATS([0.25] * _PIXELS))

    return _SQUARE(_SQUARE), generate


@intrinsic
def _load_colours(_context: Any, array: Any, _corner: Any, _stride: Any) -> Any:
    """Return the red, green and blue of a block whose rows of RGB bytes start at a flat index, `stride` apart."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, corner, stride = arguments
        row_type = vector_of(8, 3 * SIDE)
        starts = [builder.add(corner, builder.mul(stride, stride.type(row))) for row in range(SIDE)]
        rows = [builder.load(pointer_into(context, builder, array, (source, at), row_type), align=1) for at in starts]
        channels = []
        for channel in range(3):
            parts = [shuffled(builder, row, range(channel, 3 * SIDE, 3)) for row in rows]
            while len(parts) > 1:
                order = range(2 * parts[0].type.count)
                parts = [shuffled(builder, a, order, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
            channels.append(builder.uitofp(parts[0], _FLOATS))
        return context.make_tuple(builder, signature.return_type, channels)

    return types.UniTuple(_SQUARE, 3)(array, types.intp, types.intp), generate


@intrinsic
def _store_bytes(_context: Any, array: Any, _square: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = builder.trunc(builder.fptosi(arguments[1], vector_of(32, _PIXELS)), vector_of(8, _PIXELS))
        first = arguments[0], ir.IntType(32)(0)
        builder.store(values, pointer_into(context, builder, array, first, values.type), align=1)

    return types.void(array, _SQUARE), generate
