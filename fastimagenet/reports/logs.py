"""Reading the tables and console logs of this trainer and of others."""

import csv
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from fastimagenet.errors import UserError, some_of
from fastimagenet.runs.metrics import HELD_OUT_NOTICE

METRICS = ("top1", "top5")
_SPELLINGS = {"epochs": "epoch", "hour": "hours"}
_IGNORED_IN_NAMES = re.compile(r"accuracy|acc|[\W_]")


class BadLine(Exception):
    """A line cannot be read. The caller adds the file's name and the line's number to the message."""


class Unit(StrEnum):
    PERCENT = "percent"
    FRACTION = "fraction"


@lru_cache(256)  # every line of JSON repeats its keys
def plain_name(name: str) -> str:
    """Return one spelling for `Top-1 accuracy (%)`, `top1Accuracy` and `top_1`."""
    plain = _IGNORED_IN_NAMES.sub("", name.lower())
    return _SPELLINGS.get(plain, plain) or name.strip("#")


@dataclass(frozen=True)
class Layout:
    name: str
    top1: str
    top5: str
    clock: str | None = None  # the column that it must have, with the time since the run began
    ticks_per_hour: int = 1
    unit: Unit | None = None  # None where the writers differ
    first_epoch: int | None = None  # likewise
    file: str | None = None  # in the trainer's output folder
    flip_setting: tuple[str, str] | None = None  # a JSON file beside the log, and its key for flip averaging

    def meanings(self) -> dict[str, str]:
        """Return what each of the layout's columns holds, by its plain name."""
        columns = {"epoch": "epoch", "hours": self.clock or "hours", "top1": self.top1, "top5": self.top5}
        return {plain_name(name): meaning for meaning, name in columns.items()} | {flag: flag for flag in _FLAGS}


_FLAGS = ("flipaveraged", "heldout")
_UNLABELLED = Layout("a table without hours", "top1", "top5")
# Beside such a column, nothing says that a plain top1 is validation's: the kind of row, or another accuracy.
_MAY_BE_VALIDATION = re.compile(r"mode|split|phase|stage|(?!.*train)(.+top[15]|top[15].+)")
# The first that fits is taken. Beside eval_top1 or test_acc1, a plain top1 would be the training accuracy.
LAYOUTS = (
    Layout("DAWNBench's table", "top1", "top5", "hours"),
    Layout("timm's log", "eval_top1", "eval_top5", unit=Unit.PERCENT, first_epoch=0, file="summary.csv"),
    Layout("DeiT's log", "test_acc1", "test_acc5", unit=Unit.PERCENT, first_epoch=0, file="log.txt"),
    Layout(
        "FFCV's log",
        "top_1",
        "top_5",
        "relative_time",
        ticks_per_hour=3600,
        unit=Unit.FRACTION,
        first_epoch=0,
        file="log",
        flip_setting=("params.json", "validation.lr_tta"),
    ),
    Layout("a table of val_top1", "val_top1", "val_top5"),
    Layout("a table of val_acc1", "val_acc1", "val_acc5"),
    _UNLABELLED,
)
_MEANINGS = {layout: layout.meanings() for layout in LAYOUTS}


def find_layout(names: Sequence[str]) -> tuple[Layout, dict[str, str]] | None:
    """Return the layout that has these plain names, and what each of those that it knows holds."""
    for layout, meanings in _MEANINGS.items():
        known = {name: meanings[name] for name in names if name in meanings}
        if set(METRICS) & set(known.values()) and (not layout.clock or "hours" in known.values()):
            if layout is _UNLABELLED and (other := next(filter(_MAY_BE_VALIDATION.fullmatch, names), None)):
                raise BadLine(
                    f"beside {other!r}, top1 and top5 may be training accuracies. Keep only validation's rows, and "
                    "name its columns val_top1 and val_top5"
                )
            return layout, known
    return None


class LoggedRow(NamedTuple):
    epoch: float  # as the log numbers it; an int if it is whole
    hours: float | None  # None in every row of a log that has no clock
    top1: float | None  # percent
    top5: float | None


_DELIMITERS = "\t;,| "
_COMMENT = re.compile(r"""["' ]*#(?![A-Z#]\S)""")  # not a spreadsheet's #DIV/0! or ####
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?\s?%?", re.IGNORECASE | re.ASCII)
# A line of progress, such as "Epoch: 3, top1: 45". Logs have thousands, and none is worth splitting.
_PROGRESS = re.compile(r"[:=]\s*\[?\d|\d\.\d.*\d\.\d")


