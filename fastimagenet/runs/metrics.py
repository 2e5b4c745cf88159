"""A run's results: the rows of log.tsv, the records of metrics.jsonl, and an accuracy to reach."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastimagenet.errors import UserError
from fastimagenet.utils.checksums import checked, checksum_of

TSV_HEADER = "epoch\thours\ttop1Accuracy\ttop5Accuracy"
CONSOLE_HEADER = "~~epoch\thours\ttop1\ttop5"
# The run says this when it starts, and `report` looks for it in a console log.
HELD_OUT_NOTICE = "held-out training images, not on validation"
# Keys of a record. They are names that a callback is unlikely to have taken.
CHECKSUM = "line_checksum"
TABLE_ROW = "table_row"
ENDS_EARLY = "run_ends_early"

Record = dict[str, Any]


class Row(NamedTuple):
    epoch: int
    hours: float
    top1: float | None  # percent
    top5: float | None

    def __str__(self) -> str:
        scores = "".join(f"\t{score:.3f}" for score in (self.top1, self.top5) if score is not None)
        return f"{self.epoch}\t{self.hours:.5f}{scores}"


def best_row(rows: Iterable[Row | None]) -> Row | None:
    """Return the row with the highest top-1, and the earliest if there is a tie."""
    return max(filter(None, rows), key=lambda row: row.top1 or 0.0, default=None)


def format_tsv(rows: Sequence[Row], flip_averaged: bool = False, held_out: bool = False) -> str:
    return "".join(f"{line}\n" for line in _lines(TSV_HEADER, "", rows, flip_averaged, held_out))


def console_lines(rows: Sequence[Row], flip_averaged: bool = False, *, header: bool = True) -> list[str]:
    return _lines(CONSOLE_HEADER, "~~", rows, flip_averaged)[0 if header else 1 :]


def _lines(header: str, mark: str, rows: Sequence[Row], flip_averaged: bool, held_out: bool = False) -> list[str]:
    column = "\tflipAveraged" * flip_averaged + "\theldOut" * held_out
    cell = "\t1" * (flip_averaged + held_out)
    return [header + column, *(f"{mark}{row}{cell}" for row in rows)]


def format_line(record: Record) -> str:
    return json.dumps(record | {CHECKSUM: checksum_of(record)}) + "\n"


def parse_lines(content: bytes) -> tuple[list[Record], list[int]]:
    """Return the sound records, and the numbers of the damaged lines. A line without its end is still being written."""
    lines = content.split(b"\n")
    parsed = [(number, _parse(line)) for number, line in enumerate(lines, 1) if line.strip()]
    damaged = [number for number, record in parsed if not record and number < len(lines)]
    return [record for _, record in parsed if record], damaged


def first_wrong_row(rows: Iterable[Sequence[Any]], records: Iterable[Record]) -> int | None:
    """Return the first validated epoch in `records` whose row in a run's table is missing or says something else."""
    by_epoch = {row[0]: Row(*row) for row in rows}
    for record in records:
        if record["kind"] == "epoch" and isinstance(record.get("top1"), float):
            row = by_epoch.get(record["epoch"])
            if row is None or str(row) != _recorded_row(record, row):
                return record["epoch"]
    return None


def _recorded_row(record: Record, row: Row) -> str:
    """Earlier versions recorded the accuracies, but not the row's hours."""
    accuracies = {name: record[name] for name in ("top1", "top5") if isinstance(record.get(name), float)}
    return record.get(TABLE_ROW) or str(row._replace(**accuracies))


def _parse(line: bytes) -> Record | None:
    """The lines of earlier versions have no checksum, so the types that readers rely on are checked too."""
    try:
        record = checked(json.loads(line), CHECKSUM)
        counts = (record["epoch"], record["step"])
        times = (record["hours"], *record.setdefault("seconds", {}).values())
        whole = isinstance(record["kind"], str) and all(isinstance(count, int) for count in counts)
        return record if whole and all(map(math.isfinite, (*counts, *times))) else None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


@dataclass(frozen=True)
class Target:
    metric: str = "top5"
    percent: float = 93.0

    @classmethod
    def parse(cls, text: str) -> "Target":
        metric, _, number = text.lower().partition("=")
        try:
            target = cls(metric.strip().replace("-", "", 1), float(number.strip().removesuffix("%")))
            if target.metric in ("top1", "top5") and 0 < target.percent <= 100:
                return target
        except ValueError:
            pass
        raise UserError(f"{text!r} is not a target. Write it in percent, as top5=93 or top1=75.9.")

    def __str__(self) -> str:
        return f"{self.percent:g}% top-{self.metric[-1]}"
