"""Colour jitter on the batch's device.

Brightness, contrast and saturation each blend an image with something else: black, its mean grey, or its grey copy.
So an image's jitter is three rows of weights, of (the image, its mean grey, its grey copy), applied in turn.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from fastimagenet.loading.fallback import kernel_or_twin
from fastimagenet.loading.sampling import draw_jitter
from fastimagenet.loading.transfer import Transfer
from fastimagenet.pixels.jit import kernel

Blender = Callable[[torch.Tensor, torch.Tensor], None]


def jitter(pixels: torch.Tensor, blends: np.ndarray, transfer: Transfer) -> torch.Tensor:
    """Return N x H x W x 3 bytes, each image changed by its own 3 x 3 `blends`. `pixels` may be overwritten."""
    blend, pixels = blender_for_gpu(transfer.device) if pixels.is_cuda else blend_on_cpu, pixels.contiguous()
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
    area, single = pixels.shape[1] // 3, np.float32
    planes, grey = np.empty((3, area), single), np.empty(area, single)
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
        from fastimagenet.loading.jitter_triton import blend_with_kernel

        return blend_with_kernel

    def trial(blend: Blender, pixels: torch.Tensor) -> torch.Tensor:
        blend(pixels, torch.from_numpy(draw_jitter(0, np.arange(len(pixels)), 0.4)).to(device))
        return pixels

    twin: Blender = blend_with_torch
    return kernel_or_twin(import_kernel, twin, trial, device, "Running colour jitter")
