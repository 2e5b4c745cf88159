"""DAWNBench's table of epoch, hours and accuracy."""

from collections.abc import Sequence

from fastimagenet.runs.row import Row

TSV_HEADER = "epoch\thours\ttop1Accuracy\ttop5Accuracy"
CONSOLE_HEADER = "~~epoch\thours\ttop1\ttop5"


def format_tsv(rows: Sequence[Row], flip_averaged: bool = False) -> str:
    return "".join(f"{line}\n" for line in _lines(TSV_HEADER, "", rows, flip_averaged))


def console_lines(rows: Sequence[Row], flip_averaged: bool = False, *, header: bool = True) -> list[str]:
    return _lines(CONSOLE_HEADER, "~~", rows, flip_averaged)[0 if header else 1 :]


def _lines(header: str, mark: str, rows: Sequence[Row], flip_averaged: bool) -> list[str]:
    column, cell = ("\tflipAveraged", "\t1") if flip_averaged else ("", "")
    return [header + column, *(f"{mark}{row}{cell}" for row in rows)]
