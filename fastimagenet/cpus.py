"""How many cores this process may really use, and which."""

import math
import os
from contextlib import suppress

from fastimagenet.cgroups import cpu_quota

# From the cores that this process has bound itself to, to those that it had been given.
_given_before: dict[frozenset[int], frozenset[int]] = {}


def job_affinity() -> frozenset[int]:
    """Return the cores that the job was given, as by Slurm or taskset. `bind_threads` does not change them."""
    own = frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    return _given_before.get(own, own)


def available_cpus() -> int:
    """The smaller of what the job's CPU affinity and the cgroup quota allow."""
    return max(1, math.ceil(min(len(job_affinity()), cpu_quota())))


def bind_threads(cores: frozenset[int]) -> None:
    """Keep every thread of this process on `cores`. Those started later inherit that."""
    _given_before[cores] = job_affinity()
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(int(thread), cores)
