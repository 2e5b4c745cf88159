"""Reading a file into one table for each run in it."""

from dataclasses import dataclass
from pathlib import Path

from fastimagenet.reports.reading.accuracies import Hints, Unit, rows_in_percent
from fastimagenet.reports.reading.entries import read_entries
from fastimagenet.reports.reading.sequence import split_into_runs
from fastimagenet.runs.row import Row


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    first_epoch: int  # 0 or 1: what the run calls its first epoch, whether or not that has a row
    flip_averaged: bool
    notes: list[str]  # on the whole file


def read_tables(path: Path, hints: Hints | None = None, origin: str | None = None) -> list[Table]:
    """Return at least one table, which may be empty. Messages call the file `origin`."""
    ours = path.name == "log.tsv" and path.with_name("run.json").exists()
    hints = Hints(Unit.PERCENT) if ours else hints or Hints()
    parsed = read_entries(path, origin or str(path))
    tables = []
    for run in split_into_runs(parsed):
        rows = rows_in_percent(run, parsed, hints)
        first_epoch = 0 if ours else _first_epoch(rows, parsed.marked)
        flip_averaged = any(entry.flip_averaged for entry in run)
        tables.append(Table(rows, first_epoch, flip_averaged, parsed.notes))
    return tables


def _first_epoch(rows: list[Row], marked: bool) -> int:
    """Validating every fifth epoch gives rows 4, 9 when counting from 0, and 5, 10 when counting from 1."""
    if len(rows) < 2:
        return int(bool(rows) and rows[0].epoch == 1 and not marked)
    return int(rows[1].epoch == 2 * rows[0].epoch)
