"""Rendering images on every core, in order, with a bounded number of bytes in flight."""

import multiprocessing
import os
import signal
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple, Self

from fastimagenet.errors import UserError
from fastimagenet.processes import exit_with
from fastimagenet.sources import SourceImage
from fastimagenet.store.format import Codec, Size
from fastimagenet.store.images import StoredImage, UnreadableImageError, render_sizes

CHUNK_IMAGES = 32
CHUNK_BYTES = 2 << 20
CHUNKS_PER_WORKER = 3


class Task(NamedTuple):
    image: SourceImage
    position: int
    codecs: dict[Size, Codec]
    expected_crc: int | None


class Rendered(NamedTuple):
    crc: int
    stored: dict[Size, StoredImage]


class Unreadable(NamedTuple):
    reason: str


def render(image: SourceImage, codecs: dict[Size, Codec]) -> Rendered | Unreadable:
    try:
        content = image.read()
        return Rendered(zlib.crc32(content), render_sizes(content, codecs))
    except (UnreadableImageError, OSError) as error:
        return Unreadable(str(error))


class Workers:
    def __init__(self, count: int) -> None:
        self._limit = count * CHUNKS_PER_WORKER
        # Forked workers inherit the compiled kernels and start at once. They all fork on the first task, which
        # is given here, before the progress bar has a thread.
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (os.getpid(),))
        self._pool.submit(int)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def render(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Rendered | Unreadable]]:
        pending: deque[tuple[list[Task], Future[list[Rendered | Unreadable]]]] = deque()
        try:
            for chunk in _chunks(tasks):
                pending.append((chunk, self._pool.submit(_render_chunk, chunk)))
                if len(pending) >= self._limit:
                    chunk, results = pending.popleft()
                    yield from zip(chunk, results.result(), strict=True)
            for chunk, results in pending:
                yield from zip(chunk, results.result(), strict=True)
        except BrokenProcessPool:
            raise UserError(
                "A prep worker died, which most often means that the machine ran out of memory. "
                "Run the same command again, with fewer --workers if need be; finished work is kept."
            ) from None


def _start_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C for all
    exit_with(parent)


def _render_chunk(chunk: list[Task]) -> list[Rendered | Unreadable]:
    return [render(task.image, task.codecs) for task in chunk]


def _chunks(tasks: Iterable[Task]) -> Iterator[list[Task]]:
    chunk: list[Task] = []
    nbytes = 0
    for task in tasks:
        chunk.append(task)
        nbytes += task.image.nbytes
        if len(chunk) == CHUNK_IMAGES or nbytes >= CHUNK_BYTES:
            yield chunk
            chunk, nbytes = [], 0
    if chunk:
        yield chunk
