"""Starting this machine's ranks, for every command that launches."""

import logging
import os
import shlex
from collections.abc import Sequence
from typing import Any

from fastimagenet.errors import UserError, printable
from fastimagenet.launchers.workers import Group

log = logging.getLogger(__name__)


def count_processes(gpus: int | None, procs: int | None) -> int:
    """Return `procs`, else `gpus`, else the number of GPUs here. Raise if the GPUs are not usable."""
    # c10d warns, with a C++ backtrace, of every peer that leaves and every address that has no name.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if procs:
        return procs
    import torch

    from fastimagenet.distributed.gpus import require_gpus

    require_gpus(gpus := gpus or max(torch.cuda.device_count(), 1))
    return gpus


def run_ranks(command: str, arguments: Sequence[str], gpus: int | None, procs: int | None, **group: Any) -> None:
    """Run `train` or `doctor` on `gpus` GPUs or `procs` CPU processes; with neither, on all GPUs."""
    processes = count_processes(gpus, procs)
    from fastimagenet.launchers.agent import run_group

    run_group(Group(_rank_words(command, arguments, procs), processes, on_gpus=not procs, **group))


def dry_run_ranks(command: str, arguments: Sequence[str], gpus: int | None, procs: int | None) -> None:
    try:
        processes = f"{count_processes(gpus, procs)} processes"
    except UserError as error:  # a command is often tried out on another machine than the one it is for
        log.warning("This launch would fail here. %s", error)
        processes = f"{gpus} processes" if gpus else "one process for each GPU"
    print(f"# As {processes}, under torchrun's agent:")
    print(printable(shlex.join(["fastimagenet", *_rank_words(command, arguments, procs)])))


def _rank_words(command: str, arguments: Sequence[str], procs: int | None) -> list[str]:
    return [command, f"--device={'cpu' if procs else 'cuda'}", *arguments]
