"""The format of weights and checkpoints. They are safetensors files, so loading one runs no code."""

import json
import logging
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from pydantic import BaseModel

from fastimagenet.errors import UserError
from fastimagenet.files import write_atomically
from fastimagenet.loading.normalise import IMAGENET_MEAN, IMAGENET_STD
from fastimagenet.models.tensor_file import file_pieces
from fastimagenet.runs.row import Row
from fastimagenet.schedule.recipe import Blurpool

FORMAT = 1
METADATA_KEY = "fastimagenet"
log = logging.getLogger(__name__)


class Description(BaseModel):
    """How to rebuild the network and prepare its images. Every checkpoint and weights file carries one."""

    format: int = FORMAT
    arch: str
    arch_options: dict[str, Any] = {}
    classes: list[str]
    subset: bool = False  # whether the run took only these of its store's classes
    val_size: int
    val_source: int | str
    rect_val: bool
    built_for: int | None = None  # the image size, for networks that depend on it; by default val_size
    flip_average: bool = False
    blurpool: Blurpool = False
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


class Position(BaseModel):
    """How far a run has come: `step` steps of `epoch` are done."""

    epoch: int = 0
    step: int = 0
    hours: float = 0.0
    rows: list[Row] = []
    stopping: bool = False  # whether the run is to end early


@dataclass(frozen=True)
class Checkpoint:
    description: Description
    position: Position
    tensors: dict[str, torch.Tensor]


class DamagedCheckpointError(UserError):
    pass


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], description: Description, **more: str) -> None:
    metadata = {METADATA_KEY: json.dumps(description.model_dump()), **more}
    write_atomically(path, file_pieces(tensors, metadata))


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], Description | None, dict[str, str]]:
    """Return a safetensors file's tensors, its description if it is ours, and all of its metadata."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        described = json.loads(metadata[METADATA_KEY]) if METADATA_KEY in metadata else None
        if described and described["format"] > FORMAT:
            raise UserError(f"{path} has format {described['format']}, too new for this version. Upgrade fastimagenet.")
        return tensors, Description.model_validate(described) if described else None, metadata
    except (safetensors.SafetensorError, ValueError, KeyError) as error:
        raise DamagedCheckpointError(f"{path} is damaged, or is not a safetensors file ({error}).") from None


def read_checkpoint(path: Path) -> Checkpoint:
    tensors, description, metadata = read_tensors(path)
    if description is None or "position" not in metadata:
        raise DamagedCheckpointError(f"{path} is not a checkpoint. Those are in a run's checkpoints/ folder.")
    if metadata.get("crc") != checksum(tensors, metadata["position"]):
        raise DamagedCheckpointError(f"{path} is damaged: its checksum is wrong.")
    return Checkpoint(description, Position.model_validate_json(metadata["position"]), tensors)


def checkpoint_paths(folder: Path) -> list[Path]:
    """Return the checkpoints in `folder`, oldest first."""
    return sorted(folder.glob("epoch-*-step-*.safetensors"))


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    paths = checkpoint_paths(folder)
    for path in reversed(paths):
        try:
            return read_checkpoint(path)
        except DamagedCheckpointError as error:
            if path is paths[0]:
                raise UserError(
                    f"{error} No earlier one is whole. Restore it, or delete {folder} to start over."
                ) from None
            log.warning("%s Falling back to the checkpoint before it.", error)
    return None


def checksum(tensors: dict[str, torch.Tensor], position: str) -> str:
    crc = zlib.crc32(position.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].numpy().data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"
