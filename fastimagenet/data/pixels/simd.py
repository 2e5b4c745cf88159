"""SIMD values for the kernels. Left to itself, LLVM widens a resize's products to 32 bits, or stays scalar.

The bilinear filter works on 16-bit lanes, and the bicubic one on sums of floats. Arrays must be contiguous, and their
bounds are the caller's to keep.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

PAIR = 8  # lanes: two neighbouring RGB pixels, and two that are ignored
STRETCH = 32  # lanes: a stretch of a row


class Vector(types.Type):
    """A numba type for values that stay in SIMD registers, as LLVM's type `held_as`."""

    def __init__(self, name: str, held_as: Any) -> None:
        super().__init__(name)
        self.held_as = held_as


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.held_as)


def vector_of(bits: int, count: int) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


def pointer_into(context: Any, builder: Any, array_type: Any, arguments: Sequence[Any], vector: Any) -> Any:
    """Return a pointer to the `vector` that starts at a flat index of an array, which are the first `arguments`."""
    data = context.make_array(array_type)(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())


def shuffled(builder: Any, first: Any, lanes: Iterable[int], second: Any = None) -> Any:
    """Return these `lanes` of `first` and, numbered on from its last, of `second` or of zeros."""
    order = list(lanes)
    return builder.shuffle_vector(first, second or first.type(None), vector_of(32, len(order))(order))


def broadcast(builder: Any, number: Any, count: int) -> Any:
    """Return a vector with `number` in each of `count` lanes."""
    one = builder.insert_element(ir.VectorType(number.type, count)(None), number, ir.IntType(32)(0))
    return shuffled(builder, one, [0] * count)


_PAIR = Vector("Pair", vector_of(16, PAIR))
_STRETCH = Vector("Stretch", vector_of(16, STRETCH))


@intrinsic
def load_pair(_context: Any, array: Any, _index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(pointer_into(context, builder, array, arguments, vector_of(16, PAIR)), align=2)

    return _PAIR(array, types.intp), generate


@intrinsic
def load_stretch(_context: Any, array: Any, _index: Any) -> Any:
    """Bytes, each as the high half of its lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        content = builder.load(pointer_into(context, builder, array, arguments, vector_of(8, STRETCH)), align=1)
        # Not a shift, which LLVM would fold into a multiplication of 32 bits.
        interleaved = shuffled(builder, content, [each for n in range(STRETCH) for each in (STRETCH, n)])
        return builder.bitcast(interleaved, vector_of(16, STRETCH))

    return _STRETCH(array, types.intp), generate


@intrinsic
def repeat(_context: Any, _value: Any) -> Any:
    """A stretch with `value` in every lane."""
    return _STRETCH(types.uint16), lambda context, builder, signature, values: broadcast(builder, values[0], STRETCH)


@intrinsic
def weighted(_context: Any, values: Any, _weights: Any) -> Any:
    """`values * weights / 65536`, which is one instruction."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = vector_of(32, values.held_as.count)
        product = builder.mul(*(builder.zext(each, wide) for each in arguments))
        return builder.trunc(builder.lshr(product, ir.Constant(wide, [16] * wide.count)), arguments[0].type)

    return values(values, values), generate


@intrinsic
def add(_context: Any, left: Any, _right: Any) -> Any:
    return left(left, left), lambda context, builder, signature, arguments: builder.add(*arguments)


@intrinsic
def fold_pair(_context: Any, _pixels: Any) -> Any:
    """The sum of two pixels, in the first three lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.add(arguments[0], shuffled(builder, arguments[0], range(3, 3 + PAIR)))

    return _PAIR(_PAIR), generate


@intrinsic
def store(_context: Any, array: Any, _index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], pointer_into(context, builder, array, arguments, arguments[2].type), align=2)

    return types.void(array, types.intp, value), generate


TILE = 16  # bytes along each side
RUN = 3 * TILE  # lanes of a sum
_FLOATS = ir.VectorType(ir.FloatType(), TILE)
_INTEGERS = vector_of(32, TILE)
_BYTES = vector_of(8, TILE)
_SUMS = Vector("Sums", ir.ArrayType(_FLOATS, 3))  # LLVM takes a vector apart unless its length is a power of two


@intrinsic
def halves(_context: Any) -> Any:
    """Sums that start at a half, so that truncating rounds them."""
    return _SUMS(), lambda context, builder, signature, arguments: _SUMS.held_as([_FLOATS([0.5] * TILE)] * 3)


@intrinsic
def add_weighted(_context: Any, sums: Any, array: Any, _index: Any, _weight: Any) -> Any:
    """`sums + weight * array[index : index + RUN]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        totals = arguments[0]
        start = pointer_into(context, builder, array, arguments[1:], _BYTES)
        weight = broadcast(builder, arguments[3], TILE)
        for part in range(3):
            values = builder.uitofp(builder.load(builder.gep(start, [ir.IntType(32)(part)]), align=1), _FLOATS)
            product = builder.fmul(values, weight, flags=["contract"])
            total = builder.fadd(builder.extract_value(totals, part), product, flags=["contract"])
            totals = builder.insert_value(totals, total, part)
        return totals

    return sums(sums, array, types.intp, types.float32), generate


@intrinsic
def store_bytes(_context: Any, array: Any, _index: Any, sums: Any) -> Any:
    """Truncate `sums`, and clip them to bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = pointer_into(context, builder, array, arguments, _BYTES)
        for part in range(3):
            levels = builder.fptosi(builder.extract_value(arguments[2], part), _INTEGERS)
            for comparison, limit in (("<", _INTEGERS([0] * TILE)), (">", _INTEGERS([255] * TILE))):
                levels = builder.select(builder.icmp_signed(comparison, levels, limit), limit, levels)
            builder.store(builder.trunc(levels, _BYTES), builder.gep(start, [ir.IntType(32)(part)]), align=1)

    return types.void(array, types.intp, sums), generate


@intrinsic
def transpose_tile(_context: Any, source: Any, _corner: Any, _stride: Any, out: Any, _at: Any, _out_stride: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def rows_of(kind: Any, array: Any, corner: Any, stride: Any) -> list[Any]:
            starts = (builder.add(corner, builder.mul(stride, stride.type(row))) for row in range(TILE))
            return [pointer_into(context, builder, kind, (array, start), vector_of(8, TILE)) for start in starts]

        rows = [builder.load(each, align=1) for each in rows_of(source, *arguments[:3])]
        half = TILE // 2
        zips = [[start + n + side for n in range(half) for side in (0, TILE)] for start in (0, half)]
        # Each round rotates the 8 bits of a byte's row and column by one, so four rounds swap them.
        for _ in range(4):
            rows = [shuffled(builder, rows[n], lanes, rows[n + half]) for n in range(half) for lanes in zips]
        for row, pointer in zip(rows, rows_of(out, *arguments[3:]), strict=True):
            builder.store(row, pointer, align=1)

    return types.void(source, types.intp, types.intp, out, types.intp, types.intp), generate
