"""Opening a run: checking the device, joining the other ranks, and finding where the run stands."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastimagenet import user_code
from fastimagenet.distributed.gpus import claim_device
from fastimagenet.distributed.world import World, join_world
from fastimagenet.errors import UserError
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.models.same_appearance import require_same_appearance
from fastimagenet.models.weight_files import Description
from fastimagenet.runs.locate import absolute
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.schedule import Recipe
from fastimagenet.store.reader import Store
from fastimagenet.store.subset import subset, whole_of
from fastimagenet.training.code_record import recording_code
from fastimagenet.training.cpu_tuning import dtype_on_cpu, keeping_freed_memory
from fastimagenet.training.data import store_for
from fastimagenet.training.distillation import Distillation
from fastimagenet.training.objective import Objective, RecipeLoss, class_weights_for
from fastimagenet.training.options import Options
from fastimagenet.training.provenance import read_origins, record_inputs, require_same_inputs
from fastimagenet.training.resume import Request, Start, agree_on_start
from fastimagenet.training.run_writer import RunWriter, appoint_run_writer
from fastimagenet.training.shards import shards_per_process, warn_unless_divided
from fastimagenet.training.step import graphs
from fastimagenet.training.step.precision import dtype_for
from fastimagenet.training.step.step import Step
from fastimagenet.training.stopping import Watchdog

CPU_LOG_STEPS = 10
# Rarely enough that waiting for the device costs nothing, and often enough to stop within seconds.
GPU_LOG_PASSES = 50
LOSS_LIBRARIES = ("torch.nn", "timm.loss")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunRequest:
    data: str | Path
    recipe: Recipe
    out: str | Path
    seed: int | None
    options: Options
    schedule_arguments: Sequence[str]  # as typed, for advice


@dataclass(frozen=True)
class RunSetup:
    recipe: Recipe
    options: Options
    store: Store
    out: str | Path
    world: World
    run_writer: RunWriter | None  # on the ranks that write the run folder
    start: Start
    record: dict[str, Any]  # of the inputs, for the `Description` of each weights file
    torch_seed: int  # as the program had left it
    watchdog: Watchdog
    started: float  # by time.monotonic()

    @property
    def folder(self) -> RunFolder | None:
        return self.run_writer.folder if self.run_writer else None

    def log_and_poll_steps(self) -> tuple[int, int]:
        """Return the steps between metrics, and between asking all ranks whether to save or stop."""
        if self.world.device.type == "cpu":
            return self.options.log_every or CPU_LOG_STEPS, 1
        steps = max(GPU_LOG_PASSES // shards_per_process(self.recipe.ranks, self.world.size), 1)
        return self.options.log_every or steps, min(self.options.log_every or steps, steps)


@contextmanager
def open_run(request: RunRequest) -> Iterator[RunSetup]:
    """Within this, the ranks are joined and no other job can write the run folder."""
    options, out = request.options, request.out
    started = options.started or time.monotonic()
    with ExitStack() as held:
        # It waits longer than the collectives, whose own error says more.
        watchdog = held.enter_context(Watchdog(1.5 * options.timeout, options.exit_when_stuck))
        options = settle_device(options)  # before the minutes that staging may take
        store = store_for(request.data, request.recipe, out)
        world = held.enter_context(join_world(options.device, options.timeout))
        held.enter_context(keeping_freed_memory(world.device))
        recipe = fit_to_world(request.recipe, world, options.rescale)
        run_writer = appoint_run_writer(out, world, held)
        borrowed = str(options.continue_from) if options.continue_from else None
        start = agree_on_start(
            run_writer, Request(store, recipe, request.schedule_arguments, request.seed, borrowed), world
        )
        # Only the run's writers have compared their store with it, and a machine may have a store of its own.
        start.info.require_same("--out", recipe, start.info.seed, store.fingerprint)
        if recipe.holdout and start.info.holdout_by != store.manifest.reading.split_by:
            store = subset(whole_of(store), store.classes, recipe.fraction, recipe.holdout, start.info.holdout_by)
        torch_seed = world.from_rank(0, torch.initial_seed())
        recording = recording_code(recipe, len(store.classes), absolute(str(out)), start.has_work, world)
        code, in_code = held.enter_context(recording)
        origins = read_origins(start, recipe, world) | world.from_rank(0, in_code)
        world.from_each(lambda: require_same_inputs(start, code, origins) if world.leads else None)
        store, record = (store, {}) if start.finished else record_inputs(start, recipe, store, code, origins)
        yield RunSetup(recipe, options, store, out, world, run_writer, start, record, torch_seed, watchdog, started)


def settle_device(options: Options) -> Options:
    """Check that this rank's device works, and fill in the options whose defaults depend on it."""
    return options.settled(graphs.GraphPool.works_on(claim_device(options.device)))


def fit_to_world(recipe: Recipe, world: World, rescale: bool) -> Recipe:
    for warning in recipe.warnings():
        log.warning("%s", warning)
    if rescale and world.size != recipe.ranks:
        log.info("Rescaling from %d ranks to %d: every rate x %g.", recipe.ranks, world.size, world.size / recipe.ranks)
        return recipe.rescaled(world.size)
    warn_unless_divided(recipe.ranks, world.size)
    if recipe.ranks > world.size and not recipe.ranks % world.size:
        log.info(
            "The recipe is for %d processes (its key ranks), so each process here adds up %d batches a step.",
            recipe.ranks,
            recipe.ranks // world.size,
        )
    return recipe


def objective_for(
    recipe: Recipe, store: Store, student: Preprocessing, world: World, resumed: Description | None = None
) -> Objective:
    """Return the user's objective, distillation, or the recipe's plain loss."""
    if recipe.objective:
        if recipe.objective.startswith(LOSS_LIBRARIES):
            raise UserError(
                f"{recipe.objective} is a loss of (outputs, targets), and an objective takes (network, batch). Wrap "
                "it: def objective(network, batch): return loss(network(batch.images).float(), batch.targets)"
            )
        return user_code.load_callable("objective", recipe.objective, "network", "batch")
    weights = class_weights_for(recipe, store.labels("train"), len(store.classes))
    label_loss = RecipeLoss(recipe, None if weights is None else weights.to(world.device))
    if not recipe.teacher:
        return label_loss
    distillation = Distillation(recipe, label_loss, store.classes, student, resumed)
    require_same_appearance(distillation.description, store, "train")
    return distillation


def build_step(
    network: nn.Module,
    recipe: Recipe,
    classes: int,
    world: World,
    options: Options,
    seed: int,
    objective: Objective | None = None,
    earlier_dtype: torch.dtype | None = None,
    no_decay: Sequence[str] = (),
) -> Step:
    dtype = dtype_for(recipe.precision, world.device)
    if world.device.type == "cpu" and dtype != torch.float32 and not options.half_on_cpu:
        dtype = dtype_on_cpu(network, recipe, world, earlier_dtype)
    return Step(network, recipe, world, dtype, seed, classes=classes, objective=objective, no_decay=no_decay)
