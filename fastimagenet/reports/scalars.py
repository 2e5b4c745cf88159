"""A run's metrics as the named scalars that TensorBoard, W&B and MLflow show, and as TensorBoard's event files."""

import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from fastimagenet.errors import require
from fastimagenet.recipe import IMAGENET_TRAIN_IMAGES
from fastimagenet.reports.history import is_number
from fastimagenet.reports.report import RunReport
from fastimagenet.runs.metrics import MULTI_LABEL, Record, measures_in
from fastimagenet.utils.files import slug

log = logging.getLogger(__name__)

FLUSH_SECONDS = 5
_SUFFIX = ".fastimagenet"
# By kind of record. None leaves a key out. Other keys get their kind's prefix.
_TAGS: dict[str, dict[str, str | None]] = {
    "steps": {
        **dict.fromkeys(("epoch", "step", "hours", "phase", "size", "images_seen", "seconds")),
        "loss": "train/loss",
        "lr": "train/learning_rate",
        "gradient_norm": "train/gradient_norm",
        "loss_scale": "train/loss_scale",
        "skipped_so_far": "train/skipped_so_far",
        "images_per_second": "speed/images_per_second",
        "eta_seconds": "speed/eta_seconds",
    },
    "epoch": {
        **dict.fromkeys(("step", "images_seen")),
        "val_loss": "val/loss",
        "mean_per_class": "val/mean_per_class",
        "loss": "epoch/loss",
        "lr": "epoch/learning_rate",
        "epoch": "epoch/number",
        "hours": "epoch/hours",
        "phase": "epoch/phase",
        "size": "epoch/image_size",
        "batch": "epoch/batch",
        "images_per_second": "epoch/images_per_second",
        "skipped_steps": "epoch/skipped_steps",
        "eta_seconds": "epoch/eta_seconds",
        "seconds": "seconds",
    },
}
_PREFIXES = {"steps": "train", "epoch": "epoch"}
_MAX_NAME = 200  # MLflow allows 250


def has_scalars(record: Record) -> bool:
    return record["kind"] in _TAGS and "images_seen" in record


def added_terms(record: Record) -> dict[str, float]:
    """Return the numbers that an objective or a callback added to a `steps` or `epoch` record."""
    tags = _tags_of(record)
    return dict(_numbers({key: value for key, value in record.items() if key not in tags}))


def scalars_of(record: Record, flip_averaged: bool = False, held_out: bool = False) -> dict[str, float]:
    """Return the finite numbers of a `steps` or `epoch` record, under names that all three trackers accept."""
    tags = _tags_of(record)
    known = _numbers({tag: record.get(key) for key, tag in tags.items() if tag})
    marks = "_flip_averaged" * flip_averaged + "_held_out" * held_out
    scalars = {tag + marks * tag.startswith("val/"): value for tag, value in known}
    for name, value in added_terms(record).items():
        parts = re.sub(r"[^\w/-]", "_", name[:_MAX_NAME]).split("/")
        tag = "/".join([_PREFIXES[record["kind"]], *(part or "_" for part in parts)])
        while tag in scalars or tag in tags.values():
            tag += "_"
        scalars[tag] = value
    return scalars


def _tags_of(record: Record) -> dict[str, str | None]:
    """A callback of a run with one label a picture may log an `f1` of its own."""
    if record["kind"] != "epoch":
        return _TAGS[record["kind"]]
    measures = measures_in(record)
    keys = [each.key for each in measures] + ["macro_f1"] * (measures == MULTI_LABEL)
    return {key: f"val/{key}" for key in keys} | _TAGS["epoch"]


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}/")
        elif is_number(value):
            yield prefix + name, float(value)


def require_tensorboard() -> Any:
    return require("tensorboardX", "tensorboard", "TensorBoard")


class EventWriter:
    """A new event file in `folder`. TensorBoard drops the points that older files have from `purge_step` on."""

    def __init__(self, folder: Path, purge_step: int = 0) -> None:
        suffix = f".{time.time_ns()}{_SUFFIX}"  # the library's own name repeats within a second
        self._writer = require_tensorboard().SummaryWriter(
            str(folder.absolute()), purge_step=purge_step, flush_secs=FLUSH_SECONDS, filename_suffix=suffix
        )

    def write(self, scalars: Mapping[str, float], step: int, wall_time: float) -> None:
        from tensorboardX.proto.summary_pb2 import Summary

        # One event for all of them, because each event costs a trip through a process queue.
        summary = Summary(value=[{"tag": tag, "simple_value": value} for tag, value in scalars.items()])
        self._writer.file_writer.add_summary(summary, step, wall_time)

    def close(self) -> None:
        self._writer.close()


def write_events(reports: Sequence[RunReport], folder: Path) -> None:
    """Write a folder of events for each run, replacing any earlier export of it."""
    taken: set[str] = set()
    for run in reports:
        name = slug(run.name, keep="_.") or "run"
        while name.lower() in taken:
            name += "+"
        taken.add(name.lower())
        for earlier in (folder / name).glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        started = time.time() - 3600 * (run.hours or 0)  # so that TensorBoard's relative time is the run's
        with closing(EventWriter(folder / name)) as writer:
            for record in filter(has_scalars, _records_of(run)):
                scalars = scalars_of(record, run.flip_averaged, run.held_out)
                writer.write(scalars, int(record["images_seen"]), started + 3600 * (record["hours"] or 0))


def _records_of(run: RunReport) -> list[Record]:
    if run.records or not run.rows:
        return run.records
    log.info("%s does not count images, so its steps assume ImageNet's 1,281,167 an epoch.", run.label)
    return [
        {"kind": "epoch", "images_seen": IMAGENET_TRAIN_IMAGES * run.epochs_done_at(row), **row._asdict()}
        for row in run.rows
    ]
