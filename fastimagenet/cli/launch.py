"""`fastimagenet launch`"""

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastimagenet.cli.arguments import Gpus, Procs, command_group, local_path
from fastimagenet.cli.output import Json, print_json, print_table
from fastimagenet.errors import UserError, printable
from fastimagenet.launchers.job import DEFAULT_RESTARTS, LAST_FAILURE, Job
from fastimagenet.options import DOCTOR_OPTIONS, TRAIN_OPTIONS, Options

if TYPE_CHECKING:
    from fastimagenet.launchers.cluster import Launcher

app = command_group(
    "Train on several GPUs or machines.",
    "launch one-machine --gpus 8 /data/packed --schedule dawn-1-machine --out runs/first",
)

PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}
ClusterFile = Annotated[
    Path, typer.Argument(parser=local_path, metavar="CLUSTER.toml", help="The machines; see the files in launch/.")
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="What the launch had as --out.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the launch, print its commands, and change nothing.")]
Doctor = Annotated[
    bool, typer.Option("--doctor", help="Run `fastimagenet doctor` in place of training. Also takes its options.")
]


@app.command("one-machine", context_settings=PASS_ON, options_metavar="[OPTIONS] DATA --schedule SCHEDULE --out RUN")
def one_machine(
    context: typer.Context,
    gpus: Gpus = None,
    procs: Procs = None,
    max_restarts: Annotated[int, typer.Option(min=0, help="How often to restart after a crash.")] = DEFAULT_RESTARTS,
    dry_run: DryRun = False,
    doctor: Doctor = False,
) -> None:
    """Train on this machine, one process a GPU. Also takes every option of `fastimagenet train`.

    Example: fastimagenet launch one-machine --gpus 8 /data/packed --schedule dawn-1-machine --out runs/first
    """
    from fastimagenet.launchers.local import launch_here

    if gpus and procs:
        raise UserError("--gpus and --procs exclude each other: --procs trains on the CPU. Give one of them.")
    job = _read_job(context, doctor)
    launch_here(job.but(gpus=gpus, procs=procs, max_restarts=0 if doctor else max_restarts), dry_run=dry_run)


@app.command(context_settings=PASS_ON)
def cluster(
    context: typer.Context,
    cluster_file: ClusterFile,
    dry_run: DryRun = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return once the run is going, and leave it so.")] = False,
    doctor: Doctor = False,
) -> None:
    """Train on several machines, over ssh, Slurm or EC2. After CLUSTER.toml come DATA, --schedule, --out and any
    other option of `fastimagenet train`.

    Example: fastimagenet launch cluster launch/ssh.toml /data/packed --schedule dawn-4-machines --out runs/first
    """
    from fastimagenet.launchers.cluster import launch
    from fastimagenet.launchers.config import OneMachine, load_cluster

    if doctor and detach:
        raise UserError("--doctor takes about a minute, and prints its report here. Leave out --detach.")
    machines = load_cluster(cluster_file)
    if not isinstance(machines, OneMachine):
        launch(machines, _read_job(context, doctor), detach=detach, dry_run=dry_run)
    elif detach:
        raise UserError('--detach is for other machines. Here, use tmux or nohup, or kind = "ssh" with localhost.')
    else:
        os.environ.update(machines.env)
        one_machine(context, machines.gpus, machines.procs, machines.max_restarts, dry_run, doctor)


@app.command()
def status(cluster_file: ClusterFile, run: Run, as_json: Json = False) -> None:
    """Show how a run stands on each machine. Once it has ended, this also copies RUN back.

    Example: fastimagenet launch status launch/ssh.toml runs/first
    """
    from fastimagenet.storage import location_of

    rows = _launcher(cluster_file, run).status()
    if as_json:
        print_json([row._asdict() for row in rows])
    elif rows:
        print_table(rows[0]._fields, rows, left=(0, 1, 2))
    else:
        print("No instance is running for this run. `fastimagenet report RUN` shows how far it came.")
        if failure := location_of(run).read(LAST_FAILURE):
            print(printable(f"Its last failure, at {failure.decode()}"))


@app.command()
def logs(
    cluster_file: ClusterFile,
    run: Run,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the run ends.")] = False,
) -> None:
    """Print a run's logs, labelled by machine. Ctrl-C leaves the run going.

    Example: fastimagenet launch logs launch/ssh.toml runs/first --follow
    """
    _launcher(cluster_file, run).logs(follow=follow)


@app.command()
def stop(
    cluster_file: ClusterFile,
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="What the launch had as --out.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="On EC2, release what any run has in the region.")] = False,
) -> None:
    """Save and stop a run, copy RUN back, and release whatever it has rented.

    Example: fastimagenet launch stop launch/ssh.toml runs/first
    """
    if everything == bool(run):
        raise UserError("Say what to stop: give RUN, or on EC2 --all, but not both.")
    _launcher(cluster_file, run).stop()
    print("Stopped.")


@app.command(hidden=True)
def node(verb: str, words: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    from fastimagenet.launchers.node import run_verb

    run_verb(verb, words or [])


def _launcher(cluster_file: Path, run: str | None) -> "Launcher":
    from fastimagenet.launchers.cluster import launcher_for
    from fastimagenet.launchers.config import load_cluster

    return launcher_for(load_cluster(cluster_file), run)


def _read_job(context: typer.Context, doctor: bool) -> Job:
    """Parse the words that are left as `train` or `doctor` would, so that a mistake is reported once, and here."""
    root: Any = context.find_root().command
    name: Any = "doctor" if doctor else "train"
    parser = copy.copy(root.commands[name])
    # --doctor can be added to any line that trains, whose other options then have no effect.
    own = {each.name for each in parser.params}
    ignored = [copy.copy(each) for each in root.commands["train"].params if each.name not in own]
    for each in ignored:
        each.required = False
        each.expose_value = False
    parser.params = [*parser.params, *ignored]
    given = parser.make_context(f"fastimagenet {name}", list(context.args)).params
    if given["device"] != "auto" or given.get("gpus") or given.get("procs"):
        raise UserError("The launcher chooses the device. Give gpus or procs to it, or in the cluster file.")
    if not (given["data"] and given["schedule"]):
        raise UserError("--doctor needs DATA and --schedule, as training does.")
    options = Options.checked({key: given.pop(key) for key in (DOCTOR_OPTIONS if doctor else TRAIN_OPTIONS)})
    return Job(command=name, run=given.pop("out", ""), options=options, **given)
