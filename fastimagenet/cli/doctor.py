"""`fastimagenet doctor`"""

import json
import time
from typing import TYPE_CHECKING, Annotated

import typer

from fastimagenet.cli.arguments import SCHEDULE, Epochs, Gpus, Overrides, Procs, taking_options
from fastimagenet.cli.output import Json, format_table
from fastimagenet.distributed.ranks import is_first_rank, under_torchrun
from fastimagenet.errors import UserError, printable
from fastimagenet.launchers.job import RESULT_MARK, Job
from fastimagenet.options import DOCTOR_OPTIONS, Options

if TYPE_CHECKING:
    from fastimagenet.diagnostics.doctor.examine import Diagnosis


@taking_options(DOCTOR_OPTIONS)
def doctor(
    data: Annotated[str | None, typer.Argument(metavar="[DATA]", help="A packed store.")] = None,
    schedule: Annotated[str | None, SCHEDULE] = None,
    overrides: Overrides = None,
    epochs: Epochs = None,
    gpus: Gpus = None,
    procs: Procs = None,
    seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="About how long to measure.")] = 45,
    *,
    options: Options,
    as_json: Json = False,
    marked: Annotated[bool, typer.Option("--marked", hidden=True)] = False,
) -> None:
    """Find what slows a run, and predict its time. For a cluster, add --doctor to `launch cluster`.

    Example: fastimagenet doctor /data/packed --schedule dawn-1-machine
    """
    started = time.monotonic()
    from fastimagenet.recipe import load_recipe
    from fastimagenet.runs.locate import find_store

    if (overrides or epochs) and not schedule:
        raise UserError("--set and --epochs change a recipe. Name it with --schedule.")
    if sum(map(bool, (gpus, procs, options.device != "auto"))) > 1:
        raise UserError("--gpus, --procs and --device exclude each other. Give one of them.")
    recipe = load_recipe(schedule, overrides or (), epochs) if schedule else None
    if data:
        find_store(data)  # before the seconds that importing torch takes
    import torch

    from fastimagenet.diagnostics.doctor.examine import examine
    from fastimagenet.launchers.local import run_ranks

    if not under_torchrun() and (gpus or procs or (options.device != "cpu" and torch.cuda.device_count() > 1)):
        job = Job(command="doctor", data=data or "", schedule=schedule or "", overrides=overrides, epochs=epochs)
        run_ranks(job.but(options=options, seconds=seconds, as_json=as_json, gpus=gpus, procs=procs, max_restarts=0))
        return
    diagnosis = examine(data, recipe, options, seconds, started)
    for line in _lines(diagnosis, as_json) if is_first_rank() else ():
        print(RESULT_MARK * marked + line)


def _lines(diagnosis: "Diagnosis", as_json: bool) -> list[str]:
    from fastimagenet.diagnostics.doctor import formatting

    if as_json:
        return [json.dumps(formatting.as_json(diagnosis))]
    parts = [*formatting.check_lines(diagnosis), ""]
    if diagnosis.speeds:
        ranks = len(diagnosis.machines)
        title = f"Images/s{f' over {ranks} ranks' * (ranks > 1)}, of each part alone:"
        parts += [title, *format_table(*formatting.speed_grid(diagnosis)), ""]
    return printable("\n".join([*parts, *formatting.conclusion(diagnosis)])).split("\n")
