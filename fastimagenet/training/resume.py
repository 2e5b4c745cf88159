"""Whether a command starts a run, resumes it, finds it finished, or asks for another run than the folder holds."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fastimagenet.data.store.format import MANIFEST_NAME
from fastimagenet.data.store.reader import Store
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError
from fastimagenet.models.from_transformers import with_prefix
from fastimagenet.models.weight_files import (
    Checkpoint,
    DamagedCheckpointError,
    Position,
    checkpoint_paths,
    newest_checkpoint,
    read_checkpoint,
    read_final_weights,
)
from fastimagenet.recipe import Recipe, dump_recipe
from fastimagenet.runs.locate import local_copy
from fastimagenet.runs.metrics import Row, first_wrong_row
from fastimagenet.runs.origin import Origin, is_there, read_origin
from fastimagenet.runs.run_folder import RunFolder, RunInfo
from fastimagenet.storage.s3 import is_s3
from fastimagenet.training.checkpoint import RunWriter
from fastimagenet.training.data import pin_sources
from fastimagenet.utils.files import user_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The run that the command asks for."""

    store: Store
    recipe: Recipe
    schedule_arguments: Sequence[str]  # as typed, for advice
    seed: int | None
    continue_from: str | None


@dataclass(frozen=True)
class Start:
    info: RunInfo
    position: Position
    checkpoint: Checkpoint | None = None
    metrics: list[dict[str, Any]] = field(default_factory=list)  # up to `position`
    finished: bool = False
    table: list[Row] = field(default_factory=list)  # of a finished run
    has_work: bool = False  # whether the folder holds a checkpoint or a result, which the same inputs must go on from
    continued: Origin | None = None  # the checkpoint of --continue-from, if it is there
    folder_name: str = ""
    newest_checkpoint: str | None = None


def agree_on_start(run_writer: RunWriter | None, request: Request, world: World) -> Start:
    """Every rank begins from whichever machine's copy of the run has come furthest."""
    own: Start | None = None

    def look() -> tuple[int, ...]:
        nonlocal own
        if run_writer is None:
            return ()
        own = _find_start(run_writer.folder, request)
        return own.finished, own.position.epoch, own.position.step, len(own.info.starts)

    found = world.from_each(look)
    start = world.from_rank(found.index(max(found)), own)
    assert start
    # A machine that missed the end gets its copy by resuming from the last checkpoint.
    return replace(start, finished=all(each[0] for each in found if each))


def _find_start(folder: RunFolder, request: Request) -> Start:
    store = request.store
    recipe = request.recipe
    borrowed = request.continue_from
    borrowed = str(user_path(borrowed).resolve()) if borrowed and not is_s3(borrowed) else borrowed
    info = folder.read_info()
    parent = borrowed or (info and info.continued_from)
    # Once the run has a checkpoint of its own, the other is not worth a download.
    is_wanted = parent and not (is_s3(parent) and checkpoint_paths(folder.checkpoints_path))
    continued = read_origin(parent) if parent and is_wanted and is_there(parent) else None
    if info:
        info.require_same(folder.name, recipe, request.seed, store.fingerprint)
        if borrowed not in (None, info.continued_from):
            raise UserError(f"{folder.name} holds a run that did not begin at {borrowed}. Choose another --out.")
    elif (folder.root / MANIFEST_NAME).exists():
        raise UserError(f"{folder.name} is a packed store. Give the run a folder of its own as --out.")
    else:
        info = RunInfo(
            recipe=dump_recipe(recipe),
            seed=_seed_for(request.seed, continued),
            data_fingerprint=store.fingerprint,
            sources=pin_sources(store, recipe, request.schedule_arguments),
            continued_from=borrowed,
            holdout_by=store.manifest.reading.split_by if recipe.holdout else "position",
        )
    checkpoint = newest_checkpoint(folder.checkpoints_path)
    finished = _is_finished(folder, can_resume=checkpoint is not None)
    has_work = finished or checkpoint is not None
    newest = f"{folder.name}/checkpoints/{checkpoint_paths(folder.checkpoints_path)[-1].name}" if checkpoint else None
    if info.continued_from and not has_work:
        checkpoint = _borrowed_checkpoint(info.continued_from, store, recipe)
    position = checkpoint.position if checkpoint else Position()
    metrics = folder.read_metrics()
    # Time spent on work that a crash threw away was still spent.
    hours = max([position.hours, *(record["hours"] for record in metrics)])
    kept = [record for record in metrics if _comes_before(record, position)]
    table = _final_table(folder, position, metrics) if finished else []
    position = position.model_copy(update={"hours": hours})
    return Start(info, position, checkpoint, kept, finished, table, has_work, continued, folder.name, newest)


