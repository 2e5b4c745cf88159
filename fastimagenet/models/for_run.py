"""The network that a run starts from: fresh, or pretrained with a head for the store's classes."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastimagenet.distributed.world import World
from fastimagenet.loading.framing import centre_filter
from fastimagenet.loading.sampling import derive_key
from fastimagenet.models import from_transformers
from fastimagenet.models.blurpool import add_blurpool
from fastimagenet.models.build import build_model, library_of
from fastimagenet.models.fine_tuning import freeze, spared_from_decay, wake_trainable_parts
from fastimagenet.models.initialise import LoadedWeights, closing_norms, init_bce_bias, init_bn0
from fastimagenet.models.layers import batch_norms
from fastimagenet.models.preprocessing import Parts, Preprocessing
from fastimagenet.models.pretrained import Pretrained, load_pretrained, read_pretrained
from fastimagenet.models.settings import declared_preprocessing
from fastimagenet.models.users import is_object
from fastimagenet.models.weight_files import Description
from fastimagenet.schedule import Recipe
from fastimagenet.user_code import is_reference

log = logging.getLogger(__name__)


class Model(NamedTuple):
    network: nn.Module
    preprocessing: Preprocessing
    variant: dict[str, Any]  # options beyond the recipe's
    no_decay: list[str]


def model_for_run(
    recipe: Recipe, classes: list[str], seed: int, world: World, resumed: Description | None = None
) -> Model:
    """Build the recipe's network. If the run is `resumed`, its checkpoint brings the weights afterwards."""
    size, rectangles = recipe.phases[-1].val_size, any(phase.rect_val for phase in recipe.phases)
    given, is_transformers = _parts_in(recipe), library_of(recipe.arch) == "transformers"

    def read() -> Pretrained:
        if recipe.pretrained:
            return read_pretrained(recipe, classes, size, given)
        config = from_transformers.options_of(from_transformers.read_config(recipe.arch))
        return Pretrained({}, None, config, Preprocessing(centre_rounding="down"))

    found = None
    if (recipe.pretrained or is_transformers) and not resumed:
        # One rank reads or downloads them, so that they need to be on one machine only.
        found = world.from_each(lambda: read() if world.leads else None)[0]
    variant = start.variant if (start := resumed or found) else {}
    if is_transformers:
        from_transformers.check_options(recipe.arch, variant, recipe.arch_options)
    options = variant | recipe.arch_options
    other_shapes = [f"{each} pixels" for each in recipe.input_sizes() if each != size] + ["rectangles"] * rectangles
    build = partial(build_model, recipe.arch, len(classes), size, other_shapes, options, recipe.drop_path)
    torch.manual_seed(derive_key("weights", seed))
    network = build()
    own_classes = getattr(network, "classes", None)  # as `load_model` sets them
    if isinstance(own_classes, list) and own_classes != classes and not (resumed or recipe.pretrained):
        log.warning(
            "The network's outputs are for other classes than the run's, or in another order, so it starts with a "
            'wrong head. For a new head, give its weights as pretrained = "FILE".'
        )
    brought = {} if resumed else _initialise(network, recipe, len(classes), build)
    preprocessing = start.preprocessing if start else Preprocessing().replace(**brought)
    if found and recipe.pretrained:
        load_pretrained(network, found, recipe, classes, size)
    if recipe.blurpool and not add_blurpool(network, recipe.blurpool):
        log.info("blurpool has no effect: %s has no strided convolution or max pool to blur.", recipe.arch)
    if is_transformers:
        from_transformers.freeze_unused(network, size)
    if recipe.freeze:
        freeze(network, recipe.freeze, len(classes))
    wake_trainable_parts(network)
    return Model(
        network,
        preprocessing.replace(**given, size=size),
        {key: value for key, value in variant.items() if is_transformers or key not in recipe.arch_options},
        resumed.no_decay if resumed else spared_from_decay(network),
    )


def _parts_in(recipe: Recipe) -> Parts:
    """Return the parts of the preprocessing that the recipe sets. Rectangles are always cropped."""
    parts = recipe.model_dump(include={"crop_pct", "resize_mode", "mean", "std"})
    parts["interpolation"] = centre_filter(recipe.interpolation)
    if any(phase.rect_val for phase in recipe.phases):
        parts["resize_mode"] = "crop"
    return {name: value for name, value in parts.items() if value is not None}


def _initialise(network: nn.Module, recipe: Recipe, classes: int, build: Callable[[], nn.Module]) -> Parts:
    """Apply the recipe's initialisation, but never to weights that the user brought. Return what those expect."""
    loaded = LoadedWeights(network, build)

    def has_loaded(layers: Iterable[nn.Module]) -> bool:
        return is_reference(recipe.arch) and (is_object(recipe.arch) or loaded.are_in(layers))

    declared = declared_preprocessing(network) if is_reference(recipe.arch) and not recipe.pretrained else {}
    if declared and not has_loaded([network]):
        declared = {}
    if "mean" in declared and not recipe.mean:
        log.info("Normalising with the network's own mean %s and std %s.", declared["mean"], declared["std"])
    if recipe.init_bn0 and not recipe.pretrained and batch_norms(network):
        if not closing_norms(network):
            log.info("init_bn0 has no effect: %s has none of the residual blocks that it knows.", recipe.arch)
        elif has_loaded(each for each in network.modules() if isinstance(each, nn.Linear | _BatchNorm)):
            log.info("init_bn0 does not apply: %s brings weights of its own.", recipe.arch)
        else:
            init_bn0(network)
    if recipe.loss == "bce":
        init_bce_bias(network, classes, has_loaded)
    return declared
