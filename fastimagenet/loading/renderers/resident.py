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
from fastimagenet.store.reader import Column

UPLOAD_BYTES = 64 << 20
# The rest is left for the network. The preflight checks that it is enough.
MEMORY_SHARE = 0.8

log = logging.getLogger(__name__)


class ResidentRenderer(DeviceRenderer):
    """JPEG sizes, such as `full`, are decoded on the CPU as `DeviceRenderer` does."""

    def __init__(self, transfer: Transfer, workers: int) -> None:
        super().__init__(transfer, workers)
        self._held: dict[Path, tuple[torch.Tensor, np.ndarray]] = {}  # the pixels, and where each image starts

    def prepare(self, sources: Sequence[StoredImages]) -> None:
        raw = {images.column.path: images.column for images in sources if images.column.raw}
        if any(images.split == "train" and not images.column.raw for images in sources):
            raise UserError("The resident loader needs raw pixels. Pack with --encoding raw, or use the cpu loader.")
        if not raw:
            return
        needed, free = sum(column.nbytes for column in raw.values()), self.transfer.free_bytes()
        if needed > MEMORY_SHARE * free:
            raise UserError(
                f"The resident loader would hold {decimal(needed)} on {self.transfer.device}, which has "
                f"{decimal(free)} free. Use the device or cpu loader, or a smaller store."
            )
        with self.transfer.side_stream():
            self._held = {path: self._upload(column) for path, column in raw.items()}
        log.info("Holding %s of images on %s.", decimal(needed), self.transfer.device)

    def start(self, plan: Plan) -> Finish:
        if not plan.images.column.raw:
            return super().start(plan)
        regions, strides = plan.regions(), 3 * plan.records["width"].astype(np.int64)
        held, offsets = self._held[plan.images.column.path]
        starts = offsets[plan.samples] + regions[:, TOP] * strides + 3 * regions[:, LEFT]
        return lambda: self._resize(held, plan, window_table(plan, regions, starts, strides))

    def _upload(self, column: Column) -> tuple[torch.Tensor, np.ndarray]:
        """Copy the column's images back to back, so that a subset takes only its own share of the memory."""
        lengths = column.index["length"].astype(np.int64)
        offsets = np.cumsum(lengths) - lengths
        held = torch.empty(column.nbytes, dtype=torch.uint8, device=self.transfer.device)
        for part in np.split(np.arange(len(column)), np.flatnonzero(np.diff(offsets // UPLOAD_BYTES)) + 1):
            spans = column.index[["offset", "length"]][part].tolist()
            pixels = np.concatenate([column.data[start : start + length] for start, length in spans])
            held[offsets[part[0]] :][: len(pixels)].copy_(torch.from_numpy(pixels))
        return held, offsets
