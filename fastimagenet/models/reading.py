"""Reading weights as users name them: a run folder, a file of ours or of another program's, or FILE#key."""

import json
import logging
import warnings
import zipfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch._weights_only_unpickler import get_globals_in_pkl

from fastimagenet.errors import UserError, root_cause
from fastimagenet.models import from_transformers
from fastimagenet.models.foreign import Tensors, Wanted, state_dicts_in, weights_for
from fastimagenet.models.settings import Settings, settings_beside, settings_within
from fastimagenet.models.weight_files import Description, read_run_weights, read_tensors, validated_weights
from fastimagenet.runs.locate import local_copy, split_key
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.storage import location_of
from fastimagenet.utils.files import user_path

log = logging.getLogger(__name__)


_ZIP = b"PK\x03\x04"
_PICKLE = b"\x80"
_FOLDER_BIT = 0x10
_RESAVE = "Load it where you trust it, and save it again with torch.save(model.state_dict(), FILE)."
# What is taken for weights and is none: where its mark lies, the mark, and what to say.
_MISTAKEN = (
    (0, b"version https://git-lfs", "is a Git LFS pointer, and holds no weights. Fetch them with `git lfs pull`."),
    (0, b"<!doctype html", "is a web page. Download the weights again, from the link to the file itself."),
    (257, b"ustar", f"is a tar archive. Unpack it, unless it has the format of torch 0.1. If so: {_RESAVE}"),
)


def is_torch_file(path: Path) -> bool:
    """Tell by the content, since .pth, .pt, .bin, .ckpt and .pth.tar are all in use."""
    with path.open("rb") as file:
        start = file.read(512).lower()
    if start[8:9] == b"{":  # safetensors, whose first eight bytes are a length and can look like anything
        return False
    for offset, mark, problem in _MISTAKEN:
        if start.startswith(mark, offset):
            raise UserError(f"{path} {problem}")
    return start.startswith((_ZIP.lower(), _PICKLE))