def _seed_for(given: int | None, continued: Origin | None) -> int:
    if given is not None:
        return given
    if continued and continued.record.inputs:
        return continued.record.inputs.seed
    if continued and continued.unrecorded:
        log.warning("%s does not say its seed, so this run has seed 0. --seed changes that.", continued.record.name)
    return 0


def _is_finished(folder: RunFolder, can_resume: bool) -> bool:
    if not folder.weights_path.exists():
        return False
    try:
        read_final_weights(folder)
    except DamagedCheckpointError as error:
        if not can_resume:
            raise UserError(f"{error} The run has no checkpoint. Restore the file, or choose another --out.") from None
        log.warning("%s Making it again from the last checkpoint.", error)
        return False
    return True


def _final_table(folder: RunFolder, position: Position, metrics: list[dict[str, Any]]) -> list[Row]:
    """The checkpoint has the accuracies unrounded, but a finished run's checkpoints may have been deleted."""
    sound = [rows for rows in (position.rows, folder.read_table()) if rows and first_wrong_row(rows, metrics) is None]
    if not sound:
        raise UserError(
            f"{folder.name} is finished, but its log.tsv is damaged or differs from its metrics.jsonl. Restore them, "
            "or score the weights with `fastimagenet evaluate`."
        )
    return max(sound, key=len)


def _comes_before(record: dict[str, Any], position: Position) -> bool:
    """Whether the checkpoint at `position` holds the work of `record`, so that it will not be done again."""
    if record["kind"] == "epoch":
        return record["epoch"] < position.epoch
    return (record["epoch"], record["step"]) <= (position.epoch, position.step)


def _borrowed_checkpoint(location: str, store: Store, recipe: Recipe) -> Checkpoint:
    with local_copy(location) as path:
        if not path.is_file():
            raise UserError(f"There is no checkpoint file {location}. Give one from a run's checkpoints/ folder.")
        checkpoint = read_checkpoint(path)
    theirs = checkpoint.description
    if (theirs.arch, theirs.blurpool, theirs.classes) != (with_prefix(recipe.arch), recipe.blurpool, store.classes):
        raise UserError(
            f"{location} has another arch, blurpool or other classes than this run. Continue from one that matches, "
            "or fine-tune with --set pretrained=FILE."
        )
    if theirs.flip_average != recipe.flip_average:
        raise UserError(
            f"{location} brings its table, whose accuracies would be labelled wrongly under another flip_average. "
            f"Add --set flip_average={str(theirs.flip_average).lower()}; `evaluate` scores the result either way."
        )
    if theirs.holdout != recipe.holdout:
        raise UserError(
            f"{location} was trained and scored with holdout = {theirs.holdout:g}, and brings its table. "
            f"Add --set holdout={theirs.holdout:g}."
        )
    if checkpoint.position.epoch >= recipe.epochs:
        raise UserError(f"{location} has done {checkpoint.position.epoch} epochs. Continue it with a longer recipe.")
    # The loss scale's trouble is left behind. So is a place within the epoch, which may have other steps now.
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith("scale.")}
    afresh = {"step": 0, "stopping": False}
    return Checkpoint(checkpoint.description, checkpoint.position.model_copy(update=afresh), tensors)
