"""Images in folders, loose or in tars: one folder a class, or any layout with a list of labels."""

import logging
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

from fastimagenet.data.sources import layouts, names
from fastimagenet.data.sources.base import (
    SAMPLES_PER_SPLIT,
    Classes,
    Source,
    SourceImage,
    SplitSurvey,
    Survey,
    survey_stream,
)
from fastimagenet.data.sources.containers import ArchiveFolder, File, Listing, LocalFile, members
from fastimagenet.data.sources.imagenet import DEVKIT, IMAGES, WNID
from fastimagenet.data.sources.label_lists import LabelList
from fastimagenet.data.sources.layouts import ClassReader, SplitFolder, is_flat
from fastimagenet.data.sources.names import is_image, is_tar, split_mentioned, split_named, tar_stem
from fastimagenet.data.sources.shards import warn_of_gaps
from fastimagenet.data.sources.tables import LabelRow
from fastimagenet.data.sources.tags import Label, classes_in
from fastimagenet.errors import UserError, some_of

TO_IGNORE_SPLITS = "To train on all the images, give --split-column none."
_IMAGES_TO_LOOK_AT = 32
_PART_WORDS = ("images", "part", "shard")  # after others, such as fold or v, a number tells whole sets apart

log = logging.getLogger(__name__)


def find_split_folders(here: Listing, labels: LabelList | None = None) -> Source | None:
    splits = layouts.split_folders(here)
    if not splits or (layouts.train_is_a_class(here, splits) and (not labels or _reaches_beyond_train(labels, here))):
        return None
    packed = {folder.prefix.partition("/")[0] for folder in splits.values()}
    _tell_of_left_out([each.name for each in here.folders if each.name not in packed])
    if labels:
        splits |= {split: splits[split]._replace(labels=labels) for split in _listed_splits(splits, labels)}
    return Folders(splits, labels)


def _reaches_beyond_train(labels: LabelList, here: Listing) -> bool:
    """Return whether the list is also for the folders beside `train`, which is then no split."""

    def rows(in_train: bool) -> Iterator[LabelRow | None]:
        for folder in here.folders:
            if split_named(folder.name) == ("train" if in_train else None):
                yield from (
                    labels.row_for(path, "train") for path, _ in folder.listing().walk_images(f"{folder.name}/")
                )

    taken = set(rows(in_train=True))  # a row `1.jpg` that is for train/1.jpg also fits extra/1.jpg
    return labels.has_class("train") or any(row and row.split != "test" and row not in taken for row in rows(False))


def without_splits(here: Listing, labels: LabelList | None) -> Source:
    """Read a folder as one split: validation if its name says so, and otherwise training."""
    if not labels and not here.images:
        layouts.require_classes(here.location, [folder.name for folder in here.folders])
        for inner in (folder.listing() for folder in here.folders):
            if len(layouts.split_folders(inner)) == 2:
                raise UserError(f"{inner.location} is a set of its own, not a class. Give that folder as SRC.")
    source = Folders({names.split_of_whole(here.name): SplitFolder(here, "", labels)}, labels)
    if not (labels and any(labels.counts)):  # a list that names splits knows better than a folder's name
        layouts.mark_validation_set(source, (image.class_name for image in source.images()), here.name)
    return source


def find_tars(here: Listing, labels: LabelList | None, ignore_splits: bool) -> Source | None:
    tars = [file for file in here.files if is_tar(file.name) and not file.name.startswith(DEVKIT)]
    if len(tars) > 1:
        by_split = defaultdict(list)
        for file in tars:
            by_split[split_mentioned(file.name)].append(file)
        if None in by_split or not all(map(_are_parts, by_split.values())):
            raise UserError(
                f"{here.location} holds several tars ({some_of(file.name for file in tars)}) that are not clearly "
                "classes, numbered parts of a split, or WebDataset shards with labels. Give one as SRC, keep one named "
                "for train and one for val, or unpack them."
            )
        for split, files in by_split.items():
            warn_of_gaps(str(split), files)
        tars = [file for file in tars if file not in by_split["test"]]
    return TarredFolders(tars, labels, ignore_splits) if tars else None


