"""`--val-fraction`: a validation split for a set that has none."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fastimagenet.data.sources.base import Source, SourceImage, SplitSurvey, Survey
from fastimagenet.data.store.image_keys import keys_from, numbers_of, set_aside
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.workers import read_all
from fastimagenet.errors import UserError

log = logging.getLogger(__name__)


class HeldOut(Source):
    """`whole` with a share of each class for validation. A store that was `packed` by position keeps its split."""

    def __init__(self, whole: Source, fraction: float, seed: int, packed: Store | None) -> None:
        if not 0 < fraction <= 1:
            raise UserError(f"--val-fraction {fraction} is not a share. Give one from 0 to 1, such as 0.1.")
        super().__init__(whole.form, whole.classes)
        self.location = whole.location
        self.imagenet = whole.imagenet
        self._whole = whole
        self._fraction = fraction
        self._seed = seed
        self._packed = packed if packed and packed.manifest.reading.split_by == "position" else None

    def survey(self) -> Survey:
        """Return estimates. `choose` gives the exact numbers."""
        survey = self._whole.survey()
        if "val" in survey and survey["val"].images and not self._whole.for_validation:
            raise self._has_its_own()
        whole = survey.get("train") or survey["val"]
        if self._fraction == 1:
            return {"val": whole}
        val = round(whole.images * self._fraction)
        return {
            "train": replace(whole, images=whole.images - val, exact=False),
            "val": replace(whole, images=val, exact=False),
        }

    def choose(self, estimate: Survey, workers: int) -> Survey:
        """Draw each picture's side from its content, which takes a pass over the source. `images` needs this."""
        if self._fraction == 1 or self._packed:
            return estimate
        numbers = array("Q")
        labels = array("i")
        label_of: dict[str, int] = {}
        for image, found in read_all(self._all_images(), workers, numbers_of, "choosing the validation images"):
            numbers.extend(found)
            labels.append(label_of.setdefault(image.class_name, len(label_of)))
        keys = keys_from(*np.reshape(numbers, (-1, 3)).T).best
        self._is_val = set_aside(keys, np.array(labels), self._fraction, f"val_fraction {self._seed}")
        if not self._is_val.any():
            raise UserError("Every class has one picture, so none can be held out. Add images, or omit --val-fraction.")
        log.info("Holding out %s of the %s images for validation.", f"{self._is_val.sum():,}", f"{len(labels):,}")
        class_names = np.array(list(label_of), object)[labels]
        return {
            split: SplitSurvey(int(side.sum()), estimate[split].samples, Counter(class_names[side]))
            for split, side in (("train", ~self._is_val), ("val", self._is_val))
        }

    def images(self) -> Iterator[SourceImage]:
        if self._fraction == 1:
            return (image._replace(split="val") for image in self._all_images())
        if self._packed:
            return self._as_packed(self._packed)
        sides = zip(self._all_images(), self._is_val, strict=True)
        return (image._replace(split="val" if is_val else "train") for image, is_val in sides)

    def _as_packed(self, store: Store) -> Iterator[SourceImage]:
        """The catalog has the validation images in the source's order. Their checksums are compared in packing."""
        info = store.split("val")
        skipped = {(each.name, each.nbytes) for each in info.skipped}
        entries = (entry[:3] for entry in store.catalog("val", range(info.images)))
        expected = next(entries)
        for image in self._all_images():
            is_next = (image.name, image.class_name, image.nbytes) == expected
            if is_next:
                expected = next(entries, ("", "", 0))
            yield image._replace(split="val" if is_next or (image.name, image.nbytes) in skipped else "train")

    def _all_images(self) -> Iterator[SourceImage]:
        for image in self._whole.images():
            if image.split != "train" and not self._whole.for_validation:
                raise self._has_its_own()
            yield image

    def _has_its_own(self) -> UserError:
        return UserError(f"{self.location} has its own validation split. Give --val-fraction 0, or leave it out.")
