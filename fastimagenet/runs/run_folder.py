"""Which files belong to a run, and reading and writing those that are not weights or checkpoints.

`report` and `--help` import this, so pydantic and NumPy are left until a `RunInfo` is asked for.
"""

import json
import logging
import re
import sqlite3
import tempfile
import tomllib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from fastimagenet.errors import UserError, some_of
from fastimagenet.runs.metrics import (
    SINGLE_LABEL,
    AnyRow,
    Measures,
    Record,
    format_line,
    format_tsv,
    parse_lines,
    parse_tsv,
)
from fastimagenet.utils.checksums import HOW_TO_KEEP_AN_EDIT, WrongChecksumError, checked, load_checked, with_checksum
from fastimagenet.utils.files import PARTIAL_SUFFIX, HeldFolder, write_atomically

if TYPE_CHECKING:
    from fastimagenet.runs.inputs import RunInfo

log = logging.getLogger(__name__)

FORMAT = 2
DIVERGED_FORMAT = 1

INFO_NAME = "run.json"
TABLE_NAME = "log.tsv"
DIVERGED_NAME = "diverged.json"
WEIGHTS_NAME = "model.safetensors"
CHECKPOINTS_NAME = "checkpoints"
KEPT_NAME = "kept"  # checkpoints that the user chose, which nothing deletes
CONSOLE_LOG = "console.log"  # what a run printed, if a sweep started it; a copy leaves it behind
_RECIPE_NAME = "schedule.toml"
_METRICS_NAME = "metrics.jsonl"
_TRACE_NAME = "trace.json.gz"
_MLFLOW_NAME = "mlflow.db"
_BEST_NAME = "best.safetensors"
RECORD_FILES = (INFO_NAME, _RECIPE_NAME, _METRICS_NAME, TABLE_NAME, DIVERGED_NAME)  # the small ones, in text
# Exactly the names that a run writes, since files with such names are deleted when they are old.
_CHECKPOINT = r"checkpoints/epoch-([0-9]{5}|[1-9][0-9]{5,})-step-([0-9]{7}|[1-9][0-9]{7,})\.safetensors"
_KEPT = r"kept/epoch-[0-9]{5}\.safetensors"
# All that a copy of a run holds, in the order in which to copy it: run.json marks a run, the weights a finished one.
_FILES = (
    *map(re.escape, (*RECORD_FILES, _TRACE_NAME, _MLFLOW_NAME)),
    r"tensorboard/events\.out\.tfevents\.[\w.-]+",
    r"wandb/offline-run-[\w-]+/run-[\w-]+\.wandb",
    re.escape(_BEST_NAME),
    _KEPT,
    _CHECKPOINT,
    re.escape(WEIGHTS_NAME),
)
_MAX_HEADER_BYTES = 100_000_000  # safetensors' limit


def is_run_file(name: str) -> bool:
    return any(re.fullmatch(pattern, name) for pattern in _FILES)


def is_checkpoint(name: str) -> bool:
    return bool(re.fullmatch(_CHECKPOINT, name))


def is_needed_to_resume(name: str) -> bool:
    """Kept checkpoints are not, and may be many times the size of the rest."""
    return is_run_file(name) and not re.fullmatch(_KEPT, name)


