"""The CPU only decodes or copies each crop's region; the device resizes and flips it."""

import importlib.util
import math
import shutil

import numpy as np
import torch

from fastimagenet.loading.plans import Plan
from fastimagenet.loading.renderers import windows
from fastimagenet.loading.renderers.base import Finish, Renderer
from fastimagenet.loading.transfer import Transfer
from fastimagenet.pixels.regions import HEIGHT, WIDTH, copy_regions


class DeviceRenderer(Renderer):
    def __init__(self, transfer: Transfer, workers: int) -> None:
        super().__init__(transfer, workers)
        self._resize_windows = windows.resize_windows
        # Triton builds its launcher with the system's C compiler.
        if transfer.device.type == "cuda" and importlib.util.find_spec("triton") and shutil.which("gcc"):
            from fastimagenet.loading.renderers import windows_triton

            self._resize_windows = windows_triton.resize_windows

    def start(self, plan: Plan) -> Finish:
        regions, column = plan.regions(), plan.images.column
        strides = 3 * regions[:, WIDTH]
        stops = np.cumsum(regions[:, HEIGHT] * strides)
        starts = stops - regions[:, HEIGHT] * strides
        staged = self.transfer.host_buffer((int(stops[-1]),))
        out = staged.numpy()
        wait = self._in_parts(
            plan,
            lambda part: copy_regions(column.data, plan.records[part], column.raw, regions[part], starts[part], out),
        )

        def finish() -> torch.Tensor:
            wait()
            return self._resize(
                self.transfer.upload(staged), plan, windows.window_table(plan, regions, starts, strides)
            )

        return finish

    def _resize(self, pixels: torch.Tensor, plan: Plan, table: torch.Tensor) -> torch.Tensor:
        height, width = plan.shape
        shrinks = plan.crops["height"].max() / height, plan.crops["width"].max() / width
        down, across = (math.ceil(2 * max(shrink, 1)) for shrink in shrinks)
        out = self.transfer.device_buffer((len(plan), height, width, 3), torch.uint8)
        self._resize_windows(pixels, self.transfer.upload(table), (down, across), out)
        return out
