"""The weights that a run starts from, and which of them its network takes."""

import logging
from typing import Any, NamedTuple

from torch import nn

from fastimagenet.errors import UserError, some_of
from fastimagenet.models import from_timm, from_torchvision, from_transformers
from fastimagenet.models.blurpool import FILTER_NAME, blurpool_in
from fastimagenet.models.build import build_model, library_of
from fastimagenet.models.fine_tuning import head_module, head_names
from fastimagenet.models.foreign import NO_ROLE, Tensors
from fastimagenet.models.preprocessing import Parts, Preprocessing
from fastimagenet.models.reading import fitting, misfits_of, read_weights, transformers_folder
from fastimagenet.models.recognise import converted, names_that_grow
from fastimagenet.models.trained import published_by_timm, published_by_transformers, recognised
from fastimagenet.schedule import Recipe

log = logging.getLogger(__name__)


class Pretrained(NamedTuple):
    tensors: Tensors
    classes: list[str] | None
    variant: dict[str, Any]  # the options that the weights' network was built with
    preprocessing: Preprocessing


def read_pretrained(recipe: Recipe, classes: list[str], size: int, given: Parts) -> Pretrained:
    """Read or download the recipe's pretrained weights."""
    arch = recipe.arch
    source = recipe.pretrained if isinstance(recipe.pretrained, str) else from_transformers.with_prefix(arch)
    if source.startswith(from_timm.PREFIX):
        trained = published_by_timm(source, size, recipe.arch_options if source == arch else None)
        return Pretrained(trained.network.state_dict(), trained.classes, {}, trained.preprocessing)
    is_named = isinstance(recipe.pretrained, str) or library_of(arch) == "transformers"
    if is_named and (name := transformers_folder(source)):
        if library_of(arch) != "transformers":
            raise UserError(f"{source} is a model of transformers, and {arch} is not. Add --set arch={source}.")
        trained = published_by_transformers(name, for_new_head=True)
        tensors, config = trained.network.state_dict(), trained.network.config
        if not trained.outputs:
            tensors = {key: each for key, each in tensors.items() if "classifier" not in key.partition(".")[0]}
        return Pretrained(tensors, trained.classes, from_transformers.options_of(config), trained.preprocessing)
    if isinstance(recipe.pretrained, str):
        return _from_file(recipe, source, classes, size, given)
    if library_of(arch) == "own":
        raise UserError(f'{arch} has no published weights. Load them in your function, or set pretrained = "FILE".')
    network = from_torchvision.download(arch)
    parts = from_torchvision.preprocessing_of(from_torchvision.published(arch).DEFAULT)
    variant = {"transform_input": True} if getattr(network, "transform_input", False) else {}
    return Pretrained(network.state_dict(), None, variant, Preprocessing().replace(**parts))


def _from_file(recipe: Recipe, file: str, classes: list[str], size: int, given: Parts) -> Pretrained:
    arch, found = recipe.arch, read_weights(file)
    settings, theirs = found.settings_for(arch), found.description
    if (theirs and library_of(theirs.arch) != library_of(arch)) or (
        library_of(arch) == "own" and (theirs or settings).arch != arch
    ):
        settings = settings.model_copy(update={"options": {}})
    tensors, _, options, _ = recognised(
        found, settings, arch, {"size": size} | given, recipe.arch_options, for_new_head=True
    )
    network = build_model(arch, len(classes), size, options=options)
    blurpool = theirs.blurpool if theirs else blurpool_in(tensors, network)
    if blurpool and blurpool != recipe.blurpool:
        wanted = str(blurpool).lower()
        log.warning("The pretrained weights had other blurring, and start worse. Add --set blurpool=%s.", wanted)
    remedy = "If they were others, set crop_pct, interpolation, mean and std."
    preprocessing = settings.preprocessing_for(arch, network, found.file, given | {"size": size}, remedy)
    return Pretrained(tensors, settings.classes, options, preprocessing)


def load_pretrained(network: nn.Module, found: Pretrained, recipe: Recipe, classes: list[str], size: int) -> None:
    """Give `network` the pretrained tensors. Its head starts afresh unless theirs is for the same classes."""
    expected, options = network.state_dict(), found.variant | recipe.arch_options
    offered = {
        name: each
        for name, each in found.tensors.items()
        if name in expected or not (name.endswith(FILTER_NAME) or NO_ROLE.search(name))
    }
    head: list[str] = []
    if misfits_of(offered, expected) or found.classes not in (None, classes):
        head = names_that_grow(recipe.arch, size, options) or head_names(network, len(classes))
    if (whole := f"{head_module(head)}.") != "." and any(
        name.startswith(whole) for name in expected.keys() - offered.keys() - set(head)
    ):
        head = [name for name in expected | offered if name.startswith(whole)]  # all its layers were replaced
    if "fc_norm.weight" in expected.keys() - offered.keys():
        # A transformer that now pools by averaging has its last norm after the pooling, as a part of its new head.
        offered = {name: each for name, each in offered.items() if name in expected or not name.startswith("norm.")}
        head += [name for name in expected if name.startswith("fc_norm.")]
    if set(misfits_of(offered, expected)) - set(head):
        offered = converted(recipe.arch, options, offered, network)
    misfits = misfits_of(offered, expected)
    if wrong := [name for name in misfits if name not in head]:
        source = recipe.pretrained if isinstance(recipe.pretrained, str) else "The pretrained network"
        raise UserError(
            f"{source} does not fit {recipe.arch} at {size} pixels: they differ in {some_of(wrong, 3)}. "
            "Check arch, arch_options, pretrained and the last phase's size."
        )
    if not misfits and found.classes in (None, classes):
        head = []
    log.info(
        "Starting from pretrained weights, with %s.",
        f"a new head for {len(classes)} classes" if head else "their own head",
    )
    # The network's own dict carries the modules' version numbers, which MNASNet insists on.
    expected.update({name: each for name, each in fitting(offered, expected).items() if name not in head})
    network.load_state_dict(expected)
