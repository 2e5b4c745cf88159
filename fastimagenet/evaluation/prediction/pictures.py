"""Pictures that are not in a store: finding them, and decoding them as prep does."""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin

from fastimagenet.errors import UserError, first_line, some_of
from fastimagenet.sources.containers.base import UnreadableImageError, read_content
from fastimagenet.sources.containers.local import LocalFile, LocalFolder
from fastimagenet.storage.s3 import is_s3
from fastimagenet.store.appearance import Brightness, as_rgb, brightness_of, is_deep
from fastimagenet.store.decoding import brightness, decode, memory_needed, orientation_of
from fastimagenet.store.format import JOURNAL_NAME, MANIFEST_NAME, Appearance, Exif
from fastimagenet.store.memory import MemoryBudget

Given = str | os.PathLike[str] | Image.Image
# A picture in a wnid's folder, or with one of ImageNet's file names. Prep leaves those as they lie.
_FROM_IMAGENET = re.compile(r"(^|/)(n\d{8}/|ILSVRC201\d_|n\d{8}_\d)[^/]*$")
_ON_THEIR_SIDE = (5, 6, 7, 8)  # EXIF orientations

log = logging.getLogger(__name__)


class ScaleCheck:
    """Warns of the first 16-bit picture that the weights' scale clips, and of the first that it leaves black."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, name: str, measure: Callable[[], Brightness | None], appearance: Appearance) -> None:
        if not ((level := appearance.white_level) and (found := measure())):
            return
        fault = "clipped" if found.is_clipped(level) else "nearly black" if found.is_nearly_black(level) else None
        with self._lock:
            if fault and fault not in self._told:
                self._told.add(fault)
                log.warning(
                    "%s reaches %s, and these weights take %s for white, so it is %s, as others may be. "
                    "Give 16-bit pictures on the scale of the training set.",
                    *(name, found.highest, level, fault),
                )


class PictureFile(NamedTuple):
    name: str
    exif: Exif
    check: ScaleCheck

    def shape(self, budget: MemoryBudget, appearance: Appearance) -> tuple[int, int]:
        """Return the height and width of `pixels`. A JPEG's header is enough for that."""
        if os.path.isfile(self.name):
            with suppress(Exception), JpegImagePlugin.JpegImageFile(self.name) as image:  # or decoding says why not
                if self.exif == "ignore" or image.getexif().get(ExifTags.Base.Orientation) not in _ON_THEIR_SIDE:
                    return image.height, image.width
                if "exif" in image.info:  # Pillow also finds an orientation in XMP, which prep may not apply
                    return image.width, image.height
        return shape_of(self.pixels(budget, appearance))

    def pixels(self, budget: MemoryBudget, appearance: Appearance) -> np.ndarray:
        """Return rows of RGB bytes, or raise UnreadableImageError."""
        if not os.path.isfile(self.name):  # reading a pipe could last for ever
            absent = "it is a link that leads to no file" if os.path.islink(self.name) else "it does not exist"
            raise UnreadableImageError("it is not a regular file" if os.path.exists(self.name) else absent)
        try:
            content = read_content(LocalFile(self.name, self.name))
        except OSError as error:
            raise UnreadableImageError(error.strerror) from None
        with budget.holding(memory_needed(content)):
            self.check(self.name, lambda: brightness(content), appearance)
            return decode(content, self.exif, appearance)[0]


class OpenPicture(NamedTuple):
    name: str
    exif: Exif
    image: Image.Image
    lock: threading.Lock  # Pillow loads on first use, and one image may be given twice
    check: ScaleCheck

    def shape(self, budget: MemoryBudget, appearance: Appearance) -> tuple[int, int]:
        return shape_of(self.pixels(budget, appearance))

    def pixels(self, budget: MemoryBudget, appearance: Appearance) -> np.ndarray:
        with self.lock:
            try:
                self.check(self.name, lambda: brightness_of(self.image) if is_deep(self.image) else None, appearance)
                upright = Image.fromarray(as_rgb(self.image, appearance))
            except Exception as error:  # Pillow's plugins raise many types for damaged files.
                raise UnreadableImageError(first_line(error)) from None
            if 0 in upright.size:
                raise UnreadableImageError("it has no pixels")
            if self.exif == "apply" and (orientation := orientation_of(self.image)) in range(2, 9):
                upright.getexif()[ExifTags.Base.Orientation] = orientation
                ImageOps.exif_transpose(upright, in_place=True)
        return np.array(upright).reshape(upright.height, -1)


Picture = PictureFile | OpenPicture


def shape_of(rows: np.ndarray) -> tuple[int, int]:
    return len(rows), rows.shape[1] // 3


def is_store(given: object) -> bool:
    if not isinstance(given, str | os.PathLike):
        return False
    path = os.path.expanduser(given)
    return is_s3(path) or any(os.path.exists(os.path.join(path, name)) for name in (MANIFEST_NAME, JOURNAL_NAME))


def find_pictures(given: Iterable[Given], exif: Exif | None) -> list[Picture]:
    """Return the pictures in the order given, with those below a folder sorted by path."""
    found: list[Picture] = []
    locks: dict[int, threading.Lock] = {}
    empty = []
    check = ScaleCheck()
    for position, each in enumerate(given):
        if isinstance(each, Image.Image):
            name = os.fsdecode(getattr(each, "filename", None) or f"image {position}")
            lock = locks.setdefault(id(each), threading.Lock())
            found.append(OpenPicture(name, exif or _usual_exif(name), each, lock, check))
        elif not isinstance(each, str | os.PathLike):
            raise UserError(
                f"pictures cannot hold a {type(each).__name__}. Give paths or PIL images; Image.fromarray makes one."
            )
        elif is_store(each):
            raise UserError(f"{os.fspath(each)} is a store, and cannot be mixed with other pictures. Give it alone.")
        elif names := _files_at(os.path.expanduser(each)):
            found += (PictureFile(name, exif or _usual_exif(name), check) for name in names)
        else:
            empty.append(os.fspath(each))
    if not found:
        where = f" in {some_of(empty)}" * bool(empty)
        raise UserError(f"There are no pictures{where}. Give picture files, folders that hold some, or a store.")
    if not any(isinstance(each, OpenPicture) or os.path.lexists(each.name) for each in found):
        raise UserError(f"There is no file or folder {some_of(each.name for each in found)}. Check the path.")
    if empty:
        log.warning("There are no pictures in %s.", some_of(empty))
    return found


def _files_at(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    below = (file.location for _, file in LocalFolder(path, path, skips_bad_links=True).listing().walk_images())
    return sorted(below, key=lambda name: name.replace("/", "\0"))  # which keeps each folder's files together


def _usual_exif(name: str) -> Exif:
    return "ignore" if _FROM_IMAGENET.search(os.path.abspath(name)) else "apply"
