"""A training run from start to finish: check, build, dry_run, loop, export."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from fastimagenet.diagnostics.forecast import Forecast
from fastimagenet.diagnostics.profiling import profiling
from fastimagenet.diagnostics.slowness import UsageMeter
from fastimagenet.diagnostics.step_times import measure_step_times
from fastimagenet.distributed.gpus import claim_device
from fastimagenet.distributed.world import World, join_world
from fastimagenet.loading.normalise import Normalisation
from fastimagenet.loading.prefetch import Prefetcher
from fastimagenet.loading.renderers.choice import make_renderer
from fastimagenet.models.for_run import model_for_run
from fastimagenet.models.weight_files import Description, write_tensors
from fastimagenet.progress import Progress
from fastimagenet.runs.locate import local_store
from fastimagenet.schedule import Phase, Recipe, load_recipe, override_warnings, plan_epochs
from fastimagenet.store.reader import Store
from fastimagenet.training.checkpoints import CheckpointWriter, snapshot
from fastimagenet.training.data import RunData
from fastimagenet.training.environment import describe_start
from fastimagenet.training.fast_path.choice import PathChoice
from fastimagenet.training.fast_path.restart import TrialMark
from fastimagenet.training.loop import Loop, Pace
from fastimagenet.training.monitor import Monitor
from fastimagenet.training.options import Options
from fastimagenet.training.preflight import Preflight
from fastimagenet.training.recorder import Recorder
from fastimagenet.training.resume import Request, Start, agree_on_start
from fastimagenet.training.run_writer import RunWriter, appoint_run_writer
from fastimagenet.training.shards import shards_per_process
from fastimagenet.training.step import graphs
from fastimagenet.training.step.precision import choose_dtype
from fastimagenet.training.step.step import Step
from fastimagenet.training.stopping import StopRequest, Watchdog

CPU_LOG_STEPS = 10
# Rarely enough that waiting for the device costs nothing, and often enough to stop within seconds.
GPU_LOG_PASSES = 50

log = logging.getLogger(__name__)


def train(
    data: str | Path,
    schedule: str | Path | Recipe,
    out: str | Path,
    *,
    overrides: Sequence[str] = (),
    epochs: int | None = None,
    seed: int = 0,
    options: Options | None = None,
    started: float | None = None,
) -> None:
    """Start or resume the run in `out`, alone or as one of torchrun's ranks.

    `overrides` and `epochs` apply to a `schedule` that is a name or a path. `started` is the `time.monotonic()`
    from which to count hours.
    """
    started, options = started or time.monotonic(), options or Options()
    if isinstance(schedule, Recipe):
        recipe, schedule_arguments = schedule, ["SCHEDULE"]
    else:
        recipe = load_recipe(schedule, overrides, epochs)
        for warning in override_warnings(schedule, overrides):
            log.warning("%s", warning)
        schedule_arguments = [str(schedule), *(word for override in overrides for word in ("--set", override))]
    with ExitStack() as held:
        # It waits longer than the collectives, whose own error says more.
        watchdog = held.enter_context(Watchdog(1.5 * options.timeout))
        options = settle_device(options)  # before the minutes that staging may take
        store = local_store(data, recipe, out)
        world = held.enter_context(join_world(options.device, options.timeout))
        recipe = fit_to_world(recipe, world, options.rescale)
        run_writer = appoint_run_writer(out, world, held)
        start = agree_on_start(
            run_writer, Request(store, recipe, schedule_arguments, seed, options.continue_from), world
        )
        if start.finished:
            log.info("%s is already finished; nothing to do.", out)
        else:
            _carry_out(start, recipe, store, run_writer, world, options, started, watchdog, TrialMark(str(out), world))
            log.info("Finished. The weights are in %s/model.safetensors.", out)


def _carry_out(
    start: Start,
    recipe: Recipe,
    store: Store,
    run_writer: RunWriter | None,
    world: World,
    options: Options,
    started: float,
    watchdog: Watchdog,
    mark: TrialMark,
) -> None:
    position, folder = start.position, run_writer.folder if run_writer else None
    # Only run writers have held their store against the run, and a machine may have a store of its own.
    start.info.require_same("--out", recipe, start.info.seed, store.fingerprint)
    epochs = plan_epochs(recipe, store.split("train").images)
    remaining = epochs[position.epoch :]
    data = RunData(store, start.info.sources, recipe, start.info.seed, world)
    resumed = start.checkpoint.description if start.checkpoint else None
    network, normalisation = model_for_run(recipe, store.classes, start.info.seed, world, resumed)
    step = build_step(network, recipe, len(store.classes), world, options, start.info.seed)
    log.info("Training %s for %d epochs on %d %s processes.", recipe.arch, len(epochs), world.size, world.device.type)
    if start.checkpoint:
        step.load_state(start.checkpoint.tensors)
        log.info("Resuming at epoch %d, step %d.", position.epoch, position.step)

    describe = partial(_describe, recipe, store, start, normalisation)
    renderer = make_renderer(options.loader, world.device, options.workers, data.sources)
    with ExitStack() as held:
        prefetcher = held.enter_context(Prefetcher(renderer, replace(normalisation, dtype=step.dtype)))
        writer = held.enter_context(CheckpointWriter(run_writer))
        progress = held.enter_context(Progress(visible=world.leads))
        built, preflight = time.monotonic(), Preflight(step, remaining, data, options.rescale)
        preflight.run(progress.show)
        path = PathChoice(step, preflight, options, progress.show)
        path.make(mark)
        forecast = Forecast(epochs, *measure_step_times(remaining, preflight, data, prefetcher, world))
        writer.reserve(step.state())
        prefetcher.follow(data.plans(remaining, position.step))
        # Only now: a recipe that cannot run leaves the folder free for a mended one.
        if folder:
            start.info.starts.append(describe_start(world, options, step.dtype, renderer, path.describe()))
            folder.write_info(start.info)
        outputs = {"prints": world.leads, "flip_averaged": recipe.flip_average, "tensorboard": options.tensorboard}
        monitor = Monitor(
            held.enter_context(Recorder(folder, **outputs)), progress, forecast, epochs, position, started
        )
        trace = folder.trace_path if folder and world.leads and options.profile else None
        after_step = held.enter_context(profiling(trace, sum(epoch.steps for epoch in remaining) - position.step))
        stop, usage = held.enter_context(StopRequest()), UsageMeter(world, renderer.workers)
        watchdog.beat()
        watchdog.fatal = True
        seconds = {"setup": built - started, "compile": path.compile_seconds}
        monitor.begin(position, start.metrics, **seconds, rehearsal=time.monotonic() - built - seconds["compile"])
        pace = _pace(recipe, world, options)
        loop = Loop(recipe, step, data, prefetcher, monitor, writer, describe, pace, stop, watchdog, usage, after_step)
        loop.run(remaining, position.step)
    step.release_graphs()
    if run_writer:
        last_validated = epochs[monitor.rows[-1].epoch].phase
        write_tensors(run_writer.folder.weights_path, snapshot(step.published_state()), describe(last_validated))
        run_writer.publish()


def _pace(recipe: Recipe, world: World, options: Options) -> Pace:
    if world.device.type == "cpu":
        return Pace(options.log_every or CPU_LOG_STEPS, 1, 60 * options.checkpoint_minutes)
    steps = max(GPU_LOG_PASSES // shards_per_process(recipe.ranks, world.size), 1)
    return Pace(options.log_every or steps, min(options.log_every or steps, steps), 60 * options.checkpoint_minutes)


def settle_device(options: Options) -> Options:
    """Check that this rank's device works, and fill in the options whose defaults depend on it."""
    return options.settled(graphs.GraphPool.works_on(claim_device(options.device)))


