"""`--val-fraction` for a new store, which has to read all the pictures before it can tell the side of any."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastimagenet.errors import UserError
from fastimagenet.progress import Progress
from fastimagenet.sources.base import SourceImage, SplitSurvey, Survey
from fastimagenet.sources.holdout import HeldOut
from fastimagenet.store.image_keys import keys_from
from fastimagenet.store.sides import set_aside
from fastimagenet.store.workers import Task, Workers

log = logging.getLogger(__name__)


class HeldOutByContent(HeldOut):
    def survey(self) -> Survey:
        """Return estimates. `choose` gives the exact numbers."""
        self._estimate = super().survey()
        return {split: replace(each, exact=False) for split, each in self._estimate.items()}

    def choose(self, workers: int) -> Survey:
        numbers = array("Q")
        labels = array("i")
        label_of: dict[str, int] = {}
        with Workers(workers) as pool, Progress() as progress:
            for task, found in pool.identify(Task(image, {}, None) for image in self._all_images()):
                numbers.extend(found)
                labels.append(label_of.setdefault(task.image.class_name, len(label_of)))
                progress.show(f"choosing the validation images: read {len(labels):,}")
        keys = keys_from(*np.reshape(numbers, (-1, 3)).T).best
        self._is_val = set_aside(keys, np.array(labels), float(self._fraction), f"val_fraction {self._seed}")
        if not self._is_val.any():
            raise UserError("Every class has one picture, so none can be held out. Add images, or omit --val-fraction.")
        log.info("Holding out %s of the %s images for validation.", f"{self._is_val.sum():,}", f"{len(labels):,}")
        class_names = np.array(list(label_of), object)[labels]
        return {
            split: SplitSurvey(int(side.sum()), self._estimate[split].samples, Counter(class_names[side]))
            for split, side in (("train", ~self._is_val), ("val", self._is_val))
        }

    def images(self) -> Iterator[SourceImage]:
        for image, is_val in zip(self._all_images(), self._is_val, strict=True):
            yield image._replace(split="val" if is_val else "train")
