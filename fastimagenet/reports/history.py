"""Reading a run's run.json and metrics.jsonl. The run may be writing them, so either may be missing or cut off."""

import json
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastimagenet.errors import UserError, some_of
from fastimagenet.reports.differences import digests_of
from fastimagenet.runs import FORMAT
from fastimagenet.runs.metrics import ENDS_EARLY, Record, first_wrong_row, parse_lines
from fastimagenet.runs.run_folder import WEIGHTS_NAME, Diverged, has_final_weights, read_divergence
from fastimagenet.utils.checksums import checked

FILES = ("run.json", "metrics.jsonl", "log.tsv")
MAX_METRICS_BYTES = 256 << 20
# The keys that reports calculate with. A callback may have put text under one that its kind of record does not use.
_NUMBER_KEYS = (
    *("loss", "lr", "gradient_norm", "images_per_second", "images_seen", "phase", "batch", "size"),
    *("top1", "top5", "val_loss", "mean_per_class"),
)


@dataclass(frozen=True)
class PlannedPhase:
    epochs: int
    sizes: tuple[int, int]  # first and last
    batch: int  # per rank


@dataclass(frozen=True)
class Setup:
    """The recipe, hardware and versions in run.json."""

    arch: str
    ranks: int
    phases: list[PlannedPhase]
    recipe: dict[str, Any]
    hardware: str | None
    versions: dict[str, Any]
    seed: int | None = None
    data: str | None = None  # the start of the store's fingerprint
    continued_from: str | None = None
    digests: dict[str, str | None] = field(default_factory=dict)  # of what the recipe only names
    left_out: int = 0  # validation images that the weights that it read had trained on
    first_own_epoch: int = 0  # a table may begin with the rows of the run that it continues

    @property
    def epochs(self) -> int:
        return sum(phase.epochs for phase in self.phases)

    def phase_of(self, epoch: int) -> int:
        """Return the number, from 1, of the phase that contains `epoch`."""
        for number, phase in enumerate(self.phases, 1):
            if (epoch := epoch - phase.epochs) < 0:
                return number
        return len(self.phases)


@dataclass(frozen=True)
class History:
    setup: Setup | None
    records: list[Record]  # `steps` and `epoch` records all have `phase` and `images_seen`
    finished: bool
    notes: list[str] = field(default_factory=list)
    diverged: Diverged | None = None

    @classmethod
    def read(cls, folder: Path, origin: str) -> "History":
        notes: list[str] = []
        setup = _read_setup(folder / "run.json", f"{origin}/run.json", notes)
        records = _read_records(folder / "metrics.jsonl", f"{origin}/metrics.jsonl", notes)
        _complete_older_records(records, setup)
        if not (finished := has_final_weights(folder)) and (folder / WEIGHTS_NAME).exists():
            notes.append(f"{origin}/{WEIGHTS_NAME} is damaged. Repeat the run's train command to make it again.")
        elif not finished:
            finished = any(record.get(ENDS_EARLY) for record in records)
        try:
            return cls(setup, records, finished, notes, read_divergence(folder))
        except UserError as error:
            return cls(setup, records, finished, [*notes, str(error)])

    def check_table(self, rows: Sequence[Sequence[Any]], origin: str) -> list[str]:
        """Raise an error if the run's table differs from its metrics. Return a note if they end before it does."""
        if (epoch := first_wrong_row(rows, self.records)) is not None:
            raise UserError(
                f"{origin}/log.tsv is damaged or was edited: it differs from metrics.jsonl at epoch {epoch}. Restore "
                "it. To report on the table as it stands, copy it out of the run folder."
            )
        recorded = [record["epoch"] for record in self.of_kind("epoch")]
        if self.finished and rows and rows[-1][0] not in recorded and not self.notes:
            return [f"{origin}/metrics.jsonl ends before the run does, so speeds and times are incomplete."]
        return []

    def of_kind(self, kind: str) -> list[Record]:
        return [record for record in self.records if record["kind"] == kind]


def is_number(value: object) -> bool:
    """Whether `value` is a finite number."""
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def training_seconds(record: Record) -> float:
    return record["seconds"].get("data", 0) + record["seconds"].get("compute", 0)


def _read_setup(path: Path, origin: str, notes: list[str]) -> Setup | None:
    if not path.exists():
        return None
    try:
        info = json.loads(path.read_bytes())
        if info["format"] > FORMAT:
            raise UserError(f"{origin} has run format {info['format']}, too new. Upgrade fastimagenet.")
        recipe = tomllib.loads(checked(info)["recipe"])
        phases: list[PlannedPhase] = []
        keys: dict[str, Any] = {}
        for table in recipe["phase"]:
            keys |= table  # keys left out carry over
            first, last = keys["size"] if isinstance(keys["size"], list) else [keys["size"]] * 2
            phases.append(PlannedPhase(int(keys["epochs"]), (int(first), int(last)), int(keys["batch"])))
        start = (info.get("starts") or [{}])[-1]
        hardware = _describe_hardware(start.get("hardware"))
        versions = dict(start.get("versions", {}))
        seed = int(info["seed"]) if "seed" in info else None
        data = info.get("data_fingerprint", "")[:8] or None
        arch = str(recipe["arch"])
        ranks = int(recipe["ranks"])
        first = min((int(each["epoch"]) for each in info.get("starts", ()) if "epoch" in each), default=0)
        origin_of_run = info.get("continued_from"), digests_of(info), int(info.get("left_out", 0)), first
        return Setup(arch, ranks, phases, recipe, hardware, versions, seed, data, *origin_of_run)
    except (ValueError, KeyError, TypeError, AttributeError):
        notes.append(f"{origin} is cut off or damaged, so the recipe and the hardware are left out.")
        return None


def _describe_hardware(hardware: dict[str, Any] | None) -> str | None:
    if not hardware:
        return None
    device = str(hardware["device"])
    return device if device.endswith("CPU") else f"{hardware['processes']} x {device}"


def _read_records(path: Path, origin: str, notes: list[str]) -> list[Record]:
    if not path.exists():
        return []
    if path.stat().st_size > MAX_METRICS_BYTES:
        notes.append(f"{origin} is over 256 MiB, so speeds and times are left out. Train with a larger --log-every.")
        return []
    records, damaged = parse_lines(path.read_bytes())
    if damaged:
        notes.append(f"{origin}, line {some_of(damaged)}: damaged, and left out of speeds and times.")
    return [each | {key: None for key in _NUMBER_KEYS if key in each and not is_number(each[key])} for each in records]


def _complete_older_records(records: list[Record], setup: Setup | None) -> None:
    seen, place = 0, (-1, 0)  # images, and the epoch and step at which they were counted
    for record in records:
        if record["kind"] not in ("steps", "epoch"):
            continue
        if record.get("phase") is None:
            record["phase"] = setup.phase_of(record["epoch"]) if setup else 1
        if record.get("images_seen") is None:
            steps = record["step"] - (place[1] if place[0] == record["epoch"] else 0)
            if setup and setup.phases:
                seen += steps * setup.ranks * setup.phases[setup.phase_of(record["epoch"]) - 1].batch
            elif steps:
                seen += round((record.get("images_per_second") or 0) * training_seconds(record))
            record["images_seen"] = seen
        seen = record["images_seen"]
        place = (record["epoch"], record["step"])
