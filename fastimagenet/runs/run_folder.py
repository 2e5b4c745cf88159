"""Which files belong to a run, and reading and writing those that are not weights or checkpoints."""

import hashlib
import json
import logging
import re
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic import Field

from fastimagenet.errors import UserError, some_of
from fastimagenet.recipe import parse_recipe
from fastimagenet.runs import FORMAT
from fastimagenet.runs.inputs import Code, Inputs, ReadWeights, short_digest
from fastimagenet.runs.metrics import Record, Row, best_row, format_line, format_tsv, parse_lines
from fastimagenet.user_code import source_files
from fastimagenet.utils.checksums import HOW_TO_KEEP_AN_EDIT, WrongChecksumError, checked, load_checked, with_checksum
from fastimagenet.utils.files import HeldFolder, write_atomically

log = logging.getLogger(__name__)


class RunInfo(Inputs):
    starts: list[dict[str, Any]] = Field(default_factory=list)  # command, versions and hardware

    def inputs(self) -> Inputs:
        return Inputs.model_validate(self.model_dump(exclude={"starts"}))

    def changes_to(
        self, code: Mapping[str, Code], weights: Mapping[str, ReadWeights], same_process: bool = False
    ) -> Iterator[str]:
        yield from super().changes_to(code, weights, same_process)
        # In an earlier version's run, each start has one digest for all the files of a reference.
        for reference, digests in self.starts[-1].get("code", {}).items() if self.starts else ():
            files = b"".join(path.read_bytes() for _, path in sorted(source_files(reference).items()))
            if files and "files" in digests and digests["files"] != short_digest(files):
                yield f"the files of {reference}"

    def as_json(self) -> str:
        """Format 2 has validation images that an older version would not find again."""
        is_plain = not self.left_out and self.holdout_by == "position"
        return json.dumps(with_checksum({"format": 1 if is_plain else FORMAT, **self.model_dump()}), indent=1) + "\n"

    def run_id(self) -> str:
        """A name that stays the same when the run resumes, and differs when it is repeated from the start."""
        first = self.starts[0]
        return first.get("id") or hashlib.sha256(f"{self.identity()} {first['time']}".encode()).hexdigest()[:16]

    def best_of(self, rows: Sequence[Row]) -> Row | None:
        """The row of best.safetensors. Epochs from another run, or from a version without that file, do not count."""
        first = min((start["epoch"] for start in self.starts if "epoch" in start), default=None)
        return best_row(row for row in rows if first is not None and row.epoch >= first)


def parse_info(text: bytes, origin: str | Path) -> RunInfo:
    try:
        content = json.loads(text)
        if content["format"] > FORMAT:
            raise UserError(f"{origin} has run format {content['format']}, too new. Upgrade fastimagenet.")
        return RunInfo.model_validate(checked(content))
    except WrongChecksumError as error:
        raise UserError(
            f"{origin} is damaged: {error}. Restore it, or choose another --out. {HOW_TO_KEEP_AN_EDIT}"
        ) from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{origin} is damaged or not ours. Restore it, or choose another --out.") from None


DIVERGED_NAME = "diverged.json"
DIVERGED_FORMAT = 1


class Diverged(NamedTuple):
    epoch: int
    reason: str

    def __str__(self) -> str:
        return f"diverged in epoch {self.epoch}: {self.reason}"


def record_divergence(folder: Path, epoch: int, reason: str) -> None:
    content = {"format": DIVERGED_FORMAT, "epoch": epoch, "reason": reason}
    write_atomically(folder / DIVERGED_NAME, json.dumps(with_checksum(content), indent=1) + "\n")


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


WEIGHTS_NAME = "model.safetensors"
_MAX_HEADER_BYTES = 100_000_000  # the format's limit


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
        names = self.file_names()
        info = self.read_info()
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