def is_number(cell: str) -> bool:
    return len(cell) < 64 and bool(_NUMBER.fullmatch(cell))


def to_number(cell: str) -> float:
    return float(cell.rstrip("%").replace(",", "."))


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return [cell.strip("\"'") for cell in line.split()]
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [" ".join(cell.split()).strip("'") for cell in cells]


@dataclass(frozen=True)
class Columns:
    layout: Layout
    names: list[str]  # what each column holds: "other" if we do not know, and "" where the header has a gap
    delimiter: str

    @classmethod
    def from_header(cls, line: str) -> "Columns | None":
        lower = line.lower()
        if not ("epoch" in lower and ("top" in lower or "acc" in lower)):
            return None
        if "hour" not in lower and _PROGRESS.search(line):
            return None
        for delimiter in _DELIMITERS:
            cells = _split(line.lstrip("# "), delimiter)
            names = [plain_name(cell) for cell in cells]
            if "epoch" not in names or any(map(is_number, cells)) or not (found := find_layout(names)):
                continue
            layout, known = found
            if delimiter == " " and len(known) < 3 and len(names) > 2:  # a title, such as "Top1 by epoch"
                continue
            if twice := [meaning for name, meaning in known.items() if names.count(name) > 1]:
                raise BadLine(f"the header has two {twice[0]} columns")
            return cls(layout, [known.get(name, name and "other") for name in names], delimiter)
        return None

    def cells(self, line: str) -> dict[str, str] | None:
        """Return the known columns' cells in the line's order, or None for an epoch that was not validated."""
        names = [name for name in self.names if name]
        cells = _split(line, self.delimiter)
        placed = dict(zip(self.names, cells, strict=False)) if not any(cells[len(self.names) :]) else {}
        filled = [cell for cell in cells if cell]
        readings = [placed]
        # Gaps may be doubled tabs, but not under an unnamed first column, where closing one would shift the rest.
        if self.names[0] or not any(cells[:1]):
            loose = (filled, _split(line, " ")) if self.delimiter == "\t" else (filled,)
            readings += [dict(zip(names, each, strict=True)) for each in loose if len(each) == len(names)]
        wanted = [name for name in names if name != "other"]
        for reading in readings:
            if all(is_number(reading.get(name, "")) for name in wanted):
                return {name: reading[name] for name in wanted}
        unscored = all(placed.get(name) == "" for name in wanted if name in METRICS)
        if unscored and is_number(placed.get("epoch", "")):
            return None
        found = repr(" ".join(filled)[:80])
        if len(cells) == len(self.names) and (empty := [name for name in wanted if not placed[name]]):
            found += f", with nothing under {', '.join(empty)}"
        raise BadLine(f"expected a number for each of {', '.join(wanted)}, and found {found}")

    def resembles_row(self, line: str) -> bool:
        """Whether a line that cannot be read is a damaged row, and not a comment or other output."""
        if _COMMENT.match(line):
            return False
        cells = [cell for cell in _split(line, self.delimiter) if cell]
        if len(cells) > 2 and is_number(cells[0]) and self.delimiter != " ":
            return True
        words = line.replace(self.delimiter, " ").replace(";", " ").replace('"', " ").split()
        numbers = sum(map(is_number, words))
        fits = len(words) == len(self.names) and is_number(words[0]) and numbers > 1
        return fits or 2 * numbers > len(words) or bool(re.fullmatch(r"\d+(,[\d.]+){2,}", line.strip()))


_PART_OF_A_RECORD = re.compile(r'^\s*\{\s*("|$)|"\s*:\s*[-\d]|\d\}\s*$|\0')
_NAMES_A_SCORE = re.compile(r'(top|acc)[\W_]?[15][^"]{0,20}"\s*:', re.IGNORECASE)


class NoEpoch(BadLine):
    """A score that belongs to no epoch, as after an evaluation alone."""


def _parse(line: str) -> dict[str, object] | None:
    """Return a JSON object's values by their plain names. Numbers stay text, as a table's cells are."""
    try:
        record = json.loads(line.lstrip("\ufeff"), parse_int=str, parse_float=str, parse_constant=str)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    return {plain_name(key): value for key, value in record.items() if value is not None}


