"""Carrying out a sweep's runs as one Slurm job array. Each task is the job that `launch cluster` would submit."""

import logging
import time
from collections.abc import Sequence

from fastimagenet.errors import StoppedError, printable
from fastimagenet.launchers.cluster import job_on, stop_on_hang_up
from fastimagenet.launchers.config import Slurm
from fastimagenet.launchers.slurm import launcher as queue
from fastimagenet.launchers.slurm.launcher import SlurmLauncher
from fastimagenet.launchers.slurm.script import array_script
from fastimagenet.launchers.sweep.local import STOPPED
from fastimagenet.launchers.sweep.plan import Plan, SweepRun, describe_outcome
from fastimagenet.utils.files import sole_writer

log = logging.getLogger(__name__)


class ArraySweep:
    log_name = "slurm.log"

    def __init__(
        self, plan: Plan, cluster: Slurm, at_once: int | None, options: Sequence[str], timeout: int, detach: bool
    ) -> None:
        """`options` are further words for `fastimagenet train`."""
        self._plan = plan
        self._cluster = cluster
        self._at_once = at_once
        self._detach = detach
        self._options = options
        self._timeout = timeout
        self._queued = queue.QueuedJob(str(plan.out))
        self._runs = plan.remaining()
        self._launchers = [SlurmLauncher(cluster, str(run.folder)) for run in self._runs]

    def dry_run(self) -> None:
        if self._runs:
            self._queued.dry_run(self._array_script())
            print(printable(f"\n# The first of those scripts:\n{self._run_script(0)}"))
        print(f"# {len(self._runs)} of {len(self._plan.runs)} runs to do.")

    def run(self) -> None:
        log.info("%d of %d runs to do.", len(self._runs), len(self._plan.runs))
        if not self._runs:
            return
        stop_on_hang_up()
        with sole_writer(self._plan.out):
            self._queued.refuse_if_active()
            for number, launcher in enumerate(self._launchers):
                launcher.queued.write(self._run_script(number))
            self._queued.submit(self._array_script())
        if self._detach:
            return
        try:
            self._follow()
        except KeyboardInterrupt:
            self._queued.cancel()
            raise StoppedError(STOPPED) from None

    def _run_script(self, number: int) -> str:
        run = self._runs[number]
        options = [f"--seed={run.seed}", *self._options]
        job = job_on(self._cluster, self._plan.data, str(run.folder), run.setting.recipe, options, self._timeout)
        return self._launchers[number].script(job)

    def _array_script(self) -> str:
        scripts = [launcher.queued.script_path for launcher in self._launchers]
        return array_script(self._cluster, scripts, self._at_once, self._queued.name, self._queued.log_path)

    def _follow(self) -> None:
        going = dict(enumerate(self._runs))
        was_cancelled = False
        while going:
            time.sleep(queue.POLL_SECONDS)
            if (entries := self._queued.poll()) is None:
                continue
            states = {each.label.partition("_")[2]: each.state for each in entries}
            for number in list(going):
                if (state := states.get(str(number), "FAILED")) in queue.ENDED:  # or Slurm has forgotten it
                    was_cancelled |= state == "CANCELLED"
                    self._tell(going.pop(number), state, len(self._runs) - len(going))
        if was_cancelled:
            raise StoppedError(STOPPED)

    def _tell(self, run: SweepRun, state: str, ended: int) -> None:
        outcome = describe_outcome(
            run, run.folder / self.log_name, None if state == "CANCELLED" else f"ended as {state}"
        )
        log.info("[%d/%d] %s %s", ended, len(self._runs), run.folder.name, outcome)
