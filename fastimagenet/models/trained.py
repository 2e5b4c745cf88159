"""Trained weights: a run's, a file's, or those that timm or transformers publish."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from fastimagenet import user_code
from fastimagenet.data.loader.normalise import IMAGENET_MEAN
from fastimagenet.errors import UserError, some_of
from fastimagenet.models import from_timm, from_torchvision, from_transformers
from fastimagenet.models.blurpool import add_blurpool, blurpool_in
from fastimagenet.models.build import FixedSizeError, build_model, is_object, library_of
from fastimagenet.models.fine_tuning import head_module, head_names
from fastimagenet.models.foreign import HEAD, Tensors
from fastimagenet.models.layers import logits_of
from fastimagenet.models.lent_weights import remember
from fastimagenet.models.preprocessing import Parts, Preprocessing
from fastimagenet.models.reading import Weights, fitting, misfits_of, read_weights, transformers_folder
from fastimagenet.models.recognise import Recognised, converted, recognise
from fastimagenet.models.settings import Settings, settings_beside
from fastimagenet.models.weight_files import Description
from fastimagenet.runs.locate import keeping_downloads
from fastimagenet.runs.origin import Origin, read_origin
from fastimagenet.storage import location_of
from fastimagenet.utils.files import user_path

Arch = str | nn.Module | Callable[..., nn.Module]
_REMEDY = "To use others, give --size, --crop-pct, --interpolation, --mean and --std."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    network: nn.Module
    outputs: int  # 0 for a backbone, which returns its features
    classes: list[str] | None = None  # of the outputs, where the weights say
    description: Description | None = None  # where they are ours
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    has_own_size: bool = True  # which the weights give, and which is not just assumed
    is_multi_label: bool = False  # each output has a probability of its own
    is_binary: bool = False  # the head has one output, which has been made into two

    @property
    def size(self) -> int:
        return self.preprocessing.size


@keeping_downloads()
def load_model(weights: str | Path, arch: Arch | None = None) -> nn.Module:
    """Return the network of a run folder, a weights file, "timm:NAME" or "hf:NAME", in fp32 and in eval mode.

    The file may be another program's checkpoint, and "FILE#key" chooses among several networks in it. Weights without
    a head give a network that returns its features.

    `network.classes` names its outputs, or is None if the weights do not. `network.preprocess(pil_image)` gives its
    input, as validation makes it from `network.size`, `.crop_pct`, `.interpolation`, `.resize_mode`, `.mean` and
    `.std`. A network that already has an attribute of one of these names keeps it.

    Args:
        arch: The network, for a file that does not name it or for one of your own: a name, "module:function", or what
            was given to `train` as `network`.
    """
    trained = load_trained(weights, arch, rect=None)
    parts = trained.preprocessing.model_dump(exclude={"appearance", "centre_rounding"})
    network = trained.network
    attributes = {"classes": trained.classes, "preprocess": trained.preprocessing, **parts}
    earlier = vars(network).get("_added_attributes", ())  # if `arch` itself came from here
    added = {name: value for name, value in attributes.items() if name in earlier or not hasattr(network, name)}
    vars(network).update(added, _added_attributes=list(added))
    _remember(trained, read_origin(str(weights)))
    return network.eval()


def _remember(trained: Trained, origin: Origin) -> None:
    """A run that is given these weights has to know their images. A published layer that stayed frozen has none."""
    inputs = origin.record.inputs
    began_with_ours = not inputs or any(each.inputs for each in inputs.weights.values())
    published = set() if began_with_ours or not trained.description else set(trained.description.frozen)
    if origin.trained_on or origin.unrecorded:
        remember((each for name, each in trained.network.named_parameters() if name not in published), origin)


def as_classifier(trained: Trained, weights: str | Path) -> Trained:
    """Return a network with an output for each class. A lone output is the logit of the second of two."""
    if not trained.outputs:
        raise UserError(
            f"{weights} has no head, so it cannot tell classes. Save its features with `predict --features FILE.npz`, "
            "or train a head with the recipe key pretrained."
        )
    if trained.outputs > 1 or trained.description:
        return trained
    trained.network.register_forward_hook(_beside_zero)
    classes = trained.classes and [f"not {trained.classes[0]}", trained.classes[0]]
    return replace(trained, outputs=2, classes=classes, is_binary=True)


def _beside_zero(_: nn.Module, __: tuple, output: object) -> torch.Tensor:
    """The softmax of 0 and a logit is that logit's sigmoid."""
    return F.pad(logits_of(output).view(-1, 1), (1, 0))


