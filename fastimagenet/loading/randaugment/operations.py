"""RandAugment's operations, as calls of torchvision. They define the results, and the CPU runs them."""

import math
from collections.abc import Callable
from enum import IntEnum, auto
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torchvision.transforms.v2 import functional

from fastimagenet.loading.plans import Augmentation
from fastimagenet.loading.transfer import Transfer

MAX_MAGNITUDE = 30


class Kind(IntEnum):
    """What a kernel has to do for an operation."""

    IDENTITY = auto()
    MOVE = auto()  # each pixel is another pixel, or black
    RELEVEL = auto()  # each grey level becomes another, whatever the image
    CONTRAST = auto()
    AUTOCONTRAST = auto()
    EQUALIZE = auto()
    SATURATION = auto()
    SHARPNESS = auto()


class Operation(NamedTuple):
    kind: Kind
    apply: Callable[[torch.Tensor], torch.Tensor]
    factor: float = 1.0  # the image's own weight, where it is blended with another


def operations(magnitude: int, height: int, width: int) -> list[Operation]:
    """List each of the 14 operations twice: with a positive sign, then with a negative one."""
    strength = magnitude / MAX_MAGNITUDE
    affine = partial(functional.affine, angle=0.0, translate=[0, 0], scale=1.0, shear=[0.0, 0.0])
    shear, shift = math.degrees(math.atan(0.3 * strength)), 150 / 331 * strength

    def signed(sign: int) -> list[Operation]:
        factor = 1 + sign * 0.9 * strength
        return [
            Operation(Kind.MOVE, partial(affine, shear=[sign * shear, 0.0], center=[0, 0])),
            Operation(Kind.MOVE, partial(affine, shear=[0.0, sign * shear], center=[0, 0])),
            Operation(Kind.MOVE, partial(affine, translate=[int(sign * shift * width), 0])),
            Operation(Kind.MOVE, partial(affine, translate=[0, int(sign * shift * height)])),
            Operation(Kind.MOVE, partial(functional.rotate, angle=sign * 30 * strength)),
            Operation(Kind.RELEVEL, partial(functional.adjust_brightness, brightness_factor=factor)),
            Operation(Kind.SATURATION, partial(functional.adjust_saturation, saturation_factor=factor), factor),
            Operation(Kind.CONTRAST, partial(functional.adjust_contrast, contrast_factor=factor), factor),
            Operation(Kind.SHARPNESS, partial(functional.adjust_sharpness, sharpness_factor=factor), factor),
        ]

    identity = Operation(Kind.IDENTITY, lambda images: images)
    unsigned = [
        Operation(Kind.RELEVEL, partial(functional.posterize, bits=round(8 - 4 * strength))),
        Operation(Kind.RELEVEL, partial(functional.solarize, threshold=255 * (1 - strength))),
        Operation(Kind.AUTOCONTRAST, functional.autocontrast),
        Operation(Kind.EQUALIZE, functional.equalize),
    ]
    return [identity, *signed(1), *unsigned, identity, *signed(-1), *unsigned]


def augment_in_groups(pixels: torch.Tensor, augmentation: Augmentation, transfer: Transfer) -> torch.Tensor:
    """Transform `pixels` in place. Images that drew the same operation share one call of it."""
    images = pixels.permute(0, 3, 1, 2)
    table = operations(augmentation.magnitude, *images.shape[2:])
    # An operation without a sign has two places in the table.
    first_place = np.array([table.index(operation) for operation in table])
    for drawn in first_place[augmentation.choices].T:
        order = transfer.upload(torch.from_numpy(np.argsort(drawn, kind="stable")))
        groups = order.split(np.bincount(drawn, minlength=len(table)).tolist())
        for operation, members in zip(table, groups, strict=True):
            if operation.kind != Kind.IDENTITY and len(members):
                images[members] = operation.apply(images[members])
    return pixels
