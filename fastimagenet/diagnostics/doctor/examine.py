"""Running the doctor: every rank measures the parts of a run's context, and all get the same diagnosis."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from fastimagenet.data.loader.prefetch import default_workers
from fastimagenet.data.store.reader import Store
from fastimagenet.diagnostics.doctor.machine import Check, Machine, check_machines, describe_machine
from fastimagenet.diagnostics.doctor.speeds import Speeds, TimedModel, measure_speeds
from fastimagenet.diagnostics.doctor.verdicts import Finding, TimeBudget, find_bottlenecks, predict, shapes_to_measure
from fastimagenet.distributed.ranks import local_rank
from fastimagenet.distributed.world import join_world
from fastimagenet.options import Options
from fastimagenet.recipe import Epoch, Recipe
from fastimagenet.recipe.keys import REFERENCE_SIZE
from fastimagenet.runs.locate import find_store
from fastimagenet.training.context import RunContext, fit_to_world, settle_device
from fastimagenet.training.cpu_tuning import keeping_freed_memory
from fastimagenet.training.data import store_for


@dataclass(frozen=True)
class Diagnosis:
    machines: list[Machine]  # by rank
    checks: list[Check]
    speeds: Sequence[Speeds] = ()
    epochs: Sequence[Epoch] = ()  # of the recipe, if one was given
    prediction: TimeBudget | None = None
    findings: Sequence[Finding] = ()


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
    options = settle_device(Options.checked(vars(options) | {"compile": options.compile or "off"}))
    has_recipe = recipe is not None
    recipe = recipe or (_for_each_size(find_store(data)) if data else None)
    store = store_for(data, recipe, None) if data and recipe else None
    with join_world(options.device, options.timeout) as world, keeping_freed_memory(world.device), ExitStack() as held:
        machines = world.from_each(lambda: describe_machine(world.device, workers, store.root if store else None))
        if recipe is None:
            return Diagnosis(machines, check_machines(machines, None))
        if has_recipe:
            recipe = fit_to_world(recipe, world, options.rescale, bool(store and store.multi_label))
            recipe = recipe.model_copy(update={"pretrained": False})
        context = RunContext(recipe, options, world, held, store, has_network=has_recipe)
        model = TimedModel(context) if has_recipe else None
        start = world.greatest(time.monotonic() - started)
        speeds = measure_speeds(context, model, shapes_to_measure(context.epochs), seconds)
    checks = check_machines(machines, max((each.disk.nbytes for each in speeds if each.disk), default=None))
    epochs = context.epochs if has_recipe else []
    if not (store and model):
        return Diagnosis(machines, checks, speeds, epochs)
    budget = predict(epochs, speeds, start + model.warming_seconds, min(each.memory for each in machines))
    return Diagnosis(machines, checks, speeds, epochs, budget, find_bottlenecks(budget, machines, recipe, options))


def _without_kernels(workers: int) -> Diagnosis | None:
    """Return a diagnosis of checks alone if this rank's GPU cannot run torch's kernels."""
    # The count comes from the driver, which may be too old for torch to reach the GPU.
    device = torch.device("cuda", local_rank()) if torch.cuda.is_available() else torch.device("cpu")
    machine = describe_machine(device, workers, None)
    checks = check_machines([machine], None)
    failed = any(check.name == "device" and not check.ok for check in checks)
    return Diagnosis([machine], checks) if failed else None


def _for_each_size(store: Store) -> Recipe:
    """Return a recipe with a phase for each stored size, so that the loader is timed on all of them."""
    phases = []
    for source in store.split("train").sizes:
        size = REFERENCE_SIZE if source == "full" else min(source, REFERENCE_SIZE)
        phases.append({"epochs": 1, "batch": 128, "lr": 0.0, "size": size, "source": source})
    return Recipe(phases=phases)
