"""The classes of each image, where an image may have any number of them."""

from collections.abc import Iterable
from itertools import chain
from typing import Self

import numpy as np

from fastimagenet.data.store.format import LABEL


class ClassSets:
    """Each image's labels, in rising order. Only the labels are held, so many classes take no more memory."""

    def __init__(self, lengths: np.ndarray, labels: np.ndarray, classes: int) -> None:
        self.lengths = lengths  # how many labels each image has, perhaps none
        self.labels = labels  # those of all the images, back to back
        self.classes = classes
        self._starts = np.cumsum(lengths, dtype=np.int64) - lengths

    @classmethod
    def of(cls, sets: Iterable[Iterable[int]], classes: int) -> Self:
        rows = [sorted(set(each)) for each in sets]
        return cls(np.array([len(row) for row in rows], LABEL), np.fromiter(chain.from_iterable(rows), LABEL), classes)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, position: int) -> np.ndarray:
        start = self._starts[position]
        return self.labels[start : start + self.lengths[position]]

    def take(self, positions: np.ndarray) -> "ClassSets":
        """Return the sets of the images at `positions`, which may repeat. The cost does not grow with the rest."""
        lengths = self.lengths[positions]
        shifts = self._starts[positions] - (np.cumsum(lengths) - lengths)
        return ClassSets(lengths, self.labels[np.repeat(shifts, lengths) + np.arange(lengths.sum())], self.classes)

    def images(self) -> np.ndarray:
        """Return the position of the image that each of `labels` belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def multi_hot(self) -> np.ndarray:
        """Return booleans with a row for each image and a column for each class. For a batch, `take` it first."""
        table = np.zeros((len(self), self.classes), bool)
        table[self.images(), self.labels] = True
        return table

    def counts(self) -> np.ndarray:
        """Return the number of images of each class."""
        return np.bincount(self.labels, minlength=self.classes)

    def relabelled(self, new_labels: np.ndarray, classes: int) -> "ClassSets":
        """Return the sets with `new_labels[label]` for each label, and without those for which that is -1."""
        labels = new_labels[self.labels]
        images = self.images()[labels >= 0]
        labels = labels[labels >= 0]
        lengths = np.bincount(images, minlength=len(self)).astype(LABEL)
        return ClassSets(lengths, labels[np.lexsort((labels, images))].astype(LABEL), classes)

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return (images, labels) for sharing out each class. Images without a label count as one further class."""
        bare = np.flatnonzero(self.lengths == 0)
        return np.concatenate([self.images(), bare]), np.concatenate([self.labels, np.full(len(bare), self.classes)])
