"""`train --wandb PROJECT`"""

from pathlib import PurePath

from fastimagenet.errors import UserError
from fastimagenet.extras import require
from fastimagenet.trackers.base import Logged, Outcome, Point, Tracker, parameters_of
from fastimagenet.training.callbacks import Metrics, Run

_AXIS = "images_seen"  # W&B's own step is left to the user's script
_ID_KEY = "fastimagenet_run_id"
_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}  # 255 is W&B's own for Ctrl-C


class WandB(Tracker):
    name = "W&B"
    remedy = "Check the project's name and `wandb login`, or set WANDB_MODE=offline."

    def __init__(self, project: str) -> None:
        super().__init__()
        self._wandb, self._project = require("wandb", "wandb", "--wandb"), project
        self._defined: set[str] = set()
        if self._wandb.run is None:
            with self.refusing():
                self._wandb.Settings(project=project)  # checks the name
                online = self._wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")
                if online and not self._wandb.login(prompt=False):
                    raise UserError(
                        "--wandb needs a login on this machine. Run `wandb login`, set WANDB_API_KEY, or set "
                        "WANDB_MODE=offline."
                    )

    def open(self, run: Run) -> Logged:
        wandb = self._wandb
        self._owned = wandb.run is None
        if self._owned:
            name = wandb.setup().settings.run_name or PurePath(run.out).name or None
            wandb.init(project=self._project, id=run.id, name=name, resume="allow")
        tracked = self._tracked = wandb.run
        continued = tracked.config.get(_ID_KEY) == run.id
        new = {key: value for key, value in parameters_of(run).items() if key not in tracked.config}
        tracked.config.update(new | {_ID_KEY: run.id}, allow_val_change=True)
        if not continued:
            return Logged()
        return Logged(tracked.summary.get(_AXIS, -1), tracked.summary.get("epoch/number", -1))

    def to_backfill(self, earlier: list[Metrics]) -> list[Metrics]:
        """Offline, each start has files of its own, and cannot ask what the earlier ones hold."""
        return [] if self._owned and self._tracked.offline else earlier

    def send(self, point: Point) -> None:
        for tag in point.scalars.keys() - self._defined:
            self._tracked.define_metric(tag, step_metric=_AXIS)
            self._defined.add(tag)
        self._tracked.log(point.scalars | {_AXIS: point.step})

    def close(self, outcome: Outcome) -> None:
        if self._owned:
            self._tracked.finish(exit_code=_EXIT_CODES[outcome])
