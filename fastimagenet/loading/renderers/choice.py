"""Choosing a renderer by name."""

from collections.abc import Sequence
from typing import get_args

import torch

from fastimagenet.distributed.ranks import cpus_per_rank
from fastimagenet.errors import UserError
from fastimagenet.loading.plans import StoredImages
from fastimagenet.loading.renderers import RendererName
from fastimagenet.loading.renderers.base import Renderer
from fastimagenet.loading.renderers.cpu import CpuRenderer
from fastimagenet.loading.renderers.device import DeviceRenderer
from fastimagenet.loading.renderers.resident import ResidentRenderer
from fastimagenet.loading.transfer import transfer_to


def default_workers(device: str | torch.device) -> int:
    """Return this rank's share of the cores, less one on a GPU for the thread that launches its kernels."""
    return max(1, cpus_per_rank() - (torch.device(device).type == "cuda"))


def make_renderer(
    name: RendererName, device: str | torch.device, workers: int | None, sources: Sequence[StoredImages]
) -> Renderer:
    """Return a renderer that is ready for plans over `sources`."""
    # `cpu` is the fastest without a GPU, and with one it asks the least of it: a copy and one operation.
    kinds = {"auto": CpuRenderer, "cpu": CpuRenderer, "device": DeviceRenderer, "resident": ResidentRenderer}
    if name == "dali":
        from fastimagenet.loading.renderers.dali import DaliRenderer

        kinds[name] = DaliRenderer
    if name not in kinds:
        raise UserError(f"There is no loader {name!r}. Choose from {', '.join(get_args(RendererName))}.")
    renderer = kinds[name](transfer_to(device), workers or default_workers(device))
    renderer.prepare(sources)
    return renderer
