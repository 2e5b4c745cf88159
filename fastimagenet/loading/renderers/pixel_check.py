"""Comparing a few crops that the device makes with the CPU's, before any of its batches is used."""

from collections.abc import Callable

import numpy as np
import torch

from fastimagenet.errors import UserError, first_line
from fastimagenet.loading import fallback
from fastimagenet.loading.normalise import Normaliser
from fastimagenet.loading.plans import Plan, TrainingPlanner, ValidationBatch, ValidationPlanner
from fastimagenet.loading.renderers.base import Finish
from fastimagenet.loading.renderers.cpu import CpuRenderer
from fastimagenet.loading.stored import StoredImages
from fastimagenet.loading.transfer import Transfer

TRIAL_IMAGES, TRIAL_SIZE = 16, 96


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
                error = fallback.grey_levels_between(pixels, true)
                normalised = not normaliser or _agree(start(plan, normaliser)().cpu(), normaliser(pixels).cpu())
            except UserError:
                raise
            except Exception as failure:  # whatever importing Triton or building the kernel raises
                return f"the GPU's kernel failed on {images}: {first_line(failure)}"
            if error > 1:
                return f"the GPU's crops of {images} differ from the CPU's by up to {error} grey levels"
            if not normalised:
                return f"the GPU's kernel normalises {images} wrongly"
    return None


def _trial_plans(images: StoredImages) -> list[Plan]:
    """Return random crops and centre rectangles of images from the first to the last, which has the largest offset."""
    samples = np.linspace(0, len(images) - 1, TRIAL_IMAGES).astype(np.intp)
    rectangles = ValidationBatch(samples, (TRIAL_SIZE, TRIAL_SIZE * 3 // 2))
    return [
        TrainingPlanner(images, TRIAL_SIZE, min_scale=0.08, seed=0).crop(samples, epoch=0, start=0),
        ValidationPlanner(images, TRIAL_SIZE, len(images), rect=False).plan(rectangles),
    ]


def _agree(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    rounding = 2 * torch.finfo(expected.dtype).eps
    return torch.allclose(actual.double(), expected.double(), rtol=rounding, atol=1e-4)
