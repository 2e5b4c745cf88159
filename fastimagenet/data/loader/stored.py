"""The images that a loader reads, and the checks that keep a damaged one from reaching a network."""

from functools import cached_property

import numpy as np

from fastimagenet.data.loader.sampling import WeightedImages, balanced_weights
from fastimagenet.data.pixels.crops import LAYOUTS, first_outside
from fastimagenet.data.pixels.pages import check_items
from fastimagenet.data.store.format import Size
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import UserError


class StoredImages:
    """One split at one stored size. Each image is compared with its checksum when this process first reads it."""

    def __init__(self, store: Store, split: str, size: Size) -> None:
        self.store = store
        self.split = split
        self.size = size
        self.name = f"{split}/{size}"  # held-out images share a file with the training ones, but not this
        self.column = store.column(split, size)
        self.class_sets = store.class_sets(split) if store.multi_label else None
        if not store.multi_label:
            _ = self.labels  # damage shows now, and not in a worker
        self.layout = LAYOUTS[str(self.column.encoding)]
        if (outside := first_outside(self.column.index, self.layout, len(self.column.data))) >= 0:
            raise self.damaged(outside)
        if split == "val":  # the splits share their classes, and this is the smaller
            store.check_class_order(split)
        self.checked = np.zeros(len(self), bool)
        self._last_written = self.column.file.last_written()
        self.check(np.empty(0, np.intp))  # loads the kernel now, and not in a worker

    def __str__(self) -> str:
        return self.name

    def __len__(self) -> int:
        return len(self.column)

    @cached_property
    def labels(self) -> np.ndarray:
        """Each image's one label. A multi-label store refuses this, and has `class_sets`."""
        return self.store.labels(self.split)

    def labels_of(self, samples: np.ndarray) -> np.ndarray:
        """Return a label for each of `samples` or, from a multi-label store, a boolean for each class."""
        if self.class_sets is not None:
            return self.class_sets.take(samples).multi_hot()
        return self.labels.take(samples).astype(np.int64)

    def weighted(self, weights: np.ndarray) -> WeightedImages:
        """Classes that overlap cannot be laid end to end, so a multi-label store's images stay in their order."""
        return WeightedImages(weights, np.zeros(len(self)) if self.store.multi_label else self.labels)

    @cached_property
    def balanced(self) -> WeightedImages:
        if self.store.multi_label:
            raise UserError(
                f'"balanced" sampling needs one class for each image, and {self.store.root} is multi-label. In a '
                'recipe, set class_weights = "balanced" in its place. Give a Loader a weight for each image.'
            )
        return self.weighted(balanced_weights(self.labels))

    def check(self, samples: np.ndarray) -> None:
        """Call this before reading `samples`, so that no decoder is given damaged bytes."""
        samples = np.ascontiguousarray(samples, np.intp)
        if (failed := check_items(self.column.data, self.column.index, samples, self.checked)) >= 0:
            raise self.damaged(samples[failed], "fails its checksum")

    def confirm(self, samples: np.ndarray) -> None:
        """Call this after reading `samples`, since the file may have changed after they were checked."""
        if not self.column.file.is_whole():
            raise self._cut_short()
        if (written := self.column.file.last_written()) != self._last_written:
            # No error by itself: people touch files to keep a scratch disk from deleting them.
            self.checked = np.zeros(len(self), bool)
            self._last_written = written
        self.check(samples)

    def damaged(self, sample: int, how: str = "does not decode") -> UserError:
        if not self.column.file.is_whole():
            return self._cut_short()
        return self._error(f"is damaged: {self.store.describe(self.split, sample)} {how}")

    def _cut_short(self) -> UserError:
        return self._error("was truncated while it was being read, or its disk failed")

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self.column.path} {problem}. {self.store.repair_advice(self.split, self.size)}")
