"""What a network answered for each validation image. It needs no torch, so that reports can read it."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastimagenet.data.sources import imagenet
from fastimagenet.data.store.format import Size
from fastimagenet.data.store.reader import Store

CALIBRATION_BINS = 15
NO_ANSWER = -1  # where an output is NaN or infinite


class ClassRow(NamedTuple):
    label: int
    images: int
    top1: float
    top5: float
    mistaken_for: int  # the commonest wrong answer, or NO_ANSWER
    times: int


class MultiLabelClassRow(NamedTuple):
    """The measures are in percent, and None where they would divide by zero."""

    label: int
    images: int
    ap: float | None
    f1: float
    precision: float | None
    recall: float | None
    missed: int
    extra: int


class RightLabelsScore(NamedTuple):
    """Accuracy in percent, over the images that have one or more right labels."""

    images: int
    top1: float
    top5: float


@dataclass(frozen=True, eq=False)
class _ScoredImages:
    store: Path
    size: Size
    classes: list[str]  # all that the network chose among
    indices: np.ndarray = field(repr=False)  # of the images, in the store's whole validation split

    @cached_property
    def names(self) -> list[str]:
        """The images' names in the source of the store."""
        return [entry.name for entry in Store(self.store).catalog("val", self.indices)]

    @cached_property
    def titles(self) -> dict[str, str]:
        """Words for the classes whose names are codes."""
        return class_titles(self.classes, Store(self.store))


@dataclass(frozen=True, eq=False)
class Answers(_ScoredImages):
    """Each array has a row for each image that was scored. Labels and choices are positions in `classes`."""

    labels: np.ndarray = field(repr=False)
    choices: np.ndarray = field(repr=False)  # up to five, best first
    confidence: np.ndarray = field(repr=False)  # the probability of the first choice
    # From a file of several labels an image, by row. A label that the network cannot choose is only a name here.
    right_labels: dict[int, dict[str, int | None]] = field(default_factory=dict, repr=False)

    def calibration_error(self) -> float | None:
        """Return the expected calibration error (Guo et al., 2017) in percent, or None if no image has an answer."""
        answered = self.choices[:, 0] != NO_ANSWER
        if not answered.any():
            return None
        confidence = self.confidence[answered]
        right = (self.choices[:, 0] == self.labels)[answered]
        bins = np.digitize(confidence, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], right=True)
        return 100 * float(np.abs(np.bincount(bins, confidence - right)).sum()) / len(confidence)

    def multi_label_score(self) -> RightLabelsScore | None:
        if not self.right_labels:
            return None
        hits = np.array([self.accepted(row) for row in self.right_labels])
        images = len(hits)
        return RightLabelsScore(images, 100 * int(hits[:, 0].sum()) / images, 100 * int(hits.any(1).sum()) / images)

    def accepted(self, row: int) -> list[bool]:
        """Return which of an image's choices are among its several right labels."""
        right = self.right_labels.get(row, {}).values()
        return [choice in right for choice in self.choices[row].tolist()]

    def mistakes(self, *, by_either_score: bool = False) -> np.ndarray:
        """Return the rows whose first choice is not the store's label, most confident first.

        `by_either_score` adds those whose first choice is not among their several right labels.
        """
        is_wrong = self.choices[:, 0] != self.labels
        if by_either_score:
            is_wrong[[row for row in self.right_labels if not self.accepted(row)[0]]] = True
        wrong = np.flatnonzero(is_wrong)
        return wrong[np.argsort(-self.confidence[wrong], kind="stable")]

    def confusions(self) -> list[tuple[int, int, int]]:
        """Return (label, wrong answer, images), commonest first."""
        wrong = (self.choices[:, 0] != self.labels) & (self.choices[:, 0] != NO_ANSWER)
        pairs, counts = np.unique(np.stack([self.labels, self.choices[:, 0]], 1)[wrong], axis=0, return_counts=True)
        return [tuple(row) for row in np.column_stack([pairs, counts])[np.argsort(-counts, kind="stable")].tolist()]

    def by_class(self) -> list[ClassRow]:
        """Return a row for each class that has images, worst first."""
        hits = self.choices == self.labels[:, None]
        images = np.bincount(self.labels).tolist()
        top1, top5 = (np.bincount(self.labels, right).tolist() for right in (hits[:, 0], hits.any(1)))
        commonest = {label: (answer, times) for label, answer, times in reversed(self.confusions())}
        rows = (
            ClassRow(n, count, 100 * top1[n] / count, 100 * top5[n] / count, *commonest.get(n, (NO_ANSWER, 0)))
            for n, count in enumerate(images)
            if count
        )
        return sorted(rows, key=lambda row: (row.top1, row.top5))


@dataclass(frozen=True, eq=False)
class MultiLabelAnswers(_ScoredImages):
    """Each array has a row for each image that was scored, and a column for each of `classes`."""

    labels: np.ndarray = field(repr=False)  # whether the image has the class
    given: np.ndarray = field(repr=False)  # whether the network says so
    logits: np.ndarray = field(repr=False)  # a whole row is NaN if any of its outputs was not finite
    average_precision: dict[str, float] = field(repr=False)

    @cached_property
    def probabilities(self) -> np.ndarray:
        return (1 + np.tanh(self.logits / 2)) / 2  # the sigmoid, in a form that cannot overflow

    @cached_property
    def missed(self) -> np.ndarray:
        return self.labels & ~self.given

    @cached_property
    def extra(self) -> np.ndarray:
        return ~self.labels & self.given

    def mistakes(self) -> np.ndarray:
        """Return the rows with a missed or an extra label, by how sure the network was of the worst of those."""
        errors = self.missed | self.extra
        sureness = np.where(errors, np.nan_to_num(np.abs(self.logits)), 0).max(1)
        wrong = np.flatnonzero(errors.any(1))
        return wrong[np.argsort(-sureness[wrong], kind="stable")]

    def by_class(self) -> list[MultiLabelClassRow]:
        """Return a row for each class that has images, worst first, and then for any that was only ever extra."""
        counts = np.stack([each.sum(0) for each in (self.labels, self.missed, self.extra)], 1).tolist()
        rows = []
        for label, (images, missed, extra) in enumerate(counts):
            found = images - missed
            if images or extra:
                ap = self.average_precision.get(self.classes[label])
                f1 = 200 * found / (images + found + extra)
                precision = 100 * found / (found + extra) if found + extra else None
                recall = 100 * found / images if images else None
                rows.append(MultiLabelClassRow(label, images, ap, f1, precision, recall, missed, extra))
        return sorted(rows, key=lambda row: (row.ap is None, row.ap, row.f1))


AnyAnswers = Answers | MultiLabelAnswers


def short_titles(titles: dict[str, str]) -> dict[str, str]:
    """Cut WordNet's lists of synonyms to the first, if that tells the class from the others. Other titles are whole."""
    first = {name: title.partition(", ")[0] for name, title in titles.items()}
    uses = Counter(first.values())
    return titles | {name: word for name, word in first.items() if imagenet.WNID.fullmatch(name) and uses[word] == 1}


def class_titles(classes: list[str], store: Store | None) -> dict[str, str]:
    """Return words for classes whose names are codes: the store's, or for wnids timm's, if it is installed."""
    titles = dict(store.manifest.titles) if store else {}
    if untitled := [name for name in classes if imagenet.WNID.fullmatch(name) and name not in titles]:
        with suppress(ImportError):
            from timm.data import ImageNetInfo

            known = ImageNetInfo()
            for name in (*known.label_names(), *untitled):
                with suppress(KeyError):
                    titles.setdefault(name, known.label_name_to_description(name))
    return titles
