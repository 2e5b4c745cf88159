"""Slurm: one task a node, each of them a torchrun agent. DATA and RUN are on a shared file system, or on S3.

Only the batch script uses Slurm's clients, so the tasks that it starts can run in a container.
"""

import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from fastimagenet.distributed.ranks import DEFAULT_TIMEOUT
from fastimagenet.errors import LostPeerError, StoppedError, UserError
from fastimagenet.launchers.config import Slurm
from fastimagenet.launchers.fleet import print_line
from fastimagenet.launchers.job import EXIT_STATUSES, Job, StatusRow, job_name
from fastimagenet.runs.locate import absolute, is_finished
from fastimagenet.storage import location_of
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
LOG_POLL_SECONDS = 0.5
# For killing ranks that are still saving, and requeueing. A job that reaches its time limit ends for good.
REQUEUE_SECONDS = 10
_ASKS_FOR_GPUS = re.compile(r"--gpus(-per-\w+)?=|--(gres|tres-per-task)=(.*,)?(gres[:/])?gpu\b")
_STEP_NAME = "fastimagenet"
# The script's argument when its #SBATCH lines were repeated on the command line, where no variable overrules them.
_OPTIONS_REPEATED = "options-repeated"
# The options whose SBATCH_ variable is not simply their name in capitals.
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}


class QueueEntry(NamedTuple):
    """A job, or one task of a job array."""

    job: str
    label: str  # such as 12, or 12_3 in an array
    state: str


class SlurmLauncher:
    """The Slurm job that writes `out`, the folder of a run or a sweep. It is named after that."""

    def __init__(self, cluster: Slurm, out: str) -> None:
        self._cluster = cluster
        self._out = absolute(out)
        self._name = job_name(self._out)
        folder = Path(self._name).resolve() if location_of(out).remote else Path(self._out)
        self.script_path = folder / "slurm.sh"
        self.log_path = folder / "slurm.log"

    def launch(self, job: Job, *, detach: bool) -> None:
        offset = self.log_path.stat().st_size if self.log_path.exists() else 0
        self.refuse_if_active()
        self.submit(self.script(job))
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
            raise kind(f"The Slurm job ended as {state}. See {self.log_path}, and Slurm's own slurm-*.out here.")

    def dry_run(self, job: Job, *, detach: bool) -> None:
        self.try_out(self.script(job))

    def status(self) -> list[StatusRow]:
        states = [(each.label, each.state) for each in self._entries()] or [("-", "not in the queue")]
        return [StatusRow(f"job {label}", state.lower(), str(self.log_path)) for label, state in states]

    def logs(self, *, follow: bool) -> None:
        (self._follow if follow else self._print_log)(0)

    def stop(self) -> None:
        """Make the ranks save, end the job for good, and wait until it has left its nodes."""
        asked = -math.inf
        while going := self._going():
            if time.monotonic() - asked > REMINDER_SECONDS:
                asked = time.monotonic()
                _ask_to_end(going)
            time.sleep(1)

    def script(self, job: Job) -> str:
        """Return the batch script of a run."""
        cluster = self._cluster
        job = job.but(data=absolute(job.data), run=self._out)
        # The timeout limits how long ranks wait for a save.
        if job.options.timeout == DEFAULT_TIMEOUT < cluster.signal_seconds:
            job = job.with_options(timeout=cluster.signal_seconds)
        job.seconds_after_usr1 = max(cluster.signal_seconds - REQUEUE_SECONDS, 1)
        return f"{_header(cluster, self._name, self.log_path)}\n{_run_on_nodes(cluster, job)}"

    def array_script(self, tasks: Sequence["SlurmLauncher"], at_once: int | None) -> str:
        """Return the batch script of a sweep: a job array that runs the script of each of `tasks`."""
        array = f"--array=0-{len(tasks) - 1}{f'%{at_once}' if at_once else ''}"
        listed = "".join(f"  {shlex.quote(str(task.script_path))}\n" for task in tasks)
        return f"""{_header(self._cluster, self._name, self.log_path, array)}
scripts=(
{listed})
echo "Task $SLURM_ARRAY_TASK_ID runs ${{scripts[SLURM_ARRAY_TASK_ID]}}"
exec bash "${{scripts[SLURM_ARRAY_TASK_ID]}}" {_OPTIONS_REPEATED}
"""

    def poll(self) -> list[QueueEntry] | None:
        """Return the job's entries, or warn and return None, since a busy controller times out now and then."""
        try:
            return self._entries()
        except UserError as error:
            log.warning("%s", str(error).partition("\n")[0])
            return None

    def refuse_if_active(self) -> None:
        if going := self._going():
            raise UserError(
                f"Slurm job {going[0].job} is already writing {self._out}. See `launch status` or `launch stop`."
            )

    def write(self, script: str) -> None:
        self.script_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.script_path, script)

    def submit(self, script: str) -> None:
        self.write(script)
        job = _slurm(*self._submit_command(script)).split(";")[0]
        log.info("Submitted Slurm job %s. Its log is %s.", job, self.log_path)

    def try_out(self, script: str) -> None:
        """Ask Slurm whether it would take `script`, and print it."""
        if shutil.which("sbatch"):
            self.refuse_if_active()
            _slurm("sbatch", "--test-only", *_options_in(script), script=script)
        else:
            log.warning("There is no sbatch here, so Slurm was not asked whether it would take this job.")
        print(f"{script}\n# Submitted with: {shlex.join(self._submit_command(script))}")

    def _entries(self) -> list[QueueEntry]:
        """Return what Slurm still remembers of the newest job."""
        options = ("--all", "--me", "--array", "--noheader", "--states=all", "--format=%F %i %T")
        listed = [QueueEntry(*line.split()) for line in _slurm("squeue", *options, f"--name={self._name}").splitlines()]
        newest = max((int(each.job) for each in listed), default=0)
        return sorted((each for each in listed if int(each.job) == newest), key=lambda each: (len(each.label), each))

    def _going(self) -> list[QueueEntry]:
        return [each for each in self._entries() if each.state not in ENDED]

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
        if (entries := self.poll()) is None:
            return last_known
        states = [each.state for each in entries]
        if not states:
            return "COMPLETED" if is_finished(self._out) else "FAILED"
        return min(states, key=lambda state: state in ENDED)  # a sweep's array goes on while any task does

    def _print_log(self, offset: int) -> int:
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

    def _submit_command(self, script: str) -> list[str]:
        # SBATCH_ variables overrule a script's options, and the command line overrules both.
        return ["sbatch", "--parsable", *_options_in(script), str(self.script_path), _OPTIONS_REPEATED]


