"""Which of a network's parameters are its head, which are frozen, and what rate and decay each gets."""

import itertools
import logging
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from fastimagenet.errors import UserError, did_you_mean, some_of
from fastimagenet.models.layers import HEAD, batch_norms
from fastimagenet.recipe import Recipe

ALL_BUT_HEAD = "all-but-head"
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm)

log = logging.getLogger(__name__)


def head_names(network: nn.Module, classes: int) -> list[str]:
    """Return the state dict's names within the classifier: the one that timm names, or the last with `classes` rows."""
    modules = dict(network.named_modules())
    named = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    heads = [name for name in ([named] if isinstance(named, str) else named) if name in modules]
    if not any(_has_rows(each, classes) for name in heads for each in modules[name].modules()):
        # weight_norm and its kin move a layer's weight into a child.
        heads = [name.partition(".parametrizations.")[0] for name in modules if _has_rows(modules[name], classes)][-1:]
    if heads == [""]:
        return [name for name, each in network.named_parameters(recurse=False) if each.shape[:1] == (classes,)]
    return [name for name in network.state_dict() if name.startswith(tuple(f"{head}." for head in heads))]


def head_layer(network: nn.Module, classes: int) -> nn.Module | None:
    """Return the layer of the head that gives the class scores, or the first if there are two, as in DeiT."""
    state = network.state_dict()
    rows = (name for name in head_names(network, classes) if state[name].ndim > 1 and len(state[name]) == classes)
    name = next(rows, None)
    return None if name is None else network.get_submodule(name.rpartition(".")[0].partition(".parametrizations.")[0])


def head_module(head: Sequence[str]) -> str:
    """Return the outermost module around the `head`, such as MobileNet's `classifier`, if it is named for one."""
    outermost = next(iter(head), "").partition(".")[0]
    return outermost if HEAD.search(f"{outermost}.") else ""


def freeze(network: nn.Module, patterns: Sequence[str], classes: int) -> None:
    """Stop training the parameters that `patterns` match. A BatchNorm that is frozen whole keeps its statistics too."""
    tensors = network.state_dict(keep_vars=True)
    frozen = {tensors[name] for pattern in patterns for name in _matching(network, pattern, classes)}
    for parameter in frozen.intersection(network.parameters()):
        parameter.requires_grad_(False)
    for norm in batch_norms(network):
        if frozen.issuperset(list(norm.parameters()) or norm.buffers()):
            # A callback's `network.train()` must not thaw it.
            norm.eval().train = partial(_stay_in_eval_mode, norm)  # type: ignore[method-assign, assignment]
    trained = [name for name, each in network.named_parameters() if each.requires_grad]
    if not trained:
        raise UserError(
            f'freeze leaves nothing to train. To train only the classifier, write freeze = "{ALL_BUT_HEAD}".'
        )
    log.info("Training only %s. The rest is frozen.", some_of(trained, 3))


def set_training_mode(module: nn.Module) -> None:
    """Put into training mode each part that came in eval mode, as a loaded backbone does, and has weights to train.

    What is frozen whole stays as it is, and so does a single layer in eval mode, which somebody chose.
    """
    if module.training:
        for child in module.children():
            if any(True for _ in child.children()):
                set_training_mode(child)
    elif not _is_all_frozen(module):
        frozen = [
            each for each in module.modules() if not each.training and _is_all_frozen(each) and list(each.parameters())
        ]
        module.train()
        for each in frozen:
            each.eval()


def _is_all_frozen(module: nn.Module) -> bool:
    return not any(each.requires_grad for each in module.parameters())


def spared_from_decay(network: nn.Module) -> list[str]:
    """Return the parameters that the network, or a model within it, declares to take no weight decay, as timm's do."""
    if not hasattr(network, "no_weight_decay"):
        return [f"{part}.{name}" for part, child in network.named_children() for name in spared_from_decay(child)]
    words: Sequence[str] = getattr(network, "no_weight_decay_keywords", tuple)()
    patterns = [*network.no_weight_decay(), *(f"*{word}*" for word in words)]  # type: ignore[operator]
    return [name for name, _ in network.named_parameters() if any(fnmatchcase(name, each) for each in patterns)]


