"""Carrying out a sweep's runs on this machine."""

import ctypes
import itertools
import logging
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fastimagenet.distributed.ranks import DeviceChoice
from fastimagenet.errors import StoppedError, UserError, printable
from fastimagenet.launchers import code
from fastimagenet.launchers.local import count_processes
from fastimagenet.launchers.sweep.plan import STOPPED, Sweep, SweepRun
from fastimagenet.recipe import dump_recipe
from fastimagenet.runs.run_folder import CONSOLE_LOG
from fastimagenet.training.stopping import StopRequest
from fastimagenet.utils.files import sole_writer
from fastimagenet.utils.limits import available_cpus

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1
Running = dict[int, tuple[SweepRun, subprocess.Popen[bytes]]]  # by slot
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


class LocalSweep:
    log_name = CONSOLE_LOG

    def __init__(self, sweep: Sweep, jobs: int | None, gpus_per_run: int) -> None:
        self._sweep = sweep
        self._slots = make_slots(sweep.job.options.device, jobs, gpus_per_run)
        # Read now, so that the user may edit the code while the sweep goes on.
        self._files = {point: code.collect(point.recipe, limited=False) for point in sweep.points}

    def dry_run(self) -> None:
        runs = self._sweep.remaining()
        print(f"# {len(runs)} of {len(self._sweep.runs)} runs to do, up to {len(self._slots)} at once.")
        for run in runs:
            print(printable(shlex.join(["fastimagenet", *self._words(run, self._slots[0], run.point.words)])))

    def run(self) -> None:
        """A stop signal is passed on, so that the runs save, and raises `StoppedError`. A second Ctrl-C kills them."""
        running: Running = {}
        scratch = tempfile.TemporaryDirectory(prefix="fastimagenet-")
        with scratch, sole_writer(self._sweep.out), StopRequest() as stop:
            try:
                refusals = self._fill_slots(running, stop, Path(scratch.name))
            finally:
                for _, process in running.values():
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        if stop.asked:
            raise StoppedError(STOPPED)
        if refusals:
            raise UserError(
                f"{refusals[0]} So the sweep left out {len(refusals)} of the runs. Restore it, or choose another --out."
            )

    def _fill_slots(self, running: Running, stop: StopRequest, scratch: Path) -> list[UserError]:
        """Start a run whenever a slot is free, until all have ended. Return why some were not started."""
        waiting = deque(self._sweep.remaining())
        total = len(waiting)
        ended = itertools.count(1)
        refusals = []
        stopping = False
        log.info("%d of %d runs to do, up to %d at once.", total, len(self._sweep.runs), len(self._slots))
        while running or (waiting and not stop.asked):
            if stop.asked and not stopping:
                stopping = True
                for _, process in running.values():
                    process.terminate()
            for number, slot in enumerate(self._slots):
                if number in running and (status := running[number][1].poll()) is not None:
                    run, _ = running.pop(number)
                    outcome = run.outcome(CONSOLE_LOG, _failure(status))
                    log.info("[%d/%d] %s %s", next(ended), total, run.folder.name, outcome)
                if number not in running and waiting and not stop.asked:
                    run = waiting.popleft()
                    try:
                        running[number] = run, self._start(run, slot, scratch / run.folder.name)
                    except UserError as error:
                        refusals.append(error)
            time.sleep(0.05)
        return refusals

    def _start(self, run: SweepRun, slot: Slot, scratch: Path) -> subprocess.Popen[bytes]:
        self._sweep.require_same_inputs(run.point)
        scratch.mkdir()
        schedule = scratch / "schedule.toml"
        schedule.write_text(dump_recipe(run.point.recipe), encoding="utf-8")
        folders = code.unpack(self._files[run.point], run.point.recipe, scratch)
        # As a variable, which reaches the ranks of `launch one-machine` too.
        imports = {"PYTHONPATH": code.search_path(folders), "PYTHONSAFEPATH": "1"} if folders else {}
        log.info("%s %s.", "Starting" if run.state == "new" else "Resuming", run.folder.name)
        run.make_folder()
        prctl = ctypes.CDLL(None).prctl
        with (run.folder / CONSOLE_LOG).open("ab") as output:
            return subprocess.Popen(
                [sys.executable, "-u", "-m", "fastimagenet", *self._words(run, slot, [f"--schedule={schedule}"])],
                env=os.environ | slot.environment() | imports,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # or it would get the terminal's Ctrl-C as well as our request
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),  # for when the sweep gets kill -9
            )

    def _words(self, run: SweepRun, slot: Slot, schedule: Sequence[str]) -> list[str]:
        job = self._sweep.job_of(run)
        return [*slot.command(), *schedule, *job.with_options(workers=job.options.workers or slot.cores).arguments()]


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


def _failure(status: int) -> str | None:
    if status in (StoppedError.status, -signal.SIGTERM):
        return None
    return f"was killed by signal {-status}" if status < 0 else "failed"
