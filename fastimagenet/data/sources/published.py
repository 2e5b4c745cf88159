"""Lists that come with a data set: a `metadata.csv` beside its images, or its published split in `train.txt`."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fastimagenet.data.sources.base import Classes, Source
from fastimagenet.data.sources.containers import File, Listing, LocalFolder, read_text
from fastimagenet.data.sources.folders import TO_IGNORE_SPLITS, Folders, find_split_folders, without_splits
from fastimagenet.data.sources.label_lists import LabelList, read_table, with_classes
from fastimagenet.data.sources.layouts import SplitFolder, is_flat, require_classes, split_folders, train_is_a_class
from fastimagenet.data.sources.names import (
    LIST_SUFFIXES,
    SIDECARS,
    SPLITS_BY_ID,
    is_image,
    lists_held_out_images,
    split_named,
    split_of_list,
    split_of_whole,
)
from fastimagenet.data.sources.tables import NO_COLUMN, LabelRow, label_rows
from fastimagenet.data.sources.tags import ONE_LABEL, TagOptions, refuse_tags
from fastimagenet.errors import UserError, some_of
from fastimagenet.utils.class_lists import composed

_Lists = dict[str, list[LabelRow]]  # by their locations

_TO_IGNORE_SIDECARS = "To take the folders as the classes, give --label-column none."
_IMAGES = ("images", "jpegimages")
_MASKS = ("annotations", "segmentations", "masks")  # pictures, but not the set's
_READABLE = (".txt", ".csv", ".tsv", ".lst")
_MAY_BE_A_SPLIT = re.compile(r"(?<![a-z])(test|val|valid|validation|splits?)(?![a-z])")

log = logging.getLogger(__name__)


class Choices(NamedTuple):
    """What the user, or the store that is being extended, has settled."""

    label_column: str | None = None
    split_column: str | None = None
    folders_decide: bool = False  # where there are class folders
    tests_validate: bool = True  # a list of test images serves for validation, if there is no other
    tags: TagOptions = ONE_LABEL


def find_sidecars(here: Listing, choices: Choices, *, with_splits: bool) -> Source | None:
    """Read images by the lists beside them, unless there are class folders and the lists only say the same."""
    if choices.label_column == NO_COLUMN:
        return None
    top = here
    while _sidecars_in(top) and len(here.folders) == 1 and not (split_named(here.folders[0].name) or is_flat(here)):
        here = here.folders[0].listing()
    splits = split_folders(here)
    if train_is_a_class(here, splits) and not _sidecars_in(splits["train"].listing):
        splits = {}
    if bool(splits) != with_splits:
        return None
    places = splits or {split_of_whole(here.name): SplitFolder(here, "")}
    lists: _Lists = {}
    try:
        for split, place in places.items():
            lists |= _read_sidecars(place.listing, split if splits else None, [here, top], choices)
        if not lists:
            return None
        multi_label = choices.tags.multi_label
        labels = LabelList(with_classes(lists, choices.tags) if multi_label else lists)
        if not (multi_label or choices.label_column or any(is_flat(each.listing) for each in places.values())):
            if not (_differs(labels, places) or choices.split_column not in (None, NO_COLUMN)):
                return None
            log.info("The classes and splits are taken from %s. %s", some_of(lists, 2), _TO_IGNORE_SIDECARS)
        if not multi_label:
            refuse_tags((row.label for rows in lists.values() for row in rows), choices.tags, labels.location)
    except UserError as error:
        raise UserError(f"{error} {_TO_IGNORE_SIDECARS}") from None
    source = (splits and find_split_folders(here, labels)) or without_splits(here, labels)
    source.form = f"images with their labels in {next(name for name in SIDECARS if name in min(lists).lower())}"
    source.has_sidecar = True
    source.multi_label = multi_label
    return source


def _sidecars_in(listing: Listing) -> list[File]:
    return [file for name in SIDECARS if (file := listing.file(name))]


def _read_sidecars(images: Listing, split: str | None, above: list[Listing], choices: Choices) -> _Lists:
    """Read the lists for a split's `images`: its own, or else one `above` it, or else one in each of its folders."""
    needed = bool(choices.label_column) or choices.tags.multi_label or is_flat(images)
    if choices.folders_decide and not needed:
        return {}

    def read(holder: Listing, split: str | None, prefix: str = "") -> _Lists:
        lists = {}
        for file in _sidecars_in(holder):
            columns = choices.label_column, choices.split_column
            table = read_table(file, choices.tags)
            rows = list(label_rows(table, *columns, chosen_by_user=False, beside_classes=not needed))
            if rows or needed:
                lists[file.location] = [LabelRow(prefix + row.name, row.label, row.split or split) for row in rows]
        if len(lists) > 1:
            raise UserError(f"Both {' and '.join(lists)} give labels. Choose one with --labels.")
        return lists

    for holder in {each.location: each for each in (images, *above)}.values():
        if lists := read(holder, split if holder.location == images.location else None):
            return lists
    # Listing every class folder of a large set is slow, so the first one decides.
    if len(images.folders) > 1 and _sidecars_in(images.folders[0].listing()):
        for folder in images.folders:
            lists |= read(folder.listing(), split, f"{folder.name}/")
    return lists


