"""What a run folder says beyond its table: its set-up, its metrics, and where its time went.

The run may be writing its files, so a missing or damaged one costs only what it holds.
"""

import itertools
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from fastimagenet.errors import UserError
from fastimagenet.reports.logs import AnyLoggedRow
from fastimagenet.runs.metrics import ENDS_EARLY, Record, first_wrong_row
from fastimagenet.runs.run_folder import WEIGHTS_NAME, Diverged, RunFolder, has_final_weights, read_divergence
from fastimagenet.storage import location_of

PHASE_PARTS = ("data", "compute", "validate", "save")
MAX_METRICS_BYTES = 256 << 20
# The keys that reports calculate with. A callback may have put text under one that its kind of record does not use.
_NUMBER_KEYS = (
    *("loss", "lr", "gradient_norm", "images_per_second", "images_seen", "phase", "batch", "size"),
    *("top1", "top5", "val_loss", "mean_per_class"),
)


class PlannedPhase(NamedTuple):
    epochs: int
    sizes: tuple[int, int]  # first and last
    batch: int  # per rank


class Setup:
    """What reports use of run.json. `Recipe` is slow to import, so the TOML stays plain."""

    def __init__(self, info: dict[str, Any]) -> None:
        self.info = info
        self.recipe = tomllib.loads(info["recipe"])
        self.arch = str(self.recipe["arch"])
        self.ranks = int(self.recipe["ranks"])
        self.seed: int | None = info.get("seed")
        self.phases: list[PlannedPhase] = []
        keys: dict[str, Any] = {}
        for own in self.recipe["phase"]:
            keys |= own  # keys left out carry over
            first, last = keys["size"] if isinstance(keys["size"], list) else [keys["size"]] * 2
            self.phases.append(PlannedPhase(int(keys["epochs"]), (int(first), int(last)), int(keys["batch"])))
        self.epochs = sum(phase.epochs for phase in self.phases)
        starts = info["starts"] or [{}]
        # A table may begin with the rows of the run that this one continues.
        self.first_own_epoch = min((int(start["epoch"]) for start in starts if "epoch" in start), default=0)
        self.versions = starts[-1].get("versions", {})
        # Earlier versions recorded neither the network's size nor the length of each phase's epochs.
        counted: dict[str, Any] = next((start["network"] for start in reversed(starts) if start.get("network")), {})
        self.parameters = _count(counted.get("parameters"))
        self.multiply_adds = _count(counted.get("multiply_adds"))
        self.counted_at = _count(counted.get("image_size"))
        self.steps_per_epoch = dict(enumerate(map(int, starts[-1].get("steps_per_epoch", ())), 1))
        self.hardware = None
        if hardware := starts[-1].get("hardware"):
            device = hardware["device"]
            self.hardware = device if device.endswith("CPU") else f"{hardware['processes']} x {device}"

    def phase_of(self, epoch: int) -> int:
        """Return the number, from 1, of the phase that contains `epoch`."""
        return 1 + sum(end <= epoch for end in itertools.accumulate(phase.epochs for phase in self.phases[:-1]))


class PhaseTimes(NamedTuple):
    """But for the last two, these are the keys of a phase in `report --json`."""

    phase: int  # from 1
    first_epoch: int
    last_epoch: int  # so far
    first_size: int | None
    last_size: int | None
    batch: int | None  # per rank
    images_per_second: float | None
    seconds: dict[str, float]
    hours: tuple[float, float]  # start and end
    epochs_done: tuple[float, float]  # at its start and its end, which may lie within an epoch


@dataclass(kw_only=True)
class History:
    """It is empty for a table or a log that has no run folder."""

    setup: Setup | None = None
    records: list[Record] = field(default_factory=list)  # `steps` and `epoch` records have `phase` and `images_seen`
    finished: bool | None = None
    diverged: Diverged | None = None

    def of_kind(self, kind: str) -> list[Record]:
        return [record for record in self.records if record["kind"] == kind]

    def by_epoch(self, key: str) -> dict[float, float]:
        return {record["epoch"]: record[key] for record in self.of_kind("epoch") if is_number(record.get(key))}

    def epochs_at(self, record: Record) -> float | None:
        """Return the epochs done at a record: 0.085 at step 17 of 200. None if the epoch's length is unknown."""
        steps = self._steps_in.get(record["epoch"])
        return record["epoch"] + record["step"] / steps if steps else None

    @cached_property
    def _steps_in(self) -> dict[int, float]:
        """Where a run did not record it, an unfinished epoch is taken to have as many images as the one before."""
        epochs = self.of_kind("epoch")
        steps = {record["epoch"]: record["step"] for record in epochs}
        if last := self.last_within_epoch:
            if self.setup and last["phase"] in self.setup.steps_per_epoch:
                steps[last["epoch"]] = self.setup.steps_per_epoch[last["phase"]]
            elif epochs and (done := last["images_seen"] - epochs[-1]["images_seen"]) > 0:
                steps[last["epoch"]] = last["step"] * max(self.images_per_epoch / done, 1)
        return steps

    @cached_property
    def last_within_epoch(self) -> Record | None:
        """The last record of an epoch that has begun and not ended."""
        return next((each for each in self._without_overlap()[-1:] if each["kind"] == "steps"), None)

    @property
    def images_per_epoch(self) -> float:
        """On average, or 0 if none has ended."""
        epochs = self.of_kind("epoch")
        return epochs[-1]["images_seen"] / (epochs[-1]["epoch"] + 1 or 1) if epochs else 0

    @cached_property
    def phases(self) -> list[PhaseTimes]:
        phases: list[PhaseTimes] = []
        planned = dict(enumerate(self.setup.phases, 1)) if self.setup else {}
        for number, group in itertools.groupby(self._without_overlap(), lambda record: record["phase"]):
            records = list(group)
            plan = planned.get(number)
            first = records[0]
            last = records[-1]
            start = phases[-1].hours[1] if phases else max(first["hours"] - sum(first["seconds"].values()) / 3600, 0)
            sizes = [record["size"] for record in records if record.get("size")] or (plan.sizes if plan else [None])
            batch = (
                plan.batch if plan else next((each.get("batch") for each in records if each["kind"] == "epoch"), None)
            )
            seconds = {part: sum(record["seconds"].get(part, 0.0) for record in records) for part in PHASE_PARTS}
            ends = first["epoch"], last["epoch"], sizes[0], sizes[-1]
            done = first["epoch"], self.epochs_at(last) or last["epoch"]
            phases.append(PhaseTimes(number, *ends, batch, _speed(records), seconds, (start, last["hours"]), done))
        return phases

    @property
    def seconds(self) -> dict[str, float]:
        """They add up to the run's time. `other` is mostly work lost in a crash, or done before --continue-from."""
        if not self.records:
            return {}
        seconds = {"start": sum(sum(record["seconds"].values()) for record in self.of_kind("start"))}
        seconds |= {part: sum(phase.seconds[part] for phase in self.phases) for part in PHASE_PARTS}
        total = 3600 * max(record["hours"] for record in self.records)
        return seconds | {"other": max(total - sum(seconds.values()), 0.0)}

    @property
    def images_per_second(self) -> float | None:
        return _speed(self._without_overlap())

    def _without_overlap(self) -> list[Record]:
        """Return records that cover the run once: each finished epoch's own, and the `steps` records of the rest."""
        done = self.by_epoch("epoch")
        return [each for each in self.records if each["kind"] == ("epoch" if each["epoch"] in done else "steps")]