def read_torch_file(path: Path, name: str) -> object:
    """Return what was saved. Each object of a class that torch does not trust becomes a dict of its attributes."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        is_zip = file.read(len(_ZIP)) == _ZIP
        try:
            named = _globals_in_zip(file, name) if is_zip else _globals_in_old_format(file)
            file.seek(0)
            with torch.serialization.safe_globals([(_Inert, each) for each in named]):
                return torch.load(file, "cpu", weights_only=True, mmap=False)
        except UserError:
            raise
        except Exception as error:  # a wrong byte in a pickle can raise anything
            raise UserError(
                f"{name} is damaged, or cannot be read without running its code ({root_cause(error)}). "
                f"Copy it again, if it is damaged. Otherwise: {_RESAVE}"
            ) from None


class _Inert:
    """Stands in for every class and function that torch would refuse, and calls none of them."""

    def __new__(cls, *_: object) -> Any:
        # Of the types that torch's unpickler will fill, only Counter takes both items and a state of any shape.
        stand_in: Any = Counter()
        stand_in.__setstate__ = partial(_keep_attributes, stand_in)
        return stand_in


def _keep_attributes(stand_in: dict[str, object], state: object) -> None:
    if isinstance(state, dict):
        dict.update(stand_in, state)


def _globals_in_zip(file: IO[bytes], name: str) -> set[str]:
    try:
        archive = zipfile.ZipFile(file)
        members = archive.infolist()
        has_crcs = any(member.CRC for member in members)  # `set_crc32_options` can turn them off
        # torch checks no CRC, and leaves a tensor unread if its entry is marked as a folder.
        unread = any(member.file_size and member.external_attr & _FOLDER_BIT for member in members)
        damaged = unread or bool(has_crcs and archive.testzip())
    except Exception:  # zipfile raises many types
        damaged = True
    if damaged:
        raise UserError(f"{name} is damaged: it is cut short, or a checksum is wrong. Copy or download it again.")
    inside = {member.filename.partition("/")[2] for member in members}
    if "constants.pkl" in inside:
        raise UserError(f"{name} is TorchScript, which holds code. {_RESAVE}")
    if "data.pkl" not in inside:
        raise UserError(f"{name} is a zip archive, and not one of torch.save's. Unpack it, and give the weights in it.")
    file.seek(0)
    return set(torch.serialization.get_unsafe_globals_in_checkpoint(file))


def _globals_in_old_format(file: IO[bytes]) -> set[str]:
    """Before torch 1.6, a file began with four pickles: a magic number, a version, a note and the content."""
    file.seek(0)
    return {each for _ in range(4) for each in get_globals_in_pkl(file)}


@dataclass(frozen=True)
class Weights:
    file: str
    key: str | None
    state_dicts: list[Tensors]
    description: Description | None = None  # where they are ours
    within: Settings = field(default_factory=Settings)
    beside: Settings | None = None

    def tensors_for(self, wanted: Wanted) -> Tensors:
        return weights_for(wanted, self.state_dicts, self.file, self.key)

    def settings_for(self, arch: str) -> Settings:
        if self.description:
            return Settings.of(self.description, self.file)
        if not self.within.is_for(arch):
            log.warning("%s says that it is for %s, and is loaded into %s.", self.file, self.within.arch, arch)
        if self.beside is None:
            return self.within.as_published(arch, self.file)
        if not self.beside.is_for(arch):
            log.warning("Ignoring %s, which is for %s and not for %s.", self.beside.origin, self.beside.arch, arch)
            return self.within.as_published(arch, self.file)
        if self.within.mean and (self.within.mean, self.within.std) != (self.beside.mean, self.beside.std):
            log.warning("%s records another mean or std than %s, which is preferred.", self.file, self.beside.origin)
        return self.within.model_copy(update={key: value for key, value in self.beside if value})


def transformers_folder(weights: str | Path) -> str | None:
    """Return `hf:NAME` or `hf:FOLDER` if transformers is to load `weights`."""
    if str(weights).startswith(from_transformers.PREFIX):
        return str(weights)
    path = user_path(weights)
    is_its_choice = path.name == "model.safetensors" or (
        path.name == "pytorch_model.bin" and not any(path.parent.glob("model*.safetensors"))
    )
    folder = path.parent if is_its_choice else path
    with suppress(OSError, ValueError, TypeError):  # reading the weights says what is wrong
        if path.exists() and "model_type" in json.loads((folder / "config.json").read_bytes()):
            return f"{from_transformers.PREFIX}{folder}"
    return None


def read_weights(weights: str | Path) -> Weights:
    file, key = split_key(str(weights))
    with local_copy(file) as path:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give a run folder, a weights file, timm:NAME or hf:NAME.")
        content: object
        if is_folder := path.is_dir():
            content, description = read_run_weights(RunFolder(path))
        elif is_torch_file(path):
            content = read_torch_file(path, file)
            description = None
        else:
            tensors, description, metadata = read_tensors(path)
            content = validated_weights(tensors) if description and "position" in metadata and not key else tensors
    if not (state_dicts := state_dicts_in(content)):
        raise UserError(f"{file} holds no weights. Save them with torch.save(model.state_dict(), FILE).")
    if description:
        return Weights(file, key, state_dicts, description)
    folder = location_of(file if is_folder else file[: file.rfind("/") + 1])
    return Weights(file, key, state_dicts, None, settings_within(content, file), settings_beside(folder))


def fitting(offered: Tensors, expected: Tensors) -> Tensors:
    """Return the `offered` tensors that have the name, shape and kind of number of an `expected` one."""

    def form(tensor: torch.Tensor) -> object:
        return tensor.shape, tensor.is_floating_point(), tensor.is_complex(), tensor.is_quantized

    return {name: offered[name] for name in expected if name in offered and form(offered[name]) == form(expected[name])}


def misfits_of(offered: Tensors, expected: Tensors) -> list[str]:
    fit = fitting(offered, expected)
    # Older files have no count of batches, which no output depends on.
    return [name for name in expected | offered if name not in fit and not name.endswith("num_batches_tracked")]
