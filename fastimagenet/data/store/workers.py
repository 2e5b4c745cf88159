"""Working on images on every core, in order, with a bounded number of bytes in flight."""

import gc
import multiprocessing
import os
import signal
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, Self, TypeVar

from fastimagenet.data.sources.base import SourceImage
from fastimagenet.data.sources.containers import Absent, UnreadableImageError
from fastimagenet.data.store.decoding import (
    MissingDecoderError,
    StoredImage,
    Traits,
    decode,
    memory_needed,
    render_sizes,
    traits_of,
)
from fastimagenet.data.store.format import Appearance, Codec, Exif, Size
from fastimagenet.data.store.image_keys import digest_of
from fastimagenet.data.store.thumbnails import thumbnail_of
from fastimagenet.errors import UserError
from fastimagenet.storage.s3 import CONNECTIONS
from fastimagenet.utils.console import Progress
from fastimagenet.utils.processes import exit_with

SHARED_BYTES = 1 << 30
# A 12-megapixel photograph is below this, so that usual sets use every core.
UNCOUNTED_BYTES = 64 << 20
CHUNK_IMAGES = 32
CHUNK_BYTES = 2 << 20
CHUNKS_PER_WORKER = 3
BYTES_IN_FLIGHT = 256 << 20

Result = TypeVar("Result")

_budget: "MemoryBudget | None" = None  # only in a worker


class Task(NamedTuple):
    image: SourceImage
    codecs: dict[Size, Codec]
    expected_crc: int | None  # if the image is in the catalog already


class Rendered(NamedTuple):
    crc: int
    digest: int
    stored: dict[Size, StoredImage]
    traits: Traits
    thumbnail: bytes  # or empty


class Unreadable(NamedTuple):
    reason: str
    may_skip: bool


def render(
    image: SourceImage, codecs: dict[Size, Codec], exif: Exif, appearance: Appearance, finds_copies: bool = False
) -> Rendered | Unreadable:
    try:
        content = image.read()
        with _room_for(content):
            decoded = decode(content, exif, appearance)
            stored = render_sizes(content, codecs, decoded)
            thumbnail = thumbnail_of(decoded[0]) if finds_copies and image.split == "train" else b""
            return Rendered(zlib.crc32(content), digest_of(content), stored, traits_of(content), thumbnail)
    except UnreadableImageError as error:
        return Unreadable(str(error), may_skip=not isinstance(error, MissingDecoderError))


def read_all(
    images: Iterable[SourceImage], workers: int, examine: Callable[[bytes], Result], doing: str
) -> Iterator[tuple[SourceImage, Result]]:
    """Yield each image with what `examine` makes of its bytes, in a pass of its own before the packing."""
    with Workers(workers) as pool, Progress() as progress:
        results = pool.in_order(partial(_examine, examine), (Task(image, {}, None) for image in images))
        for count, (task, result) in enumerate(results, 1):
            progress.show(f"{doing}: read {count:,}")
            yield task.image, result


def _examine(examine: Callable[[bytes], Result], image: SourceImage, _: object) -> Result:
    try:
        content = image.read()
    except UnreadableImageError:  # it is reported when its turn comes to be packed
        content = b""
    with _room_for(content):
        return examine(content)


def _room_for(content: bytes) -> AbstractContextManager[None]:
    return _budget.holding(memory_needed(content)) if _budget else nullcontext()


class Workers:
    def __init__(self, count: int) -> None:
        self._limit = count * CHUNKS_PER_WORKER
        # Forked workers inherit the compiled kernels and start at once. They all fork on the first task, which
        # is given here, before the progress bar has a thread.
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, context, _start_worker, (os.getpid(), MemoryBudget()))
        self._pool.submit(int)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def in_order(self, work: Callable[..., Result], tasks: Iterable[Task]) -> Iterator[tuple[Task, Result]]:
        pending: deque[tuple[list[Task], Future[list[Result]]]] = deque()
        in_flight = 0
        try:
            for chunk in _chunks(tasks):
                pending.append((chunk, self._pool.submit(_do_chunk, work, chunk)))
                in_flight += _bytes_of(chunk)
                while len(pending) >= self._limit or in_flight > BYTES_IN_FLIGHT:
                    chunk, results = pending.popleft()
                    in_flight -= _bytes_of(chunk)
                    yield from zip(chunk, results.result(), strict=True)
            for chunk, results in pending:
                yield from zip(chunk, results.result(), strict=True)
        except BrokenProcessPool:
            raise UserError(
                "A prep worker died, which most often means that the machine ran out of memory. "
                "Run the same command again, with fewer --workers if need be; finished work is kept."
            ) from None


class MemoryBudget:
    """Memory that the workers share. Create it before they fork. If one dies, the pool ends the rest."""

    def __init__(self, nbytes: int = SHARED_BYTES) -> None:
        context = multiprocessing.get_context("fork")
        self._total = nbytes
        self._free = context.RawValue("q", nbytes)
        self._changed = context.Condition()

    @contextmanager
    def holding(self, nbytes: int) -> Iterator[None]:
        """Wait until `nbytes` are free. More than the whole budget waits for all of it."""
        if nbytes <= UNCOUNTED_BYTES:
            yield
            return
        share = min(nbytes, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._free.value >= share)
            self._free.value -= share
        try:
            yield
        finally:
            with self._changed:
                self._free.value += share
                self._changed.notify_all()


def _start_worker(parent: int, budget: MemoryBudget) -> None:
    global _budget
    _budget = budget
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C for all
    gc.freeze()  # a collection would touch, and so copy, all that the parent held
    exit_with(parent)


def _do_chunk(work: Callable[..., Result], chunk: list[Task]) -> list[Result]:
    images = [task.image for task in chunk]
    if any(not isinstance(image.content, bytes) and image.content.remote for image in images):
        # A request takes ten times as long as rendering what it brings.
        with ThreadPoolExecutor(CONNECTIONS) as threads:
            images = [_fetched(images[0]), *threads.map(_fetched, images[1:])]  # the first makes the shared client
    return [work(image, task.codecs) for image, task in zip(images, chunk, strict=True)]


def _fetched(image: SourceImage) -> SourceImage:
    try:
        return image._replace(content=image.read())
    except UnreadableImageError as error:
        return image._replace(content=Absent(str(error)))


def _bytes_of(chunk: list[Task]) -> int:
    return sum(task.image.nbytes for task in chunk)


def _chunks(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    chunk: list[Task] = []
    nbytes = 0
    for task in tasks:
        chunk.append(task)
        nbytes += task.image.nbytes
        if len(chunk) == CHUNK_IMAGES or nbytes >= CHUNK_BYTES:
            yield chunk
            chunk = []
            nbytes = 0
    if chunk:
        yield chunk
