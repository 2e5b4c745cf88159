"""Making sure that the ranks still train one network."""

import torch

from fastimagenet.errors import UserError, some_of
from fastimagenet.models.layers import batch_norms
from fastimagenet.schedule import Epoch
from fastimagenet.training.step.step import Step


def require_equal_weights(step: Step, epoch: Epoch) -> None:
    """Raise on all ranks if their weights or BatchNorm statistics differ in any bit.

    Each rank validates its share of the images with its own copy, so the accuracy would be that of no saved network.
    """
    if step.world.size == 1:
        return
    statistics = [each for norm in batch_norms(step.network) for each in norm.buffers(recurse=False)]
    blocks = [flat for block in step.weights.blocks for flat in (block.master, block.weights)]
    frozen = [each for each in step.network.parameters() if not each.requires_grad]
    own = torch.stack([_checksum(each) for each in (*blocks, *frozen, *statistics)]).tolist()
    checksums = step.world.from_each(lambda: own)
    if others := [rank for rank, each in enumerate(checksums) if each != checksums[0]]:
        raise UserError(
            f"Stopped in epoch {epoch.number}: the weights on rank{'s' * (len(others) > 1)} {some_of(others)} differ "
            "from those on rank 0. Code of your own must change weights in the same way on every rank, and the ranks "
            "need the same kind of device. Otherwise suspect a faulty GPU, or try --no-cuda-graphs. The same command "
            "resumes from the last checkpoint."
        )


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """A sum of the bits as integers, which unlike one of floats is exact in any order."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return tensor.detach().view(integers).sum(dtype=torch.int64)
