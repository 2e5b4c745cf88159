"""When a process has to end, and when it must not."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


def exit_with(parent: int) -> None:
    """End this process soon after `parent` dies, even by `kill -9`; an orphan would hold GPUs and locks."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


@contextmanager
def undisturbed(excuse: str) -> Iterator[None]:
    """For work that an impatient second Ctrl-C must not cut short."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = [signal.signal(number, lambda *_: log.info("%s", excuse)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
