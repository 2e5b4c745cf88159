"""Blocks or raw pixels held in the device's memory. The CPU then sends only the table of each batch's crops."""

import logging
from collections.abc import Sequence
from functools import partial

import torch
from rich.filesize import decimal

from fastimagenet.errors import UserError
from fastimagenet.loading.normalise import Normaliser
from fastimagenet.loading.plans import Plan
from fastimagenet.loading.renderers import RendererName
from fastimagenet.loading.renderers.base import Finish, Setting
from fastimagenet.loading.renderers.device import DeviceRenderer
from fastimagenet.loading.renderers.holder import Held, Holder
from fastimagenet.loading.renderers.pixel_check import pixel_fault
from fastimagenet.loading.renderers.windows import window_table
from fastimagenet.loading.stored import StoredImages
from fastimagenet.pixels.layouts import JPEG
from fastimagenet.pixels.regions import LEFT, TOP

# Of the free memory, where nothing is known of the network.
MEMORY_SHARE = 0.8

log = logging.getLogger(__name__)


class ResidentRenderer(DeviceRenderer):
    """A size that is JPEG, does not fit or is still being uploaded takes `DeviceRenderer`'s path to the same pixels."""

    may_hold = True
    _holder: Holder | None = None

    def check(self, sources: Sequence[StoredImages]) -> None:
        if {images.layout for images in sources if images.split == "train"} == {JPEG}:
            raise UserError(
                "The resident loader cannot hold JPEGs. Pack with --encoding blocks or --encoding raw, "
                "or use the cpu loader."
            )

    def prepare(self, setting: Setting) -> None:
        super().prepare(setting)
        room = int(MEMORY_SHARE * self.transfer.free_bytes()) if setting.room is None else setting.room
        self._holder = holder = self._make_holder(setting, room)
        for number, stage in enumerate(setting.stages):
            for images in stage.sources:
                if images.layout != JPEG and not holder.will_hold(number, images):
                    log.warning(
                        "%s takes %s, and %s has room for %s in all, so each batch's crops are copied to it.",
                        *(images, decimal(images.column.nbytes), self.transfer.device, decimal(room)),
                    )
        holder.wait()

    def path_of(self, images: StoredImages, stage: int) -> RendererName:
        return "resident" if self._holder and self._holder.will_hold(stage, images) else "device"

    def holds(self, images: StoredImages) -> bool:
        return bool(self._holder and self._holder.get(images))

    def start(self, plan: Plan, normaliser: Normaliser | None = None) -> Finish:
        held = self._holder.get(plan.images) if self._holder else None
        render = self._start_held(plan, normaliser, held) if held else self._start_unheld(plan, normaliser)

        def finish() -> torch.Tensor:
            # A batch without a place is only a trial, such as the timing of a later phase.
            if self._holder and plan.place:
                self._holder.reach(plan.images)
            return render()

        return finish

    def close(self, wait: bool) -> None:
        super().close(wait)
        if self._holder:
            self._holder.close(wait)

    def _make_holder(self, setting: Setting, room: int) -> Holder:
        def approve(images: StoredImages, held: Held) -> bool:
            start = partial(self._start_held, held=held)
            if fault := pixel_fault(images, start, self.transfer, setting.normaliser):
                log.warning("Copying each batch's crops instead of holding the images, because %s.", fault)
            return not fault

        return Holder(self.transfer, setting.stages, room, approve)

    def _start_unheld(self, plan: Plan, normaliser: Normaliser | None) -> Finish:
        return super().start(plan, normaliser)

    def _start_held(self, plan: Plan, normaliser: Normaliser | None, held: Held) -> Finish:
        def finish() -> torch.Tensor:
            regions, strides, (side, unit_bytes) = plan.regions(), plan.row_bytes(), plan.images.layout
            within = regions[:, TOP] // side * strides + regions[:, LEFT] // side * unit_bytes
            table = window_table(plan, regions, held.offsets[plan.samples] + within, strides, side)
            return self._resize(held.stored, plan.images.layout, plan, table, normaliser)

        return finish
