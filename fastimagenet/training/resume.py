"""Whether a command starts a run, resumes it, finds it finished, or asks for another run than the folder holds."""

from dataclasses import dataclass
from pathlib import Path

from fastimagenet.errors import UserError, some_of
from fastimagenet.results.run_folder import RunFolder, RunInfo
from fastimagenet.schedule import Recipe, dump_recipe, parse_recipe
from fastimagenet.store.reader import Store
from fastimagenet.training.checkpoints import Checkpoint, Position, newest_checkpoint, read_checkpoint
from fastimagenet.training.data import pin_sources


@dataclass(frozen=True)
class Start:
    info: RunInfo
    position: Position
    checkpoint: Checkpoint | None = None
    finished: bool = False


def find_start(
    folder: RunFolder,
    store: Store,
    recipe: Recipe,
    schedule_arguments: list[str],
    seed: int,
    continue_from: Path | None,
) -> Start:
    info = folder.read_info()
    if info is None:
        info = RunInfo(
            recipe=dump_recipe(recipe),
            seed=seed,
            data_fingerprint=store.fingerprint,
            sources=pin_sources(store, recipe, schedule_arguments),
            continued_from=str(continue_from) if continue_from else None,
        )
    else:
        _require_same_run(folder, info, store, recipe, seed)
        if folder.weights_path.exists():
            return Start(info, Position(), finished=True)

    checkpoint = newest_checkpoint(folder.checkpoints_path)
    if checkpoint is None and info.continued_from:
        checkpoint = _borrowed_checkpoint(Path(info.continued_from), store, recipe)
    position = checkpoint.position if checkpoint else Position()
    # Time spent on work that a crash threw away was still spent.
    hours = max([position.hours, *(record["hours"] for record in folder.read_metrics())])
    return Start(info, position.model_copy(update={"hours": hours}), checkpoint)


def _require_same_run(folder: RunFolder, info: RunInfo, store: Store, recipe: Recipe, seed: int) -> None:
    if changes := parse_recipe(info.recipe, str(folder.info_path)).differences(recipe):
        other = f"a different recipe ({some_of(changes, 3)})"
    elif info.data_fingerprint != store.fingerprint:
        other = f"a different data set than {store.root}"
    elif info.seed != seed:
        other = f"a different seed ({info.seed}, not {seed})"
    else:
        return
    raise UserError(
        f"{folder.root} holds a run with {other}. Repeat its command to resume it, or choose another --out."
    )


def _borrowed_checkpoint(path: Path, store: Store, recipe: Recipe) -> Checkpoint:
    checkpoint = read_checkpoint(path)
    if (checkpoint.description.arch, checkpoint.description.classes) != (recipe.arch, store.classes):
        raise UserError(f"{path} has another arch or other classes than this run. Continue from one that matches.")
    if checkpoint.position.epoch >= recipe.epochs:
        raise UserError(f"{path} has done {checkpoint.position.epoch} epochs. Continue it with a longer recipe.")
    # Whatever went wrong with the loss scale is left behind.
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith("scale.")}
    return Checkpoint(checkpoint.description, checkpoint.position, tensors)
