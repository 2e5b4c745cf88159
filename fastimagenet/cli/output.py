"""Results go to stdout, and everything else to stderr."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any

import typer

from fastimagenet.distributed.ranks import is_first_rank
from fastimagenet.errors import printable

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else on stdout.")]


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


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time: a progress bar swaps it in order to stay below the text.
        prefix = "Error: " if record.levelno >= logging.ERROR else "Warning: " * (record.levelno >= logging.WARNING)
        with suppress(OSError):  # a closed terminal must not cut short saving a run or releasing its machines
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def show_messages() -> None:
    """Print the package's log messages, from the first rank only."""
    logger = logging.getLogger("fastimagenet")
    logger.handlers, logger.propagate = [_Messages()], False
    logger.setLevel(logging.INFO if is_first_rank() else logging.CRITICAL)
