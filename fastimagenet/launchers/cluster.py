"""What the command line asks of any cluster: launch a job, then follow or stop it."""

import logging
import signal
from typing import Protocol

from fastimagenet.errors import UserError, printable
from fastimagenet.launchers import code
from fastimagenet.launchers.checks import check_job, require_same_run
from fastimagenet.launchers.config import Cluster, Ec2, Slurm, Ssh
from fastimagenet.launchers.ec2.launch import Ec2Launcher
from fastimagenet.launchers.fleet import Fleet
from fastimagenet.launchers.job import Job, StatusRow
from fastimagenet.launchers.slurm import SlurmLauncher
from fastimagenet.launchers.ssh_launcher import SshLauncher
from fastimagenet.recipe import Recipe, dump_recipe, override_warnings
from fastimagenet.runs.locate import find_run_info, recipe_of_run
from fastimagenet.storage import location_of

log = logging.getLogger(__name__)

# Names the doctor's job, for `launch status` and `launch stop`.
DOCTOR_RUN = "fastimagenet-doctor"


class Launcher(Protocol):
    """One run on one cluster."""

    def launch(self, job: Job, *, detach: bool) -> None:
        """Start `job`. Without `detach`, print its logs until it ends, and raise unless it has finished."""

    def dry_run(self, job: Job, *, detach: bool) -> None:
        """Check what `launch` would check, print what it would do, and change nothing."""

    def status(self) -> list[StatusRow]:
        """Return how the run stands on each machine, and copy RUN back if it has ended."""

    def logs(self, *, follow: bool) -> None: ...

    def stop(self) -> None:
        """Make the ranks save and stop, copy RUN back, and release whatever is rented."""


def launch(cluster: Cluster, job: Job, *, detach: bool, dry_run: bool) -> None:
    job = _checked(cluster, job)
    stop_on_hang_up()
    launcher = launcher_for(cluster, job.run)
    if dry_run:
        launcher.dry_run(job, detach=detach)
        for line in code.describe(job.user_files):
            print(printable(line))
    else:
        launcher.launch(job, detach=detach)


def launcher_for(cluster: Cluster, run: str | None) -> Launcher:
    """Without `run`, which only EC2 allows, the launcher can stop all runs in the region."""
    run = run and location_of(run).address  # a job is found by its RUN, so that needs one spelling
    if isinstance(cluster, Ec2):
        return Ec2Launcher(cluster, run)
    if not isinstance(cluster, Ssh | Slurm):
        raise UserError("A run on this machine is an ordinary process. Ctrl-C or SIGTERM saves and stops it.")
    if not run:
        raise UserError("--all is for EC2. Give RUN.")
    return SlurmLauncher(cluster, run) if isinstance(cluster, Slurm) else SshLauncher(Fleet.listed(cluster), run)


def job_on(cluster: Cluster, job: Job, recipe: Recipe) -> Job:
    """Return `job` with all that the cluster's machines need."""
    return job.but(
        data=location_of(job.data).address,
        schedule="",
        overrides=None,
        epochs=None,
        recipe=dump_recipe(recipe),
        user_files=code.collect(recipe),
        env=cluster.environment(),
        **cluster.model_dump(include={"gpus", "procs", "port", "max_restarts"}),
    )


def stop_on_hang_up() -> None:
    """Make closing the terminal or a plain kill stop the nodes and release what is rented, as Ctrl-C does."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
            signal.signal(number, signal.default_int_handler)


def _checked(cluster: Cluster, job: Job) -> Job:
    """Return the job to send, once all is checked that can be checked here."""
    recipe = recipe_of_run(job.run, job.schedule, job.overrides or (), job.epochs)
    for warning in override_warnings(job.schedule, job.overrides or ()):
        log.warning("%s", warning)
    job = job_on(cluster, job, recipe)
    trains = job.command == "train"
    job = job.but(run=location_of(job.run).address) if trains else job.but(run=DOCTOR_RUN, marked=True, max_restarts=0)
    if isinstance(cluster, Ec2) and not location_of(job.data).remote:
        raise UserError("On EC2, DATA must be on S3. Copy the store there with `aws s3 sync`, and give its address.")
    # Hosts of your own may have other files, or reach an S3 that this machine cannot, and check for themselves.
    if not isinstance(cluster, Ssh):
        check_job(job, recipe, cluster.processes())
    elif (
        trains
        and not (location_of(job.run).remote or location_of(job.data).remote)
        and (info := find_run_info(job.run))
    ):
        require_same_run(job, recipe, info, None)
    return job
