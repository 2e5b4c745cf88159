"""The operations that augmentations are made of, and a CPU's kernel for them, with Pillow's arithmetic.

An operation is a row of `COLUMNS` numbers: its kind, and then what the kind's comment names.
"""

from enum import IntEnum, auto
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32, intp, types, uint32, uintp
from numba.extending import intrinsic

from fastimagenet.data.pixels.jit import exact_kernel
from fastimagenet.data.pixels.simd import broadcast, pointer_into, shuffled, vector_of

COLUMNS = 8
BOX_BITS = 24  # a box filter's weights add up to 2 to this power
_MARGIN = 2  # pixels beyond each edge that a filter reads


class Kind(IntEnum):
    IDENTITY = auto()
    # From here to EQUALIZE, each channel's grey levels are looked up in a table.
    POSTERIZE = auto()  # the bits to keep
    SOLARIZE = auto()  # the level from which to invert
    SOLARIZE_ADD = auto()  # what to add to levels below 128
    BRIGHTNESS = auto()  # the image's own weight in a blend, as for CONTRAST, SATURATION and SHARPNESS
    CONTRAST = auto()
    AUTOCONTRAST = auto()
    EQUALIZE = auto()
    SATURATION = auto()
    SHARPNESS = auto()
    BOX_ACROSS = auto()  # the weights of the pixel, of its neighbours, and of theirs
    BOX_DOWN = auto()
    BILINEAR = auto()  # the 2 x 3 matrix from an output's x and y to the input's, and the colour outside as 0xBBGGRR
    BICUBIC = auto()
    NEAREST = auto()  # only in torchvision's RandAugment, which has no need of this kernel


# For each power of the distance from the second of four pixels, its share in their weights.
_FILTERS = np.array(
    [
        [[0, 1, 0, 0], [0, -1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]],
        [[0, 1, 0, 0], [-1, 0, 1, 0], [2, -2, 1, -1], [-1, 1, -1, 1]],
    ],
    np.float32,
)


def apply_operations(pixels: np.ndarray, operations: np.ndarray) -> None:
    """Change contiguous N x H x W x 3 bytes in place, by each image's operations in turn."""
    count, height, width, _ = pixels.shape
    padded = np.empty((height + 2 * _MARGIN + 1, 3 * (width + 2 * _MARGIN)), np.uint8)  # SIMD loads overrun a row
    tables = np.empty((3, 256), np.int64)
    _operate(pixels.reshape(count, height, 3 * width), operations, _FILTERS, padded, tables)


@exact_kernel
def _operate(
    images: np.ndarray, operations: np.ndarray, filters: np.ndarray, padded: np.ndarray, tables: np.ndarray
) -> None:
    for n in range(len(images)):
        image = images[n]
        for turn in range(operations.shape[1]):
            operation = operations[n, turn]
            kind = intp(operation[0])
            if kind == Kind.IDENTITY:
                continue
            if kind <= Kind.EQUALIZE:
                _relevel(image, kind, operation[1], tables)
            elif kind == Kind.SATURATION:
                _saturate(image, float32(operation[1]))
            else:
                _pad(image, padded)
                if kind == Kind.SHARPNESS:
                    _sharpen(padded, float32(operation[1]), image)
                elif kind <= Kind.BOX_DOWN:
                    _box_filter(padded, kind == Kind.BOX_DOWN, operation, image)
                else:
                    _warp(padded, filters[kind - Kind.BILINEAR.value], operation, image)


@exact_kernel
def _grey(row: np.ndarray, x: int) -> Any:
    red = uintp(3 * x)
    return int32((19595 * row[red] + 38470 * row[red + uintp(1)] + 7471 * row[red + uintp(2)] + 0x8000) >> 16)


@exact_kernel
def _blend(level: Any, other: Any, factor: Any) -> Any:
    """Truncates, as torchvision does on tensors and Pillow did when the recipes came out. Pillow 13.1 rounds."""
    value = float32(other) + factor * (float32(level) - float32(other))
    return int32(value if 0 < value < 255 else float32(255) if value > 0 else float32(0))


