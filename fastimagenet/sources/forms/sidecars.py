"""Label lists that lie beside the images under a known name, as Hugging Face and Roboflow keep them."""

import logging
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fastimagenet.errors import UserError, some_of
from fastimagenet.sources.base import Source
from fastimagenet.sources.containers.base import File, Listing
from fastimagenet.sources.forms import folders
from fastimagenet.sources.forms.folders import SplitFolder
from fastimagenet.sources.label_lists import LabelList
from fastimagenet.sources.label_rows import NO_COLUMN, ONE_HOT_FILE, Row, has_label_or_split, label_rows
from fastimagenet.sources.names import composed, split_named, split_of_whole
from fastimagenet.sources.tables import Table, read_text

NAMES = ("metadata.csv", "metadata.jsonl", ONE_HOT_FILE)
_TO_IGNORE = "To take the folders as the classes, give --label-column none."

log = logging.getLogger(__name__)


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


def find(here: Listing, choices: Choices, *, with_splits: bool) -> Source | None:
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
    source.form, source.has_sidecar = f"images with their labels in {sidecars[0].file.name}", True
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


def _rows(sidecar: _Sidecar, choices: Choices) -> Iterator[Row]:
    table = Table(read_text(sidecar.file), sidecar.file.location)
    columns = choices.label_column, choices.split_column
    for name, label, split in label_rows(table, *columns, chosen_by_user=False, beside_classes=not sidecar.needed):
        yield Row(sidecar.prefix + name, label, split or sidecar.split)


def _read(sidecars: list[_Sidecar], choices: Choices) -> LabelList | None:
    lists = {each.file.location: rows for each in sidecars if (rows := list(_rows(each, choices))) or each.needed}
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
    fits, differs, unlisted = False, False, None
    for split, (listing, prefix, _) in places.items():
        position = {folder.name: str(label) for label, folder in enumerate(listing.folders)}
        for path, _ in listing.walk_images():
            if found := labels.peek(prefix + path, split):
                folder, fits = path.partition("/")[0], True
                differs |= found[0] != split or found[1] not in ("", composed(folder), position.get(folder))
            else:
                unlisted = unlisted or prefix + path
    if not fits:
        log.warning("%s is not read, since its rows fit no image. To insist, give it to --labels.", labels.location)
    if differs and unlisted:
        raise UserError(f"{labels.location} differs from the folders, and has no row for {unlisted}. Add one.")
    return differs
