"""The network that a run starts from: fresh, or pretrained with a head for the store's classes."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastimagenet.data.loader.framing import centre_filter
from fastimagenet.data.loader.sampling import derive_key
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError, some_of
from fastimagenet.models import from_timm, from_torchvision, from_transformers
from fastimagenet.models.blurpool import FILTER_NAME, add_blurpool, blurpool_in
from fastimagenet.models.build import build_model, is_object, library_of
from fastimagenet.models.fine_tuning import (
    freeze,
    head_layer,
    head_module,
    head_names,
    set_training_mode,
    spared_from_decay,
)
from fastimagenet.models.initialise import LoadedWeights, closing_norms, init_bce_bias, init_bn0, init_class_token
from fastimagenet.models.layers import TRAINING_ONLY, Tensors, batch_norms, load_fitting, mismatches_of
from fastimagenet.models.matching import shared_outputs
from fastimagenet.models.preprocessing import Parts, Preprocessing
from fastimagenet.models.reading import class_dependent_names, converted, read_weights, recognise
from fastimagenet.models.recomputing import enable_checkpointing
from fastimagenet.models.settings import declared_preprocessing
from fastimagenet.models.trained import published_by_timm, published_by_transformers
from fastimagenet.models.weight_files import Description
from fastimagenet.recipe import Recipe
from fastimagenet.user_code import is_reference

log = logging.getLogger(__name__)


class Model(NamedTuple):
    network: nn.Module
    preprocessing: Preprocessing
    variant: dict[str, Any]  # options beyond the recipe's
    no_decay: list[str]


def model_for_run(
    recipe: Recipe,
    classes: list[str],
    seed: int,
    world: World,
    resumed: Description | None = None,
    frequencies: torch.Tensor | None = None,
) -> Model:
    """Build the recipe's network. If the run is `resumed`, its checkpoint brings the weights afterwards.

    `frequencies` are those of the classes of a multi-label store.
    """
    size = recipe.phases[-1].val_size
    rectangles = any(phase.rect_val for phase in recipe.phases)
    given = _parts_in(recipe)
    is_transformers = library_of(recipe.arch) == "transformers"
    found = None
    if (recipe.pretrained or is_transformers) and not resumed:
        # One rank reads or downloads them, so that they need to be on one machine only.
        found = world.from_each(lambda: _read_pretrained(recipe, classes, size, given) if world.is_main else None)[0]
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
    brought = {} if resumed else _initialise(network, recipe, len(classes), build, frequencies)
    preprocessing = start.preprocessing if start else Preprocessing().replace(**brought)
    if frequencies is not None and not resumed and preprocessing.resize_mode == "crop":
        given.setdefault("resize_mode", "squash")  # a centre crop would cut off objects whose labels the picture has
    if found and recipe.pretrained:
        is_softmax = recipe.loss == "cross-entropy" and frequencies is None
        _load_pretrained(network, found, recipe, classes, size, is_softmax)
    if recipe.blurpool and not add_blurpool(network, recipe.blurpool):
        log.info("blurpool has no effect: %s has no strided convolution or max pool to blur.", recipe.arch)
    if is_transformers:
        from_transformers.freeze_unused(network, size)
    if recipe.freeze:
        freeze(network, recipe.freeze, len(classes))
    if recipe.drop_path and not recipe.drop_path_ramp:
        from_timm.level_drop_path(network, recipe.arch, recipe.drop_path)
    if recipe.grad_checkpointing:
        enable_checkpointing(network, recipe.arch)
    set_training_mode(network)
    return Model(
        network,
        preprocessing.replace(**given, size=size),
        {key: value for key, value in variant.items() if is_transformers or key not in recipe.arch_options},
        resumed.no_decay if resumed else spared_from_decay(network),
    )


class _Pretrained(NamedTuple):
    tensors: Tensors
    classes: list[str] | None
    variant: dict[str, Any]  # the options that the weights' network was built with
    preprocessing: Preprocessing


def _read_pretrained(recipe: Recipe, classes: list[str], size: int, given: Parts) -> _Pretrained:
    """Read or download the recipe's pretrained weights. Without any, read only transformers' configuration."""
    arch = recipe.arch
    if not recipe.pretrained:
        variant = from_transformers.options_of(from_transformers.read_config(arch))
        return _Pretrained({}, None, variant, Preprocessing(centre_rounding="down"))
    source = recipe.pretrained if isinstance(recipe.pretrained, str) else from_transformers.with_prefix(arch)
    if source.startswith(from_timm.PREFIX):
        trained = published_by_timm(source, size, recipe.arch_options if source == arch else None)
        return _Pretrained(trained.network.state_dict(), trained.classes, {}, trained.preprocessing)
    is_named = isinstance(recipe.pretrained, str) or library_of(arch) == "transformers"
    if is_named and (name := from_transformers.name_for(source)):
        if library_of(arch) != "transformers":
            raise UserError(f"{source} is a model of transformers, and {arch} is not. Add --set arch={source}.")
        trained = published_by_transformers(name, for_new_head=True)
        tensors = trained.network.state_dict()
        config = trained.network.config
        if not trained.outputs:
            tensors = {key: each for key, each in tensors.items() if "classifier" not in key.partition(".")[0]}
        return _Pretrained(tensors, trained.classes, from_transformers.options_of(config), trained.preprocessing)
    if isinstance(recipe.pretrained, str):
        return _from_file(recipe, source, classes, size, given)
    if library_of(arch) == "own":
        raise UserError(f'{arch} has no published weights. Load them in your function, or set pretrained = "FILE".')
    network = from_torchvision.download(arch)
    parts = from_torchvision.preprocessing_of(from_torchvision.published(arch).DEFAULT)
    variant = {"transform_input": True} if getattr(network, "transform_input", False) else {}
    return _Pretrained(network.state_dict(), None, variant, Preprocessing().replace(**parts))


def _from_file(recipe: Recipe, file: str, classes: list[str], size: int, given: Parts) -> _Pretrained:
    arch = recipe.arch
    found = read_weights(file)
    settings = found.settings_for(arch)
    theirs = found.description
    if (theirs and library_of(theirs.arch) != library_of(arch)) or (
        library_of(arch) == "own" and (theirs or settings).arch != arch
    ):
        settings = settings.model_copy(update={"options": {}})
    given = given | {"size": size}
    tensors, _, options, _ = recognise(found, settings, arch, given, recipe.arch_options, for_new_head=True)
    network = build_model(arch, len(classes), size, options=options)
    blurpool = theirs.blurpool if theirs else blurpool_in(tensors, network)
    if blurpool and blurpool != recipe.blurpool:
        wanted = str(blurpool).lower()
        log.warning("The pretrained weights had other blurring, and start worse. Add --set blurpool=%s.", wanted)
    remedy = "If they were others, set crop_pct, interpolation, mean and std."
    preprocessing = settings.preprocessing_for(arch, network, found.file, given, remedy)
    return _Pretrained(tensors, settings.classes, options, preprocessing)


def _load_pretrained(
    network: nn.Module, found: _Pretrained, recipe: Recipe, classes: list[str], size: int, is_softmax: bool
) -> None:
    """Give `network` the pretrained tensors. Its head starts afresh for the classes that theirs does not know."""
    expected = network.state_dict()
    options = found.variant | recipe.arch_options
    offered = {
        name: each
        for name, each in found.tensors.items()
        if name in expected or not (name.endswith(FILTER_NAME) or TRAINING_ONLY.search(name))
    }
    head: list[str] = []
    if mismatches_of(offered, expected) or found.classes not in (None, classes):
        head = class_dependent_names(recipe.arch, size, options) or head_names(network, len(classes))
    if (whole := f"{head_module(head)}.") != "." and any(
        name.startswith(whole) for name in expected.keys() - offered.keys() - set(head)
    ):
        head = [name for name in expected | offered if name.startswith(whole)]  # all its layers were replaced
    if "fc_norm.weight" in expected.keys() - offered.keys():
        # A transformer that now pools by averaging has its last norm after the pooling, as a part of its new head.
        offered = {name: each for name, each in offered.items() if name in expected or not name.startswith("norm.")}
        head += [name for name in expected if name.startswith("fc_norm.")]
    if set(mismatches_of(offered, expected)) - set(head):
        offered = converted(recipe.arch, options, offered, network)
    mismatches = mismatches_of(offered, expected)
    if wrong := [name for name in mismatches if name not in head]:
        source = recipe.pretrained if isinstance(recipe.pretrained, str) else "The pretrained network"
        raise UserError(
            f"{source} does not fit {recipe.arch} at {size} pixels: they differ in {some_of(wrong, 3)}. "
            "Check arch, arch_options, pretrained and the last phase's size."
        )
    if not mismatches and found.classes in (None, classes):
        head = []
    is_torchvisions = recipe.pretrained is True and library_of(recipe.arch) == "torchvision"
    names = from_torchvision.imagenet_words() if is_torchvisions else found.classes or []
    known = shared_outputs(names, classes)
    how = f"a new head for {len(classes)} classes" if head else "their own head"
    if known and head and all(_has_row_for_each(name, offered, len(names), expected, len(classes)) for name in head):
        how = f"their head's rows for {len(known)} of the {len(classes)} classes"
        for name in head:
            if is_softmax:  # what all their rows share is arbitrary, and must not set the new ones apart
                expected[name] += offered[name].mean(0)
            expected[name][list(known)] = offered[name][list(known.values())].to(expected[name].dtype)
    log.info("Starting from pretrained weights, with %s.", how)
    load_fitting(network, {name: each for name, each in offered.items() if name not in head})


def _has_row_for_each(name: str, offered: Tensors, their_classes: int, expected: Tensors, classes: int) -> bool:
    """Whether this part of both heads has a row for each class, and the rows take the same features."""
    if name not in offered or name not in expected:
        return False
    row = expected[name].shape[1:]
    return (offered[name].shape, expected[name].shape) == ((their_classes, *row), (classes, *row))


def _parts_in(recipe: Recipe) -> Parts:
    """Return the parts of the preprocessing that the recipe sets. Rectangles are always cropped."""
    parts = recipe.model_dump(include={"crop_pct", "resize_mode", "mean", "std"})
    parts["interpolation"] = centre_filter(recipe.interpolation)
    if any(phase.rect_val for phase in recipe.phases):
        parts["resize_mode"] = "crop"
    return {name: value for name, value in parts.items() if value is not None}


def _initialise(
    network: nn.Module, recipe: Recipe, classes: int, build: Callable[[], nn.Module], frequencies: torch.Tensor | None
) -> Parts:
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
    if recipe.class_token_std and not recipe.pretrained:
        init_class_token(network, recipe.class_token_std, has_loaded)
    if recipe.bce_bias and frequencies is not None:
        head = head_layer(network, classes)
        if isinstance(head, nn.Linear | nn.Conv2d) and head.bias is not None and not has_loaded([head]):
            head.bias.detach().copy_(frequencies.logit())
    elif recipe.bce_bias and recipe.loss == "bce":
        init_bce_bias(network, classes, has_loaded)
    return declared
