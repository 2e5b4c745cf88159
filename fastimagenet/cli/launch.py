"""`fastimagenet launch`"""

from collections.abc import Sequence
from typing import Annotated

import typer

from fastimagenet.cli import train
from fastimagenet.errors import UserError

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Train on several GPUs or processes.")

PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
TRAIN_USAGE = "[OPTIONS] DATA --schedule SCHEDULE --out RUN [OPTIONS OF train]"


@app.command("one-machine", context_settings=PASS_ON, options_metavar=TRAIN_USAGE)
def one_machine(
    context: typer.Context,
    gpus: Annotated[int | None, typer.Option(min=1, help="GPUs to train on.  [default: all]")] = None,
    procs: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Train on this many CPU processes instead.")
    ] = None,
) -> None:
    """Train on this machine, one process a GPU. Takes every option of `fastimagenet train`.

    Example: fastimagenet launch one-machine --gpus 8 /data/packed --schedule dawn-1-machine --out runs/first
    """
    if gpus and procs:
        raise UserError("--gpus and --procs exclude each other: --procs trains on the CPU. Give one of them.")
    given = parse_train_arguments(context)
    if given["device"] != "auto":
        raise UserError("The launcher chooses the device. Give --gpus N or --procs N in place of --device.")
    launch_here(["train", *context.args], gpus, procs)


def parse_train_arguments(context: typer.Context) -> dict:
    """Parse what is passed on to `train` as it will, so that a mistake is reported once and at once."""
    command = context.find_root().command.get_command(context, "train")  # type: ignore[attr-defined]
    given = command.make_context("fastimagenet train", list(context.args)).params
    train.check_inputs(given["data"], given["schedule"], given["overrides"])
    return given


def launch_here(command: Sequence[str], gpus: int | None, procs: int | None) -> None:
    """Run `fastimagenet COMMAND` on `gpus` GPUs or `procs` CPU processes; with neither, on all GPUs."""
    import torch

    from fastimagenet.launchers.one_machine import torchrun_arguments, worker_environment
    from fastimagenet.training.agent import run_torchrun
    from fastimagenet.training.world import require_gpus

    processes = procs or gpus or max(torch.cuda.device_count(), 1)
    if not procs:
        require_gpus(processes)
    name, *arguments = command
    arguments = [name, f"--device={'cpu' if procs else 'cuda'}", *arguments]
    run_torchrun(torchrun_arguments(processes, arguments), worker_environment(processes, on_gpus=not procs))
