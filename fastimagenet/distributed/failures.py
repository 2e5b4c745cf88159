"""Explaining a failed collective operation."""

import re

import torch

from fastimagenet.distributed.ranks import rank_and_host
from fastimagenet.errors import LostPeerError, UserError, first_line


def is_lost_peer(error: BaseException) -> bool:
    """Whether this is only the echo of another rank's failure. Gloo's errors have no type of their own."""
    return isinstance(error, torch.distributed.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))


def collective_failure(error: RuntimeError, starting: bool) -> UserError:
    """The error to end with after a collective has failed. NCCL's own account of the cause is kept."""
    rank, text = rank_and_host(), str(error)
    cause = re.sub(r"^\[\S+\] ", "", first_line(error)).partition(". ")[0]
    if last_error := re.search(r"Last error:\s*(?!Exception raised)(\S.*)", text):
        cause += f". Last error: {last_error[1].strip().rstrip('.')}"
    if "/dev/shm" in cause:
        remedy = "Give it more shared memory: in Docker, with --shm-size=8g or --ipc=host."
        return UserError(f"{rank} could not set up NCCL: {cause}. {remedy}")
    if starting and "NCCL error" in text and "ncclRemoteError" not in text:
        return UserError(f"{rank} could not set up NCCL: {cause}. Run again with NCCL_DEBUG=INFO to learn more.")
    return LostPeerError(
        f"{rank} lost the other ranks: {cause}. Look for an earlier error on another machine, or raise --timeout if "
        "they are only slow. The same command resumes the run."
    )
