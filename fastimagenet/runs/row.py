"""One validated epoch."""

from typing import NamedTuple


class Row(NamedTuple):
    epoch: int
    hours: float
    top1: float | None  # percent; None only when read from a table that has top-5 alone
    top5: float | None

    def __str__(self) -> str:
        scores = "".join(f"\t{score:.3f}" for score in (self.top1, self.top5) if score is not None)
        return f"{self.epoch}\t{self.hours:.5f}{scores}"
