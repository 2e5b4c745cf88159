"""Which form a source has."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fastimagenet.data.sources import devkit, folders, lmdbs, official, published, shards, tarred
from fastimagenet.data.sources.base import Source
from fastimagenet.data.sources.containers import File, Folder, Listing, LocalFile, LocalFolder, RemoteFolder, open_zip
from fastimagenet.data.sources.label_lists import NO_COLUMN, LabelList, read_label_lists
from fastimagenet.data.sources.layouts import validation_set
from fastimagenet.data.sources.names import is_image, is_tar, is_zip, sole_split_mentioned, split_named
from fastimagenet.data.sources.published import Choices
from fastimagenet.data.sources.tables import read_text
from fastimagenet.errors import UserError, some_of
from fastimagenet.storage.s3 import S3Prefix, is_s3
from fastimagenet.utils.files import user_path

_CONVERT = 'Convert it to WebDataset shards, as "Other formats" in docs/data.md shows.'
_FORMATS = (  # the pattern of a file's name, what it is, and the remedy
    (r".*\.tfrec(ords?)?([-.].*)?|(train|val\w*)-\d+-of-\d+", "a TFRecord file", _CONVERT),
    (r".*\.rec", "an MXNet RecordIO file", _CONVERT),
    (r".*\.arrow", "an Arrow file of Hugging Face's datasets", "Load it with datasets, and save it with to_parquet."),
    (r".*\.(beton|ffcv)", "an FFCV file", "Give the images that it was written from."),
)
_MOST_FOLDERS = 12


def refuse_known(here: Listing, depth: int = 4) -> None:
    for file in here.files:
        for pattern, what, remedy in _FORMATS:
            if re.fullmatch(pattern, file.name.lower()):
                raise UserError(f"{file.location} is {what}, which prep does not read. {remedy}")
    for folder in here.folders[:_MOST_FOLDERS] if depth else ():
        refuse_known(folder.listing(), depth - 1)


def snapshot(here: Listing) -> Listing | None:
    """Return the files of the one data set in a cache, if `here` is the cache or that set's folder in it."""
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


def open_source(
    location: str | Path,
    labels: Path | Sequence[Path] | None = None,
    *,
    label_column: str | None = None,
    split_column: str | None = None,
    folders_decide: bool = False,
    tests_validate: bool = True,
    store: Path | None = None,
) -> Source:
    """The image set at a path or an s3:// address. `labels` are lists that give each image its class.

    With `folders_decide`, a list that merely lies beside class folders is not read.
    With `tests_validate`, a list of test images gives the validation split if nothing else does.
    `store` is where it will be packed, which must not pass for a class if it is inside the set.
    """
    location = str(location)
    if is_s3(location):
        folder, file = _locate_on_s3(S3Prefix.at(location))
    else:
        folder, file = _locate(location, store)
        location = os.path.abspath(location)
    paths = list(dict.fromkeys(path.absolute() for path in ([labels] if isinstance(labels, Path) else labels or ())))
    # One list is for all the images, whatever it is called: Kaggle's train.csv also has those held out from it.
    lists: dict[File, str | None] = {
        LocalFile(path.name, str(path)): _split_of_list(path) if len(paths) > 1 else None for path in paths
    }
    label_list = read_label_lists(lists, label_column, split_column, tests_validate=tests_validate) if lists else None
    choices = Choices(label_column, split_column, folders_decide, tests_validate)
    source = _find(_alone(file, folder) if file else folder.listing(), label_list, choices)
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
    return source


def _split_of_list(path: Path) -> str | None:
    return sole_split_mentioned(path.name) or split_named(path.parent.name)


def _locate_on_s3(location: S3Prefix) -> tuple[Folder, File | None]:
    if location.is_folder():
        return RemoteFolder(location), None
    if file := location.as_file():
        return RemoteFolder(location.parent), file
    raise UserError(f"{location.address} does not exist. Give the address of a folder or an archive of images.")


