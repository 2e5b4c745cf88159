"""How fast a stored size can be read, in the way that training reads it."""

import errno
import mmap
import os
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from fastimagenet.cgroups import usable_memory
from fastimagenet.diagnostics.doctor.figures import Disk
from fastimagenet.distributed.world import World
from fastimagenet.loading.readahead import CACHEABLE_SHARE
from fastimagenet.store.reader import Column

# What Linux reads, by default, around a page that a mapping lacks.
READ_AROUND = 128 << 10
# The loader's read-ahead keeps many requests in flight.
READ_AHEAD_DEPTH = 32
MAX_READS = 50_000


def measure_disk(column: Column, workers: int, seconds: float, world: World) -> Disk:
    """All ranks read at once, each its own blocks. Nothing is dropped from the page cache."""
    nbytes, image_bytes = column.nbytes, column.nbytes / len(column)
    if nbytes < CACHEABLE_SHARE * usable_memory():
        block, threads, images_a_read = READ_AROUND, workers, min(READ_AROUND, nbytes) / image_bytes
    else:
        block, threads, images_a_read = -int(-image_bytes // mmap.PAGESIZE) * mmap.PAGESIZE, READ_AHEAD_DEPTH, 1.0
    blocks = max(len(column.data) // block, 1)
    # Other blocks at each visit, or a second one would find cached what the first has read.
    drawn = np.random.default_rng(world.from_rank(0, time.time_ns())).permutation(blocks)
    offsets = (drawn[world.rank % blocks :: world.size][:MAX_READS] * block).tolist()

    def speed(places: list[int], flags: int = 0) -> tuple[float, int]:
        """Return images/s over all ranks (0 if the file system cannot read this way), and the blocks read."""
        world.greatest(0)  # begin together
        count, elapsed = _read(column.path, flags, places, block, threads, seconds / 3)
        each = world.greatest(elapsed / count if count else float("inf"))
        return world.size * images_a_read / each, count

    now, count = speed(offsets)
    warm, _ = speed(offsets[:count])
    cold, _ = speed(offsets[::-1], os.O_DIRECT)
    return Disk(cold or None, now, warm, nbytes)


def _read(path: Path, flags: int, offsets: list[int], block: int, threads: int, seconds: float) -> tuple[int, float]:
    """How many of the blocks were read in about `seconds`, in order, and the time that it took."""
    try:
        file = os.open(path, os.O_RDONLY | flags)
    except OSError as error:
        if error.errno == errno.EINVAL:  # no O_DIRECT, as on tmpfs
            return 0, 0.0
        raise
    left, started = deque(offsets), time.perf_counter()

    def read(_: int) -> None:
        with mmap.mmap(-1, block) as buffer:  # aligned, as O_DIRECT needs
            while time.perf_counter() - started < seconds or len(left) == len(offsets):
                try:
                    os.preadv(file, [buffer], left.popleft())
                except IndexError:
                    return

    try:
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, range(threads)))
    finally:
        os.close(file)
    return len(offsets) - len(left), time.perf_counter() - started