@torch.random.fork_rng(devices=[])  # the weights that it draws are overwritten, and should cost the program no draws
def load_trained(
    weights: str | Path,
    arch: Arch | None = None,
    size: int | None = None,
    rect: bool | None = False,
    given: Parts | None = None,
    *,
    for_features: bool = False,
) -> Trained:
    """Load a network that takes crops of `size`, and rectangles if `rect`. None means as the weights say.

    The `given` parts of the preprocessing take the place of the weights' own. `for_features` leaves out a
    head that the network cannot take, which is otherwise an error.
    """
    if arch is not None and not isinstance(arch, str):
        with user_code.supplying({"arch": arch}) as references:
            return load_trained(weights, references["arch"], size, rect, given, for_features=for_features)
    given = (given or {}) | ({"size": size} if size else {}) | ({"resize_mode": "crop"} if rect else {})
    if str(weights).startswith(from_timm.PREFIX):
        trained = published_by_timm(str(weights), size)
    elif name := transformers_folder(weights):
        if arch and library_of(arch) != "transformers":
            raise UserError(f"{weights} was saved by transformers, which builds its network. Leave out --arch.")
        trained = published_by_transformers(name)
    else:
        found = read_weights(weights)
        trained = _from_file(found, arch or _arch_of(found), rect, given, for_features)
    return replace(trained, preprocessing=trained.preprocessing.replace(**given))


def published_by_timm(arch: str, size: int | None, options: dict[str, Any] | None = None) -> Trained:
    sized = from_timm.size_options(arch, size) if size else {}
    network = from_timm.create(arch, pretrained=True, **{**sized, **(options or {})})
    preprocessing = Preprocessing().replace(**from_timm.preprocessing_of(network.pretrained_cfg))
    return Trained(network, network.num_classes, from_timm.class_names(network), preprocessing=preprocessing)


def published_by_transformers(name: str, *, for_new_head: bool = False) -> Trained:
    folder = user_path(name.removeprefix(from_transformers.PREFIX))
    exported = settings_beside(location_of(str(folder))) if folder.is_dir() else None
    if exported:
        read_weights(folder)  # for its checksums
    network, outputs, parts = from_transformers.load(name, for_new_head)
    parts |= exported.parts() if exported else {}
    if "mean" not in parts:
        parts["size"] = from_transformers.size_of(network.config)
        log.warning("%s has no preprocessor_config.json. Assuming ImageNet's usual preprocessing. %s", name, _REMEDY)
    classes = from_transformers.class_names(network.config) if outputs else None
    is_multi_label = network.config.problem_type == "multi_label_classification" and outputs > 1
    return Trained(network, outputs, classes, None, Preprocessing().replace(**parts), is_multi_label=is_multi_label)


