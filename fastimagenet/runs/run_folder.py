"""Which files belong to a run, and reading and writing those that are not weights or checkpoints."""

import logging
import re
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fastimagenet.errors import UserError, some_of
from fastimagenet.files import HeldFolder, write_atomically
from fastimagenet.runs.diverged import DIVERGED_NAME
from fastimagenet.runs.finished import WEIGHTS_NAME, has_final_weights
from fastimagenet.runs.metrics_file import Record, format_line, parse_lines
from fastimagenet.runs.row import Row
from fastimagenet.runs.run_info import RunInfo, parse_info
from fastimagenet.runs.table import format_tsv
from fastimagenet.schedule import parse_recipe

RECORD_FILES = ("run.json", "schedule.toml", "metrics.jsonl", "log.tsv", DIVERGED_NAME)  # the small ones, in text
_MLFLOW_NAME = "mlflow.db"
# Exactly the names that a run writes, since files with such names are deleted when they are old.
_CHECKPOINT = re.compile(r"checkpoints/epoch-(\d{5}|[1-9]\d{5,})-step-(\d{7}|[1-9]\d{7,})\.safetensors", re.ASCII)
# All that a copy of a run holds, in the order in which to copy it: run.json marks a run, the weights a finished one.
_FILES = (
    *(re.compile(re.escape(name)) for name in (*RECORD_FILES, "trace.json.gz", _MLFLOW_NAME)),
    re.compile(r"tensorboard/events\.out\.tfevents\.[\w.-]+"),
    re.compile(r"wandb/offline-run-[\w-]+/run-[\w-]+\.wandb"),
    re.compile(r"best\.safetensors"),
    _CHECKPOINT,
    re.compile(re.escape(WEIGHTS_NAME)),
)

log = logging.getLogger(__name__)


def is_run_file(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in _FILES)


class _Member:
    """The path of a file in a run folder, wherever that folder is at the moment."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", _: object = None) -> Path:
        return folder.root / self._name


class RunFolder:
    info_path = _Member("run.json")
    recipe_path = _Member("schedule.toml")
    table_path = _Member("log.tsv")
    metrics_path = _Member("metrics.jsonl")
    trace_path = _Member("trace.json.gz")
    events_path = _Member("tensorboard")
    mlflow_path = _Member(_MLFLOW_NAME)
    weights_path = _Member(WEIGHTS_NAME)
    best_path = _Member("best.safetensors")
    checkpoints_path = _Member("checkpoints")

    def __init__(self, root: Path | HeldFolder, shown_as: str | None = None) -> None:
        self._place, self._shown_as, self._held_out = root, shown_as, False

    @property
    def root(self) -> Path:
        return self._place.path if isinstance(self._place, HeldFolder) else self._place

    @property
    def moved(self) -> bool:
        return isinstance(self._place, HeldFolder) and self._place.moved

    @property
    def name(self) -> str:
        """What to call it in messages."""
        root = self.root
        return self._shown_as if self._shown_as and not self.moved else str(root)

    def read_info(self) -> RunInfo | None:
        """What run this folder holds, or None if a new run may have it."""
        if not self.info_path.exists():
            ours = (self.recipe_path, self.table_path, self.metrics_path, self.weights_path, self.checkpoints_path)
            if taken := [path.name for path in ours if path.exists()]:
                raise UserError(f"{self.name} is not a run folder but has {some_of(taken)}. Choose another --out.")
            return None
        return parse_info(self.info_path.read_bytes(), f"{self.name}/run.json")

    def file_names(self) -> list[str]:
        """Return the files that make a whole copy of the run. Any others in the folder are the user's."""
        root = self.root
        found = sorted(str(path.relative_to(root)) for depth in ("*", "*/*", "wandb/*/*") for path in root.glob(depth))
        return [name for pattern in _FILES for name in found if pattern.fullmatch(name) and (root / name).is_file()]

    @contextmanager
    def open_for_copying(self, name: str) -> Iterator[BinaryIO]:
        """Open a file that the run may be writing. All but the database are only appended to or replaced whole."""
        with ExitStack() as held:
            path = self.root / name
            if name == _MLFLOW_NAME:
                snapshot = held.enter_context(tempfile.NamedTemporaryFile())
                # A damaged one is copied as it is, since it must not cost the run its checkpoints.
                with suppress(sqlite3.DatabaseError):
                    source = held.enter_context(closing(sqlite3.connect(path)))
                    source.backup(held.enter_context(closing(sqlite3.connect(snapshot.name))))
                    path = Path(snapshot.name)
            yield held.enter_context(path.open("rb"))

    def progress(self) -> list[int]:
        """Greater for a copy that has come further: finished, its newest checkpoint, its starts, and diverged."""
        names, info = self.file_names(), self.read_info()
        places = [[*map(int, match.groups())] for name in names if (match := _CHECKPOINT.fullmatch(name))]
        starts = len(info.starts) if info else 0
        return [has_final_weights(self.root), *max(places, default=[0, 0]), starts, DIVERGED_NAME in names]

    def write_info(self, info: RunInfo) -> None:
        """Each start of a run calls this first."""
        self._held_out = bool(parse_recipe(info.recipe).holdout)
        (self.root / DIVERGED_NAME).unlink(missing_ok=True)
        write_atomically(self.info_path, info.as_json())
        write_atomically(self.recipe_path, info.recipe)

    def write_table(self, rows: Sequence[Row], flip_averaged: bool = False) -> None:
        write_atomically(self.table_path, format_tsv(rows, flip_averaged, self._held_out))

    def read_table(self) -> list[Row]:
        """Return the rows of log.tsv, or none if it is missing or damaged."""
        try:
            lines = map(str.split, filter(None, self.table_path.read_text().splitlines()[1:]))
            return [Row(int(epoch), *map(float, figures[:3])) for epoch, *figures in lines]
        except (FileNotFoundError, ValueError, TypeError):
            return []

    def append_metrics(self, record: Record) -> None:
        with self.metrics_path.open("a") as file:
            file.write(format_line(record))

    def read_metrics(self) -> list[Record]:
        records, damaged = parse_lines(self.metrics_path.read_bytes() if self.metrics_path.exists() else b"")
        if damaged:
            log.warning("%s/metrics.jsonl, line %s: damaged, and left out.", self.name, some_of(damaged))
        return records

    def write_metrics(self, records: Sequence[Record]) -> None:
        write_atomically(self.metrics_path, "".join(map(format_line, records)))
