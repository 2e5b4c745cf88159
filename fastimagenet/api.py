"""`fastimagenet.train`: it opens a run's context, and hands that to the trainer with the callbacks."""

import logging
import numbers
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastimagenet.data.loader.kernel_cache import start_compiling
from fastimagenet.diagnostics.on_track import OnTrack
from fastimagenet.diagnostics.profiling import Profiler
from fastimagenet.diagnostics.progress import ProgressBar, TimeLeft
from fastimagenet.diagnostics.run_warnings import ImbalanceWarning, SlownessWarning
from fastimagenet.distributed.ranks import is_first_rank
from fastimagenet.errors import UserError
from fastimagenet.options import Options
from fastimagenet.recipe import Recipe, override_warnings
from fastimagenet.runs.locate import recipe_of_run
from fastimagenet.runs.metrics import AnyRow, MultiLabelRow, best_row
from fastimagenet.trackers import trackers_for
from fastimagenet.training.callbacks import Callback, CallbackList, EarlyStopping, check_callbacks
from fastimagenet.training.context import OpenRun
from fastimagenet.training.objective import Augment, Objective
from fastimagenet.training.trainer import Trainer
from fastimagenet.user_code import supplying
from fastimagenet.utils.console import Progress, show_messages

log = logging.getLogger(__name__)

_running = threading.RLock()


@dataclass(frozen=True)
class Result:
    """What `train` returns. Accuracies are in percent.

    Attributes:
        out: The run folder.
        top1, top5: The last validation's accuracies, which are those of `model.safetensors`.
        hours: The run's time up to that validation.
        best_top1, best_epoch: The best validation, whose weights are in `best.safetensors`.
        history: The `epoch`, `hours`, `top1` and `top5` of each validation.
    """

    out: str
    top1: float
    top5: float
    hours: float
    best_top1: float
    best_epoch: int
    history: list[AnyRow]


@dataclass(frozen=True)
class MultiLabelResult:
    """What `train` returns for a multi-label store. Scores are in percent.

    Attributes:
        out: The run folder.
        mean_ap, f1: The last validation's mean average precision and micro-averaged F1, which are those of
            `model.safetensors`.
        hours: The run's time up to that validation.
        best_mean_ap, best_epoch: The best validation, whose weights are in `best.safetensors`.
        history: The `epoch`, `hours`, `mean_ap` and `f1` of each validation.
    """

    out: str
    mean_ap: float
    f1: float
    hours: float
    best_mean_ap: float
    best_epoch: int
    history: list[AnyRow]


@Options.listed_in
def train(
    data: str | os.PathLike[str],
    recipe: str | Path | Recipe,
    out: str | Path,
    *,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    epochs: int | None = None,
    seed: int | None = None,
    network: nn.Module | Callable[..., nn.Module] | None = None,
    objective: Objective | None = None,
    optimizer: Callable[..., Any] | None = None,
    augment: Augment | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Result | MultiLabelResult:
    """Train a classifier on the store `data`, and keep the run in the folder `out`. The same call resumes it.

    It runs in this process, alone or as one of torchrun's ranks. Bad input raises `UserError`. Ctrl-C or SIGTERM saves
    a checkpoint and raises `StoppedError`.

    Args:
        recipe: The name of a built-in recipe, the path of a TOML file, or a `Recipe`.
        overrides: Recipe keys to change, such as `{"arch": "resnet18", "phase.2.lr": 0.5}`.
        epochs: Stretch or shrink the recipe to this many epochs.
        seed: Decides the initial weights, the order of the images, their crops, and dropout. By default it is 0, or
            that of the checkpoint `continue_from`.
        network: A network, or a function that builds one for `num_classes`, in place of the recipe's `arch`.
        objective: `objective(network, batch)` returns the loss, or a dict of "loss" and terms for metrics.jsonl.
        optimizer: `optimizer(parameter_groups, lr=...)` returns a torch optimizer. A class such as `Adam` will do.
        augment: `augment(images, labels)` changes a batch on the device, and returns images or (images, targets).
        callbacks: `Callback` objects, which are told of the run's progress.
        options: The rest are the options of the command `fastimagenet train`, with underscores for their hyphens.
    """
    show_messages(is_first_rank(), unless_configured=True)
    objects = {"arch": network, "objective": objective, "optimizer": optimizer, "augment": augment}
    if isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"Give the optimizer's class, {type(optimizer).__name__}, since the run builds it itself.")
    for key, code in objects.items():
        if code is not None and not callable(code):
            raise UserError(f"{code!r} cannot be called. To give a name, use overrides={{{key!r}: {code!r}}}.")
    if not isinstance(seed, numbers.Integral | None):
        raise UserError(f"seed cannot be {seed!r}. Make it a whole number.")
    given = {key: code for key, code in objects.items() if code is not None}
    with _sole_run(), supplying(given) as references, ExitStack() as held:
        chosen = recipe_of_run(out, recipe, overrides, epochs, references)
        for warning in override_warnings(recipe, overrides):
            log.warning("%s", warning)
        typed = isinstance(recipe, str | Path) and not isinstance(overrides, Mapping)
        words = [str(recipe), *(word for each in overrides for word in ("--set", each))] if typed else ["SCHEDULE"]
        checked = Options.checked(options)
        callbacks = check_callbacks(callbacks)
        start_compiling()
        trackers = trackers_for(checked)
        name = os.fspath(out)
        context = OpenRun(os.fspath(data), chosen, checked, name, None if seed is None else int(seed), words, held)
        if context.saved.finished:
            log.info("%s is already finished; nothing to do.", name)
            rows = context.saved.final_table
        else:
            rows = _fit(context, callbacks, trackers)
            folder = context.checkpointer.folder
            name = folder.name if folder and folder.moved else name
            log.info("Finished. The weights are in %s/model.safetensors.", name)
    assert rows
    last = rows[-1]
    best = context.saved.info.best_of(rows) or best_row(rows)
    assert best
    _, hours, main, second = last
    result = MultiLabelResult if isinstance(last, MultiLabelRow) else Result
    return result(name, main or 0.0, second or 0.0, hours, best.main or 0.0, best.epoch, rows)


@contextmanager
def _sole_run() -> Iterator[None]:
    """A run owns the process's random generators, and hands torch's back as it found it."""
    if not _running.acquire(blocking=False):
        raise UserError(
            "Another thread is training in this process, and two would draw from the same random generators, so that "
            "neither followed its seed. Train one after the other, or give each a process, as `sweep` does."
        )
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        _running.release()


def _fit(context: OpenRun, callbacks: Sequence[Callback], trackers: Sequence[Callback]) -> list[AnyRow]:
    """Operations are callbacks like the user's. Return the table."""
    with Progress(visible=context.world.is_main) as progress:
        context.prepare(progress.show)
        first = [
            TimeLeft(context),
            SlownessWarning(context),
            ImbalanceWarning(context),
            OnTrack(context),
            EarlyStopping(),
        ]
        last = [*trackers, ProgressBar(progress), *([Profiler()] if context.options.profile else [])]
        every = CallbackList(context.run, context.step, context.checkpointer.folder, first, callbacks, last)
        Trainer(context, every).fit()
    return context.world.from_rank(0, context.run.history)  # each rank has its own clock
