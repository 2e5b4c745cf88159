"""Running commands in a few slots, and leaving no process behind."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastimagenet.errors import StoppedError
from fastimagenet.training.stopping import StopRequest

STOPPED = "Stopped on request. The same command continues the sweep."
_PR_SET_PDEATHSIG = 1


class Launch(NamedTuple):
    words: list[str]  # the arguments of `fastimagenet`
    environment: dict[str, str]
    log: Path


def run_in_slots(
    tasks: Iterable[int], slots: int, launch: Callable[[int, int], Launch | None], ended: Callable[[int, int], None]
) -> None:
    """Start `launch(task, slot)` for each task that gives one, and call `ended(task, exit status)`.

    A stop signal is passed on, so that the runs save, and then raises `StoppedError`. A second Ctrl-C kills them.
    """
    waiting, stopping = deque(tasks), False
    running: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
    with StopRequest() as stop:
        try:
            while running or (waiting and not stop.asked):
                if stop.asked and not stopping:
                    stopping = True
                    for _, process in running.values():
                        process.terminate()
                for slot in range(slots):
                    if slot in running and (status := running[slot][1].poll()) is not None:
                        ended(running.pop(slot)[0], status)
                    if slot not in running and waiting and not stop.asked:
                        task = waiting.popleft()
                        if command := launch(task, slot):
                            running[slot] = task, _start(command)
                time.sleep(0.05)
        finally:
            for _, process in running.values():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    if stop.asked:
        raise StoppedError(STOPPED)


def _start(launch: Launch) -> subprocess.Popen[bytes]:
    prctl = ctypes.CDLL(None).prctl
    with launch.log.open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-u", "-m", "fastimagenet", *launch.words],
            env=os.environ | launch.environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # or it would get the terminal's Ctrl-C as well as our request
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),  # for when the sweep gets kill -9
        )
