"""`train --mlflow EXPERIMENT`"""

import os
from pathlib import PurePath
from typing import Any

from fastimagenet.distributed.ranks import is_first_rank
from fastimagenet.errors import UserError
from fastimagenet.extras import require
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.trackers.base import Logged, Outcome, Point, Tracker, is_kept_elsewhere, parameters_of
from fastimagenet.training.callbacks import Run

_ID_TAG = "fastimagenet_run_id"  # MLflow chooses its runs' ids itself
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_MAX_PARAMETER = 6000  # characters


class MLflow(Tracker):
    name = "MLflow"
    remedy = "Check MLFLOW_TRACKING_URI and its credentials, or leave out --mlflow."

    def __init__(self, experiment: str) -> None:
        super().__init__()
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow, self._experiment = require("mlflow", "mlflow", "--mlflow"), experiment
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
        client, active = self._client, self._mlflow.active_run()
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
        metric, milliseconds = self._mlflow.entities.Metric, int(1000 * point.wall_time)
        metrics = [metric(tag, value, milliseconds, point.step) for tag, value in point.scalars.items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, outcome: Outcome) -> None:
        if self._owned:
            self._client.set_terminated(self._id, _STATUSES[outcome])

    def _connect(self, address: str | None = None) -> Any:
        client, name = self._mlflow.MlflowClient(address), self._experiment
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
