"""A run on EC2 from first request to last: whatever happens in between, the machines are given back."""

import logging
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastimagenet.errors import UserError
from fastimagenet.files import state_folder
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.cloud import Cloud
from fastimagenet.launchers.ec2.fleet import Ec2Fleet
from fastimagenet.launchers.ec2.resources import OVER_MARK, Resources
from fastimagenet.launchers.ec2.survey import survey
from fastimagenet.launchers.job import Job, job_name
from fastimagenet.launchers.supervisor import Supervisor, describe_commands
from fastimagenet.remote.s3 import is_s3

log = logging.getLogger(__name__)


def launch_on_ec2(cluster: Ec2, job: Job, *, detach: bool, dry_run: bool) -> None:
    cloud = Cloud(cluster.region, dry_run=dry_run)
    resources = Resources(cloud, cluster, _name(job.run))
    if resources.instances():
        raise UserError(f"{job.run} already has instances. See `launch status`, or release them with `launch stop`.")
    site = survey(cloud, cluster, job, detach=detach)
    job = job.model_copy(update={"mark_when_over": OVER_MARK if detach else None})
    fleet = Ec2Fleet(resources, cluster, _known_hosts(), site)
    if not dry_run:
        resources.release()  # the groups of a detached run that has ended
    resources.claim(site)
    if dry_run:
        resources.open_ports_and_place(site)
        resources.rent(site, cluster.nodes, round(60 * cluster.max_hours))
        instances = ({"InstanceId": f"node{n}", "PrivateIpAddress": f"node{n}"} for n in range(cluster.nodes))
        fleet.hosts = [fleet.host_for(each) for each in instances]
        print(*(shlex.join(host.ssh_command(fleet.install_command())) for host in fleet.hosts), sep="\n")
        print(*describe_commands(fleet, job), sep="\n")
        return resources.describe_release()
    keep = False
    try:
        _known_hosts().parent.mkdir(parents=True, exist_ok=True)
        resources.open_ports_and_place(site)
        fleet.fill()
        Supervisor(fleet, job.run).launch(job, detach=detach)
        keep = detach
    finally:
        if not keep:
            with _undisturbed():
                resources.release()
    return None


def rented_for(cluster: Ec2, run: str | None) -> tuple[Resources, Ec2Fleet]:
    """What a run has rented, found by its tag; without a run, what all have."""
    resources = Resources(Cloud(cluster.region), cluster, run and _name(run))
    _known_hosts().parent.mkdir(parents=True, exist_ok=True)
    return resources, Ec2Fleet(resources, cluster, _known_hosts()).find()


def _name(run: str) -> str:
    return job_name(run if is_s3(run) else str(Path(run).expanduser().resolve()))


def _known_hosts() -> Path:
    return state_folder() / "ec2_known_hosts"


@contextmanager
def _undisturbed() -> Iterator[None]:
    """An impatient second Ctrl-C must not leave machines running."""
    before = signal.signal(signal.SIGINT, lambda *_: log.info("Still releasing the machines."))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
