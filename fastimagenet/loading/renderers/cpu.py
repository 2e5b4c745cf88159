"""Decode, crop, resize and flip on the CPU, straight into the buffer that crosses to the device."""

import numpy as np
import torch

from fastimagenet.loading.normalise import Normaliser
from fastimagenet.loading.plans import Plan
from fastimagenet.loading.renderers import RendererName
from fastimagenet.loading.renderers.base import Finish, Renderer
from fastimagenet.loading.stored import StoredImages
from fastimagenet.pixels.crops import render_crops


class CpuRenderer(Renderer):
    def path_of(self, images: StoredImages, stage: int) -> RendererName:
        return "cpu"

    def start(self, plan: Plan, normaliser: Normaliser | None = None) -> Finish:
        (height, width), data, layout = plan.shape, plan.images.column.data, plan.images.layout
        affine, dtype = None, torch.uint8
        # A GPU is sent bytes, and numba has no 16-bit floats.
        if normaliser and normaliser.affine.is_cpu and normaliser.dtype == torch.float32:
            affine, dtype = np.tile(normaliser.affine.numpy(), width), normaliser.dtype
        pixels = self.transfer.host_buffer((len(plan), height, width, 3), dtype)
        rows = pixels.numpy().reshape(len(plan), height, -1)
        wait = self._in_parts(
            plan, lambda part: render_crops(data, plan.records[part], layout, plan.crops[part], affine, rows[part])
        )

        def finish() -> torch.Tensor:
            wait()
            return self.transfer.upload(pixels)

        return finish