@dataclass(frozen=True)
class Records:
    layout: Layout
    meanings: dict[str, str]  # by plain name, for the keys that the first score has
    first_line: int

    @classmethod
    def find(cls, lines: Sequence[str]) -> "Records | None":
        for number, line in enumerate(lines, 1):
            if "{" in line and _NAMES_A_SCORE.search(line) and (found := find_layout(list(_parse(line) or ()))):
                return cls(found[0], found[1] | {"epoch": "epoch"}, number)
        return None

    def cells(self, line: str) -> dict[str, str] | None:
        """Return the known values by meaning, or None for a record without scores."""
        if "{" not in line or (record := _parse(line)) is None:
            raise BadLine("this is not a whole JSON object")
        if not (found := find_layout(list(record))):
            return None
        layout, known = found
        if layout != self.layout or known.keys() - self.meanings.keys():
            raise BadLine(f"this line has other keys than line {self.first_line}, or one of them lacks a value")
        if "epoch" not in record:
            raise NoEpoch
        cells = {meaning: str(record.get(name)) for name, meaning in self.meanings.items()}
        if lacking := [meaning for meaning, cell in cells.items() if not is_number(cell)]:
            raise BadLine(f"expected a number for {', '.join(lacking)}")
        return cells

    def resembles_row(self, line: str) -> bool:
        """Whether a line that cannot be read is a damaged record, and not other output."""
        return not line.lstrip().startswith("#") and bool(_PART_OF_A_RECORD.search(line))


MAX_TABLE_BYTES = 64 << 20
MAX_ROWS = 100_000
_MAX_EPOCH_OR_HOURS = 1_000_000
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Launchers put a rank or a time before the mark. Longer runs of tildes are rules, or a traceback's underlining.
_MARK = re.compile(r'("?)(?<!~)~~(?![~^])')
_SCORES_2018 = re.compile(r"\* Prec@1 (\d\d?\.\d+|100\.0+) Prec@5 (\d\d?\.\d+|100\.0+)")


@dataclass
class ParsedRow:
    row: LoggedRow
    line: int
    header_line: int  # 0 in JSON lines
    says_percent: bool
    flip_averaged: bool
    held_out: bool
    last_cell: str
    printed: tuple[float, float] | None = None  # top-1 and top-5, as the 2018 scripts print them after a row


@dataclass
class ParsedFile:
    """The rows of one file, with notes on what had to be assumed or left out."""

    origin: str
    layout: Layout = LAYOUTS[0]
    marked: bool = False  # a console log, whose table is its `~~` lines
    says_held_out: bool = False  # outside the table
    entries: list[ParsedRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def timed(self) -> bool:
        return all(entry.row.hours is not None for entry in self.entries[:1])

    def note(self, line: int, text: str) -> None:
        self.notes.append(f"{self.origin}, line {line}: {text}")

    def error(self, line: int, text: str) -> UserError:
        return UserError(f"{self.origin}, line {line}: {text}")


def read_entries(path: Path, origin: str) -> ParsedFile:
    text = _read_text(path, origin)
    lines = text.split("\n" if "\n" in text else "\r")
    # A console log's table is its marked lines, whatever JSON was printed between them.
    try:
        columns: Columns | Records | None = None if "~~epoch" in text else Records.find(lines)
    except BadLine as problem:
        raise UserError(f"{origin}: {problem}.") from None
    parsed = ParsedFile(origin)
    header = ""
    header_line = 0
    without_epoch = []
    parsed.says_held_out = HELD_OUT_NOTICE in text
    for number, whole in enumerate(lines, 1):
        if not whole:
            continue
        line, marked = (whole, False) if isinstance(columns, Records) else _unmark(whole.rstrip("\r"))
        if parsed.marked and not marked:
            if parsed.entries and (scores := _SCORES_2018.search(line)) and not parsed.entries[-1].printed:
                parsed.entries[-1].printed = float(scores[1]), float(scores[2])
            continue
        lacks_newline = number == len(lines)
        try:
            if not isinstance(columns, Records) and (found := Columns.from_header(line)):
                columns = found
                header = line
                header_line = number
                parsed.marked = marked
            elif columns and (cells := _cells(columns, line, marked)):
                if parsed.entries and (columns.layout != parsed.layout or ("hours" in cells) != parsed.timed):
                    raise parsed.error(header_line, "another kind of table begins here. Give each a file of its own.")
                entry = _entry(cells, columns.layout, number, header, header_line)
                parsed.layout = columns.layout
                if not (lacks_newline and _may_be_cut(line, entry)) or _is_complete(entry, parsed):
                    parsed.entries.append(entry)
            elif not columns and marked and len(line.split()) > 2 and all(map(is_number, line.split())):
                raise parsed.error(number, "this row has no header above it. Add one: ~~epoch hours top1 top5")
        except NoEpoch:
            without_epoch.append(number)
        except BadLine as problem:
            if not (lacks_newline and columns):
                raise parsed.error(number, f"{problem}. Mend or remove the line.") from None
            parsed.note(number, f"left out, since the file ends in the middle of this line ({problem}).")
        if len(parsed.entries) > MAX_ROWS:
            raise UserError(f"{origin} has over {MAX_ROWS:,} rows. Give a table with one row an epoch.")
    if columns is None:
        if "\0" in text or "\ufffd" in text:
            raise UserError(f"{origin} is not UTF-8 text; it may be UTF-16 or a workbook. Save it as UTF-8 TSV or CSV.")
        raise UserError(
            f"{origin} has no table. It needs a header line with epoch, hours and top1Accuracy, or else must be "
            "timm's summary.csv, DeiT's log.txt or FFCV's log."
        )
    if without_epoch:
        parsed.notes.append(f"{origin}, line {some_of(without_epoch)}: left out, as an evaluation with no epoch.")
    return parsed


def _read_text(path: Path, origin: str) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_TABLE_BYTES + 1)
    if len(content) > MAX_TABLE_BYTES:
        raise UserError(f"{origin} is over 64 MiB, too large for a table. Of a log, keep the lines that have ~~.")
    return content.decode("utf-8-sig", errors="replace")


