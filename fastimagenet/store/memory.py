"""Sharing memory among prep's workers, so that huge images take turns."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager

SHARED_BYTES = 1 << 30
# A 12-megapixel photograph is below this, so that usual sets use every core.
UNCOUNTED_BYTES = 64 << 20


class MemoryBudget:
    """Memory that the workers share. Create it before they fork. If one dies, the pool ends the rest."""

    def __init__(self, nbytes: int = SHARED_BYTES) -> None:
        context = multiprocessing.get_context("fork")
        self._total, self._free, self._changed = nbytes, context.RawValue("q", nbytes), context.Condition()

    @contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        """Wait until `nbytes` are free. More than the whole budget waits for all of it."""
        if nbytes <= UNCOUNTED_BYTES:
            yield
            return
        share = min(nbytes, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._free.value >= share)
            self._free.value -= share
        try:
            yield
        finally:
            with self._changed:
                self._free.value += share
                self._changed.notify_all()
