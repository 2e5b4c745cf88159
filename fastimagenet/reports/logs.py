"""Reading one run's table from a TSV or CSV, the `~~` lines of a console log, or another trainer's JSON lines.

What could be read in two ways is refused, with the line and the choice.
"""

import csv
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fastimagenet.errors import UserError, some_of
from fastimagenet.runs.metrics import HELD_OUT_NOTICE, MULTI_LABEL, SINGLE_LABEL, Measures

MAX_TABLE_BYTES = 64 << 20
MAX_ROWS = 100_000
_MAX_EPOCH_OR_HOURS = 1_000_000
_MAX_SIDE_FILE_BYTES = 1 << 20
_MAX_PRICE = 1e12  # so that a cost stays finite
_IMPLAUSIBLE_TOP1 = 85  # far above any ImageNet network of 2018, and well below the top-5 of a finished run
_TOP5_IMPLYING_PERCENT = 20  # a network this good at top-5 is above 1% at top-1


class Unit(StrEnum):
    PERCENT = "percent"
    FRACTION = "fraction"


class Metric(StrEnum):
    TOP1 = "top1"
    TOP5 = "top5"


class Hints(NamedTuple):
    """`--unit` and `--lone-accuracy`. Each applies only to a table that is ambiguous."""

    unit: Unit | None = None
    lone_accuracy: Metric | None = None


class LoggedRow(NamedTuple):
    epoch: float  # as the log numbers it; an int if it is whole
    hours: float | None  # None in every row of a log that has no clock
    top1: float | None
    top5: float | None


class LoggedMultiLabelRow(NamedTuple):
    epoch: float
    hours: float | None
    mean_ap: float | None
    f1: float | None


AnyLoggedRow = LoggedRow | LoggedMultiLabelRow


@dataclass(kw_only=True)
class Table:
    rows: Sequence[AnyLoggedRow] = field(default_factory=list)  # in percent; neither the epochs nor the hours fall
    measures: Measures = SINGLE_LABEL
    first_epoch: int = 0  # 0 or 1: the number that the run gives a row once it has trained one epoch
    flip_averaged: bool = False
    held_out: bool = False  # scored on training images that were set aside, and not on the validation split
    cost_per_hour: float | None = None
    notes: list[str] = field(default_factory=list)  # what reading had to assume or leave out


class LogFormat(NamedTuple):
    name: str
    top1: str
    top5: str
    clock: str | None = None  # a column that it must have, with the time since the run began
    unit: Unit | None = None  # None where the writers differ
    file: str | None = None  # in the trainer's output folder
    measures: Measures = SINGLE_LABEL  # until a table is made, any two go by the names top1 and top5


_FFCV = LogFormat("FFCV's log", "top1", "top5", "relativetime", Unit.FRACTION, "log")
_UNLABELLED = LogFormat("a table without hours", "top1", "top5")
# The first that fits is taken. Beside eval_top1 or test_acc1, a plain top1 would be the training accuracy.
_FORMATS = (
    LogFormat("DAWNBench's table", "top1", "top5", "hours"),
    LogFormat("timm's log", "evaltop1", "evaltop5", unit=Unit.PERCENT, file="summary.csv"),
    LogFormat("DeiT's log", "test1", "test5", unit=Unit.PERCENT, file="log.txt"),
    _FFCV,
    LogFormat("a table of val_top1", "valtop1", "valtop5"),
    LogFormat("a table of val_acc1", "val1", "val5"),
    _UNLABELLED,
    LogFormat("a multi-label table", "meanap", "f1", measures=MULTI_LABEL),
)
TRAINERS_FILES = [each.file for each in _FORMATS if each.file]
_SYNONYMS = {"epochs": "epoch", "hour": "hours", "meanaverageprecision": "meanap", "map": "meanap", "microf1": "f1"}

# Beside such a column, nothing says that a plain top1 is validation's: the kind of row, or another accuracy.
_MAY_BE_VALIDATION = re.compile(r"mode|split|phase|stage|(?!.*train)(.+top[15]|top[15].+)")
# Launchers put a rank or a time before the mark. Longer runs of tildes are rules, or a traceback's underlining.
_MARK = r"(?<!~)~~(?![~^])"
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_COMMENT = re.compile(r"""["' ]*#(?![A-Z#]\S)""")  # not a spreadsheet's #DIV/0! or ####
_PROGRESS = re.compile(r"[:=] *\[?\d")  # as in "Epoch: 3". Logs have thousands, and none is worth splitting.
_JSON_SCORE = re.compile(r'^ *\{.*((top|acc)[\W_]?[15]|mean_?a)[^"\n]{0,20}" *:', re.IGNORECASE | re.MULTILINE)
_PART_OF_JSON = re.compile(r'^\s*\{|"\s*:\s*[-\d]|\d\}\s*$|\0')
_is_number = re.compile(r"(?!.{64})[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?\s?%?", re.IGNORECASE).fullmatch


