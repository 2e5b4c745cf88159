"""Asking the kernel for the pages of a memory-mapped file before they are read."""

import ctypes
import mmap

import numpy as np
from numba.types import int32, intp

from fastimagenet.pixels.jit import c_function, kernel

_madvise = c_function(ctypes.CDLL(None), "madvise", int32(intp, intp, int32))
_PAGE, _WILLNEED, _RANDOM = mmap.PAGESIZE, mmap.MADV_WILLNEED, mmap.MADV_RANDOM
# Linux cuts a larger request down to the disk's read-ahead size, which is this by default.
_REQUEST_BYTES = 128 << 10


@kernel
def request_pages(mapped: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
    """Start reading the bytes `starts[i]:stops[i]` of a whole mapped file, and wait for none of them."""
    base = intp(mapped.ctypes.data)
    # Otherwise a page that does come late brings its neighbours, which push out the pages that we asked for.
    _madvise(base, len(mapped), _RANDOM)
    for i in range(len(starts)):
        for start in range(starts[i] // _PAGE * _PAGE, stops[i], _REQUEST_BYTES):
            _madvise(base + start, min(stops[i] - start, _REQUEST_BYTES), _WILLNEED)
