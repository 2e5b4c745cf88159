"""A store's bytes in memory: asking for their pages ahead, and comparing them with their checksums."""

import ctypes
import mmap

import numpy as np
from isal import isal_zlib
from numba.types import int32, intp, uint32, uint64

from fastimagenet.data.pixels.jit import c_function, kernel

# ISA-L's SIMD version of zlib's CRC-32. Through Python, each image would take the GIL from the training loop.
_crc32 = c_function(ctypes.CDLL(isal_zlib.__file__), "crc32_gzip_refl", uint32(uint32, intp, uint64))


@kernel
def check_items(data: np.ndarray, index: np.ndarray, positions: np.ndarray, sound: np.ndarray) -> int:
    """Check the items at `positions` that are not yet known to be `sound`, and mark those that are.

    Returns -1, or the first `i` for which the item at `positions[i]` is damaged.
    """
    failed = -1
    for i in range(len(positions)):
        if not sound[positions[i]]:
            record = index[positions[i]]
            offset = intp(record["offset"])
            length = intp(record["length"])
            within = 0 <= offset <= len(data) - length
            if within and _crc32(0, intp(data.ctypes.data) + offset, length) == record["crc"]:
                sound[positions[i]] = True
            elif failed < 0:
                failed = i
    return failed


_madvise = c_function(ctypes.CDLL(None), "madvise", int32(intp, intp, int32))
_PAGE = mmap.PAGESIZE
_WILLNEED = mmap.MADV_WILLNEED
_RANDOM = mmap.MADV_RANDOM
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
