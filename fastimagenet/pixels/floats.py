"""SIMD operations for bicubic resizing: sums of bytes in float32, and transposing a tile of bytes.

Arrays must be contiguous, and their bounds are the caller's to keep.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from fastimagenet.pixels.vectors import pointer_into, shuffled, vector_of

TILE = 16  # bytes along each side
RUN = 3 * TILE  # lanes of a sum
_FLOATS, _INTEGERS, _BYTES = ir.VectorType(ir.FloatType(), TILE), vector_of(32, TILE), vector_of(8, TILE)
_SUMS = ir.ArrayType(_FLOATS, 3)  # LLVM takes a vector apart unless its length is a power of two


class _Sums(types.Type):
    def __init__(self) -> None:
        super().__init__("Sums")


@register_model(_Sums)
class _SumsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, sums: _Sums) -> None:
        super().__init__(manager, sums, _SUMS)


@intrinsic
def halves(_context: Any) -> Any:
    """Sums that start at a half, so that truncating rounds them."""
    return _Sums()(), lambda context, builder, signature, arguments: _SUMS([_FLOATS([0.5] * TILE)] * 3)


@intrinsic
def add_weighted(_context: Any, sums: Any, array: Any, _index: Any, _weight: Any) -> Any:
    """`sums + weight * array[index : index + RUN]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        totals, start = arguments[0], pointer_into(context, builder, array, arguments[1:], _BYTES)
        weight = shuffled(builder, builder.insert_element(_FLOATS(None), arguments[3], ir.IntType(32)(0)), [0] * TILE)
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

        rows, half = [builder.load(each, align=1) for each in rows_of(source, *arguments[:3])], TILE // 2
        zips = [[start + n + side for n in range(half) for side in (0, TILE)] for start in (0, half)]
        # Each round rotates the 8 bits of a byte's row and column by one, so four rounds swap them.
        for _ in range(4):
            rows = [shuffled(builder, rows[n], lanes, rows[n + half]) for n in range(half) for lanes in zips]
        for row, pointer in zip(rows, rows_of(out, *arguments[3:]), strict=True):
            builder.store(row, pointer, align=1)

    return types.void(source, types.intp, types.intp, out, types.intp, types.intp), generate