@exact_kernel
def _relevel(image: np.ndarray, kind: int, amount: float, tables: np.ndarray) -> None:
    width = image.shape[1] // 3
    if kind >= Kind.AUTOCONTRAST:
        _tabulate_from_histograms(image, kind == Kind.EQUALIZE, tables)
    else:
        total = 0
        for y in range(len(image) if kind == Kind.CONTRAST else 0):
            row = image[y]
            for x in range(width):
                total += _grey(row, x)
        mean = intp(total / (len(image) * width) + 0.5)
        for level in range(256):
            if kind == Kind.POSTERIZE:
                new = level & (0xFF00 >> intp(amount))
            elif kind == Kind.SOLARIZE:
                new = level if level < amount else 255 - level
            elif kind == Kind.SOLARIZE_ADD:
                new = level + intp(amount) if level < 128 else level
            else:
                new = _blend(level, mean, float32(amount))
            for channel in range(3):
                tables[channel, level] = new
    for y in range(len(image)):
        row = image[y]
        for x in range(width):
            for channel in range(3):
                row[uintp(3 * x + channel)] = tables[channel, row[uintp(3 * x + channel)]]


@exact_kernel
def _tabulate_from_histograms(image: np.ndarray, equalize: bool, tables: np.ndarray) -> None:
    """`tables` first holds the counts of the levels, and then what the levels become."""
    for channel in range(3):
        for level in range(256):
            tables[channel, level] = 0
    for y in range(len(image)):
        row = image[y]
        for x in range(len(row) // 3):
            for channel in range(3):
                tables[channel, row[uintp(3 * x + channel)]] += 1
    for channel in range(3):
        table = tables[channel]
        darkest = 0
        while not table[darkest]:
            darkest += 1
        lightest = 255
        while not table[lightest]:
            lightest -= 1
        step = (image.size // 3 - table[lightest]) // 255
        darker = step // 2
        for level in range(256):
            new = level
            if equalize and step:
                new = darker // step
                darker += table[level]
            elif not equalize and lightest > darkest:
                scale = 255 / (lightest - darkest)
                new = intp(level * scale - darkest * scale)
            table[level] = new if new < 255 else 255


@exact_kernel
def _saturate(image: np.ndarray, factor: Any) -> None:
    for y in range(len(image)):
        row = image[y]
        for x in range(len(row) // 3):
            grey = _grey(row, x)
            for channel in range(3):
                row[uintp(3 * x + channel)] = _blend(row[uintp(3 * x + channel)], grey, factor)


@exact_kernel
def _pad(image: np.ndarray, padded: np.ndarray) -> None:
    """Copy `image` into `padded`, and repeat its edges round it."""
    height, length = image.shape
    for y in range(-_MARGIN, height + _MARGIN):
        row = image[0 if y < 0 else y if y < height else height - 1]
        out = padded[y + _MARGIN]
        for i in range(length):
            out[uintp(3 * _MARGIN + i)] = row[uintp(i)]
        for i in range(3 * _MARGIN):
            out[i] = row[i % 3]
            out[3 * _MARGIN + length + i] = row[length - 3 + i % 3]


@exact_kernel
def _sharpen(padded: np.ndarray, factor: Any, image: np.ndarray) -> None:
    """Blend all but the edges with the rounded mean of 3 x 3 pixels, of which the centre counts five times."""
    for y in range(1, len(image) - 1):
        out = image[y]
        above = padded[y + _MARGIN - 1]
        row = padded[y + _MARGIN]
        below = padded[y + _MARGIN + 1]
        for i in range(len(out) - 6):
            level = row[uintp(i + 3 * _MARGIN + 3)]
            total = 4 * level + 6
            for column in range(_MARGIN, _MARGIN + 3):
                at = uintp(i + 3 * column)
                total += above[at] + row[at] + below[at]
            out[uintp(i + 3)] = _blend(level, int32(uint32(total) // uint32(13)), factor)


@exact_kernel
def _box_filter(padded: np.ndarray, down: bool, operation: np.ndarray, image: np.ndarray) -> None:
    own = uint32(operation[1])
    near = uint32(operation[2])
    far = uint32(operation[3])
    step = padded.shape[1] if down else 3
    source = padded.reshape(-1)
    for y in range(len(image)):
        out = image[y]
        start = (y + _MARGIN) * padded.shape[1] + 3 * _MARGIN
        for i in range(len(out)):
            at = start + i
            total = own * source[uintp(at)] + near * (source[uintp(at - step)] + source[uintp(at + step)])
            total += far * (source[uintp(at - 2 * step)] + source[uintp(at + 2 * step)])
            out[uintp(i)] = uint32(total + uint32(1 << BOX_BITS - 1)) >> uint32(BOX_BITS)


@exact_kernel
def _warp(padded: np.ndarray, powers: np.ndarray, operation: np.ndarray, image: np.ndarray) -> None:
    height = len(image)
    width = image.shape[1] // 3
    stride = padded.shape[1]
    a, b, c, d, e, f = operation[1], operation[2], operation[3], operation[4], operation[5], operation[6]
    fill = int32(operation[7])
    corners = np.empty(width, np.int32)  # in `padded`, of each 4 x 4 pixels, or -1 outside the image
    fractions = np.empty((2, width), np.float32)
    for y in range(height):
        for x in range(width):  # a loop of its own, so that it is vectorised
            across = a * (x + 0.5) + b * (y + 0.5) + c
            down = d * (x + 0.5) + e * (y + 0.5) + f
            left = np.floor(across + 0.5)
            top = np.floor(down + 0.5)
            within = (across >= 0) & (across < width) & (down >= 0) & (down < height)
            corners[x] = top * stride + 3 * left if within else -1.0
            fractions[0, x] = across + 0.5 - left
            fractions[1, x] = down + 0.5 - top
        out = image[y]
        for x in range(width):
            colour = fill
            if corners[x] >= 0:
                colour = _interpolate(padded, corners[x], stride, powers, fractions[0, x], fractions[1, x])
            for channel in range(3):
                out[uintp(3 * x + channel)] = colour >> 8 * channel


@intrinsic
def _interpolate(_context: Any, padded: Any, _corner: Any, _stride: Any, powers: Any, _across: Any, _down: Any) -> Any:
    """The truncated colour between the middle four of 4 x 4 pixels, as 0x..BBGGRR. A row of them fits one vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pixels, corner, stride, coefficients, across, down = arguments
        four, sixteen = (ir.VectorType(ir.FloatType(), count) for count in (4, 16))

        def add_product(total: Any, left: Any, right: Any) -> Any:
            return builder.fadd(total, builder.fmul(left, right, flags=["contract"]), flags=["contract"])

        def weights_at(distance: Any) -> Any:
            starts = [
                pointer_into(context, builder, powers, (coefficients, corner.type(4 * n)), four) for n in range(4)
            ]
            *lower, weights = (builder.load(start, align=4) for start in starts)
            for each in reversed(lower):
                weights = add_product(each, weights, broadcast(builder, distance, 4))
            return weights

        row_weights = weights_at(down)
        columns = sixteen([-0.0] * 16)
        for n in range(4):
            at = builder.add(corner, builder.mul(stride, stride.type(n)))
            row = builder.load(pointer_into(context, builder, padded, (pixels, at), vector_of(8, 16)), align=1)
            columns = add_product(columns, builder.uitofp(row, sixteen), shuffled(builder, row_weights, [n] * 16))
        column_weights = weights_at(across)
        colour = four([2.0**-12] * 4)  # or rounding errors would darken a flat area by a level
        for n in range(4):
            column = shuffled(builder, columns, range(3 * n, 3 * n + 4))
            colour = add_product(colour, column, shuffled(builder, column_weights, [n] * 4))
        levels = builder.fptosi(colour, vector_of(32, 4))
        for comparison, limit in (("<", levels.type([0] * 4)), (">", levels.type([255] * 4))):
            levels = builder.select(builder.icmp_signed(comparison, levels, limit), limit, levels)
        return builder.bitcast(builder.trunc(levels, vector_of(8, 4)), ir.IntType(32))

    return types.int32(padded, types.intp, types.intp, powers, types.float32, types.float32), generate
