"""What is reported of one run, and reading it from a run folder, a sweep's folder, a table or a log."""

import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from fastimagenet.errors import UserError, one_line
from fastimagenet.reports.history import History, read_history
from fastimagenet.reports.logs import TRAINERS_FILES, AnyLoggedRow, Hints, Table, Unit, read_table
from fastimagenet.reports.published import Track, curve_for
from fastimagenet.runs.metrics import MEASURES, SINGLE_LABEL, Measures, Target
from fastimagenet.runs.run_folder import CONSOLE_LOG, INFO_NAME, RECORD_FILES, TABLE_NAME, RunFolder
from fastimagenet.storage import location_of
from fastimagenet.utils.files import LOCK_NAME

PLANNED_NAME = "planned.json"  # what a sweep asks of a run, which has no run.json until it can train
_SEED_IN_NAME = re.compile(r"_seed-([0-9]{1,30})/*$")
_NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?)")
_IMAGENET_EPOCH = (1_250_000, 1_400_000)  # images, with room for a last batch that is dropped or filled
_BEYOND_IMAGENET = {"top1": 92, "top5": 99.5}  # no published network scores as much
_TABLE_FILES = (TABLE_NAME, *TRAINERS_FILES)
_NO_HINTS = Hints()


@dataclass
class RunReport(Table, History):
    """A run's table, with its history if it has a run folder."""

    name: str
    source: str  # as the user gave it
    started: bool = True  # not so for a sweep's run that is waiting, is starting, or failed at its start
    planned: dict[str, Any] | None = None  # the inputs of such a run, as far as the sweep knew them

    @property
    def label(self) -> str:
        """The name on one printable line, marked if the accuracies are not the plain ones."""
        return one_line(self.name) + self.marks

    @property
    def marks(self) -> str:
        without = f" ({self.left_out:,} images left out)" * bool(self.left_out)
        return " (flip-averaged)" * self.flip_averaged + " (held-out)" * self.held_out + without

    @property
    def left_out(self) -> int:
        """The number of validation images that the weights that it read had trained on."""
        return self.setup.info["left_out"] if self.setup else 0

    @property
    def seed(self) -> int | None:
        if not self.started and (found := _SEED_IN_NAME.search(self.source)):
            return int(found[1])
        return self.setup.seed if self.setup else None

    @property
    def is_table(self) -> bool:
        """Whether it was read from a table or a log, and not from a run folder."""
        return self.finished is None

    @property
    def state(self) -> str:
        """Empty, or one of "diverged", "not started" and "unfinished"."""
        return "diverged" if self.diverged else "not started" if not self.started else "unfinished" * self.unfinished

    @property
    def on_imagenet(self) -> bool | None:
        """Whether it trained on all of ImageNet and was scored on its validation split. None if that is unknown."""
        if self.held_out or self.measures != SINGLE_LABEL:
            return False
        if self.setup and "on_imagenet" in self.setup.info:
            return bool(self.setup.info["on_imagenet"])
        low, high = _IMAGENET_EPOCH
        if self.images_per_epoch:
            return low < self.images_per_epoch < high
        return False if any((self.best(key) or 0) > most for key, most in _BEYOND_IMAGENET.items()) else None

    @property
    def images_seen(self) -> int | None:
        """With those of the run that it continues. None if its records end before its table does."""
        counted = [record for record in self.records if record["kind"] in ("steps", "epoch")]
        is_whole = counted and not (self.rows and counted[-1]["epoch"] < self.rows[-1].epoch)
        return int(counted[-1]["images_seen"]) if is_whole else None

    @property
    def unfinished(self) -> bool:
        return self.finished is False

    @property
    def untimed(self) -> bool:
        """Whether the rows come from a log that has no clock."""
        return bool(self.rows) and self.rows[0].hours is None

    @property
    def epochs(self) -> float:
        """The number of whole epochs trained, validated or not."""
        logged = [record["epoch"] + 1 for record in self.of_kind("epoch")]
        return max([*logged, *map(self.epochs_done_at, self.rows)], default=0)

    @property
    def hours(self) -> float | None:
        logged = [record["hours"] for record in self.records]
        return max([*logged, *(row.hours for row in self.rows if row.hours is not None)], default=None)

    @property
    def cost(self) -> float | None:
        return None if self.hours is None or self.cost_per_hour is None else self.hours * self.cost_per_hour

    @cached_property
    def track(self) -> Track | None:
        """The run beside its recipe's published curve, if it has one."""
        if not (self.setup and (curve := curve_for(self.setup.info))):
            return None
        return Track.of(curve, self.rows, self.setup.recipe.get("val_every", 1), bool(self.diverged))

    def epochs_done_at(self, row: AnyLoggedRow) -> float:
        return row.epoch + (1 - self.first_epoch)

    def score(self, row: AnyLoggedRow, metric: str) -> float | None:
        """Return the measure with that key, or None if the run lacks it. It is unrounded if the run recorded that."""
        written = getattr(row, metric, None)
        return None if written is None else self._unrounded[metric].get(row.epoch, written)

    @cached_property
    def _unrounded(self) -> dict[str, dict[float, float]]:
        return {measure.key: self.by_epoch(measure.key) for measure in self.measures}

    def best(self, metric: str) -> float | None:
        """Only the run's own epochs count, since best.safetensors is among those."""
        own = [row for row in self.rows if not self.setup or row.epoch >= self.setup.first_own_epoch] or self.rows
        return max((score for row in own if (score := self.score(row, metric)) is not None), default=None)

    def final(self, metric: str) -> float | None:
        """Return the last validation's score, or None if the run has not come to its end."""
        return self.score(self.rows[-1], metric) if self.rows and not self.unfinished else None

    def first_to_reach(self, target: Target | None) -> AnyLoggedRow | None:
        if target is None:
            return None
        return next((row for row in self.rows if (self.score(row, target.metric) or 0) >= target.percent), None)

    def hours_to(self, target: Target | None) -> float | None:
        return row.hours if (row := self.first_to_reach(target)) else None

    def epochs_to(self, target: Target | None) -> float | None:
        return self.epochs_done_at(row) if (row := self.first_to_reach(target)) else None

    def cost_to(self, target: Target | None) -> float | None:
        hours = self.hours_to(target)
        return None if hours is None or self.cost_per_hour is None else hours * self.cost_per_hour

    def summary(self, target: Target | None) -> dict[str, Any]:
        phases = [dict(zip(each._fields[:-2], each, strict=False)) for each in self.phases]
        return {
            "name": self.name,
            "epochs": self.epochs,
            "measure": self.measures.main.key,
            **{f"final_{metric}": self.final(metric) for metric in MEASURES},
            **{f"best_{metric}": self.best(metric) for metric in MEASURES},
            "best_val_loss": min(self.by_epoch("val_loss").values(), default=None),
            "best_mean_per_class": max(self.by_epoch("mean_per_class").values(), default=None),
            "target": target and f"{target.metric}={target.percent:g}",
            "hours_to_target": self.hours_to(target),
            "epochs_to_target": self.epochs_to(target),
            "cost_to_target": self.cost_to(target),
            "cost_per_hour": self.cost_per_hour,
            "flip_averaged": self.flip_averaged,
            "held_out": self.held_out,
            "left_out": self.left_out,
            "seed": self.seed,
            "diverged": self.diverged and self.diverged._asdict(),
            "published_curve": self.track and self.track.summary(),
            "hours": self.hours,
            "finished": self.finished,
            "parameters": self.setup and self.setup.parameters,
            "multiply_adds": self.setup and self.setup.multiply_adds,
            "images_seen": self.images_seen,
            "images_per_second": self.images_per_second,
            "seconds": self.seconds or None,
            "phases": None if self.finished is None else phases,
            "source": self.source,
            "notes": self.notes,
        }


