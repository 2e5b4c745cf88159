"""Bytes to the floats that a network expects."""

from dataclasses import dataclass

import torch

from fastimagenet.data.loader.transfer import Transfer

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Normalisation:
    dtype: torch.dtype = torch.float32
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


class Normaliser:
    def __init__(self, normalisation: Normalisation, transfer: Transfer) -> None:
        self.dtype = normalisation.dtype
        self._transfer = transfer
        mean = torch.tensor(normalisation.mean)
        std = torch.tensor(normalisation.std)
        self.affine = torch.stack([-mean / std, 1 / (255 * std)]).float().to(transfer.device)
        self._shift, self._scale = self.affine

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """Convert N x H x W x 3 bytes to floats of that shape, computed in fp32 and rounded once."""
        out = self._transfer.device_buffer(pixels.shape, self.dtype)
        if not out.is_cpu:
            return torch.addcmul(self._shift, pixels, self._scale, out=out)
        if out.dtype == self._scale.dtype:
            pixels = out.copy_(pixels)  # or torch converts into a temporary of the batch's size
        # Broadcasting over whole rows, not over three channels, lets a CPU vectorise.
        width = pixels.shape[2]
        torch.addcmul(self._shift.repeat(width), pixels.flatten(2), self._scale.repeat(width), out=out.flatten(2))
        return out
