"""Where the splits and the classes are in a tree of folders, be it on a disk, on S3, in a zip or at a tar's start."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fastimagenet.data.sources.base import Source
from fastimagenet.data.sources.containers import Listing
from fastimagenet.data.sources.imagenet import DEVKIT, NUMBERED_CLASSES, WNID
from fastimagenet.data.sources.label_lists import LabelList
from fastimagenet.data.sources.names import (
    is_tar,
    is_under_letter,
    is_zip,
    only_wraps,
    sole_split_mentioned,
    split_mentioned,
    split_named,
    splits_of_folders,
)
from fastimagenet.data.sources.tags import Label, classes_in
from fastimagenet.errors import UserError, some_of
from fastimagenet.utils.class_lists import composed

VALIDATION_SET = re.compile(r"imagenet([-_ ]?v2|[-_ ](a|r|sketch))(?![a-z0-9])", re.IGNORECASE)
# Hugging Face's archives of ImageNet have no folders, and add each image's wnid to its name.
_WNID_IN_NAME = re.compile(r".+_(n\d{8})\.\w+")
_PIECE = re.compile(r"(?<![a-z])(part|shard|chunk|batch|fold)(?![a-z])", re.IGNORECASE)
_TO_LABEL = "Put each image in a folder named for its class, or give their classes with --labels FILE."

log = logging.getLogger(__name__)


class SplitFolder(NamedTuple):
    listing: Listing
    prefix: str  # of its images' names
    labels: LabelList | None = None  # without them, its folders are the classes


def wrapped(here: Listing, labelled: bool) -> Listing | None:
    """Return the single folder that `here` merely wraps, ignoring a stray picture or archive beside it.

    A `labelled` set needs no class folders, so only the folder that holds its splits is wrapping.
    """
    if len(here.folders) != 1 or split_named(here.folders[0].name):
        return None
    inner = here.folders[0].listing()
    if not inner.has_images():
        return None if here.images or any(is_tar(each.name) or is_zip(each.name) for each in here.files) else inner
    if split_folders(inner):
        return inner
    return inner if inner.folders and not labelled and (not here.images or wrapped(inner, labelled=True)) else None


def split_folders(here: Listing) -> dict[str, SplitFolder]:
    """The training and validation folders of `here`, if images are in them."""
    splits: dict[str, SplitFolder] = {}
    split_of = splits_of_folders([folder.name for folder in here.folders])
    for folder in here.folders:
        if (split := split_of.get(folder.name, "test")) == "test":
            continue
        if split in splits:
            raise UserError(
                f"Both {splits[split].prefix} and {folder.name}/ in {here.location} look like the {split} split. "
                "Keep one."
            )
        outer = folder.listing()
        splits[split] = SplitFolder(outer, f"{outer.name}/")
        if len(outer.folders) == 1 and not outer.images and only_wraps(outer.folders[0].name, split):
            inner = outer.folders[0].listing()
            if inner.folders and not inner.images:
                splits[split] = SplitFolder(inner, f"{outer.name}/{inner.name}/")
    return splits if any(folder.listing.has_images() for folder in splits.values()) else {}


def train_is_a_class(here: Listing, splits: dict[str, SplitFolder]) -> bool:
    """Return whether the folder `train` is a class, as it is beside `bus` and `boat`."""
    others = (folder.listing() for folder in here.folders if not split_named(folder.name))
    return list(splits) == ["train"] and bool(splits["train"].listing.images) and any(map(Listing.has_images, others))


def is_flat(listing: Listing) -> bool:
    """Return whether there are images that no folders tell apart."""
    return bool(listing.images) or (len(listing.folders) == 1 and is_flat(listing.folders[0].listing()))


def has_letter_folders(listing: Listing) -> bool:
    return {len(folder.name) for folder in listing.folders} == {1} and all(
        not letter.images and all(is_under_letter([letter.name, each.name]) for each in letter.folders)
        for letter in (folder.listing() for folder in listing.folders)
    )


class ClassReader:
    """Gives the class of each image of a split from its path within the split."""

    def __init__(self, split: Listing, location: str) -> None:
        self._location = location
        self._under_letters = has_letter_folders(split)
        self._has_warned = False

    def class_of(self, path: Sequence[str]) -> str:
        *folders, name = path
        if not folders:
            if match := _WNID_IN_NAME.fullmatch(name):
                return match[1]
            remedy = _TO_LABEL
            if name.startswith("ILSVRC2012_val_"):
                remedy = (
                    f"Give a folder that holds {DEVKIT}.tar.gz and either val/ or ILSVRC2012_img_val.tar, "
                    "or give --labels LOC_val_solution.csv."
                )
            raise UserError(f"{self._location} has images outside any class folder, such as {name}. {remedy}")
        if self._under_letters:
            if not is_under_letter(folders):
                raise does_not_fit(path, self._location)
            return composed("/".join(folders))
        if folders[1:] and not (self._has_warned or folders[1] == folders[0] or only_wraps(folders[1], "")):
            self._has_warned = True
            log.warning(
                "%s has folders within its class folders: the images in %s/ get the class %r. "
                "If the inner folders are the classes, move them up or give --labels FILE.",
                *(self._location, "/".join(folders), folders[0]),
            )
        return composed(folders[0])


def does_not_fit(path: Sequence[str], tar: str) -> UserError:
    return UserError(
        f"{'/'.join(path)} does not fit the layout of the images before it in {tar}. "
        "Unpack the tar, and give the folder that holds the splits or the classes."
    )


def require_classes(location: str, names: Collection[str]) -> None:
    """Refuse the folders of a set without splits if they cannot be its classes."""
    if len(names) < 2 or all(map(split_named, names)):
        folders = some_of(f"{name}/" for name in names)
        raise UserError(f"{location} has all its images in {folders}, which tells no classes apart. {_TO_LABEL}")
    if len(splits := splits_of_folders(names)) > 1 and not any(map(split_named, splits)):
        raise UserError(
            f"{some_of(sorted(splits))} in {location} are splits, not classes. Unpack it, and give the folder."
        )


def are_class_tars(stems: Collection[str]) -> bool:
    """Return whether tars with these names can be one for each class. A number or a word may show that they are not."""
    if all(map(WNID.fullmatch, stems)):
        return True
    if any(split_mentioned(stem) or _PIECE.search(stem) for stem in stems):
        return False
    return len({re.sub(r"\d+", "", stem) for stem in stems}) == len(stems)


def mark_validation_set(source: Source, classes: Iterable[Label], *names: str) -> None:
    """Mark a source without splits as ImageNet-V2, -R, -A or -Sketch, if both its `names` and `classes` say so."""
    known = None if "train" in map(sole_split_mentioned, names) else VALIDATION_SET.search("/".join(names))
    if known and all(name in NUMBERED_CLASSES or WNID.fullmatch(name) for each in classes for name in classes_in(each)):
        source.for_validation = source.imagenet = True
        source.classes.numbered |= not known[2]  # V2's folders are its labels
