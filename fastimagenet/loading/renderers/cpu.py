"""Decode, crop, resize and flip on the CPU, straight into the buffer that crosses to the device."""

import numpy as np
import torch

from fastimagenet.loading.plans import Plan
from fastimagenet.loading.renderers.base import Finish, Renderer
from fastimagenet.pixels.crops import CROP, render_crops
from fastimagenet.store.format import INDEX_RECORD

# Compile the kernel, or load it from its cache, now: in a worker it would hold up the first batch.
render_crops(
    np.frombuffer(b"", np.uint8), np.empty(0, INDEX_RECORD), False, np.empty(0, CROP), np.empty((0, 0, 0), np.uint8)
)


class CpuRenderer(Renderer):
    def start(self, plan: Plan) -> Finish:
        pixels = self.transfer.host_buffer((len(plan), *plan.shape, 3))
        rows, column = pixels.numpy().reshape(len(plan), plan.shape[0], -1), plan.images.column
        wait = self._in_parts(
            plan, lambda part: render_crops(column.data, plan.records[part], column.raw, plan.crops[part], rows[part])
        )

        def finish() -> torch.Tensor:
            wait()
            return self.transfer.upload(pixels)

        return finish
