"""Sending a run's metrics to TensorBoard, W&B and MLflow: each record once, and without stalling or ending the run."""

import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple

from fastimagenet.distributed.ranks import is_first_rank, local_rank
from fastimagenet.errors import RestartError, StoppedError, UserError, first_line, require
from fastimagenet.options import Options
from fastimagenet.reports.scalars import FLUSH_SECONDS, EventWriter, has_scalars, require_tensorboard, scalars_of
from fastimagenet.runs import COPIED_BACK_VARIABLE
from fastimagenet.runs.locate import is_kept_elsewhere
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.callbacks import Callback, Metrics, Run

log = logging.getLogger(__name__)

Outcome = Literal["finished", "interrupted", "failed"]

CLOSE_SECONDS = 120  # well within the time after which a run counts as stuck
_ID_KEY = "fastimagenet_run_id"  # marks a tracked run as ours, since MLflow or the user's script may choose its id
_MLFLOW_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_MLFLOW_MAX_PARAMETER = 6000  # characters
_WANDB_AXIS = "images_seen"  # W&B's own step is left to the user's script
_WANDB_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # 255 is W&B's own for Ctrl-C
# What W&B would otherwise collect. A setting's own variable, such as WANDB_CONSOLE, asks for it after all.
_WANDB_NOTHING_ELSE = {
    "console": "off",
    "save_code": False,
    "label_disable": True,
    "disable_git": True,
    "host": "",
    "program": "fastimagenet",
    "docker": "",
    "sagemaker_disable": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def trackers_for(options: Options) -> list[Callback]:
    """A tracker that lacks its library or its login is refused here, before the run begins."""
    trackers: list[Callback] = [TensorBoard()] if options.tensorboard else []
    may_log = is_first_rank() or (COPIED_BACK_VARIABLE in os.environ and local_rank() == 0)
    for option, tracker, name in (("--wandb", WandB, options.wandb), ("--mlflow", MLflow, options.mlflow)):
        if name is not None and not name.strip():
            raise UserError(f"{option} was given an empty name. Give one, or leave the option out.")
        if name and may_log:
            trackers.append(tracker(name))
    return trackers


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


class TensorBoard(Tracker):
    name = "TensorBoard"
    remedy = "Make that a folder that can be written, or leave out --tensorboard."

    def __init__(self) -> None:
        super().__init__()
        require_tensorboard()
        self._events: EventWriter | None = None
        self._purge_step = 0

    def writes_in_run_folder(self, run: Run) -> bool:
        return True

    def open(self, run: Run) -> Logged:
        assert run.folder
        self._folder = RunFolder(run.folder).events_path
        self._folder.mkdir(exist_ok=True)
        self._has_events = any(self._folder.iterdir())
        return Logged()

    def to_backfill(self, earlier: list[Metrics]) -> list[Metrics]:
        """Purge from a little before the checkpoint, because a kill loses the events that were not yet flushed."""
        if earlier and self._has_events:
            unsure_from = earlier[-1]["hours"] - 2 * FLUSH_SECONDS / 3600
            self._purge_step = next(record["images_seen"] for record in earlier if record["hours"] >= unsure_from)
        return [record for record in earlier if record["images_seen"] >= self._purge_step]

    def send(self, point: Point) -> None:
        self._events = self._events or EventWriter(self._folder, self._purge_step)
        self._events.write(*point)

    def close(self, outcome: Outcome) -> None:
        if self._events:
            self._events.close()


class WandB(Tracker):
    name = "W&B"
    remedy = "Check the project's name and `wandb login`, or set WANDB_MODE=offline."

    def __init__(self, project: str) -> None:
        super().__init__()
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb = require("wandb", "wandb", "--wandb")
        self._project = project
        self._defined: set[str] = set()
        self._offline = False
        if self._wandb.run is None:
            with self.refusing():
                self._wandb.Settings(project=project)  # checks the name
                mode = self._wandb.setup().settings.mode
                self._offline = mode in ("offline", "dryrun")
                needs_login = is_first_rank() and not self._offline and mode != "disabled"
                if needs_login and not self._wandb.login(prompt=False):
                    raise UserError(
                        "--wandb needs a login on this machine. Run `wandb login`, set WANDB_API_KEY, or set "
                        "WANDB_MODE=offline."
                    )

    def writes_in_run_folder(self, run: Run) -> bool:
        return self._offline and "WANDB_DIR" not in os.environ and is_kept_elsewhere(run.out)

    def open(self, run: Run) -> Logged:
        wandb = self._wandb
        self._owned = wandb.run is None
        if self._owned:
            name = wandb.setup().settings.run_name or PurePath(run.out).name or None
            folder = run.folder if self.writes_in_run_folder(run) else None
            # W&B would print a `wandb sync` command for this folder, of which the user gets only a copy.
            wanted = _WANDB_NOTHING_ELSE | ({"quiet": True} if folder else {})
            settings = {key: value for key, value in wanted.items() if f"WANDB_{key.upper()}" not in os.environ}
            wandb.init(project=self._project, dir=folder, id=run.id, name=name, resume="allow", settings=settings)
        tracked = self._tracked = wandb.run
        continued = tracked.config.get(_ID_KEY) == run.id
        new = {key: value for key, value in _parameters_of(run).items() if key not in tracked.config}
        tracked.config.update(new | {_ID_KEY: run.id}, allow_val_change=True)
        if not continued:
            return Logged()
        return Logged(tracked.summary.get(_WANDB_AXIS, -1), tracked.summary.get("epoch/number", -1))

    def to_backfill(self, earlier: list[Metrics]) -> list[Metrics]:
        """Offline, each start has files of its own, and cannot ask what the earlier ones hold."""
        starts = Path(self._tracked.settings.wandb_dir).glob(f"offline-run-*/run-{self._tracked.id}.wandb")
        return [] if self._owned and self._tracked.offline and len(list(starts)) > 1 else earlier

    def send(self, point: Point) -> None:
        for tag in point.scalars.keys() - self._defined:
            self._tracked.define_metric(tag, step_metric=_WANDB_AXIS)
            self._defined.add(tag)
        self._tracked.log(point.scalars | {_WANDB_AXIS: point.step})

    def close(self, outcome: Outcome) -> None:
        if self._owned:
            self._tracked.finish(exit_code=_WANDB_EXIT_CODES[outcome])


class MLflow(Tracker):
    name = "MLflow"
    remedy = "Check MLFLOW_TRACKING_URI and its credentials, or leave out --mlflow."

    def __init__(self, experiment: str) -> None:
        super().__init__()
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = require("mlflow", "mlflow", "--mlflow")
        self._experiment = experiment
        self._has_store = self._mlflow.is_tracking_uri_set() or bool(self._mlflow.active_run())
        if self._has_store and is_first_rank():  # the other ranks need no login
            with self.refusing():
                self._connect()

    def writes_in_run_folder(self, run: Run) -> bool:
        return not self._has_store and is_kept_elsewhere(run.out)

    def open(self, run: Run) -> Logged:
        address = None
        if run.folder and self.writes_in_run_folder(run):
            # SQLAlchemy reads these two as parts of a URL.
            address = "sqlite:///" + str(RunFolder(run.folder).mlflow_path).replace("%", "%25").replace("?", "%3F")
        client = self._client = self._connect(address)
        active = self._mlflow.active_run()
        self._owned = active is None
        self._id = (active or self._find_or_create(run)).info.run_id
        before = client.get_run(self._id).data
        parameters = _parameters_of(run)
        for number, phase in parameters.pop("phase").items():
            parameters |= {f"phase.{number}.{key}": value for key, value in phase.items()}
        # MLflow refuses to change a parameter.
        new = {key: str(value)[:_MLFLOW_MAX_PARAMETER] for key, value in parameters.items() if key not in before.params}
        client.log_batch(self._id, params=[self._mlflow.entities.Param(*each) for each in new.items()])
        client.set_tag(self._id, _ID_KEY, run.id)
        if self._owned:
            client.update_run(self._id, status="RUNNING")
        if before.tags.get(_ID_KEY) != run.id:
            return Logged()
        steps = (metric.step for metric in client.get_metric_history(self._id, "train/learning_rate"))
        return Logged(max(steps, default=-1), before.metrics.get("epoch/number", -1))

    def send(self, point: Point) -> None:
        metric = self._mlflow.entities.Metric
        milliseconds = int(1000 * point.wall_time)
        metrics = [metric(tag, value, milliseconds, point.step) for tag, value in point.scalars.items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, outcome: Outcome) -> None:
        if self._owned:
            self._client.set_terminated(self._id, _MLFLOW_STATUSES[outcome])

    def _connect(self, address: str | None = None) -> Any:
        client = self._mlflow.MlflowClient(address)
        name = self._experiment
        found = None if self._mlflow.active_run() else client.get_experiment_by_name(name)
        if found and found.lifecycle_stage == "deleted":
            raise UserError(f"The MLflow experiment {name!r} has been deleted. Restore it, or choose another.")
        return client

    def _find_or_create(self, run: Run) -> Any:
        experiment = self._experiment_id()
        found = self._client.search_runs([experiment], f"tags.{_ID_KEY} = '{run.id}'")
        name = PurePath(run.out).name or None
        return found[0] if found else self._client.create_run(experiment, tags={_ID_KEY: run.id}, run_name=name)

    def _experiment_id(self) -> str:
        if not self._client.get_experiment_by_name(self._experiment):
            try:
                self._client.create_experiment(self._experiment)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run may have just made it
                    raise
        return self._client.get_experiment_by_name(self._experiment).experiment_id


def _parameters_of(run: Run) -> dict[str, Any]:
    """Return the recipe and the seed. Phases are numbered from 1, as in `--set phase.2.lr=0.5`."""
    recipe = run.recipe.model_dump(mode="json")
    phases = {str(number): phase for number, phase in enumerate(recipe.pop("phases"), 1)}
    return recipe | {"phase": phases, "epochs": run.recipe.epochs, "seed": run.seed}
