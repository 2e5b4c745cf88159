"""What can be seen to be wrong with a machine without timing it."""

import re
from collections.abc import Iterator, Sequence

from rich.filesize import decimal

from fastimagenet.diagnostics.doctor.figures import Check, Machine
from fastimagenet.distributed.gpus import LEAST_DRIVER, missing_kernels
from fastimagenet.errors import some_of

# Of memory. The rest goes to the processes themselves.
CACHE_SHARE = 0.8
_REMOTE = re.compile(
    r"nfs\d?|cifs|smb\w*|lustre|gpfs|beegfs|ceph|glusterfs|wekafs|panfs|afs|9p|virtiofs|fuse(?!blk)(?!.*overlay).*"
)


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
        driver, cuda = machine.versions.get("driver", ""), machine.versions.get("cuda", "")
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