def read_table(path: Path, origin: str, hints: Hints) -> Table:
    """Messages call the file `origin`."""
    with path.open("rb") as file:
        content = file.read(MAX_TABLE_BYTES + 1)
    if len(content) > MAX_TABLE_BYTES:
        raise UserError(f"{origin} is over 64 MiB, too large for a table. Of a log, keep the lines that have ~~.")
    text = content.decode(errors="replace").replace("\ufeff", "")
    log = _Log(text if "\n" in text else text.replace("\r", "\n"), origin)
    rows = log.in_percent(log.rows_that_count(), hints)
    table = Table(
        rows=[*map(LoggedMultiLabelRow._make, rows)] if log.format.measures == MULTI_LABEL else rows,
        measures=log.format.measures,
        first_epoch=log.first_epoch(rows),
        flip_averaged=log.flags("flipaveraged"),
        held_out=log.flags("heldout") or HELD_OUT_NOTICE in text,
        notes=log.notes,
    )
    if log.format is _FFCV:
        _add_ffcv_parameters(table, path.with_name("params.json"), origin)
    _add_dawnbench_entry(table, path.with_suffix(".json"))
    return table


class _BadLine(Exception):
    """The loop over the lines adds the file's name and the line's number to the message."""


class _Line(NamedTuple):
    row: LoggedRow
    cells: dict[str, str]
    number: int
    header_number: int


