"""Where a run's table and metrics go: the run folder, TensorBoard and stdout."""

from collections.abc import Sequence
from typing import Any, Self

from fastimagenet.reports.events import EventWriter
from fastimagenet.runs.row import Row
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.runs.table import console_lines


class Recorder:
    """Every rank has one, but only those that have a `folder` write, and only one `prints`."""

    def __init__(self, folder: RunFolder | None, *, prints: bool, flip_averaged: bool, tensorboard: bool) -> None:
        self._folder, self._prints, self._flip_averaged = folder, prints, flip_averaged
        self._events = EventWriter(folder.events_path, flip_averaged) if folder and tensorboard else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._events:
            self._events.close()

    def begin(self, rows: Sequence[Row], earlier: Sequence[dict[str, Any]]) -> None:
        if self._folder:
            self._folder.write_metrics(earlier)
        self._write_table(rows, console_lines(rows, self._flip_averaged))

    def add_row(self, rows: Sequence[Row]) -> None:
        """The last of `rows` is new."""
        self._write_table(rows, console_lines(rows[-1:], self._flip_averaged, header=False))

    def add_record(self, record: dict[str, Any]) -> None:
        if self._folder:
            self._folder.append_metrics(record)
        if self._events:
            self._events.write(record)

    def _write_table(self, rows: Sequence[Row], lines: Sequence[str]) -> None:
        if self._folder:
            self._folder.write_table(rows, self._flip_averaged)
        if self._prints:
            print(*lines, sep="\n", flush=True)
