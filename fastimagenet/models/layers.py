"""Finding a network's layers, and the class scores in what it returns."""

from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastimagenet.errors import UserError


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """Find BatchNorm layers by their type, since names such as ResNet's `downsample.1` do not give them away."""
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def hooks_of(layer: nn.Module) -> list[Callable[..., object]]:
    tables = (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks)
    return [hook for table in tables for hook in table.values()]


def cast_network(model: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Move `model` to `device`, channels_last, with all but BatchNorm in `dtype`."""
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    for module in model.modules():
        if not isinstance(module, _BatchNorm):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.data = tensor.data.to(dtype)
    return model


DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def logits_of(output: object) -> torch.Tensor:
    """Return the output itself, its entry or attribute `logits`, or else the first item of a tuple."""
    logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    logits = logits[0] if isinstance(logits, tuple | list) and logits else logits
    if not isinstance(logits, torch.Tensor):
        raise UserError(
            f"The network returned a {type(output).__name__} without class scores. Return them as a tensor, first in a "
            'tuple, or under the key "logits".'
        )
    return logits
