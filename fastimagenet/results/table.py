"""DAWNBench's table of epoch, hours and accuracy."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fastimagenet.errors import UserError

TSV_HEADER = "epoch\thours\ttop1Accuracy\ttop5Accuracy"
CONSOLE_HEADER = "~~epoch\thours\ttop1\ttop5"
MAX_TABLE_BYTES = 64 << 20


class Row(NamedTuple):
    epoch: int
    hours: float
    top1: float  # percent
    top5: float | None

    def __str__(self) -> str:
        top5 = "" if self.top5 is None else f"\t{self.top5:.3f}"
        return f"{self.epoch}\t{self.hours:.5f}\t{self.top1:.3f}{top5}"


def format_tsv(rows: Sequence[Row]) -> str:
    return "".join(f"{line}\n" for line in (TSV_HEADER, *rows))


def read_table(path: Path) -> list[Row]:
    """The rows of a TSV, or of the `~~` lines of a console log. Columns are found by their headers."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{path} is over 64 MiB, too large for a results table. Give a run folder, a TSV or a log.")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    lines = list(enumerate(text.splitlines(), 1))
    marked = [(number, line[2:]) for number, line in lines if line.startswith("~~")]
    if marked and marked[-1][0] == len(lines) and not text.endswith("\n"):
        marked.pop()  # a kill has cut the log's last line short, perhaps in the middle of a number
    header: list[str] = []
    rows: dict[int, Row] = {}
    for number, line in marked or lines:
        cells = line.lower().replace("accuracy", "").split()
        if {"epoch", "hours", "top1"} <= set(cells):
            header = cells
        elif cells and header:
            row = _parse_row(header, cells, f"{path}, line {number}")
            rows[row.epoch] = row  # a resumed run's log may repeat an epoch
    if not header:
        raise UserError(
            f"{path} has no table. It needs a header line with epoch, hours and top1Accuracy, tab-separated."
        )
    return list(rows.values())


def _parse_row(header: list[str], cells: list[str], place: str) -> Row:
    try:
        named = dict(zip(header, cells, strict=True))
        top5 = float(named["top5"]) if "top5" in named else None
        row = Row(int(named["epoch"]), float(named["hours"]), float(named["top1"]), top5)
    except ValueError:
        raise UserError(f"{place}: expected a number for each of {', '.join(header)}. Mend or remove it.") from None
    if not (math.isfinite(row.hours) and 0 <= row.top1 <= 100 and 0 <= (row.top5 or 0) <= 100):
        raise UserError(f"{place}: hours must be finite, and accuracies percentages from 0 to 100. Mend or remove it.")
    return row
