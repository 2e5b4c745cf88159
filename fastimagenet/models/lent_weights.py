"""Recognising weights that this process has loaded or trained, wherever a program has put them since."""

from collections.abc import Iterable

import torch
from torch import nn

from fastimagenet.runs.origin import Origin

_SAMPLE = 16  # values, which no two trainings have in common

_origins: dict[bytes, list[Origin]] = {}  # by the sample of a weight


def remember(parameters: Iterable[torch.Tensor], origin: Origin) -> None:
    for parameter in parameters:
        for dtype in (torch.float32, torch.float16, torch.bfloat16):  # the program may cast them
            if sample := _sample_of(parameter, dtype):
                known = _origins.setdefault(sample, [])
                known += [origin] * all(each.record.digest != origin.record.digest for each in known)


def origins_of(tensors: Iterable[torch.Tensor]) -> list[Origin]:
    """Return as few origins as explain `tensors`. Runs that froze a layer all have the same weights in it."""
    found: dict[str, Origin] = {}
    for candidates in sorted((_origins.get(_sample_of(each, torch.float32), []) for each in tensors), key=len):
        if candidates and not any(each.record.digest in found for each in candidates):
            found[candidates[0].record.digest] = candidates[0]
    return list(found.values())


def _sample_of(tensor: torch.Tensor, dtype: torch.dtype) -> bytes:
    """Return nothing for a tensor that cannot be told from others."""
    if not has_values(tensor) or tensor.ndim < 2 or not tensor.is_floating_point():
        return b""
    values = tensor.detach()[:_SAMPLE].flatten()[:_SAMPLE].to(dtype).float().cpu()
    return values.numpy().tobytes() if len(values.unique()) > _SAMPLE // 2 else b""


def has_values(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)
    return is_plain and not nn.parameter.is_lazy(tensor) and tensor.numel() > 0
