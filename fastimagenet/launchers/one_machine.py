"""Starting this machine's ranks, for every command that launches."""

import os
from collections.abc import Sequence
from typing import Any

from fastimagenet.launchers.workers import Group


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

    words = [command, f"--device={'cpu' if procs else 'cuda'}", *arguments]
    run_group(Group(words, processes, on_gpus=not procs, **group))
