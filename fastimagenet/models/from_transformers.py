"""The image classifiers and backbones of transformers, named as `hf:NAME` or by a folder that it saved.

A model's configuration serves as its `arch_options`, so a run's weights build it again without the hub.
"""

import inspect
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image
from torch import nn

from fastimagenet.data.loader.framing import Filter, Rounding, crop_pct_for
from fastimagenet.errors import UserError, did_you_mean, first_line, require, some_of
from fastimagenet.models import from_torchvision
from fastimagenet.models.layers import Tensors
from fastimagenet.models.preprocessing import Parts, Preprocessing
from fastimagenet.utils.files import user_path

PREFIX = "hf:"
PLAIN_WORD = re.compile(r"[\w+-]*")
_NOT_ABOUT_LAYERS = re.compile(r"_.*|id2label|label2id|num_labels|auto_map|problem_type|(torch_)?dtype|.*_version")
_RAMP = 256  # rows, each a grey level brighter than the last
_MOST_ERROR = 1.0  # in grey levels, on average

log = logging.getLogger(__name__)


def is_named_by(arch: str) -> bool:
    is_folder = ":" not in arch and ("/" in arch or (os.path.isdir(arch) and not from_torchvision.is_known(arch)))
    return arch.startswith(PREFIX) or is_folder


def with_prefix(arch: str) -> str:
    """Return a name that stays one of transformers' when its folder has gone."""
    return PREFIX + arch.removeprefix(PREFIX) if is_named_by(arch) else arch


def name_for(weights: str | Path) -> str | None:
    """Return `hf:NAME` or `hf:FOLDER` if transformers is to load `weights`."""
    if str(weights).startswith(PREFIX):
        return str(weights)
    path = user_path(weights)
    is_its_choice = path.name == "model.safetensors" or (
        path.name == "pytorch_model.bin" and not any(path.parent.glob("model*.safetensors"))
    )
    folder = path.parent if is_its_choice else path
    with suppress(OSError, ValueError, TypeError):  # reading the weights says what is wrong
        if path.exists() and "model_type" in json.loads((folder / "config.json").read_bytes()):
            return f"{PREFIX}{folder}"
    return None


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
    with library_for(arch) as library:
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
    with library_for(arch) as library:
        config = library.AutoConfig.for_model(**options)
        config.num_labels = classes
        if type(config) not in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            return _with_our_head(arch, library.AutoModel.from_config(config), classes)
        return _returning("logits", library.AutoModelForImageClassification.from_config(config))


def load(arch: str, for_new_head: bool = False) -> tuple[Any, int, Parts]:
    """Return a model, its number of classes and its preprocessing, which is empty if it has no processor.

    A backbone has no classes, and returns its features. `for_new_head` puts it into a classifier, with a random head.
    """
    config = read_config(arch)
    name = _name_of(arch)
    with library_for(arch) as library:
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
            model, missing = _backbone(library, arch, config, read, has_classifier)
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
    with library_for(arch) as library:
        return measure_processor(library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False), arch)


def converted(tensors: Tensors, network: Any) -> Tensors:
    """Return `tensors` under the names that this version of transformers has for them in memory."""
    with library_for("these weights"):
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


def remove_pooler_layer(backbone: nn.Module) -> None:
    """Make a ViT return its class token, as its classifier and DINO take it, without the tanh layer that follows."""
    pooler = getattr(backbone, "pooler", None)
    if isinstance(pooler, nn.Module) and hasattr(pooler, "dense"):
        pooler.dense = nn.Identity()
        pooler.activation = nn.Identity()


def freeze_unused(network: nn.Module, size: int) -> None:
    """Some models keep parameters from their pretraining, such as a mask token, that classifying never reads."""
    trained = [each for each in network.parameters() if each.requires_grad]
    was_training = network.training
    gradients = torch.autograd.grad(network.eval()(torch.zeros(1, 3, size, size)).sum(), trained, allow_unused=True)
    for parameter, gradient in zip(trained, gradients, strict=True):
        parameter.requires_grad_(gradient is not None)
    network.train(was_training)


def _name_of(arch: str) -> str:
    return os.path.expanduser(arch.removeprefix(PREFIX))


@contextmanager
def library_for(arch: str) -> Iterator[Any]:
    """Yield the library, without its reports on weights, since we check those ourselves."""
    library = require("transformers", "hf", "a model of transformers")
    logs = library.utils.logging
    verbosity = logs.get_verbosity()
    had_bars = logs.is_progress_bar_enabled()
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


class Pooled(nn.Module):
    """A linear head on a backbone whose family has no classifier."""

    def __init__(self, backbone: Any, width: int, classes: int) -> None:
        super().__init__()
        self.config = backbone.config
        self.backbone = backbone
        self.classifier = nn.Linear(width, classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.backbone(images))


