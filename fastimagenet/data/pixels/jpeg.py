"""Decoding just one region of a JPEG, with the libjpeg-turbo that Pillow's wheels carry.

Pillow decodes whole images only, one Python call at a time, so kernels call its library directly. All that is
used here is libjpeg's public interface (libjpeg.txt); test_jpeg.py holds the layouts against its headers.
"""

import ctypes
import io
from typing import Any

import llvmlite.binding
import numba
import numpy as np
import PIL.features
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numba.types import CPointer, int32, intp, uint32, void
from PIL import Image, _imaging

from fastimagenet.data.pixels.jit import CAN_CACHE, LIBJPEG_API, c_function, kernel
from fastimagenet.errors import UserError

# sizeof(struct jpeg_decompress_struct) on 64-bit systems by API version. libjpeg refuses any other figure.
DECOMPRESS_BYTES = {62: 632, 80: 656}
DECOMPRESS_FIELDS = {"err": 0, "client_data": 24, "image_width": 48, "image_height": 52, "out_color_space": 64}
ERROR_FIELDS = {"error_exit": 0, "output_message": 16, "num_warnings": 128}
JCS_EXT_RGB = 6

_INSTALL_PILLOW = "Install Pillow's own wheel: pip install --force-reinstall --only-binary :all: pillow"
if not PIL.features.check_feature("libjpeg_turbo") or LIBJPEG_API not in DECOMPRESS_BYTES:
    raise UserError(f"This Pillow was built without libjpeg-turbo, which the loader decodes with. {_INSTALL_PILLOW}")
_STRUCT_BYTES = DECOMPRESS_BYTES[LIBJPEG_API]

# One block holds a decoder: jpeg_decompress_struct, jpeg_error_mgr, a jmp_buf, and our arguments by reference.
_ERRORS = 1024
_JUMP = 1536
_COLUMNS = 2560
_END = 2576
_FIELDS = {
    **DECOMPRESS_FIELDS,
    **{name: _ERRORS + offset for name, offset in ERROR_FIELDS.items()},
    "first_column": _COLUMNS,
    "columns": _COLUMNS + 4,
}
_NARROW = {"image_width", "image_height", "out_color_space", "first_column", "columns"}
_DECODER = np.dtype(
    {
        "names": list(_FIELDS),
        "offsets": list(_FIELDS.values()),
        "formats": [np.uint32 if name in _NARROW else np.intp for name in _FIELDS],
        "itemsize": _END,
    }
)

# A look-up in Pillow's extension module also searches the libraries that it was linked with.
_libjpeg = ctypes.CDLL(_imaging.__file__)
_libc = ctypes.CDLL(None)
_std_error = c_function(_libjpeg, "jpeg_std_error", intp(intp))
_create = c_function(_libjpeg, "jpeg_CreateDecompress", void(intp, int32, intp))
_memory_source = c_function(_libjpeg, "jpeg_mem_src", void(intp, intp, intp))
_read_header = c_function(_libjpeg, "jpeg_read_header", int32(intp, int32))
_start = c_function(_libjpeg, "jpeg_start_decompress", int32(intp))
_crop_scanline = c_function(_libjpeg, "jpeg_crop_scanline", void(intp, intp, intp))
_skip_scanlines = c_function(_libjpeg, "jpeg_skip_scanlines", uint32(intp, uint32))
_read_scanlines = c_function(_libjpeg, "jpeg_read_scanlines", uint32(intp, intp, uint32))
_destroy = c_function(_libjpeg, "jpeg_destroy_decompress", void(intp))
_longjmp = c_function(_libc, "_longjmp", void(intp, int32))
_SETJMP = c_function(_libc, "_setjmp", int32(intp)).symbol

_CLIENT_DATA_WORD = DECOMPRESS_FIELDS["client_data"] // 8
# Chroma is interpolated from its neighbours, so a region's edge is exact only with this many columns beside it.
_CHROMA_MARGIN = 2
_WIDEST_BLOCK = 32
# libjpeg-turbo leaves its fast Huffman path this far from the end of its input: a quarter of a small JPEG. Callers
# that can should pass that many more bytes, of anything; decoding stops at the image's own end marker.
SLACK_BYTES = 4096