def _unmark(line: str) -> tuple[str, bool]:
    line = line.lstrip("\ufeff")  # files joined end to end keep their byte-order marks
    if "~~" not in line or not (marks := list(_MARK.finditer(line))):
        return line, False
    rest = _COLOUR.sub("", line[marks[-1].end() :]).partition("\r")[0]
    return marks[-1][1] + rest, True


def _cells(columns: Columns | Records, line: str, marked: bool) -> dict[str, str] | None:
    try:
        return columns.cells(line)
    except BadLine:
        if columns.resembles_row(line) or (marked and line.lstrip('"')[:1].isdigit()):
            raise
        return None


def _entry(cells: dict[str, str], layout: Layout, number: int, header: str, header_line: int) -> ParsedRow:
    values = {name: to_number(cell) for name, cell in cells.items()}
    if "hours" in values:
        values["hours"] /= layout.ticks_per_hour
    for name in (name for name in ("epoch", "hours") if name in cells):
        if "," in cells[name] and any("." in cell for cell in cells.values()):
            raise BadLine(f"the comma in {cells[name]} may mark decimals or thousands, as other cells have points")
        if not 0 <= values[name] <= _MAX_EPOCH_OR_HOURS or "%" in cells[name]:
            raise BadLine(f"the {name}, {cells[name]}, must be a number from 0 to {_MAX_EPOCH_OR_HOURS:,}")
    says_percent = "%" in header or any("%" in cell for cell in cells.values())
    kind, most = ("fractions", 1) if layout.unit == Unit.FRACTION and not says_percent else ("percentages", 100)
    if not all(0 <= values.get(name, 0) <= most for name in METRICS):
        raise BadLine(f"the accuracies in {layout.name} must be {kind} from 0 to {most}")
    epoch = values["epoch"]
    top1 = values.get("top1")
    top5 = values.get("top5")
    if (top1 or 0) > (math.inf if top5 is None else top5):
        raise BadLine(f"top-1 ({cells['top1']}) is above top-5 ({cells['top5']}), so a column is misnamed or cut short")
    row = LoggedRow(int(epoch) if epoch.is_integer() else epoch, values.get("hours"), top1, top5)
    last_cell = list(cells.values())[-1]
    flip_averaged = bool(values.get("flipaveraged"))
    held_out = bool(values.get("heldout"))
    return ParsedRow(row, number, header_line, says_percent, flip_averaged, held_out, last_cell)


def _may_be_cut(line: str, entry: ParsedRow) -> bool:
    """A closing brace or a further cell shows that the row's last number is whole."""
    return line.rstrip(" \"'").endswith(entry.last_cell)


