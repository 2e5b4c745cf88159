"""The CPU only decodes or copies each crop's region; the device unpacks, resizes, flips and normalises it."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch

from fastimagenet.errors import UserError
from fastimagenet.loading.fallback import kernel_or_twin
from fastimagenet.loading.normalise import Normaliser
from fastimagenet.loading.plans import Plan
from fastimagenet.loading.renderers import RendererName, windows
from fastimagenet.loading.renderers.base import Finish, Renderer, Setting
from fastimagenet.loading.renderers.pixel_check import pixel_fault
from fastimagenet.loading.stored import StoredImages
from fastimagenet.pixels.layouts import JPEG, RAW, Layout
from fastimagenet.pixels.regions import ACROSS_FIRST, BILINEAR, DOWN_FIRST, HEIGHT, WIDTH, copy_regions, covering_units


def resizer_for_gpu(device: torch.device) -> Callable[..., None]:
    def import_kernel() -> Callable[..., None]:
        from fastimagenet.loading.renderers import windows_triton

        return windows_triton.resize_windows

    def trial(resize: Callable[..., None], pixels: torch.Tensor) -> torch.Tensor:
        side, methods = pixels.shape[1], (BILINEAR, ACROSS_FIRST, DOWN_FIRST)
        out = pixels.new_empty(len(methods), 16, 16, 3)
        rows = [[0, 3 * side, *[0, side, 0, side / 16] * 2, method] for method in methods]
        taps = 4 * side // 16
        resize(pixels.flatten(), RAW, torch.tensor(rows, dtype=torch.float64, device=device), (taps, taps), None, out)
        return out

    return kernel_or_twin(import_kernel, windows.resize_windows, trial, device, "Resizing")


class DeviceRenderer(Renderer):
    @cached_property
    def _resize_windows(self) -> Callable[..., None]:
        device = self.transfer.device
        return resizer_for_gpu(device) if device.type == "cuda" else windows.resize_windows

    def prepare(self, setting: Setting) -> None:
        if self.transfer.device.type == "cuda" and (fault := self._first_fault(setting, lambda _: True)):
            raise UserError(f"This loader cannot be used here, because {fault}. Use --loader cpu.")

    def path_of(self, images: StoredImages, stage: int) -> RendererName:
        return "device"

    def start(self, plan: Plan, normaliser: Normaliser | None = None) -> Finish:
        regions, data, layout = plan.regions(), plan.images.column.data, plan.images.layout
        side, unit_bytes = copied_as = RAW if layout == JPEG else layout
        units = covering_units(regions, side)
        strides = unit_bytes * units[:, WIDTH]
        stops = np.cumsum(units[:, HEIGHT] * strides)
        starts = stops - units[:, HEIGHT] * strides
        staged = self.transfer.host_buffer((int(stops[-1]),))
        out = staged.numpy()
        wait = self._in_parts(
            plan, lambda part: copy_regions(data, plan.records[part], layout, units[part], starts[part], out)
        )

        def finish() -> torch.Tensor:
            wait()
            table = windows.window_table(plan, regions, starts, strides, side)
            return self._resize(self.transfer.upload(staged), copied_as, plan, table, normaliser)

        return finish

    def _first_fault(self, setting: Setting, on_device: Callable[[StoredImages], bool]) -> str | None:
        """Return how the device's pixels differ from the CPU's, on any rank."""
        sources = {images.name: images for stage in setting.stages for images in stage.sources}.values()
        start = partial(DeviceRenderer.start, self)
        faults = (pixel_fault(each, start, self.transfer, setting.normaliser) for each in filter(on_device, sources))
        return setting.first_objection(next(filter(None, faults), None))

    def _resize(
        self, stored: torch.Tensor, layout: Layout, plan: Plan, table: torch.Tensor, normaliser: Normaliser | None
    ) -> torch.Tensor:
        dtype, affine = (normaliser.dtype, normaliser.affine) if normaliser else (torch.uint8, None)
        out = self.transfer.device_buffer((len(plan), *plan.shape, 3), dtype)
        self._resize_windows(stored, layout, self.transfer.upload(table), windows.most_taps(plan), affine, out)
        return out
