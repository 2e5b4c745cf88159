"""What all the backward passes here have in common."""

import functools
from collections.abc import Callable
from typing import Any

import torch


class SecondDerivativeError(NotImplementedError):
    pass


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Refuse `create_graph=True`. `once_differentiable` lets it through if the incoming gradient is constant."""

    @functools.wraps(backward)
    def checked(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled():
            raise SecondDerivativeError
        return backward(ctx, *gradients)

    return checked
