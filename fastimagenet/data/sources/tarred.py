"""Class folders inside tars. A tar has no index, so its first images give the layout, and the rest must keep it."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile
from typing import NamedTuple

from fastimagenet.data.sources import devkit, published
from fastimagenet.data.sources.base import Classes, Source, SourceImage, SplitSurvey, Survey, survey_stream
from fastimagenet.data.sources.containers import File, Listing, Member, members
from fastimagenet.data.sources.folders import check_are_classes, unlabelled
from fastimagenet.data.sources.imagenet import WNID
from fastimagenet.data.sources.label_lists import LabelList
from fastimagenet.data.sources.layouts import ClassReader, are_class_tars, is_under_letter, mark_validation_set
from fastimagenet.data.sources.names import (
    is_image,
    is_tar,
    lists_held_out_images,
    only_wraps,
    split_mentioned,
    split_named,
    split_of_whole,
    tar_stem,
)
from fastimagenet.data.sources.shards import warn_of_gaps
from fastimagenet.errors import UserError, some_of

_IMAGES_TO_LOOK_AT = 32
_PART_WORDS = ("images", "part", "shard")  # after others, such as fold or v, a number tells whole sets apart
_MOST_VAL_IMAGES = 50_000  # if a tar starts with validation images, any beyond these are taken to be for training

log = logging.getLogger(__name__)


class _Layout(NamedTuple):
    wrapping: list[str]  # the folders above the splits, or above the classes
    split: str | None  # of all its images, if it has no split folders
    under_letters: bool = False


class TarredFolders(Source):
    def __init__(self, tars: list[File], labels: LabelList | None, ignore_splits: bool = False) -> None:
        form = "images in a tar with a list of labels" if labels else "class folders in a tar"
        first = labels.first_validation_classes() if labels else {}
        super().__init__(form, Classes(numbered=labels is not None, first_validation=first))
        self._labels = labels
        self._unread_lists: dict[File, str] = {}
        self._ignore_splits = ignore_splits or labels is not None or len(tars) > 1
        self._split_list: str | None = None
        self._nested = {tar: _is_tar_of_tars(tar) for tar in tars}
        self._layouts = {tar: self._layout(tar) for tar in tars}
        self._readers = {tar: ClassReader(tar.location, each.under_letters) for tar, each in self._layouts.items()}
        self._train_is_listed: bool | None = None
        self._classes_seen: dict[str, set[str]] = {}  # by the split of a tar that has no split folders
        (tar, layout), *others = self._layouts.items()
        if layout.split and not others and not (labels and any(labels.counts)):
            classes = (image.class_name for image in islice(self._read(tar), _IMAGES_TO_LOOK_AT))
            mark_validation_set(self, classes, tar.name, *layout.wrapping)

    def survey(self) -> Survey:
        survey: Survey = {}
        for tar, layout in self._layouts.items():
            guess = survey_stream(self._read(tar), tar.nbytes)
            split = guess.samples[0].split if guess.samples else "train"
            if split == "val" and not layout.split and guess.images > _MOST_VAL_IMAGES:
                survey.setdefault("train", replace(guess, images=guess.images - _MOST_VAL_IMAGES))
                guess = replace(guess, images=_MOST_VAL_IMAGES)
            survey[split] = replace(guess, images=guess.images + survey[split].images) if split in survey else guess
        counts = self._labels.counts if self._labels else {}
        if self._labels and self._labels.tests_validate and all(each.split for each in self._layouts.values()):
            counts["val"] = counts["test"]
        survey |= {split: replace(guess, images=counts[split]) for split in ("train", "val") if split in counts}
        # Prep opens files only for the splits that are surveyed.
        for layout in self._layouts.values():
            for split in [layout.split] if layout.split else ["train", "val"]:
                survey.setdefault(split, SplitSurvey(0, [], exact=False))
        return dict(sorted(survey.items()))

    def images(self) -> Iterator[SourceImage]:
        has_parts = len({split_mentioned(tar.name) for tar in self._layouts}) < len(self._layouts)
        part_of: dict[str, File] = {}
        for tar in self._layouts:
            for image in self._read(tar):
                if has_parts and (other := part_of.setdefault(image.name, tar)) is not tar:
                    raise UserError(
                        f"{other.location} and {tar.name} both hold {image.name}, so they may be folds or versions of "
                        "a set, and not its parts. Keep one tar for each split, or give the images different names."
                    )
                yield image
        for tar, name in self._unread_lists.items():
            log.warning("%s in %s is not read. If it gives the classes or splits, unpack the tar.", name, tar.location)
        for tar, layout in self._layouts.items():
            self._readers[tar].warn_of_doubts()
            if layout.split and not self._labels:
                check_are_classes(tar.location, self._classes_seen[layout.split])
        if self._labels:
            self._labels.warn_of_doubts()
            if (names := self._labels.folders_by_label()) and all(map(WNID.fullmatch, names)):
                self.classes.names = names

    def _layout(self, tar: File) -> _Layout:
        paths = [member.path for member in islice(self._images_in(tar), _IMAGES_TO_LOOK_AT)]
        if not paths:
            raise UserError(f"{tar.location} holds no images. Give a tar of class folders.")

        def under_letters(depth: int) -> bool:
            return not self._labels and all(is_under_letter(path[depth:-1]) for path in paths)

        for path in paths:
            for depth, folder in enumerate(path[:-1]):
                # Images right inside train/ may be a class of that name.
                if (split := split_named(folder)) and (self._labels or split == "val" or depth < len(path) - 2):
                    return _Layout(path[:depth], None, under_letters(depth + 1))
        levels = (set(level) for level in zip(*(path[:-2] for path in paths), strict=False))
        wrapping = [] if self._labels else [names.pop() for names in takewhile(lambda names: len(names) == 1, levels)]
        letters_at = next(filter(under_letters, range(len(wrapping) + 1)), None)
        return _Layout(wrapping[:letters_at], split_of_whole(tar.name), letters_at is not None)

    def _read(self, tar: File) -> Iterator[SourceImage]:
        (wrapping, whole_split, under_letters) = self._layouts[tar]
        left_out = set()
        for full_path, nbytes, content, archive in self._images_in(tar):
            self._refuse_split_list(tar)
            inside = full_path[: len(wrapping)] == wrapping
            path = full_path[len(wrapping) :]
            split, below = (whole_split, path) if whole_split else (split_named(path[0]) if inside else None, path[1:])
            has_split_folder = any(split_named(folder) in ("train", "val") for folder in full_path[:-1])
            if whole_split:
                deep = len(path) > 2 or self._labels
                fits = inside and not (has_split_folder and (deep or split_named(path[0]) == "val"))
            else:
                fits = split is not None or not has_split_folder
            if not fits or (
                under_letters and split in ("train", "val") and len(below) > 1 and not is_under_letter(below[:-1])
            ):
                raise UserError(
                    f"{'/'.join(full_path)} does not fit the layout of the images before it in {archive}. "
                    "Unpack the tar, and give the folder that holds the splits or the classes."
                )
            if split not in ("train", "val"):
                left_out.add(path[0] if inside else full_path[0])
                continue
            if not self._labels and not whole_split and len(below) > 2 and only_wraps(below[0], split):
                raise UserError(
                    f"{path[0]}/{below[0]}/ in {archive} may be a class or a folder of classes. "
                    "Unpack the tar, and give the folder."
                )
            # Two tars may each have a 1.jpg.
            name = "/".join([split, *path] if whole_split and len(self._layouts) > 1 else path)
            if self._labels:
                split, class_name = self._from_list(self._labels, name, split, in_split_folder=name != "/".join(below))
            elif not (class_name := self._readers[tar].class_of(below) or ""):
                raise unlabelled(archive, [full_path[-1]])
            elif whole_split:
                self._classes_seen.setdefault(split, set()).add(class_name)
            if split != "test":
                yield SourceImage(split, name, class_name, nbytes, content, archive)
        self._refuse_split_list(tar)
        if left_out:
            log.info("Leaving out %s: only the training and validation folders are packed.", some_of(sorted(left_out)))

    def _refuse_split_list(self, tar: File) -> None:
        """Such a list may come after the images, when they have been packed for training."""
        if self._split_list and self._layouts[tar].split == "train" and not self._ignore_splits:
            raise UserError(
                f"{tar.location} has the split list {self._split_list}, which cannot be read inside a tar. Unpack it, "
                f"and give the folder. {published.TO_IGNORE}"
            )

    def _from_list(self, labels: LabelList, name: str, split: str, in_split_folder: bool) -> tuple[str, str]:
        """Return an image's split and class. ImageNet's training images need no rows, since wnids are their folders."""
        folder = name.rpartition("/")[0].rpartition("/")[2]
        if split == "train" and in_split_folder and WNID.fullmatch(folder):
            if self._train_is_listed is None:
                self._train_is_listed = "train" in labels.counts or labels.row_for(name, split) is not None
            if not self._train_is_listed:
                return split, folder
        return labels.place(name, split, in_split_folder=in_split_folder)

    def _images_in(self, tar: File) -> Iterator[Member]:
        for member in members(tar, nested=self._nested[tar]):
            if member.path[-1] == published.ANNOTATIONS and not self._labels:
                raise UserError(
                    f"{tar.location} is Tiny ImageNet, whose labels need an index. Unpack it, and give the folder."
                )
            if member.path[-1] in published.NAMES and not self._labels:
                self._unread_lists[tar] = member.path[-1]
            if lists_held_out_images(member.path[-1]):
                self._split_list = "/".join(member.path)
            if is_image(member.path[-1]):
                yield member


def _is_tar_of_tars(tar: File) -> bool:
    names = (member.path[-1] for member in members(tar))
    first = list(islice((name for name in names if is_image(name) or is_tar(name)), 2))
    if not first or not all(map(is_tar, first)):
        return False
    if not (all(name.endswith(".tar") for name in first) and are_class_tars(list(map(tar_stem, first)))):
        raise UserError(f"{tar.location} holds archives such as {first[0]}. Unpack it, and give the folder.")
    return True


def find(here: Listing, labels: LabelList | None, ignore_splits: bool = False) -> Source | None:
    tars = [file for file in here.files if is_tar(file.name) and not devkit.is_devkit(file.name)]
    if len(tars) > 1:
        by_split: dict[str | None, list[File]] = {}
        for file in tars:
            by_split.setdefault(split_mentioned(file.name), []).append(file)
        if None in by_split or not all(map(_are_parts, by_split.values())):
            raise UserError(
                f"{here.location} holds several tars ({some_of(file.name for file in tars)}) that are not clearly "
                "classes, numbered parts of a split, or WebDataset shards with labels. Give one as SRC, keep one named "
                "for train and one for val, or unpack them."
            )
        for split, files in by_split.items():
            warn_of_gaps(str(split), files)
        tars = [file for file in tars if file not in by_split.get("test", ())]
    return TarredFolders(tars, labels, ignore_splits) if tars else None


def _are_parts(tars: list[File]) -> bool:
    """Return whether the tars are one, or numbered as `train_0.tar` and `train_1.tar` are, and not by image size."""
    matches = [re.fullmatch(r"(.*?([a-z]+)[\W_]*)(\d+)(-of-\d+)?", tar_stem(tar.name).lower()) for tar in tars]
    numbered = [
        (each[1], int(each[3])) for each in matches if each and (each[2] in _PART_WORDS or split_named(each[2]))
    ]
    return len(tars) == 1 or (len(numbered) == len(tars) and len(dict(numbered)) == 1 and min(numbered)[1] <= 1)