class _Log:
    """The lines of a file that have an accuracy, and what they mean together."""

    def __init__(self, text: str, origin: str) -> None:
        self.notes: list[str] = []
        self.format = _UNLABELLED
        self._origin = origin
        self._lines: list[_Line] = []
        self._columns: dict[str, str] = {}  # what each known column holds, by its plain name
        self._header = ""
        self._header_number = 0
        self._is_console = bool(re.search(_MARK + ".{0,200}epoch", text, re.IGNORECASE))
        is_json = not self._is_console and _JSON_SCORE.search(text)
        cells_in = self._cells_in_json if is_json else self._cells_in_table
        lines = text.split("\n")
        for number, line in enumerate(lines, 1):
            lacks_newline = number == len(lines)
            try:
                if line and (cells := cells_in(line, number)):
                    row = self._row(cells)
                    if lacks_newline:
                        self._check_the_end(line, cells, number)
                    self._lines.append(_Line(row, cells, number, self._header_number))
            except _BadLine as problem:
                if not (lacks_newline and self._columns):
                    raise self._error(number, f"{problem}. Mend or remove the line.") from None
                self._note(number, f"left out, since the file ends in the middle of this line ({problem}).")
            if len(self._lines) > MAX_ROWS:
                raise UserError(f"{origin} has over {MAX_ROWS:,} rows. Give a table with one row an epoch.")
        if not self._columns:
            if "\0" in text or "\ufffd" in text:
                raise UserError(f"{origin} is not UTF-8 text; it may be UTF-16 or a workbook. Save it as UTF-8 CSV.")
            raise UserError(
                f"{origin} has no table. It needs a header line with epoch, hours and top1Accuracy, which in a console "
                "log follows ~~, or else must be timm's summary.csv, DeiT's log.txt or FFCV's log."
            )

    def rows_that_count(self) -> list[LoggedRow]:
        """Leave out repeated rows, and those that a resumed run has done again."""
        lines = self._lines
        # A spreadsheet may have been sorted by another column.
        if not self._is_console and len({line.row.epoch for line in lines}) == len(lines):
            lines = sorted(lines, key=lambda line: (line.header_number, line.row.epoch))
        kept: dict[LoggedRow, _Line] = {}  # by the row without its hours
        repeats: dict[str, list[int]] = {}
        for line in lines:
            row = line.row
            last = next(reversed(kept.values()), line)
            elapsed = (row.hours or 0) - (last.row.hours or 0)
            if (scores := row._replace(hours=None)) in kept and (elapsed >= 0 or kept[scores].row == row):
                continue
            if elapsed < 0:
                raise self._error(
                    line.number,
                    f"the hours fall from {last.row.hours:g} to {row.hours:g}. They must count from the start of the "
                    "run, also after a resume. Mend them, or if another run begins here, give it a file of its own.",
                )
            if kept and row.hours is None and row.epoch <= lines[0].row.epoch:
                raise self._error(line.number, "the epochs start again. Give each run a file of its own.")
            if elapsed and (row.epoch, line.header_number) == (last.row.epoch, last.header_number):
                repeats.setdefault("validated before, with another result. Both rows count.", []).append(line.number)
            elif kept and row.epoch <= last.row.epoch:
                repeats.setdefault("logged before. The later rows count, as after a resume.", []).append(line.number)
                while kept and next(reversed(kept)).epoch >= row.epoch:
                    kept.popitem()
            kept[scores] = line
        for text, numbers in repeats.items():
            self._note(some_of(numbers), f"this epoch was {text}")
        return [line.row for line in kept.values()]

    def in_percent(self, rows: list[LoggedRow], hints: Hints) -> list[LoggedRow]:
        top1 = max((row.top1 or 0 for row in rows), default=0)
        top5 = max((row.top5 or 0 for row in rows), default=0)
        main, second = (each.name for each in self.format.measures)
        unit = self.format.unit or hints.unit
        scale = 1
        if 0 < (top1 or top5) <= 1:
            number = self._lines[-1].number
            if self.format.unit == Unit.PERCENT and top5 <= 1:
                self._note(number, f"no accuracy is above 1. They are read as percent, as {self.format.name} has them.")
            elif unit != Unit.PERCENT and top5 > _TOP5_IMPLYING_PERCENT:
                raise self._error(
                    number,
                    f"{main} never passes {top1:g} while {second} reaches {top5:g}, so {main} seems to be a fraction. "
                    "Write both in percent, or pass --unit percent if they are.",
                )
            elif unit != Unit.PERCENT and top5 <= 1 and "%" not in f"{self._header}{self._lines[-1].cells}":
                if unit is None:
                    best = max(top1, top5)
                    raise self._error(
                        number,
                        f"no accuracy is above 1, so {best:g} may mean {100 * best:g}% or {best:g}%. "
                        "Pass --unit fraction or --unit percent.",
                    )
                scale = 100
        if scale != 1 or self.format.unit:
            # Trainers average in float32, and their 92.99999997 must not miss a target of 93.
            rows = [LoggedRow(*row[:2], *(score and round(score * scale, 5) for score in row[2:])) for row in rows]
        if rows and rows[0].top5 is None and not self.format.unit and self.format.measures == SINGLE_LABEL:
            if hints.lone_accuracy == Metric.TOP5:
                return [row._replace(top1=None, top5=row.top1) for row in rows]
            choice = "Some logs of August 2018 have top-5 under that header. Pass --lone-accuracy top5 or top1."
            if self._is_console and not hints.lone_accuracy:
                raise self._error(self._header_number, f"the only accuracy is headed top-1. {choice}")
            if top1 * scale > _IMPLAUSIBLE_TOP1 and not hints.lone_accuracy:
                self._note(self._header_number, f"the only accuracy is read as top-1. {choice}")
        return rows

    def first_epoch(self, rows: list[LoggedRow]) -> int:
        """Validating every fifth epoch gives rows 4, 9 when counting from 0, and 5, 10 when counting from 1."""
        epochs = sorted({row.epoch for row in rows})
        if any(epoch % 1 for epoch in epochs):
            return 1  # a fraction can only be an amount of training, and no index
        if self.format.file:
            return 0
        return int(epochs[1] == 2 * epochs[0] if len(epochs) > 1 else epochs == [1] and not self._is_console)

    def flags(self, column: str) -> bool:
        return any(_to_number(line.cells.get(column, "0")) for line in self._lines)

    def _cells_in_json(self, line: str, number: int) -> dict[str, str] | None:
        """Return the known cells by their meaning, or None for a line without accuracies."""
        try:
            # Numbers stay text, as a table's cells are.
            pairs = json.loads(line, parse_int=str, parse_float=str, parse_constant=str).items()
        except (ValueError, RecursionError, AttributeError):
            if _PART_OF_JSON.search(line) and not _COMMENT.match(line):
                raise _BadLine("this is not a whole JSON object") from None
            return None
        record = {_plain_name(key): str(value) for key, value in pairs if value is not None}
        if not (found := _find_format([*(record | {"epoch": ""})])):
            return None
        self._use(*found, number)
        return self._known_cells(record)

    def _cells_in_table(self, line: str, number: int) -> dict[str, str] | None:
        """Return the known cells by their meaning, or None for a header, an epoch without accuracies, or other text."""
        if self._is_console:
            *before, line = re.split(_MARK, line)
            if not before:
                if not self._columns and self._take_header(line, number):
                    raise self._error(number, "a table begins here, above a console log. Give each a file of its own.")
                return None
            line = _COLOUR.sub("", line).partition("\r")[0]
        if self._take_header(line, number):
            return None
        if not (self._columns or self._is_console):
            return None
        try:
            if not self._columns:
                raise _BadLine("this row has no header above it, such as ~~epoch hours top1 top5")
            cells = _split(line, self._delimiter)
            is_aligned = len(cells) == 1 or any(cells[len(self._names) :])  # with spaces, or with doubled tabs
            if self._delimiter == " " or (self._delimiter == "\t" and is_aligned):
                cells = _split(line, " ")
                cells = cells if len(cells) == len(self._names) else []
            record = {} if any(cells[len(self._names) :]) else dict(zip(self._names, cells, strict=False))
            if all(record.get(name) == "" for name, meaning in self._columns.items() if meaning in ("top1", "top5")):
                return None
            return self._known_cells(record)
        except _BadLine:
            numeric = [bool(_is_number(word)) for word in re.findall(r"""[^\s,;"']+""", line)]
            if (any(numeric[:1]) or sum(numeric) > 1) and not _COMMENT.match(line):  # a damaged row, and not other text
                raise
            return None

    def _take_header(self, line: str, number: int) -> bool:
        if "epoch" not in line.lower() or _PROGRESS.search(line):
            return False
        for delimiter in "\t;, ":
            cells = _split(line.lstrip("# "), delimiter)
            names = [_plain_name(cell) for cell in cells]
            if "epoch" not in names or any(map(_is_number, cells)) or not (found := _find_format(names)):
                continue
            if delimiter == " " and len(found[1]) < 3 <= len(names):  # a title, such as "Top1 by epoch"
                continue
            self._use(*found, number)
            self._names = names
            self._delimiter = delimiter
            self._header = line
            self._header_number = number
            return True
        return False

    def _use(self, log_format: LogFormat, columns: dict[str, str], number: int) -> None:
        if self._lines and (log_format, columns) != (self.format, self._columns):
            raise self._error(number, "this has other columns than the rows above. Mend it, or give it its own file.")
        self.format = log_format
        self._columns = columns

    def _known_cells(self, record: dict[str, str]) -> dict[str, str]:
        cells = {meaning: record.get(name, "") for name, meaning in self._columns.items()}
        if lacking := [meaning for meaning, cell in cells.items() if not _is_number(cell)]:
            keys = {"top1": self.format.measures.main.key, "top5": self.format.measures.second.key}
            raise _BadLine(f"expected a number for {', '.join(keys.get(each, each) for each in lacking)}")
        return cells

    def _row(self, cells: dict[str, str]) -> LoggedRow:
        values = {name: _to_number(cell) for name, cell in cells.items()}
        if self.format is _FFCV:
            values["hours"] /= 3600
        for name in sorted(cells.keys() & {"epoch", "hours"}):
            if "," in cells[name] and "." in "".join(cells.values()):
                raise _BadLine(f"the comma in {cells[name]} may mark decimals or thousands, as other cells have points")
            if not 0 <= values[name] <= _MAX_EPOCH_OR_HOURS or "%" in cells[name]:
                raise _BadLine(f"the {name}, {cells[name]}, must be a number from 0 to {_MAX_EPOCH_OR_HOURS:,}")
        kind, most = ("fractions", 1) if self.format is _FFCV else ("percentages", 100)
        if not all(0 <= values.get(name, 0) <= most for name in Metric):
            raise _BadLine(f"the accuracies in {self.format.name} must be {kind} from 0 to {most}")
        if self.format.measures == SINGLE_LABEL and values.get("top1", 0) > values.get("top5", most):
            raise _BadLine(f"top-1 ({cells['top1']}) is above top-5 ({cells['top5']}), so a column is misnamed or cut")
        epoch = values["epoch"]
        return LoggedRow(int(epoch) if epoch.is_integer() else epoch, *map(values.get, ("hours", "top1", "top5")))

    def _check_the_end(self, line: str, cells: dict[str, str], number: int) -> None:
        """A last line without a newline is whole if an editor saved it, and may be cut short if a job was killed."""
        name, last = [*cells.items()][-1]
        if line.rstrip(" \"'").endswith(last) and not last.endswith("%"):
            usual = {_decimals(each.cells[name]) for each in self._lines} or {3 * self._is_console}
            if len(usual) == 1 and _decimals(last) < max(usual) and (self._is_console or len(self._lines) > 1):
                raise _BadLine(f"{last} looks cut short; if it is whole, end the line")
            # The three trainers write every digit, and no report shows more than three.
            if self.format.file or _decimals(last) < min(max(usual), 3):
                self._note(number, f"the file ends at {last}, which may be cut short. It is read as it is.")

    def _note(self, line: int | str, text: str) -> None:
        self.notes.append(f"{self._origin}, line {line}: {text}")

    def _error(self, line: int, text: str) -> UserError:
        return UserError(f"{self._origin}, line {line}: {text}")


