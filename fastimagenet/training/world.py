"""This process among the others that torchrun started, and its device."""

import datetime
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fastimagenet.errors import LostPeerError, UserError
from fastimagenet.launchers.workers import DEFAULT_TIMEOUT
from fastimagenet.training.failures import is_lost_peer
from fastimagenet.training.options import DeviceChoice

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    grouped: bool = False  # under torchrun; even one rank then takes the path that many would

    @property
    def leads(self) -> bool:
        """Whether this is the one process that prints."""
        return self.rank == 0

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.grouped:
            dist.all_reduce(tensor)
        return tensor

    def greatest(self, value: float) -> float:
        tensor = torch.tensor(value, device=self.device)
        if self.grouped:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.item()

    def from_rank(self, rank: int, value: Value) -> Value:
        """The `value` that `rank` gave."""
        carried = [value]
        if self.grouped:
            dist.broadcast_object_list(carried, rank)
        return carried[0]

    def from_each(self, produce: Callable[[], Value]) -> list[Value]:
        """Run `produce` on every rank. All get all the results, or all raise the first UserError among them."""
        own: Any
        try:
            own = produce()
        except UserError as error:
            own = type(error)(f"{error} (on {platform.node()})" if self.rank else str(error))
        results = [own] * self.size
        if self.grouped:
            dist.all_gather_object(results, own)
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def require_gpus(wanted: int) -> None:
    """Refuse, in words, what would fail later with a CUDA error or a hang."""
    found = torch.cuda.device_count()
    if wanted > found:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hidden = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
        fewer = f"Use --gpus {found}" if found else "Check the driver with nvidia-smi"
        raise UserError(
            f"This needs {wanted} GPU{'s' * (wanted > 1)} on this machine, and torch sees {found}{hidden}. "
            f"{fewer}, or run on the CPU with `launch one-machine --procs N` or `--device cpu`."
        )


@contextmanager
def join_world(choice: DeviceChoice = "auto", timeout: int = DEFAULT_TIMEOUT) -> Iterator[World]:
    """Under torchrun, join the other ranks: over NCCL on GPUs, over Gloo on CPUs."""
    device = _claim_device(choice)
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        yield World(device)
        return
    on_gpu = device.type == "cuda"
    backend, patience = "nccl" if on_gpu else "gloo", datetime.timedelta(seconds=timeout)
    try:
        dist.init_process_group(backend, timeout=patience, device_id=device if on_gpu else None)
        yield World(device, dist.get_rank(), dist.get_world_size(), grouped=True)
    except RuntimeError as error:
        if not is_lost_peer(error):
            raise
        cause = re.sub(r"^\[\S+\] ", "", str(error).strip().partition("\n")[0]).partition(". ")[0]
        raise LostPeerError(
            f"Rank {os.environ['RANK']} on {platform.node()} lost the other ranks: {cause}. Look for an earlier "
            "error on another machine, or raise --timeout if they are only slow. The same command resumes the run."
        ) from None
    # Not after an error: tearing down can wait for ranks that are stuck in a collective.
    dist.destroy_process_group()


def _claim_device(choice: DeviceChoice) -> torch.device:
    # Counting asks the driver alone, so GPUs that torch cannot use give the error below and not a silent CPU run.
    if choice == "cpu" or (choice == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    require_gpus(int(os.environ.get("LOCAL_WORLD_SIZE", index + 1)))
    device = torch.device("cuda", index)
    torch.backends.cudnn.benchmark = True  # shapes are static within a phase
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"torch {torch.__version__} cannot use GPU {index}: {str(error).strip().splitlines()[0]}\n"
            "Free the GPU if it is busy. Otherwise install a torch that is built for this GPU and driver, "
            "or use --device cpu."
        ) from None
    return device
