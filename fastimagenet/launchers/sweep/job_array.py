"""Carrying out a sweep's runs as one Slurm job array. Each task is the job that `launch cluster` would submit."""

import logging
import time

from fastimagenet.errors import StoppedError, printable
from fastimagenet.launchers import slurm
from fastimagenet.launchers.cluster import job_on, stop_on_hang_up
from fastimagenet.launchers.config import Slurm
from fastimagenet.launchers.sweep.plan import STOPPED, Sweep, SweepRun
from fastimagenet.utils.files import sole_writer

log = logging.getLogger(__name__)


class ArraySweep:
    log_name = "slurm.log"

    def __init__(self, sweep: Sweep, cluster: Slurm, at_once: int | None, detach: bool) -> None:
        self._sweep = sweep
        self._cluster = cluster
        self._detach = detach
        self._queued = queued = slurm.QueuedJob(str(sweep.out))
        self._runs = sweep.remaining()
        self._tasks = [slurm.QueuedJob(str(run.folder)) for run in self._runs]
        paths = [task.script_path for task in self._tasks]
        self._script = slurm.array_script(cluster, paths, at_once, queued.name, queued.log_path)

    def dry_run(self) -> None:
        if self._runs:
            self._queued.dry_run(self._script)
            print(printable(f"\n# The first of those scripts:\n{self._script_of(self._runs[0])}"))
        print(f"# {len(self._runs)} of {len(self._sweep.runs)} runs to do.")

    def run(self) -> None:
        log.info("%d of %d runs to do.", len(self._runs), len(self._sweep.runs))
        if not self._runs:
            return
        stop_on_hang_up()
        with sole_writer(self._sweep.out):
            self._queued.refuse_if_active()
            for task, run in zip(self._tasks, self._runs, strict=True):
                task.write(self._script_of(run))
            self._queued.submit(self._script)
        if self._detach:
            return
        try:
            self._follow()
        except KeyboardInterrupt:
            self._queued.cancel()
            raise StoppedError(STOPPED) from None

    def _script_of(self, run: SweepRun) -> str:
        job = job_on(self._cluster, self._sweep.job_of(run), run.point.recipe)
        return slurm.SlurmLauncher(self._cluster, job.run).script(job)

    def _follow(self) -> None:
        going = dict(enumerate(self._runs))
        was_cancelled = False
        while going:
            time.sleep(slurm.POLL_SECONDS)
            if (entries := self._queued.poll()) is None:
                continue
            states = {each.label.partition("_")[2]: each.state for each in entries}
            for number in list(going):
                if (state := states.get(str(number), "FAILED")) in slurm.ENDED:  # or Slurm has forgotten it
                    was_cancelled |= state == "CANCELLED"
                    run = going.pop(number)
                    outcome = run.outcome(self.log_name, None if state == "CANCELLED" else f"ended as {state}")
                    log.info("[%d/%d] %s %s", len(self._runs) - len(going), len(self._runs), run.folder.name, outcome)
        if was_cancelled:
            raise StoppedError(STOPPED)
