"""Batch scripts. Only they use Slurm's clients, so the tasks that they start can run in a container."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from fastimagenet.errors import LostPeerError, StoppedError, UserError
from fastimagenet.launchers.config import Slurm
from fastimagenet.launchers.job import Job, NodePlace

# srun gives the highest of its tasks' statuses, so the one that should decide is the highest.
TASK_STATUSES = {"finished": 0, "lost": LostPeerError.status, "stopped": StoppedError.status, "error": 78}
_ASKS_FOR_GPUS = re.compile(r"--gpus(-per-\w+)?=|--(gres|tres-per-task)=(.*,)?(gres[:/])?gpu\b")
STEP_NAME = "fastimagenet"
# The script's argument when its #SBATCH lines were repeated on the command line, where no variable overrules them.
OPTIONS_REPEATED = "options-repeated"
# The options whose SBATCH_ variable is not simply their name in capitals.
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}


def run_script(cluster: Slurm, job: Job, name: str, log: Path) -> str:
    program, *arguments = cluster.command or [sys.executable, "-m", "fastimagenet"]
    node = shlex.join([os.path.expanduser(program), *arguments, "launch", "node"])
    # Stated even where they are srun's defaults, which a site or an exported variable may have changed.
    ours = ["--ntasks-per-node=1", "--kill-on-bad-exit=0", "--wait=0", "--input=all", "--export=ALL", "--label"]
    srun_options = shlex.join([*ours, *cluster.srun_options, f"--job-name={STEP_NAME}"])
    setup = "".join(f"{line}\n" for line in cluster.setup)
    return f"""{_header(cluster, name, log)}
{setup}
job={shlex.quote(job.model_dump_json())}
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
  {"on_nodes slurm-stage && " * job.data_on_s3}on_nodes slurm-run
  status=$?
  case $status in
    0) exit 0 ;;
    {TASK_STATUSES["stopped"]}) echo "Stopped; back to the queue."; exec scontrol requeue "$this_job" ;;
    {TASK_STATUSES["error"]}) exit 1 ;;
  esac
  echo "A task was lost or could not start (status $status)."
done
exit 1
"""


def array_script(cluster: Slurm, scripts: Sequence[Path], at_once: int | None, name: str, log: Path) -> str:
    """Return a job array whose tasks each run one of `scripts`."""
    array = f"--array=0-{len(scripts) - 1}{f'%{at_once}' if at_once else ''}"
    listed = "".join(f"  {shlex.quote(str(path))}\n" for path in scripts)
    return f"""{_header(cluster, name, log, array)}
scripts=(
{listed})
echo "Task $SLURM_ARRAY_TASK_ID runs ${{scripts[SLURM_ARRAY_TASK_ID]}}"
exec bash "${{scripts[SLURM_ARRAY_TASK_ID]}}" {OPTIONS_REPEATED}
"""


def options_in(script: str) -> list[str]:
    """Return the options on a script's #SBATCH lines."""
    lines = takewhile(lambda line: line.startswith("#SBATCH "), script.split("\n")[1:])
    return [line.removeprefix("#SBATCH ") for line in lines]


def read_allocation(words: Sequence[str]) -> tuple[NodePlace, int]:
    """Return a task's place and the job's port, from the arguments that the script gave it."""
    if len(words) != 6:
        raise UserError("This slurm.sh is from another version of fastimagenet. Launch again; the run resumes.")
    if not all(words):
        raise UserError("scontrol or sinfo did not name the job's nodes. Check that both work in a batch script.")
    job_id, machines, address, peer, first_name, own_name = words
    place = NodePlace(machines=int(machines), address=address, first=own_name == first_name, peer=peer)
    return place, 20_000 + int(job_id) % 10_000  # below the ports that the kernel hands out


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
[[ $1 == {OPTIONS_REPEATED} ]] || for setting in {shlex.join(settings)}; do
  name=${{setting%%=*}}
  if [[ ${{!name}} && $name=${{!name}} != "$setting" ]]; then
    echo "Error: $name=${{!name}} overruled the cluster file's ${{setting#*=}}. Unset it, and submit again."
    exit 1
  fi
done
set --
unset "${{!SINFO_@}}" "${{!SCANCEL_@}}"  # they are filters, which could hide this job and its nodes"""
