"""Jobs on Slurm: submitting one, finding it again, printing its log and cancelling it."""

import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from fastimagenet.distributed.ranks import DEFAULT_TIMEOUT
from fastimagenet.errors import LostPeerError, StoppedError, UserError
from fastimagenet.launchers.config import Slurm
from fastimagenet.launchers.fleet import print_line
from fastimagenet.launchers.job import HostState, Job, job_name
from fastimagenet.launchers.slurm.script import OPTIONS_REPEATED, STEP_NAME, options_in, run_script
from fastimagenet.runs.locate import absolute, is_finished
from fastimagenet.storage.s3 import is_s3
from fastimagenet.utils.files import write_atomically

log = logging.getLogger(__name__)


ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "PREEMPTED"),
)
POLL_SECONDS = 5.0
REMINDER_SECONDS = 60  # a task that is still being started misses a signal
# Exported variables that Slurm must not see. The others, such as SBATCH_QOS, fill in what the cluster file leaves out.
_HIDDEN = re.compile(
    # These would add to what the file asks for, or keep sbatch from returning.
    r"SBATCH_(ARRAY_INX=|WAIT=|GPUS|CPUS_PER_GPU=|GRES=.*\bgpu\b)"
    # srun would read these in the job. A shell inside another job has many of them.
    r"|SRUN_|SLURM_(ARRAY_|GPUS|GRES=|TRES_|CPUS_PER_|CPU_BIND|MEM_PER_|NTASKS|NPROCS=|TIMELIMIT=|STD\w+MODE=)"
    # These are filters, which would hide the job.
    r"|SQUEUE_|SCANCEL_"
)


class Entry(NamedTuple):
    """A job, or one task of a job array."""

    job: str
    label: str  # such as 12, or 12_3 in an array
    state: str


class QueuedJob:
    def __init__(self, out: str) -> None:
        """`out` is the folder of a run or a sweep. The job is named after it."""
        self.out = absolute(out)
        self.name = job_name(self.out)
        folder = Path(self.name).resolve() if is_s3(out) else Path(self.out)
        self.script_path = folder / "slurm.sh"
        self.log_path = folder / "slurm.log"

    def entries(self) -> list[Entry]:
        """Return what Slurm still remembers of the newest job."""
        options = ("--all", "--me", "--array", "--noheader", "--states=all", "--format=%F %i %T")
        listed = [Entry(*line.split()) for line in _slurm("squeue", *options, f"--name={self.name}").splitlines()]
        newest = max((int(each.job) for each in listed), default=0)
        return sorted((each for each in listed if int(each.job) == newest), key=lambda each: (len(each.label), each))

    def poll(self) -> list[Entry] | None:
        """Return `entries`, or warn and return None, since a busy controller times out now and then."""
        try:
            return self.entries()
        except UserError as error:
            log.warning("%s", str(error).partition("\n")[0])
            return None

    def active(self) -> str | None:
        """Return the job's id, unless it has ended."""
        return next((each.job for each in self.entries() if each.state not in ENDED), None)

    def refuse_if_active(self) -> None:
        if job := self.active():
            raise UserError(f"Slurm job {job} is already writing {self.out}. See `launch status` or `launch stop`.")

    def write(self, script: str) -> None:
        self.script_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.script_path, script)

    def submit(self, script: str) -> None:
        self.write(script)
        job = _slurm(*self._submit_command(script)).split(";")[0]
        log.info("Submitted Slurm job %s. Its log is %s.", job, self.log_path)

    def dry_run(self, script: str) -> None:
        if shutil.which("sbatch"):
            self.refuse_if_active()
            _slurm("sbatch", "--test-only", *options_in(script), script=script)
        else:
            log.warning("There is no sbatch here, so Slurm was not asked whether it would take this job.")
        print(f"{script}\n# Submitted with: {shlex.join(self._submit_command(script))}")

    def cancel(self) -> None:
        """Make the ranks save, end the job for good, and wait until it has left its nodes."""
        asked = -math.inf
        while going := [each for each in self.entries() if each.state not in ENDED]:
            if time.monotonic() - asked > REMINDER_SECONDS:
                asked = time.monotonic()
                _ask_to_end(going)
            time.sleep(1)

    def _submit_command(self, script: str) -> list[str]:
        # SBATCH_ variables overrule a script's options, and the command line overrules both.
        return ["sbatch", "--parsable", *options_in(script), str(self.script_path), OPTIONS_REPEATED]


def _ask_to_end(entries: list[Entry]) -> None:
    """A plain scancel kills after the site's KillWait, 30 s by default, so a job that has ranks cancels itself."""
    steps = _slurm("squeue", "--all", "--me", "--steps", "--noheader", "--format=%i %j").splitlines()
    have_ranks = {step.partition(".")[0] for step in steps if step.endswith(f" {STEP_NAME}")}
    saving = [each.label for each in entries if each.state == "RUNNING" and each.label in have_ranks]
    if others := [each.label for each in entries if each.label not in saving]:
        _slurm("scancel", *others)
    if saving:
        log.info("Waiting for the ranks to save.")
        _slurm("scancel", "--batch", "--signal=USR2", *saving)
        _slurm("scancel", "--signal=TERM", *saving)  # USR1 would cut the save short


def _slurm(*command: str, script: str = "") -> str:
    if not shutil.which(command[0]):
        raise UserError(f"There is no {command[0]} here. Run this on the cluster's login node.")
    environment = {name: value for name, value in os.environ.items() if not _HIDDEN.match(f"{name}={value}")}
    done = subprocess.run(command, capture_output=True, text=True, input=script, env=environment)
    if done.returncode:
        raise UserError(
            f"{command[0]} failed: {done.stderr.strip()}\nCheck the cluster file against your site's limits."
        )
    return done.stdout.strip()


LOG_POLL_SECONDS = 0.5
# For killing ranks that are still saving, and requeueing. A job that reaches its time limit ends for good.
REQUEUE_SECONDS = 10


class SlurmLauncher:
    def __init__(self, cluster: Slurm, run: str) -> None:
        self._cluster = cluster
        self.queued = QueuedJob(run)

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
        state = ""
        asked = -POLL_SECONDS
        while state not in ENDED:
            time.sleep(LOG_POLL_SECONDS)
            if time.monotonic() - asked >= POLL_SECONDS:
                before = state
                state = self._state(state)
                asked = time.monotonic()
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
