"""Turning one picture into the input of a trained network."""

from dataclasses import dataclass

import torch
from PIL import Image
from torchvision.transforms import functional

from fastimagenet.loading.plans import VAL_RESIZE
from fastimagenet.store.decoding import as_rgb


@dataclass(frozen=True)
class Preprocess:
    """Resizes, cuts the centre and normalises, as validation does. A PIL image becomes a 3 x size x size tensor."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, image: Image.Image) -> torch.Tensor:
        resized = functional.resize(Image.fromarray(as_rgb(image)), int(VAL_RESIZE * self.size))
        return functional.normalize(
            functional.to_tensor(functional.center_crop(resized, self.size)), self.mean, self.std
        )
