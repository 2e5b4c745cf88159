"""Some of a store's classes, or a fraction of its training images, or a held-out share of them, read in place."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import replace
from functools import cached_property

import numpy as np

from fastimagenet.data.store.class_sets import ClassSets
from fastimagenet.data.store.format import LABEL, CatalogEntry, HoldoutBy, Size, SplitInfo, size_rank
from fastimagenet.data.store.image_keys import image_keys, joined_keys, set_aside
from fastimagenet.data.store.reader import Column, Store
from fastimagenet.errors import UserError, did_you_mean, some_of
from fastimagenet.utils.class_lists import composed


def subset(
    store: Store,
    classes: Iterable[str] | None = None,
    fraction: float = 1.0,
    holdout: float = 0.0,
    holdout_by: HoldoutBy | None = None,
) -> Store:
    """Return `store` with only `classes`, labelled from 0 in that order, and `fraction` of their training images.

    With a `holdout`, that share of the training images is set aside first, and takes the validation split's place.
    It is chosen in the store's way, unless a run has recorded another as `holdout_by`.
    A multi-label store keeps the images that have none of `classes`, since they are the examples without them.
    """
    if not 0 < fraction <= 1:
        raise UserError(f"fraction cannot be {fraction}. Make it above 0 and at most 1, such as 0.1 for a tenth.")
    if classes is None and fraction == 1 and not holdout:
        return store
    names = store.classes if classes is None else _checked(classes, store)
    return Subset(store, names, float(fraction), holdout, holdout_by)


def leaving_out(store: Store, is_left_out: np.ndarray) -> Store:
    """Return `store` without some of its validation images."""
    if not is_left_out.any():
        return store
    smaller = copy.copy(store) if isinstance(store, Subset) else Subset(store, store.classes)
    smaller.kept = smaller.kept | {"val": smaller.indices("val", np.flatnonzero(~is_left_out))}
    return smaller


def whole_of(store: Store) -> Store:
    return store.whole if isinstance(store, Subset) else store


class Subset(Store):
    """Its images keep the store's order. The manifest and fingerprint stay the store's: a recipe records the rest."""

    def __init__(
        self,
        whole: Store,
        classes: list[str],
        fraction: float = 1.0,
        holdout: float = 0.0,
        holdout_by: HoldoutBy | None = None,
    ) -> None:
        super().__init__(whole.root, whole.manifest)
        self.classes = classes
        self.whole = whole
        self._fraction = fraction
        self._holdout = holdout
        self._holdout_by = holdout_by or whole.manifest.holdout_by
        label_of = {name: label for label, name in enumerate(classes)}
        self._new_labels = np.array([label_of.get(name, -1) for name in whole.classes], LABEL)
        self.kept: dict[str, np.ndarray] = {}

    def split(self, name: str) -> SplitInfo:
        return self.whole.split(self._stored_in(name)).model_copy(update={"images": len(self._positions(name))})

    def _stored_in(self, split: str) -> str:
        return "train" if self._holdout else split

    def size_at_least(self, split: str, wanted: Size, prep_options: str | None = None) -> Size:
        return size_to_read(self.whole, split, wanted, bool(self._holdout), prep_options)

    def column(self, split: str, size: Size | str) -> Column:
        column = self.whole.column(self._stored_in(split), size)
        return replace(column, index=column.index.take(self._positions(split)))

    def labels(self, split: str) -> np.ndarray:
        return self._new_labels[self.whole.labels(self._stored_in(split))[self._positions(split)]]

    def class_sets(self, split: str) -> ClassSets:
        sets = self.whole.class_sets(self._stored_in(split)).take(self._positions(split))
        return sets.relabelled(self._new_labels, len(self.classes))

    def catalog(self, split: str, positions: Iterable[int]) -> Iterator[CatalogEntry]:
        return self.whole.catalog(self._stored_in(split), self._positions(split)[list(positions)])

    def check_class_order(self, split: str) -> None:
        self.whole.check_class_order(self._stored_in(split))

    def repair_advice(self, split: str, size: Size | str) -> str:
        return self.whole.repair_advice(self._stored_in(split), size)

    def indices(self, split: str, positions: np.ndarray) -> np.ndarray:
        return self._positions(split)[positions]

    @cached_property
    def _is_held_out(self) -> np.ndarray:
        if self._holdout_by != "position" or self.multi_label:
            keys = image_keys(self.whole, "train").best
            if self._holdout_by == "likeness":
                keys = joined_keys(keys, self.manifest.near_copies)
            images, labels = self.whole.class_sets("train").pairs()
            is_held_out = np.zeros(len(keys), bool)
            is_held_out[images] = set_aside(keys[images], labels, self._holdout, "holdout")
            return is_held_out
        labels = self.whole.labels("train")
        is_held_out = np.ones(len(labels), bool)
        is_held_out[_share_of_each_class(np.arange(len(labels)), labels, 1 - self._holdout)] = False
        return is_held_out

    def _positions(self, split: str) -> np.ndarray:
        if split not in self.kept:
            sets = self.whole.class_sets(self._stored_in(split))
            is_chosen = self._new_labels[sets.labels] >= 0
            kept = np.arange(len(sets)) if self.multi_label else np.flatnonzero(is_chosen)
            if not is_chosen.any():
                raise UserError(
                    f"{self.root} has no {split} images of {some_of(self.classes)}. Choose classes that have some."
                )
            if self._holdout:
                is_held_out = self._is_held_out[kept]
                if not is_held_out.any():
                    raise UserError(
                        f"holdout = {self._holdout:g} is less than one image of each class in {self.root}. Raise it."
                    )
                kept = kept[is_held_out == (split == "val")]
            if split == "train" and self._fraction < 1:
                if self.multi_label:
                    kept = _share_of_all(kept, sets, self._fraction)
                else:
                    kept = _share_of_each_class(kept, sets.labels[kept], self._fraction)
            self.kept[split] = kept
        return self.kept[split]


def size_to_read(store: Store, split: str, wanted: Size, held_out: bool, prep_options: str | None = None) -> Size:
    """Held-out images come from the training split, whose largest size stands in for one that only validation has."""
    if held_out and split == "val":
        split = "train"
        wanted = min(wanted, store.split("train").sizes[-1], key=size_rank)
    return store.size_at_least(split, wanted, prep_options)


def _share_of_each_class(positions: np.ndarray, labels: np.ndarray, fraction: float) -> np.ndarray:
    """Rank each class's images by a hash and keep the first, so that a smaller fraction lies within a larger one."""
    order = np.argsort(labels.astype(np.int64) << 32 | _hash(positions))
    counts = np.bincount(labels)
    ends = np.cumsum(counts) - counts + np.maximum(np.floor(fraction * counts + 0.5), 1)
    return np.sort(positions[order[np.arange(len(order)) < np.repeat(ends, counts)]])