@intrinsic
def _setjmp(_context: Any, _buffer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        prototype = ir.FunctionType(ir.IntType(32), [arguments[0].type])
        function = cgutils.get_or_insert_function(builder.module, prototype, _SETJMP)
        function.attributes.add("returns_twice")
        return builder.call(function, arguments)

    return int32(intp), generate


@numba.cfunc(void(CPointer(intp)), cache=CAN_CACHE)
def _on_error(decoder: Any) -> None:
    # libjpeg's own handler ends the process, and one that returns leaves it running on broken state.
    _longjmp(decoder[_CLIENT_DATA_WORD], 1)


@numba.cfunc(void(intp), cache=CAN_CACHE)
def _on_message(decoder: int) -> None:
    """Keeps libjpeg off stderr; its warnings are still counted."""


def _callback(name: str, function: Any) -> Any:
    """Lets cached kernels take the address of `function`, which differs in every process."""
    symbol = f"fastimagenet_{name}"
    llvmlite.binding.add_symbol(symbol, function.address)

    @intrinsic
    def address(_context: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            declared = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), []), symbol)
            return builder.ptrtoint(declared, context.get_value_type(intp))

        return intp(), generate

    return address


_error_handler = _callback("on_error", _on_error)
_message_handler = _callback("on_message", _on_message)


@kernel
def decode_region(
    jpeg: np.ndarray, height: int, width: int, top: int, bottom: int, left: int, right: int
) -> tuple[np.ndarray, int]:
    """Rows `top:bottom` of a `height` x `width` JPEG, as rows of RGB bytes that cover columns `left:right`.

    Also returns the image column at which those rows start, or -1 if the JPEG is damaged, has another shape or
    is of a kind (CMYK, 12-bit) that does not decode to RGB. The pixels equal those of a whole decode.
    """
    left = max(left - _CHROMA_MARGIN, 0)
    right = min(right + _CHROMA_MARGIN, width)
    # libjpeg moves the left edge back to a block boundary.
    pixels = np.empty((bottom - top, 3 * (right - max(left - _WIDEST_BLOCK, 0))), np.uint8)
    rows = np.empty(bottom - top, np.intp)
    for row in range(len(rows)):
        rows[row] = pixels.ctypes.data + row * pixels.strides[0]
    decoder = np.zeros(1, _DECODER)
    address = intp(decoder.ctypes.data)
    state = decoder[0]
    state["err"] = _std_error(address + _ERRORS)
    state["error_exit"] = _error_handler()
    state["output_message"] = _message_handler()
    state["client_data"] = address + _JUMP
    state["first_column"] = left
    state["columns"] = right - left
    whole = _decode(state, address, jpeg.ctypes.data, len(jpeg), height, width, top, rows.ctypes.data, len(rows))
    _destroy(address)
    # Reading the arrays here also keeps numba from freeing them while libjpeg holds their addresses.
    whole = whole and decoder[0]["num_warnings"] == 0 and rows[0] != 0
    return pixels, intp(decoder[0]["first_column"]) if whole else -1


@kernel
def _decode(
    state: Any, decoder: int, jpeg: int, length: int, height: int, width: int, top: int, rows: int, count: int
) -> bool:
    # An error jumps back here, past any clean-up, so this function owns no arrays.
    if _setjmp(decoder + _JUMP):
        return False
    _create(decoder, LIBJPEG_API, _STRUCT_BYTES)
    _memory_source(decoder, intp(jpeg), length)
    _read_header(decoder, 1)
    if state["image_height"] != height or state["image_width"] != width:
        return False
    state["out_color_space"] = JCS_EXT_RGB
    _start(decoder)
    _crop_scanline(decoder, decoder + _COLUMNS, decoder + _COLUMNS + 4)
    _skip_scanlines(decoder, top)
    done = 0
    while done < count:
        read = _read_scanlines(decoder, intp(rows) + 8 * done, count - done)
        if read == 0:
            return False
        done += read
    return True


def _check_decoder() -> None:
    """Decode a known JPEG, so that a fault of the installation is never taken for damage to the user's images."""
    side = 16
    saved = io.BytesIO()
    Image.frombytes("RGB", (side, side), bytes(range(256)) * 3).save(saved, "JPEG")
    pixels, left = decode_region(np.frombuffer(saved.getvalue(), np.uint8), side, side, 0, side, 0, side)
    if left != 0 or pixels.tobytes() != Image.open(saved).tobytes():
        raise UserError(
            "fastimagenet's JPEG decoder does not work with this Pillow's libjpeg; your images are not at fault. "
            f"{_INSTALL_PILLOW}"
        )


_check_decoder()
