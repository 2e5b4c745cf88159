"""How a command ends when something goes wrong: one message, a non-zero status, and a traceback only for bugs."""

import errno
import os
import platform
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastimagenet.errors import LostPeerError, RestartError, StoppedError, UserError, printable
from fastimagenet.launchers.workers import WorkerFailure, launching_agent
from fastimagenet.processes import exit_with

_DISK_FULL = "Free some space and run the same command again; finished work is kept."
_REMEDIES = {errno.ENOSPC: _DISK_FULL, errno.EDQUOT: _DISK_FULL, errno.EFBIG: _DISK_FULL}
_INTERRUPTED = 130


@contextmanager
def reporting_failures(owns_process: bool) -> Iterator[None]:
    """`owns_process` says whether this command is all that the process does, so that it may start over."""
    agent = launching_agent()
    if agent:
        exit_with(agent)
    try:
        yield
    except SystemExit as stop:
        if stop.code == _INTERRUPTED and not agent:
            print("Interrupted. Finished work is kept, and the same command continues it.", file=sys.stderr)
        raise
    except Exception as error:
        message, stopped = explain(error), isinstance(error, StoppedError)
        if agent:
            _report(error, message)
        elif message is None:
            raise
        elif isinstance(error, RestartError) and owns_process and "RANK" not in os.environ:
            print(printable(f"Warning: {message}"), file=sys.stderr, flush=True)
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
        else:
            if os.environ.get("LOCAL_RANK", "0") != "0":
                time.sleep(3)  # if the first rank has the same error, torchrun ends this one before it repeats it
            print(printable(message if stopped else f"Error: {message}"), file=sys.stderr)
        sys.exit(error.status if isinstance(error, UserError) else 1)


def _report(error: Exception, message: str | None) -> None:
    """Tell our launcher, which shows the first real failure among its ranks."""
    if message:
        kinds: dict[type, Any] = {StoppedError: "stopped", RestartError: "restart", LostPeerError: "echo"}
        failure = WorkerFailure(message, kinds.get(type(error), "error"))
    else:
        rank = f"Rank {os.environ['RANK']} on {platform.node()}"
        failure = WorkerFailure(f"{rank} failed:\n{traceback.format_exc().rstrip()}", "crash")
    failure.report()


def explain(error: Exception) -> str | None:
    from fastimagenet.schedule import RecipeError

    if isinstance(error, UserError | RecipeError):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror}. {_REMEDIES.get(error.errno, 'Check the path and its permissions.')}"
    return None
