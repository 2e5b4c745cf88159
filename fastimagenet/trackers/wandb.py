"""`train --wandb PROJECT`"""

import os
from pathlib import Path, PurePath

from fastimagenet.distributed.ranks import is_first_rank
from fastimagenet.errors import UserError
from fastimagenet.extras import require
from fastimagenet.trackers.base import Logged, Outcome, Point, Tracker, is_kept_elsewhere, parameters_of
from fastimagenet.training.callbacks import Metrics, Run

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
        self._wandb, self._project = require("wandb", "wandb", "--wandb"), project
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
