"""What run.json records of each start: the command, the versions and the hardware."""

import datetime
import os
import platform
import shlex
import sys
import uuid
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.cuda.nccl

from fastimagenet import __version__
from fastimagenet.data.loader.renderer import Renderer
from fastimagenet.distributed.world import World
from fastimagenet.options import Options
from fastimagenet.utils.limits import available_cpus


def describe_start(
    world: World, options: Options, dtype: torch.dtype, renderer: Renderer, path: dict[str, Any]
) -> dict[str, Any]:
    return {
        "id": uuid.uuid4().hex[:16],
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": shlex.join([_program(), *sys.argv[1:]]),
        "versions": library_versions(world.device),
        "hardware": {
            "host": platform.node(),
            "device": describe_device(world.device),
            "processes": world.size,
            "cpus": available_cpus(),
            "threads": torch.get_num_threads(),
        },
        "settings": {
            "dtype": str(dtype).removeprefix("torch."),
            "loader": options.loader,
            "workers": renderer.workers,
            "compile": options.compile,
            "cuda_graphs": path["captured"],
        },
        "step": path,
    }


def this_process() -> str:
    return f"{os.getpid()} {psutil.Process().create_time():.2f}"


def dtype_of_last_start(starts: Sequence[Mapping[str, Any]]) -> torch.dtype | None:
    name = starts[-1].get("settings", {}).get("dtype") if starts else None
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}.get(name or "")


def _program() -> str:
    return "fastimagenet" if Path(sys.argv[0]).name in ("fastimagenet", "__main__.py") else sys.argv[0]


def describe_device(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"


def library_versions(device: torch.device) -> dict[str, Any]:
    versions: dict[str, Any] = {"fastimagenet": __version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("torch", "torchvision", "numpy", "numba", "pillow")}
    if device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version(), "nccl": nccl}
    return versions
