"""Where weights come from: their digest, the run that wrote them and the images that they trained on."""

import base64
import hashlib
import json
import logging
import re
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from fastimagenet.data.store.image_keys import ImageKeys, image_keys
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import leaving_out, subset, whole_of
from fastimagenet.errors import UserError, some_of
from fastimagenet.recipe import Recipe, parse_recipe
from fastimagenet.runs import DESCRIPTION_KEY, INPUTS_KEY, TRAINED_ON_KEY
from fastimagenet.runs.inputs import Inputs, ReadWeights, short_digest
from fastimagenet.runs.locate import find_run_info, local_copy, split_key
from fastimagenet.runs.run_folder import WEIGHTS_NAME, RunFolder, whole_metadata
from fastimagenet.storage import location_of
from fastimagenet.user_code import LIBRARY_PREFIXES
from fastimagenet.utils.files import user_path

log = logging.getLogger(__name__)

# ImageNet then takes 4.7 MB in a weights file, and one new picture in 1.7 million passes for one of its images.
KEY_BITS = 41
MAX_IMAGES = 20_000_000  # a safetensors header ends at 100 MB
# What other programs keep beside their weights, and what changes how those are used.
_SIDE_FILES = ("config.json", "preprocessor_config.json", "preprocessing.json")
_ABOUT_WEIGHTS = re.compile(rb'"(architecture|model_type|library|image_mean)"')  # other programs use those names too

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


@dataclass(frozen=True)
class Origin:
    record: ReadWeights
    trained_on: TrainedOn | None = None
    unrecorded: dict = field(default_factory=dict)  # the description of weights of ours that list no images

    def images_for(self, store: Store, holds_out: bool = False) -> TrainedOn:
        """Return the images that a score on `store` must not count. Other people's weights have none that we know."""
        if self.trained_on:
            return self.trained_on
        whole = whole_of(store)
        classes = sorted(set(self.unrecorded.get("classes", ())) & set(whole.classes))
        reading = whole.manifest.reading
        if not classes:
            return TrainedOn()
        inputs = self.record.inputs
        is_theirs = inputs.data_fingerprint == whole.fingerprint if inputs else reading.split_by == "position"
        is_split_here = holds_out or 0 < reading.val_fraction < 1
        if is_theirs and is_split_here and not inputs:
            log.warning(
                "%s is from a version that did not record its images. The score is right only if it was trained on "
                "this very store, which its run folder would show.",
                self.record.name,
            )
        if is_theirs and holds_out:
            fraction = parse_recipe(inputs.recipe).fraction if inputs else 1.0
            return TrainedOn.of(subset(whole, classes, fraction, self.unrecorded.get("holdout", 0.0), "position"))
        if is_split_here and not is_theirs:
            raise UserError(
                f"{self.record.name} is from a version that did not record the images that it trained on, and the "
                f"ones that are held out in {whole.root} may be among them. Use the store that it was trained on. If "
                "it has seen none of these pictures, use the folder that `fastimagenet export` makes of it."
            )
        return TrainedOn()


def weights_named_in(recipe: Recipe, continues: bool = False) -> dict[str, str]:
    """Return, by key, the weights that `recipe` names. A checkpoint that a run `continues` replaces pretrained ones."""
    pretrained = not continues and recipe.pretrained
    is_saved_model = pretrained is True and recipe.arch.startswith("hf:")
    named = {"pretrained": recipe.arch if is_saved_model else pretrained, "teacher": recipe.teacher}
    return {key: name for key, name in named.items() if name and isinstance(name, str)}


def is_there(weights: str) -> bool:
    """Whether a name stands for published weights, or for something that exists."""
    address = _address_of(weights)
    return address is None or location_of(split_key(address)[0]).exists()


def read_origin(weights: str) -> Origin:
    """Read a run folder, a file or FILE#key. Published weights are known by their name."""
    if (address := _address_of(weights)) is None:
        return Origin(ReadWeights(name=weights, digest=short_digest(weights)))
    file, key = split_key(address)
    with local_copy(file) as path:
        folder = file if path.is_dir() else file[: file.rfind("/") + 1]
        files = _weights_in(path) if path.is_dir() else [path]
        digests = [_digest_of(each) for each in files if each.exists()]  # loading them says what is missing
        # An export has the same weights in both files.
        described = path.with_name(WEIGHTS_NAME) if path.name == "model.pth" else next(iter(files), path)
        metadata = whole_metadata(described) or {}
    if DESCRIPTION_KEY not in metadata:
        beside = (location_of(folder).read(name) or b"" for name in _SIDE_FILES)
        digests += [short_digest(content) for content in beside if _ABOUT_WEIGHTS.search(content)]
    record = ReadWeights(name=weights, digest=short_digest([digests, key]))
    try:
        return _with_history(record, metadata, folder)
    except (ValueError, KeyError, TypeError, zlib.error):
        raise UserError(f"{weights} is damaged: the record of its training cannot be read. Copy it again.") from None


def _with_history(record: ReadWeights, metadata: dict[str, str], folder: str) -> Origin:
    trained_on, data = TrainedOn.decode(metadata[TRAINED_ON_KEY]) if TRAINED_ON_KEY in metadata else (None, None)
    if DESCRIPTION_KEY not in metadata:
        return Origin(record, trained_on)
    if "position" in metadata:
        position = json.loads(metadata["position"])
        record.place = position["epoch"], position["step"]
    if INPUTS_KEY in metadata:
        record.inputs = Inputs.model_validate(json.loads(metadata[INPUTS_KEY]))
    else:
        with suppress(UserError):  # the weights are of use without their run
            info = find_run_info(folder.removesuffix("checkpoints/") or ".")
            record.inputs = info.inputs() if info and data in (None, info.data_fingerprint) else None
    return Origin(record, trained_on, {} if trained_on else json.loads(metadata[DESCRIPTION_KEY]))


def _address_of(weights: str) -> str | None:
    if not weights.startswith(LIBRARY_PREFIXES):
        return weights
    folder = weights.removeprefix("hf:").removeprefix("timm:local-dir:")
    return folder if user_path(folder).is_dir() or folder.startswith(("/", "~", ".")) else None


def _weights_in(folder: Path) -> list[Path]:
    """Return a run's final weights, or its newest checkpoint, or the files of a model that transformers saved."""
    if (folder / WEIGHTS_NAME).exists():
        return [folder / WEIGHTS_NAME]
    whole = [each for each in RunFolder(folder).checkpoints() if whole_metadata(each)]
    return whole[-1:] or sorted([*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")])


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def without_seen(store: Store, origins: Collection[Origin], holds_out: bool = False) -> tuple[Store, int]:
    """Return `store` without the validation images that any of the weights have trained on, and their number."""
    masks = [each.images_for(store, holds_out).among_validation(store) for each in origins]
    if not (names := [each.record.name for each, mask in zip(origins, masks, strict=True) if mask.any()]):
        return store, 0
    is_seen = np.any(masks, axis=0)
    rest = leaving_out(store, is_seen)
    # What is left of held-out images may be only the copies that a set has of its validation images.
    if is_seen.all() or (holds_out and _are_validation_images(rest)):
        raise UserError(
            f"The weights of {some_of(names)} have trained on all the {'held-out' if holds_out else 'validation'} "
            f"images of this store, so a score on those would be too high. Score on other images, or use weights "
            "that were trained without these."
        )
    return rest, int(is_seen.sum())


def _are_validation_images(held_out: Store) -> bool:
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
