"""Trained weights: a run's, a file's, or one of timm's."""

import logging
import pickle
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from fastimagenet.errors import UserError, some_of
from fastimagenet.loading.normalise import Normalisation
from fastimagenet.models import from_timm
from fastimagenet.models.blurpool import add_blurpool
from fastimagenet.models.build import build_model, head_names, is_users
from fastimagenet.models.weight_files import Description, newest_checkpoint, read_tensors
from fastimagenet.runs.locate import local_copy
from fastimagenet.runs.run_folder import RunFolder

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


def load_model(weights: str | Path, arch: str | None = None) -> nn.Module:
    """The fp32 network of a run folder or a weights file, in eval mode. `arch` is as for `evaluate`."""
    return load_trained(str(weights), arch, None, rect=None).network.eval()


def load_trained(weights: str, arch: str | None, size: int | None, rect: bool | None = False) -> Trained:
    """A network that takes crops of `size`, and rectangles if `rect`. None is as the weights were validated."""
    if weights.startswith(from_timm.PREFIX):
        return published_by_timm(weights, size)
    with local_copy(weights) as path:
        tensors, description = _read(path)
    if not arch and description is None:
        raise UserError(f"{weights} does not say which network it is for. Name it with --arch, such as resnet50.")
    if not arch and description and is_users(description.arch):
        # A file that someone sent must not choose which code runs.
        raise UserError(f"{weights} is for the network {description.arch!r}. To import that, name it with --arch.")
    arch = arch or (description.arch if description else "")
    own_size = description.val_size if description else size or DEFAULT_SIZE
    built_for, size = (description and description.built_for) or own_size, size or own_size
    outputs = len(description.classes) if description else _count_outputs(tensors, arch, built_for)
    rectangles = bool(description and description.rect_val) if rect is None else rect
    other_shapes = [f"{size} pixels"] * (size != built_for) + ["rectangles"] * rectangles
    network = build_model(arch, outputs, built_for, other_shapes)
    if description and description.blurpool:
        add_blurpool(network, description.blurpool)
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
    if description is None:
        return Trained(network, outputs, size=own_size)
    normalisation = Normalisation(mean=description.mean, std=description.std)
    return Trained(network, outputs, description.classes, description, normalisation, own_size)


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
        tensors = {
            name.removeprefix(part): each
            for part in ("model.", "ema.")  # the average, where there is one, is what the run validated
            for name, each in tensors.items()
            if name.startswith(part)
        }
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
    return next((len(tensors[name]) for name in head_names(arch, size) if name in tensors), 1)


def published_by_timm(arch: str, size: int | None) -> Trained:
    network = from_timm.create(arch, pretrained=True, **from_timm.size_options(arch, size) if size else {})
    from timm.data import ImageNetInfo, infer_imagenet_subset

    settings, subset = network.pretrained_cfg, infer_imagenet_subset(network)
    return Trained(
        network,
        network.num_classes,
        list(ImageNetInfo(subset).label_names()) if subset else None,
        normalisation=Normalisation(mean=settings["mean"], std=settings["std"]),
        size=settings["input_size"][-1],
    )