def _differs(labels: LabelList, places: Mapping[str, SplitFolder]) -> bool:
    fits = False
    differs = False
    unlisted = None
    for split, (listing, prefix, _) in places.items():
        position = {folder.name: str(label) for label, folder in enumerate(listing.folders)}
        for path, _ in listing.walk_images():
            if row := labels.row_for(prefix + path, split):
                folder = path.partition("/")[0]
                fits = True
                differs |= row.split not in (None, split) or row.label not in (
                    "",
                    composed(folder),
                    position.get(folder),
                )
            else:
                unlisted = unlisted or prefix + path
    if not fits:
        log.warning("%s is not read, since its rows fit no image. To insist, give it to --labels.", labels.location)
    if differs and unlisted:
        raise UserError(f"{labels.location} differs from the folders, and has no row for {unlisted}. Add one.")
    return differs


def find_split_lists(here: Listing, beside: Sequence[File], choices: Choices) -> Source | None:
    """Read the class folders `here` with their published split, if that is among their files or those `beside` them."""
    files = [*beside, *here.files]
    if choices.split_column == NO_COLUMN or is_flat(here):
        return None
    if not any(lists_held_out_images(file.name) for file in files):
        unread = [file.location for file in files if _may_be_a_split(file.name)]
        if unread and split_of_whole(here.name) == "train":
            log.warning(
                "All the images are packed, whatever %s may say of splits. To keep to a split, give a list for each of "
                "its parts with --labels.",
                some_of(unread, 3),
            )
        return None
    if choices.folders_decide:
        log.warning("The store was packed without the split lists of this set. To use them, pack into a new folder.")
        return None
    require_classes(here.location, [folder.name for folder in here.folders])
    rows = _by_id(files) or {file.location: list(_rows(file, split)) for split, file in _by_split(files).items()}
    has_train = any(row.split == "train" for each in rows.values() for row in each)
    lists = LabelList(rows, unlisted="leave" if has_train else "keep", tests_validate=choices.tests_validate)
    if not any((row := lists.row_for(path, "val")) and row.split != "train" for path, _ in here.walk_images()):
        log.warning("%s is not read, since it holds out none of the images in %s.", lists.location, here.location)
        return None
    log.info("The splits are taken from %s. %s", lists.location, TO_IGNORE_SPLITS)
    whole = {split_of_whole(here.name): SplitFolder(here, "", lists)}
    source = Folders(whole, lists, "class folders with split lists", Classes())
    source.has_sidecar = True
    return source


def pictures_in(root: Listing) -> Listing | None:
    """Return the one folder that holds a set's pictures, if the others hold only its annotations."""
    named = any(each.name.lower() in _IMAGES for each in root.folders)
    candidates = (each.listing() for each in root.folders if not (named and each.name.lower() in _MASKS))
    found = list(islice(filter(Listing.has_images, candidates), 2))
    if len(root.folders) < 2 or len(found) != 1 or root.images or split_named(found[0].name):
        return None
    inner = found[0]
    others = [each.listing() for each in root.folders if each.name != inner.name]
    if inner.name.lower() not in _IMAGES and (inner.images or not all(each.files or each.folders for each in others)):
        return None  # a class, beside classes that lack their images
    if inner.images and not inner.folders:
        raise UserError(f"{inner.location} has no class folders. Give it as SRC, and its classes with --labels FILE.")
    log.info("The pictures are taken from %s/, and none from %s.", inner.name, some_of(f"{f.name}/" for f in others))
    return inner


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
                f"an image's path on each line. {TO_IGNORE_SPLITS}"
            )
        chosen[split] = readable[0]
    return chosen


def _rows(file: File, split: str) -> Iterator[LabelRow]:
    table = read_table(file)
    if paths := table.paths():
        yield from (LabelRow(path, "", split) for path in paths)
        return
    for position, (_, cells) in enumerate(table):
        if (name := next(filter(is_image, cells), None)) or position or "/" in cells[0]:  # or else it is a header
            yield LabelRow(name or cells[0], "", split)


def _by_id(files: Sequence[File]) -> _Lists | None:
    """CUB-200-2011 and NABirds give each image an id in one file, and each id a 1 for training in another."""
    by_name = {file.name.lower(): file for file in files}
    if not (splits := by_name.get(SPLITS_BY_ID)):
        return None
    paths = _pairs(by_name["images.txt"]) if "images.txt" in by_name else {}
    marks = _pairs(splits)
    if not marks.keys() <= paths.keys() or not set(marks.values()) <= {"0", "1"}:
        raise UserError(
            f"{splits.location} needs an id and a 0 or 1 on each line, and an images.txt with each id's path. "
            f"Download the set again. {TO_IGNORE_SPLITS}"
        )
    return {
        splits.location: [LabelRow(paths[key], "", "train" if mark == "1" else "test") for key, mark in marks.items()]
    }


def _pairs(file: File) -> dict[str, str]:
    lines = (line.strip().split(None, 1) for line in read_text(file).split("\n"))
    return {words[0]: words[-1] for words in lines if words}
