"""Running one job on Slurm, and printing its log."""

import logging
import re
import time

from fastimagenet.distributed.ranks import DEFAULT_TIMEOUT
from fastimagenet.errors import LostPeerError, StoppedError, UserError
from fastimagenet.launchers.config import Slurm
from fastimagenet.launchers.job import HostState, Job
from fastimagenet.launchers.logs import print_line
from fastimagenet.launchers.slurm.queue import ENDED, POLL_SECONDS, QueuedJob
from fastimagenet.launchers.slurm.script import run_script
from fastimagenet.runs.locate import absolute, is_finished

LOG_POLL_SECONDS = 0.5
# For killing ranks that are still saving, and requeueing. A job that reaches its time limit ends for good.
REQUEUE_SECONDS = 10

log = logging.getLogger(__name__)


class SlurmLauncher:
    def __init__(self, cluster: Slurm, run: str) -> None:
        self._cluster, self.queued = cluster, QueuedJob(run)

    def script(self, job: Job) -> str:
        job = job.model_copy(update={"data": absolute(job.data), "run": self.queued.out})
        if job.timeout == DEFAULT_TIMEOUT < self._cluster.signal_seconds:  # it limits how long ranks wait for a save
            job.timeout = self._cluster.signal_seconds
            job.options = [*job.options, f"--timeout={job.timeout}"]
        job.seconds_after_usr1 = max(self._cluster.signal_seconds - REQUEUE_SECONDS, 1)
        return run_script(self._cluster, job, self.queued.name, self.queued.log_path)

    def launch(self, job: Job, *, detach: bool) -> None:
        path = self.queued.log_path
        offset = path.stat().st_size if path.exists() else 0
        self.queued.refuse_if_active()
        self.queued.submit(self.script(job))
        if detach:
            return
        try:
            state = self._follow(offset)
        except KeyboardInterrupt:
            self.stop()
            raise StoppedError from None
        if state == "CANCELLED":
            raise StoppedError
        if state != "COMPLETED":
            kind = LostPeerError if state == "NODE_FAIL" else UserError
            raise kind(f"The Slurm job ended as {state}. See {path}, and Slurm's own slurm-*.out here.")

    def dry_run(self, job: Job, *, detach: bool) -> None:
        self.queued.dry_run(self.script(job))

    def status(self) -> list[HostState]:
        states = [(each.label, each.state) for each in self.queued.entries()] or [("-", "not in the queue")]
        detail = str(self.queued.log_path)
        return [HostState(host=f"job {label}", state=state.lower(), detail=detail) for label, state in states]

    def logs(self, *, follow: bool) -> None:
        (self._follow if follow else self._print_log)(0)

    def stop(self) -> None:
        self.queued.cancel()

    def _follow(self, offset: int) -> str:
        """Print the log until the job is over, and return its last state."""
        state, asked = "", -POLL_SECONDS
        while state not in ENDED:
            time.sleep(LOG_POLL_SECONDS)
            if time.monotonic() - asked >= POLL_SECONDS:
                before, state, asked = state, self._state(state), time.monotonic()
                if state != before and state == "PENDING":
                    log.info("The job is waiting in the queue.")
            offset = self._print_log(offset)
        return state

    def _state(self, last_known: str) -> str:
        if (entries := self.queued.poll()) is None:
            return last_known
        states = [each.state for each in entries]
        if not states:
            return "COMPLETED" if is_finished(self.queued.out) else "FAILED"
        return min(states, key=lambda state: state in ENDED)  # a sweep's array goes on while any task does

    def _print_log(self, offset: int) -> int:
        content = b""
        if self.queued.log_path.exists():
            with self.queued.log_path.open("rb") as file:
                file.seek(offset)
                content = file.read()
        content = content[: content.rfind(b"\n") + 1]
        for line in content.decode(errors="replace").splitlines():
            task = re.match(r" *(\d+): (.*)", line)
            print_line(*((f"node {task[1]}", task[2]) if task else ("slurm", line)))
        return offset + len(content)
