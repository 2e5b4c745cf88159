"""The cores and the memory that this process may really use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def cpu_quota(membership: Path = MEMBERSHIP, mount: Path = MOUNT) -> float:
    """The tightest quota, in cores, on this process's group or any above it; infinite where there is none."""
    return min((_quota_of(group) for group in _groups("cpu", membership, mount)), default=math.inf)


def memory_limit(membership: Path = MEMBERSHIP, mount: Path = MOUNT) -> float:
    """Likewise, in bytes. The page cache counts towards it."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    paths = (group / name for group in _groups("memory", membership, mount) for name in names)
    limits = (path.read_text().strip() for path in paths if path.exists())
    return min((int(limit) for limit in limits if limit != "max"), default=math.inf)


def usable_memory() -> int:
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), memory_limit()))


def _groups(controller: str, membership: Path, mount: Path) -> Iterator[Path]:
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            # A container sees its own group at the mount point, which the walk upwards reaches last.
            for level in (group, *group.parents):
                yield mount / controllers / level


def _quota_of(group: Path) -> float:
    if (group / "cpu.max").exists():
        quota, period = (group / "cpu.max").read_text().split()
    elif (group / "cpu.cfs_quota_us").exists():
        quota, period = ((group / f"cpu.cfs_{part}_us").read_text().strip() for part in ("quota", "period"))
    else:
        return math.inf
    return math.inf if quota in ("max", "-1") else int(quota) / int(period)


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