def default_target(reports: Sequence[RunReport]) -> Target | None:
    """Return DAWNBench's 93% top-5, unless a run is known to be on other data than ImageNet."""
    return None if any(run.on_imagenet is False for run in reports) else Target()


def measures_of(reports: Sequence[RunReport]) -> list[Measures]:
    """Return the one or two kinds of measures that the runs have. A run without rows may not know its own."""
    return list(dict.fromkeys(run.measures for run in [run for run in reports if run.rows] or reports[:1]))


def without_seed(name: str) -> str:
    """Return what the names or paths of a sweep's runs of one setting share."""
    return _SEED_IN_NAME.sub("", name)


def natural_order(name: str) -> list[str | float]:
    """A key for sorting that goes by the numbers in a name: lr-1e-3, lr-0.03, lr-0.1, lr-2, lr-10."""
    return [float(piece) if place % 2 else piece for place, piece in enumerate(_NUMBER.split(name))]


def read_results(address: str | Path, hints: Hints = _NO_HINTS) -> list[RunReport]:
    """Return a report for each run of a sweep's folder, and otherwise one."""
    location = location_of(address)
    source = os.path.expanduser(location.address)

    def wanted(names: list[str]) -> list[str]:
        runs = [name.rpartition("/")[0] for name in names if Path(name).name == INFO_NAME]
        if runs and all(runs):
            raise UserError(f"{source} holds runs, and is not one. On S3, name each run, as in {source}/{runs[0]}.")
        return [name for name in names if name in RECORD_FILES]

    with location.fetched(wanted) as path:
        if not path.exists():
            raise UserError(f"{source} does not exist. Give a run folder, a table or a log.")
        if is_sweep(path):
            return _read_sweep(path, source, hints)
        if path.is_dir():
            return [_read_folder(RunFolder(path, source), source, hints)]
        if path.name == TABLE_NAME:
            return [_read_folder(RunFolder(path.parent, source.rpartition("/")[0] or "."), source, hints)]
        return [RunReport(path.stem, source, **vars(read_table(path, source, hints)))]