def _find_format(names: Sequence[str]) -> tuple[LogFormat, dict[str, str]] | None:
    """Return the format that has these plain names, and what each of those that it knows holds."""
    for each in _FORMATS:
        has_score = each.top1 in names or (each.top5 in names and each.measures == SINGLE_LABEL)  # any run has an F1
        if has_score and each.clock in (None, *names):
            meanings = {each.top1: "top1", each.top5: "top5", each.clock or "hours": "hours"}
            known = [name for name in names if name in (*meanings, "epoch", "flipaveraged", "heldout")]
            if twice := [name for name in known if known.count(name) > 1]:
                raise _BadLine(f"the header has two {twice[0]} columns")
            if each is _UNLABELLED and (other := next(filter(_MAY_BE_VALIDATION.fullmatch, names), None)):
                raise _BadLine(
                    f"beside {other!r}, top1 and top5 may be training accuracies. Keep only validation's rows, and "
                    "name its columns val_top1 and val_top5"
                )
            return each, {name: meanings.get(name, name) for name in known}
    return None


@lru_cache(256)  # every line of JSON repeats its keys
def _plain_name(name: str) -> str:
    """Return one spelling for `Top-1 accuracy (%)`, `top1Accuracy` and `top_1`."""
    plain = re.sub(r"accuracy|acc|[\W_]", "", name.lower())
    return _SYNONYMS.get(plain, plain)


