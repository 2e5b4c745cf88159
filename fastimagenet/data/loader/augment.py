"""What is done to the finished crops, on their device: RandAugment, colour jitter, normalising and erasing.

On a GPU the first two are the kernels of augment_triton.py, if those agree with the plain versions here.
"""

import logging
import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fastimagenet.data.loader.plans import Augmentation, OperationKind, Plan
from fastimagenet.data.loader.renderer import grey_levels_between
from fastimagenet.data.loader.sampling import RANDAUGMENT_CHOICES, draw_jitter
from fastimagenet.data.loader.transfer import Normaliser, Transfer, transfer_to
from fastimagenet.data.pixels.jit import kernel

MAX_MAGNITUDE = 30

# Takes contiguous N x H x W x 3 bytes, which it may overwrite, and a plan's draws for them. Returns the new bytes.
Augmenter = Callable[[torch.Tensor, Any, Transfer], torch.Tensor]

log = logging.getLogger(__name__)


def augment(pixels: torch.Tensor, plan: Plan, normaliser: Normaliser | None, transfer: Transfer) -> torch.Tensor:
    """Return a renderer's `pixels` as `plan` asks for them, normalised unless the renderer has done that."""
    if plan.augmentation:
        randaugment = randaugment_for_gpu(transfer.device) if pixels.is_cuda else randaugment_with_torch
        pixels = randaugment(pixels, plan.augmentation, transfer)
    if plan.jitter is not None:
        jitter = jitter_for_gpu(transfer.device) if pixels.is_cuda else jitter_with_numba
        pixels = jitter(pixels, plan.jitter, transfer)
    images = normaliser(pixels) if normaliser and pixels.dtype == torch.uint8 else pixels
    if plan.unpadded is not None:
        erase_padding(images, plan.unpadded, transfer)
    if plan.erased is not None:
        erase(images, plan.erased, transfer)
    return images


@cache
def randaugment_for_gpu(device: torch.device) -> Augmenter:
    every_choice = Augmentation(9, np.arange(RANDAUGMENT_CHOICES)[:, None])
    return _triton_or_reference("RandAugment", randaugment_with_triton, randaugment_with_torch, every_choice, device)


@cache
def jitter_for_gpu(device: torch.device) -> Augmenter:
    blends = draw_jitter(0, np.arange(RANDAUGMENT_CHOICES), 0.4)
    return _triton_or_reference("colour jitter", jitter_with_triton, jitter_with_torch, blends, device)


def _triton_or_reference(
    job: str, fast: Augmenter, reference: Augmenter, draws: Any, device: torch.device
) -> Augmenter:
    """Return `fast` if it does to 28 images of noise what `reference` does. Otherwise warn, and return `reference`."""
    shape = (RANDAUGMENT_CHOICES, 24, 24, 3)
    noise = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    try:
        results = [each(noise.to(device, copy=True), draws, transfer_to(device)) for each in (fast, reference)]
        if (error := grey_levels_between(*results).max()) <= 1:
            return fast
        fault = f"Triton's kernel differs from it by up to {error} grey levels."
    except Exception as failure:  # a launch needs Triton, a C compiler and Python's headers
        fault = f"Triton does not run here: {failure}"
    log.warning("Running %s with plain torch, which is slower, since %s", job, fault)
    return reference


class Operation(NamedTuple):
    kind: OperationKind
    apply: Callable[[torch.Tensor], torch.Tensor]
    factor: float = 1.0  # the image's own weight, where it is blended with another


def _operations(magnitude: int, height: int, width: int) -> list[Operation]:
    """List each of the 14 operations twice: with a positive sign, then with a negative one."""
    from torchvision.transforms.v2 import functional  # slow to import, and the Loader does without it

    strength = magnitude / MAX_MAGNITUDE
    affine = partial(functional.affine, angle=0.0, translate=[0, 0], scale=1.0, shear=[0.0, 0.0])
    shear = math.degrees(math.atan(0.3 * strength))
    shift = 150 / 331 * strength

    def signed(sign: int) -> list[Operation]:
        factor = 1 + sign * 0.9 * strength
        return [
            Operation(OperationKind.MOVE, partial(affine, shear=[sign * shear, 0.0], center=[0, 0])),
            Operation(OperationKind.MOVE, partial(affine, shear=[0.0, sign * shear], center=[0, 0])),
            Operation(OperationKind.MOVE, partial(affine, translate=[int(sign * shift * width), 0])),
            Operation(OperationKind.MOVE, partial(affine, translate=[0, int(sign * shift * height)])),
            Operation(OperationKind.MOVE, partial(functional.rotate, angle=sign * 30 * strength)),
            Operation(OperationKind.RELEVEL, partial(functional.adjust_brightness, brightness_factor=factor)),
            Operation(
                OperationKind.SATURATION, partial(functional.adjust_saturation, saturation_factor=factor), factor
            ),
            Operation(OperationKind.CONTRAST, partial(functional.adjust_contrast, contrast_factor=factor), factor),
            Operation(OperationKind.SHARPNESS, partial(functional.adjust_sharpness, sharpness_factor=factor), factor),
        ]

    identity = Operation(OperationKind.IDENTITY, lambda images: images)
    unsigned = [
        Operation(OperationKind.RELEVEL, partial(functional.posterize, bits=round(8 - 4 * strength))),
        Operation(OperationKind.RELEVEL, partial(functional.solarize, threshold=255 * (1 - strength))),
        Operation(OperationKind.AUTOCONTRAST, functional.autocontrast),
        Operation(OperationKind.EQUALIZE, functional.equalize),
    ]
    return [identity, *signed(1), *unsigned, identity, *signed(-1), *unsigned]


