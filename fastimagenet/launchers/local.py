"""Starting this machine's ranks, for every command that launches."""

import logging
import os
import shlex

from fastimagenet.errors import UserError, printable
from fastimagenet.launchers.checks import check_job, require_same_run
from fastimagenet.launchers.job import Job, NodePlace
from fastimagenet.recipe import Recipe
from fastimagenet.runs.locate import find_run_info, find_store, local_store, recipe_of_run

log = logging.getLogger(__name__)


def launch_here(job: Job, *, dry_run: bool) -> None:
    recipe = recipe_of_run(job.run, job.schedule, job.overrides or (), job.epochs)
    store = find_store(job.data)  # before the seconds that importing torch takes
    if job.command == "train" and (info := find_run_info(job.run)):
        require_same_run(job, recipe, info, store.fingerprint)
    if not dry_run:
        stage(job, recipe)
        run_ranks(job)
        return
    check_job(job, recipe, job.gpus or job.procs)
    try:
        processes = f"{count_processes(job.gpus, job.procs)} processes"
    except UserError as error:  # a command is often tried out on another machine than the one it is for
        log.warning("This launch would fail here. %s", error)
        processes = f"{job.gpus} processes" if job.gpus else "one process for each GPU"
    print(f"# As {processes}, under torchrun's agent:")
    print(printable(shlex.join(["fastimagenet", *_rank_command(job)])))


def stage(job: Job, recipe: Recipe) -> None:
    """Bring the data to this machine. That may take minutes, so the GPUs are checked first."""
    count_processes(job.gpus, job.procs)
    local_store(job.data, recipe, job.run)


def run_ranks(job: Job, place: NodePlace | None = None, safe_path: bool = False) -> None:
    """`safe_path` gives the ranks Python's -P. Unlike PYTHONSAFEPATH, scripts that they start do not inherit that."""
    processes = count_processes(job.gpus, job.procs)
    from fastimagenet.launchers.agent import run_agent

    words = ["-u", *["-P"] * safe_path, "-m", "fastimagenet", *_rank_command(job)]
    run_agent(job, place or NodePlace(), processes, words)


def count_processes(gpus: int | None, procs: int | None) -> int:
    """Return `procs`, else `gpus`, else the number of GPUs here. Raise if the GPUs are not usable."""
    # c10d warns, with a C++ backtrace, of every peer that leaves and every address that has no name.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if procs:
        return procs
    import torch

    from fastimagenet.distributed.gpus import require_gpus

    gpus = gpus or max(torch.cuda.device_count(), 1)
    require_gpus(gpus)
    return gpus


def _rank_command(job: Job) -> list[str]:
    return [job.command, f"--device={'cpu' if job.procs else 'cuda'}", *job.arguments()]
