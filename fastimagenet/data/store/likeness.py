"""Telling resized and re-encoded copies of a picture from other pictures, by their thumbnails.

A perceptual hash proposes pairs, and their pixels decide. All sums are of integers, so every machine decides alike.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fastimagenet.data.pixels.resize import resize
from fastimagenet.data.store.image_keys import scrambled
from fastimagenet.utils.console import CountingProgress

SIDE = 32
TILES = 8  # along each side
ENOUGH_PIXELS = 128  # a longer short side than this makes a thumbnail no more exact
THUMBNAIL = np.dtype(
    [("grey", "u1", (SIDE, SIDE)), ("tint", "i2", (2, TILES, TILES)), ("short_side", "u1"), ("detailed_tiles", "u1")]
)
CHUNK = 256

HASH_BITS = 512
MAX_DIFFERENT_BITS = 64
NEIGHBOURS = 4  # that a picture is compared with, in each of the index's orders

# What copies may differ by, as a share of the contrast that is there. See `_tolerance`.
TOLERANCE = 0.28
MAX_TOLERANCE = 0.55
FLAT_CONTRAST = 8  # in grey levels; compression changes even a tile that has none
MAX_TINT_DIFFERENCE = 16
# A picture with less detail could be taken for any other that shares its background, frame or caption.
MIN_DETAIL = 4
MIN_DETAILED_TILES = 6
ENOUGH_DETAILED_TILES = 24

Thumbnails = Callable[[np.ndarray], np.ndarray]  # returns those of the pictures at some positions, which rise

_TILE_PIXELS = (SIDE // TILES) ** 2
_SIGNS = np.where(scrambled(np.arange(1, 2 * HASH_BITS + 1, dtype=np.uint64)) >> np.uint64(63), 1, -1).astype(np.int32)


def shrink(rows: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return an image, given as rows of RGB bytes, as a small square. So a squashed copy looks like its original."""
    return resize(rows, 0, 0, height, width, (SIDE, SIDE))


def thumbnails_of(shrunk: np.ndarray, short_sides: np.ndarray) -> np.ndarray:
    red, green, blue = (shrunk[:, :, channel::3].astype(np.int32) for channel in range(3))
    grey = (77 * red + 150 * green + 29 * blue + 128) >> 8
    thumbnails = np.empty(len(shrunk), THUMBNAIL)
    thumbnails["grey"] = grey
    thumbnails["tint"] = np.stack([_tile_sums(red - grey), _tile_sums(blue - grey)], axis=1) // _TILE_PIXELS
    thumbnails["short_side"] = np.minimum(short_sides, ENOUGH_PIXELS)
    thumbnails["detailed_tiles"] = _count_detailed_tiles(grey)
    return thumbnails