class _Listed(NamedTuple):
    split: str
    name: str
    class_name: Label
    file: File

    def image(self) -> SourceImage:
        """Asking a file's size costs a system call, so a survey does this only for its samples."""
        return SourceImage(self.split, self.name, self.class_name, self.file.nbytes, self.file)


class Folders(Source):
    """Folders that can be listed. `labels` is the user's list, which those of the `splits` have that it is for."""

    def __init__(
        self,
        splits: Mapping[str, SplitFolder],
        labels: LabelList | None = None,
        form: str | None = None,
        classes: Classes | None = None,
    ) -> None:
        form = form or ("images with a list of labels" if labels else "class folders")
        super().__init__(form, classes or _classes_of(labels))
        self._splits = dict(sorted(splits.items()))
        self._labels = labels
        self._readers = {split: ClassReader(each.listing, each.listing.location) for split, each in splits.items()}

    def survey(self) -> Survey:
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        drawn: dict[str, list[_Listed]] = defaultdict(list)
        seen: Counter[str] = Counter()
        chance = random.Random(0)
        for found in self._files():
            split = found.split
            for name in classes_in(found.class_name):
                counts[split][name] += 1
            seen[split] += 1
            if seen[split] <= SAMPLES_PER_SPLIT:
                drawn[split].append(found)
            elif (slot := int(chance.random() * seen[split])) < SAMPLES_PER_SPLIT:  # which keeps the sample fair
                drawn[split][slot] = found
        if not seen:
            raise UserError(f"The list puts every image of {self.location} in the test split. Give other labels.")
        if self._labels:
            _learn_from(
                self._labels, self, any(not each.labels or is_flat(each.listing) for each in self._splits.values())
            )
        return {
            split: SplitSurvey(seen[split], [*map(_Listed.image, drawn[split])], counts[split])
            for split in sorted(seen)
        }

    def images(self) -> Iterator[SourceImage]:
        return map(_Listed.image, self._files())

    def _files(self) -> Iterator[_Listed]:
        for split, (listing, prefix, labels) in self._splits.items():
            name = None
            for path, file in listing.walk_images() if labels else _in_class_folders(listing):
                name = prefix + path
                where, class_name = labels.place(name, split, in_split_folder=bool(prefix)) if labels else (split, "")
                if where != "test":
                    if class_name == "":
                        class_name = self._readers[split].class_of(path.split("/"))
                    yield _Listed(where, name, class_name, file)
            if name is None:
                raise UserError(f"No images in {listing.location}. Add its images, or remove it.")


class _TarLayout(NamedTuple):
    nested: bool  # it holds a tar for each class
    wrapping: list[str]  # the folders above the splits, or above the classes
    split: str | None  # of all its images, if it has no split folders
    reader: ClassReader


