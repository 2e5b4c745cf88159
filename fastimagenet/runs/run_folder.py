"""The files of a run folder, other than its weights and checkpoints."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from fastimagenet.checksums import with_checksum
from fastimagenet.errors import UserError, some_of
from fastimagenet.files import HeldFolder, write_atomically
from fastimagenet.runs.diverged import DIVERGED_NAME
from fastimagenet.runs.finished import WEIGHTS_NAME, has_final_weights
from fastimagenet.runs.metrics_file import Record, format_line, parse_lines
from fastimagenet.runs.row import Row
from fastimagenet.runs.run_info import RunInfo, parse_info
from fastimagenet.runs.table import format_tsv
from fastimagenet.schedule import parse_recipe

# In the order in which to copy them: run.json marks a run folder, and the weights a finished one.
_PLAIN_FILES = ("run.json", "schedule.toml", "metrics.jsonl", "log.tsv", "trace.json.gz", "best.safetensors")
# Exactly the names that a run writes, since files with such names are deleted when they are old.
_CHECKPOINT = re.compile(r"checkpoints/epoch-(\d{5}|[1-9]\d{5,})-step-(\d{7}|[1-9]\d{7,})\.safetensors", re.ASCII)

log = logging.getLogger(__name__)


def is_run_file(name: str) -> bool:
    return name in (*_PLAIN_FILES, WEIGHTS_NAME) or bool(_CHECKPOINT.fullmatch(name))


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
        checkpoints = sorted(f"checkpoints/{path.name}" for path in self.checkpoints_path.glob("*"))
        names = (*_PLAIN_FILES, *checkpoints, WEIGHTS_NAME)
        return [name for name in names if is_run_file(name) and (self.root / name).exists()]

    def progress(self) -> list[int]:
        """Greater for a copy that has come further: whether it is finished, then its newest checkpoint."""
        places = [[*map(int, match.groups())] for name in self.file_names() if (match := _CHECKPOINT.fullmatch(name))]
        return [has_final_weights(self.root), *max(places, default=[0, 0])]

    def write_info(self, info: RunInfo) -> None:
        """Each start of a run calls this first."""
        self._held_out = bool(parse_recipe(info.recipe).holdout)
        (self.root / DIVERGED_NAME).unlink(missing_ok=True)
        write_atomically(self.info_path, json.dumps(with_checksum(info.model_dump()), indent=1) + "\n")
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
