"""Results go to stdout and all else to stderr. A failure is one message, with a traceback only for bugs."""

import io
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from fastimagenet.distributed.ranks import local_rank, under_torchrun
from fastimagenet.errors import RestartError, StoppedError, UserError, explain, printable
from fastimagenet.launchers.job import launching_agent, report_to_agent
from fastimagenet.utils.processes import exit_with

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else on stdout.")]
_INTERRUPTED = 130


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


@contextmanager
def reporting_failures(owns_process: bool) -> Iterator[None]:
    """Turn an exception into a message and an exit status. Only with `owns_process` may it restart the process."""
    agent = launching_agent()
    if agent:
        exit_with(agent)
    try:
        yield
    except SystemExit as stop:
        if stop.code == _INTERRUPTED and not agent:
            print("Interrupted. The same command continues a prep, a run or a sweep.", file=sys.stderr)
        raise
    except Exception as error:
        message = explain(error)
        stopped = isinstance(error, StoppedError)
        if agent:
            report_to_agent(error)
        elif message is None:
            raise
        elif isinstance(error, RestartError) and owns_process and not under_torchrun():
            print(printable(f"Warning: {message}"), file=sys.stderr, flush=True)
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
        else:
            if local_rank() != 0:
                time.sleep(3)  # if the first rank has the same error, torchrun ends this one before it repeats it
            print(printable(message if stopped else f"Error: {message}"), file=sys.stderr)
        sys.exit(error.status if isinstance(error, UserError) else 1)
