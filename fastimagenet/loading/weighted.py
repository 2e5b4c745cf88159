"""Drawing some images more often than others."""

import numpy as np


class WeightedImages:
    """Stratified sampling: the weights are laid end to end, and cut into as many equal slots as there are images.

    An epoch visits each slot once and draws a point within it. So an image or a class comes up within two of its
    expected number of times, and no draw depends on another.
    """

    def __init__(self, weights: np.ndarray, labels: np.ndarray) -> None:
        by_class = np.argsort(labels, kind="stable")
        self._images = by_class[weights[by_class] > 0]
        ends = np.cumsum(weights[self._images] / weights.max())
        self._boundaries = ends[:-1] * (len(weights) / ends[-1])

    def at(self, points: np.ndarray) -> np.ndarray:
        """Return the image under each point, which is a slot's number plus a fraction."""
        return self._images[np.searchsorted(self._boundaries, points, side="right")]


def balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Return a weight for each image that makes all classes equally likely."""
    return 1 / np.bincount(labels)[labels]
