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
from fastimagenet.errors import UserError, some_of
from fastimagenet.models import from_timm, from_transformers
from fastimagenet.models.blurpool import add_blurpool, blurpool_in
from fastimagenet.models.build import FixedSizeError, build_model, library_of
from fastimagenet.models.fine_tuning import head_module, head_names
from fastimagenet.models.initialise import remember
from fastimagenet.models.layers import HEAD, Tensors, load_fitting, logits_of, mismatches_of
from fastimagenet.models.preprocessing import Parts, Preprocessing
from fastimagenet.models.reading import Weights, converted, read_weights, recognise
from fastimagenet.models.settings import MULTI_LABEL_PROBLEM, settings_beside
from fastimagenet.models.weight_files import Description
from fastimagenet.recipe.keys import Blurpool
from fastimagenet.runs.locate import keeping_downloads
from fastimagenet.runs.origin import Origin, read_origin
from fastimagenet.storage import location_of
from fastimagenet.utils.files import user_path

Arch = str | nn.Module | Callable[..., nn.Module]
_REMEDY = "To use others, give --size, --crop-pct, --interpolation, --mean and --std."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """A network with its weights loaded, and what is known about it."""

    network: nn.Module
    outputs: int  # 0 for a backbone, which returns its features
    classes: list[str] | None = None  # of the outputs, where the weights say
    description: Description | None = None  # where they are ours
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    has_own_size: bool = True  # which the weights give, and which is not just assumed
    is_multi_label: bool = False  # each output has a probability of its own
    is_binary: bool = False  # the head has one output, which has been made into two
    arch: str = ""  # with `blurpool`, what a recipe needs to build the network again
    blurpool: Blurpool = False

    @property
    def size(self) -> int:
        return self.preprocessing.size


@keeping_downloads()
def load_model(weights: str | Path, arch: Arch | None = None) -> nn.Module:
    """Load trained weights as an ordinary `torch.nn.Module`, on the CPU, in fp32 and in eval mode.

    ```python
    network = fi.load_model("runs/first")
    scores = network(network.preprocess(picture)[None])
    print(network.classes[scores.argmax()])
    ```

    Args:
        weights: A run folder, a weights file, `"timm:NAME"` or `"hf:NAME"`. The file may be another program's
            checkpoint, and `"FILE#key"` chooses among several networks in it.
        arch: The network, for a file that does not name it: a name such as `"resnet50"` or `"timm:convnext_tiny"`.
            A network of your own always needs it, since a weights file never chooses which code runs. Give
            `"module:function"`, or what you gave to `train` as `network`.

    Returns:
        The network. It takes N x 3 x H x W normalised images, and returns a score for each class, or its features if
            the weights have no head. It gets these attributes, except any that a network of your own already has:

            - `classes`: the name of each output, or None if the weights do not name them.
            - `multi_label`: whether the scores become probabilities by a sigmoid each, and not by a softmax.
            - `preprocess`: a function that turns a PIL image into a 3 x size x size tensor, as validation does. It
              always cuts a square, and does not turn a photograph upright by its EXIF orientation.
            - `size`, `crop_pct`, `interpolation`, `resize_mode`, `mean` and `std`: the settings of `preprocess`.

    Raises:
        UserError: If the weights are missing or damaged, or do not fit the network.
    """
    trained = load_trained(weights, arch, rect=None)
    parts = trained.preprocessing.model_dump(exclude={"appearance", "centre_rounding"})
    network = trained.network
    attributes: dict[str, Any] = {"classes": trained.classes, "multi_label": trained.is_multi_label}
    attributes |= {"preprocess": trained.preprocessing, **parts}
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
    if trained.outputs > 1 or trained.description or trained.is_multi_label:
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
        trained = replace(published_by_timm(str(weights), size), arch=str(weights))
    elif name := from_transformers.name_for(weights):
        if arch and library_of(arch) != "transformers":
            raise UserError(f"{weights} was saved by transformers, which builds its network. Leave out --arch.")
        trained = replace(published_by_transformers(name), arch=name)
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
    parts |= exported.parts if exported else {}
    if "mean" not in parts:
        parts["size"] = from_transformers.size_of(network.config)
        log.warning("%s has no preprocessor_config.json. Assuming ImageNet's usual preprocessing. %s", name, _REMEDY)
    classes = from_transformers.class_names(network.config) if outputs else None
    is_multi_label = network.config.problem_type == MULTI_LABEL_PROBLEM and outputs > 1
    is_multi_label |= bool(exported and exported.multi_label)
    return Trained(network, outputs, classes, None, Preprocessing().replace(**parts), is_multi_label=is_multi_label)


def _from_file(found: Weights, arch: str, rect: bool | None, given: Parts, for_features: bool) -> Trained:
    settings = found.settings_for(arch)
    ours = found.description
    if ours and library_of(arch) == "transformers" and "model_type" not in ours.variant:
        raise UserError(f"{found.file} lacks the configuration of {arch}. Check --arch.")
    tensors, outputs, options, built_for = recognise(found, settings, arch, given, {}, for_features)
    size = (settings.parts | given).get("size", built_for)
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
    if mismatches_of(tensors, state):
        tensors = converted(arch, options, tensors, network)
    if mismatches := mismatches_of(tensors, state):
        difference = some_of(sorted(mismatches), 3)
        remedy = "Check --arch."
        if all(map(HEAD.search, mismatches)):
            remedy = "Only the head differs, which `predict --features` and the recipe key pretrained can do without."
        raise refusal or UserError(f"{found.file} does not fit {arch}: they differ in {difference}. {remedy}")
    load_fitting(network, tensors)
    preprocessing = settings.preprocessing_for(arch, network, found.file, given | {"size": size}, _REMEDY)
    classes = settings.classes_for(outputs)
    trained = Trained(network, outputs, classes, ours, preprocessing, "size" in settings.parts, settings.multi_label)
    return replace(trained, arch=arch, blurpool=blurpool)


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
