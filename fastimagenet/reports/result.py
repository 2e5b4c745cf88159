"""One run's results, whatever they were read from: best accuracies, and time and cost to a target."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fastimagenet.errors import printable
from fastimagenet.reports.history import History, Record, Setup, is_number, training_seconds
from fastimagenet.reports.logs import LoggedRow
from fastimagenet.runs.metrics import Target
from fastimagenet.runs.run_folder import Diverged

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
        records = list(group)
        plan = planned.get(number)
        first = records[0]
        last = records[-1]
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


@dataclass(frozen=True)
class Result:
    name: str
    rows: list[LoggedRow]
    source: str = ""  # as the user gave it
    first_epoch: int = 0
    flip_averaged: bool = False
    cost_per_hour: float | None = None
    history: History | None = None  # only our run folders have one
    notes: list[str] = field(default_factory=list)  # what reading had to assume or leave out
    held_out: bool = False  # scored on training images that were set aside, and not on the validation split

    @property
    def label(self) -> str:
        """The name on one printable line, marked if the accuracies are not the plain ones."""
        name = printable(self.name).replace("\n", "\\n").replace("\t", "\\t")
        return name + self.marks

    @property
    def marks(self) -> str:
        without = f" ({self.left_out:,} images left out)" * bool(self.left_out)
        return " (flip-averaged)" * self.flip_averaged + " (held-out)" * self.held_out + without

    @property
    def left_out(self) -> int:
        return self.setup.left_out if self.setup else 0

    @property
    def seed(self) -> int | None:
        return self.setup.seed if self.setup else None

    @property
    def diverged(self) -> Diverged | None:
        return self.history.diverged if self.history else None

    @property
    def setup(self) -> Setup | None:
        return self.history.setup if self.history else None

    @property
    def unfinished(self) -> bool:
        return bool(self.history and not self.history.finished)

    @property
    def untimed(self) -> bool:
        """Whether the rows come from a log that has no clock."""
        return bool(self.rows) and self.rows[0].hours is None

    @property
    def epochs(self) -> float:
        """The number of epochs trained, validated or not."""
        logged = [record["epoch"] + 1 for record in self.history.of_kind("epoch")] if self.history else []
        return max([*logged, *map(self.epochs_done_at, self.rows)], default=0)

    @property
    def hours(self) -> float | None:
        logged = [record["hours"] for record in self.history.records] if self.history else []
        return max([*logged, *(row.hours for row in self.rows if row.hours is not None)], default=None)

    @cached_property
    def phases(self) -> list[PhaseTimes]:
        return phase_times(self.history) if self.history else []

    @property
    def seconds(self) -> dict[str, float] | None:
        return run_seconds(self.history, self.phases) if self.history and self.history.records else None

    @property
    def images_per_second(self) -> float | None:
        return images_per_second(records_without_overlap(self.history)) if self.history else None

    def epochs_done_at(self, row: LoggedRow) -> float:
        return row.epoch + (1 - self.first_epoch)

    def best(self, metric: str) -> float | None:
        """Only the run's own epochs count, since best.safetensors is among those."""
        own = [row for row in self.rows if not self.setup or row.epoch >= self.setup.first_own_epoch] or self.rows
        return max((score for row in own if (score := getattr(row, metric)) is not None), default=None)

    def final(self, metric: str) -> float | None:
        """Return the last validation's accuracy, or None if the run has not come to its end."""
        return getattr(self.rows[-1], metric) if self.rows and not self.unfinished else None

    def by_epoch(self, key: str) -> dict[float, float]:
        """Return the values of `key` in the `epoch` records of metrics.jsonl that have it."""
        records = self.history.of_kind("epoch") if self.history else []
        return {record["epoch"]: record[key] for record in records if is_number(record.get(key))}

    def first_to_reach(self, target: Target) -> LoggedRow | None:
        return next((row for row in self.rows if (getattr(row, target.metric) or 0) >= target.percent), None)

    def cost_to(self, target: Target) -> float | None:
        reached = self.first_to_reach(target)
        if reached is None or reached.hours is None or self.cost_per_hour is None:
            return None
        return reached.hours * self.cost_per_hour

    def summary(self, target: Target) -> dict[str, Any]:
        reached = self.first_to_reach(target)
        return {
            "name": self.name,
            "epochs": self.epochs,
            "final_top1": self.final("top1"),
            "final_top5": self.final("top5"),
            "best_top1": self.best("top1"),
            "best_top5": self.best("top5"),
            "best_val_loss": min(self.by_epoch("val_loss").values(), default=None),
            "best_mean_per_class": max(self.by_epoch("mean_per_class").values(), default=None),
            "hours_to_target": reached.hours if reached else None,
            "epochs_to_target": self.epochs_done_at(reached) if reached else None,
            "cost_to_target": self.cost_to(target),
            "cost_per_hour": self.cost_per_hour,
            "flip_averaged": self.flip_averaged,
            "held_out": self.held_out,
            "left_out": self.left_out,
            "seed": self.seed,
            "diverged": self.diverged._asdict() if self.diverged else None,
            "hours": self.hours,
            "finished": self.history.finished if self.history else None,
            "images_per_second": self.images_per_second,
            "seconds": self.seconds,
            "phases": [phase.summary() for phase in self.phases] if self.history else None,
            "source": self.source,
            "notes": self.notes,
        }
