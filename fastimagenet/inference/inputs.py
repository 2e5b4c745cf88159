"""The network's input, batch by batch, from a store or from loose pictures. Both crop as validation plans it."""

import functools
import logging
import math
import os
import re
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin

from fastimagenet.data.loader.augment import erase_padding
from fastimagenet.data.loader.framing import Framing
from fastimagenet.data.loader.plans import ValidationBatch, centre_crops, centre_plan, own_rectangle
from fastimagenet.data.loader.prefetch import default_workers
from fastimagenet.data.loader.renderer import BATCHES_AHEAD
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import Normaliser, transfer_to
from fastimagenet.data.pixels.crops import RAW, render_crops
from fastimagenet.data.pixels.resize import resize
from fastimagenet.data.sources.containers import LocalFile, LocalFolder, UnreadableImageError, read_content
from fastimagenet.data.store.appearance import Brightness, as_rgb, brightness_of, is_deep
from fastimagenet.data.store.decoding import brightness, decode, memory_needed, orientation_of, stored_shape
from fastimagenet.data.store.format import INDEX_RECORD, JOURNAL_NAME, MANIFEST_NAME, Appearance, Exif
from fastimagenet.data.store.workers import MemoryBudget
from fastimagenet.errors import UserError, first_line, some_of
from fastimagenet.inference.setup import InferenceSetup
from fastimagenet.storage import location_of
from fastimagenet.utils.console import CountingProgress

Given = str | os.PathLike[str] | Image.Image
# A picture in a wnid's folder, or with one of ImageNet's file names. Prep leaves those as they lie.
_FROM_IMAGENET = re.compile(r"(^|/)(n\d{8}/|ILSVRC201\d_|n\d{8}_\d)[^/]*$")
_ON_THEIR_SIDE = (5, 6, 7, 8)  # EXIF orientations
# Pictures are sorted by rectangle only within this many batches, since their answers wait to be put back in order.
WINDOW_BATCHES = 32

log = logging.getLogger(__name__)


class Input(NamedTuple):
    samples: np.ndarray  # positions among all the pictures
    images: torch.Tensor
    problems: dict[int, str]  # why a sample could not be read


def stored_inputs(images: StoredImages, setup: InferenceSetup) -> Generator[Input]:
    index = images.column.index
    batches = _batches_for(zip(map(int, index["height"]), map(int, index["width"]), strict=True), setup)
    with setup.prefetching(images, (centre_plan(images, setup.preprocessing, batch) for batch in batches)) as ahead:
        for batch in batches:
            yield Input(batch.samples, ahead.take().images, {})


