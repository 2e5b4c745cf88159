"""Reading run folders, TSVs and console logs into results, and giving each result a unique name."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from fastimagenet.errors import UserError
from fastimagenet.reports.history import FILES, History
from fastimagenet.reports.logs import LAYOUTS, Hints, Table, read_side_file, read_tables
from fastimagenet.reports.result import Result
from fastimagenet.runs import CONSOLE_LOG
from fastimagenet.runs.run_folder import WEIGHTS_NAME
from fastimagenet.storage import is_s3
from fastimagenet.utils.files import user_path

_MAX_PRICE = 1e12  # so that a cost stays finite


def read_results(path: Path, hints: Hints | None = None, source: str | None = None) -> list[Result]:
    """Read a run folder, a sweep's folder or a file. If `path` is a local copy, `source` names the original."""
    source = source or str(path)
    if not path.exists():
        raise UserError(f"{source} does not exist. Give a run folder, a table or a log.")
    if is_sweep(path):
        return _read_sweep(path, hints, source.rstrip("/"))
    if path.is_dir():
        return _read_folder(path, hints, source, source.rstrip("/"))
    if path.name == "log.tsv":
        return _read_folder(path.parent, hints, source, source.rpartition("/")[0] or ".")
    results = _from_tables(path.stem, source, read_tables(path, hints, source))
    return [_with_entry_details(result, path.with_suffix(".json")) for result in results]


def is_sweep(path: Path) -> bool:
    """Whether `path` is a folder of run folders, and no run itself."""
    own = (*FILES, *(layout.file for layout in LAYOUTS if layout.file))
    return path.is_dir() and not any((path / name).is_file() for name in own) and any(path.glob("*/run.json"))


def _read_sweep(folder: Path, hints: Hints | None, origin: str) -> list[Result]:
    def by_numbers(path: Path) -> list[str]:
        return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", path.name)]

    results = []
    for run in sorted(folder.iterdir(), key=by_numbers):
        source = f"{origin}/{run.name}"
        if os.path.exists(run / "run.json"):  # unlike Path's, this passes over a folder that may not be read
            results += _read_folder(run, hints, source, source)
        elif os.path.exists(run / CONSOLE_LOG):
            note = f"{source} is starting, or failed before it began to train. See its {CONSOLE_LOG}."
            results.append(Result(run.name, [], source, history=History(None, [], False), notes=[note]))
    return results


def _read_folder(folder: Path, hints: Hints | None, source: str, origin: str) -> list[Result]:
    name = folder.resolve().name
    table = folder / "log.tsv"
    # A run that is still compiling has only its lock.
    starting = [entry.name for entry in folder.iterdir()] == [".lock"]
    ours = starting or (folder / "run.json").exists() or (folder / "metrics.jsonl").exists()
    history = History.read(folder, origin) if ours else None
    held_out = bool(history and history.setup and history.setup.recipe.get("holdout"))
    if history and not (table.exists() and table.stat().st_size):
        notes = history.notes + history.check_table([], origin)
        return [Result(name, [], source, history=history, notes=notes, held_out=held_out)]
    names = [table.name, *(layout.file for layout in LAYOUTS if layout.file)]
    if not (found := next((each for each in names if (folder / each).is_file()), None)):
        raise UserError(f"{origin} is no run folder: it has none of {', '.join(names)}. Name the runs or logs in it.")
    results = _from_tables(name, source, read_tables(folder / found, hints, f"{origin}/{found}"))
    if history is None:
        return results
    rows = [row for each in results for row in each.rows]
    notes = history.notes + history.check_table(rows, origin)
    is_at_the_end = history.setup and rows and rows[-1].epoch == history.setup.epochs - 1
    if is_at_the_end and not (folder / WEIGHTS_NAME).exists():  # runs are often copied without their weights
        history = replace(history, finished=True)
    return [
        replace(each, first_epoch=0, history=history, notes=each.notes + notes, held_out=held_out or each.held_out)
        for each in results
    ]


def _from_tables(name: str, source: str, tables: Sequence[Table]) -> list[Result]:
    names = [name] if len(tables) == 1 else [f"{name}#{number}" for number in range(1, len(tables) + 1)]
    return [
        Result(
            each, table.rows, source, table.first_epoch, table.flip_averaged, notes=table.notes, held_out=table.held_out
        )
        for each, table in zip(names, tables, strict=True)
    ]


def _with_entry_details(result: Result, path: Path) -> Result:
    """Add the price and the flip-averaging flag from the JSON file beside a DAWNBench entry's TSV."""
    entry = read_side_file(path)
    if entry is not None and "authorEmail" not in entry:
        return result
    if entry is None or not 0 <= ((price := _price(entry.get("costPerHour"))) or 0) <= _MAX_PRICE:
        return replace(result, notes=[*result.notes, f"{path} is not a valid DAWNBench entry, and is left out."])
    flipped = isinstance(entry.get("misc"), dict) and entry["misc"].get("flipAveraged") is True
    return replace(result, cost_per_hour=price, flip_averaged=result.flip_averaged or flipped)


def _price(written: Any) -> float | None:
    try:
        return None if written is None else float(written)
    except (ValueError, TypeError, OverflowError):
        return math.nan


def with_unique_names(results: Sequence[Result]) -> list[Result]:
    """Rename runs that share a name, with enough of their paths to differ, or else with a number."""
    names = [result.name for result in results]
    for name in (name for name, count in Counter(names).items() if count > 1):
        paths = {index: _path_parts(result) for index, result in enumerate(results) if result.name == name}
        depth = 1
        while len({parts[-depth:] for parts in paths.values()}) < len(set(paths.values())):
            depth += 1
        for index, parts in paths.items():
            names[index] = "/".join(parts[-depth:])
    taken: set[str] = set()
    for index, name in enumerate(names):
        number = 1
        while names[index] in taken:
            number += 1
            names[index] = f"{name} ({number})"
        taken.add(names[index])
    return [replace(result, name=name) for result, name in zip(results, names, strict=True)]


def _path_parts(result: Result) -> tuple[str, ...]:
    parts = (PurePosixPath(result.source) if is_s3(result.source) else user_path(result.source).resolve()).parts[1:]
    *folders, last = parts[:-1] if parts[-1] == "log.tsv" and len(parts) > 1 else parts
    run_number = result.name.removeprefix(PurePosixPath(last).stem)
    return (*folders, last + run_number * (run_number.startswith("#") and result.name != last))
