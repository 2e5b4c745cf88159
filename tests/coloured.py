"""Stores of plain-coloured images, and a network whose answer is the strongest of their red, green and blue."""

import json

import torch
from PIL import Image
from torch import nn

from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack
from fastimagenet.models.weight_files import Description, write_tensors

RED, GREEN, BLUE = (200, 20, 10), (10, 200, 20), (20, 10, 200)


def by_colour(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))


def coloured_store(folder, colours, classes=None, encoding=None):
    """`colours` are by "class/file"."""
    for name, colour in colours.items():
        (path := folder / "images/val" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (24, 16), colour).save(path, "PNG")
    listed = classes and dict.fromkeys(classes, "")
    source = open_source(folder / "images")
    return pack(source, folder / "store", {"val": ["full"]}, classes=listed, val_encoding=encoding, workers=1).root


def colour_weights(folder, classes, of_colours=(0, 1, 2)):
    """Return `evaluate`'s options for a network with `classes`, whose outputs `of_colours` answer to the colours."""
    weight, bias = torch.zeros(len(classes), 3), -9 - torch.arange(len(classes)) / 100
    weight[list(of_colours)], bias[list(of_colours)] = 2 * torch.eye(3), 0
    torch.save({"2.weight": weight, "2.bias": bias}, folder / "weights.pth")
    config = {"architecture": "mine", "label_names": list(classes), "mean": [0.5] * 3, "std": [0.5] * 3}
    (folder / "config.json").write_text(json.dumps(config))
    return "--weights", folder / "weights.pth", "--arch", "coloured:by_colour", "--size", 8, "--device", "cpu"


def our_colour_weights(folder, classes, **keys):
    """As `colour_weights`, but as a run of ours describes them. Outputs 0, 1 and 2 answer to the colours."""
    tensors = {"2.weight": 2 * torch.eye(len(classes), 3), "2.bias": torch.zeros(len(classes))}
    keys |= {
        "val_size": 8,
        "built_for": 8,
        "val_source": "full",
        "rect_val": False,
        "mean": [0.5] * 3,
        "std": [0.5] * 3,
    }
    write_tensors(folder / "ours.safetensors", tensors, Description(arch="coloured:by_colour", classes=classes, **keys))
    return "--weights", folder / "ours.safetensors", "--arch", "coloured:by_colour", "--device", "cpu"
