"""A raw store held in the device's memory. No pixel passes through the CPU, which only sends the table of crops."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal

from fastimagenet.errors import UserError
from fastimagenet.loading.plans import Plan, StoredImages
from fastimagenet.loading.renderers.base import Finish
from fastimagenet.loading.renderers.device import DeviceRenderer
from fastimagenet.loading.renderers.windows import window_table
from fastimagenet.loading.transfer import Transfer
from fastimagenet.pixels.regions import LEFT, TOP

UPLOAD_BYTES = 64 << 20
# The rest is for the network, whose own need is tried before the first step.
MEMORY_SHARE = 0.8

log = logging.getLogger(__name__)


class ResidentRenderer(DeviceRenderer):
    """JPEG sizes, such as `full`, are decoded on the CPU as by the renderer that this extends."""

    def __init__(self, transfer: Transfer, workers: int) -> None:
        super().__init__(transfer, workers)
        self._held: dict[Path, torch.Tensor] = {}

    def prepare(self, sources: Sequence[StoredImages]) -> None:
        raw = {images.column.path: images.column.data for images in sources if images.column.raw}
        if any(images.split == "train" and not images.column.raw for images in sources):
            raise UserError("The resident loader needs raw pixels. Pack with --encoding raw, or use the cpu loader.")
        if not raw:
            return
        needed, free = sum(map(len, raw.values())), self.transfer.free_bytes()
        if needed > MEMORY_SHARE * free:
            raise UserError(
                f"The resident loader would hold {decimal(needed)} on {self.transfer.device}, which has "
                f"{decimal(free)} free. Use the device or cpu loader, or a smaller store."
            )
        with self.transfer.side_stream():
            for path, data in raw.items():
                held = self._held[path] = torch.empty(len(data), dtype=torch.uint8, device=self.transfer.device)
                for start in range(0, len(data), UPLOAD_BYTES):
                    held[start : start + UPLOAD_BYTES].copy_(torch.tensor(data[start : start + UPLOAD_BYTES]))
        log.info("Holding %s of images on %s.", decimal(needed), self.transfer.device)

    def start(self, plan: Plan) -> Finish:
        if not plan.images.column.raw:
            return super().start(plan)
        regions, strides = plan.regions(), 3 * plan.records["width"].astype(np.int64)
        starts = plan.records["offset"].astype(np.int64) + regions[:, TOP] * strides + 3 * regions[:, LEFT]
        held = self._held[plan.images.column.path]
        return lambda: self._resize(held, plan, window_table(plan, regions, starts, strides))
