"""What this rank's machine has, and what it lets the job use."""

import math
import os
import platform
import shutil
import subprocess
from pathlib import Path

import psutil
import torch

from fastimagenet.cgroups import cpu_quota, usable_memory
from fastimagenet.cpus import job_affinity
from fastimagenet.diagnostics.doctor.figures import Machine
from fastimagenet.distributed.ranks import local_ranks
from fastimagenet.training.environment import describe_device, library_versions


def describe_machine(device: torch.device, workers: int, store: Path | None) -> Machine:
    """Describe this rank's machine. It runs no kernel, so it works on a GPU that torch does not support."""
    on_gpu, quota = device.type == "cuda", cpu_quota()
    versions = {name: str(version) for name, version in library_versions(device).items()}
    if driver := _driver_version():
        versions |= {"driver": driver, "cuda": torch.version.cuda or "none"}
    return Machine(
        host=platform.node(),
        device=describe_device(device),
        on_gpu=on_gpu,
        processes=local_ranks(),
        workers=workers,
        cores=os.cpu_count() or 1,
        affinity=len(job_affinity()),
        quota=quota if math.isfinite(quota) else None,
        memory=usable_memory(),
        file_system=file_system_of(store) if store else None,
        versions=versions,
        capability=torch.cuda.get_device_capability(device) if on_gpu else None,
        architectures=torch.cuda.get_arch_list() if on_gpu else [],
    )


def file_system_of(path: Path) -> str | None:
    mounts = [each for each in psutil.disk_partitions(all=True) if path.resolve().is_relative_to(each.mountpoint)]
    # Of two mounts on one folder, the later hides the earlier.
    return max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else None


def _driver_version() -> str | None:
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout.split()[0]
    except (subprocess.SubprocessError, IndexError):
        return "not answering"
