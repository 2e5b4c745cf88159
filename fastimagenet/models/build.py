"""A fresh network from its name."""

from collections.abc import Sequence

import torchvision
from torch import nn

from fastimagenet.errors import UserError, did_you_mean, some_of
from fastimagenet.models import from_timm
from fastimagenet.models.users import build_users_model

# Auxiliary heads would need a loss of their own.
_WITHOUT_AUXILIARY_HEADS = {"aux_logits": False, "init_weights": True}


def build_model(arch: str, classes: int, size: int, needed_shapes: Sequence[str] = ()) -> nn.Module:
    """An fp32 torchvision classifier, `timm:NAME`, or what `module:function` returns for `num_classes`.

    Some architectures are built for one image `size`. `needed_shapes` names whatever else they will be given.
    """
    if is_users(arch):
        return build_users_model(arch, classes)
    if arch.startswith(from_timm.PREFIX):
        network, resizable = from_timm.build_timm_model(arch, classes, size, resizable=bool(needed_shapes))
    else:
        network, resizable = _from_torchvision(arch, classes, size), not arch.startswith(("vit_", "maxvit_"))
    if needed_shapes and not resizable:
        raise UserError(
            f"{arch} takes one fixed image size, here {size}, and would also be given {some_of(needed_shapes)}. "
            f"Use that size throughout (--set size={size} --set val_size={size} --set rect_val=false), or a model "
            "that timm can resize, such as timm:vit_small_patch16_224."
        )
    return network


def is_users(arch: str) -> bool:
    """Whether building `arch` imports the user's code."""
    return ":" in arch and not arch.startswith(from_timm.PREFIX)


def require_known(arch: str) -> None:
    known = torchvision.models.list_models(torchvision.models)
    if arch not in known:
        raise UserError(
            f"arch {arch!r} is not one of torchvision's classifiers.{did_you_mean(arch.lower(), known)} "
            "timm's are written timm:NAME, and a network of your own module:function."
        )


def torchvision_options(arch: str, size: int) -> dict[str, object]:
    """What `torchvision.models.get_model` needs, besides `num_classes`."""
    if arch in ("googlenet", "inception_v3"):
        return dict(_WITHOUT_AUXILIARY_HEADS)
    if arch.startswith("vit_"):
        return {"image_size": size}
    return {"input_size": (size, size)} if arch.startswith("maxvit_") else {}


def head_names(arch: str, size: int) -> list[str]:
    """The classifier's tensors, which are whichever grow with the number of classes."""
    two, three = (build_model(arch, classes, size).state_dict() for classes in (2, 3))
    return [name for name in two if two[name].shape != three[name].shape]


def _from_torchvision(arch: str, classes: int, size: int) -> nn.Module:
    require_known(arch)
    try:
        return torchvision.models.get_model(arch, num_classes=classes, **torchvision_options(arch, size))
    except (AssertionError, ValueError) as error:
        raise UserError(f"{arch} cannot be built for {size}-pixel images: {error} Try size = 224.") from None
