"""Telling resized and re-encoded copies of a picture from other pictures: hashes propose pairs, and pixels decide."""

import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from fastimagenet.data.pixels.jit import exact_kernel
from fastimagenet.data.store.image_keys import joined_keys, written_groups
from fastimagenet.data.store.thumbnails import ENOUGH_PIXELS, HASH_BITS, THUMBNAIL, TILE, TILES
from fastimagenet.utils.console import CountingProgress

CHUNK = 4096
MAX_DIFFERENT_BITS = 64
NEIGHBOURS = 4  # that a picture is compared with, in each of the index's orders
ORDERS = HASH_BITS // 32

# What copies may differ by, as a share of the contrast that is there. See `_tolerance`.
TOLERANCE = 0.28
MAX_TOLERANCE = 0.55
FLAT_CONTRAST = 8  # in grey levels; compression changes even a tile that has none
MAX_TINT_DIFFERENCE = 16
# A picture with less detail could be taken for any other that shares its background, frame or caption.
MIN_DETAILED_TILES = 6
ENOUGH_DETAILED_TILES = 24

# A group with more files of a class than both of these is how that class looks, as under a fixed camera.
MAX_FILES_OF_A_CLASS = 8
MAX_SHARE_OF_A_CLASS = 0.1

Thumbnails = Callable[[np.ndarray], np.ndarray]  # returns those of the pictures at some positions, which rise

log = logging.getLogger(__name__)


