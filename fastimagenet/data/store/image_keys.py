"""Knowing a picture by its source's bytes, whatever its name, its place and the store that holds it."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fastimagenet.data.store.format import CATALOG, COPY_OR_PACK_AGAIN
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import UserError

_JPEG_START = b"\xff\xd8"


class ImageKeys(NamedTuple):
    """Two evenly spread 64-bit numbers for each image. Copies of a picture have the same."""

    by_crc: np.ndarray  # from its length and CRC-32, which every store has
    best: np.ndarray  # its digest where the store has one, and otherwise the same


def digest_of(content: bytes) -> int:
    """Return the digest for the catalog, or 0 for a JPEG, whose length and CRC-32 tell it from others.

    A PNG holds CRCs of its own, which cancel half of the file's. Uncompressed pictures all have one length.
    """
    if content.startswith(_JPEG_START):
        return 0
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def numbers_of(content: bytes) -> tuple[int, int, int]:
    """Return the arguments of `keys_from` for one picture."""
    return len(content), zlib.crc32(content), digest_of(content)


def keys_from(nbytes: np.ndarray, crc: np.ndarray, digest: np.ndarray) -> ImageKeys:
    by_crc = scrambled(nbytes << np.uint64(32) | crc)
    return ImageKeys(by_crc, np.where(digest == 0, by_crc, digest))


def image_keys(store: Store, split: str) -> ImageKeys:
    return keys_from(*catalog_numbers(store, split))


def catalog_numbers(store: Store, split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the arguments of `keys_from` for a split's images."""
    from fastimagenet.data.pixels.pages import check_items  # numba is slow to import, and reports do without it

    catalog = store.column(split, CATALOG)
    index = catalog.index
    if check_items(catalog.data, index, np.arange(len(index)), np.zeros(len(index), bool)) >= 0:
        raise UserError(f"{catalog.path} is damaged: a line fails its checksum. {COPY_OR_PACK_AGAIN}")
    # Each line ends in ", bytes, crc]\n". Parsing ImageNet's lines as JSON would take several seconds.
    crc, before = _numbers_ending_at(catalog.data, index["offset"].astype(np.int64) + index["length"] - len("]\n") - 1)
    nbytes, _ = _numbers_ending_at(catalog.data, before - len(", "))
    # The catalog has the digest where other columns have an image's size.
    return nbytes, crc, index["height"].astype(np.uint64) << np.uint64(32) | index["width"]


def written_groups(groups: Iterable[Iterable[int]]) -> list[str]:
    """Return groups of keys as the manifest holds them. Many readers of JSON would round 64-bit numbers."""
    return [" ".join(f"{key:016x}" for key in group) for group in groups]


def joined_keys(keys: np.ndarray, near_copies: Sequence[str]) -> np.ndarray:
    """Give each image in one of these groups the group's first key, so that they count as one picture."""
    if not near_copies:
        return keys
    members = np.frombuffer(bytes.fromhex(" ".join(near_copies)), ">u8").astype(np.uint64)
    sizes = np.array([group.count(" ") + 1 for group in near_copies])
    order = np.argsort(members)
    firsts = np.repeat(members[np.cumsum(sizes) - sizes], sizes)[order]
    members = members[order]
    places = np.searchsorted(members, keys) % len(members)
    return np.where(members[places] == keys, firsts[places], keys)


def scrambled(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, which is one-to-one. Stores and weights depend on it, so it can never change."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return numbers


def _numbers_ending_at(text: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the decimal numbers whose last digits are at `places`, and the places just before their first."""
    numbers = np.zeros(len(places), np.uint64)
    weight = 1
    while (is_digit := (digits := text[places] - np.uint8(ord("0"))) < 10).any():
        numbers += (digits * is_digit).astype(np.uint64) * np.uint64(weight)
        places = places - is_digit
        weight *= 10
    return numbers, places


def set_aside(keys: np.ndarray, labels: np.ndarray, share: float, purpose: str) -> np.ndarray:
    """Return whether each picture is set aside. Each has the chance `share`, drawn from its key and the `purpose`.

    A class that this leaves with nothing to train on, or nothing to score, gets the picture that came closest.
    """
    salt = np.frombuffer(hashlib.sha256(purpose.encode()).digest()[:8], "<u8")
    draws, picture_of = np.unique(scrambled(keys ^ salt), return_inverse=True)
    is_aside = draws < np.uint64(min(int(share * 2**64), 2**64 - 1))
    # One row for each picture and class that it is in. By class, and within it from the lowest draw.
    row_labels, row_pictures = np.divmod(np.unique(labels.astype(np.int64) * len(draws) + picture_of), len(draws))
    starts = np.searchsorted(row_labels, np.arange(row_labels[-1] + 2))
    classes = [pictures for pictures in np.split(row_pictures, starts[1:-1]) if len(pictures)]
    for pictures in classes:
        if is_aside[pictures].all():
            is_aside[pictures[-1]] = False
    # A picture that is in several classes may be all that one of the others trains on.
    in_one_class = np.bincount(row_pictures) == 1
    for pictures in classes:
        if len(pictures) > 1 and not is_aside[pictures].any():
            is_aside[pictures[in_one_class[pictures]][:1]] = True
    return is_aside[picture_of]
