"""Recognising the form of an image set."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fastimagenet.data.sources import folders, layouts, official, published
from fastimagenet.data.sources.base import Source
from fastimagenet.data.sources.containers import (
    File,
    Folder,
    Listing,
    LocalFile,
    LocalFolder,
    RemoteFolder,
    open_zip,
    read_text,
)
from fastimagenet.data.sources.label_lists import LabelList, read_label_lists
from fastimagenet.data.sources.lmdbs import find_lmdbs
from fastimagenet.data.sources.names import is_zip, sole_split_mentioned, split_named
from fastimagenet.data.sources.published import Choices
from fastimagenet.data.sources.shards import find_parquet, find_webdataset
from fastimagenet.data.sources.tables import NO_COLUMN
from fastimagenet.data.sources.tags import NO_SEPARATOR, ONE_LABEL, TagOptions
from fastimagenet.errors import UserError, some_of
from fastimagenet.storage import location_of
from fastimagenet.storage.s3 import S3Prefix
from fastimagenet.utils.files import user_path

_CONVERT = 'Convert it to WebDataset shards, as "Other formats" in docs/reference/data-sources.md shows.'
_FORMATS = (  # the pattern of a file's name, what it is, and the remedy
    (r".*\.tfrec(ords?)?([-.].*)?|(train|val\w*)-\d+-of-\d+", "a TFRecord file", _CONVERT),
    (r".*\.rec", "an MXNet RecordIO file", _CONVERT),
    (r".*\.arrow", "an Arrow file of Hugging Face's datasets", "Load it with datasets, and save it with to_parquet."),
    (r".*\.(beton|ffcv)", "an FFCV file", "Give the images that it was written from."),
)
_MOST_FOLDERS = 12


def open_source(
    location: str | Path,
    labels: Path | Sequence[Path] | None = None,
    *,
    label_column: str | None = None,
    split_column: str | None = None,
    folders_decide: bool = False,
    tests_validate: bool = True,
    tags: TagOptions = ONE_LABEL,
    store: Path | None = None,
) -> Source:
    """The image set at a path or an s3:// address. `labels` are lists that give each image its class.

    With `folders_decide`, a list that merely lies beside class folders is not read.
    With `tests_validate`, a list of test images gives the validation split if nothing else does.
    `store` is where it will be packed, which must not pass for a class if it is inside the set.
    """
    if tags.separator not in (None, NO_SEPARATOR) and not tags.multi_label:
        raise UserError("--label-separator separates the classes of one image. Add --multi-label, or leave it out.")
    location, folder, file = _locate(str(location), store)
    paths = list(dict.fromkeys(path.absolute() for path in ([labels] if isinstance(labels, Path) else labels or ())))
    # One list is for all the images, whatever it is called: Kaggle's train.csv also has those held out from it.
    lists: dict[File, str | None] = {
        LocalFile(path.name, str(path)): _split_of_list(path) if len(paths) > 1 else None for path in paths
    }
    label_list = None
    if lists:
        label_list = read_label_lists(lists, label_column, split_column, tests_validate=tests_validate, tags=tags)
    choices = Choices(label_column, split_column, folders_decide, tests_validate, tags)
    source = _find(official.with_its_labels(file, folder) if file else folder.listing(), label_list, choices)
    if tags.multi_label and not (paths or source.multi_label):
        raise UserError(
            f"{location} is {source.form}, with one class for each image. For a multi-label store, add --labels FILE."
        )
    if not (paths or source.has_sidecar):
        if label_column not in (None, "", NO_COLUMN, source.label_column):
            raise UserError(f"{location} is {source.form}, with no columns. Add --labels FILE, or omit --label-column.")
        if split_column not in (None, "", NO_COLUMN):
            raise UserError(f"{location} is {source.form}, with no list. Add --labels FILE, or omit --split-column.")
        if isinstance(folder, LocalFolder) and not (file or split_column):
            published.warn_if_beside(folder)
    source.location = location
    source.label_files = paths
    source.label_list = label_list
    source.label_column = label_column
    source.split_column = split_column
    source.multi_label = tags.multi_label
    source.label_separator = tags.separator
    return source


def _find(here: Listing, labels: LabelList | None, choices: Choices, beside: Sequence[File] = ()) -> Source:
    """`beside` are the files around `here`, in the folders that wrap it."""
    here = _hub_snapshot(here) or here
    if labels:
        source = official.find_class_tars(here, labels) or folders.find_split_folders(here, labels)
    else:
        # Split folders say more than any stray file. Tars come before them only to supply a split that is not unpacked.
        source = (
            official.find_kaggle(here)
            or official.find_tiny(here)
            or official.find_class_tars(here)
            or official.find_official(here)
            or published.find_sidecars(here, choices, with_splits=True)
            or folders.find_split_folders(here)
            or find_lmdbs(here)
            or find_parquet(here, choices.label_column, choices.tags)
            or find_webdataset(here, choices.tags)
            or published.find_sidecars(here, choices, with_splits=False)
        )
    if source:
        return source
    if inner := layouts.wrapped(here, bool(labels)) or (None if labels else published.pictures_in(here)):
        name = f"{here.name}/{inner.name}" if layouts.VALIDATION_SET.search(here.name) else inner.name
        around = (file for each in here.folders if each.name != inner.name for file in each.listing().files)
        return _find(replace(inner, name=name), labels, choices, [*beside, *here.files, *around])
    if here.has_images():
        source = None if labels else published.find_split_lists(here, beside, choices)
        return source or folders.without_splits(here, labels)
    if zips := [open_zip(file) for file in here.files if is_zip(file.name)]:
        if len(zips) > 1 and not all(split_named(each.name) for each in zips):
            raise UserError(
                f"{here.location} holds several zips ({some_of(each.name for each in zips)}). Give one as SRC."
            )
        return _find(replace(here, folders=zips, files=[]) if zips[1:] else zips[0].listing(), labels, choices)
    ignore_splits = choices.folders_decide or choices.split_column == NO_COLUMN
    if source := official.find_kaggle_tar(here, labels) or folders.find_tars(here, labels, ignore_splits):
        return source
    _refuse_other_formats(here)
    held = some_of([*(f"{each.name}/" for each in here.folders), *(each.name for each in here.files)]) or "nothing"
    raise UserError(
        f"Found no image set in {here.location}, which holds {held}. Give class folders (loose, or in a tar or zip), "
        "the official ImageNet tars, Kaggle's download, parquet or WebDataset shards, LMDBs, or images with --labels."
    )


def _locate(address: str, store: Path | None) -> tuple[str, Folder, File | None]:
    """Return the address in full, and the folder that is there, or else the file and the folder that holds it."""
    if isinstance(remote := location_of(address), S3Prefix):
        if remote.is_folder():
            return address, RemoteFolder(remote), None
        if file := remote.as_file():
            return address, RemoteFolder(remote.parent), file
    elif "://" in address:
        raise UserError(f"{address} is neither a path nor an s3:// address. Download it first, and give its path.")
    elif os.path.exists(user_path(address)):
        path = Path(os.path.abspath(user_path(address)))
        if path.is_dir():
            return str(path), LocalFolder(path.name, str(path), os.path.realpath(store) if store else None), None
        return str(path), LocalFolder(path.parent.name, str(path.parent)), LocalFile(path.name, str(path))
    raise UserError(f"{address} does not exist. Give a folder or an archive of images.")


def _split_of_list(path: Path) -> str | None:
    return sole_split_mentioned(path.name) or split_named(path.parent.name)


def _hub_snapshot(here: Listing) -> Listing | None:
    """Return the files of the one data set in Hugging Face's cache, if `here` is the cache or its folder in it."""
    hub = here.below("hub") or here
    if sets := [folder for folder in hub.folders if folder.name.startswith("datasets--")]:
        if len(sets) > 1:
            raise UserError(f"{hub.location} holds {some_of(each.name for each in sets)}. Give one of them as SRC.")
        here = sets[0].listing()
    if not (here.name.startswith("datasets--") and (snapshots := here.below("snapshots"))):
        return None
    revisions = [folder.name for folder in snapshots.folders]
    if (
        (refs := here.below("refs"))
        and (main := refs.file("main"))
        and (current := read_text(main).strip()) in revisions
    ):
        revisions = [current]
    if len(revisions) != 1 or not (files := snapshots.below(*revisions)):
        raise UserError(f"{snapshots.location} holds {len(revisions)} revisions. Give one revision's folder as SRC.")
    return replace(files, name=here.name)


def _refuse_other_formats(here: Listing, depth: int = 4) -> None:
    for file in here.files:
        for pattern, what, remedy in _FORMATS:
            if re.fullmatch(pattern, file.name.lower()):
                raise UserError(f"{file.location} is {what}, which prep does not read. {remedy}")
    for folder in here.folders[:_MOST_FOLDERS] if depth else ():
        _refuse_other_formats(folder.listing(), depth - 1)
