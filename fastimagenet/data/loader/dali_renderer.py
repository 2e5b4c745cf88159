"""DALI decodes and resizes our crops of our store: with nvJPEG on a GPU, with its CPU operators elsewhere."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fastimagenet.data.loader.plans import Plan
from fastimagenet.data.loader.renderer import Finish, Renderer
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import Normaliser, Transfer
from fastimagenet.data.pixels.crops import HEIGHT, JPEG, LEFT, TOP, WIDTH, copy_regions
from fastimagenet.errors import UserError
from fastimagenet.options import RendererName

try:
    from nvidia.dali import Pipeline, fn, types
    from nvidia.dali.plugin.pytorch import feed_ndarray
except ImportError:
    raise UserError(
        "The dali loader needs NVIDIA DALI. Install this package's `dali` extra, which is nvidia-dali-cuda130; "
        "for CUDA 12, install nvidia-dali-cuda120. The PyPI package named nvidia-dali is not it."
    ) from None

DEPTH = 2  # batches in DALI at once, so that its CPU and GPU stages each have one
_INPUTS = ("jpeg", "start", "extent", "size", "flip")

log = logging.getLogger(__name__)


class DaliRenderer(Renderer):
    """Validation and centre crops stay on the CPU path, so that an accuracy never depends on DALI's decoder and filter.

    So does a batch with any bicubic crop, since DALI's cubic filter is up to tens of grey levels from Pillow's.

    Only the thread that finishes batches calls DALI. Before it waits for one, it feeds those that follow.
    """

    def __init__(self, transfer: Transfer, workers: int) -> None:
        super().__init__(transfer, workers)
        self._pipeline: Any = None
        self._unfinished: deque[tuple[Plan, Callable[[], None]]] = deque()  # each with the check of its headers
        self._fed = 0  # how many of those the pipeline has
        self._being_copied: deque[tuple[Any, Any]] = deque()  # DALI's outputs, each with its copy's event
        self._met_bicubic = False

    def path_of(self, images: StoredImages, group: int) -> RendererName:
        return "dali" if _is_for_dali(images) else "cpu"

    def start(self, plan: Plan, normaliser: Normaliser | None = None) -> Finish:
        if not (_is_for_dali(plan.images) and plan.crops["confined"].all()):  # a centre crop is not confined
            return super().start(plan, normaliser)
        if plan.crops["bicubic"].any():
            if not self._met_bicubic:
                log.warning("DALI's cubic filter is not Pillow's, so the cpu loader makes batches with bicubic crops.")
            self._met_bicubic = True
            return super().start(plan, normaliser)
        self._unfinished.append((plan, self._in_parts(plan, lambda part: _first_with_bad_header(plan, part))))
        return self._finish_oldest

    def close(self, wait: bool) -> None:
        super().close(wait)
        if wait:  # otherwise a batch may still be finishing, and the pipeline ends when this is collected
            self._being_copied.clear()
            self._pipeline = None

    def _finish_oldest(self) -> torch.Tensor:
        plan, _ = self._unfinished[0]
        stream = torch.cuda.current_stream() if self.transfer.device.type == "cuda" else None
        try:
            self._feed_ahead()
            images = self._take_output(stream)
            self._fed -= 1
        except Exception:
            self._pipeline = None  # it may be unusable now, so a new one gets the later plans again
            self._fed = 0
            super().start(plan)()  # if an image is damaged, this names it
            raise
        finally:
            self._unfinished.popleft()
        # A copy, since torch can keep only its own memory safe for the training loop's stream.
        out = self.transfer.device_buffer((len(plan), *plan.shape, 3), torch.uint8)
        feed_ndarray(images.as_tensor(), out, stream)
        if stream is not None:
            # DALI may reuse an output once we let go of it.
            self._being_copied.append((images, stream.record_event()))
            while self._being_copied and self._being_copied[0][1].query():
                self._being_copied.popleft()
        return out

    def _feed_ahead(self) -> None:
        while self._fed < min(DEPTH, len(self._unfinished)):
            plan, check_headers = self._unfinished[self._fed]
            try:
                check_headers()
            except UserError:
                if self._fed:
                    return  # the error belongs to a later batch
                raise
            if self._pipeline is not None and len(plan) <= self._pipeline.max_batch_size:
                self._schedule([plan])
            elif self._fed:
                return  # a larger pipeline has to wait until this one is empty
            else:
                self._pipeline = None  # frees its memory first
                self._pipeline = self._build(len(plan))
                # DALI's first run fills its whole queue, and there may be no other plan to fill it with.
                self._schedule([plan] * DEPTH)
                for _ in range(DEPTH - 1):
                    self._take_output(None)
            self._fed += 1

    def _schedule(self, plans: list[Plan]) -> None:
        for plan in plans:
            regions = plan.regions().astype(np.int32)
            data = plan.images.column.data
            inputs = (
                [data[start : start + length] for start, length in plan.records[["offset", "length"]].tolist()],
                regions[:, [TOP, LEFT]].copy(),
                regions[:, [HEIGHT, WIDTH]].copy(),
                np.full((len(plan), 2), plan.shape, np.float32),
                plan.crops["flip"].astype(np.int32),
            )
            for name, batch in zip(_INPUTS, inputs, strict=True):
                self._pipeline.feed_input(name, batch)
        self._pipeline.schedule_run()

    def _take_output(self, stream: torch.cuda.Stream | None) -> Any:
        """Return the oldest batch. With a `stream`, that waits for DALI's GPU work, and the host does not."""
        (images,) = self._pipeline.share_outputs(stream)
        self._pipeline.release_outputs()  # with the dynamic executor, `images` stays valid
        return images

    def _build(self, batch: int) -> Any:
        on_gpu = self.transfer.device.type == "cuda"
        gpu = self.transfer.device.index if on_gpu else None
        pipeline = Pipeline(batch, self.workers, gpu, prefetch_queue_depth=DEPTH, exec_dynamic=True)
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


def _is_for_dali(images: StoredImages) -> bool:
    return images.split == "train" and images.layout == JPEG


def _first_with_bad_header(plan: Plan, part: slice) -> int:
    """Decode one pixel of each image, and return -1 or the first that fails. A bad header can crash DALI's threads."""
    records = plan.records[part]
    corners = np.zeros((len(records), 4), np.int64)
    corners[:, [HEIGHT, WIDTH]] = 1
    starts = np.zeros(len(records), np.int64)
    pixel = np.empty(3, np.uint8)
    return copy_regions(plan.images.column.data, records, JPEG, corners, starts, pixel)
