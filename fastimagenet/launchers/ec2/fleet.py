"""Rented instances as a fleet: given this installation's code, and replaced when they are taken away."""

import logging
import math
import shlex
import time
from pathlib import Path
from typing import Any

from fastimagenet.errors import LostPeerError, StoppedError, UserError, some_of
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.checks import Site
from fastimagenet.launchers.ec2.cloud import CloudError
from fastimagenet.launchers.ec2.resources import POLL_SECONDS, Resources
from fastimagenet.launchers.fleet import Fleet
from fastimagenet.launchers.package import as_tarball, pinned_requirements
from fastimagenet.launchers.ssh import Host, on_all
from fastimagenet.storage.s3 import is_s3

CODE, ENVIRONMENT = "fastimagenet-code", "fastimagenet-env"  # in the nodes' home folders
INSTALL_SECONDS = 1800
# The job saves and stops this long before its machines end themselves, which leaves time to fetch RUN.
MARGIN_SECONDS = 600
_NO_CAPACITY = ("InsufficientInstanceCapacity", "MaxSpotInstanceCountExceeded", "SpotMaxPriceTooLow")

log = logging.getLogger(__name__)


class Ec2Fleet(Fleet):
    def __init__(self, resources: Resources, cluster: Ec2, known_hosts: Path, site: Site | None = None) -> None:
        super().__init__([], cluster.wait_seconds)
        self._resources, self._cluster, self._known_hosts, self._site = resources, cluster, known_hosts, site
        self._deadline = time.time() + 3600 * cluster.max_hours

    def find(self) -> "Ec2Fleet":
        self.hosts = [self.host_for(each) for each in self._resources.instances(["running"])]
        return self

    def fill(self) -> None:
        """Rent what is lacking, wait until it answers, and install."""
        assert self._site
        count = self._cluster.nodes - len(self.hosts)
        rented = self._resources.rent(self._site, count, math.ceil((self._deadline - time.time()) / 60))
        log.info("Rented %s.", some_of(rented))
        deadline = time.monotonic() + self.wait_seconds
        while len(new := [host for host in self.find().hosts if host.name in rented]) < count:
            if time.monotonic() > deadline:
                raise UserError(f"The instances were not running within {self.wait_seconds} s. Raise wait_seconds.")
            time.sleep(POLL_SECONDS)
        if silent := self.wait_for(new):
            raise UserError(
                f"ssh did not get into {some_of(host.name for host in silent)} within {self.wait_seconds} s. "
                f"Check that ssh_from ({self._cluster.ssh_from}) covers this machine, and that ssh has the key "
                f"{self._cluster.key_name}."
            )
        log.info("Installing fastimagenet on them.")
        on_all(new, self._install)

    def run_on_hosts(self, run: str) -> str:
        return run if is_s3(run) else "run"  # the user's own path means nothing there

    def is_gone(self, host: Host) -> bool:
        try:
            return host.name not in [each["InstanceId"] for each in self._resources.instances(["running"])]
        except CloudError:
            return False  # it may be this machine that has lost its network

    def seconds_left(self) -> int:
        return max(round(self._deadline - time.time()) - MARGIN_SECONDS, 1)

    def recover(self, ranks: int, processes_each: int) -> None:
        if self._resources.is_cancelled():
            raise StoppedError
        if silent := self.wait_for(self.find().hosts):
            if silent == self.hosts:
                raise LostPeerError(
                    f"EC2 says that the instances are running, but ssh reaches none. Check that ssh_from "
                    f"({self._cluster.ssh_from}) still covers this machine."
                )
            self._resources.terminate([host.name for host in silent])
            self.hosts = [host for host in self.hosts if host not in silent]
        deadline = time.monotonic() + self.wait_seconds
        while len(self.hosts) < self._cluster.nodes:
            if self.seconds_left() < MARGIN_SECONDS:
                raise LostPeerError("A machine was lost close to max_hours. Run the same command again to resume.")
            try:
                self.fill()
            except CloudError as error:
                if error.code not in _NO_CAPACITY or time.monotonic() > deadline:
                    raise
                log.info("No replacement is to be had yet (%s).", error.code)
                time.sleep(6 * POLL_SECONDS)

    def host_for(self, instance: dict[str, Any]) -> Host:
        cluster, name = self._cluster, instance["InstanceId"]
        address = instance.get("PublicIpAddress") if cluster.public_ip else None
        # A new machine's key cannot be known beforehand. It is kept by instance, since addresses are reused.
        known = str(self._known_hosts).replace("%", "%%")
        options = ("StrictHostKeyChecking=accept-new", f'UserKnownHostsFile="{known}"', f"HostKeyAlias={name}")
        return Host(
            name,
            f"{cluster.user}@{address or instance['PrivateIpAddress']}",
            ("env", f"PYTHONPATH={CODE}", cluster.python or f"{ENVIRONMENT}/bin/python", "-m", "fastimagenet"),
            (*cluster.ssh_options, *(word for option in options for word in ("-o", option))),
        )

    def install_command(self) -> list[str]:
        """Unpacks the package from stdin, and installs the versions of its requirements that this machine has."""
        steps = [f"mkdir -p {CODE}", f"tar -xzf - --no-same-owner -C {CODE}"]
        if not self._cluster.python:
            venv, apt = f"python3 -m venv {ENVIRONMENT}", "sudo apt-get -q -o DPkg::Lock::Timeout=300"
            steps.append(f"({venv} || ({apt} update && {apt} install -y python3-venv && {venv}))")
        python = self._cluster.python or f"{ENVIRONMENT}/bin/python"
        steps.append(shlex.join([python, "-m", "pip", "install", "--quiet", *pinned_requirements()]))
        return ["sh", "-c", " && ".join(steps)]

    def _install(self, host: Host) -> None:
        with host.run(self.install_command(), INSTALL_SECONDS) as remote:
            remote.send(as_tarball())
            remote.finish()
