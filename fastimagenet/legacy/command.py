"""Running a 2018 command line: translate it, pack its data, then train or evaluate as the other commands do."""

import logging
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from fastimagenet.distributed.ranks import declared_world_size, is_first_rank, is_later_task, under_torchrun
from fastimagenet.errors import UserError
from fastimagenet.legacy.translate import translate
from fastimagenet.recipe import Recipe, dump_recipe
from fastimagenet.runs.locate import absolute, find_run_info, local_path_of
from fastimagenet.runs.run_folder import CHECKPOINTS_NAME, INFO_NAME, RunFolder
from fastimagenet.storage import location_of

if TYPE_CHECKING:
    from fastimagenet.inference.evaluate import AnyEvaluation


log = logging.getLogger(__name__)

STATE_DICTS = (".pt", ".pth", ".bin", ".tar", ".ckpt")
LOGGED_RANKS = 8
_TORCHRUN = "torchrun --nproc-per-node GPUS -m fastimagenet legacy ..."


def run_command(line: Namespace) -> "AnyEvaluation | None":
    """Do what the command line asks. Return the score if it evaluates."""
    if not line.data and not line.print_schedule:
        raise UserError("DATA is missing. Give the folder of images, or --print-schedule to see only the recipe.")
    trains = line.print_schedule or not line.evaluate
    recipe, notes = translate(line, _recipe_ranks(line) if trains else 1)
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
    _refuse_separate_copies(line)
    if not location_of(line.data).exists():
        raise UserError(f"{line.data} does not exist. Give DATA as a folder of images, or as a packed store.")
    if not trains:
        return _evaluate(line, recipe)
    _train(line, recipe)
    return None


def _train(line: Namespace, recipe: Recipe) -> None:
    run = _run_folder(line)
    continue_from = _checkpoint_to_continue(line, run)
    # What can be refused is refused before the hour that packing may take.
    if info := find_run_info(run):
        info.require_same(run, recipe, line.seed)
    from fastimagenet.api import train
    from fastimagenet.legacy.packing import packed
    from fastimagenet.models.build import require_known
    from fastimagenet.training.context import settle_device

    if ":" not in recipe.arch:
        require_known(recipe.arch)
    settle_device(line.options)
    with packed(line, recipe) as store:
        log.info("The run folder is %s.", run)
        keywords = line.options.model_dump() | {"continue_from": continue_from, "exit_when_stuck": True}
        train(store, recipe, run, seed=line.seed, **keywords)


def _evaluate(line: Namespace, recipe: Recipe) -> "AnyEvaluation":
    weights = _weights_to_evaluate(line)
    from fastimagenet.data.loader.framing import Framing
    from fastimagenet.inference.evaluate import evaluate
    from fastimagenet.legacy.packing import packed

    is_of_2018 = Path(weights).suffix in STATE_DICTS
    arch = recipe.arch if line.arch or is_of_2018 else None
    # The 2018 code scored every checkpoint in its own way.
    keywords = Framing().model_dump(include={"crop_pct", "interpolation"}) if is_of_2018 else {}
    keywords |= line.options.model_dump(include={"device", "workers"})
    with packed(line, recipe, evaluating=True) as store:
        return evaluate(store, weights, rect=line.val_ar, arch=arch, **keywords)


def _recipe_ranks(line: Namespace) -> int:
    """Return the recipe's `ranks`. The command outranks torchrun, so it keeps its global batch on other hardware."""
    started = declared_world_size()
    written = line.world_size
    if written in (None, -1):  # the old default
        written = line.launcher.nproc_per_node and line.launcher.nproc_per_node * line.launcher.nnodes
    elif written < 1:
        raise UserError(f"--world-size cannot be {written}. Give the number of GPUs, on all machines together.")
    if written and started and written != started:
        log.warning(
            "The command is written for %d GPUs, and torchrun started %d processes. The global batch stays that of %d.",
            *(written, started, written),
        )
    if not written and not started:
        log.warning(
            "With neither torchrun nor --world-size, the global batch is that of %d GPUs, as in the logged runs. "
            "For that of one GPU, add --world-size 1.",
            LOGGED_RANKS,
        )
    return int(written or started or LOGGED_RANKS)


