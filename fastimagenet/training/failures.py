"""Turning a network's failure on some input into a message with a remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fastimagenet.errors import UserError


@contextmanager
def explained(what: str, memory_advice: str, shape_advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, AssertionError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise UserError(f"{what} does not fit in memory. {memory_advice}") from None
        if is_lost_peer(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, torch._dynamo.exc.TorchDynamoException):
            shape_advice = "torch.compile needs a C++ compiler and a network that it can trace. Use --compile off."
        raise UserError(f"{what} fails: {cause}\n{shape_advice}") from None


def is_lost_peer(error: BaseException) -> bool:
    """Whether this is only the echo of another rank's failure. Gloo's errors have no type of their own."""
    return isinstance(error, torch.distributed.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))
