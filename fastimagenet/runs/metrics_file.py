"""metrics.jsonl: a record a line, each with a checksum. An epoch's record also vouches for its row of log.tsv."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from fastimagenet.checksums import checked, checksum_of
from fastimagenet.runs.row import Row

CHECKSUM, TABLE_ROW = "line_checksum", "table_row"  # names that a callback is unlikely to have taken
ENDS_EARLY = "run_ends_early"

Record = dict[str, Any]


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
        counts, times = (record["epoch"], record["step"]), (record["hours"], *record.setdefault("seconds", {}).values())
        whole = isinstance(record["kind"], str) and all(isinstance(count, int) for count in counts)
        return record if whole and all(map(math.isfinite, (*counts, *times))) else None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
