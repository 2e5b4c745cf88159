"""What a machine has, how fast its disk is, and what can be seen to be wrong with it."""

import errno
import math
import mmap
import os
import platform
import re
import shutil
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch
from rich.filesize import decimal

from fastimagenet.data.loader.prefetch import CACHEABLE_SHARE
from fastimagenet.data.store.reader import Column
from fastimagenet.distributed.gpus import LEAST_DRIVER, missing_kernels
from fastimagenet.distributed.ranks import local_ranks
from fastimagenet.distributed.world import World
from fastimagenet.errors import some_of
from fastimagenet.training.provenance import describe_device, library_versions
from fastimagenet.utils.limits import cpu_quota, job_affinity, usable_memory

# Of memory. The rest goes to the processes themselves.
CACHE_SHARE = 0.8
_REMOTE = re.compile(
    r"nfs\d?|cifs|smb\w*|lustre|gpfs|beegfs|ceph|glusterfs|wekafs|panfs|afs|9p|virtiofs|fuse(?!blk)(?!.*overlay).*"
)
# What Linux reads, by default, around a page that a mapping lacks.
READ_AROUND = 128 << 10
# The loader's read-ahead keeps many requests in flight.
READ_AHEAD_DEPTH = 32
MAX_READS = 50_000


@dataclass(frozen=True)
class Machine:
    """A machine's hardware, limits and versions, as one rank sees them."""

    host: str
    device: str
    on_gpu: bool
    processes: int  # on this machine
    workers: int  # loader threads a process
    cores: int  # that the machine has
    affinity: int
    quota: float | None  # in cores
    memory: int  # bytes
    file_system: str | None  # the store's
    versions: dict[str, str]
    capability: tuple[int, int] | None = None  # the GPU's
    architectures: list[str] = field(default_factory=list)  # that torch has kernels for

    @property
    def allowed(self) -> float:
        """The cores that the job may use."""
        return min(self.affinity, self.quota or self.affinity)


class Disk(NamedTuple):
    """Images/s that one stored size can be read at."""

    cold: float | None  # past the page cache; None where the file system has no way past it
    now: float  # with as much of it cached as there was
    warm: float
    nbytes: int


class Check(NamedTuple):
    name: str
    ok: bool
    text: str


def describe_machine(device: torch.device, workers: int, store: Path | None) -> Machine:
    """Describe this rank's machine. It runs no kernel, so it works on a GPU that torch does not support."""
    on_gpu = device.type == "cuda"
    quota = cpu_quota()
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


def check_machines(machines: Sequence[Machine], stored_bytes: int | None) -> list[Check]:
    """Check each machine, and name those that fail. `stored_bytes` is the most that any epoch reads."""
    hosts_of: dict[Check, list[str]] = {}
    for machine in machines:
        for check in _check(machine, stored_bytes):
            hosts_of.setdefault(check, []).append(machine.host)
    everywhere = {machine.host for machine in machines}
    checks = [
        check if set(hosts) == everywhere else check._replace(text=f"On {some_of(dict.fromkeys(hosts))}: {check.text}")
        for check, hosts in hosts_of.items()
    ]
    if differing := [name for name in machines[0].versions if len({each.versions.get(name) for each in machines}) > 1]:
        checks.append(Check("versions", False, f"The machines differ in {some_of(differing)}. Make them the same."))
    order = list(dict.fromkeys(check.name for check in checks))
    return sorted(checks, key=lambda check: order.index(check.name))


def is_remote(file_system: str | None) -> bool:
    return bool(file_system and _REMOTE.fullmatch(file_system))


def is_confined(machine: Machine) -> bool:
    return machine.allowed <= machine.cores / 2


def cores_wanted(machine: Machine) -> int:
    """Return the cores that a run needs. On a CPU, model and loader need one each, if the machine has them."""
    return machine.processes * (2 if is_confined(machine) and not machine.on_gpu else 1)


def describe_cores(machine: Machine) -> str:
    limit = "CPU affinity" if machine.allowed == machine.affinity else "a cgroup quota"
    if machine.allowed < machine.cores:
        cores = f"The job may use {machine.allowed:g} of {machine.cores} cores, by {limit}"
    else:
        cores = f"The job may use all {machine.cores} cores"
    return f"{cores}, for {machine.processes} x {machine.workers} loader threads."


