"""A run's results: its measures, the rows of log.tsv, the records of metrics.jsonl, and a score to reach."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastimagenet.errors import UserError
from fastimagenet.utils.checksums import checked, checksum_of

# The run says this when it starts, and `report` looks for it in a console log.
HELD_OUT_NOTICE = "held-out training images, not on validation"
# Keys of a record. They are names that a callback is unlikely to have taken.
CHECKSUM = "line_checksum"
TABLE_ROW = "table_row"
ENDS_EARLY = "run_ends_early"

Record = dict[str, Any]


class Measure(NamedTuple):
    """A figure of a validation. It is in percent, and higher is better."""

    key: str  # of a score, a row, a record and a target, and the column in a console log
    name: str  # for people
    column: str  # of log.tsv


TOP1 = Measure("top1", "top-1", "top1Accuracy")
TOP5 = Measure("top5", "top-5", "top5Accuracy")
MEAN_AP = Measure("mean_ap", "mAP", "meanAveragePrecision")
F1 = Measure("f1", "F1", "microF1")
MEASURES = {each.key: each for each in (TOP1, TOP5, MEAN_AP, F1)}


class Row(NamedTuple):
    """One validation of a run whose pictures have one label each."""

    epoch: int
    hours: float
    top1: float | None
    top5: float | None

    @property
    def measures(self) -> "Measures":
        return SINGLE_LABEL

    @property
    def main(self) -> float | None:
        return self.top1

    def __str__(self) -> str:
        return _format_row(self)


class MultiLabelRow(NamedTuple):
    """One validation of a run on a multi-label store."""

    epoch: int
    hours: float
    mean_ap: float | None
    f1: float | None

    @property
    def measures(self) -> "Measures":
        return MULTI_LABEL

    @property
    def main(self) -> float | None:
        return self.mean_ap

    def __str__(self) -> str:
        return _format_row(self)


AnyRow = Row | MultiLabelRow


class Measures(NamedTuple):
    """What a run's table holds. `main` chooses the best epoch, and is what runs are compared by."""

    main: Measure
    second: Measure

    @property
    def row(self) -> type[AnyRow]:
        return MultiLabelRow if self == MULTI_LABEL else Row

    @property
    def tsv_header(self) -> str:
        return f"epoch\thours\t{self.main.column}\t{self.second.column}"

    @property
    def console_header(self) -> str:
        return f"~~epoch\thours\t{self.main.key}\t{self.second.key}"


SINGLE_LABEL = Measures(TOP1, TOP5)
MULTI_LABEL = Measures(MEAN_AP, F1)
TSV_HEADER = SINGLE_LABEL.tsv_header


def measures_for(multi_label: bool) -> Measures:
    return MULTI_LABEL if multi_label else SINGLE_LABEL


def measures_in(record: Record) -> Measures:
    """Return those of an epoch's record. A callback may have added the other kind's key, but only after the run's."""
    return measures_for(next((key for key in record if key in (TOP1.key, MEAN_AP.key)), None) == MEAN_AP.key)


def best_row(rows: Iterable[AnyRow | None]) -> AnyRow | None:
    """Return the row whose main measure is highest, and the earliest if there is a tie."""
    return max(filter(None, rows), key=lambda row: row.main or 0.0, default=None)


def format_tsv(
    rows: Sequence[AnyRow], flip_averaged: bool = False, held_out: bool = False, measures: Measures = SINGLE_LABEL
) -> str:
    """Rows bring their own measures, so `measures` only names the columns of an empty table."""
    header = (rows[0].measures if rows else measures).tsv_header
    return "".join(f"{line}\n" for line in _lines(header, "", rows, flip_averaged, held_out))


def parse_tsv(text: str) -> list[AnyRow]:
    """Return the rows of a run's own log.tsv. Damage raises a ValueError or a TypeError."""
    header, *lines = text.splitlines()
    row = measures_for(MEAN_AP.column in header).row
    return [row(int(epoch), *map(float, figures[:3])) for epoch, *figures in map(str.split, filter(None, lines))]


def console_lines(
    rows: Sequence[AnyRow], flip_averaged: bool = False, *, header: bool = True, measures: Measures = SINGLE_LABEL
) -> list[str]:
    title = (rows[0].measures if rows else measures).console_header
    return _lines(title, "~~", rows, flip_averaged)[0 if header else 1 :]


def _lines(header: str, mark: str, rows: Sequence[AnyRow], flip_averaged: bool, held_out: bool = False) -> list[str]:
    column = "\tflipAveraged" * flip_averaged + "\theldOut" * held_out
    cell = "\t1" * (flip_averaged + held_out)
    return [header + column, *(f"{mark}{row}{cell}" for row in rows)]


def _format_row(row: AnyRow) -> str:
    scores = "".join(f"\t{score:.3f}" for score in row[2:] if score is not None)
    return f"{row.epoch}\t{row.hours:.5f}{scores}"


def format_line(record: Record) -> str:
    return json.dumps(record | {CHECKSUM: checksum_of(record)}) + "\n"


def parse_lines(content: bytes) -> tuple[list[Record], list[int]]:
    """Return the sound records, and the numbers of the damaged lines. A line without its end is still being written."""
    lines = content.split(b"\n")
    parsed = [(number, _parse(line)) for number, line in enumerate(lines, 1) if line.strip()]
    damaged = [number for number, record in parsed if not record and number < len(lines)]
    return [record for _, record in parsed if record], damaged


def first_wrong_row(rows: Iterable[Sequence[Any]], records: Iterable[Record]) -> int | None:
    """Return the first validated epoch in `records` whose row in a run's table is missing or says something else.

    Each of `rows` is an epoch, its hours, and the run's two measures.
    """
    by_epoch = {row[0]: row for row in rows}
    for record in records:
        measures = measures_in(record)
        if record["kind"] == "epoch" and isinstance(record.get(measures.main.key), float):
            row = measures.row(*by_epoch[record["epoch"]]) if record["epoch"] in by_epoch else None
            if row is None or str(row) != _recorded_row(record, row):
                return record["epoch"]
    return None


def _recorded_row(record: Record, row: AnyRow) -> str:
    """Earlier versions recorded the accuracies, but not the row's hours."""
    scores = {key: record[key] for key, *_ in row.measures if isinstance(record.get(key), float)}
    return record.get(TABLE_ROW) or str(row._replace(**scores))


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
    """A score to reach. `metric` is a key of `MEASURES`."""

    metric: str = "top5"
    percent: float = 93.0

    @classmethod
    def parse(cls, text: str) -> "Target":
        """A measure may go by its key or its name, as in mean_ap=80 or mAP=80."""
        metric, _, number = text.lower().partition("=")
        keys = {_plain(word): each.key for each in MEASURES.values() for word in (each.key, each.name)}
        try:
            target = cls(keys[_plain(metric)], float(number.strip().removesuffix("%")))
            if 0 < target.percent <= 100:
                return target
        except (KeyError, ValueError):
            pass
        raise UserError(
            f"{text!r} is not a target. Write it in percent, as top5=93 or top1=75.9, or for a multi-label run as "
            "mean_ap=80 or f1=70."
        )

    @property
    def measure(self) -> Measure:
        return MEASURES[self.metric]

    def __str__(self) -> str:
        return f"{self.percent:g}% {self.measure.name}"


def _plain(word: str) -> str:
    return re.sub("[-_]", "", word.strip().lower(), count=1)