def _is_complete(entry: ParsedRow, parsed: ParsedFile) -> bool:
    """Whether a last row with no newline is complete, as an editor leaves it, and not cut off by a kill."""

    def decimals(each: ParsedRow) -> int:
        return len(each.last_cell.replace(",", ".").partition(".")[2])

    usual = {decimals(each) for each in parsed.entries} or ({3} if parsed.marked else {0})
    unrounded = bool(parsed.layout.file)  # these trainers write every digit, so the count of decimals shows nothing
    if (decimals(entry) >= max(usual) and not unrounded) or entry.last_cell.endswith("%"):
        return True
    if len(usual) == 1 and decimals(entry) < max(usual) and (parsed.marked or len(parsed.entries) > 1):
        parsed.note(entry.line, f"left out, since {entry.last_cell} looks cut short. If it is whole, end the line.")
        return False
    if unrounded or decimals(entry) < 3:  # no report shows more
        parsed.note(entry.line, f"the file ends at {entry.last_cell}, which may be cut short. It is read as it is.")
    return True


# Far above the top-1 of any ImageNet network of 2018, and well below the top-5 of a finished run.
_IMPLAUSIBLE_TOP1 = 85.0
# A network this good at top-5 is above 1% at top-1.
_TOP5_IMPLYING_PERCENT = 20.0


class Metric(StrEnum):
    TOP1 = "top1"
    TOP5 = "top5"


@dataclass(frozen=True)
class Hints:
    """`--unit` and `--lone-accuracy`. Each applies only to a table that is ambiguous."""

    unit: Unit | None = None
    lone_accuracy: Metric | None = None


def rows_in_percent(run: list[ParsedRow], parsed: ParsedFile, hints: Hints) -> list[LoggedRow]:
    if not run:
        return []
    scale = _scale(run, parsed, parsed.layout.unit or hints.unit)
    rows = [entry.row for entry in run]
    if scale != 1 or parsed.layout.unit:
        rows = [row._replace(top1=_scaled(row.top1, scale), top5=_scaled(row.top5, scale)) for row in rows]
    if parsed.layout.unit == Unit.PERCENT and 0 < max(row.top5 or row.top1 or 0 for row in rows) <= 1:
        parsed.note(
            run[-1].line, f"no accuracy is above 1. They are read as percent, as {parsed.layout.name} has them."
        )
    if parsed.layout.unit or any(row.top5 is not None for row in rows):
        return rows
    return _identify_lone_accuracy(rows, run, parsed, hints.lone_accuracy)


def _scaled(score: float | None, scale: int) -> float | None:
    # Trainers average in float32, and their 92.99999997 must not miss a target of 93.
    return None if score is None else round(score * scale, 5)


def _scale(run: list[ParsedRow], parsed: ParsedFile, unit: Unit | None) -> int:
    top1 = max(entry.row.top1 or 0 for entry in run)
    top5 = max(entry.row.top5 or 0 for entry in run)
    if unit == Unit.PERCENT or not 0 < (top1 or top5) <= 1:
        return 1
    if top5 > _TOP5_IMPLYING_PERCENT:
        raise parsed.error(
            run[-1].line,
            f"top-1 never passes {top1:g} while top-5 reaches {top5:g}, so top-1 seems to be a fraction. "
            "Write both in percent, or pass --unit percent if they are.",
        )
    if top5 > 1 or any(entry.says_percent for entry in run):
        return 1
    if unit is None:
        best = max(run, key=lambda entry: entry.row.top5 or entry.row.top1 or 0)
        score = max(top1, top5)
        raise parsed.error(
            best.line,
            f"no accuracy is above 1, so {score:g} may mean {100 * score:g}% or {score:g}%. "
            "Pass --unit fraction or --unit percent.",
        )
    return 100


