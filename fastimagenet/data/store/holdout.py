"""`--val-fraction`: a validation split for a set that has none.

A store that was begun in this way needs it to grow by a size. New ones are split by `store/content_split.py`.
"""

import logging
import math
import random
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from fastimagenet.data.sources.base import Source, SourceImage, SplitSurvey, Survey
from fastimagenet.data.store.image_keys import keys_from, set_aside
from fastimagenet.data.store.workers import Task, Workers
from fastimagenet.errors import UserError
from fastimagenet.utils.console import Progress

log = logging.getLogger(__name__)


class HeldOut(Source):
    def __init__(self, whole: Source, fraction: float, seed: int) -> None:
        if not 0 < fraction <= 1:
            raise UserError(f"--val-fraction {fraction} is not a share. Give one from 0 to 1, such as 0.1.")
        super().__init__(whole.form, whole.classes)
        self.location = whole.location
        self.imagenet = whole.imagenet
        self._whole = whole
        self._fraction = Fraction(str(fraction))
        self._seed = seed
        self._counts: dict[str, int] | None = None

    def survey(self) -> Survey:
        survey = self._whole.survey()
        if "val" in survey and survey["val"].images and not self._whole.for_validation:
            raise self._has_its_own()
        whole = survey.get("train") or survey["val"]
        self._counts = whole.counts
        if self._fraction == 1:
            return {"val": whole}
        if whole.counts is None:
            val = round(whole.images * self._fraction)
            return {
                "train": replace(whole, images=whole.images - val, exact=False),
                "val": replace(whole, images=val, exact=False),
            }
        held = {name: self._quota(count) for name, count in whole.counts.items() if self._quota(count)}
        if not held:
            raise UserError("Every class has one image, so none can be held out. Add images, or omit --val-fraction.")
        kept = {name: count - held.get(name, 0) for name, count in whole.counts.items()}
        return {
            split: SplitSurvey(sum(counts.values()), whole.samples, counts)
            for split, counts in (("train", kept), ("val", held))
        }

    def images(self) -> Iterator[SourceImage]:
        seen: Counter[str] = Counter()
        chosen = {name: self._choose(name, count) for name, count in (self._counts or {}).items()}
        for image in self._all_images():
            name = image.class_name
            number = seen[image.class_name]
            seen[name] += 1
            held = self._fraction == 1 or (number in chosen[name] if name in chosen else self._is_held(name, number))
            yield image._replace(split="val" if held else "train")

    def _all_images(self) -> Iterator[SourceImage]:
        for image in self._whole.images():
            if image.split != "train" and not self._whole.for_validation:
                raise self._has_its_own()
            yield image

    def _quota(self, images: int) -> int:
        """Return how many images of a class to hold out. A class of two or more keeps some in each split."""
        return min(max(round(images * self._fraction), 1), images - 1)

    def _choose(self, name: str, images: int) -> set[int]:
        # Only `random()` is promised to give the same numbers in every version of Python.
        chance = self._chance(name)
        return set(sorted(range(images), key=lambda _: chance.random())[: self._quota(images)])

    def _is_held(self, name: str, number: int) -> bool:
        """Decide for a class of unknown size. The smaller split gets one of every (1 / its share) images."""
        share = min(self._fraction, 1 - self._fraction)
        run = math.floor(number * share)
        start = math.ceil(run / share)
        stop = math.ceil((run + 1) / share)
        val_is_smaller = share == self._fraction
        if run == 0:  # the first image trains, so that every class does
            start, stop = (1, stop) if val_is_smaller else (0, 1)
        return (number == start + int(self._chance(f"{name}/{run}").random() * (stop - start))) == val_is_smaller

    def _chance(self, purpose: str) -> random.Random:
        return random.Random(f"{self._seed}/{purpose}".encode(errors="surrogateescape"))

    def _has_its_own(self) -> UserError:
        return UserError(f"{self.location} has its own validation split. Give --val-fraction 0, or leave it out.")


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
