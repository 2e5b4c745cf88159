"""TensorBoard's event files, with images seen as the step."""

import importlib
import logging
import math
import struct
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fastimagenet.extras import require
from fastimagenet.reports.file_names import slug
from fastimagenet.reports.history import Record
from fastimagenet.reports.result import Result
from fastimagenet.schedule import IMAGENET_TRAIN_IMAGES

_PREFIX, _SUFFIX = "events.out.tfevents.", ".fastimagenet"
_FLUSH_SECONDS = 10.0  # a flush waits for the disk
_TAGS = {
    "steps": {
        "loss": "train/loss",
        "lr": "train/learning_rate",
        "loss_scale": "train/loss_scale",
        "images_per_second": "speed/images_per_second",
    },
    "epoch": {
        "top1": "val/top1",
        "top5": "val/top5",
        "loss": "epoch/loss",
        "epoch": "epoch/number",
        "hours": "epoch/hours",
        "size": "epoch/image_size",
        "batch": "epoch/batch",
    },
}

log = logging.getLogger(__name__)


def require_tensorboard() -> Any:
    return require("tensorboardX", "tensorboard", "TensorBoard")


class EventWriter:
    """Writes records of metrics.jsonl to `folder`.

    The first record takes over from the files that an earlier writer left there: their points before it are kept,
    and the rest, which a resumed run does again, are dropped. Other programs' files are left alone.
    """

    def __init__(self, folder: Path, flip_averaged: bool = False) -> None:
        self._library = require_tensorboard()
        self._event = importlib.import_module("tensorboardX.proto.event_pb2").Event
        self._folder, self._flip_averaged = folder.absolute(), flip_averaged
        self._folder.mkdir(parents=True, exist_ok=True)
        self._file: Any = None
        self._next_flush = 0.0

    def write(self, record: Record, wall_time: float | None = None) -> None:
        """Records that have nothing to plot, such as `start`, are passed over."""
        scalars = self._scalars(record)
        if not scalars:
            return
        event = self._event(wall_time=wall_time or time.time(), step=int(record["images_seen"]))
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        if self._file is None:
            self._take_over(event.step, record["kind"])
        self._file.write(event.SerializeToString())
        if record["kind"] == "epoch" or time.monotonic() >= self._next_flush:
            self._file.flush()
            self._next_flush = time.monotonic() + _FLUSH_SECONDS

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _scalars(self, record: Record) -> dict[str, float]:
        if record["kind"] not in _TAGS:
            return {}
        scalars = {tag: record.get(key) for key, tag in _TAGS[record["kind"]].items()}
        if record["kind"] == "epoch":
            scalars |= {f"seconds/{part}": value for part, value in record.get("seconds", {}).items()}
        return {
            tag + "_flip_averaged" * (self._flip_averaged and tag.startswith("val/")): value
            for tag, value in scalars.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }

    def _take_over(self, step: int, kind: str) -> None:
        earlier = _own_files(self._folder)
        # TensorBoard reads files in the order of their names, so the new one must sort last.
        path = self._folder / f"{_PREFIX}{time.time():.6f}{_SUFFIX}"
        self._file = self._library.RecordWriter(str(path))
        self._file.write(self._event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        # An epoch's record follows its last steps at the same count of images.
        reached, start = (-1, False), (step, kind == "epoch")
        for event in (event for each in earlier for event in self._events_in(each)):
            place = (event.step, any(value.tag == "epoch/number" for value in event.summary.value))
            if event.summary.value and reached < place < start:
                self._file.write(event.SerializeToString())
                reached = place
        self._file.flush()
        for each in earlier:
            each.unlink()

    def _events_in(self, path: Path) -> Iterator[Any]:
        """As far as the file is whole. A record is a length, a checksum, the event and another checksum."""
        damaged = importlib.import_module("google.protobuf.message").DecodeError
        content, place = path.read_bytes(), 0
        while place + 12 <= len(content):
            end = place + 12 + struct.unpack_from("<Q", content, place)[0]
            if end + 4 > len(content):
                return
            try:
                yield self._event.FromString(content[place + 12 : end])
            except damaged:
                return
            place = end + 4


def _own_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{_PREFIX}*{_SUFFIX}"))


def write_events(results: Sequence[Result], folder: Path) -> None:
    """A folder for each run, in which an earlier export is replaced."""
    taken: set[str] = set()
    for result in results:
        name = slug(result.name, keep="_.") or "run"
        while name.lower() in taken:
            name += "+"
        taken.add(name.lower())
        writer = EventWriter(folder / name, result.flip_averaged)
        for earlier in _own_files(folder / name):
            earlier.unlink()
        started = time.time() - 3600 * (result.hours or 0)  # so that TensorBoard's relative time is the run's
        try:
            for record in _records_of(result):
                writer.write(record, started + 3600 * record["hours"])
        finally:
            writer.close()


def _records_of(result: Result) -> list[Record]:
    if result.history and (result.history.records or not result.rows):
        return result.history.records
    log.info("%s does not count images, so its steps assume ImageNet's 1,281,167 an epoch.", result.label)
    return [
        {"kind": "epoch", "images_seen": IMAGENET_TRAIN_IMAGES * result.epochs_done_at(row), **row._asdict()}
        for row in result.rows
    ]