def _identify_lone_accuracy(
    rows: list[LoggedRow], run: list[ParsedRow], parsed: ParsedFile, metric: Metric | None
) -> list[LoggedRow]:
    """Some scripts of August 2018 logged top-5 under the header top1Accuracy."""
    line = run[0].header_line
    with_both = [(entry.row.top1, entry.printed) for entry in run if entry.printed and len(set(entry.printed)) == 2]
    shown = {Metric.TOP5 if score == both[1] else Metric.TOP1 for score, both in with_both if score in both}
    if len(shown) == 1:
        metric = shown.pop()
        if metric == Metric.TOP5:
            parsed.note(line, "the top1Accuracy column holds top-5, as the Prec@5 lines show, and is read as that.")
    elif metric is None:
        best = max(row.top1 or 0 for row in rows)
        doubt = "Some logs of August 2018 have top-5 under the top1Accuracy header"
        if parsed.marked and best > _IMPLAUSIBLE_TOP1:
            remedy = "Pass --lone-accuracy top5 or --lone-accuracy top1."
            raise parsed.error(line, f"the only accuracy reaches {best:g}. {doubt}, and this looks like one. {remedy}")
        if parsed.marked or best > _IMPLAUSIBLE_TOP1:
            parsed.note(line, f"the only accuracy is read as top-1. {doubt}; for those pass --lone-accuracy top5.")
    identified = []
    for row, entry in zip(rows, run, strict=True):
        if entry.printed and row.top1 in entry.printed:
            identified.append(LoggedRow(row.epoch, row.hours, *entry.printed))
        else:
            identified.append(row._replace(top1=None, top5=row.top1) if metric == Metric.TOP5 else row)
    return identified


MAX_RUNS = 100


class _Run:
    """The rows that count so far."""

    def __init__(self, first: ParsedRow) -> None:
        self.entries = [first]
        self.hours_before = 0.0  # the hours from before the clock restarted
        self._by_scores = {_scores(first): first}

    def has(self, entry: ParsedRow) -> bool:
        """Whether `entry` repeats a row, as when a table is printed again or the same weights are scored again."""
        known = self._by_scores.get(_scores(entry))
        last = self.entries[-1]
        if known is None:
            return False
        return known.row == entry.row or not _is_earlier(entry, last) or _is_same_place(entry, last)

    def add(self, entry: ParsedRow) -> None:
        self.entries.append(entry)
        self._by_scores[_scores(entry)] = entry

    def undo_from(self, epoch: float) -> bool:
        """Drop the rows from `epoch` on, and return whether there were any."""
        count = len(self.entries)
        while self.entries and self.entries[-1].row.epoch >= epoch:
            self._by_scores.pop(_scores(self.entries.pop()), None)
        return len(self.entries) < count


def split_into_runs(parsed: ParsedFile) -> list[list[ParsedRow]]:
    """Return the runs. Within each, neither the epochs nor the hours fall."""
    entries = _in_order(parsed)
    if not entries:
        return [[]]
    runs = [_Run(entries[0])]
    scored_again: list[int] = []
    redone: list[int] = []
    for written in entries[1:]:
        run = runs[-1]
        entry = _with_hours_added(written, run.hours_before)
        last = run.entries[-1]
        if run.has(entry):
            continue
        clock_falls = _is_earlier(entry, last) and not _is_same_place(entry, last)
        if entry.row.epoch <= run.entries[0].row.epoch and (clock_falls or entry.row.hours is None):
            if len(runs) == MAX_RUNS:
                raise parsed.error(entry.line, f"the epochs have started {MAX_RUNS} times. Give each run its own file.")
            parsed.note(entry.line, f"the epochs start again, so this is read as run #{len(runs) + 1}.")
            runs.append(_Run(written))
            continue
        if clock_falls:
            run.hours_before = _hours_before_resume(last, entry, parsed)
            entry = _with_hours_added(written, run.hours_before)
        if _is_same_place(entry, last) and _is_earlier(last, entry):
            scored_again.append(entry.line)
        elif run.undo_from(entry.row.epoch):
            redone.append(entry.line)
        if run.entries and _is_earlier(entry, run.entries[-1]):
            raise _falling_hours(run.entries[-1], entry, parsed)
        run.add(entry)
    _note_lines(parsed, scored_again, "this epoch was validated before, with another result. Both rows count.")
    _note_lines(parsed, redone, "this epoch was logged before. The later rows count, as after a resume.")
    return [run.entries for run in runs]


def _scores(entry: ParsedRow) -> tuple[float | None, ...]:
    return entry.row.epoch, entry.row.top1, entry.row.top5


def _is_earlier(entry: ParsedRow, other: ParsedRow) -> bool:
    return (entry.row.hours or 0) < (other.row.hours or 0)


def _is_same_place(entry: ParsedRow, other: ParsedRow) -> bool:
    """Whether the rows are of one epoch with no restart between them: two validations, or two ranks' lines."""
    return (entry.row.epoch, entry.header_line) == (other.row.epoch, other.header_line)


