"""Each class's average precision and F1, over images that are shared among the ranks.

Precision is needed only at the outputs for true labels. So the ranks exchange just those, and add up how many of their
images reach each. Those are integers, and the result is the same however the images are shared.
"""

from typing import NamedTuple

import numpy as np
import torch

from fastimagenet.data.store.class_sets import ClassSets
from fastimagenet.distributed.world import World

# A network gives an image the classes whose logit is above this, which is a probability of 0.5.
THRESHOLD = 0.0


class ClassFigures(NamedTuple):
    """Each has a number for every class, over the images of all ranks."""

    images: np.ndarray  # that have the class
    given: np.ndarray  # images that the network gave it to
    found: np.ndarray  # images that have it, and were given it
    average_precision: np.ndarray  # from 0 to 1, and NaN for a class without images


def figures_by_class(logits: np.ndarray, truth: ClassSets, world: World) -> ClassFigures:
    """`logits` has no NaN, and a row for each of this rank's images in `truth`. All ranks call this together."""
    shares = world.from_each(lambda: (truth.labels, logits[truth.images(), truth.labels]))
    labels, outputs = map(np.concatenate, zip(*shares, strict=True))
    images = np.bincount(labels, minlength=truth.classes)
    ends = np.cumsum(images)[:-1]
    true_outputs = np.split(outputs[np.lexsort((outputs, labels))], ends)

    given = []
    reaching = []
    for label, levels in enumerate(true_outputs):
        column = np.sort(logits[:, label])
        given.append(np.count_nonzero(column > THRESHOLD))
        reaching.append(_at_least(column, levels))
    totals = world.sum_(torch.from_numpy(np.concatenate([given, *reaching])).to(world.device)).cpu().numpy()

    precisions = [
        (_at_least(levels, levels) / everything).mean() if len(levels) else np.nan
        for levels, everything in zip(true_outputs, np.split(totals[truth.classes :], ends), strict=True)
    ]
    found = np.bincount(labels[outputs > THRESHOLD], minlength=truth.classes)
    return ClassFigures(images, totals[: truth.classes], found, np.array(precisions))


def _at_least(rising: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return how many of `rising` reach each of `levels`."""
    return len(rising) - np.searchsorted(rising, levels)
