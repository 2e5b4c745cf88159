"""Starting this machine's ranks, for every command that launches."""

import os
from collections.abc import Sequence
from typing import Any

from fastimagenet.launchers.workers import Group


def run_ranks(train_arguments: Sequence[str], gpus: int | None, procs: int | None, **group: Any) -> None:
    """Run `fastimagenet train` on `gpus` GPUs or `procs` CPU processes; with neither, on all GPUs."""
    # c10d warns, with a C++ backtrace, of every peer that leaves and every address that has no name.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch

    from fastimagenet.training.agent import run_group
    from fastimagenet.training.world import require_gpus

    processes = procs or gpus or max(torch.cuda.device_count(), 1)
    if not procs:
        require_gpus(processes)
    command = ["train", f"--device={'cpu' if procs else 'cuda'}", *train_arguments]
    run_group(Group(command, processes, on_gpus=not procs, **group))
