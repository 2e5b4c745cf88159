"""An optimizer's state dict as named tensors, which is all that a checkpoint can hold."""

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

PACKED = "packed"
_PLACEHOLDER = "fastimagenet tensor "


def pack(state: Any, device: torch.device) -> dict[str, torch.Tensor]:
    """Return the large tensors themselves, and everything else as the bytes of `torch.save`, under `PACKED`."""
    tensors: dict[str, torch.Tensor] = {}

    def take_out(tensor: torch.Tensor) -> torch.Tensor | str:
        # A checkpoint would lose any other type, layout or device.
        if not (tensor.ndim and tensor.dtype == torch.float32 and tensor.is_contiguous() and tensor.device == device):
            return tensor
        tensors[name := f"{PACKED}.{len(tensors)}"] = tensor.detach()
        return _PLACEHOLDER + name

    torch.save(pytree.tree_map_only(torch.Tensor, take_out, state), file := io.BytesIO())
    return tensors | {PACKED: torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8).to(device)}


def unpack(tensors: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    """Return a copy of the state that `pack` was given. Loading runs no code from the file."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device.type == "cpu" else storage.cuda(device.index)

    def put_back(text: str) -> torch.Tensor | str:
        return tensors[text.removeprefix(_PLACEHOLDER)].to(device, copy=True) if text.startswith(_PLACEHOLDER) else text

    state = torch.load(io.BytesIO(tensors[PACKED].cpu().numpy().tobytes()), place, weights_only=True)
    return pytree.tree_map_only(str, put_back, state)