def _ask_to_end(entries: list[QueueEntry]) -> None:
    """A plain scancel kills after the site's KillWait, 30 s by default, so a job that has ranks cancels itself."""
    steps = _slurm("squeue", "--all", "--me", "--steps", "--noheader", "--format=%i %j").splitlines()
    have_ranks = {step.partition(".")[0] for step in steps if step.endswith(f" {_STEP_NAME}")}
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


def _run_on_nodes(cluster: Slurm, job: Job) -> str:
    program, *arguments = cluster.command or [sys.executable, "-m", "fastimagenet"]
    node = shlex.join([os.path.expanduser(program), *arguments, "launch", "node"])
    # Stated even where they are srun's defaults, which a site or an exported variable may have changed.
    ours = ["--ntasks-per-node=1", "--kill-on-bad-exit=0", "--wait=0", "--input=all", "--export=ALL", "--label"]
    srun_options = shlex.join([*ours, *cluster.srun_options, f"--job-name={_STEP_NAME}"])
    setup = "".join(f"{line}\n" for line in cluster.setup)
    return f"""{setup}
job={shlex.quote(job.as_line())}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# A node's name in Slurm need not be one that resolves.
address() {{ sinfo --all --noheader --nodes="$1" --Format=NodeAddr:255 | awk 'NR == 1 {{ print $1 }}'; }}
addresses=("$(address "${{nodes[0]}}")" "$(address "${{nodes[1]:-${{nodes[0]}}}}")")
# srun does not inherit --cpus-per-task. A task gets its place as arguments, since a container may drop variables.
on_nodes() {{
  srun --nodes="${{#nodes[@]}}" --ntasks="${{#nodes[@]}}" --cpus-per-task="$SLURM_CPUS_PER_TASK" \\
    {srun_options} \\
    /bin/sh -c 'exec "$@" "$SLURMD_NODENAME"' sh {node} "$1" \\
    "$SLURM_JOB_ID" "${{#nodes[@]}}" "${{addresses[@]}}" "${{nodes[0]}}" <<< "$job"
}}
# The last task of an array has the id of the whole array.
this_job=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
# From `launch stop`. bash runs this when srun has returned, so the ranks have all the time that they need to save.
trap 'exec scancel "$this_job"' USR2

for _ in $(seq 0 {cluster.max_restarts}); do
  {"on_nodes slurm-stage && " * location_of(job.data).remote}on_nodes slurm-run
  status=$?
  case $status in
    0) exit 0 ;;
    {EXIT_STATUSES["stopped"]}) echo "Stopped; back to the queue."; exec scontrol requeue "$this_job" ;;
    {EXIT_STATUSES["error"]}) exit 1 ;;
  esac
  echo "A task was lost or could not start (status $status)."
done
exit 1
"""


def _options_in(script: str) -> list[str]:
    """Return the options on a script's #SBATCH lines."""
    lines = takewhile(lambda line: line.startswith("#SBATCH "), script.split("\n")[1:])
    return [line.removeprefix("#SBATCH ") for line in lines]


def _header(cluster: Slurm, name: str, log: Path, *more: str) -> str:
    # Slurm refuses --gpus-per-node beside a site's own way of asking, such as --gres=gpu:a100:8.
    asks = cluster.gpus and not any(map(_ASKS_FOR_GPUS.match, cluster.sbatch_options))
    options = [
        f"--job-name={name}",
        f"--nodes={cluster.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={cluster.cpus}",
        *([f"--gpus-per-node={cluster.gpus}"] if asks else []),
        f"--time={cluster.time}",
        *(f"--{key}={value}" for key in ("partition", "account") if (value := getattr(cluster, key))),
        f"--signal=USR1@{cluster.signal_seconds}",
        "--requeue",
        "--open-mode=append",
        *cluster.sbatch_options,
        *more,
    ]
    directives = "".join(f"#SBATCH {option}\n" for option in options)
    values = dict(option.removeprefix("--").split("=", 1) for option in options if "=" in option)
    settings = [f"SBATCH_{_VARIABLES.get(key, key.upper().replace('-', '_'))}={values[key]}" for key in values]
    return f"""#!/bin/bash
{directives}
# Not --output, where Slurm would read % and a backslash in the path as a pattern.
exec >> {shlex.quote(str(log))} 2>&1
# Under a plain `sbatch`, exported variables overrule the lines above.
[[ $1 == {_OPTIONS_REPEATED} ]] || for setting in {shlex.join(settings)}; do
  name=${{setting%%=*}}
  if [[ ${{!name}} && $name=${{!name}} != "$setting" ]]; then
    echo "Error: $name=${{!name}} overruled the cluster file's ${{setting#*=}}. Unset it, and submit again."
    exit 1
  fi
done
set --
unset "${{!SINFO_@}}" "${{!SCANCEL_@}}"  # they are filters, which could hide this job and its nodes"""