def _refuse_separate_copies(line: Namespace) -> None:
    """Refuse a later rank that torchrun did not start. In 2018 it met the others at --dist-url; here it cannot."""
    if under_torchrun():
        return
    expects_others = line.distributed or line.dist_url or line.launcher.nproc_per_node
    numbered = any(str(number or 0) != "0" for number in (line.local_rank, line.launcher.node_rank))
    if numbered or (expects_others and is_later_task()):
        raise UserError(
            "This process is started as one of several, but not by torchrun, so it would train a separate copy. "
            f"Start them all with: {_TORCHRUN}"
        )
    if expects_others:
        log.warning(
            "torchrun did not start this process, so it meets no others and does all ranks' work on one device. "
            "Starting it again would train a separate copy. For several GPUs: %s",
            _TORCHRUN,
        )


def _run_folder(line: Namespace) -> str:
    given = line.save_dir or line.logdir
    if line.save_dir and line.logdir and absolute(line.save_dir) != absolute(line.logdir):
        log.warning("--logdir has no effect beside --save-dir: logs and weights share one folder.")
    if line.name and given:
        log.warning("--name has no effect beside --save-dir or --logdir: a run is known by its folder.")
    if given or line.name:
        return given or f"runs/{line.name}"
    return (line.resume and _run_of(line.resume)) or "runs/imagenet"


def _checkpoint_to_continue(line: Namespace, run: str) -> str | None:
    """The checkpoint of another run that `run` is to begin at."""
    if line.start_epoch and not line.resume:
        raise UserError(
            f"--start-epoch {line.start_epoch} would skip epochs that fresh weights have not had. Leave it out: the "
            "same command resumes a run, and --resume CHECKPOINT begins at that checkpoint's epoch."
        )
    if line.start_epoch:
        log.warning("--start-epoch has no effect: as in 2018, the checkpoint of --resume tells the epoch.")
    if not line.resume:
        return None
    origin = _run_of(line.resume)
    if absolute(run) == absolute(origin or line.resume):
        log.warning("--resume is not needed: %s goes on from its newest checkpoint, if it has one.", run)
        return None
    info = find_run_info(run)
    if info and info.continued_from and absolute(line.resume) in (info.continued_from, _run_of(info.continued_from)):
        return info.continued_from  # though the other run may have gone on and deleted it
    if not (path := local_path_of(line.resume)):
        return line.resume
    if path.is_dir() and (saved := RunFolder(path).checkpoints()):
        return str(saved[-1])
    if not path.is_file():
        raise UserError(
            f"--resume {path}: there is no such checkpoint. Give a run folder or a file in its checkpoints/, "
            "or leave --resume out, since the same command resumes a run."
        )
    if path.suffix != ".safetensors":
        raise UserError(
            f"--resume {path}: training cannot go on from a 2018 checkpoint, only from a file in a run's checkpoints/. "
            "Leave --resume out to start again."
        )
    return str(path)


def _weights_to_evaluate(line: Namespace) -> str:
    if line.resume:
        return line.resume
    if line.pretrained:
        arch = line.arch or "resnet50"
        return arch if arch.startswith("timm:") else f"timm:{arch}.tv_in1k"  # the weights that torchvision had in 2018
    if find_run_info(run := _run_folder(line)):
        return run
    raise UserError(f"--evaluate has no weights to score: {run} holds no run. Add --resume RUN, or --pretrained.")


def _run_of(location: str) -> str | None:
    """The run folder that `location` is, or is a checkpoint of."""
    if not (path := local_path_of(location)):
        return location.partition(f"/{CHECKPOINTS_NAME}/")[0]
    folder = path.parent.parent if path.parent.name == CHECKPOINTS_NAME and path.suffix == ".safetensors" else path
    return str(folder) if (folder / INFO_NAME).is_file() else None