def exempt_from_decay(network: nn.Module, rule: str | None, declared: Collection[str]) -> Collection[str]:
    """Return the parameters that this `rule` of `no_decay` names, or without one those that are `declared`."""
    parameters = dict(network.named_parameters())
    match rule:
        case "timm":
            return {*declared, *(name for name, each in parameters.items() if each.ndim <= 1 or name.endswith(".bias"))}
        case "norms":
            norms = (module for module in network.modules() if isinstance(module, _NORMS))
            spared = {each for norm in norms for each in norm.parameters(recurse=False)}
            return {name for name, each in parameters.items() if each in spared}
        case "none":
            return ()
    return declared


def is_frozen(norm: nn.Module) -> bool:
    return getattr(norm.train, "func", None) is _stay_in_eval_mode


def rate_factors(network: nn.Module, recipe: Recipe, classes: int) -> dict[str, float]:
    """Return what `layer_decay` and `head_lr_factor` multiply the rate by, for each parameter that they affect."""
    factors = {}
    if recipe.layer_decay != 1:
        depths = layer_depths(network, classes)
        deepest = max(depths.values())
        factors = {name: recipe.layer_decay ** (deepest - depth) for name, depth in depths.items()}
    if recipe.head_lr_factor != 1:
        head = _required_head(network, classes, "head_lr_factor")
        factors |= {name: factors.get(name, 1.0) * recipe.head_lr_factor for name in head}
        log.info("The head (%s) gets %g times the rate.", some_of(head, 2), recipe.head_lr_factor)
    return factors


def layer_depths(network: nn.Module, classes: int) -> dict[str, int]:
    """Number each parameter's layer, from 0 for the stem, through the blocks, to the head."""
    if hasattr(network, "group_matcher"):
        from timm.models import group_parameters

        return group_parameters(network, network.group_matcher(coarse=False), reverse=True)  # type: ignore[operator]
    head = _required_head(network, classes, "layer_decay")
    parameters = dict(network.named_parameters())
    body = [name for name in parameters if name not in head]
    depths: dict[str, int] = {}
    depth = -1
    for _, group in itertools.groupby(body, partial(_block_of, network)):
        names = list(group)
        # A norm that stands alone goes with the layer before it, as in timm.
        depth += depth < 0 or any(parameters[name].ndim > 1 for name in names)
        depths |= dict.fromkeys(names, depth)
    return depths | {name: depth + 1 for name in head if name in parameters}


def _block_of(network: nn.Module, name: str) -> str | None:
    """Return the outermost module around the parameter that stands in a container and is not one itself."""
    for outer, inner in itertools.pairwise(["", *_prefixes(name)][:-1]):
        in_container = isinstance(network.get_submodule(outer), _CONTAINERS)
        if in_container and not isinstance(network.get_submodule(inner), _CONTAINERS):
            return inner
    return None


def _matching(network: nn.Module, pattern: str, classes: int) -> list[str]:
    names = list(network.state_dict())
    if pattern == ALL_BUT_HEAD:
        head = _required_head(network, classes, f'freeze = "{ALL_BUT_HEAD}"')
        return [name for name in names if name not in head]
    matches = [name for name in names if any(fnmatchcase(each, pattern) for each in _prefixes(name))]
    if not matches:
        known = [ALL_BUT_HEAD, *(each for name in names for each in _prefixes(name))]
        parts = dict.fromkeys(name.partition(".")[0] for name in names)
        raise UserError(
            f"freeze has {pattern!r}, which matches nothing in the network.{did_you_mean(pattern, known)} "
            f"Its parts are {some_of(parts, 12)}."
        )
    return matches


def _prefixes(name: str) -> Iterator[str]:
    """Yield a, a.b and a.b.c for a.b.c."""
    return itertools.accumulate(name.split("."), "{}.{}".format)


def _required_head(network: nn.Module, classes: int, purpose: str) -> list[str]:
    if not (head := head_names(network, classes)):
        raise UserError(
            f"{purpose} needs the network's head, and no layer has {classes} outputs. End the network with one, such "
            f"as nn.Linear(features, {classes})."
        )
    return head


def _has_rows(module: nn.Module, rows: int) -> bool:
    return any(each.ndim > 1 and len(each) == rows for each in module.parameters(recurse=False))


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return nn.Module.train(module, False)
