"""Callbacks: code that is told of a run's progress, and what it can see of the run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastimagenet.inference.validation import Score
from fastimagenet.recipe import Recipe
from fastimagenet.runs.metrics import Row

# One line of metrics.jsonl.
Metrics = dict[str, Any]


@dataclass
class Run:
    """A run in progress, as callbacks see it."""

    id: str  # the same on every rank and after every resume
    out: str  # the run folder, as the user gave it
    folder: Path | None  # the local run folder, on the ranks that write it
    recipe: Recipe
    seed: int
    classes: list[str]
    network: nn.Module  # in the recipe's precision, and without DDP's wrapper
    device: torch.device
    rank: int
    world_size: int
    epoch: int  # the current one, counted from 0
    step: int  # how many steps the whole run has taken
    total_steps: int
    history: list[Row]  # the epoch, hours, top1 and top5 of each validation so far
    best: Row | None  # the validation whose weights are in best.safetensors
    stopping: bool = False

    @property
    def is_main(self) -> bool:
        """Whether this is the first rank, which should be the only one to print or upload."""
        return self.rank == 0

    def stop(self) -> None:
        """Finish the run early: after this epoch if it is validated, or else after the next one that is."""
        self.stopping = True


class Callback:
    """Subclass this and override the methods that you need. Each is called on every rank.

    A callback may change the network's weights in place, in `on_start`, `on_epoch_start` and `on_step`.
    """

    def on_start(self, run: Run) -> None:
        """Called before the first step, and again at each resume, after `load_state_dict`."""

    def on_epoch_start(self, run: Run) -> None:
        """Called before an epoch's first step. A run that resumes within the epoch does not call it again."""

    def on_step(self, run: Run) -> None:
        """Called after each step has been queued. Reading a tensor's value here makes the host wait for the GPU."""

    def on_log(self, run: Run, metrics: Metrics) -> None:
        """Called every `log_every` steps. Numbers that you add to `metrics` are logged too."""

    def on_validation(self, run: Run, score: Score) -> None:
        """Called after each validation."""

    def on_epoch(self, run: Run, metrics: Metrics) -> None:
        """Called at the end of each epoch, before its checkpoint. Numbers that you add to `metrics` are logged too."""

    def on_end(self, run: Run) -> None:
        """Called when the run has finished and its weights are saved."""

    def on_error(self, run: Run, error: BaseException) -> None:
        """Called in place of `on_end` when the run fails or is interrupted."""

    def state_dict(self) -> dict[str, Any]:
        """Return numbers, text and tensors, in lists and dicts. Each checkpoint keeps those of rank 0."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned on rank 0, when the run resumes."""
