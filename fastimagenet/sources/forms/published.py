"""A data set as it unpacks: class folders, perhaps in `images/` beside folders of text, and lists of its splits."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from fastimagenet.errors import UserError, some_of
from fastimagenet.sources.base import Source, Survey
from fastimagenet.sources.containers.base import File, Folder, Listing
from fastimagenet.sources.containers.local import LocalFolder
from fastimagenet.sources.forms.folders import Folders, SplitFolder, check_are_classes, is_flat, split_folders
from fastimagenet.sources.forms.sidecars import Choices
from fastimagenet.sources.label_lists import LabelList
from fastimagenet.sources.label_rows import NO_COLUMN, Row
from fastimagenet.sources.names import (
    LIST_SUFFIXES,
    SPLITS_BY_ID,
    is_image,
    lists_held_out_images,
    split_named,
    split_of_list,
    split_of_whole,
)
from fastimagenet.sources.tables import Table, read_text

TO_IGNORE = "To train on all the images, give --split-column none."
_IMAGES = ("images", "jpegimages")
_MASKS = ("annotations", "segmentations", "masks")  # pictures, but not the set's
_READABLE = (".txt", ".csv", ".tsv", ".lst")
_MAY_BE_A_SPLIT = re.compile(r"(?<![a-z])(test|val|valid|validation|splits?)(?![a-z])")

log = logging.getLogger(__name__)


class PublishedSplit(Folders):
    """The folders give the classes, and the lists the splits."""

    has_sidecar = True

    def __init__(self, here: Listing, lists: LabelList) -> None:
        super().__init__("class folders with split lists", {split_of_whole(here.name): SplitFolder(here, "", lists)})
        self._lists = lists

    def survey(self) -> Survey:
        survey = super().survey()
        self._lists.warn_of_doubts()
        return survey


def pictures_in(root: Listing) -> Listing | None:
    """Return the one folder that holds a set's pictures, if the others hold only its annotations."""
    named = any(each.name.lower() in _IMAGES for each in root.folders)
    candidates = (each.listing() for each in root.folders if not (named and each.name.lower() in _MASKS))
    found = list(islice(filter(Listing.has_images, candidates), 2))
    if len(root.folders) < 2 or len(found) != 1 or root.images or split_named(found[0].name):
        return None
    inner, others = found[0], [each for each in root.folders if each.name != found[0].name]
    if inner.name.lower() not in _IMAGES and (inner.images or any(map(_is_empty, others))):
        return None  # a class, beside classes that lack their images
    if inner.images and not inner.folders:
        raise UserError(f"{inner.location} has no class folders. Give it as SRC, and its classes with --labels FILE.")
    log.info("The pictures are taken from %s/, and none from %s.", inner.name, some_of(f"{f.name}/" for f in others))
    return inner


def _is_empty(folder: Folder) -> bool:
    listing = folder.listing()
    return not (listing.files or listing.folders)


def files_beside(root: Listing, inner: Listing) -> list[File]:
    return [*root.files, *(file for each in root.folders if each.name != inner.name for file in each.listing().files)]


def find(here: Listing, beside: Sequence[File], choices: Choices) -> Source | None:
    """Read the class folders `here` with their published split, if that is among their files or those `beside` them."""
    files = [*beside, *here.files]
    if choices.split_column == NO_COLUMN or is_flat(here):
        return None
    if not any(lists_held_out_images(file.name) for file in files):
        _warn_of_unread([file for file in files if _may_be_a_split(file.name)], here)
        return None
    if choices.folders_decide:
        log.warning("The store was packed without the split lists of this set. To use them, pack into a new folder.")
        return None
    check_are_classes(here.location, [folder.name for folder in here.folders])
    rows = _by_id(files) or {file.location: list(_rows(file, split)) for split, file in _by_split(files).items()}
    has_train = any(row.split == "train" for each in rows.values() for row in each)
    lists = LabelList(rows, unlisted="leave" if has_train else "keep", tests_validate=choices.tests_validate)
    if not any((row := lists.row_for(path, "val")) and row[0] != "train" for path, _ in here.walk_images()):
        log.warning("%s is not read, since it holds out none of the images in %s.", lists.location, here.location)
        return None
    log.info("The splits are taken from %s. %s", lists.location, TO_IGNORE)
    return PublishedSplit(here, lists)


def warn_if_beside(folder: LocalFolder) -> None:
    """A user who gives a set's `images/` may not know of the split in its root."""
    if folder.name.lower() in _IMAGES and not split_folders(folder.listing()):
        images = Path(folder.location)
        places = (images.parent / name for name in ("", "meta", "labels", "lists", "splits"))
        if lists := sorted(path for place in places for path in place.glob("*") if lists_held_out_images(path.name)):
            log.warning(
                "%s lies outside SRC and is not read, so its images are packed for training. To keep to that split, "
                "give %s as SRC.",
                *(lists[0], images.parent),
            )


def _may_be_a_split(name: str) -> bool:
    return name.lower().endswith(LIST_SUFFIXES) and bool(split_of_list(name) or _MAY_BE_A_SPLIT.search(name.lower()))


def _warn_of_unread(files: Sequence[File], here: Listing) -> None:
    if files and split_of_whole(here.name) == "train":
        log.warning(
            "All the images are packed, whatever %s may say of splits. To keep to a split, give a list for each of "
            "its parts with --labels.",
            some_of((file.location for file in files), 3),
        )


def _by_split(files: Sequence[File]) -> dict[str, File]:
    named: dict[str, list[File]] = {}
    for file in files:
        if split := split_of_list(file.name):
            named.setdefault(split, []).append(file)
    chosen = {}
    for split, all_of_split in named.items():
        readable = [file for file in all_of_split if file.name.lower().endswith(_READABLE)]
        readable = [file for file in readable if "trainval" not in file.name.lower()] or readable
        if len(readable) != 1:
            some = some_of((file.location for file in readable or all_of_split), 3)
            problem = f"There are several {split} lists" if readable else f"Prep cannot read the {split} list"
            raise UserError(
                f"{problem} ({some}). Give one list for each split, as in --labels train.txt --labels test.txt, with "
                f"an image's path on each line. {TO_IGNORE}"
            )
        chosen[split] = readable[0]
    return chosen


def _rows(file: File, split: str) -> Iterator[Row]:
    table = Table(read_text(file), file.location)
    if paths := table.paths():
        yield from (Row(path, "", split) for path in paths)
        return
    for position, (_, cells) in enumerate(table):
        if (name := next(filter(is_image, cells), None)) or position or "/" in cells[0]:  # or else it is a header
            yield Row(name or cells[0], "", split)


def _by_id(files: Sequence[File]) -> dict[str, list[Row]] | None:
    """CUB-200-2011 and NABirds give each image an id in one file, and each id a 1 for training in another."""
    by_name = {file.name.lower(): file for file in files}
    if not (splits := by_name.get(SPLITS_BY_ID)):
        return None
    paths = _pairs(by_name["images.txt"]) if "images.txt" in by_name else {}
    marks = _pairs(splits)
    if not marks.keys() <= paths.keys() or not set(marks.values()) <= {"0", "1"}:
        raise UserError(
            f"{splits.location} needs an id and a 0 or 1 on each line, and an images.txt with each id's path. "
            f"Download the set again. {TO_IGNORE}"
        )
    return {splits.location: [Row(paths[key], "", "train" if mark == "1" else "test") for key, mark in marks.items()]}


def _pairs(file: File) -> dict[str, str]:
    lines = (line.strip().split(None, 1) for line in read_text(file).split("\n"))
    return {words[0]: words[-1] for words in lines if words}
