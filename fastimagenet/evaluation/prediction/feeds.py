"""The network's input, batch by batch, from a store or from loose pictures. Both crop as validation plans it."""

import functools
import math
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from fastimagenet.evaluation.prediction.pictures import Picture, shape_of
from fastimagenet.loading.erasing import erase_padding
from fastimagenet.loading.framing import Framing
from fastimagenet.loading.normalise import Normaliser
from fastimagenet.loading.plans import ValidationBatch, centre_crops, centre_plan, own_rectangle
from fastimagenet.loading.prefetch import Prefetcher
from fastimagenet.loading.renderers.base import BATCHES_AHEAD, Stage
from fastimagenet.loading.renderers.choice import default_workers, make_renderer
from fastimagenet.loading.stored import StoredImages
from fastimagenet.loading.transfer import transfer_to
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.pixels.crops import render_crops
from fastimagenet.pixels.layouts import RAW
from fastimagenet.pixels.resample import resize
from fastimagenet.progress import CountingProgress
from fastimagenet.sources.containers.base import UnreadableImageError
from fastimagenet.store.format import INDEX_RECORD, Size
from fastimagenet.store.images import stored_shape
from fastimagenet.store.memory import MemoryBudget

# Pictures are sorted by rectangle only within this many batches, since their answers wait to be put back in order.
WINDOW_BATCHES = 32


class Feeding(NamedTuple):
    preprocessing: Preprocessing
    rect: bool
    batch: int
    dtype: torch.dtype
    device: torch.device
    workers: int | None


class Input(NamedTuple):
    samples: np.ndarray  # positions among all the pictures
    images: torch.Tensor
    problems: dict[int, str]  # why a sample could not be read


