"""`fastimagenet sweep`"""

import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fastimagenet.cli.arguments import DataAnywhere, Epochs, Overrides, local_path, taking_options
from fastimagenet.errors import UserError, some_of
from fastimagenet.launchers.job import Job
from fastimagenet.options import TRAIN_OPTIONS, Options

if TYPE_CHECKING:
    from fastimagenet.launchers.config import Slurm

log = logging.getLogger(__name__)


@taking_options(TRAIN_OPTIONS)
def sweep(
    data: DataAnywhere,
    schedules: Annotated[
        list[str], typer.Option("--schedule", metavar="SCHEDULE", help="A built-in name or a TOML file. Repeatable.")
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="The folder for the runs. The same command continues it.")],
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Try each value: mixup=0,0.2, epochs=10,20. Repeatable."),
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="Run each combination with this many seeds.")] = 1,
    first_seed: Annotated[
        int | None,
        typer.Option(min=0, metavar="SEED", help="Count the seeds from this one.  [default: 0, or the checkpoint's]"),
    ] = None,
    holdout: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Score on this share of the training images, and not on validation."),
    ] = None,
    overrides: Overrides = None,
    epochs: Epochs = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Runs at once.  [default: fill the GPUs; without any, one a core up to 8]"),
    ] = None,
    gpus_per_run: Annotated[int, typer.Option(min=1, help="The GPUs that each run trains on.")] = 1,
    cluster: Annotated[
        Path | None,
        typer.Option(parser=local_path, metavar="SLURM.toml", help="Submit the runs to Slurm, as one job array."),
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", help="With --cluster, return once it is submitted.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the grid, and print the commands.")] = False,
    *,
    options: Options,
) -> None:
    """Train every combination of some recipe keys. Each run is an ordinary run folder within DIR.

    Example: fastimagenet sweep /data/packed --schedule demo --vary mixup=0,0.2 --seeds 3 --holdout 0.1 --out runs/mixup
    """
    from fastimagenet.launchers.sweep.grid import Grid
    from fastimagenet.launchers.sweep.job_array import ArraySweep
    from fastimagenet.launchers.sweep.local import LocalSweep
    from fastimagenet.launchers.sweep.plan import Sweep

    fixed = [*(overrides or ()), *([] if holdout is None else [f"holdout={holdout}"])]
    first = first_seed or 0
    grid = Grid(schedules, vary or (), fixed, epochs, range(first, first + seeds), from_parents_seed=first_seed is None)
    slurm = _slurm_cluster(cluster, detach, chooses_device=gpus_per_run > 1 or options.device != "auto")
    plan = Sweep(grid, Job(data=data, options=options), out, (slurm and slurm.processes()) or gpus_per_run)
    runner = ArraySweep(plan, slurm, jobs, detach) if slurm else LocalSweep(plan, jobs, gpus_per_run)
    if dry_run:
        runner.dry_run()
        return
    runner.run()
    log.info("Compare the runs with: fastimagenet report %s", shlex.quote(out))
    if not detach and (failed := plan.remaining()):
        raise UserError(
            f"{len(failed)} of {len(plan.runs)} runs failed: {some_of(run.folder.name for run in failed)}. Each "
            f"one's {runner.log_name} says why. The same command tries them again."
        )


def _slurm_cluster(path: Path | None, detach: bool, chooses_device: bool) -> "Slurm | None":
    from fastimagenet.launchers.config import Slurm, load_cluster

    if not path:
        if detach:
            raise UserError("--detach is for --cluster. On this machine, use tmux or nohup.")
        return None
    if not isinstance(cluster := load_cluster(path), Slurm):
        raise UserError('A sweep runs on this machine or on Slurm. Give --cluster a file with kind = "slurm".')
    if chooses_device:
        raise UserError(f"{path} says what each run trains on. Leave out --gpus-per-run and --device.")
    return cluster
