"""Results go to stdout, and everything else to stderr."""

import io
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer

from fastimagenet.errors import printable

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else on stdout.")]


def spell_out_unknown_characters() -> None:
    """Have stdout write `\\xe9` for a character that the locale lacks, as stderr does, and not fail."""
    if isinstance(sys.stdout, io.TextIOWrapper) and (sys.stdout.errors == "strict" or sys.stdout.encoding != "utf-8"):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = ()) -> None:
    print(*format_table(header, rows, left), sep="\n")


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: Sequence[int] = ()) -> Iterator[str]:
    """Columns are aligned right, except those numbered in `left`."""
    lines = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (f"{cell:{'<' if n in left else '>'}{widths[n]}}" for n, cell in enumerate(line))
        yield "  ".join(cells).rstrip()
