"""Launching Triton's kernels, and compiling them ahead of their first launch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# What has been launched on the meta device, by the properties that Triton compiles a kernel for.
_wanted: dict[tuple, Callable[[], object]] = {}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch `kernel`. If its first argument is on the meta device, only note that it has to be compiled."""
    if not arguments[0].is_meta:
        kernel[grid](*arguments, **options)
        return
    # Integers that select a variant are passed by name.
    types = tuple(each.dtype if torch.is_tensor(each) else type(each) for each in arguments)
    # Asking for `run` also builds the launcher, which takes Triton 3.6 a call of the C compiler.
    _wanted[kernel, types, *options.items()] = lambda: kernel.warmup(*arguments, grid=grid, **options).run


def take_compile_jobs() -> list[Callable[[], object]]:
    """Return a function for each kernel that was launched on the meta device. It compiles for the current GPU."""
    jobs = list(_wanted.values())
    _wanted.clear()
    return jobs


def multiprocessors(tensor: torch.Tensor) -> int:
    return torch.cuda.get_device_properties(tensor.device).multi_processor_count if tensor.is_cuda else 1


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
