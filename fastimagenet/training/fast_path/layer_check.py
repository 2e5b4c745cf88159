"""Whether each layer of the Triton kernels computes what torch does in fp32 from the same inputs.

Over a whole network, half precision's rounding builds up to several percent of a gradient, and would hide an error of
that size. Within one layer it stays at a few tenths of a percent.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastimagenet.training.step.fused import reference
from fastimagenet.training.step.fused.resnet import fused_features, kernels_for

TOLERANCE = 0.01


def layer_fault(network: nn.Module, images: torch.Tensor, *, folded: bool) -> str | None:
    """Run `images` through the network, and say where a result or a gradient differs. Buffers are left changed."""
    kernels = kernels_for(images.device)
    if kernels is reference:
        return None
    comparing = _ComparingKernels(kernels, {module: name for name, module in network.named_modules()})
    with torch.no_grad(), _exact_products():
        fused_features(comparing, network, images, folded=folded)
    names, errors = zip(*comparing.errors, strict=True)
    for name, error in zip(names, torch.stack(errors).tolist(), strict=True):
        if not error <= TOLERANCE:
            return f"differed from torch in fp32 by {error:.1%} in {name}"
    return None


class _ComparingKernels:
    """Stands in for the module `kernels`, and runs each of its layers beside the reference."""

    def __init__(self, kernels: Any, names: dict[nn.Module, str]) -> None:
        self._kernels, self._names = kernels, names
        self.errors: list[tuple[str, torch.Tensor]] = []

    def __getattr__(self, layer: str) -> Callable[..., Any]:
        return partial(self._compare, layer)

    def _compare(self, layer: str, *arguments: Any, **options: Any) -> Any:
        modules = [each for each in tree_leaves(arguments) if isinstance(each, nn.Module)]
        parameters = [each for module in modules for each in module.parameters() if each.requires_grad]
        # The reference's `fold` widens its inputs itself, and has to round where the kernels do.
        widen = (lambda maps: maps) if layer == "fold" else torch.Tensor.float
        outputs, inputs = _run(getattr(self._kernels, layer), arguments, options, lambda maps: maps)
        expected, wide_inputs = _run(getattr(reference, layer), arguments, options, widen)
        # A pixel at which rounding has put a value on the other side of a ReLU's kink is left out of the gradients.
        alike = ((tree_leaves(outputs)[0] > 0) == (tree_leaves(expected)[0] > 0)).all(1, keepdim=True)
        slopes = [torch.randn_like(each) * alike / 64 for each in tree_leaves(outputs) if each is not None]
        ours = _with_gradients(outputs, [*inputs, *parameters], slopes)
        for own, true in zip(ours, _with_gradients(expected, [*wide_inputs, *parameters], slopes), strict=True):
            error, size = (torch.linalg.vector_norm(each, dtype=torch.float32) for each in (own - true, true))
            self.errors.append((self._names[modules[0]] if modules else layer, error / size.clamp(min=1e-30)))
        return tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)


def _run(layer: Callable[..., Any], arguments: Any, options: Any, convert: Callable[..., Any]) -> tuple[Any, list]:
    """Return the layer's outputs, and the feature maps among its arguments as leaves of their graph."""
    own = tree_map_only(torch.Tensor, lambda each: convert(each).detach().requires_grad_(each.ndim == 4), arguments)
    with torch.enable_grad():
        return layer(*own, **options), [each for each in tree_leaves(own) if getattr(each, "requires_grad", False)]


def _with_gradients(outputs: Any, inputs: list[torch.Tensor], slopes: list[torch.Tensor]) -> list[torch.Tensor]:
    results = [each for each in tree_leaves(outputs) if each is not None]
    typed = [slope.to(result.dtype) for slope, result in zip(slopes, results, strict=True)]
    return [*results, *torch.autograd.grad(results, inputs, typed)]


@contextmanager
def _exact_products() -> Iterator[None]:
    """A user's program may have allowed tf32. Tuning convolutions that only the reference runs would waste seconds."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.fp32_precision, cudnn.benchmark
    matmul.fp32_precision, cudnn.benchmark = "ieee", False
    try:
        yield
    finally:
        matmul.fp32_precision, cudnn.benchmark = before
