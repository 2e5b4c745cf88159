"""The recipe's `stop_at` and `patience`."""

import logging

from fastimagenet.evaluation.validation import Score
from fastimagenet.runs.target import Target
from fastimagenet.training.callbacks import Callback, Run

log = logging.getLogger(__name__)


class EarlyStopping(Callback):
    def on_start(self, run: Run) -> None:
        if run.history:  # the checkpoint may be from another run, or from a version that did not record stopping
            self._stop_at_target(run)

    def on_validation(self, run: Run, score: Score) -> None:
        self._stop_at_target(run)
        best, patience = run.best, run.recipe.patience
        if best and patience and sum(row.epoch > best.epoch for row in run.history) >= patience:
            log.info("Stopping: top-1 has not improved since epoch %d.", best.epoch)
            run.stop()

    def _stop_at_target(self, run: Run) -> None:
        if run.recipe.stop_at:
            target, row = Target.parse(run.recipe.stop_at), run.history[-1]
            if getattr(row, target.metric) >= target.percent:
                label = ", flip-averaged" * run.recipe.flip_average
                log.info("Stopping: epoch %d reached %s%s.", row.epoch, target, label)
                run.stop()
