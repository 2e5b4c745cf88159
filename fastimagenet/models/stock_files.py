"""The files with which torchvision, timm and transformers load a trained network, and loading it as they would."""

import copy
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torchvision
from PIL import Image
from torch import nn

from fastimagenet.models import from_timm, from_transformers
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.models.weight_files import with_checksums
from fastimagenet.runs import TRAINED_ON_KEY

WEIGHTS = "model.safetensors"

log = logging.getLogger(__name__)


def write_stock_files(
    network: nn.Module, about: dict[str, Any], preprocessing: Preprocessing, trained_on: str, folder: Path
) -> None:
    """`about` is the content of preprocessing.json, and `trained_on` the run's record of its images."""
    tensors = network.state_dict()
    if about["library"] == "transformers":
        _save_for_transformers(network, about["classes"], preprocessing, folder)
        tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes())  # under the names that it keeps on disk
    elif about["library"] == "timm":
        (folder / "config.json").write_text(json.dumps(_timm_config(network, about, preprocessing), indent=1) + "\n")
    else:
        with (folder / "model.pth").open("wb") as file:
            torch.save(tensors, file)
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    (folder / WEIGHTS).unlink(missing_ok=True)
    metadata = {"format": "pt"} | ({TRAINED_ON_KEY: trained_on} if trained_on else {})
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(tensors, with_checksums(tensors, metadata)))


def load_stock(about: dict[str, Any], folder: Path) -> nn.Module:
    """Return the network that a user of its library gets from `folder`."""
    if about["library"] == "timm":
        return from_timm.import_timm().create_model(f"local-dir:{folder}", pretrained=True)
    if about["library"] == "transformers":
        with from_transformers.asking("the export") as library:
            model = library.AutoModelForImageClassification.from_pretrained(folder)
        model.register_forward_hook(lambda _, __, outputs: outputs[0])
        return model
    network = torchvision.models.get_model(about["arch"], **about["options"])
    network.load_state_dict(torch.load(folder / "model.pth"))
    return network


def _timm_config(network: Any, about: dict[str, Any], preprocessing: Preprocessing) -> dict[str, Any]:
    size, classes = preprocessing.size, about["classes"]
    crop_mode = next(theirs for theirs, ours in from_timm.CROP_MODES.items() if ours == preprocessing.resize_mode)
    return {
        "architecture": about["arch"].partition(".")[0],
        "num_classes": len(classes),
        "label_names": classes,
        "model_args": {key: value for key, value in about["options"].items() if key != "num_classes"},
        "pretrained_cfg": {
            **{key: network.pretrained_cfg.get(key) for key in ("first_conv", "classifier", "fixed_input_size")},
            **preprocessing.model_dump(include={"interpolation", "mean", "std"}),
            "num_classes": len(classes),
            "input_size": [3, size, size],
            "crop_pct": preprocessing.exact_crop_pct,
            "crop_mode": crop_mode,
        },
    }


def _save_for_transformers(network: Any, classes: list[str], preprocessing: Preprocessing, folder: Path) -> None:
    size, side = preprocessing.size, preprocessing.resized_side
    with from_transformers.asking("this network") as library:
        model = _rebuilt_for(network.eval(), size)
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {name: output for output, name in enumerate(classes)}
        model.save_pretrained(folder)
        if preprocessing.resize_mode == "pad":
            return log.warning("No processor of transformers pads as this run did. Follow preprocessing.json.")
        # This one does only what its settings say.
        library.BitImageProcessor(
            size={"shortest_edge": side} if preprocessing.resize_mode == "crop" else {"height": side, "width": side},
            crop_size={"height": size, "width": size},
            resample=Image.Resampling[preprocessing.interpolation.upper()],
            image_mean=list(preprocessing.mean),
            image_std=list(preprocessing.std),
        ).save_pretrained(folder)


@torch.no_grad()
def _rebuilt_for(network: Any, size: int) -> Any:
    """A stock ViT takes one size. Ours resizes its position embedding at each call, and this does so once."""
    embeddings = {name: each for name, each in network.named_modules() if hasattr(each, "interpolate_pos_encoding")}
    config = copy.deepcopy(network.config)
    vision = getattr(config, "vision_config", config)
    if not embeddings or from_transformers.size_of(config) == size:
        return network
    with suppress(ValueError, RuntimeError):  # some take any size as they are
        network.forward(torch.zeros(1, 3, size, size))
        return network
    vision.image_size = size if isinstance(vision.image_size, int) else [size, size]
    rebuilt, state = type(network)(config), network.state_dict()
    for name, wanted in rebuilt.state_dict().items():
        owner = next((each for prefix, each in embeddings.items() if name.startswith(prefix)), None)
        if owner and wanted.shape != state[name].shape:
            tokens = torch.zeros(1, *wanted.shape[-2:])
            state[name] = owner.interpolate_pos_encoding(tokens, size, size).reshape(wanted.shape)
    rebuilt.load_state_dict(state)
    return rebuilt
