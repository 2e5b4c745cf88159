"""What the command line asks of any cluster: make a job, then launch, follow or stop it."""

import logging
import signal
from collections.abc import Mapping
from typing import Any, Literal, Protocol

from fastimagenet.errors import UserError, printable
from fastimagenet.launchers import config, user_files
from fastimagenet.launchers.ec2.launch import Ec2Launcher
from fastimagenet.launchers.fleet import Fleet
from fastimagenet.launchers.job import HostState, Job
from fastimagenet.launchers.slurm import SlurmLauncher
from fastimagenet.launchers.ssh_launcher import SshLauncher
from fastimagenet.runs.locate import find_run_info, find_store
from fastimagenet.schedule import dump_recipe, load_recipe, override_warnings
from fastimagenet.storage import location_of

# Names the doctor's job, for `launch status` and `launch stop`.
DOCTOR_RUN = "fastimagenet-doctor"

log = logging.getLogger(__name__)


class Launcher(Protocol):
    """One run on one cluster."""

    def launch(self, job: Job, *, detach: bool) -> None:
        """Start `job`. Without `detach`, print its logs until it ends, and raise unless it has finished."""

    def dry_run(self, job: Job, *, detach: bool) -> None:
        """Print what `launch` would do."""

    def status(self) -> list[HostState]:
        """Return how the run stands on each machine, and copy RUN back if it has ended."""

    def logs(self, *, follow: bool) -> None: ...

    def stop(self) -> None:
        """Make the ranks save and stop, copy RUN back, and release whatever is rented."""


def launcher_for(cluster: config.Cluster, run: str | None) -> Launcher:
    """Without `run`, which only EC2 allows, the launcher can stop all runs in the region."""
    run = run and location_of(run).address  # a job is found by its RUN, so that needs one spelling
    if isinstance(cluster, config.Ec2):
        return Ec2Launcher(cluster, run)
    if not isinstance(cluster, config.Ssh | config.Slurm):
        raise UserError("A run on this machine is an ordinary process. Ctrl-C or SIGTERM saves and stops it.")
    if not run:
        raise UserError("--all is for EC2. Give RUN.")
    return SlurmLauncher(cluster, run) if isinstance(cluster, config.Slurm) else SshLauncher(Fleet.listed(cluster), run)


def launch(cluster: config.Cluster, job: Job, *, detach: bool, dry_run: bool) -> None:
    # Closing the terminal or a plain kill stops the nodes and releases what is rented, as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
            signal.signal(number, signal.default_int_handler)
    launcher = launcher_for(cluster, job.run)
    if dry_run:
        launcher.dry_run(job, detach=detach)
        for line in user_files.describe(job.user_files):
            print(printable(line))
    else:
        launcher.launch(job, detach=detach)


def make_job(
    cluster: config.Cluster, command: Literal["train", "doctor"], given: Mapping[str, Any], options: list[str]
) -> Job:
    """Check what can be checked here. `given` are the command's parsed arguments, and `options` those to pass on."""
    doctor, overrides = command == "doctor", given["overrides"] or ()
    recipe = load_recipe(given["schedule"], overrides, given["epochs"])
    for warning in override_warnings(given["schedule"], overrides):
        log.warning("%s", warning)
    job = Job(
        command=command,
        data=location_of(given["data"]).address,
        run=DOCTOR_RUN if doctor else location_of(given["out"]).address,
        recipe=dump_recipe(recipe),
        user_files=user_files.collect(recipe),
        options=options + ["--marked"] * doctor,
        timeout=given["timeout"],
        env=cluster.environment(),
        max_restarts=0 if doctor else cluster.max_restarts,
        **cluster.model_dump(include={"gpus", "procs", "port"}),
    )
    own_hosts = isinstance(cluster, config.Ssh)
    if not own_hosts and ":" not in recipe.arch:
        from fastimagenet.models.build import require_known

        require_known(recipe.arch)  # before a queue or a bill
    # Hosts of your own may reach an S3 that this machine cannot, and check for themselves.
    checks_here = not (own_hosts and (job.run_on_s3 or job.data_on_s3))
    if checks_here and not doctor and (info := find_run_info(job.run)) and not given["rescale"]:
        info.require_same(job.run, recipe, given["seed"], find_store(job.data).fingerprint if job.data_on_s3 else None)
    return job