@torch.no_grad()
def _pooled_width(model: Any, size: int) -> int:
    """Return the length of the model's pooled output, or 0 if it has none or needs more than a picture."""
    if model.main_input_name != "pixel_values" or hasattr(model.config, "vision_config"):
        return 0
    if model.config.model_type.startswith("dinov2"):  # it takes any size, and its own of 518 pixels takes seconds
        size = 2 * model.config.patch_size
    was_training = model.training
    pooled = model.eval()(torch.zeros(1, 3, size, size)).get("pooler_output")
    model.train(was_training)
    return 0 if pooled is None else pooled.numel()


def _with_our_head(arch: str, backbone: Any, classes: int) -> nn.Module:
    if not (width := _pooled_width(backbone, size_of(backbone.config))):
        raise _no_pooled_output(arch)
    return Pooled(_returning("pooler_output", backbone), width, classes)


def _no_pooled_output(arch: str) -> UserError:
    return UserError(
        f"{arch} is no image classifier, and gives no pooled output for a picture. Choose another model, or use this "
        "one within a network of your own."
    )


def _backbone(library: Any, arch: str, config: Any, read: Any, has_classifier: bool) -> tuple[Any, set[str]]:
    """Return a model of its pooled output, or else of what its classifier's head would be given."""
    model, missing = read(library.AutoModel)
    if not missing and _pooled_width(model, size_of(config)):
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


def measure_processor(processor: Any, name: str) -> tuple[Parts, bool]:
    """Return the preprocessing that equals `processor`'s, and whether that gives the channels as BGR.

    Each family reads its settings in a way of its own, so a few test pictures are surer than the settings are.
    """

    def process(pixels: np.ndarray) -> torch.Tensor:
        picture = Image.fromarray(np.ascontiguousarray(pixels, np.uint8))
        return processor(images=picture, return_tensors="pt")["pixel_values"][0].double()

    wide = np.zeros((_RAMP, 2 * _RAMP, 3))
    black = process(wide)
    if black.ndim != 3 or len(black) != 3 or black.shape[1] != black.shape[2]:
        raise UserError(f"The processor of {name} does not make square RGB images. Choose another model.")
    size = black.shape[1]
    black, white, red = (
        each[:, size // 2, size // 2] for each in (black, process(wide + 255), process(wide + np.array([255, 0, 0])))
    )
    is_bgr = bool((red - black).abs().argmax() == 2)
    std = 1 / (white - black)
    mean = -black * std

    def levels(pixels: np.ndarray) -> torch.Tensor:
        values = 255 * (process(pixels) * std[:, None, None] + mean[:, None, None])
        return values.flip(0) if is_bgr else values

    middle = np.arange(size // 8, size - size // 8)
    ramp = levels(wide + np.arange(_RAMP)[:, None, None])[0, middle, size // 2]
    resized_side = round(_RAMP / np.polyfit(middle, ramp.numpy(), 1)[0])

    # Their widths leave margins of every remainder, which tells the two roundings apart.
    height = resized_side + 9
    draw = np.random.default_rng(0).integers
    noise = [draw(256, size=(height, height * 4 // 3 + extra, 3), dtype=np.uint8) for extra in range(5)]
    expected = [levels(each) for each in noise]

    def error(parts: Parts) -> float:
        ours = Preprocessing(**parts, mean=(0, 0, 0), std=(1 / 255,) * 3)
        pairs = zip(noise, expected, strict=True)
        return max((ours(Image.fromarray(pixels)) - theirs).abs().mean().item() for pixels, theirs in pairs)

    framings = [
        {"size": size, "crop_pct": crop_pct_for(size, side), "resize_mode": mode}
        | {"interpolation": interpolation, "centre_rounding": rounding}
        for side in dict.fromkeys((resized_side, resized_side - 1, resized_side + 1))
        for mode, interpolation, rounding in itertools.product(
            ("crop", "squash"), get_args(Filter), reversed(get_args(Rounding))
        )
    ]
    best = next((each for each in framings if error(each) <= _MOST_ERROR), None)
    if best is None:
        best = _nearest(framings, levels)
        log.warning("The processor of %s resizes in a way that we lack. Taking the nearest: %s.", name, best)
    order = [2, 1, 0] if is_bgr else [0, 1, 2]
    return best | {"mean": _rounded(mean[order]), "std": _rounded(std[order])}, is_bgr


def _nearest(framings: list[Parts], levels: Any) -> Parts:
    """On a smooth picture, what is shown counts for more than the filter."""
    coarse = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    picture = Image.fromarray(coarse).resize((480, 360), Image.Resampling.BICUBIC)
    theirs = levels(np.array(picture)) / 255
    plain: Parts = {"mean": (0, 0, 0), "std": (1, 1, 1)}
    return min(framings, key=lambda each: (Preprocessing(**each, **plain)(picture) - theirs).abs().mean().item())


def _rounded(values: torch.Tensor) -> tuple[float, ...]:
    """Five digits are sure after the processor's fp32."""
    return tuple(float(f"{each:.5g}") if abs(each) > 1e-6 else 0.0 for each in values.tolist())