def _locate(location: str, store: Path | None) -> tuple[Folder, File | None]:
    if "://" in location:
        raise UserError(f"{location} is neither a path nor an s3:// address. Download it first, and give its path.")
    if not os.path.exists(user_path(location)):
        raise UserError(f"{location} does not exist. Give a folder or an archive of images.")
    path = Path(os.path.abspath(user_path(location)))
    if path.is_dir():
        return LocalFolder(path.name, str(path), os.path.realpath(store) if store else None), None
    return LocalFolder(path.parent.name, str(path.parent)), LocalFile(path.name, str(path))


def _alone(file: File, folder: Folder) -> Listing:
    """Return a listing of only `file`, and of the label files beside it if it is one of ImageNet's tars."""
    if is_tar(file.name) and official.is_kaggles(file):
        lists = [each for each in folder.listing().files if each.name in (official.SOLUTION, official.MAPPING)]
        return Listing("", file.location, [], [file, *lists])
    if not official.is_official(file):
        return Listing("", file.location, [], [file])
    beside = folder.listing()
    kit_folders = [each for each in beside.folders if devkit.is_devkit(each.name)]
    return Listing("", beside.location, kit_folders, [file, *(f for f in beside.files if devkit.is_devkit(f.name))])


def _find(here: Listing, labels: LabelList | None, choices: Choices, beside: Sequence[File] = ()) -> Source:
    """`beside` are the files around `here`, in the folders that wrap it."""
    here = snapshot(here) or here
    source = (
        official.find_class_tars(here, labels) or folders.find(here, labels)
        if labels
        else _self_labelled(here, choices)
    )
    if source:
        return source
    if inner := _wrapped(here, labels) or (None if labels else published.pictures_in(here)):
        name = f"{here.name}/{inner.name}" if validation_set(here.name) else inner.name
        return _find(replace(inner, name=name), labels, choices, [*beside, *published.files_beside(here, inner)])
    if here.has_images():
        return (None if labels else published.find(here, beside, choices)) or folders.without_splits(here, labels)
    if source := _archives(here, labels, choices):
        return source
    refuse_known(here)
    held = some_of([*(f"{each.name}/" for each in here.folders), *(each.name for each in here.files)]) or "nothing"
    raise UserError(
        f"Found no image set in {here.location}, which holds {held}. Give class folders (loose, or in a tar or zip), "
        "the official ImageNet tars, Kaggle's download, parquet or WebDataset shards, LMDBs, or images with --labels."
    )


def _self_labelled(here: Listing, choices: Choices) -> Source | None:
    # Split folders say more than any stray file. Tars come before them only to supply a split that is not unpacked.
    return (
        official.find_kaggle(here)
        or published.find_tiny(here)
        or official.find_class_tars(here)
        or official.find(here)
        or published.find_sidecars(here, choices, with_splits=True)
        or folders.find(here)
        or lmdbs.find(here)
        or shards.find_parquet(here, choices.label_column)
        or shards.find_webdataset(here)
        or published.find_sidecars(here, choices, with_splits=False)
    )


def _wrapped(here: Listing, labels: LabelList | None) -> Listing | None:
    """Return the single folder that `here` merely wraps, ignoring a stray picture or archive beside it."""
    if len(here.folders) != 1 or split_named(here.folders[0].name):
        return None
    inner = here.folders[0].listing()
    if not inner.has_images():
        return None if any(is_image(f.name) or is_tar(f.name) or is_zip(f.name) for f in here.files) else inner
    if folders.split_folders(inner):
        return inner
    return inner if labels is None and not here.images and inner.folders else None


def _archives(here: Listing, labels: LabelList | None, choices: Choices) -> Source | None:
    zips = [file for file in here.files if is_zip(file.name)]
    if not zips:
        ignore_splits = choices.folders_decide or choices.split_column == NO_COLUMN
        return official.find_kaggle_tar(here, labels) or tarred.find(here, labels, ignore_splits)
    inside = [open_zip(file) for file in zips]
    if len(inside) == 1:
        return _find(inside[0].listing(), labels, choices)
    if all(split_named(folder.name) for folder in inside):
        return _find(Listing(here.name, here.location, inside, []), labels, choices)
    raise UserError(f"{here.location} holds several zips ({some_of(file.name for file in zips)}). Give one as SRC.")
