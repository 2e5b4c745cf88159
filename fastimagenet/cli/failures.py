"""How a command ends when something goes wrong: one message, a non-zero status, and a traceback only for bugs."""

import errno
import os
import platform
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from fastimagenet.cli.output import printable
from fastimagenet.errors import UserError
from fastimagenet.launchers.workers import WorkerFailure, launching_agent
from fastimagenet.processes import exit_with

_DISK_FULL = "Free some space and run the same command again; finished work is kept."
_REMEDIES = {errno.ENOSPC: _DISK_FULL, errno.EDQUOT: _DISK_FULL, errno.EFBIG: _DISK_FULL}
_INTERRUPTED = 130


@contextmanager
def reporting_failures() -> Iterator[None]:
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
        message = _explain(error)
        if agent:
            from fastimagenet.training.failures import is_lost_peer

            where = f"Rank {os.environ['RANK']} on {platform.node()} failed:\n"
            WorkerFailure(message or where + traceback.format_exc(), echo=is_lost_peer(error)).report()
        elif message is None:
            raise
        else:
            if os.environ.get("LOCAL_RANK", "0") != "0":
                time.sleep(3)  # if the first rank has the same error, torchrun ends this one before it repeats it
            print(f"Error: {printable(message)}", file=sys.stderr)
        sys.exit(1)


def _explain(error: Exception) -> str | None:
    from fastimagenet.schedule import RecipeError

    if isinstance(error, UserError | RecipeError):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror}. {_REMEDIES.get(error.errno, 'Check the path and its permissions.')}"
    return None
