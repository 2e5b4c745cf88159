"""A data set as it unpacks: class folders, perhaps in `images/` beside folders of text, and lists of its splits."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fastimagenet.data.sources import folders
from fastimagenet.data.sources.base import Classes, Source, Survey
from fastimagenet.data.sources.class_lists import parse_titles
from fastimagenet.data.sources.containers import File, Folder, Listing, LocalFolder
from fastimagenet.data.sources.folders import Folders, SplitFolder, check_are_classes, is_flat, split_folders
from fastimagenet.data.sources.label_lists import (
    NO_COLUMN,
    ONE_HOT_FILE,
    LabelList,
    Row,
    has_label_or_split,
    label_rows,
)
from fastimagenet.data.sources.names import (
    LIST_SUFFIXES,
    SPLITS_BY_ID,
    composed,
    is_image,
    lists_held_out_images,
    split_named,
    split_of_list,
    split_of_whole,
)
from fastimagenet.data.sources.tables import Table, read_text
from fastimagenet.errors import UserError, some_of

log = logging.getLogger(__name__)


NAMES = ("metadata.csv", "metadata.jsonl", ONE_HOT_FILE)
_TO_IGNORE = "To take the folders as the classes, give --label-column none."


class Choices(NamedTuple):
    """What the user, or the store that is being extended, has settled."""

    label_column: str | None = None
    split_column: str | None = None
    folders_decide: bool = False  # where there are class folders
    tests_validate: bool = True  # a list of test images serves for validation, if there is no other


class _Sidecar(NamedTuple):
    file: File
    split: str | None
    prefix: str  # of the folder that its rows start from, within the split
    needed: bool  # its images have no class folders, or the user named its column of classes


def find_sidecars(here: Listing, choices: Choices, *, with_splits: bool) -> Source | None:
    if choices.label_column == NO_COLUMN:
        return None
    top = here
    while _files_in(top) and (inner := _wrapped(here)):
        here = inner
    splits = folders.split_folders(here)
    if splits and not _files_in(next(iter(splits.values())).listing) and folders.train_is_a_class(here, splits):
        splits = {}
    if bool(splits) != with_splits:
        return None
    places = splits or {split_of_whole(here.name): SplitFolder(here, "")}
    found = [
        each for split, place in places.items() for each in _for(place, split if splits else None, here, top, choices)
    ]
    # A list that several splits share is needed if any of them needs it.
    sidecars = list({each.file.location: each for each in sorted(found, key=lambda each: each.needed)}.values())
    if any(each.needed for each in sidecars):
        labels: LabelList | None = _read(sidecars, choices)
    else:
        labels = _beside_class_folders(sidecars, places, choices)
    if not labels:
        return None
    source = (splits and folders.find(here, labels)) or folders.without_splits(here, labels)
    source.form = f"images with their labels in {sidecars[0].file.name}"
    source.has_sidecar = True
    return source


def _wrapped(here: Listing) -> Listing | None:
    if len(here.folders) != 1 or split_named(here.folders[0].name) or folders.is_flat(here):
        return None
    return here.folders[0].listing()


def _files_in(listing: Listing) -> list[File]:
    return [file for name in NAMES if (file := listing.file(name))]


def _for(place: SplitFolder, split: str | None, here: Listing, top: Listing, choices: Choices) -> list[_Sidecar]:
    """Return the lists for a split's images: its own, or else one above it, or else one in each of its folders."""
    listing = place.listing
    asked = bool(choices.label_column or choices.split_column not in (None, NO_COLUMN))

    def among(holder: Listing, split: str | None, prefix: str = "") -> list[_Sidecar]:
        if not (files := _files_in(holder)):
            return []
        needed = bool(choices.label_column) or folders.is_flat(listing)
        files = [file for file in files if needed or asked or _is_about_labels(file)]
        if len(files) > 1 and (needed or not choices.folders_decide):
            raise UserError(f"{holder.location} has both {files[0].name} and {files[1].name}. Choose with --labels.")
        return [_Sidecar(file, split, prefix, needed) for file in files[:1]]

    if (
        found := among(listing, split)
        or (here is not listing and among(here, None))
        or (top is not here and among(top, None))
    ):
        return found
    # Listing every class folder of a large set is slow, so the first one decides.
    if len(listing.folders) > 1 and _files_in(listing.folders[0].listing()):
        return [each for folder in listing.folders for each in among(folder.listing(), split, f"{folder.name}/")]
    return []