def _falling_hours(last: ParsedRow, entry: ParsedRow, parsed: ParsedFile) -> UserError:
    resumed = ", or put the header above it if the run was resumed there" * bool(entry.header_line)
    return parsed.error(
        entry.line,
        f"the hours fall from {last.row.hours:g} to {entry.row.hours:g}. They must count from the start of the run. "
        f"Mend the line{resumed}.",
    )


def _hours_before_resume(last: ParsedRow, entry: ParsedRow, parsed: ParsedFile) -> float:
    if entry.header_line == last.header_line:
        raise _falling_hours(last, entry, parsed)
    parsed.note(
        entry.line,
        f"the clock starts again at epoch {entry.row.epoch}. This is read as a resume, and the {last.row.hours:g} "
        "hours before it are added. If it is another run, give it a file of its own.",
    )
    return last.row.hours or 0.0


def _note_lines(parsed: ParsedFile, lines: list[int], text: str) -> None:
    if lines:
        parsed.note(lines[0], text + f" The same goes for lines {some_of(lines[1:])}." * (len(lines) > 1))


def _in_order(parsed: ParsedFile) -> list[ParsedRow]:
    """Sort a single table by epoch, since a spreadsheet may have been sorted by another column."""
    entries = parsed.entries
    one_table = not parsed.marked and len({entry.header_line for entry in entries}) == 1
    if one_table and len({entry.row.epoch for entry in entries}) == len(entries):
        return sorted(entries, key=lambda entry: entry.row.epoch)
    return entries


def _with_hours_added(entry: ParsedRow, hours: float) -> ParsedRow:
    if not hours or entry.row.hours is None:
        return entry
    return replace(entry, row=entry.row._replace(hours=round(entry.row.hours + hours, 9)))


_MAX_SIDE_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Table:
    rows: list[LoggedRow]
    first_epoch: int  # 0 or 1: the number that the run gives a row once it has trained one epoch
    flip_averaged: bool
    notes: list[str]  # on the whole file
    held_out: bool = False


def read_tables(path: Path, hints: Hints | None = None, origin: str | None = None) -> list[Table]:
    """Return at least one table, which may be empty. Messages call the file `origin`."""
    ours = path.name == "log.tsv" and path.with_name("run.json").exists()
    hints = Hints(Unit.PERCENT) if ours else hints or Hints()
    parsed = read_entries(path, origin or str(path))
    if ours and not parsed.timed:
        raise parsed.error(parsed.entries[0].header_line, "the header is damaged: it has no hours. Mend the line.")
    set_to_flip = _is_set_to_flip(path, parsed)
    tables = []
    for run in split_into_runs(parsed):
        rows = rows_in_percent(run, parsed, hints)
        first_epoch = 0 if ours else _first_epoch(rows, parsed)
        flip_averaged = set_to_flip or any(entry.flip_averaged for entry in run)
        held_out = parsed.says_held_out or any(entry.held_out for entry in run)
        tables.append(Table(rows, first_epoch, flip_averaged, parsed.notes, held_out))
    return tables


def read_side_file(path: Path) -> dict[str, Any] | None:
    """Return the small JSON object at `path`: empty if there is none, and None if the file is damaged."""
    if not path.is_file() or path.stat().st_size > _MAX_SIDE_FILE_BYTES:
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else {}


def _is_set_to_flip(path: Path, parsed: ParsedFile) -> bool:
    if not parsed.layout.flip_setting:
        return False
    file, key = parsed.layout.flip_setting
    setting = (read_side_file(path.with_name(file)) or {}).get(key)
    if isinstance(setting, int):
        return bool(setting)
    parsed.notes.append(
        f"{parsed.origin}: these accuracies may be flip-averaged, as is usual in {parsed.layout.name}, but no {file} "
        f"with {key} lies beside it to say so. Put both files in one local folder to have them labelled."
    )
    return False


def _first_epoch(rows: list[LoggedRow], parsed: ParsedFile) -> int:
    """Validating every fifth epoch gives rows 4, 9 when counting from 0, and 5, 10 when counting from 1."""
    epochs = list(dict.fromkeys(row.epoch for row in rows))
    if any(epoch % 1 for epoch in epochs):
        return 1  # a fraction can only be an amount of training, and no index
    if parsed.layout.first_epoch is not None:
        return parsed.layout.first_epoch
    if len(epochs) < 2:
        return int(epochs == [1] and not parsed.marked)
    return int(epochs[1] == 2 * epochs[0])
