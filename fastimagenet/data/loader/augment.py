"""Augmenting a batch on its device: RandAugment, colour jitter and random erasing.

Brightness, contrast and saturation each blend an image with something else: black, its mean grey, or its grey copy.
So an image's jitter is three rows of weights, of (the image, its mean grey, its grey copy), applied in turn.
"""

import math
from collections.abc import Callable
from enum import IntEnum, auto
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torchvision.transforms.v2 import functional

from fastimagenet.data.loader.fallback import kernel_or_twin
from fastimagenet.data.loader.plans import Augmentation
from fastimagenet.data.loader.sampling import RANDAUGMENT_CHOICES, draw_jitter
from fastimagenet.data.loader.transfer import Transfer, transfer_to
from fastimagenet.data.pixels.jit import kernel

Blender = Callable[[torch.Tensor, torch.Tensor], None]


def jitter(pixels: torch.Tensor, blends: np.ndarray, transfer: Transfer) -> torch.Tensor:
    """Return N x H x W x 3 bytes, each image changed by its own 3 x 3 `blends`. `pixels` may be overwritten."""
    blend = blender_for_gpu(transfer.device) if pixels.is_cuda else blend_on_cpu
    pixels = pixels.contiguous()
    blend(pixels, transfer.upload(torch.from_numpy(blends)))
    return pixels


def blend_with_torch(pixels: torch.Tensor, blends: torch.Tensor) -> None:
    """The plain version, for a GPU on which Triton cannot run."""
    images = pixels.float()
    red, green, blue = images.split(1, dim=3)
    for of_image, of_mean, of_grey in blends.permute(1, 2, 0)[..., None, None, None]:
        grey = red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
        other = torch.addcmul(of_mean * grey.mean((1, 2), keepdim=True), of_grey, grey)
        images.mul_(of_image).add_(other).clamp_(0, 255)
    pixels.copy_(images.round_())


def blend_on_cpu(pixels: torch.Tensor, blends: torch.Tensor) -> None:
    # torch's own threads would compete with the loader's.
    _blend_images(pixels.numpy().reshape(len(pixels), -1), blends.numpy())


@kernel
def _blend_images(pixels: np.ndarray, blends: np.ndarray) -> None:
    area = pixels.shape[1] // 3
    single = np.float32
    planes = np.empty((3, area), single)
    grey = np.empty(area, single)
    for n in range(len(pixels)):
        for i in range(area):
            for channel in range(3):
                planes[channel, i] = pixels[n, 3 * i + channel]
        for of_image, of_mean, of_grey in blends[n]:
            for i in range(area):
                grey[i] = single(0.2989) * planes[0, i] + single(0.587) * planes[1, i] + single(0.114) * planes[2, i]
            shift = single(of_mean * grey.astype(np.float64).mean() if of_mean else 0)
            for channel in range(3):
                for i in range(area):
                    value = of_image * planes[channel, i] + of_grey * grey[i] + shift
                    planes[channel, i] = min(max(value, single(0)), single(255))
        for i in range(area):
            for channel in range(3):
                pixels[n, 3 * i + channel] = np.int32(planes[channel, i] + single(0.5))


@cache
def blender_for_gpu(device: torch.device) -> Blender:
    def import_kernel() -> Blender:
        from fastimagenet.data.loader.augment_triton import blend_with_kernel

        return blend_with_kernel

    def trial(blend: Blender, pixels: torch.Tensor) -> torch.Tensor:
        blend(pixels, torch.from_numpy(draw_jitter(0, np.arange(len(pixels)), 0.4)).to(device))
        return pixels

    twin: Blender = blend_with_torch
    return kernel_or_twin(import_kernel, twin, trial, device, "Running colour jitter")


def erase(images: torch.Tensor, boxes: np.ndarray, transfer: Transfer) -> None:
    """Set one box of each N x H x W x 3 image to zero. A box is (top, left, height, width), and may be empty."""
    if images.is_cpu:
        for image, (top, left, rows, columns) in zip(images, boxes.tolist(), strict=True):
            image[top : top + rows, left : left + columns] = 0
        return
    erase_with_mask(images, boxes, transfer)


def erase_with_mask(images: torch.Tensor, boxes: np.ndarray, transfer: Transfer) -> None:
    """Erase all the boxes in one copy and two kernels."""
    images.masked_fill_(_within(boxes, images, transfer), 0)


def erase_padding(images: torch.Tensor, unpadded: np.ndarray, transfer: Transfer) -> None:
    """Set all but one box of each image to zero."""
    images.masked_fill_(~_within(unpadded, images, transfer), 0)


def _within(boxes: np.ndarray, images: torch.Tensor, transfer: Transfer) -> torch.Tensor:
    _, height, width, _ = images.shape
    top, left, rows, columns = boxes.T[:, :, None]
    down = np.arange(height) - top
    across = np.arange(width) - left
    inside = np.hstack([(down >= 0) & (down < rows), (across >= 0) & (across < columns)])
    in_rows, in_columns = transfer.upload(torch.from_numpy(inside)).split([height, width], dim=1)
    return in_rows[:, :, None, None] & in_columns[:, None, :, None]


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
    shear = math.degrees(math.atan(0.3 * strength))
    shift = 150 / 331 * strength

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


Augmenter = Callable[[torch.Tensor, Augmentation, Transfer], torch.Tensor]


def augment(pixels: torch.Tensor, augmentation: Augmentation, transfer: Transfer) -> torch.Tensor:
    """Return N x H x W x 3 bytes, each image transformed by its own draws. `pixels` may be overwritten."""
    augmenter = augmenter_for_gpu(transfer.device) if pixels.is_cuda else augment_in_groups
    return augmenter(pixels, augmentation, transfer)


@cache
def augmenter_for_gpu(device: torch.device) -> Augmenter:
    def import_kernels() -> Augmenter:
        from fastimagenet.data.loader.augment_triton import augment_with_kernels

        return augment_with_kernels

    def trial(augmenter: Augmenter, pixels: torch.Tensor) -> torch.Tensor:
        every_choice = np.arange(len(pixels))[:, None] % RANDAUGMENT_CHOICES
        return augmenter(pixels, Augmentation(9, every_choice), transfer_to(device))

    twin: Augmenter = augment_in_groups
    return kernel_or_twin(import_kernels, twin, trial, device, "Running RandAugment")
