"""Class folders inside tars. A tar has no index, so its first images give the layout, and the rest must keep it."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, takewhile
from typing import NamedTuple

from fastimagenet.errors import UserError, some_of
from fastimagenet.sources.base import Classes, Source, SourceImage, SplitSurvey, Survey, survey_stream
from fastimagenet.sources.containers.base import File, Listing
from fastimagenet.sources.containers.tars import Member, members
from fastimagenet.sources.forms import tiny
from fastimagenet.sources.forms.folders import check_are_classes, unlabelled
from fastimagenet.sources.label_lists import LabelList
from fastimagenet.sources.names import (
    composed,
    is_image,
    is_tar,
    only_wraps,
    split_mentioned,
    split_named,
    split_of_whole,
)

_IMAGES_TO_LOOK_AT = 32
_MOST_VAL_IMAGES = 50_000  # if a tar starts with validation images, any beyond these are taken to be for training

log = logging.getLogger(__name__)


class _Layout(NamedTuple):
    wrapping: list[str]  # the folders above the splits, or above the classes
    split: str | None  # of all its images, if it has no split folders


class TarredFolders(Source):
    def __init__(self, tars: list[File], labels: LabelList | None) -> None:
        form = "images in a tar with a list of labels" if labels else "class folders in a tar"
        super().__init__(form, Classes(numbered=labels is not None))
        self._labels = labels
        self._layouts = {tar: self._layout(tar) for tar in tars}

    def survey(self) -> Survey:
        survey: Survey = {}
        for tar, layout in self._layouts.items():
            guess = survey_stream(self._read(tar), tar.nbytes)
            split = guess.samples[0].split if guess.samples else "train"
            if split == "val" and not layout.split and guess.images > _MOST_VAL_IMAGES:
                survey.setdefault("train", replace(guess, images=guess.images - _MOST_VAL_IMAGES))
                guess = replace(guess, images=_MOST_VAL_IMAGES)
            survey[split] = guess
        if not all(layout.split for layout in self._layouts.values()):
            survey = dict.fromkeys(("train", "val"), SplitSurvey(0, [], exact=False)) | survey
        return dict(sorted(survey.items()))

    def images(self) -> Iterator[SourceImage]:
        yield from chain.from_iterable(map(self._read, self._layouts))
        if self._labels:
            self._labels.warn_of_doubts()

    def _layout(self, tar: File) -> _Layout:
        paths = [member.path for member in islice(self._images_in(tar), _IMAGES_TO_LOOK_AT)]
        if not paths:
            raise UserError(f"{tar.location} holds no images. Give a tar of class folders.")
        for path in paths:
            for depth, folder in enumerate(path[:-1]):
                # Images right inside train/ may be a class of that name.
                if (split := split_named(folder)) and (self._labels or split == "val" or depth < len(path) - 2):
                    return _Layout(path[:depth], None)
        levels = (set(level) for level in zip(*(path[:-2] for path in paths), strict=False))
        wrapping = [] if self._labels else [names.pop() for names in takewhile(lambda names: len(names) == 1, levels)]
        return _Layout(wrapping, split_of_whole(tar.name))

    def _read(self, tar: File) -> Iterator[SourceImage]:
        (wrapping, whole_split), classes, left_out = self._layouts[tar], set(), set()
        for full_path, nbytes, content, archive in self._images_in(tar):
            inside, path = full_path[: len(wrapping)] == wrapping, full_path[len(wrapping) :]
            split, below = (whole_split, path) if whole_split else (split_named(path[0]) if inside else None, path[1:])
            has_split_folder = any(split_named(folder) in ("train", "val") for folder in full_path[:-1])
            if whole_split:
                deep = len(path) > 2 or self._labels
                fits = inside and not (has_split_folder and (deep or split_named(path[0]) == "val"))
            else:
                fits = split is not None or not has_split_folder
            if not fits:
                raise UserError(
                    f"{'/'.join(full_path)} does not fit the layout of the images before it in {archive}. "
                    "Unpack the tar, and give the folder that holds the splits or the classes."
                )
            if split not in ("train", "val"):
                left_out.add(path[0] if inside else full_path[0])
                continue
            if not self._labels and len(below) < 2:
                raise unlabelled(archive, [full_path[-1]])
            if not self._labels and not whole_split and len(below) > 2 and only_wraps(below[0], split):
                raise UserError(
                    f"{path[0]}/{below[0]}/ in {archive} may be a class or a folder of classes. "
                    "Unpack the tar, and give the folder."
                )
            # Two tars may each have a 1.jpg.
            name = "/".join([split, *path] if whole_split and len(self._layouts) > 1 else path)
            class_name = self._labels.class_of(name) if self._labels else composed(below[0])
            classes.add(class_name)
            yield SourceImage(split, name, class_name, nbytes, content, archive)
        if whole_split and not self._labels:
            check_are_classes(tar.location, classes)
        if left_out:
            log.info("Leaving out %s: only the training and validation folders are packed.", some_of(sorted(left_out)))

    def _images_in(self, tar: File) -> Iterator[Member]:
        for member in members(tar):
            if member.path[-1] == tiny.ANNOTATIONS and not self._labels:
                raise UserError(
                    f"{tar.location} is Tiny ImageNet, whose labels need an index. Unpack it, and give the folder."
                )
            if is_image(member.path[-1]):
                yield member


def find(here: Listing, labels: LabelList | None) -> Source | None:
    tars = [file for file in here.files if is_tar(file.name)]
    if len(tars) > 1:
        splits = [split_mentioned(file.name) for file in tars]
        if None in splits or len(set(splits)) < len(splits):
            raise UserError(
                f"{here.location} holds several tars ({some_of(file.name for file in tars)}) that are not WebDataset "
                "shards with labels. Give one as SRC, or keep one named for train and one for val."
            )
        tars = [file for file, split in zip(tars, splits, strict=True) if split != "test"]
    return TarredFolders(tars, labels) if tars else None
