"""One run's results, whatever they were read from: best accuracies, and time and cost to a target."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fastimagenet.errors import printable
from fastimagenet.reports.history import History, Setup, is_number
from fastimagenet.reports.phases import PhaseTimes, images_per_second, phase_times, records_without_overlap, run_seconds
from fastimagenet.reports.row import LoggedRow
from fastimagenet.runs.diverged import Diverged
from fastimagenet.runs.target import Target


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