def groups_for_splits(
    keys: np.ndarray, nbytes: np.ndarray, thumbnails: np.ndarray, classes: tuple[np.ndarray, np.ndarray], workers: int
) -> list[str]:
    """Return the manifest's `near_copies`. `classes` is (images, labels), with a row for each class of an image."""
    groups = find_near_copies(keys, nbytes, thumbnails.__getitem__, workers)
    if all(len(group) <= MAX_FILES_OF_A_CLASS for group in groups):
        return written_groups(groups)
    written = written_groups(groups)
    files, file_of = np.unique(keys, return_inverse=True)
    labels, file_of = np.divmod(np.unique(classes[1].astype(np.int64) * len(files) + file_of[classes[0]]), len(files))
    first_of = np.searchsorted(files, joined_keys(files, written))
    codes, counts = np.unique(labels * len(files) + first_of[file_of], return_counts=True)
    limits = np.maximum(MAX_SHARE_OF_A_CLASS * np.bincount(labels), MAX_FILES_OF_A_CLASS)
    too_large = set(files[codes[counts > limits[codes // len(files)]] % len(files)].tolist())
    if too_large:
        log.warning(
            "%s pictures look like much of their class, as under a fixed camera, so --val-fraction and holdout may "
            "put them on both sides. If they are copies, remove them: `fastimagenet prep duplicates` lists them.",
            f"{sum(len(group) for group in groups if group[0] in too_large):,}",
        )
    return [text for text, group in zip(written, groups, strict=True) if group[0] not in too_large]


def find_near_copies(keys: np.ndarray, nbytes: np.ndarray, thumbnails: Thumbnails, workers: int) -> list[list[int]]:
    """Return the keys in each group of near copies, from the largest file down. The pictures' order does not matter."""
    hashes = np.empty((len(keys), HASH_BITS // 8), np.uint8)
    has_detail = np.empty(len(keys), bool)
    size = min(CHUNK, math.ceil(len(keys) / (4 * workers)))

    def examine(positions: np.ndarray) -> int:
        made = thumbnails(positions)
        hashes[positions] = made["hash"]
        has_detail[positions] = made["detailed_tiles"] >= MIN_DETAILED_TILES
        return len(positions)

    pool = ThreadPoolExecutor(workers)
    try:
        with CountingProgress("looked for copies in", len(keys)) as progress:
            for count in pool.map(examine, _chunks(np.arange(len(keys)), size)):
                progress.advance(count)
        by_size = np.argsort(keys)
        by_size = by_size[np.argsort(~nbytes[by_size], kind="stable")]
        ranked = by_size[np.sort(np.unique(keys[by_size], return_index=True)[1])]
        ranked = ranked[has_detail[ranked]]
        pairs = _candidates(hashes[ranked], pool)
        # Only the candidates' thumbnails are held, so they are fetched a second time.
        is_suspect = np.bincount(pairs.ravel(), minlength=len(ranked)) > 0
        pairs = (np.cumsum(is_suspect) - 1)[pairs]
        positions = ranked[is_suspect]
        held = np.empty(len(positions), THUMBNAIL)
        chunks = list(_chunks(np.argsort(positions), size))
        for chunk, made in zip(chunks, pool.map(lambda chunk: thumbnails(positions[chunk]), chunks), strict=True):
            held[chunk] = made
        matches = pool.map(lambda some: some[_are_copies(held, some)], _chunks(pairs, CHUNK))
        groups = _grouped((pair for some in matches for pair in some.tolist()), held)
    finally:
        pool.shutdown(cancel_futures=True)
    return [keys[positions[group]].tolist() for group in groups]


def _candidates(hashes: np.ndarray, pool: ThreadPoolExecutor) -> np.ndarray:
    """Return pairs of rows with close hashes, in rising order."""
    codes = np.sort(np.concatenate(list(pool.map(partial(_close_neighbours, hashes), range(ORDERS)))))
    return np.stack(np.divmod(codes[np.diff(codes, prepend=-1) > 0], max(len(hashes), 1)), axis=1)


def _close_neighbours(hashes: np.ndarray, part: int) -> np.ndarray:
    """Sort by a part of the hash. A picture gets at most one pair, so the work stays linear when all look alike."""
    parts = hashes.view("<u4")
    order = np.argsort(parts[:, part].astype(np.uint64) << np.uint64(32) | parts[:, part - 1], kind="stable")
    codes = [np.empty(0, np.int64)]
    for start in range(0, len(hashes), CHUNK):
        rows = order[start : start + CHUNK + NEIGHBOURS]
        words = np.ascontiguousarray(hashes.take(rows, 0).view(np.uint64).T)
        distances = np.full((NEIGHBOURS, len(rows)), HASH_BITS)
        for step in range(1, NEIGHBOURS + 1):
            distances[step - 1, :-step] = _count_bits(words[:, :-step] ^ words[:, step:])
        close = np.flatnonzero(distances[:, :CHUNK].min(0) <= MAX_DIFFERENT_BITS)
        pair = rows[close], rows[close + 1 + distances[:, close].argmin(0)]
        codes.append(np.minimum(*pair) * len(hashes) + np.maximum(*pair))
    return np.concatenate(codes)


def _count_bits(words: np.ndarray) -> np.ndarray:
    """Return the set bits in each column. numpy has `bitwise_count` only from version 2."""
    for shift, mask in ((1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F)):
        words = (words & np.uint64(mask)) + (words >> np.uint64(shift) & np.uint64(mask))
    return words.sum(0).view(np.uint8).reshape(-1, 8).sum(1)


def _grouped(pairs: Iterator[list[int]], thumbnails: np.ndarray) -> list[list[int]]:
    """Join matching pairs into groups. Each member has to match its group's first, so small steps form no chain."""
    group_of = [[each] for each in range(len(thumbnails))]
    refused = set()
    for one, other in pairs:
        kept = group_of[one]
        joining = group_of[other]
        if len(kept) < len(joining):
            kept, joining = joining, kept
        if kept is joining or (kept[0], joining[0]) in refused:
            continue
        if len(kept) == 1 or _are_copies(thumbnails, np.array([(kept[0], each) for each in joining])).all():
            kept += joining
            for each in joining:
                group_of[each] = kept
        else:
            refused.add((kept[0], joining[0]))
    return sorted(sorted(group) for each, group in enumerate(group_of) if each == group[0] and len(group) > 1)


@exact_kernel
def _are_copies(thumbnails: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    results = np.empty(len(pairs), np.bool_)
    for number in range(len(pairs)):
        results[number] = _is_copy(thumbnails[pairs[number, 0]], thumbnails[pairs[number, 1]])
    return results


@exact_kernel
def _is_copy(first: np.void, second: np.void) -> bool:
    """Every tile has to agree, so a shared background cannot outvote an object."""
    one = first["grey"]
    other = second["grey"]
    tolerance = _tolerance(first, second)
    all_edges = edge_errors = 0
    for row in range(TILES):
        for column in range(TILES):
            for tint in range(2):
                if abs(first["tint"][tint, row, column] - second["tint"][tint, row, column]) > MAX_TINT_DIFFERENCE:
                    return False
            edges = errors = 0
            for y in range(row * TILE, (row + 1) * TILE):
                for x in range(column * TILE, (column + 1) * TILE):
                    errors += (np.int64(one[y, x]) - other[y, x]) ** 2
                    for before in ((max(y - 1, 0), x), (y, max(x - 1, 0))):
                        slope = np.int64(one[y, x]) - one[before]
                        other_slope = np.int64(other[y, x]) - other[before]
                        edges += slope**2 + other_slope**2
                        edge_errors += (slope - other_slope) ** 2
            if math.sqrt(errors) > tolerance * (math.sqrt(edges / 2) + FLAT_CONTRAST * TILE):
                return False
            all_edges += edges
    return edge_errors <= tolerance**2 * all_edges / 2


@exact_kernel
def _tolerance(first: np.void, second: np.void) -> float:
    """A copy that was shrunk to few pixels is blurred or jagged even as a thumbnail, so it may differ by more.

    Small objects on a plain background agree by chance more easily, so they have to agree more closely.
    """
    tolerance = TOLERANCE
    if first["short_side"] != second["short_side"]:
        tolerance = min(TOLERANCE * ENOUGH_PIXELS / min(first["short_side"], second["short_side"]), MAX_TOLERANCE)
    tiles = min(first["detailed_tiles"], second["detailed_tiles"], ENOUGH_DETAILED_TILES)
    return tolerance * (tiles - MIN_DETAILED_TILES + 1.0) / (ENOUGH_DETAILED_TILES - MIN_DETAILED_TILES + 1)


def _chunks(items: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (items[start : start + size] for start in range(0, len(items), size))
