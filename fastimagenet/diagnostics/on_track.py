"""A run on ImageNet says after each validation whether it keeps to its recipe's published curve."""

import logging

from fastimagenet.inference.validation import AnyScore
from fastimagenet.reports.published import Track, Verdict, curve_for
from fastimagenet.training.callbacks import Callback, Run
from fastimagenet.training.context import OpenRun

log = logging.getLogger(__name__)


class OnTrack(Callback):
    """It is silent for a run that has no curve."""

    def __init__(self, context: OpenRun) -> None:
        self._curve = curve_for(context.saved.info.model_dump()) if context.world.is_main else None
        self._said: Verdict | None = None

    def on_start(self, run: Run) -> None:
        if self._curve:
            log.info("Each validation is compared with a published curve: %s.", self._curve.caption)
        if run.history:
            self._judge(run)

    def on_validation(self, run: Run, score: AnyScore) -> None:
        self._judge(run)

    def _judge(self, run: Run) -> None:
        if not self._curve:
            return
        track = Track.of(self._curve, run.history, run.recipe.val_every)
        if track.verdict == self._said == Verdict.TOO_EARLY:
            return
        is_news = track.verdict != self._said
        self._said = track.verdict
        log.log(
            logging.WARNING if track.is_off else logging.INFO, "%s", track.explanation if is_news else track.sentence
        )
