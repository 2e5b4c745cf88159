"""Finding the class scores in whatever a network returns."""

from collections.abc import Mapping

import torch

from fastimagenet.errors import UserError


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
