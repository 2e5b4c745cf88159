"""RandAugment (Cubuk and others, 2019) with torchvision's operations and magnitudes, on the batch's device."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from fastimagenet.loading.fallback import kernel_or_twin
from fastimagenet.loading.plans import Augmentation
from fastimagenet.loading.randaugment.operations import augment_in_groups
from fastimagenet.loading.sampling import RANDAUGMENT_CHOICES
from fastimagenet.loading.transfer import Transfer, transfer_to

Augmenter = Callable[[torch.Tensor, Augmentation, Transfer], torch.Tensor]


def augment(pixels: torch.Tensor, augmentation: Augmentation, transfer: Transfer) -> torch.Tensor:
    """Return N x H x W x 3 bytes, each image transformed by its own draws. `pixels` may be overwritten."""
    augmenter = augmenter_for_gpu(transfer.device) if pixels.is_cuda else augment_in_groups
    return augmenter(pixels, augmentation, transfer)


@cache
def augmenter_for_gpu(device: torch.device) -> Augmenter:
    def import_kernels() -> Augmenter:
        from fastimagenet.loading.randaugment.kernels import augment_with_kernels

        return augment_with_kernels

    def trial(augmenter: Augmenter, pixels: torch.Tensor) -> torch.Tensor:
        every_choice = np.arange(len(pixels))[:, None] % RANDAUGMENT_CHOICES
        return augmenter(pixels, Augmentation(9, every_choice), transfer_to(device))

    twin: Augmenter = augment_in_groups
    return kernel_or_twin(import_kernels, twin, trial, device, "Running RandAugment")