class _Member:
    """The path of a file in a run folder, wherever that folder is at the moment."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", _: object = None) -> Path:
        return folder.root / self._name


class RunFolder:
    info_path = _Member(INFO_NAME)
    recipe_path = _Member(_RECIPE_NAME)
    table_path = _Member(TABLE_NAME)
    metrics_path = _Member(_METRICS_NAME)
    trace_path = _Member(_TRACE_NAME)
    events_path = _Member("tensorboard")
    mlflow_path = _Member(_MLFLOW_NAME)
    weights_path = _Member(WEIGHTS_NAME)
    best_path = _Member(_BEST_NAME)
    checkpoints_path = _Member(CHECKPOINTS_NAME)

    def __init__(self, root: Path | HeldFolder, shown_as: str | None = None) -> None:
        self._place = root
        self._shown_as = shown_as
        self._held_out = False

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

    def has_begun(self) -> bool:
        """Whether a run has written here, even if one of its files has been lost since."""
        return self.info_path.exists() or self.metrics_path.exists()

    def file_names(self) -> list[str]:
        """Return the files that make a whole copy of the run. Any others in the folder are the user's."""
        root = self.root
        found = sorted(str(path.relative_to(root)) for depth in ("*", "*/*", "wandb/*/*") for path in root.glob(depth))
        return [name for pattern in _FILES for name in found if re.fullmatch(pattern, name) and (root / name).is_file()]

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

    def checkpoints(self) -> list[Path]:
        """Return the run's own checkpoints, the oldest first."""
        paths = self.checkpoints_path.glob("*")
        return sorted(path for path in paths if is_checkpoint(f"{path.parent.name}/{path.name}"))

    def checkpoint_path(self, epoch: int, step: int) -> Path:
        return self.checkpoints_path / f"epoch-{epoch:05}-step-{step:07}.safetensors"

    def kept_path(self, epochs: int) -> Path:
        return self.root / KEPT_NAME / f"epoch-{epochs:05}.safetensors"

    def keep_checkpoints(self, kept: Collection[Path]) -> None:
        """Delete the other checkpoints, and half-written ones. A file under any other name is the user's."""
        names = {path.name for path in kept}  # the folder may have been renamed since they were listed
        for path in list(self.checkpoints_path.iterdir()):
            if path.name not in names and is_run_file(f"{CHECKPOINTS_NAME}/{path.name.removesuffix(PARTIAL_SUFFIX)}"):
                path.unlink()

    def progress(self) -> list[int]:
        """Greater for a copy that has come further: finished, its newest checkpoint, its starts, and diverged."""
        names = self.file_names()
        info = self.read_info()
        places = [[*map(int, match.groups())] for name in names if (match := re.fullmatch(_CHECKPOINT, name))]
        starts = len(info.starts) if info else 0
        return [has_final_weights(self.root), *max(places, default=[0, 0]), starts, DIVERGED_NAME in names]

    def delete_outdated(self, arrived: Collection[str]) -> None:
        """Delete what the files of a newer copy have made untrue. A machine that joined late may lack the rest."""
        has_checkpoint = any(map(is_checkpoint, arrived))
        for name in set(self.file_names()).difference(arrived):
            if name == DIVERGED_NAME or (has_checkpoint and is_checkpoint(name)):
                (self.root / name).unlink()

    def read_info(self) -> "RunInfo | None":
        """Return the run that this folder holds, or None if a new run may have it."""
        if self.info_path.exists():
            return parse_info(self.info_path.read_bytes(), self.name)
        ours = (self.recipe_path, self.table_path, self.metrics_path, self.weights_path, self.checkpoints_path)
        kept = [name for name in self.file_names() if not is_needed_to_resume(name)]
        if taken := [path.name for path in ours if path.exists()] + kept:
            raise UserError(f"{self.name} is not a run folder but has {some_of(taken)}. Choose another --out.")
        return None

    def read_raw_info(self) -> dict[str, Any]:
        """Return run.json in today's form, with only its checksum checked. Damage raises what `upgrade` does."""
        return upgrade(self.info_path.read_bytes(), self.name)

    def write_info(self, info: "RunInfo") -> None:
        """Each start of a run calls this first."""
        self._held_out = bool(tomllib.loads(info.recipe).get("holdout"))
        (self.root / DIVERGED_NAME).unlink(missing_ok=True)
        _write_checked(self.info_path, {"format": FORMAT, **info.model_dump()})
        write_atomically(self.recipe_path, info.recipe)

    def write_table(
        self, rows: Sequence[AnyRow], flip_averaged: bool = False, measures: Measures = SINGLE_LABEL
    ) -> None:
        write_atomically(self.table_path, format_tsv(rows, flip_averaged, self._held_out, measures))

    def read_table(self) -> list[AnyRow]:
        """Return the rows of log.tsv, or none if it is missing or damaged."""
        try:
            return parse_tsv(self.table_path.read_text())
        except (FileNotFoundError, ValueError, TypeError):
            return []

    def append_metrics(self, record: Record) -> None:
        with self.metrics_path.open("a") as file:
            file.write(format_line(record))

    def read_metrics(self, warn: Callable[[str], None] = log.warning) -> list[Record]:
        records, damaged = parse_lines(self.metrics_path.read_bytes() if self.metrics_path.exists() else b"")
        if damaged:
            warn(f"{self.name}/{_METRICS_NAME}, line {some_of(damaged)}: damaged, and left out.")
        return records

    def write_metrics(self, records: Sequence[Record]) -> None:
        write_atomically(self.metrics_path, "".join(map(format_line, records)))


