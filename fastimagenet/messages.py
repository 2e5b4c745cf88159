"""Showing the package's log messages on stderr."""

import logging
import sys
from contextlib import suppress

from fastimagenet.errors import printable


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time: a progress bar swaps it in order to stay below the text.
        prefix = "Error: " if record.levelno >= logging.ERROR else "Warning: " * (record.levelno >= logging.WARNING)
        with suppress(OSError):  # a closed terminal must not cut short saving a run or releasing its machines
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def show_messages(visible: bool, *, unless_configured: bool = False) -> None:
    """With `unless_configured`, a program that has set up logging for itself keeps its own handlers."""
    logger = logging.getLogger("fastimagenet")
    if not (unless_configured and (logger.hasHandlers() or logger.level)):
        logger.handlers, logger.propagate = [_Messages()], False
        logger.setLevel(logging.INFO if visible else logging.CRITICAL)
