"""DALI decodes and resizes our crops of our store: with nvJPEG on a GPU, with its CPU operators elsewhere."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastimagenet.errors import UserError
from fastimagenet.loading.plans import Plan, StoredImages
from fastimagenet.loading.renderers.base import Finish
from fastimagenet.loading.renderers.cpu import CpuRenderer
from fastimagenet.loading.transfer import Transfer
from fastimagenet.pixels.regions import HEIGHT, LEFT, TOP, WIDTH

try:
    from nvidia.dali import Pipeline, fn, types
    from nvidia.dali.plugin.pytorch import feed_ndarray
except ImportError:
    raise UserError(
        "The dali loader needs NVIDIA DALI. Install this package's `dali` extra, which is nvidia-dali-cuda130; "
        "for CUDA 12, install nvidia-dali-cuda120. The PyPI package named nvidia-dali is not it."
    ) from None

_INPUTS = ("jpeg", "start", "extent", "size", "flip")


class DaliRenderer(CpuRenderer):
    """Validation stays on the CPU path, so that an accuracy never depends on DALI's decoder and filter."""

    def __init__(self, transfer: Transfer, workers: int) -> None:
        super().__init__(transfer, workers)
        self._pipeline: Any = None

    def prepare(self, sources: Sequence[StoredImages]) -> None:
        if any(images.column.raw and images.split == "train" for images in sources):
            raise UserError("The dali loader decodes JPEGs, and this store is raw. Use the device or cpu loader.")

    def start(self, plan: Plan) -> Finish:
        return (lambda: self._render(plan)) if plan.images.split == "train" else super().start(plan)

    def _render(self, plan: Plan) -> torch.Tensor:
        if self._pipeline is None or self._pipeline.max_batch_size < len(plan):
            self._pipeline = self._build(len(plan))
        regions, data = plan.regions().astype(np.int32), plan.images.column.data
        inputs = (
            [data[start : start + length] for start, length in plan.records[["offset", "length"]].tolist()],
            regions[:, [TOP, LEFT]].copy(),
            regions[:, [HEIGHT, WIDTH]].copy(),
            np.full((len(plan), 2), plan.shape, np.float32),
            plan.crops["flip"].astype(np.int32),
        )
        for name, batch in zip(_INPUTS, inputs, strict=True):
            self._pipeline.feed_input(name, batch)
        try:
            (images,) = self._pipeline.run()
        except RuntimeError:
            self._pipeline = None  # it is unusable after an error
            super().start(plan)()  # if an image is damaged, this names it
            raise
        out = self.transfer.device_buffer((len(plan), *plan.shape, 3), torch.uint8)
        feed_ndarray(images.as_tensor(), out, torch.cuda.current_stream() if out.is_cuda else None)
        if out.is_cuda:
            # DALI may reuse its output once we let go of it. Only the prefetcher's thread waits here.
            torch.cuda.current_stream().synchronize()
        return out

    def _build(self, batch: int) -> Any:
        on_gpu = self.transfer.device.type == "cuda"
        pipeline = Pipeline(batch, self.workers, self.transfer.device.index if on_gpu else None, prefetch_queue_depth=1)
        with pipeline:
            jpeg, start, extent, size, flip = (fn.external_source(name=name) for name in _INPUTS)
            images = fn.decoders.image_slice(
                jpeg,
                start=start,
                shape=extent,
                axis_names="HW",
                device="mixed" if on_gpu else "cpu",
                adjust_orientation=False,  # prep has settled it
                jpeg_fancy_upsampling=True,
            )
            images = fn.resize(images, size=size, interp_type=types.INTERP_LINEAR, antialias=True)
            pipeline.set_outputs(fn.flip(images, horizontal=flip))
        pipeline.build()
        return pipeline
