"""What is asked of any network: its layers, its outputs, and which tensors fit it."""

import re
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastimagenet.errors import UserError

Tensors = dict[str, torch.Tensor]

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
# The parts of a training setup that take the network's outputs, or lie beside it, and do not lead to its class scores.
TRAINING_ONLY = re.compile(
    r"(?i)(^|\.)(aux\w*|\w*decoder\w*|mask_token|project(or|ion)\w*|proj_head|prototypes|queue\w*"
    r"|(dino|ibot|lm)_head|ema_\w+)(\.|$)"
)
HEAD = re.compile(r"(?i)(^|[._])(heads?|fc\d*|classifier|classif|predictor|linear|logits?)[._]")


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
        if device.type == "cpu" and _is_narrow_strided_pointwise(module):
            vars(module)["_conv_forward"] = partial(_subsampling_first, module.stride)  # type: ignore[arg-type]
    return model


def _is_narrow_strided_pointwise(layer: nn.Module) -> bool:
    """As in RepVGG's and MobileOne's stems. With channels_last, oneDNN's gradient of its weights overruns a buffer."""
    if not isinstance(layer, nn.Conv2d) or layer.in_channels >= 16 or layer.stride == (1, 1):
        return False
    return (layer.kernel_size, layer.padding, layer.groups) == ((1, 1), (0, 0), 1)


def _subsampling_first(
    stride: tuple[int, int], images: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    # Unlike a slice's, this gradient stays channels_last.
    return torch.conv2d(nn.functional.avg_pool2d(images, 1, stride), weight, bias)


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


def mismatches_of(offered: Tensors, expected: Tensors) -> list[str]:
    """Return the names that only one side has, or whose tensors differ in shape or in their kind of number."""
    fit = _fitting(offered, expected)
    # Older files have no count of batches, which no output depends on.
    return [name for name in expected | offered if name not in fit and not name.endswith("num_batches_tracked")]


def load_fitting(network: nn.Module, offered: Tensors) -> None:
    state = network.state_dict()  # which carries the modules' version numbers, as MNASNet insists
    state.update(_fitting(offered, state))
    network.load_state_dict(state)


def _fitting(offered: Tensors, expected: Tensors) -> Tensors:
    def form(tensor: torch.Tensor) -> object:
        return tensor.shape, tensor.is_floating_point(), tensor.is_complex(), tensor.is_quantized

    return {name: offered[name] for name in expected if name in offered and form(offered[name]) == form(expected[name])}
