"""RandAugment's operations as tables that a kernel can read, made by running torchvision on indices and a ramp."""

from functools import lru_cache
from typing import NamedTuple

import torch

from fastimagenet.loading.randaugment.operations import Kind, operations
from fastimagenet.loading.transfer import Transfer


class Tables(NamedTuple):
    """Each has a row for each of the 28 choices."""

    kinds: torch.Tensor
    weights: torch.Tensor  # of the image, and of what it is blended with
    sources: torch.Tensor  # for each pixel, the pixel that it comes from, or -1 for black
    levels: torch.Tensor  # what each grey level becomes, unless that depends on the image


# Sizes follow one another, so old ones are dropped. Each transfer has its own, as only its stream follows the upload.
@lru_cache(maxsize=2)
def tabulate(magnitude: int, height: int, width: int, transfer: Transfer) -> Tables:
    listed = operations(magnitude, height, width)
    # Counted from 1, since torchvision fills with 0.
    numbered = torch.arange(1, height * width + 1, dtype=torch.float32).view(1, height, width)
    ramp = torch.arange(256, dtype=torch.uint8).view(1, 1, 256)
    tables = Tables(
        kinds=torch.tensor([each.kind for each in listed], dtype=torch.int32),
        weights=torch.tensor([[each.factor, 1 - each.factor] for each in listed], dtype=torch.float32),
        sources=torch.cat([each.apply(numbered) if each.kind == Kind.MOVE else numbered for each in listed]).int() - 1,
        levels=torch.cat([each.apply(ramp) if each.kind == Kind.RELEVEL else ramp for each in listed]),
    )
    return Tables(*map(transfer.upload, tables))
