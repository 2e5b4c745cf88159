"""Bytes to the floats that a network expects."""

from dataclasses import dataclass

import torch

from fastimagenet.loading.transfer import Transfer

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Normalisation:
    dtype: torch.dtype = torch.float32
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


class Normaliser:
    def __init__(self, normalisation: Normalisation, transfer: Transfer) -> None:
        self._dtype, self._transfer = normalisation.dtype, transfer
        mean, std = torch.tensor(normalisation.mean), torch.tensor(normalisation.std)
        self._terms = torch.stack([-mean / std, 1 / (255 * std)]).to(transfer.device)

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """N x H x W x 3 bytes to floats of that shape, computed in fp32 and rounded once."""
        # Broadcasting over whole rows, not over three channels, lets a CPU vectorise.
        shift, scale = self._terms.repeat(1, pixels.shape[2])
        rows = pixels.flatten(2)
        out = self._transfer.device_buffer(rows.shape, self._dtype)
        if out.is_cpu and out.dtype == scale.dtype:
            rows = out.copy_(rows)  # or torch converts into a temporary of the batch's size
        return torch.addcmul(shift, rows, scale, out=out).view(pixels.shape)