def _split(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        cells = (
            line.split() if delimiter == " " else next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        )
        return [cell.strip().strip("\"'") for cell in cells]
    return []


def _to_number(cell: str) -> float:
    return float(cell.rstrip("%").replace(",", "."))


def _decimals(cell: str) -> int:
    return len(cell.replace(",", ".").partition(".")[2])


def _add_ffcv_parameters(table: Table, path: Path, origin: str) -> None:
    with suppress(ValueError, RecursionError):
        if isinstance(flips := _read_side_file(path).get("validation.lr_tta"), int):
            table.flip_averaged |= bool(flips)
            return
    table.notes.append(
        f"{origin}: these accuracies may be flip-averaged, as is usual in FFCV's log, but no {path.name} with "
        "validation.lr_tta lies beside it to say so. Put both files in one local folder to have them labelled."
    )


def _add_dawnbench_entry(table: Table, path: Path) -> None:
    """Add the price and the flip-averaging flag from the JSON file beside a DAWNBench entry's TSV."""
    try:
        if "authorEmail" in (entry := _read_side_file(path)):
            if (price := entry.get("costPerHour")) is not None and not 0 <= (price := float(price)) <= _MAX_PRICE:
                raise ValueError(price)
            table.cost_per_hour = price
            table.flip_averaged |= isinstance(misc := entry.get("misc"), dict) and misc.get("flipAveraged") is True
    except (ValueError, TypeError, OverflowError, RecursionError):
        table.notes.append(f"{path} is not a valid DAWNBench entry, and is left out.")


def _read_side_file(path: Path) -> dict[str, Any]:
    """Return the small JSON object at `path`, which is empty if there is none."""
    content = json.loads(path.read_bytes()) if path.is_file() and path.stat().st_size <= _MAX_SIDE_FILE_BYTES else {}
    return content if isinstance(content, dict) else {}
