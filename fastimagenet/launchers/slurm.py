"""Slurm: one task a node, each of them a torchrun agent. DATA and RUN are on a shared file system, or on S3."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from fastimagenet.errors import LostPeerError, StoppedError, UserError
from fastimagenet.files import write_atomically
from fastimagenet.launchers.config import Slurm
from fastimagenet.launchers.job import HostState, Job, NodePlace, job_name
from fastimagenet.launchers.logs import print_line
from fastimagenet.runs.locate import absolute, find_store, is_finished, sizes_to_read
from fastimagenet.schedule import parse_recipe
from fastimagenet.storage.s3 import is_s3

# srun gives the highest of its tasks' statuses, so the one that should decide is the highest.
ERROR_STATUS = 78
ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "PREEMPTED"),
)
LOG_POLL_SECONDS, QUEUE_POLL_SECONDS = 0.5, 5.0

log = logging.getLogger(__name__)


class SlurmLauncher:
    def __init__(self, cluster: Slurm, run: str) -> None:
        self._cluster, self.run = cluster, absolute(run)
        self._name = job_name(self.run)
        folder = Path(self._name).resolve() if is_s3(run) else Path(self.run)
        self.script_path, self.log_path = folder / "slurm.sh", folder / "slurm.log"
        self.submit_command = ["sbatch", "--parsable", str(self.script_path)]

    def script(self, job: Job) -> str:
        cluster = self._cluster
        job = job.model_copy(update={"data": absolute(job.data), "run": self.run})
        options = [
            f"--job-name={self._name}",
            f"--nodes={cluster.nodes}",
            "--ntasks-per-node=1",
            f"--cpus-per-task={cluster.cpus}",
            *([f"--gpus-per-node={cluster.gpus}"] if cluster.gpus else []),
            f"--time={cluster.time}",
            *(f"--{key}={value}" for key in ("partition", "account") if (value := getattr(cluster, key))),
            f"--signal=USR1@{cluster.signal_seconds}",
            "--requeue",
            "--open-mode=append",
            *cluster.sbatch_options,
        ]
        program, *arguments = cluster.command or [sys.executable, "-m", "fastimagenet"]
        node = shlex.join([os.path.expanduser(program), *arguments, "launch", "node"])
        directives = "".join(f"#SBATCH {option}\n" for option in options)
        setup = "".join(f"{line}\n" for line in cluster.setup)
        staging = f"on_nodes {node} slurm-stage || exit\n" if job.data_on_s3 else ""
        return f"""#!/bin/bash
{directives}
# Not --output, where Slurm would read % and a backslash in the path as a pattern.
exec >> {shlex.quote(str(self.log_path))} 2>&1
{setup}
job={shlex.quote(job.model_dump_json())}
# srun does not inherit --cpus-per-task from the allocation.
on_nodes() {{ srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --label "$@" <<< "$job"; }}

{staging}for _ in $(seq 0 {cluster.max_restarts}); do
  on_nodes {node} slurm-run
  case $? in
    0) exit 0 ;;
    {StoppedError.status}) echo "Saved; back to the queue."; exec scontrol requeue "$SLURM_JOB_ID" ;;
    {ERROR_STATUS}) exit 1 ;;
  esac
  echo "A node's agent was lost."
