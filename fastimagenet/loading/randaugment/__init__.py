"""RandAugment (Cubuk and others, 2019) with torchvision's operations and magnitudes, on the batch's device."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from fastimagenet.loading.fallback import kernel_or_twin
from fastimagenet.loading.plans import Augmentation
from fastimagenet.loading.randaugment.operations import augment_in_groups
from fastimagenet.loading.transfer import Transfer, transfer_to

Augmenter = Callable[[torch.Tensor, Augmentation, Transfer], torch.Tensor]


def augment(pixels: torch.Tensor, augmentation: Augmentation, transfer: Transfer) -> torch.Tensor:
    """Return N x H x W x 3 bytes, each image transformed by its own draws. `pixels` may be overwritten."""
    augmenter = augmenter_for_gpu(transfer.device) if pixels.is_cuda else augment_in_groups
    return augmenter(pixels, augmentation, transfer)


@cache
def augmenter_for_gpu(device: torch.device) -> Augmenter:
    def try_kernels() -> Augmenter:
        from fastimagenet.loading.randaugment.kernels import augment_with_kernels

        pixels = torch.zeros(1, 4, 4, 3, dtype=torch.uint8, device=device)
        augment_with_kernels(pixels, Augmentation(1, np.zeros((1, 1), np.intp)), transfer_to(device))
        return augment_with_kernels

    twin: Augmenter = augment_in_groups
    return kernel_or_twin(try_kernels, twin, device, "Running RandAugment")
