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
        self._array = slurm.SlurmLauncher(cluster, str(sweep.out))
        self._tasks = {run: slurm.SlurmLauncher(cluster, str(run.folder)) for run in sweep.remaining()}
        self._script = self._array.array_script(list(self._tasks.values()), at_once)

    def dry_run(self) -> None:
        if self._tasks:
            self._array.try_out(self._script)
            print(printable(f"\n# The first of those scripts:\n{self._script_of(next(iter(self._tasks)))}"))
        print(f"# {len(self._tasks)} of {len(self._sweep.runs)} runs to do.")

    def run(self) -> None:
        log.info("%d of %d runs to do.", len(self._tasks), len(self._sweep.runs))
        if not self._tasks:
            return
        stop_on_hang_up()
        with sole_writer(self._sweep.out):
            self._array.refuse_if_active()
            for run, task in self._tasks.items():
                run.make_folder()
                task.write(self._script_of(run))
            self._array.submit(self._script)
        if self._detach:
            return
        try:
            self._follow()
        except KeyboardInterrupt:
            self._array.stop()
            raise StoppedError(STOPPED) from None

    def _script_of(self, run: SweepRun) -> str:
        return self._tasks[run].script(job_on(self._cluster, self._sweep.job_of(run), run.point.recipe))

    def _follow(self) -> None:
        going = dict(enumerate(self._tasks))
        was_cancelled = False
        while going:
            time.sleep(slurm.POLL_SECONDS)
            if (entries := self._array.poll()) is None:
                continue
            states = {each.label.partition("_")[2]: each.state for each in entries}
            for number in list(going):
                if (state := states.get(str(number), "FAILED")) in slurm.ENDED:  # or Slurm has forgotten it
                    was_cancelled |= state == "CANCELLED"
                    run = going.pop(number)
                    outcome = run.outcome(self.log_name, None if state == "CANCELLED" else f"ended as {state}")
                    log.info("[%d/%d] %s %s", len(self._tasks) - len(going), len(self._tasks), run.folder.name, outcome)
        if was_cancelled:
            raise StoppedError(STOPPED)
