"""Running a job on EC2. The instances are released however it ends."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastimagenet.errors import UserError, some_of
from fastimagenet.files import sole_writer, state_folder
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.checks import Site, check_launch
from fastimagenet.launchers.ec2.cloud import Cloud
from fastimagenet.launchers.ec2.fleet import Ec2Fleet
from fastimagenet.launchers.ec2.resources import OVER_MARK, Resources
from fastimagenet.launchers.job import HostState, Job, job_name
from fastimagenet.launchers.run_copies import NotSavedError
from fastimagenet.launchers.ssh_launcher import SshLauncher
from fastimagenet.processes import undisturbed
from fastimagenet.runs.locate import absolute, is_finished

log = logging.getLogger(__name__)


class Ec2Launcher:
    def __init__(self, cluster: Ec2, run: str | None) -> None:
        """Without `run`, it can only stop, and then releases what any run has in the region."""
        self._cluster, self._run = cluster, run or ""
        self._resources = Resources(Cloud(cluster.region), cluster, run and job_name(absolute(run)))

    def launch(self, job: Job, *, detach: bool) -> None:
        resources = self._resources
        if not (site := self._check(job, detach)):
            return
        if job.command == "train" and not job.run_on_s3:
            with sole_writer(Path(job.run).expanduser()):
                pass  # RUN will have to be written here in the end
        fleet = self._fleet(site)
        resources.release()  # the groups of a detached run that has ended
        resources.claim(site)
        with self._releasing(only_on_failure=detach):
            resources.open_ports_and_place(site)
            fleet.fill()
            SshLauncher(fleet, job.run).launch(_with_shutdown(job, detach), detach=detach)

    def dry_run(self, job: Job, *, detach: bool) -> None:
        resources, cluster = self._resources, self._cluster
        resources.cloud.dry_run = True
        if not (site := self._check(job, detach)):
            return
        resources.claim(site)
        resources.open_ports_and_place(site)
        resources.rent(site, cluster.nodes, round(60 * cluster.max_hours))
        fleet = Ec2Fleet(resources, cluster, _known_hosts())
        instances = ({"InstanceId": f"node{n}", "PrivateIpAddress": f"node{n}"} for n in range(cluster.nodes))
        fleet.hosts = [fleet.host_for(each) for each in instances]
        print(*(shlex.join(host.ssh_command(fleet.install_command())) for host in fleet.hosts), sep="\n")
        SshLauncher(fleet, job.run).dry_run(_with_shutdown(job, detach), detach=detach)
        resources.describe_release()

    def status(self) -> list[HostState]:
        rows = SshLauncher(self._fleet().find(), self._run).status()
        self._resources.report_use()
        return rows

    def logs(self, *, follow: bool) -> None:
        SshLauncher(self._fleet().find(), self._run).logs(follow=follow)

    def stop(self) -> None:
        fleet = self._fleet().find()
        with self._releasing():
            self._resources.cancel()
            if self._run:
                SshLauncher(fleet, self._run).stop()

    def _check(self, job: Job, detach: bool) -> Site | None:
        """Return where and how to rent, or None if the run is already finished."""
        if self._resources.instances():
            raise UserError(
                f"{job.run} already has instances. See `launch status`, or release them with `launch stop`."
            )
        site = check_launch(self._resources.cloud, self._cluster, job, detach=detach)
        if is_finished(job.run):
            log.info("%s is already finished; nothing to do.", job.run)
            return None
        return site

    def _fleet(self, site: Site | None = None) -> Ec2Fleet:
        _known_hosts().parent.mkdir(parents=True, exist_ok=True)
        return Ec2Fleet(self._resources, self._cluster, _known_hosts(), site)

    @contextmanager
    def _releasing(self, *, only_on_failure: bool = False) -> Iterator[None]:
        """Release everything afterwards, except an instance that has the only copy of RUN."""
        resources, release = self._resources, True
        try:
            yield
            release = not only_on_failure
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


def _with_shutdown(job: Job, detach: bool) -> Job:
    """Make instances shut down after a job whose RUN is on S3. An attached launcher may reuse them after a failure."""
    shutdown = {"mark_when_over": OVER_MARK, "mark_only_when_finished": not detach}
    return job.model_copy(update=shutdown) if job.run_on_s3 else job


def _known_hosts() -> Path:
    return state_folder() / "ec2_known_hosts"