def _is_about_labels(file: File) -> bool:
    try:
        return has_label_or_split(Table(read_text(file), file.location))
    except UserError as error:
        log.warning("The folders are taken as the classes, since a list beside them cannot be read. %s", error)
        return False


def _sidecar_rows(sidecar: _Sidecar, choices: Choices) -> Iterator[Row]:
    table = Table(read_text(sidecar.file), sidecar.file.location)
    columns = choices.label_column, choices.split_column
    for name, label, split in label_rows(table, *columns, chosen_by_user=False, beside_classes=not sidecar.needed):
        yield Row(sidecar.prefix + name, label, split or sidecar.split)


def _read(sidecars: list[_Sidecar], choices: Choices) -> LabelList | None:
    lists = {
        each.file.location: rows for each in sidecars if (rows := list(_sidecar_rows(each, choices))) or each.needed
    }
    return LabelList(lists) if lists else None


def _beside_class_folders(
    sidecars: list[_Sidecar], places: Mapping[str, SplitFolder], choices: Choices
) -> LabelList | None:
    """Return the lists if they are to be read, which they are if they say something else than the folders."""
    try:
        labels = _read(sidecars, choices)
        if not labels or not (_differs(labels, places) or choices.split_column not in (None, NO_COLUMN)):
            return None
    except UserError as error:
        if not choices.folders_decide:
            raise UserError(f"{error} {_TO_IGNORE}") from None
    where = some_of((each.file.location for each in sidecars), 2)
    if choices.folders_decide:
        log.warning("The store was packed by its folders, so %s is not read. To use it, pack into a new folder.", where)
        return None
    log.info("The classes and splits are taken from %s. %s", where, _TO_IGNORE)
    return labels


def _differs(labels: LabelList, places: Mapping[str, SplitFolder]) -> bool:
    fits = False
    differs = False
    unlisted = None
    for split, (listing, prefix, _) in places.items():
        position = {folder.name: str(label) for label, folder in enumerate(listing.folders)}
        for path, _ in listing.walk_images():
            if found := labels.peek(prefix + path, split):
                folder = path.partition("/")[0]
                fits = True
                differs |= found[0] != split or found[1] not in ("", composed(folder), position.get(folder))
            else:
                unlisted = unlisted or prefix + path
    if not fits:
        log.warning("%s is not read, since its rows fit no image. To insist, give it to --labels.", labels.location)
    if differs and unlisted:
        raise UserError(f"{labels.location} differs from the folders, and has no row for {unlisted}. Add one.")
    return differs


ANNOTATIONS = "val_annotations.txt"


def find_tiny(here: Listing) -> Source | None:
    val = here.below("val")
    if not val or not (annotations := val.file(ANNOTATIONS)) or not (splits := split_folders(here)):
        return None
    rows = [line.split() for line in read_text(annotations).split("\n") if line.strip()]  # name, wnid, box
    if short := [row[0] for row in rows if len(row) < 2]:
        raise UserError(f"{annotations.location} gives {short[0]} no class. Download it again.")
    # The labels hold also where a script has moved the images into class folders, and left images/ empty.
    splits["val"] = splits["val"]._replace(labels=LabelList({annotations.location: (Row(*row[:2]) for row in rows)}))
    words = here.file("words.txt")
    titles = parse_titles(read_text(words), words.location) if words else {}
    return Folders("Tiny ImageNet", splits, Classes(titles=titles))


TO_IGNORE = "To train on all the images, give --split-column none."
_IMAGES = ("images", "jpegimages")
_MASKS = ("annotations", "segmentations", "masks")  # pictures, but not the set's
_READABLE = (".txt", ".csv", ".tsv", ".lst")
_MAY_BE_A_SPLIT = re.compile(r"(?<![a-z])(test|val|valid|validation|splits?)(?![a-z])")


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
    inner = found[0]
    others = [each for each in root.folders if each.name != found[0].name]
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
