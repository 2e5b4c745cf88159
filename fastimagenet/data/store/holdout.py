"""`--val-fraction`: a validation split for a set that has none."""

import logging
import tempfile
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from fastimagenet.data.sources.base import Source, SourceImage, SplitSurvey, Survey
from fastimagenet.data.sources.containers import UnreadableImageError
from fastimagenet.data.store.decoding import decode_thumbnail
from fastimagenet.data.store.format import Reading
from fastimagenet.data.store.image_keys import joined_keys, keys_from, numbers_of, set_aside
from fastimagenet.data.store.likeness import groups_for_splits
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.thumbnails import THUMBNAIL, compile_kernels
from fastimagenet.data.store.workers import read_all
from fastimagenet.errors import UserError

log = logging.getLogger(__name__)


class HeldOut(Source):
    """`whole` with a share of each class for validation. A store that is already `packed` keeps its split."""

    def __init__(self, whole: Source, reading: Reading, packed: Store | None) -> None:
        if not 0 < (fraction := reading.val_fraction) <= 1:
            raise UserError(f"--val-fraction {fraction} is not a share. Give one from 0 to 1, such as 0.1.")
        super().__init__(whole.form, whole.classes)
        self.location = whole.location
        self.imagenet = whole.imagenet
        self.multi_label = whole.multi_label
        self._whole = whole
        self._fraction = fraction
        self._reading = reading
        self._is_new = packed is None
        self._packed = packed if packed and packed.manifest.reading.split_by == "position" else None
        self.near_copies = packed.manifest.near_copies if packed else []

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
        # A row for each image and class that it has. Having no class counts as the class "".
        row_images = array("q")
        row_labels = array("i")
        label_of: dict[str, int] = {}
        examine = partial(_examine, self._reading if self._is_new else None)
        compile_kernels()
        with tempfile.TemporaryFile() as file:  # an archive cannot be read again out of order
            examined = read_all(self._all_images(), workers, examine, "choosing the validation images")
            for position, (image, (found, thumbnail)) in enumerate(examined):
                numbers.extend(found)
                file.write(thumbnail)
                for name in image.class_names or ("",):
                    row_images.append(position)
                    row_labels.append(label_of.setdefault(name, len(label_of)))
            nbytes, crc, digest = np.reshape(numbers, (-1, 3)).T
            keys = keys_from(nbytes, crc, digest).best
            labels = np.array(row_labels)
            if self._is_new:
                file.flush()
                thumbnails = np.memmap(file, THUMBNAIL, "r")
                self.near_copies = groups_for_splits(keys, nbytes, thumbnails, (np.array(row_images), labels), workers)
        keys = joined_keys(keys, self.near_copies)
        is_val = set_aside(keys[row_images], labels, self._fraction, f"val_fraction {self._reading.seed}")
        if not is_val.any():
            raise UserError(
                "Every class has one picture, or copies of one, so none can be held out. "
                "Add images, or omit --val-fraction."
            )
        self._is_val = np.zeros(len(keys), bool)
        self._is_val[row_images] = is_val
        log.info("Holding out %s of the %s images for validation.", f"{self._is_val.sum():,}", f"{len(keys):,}")
        names = np.array(list(label_of), object)[labels]
        return {
            split: SplitSurvey(
                int((self._is_val == side).sum()), estimate[split].samples, Counter(filter(None, names[is_val == side]))
            )
            for split, side in (("train", False), ("val", True))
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


def _examine(reading: Reading | None, content: bytes) -> tuple[tuple[int, int, int], bytes]:
    """Return an image's numbers, and with a `reading`, its thumbnail."""
    if reading is None:
        return numbers_of(content), b""
    thumbnail = bytes(THUMBNAIL.itemsize)
    with suppress(UnreadableImageError):  # it is reported when its turn comes to be packed
        # The set's white level is not known before the packing, and a prep that continues must choose as it did.
        thumbnail = decode_thumbnail(content, reading.exif, reading.appearance.model_copy(update={"white_level": None}))
    return numbers_of(content), thumbnail
