"""Folders of images, on a disk, on S3 or in a zip: one folder a class, or any layout with a list of labels."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from fastimagenet.data.sources import devkit
from fastimagenet.data.sources.base import SAMPLES_PER_SPLIT, Classes, Source, SourceImage, SplitSurvey, Survey
from fastimagenet.data.sources.containers import File, Listing
from fastimagenet.data.sources.imagenet import WNID
from fastimagenet.data.sources.label_lists import LabelList
from fastimagenet.data.sources.layouts import ClassReader, is_under_letter, mark_validation_set
from fastimagenet.data.sources.names import only_wraps, split_named, split_of_whole, splits_of_folders
from fastimagenet.errors import UserError, some_of

log = logging.getLogger(__name__)


class SplitFolder(NamedTuple):
    listing: Listing
    prefix: str  # of its images' names
    labels: LabelList | None = None  # without them, its folders are the classes


class _Found(NamedTuple):
    split: str
    class_name: str
    name: str
    file: File

    def image(self) -> SourceImage:
        """Asking a file's size costs a system call, so a survey does this only for its samples."""
        return SourceImage(self.split, self.name, self.class_name, self.file.nbytes, self.file)


class _Tally:
    """Counts a split's images by class, and draws a fair sample of them."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._drawn: list[_Found] = []
        self._seen = 0
        self._chance = random.Random(0)

    def add(self, found: _Found) -> None:
        self._counts[found.class_name] += 1
        self._seen += 1
        if self._seen <= SAMPLES_PER_SPLIT:
            self._drawn.append(found)
        elif (slot := int(self._chance.random() * self._seen)) < SAMPLES_PER_SPLIT:
            self._drawn[slot] = found

    def survey(self) -> SplitSurvey:
        return SplitSurvey(self._seen, [found.image() for found in self._drawn], dict(self._counts))


class Folders(Source):
    def __init__(self, form: str, splits: Mapping[str, SplitFolder], classes: Classes | None = None) -> None:
        super().__init__(form, classes)
        self._splits = dict(sorted(splits.items()))
        self._readers = {
            split: ClassReader(
                folder.listing.location, (self.has_sidecar or not folder.labels) and _has_letter_folders(folder.listing)
            )
            for split, folder in self._splits.items()
        }

    def survey(self) -> Survey:
        tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
        for found in self._files():
            tallies[found.split].add(found)
        if self._splits and not tallies:
            raise UserError(f"The list puts every image of {self.location} in the test split. Give other labels.")
        for reader in self._readers.values():
            reader.warn_of_doubts()
        return {split: tally.survey() for split, tally in sorted(tallies.items())}

    def images(self) -> Iterator[SourceImage]:
        return (found.image() for found in self._files())

    def _files(self) -> Iterator[_Found]:
        for split, (listing, prefix, labels) in self._splits.items():
            name = None
            for path, file in listing.walk_images() if labels else _in_class_folders(listing):
                name = prefix + path
                where, class_name = labels.place(name, split, in_split_folder=bool(prefix)) if labels else (split, "")
                if where == "test":
                    continue
                if not (class_name := class_name or self._readers[split].class_of(path.split("/")) or ""):
                    raise unlabelled(listing.location, [path, *(f.name for f in listing.images if f.name != path)])
                yield _Found(where, class_name, name, file)
            if name is None:
                raise UserError(f"No images in {listing.location}. Add its images, or remove it.")


class ListedFolders(Folders):
    """Folders of which some or all have their labels in the user's list."""

    def __init__(self, splits: Mapping[str, SplitFolder], labels: LabelList) -> None:
        classes = Classes(numbered=True, first_validation=labels.first_validation_classes())
        super().__init__("images with a list of labels", splits, classes)
        self._labels = labels

    def survey(self) -> Survey:
        survey = super().survey()
        self._labels.warn_of_doubts()
        names = self._labels.folders_by_label()
        mixed = any(not each.labels or is_flat(each.listing) for each in self._splits.values())
        if names and (mixed or all(map(WNID.fullmatch, names))):  # as Caffe's train.txt numbers its class folders
            self.classes.names = names
        return survey


def _in_class_folders(listing: Listing) -> Iterator[tuple[str, File]]:
    yield from ((file.name, file) for file in listing.images)
    for class_folder in listing.folders:
        inner = class_folder.listing()
        path = None
        for path, file in inner.walk_images(f"{inner.name}/"):
            yield path, file
        if path is None:
            raise UserError(f"No images in the class folder {inner.location}. Add its images, or remove it.")


def _has_letter_folders(listing: Listing) -> bool:
    return all(len(folder.name) == 1 for folder in listing.folders) and all(
        not letter.images and all(is_under_letter([letter.name, each.name]) for each in letter.folders)
        for letter in (folder.listing() for folder in listing.folders)
    )


def is_flat(listing: Listing) -> bool:
    """Return whether there are images that no folders tell apart."""
    return bool(listing.images) or (len(listing.folders) == 1 and is_flat(listing.folders[0].listing()))


