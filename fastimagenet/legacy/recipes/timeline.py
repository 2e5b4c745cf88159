"""In 2018, images and rates changed on two separate schedules. A recipe starts a phase wherever either does."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fastimagenet.schedule.recipe import StoredSize

MAX_EPOCHS = 10_000


@dataclass(frozen=True)
class Stage:
    """The images that are read from epoch `start` on."""

    start: int
    size: int
    batch: int
    source: StoredSize = "full"
    val_source: StoredSize = "full"
    min_scale: float = 0.08
    rect_val: bool = False
    rate_factor: float = 1.0


@dataclass(frozen=True)
class Rate:
    """From epoch `start` on, a line that begins at `first` and gains `slope` an epoch."""

    start: int
    first: float
    slope: float = 0.0

    def at(self, epoch: int) -> float:
        return self.first + self.slope * (epoch - self.start)


Change = TypeVar("Change", Stage, Rate)


@dataclass(frozen=True)
class Timeline:
    epochs: int
    stages: Sequence[Stage]
    rates: Sequence[Rate]

    def phases(self) -> list[dict[str, Any]]:
        """The recipe's [[phase]] tables."""
        starts = {each.start for each in self.stages} | {each.start for each in self.rates}
        cuts = sorted(start for start in starts if start < self.epochs)
        # Where it can, val_source is left to follow source, so that changing one changes both.
        own_validation = any(stage.val_source != stage.source for stage in self.stages)
        tables = []
        for start, end in itertools.pairwise([*cuts, self.epochs]):
            stage, rate = in_force(self.stages, start), in_force(self.rates, start)
            table = {key: getattr(stage, key) for key in ("size", "source", "batch", "min_scale", "rect_val")}
            table |= {"val_source": stage.val_source} if own_validation else {}
            ends = [_tidy(rate.at(epoch) * stage.rate_factor, rate.first) for epoch in (start, end)]
            tables.append({"epochs": end - start, "lr": ends, **table})
        return tables


def in_force(changes: Sequence[Change], epoch: int) -> Change:
    """Return the last entry that has begun by this epoch."""
    return next(change for change in reversed(changes) if change.start <= epoch)


def _tidy(rate: float, scale: float) -> float:
    """Round away floating-point noise: 0.33599999999999997 becomes 0.336, and -1e-17 becomes 0."""
    return 0.0 if abs(rate) < 1e-13 * scale else float(f"{rate:.13g}")
