"""Whether other people's weights give, here, the answers that their own libraries give.

Usage: python -m benchmarks.owners answers PHOTOGRAPHS    (downloads four models)
       python -m benchmarks.owners sweep [torchvision | timm | transformers]
"""

import argparse
import json
import logging
import re
import tarfile
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torchvision import transforms

import fastimagenet as fi
from fastimagenet.distributed.world import World
from fastimagenet.models import from_transformers
from fastimagenet.models.export import export
from fastimagenet.models.for_run import model_for_run
from fastimagenet.models.weight_files import Description, write_tensors

PUBLISHED = (
    "timm:resnet18.a1_in1k",
    "timm:resnet50.a1_in1k",
    "hf:microsoft/resnet-50",
    "hf:google/vit-base-patch16-224",
)
CLASSES = list("abcde")
SMALLEST_FIRST = [
    "test",
    "atto",
    "femto",
    "pico",
    "nano",
    "xxs",
    "xs",
    "xxt",
    "xt",
    "tiny",
    "_t",
    "small",
    "_s",
    "_b0",
    "18",
    "26",
    "50",
    "base",
]

Transform = Callable[[Image.Image], torch.Tensor]


class Owned(NamedTuple):
    """A network as its own library builds, saves and feeds it."""

    network: nn.Module
    transform: Transform
    weights: Path


def scores_of(output) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def timm_transform(network: nn.Module) -> Transform:
    return timm.data.create_transform(**timm.data.resolve_model_data_config(network))


def processor_transform(processor) -> Transform:
    return lambda picture: processor(images=picture, return_tensors="pt")["pixel_values"][0]


def published(name: str) -> tuple[nn.Module, Transform]:
    library, _, name = name.partition(":")
    if library == "timm":
        return (network := timm.create_model(name, pretrained=True).eval()), timm_transform(network)
    network = transformers.AutoModelForImageClassification.from_pretrained(name)
    return network, processor_transform(transformers.AutoImageProcessor.from_pretrained(name))


@torch.no_grad()
def agreement(name: str, folder: Path) -> dict[str, int]:
    """Count the photographs in `folder`, which has one for each wnid, that get the owner's top-1 and the right one."""
    files = sorted(folder.glob("**/n*/*"))
    network, transform = published(name)
    theirs = np.array([scores_of(network(transform(Image.open(each).convert("RGB"))[None])).argmax() for each in files])
    with tempfile.TemporaryDirectory() as scratch:
        fi.predict(files, name, logits=Path(scratch) / "logits.npz", batch=25, device="cpu")
        ours = np.load(Path(scratch) / "logits.npz")["logits"].argmax(1)
    wnids = list(timm.data.ImageNetInfo().label_names())
    right = np.array([wnids.index(each.parent.name) for each in files])
    counts = {"equal": ours == theirs, "right here": ours == right, "right there": theirs == right}
    return {"photographs": len(files)} | {key: int(each.sum()) for key, each in counts.items()}


def randomised(network: nn.Module) -> nn.Module:
    """Heads and branches often start at zero, which would hide a difference."""
    for parameter in network.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    return network.eval()


def owned(arch: str, folder: Path) -> Owned:
    library, _, name = arch.rpartition(":")
    torch.manual_seed(0)
    if library == "hf":
        usual = transformers.AutoConfig.for_model(name)
        is_plain = hasattr(usual, "num_attention_heads") and not hasattr(usual, "depths")
        shallow = {"num_hidden_layers": 2} if is_plain else {}
        config = transformers.AutoConfig.for_model(name, num_labels=len(CLASSES), architectures=[], **shallow)
        processor = default_processor(name)
        side = len(processor_transform(processor)(Image.new("RGB", (64, 48)))[0])
        if from_transformers.size_of(config) != side:
            getattr(config, "vision_config", config).image_size = side
        network = randomised(transformers.AutoModelForImageClassification.from_config(config))
        network.save_pretrained(folder), processor.save_pretrained(folder)
        return Owned(network, processor_transform(processor), folder)
    if library == "timm":
        network = randomised(timm.create_model(name, num_classes=len(CLASSES)))
        transform = timm_transform(network)
    else:
        weights = torchvision.models.get_model_weights(name).DEFAULT
        options = {"image_size": weights.transforms().crop_size[0]} if name.startswith("vit") else {}
        if name in ("googlenet", "inception_v3"):  # as torchvision builds them for its weights
            options = {"transform_input": True, "init_weights": True}
        network = randomised(torchvision.models.get_model(name, num_classes=len(CLASSES), **options))
        transform = weights.transforms()
    torch.save(network.state_dict(), folder / "weights.pth")
    return Owned(network, transform, folder / "weights.pth")


def default_processor(model_type: str):
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    names = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type) or {"torchvision": "BitImageProcessor"}
    return getattr(transformers, names["torchvision"])()


