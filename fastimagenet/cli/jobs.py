"""`fastimagenet launch status | logs | stop`: a run that is already on a cluster."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fastimagenet.cli.arguments import ClusterFile
from fastimagenet.cli.output import Json, print_json, print_table
from fastimagenet.errors import UserError, printable

if TYPE_CHECKING:
    from fastimagenet.launchers.cluster import Launcher

Run = Annotated[str, typer.Argument(metavar="RUN", help="What the launch had as --out.")]


def status(cluster_file: ClusterFile, run: Run, as_json: Json = False) -> None:
    """Show how a run stands on each machine. Once it has ended, this also copies RUN back.

    Example: fastimagenet launch status launch/ssh.toml runs/first
    """
    from fastimagenet.launchers.job import LAST_FAILURE
    from fastimagenet.storage import location_of

    rows = _launcher(cluster_file, run).status()
    if as_json:
        print_json(rows)
    elif rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows], left=(0, 1, 2))
    else:
        print("No instance is running for this run. `fastimagenet report RUN` shows how far it came.")
        if words := location_of(run).read(LAST_FAILURE):
            print(printable(f"Its last failure, at {words.decode()}"))


def logs(
    cluster_file: ClusterFile,
    run: Run,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the run ends.")] = False,
) -> None:
    """Print a run's logs, labelled by machine. Ctrl-C leaves the run going.

    Example: fastimagenet launch logs launch/ssh.toml runs/first --follow
    """
    _launcher(cluster_file, run).logs(follow=follow)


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


def _launcher(cluster_file: Path, run: str | None) -> "Launcher":
    from fastimagenet.launchers.cluster import launcher_for
    from fastimagenet.launchers.config import load_cluster

    return launcher_for(load_cluster(cluster_file), run)
