"""Running a job on EC2. The instances are released however it ends."""

import logging
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fastimagenet.errors import LostPeerError, UserError, some_of
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.checks import check_launch
from fastimagenet.launchers.ec2.cloud import Cloud, DryRunCloud
from fastimagenet.launchers.ec2.fleet import Ec2Fleet, RentingFleet
from fastimagenet.launchers.ec2.resources import Resources, name_of
from fastimagenet.launchers.ec2.scripts import FIRST_ADDRESS, OVER_MARK, SCRATCH
from fastimagenet.launchers.ec2.site import Site
from fastimagenet.launchers.job import LAST_FAILURE, Job, StatusRow
from fastimagenet.launchers.ssh import only_warnings
from fastimagenet.launchers.ssh_launcher import NotSavedError, SshLauncher
from fastimagenet.runs.locate import is_finished
from fastimagenet.storage import location_of
from fastimagenet.storage.s3 import S3Prefix
from fastimagenet.utils.files import sole_writer, state_folder, user_path
from fastimagenet.utils.processes import undisturbed

log = logging.getLogger(__name__)


class Ec2Launcher:
    def __init__(self, cluster: Ec2, run: str | None, cloud: type[Cloud] = Cloud) -> None:
        """Without `run`, it can only stop, and then releases what any run has in the region."""
        self._cluster = cluster
        self._run = run or ""
        self._resources = Resources(cloud(cluster.region), cluster, run and name_of(run))

    def launch(self, job: Job, *, detach: bool) -> None:
        resources = self._resources
        if not (site := self._check(job, detach)):
            return
        if job.command == "train" and not (location_of(job.run).remote or resources.cloud.dry_run):
            with sole_writer(user_path(job.run)):
                pass  # RUN will have to be written here in the end
        fleet = RentingFleet(resources, site)
        resources.release()  # the groups of a detached run that has ended
        resources.claim(site.subnets[0]["VpcId"])
        with self._releasing(only_on_failure=detach), self._attending(fleet, job):
            resources.open_ports()
            if not resources.cloud.dry_run:  # from here on, giving up costs machines or a long wait for them
                resources.cloud.patience = self._cluster.wait_seconds
            launcher = SshLauncher(fleet, job.run)
            job = self._for_instances(job, site, detach)
            launcher.launch(job, detach=detach)
            if detach and self._cluster.spot and not resources.cloud.dry_run:
                log_file = state_folder() / f"{name_of(job.run)}.log"
                in_background(partial(self._supervise_detached, launcher, fleet, job), log_file)
                log.info("A process here replaces the instances that EC2 takes back, and logs to %s.", log_file)

    def dry_run(self, job: Job, *, detach: bool) -> None:
        with only_warnings():
            Ec2Launcher(self._cluster, self._run, DryRunCloud).launch(job, detach=detach)

    def status(self) -> list[StatusRow]:
        rows = SshLauncher(Ec2Fleet(self._resources).find(), self._run).status()
        self._resources.report_use()
        return rows

    def logs(self, *, follow: bool) -> None:
        SshLauncher(Ec2Fleet(self._resources).find(), self._run).logs(follow=follow)

    def stop(self) -> None:
        fleet = Ec2Fleet(self._resources).find()
        with self._releasing():
            self._resources.cancel()
            if self._run:
                SshLauncher(fleet, self._run).stop()

    def _supervise_detached(self, launcher: SshLauncher, fleet: RentingFleet, job: Job) -> None:
        """The instances cannot replace one another, since their profile need not allow renting."""
        with self._releasing(), self._attending(fleet, job):
            try:
                launcher.supervise_detached(job)
            except UserError as error:
                # Otherwise the instances have said why, or the run is no longer this launch's.
                if not (fleet.has_ended_itself() or self._resources.is_cancelled()):
                    S3Prefix.at(job.run).write(LAST_FAILURE, f"{time.ctime()}, {error}".encode())
                raise

    @contextmanager
    def _attending(self, fleet: RentingFleet, job: Job) -> Iterator[None]:
        try:
            with fleet.kept_alive():
                yield
        except LostPeerError:
            if not is_finished(job.run):  # as it may have while this machine slept
                raise

    def _check(self, job: Job, detach: bool) -> Site | None:
        """Return where and how to rent, or None if the run is already finished."""
        site = check_launch(self._resources.cloud, self._cluster, job, detach=detach)
        if self._resources.instances():  # asked last, since another launch may be waiting for its capacity
            raise UserError(
                f"{job.run} already has instances. See `launch status`, or release them with `launch stop`."
            )
        if is_finished(job.run):
            log.warning("%s is already finished; nothing to do.", job.run)
            return None
        return site

    def _for_instances(self, job: Job, site: Site, detach: bool) -> Job:
        job = job.model_copy()
        # boto3 takes its credentials from the instance, but not its region. It reads only the first of these.
        job.env = dict.fromkeys(("AWS_DEFAULT_REGION", "AWS_REGION"), self._cluster.region) | job.env
        if location_of(job.run).remote:
            # The instances can then shut down, though a launcher that stays reuses them after a failure.
            job.mark_when_over = OVER_MARK
            job.mark_only_when_finished = self._cluster.spot or not detach
        else:
            job.first_address_file = FIRST_ADDRESS
        if site.stages_on_nvme:
            job.env["FASTIMAGENET_SCRATCH"] = SCRATCH
        if self._cluster.spot and job.command == "train":
            job = job.with_options(watch_spot=True)
        return job

    @contextmanager
    def _releasing(self, *, only_on_failure: bool = False) -> Iterator[None]:
        """Release everything afterwards, except an instance that has the only copy of RUN."""
        resources = self._resources
        release = True
        try:
            yield
            release = not only_on_failure
        except NotSavedError as error:
            release = False
            kept = [host.name for host in error.hosts]
            resources.terminate(resources.instances().keys() - kept)
            raise UserError(
                f"{error}\nTo keep the run, {some_of(kept)} is STILL RUNNING, until its time is up. "
                "`launch stop CLUSTER.toml RUN` fetches it and releases the rest; --all in place of RUN gives it up."
            ) from None
        finally:
            if release:
                with undisturbed("Still releasing the machines."):
                    resources.release()


def in_background(work: Callable[[], None], log_file: Path) -> None:
    """Do `work` in a process that outlives this one and its terminal."""
    command = [sys.executable, "-u", "-m", "fastimagenet", "launch", "node", "background"]
    with log_file.open("ab") as output:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True)
    assert process.stdin
    with process.stdin:
        pickle.dump(work, process.stdin)
