"""How many cores this process may really use."""

import math
import os

from fastimagenet.cgroups import cpu_quota


def available_cpus() -> int:
    """The smaller of what CPU affinity and the cgroup quota allow."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(affinity, cpu_quota())))


def cpus_per_rank() -> int:
    """This process's share of the cores, among the ranks that torchrun started on this machine."""
    return max(1, available_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
