"""TensorBoard, W&B and MLflow, as a run's options ask for them."""

import os
from pathlib import Path, PurePath
from typing import Any

from fastimagenet.distributed.ranks import is_first_rank, local_rank
from fastimagenet.errors import UserError, require
from fastimagenet.options import Options
from fastimagenet.reports.scalars import FLUSH_SECONDS, EventWriter, require_tensorboard
from fastimagenet.runs import COPIED_BACK_VARIABLE
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.trackers.base import Logged, Outcome, Point, Tracker, is_kept_elsewhere, parameters_of
from fastimagenet.training.callbacks import Callback, Metrics, Run

_ID_TAG = "fastimagenet_run_id"  # MLflow chooses its runs' ids itself
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_MAX_PARAMETER = 6000  # characters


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
        return not self._has_store and is_kept_elsewhere(run)

    def open(self, run: Run) -> Logged:
        address = None
        if run.folder and self.writes_in_run_folder(run):
            # SQLAlchemy reads these two as parts of a URL.
            address = "sqlite:///" + str(RunFolder(run.folder).mlflow_path).replace("%", "%25").replace("?", "%3F")
        self._client = self._connect(address)
        client = self._client
        active = self._mlflow.active_run()
        self._owned = active is None
        self._id = (active or self._find_or_create(run)).info.run_id
        before = client.get_run(self._id).data
        parameters = parameters_of(run)
        for number, phase in parameters.pop("phase").items():
            parameters |= {f"phase.{number}.{key}": value for key, value in phase.items()}
        # MLflow refuses to change a parameter.
        new = {key: str(value)[:_MAX_PARAMETER] for key, value in parameters.items() if key not in before.params}
        client.log_batch(self._id, params=[self._mlflow.entities.Param(*each) for each in new.items()])
        client.set_tag(self._id, _ID_TAG, run.id)
        if self._owned:
            client.update_run(self._id, status="RUNNING")
        if before.tags.get(_ID_TAG) != run.id:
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
            self._client.set_terminated(self._id, _STATUSES[outcome])

    def _connect(self, address: str | None = None) -> Any:
        client = self._mlflow.MlflowClient(address)
        name = self._experiment
        found = None if self._mlflow.active_run() else client.get_experiment_by_name(name)
        if found and found.lifecycle_stage == "deleted":
            raise UserError(f"The MLflow experiment {name!r} has been deleted. Restore it, or choose another.")
        return client

    def _find_or_create(self, run: Run) -> Any:
        experiment = self._experiment_id()
        found = self._client.search_runs([experiment], f"tags.{_ID_TAG} = '{run.id}'")
        name = PurePath(run.out).name or None
        return found[0] if found else self._client.create_run(experiment, tags={_ID_TAG: run.id}, run_name=name)

    def _experiment_id(self) -> str:
        if not self._client.get_experiment_by_name(self._experiment):
            try:
                self._client.create_experiment(self._experiment)
            except self._mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run may have just made it
                    raise
        return self._client.get_experiment_by_name(self._experiment).experiment_id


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


_AXIS = "images_seen"  # W&B's own step is left to the user's script
_ID_KEY = "fastimagenet_run_id"
_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # 255 is W&B's own for Ctrl-C
# What W&B would otherwise collect. A setting's own variable, such as WANDB_CONSOLE, asks for it after all.
_NOTHING_ELSE = {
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
        return self._offline and "WANDB_DIR" not in os.environ and is_kept_elsewhere(run)

    def open(self, run: Run) -> Logged:
        wandb = self._wandb
        self._owned = wandb.run is None
        if self._owned:
            name = wandb.setup().settings.run_name or PurePath(run.out).name or None
            folder = run.folder if self.writes_in_run_folder(run) else None
            # W&B would print a `wandb sync` command for this folder, of which the user gets only a copy.
            wanted = _NOTHING_ELSE | ({"quiet": True} if folder else {})
            settings = {key: value for key, value in wanted.items() if f"WANDB_{key.upper()}" not in os.environ}
            wandb.init(project=self._project, dir=folder, id=run.id, name=name, resume="allow", settings=settings)
        tracked = self._tracked = wandb.run
        continued = tracked.config.get(_ID_KEY) == run.id
        new = {key: value for key, value in parameters_of(run).items() if key not in tracked.config}
        tracked.config.update(new | {_ID_KEY: run.id}, allow_val_change=True)
        if not continued:
            return Logged()
        return Logged(tracked.summary.get(_AXIS, -1), tracked.summary.get("epoch/number", -1))

    def to_backfill(self, earlier: list[Metrics]) -> list[Metrics]:
        """Offline, each start has files of its own, and cannot ask what the earlier ones hold."""
        starts = Path(self._tracked.settings.wandb_dir).glob(f"offline-run-*/run-{self._tracked.id}.wandb")
        return [] if self._owned and self._tracked.offline and len(list(starts)) > 1 else earlier

    def send(self, point: Point) -> None:
        for tag in point.scalars.keys() - self._defined:
            self._tracked.define_metric(tag, step_metric=_AXIS)
            self._defined.add(tag)
        self._tracked.log(point.scalars | {_AXIS: point.step})

    def close(self, outcome: Outcome) -> None:
        if self._owned:
            self._tracked.finish(exit_code=_EXIT_CODES[outcome])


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
