"""Showing a run's progress on stderr."""

import math

from fastimagenet.progress import Progress
from fastimagenet.training.callbacks import Callback, Metrics, Run


class ProgressBar(Callback):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def on_log(self, run: Run, metrics: Metrics) -> None:
        loss, left = math.nan if metrics["loss"] is None else metrics["loss"], metrics["eta_seconds"]
        place = f"epoch {run.epoch} step {run.step}/{run.total_steps}  {metrics['size']}px"
        share_done = metrics["hours"] / (metrics["hours"] + left / 3600)
        self._progress.show(f"{place}  loss {loss:.3f}  {metrics['images_per_second']:,.0f} img/s", share_done, left)
