"""fp32 master weights behind a network of any precision."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from fastimagenet.errors import UserError, some_of
from fastimagenet.training.model import cast_network

# Elements. Fused kernels vectorise only over aligned tensors.
_ALIGNMENT = 8


class MasterWeights:
    """Casts `network`, and keeps the fp32 weights and gradients that the optimizer works on.

    An fp32 network gets masters too, so that every precision runs the same code.
    """

    def __init__(self, network: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.network = cast_network(network, device, torch.float32)
        self.trained = {name: each for name, each in network.named_parameters() if each.requires_grad}
        self.masters = {name: each.detach().clone() for name, each in self.trained.items()}
        cast_network(network, device, dtype)

        lengths = (-(-master.numel() // _ALIGNMENT) * _ALIGNMENT for master in self.masters.values())
        offsets = [0, *itertools.accumulate(lengths)]
        self.gradient = torch.zeros(offsets[-1], device=device)
        for master, offset in zip(self.masters.values(), offsets, strict=False):
            master.grad = self.gradient.as_strided(master.shape, master.stride(), offset)
        self.master_of = {parameter: self.masters[name] for name, parameter in self.trained.items()}
        # torch has one kernel for a whole list of tensors only if they share a dtype.
        dtypes = dict.fromkeys(parameter.dtype for parameter in self.master_of)
        self._groups = [[parameter for parameter in self.master_of if parameter.dtype == each] for each in dtypes]

    def collect_gradients(self, *, add: bool) -> None:
        """Move the network's gradients into the fp32 ones, over them or adding to them."""
        for group in self._groups:
            move = torch._foreach_add_ if add else torch._foreach_copy_
            move(self._master_gradients(group), self._gradients(group))
            for parameter in group:
                parameter.grad = None

    def fold_sum_into(self, parameters: Sequence[nn.Parameter], batches: int) -> None:
        """Turn the last batch's gradients of `parameters` into the mean over all `batches`, computed in fp32."""
        sums, last = self._master_gradients(parameters), self._gradients(parameters)
        torch._foreach_add_(sums, last)
        torch._foreach_div_(sums, batches)
        torch._foreach_copy_(last, sums)

    @torch.no_grad()
    def refresh_network(self) -> None:
        for group in self._groups:
            torch._foreach_copy_(list(group), [self.master_of[parameter] for parameter in group])

    def state(self) -> dict[str, torch.Tensor]:
        """The stock model's state dict, as live tensors, with the masters in the trained weights' places."""
        return {
            name: self.master_of.get(tensor, tensor).detach()
            for name, tensor in self.network.state_dict(keep_vars=True).items()
        }

    def _master_gradients(self, parameters: Iterable[nn.Parameter]) -> list[torch.Tensor]:
        return [gradient for parameter in parameters if (gradient := self.master_of[parameter].grad) is not None]

    def _gradients(self, parameters: Sequence[nn.Parameter]) -> list[torch.Tensor]:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if len(gradients) < len(parameters):
            unused = [name for name, parameter in self.trained.items() if parameter.grad is None]
            raise UserError(f"The network's output does not depend on {some_of(unused)}. Freeze or remove them.")
        return gradients