def exported(folder: Path) -> tuple[nn.Module, Transform]:
    """Load an export as the manual says, without fastimagenet."""
    given = json.loads((folder / "preprocessing.json").read_text())
    if given["library"] == "transformers":
        return published(f"hf:{folder}")
    if given["library"] == "timm":
        return published(f"timm:local-dir:{folder}")
    network = torchvision.models.get_model(given["arch"], **given["options"]).eval()
    network.load_state_dict(torch.load(folder / "model.pth"))
    resize = transforms.Resize(given["resize"], transforms.InterpolationMode(given["interpolation"]))
    normalise = transforms.Normalize(given["mean"], given["std"])
    return network, transforms.Compose([resize, transforms.CenterCrop(given["crop"]), transforms.ToTensor(), normalise])


def stages_passed(arch: str, folder: Path) -> Iterator[str]:
    """Yield the name of each stage, once it has given the owner's result."""
    theirs, transform, weights = owned(arch, folder)
    yield "built by its library"
    noise = np.random.default_rng(0).integers(256, size=(90, 121, 3), dtype=np.uint8)
    picture = Image.fromarray(noise).resize((503, 375))
    ours = fi.load_model(weights, None if weights.is_dir() else arch)

    def same_logits(network: nn.Module, images: torch.Tensor, expected: torch.Tensor, share: float) -> None:
        with torch.no_grad():
            logits = scores_of(network(images[None]))
        torch.testing.assert_close(logits, expected, rtol=0, atol=share * expected.abs().max().item())

    images, rgb = transform(picture), ours.preprocess(picture)
    is_bgr = (rgb.flip(0) - images).abs().mean() < (rgb - images).abs().mean()  # we reorder its first layer instead
    images_in_rgb = images.flip(0) if is_bgr else images
    with torch.no_grad():
        expected = scores_of(theirs(images[None]))
    same_logits(ours, images_in_rgb, expected, 1e-4)
    yield "loads"
    two_grey_levels = 2.01 / 255 / min(ours.preprocess.std)
    torch.testing.assert_close(rgb, images_in_rgb, rtol=0, atol=two_grey_levels)
    yield "preprocessing"

    arch, size = f"hf:{weights}" if weights.is_dir() else arch, ours.preprocess.size
    phase = {"epochs": 1, "size": size, "batch": 2, "lr": 0.0}
    recipe = fi.Recipe(arch=arch, pretrained=str(weights), ranks=1, phases=[phase])
    model = model_for_run(recipe, CLASSES, 0, World(torch.device("cpu")))
    parts = model.preprocessing.model_dump(exclude={"size"})
    keys = {"arch": arch, "variant": model.variant, "val_size": size, "val_source": "full", "rect_val": False}
    state = {name: each.contiguous() for name, each in model.network.state_dict().items()}
    write_tensors(folder / "run.safetensors", state, Description(classes=CLASSES, **keys, **parts))
    export(str(folder / "run.safetensors"), folder / "exported")
    stock, stock_transform = exported(folder / "exported")
    same_logits(stock, images_in_rgb, expected, 1e-4)
    torch.testing.assert_close(stock_transform(picture), images_in_rgb, rtol=0, atol=two_grey_levels)
    yield "exports"


def registry(library: str) -> list[str]:
    if library == "torchvision":
        return torchvision.models.list_models(torchvision.models)
    if library == "transformers":
        names = transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
        # A wrapper of timm's, and a language model of four billion weights.
        return [from_transformers.PREFIX + name for name in names if name not in ("timm_wrapper", "shieldgemma2")]
    return [f"timm:{small_member(family)}" for family in timm.list_modules()]


def small_member(family: str) -> str:
    def guess(name: str) -> tuple[int, int]:
        rank = next((n for n, word in enumerate(SMALLEST_FIRST) if word in name), len(SMALLEST_FIRST))
        return rank, int(next(iter(re.findall(r"\d+", name)), 0))

    def weights_in(name: str) -> int:
        with torch.device("meta"):
            return sum(each.numel() for each in timm.create_model(name).parameters())

    names = timm.list_models(module=family)
    return min(
        sorted([each for each in names if timm.is_model_pretrained(each)] or names, key=guess)[:3], key=weights_in
    )


def sweep(names: list[str]) -> Counter[str]:
    counts = Counter(networks=len(names))
    for arch in names:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                for stage in stages_passed(arch, Path(scratch)):
                    counts[stage] += 1
            except Exception as error:
                print(f"{arch}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("answers").add_argument("photographs", type=Path)
    sweeping = commands.add_parser("sweep")
    sweeping.add_argument("libraries", nargs="*", default=["torchvision", "timm", "transformers"])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    transformers.utils.logging.disable_progress_bar()
    if arguments.command == "sweep":
        for library in arguments.libraries:
            print(library, dict(sweep(registry(library))), flush=True)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.photographs
        if folder.is_file():
            with tarfile.open(folder) as archive:
                archive.extractall(folder := Path(scratch), filter="data")
        for name in PUBLISHED:
            print(name, agreement(name, folder), flush=True)


if __name__ == "__main__":
    main()