def is_sweep(path: Path) -> bool:
    """Whether `path` is a folder of run folders, and no run itself."""
    is_a_run = RunFolder(path).has_begun() or any((path / name).is_file() for name in _TABLE_FILES)
    return not is_a_run and any(any(path.glob(f"*/{name}")) for name in (INFO_NAME, PLANNED_NAME))


def _read_sweep(folder: Path, origin: str, hints: Hints) -> list[RunReport]:
    reports = []
    for run in sorted(folder.iterdir(), key=lambda path: (natural_order(path.name), path.name)):
        source = f"{origin}/{run.name}"
        if os.path.exists(run / INFO_NAME):  # unlike Path's, this passes over a folder that may not be read
            reports.append(_read_folder(RunFolder(run, source), source, hints))
        elif os.path.exists(run / PLANNED_NAME) or os.path.exists(run / CONSOLE_LOG):
            reports.append(_read_unstarted(run, source))
    return reports


def _read_unstarted(folder: Path, source: str) -> RunReport:
    from fastimagenet.recipe import parse_recipe  # slow to import

    planned = None
    with suppress(OSError, ValueError, LookupError, TypeError, UserError):  # it is then known by its name
        content = json.loads((folder / PLANNED_NAME).read_bytes())
        parse_recipe(content["recipe"])
        planned = content | {"data_fingerprint": str(content["data_fingerprint"])}
    logs = " and ".join(sorted(path.name for path in folder.glob("*.log")))
    note = f"{source} is starting, or failed before it began to train." + f" See its {logs}." * bool(logs)
    return RunReport(folder.resolve().name, source, started=False, planned=planned, finished=False, notes=[note])


def _read_folder(folder: RunFolder, source: str, hints: Hints) -> RunReport:
    name = folder.root.resolve().name
    if (folder.root / PLANNED_NAME).exists() and not folder.has_begun():
        return _read_unstarted(folder.root, source)
    is_compiling = os.listdir(folder.root) == [LOCK_NAME]
    if not (is_compiling or folder.has_begun()):
        for file in _TABLE_FILES:
            if (path := folder.root / file).is_file():
                return RunReport(name, source, **vars(read_table(path, f"{folder.name}/{file}", hints)))
        raise UserError(
            f"{folder.name} is no run folder: it has none of {', '.join(_TABLE_FILES)}. Name the runs or logs in it."
        )
    origin = f"{folder.name}/{TABLE_NAME}"
    path = folder.table_path
    table = read_table(path, origin, Hints(Unit.PERCENT)) if path.exists() and path.stat().st_size else Table()
    if table.rows and table.rows[0].hours is None:
        raise UserError(f"{origin}, line 1: the header is damaged: it has no hours. Mend the line.")
    history, notes = read_history(folder, table.rows)
    table.notes += notes
    table.first_epoch = 0
    table.held_out |= bool(history.setup and history.setup.recipe.get("holdout"))
    return RunReport(name, source, **vars(table), **vars(history))


def make_names_unique(reports: Sequence[RunReport]) -> None:
    """Rename runs that share a name, with enough of their paths to differ, or else with a number."""
    shared = [name for name, count in Counter(report.name for report in reports).items() if count > 1]
    for alike in [[report for report in reports if report.name == name] for name in shared]:
        addresses = (location_of(report.source).absolute.removesuffix(f"/{TABLE_NAME}") for report in alike)
        paths = [PurePosixPath(address).parts[1:] for address in addresses]
        depth = 1
        while len({parts[-depth:] for parts in paths}) < len(set(paths)):
            depth += 1
        for report, parts in zip(alike, paths, strict=True):
            report.name = "/".join(parts[-depth:])
    taken: set[str] = set()
    for report in reports:
        name = report.name
        number = 1
        while report.name in taken:
            number += 1
            report.name = f"{name} ({number})"
        taken.add(report.name)
