"""How a picture becomes the input of a trained network."""

from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field, PositiveFloat
from torchvision.transforms import functional

from fastimagenet.data.loader.framing import Framing
from fastimagenet.data.loader.transfer import IMAGENET_MEAN, IMAGENET_STD, Normalisation
from fastimagenet.data.store.appearance import as_rgb
from fastimagenet.data.store.format import AS_SEEN, Appearance

Parts = dict[str, Any]  # some of the fields of a `Preprocessing`


class Preprocessing(Framing):
    """Weights bring one of these. Called with a PIL image, it gives a 3 x size x size tensor, as validation does."""

    mean: Annotated[tuple[float, ...], Field(min_length=3, max_length=3)] = IMAGENET_MEAN
    std: Annotated[tuple[PositiveFloat, ...], Field(min_length=3, max_length=3)] = IMAGENET_STD
    appearance: Appearance = AS_SEEN

    def __call__(self, image: Image.Image) -> torch.Tensor:
        picture = Image.fromarray(as_rgb(image, self.appearance))
        resized = self.resized(np.array([picture.height, picture.width]))
        top, left = self.margins(resized, np.array(self.size)).tolist()
        picture = picture.resize(resized[::-1].tolist(), Image.Resampling[self.interpolation.upper()])
        crop = functional.to_tensor(picture.crop((left, top, left + self.size, top + self.size)))
        values = functional.normalize(crop, self.mean, self.std)
        if self.resize_mode == "pad":
            values *= functional.crop(torch.ones(1, *resized), top, left, self.size, self.size)
        return values

    def normalisation(self, dtype: torch.dtype = torch.float32) -> Normalisation:
        return Normalisation(dtype, self.mean, self.std)


def checked_parts(parts: Parts) -> Parts:
    """Return the `parts` that are not None, as a `Preprocessing` holds them, or raise pydantic's ValidationError."""
    present = {name: value for name, value in parts.items() if value is not None}
    return {name: value for name, value in Preprocessing.model_validate(present) if name in present}
