"""The image classifiers and backbones of transformers, named as `hf:NAME` or by a folder that it saved.

A model's configuration serves as its `arch_options`, so a run's weights build it again without the hub.
"""

import inspect
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastimagenet.errors import UserError, did_you_mean, first_line, some_of
from fastimagenet.extras import require
from fastimagenet.models import from_torchvision
from fastimagenet.models.foreign import Tensors
from fastimagenet.models.pooled import Pooled, pooled_width
from fastimagenet.models.preprocessing import Parts
from fastimagenet.models.processors import measure_processor

PREFIX = "hf:"
PLAIN_WORD = re.compile(r"[\w+-]*")
_NOT_ABOUT_LAYERS = re.compile(r"_.*|id2label|label2id|num_labels|auto_map|problem_type|(torch_)?dtype|.*_version")


def is_named_by(arch: str) -> bool:
    is_folder = ":" not in arch and ("/" in arch or (os.path.isdir(arch) and not from_torchvision.is_known(arch)))
    return arch.startswith(PREFIX) or is_folder


def with_prefix(arch: str) -> str:
    """Return a name that stays one of transformers' when its folder has gone."""
    return PREFIX + arch.removeprefix(PREFIX) if is_named_by(arch) else arch


def import_transformers() -> Any:
    return require("transformers", "hf", "a model of transformers")


def options_of(config: Any) -> dict[str, Any]:
    """Return all of a configuration that shapes the network, and nothing that names a file or an address."""

    def plain(table: dict[str, Any]) -> dict[str, Any]:
        return {
            key: plain(value) if isinstance(value, dict) else value
            for key, value in table.items()
            if not _NOT_ABOUT_LAYERS.fullmatch(key) and (not isinstance(value, str) or PLAIN_WORD.fullmatch(value))
        }

    return plain(config.to_dict())


def read_config(arch: str) -> Any:
    name = _name_of(arch)
    with asking(arch) as library:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type == "timm_wrapper":
        raise UserError(f"{arch} is one of timm's models. Name it as timm:NAME.")
    return config


def check_options(arch: str, config: dict[str, Any], own: dict[str, Any]) -> None:
    """transformers keeps any key that it is given, and ignores a misspelt one."""
    for key in own.keys() - config.keys():
        raise UserError(f"The configuration of {arch} has no {key!r}.{did_you_mean(key, config)} Check arch_options.")


def build(arch: str, classes: int, options: dict[str, Any], drop_path: float | None) -> nn.Module:
    options = dict(options) if "model_type" in options else options_of(read_config(arch)) | options
    if drop_path is not None and "drop_path_rate" in options:
        options["drop_path_rate"] = drop_path
    elif drop_path:
        raise UserError(f"{arch} has no stochastic depth. Remove drop_path.")
    with asking(arch) as library:
        config = library.AutoConfig.for_model(**options)
        config.num_labels = classes
        if type(config) not in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            return _with_our_head(arch, library.AutoModel.from_config(config), classes)
        return _returning("logits", library.AutoModelForImageClassification.from_config(config))


def load(arch: str, for_new_head: bool = False) -> tuple[Any, int, Parts]:
    """Return a model, its number of classes and its preprocessing, which is empty if it has no processor.

    A backbone has no classes, and returns its features. `for_new_head` puts it into a classifier, with a random head.
    """
    config, name = read_config(arch), _name_of(arch)
    with asking(arch) as library:
        read = partial(_read, name, config)
        has_classifier = type(config) in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        model: Any
        model, missing = read(library.AutoModelForImageClassification) if has_classifier else (None, set())
        head = {each for each in missing if "classifier" in each.partition(".")[0]}
        classes = config.num_labels if model and not head else 0
        if for_new_head and not has_classifier:
            model, missing = read(library.AutoModel)
            model = _with_our_head(arch, model, 2)
        elif classes or for_new_head:
            model = _returning("logits", model)
            # A classifier may add a norm of its own, which starts afresh with its head.
            missing = {each for each in missing - head if classes or not re.search(r"pooler|fc_norm", each)}
        else:
            model, missing = _backbone(arch, config, read, has_classifier)
    if missing:
        raise UserError(f"{arch} lacks the weights {some_of(sorted(missing), 3)}. Save the whole model again.")
    if classes and config.problem_type == "regression" and not for_new_head:
        raise UserError(f"{arch} was trained for regression, so its outputs are no classes. Give a classifier.")
    parts, is_bgr = preprocessing_of(arch)
    if is_bgr:
        model.load_state_dict(taking_rgb(model.state_dict()), strict=False)
    return model, classes, parts


