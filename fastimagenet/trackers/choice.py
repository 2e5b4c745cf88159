"""The trackers that a run's options ask for."""

import os

from fastimagenet.distributed.ranks import is_first_rank, local_rank
from fastimagenet.errors import UserError
from fastimagenet.runs import COPIED_BACK_VARIABLE
from fastimagenet.trackers.mlflow import MLflow
from fastimagenet.trackers.tensorboard import TensorBoard
from fastimagenet.trackers.wandb import WandB
from fastimagenet.training.callbacks import Callback
from fastimagenet.training.options import Options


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
