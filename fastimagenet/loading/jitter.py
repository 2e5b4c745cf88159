"""Colour jitter on the batch's device.

Brightness, contrast and saturation each blend an image with something else: black, its mean grey, or its grey copy.
So an image's jitter is three rows of weights, of (the image, its mean grey, its grey copy), applied in turn.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from fastimagenet.loading.fallback import kernel_or_twin
from fastimagenet.loading.transfer import Transfer

Blender = Callable[[torch.Tensor, torch.Tensor], None]


def jitter(pixels: torch.Tensor, blends: np.ndarray, transfer: Transfer) -> torch.Tensor:
    """Return N x H x W x 3 bytes, each image changed by its own 3 x 3 `blends`. `pixels` may be overwritten."""
    blend, pixels = blender_for_gpu(transfer.device) if pixels.is_cuda else blend_with_torch, pixels.contiguous()
    blend(pixels, transfer.upload(torch.from_numpy(blends)))
    return pixels


def blend_with_torch(pixels: torch.Tensor, blends: torch.Tensor) -> None:
    # A CPU is faster on planes of one colour, and on a few images at a time, which stay in its cache.
    count = 4 if pixels.is_cpu else len(pixels)
    for part, weights in zip(pixels.permute(0, 3, 1, 2).split(count), blends.split(count), strict=True):
        images = part.to(torch.float32, memory_format=torch.contiguous_format)
        red, green, blue = images.split(1, dim=1)
        for of_image, of_mean, of_grey in weights.permute(1, 2, 0)[..., None, None, None]:
            grey = red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
            # Summed as integers, so that the result does not depend on the batch or the number of threads.
            mean = (256 * grey).int().sum((2, 3), keepdim=True) / (256 * grey[0].numel())
            images.mul_(of_image).add_(grey.mul_(of_grey).add_(of_mean * mean)).clamp_(0, 255)
        part.copy_(images.add_(0.5))


@cache
def blender_for_gpu(device: torch.device) -> Blender:
    def try_kernel() -> Blender:
        from fastimagenet.loading.jitter_triton import blend_with_kernel

        pixels = torch.zeros(1, 4, 4, 3, dtype=torch.uint8, device=device)
        blend_with_kernel(pixels, torch.zeros(1, 3, 3, device=device))
        return blend_with_kernel

    twin: Blender = blend_with_torch
    return kernel_or_twin(try_kernel, twin, device, "Running colour jitter")
