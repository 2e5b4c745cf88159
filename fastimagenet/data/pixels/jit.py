"""How kernels are compiled and cached, and how they reach C libraries."""

import ctypes
import logging
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import llvmlite.binding
import numba
from numba import types
from PIL import __version__ as pillow_version
from PIL import _imaging

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels are compiled for one version of libjpeg's interface. PyPI's Pillow has 62, and conda-forge's 80.
LIBJPEG_API = round(10 * float(getattr(_imaging, "jpeglib_version", 0)))
# Earlier versions resize across and then down. Bicubic crops follow the one that is installed, as timm's would.
PILLOW_CHOOSES_ORDER = int(pillow_version.split(".")[0]) >= 13
_SOURCE_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


def _can_cache() -> bool:
    """Not in a read-only installation without a home folder, as in many containers."""
    try:
        numba.njit(cache=True)(_can_cache)
    except RuntimeError:
        logging.getLogger(__name__).warning("Kernels are compiled at every start. Set NUMBA_CACHE_DIR to keep them.")
        return False
    return True


CAN_CACHE = _can_cache()


def kernel(function: Function) -> Function:
    """Compile `function` to run without the GIL, and keep the result on disk."""
    return _compiled(function, fastmath={"contract"})


def exact_kernel(function: Function) -> Function:
    """A kernel that fuses no multiplication with an addition, so that its floats are the same on every processor."""
    return _compiled(function, fastmath=False, forceinline=True)  # a call would pass SIMD values through memory


def _compiled(function: Function, **options: Any) -> Function:
    # numba's cache notices edits to the function's own file only. Naming it after this whole package and the
    # library keeps a caller from running a stale copy of a kernel that changed.
    function.__qualname__ += f"_{_SOURCE_DIGEST:08x}_{LIBJPEG_API}_{PILLOW_CHOOSES_ORDER:d}"
    return numba.njit(nogil=True, cache=CAN_CACHE, error_model="numpy", no_cfunc_wrapper=True, **options)(function)


def is_cached(compiled: Any) -> bool:
    """Whether the cache has a kernel, in this version and for some types."""
    return any(Path(compiled.stats.cache_path).glob(f"*.{compiled.py_func.__qualname__}-*.nbi"))


def c_function(library: ctypes.CDLL, name: str, signature: Any) -> Any:
    """A C function for kernels to call. It is linked by name at load time, so its callers can be cached."""
    symbol = f"fastimagenet_{name}"
    llvmlite.binding.add_symbol(symbol, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    return types.ExternalFunction(symbol, signature)
