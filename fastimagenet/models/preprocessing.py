"""How a picture becomes the input of a trained network."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image
from pydantic import Field, ValidationError
from torchvision.transforms import functional

from fastimagenet.data.loader.framing import Framing
from fastimagenet.data.loader.normalise import IMAGENET_MEAN, IMAGENET_STD, Normalisation
from fastimagenet.data.store.appearance import as_rgb
from fastimagenet.data.store.format import AS_SEEN, Appearance
from fastimagenet.errors import UserError
from fastimagenet.recipe.checks import scale_fault

Mean = Annotated[tuple[float, ...], Field(min_length=3, max_length=3)]
Std = Annotated[tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=3, max_length=3)]
Parts = dict[str, Any]  # some of the fields of a `Preprocessing`


class Preprocessing(Framing):
    """Weights bring one of these. Called with a PIL image, it gives a 3 x size x size tensor, as validation does."""

    mean: Mean = IMAGENET_MEAN
    std: Std = IMAGENET_STD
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


def given_parts(mean: Sequence[float] | None, std: Sequence[float] | None, **framing: Any) -> Parts:
    """Return the parts that the user set in a call of `evaluate` or `predict`, or say what is wrong with them."""
    parts = {name: value for name, value in ({"mean": mean, "std": std} | framing).items() if value is not None}
    faults = {"mean": "it goes with std"} if (mean is None) != (std is None) else {}
    try:
        checked = Preprocessing.model_validate(parts)
    except ValidationError as error:
        faults |= {str(each["loc"][0]): each["msg"].lower() for each in error.errors()}
    if faults.keys() & {"mean", "std"} or min(parts.get("mean", [0])) < 0:
        raise UserError(
            f"mean and std cannot be {mean} and {std}. Give both, each as three numbers for pixels from 0 to 1, with "
            "std above 0: --mean 0.5 0.5 0.5 --std 0.5 0.5 0.5."
        )
    for name, fault in faults.items():
        raise UserError(f"{name} cannot be {parts[name]!r}: {fault}.")
    if wrong_scale := scale_fault(checked.mean, checked.std):
        raise UserError(wrong_scale)
    return {name: getattr(checked, name) for name in parts}
