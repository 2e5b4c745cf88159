"""A pixel as one SIMD value of four floats: red, green, blue and a lane that is ignored.

LLVM vectorises loops along a row by itself, but not the sum of a few neighbouring RGB pixels.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LANES = 4
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _PixelType(types.Type):
    def __init__(self) -> None:
        super().__init__("Pixel")


_pixel = _PixelType()


@register_model(_PixelType)
class _PixelModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The vector that starts at `array[index]`, the first two arguments."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _VECTOR.as_pointer())


@intrinsic
def black(_context: Any) -> Any:
    return _pixel(), lambda *_: ir.Constant(_VECTOR, [0.0] * LANES)


@intrinsic
def load(_context: Any, array: Any, _index: Any) -> Any:
    """Four floats of a contiguous float32 array, from `index` on. Bounds are the caller's to keep."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, arguments), align=4)

    return _pixel(array, types.intp), generate


@intrinsic
def store(_context: Any, array: Any, _index: Any, _value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _pointer(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, _pixel), generate


@intrinsic
def add_product(_context: Any, _total: Any, _left: Any, _right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fadd(arguments[0], builder.fmul(*arguments[1:], flags=["contract"]), flags=["contract"])

    return _pixel(_pixel, _pixel, _pixel), generate