class TarredFolders(Source):
    """A tar has no index, so its first images give the layout, and the rest must keep it."""

    def __init__(self, tars: list[File], labels: LabelList | None, ignore_splits: bool = False) -> None:
        form = "images in a tar with a list of labels" if labels else "class folders in a tar"
        super().__init__(form, _classes_of(labels))
        self._labels = labels
        self._ignore_splits = ignore_splits or labels or len(tars) > 1
        self._layouts = {tar: _layout_of(tar, bool(labels)) for tar in tars}
        self._train_is_listed: bool | None = None
        layout = self._layouts[tars[0]]
        if layout.split and len(tars) == 1 and not (labels and any(labels.counts)):
            classes = (image.class_name for image in islice(self._read(tars[0]), _IMAGES_TO_LOOK_AT))
            layouts.mark_validation_set(self, classes, tars[0].name, *layout.wrapping)

    def survey(self) -> Survey:
        images: Counter[str] = Counter()
        samples = {}
        for tar, layout in self._layouts.items():
            guess = survey_stream(self._read(tar), tar.nbytes)
            split = guess.samples[0].split if guess.samples else "train"
            samples[split] = guess.samples
            # Prep opens files only for the splits that are surveyed, so each that may come is there.
            images.update(dict.fromkeys([layout.split] if layout.split else IMAGES, 0) | {split: guess.images})
            if split == "val" and not layout.split and guess.images > IMAGES["val"]:  # the rest must be for training
                images.update(train=guess.images - IMAGES["val"], val=IMAGES["val"] - guess.images)
        counts = dict(self._labels.counts) if self._labels else {}
        if self._labels and self._labels.tests_validate and all(each.split for each in self._layouts.values()):
            counts["val"] = counts["test"]
        return {
            split: replace(guess, images=counts.get(split, images[split]), samples=samples.get(split, guess.samples))
            for split in IMAGES
            if split in images or split in counts
        }

    def images(self) -> Iterator[SourceImage]:
        has_parts = len({split_mentioned(tar.name) for tar in self._layouts}) < len(self._layouts)
        part_of: dict[str, File] = {}
        classes: dict[str, set[str]] = defaultdict(set)
        for tar in self._layouts:
            for image in self._read(tar):
                if has_parts and (other := part_of.setdefault(image.name, tar)) is not tar:
                    raise UserError(
                        f"{other.location} and {tar.name} both hold {image.name}, so they may be folds or versions of "
                        "a set, and not its parts. Keep one tar for each split, or give the images different names."
                    )
                classes[image.split].update(image.class_names)
                yield image
        for tar, layout in self._layouts.items():
            if layout.split and not self._labels:
                layouts.require_classes(tar.location, classes[layout.split])
        if self._labels:
            _learn_from(self._labels, self, only_some_in_class_folders=False)

    def _read(self, tar: File) -> Iterator[SourceImage]:
        nested, wrapping, whole_split, reader = self._layouts[tar]
        left_out = set()
        listed_outside = {}
        splits_seen = set()
        for full_path, nbytes, content, archive in members(tar, nested=nested):
            if not is_image(full_path[-1]):
                self._check_other_file(tar, full_path)
                continue
            inside = full_path[: len(wrapping)] == wrapping
            path = full_path[len(wrapping) :]
            below = path if whole_split else path[1:]
            split = (whole_split or split_named(path[0])) if inside else None
            in_a_split = any(split_named(folder) in IMAGES for folder in full_path[:-1])
            if whole_split:  # then a class may still be called train
                fits = inside and not (in_a_split and (len(path) > 2 or self._labels or split_named(path[0]) == "val"))
            else:
                fits = bool(split) or not in_a_split
            if not fits:
                raise layouts.does_not_fit(full_path, archive)
            if split not in IMAGES:
                left_out.add(path[0] if inside else full_path[0])
                if self._labels and not split and (row := self._labels.row_for("/".join(path), "train")):
                    listed_outside[row] = full_path
                continue
            splits_seen.add(split)
            if not (self._labels or whole_split) and len(below) > 2 and names.only_wraps(below[0], split):
                raise UserError(
                    f"{path[0]}/{below[0]}/ in {archive} may be a class or a folder of classes. "
                    "Unpack the tar, and give the folder."
                )
            # Two tars may each have a 1.jpg.
            name = "/".join([split, *path] if whole_split and len(self._layouts) > 1 else path)
            if self._labels:
                split, class_name = self._from_list(self._labels, name, split, in_split_folder=name != "/".join(below))
            else:
                class_name = reader.class_of(below)
            if split != "test":
                yield SourceImage(split, name, class_name, nbytes, content, archive)
        if self._labels and splits_seen == {"train"} and len(self._layouts) == 1:  # then train may be a class
            for row, full_path in listed_outside.items():
                if row.split != "test" and not self._labels.is_used(row):
                    raise layouts.does_not_fit(full_path, tar.location)
        _tell_of_left_out(sorted(left_out))

    def _from_list(self, labels: LabelList, name: str, split: str, in_split_folder: bool) -> tuple[str, Label]:
        """Return an image's split and class. ImageNet's training images need no rows, since wnids are their folders."""
        if split == "train" and in_split_folder and WNID.fullmatch(folder := name.split("/")[-2]):
            if self._train_is_listed is None:
                self._train_is_listed = "train" in labels.counts or labels.row_for(name, split) is not None
            if not self._train_is_listed:
                return split, folder
        return labels.place(name, split, in_split_folder=in_split_folder)

    def _check_other_file(self, tar: File, path: list[str]) -> None:
        """A list may come after the images that it is about, and so cannot be followed inside a tar."""
        name = path[-1]
        if name == names.TINY_ANNOTATIONS and not self._labels:
            raise UserError(
                f"{tar.location} is Tiny ImageNet, whose labels need an index. Unpack it, and give the folder."
            )
        if name in names.SIDECARS and not self._labels:
            log.warning("%s in %s is not read. If it gives the classes or splits, unpack the tar.", name, tar.location)
        if not self._ignore_splits and self._layouts[tar].split == "train" and names.lists_held_out_images(name):
            raise UserError(
                f"{tar.location} has the split list {'/'.join(path)}, which cannot be read inside a tar. Unpack it, "
                f"and give the folder. {TO_IGNORE_SPLITS}"
            )