def recognised(
    found: Weights, settings: Settings, arch: str, given: Parts, options: dict[str, Any], *, for_new_head: bool = False
) -> Recognised:
    """Return the network that the weights were saved from. The caller's `options` take the place of theirs."""
    options = ({} if is_object(arch) else settings.options_for(arch)) | options
    if found.description and found.key is None:
        assert settings.built_for
        return Recognised(found.state_dicts[0], len(found.description.classes), options, settings.built_for)
    if library_of(arch) == "transformers" and "model_type" not in options:
        options = from_transformers.options_of(from_transformers.read_config(arch)) | options
    has_usual_mean = given.get("mean", IMAGENET_MEAN) == IMAGENET_MEAN
    if arch in from_torchvision.INCEPTIONS and settings.transforms_input and has_usual_mean:
        options = {"transform_input": True} | options
        log.warning("Building %s with transform_input, as weights need that began with torchvision's.", arch)
    size = settings.built_for or settings.size or given.get("size") or settings.usual(arch).get("size", 224)
    result = recognise(found, arch, options, size, for_new_head=for_new_head)
    if library_of(arch) == "transformers" and from_transformers.preprocessing_of(arch)[1]:
        return result._replace(tensors=result.tensors | from_transformers.taking_rgb(result.tensors))
    return result


def _from_file(found: Weights, arch: str, rect: bool | None, given: Parts, for_features: bool) -> Trained:
    settings = found.settings_for(arch)
    ours = found.description
    if ours and library_of(arch) == "transformers" and "model_type" not in ours.variant:
        raise UserError(f"{found.file} lacks the configuration of {arch}. Check --arch.")
    tensors, outputs, options, built_for = recognised(found, settings, arch, given, {}, for_new_head=for_features)
    size = given.get("size") or settings.size or built_for
    rectangles = ["rectangles"] * (bool(ours and ours.rect_val) if rect is None else rect)
    build = partial(build_model, arch, outputs or 2, options=options)
    try:
        network = build(built_for, [f"{size} pixels"] * (size != built_for) + rectangles)
        refusal = None
    except FixedSizeError as error:
        network = build(size, rectangles)
        refusal = error
    if not outputs:
        _remove_head(network, tensors)
    if blurpool := ours.blurpool if ours else blurpool_in(tensors, network):
        add_blurpool(network, blurpool)
    state = network.state_dict()
    if misfits_of(tensors, state):
        tensors = converted(arch, options, tensors, network)
    if misfits := misfits_of(tensors, state):
        difference = some_of(sorted(misfits), 3)
        remedy = "Check --arch."
        if all(map(HEAD.search, misfits)):
            remedy = "Only the head differs, which `predict --features` and the recipe key pretrained can do without."
        raise refusal or UserError(f"{found.file} does not fit {arch}: they differ in {difference}. {remedy}")
    # The network's own dict carries the modules' version numbers, which MNASNet insists on.
    state.update(fitting(tensors, state))
    network.load_state_dict(state)
    preprocessing = settings.preprocessing_for(arch, network, found.file, given | {"size": size}, _REMEDY)
    return Trained(network, outputs, settings.classes_for(outputs), ours, preprocessing, settings.size is not None)


def _remove_head(network: nn.Module, tensors: Tensors) -> None:
    if hasattr(network, "reset_classifier"):
        return network.reset_classifier(0)  # type: ignore[operator]
    head = head_names(network, 2)
    whole = head_module(head)
    layer = next(iter(head), "").rpartition(".")[0]
    if layer:
        is_convolution = isinstance(network.get_submodule(layer), nn.Conv2d)
        is_all_gone = whole and not any(name.startswith(f"{whole}.") for name in tensors)
        network.set_submodule(
            whole if is_all_gone else layer, nn.AdaptiveAvgPool2d(1) if is_convolution else nn.Identity()
        )


def _arch_of(found: Weights) -> str:
    said = found.description or found.beside
    if not (said and said.arch):
        hint = f"It mentions {found.within.arch}. " if found.within.arch else ""
        raise UserError(
            f"{found.file} does not say which network it is for. {hint}Name it with --arch, such as resnet50 or "
            "timm:convnext_tiny."
        )
    if user_code.is_reference(said.arch):
        # A file that someone sent must not choose which code runs.
        raise UserError(
            f"{found.file} is for the network {said.arch!r}. To import that, name it with --arch, or for a teacher "
            "with teacher_arch. In Python, arch= also takes the network or the function that built it."
        )
    return said.arch
