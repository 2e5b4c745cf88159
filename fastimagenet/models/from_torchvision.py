"""torchvision's classifiers, and what it knows of their published weights."""

import hashlib
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torchvision
from torch import nn
from torchvision.models.vision_transformer import VisionTransformer, interpolate_embeddings
from torchvision.ops import StochasticDepth

from fastimagenet.data.loader.framing import crop_pct_for
from fastimagenet.errors import UserError, did_you_mean, first_line
from fastimagenet.models.layers import Tensors
from fastimagenet.models.preprocessing import Parts
from fastimagenet.utils.files import user_path

# They have auxiliary heads, which would need a loss of their own. With torchvision's weights they also renormalise.
INCEPTIONS = ("googlenet", "inception_v3")


def is_known(arch: str) -> bool:
    return arch in torchvision.models.list_models(torchvision.models)


def require_known(arch: str) -> None:
    if not is_known(arch):
        advice = did_you_mean(arch.lower(), torchvision.models.list_models(torchvision.models))
        raise UserError(
            f"arch {arch!r} is not one of torchvision's classifiers.{advice} timm's are written timm:NAME, those of "
            "transformers hf:NAME, and a network of your own module:function."
        )


def takes_one_size(arch: str) -> bool:
    return arch.startswith(("vit_", "maxvit_"))


def needed_options(arch: str, size: int) -> dict[str, object]:
    """Return the arguments that `torchvision.models.get_model` needs, besides `num_classes`."""
    if arch in INCEPTIONS:
        return {"aux_logits": False, "init_weights": True}
    if arch.startswith("vit_"):
        return {"image_size": size}
    return {"input_size": (size, size)} if arch.startswith("maxvit_") else {}


def build(arch: str, classes: int, size: int, options: dict[str, Any], drop_path: float | None) -> nn.Module:
    require_known(arch)
    arguments = needed_options(arch, size) | options
    if drop_path is not None and arch.startswith(("convnext_", "efficientnet_")):
        arguments["stochastic_depth_prob"] = drop_path
        drop_path = None
    try:
        network = torchvision.models.get_model(arch, num_classes=classes, **arguments)
    except Exception as error:  # a wrong option can raise anything
        if options:
            raise UserError(
                f"{arch} cannot be built with {options}: {first_line(error)}. Check arch_options."
            ) from None
        if isinstance(error, AssertionError | ValueError):
            raise UserError(f"{arch} cannot be built for {size}-pixel images: {error} Try size = 224.") from None
        raise
    if drop_path is not None:
        # Swin and MaxViT do not take the argument. Their rates rise in a line to the last block's.
        layers = [each for each in network.modules() if isinstance(each, StochasticDepth)]
        if drop_path and not layers:
            raise UserError(
                f"torchvision's {arch} has no stochastic depth. Remove drop_path, or choose a model that has it, such "
                "as timm:resnet50 or convnext_tiny."
            )
        highest = max((layer.p for layer in layers), default=0)
        for layer in layers:
            layer.p = layer.p / highest * drop_path
    return network


def published(arch: str) -> Any:
    """Return the sets of weights that torchvision publishes for `arch`, oldest first. `.DEFAULT` is its choice."""
    require_known(arch)
    return torchvision.models.get_model_weights(arch)


def published_as(arch: str, file: str) -> Any:
    """Return the set of weights that `file` holds, if torchvision publishes it. Their names end in their hashes."""
    by_name = {Path(each.url).name: each for each in published(arch)}
    if (path := user_path(file)).name in by_name or not path.is_file():
        return by_name.get(path.name)
    with path.open("rb") as opened:
        digest = hashlib.file_digest(opened, "sha256").hexdigest()
    return next((each for name, each in by_name.items() if digest.startswith(Path(name).stem.rpartition("-")[2])), None)


def preprocessing_of(weights: Any) -> Parts:
    transform = weights.transforms()
    return {
        "size": transform.crop_size[0],
        "crop_pct": crop_pct_for(transform.crop_size[0], transform.resize_size[0]),
        "interpolation": transform.interpolation.value,
        "mean": tuple(transform.mean),
        "std": tuple(transform.std),
    }


def download(arch: str) -> nn.Module:
    try:
        return torchvision.models.get_model(arch, weights="DEFAULT", progress=False)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot fetch torchvision's weights for {arch}: {error}. Download {published(arch).DEFAULT.url} "
            'elsewhere, and set pretrained = "FILE".'
        ) from None


def imagenet_words() -> list[str]:
    return list(published("resnet18").DEFAULT.meta["categories"])


def converted(tensors: Tensors, network: nn.Module) -> Tensors:
    """Return a ViT's `tensors` with their position embedding at the size of `network`."""
    if not isinstance(network, VisionTransformer):
        return tensors
    return dict(interpolate_embeddings(network.image_size, network.patch_size, OrderedDict(tensors)))