def batches_for(sides: Iterable[tuple[int, int]], feeding: Feeding) -> list[ValidationBatch]:
    """Batch pictures of these heights and widths, close to their order. Each one's crop depends on it alone."""
    size, batch = feeding.preprocessing.size, feeding.batch
    shapes = (own_rectangle(*each, size) if feeding.rect else (size, size) for each in sides)
    windows: dict[tuple[int, tuple[int, int]], list[int]] = {}
    for sample, shape in enumerate(shapes):
        windows.setdefault((sample // (WINDOW_BATCHES * batch), shape), []).append(sample)
    batches = [
        ValidationBatch(np.array(samples[start : start + batch]), shape)
        for (_, shape), samples in windows.items()
        for start in range(0, len(samples), batch)
    ]
    return sorted(batches, key=lambda each: each.samples[0])


def stored_inputs(images: StoredImages, feeding: Feeding) -> Generator[Input]:
    index = images.column.index
    batches = batches_for(zip(map(int, index["height"]), map(int, index["width"]), strict=True), feeding)
    renderer = make_renderer("auto", feeding.device, feeding.workers, [images])
    with Prefetcher(renderer, feeding.preprocessing.normalisation(feeding.dtype)) as ahead:
        ahead.prepare([Stage([images])])
        ahead.follow(centre_plan(images, feeding.preprocessing, batch) for batch in batches)
        for batch in batches:
            yield Input(batch.samples, ahead.take().images, {})


@functools.lru_cache(maxsize=4096)  # planning holds the GIL, and pictures share a few shapes
def _planned(
    stored: tuple[int, int], framing: Framing, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    record = np.array([(0, 3 * math.prod(stored), *stored, 0)], INDEX_RECORD)
    return record, *centre_crops(record, framing, shape)


class _Started(NamedTuple):
    samples: np.ndarray
    pixels: torch.Tensor
    unpadded: np.ndarray
    parts: list[Future[dict[int, str]]]


class LoosePictures:
    """Decodes each picture, shrinks it to the stored size `source` as prep would, and crops it as the loader would."""

    def __init__(self, pictures: Sequence[Picture], source: Size, feeding: Feeding) -> None:
        self._pictures, self._source, self._feeding = pictures, source, feeding
        self._preprocessing = feeding.preprocessing
        self._transfer, self._budget = transfer_to(feeding.device), MemoryBudget()
        self._normalise = Normaliser(feeding.preprocessing.normalisation(feeding.dtype), self._transfer)
        self._workers = feeding.workers or default_workers(feeding.device)

    def inputs(self) -> Generator[Input]:
        threads = ThreadPoolExecutor(self._workers, "fastimagenet-worker")
        # The decoder silences Pillow with catch_warnings, which among threads can leave all warnings silenced.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            try:
                pending: deque[_Started] = deque()
                sides = self._measured(threads) if self._feeding.rect else [(1, 1)] * len(self._pictures)
                for batch in batches_for(sides, self._feeding):
                    pending.append(self._start(batch, threads))
                    if len(pending) == BATCHES_AHEAD:
                        yield self._finish(pending.popleft())
                while pending:
                    yield self._finish(pending.popleft())
            finally:
                threads.shutdown(cancel_futures=True)

    def _measured(self, threads: ThreadPoolExecutor) -> Iterator[tuple[int, int]]:
        with CountingProgress("measured", len(self._pictures)) as progress:
            for start in range(0, len(self._pictures), 256):
                some = self._pictures[start : start + 256]
                yield from threads.map(self._stored_shape, some)
                progress.advance(len(some))

    def _stored_shape(self, picture: Picture) -> tuple[int, int]:
        with suppress(UnreadableImageError):
            return stored_shape(*picture.shape(self._budget, self._preprocessing.appearance), self._source)
        return 1, 1  # it gets a square, and fails again

    def _start(self, batch: ValidationBatch, threads: ThreadPoolExecutor) -> _Started:
        affine, dtype, samples = None, torch.uint8, batch.samples
        if self._normalise.affine.is_cpu and self._normalise.dtype == torch.float32:  # as in the CPU renderer
            affine, dtype = np.tile(self._normalise.affine.numpy(), batch.shape[1]), torch.float32
        pixels = self._transfer.host_buffer((len(samples), *batch.shape, 3), dtype)
        rows = pixels.numpy().reshape(len(samples), batch.shape[0], -1)
        length = min(8, math.ceil(len(samples) / self._workers))
        parts = (slice(start, start + length) for start in range(0, len(samples), length))
        unpadded = np.zeros((len(samples), 4), np.intp)
        work = [threads.submit(self._render, samples[part], affine, rows[part], unpadded[part]) for part in parts]
        return _Started(samples, pixels, unpadded, work)

    def _render(
        self, samples: np.ndarray, affine: np.ndarray | None, out: np.ndarray, unpadded: np.ndarray
    ) -> dict[int, str]:
        problems = {}
        for place, sample in enumerate(samples.tolist()):
            try:
                rows = self._pictures[sample].pixels(self._budget, self._preprocessing.appearance)
            except UnreadableImageError as error:
                problems[sample], out[place] = str(error), 0
                continue
            if (stored := stored_shape(*shape_of(rows), self._source)) != shape_of(rows):
                rows = resize(rows, 0, 0, *shape_of(rows), stored)
            record, crop, box = _planned(stored, self._preprocessing, shape_of(out[place]))
            if box is not None:
                unpadded[place] = box[0]
            data = rows.reshape(-1)
            data.flags.writeable = False  # as a store's is, or the kernel would be compiled again
            if render_crops(data, record, RAW, crop, affine, out[place : place + 1]) >= 0:
                raise RuntimeError(f"The crop kernel refused {self._pictures[sample].name}.")
        return problems

    def _finish(self, started: _Started) -> Input:
        samples, pixels, unpadded, parts = started
        problems = {sample: why for part in parts for sample, why in part.result().items()}
        with self._transfer.side_stream():
            pixels = self._transfer.upload(pixels)
            images = self._normalise(pixels) if pixels.dtype == torch.uint8 else pixels
            if self._preprocessing.resize_mode == "pad":
                erase_padding(images, unpadded, self._transfer)
            ready = self._transfer.ready_event()
        self._transfer.hand_over([images], ready)
        return Input(samples, images.permute(0, 3, 1, 2), problems)