def randaugment_with_torch(pixels: torch.Tensor, augmentation: Augmentation, transfer: Transfer) -> torch.Tensor:
    """Images that drew the same operation share one call of it."""
    images = pixels.permute(0, 3, 1, 2)
    table = _operations(augmentation.magnitude, *images.shape[2:])
    # An operation without a sign has two places in the table.
    first_place = np.array([table.index(operation) for operation in table])
    for drawn in first_place[augmentation.choices].T:
        order = transfer.upload(np.argsort(drawn, kind="stable"))
        groups = order.split(np.bincount(drawn, minlength=len(table)).tolist())
        for operation, members in zip(table, groups, strict=True):
            if operation.kind != OperationKind.IDENTITY and len(members):
                images[members] = operation.apply(images[members])
    return pixels


def randaugment_with_triton(pixels: torch.Tensor, augmentation: Augmentation, transfer: Transfer) -> torch.Tensor:
    from fastimagenet.data.loader import augment_triton

    tables = tabulate(augmentation.magnitude, *pixels.shape[1:3], transfer)
    return augment_triton.randaugment(pixels, augmentation.choices, tables, transfer)


# Sizes follow one another, so old ones are dropped. Each transfer has its own, as only its stream follows the upload.
@lru_cache(maxsize=2)
def tabulate(magnitude: int, height: int, width: int, transfer: Transfer) -> list[torch.Tensor]:
    """Return what the Triton kernels need to know of the operations, as four tables with a row for each."""
    listed = _operations(magnitude, height, width)
    # Counted from 1, since torchvision fills with 0.
    numbered = torch.arange(1, height * width + 1, dtype=torch.float32).view(1, height, width)
    ramp = torch.arange(256, dtype=torch.uint8).view(1, 1, 256)
    kinds = torch.tensor([each.kind for each in listed], dtype=torch.int32)
    # Of the image, and of what it is blended with.
    weights = torch.tensor([[each.factor, 1 - each.factor] for each in listed], dtype=torch.float32)
    # For each pixel, the pixel that it comes from, or -1 for black.
    sources = (
        torch.cat([each.apply(numbered) if each.kind == OperationKind.MOVE else numbered for each in listed]).int() - 1
    )
    # What each grey level becomes, unless that depends on the image.
    levels = torch.cat([each.apply(ramp) if each.kind == OperationKind.RELEVEL else ramp for each in listed])
    return [transfer.upload(table) for table in (kinds, weights, sources, levels)]


def jitter_with_torch(pixels: torch.Tensor, blends: np.ndarray, transfer: Transfer) -> torch.Tensor:
    """Apply each image's three `blends`, which `draw_jitter` describes."""
    images = pixels.float()
    red, green, blue = images.split(1, dim=3)
    for of_image, of_mean, of_grey in transfer.upload(blends).permute(1, 2, 0)[..., None, None, None]:
        grey = red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
        other = torch.addcmul(of_mean * grey.mean((1, 2), keepdim=True), of_grey, grey)
        images.mul_(of_image).add_(other).clamp_(0, 255)
    return pixels.copy_(images.round_())


def jitter_with_triton(pixels: torch.Tensor, blends: np.ndarray, transfer: Transfer) -> torch.Tensor:
    from fastimagenet.data.loader import augment_triton

    augment_triton.jitter(pixels, transfer.upload(blends))
    return pixels


def jitter_with_numba(pixels: torch.Tensor, blends: np.ndarray, transfer: Transfer) -> torch.Tensor:
    """For a CPU, where torch's own threads would compete with the loader's."""
    _blend_images(pixels.view(len(pixels), -1).numpy(), blends)
    return pixels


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


def erase(images: torch.Tensor, boxes: np.ndarray, transfer: Transfer) -> None:
    """Set one box of each N x H x W x 3 image to zero. A box is (top, left, height, width), and may be empty."""
    if images.is_cpu:
        for image, (top, left, rows, columns) in zip(images, boxes.tolist(), strict=True):
            image[top : top + rows, left : left + columns] = 0
    else:  # in one copy and two kernels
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
    in_rows, in_columns = transfer.upload(inside).split([height, width], dim=1)
    return in_rows[:, :, None, None] & in_columns[:, None, :, None]