def unlabelled(location: str, names: list[str]) -> UserError:
    remedy = "Put each image in a folder named for its class, or give their classes with --labels FILE."
    if names[0].startswith("ILSVRC2012_val_"):
        remedy = (
            f"Give a folder that holds {devkit.NAME}.tar.gz and either val/ or ILSVRC2012_img_val.tar, "
            "or give --labels LOC_val_solution.csv."
        )
    return UserError(f"{location} has images outside any class folder ({some_of(names, 2)}). {remedy}")


def split_folders(here: Listing) -> dict[str, SplitFolder]:
    """The training and validation folders of `here`, if images are in them."""
    splits: dict[str, SplitFolder] = {}
    split_of = splits_of_folders([folder.name for folder in here.folders])
    for folder in here.folders:
        if (split := split_of.get(folder.name)) and split != "test":
            if split in splits:
                raise UserError(
                    f"Both {splits[split].prefix} and {folder.name}/ in {here.location} look like the {split} split. "
                    "Keep one."
                )
            splits[split] = _unwrapped(folder.listing(), split)
    return splits if any(folder.listing.has_images() for folder in splits.values()) else {}


def _unwrapped(outer: Listing, split: str) -> SplitFolder:
    if len(outer.folders) == 1 and not outer.images and only_wraps(outer.folders[0].name, split):
        inner = outer.folders[0].listing()
        if inner.folders and not inner.images:
            return SplitFolder(inner, f"{outer.name}/{inner.name}/")
    return SplitFolder(outer, f"{outer.name}/")


def find(here: Listing, labels: LabelList | None = None) -> Source | None:
    splits = split_folders(here)
    if not splits or (not labels and train_is_a_class(here, splits)):
        return None
    packed = {folder.prefix.partition("/")[0] for folder in splits.values()}
    if left_out := [f"{each.name}/" for each in here.folders if each.name not in packed]:
        log.info("Leaving out %s: only the training and validation folders are packed.", some_of(left_out))
    if labels:
        splits |= {split: splits[split]._replace(labels=labels) for split in _listed_splits(splits, labels)}
        return ListedFolders(splits, labels)
    if "val" in splits and splits["val"].listing.images and (kit := devkit.read_beside(here)):
        splits["val"] = splits["val"]._replace(labels=kit.labels)
        return Folders("unpacked ImageNet with the devkit", splits, kit.classes)
    return Folders("class folders", splits)


def _listed_splits(splits: Mapping[str, SplitFolder], labels: LabelList) -> list[str]:
    """Return the splits that the list is for. One that is in class folders can do without, as Caffe's train/ does."""
    flat = [split for split, folder in splits.items() if is_flat(folder.listing)]
    if len(flat) == len(splits) or (not flat and None in labels.counts):
        return list(splits)

    def rows(split: str) -> Iterator[object]:
        return (labels.row_for(name, split) for name, _ in splits[split].listing.walk_images(splits[split].prefix))

    # A row `1.jpg` that is for val/1.jpg also fits train/cat/1.jpg.
    taken = {None, *(row for split in flat for row in rows(split))}
    has_more = sum(labels.counts.values()) >= len(taken)  # otherwise a large train/ need not be listed
    return [
        split
        for split in splits
        if split in (*flat, *labels.counts) or (has_more and any(row not in taken for row in rows(split)))
    ]


def train_is_a_class(here: Listing, splits: Mapping[str, SplitFolder]) -> bool:
    """Return whether the folder `train` is a class, as it is beside `bus` and `boat`."""
    others = (folder.listing() for folder in here.folders if not split_named(folder.name))
    return list(splits) == ["train"] and bool(splits["train"].listing.images) and any(map(Listing.has_images, others))


def without_splits(here: Listing, labels: LabelList | None) -> Source:
    """Read a folder as one split: validation if its name says so, and otherwise training."""
    # A list that names splits knows better than a folder's name.
    split = split_of_whole(here.name)
    names = [] if labels and any(labels.counts) else [here.name]
    if not labels and not here.images:
        check_are_classes(here.location, [folder.name for folder in here.folders])
        for inner in (folder.listing() for folder in here.folders):
            if len(split_folders(inner)) == 2:
                raise UserError(f"{inner.location} is a set of its own, not a class. Give that folder as SRC.")
    whole = {split: SplitFolder(here, "", labels)}
    source = ListedFolders(whole, labels) if labels else Folders("class folders", whole)
    return mark_validation_set(source, (image.class_name for image in source.images()), *names)


def check_are_classes(location: str, names: Collection[str]) -> None:
    """Refuse the folders of a set without splits if they cannot be its classes."""
    if len(names) < 2 or all(map(split_named, names)):
        raise UserError(
            f"{location} has all its images in {some_of(f'{name}/' for name in names)}, which tells no classes apart. "
            "Put each image in a folder named for its class, or give their classes with --labels FILE."
        )
    if len(splits := splits_of_folders(names)) > 1 and not any(map(split_named, splits)):
        raise UserError(
            f"{some_of(sorted(splits))} in {location} are splits, not classes. Unpack it, and give the folder."
        )
