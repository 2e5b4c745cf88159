"""The copies among a store's images: equal files, and resized or re-encoded ones. Nothing here writes to a store."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fastimagenet.data.pixels.blocks import unpack_region
from fastimagenet.data.pixels.jpeg import decode_region
from fastimagenet.data.pixels.pages import check_items
from fastimagenet.data.store.format import Size, size_rank
from fastimagenet.data.store.image_keys import catalog_numbers, joined_keys, keys_from, written_groups
from fastimagenet.data.store.likeness import find_near_copies
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.thumbnails import ENOUGH_PIXELS, SIDE, THUMBNAIL, thumbnail_of
from fastimagenet.data.store.workers import SHARED_BYTES
from fastimagenet.errors import UserError

_SAME_FILE_LEVELS = 12  # the most by which two encodings of one file differ, on average

log = logging.getLogger(__name__)


class Copy(NamedTuple):
    split: str
    position: int
    name: str
    labels: tuple[int, ...]
    key: int  # equal files have the same


class Group(NamedTuple):
    """The copies of one picture, from the largest file down."""

    copies: list[Copy]

    @property
    def is_exact(self) -> bool:
        return len({copy.key for copy in self.copies}) == 1

    @property
    def crosses_splits(self) -> bool:
        return len({copy.split for copy in self.copies}) > 1

    @property
    def crosses_classes(self) -> bool:
        return len({copy.labels for copy in self.copies}) > 1

    def examples(self, count: int) -> list[Copy]:
        """Return up to `count` copies, beginning with one of each split and one of each class."""
        of_splits = {copy.split: copy for copy in reversed(self.copies)}
        of_classes = {copy.labels: copy for copy in reversed(self.copies)}
        return list(dict.fromkeys([self.copies[0], *of_splits.values(), *of_classes.values(), *self.copies]))[:count]


def find_duplicates(store: Store, workers: int) -> list[Group]:
    """Return the groups of copies: first those in both splits, then those with different classes, larger ones first."""
    images = _Images(store, sorted(store.manifest.splits))
    keys = images.pictures(workers)
    _, picture_of, counts = np.unique(keys, return_inverse=True, return_counts=True)
    is_copy = counts[picture_of] > 1
    members = defaultdict(list)
    for split, start, stop in images.ranges:
        positions = np.flatnonzero(is_copy[start:stop]).tolist()
        sets = store.class_sets(split)
        for position, entry in zip(positions, store.catalog(split, positions), strict=True):
            copy = Copy(split, position, entry.name, tuple(sets[position].tolist()), int(images.keys[start + position]))
            members[picture_of[start + position]].append((-entry.nbytes, copy))
    groups = (Group([copy for _, copy in sorted(each)]) for each in members.values())
    return sorted(groups, key=lambda group: (-group.crosses_splits, -group.crosses_classes, -len(group.copies)))


def count_leaked(groups: Iterable[Group]) -> int:
    """Return how many validation images have a copy among the training images."""
    return sum(copy.split == "val" for group in groups if group.crosses_splits for copy in group.copies)


def count_exactly_leaked(store: Store) -> int | None:
    """Return how many validation images are the same file as a training image, or None if a split is missing."""
    if len(store.manifest.splits) < 2:
        return None
    train, val = np.split(_Images(store, ["train", "val"]).keys, [store.split("train").images])
    train.sort()
    return int((np.searchsorted(train, val, "right") > np.searchsorted(train, val)).sum())


def size_to_compare(store: Store, split: str) -> Size:
    """Return the stored size that is quickest to read among those that are large enough, or else the largest."""
    sizes = store.split(split).sizes
    if not sizes:
        raise UserError(f"{store.root} has no {split} images of any size. {store.repair_advice(split, ENOUGH_PIXELS)}")
    return next((size for size in sizes if size_rank(size) >= ENOUGH_PIXELS), sizes[-1])


class _Images:
    """Some splits of a store, numbered through."""

    def __init__(self, store: Store, splits: Sequence[str]) -> None:
        self._store = store
        stops = np.cumsum([store.split(split).images for split in splits]).tolist()
        self.ranges = list(zip(splits, [0, *stops], stops, strict=False))
        self._nbytes, crc, digest = np.hstack([catalog_numbers(store, split) for split in splits])
        self._columns: dict[str, _Pixels] = {}
        keys = keys_from(self._nbytes, crc, digest)
        self.keys = self._told_apart(keys.by_crc) if store.manifest.reading.split_by == "position" else keys.best

    def pictures(self, workers: int) -> np.ndarray:
        """Return keys that near copies share. Prep found some in the source, which has more detail than the store."""
        self._open()
        threads = min(workers, max(SHARED_BYTES // max(each.largest_bytes for each in self._columns.values()), 1))
        if (size := min(size_rank(each.size) for each in self._columns.values())) < 2 * SIDE:
            log.warning("Size %s hides some copies. If the pictures are larger, run prep again with --sizes 128.", size)
        keys = joined_keys(self.keys, self._store.manifest.near_copies)
        return joined_keys(keys, written_groups(find_near_copies(keys, self._nbytes, self._thumbnails, threads)))

    def _open(self) -> None:
        self._columns = {split: _Pixels(self._store, split) for split, _, _ in self.ranges}

    def _thumbnails(self, numbers: np.ndarray) -> np.ndarray:
        parts = ((split, numbers[(start <= numbers) & (numbers < stop)] - start) for split, start, stop in self.ranges)
        return np.concatenate([self._columns[split].thumbnails(some) for split, some in parts if len(some)])

    def _told_apart(self, keys: np.ndarray) -> np.ndarray:
        """The oldest stores have no digests, and different PNGs often share their length and CRC."""
        _, firsts, picture_of = np.unique(keys, return_index=True, return_inverse=True)
        self._open()
        for number in np.flatnonzero(firsts[picture_of] != np.arange(len(keys))):
            first, later = self._thumbnails(np.array([firsts[picture_of[number]], number]))["grey"].astype(int)
            if abs(first - later).mean() > _SAME_FILE_LEVELS:
                keys[number] ^= np.uint64(later.sum())
        return keys


class _Pixels:
    """One split's images. The loader's kernel could read them, but a first use would wait for it to compile."""

    def __init__(self, store: Store, split: str) -> None:
        self._store = store
        self._split = split
        self.size = size_to_compare(store, split)
        self._column = store.column(split, self.size)
        self._sound = np.zeros(len(self._column), bool)
        self.largest_bytes = 3 * int((self._column.index["height"] * self._column.index["width"]).max())

    def thumbnails(self, positions: np.ndarray) -> np.ndarray:
        column = self._column
        if (failed := check_items(column.data, column.index, positions, self._sound)) >= 0:
            raise self._damaged(positions[failed])
        records = column.index[positions]
        made = bytearray()
        for row, (offset, length, height, width, _) in enumerate(records.tolist()):
            content = column.data[offset : offset + length]
            if column.encoding == "raw":
                rows = content.reshape(height, 3 * width).copy()  # a read-only array would compile another kernel
            elif column.encoding == "blocks":
                rows = unpack_region(content, width, 0, height, 0, width)
            else:
                rows, start = decode_region(content, height, width, 0, height, 0, width)
                if start < 0:
                    raise self._damaged(positions[row])
            made += thumbnail_of(rows[:height, : 3 * width])  # blocks are unpacked whole
        if not column.file.is_whole():
            raise self._damaged(positions[-1])
        return np.frombuffer(made, THUMBNAIL)

    def _damaged(self, position: int) -> UserError:
        return UserError(
            f"{self._column.path} is damaged: {self._store.describe(self._split, position)} cannot be read. "
            + self._store.repair_advice(self._split, self.size)
        )
