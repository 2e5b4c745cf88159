"""Speed and the split of time, for each phase of a run and for the whole of it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fastimagenet.reports.history import History, Record, training_seconds

PHASE_PARTS = ("data", "compute", "validate", "save")
# `other` is mostly work lost in a crash, or done before --continue-from.
RUN_PARTS = ("start", *PHASE_PARTS, "other")


@dataclass(frozen=True)
class PhaseTimes:
    number: int  # from 1
    epochs: tuple[int, int]  # first and last so far, from 0
    hours: tuple[float, float]  # start and end
    sizes: tuple[int, int] | None  # first and last
    batch: int | None  # per rank
    images_per_second: float | None
    seconds: dict[str, float]

    @property
    def size_label(self) -> str:
        return _range_label(self.sizes) if self.sizes else "-"

    @property
    def epochs_label(self) -> str:
        return _range_label(self.epochs)

    def summary(self) -> dict[str, Any]:
        return {
            "phase": self.number,
            "first_epoch": self.epochs[0],
            "last_epoch": self.epochs[1],
            "first_size": self.sizes[0] if self.sizes else None,
            "last_size": self.sizes[1] if self.sizes else None,
            "batch": self.batch,
            "images_per_second": self.images_per_second,
            "seconds": self.seconds,
        }


def _range_label(ends: tuple[int, int]) -> str:
    return str(ends[0]) if ends[0] == ends[1] else f"{ends[0]}-{ends[1]}"


def records_without_overlap(history: History) -> list[Record]:
    """Return records that cover the run once: each finished epoch's own, and the `steps` records of the rest."""
    finished = {record["epoch"] for record in history.of_kind("epoch")}
    return [
        record
        for record in history.records
        if record["kind"] == "epoch" or (record["kind"] == "steps" and record["epoch"] not in finished)
    ]


def images_per_second(records: Sequence[Record]) -> float | None:
    """Return the mean speed over the training time, which includes waiting for data."""
    timed = [(speed, training_seconds(record)) for record in records if (speed := record.get("images_per_second"))]
    total = sum(seconds for _, seconds in timed)
    return sum(speed * seconds for speed, seconds in timed) / total if total > 0 else None


def phase_times(history: History) -> list[PhaseTimes]:
    phases: list[PhaseTimes] = []
    planned = dict(enumerate(history.setup.phases, 1)) if history.setup else {}
    for number, group in itertools.groupby(records_without_overlap(history), lambda record: record["phase"]):
        records, plan = list(group), planned.get(number)
        first, last = records[0], records[-1]
        start = phases[-1].hours[1] if phases else max(first["hours"] - sum(first["seconds"].values()) / 3600, 0)
        sizes = [record["size"] for record in records if record.get("size")]
        phases.append(
            PhaseTimes(
                number,
                (first["epoch"], last["epoch"]),
                (start, last["hours"]),
                (sizes[0], sizes[-1]) if sizes else (plan.sizes if plan else None),
                plan.batch if plan else next((each.get("batch") for each in records if each["kind"] == "epoch"), None),
                images_per_second(records),
                {part: sum(record["seconds"].get(part, 0.0) for record in records) for part in PHASE_PARTS},
            )
        )
    return phases


def run_seconds(history: History, phases: Sequence[PhaseTimes]) -> dict[str, float]:
    """Return the seconds spent on each of RUN_PARTS. They add up to the run's time."""
    seconds = {"start": sum(sum(record["seconds"].values()) for record in history.of_kind("start"))}
    seconds |= {part: sum(phase.seconds[part] for phase in phases) for part in PHASE_PARTS}
    total = 3600 * max((record["hours"] for record in history.records), default=0)
    return seconds | {"other": max(total - sum(seconds.values()), 0.0)}


def shares(seconds: dict[str, float]) -> dict[str, float]:
    total = sum(seconds.values()) or 1.0
    return {part: value / total for part, value in seconds.items()}
