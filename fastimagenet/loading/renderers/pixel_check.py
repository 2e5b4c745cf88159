"""Comparing a few crops that the device makes with the CPU's, before any of its batches is used."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from fastimagenet.errors import UserError, first_line
from fastimagenet.loading import fallback
from fastimagenet.loading.normalise import Normaliser
from fastimagenet.loading.plans import Plan, TrainingPlanner
from fastimagenet.loading.renderers.base import Finish
from fastimagenet.loading.renderers.cpu import CpuRenderer
from fastimagenet.loading.stored import StoredImages
from fastimagenet.loading.transfer import Transfer

TRIAL_IMAGES, TRIAL_SIZE = 16, 64


def pixel_fault(
    images: StoredImages,
    start: Callable[[Plan, Normaliser | None], Finish],
    transfer: Transfer,
    normaliser: Normaliser | None,
) -> str | None:
    """Render trial crops by `start` and by the CPU path, and say how they differ."""
    on_cpu = CpuRenderer(Transfer(torch.device("cpu")), 1)
    try:
        expected = {plan: on_cpu.start(plan)() for plan in _trial_plans(images)}
    finally:
        on_cpu.close(wait=True)
    with transfer.side_stream():
        for plan, true in expected.items():
            try:
                pixels = start(plan, None)()
                errors = np.array([*map(fallback.grey_levels_between, pixels.cpu(), true)])
                normalised = not normaliser or _agree(start(plan, normaliser)().cpu(), normaliser(pixels).cpu())
            except UserError:
                raise
            except Exception as failure:  # whatever importing Triton or building the kernel raises
                return f"the GPU's kernel failed on {images}: {first_line(failure)}"
            # Bicubic is rounded twice, and its second pass can magnify what the first rounded the other way.
            if (errors > 1 + plan.crops["bicubic"]).any():
                return f"the GPU's crops of {images} differ from the CPU's by up to {errors.max()} grey levels"
            if not normalised:
                return f"the GPU's kernel normalises {images} wrongly"
    return None


def _trial_plans(images: StoredImages) -> list[Plan]:
    """Return crops with each filter, of images from the first to the last, which has the largest offset.

    One plan has random crops. The other's lie between pixels and have black bars, and some are squashed.
    """
    numbers = np.arange(TRIAL_IMAGES)
    samples = np.linspace(0, len(images) - 1, TRIAL_IMAGES).astype(np.intp)
    plan = TrainingPlanner(images, TRIAL_SIZE, min_scale=0.08, seed=0).crop(samples, epoch=0, start=0)
    wider = plan.crops.copy()
    plan.crops["bicubic"], wider["bicubic"], wider["confined"] = numbers % 2 == 1, numbers % 2 == 0, False
    for origin, side in (("top", "height"), ("left", "width")):
        wider[origin], wider[side] = -0.1 * plan.records[side], 1.2 * plan.records[side]
    wider["width"][numbers % 4 < 2] /= 3
    return [plan, replace(plan, crops=wider, shape=(TRIAL_SIZE, TRIAL_SIZE * 3 // 2))]


def _agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    rounding = 2 * torch.finfo(expected.dtype).eps
    return torch.allclose(actual.double(), expected.double(), rtol=rounding, atol=1e-4)
