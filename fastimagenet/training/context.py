"""All that a run needs, built once."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import torch
from rich.filesize import decimal
from torch import nn

from fastimagenet import user_code
from fastimagenet.data.loader.kernel_cache import finish_compiling
from fastimagenet.data.loader.prefetch import Prefetcher, make_renderer
from fastimagenet.data.loader.renderer import Renderer, Stage
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset, whole_of
from fastimagenet.distributed.gpus import claim_device
from fastimagenet.distributed.world import World, join_world
from fastimagenet.errors import StoppedError, UserError
from fastimagenet.models.for_run import model_for_run
from fastimagenet.models.matching import require_same_appearance
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.models.weight_files import Description
from fastimagenet.options import Options
from fastimagenet.recipe import Epoch, Recipe, plan_epochs
from fastimagenet.runs.locate import absolute
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.callbacks import Run
from fastimagenet.training.checkpoint import CheckpointWriter, RunWriter, appoint_run_writer
from fastimagenet.training.code_record import recording_code
from fastimagenet.training.cpu_tuning import dtype_on_cpu, keeping_freed_memory
from fastimagenet.training.data import RunData, refuse_long_images, shards_per_process, store_for, warn_unless_divided
from fastimagenet.training.distillation import Distillation
from fastimagenet.training.environment import describe_start, dtype_of_last_start, this_process
from fastimagenet.training.objective import Objective, RecipeLoss, class_weights_for
from fastimagenet.training.optimizers.master_weights import dtype_for
from fastimagenet.training.preflight import Preflight
from fastimagenet.training.provenance import read_origins, record_inputs, remember_shared_layers, require_same_inputs
from fastimagenet.training.resume import Request, Start, agree_on_start
from fastimagenet.training.step import graphs
from fastimagenet.training.step.fast_path import PathChoice, TrialMark
from fastimagenet.training.step.step import Step
from fastimagenet.training.stopping import Watchdog
from fastimagenet.training.timing import PassTimer

log = logging.getLogger(__name__)


CPU_LOG_STEPS = 10
# Rarely enough that waiting for the device costs nothing, and often enough to stop within seconds.
GPU_LOG_PASSES = 50
LOSS_LIBRARIES = ("torch.nn", "timm.loss")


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
    options = request.options
    out = request.out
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
        world.from_each(lambda: require_same_inputs(start, code, origins) if world.is_main else None)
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


def stages_of(epochs: Sequence[Epoch], data: RunData) -> list[Stage]:
    def sources(epoch: Epoch) -> list[StoredImages]:
        return [data.training[epoch.phase].images, data.validation[epoch.phase].images]

    groups = [list(group) for _, group in groupby(epochs, lambda epoch: [each.size for each in sources(epoch)])]
    return [
        Stage(
            sources(group[0])[: 1 + any(epoch.validates for epoch in group)],
            sorted({epoch.phase_number for epoch in group}),
        )
        for group in groups
    ]


def announce_paths(renderer: Renderer, stages: Sequence[Stage]) -> list[dict[str, Any]]:
    """Say which path each stage takes, and return the same for run.json."""
    record = []
    lines = []
    for number, (sources, phases) in enumerate(stages):
        paths = {images: renderer.path_of(images, number) for images in sources}
        record.append({"phases": phases} | {images.split: path for images, path in paths.items()})
        title = f"phase {phases[0]}" if len(phases) == 1 else f"phases {phases[0]} to {phases[-1]}"
        lines.append(f"Loader for {title}: {', '.join(_described(*each) for each in paths.items())}.")
    all_on_cpu = {each.get(split, "cpu") for each in record for split in ("train", "val")} == {"cpu"}
    for line in ["Loader for every phase: cpu."] if all_on_cpu else lines:
        log.info("%s", line)
    return record


def _described(images: StoredImages, path: str) -> str:
    held = f", {decimal(images.column.nbytes)}" if path == "resident" else ""
    return f"{path} for {images} ({images.column.encoding}{held})"


class Parts:
    """The network and its step, the batches, and the checkpoint writer. Closing it stops their threads."""

    def __init__(self, setup: RunSetup) -> None:
        self.setup = setup
        recipe = setup.recipe
        store = setup.store
        world = setup.world
        start = setup.start
        self.epochs = plan_epochs(recipe, store.split("train").images)
        self.remaining = self.epochs[start.position.epoch :]
        resumed = start.checkpoint.description if start.checkpoint else None
        self.model = model = model_for_run(recipe, store.classes, start.info.seed, world, resumed)
        self.data = RunData(store, start.info.sources, recipe, start.info.seed, world, model.preprocessing)
        if not (resumed or recipe.resize_mode) and model.preprocessing.resize_mode == "crop":
            refuse_long_images(self.data.sources[0], recipe)
        objective = objective_for(recipe, store, model.preprocessing, world, resumed)
        self.teacher_size = objective.teacher_size if isinstance(objective, Distillation) else None
        earlier = dtype_of_last_start(start.info.starts)
        self.step = build_step(
            model.network,
            recipe,
            len(store.classes),
            world,
            setup.options,
            start.info.seed,
            objective,
            earlier,
            model.no_decay,
        )
        log.info(
            "Training %s for %d epochs on %d %s processes.", recipe.arch, recipe.epochs, world.size, world.device.type
        )
        if start.checkpoint:
            self.step.load_state(start.checkpoint.tensors)
            log.info("Resuming at epoch %d, step %d.", start.position.epoch, start.position.step)
        self.timer = PassTimer(self.step)
        self.preflight = Preflight(self.step, self.remaining, self.data, setup.options.rescale)
        self._held = ExitStack()

    def __enter__(self) -> Self:
        options = self.setup.options
        self._held.callback(self.step.release_graphs)
        self.renderer = make_renderer(options.loader, self.setup.world.device, options.workers, self.data.sources)
        self.prefetcher = self._held.enter_context(
            Prefetcher(self.renderer, self.model.preprocessing.normalisation(self.step.dtype))
        )
        self.checkpoint_writer = self._held.enter_context(CheckpointWriter(self.setup.run_writer))
        self._built_at = time.monotonic()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._held.close()
        if failure in (None, StoppedError):  # or the device may be unusable
            remember_shared_layers(self.step.network, self.setup.recipe, str(self.setup.out), self.setup.record)

    def prepare(self, show_status: Callable[[str], None]) -> None:
        """Try every shape, choose the paths of the step and the loader, and record this start in run.json."""
        setup = self.setup
        info = self.setup.start.info
        mark = TrialMark(str(setup.out), setup.world)
        self._path = PathChoice(self.step, self.preflight, setup.options, mark, setup.watchdog, show_status)
        with self.step.buffers_kept():
            with self._path.preparing():
                self.preflight.run(show_status)
            self._path.make()
            self.checkpoint_writer.reserve(self.step.state())
            room = self.preflight.spare_bytes() if self.renderer.may_hold else None
        show_status("preparing the loader")
        setup.world.from_each(finish_compiling)
        stages = stages_of(self.remaining, self.data)
        if stages:
            self.prefetcher.prepare(stages, room, setup.world.first_error)
        loaders = announce_paths(self.renderer, stages)
        # Only now, so that a recipe that cannot run leaves the folder free for a mended one.
        start = describe_start(setup.world, setup.options, self.step.dtype, self.renderer, self._path.describe())
        info.starts.append(start | {"epoch": setup.start.position.epoch, "loaders": loaders})
        if not setup.start.has_work:
            info.starts[-1] |= {"process": this_process(), "torch_seed": setup.torch_seed}
        if setup.folder:
            setup.folder.write_info(info)
        self.run = self._describe_run()

    def seconds_to_start(self) -> dict[str, float]:
        """Return the time so far, under the names that metrics.jsonl has for its parts."""
        compiling = self._path.compiling.seconds
        trying = time.monotonic() - self._built_at - compiling
        return {"setup": self._built_at - self.setup.started, "compile": compiling, "rehearsal": trying}

    def _describe_run(self) -> Run:
        setup = self.setup
        position = self.setup.start.position
        world = self.setup.world
        return Run(
            id=world.from_rank(0, setup.start.info.run_id()),
            out=str(setup.out),
            folder=setup.folder.root if setup.folder else None,
            recipe=setup.recipe,
            seed=setup.start.info.seed,
            classes=setup.store.classes,
            network=self.step.network,
            device=world.device,
            rank=world.rank,
            world_size=world.size,
            epoch=min(position.epoch, len(self.epochs) - 1),
            step=sum(epoch.steps for epoch in self.epochs[: position.epoch]) + position.step,
            total_steps=sum(epoch.steps for epoch in self.epochs),
            history=list(position.rows),
            best=setup.start.info.best_of(position.rows),
            stopping=position.stopping,
        )
