"""`--loader auto` on a GPU: the GPU makes the pixels of blocks and raw sizes, once it has matched the CPU's."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property

from fastimagenet.loading.normalise import Normaliser
from fastimagenet.loading.plans import Plan
from fastimagenet.loading.renderers import RendererName, windows
from fastimagenet.loading.renderers.base import Finish, Setting
from fastimagenet.loading.renderers.cpu import CpuRenderer
from fastimagenet.loading.renderers.device import DeviceRenderer
from fastimagenet.loading.renderers.resident import ResidentRenderer
from fastimagenet.loading.stored import StoredImages
from fastimagenet.pixels.layouts import JPEG

log = logging.getLogger(__name__)


class AutoRenderer(ResidentRenderer, CpuRenderer):
    """JPEGs stay on the CPU path: decoding is most of their cost, and that path asks the least of the GPU.

    The choice does not go by the clock, and held and copied images give the same pixels, so free memory never changes
    a run's result.
    """

    @cached_property
    def _resize_windows(self) -> Callable[..., None]:
        """The torch twin is slower than the CPU path, so on a GPU it is Triton's kernel or a fault."""
        if self.transfer.device.type != "cuda":
            return windows.resize_windows
        from fastimagenet.loading.renderers import windows_triton

        return windows_triton.resize_windows

    def check(self, sources: Sequence[StoredImages]) -> None:
        """It can read any store."""

    def prepare(self, setting: Setting) -> None:
        if fault := self._first_fault(setting, lambda images: images.layout != JPEG):
            return log.warning("The CPU makes all the pixels, because %s.", fault)
        log.info("The GPU's pixels agree with the CPU's to within rounding.")
        # Unless the network's memory is known, none is taken. Training begins on copies, and so waits for no upload.
        self._holder = self._make_holder(setting, setting.room or 0)

    def path_of(self, images: StoredImages, stage: int) -> RendererName:
        return super().path_of(images, stage) if self._holder and images.layout != JPEG else "cpu"

    def _start_unheld(self, plan: Plan, normaliser: Normaliser | None) -> Finish:
        on_device = self._holder and plan.images.layout != JPEG
        return (DeviceRenderer if on_device else CpuRenderer).start(self, plan, normaliser)
