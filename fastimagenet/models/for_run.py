"""The network that a run starts from: fresh, or pretrained with a head for the store's classes."""

import logging
from typing import NamedTuple

import torch
import torchvision
from torch import nn

from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError, some_of
from fastimagenet.loading.normalise import Normalisation
from fastimagenet.loading.sampling import derive_key
from fastimagenet.models import from_timm
from fastimagenet.models.blurpool import add_blurpool
from fastimagenet.models.build import build_model, head_names, is_users
from fastimagenet.models.initialise import init_bce_bias, init_bn0
from fastimagenet.models.layers import batch_norms
from fastimagenet.models.trained import Trained, load_trained, published_by_timm
from fastimagenet.models.weight_files import Description
from fastimagenet.schedule import Recipe

log = logging.getLogger(__name__)


class Model(NamedTuple):
    network: nn.Module
    normalisation: Normalisation


def model_for_run(
    recipe: Recipe, classes: list[str], seed: int, world: World, resumed: Description | None = None
) -> Model:
    """Where the run is `resumed`, its checkpoint brings the weights, and pretrained ones are not needed again."""
    size, rectangles = recipe.phases[-1].val_size, any(phase.rect_val for phase in recipe.phases)
    other_shapes = [f"{each} pixels" for each in recipe.input_sizes() if each != size] + ["rectangles"] * rectangles
    torch.manual_seed(derive_key("weights", seed))
    network = build_model(recipe.arch, len(classes), size, needed_shapes=other_shapes)
    normalisation = Normalisation(mean=resumed.mean, std=resumed.std) if resumed else Normalisation()
    if recipe.init_bn0 and not recipe.pretrained and batch_norms(network) and not init_bn0(network):
        log.info("init_bn0 has no effect: %s has none of the residual blocks that it knows.", recipe.arch)
    if recipe.loss == "bce":
        init_bce_bias(network, len(classes))
    if recipe.pretrained and not resumed:
        # One rank reads or downloads them, so that they need to be on one machine only.
        found = world.from_each(lambda: _pretrained(recipe, classes, size, network) if world.leads else None)[0]
        assert found
        tensors, normalisation = found
        state = network.state_dict()
        state.update(tensors)  # it carries the modules' version numbers, which MNASNet insists on
        network.load_state_dict(state)
    if recipe.blurpool and not add_blurpool(network, recipe.blurpool):
        log.info("blurpool has no effect: %s has no strided convolution or max pool to blur.", recipe.arch)
    return Model(network, normalisation)


def _pretrained(
    recipe: Recipe, classes: list[str], size: int, network: nn.Module
) -> tuple[dict[str, torch.Tensor], Normalisation]:
    """The pretrained tensors that `network` is to take, and the normalisation that they expect."""
    trained = _find(recipe, size)
    same_classes = trained.outputs == len(classes) and trained.classes in (None, classes)
    left_out = set() if same_classes else set(head_names(recipe.arch, size))
    offered, expected = trained.network.state_dict(), network.state_dict()
    wanted = [name for name in expected if name not in left_out]
    if misfits := [name for name in wanted if name not in offered or offered[name].shape != expected[name].shape]:
        raise UserError(
            f"The pretrained weights do not fit {recipe.arch} at {size} pixels: they differ in "
            f"{some_of(misfits, 3)}. Check arch, pretrained and the last phase's size."
        )
    if trained.description and trained.description.blurpool and trained.description.blurpool != recipe.blurpool:
        wanted_blur = str(trained.description.blurpool).lower()
        log.warning("The pretrained weights had other blurring, and start worse. Add --set blurpool=%s.", wanted_blur)
    head = "their own head" if same_classes else f"a new head for {len(classes)} classes"
    log.info("Starting from pretrained weights, with %s.", head)
    return {name: offered[name] for name in wanted}, trained.normalisation


def _find(recipe: Recipe, size: int) -> Trained:
    arch = recipe.arch
    if isinstance(recipe.pretrained, str):
        return load_trained(recipe.pretrained, arch, size)
    if arch.startswith(from_timm.PREFIX):
        return published_by_timm(arch, size)
    if is_users(arch):
        raise UserError(f'{arch} has no published weights. Load them in your function, or set pretrained = "FILE".')
    try:
        network = torchvision.models.get_model(arch, weights="DEFAULT", progress=False)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot fetch torchvision's weights for {arch}: {error}. Download "
            f'{torchvision.models.get_model_weights(arch).DEFAULT.url} elsewhere, and set pretrained = "FILE".'
        ) from None
    # GoogLeNet and Inception undo ImageNet's normalisation within the network, but only when built pretrained.
    halves = Normalisation(mean=(0.5,) * 3, std=(0.5,) * 3)
    return Trained(
        network, 1000, normalisation=halves if getattr(network, "transform_input", False) else Normalisation()
    )
