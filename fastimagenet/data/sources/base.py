"""What prep needs from any form of image set."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fastimagenet.data.sources.containers import Content, File, read_content
from fastimagenet.data.sources.label_lists import LabelList
from fastimagenet.data.sources.tags import Label, classes_in
from fastimagenet.errors import UserError

SAMPLES_PER_SPLIT = 48
_SAMPLE_BYTES = 32 << 20
_TAR_HEADER_BYTES = 512


class SourceImage(NamedTuple):
    split: str  # "train" or "val"
    name: str  # within the set, or within its archive
    class_name: Label  # in a multi-label source, any number of them, sorted
    nbytes: int
    content: Content  # anything but bytes leaves the reading to a worker, and to none if the image is already packed
    archive: str | None = None  # where the source has several

    @property
    def class_names(self) -> tuple[str, ...]:
        return classes_in(self.class_name)

    def read(self) -> bytes:
        return read_content(self.content)


@dataclass(frozen=True)
class SplitSurvey:
    """What is known of a split before the one pass over its images."""

    images: int
    samples: list[SourceImage]  # for estimating the store's size
    counts: dict[str, int] | None = None  # by class, where a listing tells
    exact: bool = True  # otherwise `images` is a guess, and the split may turn out not to exist


Survey = dict[str, SplitSurvey]


@dataclass
class Classes:
    """What a source itself says about its classes."""

    numbered: bool = False  # class names that are all numbers are the labels themselves
    names: list[str] | None = None  # in label order, present or not
    titles: dict[str, str] = field(default_factory=dict)  # words for names such as n01440764
    first_validation: dict[int, str] = field(default_factory=dict)  # of ImageNet's first images, where a list tells


class Source(ABC):
    """An image set in any form. `detect.open_source` recognises the form, and fills in how it was asked for."""

    location = ""  # as `open_source` would take it again
    label_files: Sequence[Path] = ()
    label_list: LabelList | None = None  # what those files hold
    label_column: str | None = None
    split_column: str | None = None
    multi_label = False
    label_separator: str | None = None
    has_sidecar = False  # a list that lies beside its images is read
    imagenet = False  # known from more than its images' names
    for_validation = False  # it has no splits, and is published for validation

    def __init__(self, form: str, classes: Classes | None = None) -> None:
        self.form = form  # in words, for the user
        self.classes = classes or Classes()

    @abstractmethod
    def survey(self) -> Survey: ...

    @abstractmethod
    def images(self) -> Iterator[SourceImage]:
        """Every image, in the same order on every call: a killed prep relies on that to continue."""


class Archives(Source):
    """Files that each hold images of one split, which `read` yields. `rest` has a split that is kept in another way."""

    def __init__(
        self,
        form: str,
        files: Mapping[str, Sequence[File]],
        read: Callable[[str, File], Iterator[SourceImage]],
        classes: Classes | None = None,
        rest: Source | None = None,
    ) -> None:
        super().__init__(form, classes)
        self._files = files
        self._read = read
        self._rest = rest

    def survey(self) -> Survey:
        survey = self._rest.survey() if self._rest else {}
        for split, files in self._files.items():
            if split in survey:
                raise UserError(f"{self.location} has the {split} images in two forms. Keep one.")
            survey[split] = survey_stream(self._images_of(split), sum(file.nbytes for file in files))
        return dict(sorted(survey.items()))

    def images(self) -> Iterator[SourceImage]:
        for split in self._files:
            yield from self._images_of(split)
        if self._rest:
            yield from self._rest.images()

    def _images_of(self, split: str) -> Iterator[SourceImage]:
        for file in self._files[split]:
            yield from self._read(split, file)


def first_few(images: Iterable[SourceImage]) -> list[SourceImage]:
    few: list[SourceImage] = []
    for image in images:
        few.append(image)
        if len(few) == SAMPLES_PER_SPLIT or sum(each.nbytes for each in few) > _SAMPLE_BYTES:
            break
    return few


def survey_stream(images: Iterable[SourceImage], nbytes: int) -> SplitSurvey:
    """Estimate a split from its first images, since archives of `nbytes` cannot be counted without reading all."""
    samples = first_few(images)
    sampled = sum(each.nbytes + _TAR_HEADER_BYTES for each in samples)
    return SplitSurvey(nbytes * len(samples) // (sampled or 1), samples, exact=False)
