"""One validated epoch."""

from collections.abc import Iterable
from typing import NamedTuple


class Row(NamedTuple):
    epoch: int
    hours: float
    top1: float | None  # percent; None only when read from a table that has top-5 alone
    top5: float | None

    def __str__(self) -> str:
        scores = "".join(f"\t{score:.3f}" for score in (self.top1, self.top5) if score is not None)
        return f"{self.epoch}\t{self.hours:.5f}{scores}"


def best_row(rows: Iterable[Row | None]) -> Row | None:
    """Return the row with the highest top-1, and the earliest if there is a tie."""
    return max(filter(None, rows), key=lambda row: row.top1 or 0.0, default=None)
