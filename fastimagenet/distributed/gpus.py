"""Taking this rank's GPU and the cores beside it, or saying why torch cannot use it."""

import json
import logging
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fastimagenet.distributed.ranks import DeviceChoice, cpus_per_rank, local_rank, local_ranks
from fastimagenet.errors import UserError, first_line
from fastimagenet.utils.limits import bind_threads, job_affinity

# The oldest driver for each major version of CUDA, from NVIDIA's table of minor version compatibility.
LEAST_DRIVER = {"11": 450, "12": 525, "13": 580}
# CUDA 13 has no compiler for anything older than this, such as the V100, and torch 2.15 no build for CUDA 12.
_TURING = (7, 5)
_BUILD_FOR_OLD_GPUS = (
    "Install torch's CUDA 12.6 build, with a driver from 525 to 580:\n"
    "  pip install --force-reinstall 'torch<2.15' torchvision --index-url https://download.pytorch.org/whl/cu126"
)
PCI_DEVICES = Path("/sys/bus/pci/devices")

log = logging.getLogger(__name__)


def claim_device(choice: DeviceChoice) -> torch.device:
    """This rank's device, once it has run a kernel."""
    # Counting asks the driver alone, so GPUs that torch cannot use give an error and not a silent CPU run.
    if choice == "cpu" or (choice == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    index = local_rank()
    require_gpus(max(local_ranks(), index + 1))
    device = torch.device("cuda", index)
    torch.backends.cudnn.benchmark = True  # shapes are static within a phase
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        raise UserError(_cannot_use(index, error)) from None
    bind_to_gpu_node(device)
    return device


def require_gpus(wanted: int) -> None:
    """Refuse, in words, what would fail later with a CUDA error or a hang."""
    found = torch.cuda.device_count()
    if wanted > found:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hidden = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
        fewer = f"Use --gpus {found}" if found else "Check the driver with nvidia-smi"
        raise UserError(
            f"This needs {wanted} GPU{'s' * (wanted > 1)} on this machine, and torch sees {found}{hidden}. "
            f"{fewer}, or run on the CPU with `launch one-machine --procs N` or `--device cpu`."
        )
    if fault := _gpu_fault(wanted):
        raise UserError(fault)


def print_survey() -> None:
    """Print the number of GPUs and any fault with them, as JSON for the launcher."""
    print(json.dumps([count := torch.cuda.device_count(), _gpu_fault(count)]))


def _gpu_fault(count: int) -> str | None:
    """Why torch cannot use the first `count` GPUs. This runs no kernel, and so takes none of their memory."""
    for index in range(count):
        try:
            with warnings.catch_warnings(action="ignore"):  # torch's own, longer account of missing kernels
                gpu = torch.cuda.get_device_properties(index)
        except (RuntimeError, AssertionError) as error:
            return _cannot_use(index, error)
        if fault := missing_kernels(gpu.name, (gpu.major, gpu.minor), torch.cuda.get_arch_list()):
            return fault
    return None


def missing_kernels(name: str, capability: tuple[int, int], architectures: Sequence[str]) -> str | None:
    """What to tell the owner of a GPU that torch has no kernels for."""
    if has_kernels(capability, architectures):
        return None
    remedy = _BUILD_FOR_OLD_GPUS if capability < _TURING else "Install a build of torch for a later version of CUDA."
    gpu = f"{name} (compute capability {capability[0]}.{capability[1]})"
    return f"torch has no kernels for the {gpu}, only {' '.join(architectures)}. {remedy}"


def has_kernels(capability: tuple[int, int], architectures: Sequence[str]) -> bool:
    """A binary serves later minor versions of its own major one, and PTX any later GPU. Those ending in a do not."""
    for name in architectures:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", name):
            built = int(match[2]), int(match[3])
            reaches = built[0] == capability[0] or (match[1] == "compute" and not match[4])
            if built == capability or (built < capability and reaches and match[4] != "a"):
                return True
    return False


def _cannot_use(index: int, error: Exception) -> str:
    least = LEAST_DRIVER.get((torch.version.cuda or "").partition(".")[0])
    needs = f" This torch is built for CUDA {torch.version.cuda}, and needs driver {least} or later." * bool(least)
    return (
        f"torch {torch.__version__} cannot use GPU {index}: {first_line(error)}.\n"
        f"Free the GPU if it is busy.{needs} Or use --device cpu."
    )


def bind_to_gpu_node(device: torch.device) -> None:
    """Bind this process to the job's cores beside `device`, unless that would cost it any of its share.

    Local rank N is taken to use GPU N. torch.numa serves only its own launcher, and binds even where that leaves most
    of the cores idle.
    """
    if device.type != "cuda":
        return
    near = _cores_near(device.index)
    sharers = sum(bool(near & _cores_near(index)) for index in {device.index, *range(local_ranks())})
    if near and near != job_affinity() and len(near) >= sharers * cpus_per_rank():
        try:
            bind_threads(near)
        except OSError as error:  # some sandboxes forbid it
            log.debug("Threads are not bound to the cores beside %s: %s", device, error)


def _cores_near(gpu: int) -> frozenset[int]:
    """Return the job's cores on a GPU's node, or all of them where the node is not known."""
    properties: Any = torch.cuda.get_device_properties(gpu)  # its stub lacks the address
    address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
    try:
        spans = [span.split("-") for span in (PCI_DEVICES / address / "local_cpulist").read_text().split(",")]
        return job_affinity() & {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
    except (OSError, ValueError):
        return job_affinity()
