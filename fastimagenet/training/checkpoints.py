"""Checkpoints: safetensors files, so that loading one runs no code, written atomically and behind the loop."""

import json
import logging
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import safetensors
import torch
from pydantic import BaseModel

from fastimagenet.errors import UserError
from fastimagenet.files import PARTIAL_SUFFIX, write_atomically
from fastimagenet.loading.normalise import IMAGENET_MEAN, IMAGENET_STD
from fastimagenet.results.row import Row
from fastimagenet.schedule.recipe import Blurpool
from fastimagenet.training.keeper import Keeper
from fastimagenet.training.snapshots import SnapshotBuffers, as_saved
from fastimagenet.training.tensor_file import file_pieces

FORMAT = 1
KEPT = 2  # so that a damaged newest one is not the end of the run
METADATA_KEY = "fastimagenet"

log = logging.getLogger(__name__)


class Description(BaseModel):
    """What a set of weights is, which both checkpoints and final weights carry."""

    format: int = FORMAT
    arch: str
    classes: list[str]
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


@dataclass(frozen=True)
class Checkpoint:
    description: Description
    position: Position
    tensors: dict[str, torch.Tensor]


class DamagedCheckpointError(UserError):
    pass


def snapshot(live: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Wait for the device, and return copies on the CPU that are the caller's to keep. Floats become fp32."""
    return {name: as_saved(tensor.detach().to("cpu", copy=True)) for name, tensor in live.items()}


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], description: Description, **more: str) -> None:
    metadata = {METADATA_KEY: json.dumps(description.model_dump()), **more}
    write_atomically(path, file_pieces(tensors, metadata))


def read_tensors(path: Path) -> tuple[dict[str, torch.Tensor], Description | None, dict[str, str]]:
    """Any safetensors file, with its description if it is ours, and its other metadata."""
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
    if metadata.get("crc") != _checksum(tensors, metadata["position"]):
        raise DamagedCheckpointError(f"{path} is damaged: its checksum is wrong.")
    return Checkpoint(description, Position.model_validate_json(metadata["position"]), tensors)


def checkpoint_paths(folder: Path) -> list[Path]:
    """Oldest first."""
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


class CheckpointWriter:
    """Writes one checkpoint at a time while training goes on. A failed write is raised by the next call.

    On a rank that is no `keeper` it does nothing.
    """

    def __init__(self, keeper: Keeper | None) -> None:
        self._keeper = keeper
        self._thread = ThreadPoolExecutor(1, "fastimagenet-checkpoint")
        self._writing: Future[None] | None = None
        self._buffers = SnapshotBuffers()

    def reserve(self, live: dict[str, torch.Tensor]) -> None:
        """Set aside the memory for snapshots of `live` now, so that the first `save` is as quick as the others."""
        if self._keeper:
            self.wait()
            self._buffers.begin(live)()

    def save(self, description: Description, position: Position, live: dict[str, torch.Tensor]) -> None:
        if keeper := self._keeper:
            self.wait()
            copies = self._buffers.begin(live)
            self._writing = self._thread.submit(lambda: _write(keeper, Checkpoint(description, position, copies())))

    def newest(self) -> str | None:
        """Where the user will find the last checkpoint."""
        self.wait()
        paths = checkpoint_paths(self._keeper.folder.checkpoints_path) if self._keeper else []
        return f"{self._keeper.folder.name}/checkpoints/{paths[-1].name}" if self._keeper and paths else None

    def check(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()


def _write(keeper: Keeper, checkpoint: Checkpoint) -> None:
    folder, position = keeper.folder.checkpoints_path, checkpoint.position.model_dump_json()
    folder.mkdir(exist_ok=True)
    path = folder / f"epoch-{checkpoint.position.epoch:05}-step-{checkpoint.position.step:07}.safetensors"
    crc = _checksum(checkpoint.tensors, position)
    write_tensors(path, checkpoint.tensors, checkpoint.description, position=position, crc=crc)
    # Any that sort after this one are damaged, or the run would have resumed from them.
    kept = [each for each in checkpoint_paths(folder) if each <= path][-KEPT:]
    for stale in {*checkpoint_paths(folder), *folder.glob(f"*{PARTIAL_SUFFIX}")} - set(kept):
        stale.unlink()
    keeper.publish()


def _checksum(tensors: dict[str, torch.Tensor], position: str) -> str:
    crc = zlib.crc32(position.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].numpy().data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"