def upgrade(text: bytes, folder: str) -> dict[str, Any]:
    """Return any version's run.json in today's form. Damage raises a ValueError, LookupError or TypeError."""
    content = json.loads(text)
    if content["format"] > FORMAT:
        raise UserError(f"{folder}/{INFO_NAME} has run format {content['format']}, too new. Upgrade fastimagenet.")
    unrecorded: dict[str, Any] = {"holdout_by": "position", "left_out": 0, "code": None, "weights": {}, "starts": []}
    info = unrecorded | checked(content)
    starts = info["starts"]
    # Before there was a record of inputs, no start had a process, and each had its own digests of the code.
    if starts and not any("process" in start for start in starts):
        info["earlier_code"] = next((start["code"] for start in reversed(starts) if "code" in start), {})
    return info


def parse_info(text: bytes, folder: str) -> "RunInfo":
    from fastimagenet.runs.inputs import RunInfo

    damaged = f"{folder}/{INFO_NAME} is damaged"
    try:
        return RunInfo.model_validate(upgrade(text, folder))
    except WrongChecksumError as error:
        raise UserError(f"{damaged}: {error}. Restore it, or choose another --out. {HOW_TO_KEEP_AN_EDIT}") from None
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{damaged} or not ours. Restore it, or choose another --out.") from None


class Diverged(NamedTuple):
    epoch: int
    reason: str

    def __str__(self) -> str:
        return f"diverged in epoch {self.epoch}: {self.reason}"


def record_divergence(folder: Path, epoch: int, reason: str) -> None:
    _write_checked(folder / DIVERGED_NAME, {"format": DIVERGED_FORMAT, "epoch": epoch, "reason": reason})


def read_divergence(folder: Path) -> Diverged | None:
    """Return None for a run that did not diverge."""
    path = folder / DIVERGED_NAME
    if not path.exists():
        return None
    try:
        content = load_checked(path.read_bytes())
        if content["format"] > DIVERGED_FORMAT:
            raise UserError(f"{path} has format {content['format']}, too new. Upgrade fastimagenet.")
        return Diverged(int(content["epoch"]), str(content["reason"]))
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Delete it, and the run will count as unfinished.") from None


def _write_checked(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(with_checksum(content), indent=1) + "\n")


def has_final_weights(folder: Path) -> bool:
    """An empty or cut-off file, as an interrupted copy leaves, does not count. Loading it checks the rest."""
    return whole_metadata(folder / WEIGHTS_NAME) is not None


def whole_metadata(path: Path) -> dict[str, str] | None:
    """Return the metadata of a safetensors file, or None if there is no such file of the right length."""
    try:
        # Read by hand, since safetensors imports NumPy to open a file.
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            tensors = json.loads(file.read(length if length <= _MAX_HEADER_BYTES else 0))
            metadata = dict(tensors.pop("__metadata__", None) or {})
            end = max((each["data_offsets"][1] for each in tensors.values()), default=0)
            return metadata if file.seek(0, 2) == 8 + length + end else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