def _batches_for(sides: Iterable[tuple[int, int]], setup: InferenceSetup) -> list[ValidationBatch]:
    """Batch pictures of these heights and widths, close to their order. Each one's crop depends on it alone."""
    size = setup.preprocessing.size
    batch = setup.batch
    shapes = (own_rectangle(*each, size) if setup.rect else (size, size) for each in sides)
    windows: dict[tuple[int, tuple[int, int]], list[int]] = {}
    for sample, shape in enumerate(shapes):
        windows.setdefault((sample // (WINDOW_BATCHES * batch), shape), []).append(sample)
    batches = [
        ValidationBatch(np.array(samples[start : start + batch]), shape)
        for (_, shape), samples in windows.items()
        for start in range(0, len(samples), batch)
    ]
    return sorted(batches, key=lambda each: each.samples[0])


class _ScaleCheck:
    """Warns of the first 16-bit picture that the weights' scale clips, and of the first that it leaves black."""

    def __init__(self) -> None:
        self._warned: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, name: str, measure: Callable[[], Brightness | None], appearance: Appearance) -> None:
        if not ((level := appearance.white_level) and (found := measure())):
            return
        fault = "clipped" if found.is_clipped(level) else "nearly black" if found.is_nearly_black(level) else None
        with self._lock:
            if fault and fault not in self._warned:
                self._warned.add(fault)
                log.warning(
                    "%s reaches %s, and these weights take %s for white, so it is %s, as others may be. "
                    "Give 16-bit pictures on the scale of the training set.",
                    *(name, found.highest, level, fault),
                )


class PictureFile(NamedTuple):
    name: str
    exif: Exif
    check: _ScaleCheck

    def shape(self, budget: MemoryBudget, appearance: Appearance) -> tuple[int, int]:
        """Return the height and width of `pixels`. A JPEG's header is enough for that."""
        if os.path.isfile(self.name):
            with suppress(Exception), JpegImagePlugin.JpegImageFile(self.name) as image:  # or decoding says why not
                if self.exif == "ignore" or image.getexif().get(ExifTags.Base.Orientation) not in _ON_THEIR_SIDE:
                    return image.height, image.width
                if "exif" in image.info:  # Pillow also finds an orientation in XMP, which prep may not apply
                    return image.width, image.height
        return _shape_of(self.pixels(budget, appearance))

    def pixels(self, budget: MemoryBudget, appearance: Appearance) -> np.ndarray:
        """Return rows of RGB bytes, or raise UnreadableImageError."""
        if not os.path.isfile(self.name):  # reading a pipe could last for ever
            absent = "it is a link that leads to no file" if os.path.islink(self.name) else "it does not exist"
            raise UnreadableImageError("it is not a regular file" if os.path.exists(self.name) else absent)
        try:
            content = read_content(LocalFile(self.name, self.name))
        except OSError as error:
            raise UnreadableImageError(error.strerror) from None
        with budget.holding(memory_needed(content)):
            self.check(self.name, lambda: brightness(content), appearance)
            return decode(content, self.exif, appearance)[0]


class OpenPicture(NamedTuple):
    name: str
    exif: Exif
    image: Image.Image
    lock: threading.Lock  # Pillow loads on first use, and one image may be given twice
    check: _ScaleCheck

    def shape(self, budget: MemoryBudget, appearance: Appearance) -> tuple[int, int]:
        return _shape_of(self.pixels(budget, appearance))

    def pixels(self, budget: MemoryBudget, appearance: Appearance) -> np.ndarray:
        with self.lock:
            try:
                self.check(self.name, lambda: brightness_of(self.image) if is_deep(self.image) else None, appearance)
                upright = Image.fromarray(as_rgb(self.image, appearance))
            except Exception as error:  # Pillow's plugins raise many types for damaged files.
                raise UnreadableImageError(first_line(error)) from None
            if 0 in upright.size:
                raise UnreadableImageError("it has no pixels")
            if self.exif == "apply" and (orientation := orientation_of(self.image)) in range(2, 9):
                upright.getexif()[ExifTags.Base.Orientation] = orientation
                ImageOps.exif_transpose(upright, in_place=True)
        return np.array(upright).reshape(upright.height, -1)


Picture = PictureFile | OpenPicture


def _shape_of(rows: np.ndarray) -> tuple[int, int]:
    return len(rows), rows.shape[1] // 3


def is_store(given: object) -> bool:
    if not isinstance(given, str | os.PathLike):
        return False
    path = os.path.expanduser(given)
    return location_of(path).remote or any(
        os.path.exists(os.path.join(path, name)) for name in (MANIFEST_NAME, JOURNAL_NAME)
    )


def find_pictures(given: Iterable[Given], exif: Exif | None) -> list[Picture]:
    """Return the pictures in the order given, with those below a folder sorted by path."""
    found: list[Picture] = []
    locks: dict[int, threading.Lock] = {}
    empty = []
    check = _ScaleCheck()
    for position, each in enumerate(given):
        if isinstance(each, Image.Image):
            name = os.fsdecode(getattr(each, "filename", None) or f"image {position}")
            lock = locks.setdefault(id(each), threading.Lock())
            found.append(OpenPicture(name, exif or _usual_exif(name), each, lock, check))
        elif not isinstance(each, str | os.PathLike):
            raise UserError(
                f"pictures cannot hold a {type(each).__name__}. Give paths or PIL images; Image.fromarray makes one."
            )
        elif is_store(each):
            raise UserError(f"{os.fspath(each)} is a store, and cannot be mixed with other pictures. Give it alone.")
        elif names := _files_at(os.path.expanduser(each)):
            found += (PictureFile(name, exif or _usual_exif(name), check) for name in names)
        else:
            empty.append(os.fspath(each))
    if not found:
        where = f" in {some_of(empty)}" * bool(empty)
        raise UserError(f"There are no pictures{where}. Give picture files, folders that hold some, or a store.")
    if not any(isinstance(each, OpenPicture) or os.path.lexists(each.name) for each in found):
        raise UserError(f"There is no file or folder {some_of(each.name for each in found)}. Check the path.")
    if empty:
        log.warning("There are no pictures in %s.", some_of(empty))
    return found


def _files_at(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    below = (file.location for _, file in LocalFolder(path, path, skips_bad_links=True).listing().walk_images())
    return sorted(below, key=lambda name: name.replace("/", "\0"))  # which keeps each folder's files together


def _usual_exif(name: str) -> Exif:
    return "ignore" if _FROM_IMAGENET.search(os.path.abspath(name)) else "apply"


class _Started(NamedTuple):
    samples: np.ndarray
    pixels: torch.Tensor
    unpadded: np.ndarray
    parts: list[Future[dict[int, str]]]


class LoosePictures:
    """Decodes each picture, shrinks it as prep would, and crops it as the loader would."""

    def __init__(self, pictures: Sequence[Picture], setup: InferenceSetup) -> None:
        self._pictures = pictures
        self._setup = setup
        self._preprocessing = setup.preprocessing
        self._transfer = transfer_to(setup.device)
        self._budget = MemoryBudget()
        self._normalise = Normaliser(setup.normalisation, self._transfer)
        self._workers = setup.workers or default_workers(setup.device)

    def inputs(self) -> Generator[Input]:
        threads = ThreadPoolExecutor(self._workers, "fastimagenet-worker")
        # The decoder silences Pillow with catch_warnings, which among threads can leave all warnings silenced.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            try:
                pending: deque[_Started] = deque()
                sides = self._measured(threads) if self._setup.rect else [(1, 1)] * len(self._pictures)
                for batch in _batches_for(sides, self._setup):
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
            return stored_shape(*picture.shape(self._budget, self._preprocessing.appearance), self._setup.source)
        return 1, 1  # it gets a square, and fails again

    def _start(self, batch: ValidationBatch, threads: ThreadPoolExecutor) -> _Started:
        affine = None
        dtype = torch.uint8
        samples = batch.samples
        if self._normalise.affine.is_cpu and self._normalise.dtype == torch.float32:  # as in the CPU renderer
            affine = np.tile(self._normalise.affine.numpy(), batch.shape[1])
            dtype = torch.float32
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
                problems[sample] = str(error)
                out[place] = 0
                continue
            if (stored := stored_shape(*_shape_of(rows), self._setup.source)) != _shape_of(rows):
                rows = resize(rows, 0, 0, *_shape_of(rows), stored)
            record, crop, box = _planned(stored, self._preprocessing, _shape_of(out[place]))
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


@functools.lru_cache(maxsize=4096)  # planning holds the GIL, and pictures share a few shapes
def _planned(
    stored: tuple[int, int], framing: Framing, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    record = np.array([(0, 3 * math.prod(stored), *stored, 0)], INDEX_RECORD)
    return record, *centre_crops(record, framing, shape)
