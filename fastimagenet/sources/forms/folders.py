"""Folders of images, on a disk, on S3 or in a zip: one folder a class, or any layout with a list of labels."""

import logging
import random
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from fastimagenet.errors import UserError, some_of
from fastimagenet.sources.base import SAMPLES_PER_SPLIT, Classes, Source, SourceImage, SplitSurvey, Survey
from fastimagenet.sources.containers.base import File, Listing
from fastimagenet.sources.forms import devkit
from fastimagenet.sources.label_lists import LabelList
from fastimagenet.sources.names import composed, only_wraps, split_named, split_of_whole, splits_of_folders

log = logging.getLogger(__name__)


class SplitFolder(NamedTuple):
    listing: Listing
    prefix: str  # of its images' names
    labels: LabelList | None = None  # without them, its folders are the classes


class Folders(Source):
    def __init__(self, form: str, splits: Mapping[str, SplitFolder], classes: Classes | None = None) -> None:
        super().__init__(form, classes)
        self._splits = dict(sorted(splits.items()))

    def survey(self) -> Survey:
        survey = {split: self._survey(split, folder) for split, folder in self._splits.items()}
        if self.label_file:
            for labels in {folder.labels for folder in self._splits.values() if folder.labels}:
                labels.warn_of_doubts()
        return survey

    def images(self) -> Iterator[SourceImage]:
        for split, folder in self._splits.items():
            for name, class_name, file in _files(folder):
                yield SourceImage(split, name, class_name, file.nbytes, file)

    def _survey(self, split: str, folder: SplitFolder) -> SplitSurvey:
        counts: Counter[str] = Counter()
        drawn: list[tuple[str, str, File]] = []
        chance = random.Random(0)
        for seen, found in enumerate(_files(folder)):
            counts[found[1]] += 1
            if seen < SAMPLES_PER_SPLIT:
                drawn.append(found)
            elif (slot := int(chance.random() * (seen + 1))) < SAMPLES_PER_SPLIT:
                drawn[slot] = found
        if not counts:
            raise UserError(f"No images in {folder.listing.location}. Add its images, or remove it.")
        samples = [SourceImage(split, name, class_name, file.nbytes, file) for name, class_name, file in drawn]
        return SplitSurvey(counts.total(), samples, dict(counts))


def _files(folder: SplitFolder) -> Iterator[tuple[str, str, File]]:
    listing, prefix, labels = folder
    if labels:
        yield from ((name, labels.class_of(name), file) for name, file in listing.walk_images(prefix))
        return
    if listing.images:
        raise unlabelled(listing.location, [file.name for file in listing.images])
    for class_folder in listing.folders:
        inner, class_name, name = class_folder.listing(), composed(class_folder.name), None
        for name, file in inner.walk_images(f"{prefix}{inner.name}/"):
            yield name, class_name, file
        if name is None:
            raise UserError(f"No images in the class folder {inner.location}. Add its images, or remove it.")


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
    if not splits or (not labels and _train_is_a_class(here, splits)):
        return None
    packed = {folder.prefix.partition("/")[0] for folder in splits.values()}
    if left_out := [f"{each.name}/" for each in here.folders if each.name not in packed]:
        log.info("Leaving out %s: only the training and validation folders are packed.", some_of(left_out))
    flat = [split for split, folder in splits.items() if folder.listing.images]
    if labels:
        splits |= {split: splits[split]._replace(labels=labels) for split in flat or splits}
        return Folders("images with a list of labels", splits, Classes(numbered=True))
    if "val" in flat and (kit := devkit.read_beside(here)):
        splits["val"] = splits["val"]._replace(labels=kit.labels)
        return Folders("unpacked ImageNet with the devkit", splits, kit.classes)
    return Folders("class folders", splits)


def _train_is_a_class(here: Listing, splits: Mapping[str, SplitFolder]) -> bool:
    """Return whether the folder `train` is a class, as it is beside `bus` and `boat`."""
    others = (folder.listing() for folder in here.folders if not split_named(folder.name))
    return list(splits) == ["train"] and bool(splits["train"].listing.images) and any(map(Listing.has_images, others))


def without_splits(here: Listing, labels: LabelList | None) -> Source:
    """Read a folder as one split: validation if its name says so, and otherwise training."""
    split = split_of_whole(here.name)
    if labels:
        return Folders("images with a list of labels", {split: SplitFolder(here, "", labels)}, Classes(numbered=True))
    if not here.images:
        check_are_classes(here.location, [folder.name for folder in here.folders])
        for inner in (folder.listing() for folder in here.folders):
            if len(split_folders(inner)) == 2:
                raise UserError(f"{inner.location} is a set of its own, not a class. Give that folder as SRC.")
    return Folders("class folders", {split: SplitFolder(here, "")})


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
