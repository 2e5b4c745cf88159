"""How finished pixels become the loop's input: their buffers, their copy to its device, and normalising them there."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastimagenet.errors import UserError
from fastimagenet.utils.limits import usable_memory

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Transfer:
    """On a CPU nothing moves: the loop gets the very memory that the workers wrote."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._spare: dict[torch.dtype, deque[np.ndarray]] = {}

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        """Return memory for workers to fill. It is reused only once nothing refers to it, so batches can be kept."""
        nbytes = math.prod(shape) * dtype.itemsize
        spare = self._spare.setdefault(dtype, deque(maxlen=8))
        try:
            block = spare.pop()
        except IndexError:
            block = None
        if block is None or len(block) < nbytes:
            block = np.empty(nbytes, np.uint8)
        lease = block[:nbytes].reshape(*shape[:-1], -1)
        weakref.finalize(lease, spare.append, block)
        return torch.from_numpy(lease) if dtype == torch.uint8 else torch.from_numpy(lease).view(dtype)

    def device_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.host_buffer(shape, dtype)

    def free_bytes(self) -> int:
        return usable_memory()

    def lasting_buffer(self, nbytes: int) -> torch.Tensor:
        """Return bytes on the device for the side stream, which `return_freed_memory` can give back whole."""
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def return_freed_memory(self) -> None:
        """Give the device back what torch's allocator has kept. This waits for the device, so it has to be rare."""

    def upload(self, values: torch.Tensor | np.ndarray) -> torch.Tensor:
        """Return `values` on the device, without waiting for the copy."""
        return torch.as_tensor(values, device="cpu")

    def side_stream(self) -> AbstractContextManager[Any]:
        """Return a context in which device work runs beside the training step, on a stream of its own."""
        return nullcontext()

    def ready_event(self) -> Any:
        """Return an event for the side stream's work so far, or None where work is done at once."""

    def hand_over(self, tensors: Sequence[torch.Tensor], ready: Any) -> None:
        """Make `tensors`, which are complete at the event `ready`, safe to use on the caller's stream."""


class CudaTransfer(Transfer):
    """Pixels go from pinned memory to the GPU on a side stream, which the loop's stream waits for by an event."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        self._lasting_stream = torch.cuda.Stream(device)

    def host_buffer(self, shape: Sequence[int], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        # torch's pinned allocator reuses blocks, and holds each back until the copies queued from it are done.
        with torch.cuda.device(self.device):
            return torch.empty(shape, dtype=dtype, pin_memory=True)

    def device_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def lasting_buffer(self, nbytes: int) -> torch.Tensor:
        # Once freed on the side stream, it could lend a corner to a batch, and all of it would have to stay.
        with torch.cuda.stream(self._lasting_stream):
            buffer = super().lasting_buffer(nbytes)
        buffer.record_stream(self._stream)
        return buffer

    def return_freed_memory(self) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.empty_cache()

    def upload(self, values: torch.Tensor | np.ndarray) -> torch.Tensor:
        return super().upload(values).pin_memory().to(self.device, non_blocking=True)

    def side_stream(self) -> AbstractContextManager[Any]:
        # A new thread starts on GPU 0, and would leave a context of every rank there.
        if threading.current_thread() is not threading.main_thread():
            torch.cuda.set_device(self.device)
        return torch.cuda.stream(self._stream)

    def ready_event(self) -> Any:
        return self._stream.record_event()

    def hand_over(self, tensors: Sequence[torch.Tensor], ready: Any) -> None:
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(ready)
        for tensor in tensors:
            # Or the side stream could be given this memory again while the step still reads it.
            tensor.record_stream(consumer)


def transfer_to(device: str | torch.device) -> Transfer:
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise UserError(f'There is no device {device}. Use "cpu", "cuda" or "cuda:N".')
    device = torch.device(device)
    if device.type == "cpu":
        return Transfer(device)
    if (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f'There is no device {device} here; torch sees {torch.cuda.device_count()} GPUs. Use "cpu".')
    return CudaTransfer(torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index))


@dataclass(frozen=True)
class Normalisation:
    """The floats that a network expects. `mean` and `std` are for pixels from 0 to 1."""

    dtype: torch.dtype = torch.float32
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


class Normaliser:
    """A `Normalisation` on a transfer's device. Kernels that normalise as they resize read `affine`."""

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
