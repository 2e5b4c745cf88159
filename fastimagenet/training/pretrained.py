"""Trained weights to evaluate: a run's, a file's, or one of timm's."""

import logging
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from fastimagenet.errors import UserError, did_you_mean, some_of
from fastimagenet.loading.normalise import Normalisation
from fastimagenet.remote.locate import local_copy
from fastimagenet.results.run_folder import RunFolder
from fastimagenet.training.checkpoints import Description, newest_checkpoint, read_tensors
from fastimagenet.training.model import build_model

DEFAULT_SIZE = 224

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    network: nn.Module
    outputs: int
    classes: list[str] | None = None  # of the outputs, where the weights say
    description: Description | None = None  # where they are ours
    normalisation: Normalisation = field(default_factory=Normalisation)
    size: int = DEFAULT_SIZE


def load_trained(weights: str, arch: str | None, size: int | None) -> Trained:
    if weights.startswith("timm:"):
        return _from_timm(weights.removeprefix("timm:"))
    with local_copy(weights) as path:
        tensors, description = _read(path)
    if not arch and description is None:
        raise UserError(f"{weights} does not say which network it is for. Name it with --arch, such as resnet50.")
    if not arch and description and ":" in description.arch:
        # A file that someone sent must not choose which code runs.
        raise UserError(f"{weights} is for the network {description.arch!r}. To import that, name it with --arch.")
    arch = arch or (description.arch if description else "")
    built_for = description.val_size if description else size or DEFAULT_SIZE
    outputs = len(description.classes) if description else _count_outputs(tensors, arch, built_for)
    network = build_model(arch, outputs, built_for)
    expected = network.state_dict()
    if misfits := sorted(
        name
        for name in expected.keys() | tensors.keys()
        if not name.endswith("num_batches_tracked")  # older files have none
        and (name not in expected or name not in tensors or expected[name].shape != tensors[name].shape)
    ):
        raise UserError(f"{weights} does not fit {arch}: they differ in {some_of(misfits, 3)}. Check --arch.")
    expected.update(tensors)  # it carries the modules' version numbers, which MNASNet insists on
    network.load_state_dict(expected)
    return Trained(network, outputs, description.classes if description else None, description, size=built_for)


def _read(path: Path) -> tuple[dict[str, torch.Tensor], Description | None]:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a run folder, a weights file, or timm:NAME.")
    description: Description | None
    if path.is_dir() and not (folder := RunFolder(path)).weights_path.exists():
        checkpoint = newest_checkpoint(folder.checkpoints_path)
        if checkpoint is None:
            raise UserError(f"{path} has no weights or checkpoint. Give a run that has finished an epoch.")
        log.info("%s is not finished. Using its checkpoint after %d epochs.", path, checkpoint.position.epoch)
        tensors, description = checkpoint.tensors, checkpoint.description
    elif path.suffix in (".pt", ".pth", ".bin"):
        return _read_torch_file(path), None
    else:
        tensors, description, _ = read_tensors(RunFolder(path).weights_path if path.is_dir() else path)
    if description and any(name.startswith("optimizer.") for name in tensors):
        tensors = {name.removeprefix("model."): each for name, each in tensors.items() if name.startswith("model.")}
    return tensors, description


def _read_torch_file(path: Path) -> dict[str, torch.Tensor]:
    try:
        tensors = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        tensors = None
    if not (isinstance(tensors, dict) and all(isinstance(each, torch.Tensor) for each in tensors.values())):
        raise UserError(f"{path} is not a plain state dict. Save one with torch.save(model.state_dict(), FILE).")
    return {name.removeprefix("module."): tensor for name, tensor in tensors.items()}


def _count_outputs(tensors: dict[str, torch.Tensor], arch: str, size: int) -> int:
    """The rows of the classifier's weight, which is whichever tensor grows with the number of classes."""
    two, three = (build_model(arch, classes, size).state_dict() for classes in (2, 3))
    return next((len(tensors[name]) for name in two if two[name].shape != three[name].shape and name in tensors), 1)


def _from_timm(name: str) -> Trained:
    try:
        import timm
        from timm.data import ImageNetInfo, infer_imagenet_subset
    except ImportError:
        raise UserError("timm: weights need timm. Install it with: pip install timm") from None
    try:
        network = timm.create_model(name, pretrained=True)
    except Exception as error:  # timm and the hub raise many types
        advice = did_you_mean(name, set(timm.list_pretrained()) - {name}) or " Check the name and the network."
        raise UserError(f"Cannot load timm:{name}: {str(error).strip().splitlines()[0]}{advice}") from None
    settings, subset = network.pretrained_cfg, infer_imagenet_subset(network)
    return Trained(
        network,
        network.num_classes,
        list(ImageNetInfo(subset).label_names()) if subset else None,
        normalisation=Normalisation(mean=settings["mean"], std=settings["std"]),
        size=settings["input_size"][-1],
    )
