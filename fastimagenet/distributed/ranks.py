"""This process's place among the others. Only this module reads RANK and its kin, and it imports no torch."""

import os
import platform
from typing import Literal

from fastimagenet.utils.limits import available_cpus

DeviceChoice = Literal["auto", "cpu", "cuda"]

DEFAULT_TIMEOUT = 300  # seconds to wait for a silent rank


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def global_rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_ranks() -> int:
    """Return how many ranks torchrun started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def declared_world_size() -> int | None:
    """Return WORLD_SIZE if it is set, by torchrun or by hand."""
    return world_size() if os.environ.get("WORLD_SIZE") else None


def is_later_task() -> bool:
    """Return whether any launcher, mpirun and srun included, has numbered this process above 0."""
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
    return any(os.environ.get(name) not in (None, "", "0") for name in names)


def restart_count() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def is_first_rank() -> bool:
    return global_rank() == 0


def rank_and_host() -> str:
    """Name this process in a message."""
    return f"Rank {global_rank()} on {platform.node()}"


def cpus_per_rank() -> int:
    """This process's share of the cores, among the ranks on this machine."""
    return max(1, available_cpus() // local_ranks())
