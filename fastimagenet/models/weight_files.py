"""Our weights and checkpoints. They are safetensors files, so loading one runs no code."""

# ruff: noqa: RUF012 (pydantic copies the defaults of a Description)

import io
import json
import logging
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from pydantic import BaseModel, ConfigDict, Field

from fastimagenet.data.loader.framing import Side
from fastimagenet.data.store.format import PLAIN
from fastimagenet.errors import UserError, first_line
from fastimagenet.models.layers import Tensors
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.recipe.keys import Blurpool
from fastimagenet.runs import DESCRIPTION_KEY, INPUTS_KEY, TRAINED_ON_KEY
from fastimagenet.runs.metrics import AnyRow, measures_for
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.utils.checksums import checksum_of
from fastimagenet.utils.files import write_atomically

FORMAT = 2
# Earlier versions would take a softmax of such weights' outputs, and refuse this format.
MULTI_LABEL_FORMAT = 3
TENSORS_CRC = "crc"
HEADER_CRC = "fastimagenet_crc"
# In the order of the safetensors library, which keeps every tensor aligned.
DTYPE_NAMES = {
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.float16: "F16",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
ALIGNMENT = 8

log = logging.getLogger(__name__)


class Description(Preprocessing):
    """How to prepare a network's images, and how to rebuild it. Every checkpoint and weights file carries one."""

    model_config = ConfigDict(extra="ignore")

    format: int = FORMAT
    size: Side = Field(alias="val_size")
    arch: str
    arch_options: dict[str, Any] = {}
    variant: dict[str, Any] = {}  # further options, which the pretrained weights or transformers gave
    classes: list[str]
    multi_label: bool = False  # whether each output is the logit of a sigmoid of its own
    subset: bool = False  # whether the run took only these of its store's classes
    val_source: int | str
    rect_val: bool
    built_for: int = 0  # the image size, for networks that depend on it; 0 is read back as val_size
    flip_average: bool = False
    holdout: float = 0.0  # the share of the training images that the run was scored on
    blurpool: Blurpool = False
    had_transparency: bool | None = None  # among the training pictures, if the store said
    frozen: list[str] = []  # the parameters that the run did not train
    # What a run settled when it began, and keeps when it resumes.
    no_decay: list[str] = []  # the parameters that the network spares from weight decay
    teacher_size: int | None = None  # to which the teacher's images are resized
    # The run's record, as the text of metadata keys of their own.
    trained_on: str = Field("", exclude=True, repr=False)
    inputs: str = Field("", exclude=True, repr=False)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.model_dump(include=set(Preprocessing.model_fields)))

    def as_json(self) -> str:
        if self.multi_label:
            return json.dumps(self.model_dump(by_alias=True) | {"format": MULTI_LABEL_FORMAT})
        return json.dumps(self.model_dump(by_alias=True, exclude={"multi_label"}))


