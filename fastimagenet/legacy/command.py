"""Running a 2018 command line: translate it, pack its data, then train or evaluate as the other commands do."""

import dataclasses
import logging
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import fastimagenet
from fastimagenet.distributed.ranks import is_first_rank, under_torchrun
from fastimagenet.errors import UserError
from fastimagenet.files import user_path
from fastimagenet.legacy.folders import STATE_DICTS, checkpoint_to_continue, run_folder, weights_to_evaluate
from fastimagenet.legacy.ranks import recipe_ranks, refuse_separate_copies
from fastimagenet.legacy.recipes import Flags, translate
from fastimagenet.runs.locate import find_run_info
from fastimagenet.schedule import Recipe, dump_recipe
from fastimagenet.storage import location_of
from fastimagenet.training.options import Options

if TYPE_CHECKING:
    from fastimagenet.evaluation.evaluate import Evaluation

log = logging.getLogger(__name__)


def run_command(line: Namespace) -> "Evaluation | None":
    """Do what the command line asks. Return the score if it evaluates."""
    if not line.data and not line.print_schedule:
        raise UserError("DATA is missing. Give the folder of images, or --print-schedule to see only the recipe.")
    flags = Flags(**{field.name: getattr(line, field.name) for field in dataclasses.fields(Flags)})
    trains = line.print_schedule or not line.evaluate
    if not trains:
        flags = dataclasses.replace(flags, pretrained=False)  # it then names what to score
    recipe, notes = translate(flags, recipe_ranks(line) if trains else 1, line.overrides)
    if line.prof:
        notes.append("--prof traces a few steps into the run folder, and does not cut the run short.")
    for note in line.notes:
        log.info("Note: %s", note)
    for note in notes if trains else ():
        log.warning("%s", note)
    if line.print_schedule:
        if is_first_rank():
            print(dump_recipe(recipe), end="")
        return None
    refuse_separate_copies(line)
    if not location_of(line.data).exists():
        raise UserError(f"{line.data} does not exist. Give DATA as a folder of images, or as a packed store.")
    if not trains:
        return _evaluate(line, recipe)
    _train(line, recipe)
    return None


def _train(line: Namespace, recipe: Recipe) -> None:
    run = run_folder(line)
    continue_from = checkpoint_to_continue(line, run)
    # What can be refused is refused before the hour that packing may take.
    if info := find_run_info(run):
        info.require_same(run, recipe, line.seed)
    from fastimagenet.models.build import require_known
    from fastimagenet.training.setup import settle_device

    if ":" not in recipe.arch:
        require_known(recipe.arch)
    settle_device(Options(device=line.device))
    with _packed(line, recipe) as store:
        log.info("The run folder is %s.", run)
        fastimagenet.train(
            store,
            recipe,
            run,
            seed=line.seed,
            device=line.device,
            workers=_workers(line),
            half_on_cpu=line.half_on_cpu,
            log_every=line.print_freq,
            timeout=line.timeout,
            profile=line.prof,
            continue_from=continue_from,
            exit_when_stuck=True,
        )


def _evaluate(line: Namespace, recipe: Recipe) -> "Evaluation":
    weights = weights_to_evaluate(line)
    arch = recipe.arch if line.arch or Path(weights).suffix in STATE_DICTS else None
    from fastimagenet.loading.framing import Framing

    # The 2018 code scored every checkpoint in its own way.
    framing = Framing().model_dump(include={"crop_pct", "interpolation"}) if Path(weights).suffix in STATE_DICTS else {}
    with _packed(line, recipe, evaluating=True) as store:
        return fastimagenet.evaluate(
            store, weights, rect=line.val_ar, arch=arch, **framing, device=line.device, workers=_workers(line)
        )


@contextmanager
def _packed(line: Namespace, recipe: Recipe, evaluating: bool = False) -> Iterator[str]:
    """Yield the store to read, once every machine has one. To evaluate, a store with any size will do."""

    from fastimagenet.legacy import packing  # slow to import, and --print-schedule does without

    sizes = {"val": {recipe.phases[-1].val_source}} if evaluating else recipe.stored_sizes()
    data = store = os.path.expanduser(line.data)
    if packing.is_store(data):
        if line.packed:
            log.warning("--packed has no effect: %s is packed already.", data)
        prepare = partial(packing.require_sizes, data, {} if evaluating else sizes)
    else:
        root = user_path(line.packed) if line.packed else packing.place_of_copy(data, sizes)
        store, prepare = str(root), partial(packing.pack_once, data, root, sizes, [] if evaluating else [recipe])
    with ExitStack() as held:
        if under_torchrun():
            from fastimagenet.legacy.barrier import all_machines_ready

            held.enter_context(all_machines_ready(prepare, line.timeout))
        else:
            prepare()
        yield store


def _workers(line: Namespace) -> int | None:
    """Return the loader's threads. -j 0 meant loading in the training process, so it becomes one thread."""
    return None if line.workers is None else max(line.workers, 1)