def _check(machine: Machine, stored_bytes: int | None) -> Iterator[Check]:
    yield _cores(machine)
    if stored_bytes is not None:
        fits = stored_bytes <= CACHE_SHARE * machine.memory
        text = f"An epoch reads up to {decimal(stored_bytes)}, and the job has {decimal(machine.memory)} of memory."
        yield Check("memory", fits, text + " Every such epoch will read from the disk." * (not fits))
    if is_remote(machine.file_system):
        advice = "where random reads are often slow. Copy it to a local disk."
        yield Check("storage", False, f"The store is on a network or FUSE file system, {machine.file_system}, {advice}")
    elif machine.file_system:
        yield Check("storage", True, f"The store is on {machine.file_system}.")
    yield _device(machine)
    yield Check("versions", True, ", ".join(f"{name} {version}" for name, version in machine.versions.items()) + ".")


def _cores(machine: Machine) -> Check:
    text = describe_cores(machine)
    if machine.allowed < machine.processes:
        return Check("cores", False, f"{text} That is less than one core a process.")
    if machine.allowed < cores_wanted(machine):
        return Check("cores", False, f"{text} The model and the loader take turns.")
    if machine.processes * machine.workers > 2 * machine.allowed:
        return Check("cores", False, f"{text} So many only take turns: leave out --workers.")
    return Check("cores", True, text)


def _device(machine: Machine) -> Check:
    if machine.capability is None:
        driver = machine.versions.get("driver", "")
        cuda = machine.versions.get("cuda", "")
        if cuda == "none":
            return Check("device", False, "NVIDIA's driver is here, but torch is a CPU build. Install one for CUDA.")
        least = LEAST_DRIVER.get(cuda.partition(".")[0], 0)
        if driver[:1].isdecimal() and int(driver.partition(".")[0]) < least:
            remedy = f"Upgrade it to {least} or later, or install a torch for an older CUDA."
            return Check("device", False, f"Driver {driver} is too old for torch's CUDA {cuda}. {remedy}")
        return Check("device", True, f"{machine.device}. No GPU is used.")
    fault = missing_kernels(machine.device, machine.capability, machine.architectures)
    major, minor = machine.capability
    sound = f"torch has kernels for the {machine.device} (compute capability {major}.{minor})."
    return Check("device", not fault, fault or sound)


def measure_disk(column: Column, workers: int, seconds: float, world: World) -> Disk:
    """All ranks read at once, each its own blocks. Nothing is dropped from the page cache."""
    nbytes = column.nbytes
    image_bytes = column.nbytes / len(column)
    if nbytes < CACHEABLE_SHARE * usable_memory():
        block = READ_AROUND
        threads = workers
        images_a_read = min(READ_AROUND, nbytes) / image_bytes
    else:
        block = -int(-image_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        threads = READ_AHEAD_DEPTH
        images_a_read = 1.0
    blocks = max(len(column.data) // block, 1)
    # Other blocks at each visit, or a second one would find cached what the first has read.
    drawn = np.random.default_rng(world.from_rank(0, time.time_ns())).permutation(blocks)
    offsets = (drawn[world.rank % blocks :: world.size][:MAX_READS] * block).tolist()

    def speed(places: list[int], flags: int = 0) -> tuple[float, int]:
        """Return images/s over all ranks (0 if the file system cannot read this way), and the blocks read."""
        world.greatest(0)  # begin together
        count, elapsed = _read(column.path, flags, places, block, threads, seconds / 3)
        each = world.greatest(elapsed / count if count else float("inf"))
        return world.size * images_a_read / each, count

    now, count = speed(offsets)
    warm, _ = speed(offsets[:count])
    cold, _ = speed(offsets[::-1], os.O_DIRECT)
    return Disk(cold or None, now, warm, nbytes)


def _read(path: Path, flags: int, offsets: list[int], block: int, threads: int, seconds: float) -> tuple[int, float]:
    """How many of the blocks were read in about `seconds`, in order, and the time that it took."""
    try:
        file = os.open(path, os.O_RDONLY | flags)
    except OSError as error:
        if error.errno == errno.EINVAL:  # no O_DIRECT, as on tmpfs
            return 0, 0.0
        raise
    left = deque(offsets)
    started = time.perf_counter()

    def read(_: int) -> None:
        with mmap.mmap(-1, block) as buffer:  # aligned, as O_DIRECT needs
            while time.perf_counter() - started < seconds or len(left) == len(offsets):
                try:
                    os.preadv(file, [buffer], left.popleft())
                except IndexError:
                    return

    try:
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_RANDOM)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, range(threads)))
    finally:
        os.close(file)
    return len(offsets) - len(left), time.perf_counter() - started