def upgrade(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the description in a file of any earlier format as one of today's.

    A key that is absent and not named here has its default, which therefore must not change.
    """
    if stored["format"] > (MULTI_LABEL_FORMAT if stored.get("multi_label") else FORMAT):
        raise UserError(f"{path} has format {stored['format']}, too new for this version. Upgrade fastimagenet.")
    built_for = stored.get("built_for") or stored["val_size"]
    return {"appearance": PLAIN} | stored | {"format": FORMAT, "built_for": built_for}


class Position(BaseModel):
    """How far a run has come: `step` steps of `epoch` are done."""

    epoch: int = 0
    step: int = 0
    hours: float = 0.0
    rows: list[AnyRow] = []
    stopping: bool = False  # whether the run is to end early


@dataclass(frozen=True)
class Checkpoint:
    description: Description
    position: Position
    tensors: Tensors


class DamagedCheckpointError(UserError):
    pass


def write_tensors(path: Path, tensors: Tensors, description: Description, **more: str) -> None:
    # People pass final weights on, and the inputs have paths of their machines.
    record = {TRAINED_ON_KEY: description.trained_on, INPUTS_KEY: description.inputs * ("position" in more)}
    metadata = {DESCRIPTION_KEY: description.as_json(), **more, **{key: text for key, text in record.items() if text}}
    write_atomically(path, file_pieces(tensors, with_checksums(tensors, metadata)))


def file_pieces(tensors: Tensors, metadata: dict[str, str]) -> list[memoryview]:
    """Return the header and then each tensor's own memory. The tensors are on the CPU.

    The library's `save` holds the GIL while it copies everything, and so does much of `save_file` before version 0.8.
    From 0.8, `save_file` goes through a randomly named file that only its owner can read and that a kill leaves behind.
    Neither reports a full disk as an `OSError`. Tests compare these bytes with the library's.
    """
    order = list(DTYPE_NAMES)
    entries: dict[str, object] = {"__metadata__": metadata}
    pieces = []
    offset = 0
    for name in sorted(tensors, key=lambda name: (order.index(tensors[name].dtype), name)):
        tensor = tensors[name]
        span = [offset, offset + tensor.nbytes]
        entries[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        pieces.append(tensor.numpy().ravel().data)
        offset += tensor.nbytes
    header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % ALIGNMENT)
    return [memoryview(len(header).to_bytes(8, "little") + header), *pieces]


def with_checksums(tensors: Tensors, metadata: dict[str, str]) -> dict[str, str]:
    """Return `metadata` with a checksum of the tensors' bytes, and another of everything else in the file."""
    metadata = metadata | {TENSORS_CRC: _tensors_crc(tensors, metadata)}
    return metadata | {HEADER_CRC: _header_crc(tensors, metadata)}


def read_tensors(path: Path) -> tuple[Tensors, Description | None, dict[str, str]]:
    """Return a safetensors file's tensors, its description if it is ours, and all of its metadata."""
    try:
        # By descriptor, since the library refuses a path that is not UTF-8.
        with path.open("rb") as opened, safetensors.safe_open(f"/proc/self/fd/{opened.fileno()}", "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        described = upgrade(json.loads(metadata[DESCRIPTION_KEY]), path) if DESCRIPTION_KEY in metadata else None
        if not _matches_checksums(tensors, metadata):
            raise DamagedCheckpointError(f"{path} is damaged: its checksum is wrong.")
        record = {"trained_on": metadata.get(TRAINED_ON_KEY, ""), "inputs": metadata.get(INPUTS_KEY, "")}
        return tensors, Description.model_validate(described | record) if described else None, metadata
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(
            f"{path} is damaged, or is not a safetensors file ({first_line(error)})."
        ) from None


def read_checkpoint(path: Path) -> Checkpoint:
    tensors, description, metadata = read_tensors(path)
    if description is None or not metadata.keys() >= {"position", TENSORS_CRC}:
        raise DamagedCheckpointError(f"{path} is not a checkpoint. Those are in a run's checkpoints/ folder.")
    position = Position.model_validate_json(metadata["position"])
    position.rows = [measures_for(description.multi_label).row(*row) for row in position.rows]  # stored as lists
    return Checkpoint(description, position, tensors)


def read_run_weights(folder: RunFolder) -> tuple[Tensors, Description | None]:
    """Return a run's final weights, or those of its newest checkpoint if it is not finished."""
    if folder.weights_path.exists():
        try:
            return read_final_weights(folder)
        except DamagedCheckpointError as error:
            remake = ", or repeat the run's train command, which makes it again from the last checkpoint"
            raise UserError(f"{error} Restore it{remake * folder.checkpoints_path.exists()}.") from None
    checkpoint = newest_checkpoint(folder)
    if checkpoint is None:
        raise UserError(f"{folder.name} has no weights or checkpoint. Give a run that has finished an epoch.")
    require_trained_average(checkpoint.tensors, checkpoint.position, folder.name)
    log.info("%s is not finished. Using its checkpoint after %d epochs.", folder.name, checkpoint.position.epoch)
    return validated_weights(checkpoint.tensors), checkpoint.description


def read_final_weights(folder: RunFolder) -> tuple[Tensors, Description | None]:
    tensors, description, metadata = read_tensors(folder.weights_path)
    if description and TENSORS_CRC not in metadata and (paths := folder.checkpoints()):
        # It has no checksum. The last checkpoint has one, and the same weights.
        with suppress(DamagedCheckpointError):
            saved = validated_weights(read_checkpoint(paths[-1]).tensors)
            if _tensors_crc(saved, {}) != _tensors_crc(tensors, {}):
                log.warning(
                    "%s differs from the run's last checkpoint, so it may be damaged. Unless you or a callback "
                    "changed it, use %s instead.",
                    folder.weights_path,
                    paths[-1],
                )
    return tensors, description


def require_trained_average(tensors: Tensors, position: Position, name: str) -> None:
    """A schedule-free run publishes its average at each epoch's end, and holds the initial weights until the first."""
    if not position.epoch and "optimizer.averaged_steps" in tensors:
        raise UserError(
            f"{name} is from within the first epoch of a schedule-free run, which has no weights to use until that "
            "epoch ends. Let the run go on, and give a later checkpoint."
        )


def validated_weights(tensors: Tensors) -> Tensors:
    """Return the network's weights from a checkpoint's tensors. Their average, if any, is what the run validated."""
    return {
        name.removeprefix(part): each
        for part in ("model.", "ema.")
        for name, each in tensors.items()
        if name.startswith(part)
    }


def newest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    paths = folder.checkpoints()
    for path in reversed(paths):
        try:
            return read_checkpoint(path)
        except DamagedCheckpointError as error:
            if path is paths[0]:
                raise UserError(
                    f"{error} No earlier one is whole. Restore it, or delete {path.parent} to start over."
                ) from None
            log.warning("%s Falling back to the checkpoint before it.", error)
    return None


def state_as_tensor(state: Any) -> torch.Tensor:
    """Return the bytes of `torch.save` as a tensor, since a checkpoint holds only tensors."""
    torch.save(state, file := io.BytesIO())
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def state_from_tensor(saved: torch.Tensor, device: torch.device) -> Any:
    """Tensors that were on a GPU go to `device`. Loading runs no code from the file."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device.type == "cpu" else storage.cuda(device.index)

    return torch.load(io.BytesIO(saved.cpu().numpy().tobytes()), place, weights_only=True)


def _matches_checksums(tensors: Tensors, metadata: dict[str, str]) -> bool:
    """Files of earlier versions lack one or both, and in another program's file "crc" may mean anything."""
    if HEADER_CRC in metadata and metadata[HEADER_CRC] != _header_crc(tensors, metadata):
        return False
    has_crc = TENSORS_CRC in metadata and (HEADER_CRC in metadata or DESCRIPTION_KEY in metadata)
    return not has_crc or metadata[TENSORS_CRC] == _tensors_crc(tensors, metadata)


def _tensors_crc(tensors: Tensors, metadata: dict[str, str]) -> str:
    crc = zlib.crc32(metadata.get("position", "").encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].numpy().ravel().data, zlib.crc32(name.encode(), crc))
    return f"{crc:08x}"


def _header_crc(tensors: Tensors, metadata: dict[str, str]) -> str:
    layout = {name: [DTYPE_NAMES.get(tensor.dtype), list(tensor.shape)] for name, tensor in tensors.items()}
    return checksum_of([{key: value for key, value in metadata.items() if key != HEADER_CRC}, layout])