def read_history(folder: RunFolder, rows: Sequence[AnyLoggedRow]) -> tuple[History, list[str]]:
    """Return the history of the run whose table has `rows`, and notes on what had to be left out."""
    history = History()
    notes: list[str] = []
    try:
        history.setup = Setup(folder.read_raw_info()) if folder.info_path.exists() else None
    except (ValueError, LookupError, TypeError, AttributeError):
        notes.append(f"{folder.name}/run.json is cut off or damaged, so the recipe and the hardware are left out.")
    if folder.metrics_path.exists() and folder.metrics_path.stat().st_size > MAX_METRICS_BYTES:
        notes.append(
            f"{folder.name}/metrics.jsonl is over 256 MiB, so speeds and times are left out. "
            "Train with a larger --log-every."
        )
    else:
        history.records = _completed(folder.read_metrics(notes.append), history.setup)
    if (epoch := first_wrong_row(rows, history.records)) is not None:
        raise UserError(
            f"{folder.name}/log.tsv is damaged or was edited: it differs from metrics.jsonl at epoch {epoch}. Restore "
            "it. To report on the table as it stands, copy it out of the run folder."
        )
    if has_weights := folder.weights_path.exists():
        history.finished = has_final_weights(folder.root)
        if not history.finished:
            notes.append(f"{folder.name}/{WEIGHTS_NAME} is damaged. Repeat the run's train command to make it again.")
    else:  # the weights of a remote run are not fetched
        ends_early = any(record.get(ENDS_EARLY) for record in history.records)
        history.finished = ends_early or location_of(folder.name).exists(WEIGHTS_NAME)
    try:
        history.diverged = read_divergence(folder.root)
    except UserError as error:
        notes.append(str(error))
    if history.finished and rows and rows[-1].epoch not in history.by_epoch("epoch") and not notes:
        notes.append(f"{folder.name}/metrics.jsonl ends before the run does, so speeds and times are incomplete.")
    if not has_weights and history.setup and rows and rows[-1].epoch == history.setup.epochs - 1:
        history.finished = True  # runs are often copied without their weights
    return history, notes


def is_number(value: object) -> bool:
    """Whether `value` is a finite number."""
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _count(value: Any) -> int | None:
    return int(value) if is_number(value) else None


def _completed(records: list[Record], setup: Setup | None) -> list[Record]:
    """Blank what is no number, and work out the `phase` and `images_seen` that the first release did not write."""
    seen = 0
    last = {"epoch": -1}
    for record in records:
        record |= {key: None for key in _NUMBER_KEYS if key in record and not is_number(record[key])}
        if record["kind"] in ("steps", "epoch"):
            phase = setup.phase_of(record["epoch"]) if setup else 1
            steps = record["step"] - (last["step"] if last["epoch"] == record["epoch"] else 0)
            if setup:
                seen += steps * setup.ranks * setup.phases[phase - 1].batch
            elif steps:
                seen += round((record.get("images_per_second") or 0) * _training_seconds(record))
            record["phase"] = record.get("phase") or phase
            seen = record["images_seen"] = record.get("images_seen") or seen
            last = record
    return records


def _training_seconds(record: Record) -> float:
    return record["seconds"].get("data", 0) + record["seconds"].get("compute", 0)


def _speed(records: Sequence[Record]) -> float | None:
    """Return the mean images a second over the training time, which includes waiting for data."""
    timed = [(speed, _training_seconds(record)) for record in records if (speed := record.get("images_per_second"))]
    total = sum(seconds for _, seconds in timed)
    return sum(speed * seconds for speed, seconds in timed) / total if total > 0 else None
