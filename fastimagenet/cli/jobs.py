"""`fastimagenet launch status | logs | stop`: a run that is already on a cluster."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastimagenet.cli.arguments import ClusterFile
from fastimagenet.cli.output import Json, print_json, print_table
from fastimagenet.errors import UserError, printable
from fastimagenet.processes import undisturbed

if TYPE_CHECKING:
    from fastimagenet.launchers.ec2.resources import Resources
    from fastimagenet.launchers.fleet import Fleet
    from fastimagenet.launchers.slurm import SlurmJob

Run = Annotated[str, typer.Argument(metavar="RUN", help="What the launch had as --out.")]


def status(cluster_file: ClusterFile, run: Run, as_json: Json = False) -> None:
    """Show how a run stands on each machine. Once it has ended, this also copies RUN back.

    Example: fastimagenet launch status launch/ssh.toml runs/first
    """
    from fastimagenet.launchers.job import LAST_WORDS
    from fastimagenet.launchers.slurm import SlurmJob
    from fastimagenet.launchers.ssh_launcher import Supervisor
    from fastimagenet.storage.s3 import S3Prefix, is_s3

    run, machines, rented = _find(cluster_file, run)
    if isinstance(machines, SlurmJob):
        number, state = machines.find() or ("-", "not in the queue")
        rows = [{"host": f"job {number}", "state": state.lower(), "detail": str(machines.log_path)}]
    else:
        supervisor = Supervisor(machines, run)
        statuses = supervisor.statuses()
        rows = [{"host": host.name, **_summary(each)} for host, each in statuses.items()]
        states = {row["state"] for row in rows}
        if "running" not in states and states - {"never started", "unreachable"}:
            supervisor.bring_back(statuses)
    if as_json:
        print_json(rows)
    elif rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows], left=(0, 1, 2))
    else:
        print("No instance is running for this run. `fastimagenet report RUN` shows how far it came.")
        if is_s3(run) and (words := S3Prefix(run).read(LAST_WORDS)):
            print(printable(f"Its last failure, at {words.decode()}"))
    if rented:
        rented.report_use()


def logs(
    cluster_file: ClusterFile,
    run: Run,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing until the run ends.")] = False,
) -> None:
    """Print a run's logs, labelled by machine. Ctrl-C leaves the run going.

    Example: fastimagenet launch logs launch/ssh.toml runs/first --follow
    """
    from fastimagenet.launchers.logs import Watch
    from fastimagenet.launchers.slurm import SlurmJob

    run, machines, _ = _find(cluster_file, run)
    if isinstance(machines, SlurmJob):
        machines.follow(0) if follow else machines.print_log(0)
        return
    watch = Watch(machines, machines.run_on_hosts(run), dict.fromkeys(machines.hosts, 0), wait=follow)
    watch.until()
    if lost := [f"{host.name}: {each.message}" for host, each in watch.outcomes.items() if each.kind == "lost"]:
        raise UserError("\n".join(lost))


def stop(
    cluster_file: ClusterFile,
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="What the launch had as --out.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="On EC2, release what any run has in the region.")] = False,
) -> None:
    """Save and stop a run, copy RUN back, and release whatever it has rented.

    Example: fastimagenet launch stop launch/ssh.toml runs/first
    """
    from fastimagenet.launchers.ec2.launch import releasing
    from fastimagenet.launchers.slurm import SlurmJob
    from fastimagenet.launchers.ssh_launcher import Supervisor

    if everything == bool(run):
        raise UserError("Say what to stop: give RUN, or on EC2 --all, but not both.")
    run, machines, rented = _find(cluster_file, run or "")
    if everything and not rented:
        raise UserError("--all is for EC2. Give RUN.")
    with releasing(rented) if rented else nullcontext():
        if rented:
            rented.call_off()
        if isinstance(machines, SlurmJob):
            machines.stop()
        elif run:
            supervisor = Supervisor(machines, run)
            with undisturbed("Still saving the run."):
                supervisor.bring_back(supervisor.stop())
    print("Stopped.")


def _find(cluster_file: Path, run: str) -> tuple[str, "Fleet | SlurmJob", "Resources | None"]:
    from fastimagenet.launchers import config
    from fastimagenet.launchers.ec2.launch import rented_for
    from fastimagenet.launchers.fleet import Fleet
    from fastimagenet.launchers.slurm import SlurmJob
    from fastimagenet.runs.locate import tidy

    cluster, run = config.load_cluster(cluster_file), run and tidy(run)
    if isinstance(cluster, config.OneMachine):
        raise UserError("A run on this machine is an ordinary process. Ctrl-C or SIGTERM saves and stops it.")
    if isinstance(cluster, config.Ec2):
        resources, fleet = rented_for(cluster, run or None)
        return run, fleet, resources
    return run, SlurmJob(cluster, run) if isinstance(cluster, config.Slurm) else Fleet.listed(cluster), None


def _summary(status: dict[str, Any] | UserError) -> dict[str, str]:
    if isinstance(status, UserError):
        return {"state": "unreachable", "detail": str(status)}
    if outcome := status["outcome"]:
        return {"state": outcome["kind"], "detail": outcome["message"]}
    return {"state": "running" if status["running"] else "never started", "detail": status["last_line"]}