def fit_to_world(recipe: Recipe, world: World, rescale: bool) -> Recipe:
    for warning in recipe.warnings():
        log.warning("%s", warning)
    if rescale and world.size != recipe.ranks:
        log.info("Rescaling from %d ranks to %d: every rate x %g.", recipe.ranks, world.size, world.size / recipe.ranks)
        return recipe.rescaled(world.size)
    if recipe.ranks % world.size:
        log.warning(
            "%d processes do not divide the recipe's %d ranks. The global batch is kept but cut into smaller "
            "batches, so BatchNorm sees other batches and the result will differ. --rescale keeps the batch instead.",
            world.size,
            recipe.ranks,
        )
    elif recipe.ranks > world.size:
        log.info(
            "The recipe has %d ranks, so each process adds up %d batches a step.",
            recipe.ranks,
            recipe.ranks // world.size,
        )
    return recipe


def build_step(network: nn.Module, recipe: Recipe, classes: int, world: World, options: Options, seed: int) -> Step:
    dtype = choose_dtype(recipe.precision, world.device, options.half_on_cpu)
    return Step(network, recipe, world, dtype, seed, classes=classes)


def _describe(recipe: Recipe, store: Store, start: Start, normalisation: Normalisation, phase: Phase) -> Description:
    return Description(
        classes=store.classes,
        built_for=recipe.phases[-1].val_size,
        val_source=start.info.sources["val"][str(phase.val_source)].size,
        mean=normalisation.mean,
        std=normalisation.std,
        **recipe.model_dump(include={"arch", "blurpool", "flip_average"}),
        **phase.model_dump(include={"val_size", "rect_val"}),
    )
