"""What the trackers share: sending each record once, from a thread, so that no tracker can stall or end a run."""

import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from fastimagenet.errors import RestartError, StoppedError, UserError, first_line
from fastimagenet.reports.scalars import has_scalars, scalars_of
from fastimagenet.runs import COPIED_BACK_VARIABLE
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.storage import is_s3
from fastimagenet.training.callbacks import Callback, Metrics, Run

CLOSE_SECONDS = 120  # well within the time after which a run counts as stuck

Outcome = Literal["finished", "interrupted", "failed"]

log = logging.getLogger(__name__)


class Point(NamedTuple):
    scalars: dict[str, float]
    step: int  # images seen
    wall_time: float


class Logged(NamedTuple):
    """What a tracker already has: the `images_seen` of its last record of steps, and its last finished epoch."""

    images: float = -1
    epoch: float = -1

    def includes(self, record: Metrics) -> bool:
        return record["epoch"] <= self.epoch if record["kind"] == "epoch" else record["images_seen"] <= self.images


def parameters_of(run: Run) -> dict[str, Any]:
    """Return the recipe and the seed. Phases are numbered from 1, as in `--set phase.2.lr=0.5`."""
    recipe = run.recipe.model_dump(mode="json")
    phases = {str(number): phase for number, phase in enumerate(recipe.pop("phases"), 1)}
    return recipe | {"phase": phases, "epochs": run.recipe.epochs, "seed": run.seed}


def is_kept_elsewhere(run: Run) -> bool:
    """Whether the user gets only a copy of the run folder, so that a tracker's files anywhere else would be lost."""
    return is_s3(run.out) or COPIED_BACK_VARIABLE in os.environ


class Tracker(Callback, ABC):
    """A subclass supplies `open`, `send` and `close`. The last two are called in the tracker's thread."""

    name: str
    remedy: str  # for when it cannot start

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._unsent = deque[Point]()
        self._wake = threading.Event()
        self._last_epoch: Metrics | None = None
        self._outcome: Outcome | None = None
        self._caught_up = self._warned = False

    @abstractmethod
    def open(self, run: Run) -> Logged:
        """Start or continue the tracked run, and return how far it had come."""

    @abstractmethod
    def send(self, point: Point) -> None: ...

    @abstractmethod
    def close(self, outcome: Outcome) -> None: ...

    @abstractmethod
    def writes_in_run_folder(self, run: Run) -> bool:
        """If so, it logs in every machine's copy of the folder, and otherwise on the first rank alone."""

    def to_backfill(self, earlier: list[Metrics]) -> list[Metrics]:
        """Choose which records of earlier starts to send. Those that the tracker already has are skipped anyway."""
        return earlier

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Turn the library's errors into a UserError. This is for before the first step."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"Cannot log to {self.name}: {first_line(error)}. {self.remedy}") from error

    def on_start(self, run: Run) -> None:
        if run.folder if self.writes_in_run_folder(run) else run.is_main:
            with self.refusing():
                self._logged = self.open(run)
            self._thread = threading.Thread(target=self._deliver, name=self.name, daemon=True)
            self._thread.start()

    def on_step(self, run: Run) -> None:
        self._queue_last_epoch(run)

    def on_log(self, run: Run, metrics: Metrics) -> None:
        self._catch_up(run)
        self._queue(run, metrics)

    def on_epoch(self, run: Run, metrics: Metrics) -> None:
        self._catch_up(run)
        self._last_epoch = metrics  # kept until the next step, when its `seconds` include the checkpoint

    def on_end(self, run: Run) -> None:
        self._catch_up(run)
        self._finish(run, "finished")

    def on_error(self, run: Run, error: BaseException) -> None:
        stopped = isinstance(error, StoppedError | RestartError | KeyboardInterrupt)
        self._finish(run, "interrupted" if stopped else "failed")

    def _catch_up(self, run: Run) -> None:
        """Send the records of earlier starts that never reached the tracker, such as the last ones before a kill.

        `on_start` is too early for this: metrics.jsonl then still has steps that the run is about to repeat.
        """
        if self._thread and run.folder and not self._caught_up:
            self._caught_up = True
            for record in self.to_backfill(list(filter(has_scalars, RunFolder(run.folder).read_metrics()))):
                self._queue(run, record)

    def _queue_last_epoch(self, run: Run) -> None:
        if self._last_epoch:
            self._queue(run, self._last_epoch)
            self._last_epoch = None

    def _queue(self, run: Run, record: Metrics) -> None:
        if self._thread and not self._logged.includes(record):
            scalars = scalars_of(record, run.recipe.flip_average, held_out=run.recipe.holdout > 0)
            self._unsent.append(Point(scalars, record["images_seen"], time.time()))
            self._wake.set()

    def _finish(self, run: Run, outcome: Outcome) -> None:
        if self._thread:
            self._queue_last_epoch(run)
            self._outcome = outcome
            self._wake.set()
            self._thread.join(CLOSE_SECONDS)
            if self._unsent or self._thread.is_alive():
                log.warning("%s may lack the last metrics. All of them are in %s/metrics.jsonl.", self.name, run.out)

    def _deliver(self) -> None:
        outcome = None
        while outcome is None:
            self._wake.wait()
            self._wake.clear()
            outcome = self._outcome
            with self._tolerating_failure():
                while self._unsent:
                    self.send(self._unsent[0])
                    self._unsent.popleft()
        with self._tolerating_failure():
            self.close(outcome)

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                then = "" if self._outcome else " Training goes on, and the metrics are sent when it works again."
                log.warning("Logging to %s failed: %s.%s", self.name, first_line(error), then)
            self._warned = True
