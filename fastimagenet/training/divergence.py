"""Ending a run whose numbers are no longer finite, with advice on how to go on."""

import shlex

from fastimagenet.errors import DivergedError
from fastimagenet.evaluation.validation import Score
from fastimagenet.runs.diverged import record_divergence
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.schedule import Epoch
from fastimagenet.training.checkpoints import CheckpointWriter
from fastimagenet.training.step.precision import STRAIN_LIMIT
from fastimagenet.training.step.step import Step


class Divergence:
    """Each check raises on all ranks or on none."""

    def __init__(self, step: Step, checkpoints: CheckpointWriter, folder: RunFolder | None) -> None:
        self._world, self._scale, self._checkpoints, self._folder = step.world, step.scale, checkpoints, folder

    def check_steps(self, epoch: Epoch) -> None:
        if self._scale.strain >= STRAIN_LIMIT:
            raise self._overflow(epoch)

    def check_epoch(self, epoch: Epoch) -> None:
        """A short run could end before `check_steps` notices. A dynamic scale may still be finding its level."""
        scale = self._scale
        if scale.skipped - scale.skipped_before == epoch.steps and not (scale.dynamic and scale.value > 1):
            raise self._overflow(epoch)

    def check_score(self, epoch: Epoch, score: Score) -> None:
        if 2 * score.not_finite > score.images:
            raise self._error(epoch, f"{score.not_finite} of the scored images gave NaN or infinite outputs")

    def _overflow(self, epoch: Epoch) -> DivergedError:
        return self._error(epoch, f"gradients keep overflowing, and {int(self._scale.skipped)} steps were skipped")

    def _error(self, epoch: Epoch, sign: str) -> DivergedError:
        def record() -> str | None:
            if self._folder:
                record_divergence(self._folder.root, epoch.number, sign)
            self._checkpoints.publish()
            return self._checkpoints.newest()

        newest = self._world.from_each(record)[0]
        remedy = f"Run again with another --out and {self._scale.advice()}"
        if newest:
            remedy += f". To go on from the last good checkpoint, add:\n  --continue-from {shlex.quote(newest)}"
        else:
            remedy += ". There is no checkpoint yet."
        return DivergedError(f"Stopped in epoch {epoch.number}: {sign}. {remedy}")
