"""Going on with the next path down in a new process, when trying a faster one has left this process unusable."""

import hashlib
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from fastimagenet.distributed.world import World
from fastimagenet.errors import RestartError, UserError, root_cause
from fastimagenet.training.options import Kernels
from fastimagenet.training.stopping import stop_signals

# From the fastest path down. Below the last, which is torch's kernels captured or compiled, there is the plain one.
PATHS: tuple[Kernels, ...] = get_args(Kernels)


class TrialMark:
    """A file that names the path which this rank is trying, so that the next start learns even of a hard crash."""

    def __init__(self, run: str, world: World) -> None:
        self._world = world
        name = hashlib.sha256(os.fsencode(f"{os.getuid()} {os.getcwd()} {run} {world.rank}")).hexdigest()[:16]
        self._path = Path(tempfile.gettempdir()) / f"fastimagenet-trial-{name}"

    def earlier_failure(self) -> tuple[Kernels, str] | None:
        """The lowest path on which any rank failed in the last start, and how. That counts for this start only."""
        own = self._path.read_text(errors="replace").partition("\n")[::2] if self._path.exists() else None
        self._path.unlink(missing_ok=True)
        failures = dict(filter(None, reversed(self._world.from_each(lambda: own))))
        return next(((path, failures[path]) for path in reversed(PATHS) if path in failures), None)

    @contextmanager
    def noting(self, path: Kernels) -> Iterator[None]:
        """If the process dies within this, the next start leaves out `path` and those above it."""
        self._path.write_text(f"{path}\nits process died")
        try:
            with self._removed_on_termination():
                yield
        finally:
            self._path.unlink(missing_ok=True)

    @contextmanager
    def trying(self, path: Kernels) -> Iterator[None]:
        """As `noting`, and an unforeseen error asks for a restart, since CUDA or other ranks may be stuck for good."""
        try:
            with self.noting(path):
                yield
                self._world.synchronize()  # a kernel's fault shows only later
        except UserError:
            raise
        except Exception as error:
            cause = root_cause(error)
            self._path.write_text(f"{path}\n{cause}")
            raise RestartError(
                f"The fast path failed: {cause}. The next start of this run takes the next path down."
            ) from None

    @contextmanager
    def _removed_on_termination(self) -> Iterator[None]:
        """Being stopped from outside is no fault of the fast path."""

        def terminate(number: int, _: object) -> None:
            self._path.unlink(missing_ok=True)
            signal.signal(number, before[number])
            signal.raise_signal(number)

        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {int(number): signal.signal(number, terminate) for number in stop_signals()}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