def find_near_copies(keys: np.ndarray, nbytes: np.ndarray, thumbnails: Thumbnails, workers: int) -> list[list[int]]:
    """Return the keys in each group of near copies, from the largest file down. The pictures' order does not matter."""
    hashes = np.empty((len(keys), HASH_BITS // 8), np.uint8)
    has_detail = np.empty(len(keys), bool)

    def examine(positions: np.ndarray) -> int:
        made = thumbnails(positions)
        hashes[positions] = _hashes(made["grey"])
        has_detail[positions] = made["detailed_tiles"] >= MIN_DETAILED_TILES
        return len(positions)

    pool = ThreadPoolExecutor(workers)
    try:
        with CountingProgress("looked for copies in", len(keys)) as progress:
            for count in pool.map(examine, _chunks(np.arange(len(keys)))):
                progress.advance(count)
        distinct = np.unique(keys, return_index=True)[1]
        distinct = distinct[has_detail[distinct]]
        ranked = distinct[np.argsort(~nbytes[distinct], kind="stable")]
        pairs = _candidates(hashes[ranked])
        # Only the candidates' thumbnails are held, so they are made a second time.
        suspects, places = np.unique(pairs, return_inverse=True)
        pairs = places.reshape(-1, 2)
        positions = ranked[suspects]
        held = np.empty(len(positions), THUMBNAIL)
        chunks = list(_chunks(np.argsort(positions)))
        for chunk, made in zip(chunks, pool.map(lambda chunk: thumbnails(positions[chunk]), chunks), strict=True):
            held[chunk] = made
        matches = pool.map(lambda some: some[are_copies(held[some[:, 0]], held[some[:, 1]])], _chunks(pairs))
        groups = _grouped((pair for some in matches for pair in some.tolist()), held)
    finally:
        pool.shutdown(cancel_futures=True)
    return [keys[positions[group]].tolist() for group in groups]


def are_copies(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare thumbnails pair by pair. Every tile has to agree, so a shared background cannot outvote an object."""
    one = first["grey"].astype(np.int32)
    other = second["grey"].astype(np.int32)
    tolerance = _tolerance(first, second)
    edges = _tile_sums(_squared_slopes(one) + _squared_slopes(other)) / 2
    edges_agree = _squared_slopes(one - other).sum((1, 2)) <= tolerance**2 * edges.sum((1, 2))
    contrast = np.sqrt(edges / _TILE_PIXELS) + FLAT_CONTRAST
    difference = np.sqrt(_tile_sums((one - other) ** 2) / _TILE_PIXELS)
    tiles_agree = (difference / contrast).max((1, 2)) <= tolerance
    return edges_agree & tiles_agree & (abs(first["tint"] - second["tint"]).max((1, 2, 3)) <= MAX_TINT_DIFFERENCE)


def _tolerance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A copy that was shrunk to few pixels is blurred or jagged even as a thumbnail, so it may differ by more.

    Small objects on a plain background agree by chance more easily, so they have to agree more closely.
    """
    sides = first["short_side"], second["short_side"]
    shrunk = np.minimum(TOLERANCE * ENOUGH_PIXELS / np.minimum(*sides).astype(float), MAX_TOLERANCE)
    detail = np.minimum(first["detailed_tiles"], second["detailed_tiles"]) / ENOUGH_DETAILED_TILES
    return np.where(sides[0] == sides[1], TOLERANCE, shrunk) * np.minimum(detail, 1)


def _count_detailed_tiles(grey: np.ndarray) -> np.ndarray:
    """An even slope is no detail, and neither is anything in the outer tiles, where frames and captions are."""
    bends = np.zeros_like(grey)
    bends[:, 1:-1] = np.diff(grey, 2, axis=1) ** 2
    bends[:, :, 1:-1] += np.diff(grey, 2, axis=2) ** 2
    inner = _tile_sums(bends)[:, 1:-1, 1:-1]
    return (inner >= MIN_DETAIL**2 * _TILE_PIXELS).sum((1, 2))


def _hashes(grey: np.ndarray) -> np.ndarray:
    """SimHash of the slopes at half the size: the share of bits that differ is their angle, as a share of 180 degrees.

    Two Hadamard transforms with random signs stand for the random rotation.
    """
    half = _tile_sums(grey, 2)
    slopes = np.hstack([np.diff(half, axis=axis).reshape(len(grey), -1) for axis in (1, 2)])
    values = np.zeros((HASH_BITS, len(grey)), np.int32)
    values[: slopes.shape[1]] = slopes.T
    for signs in _SIGNS.reshape(2, -1, 1):
        values *= signs
        for stage in range(HASH_BITS.bit_length() - 1):
            upper, lower = values.reshape(2**stage, 2, -1).swapaxes(0, 1)
            upper += lower
            lower *= -2
            lower += upper
    return np.packbits(values.T > 0, axis=1)


def _candidates(hashes: np.ndarray) -> np.ndarray:
    """Return pairs of rows with close hashes, in rising order. Sorting by a part of the hash makes them neighbours.

    Each of the 16 orders gives a picture at most one pair, so the work stays linear when all pictures look alike.
    """
    count = len(hashes)
    parts = hashes.view("<u4")
    codes = np.empty(0, np.int64)
    for part in range(parts.shape[1]):
        order = np.argsort(parts[:, part].astype(np.uint64) << np.uint64(32) | parts[:, part - 1], kind="stable")
        found = [codes]
        for start in range(0, count, 16 * CHUNK):
            rows = order[start : start + 16 * CHUNK + NEIGHBOURS]
            words = np.ascontiguousarray(hashes[rows].view(np.uint64).T)
            distances = np.full((NEIGHBOURS, len(rows)), HASH_BITS)
            for step in range(1, NEIGHBOURS + 1):
                distances[step - 1, :-step] = _count_bits(words[:, :-step] ^ words[:, step:])
            close = np.flatnonzero(distances[:, : 16 * CHUNK].min(0) <= MAX_DIFFERENT_BITS)
            pair = rows[close], rows[close + 1 + distances[:, close].argmin(0)]
            found.append(np.minimum(*pair) * count + np.maximum(*pair))
        codes = np.sort(np.concatenate(found))
        codes = codes[np.diff(codes, prepend=-1) > 0]
    return np.stack(np.divmod(codes, count), axis=1)


def _grouped(pairs: Iterator[list[int]], thumbnails: np.ndarray) -> list[list[int]]:
    """Join matching pairs into groups. Each member has to match its group's first, so small steps form no chain."""
    group_of: dict[int, list[int]] = {}
    refused = set()
    for pair in pairs:
        kept, joining = sorted((group_of.setdefault(each, [each]) for each in pair), key=len, reverse=True)
        firsts = kept[0], joining[0]
        if kept is joining or firsts in refused:
            continue
        if len(kept) == 1 or are_copies(thumbnails[kept[:1]], thumbnails[joining]).all():
            kept += joining
            group_of.update(dict.fromkeys(joining, kept))
        else:
            refused.add(firsts)
    return sorted(sorted(group) for each, group in group_of.items() if each == group[0] and len(group) > 1)


def _count_bits(words: np.ndarray) -> np.ndarray:
    """Return the set bits in each column. numpy has `bitwise_count` only from version 2."""
    for shift, mask in ((1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F)):
        words = (words & np.uint64(mask)) + (words >> np.uint64(shift) & np.uint64(mask))
    return words.sum(0).view(np.uint8).reshape(-1, 8).sum(1)


def _squared_slopes(grey: np.ndarray) -> np.ndarray:
    slopes = np.zeros_like(grey)
    slopes[:, 1:] = np.diff(grey, axis=1) ** 2
    slopes[:, :, 1:] += np.diff(grey, axis=2) ** 2
    return slopes


def _tile_sums(values: np.ndarray, side: int = SIDE // TILES) -> np.ndarray:
    """Adding slices is several times as fast as summing over short axes."""
    rows = np.add.reduce([values[:, start::side] for start in range(side)], dtype=np.int32)
    return np.add.reduce([rows[:, :, start::side] for start in range(side)], dtype=np.int32)


def _chunks(items: np.ndarray) -> Iterator[np.ndarray]:
    return (items[start : start + CHUNK] for start in range(0, len(items), CHUNK))
