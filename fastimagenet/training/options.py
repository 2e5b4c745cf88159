"""How to carry a run out. Unlike the recipe, these may change between one start of a run and the next."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

DeviceChoice = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class Options:
    device: DeviceChoice = "auto"
    workers: int | None = None  # loader threads a process
    half_on_cpu: bool = False
    rescale: bool = False
    log_every: int | None = None  # steps
    continue_from: Path | None = None
