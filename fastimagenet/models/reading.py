"""Reading weights as users name them: a run folder, a file of ours or of another program's, or FILE#key."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fastimagenet.errors import UserError
from fastimagenet.files import user_path
from fastimagenet.models import from_transformers
from fastimagenet.models.foreign import Tensors, Wanted, state_dicts_in, weights_for
from fastimagenet.models.settings import Settings, settings_beside, settings_within
from fastimagenet.models.torch_file import is_torch_file, read_torch_file
from fastimagenet.models.weight_files import Description, read_run_weights, read_tensors, validated_weights
from fastimagenet.runs.locate import local_copy, split_key
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.storage import location_of

log = logging.getLogger(__name__)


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
            content, description = read_torch_file(path, file), None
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
