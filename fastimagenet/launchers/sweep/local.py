"""Carrying out a sweep's runs on this machine."""

import ctypes
import logging
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fastimagenet.distributed.ranks import DeviceChoice
from fastimagenet.errors import StoppedError, UserError, printable
from fastimagenet.launchers.local import count_processes
from fastimagenet.launchers.sweep.plan import Plan, SweepRun, describe_outcome
from fastimagenet.runs.run_folder import CONSOLE_LOG
from fastimagenet.training.stopping import StopRequest
from fastimagenet.utils.files import sole_writer
from fastimagenet.utils.limits import available_cpus

log = logging.getLogger(__name__)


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
    waiting = deque(tasks)
    stopping = False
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


# Each run has its own copy of torch, the network and its activations, so memory gives out before a server's cores do.
MAX_DEFAULT_CPU_JOBS = 8


@dataclass(frozen=True)
class Slot:
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them
    cores: int  # for each of the run's processes

    def environment(self) -> dict[str, str]:
        threads = os.environ.get("OMP_NUM_THREADS") or str(1 if self.gpus else self.cores)
        return {"OMP_NUM_THREADS": threads} | ({"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {})

    def command(self) -> list[str]:
        if len(self.gpus) > 1:
            return ["launch", "one-machine", f"--gpus={len(self.gpus)}"]
        return ["train", f"--device={'cuda' if self.gpus else 'cpu'}"]


def make_slots(device: DeviceChoice, jobs: int | None, gpus_per_run: int) -> list[Slot]:
    """Slots do not depend on how many runs are left, so that the times of all runs can be compared."""
    gpus = _visible_gpus(device)
    if gpus_per_run > max(len(gpus), 1):
        raise UserError(f"--gpus-per-run is {gpus_per_run}, and the sweep has {len(gpus)} GPUs. Lower it.")
    groups = [tuple(gpus[n * gpus_per_run :][:gpus_per_run]) for n in range(len(gpus) // gpus_per_run)]
    jobs = jobs or len(groups) or min(available_cpus(), MAX_DEFAULT_CPU_JOBS)
    cores = max(available_cpus() // (jobs * gpus_per_run), 1)
    return [Slot(groups[number % len(groups)] if groups else (), cores) for number in range(jobs)]


def _visible_gpus(device: DeviceChoice) -> list[str]:
    if device == "cpu":
        return []
    import torch

    if device == "auto" and not torch.cuda.device_count():
        return []
    count = count_processes(None, None)
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [each.strip() for each in named.split(",")][:count] if named else [*map(str, range(count))]


class LocalSweep:
    log_name = CONSOLE_LOG

    def __init__(self, plan: Plan, slots: Sequence[Slot], workers: int | None, options: Sequence[str]) -> None:
        """`options` are further words for `fastimagenet train`."""
        self._plan = plan
        self._slots = slots
        self._workers = workers
        self._options = options

    def dry_run(self) -> None:
        runs = self._plan.remaining()
        print(f"# {len(runs)} of {len(self._plan.runs)} runs to do, up to {len(self._slots)} at once.")
        for run in runs:
            print(printable(shlex.join(["fastimagenet", *self._words(run, self._slots[0], run.setting.words)])))

    def run(self) -> None:
        with sole_writer(self._plan.out), tempfile.TemporaryDirectory(prefix="fastimagenet-") as scratch:
            runs = self._plan.remaining()
            ended = []
            changes: list[str] = []
            log.info("%d of %d runs to do, up to %d at once.", len(runs), len(self._plan.runs), len(self._slots))

            def launch(number: int, slot_number: int) -> Launch | None:
                run = runs[number]
                slot = self._slots[slot_number]
                if change := self._plan.inputs.changed_for(run.setting):
                    changes.append(change)
                    return None
                recipe, environment = self._plan.inputs.copy_for(run.setting, Path(scratch, str(number)))
                run.folder.mkdir(exist_ok=True)
                log.info("%s %s.", "Starting" if run.state == "new" else "Resuming", run.folder.name)
                words = self._words(run, slot, [f"--schedule={recipe}"])
                return Launch(words, slot.environment() | environment, run.folder / CONSOLE_LOG)

            def tell(number: int, status: int) -> None:
                ended.append(run := runs[number])
                outcome = describe_outcome(run, run.folder / CONSOLE_LOG, _failure(status))
                log.info("[%d/%d] %s %s", len(ended), len(runs), run.folder.name, outcome)

            run_in_slots(range(len(runs)), len(self._slots), launch, tell)
        if changes:
            raise UserError(
                f"{changes[0]} So the sweep left out {len(changes)} of the runs. Restore it, or choose another --out."
            )

    def _words(self, run: SweepRun, slot: Slot, schedule: Sequence[str]) -> list[str]:
        own = [f"--seed={run.seed}", f"--out={run.folder}", f"--workers={self._workers or slot.cores}"]
        return [*slot.command(), self._plan.data, *schedule, *own, *self._options]


def _failure(status: int) -> str | None:
    if status in (StoppedError.status, -signal.SIGTERM):
        return None
    return f"was killed by signal {-status}" if status < 0 else "failed"