def _layout_of(tar: File, labelled: bool) -> _TarLayout:
    """Lay out the tar's first images as folders, and read those as any others."""
    paths = (each.path for each in members(tar) if is_image(each.path[-1]) or is_tar(each.path[-1]))
    first = list(islice(paths, 2))
    if not first:
        raise UserError(f"{tar.location} holds no images. Give a tar of class folders.")
    inner_tars = [path[-1] for path in first]
    if nested := all(map(is_tar, inner_tars)):
        if not (
            all(name.endswith(".tar") for name in inner_tars) and layouts.are_class_tars([*map(tar_stem, inner_tars)])
        ):
            raise UserError(f"{tar.location} holds archives such as {inner_tars[0]}. Unpack it, and give the folder.")
        paths = (each.path for each in members(tar, nested=True))
    start = ArchiveFolder(tar.name, tar.location)
    for *folders, name in islice((path for path in chain(first, paths) if is_image(path[-1])), _IMAGES_TO_LOOK_AT):
        start.folder(folders).files[name] = LocalFile(name, tar.location)  # only its name is used
    here = start.listing()
    wrapping = []
    # The start may show only one class, or one letter of classes, and that is no wrapping.
    while not layouts.has_letter_folders(here) and (inner := layouts.wrapped(here, labelled=False)):
        if inner.images and not any(split_named(each.name) for each in inner.folders):
            break
        here = inner
        wrapping.append(inner.name)
    for folder in (each.listing() for each in here.folders):
        # Images right inside train/ may be a class of that name.
        if (split := split_named(folder.name)) and (labelled or split == "val" or folder.folders):
            return _TarLayout(nested, wrapping, None, ClassReader(folder, tar.location))
    if labelled:  # the list's paths may include what would otherwise be wrapping
        wrapping = []
    return _TarLayout(nested, wrapping, names.split_of_whole(tar.name), ClassReader(here, tar.location))


def _are_parts(tars: list[File]) -> bool:
    """Return whether the tars are one, or numbered as `train_0.tar` and `train_1.tar` are, and not by image size."""
    matches = [re.fullmatch(r"(.*?([a-z]+)[\W_]*)(\d+)(-of-\d+)?", tar_stem(tar.name).lower()) for tar in tars]
    numbered = [
        (each[1], int(each[3])) for each in matches if each and (each[2] in _PART_WORDS or split_named(each[2]))
    ]
    return len(tars) == 1 or (len(numbered) == len(tars) and len(dict(numbered)) == 1 and min(numbered)[1] <= 1)


def _in_class_folders(listing: Listing) -> Iterator[tuple[str, File]]:
    yield from ((file.name, file) for file in listing.images)
    for class_folder in listing.folders:
        inner = class_folder.listing()
        path = None
        for path, file in inner.walk_images(f"{inner.name}/"):
            yield path, file
        if path is None:
            raise UserError(f"No images in the class folder {inner.location}. Add its images, or remove it.")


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


def _classes_of(labels: LabelList | None) -> Classes:
    return Classes(numbered=True, first_validation=labels.first_validation_classes()) if labels else Classes()


def _learn_from(labels: LabelList, source: Source, only_some_in_class_folders: bool) -> None:
    """After a pass over all the images, name numbered classes by their folders, as Caffe's train.txt allows."""
    labels.log_warnings()
    if (folders := labels.folders_by_label()) and (only_some_in_class_folders or all(map(WNID.fullmatch, folders))):
        source.classes.names = folders


def _tell_of_left_out(folders: list[str]) -> None:
    if folders:
        log.info(
            "Leaving out %s: only the training and validation folders are packed.",
            some_of(f"{each}/" for each in folders),
        )