def _share_of_all(positions: np.ndarray, sets: ClassSets, fraction: float) -> np.ndarray:
    """For classes that overlap: rank all the images by a hash, and keep the first, and the first of each class."""
    ranked = positions[np.argsort(_hash(positions))]
    sets = sets.take(ranked)
    first_of_classes = sets.images()[np.unique(sets.labels, return_index=True)[1]]
    return np.union1d(ranked[: int(fraction * len(ranked) + 0.5)], ranked[first_of_classes])


def _hash(positions: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser. It is one-to-one, so the ranking has no ties. Changing it changes every subset."""
    bits = positions.astype(np.uint32) + np.uint32(1)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return bits


def _checked(classes: Iterable[str], store: Store) -> list[str]:
    given = [] if isinstance(classes, str) or not isinstance(classes, Iterable) else list(classes)
    if not given or not all(isinstance(name, str) for name in given):
        raise UserError(f"classes cannot be {classes!r}. Give a list of class names, such as {store.classes[:2]}.")
    known = {composed(name): name for name in store.classes}
    if unknown := [name for name in given if composed(name) not in known]:
        titled = (name for name, title in store.manifest.titles.items() if unknown[0] in title.split(", "))
        hint = next((f" Did you mean {name!r}?" for name in titled), did_you_mean(unknown[0], store.classes))
        raise UserError(
            f"{store.root} has no class {some_of(map(repr, unknown), 3)}.{hint} Choose from its classes, which are "
            f"{some_of(store.classes)}; its store.json lists them."
        )
    names = [known[composed(name)] for name in given]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"classes lists {some_of(repeated)} more than once. Name each class once.")
    # A set's order differs from one process to the next.
    return sorted(names, key=store.classes.index) if isinstance(classes, Set) else names
