"""Running the doctor: every rank measures, and all get the same diagnosis."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from fastimagenet.data.loader.normalise import Normalisation
from fastimagenet.data.loader.prefetch import Prefetcher, default_workers, make_renderer
from fastimagenet.data.loader.renderer import Stage
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.reader import Store
from fastimagenet.diagnostics.doctor.figures import Check, Disk, Finding, Machine, Prediction, Speeds
from fastimagenet.diagnostics.doctor.machine import check_machines, describe_machine, measure_disk
from fastimagenet.diagnostics.doctor.speeds import TimedModel, WarmLoader
from fastimagenet.diagnostics.doctor.verdicts import find_bottlenecks, predict, shapes_to_measure
from fastimagenet.distributed.ranks import local_rank
from fastimagenet.distributed.timing import mean_seconds
from fastimagenet.distributed.world import World, join_world
from fastimagenet.models.failures import explained_training
from fastimagenet.models.for_run import model_for_run
from fastimagenet.options import Options
from fastimagenet.recipe import IMAGENET_TRAIN_IMAGES, Epoch, Phase, Recipe, plan_epochs
from fastimagenet.recipe.recipe import REFERENCE_SIZE
from fastimagenet.runs.locate import find_store
from fastimagenet.training.context import fit_to_world, objective_for, settle_device
from fastimagenet.training.cpu_tuning import keeping_freed_memory
from fastimagenet.training.data import store_for, validation_planner
from fastimagenet.utils.console import Progress

# Shares of the time for measuring one shape. The rest goes to warming up.
DISK = 0.1
LOADER = 0.1
MODEL = 0.15
TOGETHER = 0.35
VALIDATION = 0.05
ALL_REDUCE = 0.02


@dataclass(frozen=True)
class Diagnosis:
    machines: list[Machine]  # by rank
    checks: list[Check]
    speeds: list[Speeds]
    epochs: list[Epoch]  # of the recipe, if one was given
    prediction: Prediction | None
    findings: list[Finding]


def examine(
    data: str | Path | None, recipe: Recipe | None, options: Options, seconds: float, started: float
) -> Diagnosis:
    """Measure for about `seconds`, alone or as one of torchrun's ranks. It writes only a store staged from S3.

    `started` is the `time.monotonic()` at which the process began, since a run would spend that time too.
    """
    on_gpu = options.device != "cpu" and torch.cuda.device_count()
    workers = options.workers or default_workers("cuda" if on_gpu else "cpu")
    if on_gpu and (unusable := _without_kernels(workers)):
        return unusable
    # Compiling takes minutes, so unlike a run, the doctor does it only when told to.
    options = settle_device(replace(options, compile=options.compile or "off"))
    has_recipe = recipe is not None
    recipe = recipe or (_for_each_size(find_store(data)) if data else None)
    store = store_for(data, recipe, None) if data and recipe else None
    with join_world(options.device, options.timeout) as world, keeping_freed_memory(world.device):
        machines = world.from_each(lambda: describe_machine(world.device, workers, store.root if store else None))
        if recipe is None:
            return Diagnosis(machines, check_machines(machines, None), [], [], None, [])
        if has_recipe:
            recipe = fit_to_world(recipe, world, options.rescale)
        epochs = plan_epochs(recipe, store.split("train").images if store else IMAGENET_TRAIN_IMAGES)
        benchmark = _Benchmark(store, recipe, world, options, with_model=has_recipe)
        start = world.greatest(time.monotonic() - started)
        speeds = benchmark.measure(shapes_to_measure(epochs), seconds)
    stored = max((each.disk.nbytes for each in speeds if each.disk), default=None)
    checks = check_machines(machines, stored)
    if not (store and benchmark.model):
        return Diagnosis(machines, checks, speeds, epochs if has_recipe else [], None, [])
    prediction = predict(epochs, speeds, start + benchmark.model.warming_seconds, min(each.memory for each in machines))
    return Diagnosis(
        machines, checks, speeds, epochs, prediction, find_bottlenecks(prediction, machines, recipe, options)
    )


class _Benchmark:
    def __init__(self, store: Store | None, recipe: Recipe, world: World, options: Options, with_model: bool) -> None:
        self._recipe = recipe
        self._world = world
        self._options = options
        self._images: dict[tuple[str, object], StoredImages] = {}
        if store:
            for split in ("train", "val") if with_model else ("train",):
                for size in recipe.stored_sizes()[split]:
                    self._images[split, size] = StoredImages(store, split, store.size_at_least(split, size))
        self._disks: dict[object, Disk] = {}
        self.model: TimedModel | None = None
        if with_model:
            classes = store.classes if store else [str(number) for number in range(1000)]
            network, preprocessing, *_ = model_for_run(
                recipe.model_copy(update={"pretrained": False}), classes, 0, world
            )
            objective = objective_for(recipe, store, preprocessing, world) if store else None
            self.model = TimedModel(network, objective, recipe, len(classes), world, options)

    def measure(self, shapes: Sequence[Epoch], seconds: float) -> list[Speeds]:
        world = self._world
        options = self._options
        speeds = []
        with ExitStack() as held:
            if self.model:
                held.callback(self.model.release_graphs)
            progress = held.enter_context(Progress(visible=world.is_main))
            feed = None
            if self._images:
                renderer = make_renderer(options.loader, world.device, options.workers, list(self._images.values()))
                normalisation = Normalisation(dtype=self.model.dtype) if self.model else Normalisation()
                feed = WarmLoader(held.enter_context(Prefetcher(renderer, normalisation)), self._recipe, world)
                feed.prefetcher.prepare([Stage(list(self._images.values()))], None, world.first_error)
            for number, epoch in enumerate(shapes):
                progress.show(
                    f"measuring {epoch.phase.batch} images of {epoch.phase.size} pixels", number / len(shapes)
                )
                with explained_training(self._recipe, epoch.phase_number, epoch.phase, options.rescale):
                    speeds.append(self._measure_shape(epoch, feed, seconds / len(shapes)))
        return speeds

    def _measure_shape(self, epoch: Epoch, feed: WarmLoader | None, seconds: float) -> Speeds:
        world = self._world
        phase = epoch.phase
        model = self.model
        speeds = Speeds(phase)
        if feed:
            images = self._images["train", phase.source]
            if images.size not in self._disks:
                workers = self._options.workers or default_workers(world.device)
                self._disks[images.size] = measure_disk(images.column, workers, DISK * seconds, world)
            feed.train_on(images, phase, phase.batch, LOADER * seconds)
            speed = phase.batch / mean_seconds(feed.prefetcher.take, LOADER * seconds, world)
            feed.pause()
            speeds = replace(speeds, disk=self._disks[images.size], loaders=world.from_each(lambda: speed))
        if not model:
            return speeds
        shards = model.shards_within(phase, MODEL * seconds / 2)
        batch = shards[0].images
        count = len(shards) * shards[0].images
        own = count / model.seconds_alone(phase, shards, MODEL * seconds)
        speeds = replace(
            speeds, models=world.from_each(lambda: own), batch_tried=batch if batch < phase.batch else None
        )
        if world.device.type == "cuda":
            host = world.size / world.greatest(model.seconds_to_launch_an_image(phase, shards))
            speeds = replace(speeds, host=host, captured=model.captured)
        if world.size > 1:
            speeds = replace(speeds, all_reduce=epoch.global_batch / model.seconds_to_reduce(ALL_REDUCE * seconds))
        if not feed:
            return speeds
        feed.train_on(images, phase, batch, LOADER * seconds)
        each, waiting = model.seconds_together(phase, feed, shards, TOGETHER * seconds)
        planner = validation_planner(self._images["val", phase.val_source], phase, world)
        validation = model.seconds_to_validate(planner, feed, batch, VALIDATION * seconds)
        feed.pause()
        return replace(speeds, together=world.size * count / each, waiting=waiting, validation_seconds=validation)


def _without_kernels(workers: int) -> Diagnosis | None:
    """Return a diagnosis of checks alone if this rank's GPU cannot run torch's kernels."""
    # The count comes from the driver, which may be too old for torch to reach the GPU.
    device = torch.device("cuda", local_rank()) if torch.cuda.is_available() else torch.device("cpu")
    machine = describe_machine(device, workers, None)
    checks = check_machines([machine], None)
    failed = any(check.name == "device" and not check.ok for check in checks)
    return Diagnosis([machine], checks, [], [], None, []) if failed else None


def _for_each_size(store: Store) -> Recipe:
    """Return a recipe with a phase for each stored size, so that the loader is timed on all of them."""
    phases = []
    for source in store.split("train").sizes:
        size = REFERENCE_SIZE if source == "full" else min(source, REFERENCE_SIZE)
        sizes = {"size": size, "source": source, "val_size": size, "val_source": source}
        phases.append(Phase.model_validate({"epochs": 1, "batch": 128, "lr": 0.0, **sizes}))
    return Recipe.model_validate({"phases": tuple(phases)})
