"""Keeping a rank's threads, and so the memory that they touch first, on its GPU's NUMA node.

torch.numa serves only its own launcher, and binds even where that leaves most of the cores idle.
"""

import logging
from pathlib import Path
from typing import Any

import torch

from fastimagenet.cpus import bind_threads, job_affinity
from fastimagenet.distributed.ranks import cpus_per_rank, local_ranks

PCI_DEVICES = Path("/sys/bus/pci/devices")

log = logging.getLogger(__name__)


def bind_to_gpu_node(device: torch.device) -> None:
    """Bind this process to the job's cores beside `device`, unless that would cost it any of its share.

    Local rank N is taken to use GPU N.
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
