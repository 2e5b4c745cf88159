"""Choosing the encoding of each size that prep makes."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

from fastimagenet.data.store.format import Codec, Encoding, Journal, Manifest, Size, sorted_sizes
from fastimagenet.errors import UserError
from fastimagenet.recipe import Recipe

DEFAULT_QUALITY = 90
RAW_CODEC = Codec(encoding="raw")
BLOCKS_CODEC = Codec(encoding="blocks")
# Raw originals would take ten times the space. Only images that are not ordinary JPEGs are encoded at this quality.
FULL_CODEC = Codec(encoding="jpeg", quality=98)
# Any loss in a small validation image costs accuracy. A large one can be a fine JPEG.
LARGEST_RAW_VALIDATION = 256
VALIDATION_QUALITY = 98
# From this quality on, subsampling would be most of a validation image's loss.
FULL_CHROMA_QUALITY = 95
# Up to this size a GPU outruns a few cores' JPEG decoding, and ImageNet in blocks fits in 80 GB beside the network.
LARGEST_IN_BLOCKS = 192


@dataclass(frozen=True)
class Asked:
    """What the user gave for one split."""

    encoding: Encoding | None = None
    quality: int | None = None
    prefix: str = ""  # of the two options' names

    def __post_init__(self) -> None:
        if self.encoding not in (None, *get_args(Encoding)):
            choices = ", ".join(get_args(Encoding))
            raise UserError(f"{self.prefix}encoding cannot be {self.encoding!r}. Make it one of {choices}.")
        if self.quality is not None and self.quality not in range(1, 101):
            raise UserError(f"{self.prefix}quality cannot be {self.quality!r}. Make it a whole number from 1 to 100.")
        if self.encoding not in (None, "jpeg") and self.quality is not None:
            option = "--" + self.prefix.replace("_", "-")
            raise UserError(
                f"{option}quality is for JPEG, and {option}encoding {self.encoding} has none. Leave one of them out."
            )

    def __bool__(self) -> bool:
        return self.encoding is not None or self.quality is not None

    def allows(self, codec: Codec) -> bool:
        return self.encoding in (None, codec.encoding) and self.quality in (None, codec.quality)

    def codec(self, default_quality: int) -> Codec:
        if self.encoding in (None, "jpeg"):
            return Codec(quality=self.quality or default_quality)
        return Codec(encoding=self.encoding)


def for_validation(codec: Codec) -> Codec:
    return codec.model_copy(update={"full_chroma": (codec.quality or 0) >= FULL_CHROMA_QUALITY})


def choose_codecs(
    wanted: Mapping[str, Collection[Size]],
    asked: Mapping[str, Asked],
    recipes: Iterable[Recipe],
    manifest: Manifest,
    journal: Journal,
) -> dict[str, dict[Size, Codec]]:
    """Give each split's `wanted` sizes what was asked for, or else what the store uses, or else the default."""
    # A recipe in fp32 is taken to be for a CPU.
    for_gpus = {size for recipe in recipes if recipe.precision != "fp32" for size in recipe.stored_sizes()["train"]}
    begun = [each for each in journal.codecs() if each[1] != "full" and each[1] in wanted.get(each[0], ())]
    if not all(asked[split].allows(codec) for split, _, codec in begun):
        begun = []  # it was begun with other options
    used: dict[str, dict[int, Codec]] = {"train": {}, "val": {}}
    for split, size, codec in (*begun, *manifest.codecs()):
        if size != "full":
            used[split][size] = codec

    def training(size: int) -> Codec:
        default = asked["train"].codec(DEFAULT_QUALITY)
        if size in for_gpus and not asked["train"] and size not in used["train"]:
            return BLOCKS_CODEC if size <= LARGEST_IN_BLOCKS else default
        nearest_first = (used["train"][each] for each in sorted(used["train"], key=lambda each: abs(each - size)))
        return next(filter(asked["train"].allows, nearest_first), default)

    def validation(size: int) -> Codec:
        if size in used["val"] and asked["val"].allows(used["val"][size]):
            return used["val"][size]
        has_training = used["train"] or wanted.get("train")
        beside = training(size) if has_training else next(iter(used["val"].values()), FULL_CODEC)
        # Where training needs no decoding, neither should validation.
        if not asked["val"] and (size <= LARGEST_RAW_VALIDATION or beside.encoding != "jpeg"):
            return RAW_CODEC
        return for_validation(asked["val"].codec(VALIDATION_QUALITY))

    choose = {"train": training, "val": validation}
    return {
        split: {size: FULL_CODEC if size == "full" else choose[split](size) for size in sorted_sizes(sizes)}
        for split, sizes in wanted.items()
    }
