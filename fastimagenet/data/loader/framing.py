"""How a picture of any shape is fitted into a network's input."""

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from fastimagenet.recipe.keys import CropShare, Interpolation, ResizeMode

DEFAULT_RESIZE = 1.14  # the short side, over the crop
DEFAULT_CROP_PCT = 1 / DEFAULT_RESIZE

Side = Annotated[int, Field(ge=1, le=8192)]
Filter = Literal["bilinear", "bicubic"]
Rounding = Literal["nearest", "down"]


class Framing(BaseModel):
    """Resize the picture to `size / crop_pct`, and cut a square of `size` from its centre."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    size: Side = 224
    crop_pct: CropShare = DEFAULT_CROP_PCT
    interpolation: Filter = "bilinear"
    resize_mode: ResizeMode = "crop"  # whether the short side, both sides or the long side get that length
    # Of an odd margin's half. torchvision and timm round it to even, and transformers down.
    centre_rounding: Rounding = "nearest"

    def replace(self, **parts: Any) -> Self:
        """Return a copy with the `parts` that are not None. A change to "squash" or "pad" keeps the whole picture."""
        parts = {name: value for name, value in parts.items() if value is not None}
        if parts.get("resize_mode", "crop") not in ("crop", self.resize_mode):
            parts.setdefault("crop_pct", 1.0)
        return type(self)(**dict(self) | parts)

    @property
    def resized_side(self) -> int:
        if self.crop_pct == DEFAULT_CROP_PCT:  # at some sizes the quotient rounds otherwise than this product
            return int(DEFAULT_RESIZE * self.size)
        return max(math.floor(self.size / self.crop_pct), 1)

    @property
    def exact_crop_pct(self) -> float:
        """The `crop_pct` with which timm resizes to the same side."""
        return crop_pct_for(self.size, self.resized_side)

    def in_words(self) -> str:
        words = f"crop_pct {self.crop_pct:.3g}, {self.interpolation}"
        return words if self.resize_mode == "crop" else f"{words}, {self.resize_mode}"

    def resized(self, sides: np.ndarray) -> np.ndarray:
        """Return the resized height and width of pictures, for `sides` of shape 2 x N."""
        if self.resize_mode == "crop":
            return self.resized_side * sides // sides.min(0)
        if self.resize_mode == "squash":
            return np.full_like(sides, self.resized_side)
        return np.rint(sides / (sides.max(0) / self.resized_side)).astype(sides.dtype).clip(min=1)

    def margins(self, resized: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """Return the rows and columns that are cut from the top and the left. Negative ones are added."""
        spare = resized - shape
        cut = spare // 2 if self.centre_rounding == "down" else np.rint(spare / 2).astype(spare.dtype)
        return np.where(spare >= 0, cut, -(-spare // 2))


def centre_filter(interpolation: Interpolation | None) -> Filter | None:
    """Return the filter for centre crops, which are never random."""
    return "bicubic" if interpolation == "random" else interpolation


def crop_pct_for(size: int, resized_side: int) -> float:
    """Return the `crop_pct` that resizes to exactly `resized_side`, here and in timm."""
    share = size / resized_side
    return share if math.floor(size / share) == resized_side else math.nextafter(share, 0)
