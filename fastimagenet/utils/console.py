"""Log messages and progress, on stderr."""

import logging
import sys
import time
from contextlib import suppress
from typing import Self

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
        logger.handlers = [_Messages()]
        logger.propagate = False
        logger.setLevel(logging.INFO if visible else logging.CRITICAL)


PLAIN_LINE_SECONDS = 15.0


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Progress:
    """A context manager around one long job. While it is open, `print` writes above the bar."""

    def __init__(self, *, visible: bool = True) -> None:
        import rich.console  # these are slow to load, and --help does without
        import rich.progress

        self._visible = visible
        self._next_line = time.monotonic() + 2.0
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=rich.console.Console(stderr=True),
            disable=not (visible and sys.stderr.isatty()),
            transient=True,
            # Redirected output would land on stderr, which is wrong where stdout is a file or a pipe.
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task("starting", total=None)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, text: str, fraction: float | None = None, seconds_left: float | None = None) -> None:
        if fraction is not None:
            text = f"{fraction:4.0%}  {text}"
        if seconds_left is not None:
            text += f"  ETA {format_duration(seconds_left)}"
        if not self._bar.disable:
            self._bar.update(self._task, description=text, completed=fraction, total=None if fraction is None else 1)
        elif self._visible and time.monotonic() >= self._next_line:
            print(text, file=sys.stderr, flush=True)
            self._next_line = time.monotonic() + PLAIN_LINE_SECONDS


class CountingProgress(Progress):
    """Progress through images of much the same cost, of which `done` needed no work."""

    def __init__(self, verb: str, total: int, done: int = 0, *, visible: bool = True) -> None:
        super().__init__(visible=visible)
        self._verb = verb
        self._total = total
        self._done_before = done
        self._done = done
        self._started = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        rate = max(self._done - self._done_before, 1) / (time.monotonic() - self._started)
        text = f"{self._verb} {self._done:,} of {self._total:,} images  {rate:,.0f}/s"
        self.show(text, self._done / max(self._total, 1), max(self._total - self._done, 0) / rate)
