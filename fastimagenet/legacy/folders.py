"""Mapping --save-dir, --logdir, --name, --resume and --start-epoch to a run folder and its checkpoints."""

import logging
from argparse import Namespace

from fastimagenet.errors import UserError
from fastimagenet.files import user_path
from fastimagenet.runs.locate import absolute, find_run_info
from fastimagenet.storage.s3 import is_s3

STATE_DICTS = (".pt", ".pth", ".bin", ".tar", ".ckpt")

log = logging.getLogger(__name__)


def run_folder(line: Namespace) -> str:
    given = line.save_dir or line.logdir
    if line.save_dir and line.logdir and absolute(line.save_dir) != absolute(line.logdir):
        log.warning("--logdir has no effect beside --save-dir: logs and weights share one folder.")
    if line.name and given:
        log.warning("--name has no effect beside --save-dir or --logdir: a run is known by its folder.")
    if given or line.name:
        return given or f"runs/{line.name}"
    return (line.resume and _run_of(line.resume)) or "runs/imagenet"


def checkpoint_to_continue(line: Namespace, run: str) -> str | None:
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
    if is_s3(line.resume):
        return line.resume
    path = user_path(line.resume)
    if path.is_dir() and (saved := sorted(path.glob("checkpoints/*.safetensors"))):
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


def weights_to_evaluate(line: Namespace) -> str:
    if line.resume:
        return line.resume
    if line.pretrained:
        arch = line.arch or "resnet50"
        return arch if arch.startswith("timm:") else f"timm:{arch}.tv_in1k"  # the weights that torchvision had in 2018
    if find_run_info(run := run_folder(line)):
        return run
    raise UserError(f"--evaluate has no weights to score: {run} holds no run. Add --resume RUN, or --pretrained.")


def _run_of(location: str) -> str | None:
    """The run folder that `location` is, or is a checkpoint of."""
    if is_s3(location):
        return location.partition("/checkpoints/")[0]
    path = user_path(location)
    folder = path.parent.parent if path.parent.name == "checkpoints" and path.suffix == ".safetensors" else path
    return str(folder) if (folder / "run.json").is_file() else None
