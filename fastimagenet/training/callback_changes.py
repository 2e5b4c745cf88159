"""Carrying what a callback does to the network over into the step, and refusing what the step cannot follow."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from fastimagenet.errors import UserError, some_of
from fastimagenet.models.layers import batch_norms, hooks_of
from fastimagenet.training.step.host_state import HostState
from fastimagenet.training.step.step import Step

# Between a validation and the saving of the weights that it scored.
HOOKS_BEFORE_SAVING = ("on_validation", "on_epoch")

log = logging.getLogger(__name__)


@contextmanager
def following_changes(step: Step, hook: str) -> Iterator[None]:
    """The user's callbacks are called for `hook` within this, on all ranks together."""
    modes = {module: module.training for module in step.network.modules()}
    tensors = _identify_tensors(step.network)
    is_fast = step.graph_pool or step.kernels != "torch"
    settings, values = _layer_settings(step.network) if is_fast else {}, step.host_state() if step.graph_pool else None
    validated = step.published_state() if hook in HOOKS_BEFORE_SAVING else {}
    validated = {name: tensor.clone() for name, tensor in validated.items()}
    yield
    if replaced := sorted({name for name, *_ in tensors ^ _identify_tensors(step.network)}):
        raise UserError(
            f"A callback's {hook} replaced, added, removed, froze or unfroze {some_of(replaced, 3)}, and the optimizer "
            "cannot follow that. Change values in place, as with weight.data.mul_(mask). To train other layers, start "
            "a new run with this one's weights as pretrained."
        )
    if not step.network.training:  # a forgotten eval() would switch off dropout and BatchNorm's updates
        for module, training in modes.items():
            module.training = training
    step.weights.adopt_network_changes()
    if validated:
        _require_unchanged(validated, step.published_state(), hook)
    if is_fast and (changed := step.world.first_objection(some_of(_changes(step, settings, values), 3))):
        step.release_graphs()
        step.use_kernels("torch")
        log.warning(
            "Going on without the fast path, because a callback changed %s, which it would not follow. To keep CUDA "
            "graphs, hold a value that changes in a tensor on the device, and change it in place.",
            changed,
        )


def _changes(step: Step, settings: dict[str, tuple], values: HostState | None) -> list[str]:
    """A graph repeats Python's values, and neither it nor our kernels would see a layer's new mode or hooks."""
    layers = [f"the layer {name!r}" for name, now in _layer_settings(step.network).items() if now != settings.get(name)]
    return layers or (step.host_state().changes_since(values) if values else [])


def _layer_settings(network: nn.Module) -> dict[str, tuple]:
    return {
        name: (layer, layer.training, vars(layer).get("forward"), *hooks_of(layer))
        for name, layer in network.named_modules()
    }


def _identify_tensors(network: nn.Module) -> set[tuple[str, int, bool]]:
    """The step holds on to the memory of parameters and BatchNorm's statistics. Other buffers it knows only by name."""
    statistics = {each for norm in batch_norms(network) for each in norm.buffers(recurse=False)}
    return {(name, each.data_ptr(), each.requires_grad) for name, each in network.named_parameters()} | {
        (name, each.data_ptr() if each in statistics else 0, False) for name, each in network.named_buffers()
    }


def _require_unchanged(validated: dict[str, torch.Tensor], now: dict[str, torch.Tensor], hook: str) -> None:
    def is_same(old: torch.Tensor, new: torch.Tensor) -> bool:
        return old.shape == new.shape and torch.allclose(old, new.to(old), rtol=0, atol=0, equal_nan=True)

    if changed := [name for name in validated if not is_same(validated[name], now[name])]:
        raise UserError(
            f"A callback's {hook} changed {some_of(changed, 3)}, so the saved weights would not have the reported "
            "accuracy. Change weights in on_epoch_start or on_step, and call eval() before you run the network."
        )
