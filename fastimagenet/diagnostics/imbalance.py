"""Warning that top-1 accuracy hides how a network does on rare classes."""

import logging

import numpy as np

from fastimagenet.data.store.reader import Store
from fastimagenet.inference.validation import Score
from fastimagenet.training.callbacks import Callback, Run

# ImageNet's largest class has under twice the images of its smallest.
IMBALANCE_RATIO = 10
# A gap between top-1 and the mean over the classes, in points, that changes what a reader would conclude.
MISLEADING_GAP = 10.0
_REMEDY = 'Try sampling = "balanced" or class_weights = "balanced".'

log = logging.getLogger(__name__)


class ImbalanceWarning(Callback):
    def __init__(self, store: Store) -> None:
        self._counts = np.bincount(store.labels("train"))
        self._score: Score | None = None

    def on_start(self, run: Run) -> None:
        most = self._counts.max()
        fewest = self._counts[self._counts > 0].min()
        if most >= IMBALANCE_RATIO * fewest and (run.recipe.sampling, run.recipe.class_weights) == ("shuffle", "none"):
            log.warning(
                "The classes have from %d to %d training images, so the rare ones may not be learnt. %s "
                "metrics.jsonl has the mean accuracy over the classes as mean_per_class.",
                *(fewest, most, _REMEDY),
            )

    def on_validation(self, run: Run, score: Score) -> None:
        self._score = score

    def on_end(self, run: Run) -> None:
        if (score := self._score) and score.top1 - score.mean_per_class >= MISLEADING_GAP:
            log.warning(
                "Top-1 is %.1f%%, but the mean over the classes is only %.1f%%, and %d of %d classes are at 0%%.",
                *(score.top1, score.mean_per_class, [*score.per_class.values()].count(0), len(score.per_class)),
            )
