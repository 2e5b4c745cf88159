"""Published sets whose folders do not mean what class folders usually do."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fastimagenet.data.sources.base import Source
from fastimagenet.data.sources.imagenet import NUMBERED_CLASSES, WNID
from fastimagenet.data.sources.names import composed, only_wraps, sole_split_mentioned, split_mentioned

# Hugging Face's archives of ImageNet have no folders, and add each image's wnid to its name.
_WNID_IN_NAME = re.compile(r".+_(n\d{8})\.\w+")
_PIECE = re.compile(r"(?<![a-z])(part|shard|chunk|batch|fold)(?![a-z])", re.IGNORECASE)

log = logging.getLogger(__name__)


class ValidationSet(NamedTuple):
    name: re.Pattern[str]  # of its folder or archive, in lower case
    numbered: bool  # its folders' names are the labels


VALIDATION_SETS = (
    ValidationSet(re.compile(r"imagenet[-_ ]?v2(?![a-z0-9])"), numbered=True),
    ValidationSet(re.compile(r"imagenet[-_ ](a|r|sketch)(?![a-z0-9])"), numbered=False),
)


def validation_set(*names: str) -> ValidationSet | None:
    return next((each for each in VALIDATION_SETS for name in names if each.name.search(name.lower())), None)


def mark_validation_set(source: Source, classes: Iterable[str], *names: str) -> Source:
    """Apply what is known of a source without splits, if both its `names` and its `classes` are a known set's."""
    known = None if "train" in map(sole_split_mentioned, names) else validation_set(*names)
    if known and all(name in NUMBERED_CLASSES or WNID.fullmatch(name) for name in classes):
        source.for_validation = source.imagenet = True
        source.classes.numbered |= known.numbered
    return source


def is_under_letter(folders: Sequence[str]) -> bool:
    """Return whether a path starts as `a/airfield` does, which is how Places365 and SUN397 keep their classes."""
    return len(folders) > 1 and bool(re.fullmatch(r"([a-z])/\1[a-z].*", f"{folders[0]}/{folders[1]}"))


def are_class_tars(stems: Collection[str]) -> bool:
    """Return whether tars with these names can be one for each class. A number or a word may show that they are not."""
    if all(map(WNID.fullmatch, stems)):
        return True
    if any(split_mentioned(stem) or _PIECE.search(stem) for stem in stems):
        return False
    return len({re.sub(r"\d+", "", stem) for stem in stems}) == len(stems)


class ClassReader:
    """Gives the class of each image of a split from its path within the split."""

    def __init__(self, location: str, under_letters: bool = False) -> None:
        self._location = location
        self._under_letters = under_letters
        self._nested: str | None = None

    def class_of(self, path: Sequence[str]) -> str | None:
        if len(path) == 1:
            return match[1] if (match := _WNID_IN_NAME.fullmatch(path[0])) else None
        if self._under_letters:
            return composed("/".join(path[:-1]))
        if len(path) > 2 and not (self._nested or path[1] == path[0] or only_wraps(path[1], "")):
            self._nested = "/".join(path[:-1])
        return composed(path[0])

    def warn_of_doubts(self) -> None:
        if self._nested:
            log.warning(
                "%s has folders within its class folders: the images in %s/ get the class %r. "
                "If the inner folders are the classes, move them up or give --labels FILE.",
                *(self._location, self._nested, self._nested.partition("/")[0]),
            )