def taking_rgb(tensors: Tensors) -> Tensors:
    """Return the first convolution of a model for BGR, changed so that the model takes RGB like any other."""
    name = next(name for name, each in tensors.items() if each.ndim == 4 and each.shape[1] == 3)
    return {name: tensors[name].flip(1)}


def size_of(config: Any) -> int:
    sides = getattr(getattr(config, "vision_config", config), "image_size", None) or 224
    return sides if isinstance(sides, int) else sides[-1]


def class_names(config: Any) -> list[str] | None:
    names = [str((config.id2label or {}).get(output, f"LABEL_{output}")) for output in range(config.num_labels)]
    return None if all(name == f"LABEL_{output}" for output, name in enumerate(names)) else names


def preprocessing_of(arch: str) -> tuple[Parts, bool]:
    """Return what the model's processor does, and whether it gives the channels as BGR."""
    name = _name_of(arch)
    if os.path.isdir(name) and not any(Path(name).glob("*processor_config.json")):
        return {"centre_rounding": "down"}, False
    with asking(arch) as library:
        return measure_processor(library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False), arch)


def converted(tensors: Tensors, network: Any) -> Tensors:
    """Return `tensors` under the names that this version of transformers has for them in memory."""
    with asking("these weights"):
        model, report = type(network).from_pretrained(
            None,
            config=network.config,
            state_dict=dict(tensors),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    unread = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
    read = {name: each for name, each in model.state_dict().items() if name not in unread}
    strays = {name: tensors.get(name, torch.empty(0)) for name in report["unexpected_keys"]}
    return read | strays | {name: tensors[name] for name in unread if name in tensors}


def freeze_unused(network: nn.Module, size: int) -> None:
    """Some models keep parameters from their pretraining, such as a mask token, that classifying never reads."""
    trained, was_training = [each for each in network.parameters() if each.requires_grad], network.training
    gradients = torch.autograd.grad(network.eval()(torch.zeros(1, 3, size, size)).sum(), trained, allow_unused=True)
    for parameter, gradient in zip(trained, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
    network.train(was_training)


def _name_of(arch: str) -> str:
    return os.path.expanduser(arch.removeprefix(PREFIX))


@contextmanager
def asking(arch: str) -> Iterator[Any]:
    """Yield the library, without its reports on weights, since we check those ourselves."""
    library = import_transformers()
    logs = library.utils.logging
    verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield library
    except UserError:
        raise
    except Exception as error:  # transformers and the hub raise many types
        raise UserError(
            f"transformers cannot load {arch}: {first_line(error)}. Check the name, the files and any arch_options."
        ) from None
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()


def _read(name: str, config: Any, kind: Any) -> tuple[Any, set[str]]:
    model, report = kind.from_pretrained(
        name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    return model, {each for each in report["missing_keys"] if not each.endswith("num_batches_tracked")}


def _with_our_head(arch: str, backbone: Any, classes: int) -> nn.Module:
    if not (width := pooled_width(backbone, size_of(backbone.config))):
        raise _no_pooled_output(arch)
    return Pooled(_returning("pooler_output", backbone), width, classes)


def _no_pooled_output(arch: str) -> UserError:
    return UserError(
        f"{arch} is no image classifier, and gives no pooled output for a picture. Choose another model, or use this "
        "one within a network of your own."
    )


def _backbone(arch: str, config: Any, read: Any, has_classifier: bool) -> tuple[Any, set[str]]:
    """Return a model of its pooled output, or else of what its classifier's head would be given."""
    library = import_transformers()
    model, missing = read(library.AutoModel)
    if not missing and pooled_width(model, size_of(config)):
        return _returning("pooler_output", model), missing
    if not has_classifier:
        raise _no_pooled_output(arch)
    config.num_labels = 0
    model, missing = read(library.AutoModelForImageClassification)
    return _returning("logits", model), missing


def _returning(output: str, model: nn.Module) -> nn.Module:
    """Make `model` take images of any size and return one tensor. Hooks leave its class and its names as they are."""
    if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        model.register_forward_pre_hook(_at_any_size, with_kwargs=True)
    model.register_forward_hook(partial(_only, output))
    return model


def _at_any_size(_: nn.Module, arguments: tuple, options: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    return arguments, {"interpolate_pos_encoding": True} | options


def _only(name: str, _: nn.Module, __: tuple, outputs: Any) -> torch.Tensor:
    return outputs.get(name, outputs[0]).flatten(1)  # a few classifiers have another name for their only output
