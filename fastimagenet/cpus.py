"""How many cores this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def available_cpus() -> int:
    """The smaller of what CPU affinity and the cgroup quota allow."""
    return max(1, math.ceil(min(_affinity(), cgroup_quota())))


def cpus_per_rank() -> int:
    """This process's share of the cores, among the ranks that torchrun started on this machine."""
    return max(1, available_cpus() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def cgroup_quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """The tightest CPU quota, in cores, on this process's cgroup or any above it; infinite where there is none."""
    return min((_quota_of(group) for group in _cpu_groups(membership, mount)), default=math.inf)


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_groups(membership: Path, mount: Path) -> Iterator[Path]:
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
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
