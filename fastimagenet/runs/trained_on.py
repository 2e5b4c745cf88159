"""The images that weights have trained on, their ancestors' included. Every weights file that a run writes has this."""

import base64
import json
import logging
import zlib
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from fastimagenet.store.image_keys import ImageKeys, image_keys
from fastimagenet.store.reader import Store
from fastimagenet.store.subset import whole_of

# ImageNet then takes 4.7 MB in a weights file, and one new picture in 1.7 million passes for one of its images.
KEY_BITS = 41
MAX_IMAGES = 20_000_000  # a safetensors header ends at 100 MB

log = logging.getLogger(__name__)

_no_keys = partial(np.empty, 0, np.uint64)


@dataclass(frozen=True, eq=False)
class TrainedOn:
    """Both arrays are sorted, and hold the first `KEY_BITS` bits of keys."""

    keys: np.ndarray = field(default_factory=_no_keys)
    crc_keys: np.ndarray = field(default_factory=_no_keys)  # of those that have a digest, for stores without digests

    @classmethod
    def of(cls, store: Store) -> Self:
        """Return the training images of `store`, but for those that it also validates on, as ImageNet does some."""
        by_crc, best = _short(image_keys(store, "train"))
        scored = {store, *_with_validation_split(store)}
        exempt = _distinct(*(keys for each in scored for keys in _short(image_keys(each, "val"))))
        return cls(*(keys[~_is_in(keys, exempt)] for keys in (_distinct(best), _distinct(by_crc[by_crc != best]))))

    def __or__(self, other: "TrainedOn") -> "TrainedOn":
        return TrainedOn(_distinct(self.keys, other.keys), _distinct(self.crc_keys, other.crc_keys))

    def among_validation(self, store: Store) -> np.ndarray:
        """Return whether each validation image of `store` is one of these."""
        if not len(self.keys):
            return np.zeros(store.split("val").images, bool)
        by_crc, best = _short(image_keys(store, "val"))
        lacks_digest = by_crc == best
        return _is_in(best, self.keys) | _is_in(by_crc, self.keys) | (lacks_digest & _is_in(by_crc, self.crc_keys))

    def encode(self, data_fingerprint: str) -> str:
        """Return the text for a weights file of a run on that data set."""
        if len(self.keys) + len(self.crc_keys) > MAX_IMAGES:
            log.warning("The weights cannot record so many images, so `evaluate` will not recognise any of them.")
            return TrainedOn().encode(data_fingerprint)
        return json.dumps({"data": data_fingerprint, "keys": _packed(self.keys), "crc_keys": _packed(self.crc_keys)})

    @classmethod
    def decode(cls, text: str) -> tuple[Self, str]:
        """Return the images, and the fingerprint of the data set."""
        content = json.loads(text)
        return cls(_unpacked(content["keys"]), _unpacked(content["crc_keys"])), content["data"]


def are_validation_images(held_out: Store) -> bool:
    """Whether the whole store's validation split has a copy of every one of the held-out images."""
    keys = image_keys(held_out, "val").best
    return any(_is_in(keys, np.sort(image_keys(whole, "val").best)).all() for whole in _with_validation_split(held_out))


def _with_validation_split(store: Store) -> list[Store]:
    """Return the whole store, if that split is there. A run with a `holdout` does without it."""
    whole = whole_of(store)
    return [whole] if "val" in whole.manifest.splits and (whole.root / "val").exists() else []


def _short(keys: ImageKeys) -> ImageKeys:
    return ImageKeys(*(each >> np.uint64(64 - KEY_BITS) for each in keys))


def _distinct(*arrays: np.ndarray) -> np.ndarray:
    """`np.unique` hashes in recent versions, which is many times slower for these."""
    keys = np.sort(np.concatenate(arrays))
    return np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))


def _is_in(keys: np.ndarray, among: np.ndarray) -> np.ndarray:
    return np.searchsorted(among, keys, "right") > np.searchsorted(among, keys)


def _packed(keys: np.ndarray) -> str:
    """The gaps between sorted keys are small, so their high bytes compress well when they stand together."""
    planes = np.diff(keys, prepend=np.uint64(0)).astype("<u8").view(np.uint8).reshape(-1, 8).T
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    return base64.b64encode(compressor.compress(planes.tobytes()) + compressor.flush()).decode()


def _unpacked(text: str) -> np.ndarray:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(8, -1)
    return np.cumsum(planes.T.copy().view("<u8").ravel(), dtype=np.uint64)
