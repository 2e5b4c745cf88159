"""A run on EC2 from first request to last: whatever happens in between, the machines are given back."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastimagenet.errors import UserError, some_of
from fastimagenet.files import sole_writer, state_folder
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.checks import Site, survey
from fastimagenet.launchers.ec2.cloud import Cloud
from fastimagenet.launchers.ec2.fleet import Ec2Fleet
from fastimagenet.launchers.ec2.resources import OVER_MARK, Resources
from fastimagenet.launchers.job import Job, job_name
from fastimagenet.launchers.run_copies import NotSavedError
from fastimagenet.launchers.ssh_launcher import Supervisor, describe_commands
from fastimagenet.processes import undisturbed
from fastimagenet.runs.locate import absolute, is_finished
from fastimagenet.storage.s3 import is_s3

log = logging.getLogger(__name__)


def launch_on_ec2(cluster: Ec2, job: Job, *, detach: bool, dry_run: bool) -> None:
    cloud = Cloud(cluster.region, dry_run=dry_run)
    resources = Resources(cloud, cluster, job_name(absolute(job.run)))
    if resources.instances():
        raise UserError(f"{job.run} already has instances. See `launch status`, or release them with `launch stop`.")
    site = survey(cloud, cluster, job, detach=detach)
    if is_finished(job.run):
        log.info("%s is already finished; nothing to do.", job.run)
        return
    if is_s3(job.run):
        # While the launcher is attached, it may want the machines again after anything but the finish.
        job = job.model_copy(update={"mark_when_over": OVER_MARK, "mark_only_when_finished": not detach})
    fleet = Ec2Fleet(resources, cluster, _known_hosts(), site)
    if dry_run:
        _describe(resources, fleet, site, cluster, job)
        return
    if job.command == "train" and not is_s3(job.run):
        with sole_writer(Path(job.run).expanduser()):
            pass  # RUN will have to be written here in the end
    _known_hosts().parent.mkdir(parents=True, exist_ok=True)
    resources.release()  # the groups of a detached run that has ended
    resources.claim(site)
    with releasing(resources, unless_all_goes_well=detach):
        resources.open_ports_and_place(site)
        fleet.fill()
        Supervisor(fleet, job.run).launch(job, detach=detach)


@contextmanager
def releasing(resources: Resources, *, unless_all_goes_well: bool = False) -> Iterator[None]:
    """Give everything back afterwards, except a machine that has the only copy of RUN."""
    release = True
    try:
        yield
        release = not unless_all_goes_well
    except NotSavedError as error:
        release, kept = False, [host.name for host in error.hosts]
        if others := [each["InstanceId"] for each in resources.instances() if each["InstanceId"] not in kept]:
            resources.terminate(others)
        raise UserError(
            f"{error}\nTo keep the run, {some_of(kept)} is STILL RUNNING, until max_hours are up. "
            "`launch stop CLUSTER.toml RUN` fetches it and releases the rest; --all in place of RUN gives it up."
        ) from None
    finally:
        if release:
            with undisturbed("Still releasing the machines."):
                resources.release()


def rented_for(cluster: Ec2, run: str | None) -> tuple[Resources, Ec2Fleet]:
    """What a run has rented, found by its tag; without a run, what all have."""
    resources = Resources(Cloud(cluster.region), cluster, run and job_name(absolute(run)))
    _known_hosts().parent.mkdir(parents=True, exist_ok=True)
    return resources, Ec2Fleet(resources, cluster, _known_hosts()).find()


def _describe(resources: Resources, fleet: Ec2Fleet, site: Site, cluster: Ec2, job: Job) -> None:
    resources.claim(site)
    resources.open_ports_and_place(site)
    resources.rent(site, cluster.nodes, round(60 * cluster.max_hours))
    instances = ({"InstanceId": f"node{n}", "PrivateIpAddress": f"node{n}"} for n in range(cluster.nodes))
    fleet.hosts = [fleet.host_for(each) for each in instances]
    print(*(shlex.join(host.ssh_command(fleet.install_command())) for host in fleet.hosts), sep="\n")
    print(*describe_commands(fleet, job), sep="\n")
    resources.describe_release()


def _known_hosts() -> Path:
    return state_folder() / "ec2_known_hosts"