done
exit 1
"""

    def submit(self, job: Job) -> int:
        """Submit the job, and return the offset in the log at which its output begins."""
        if (found := self.find()) and found[1] not in ENDED:
            raise UserError(
                f"Slurm job {found[0]} is already writing {self.run}. See `launch status` or `launch stop`."
            )
        self.script_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.script_path, self.script(job))
        offset = self.log_path.stat().st_size if self.log_path.exists() else 0
        log.info("Submitted Slurm job %s. Its log is %s.", _slurm(*self.submit_command).split(";")[0], self.log_path)
        return offset

    def find(self) -> tuple[str, str] | None:
        """The id and state of this run's newest job that Slurm still remembers."""
        listed = _slurm(
            "squeue", "--all", "--me", "--noheader", "--states=all", f"--name={self._name}", "--format=%i %T"
        )
        jobs = [(number, state) for number, state in map(str.split, listed.splitlines())]
        return max(jobs, key=lambda job: int(job[0]), default=None)

    def print_log(self, offset: int) -> int:
        content = b""
        if self.log_path.exists():
            with self.log_path.open("rb") as file:
                file.seek(offset)
                content = file.read()
        content = content[: content.rfind(b"\n") + 1]
        for line in content.decode(errors="replace").splitlines():
            task = re.match(r" *(\d+): (.*)", line)
            print_line(*((f"node {task[1]}", task[2]) if task else ("slurm", line)))
        return offset + len(content)

    def follow(self, offset: int) -> str:
        """Print the log until the job is over, and return its last state."""
        state, asked = "", -QUEUE_POLL_SECONDS
        while state not in ENDED:
            time.sleep(LOG_POLL_SECONDS)
            if time.monotonic() - asked >= QUEUE_POLL_SECONDS:
                before, state, asked = state, self._state(state), time.monotonic()
                if state != before and state == "PENDING":
                    log.info("The job is waiting in the queue.")
            offset = self.print_log(offset)
        return state

    def _state(self, last_known: str) -> str:
        try:
            found = self.find()
        except UserError as error:  # a busy controller times out now and then
            log.warning("%s", str(error).partition("\n")[0])
            return last_known
        return found[1] if found else "COMPLETED" if is_finished(self.run) else "FAILED"

    def launch(self, job: Job, *, detach: bool) -> None:
        sizes_to_read(find_store(job.data), parse_recipe(job.recipe), job.run)  # now, not after a wait in the queue
        offset = self.submit(job)
        if detach:
            return
        try:
            state = self.follow(offset)
        except KeyboardInterrupt:
            self.stop()
            raise StoppedError from None
        if state == "CANCELLED":
            raise StoppedError
        if state != "COMPLETED":
            kind = LostPeerError if state == "NODE_FAIL" else UserError
            raise kind(f"The Slurm job ended as {state}. See {self.log_path}, and Slurm's own slurm-*.out here.")

    def dry_run(self, job: Job, *, detach: bool) -> None:
        print(f"{self.script(job)}\n# Submitted with: {shlex.join(self.submit_command)}")

    def status(self) -> list[HostState]:
        number, state = self.find() or ("-", "not in the queue")
        return [HostState(host=f"job {number}", state=state.lower(), detail=str(self.log_path))]

    def logs(self, *, follow: bool) -> None:
        (self.follow if follow else self.print_log)(0)

    def stop(self) -> None:
        """Cancel the job, whose ranks save on Slurm's SIGTERM, and wait until it has left its nodes."""
        if (found := self.find()) and found[1] not in ENDED:
            _slurm("scancel", found[0])
            while (found := self.find()) and found[1] not in ENDED:
                time.sleep(1)


def port_of_allocation() -> int:
    return 20_000 + int(os.environ["SLURM_JOB_ID"]) % 10_000  # below the ports that the kernel hands out


def place_in_allocation() -> NodePlace:
    """This task's place, from what Slurm tells it."""
    names = _slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    # A node's name in Slurm need not be one that resolves.
    first, *others = (
        _slurm("sinfo", "--all", "--noheader", f"--nodes={name}", "--Format=NodeAddr:255").split()[0]
        for name in names[:2]
    )
    return NodePlace(
        machines=len(names), address=first, first=os.environ["SLURMD_NODENAME"] == names[0], peer=[*others, None][0]
    )


def _slurm(*command: str) -> str:
    if not shutil.which(command[0]):
        raise UserError(f"There is no {command[0]} here. Run this on the cluster's login node.")
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        raise UserError(
            f"{command[0]} failed: {done.stderr.strip()}\nCheck the cluster file against your site's limits."
        )
    return done.stdout.strip()
