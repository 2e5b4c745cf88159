"""Rented instances as a fleet: found in any zone, given this installation's code, and replaced when taken away."""

import logging
import math
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from fastimagenet.errors import LostPeerError, StoppedError, TransientError, UserError, printable, some_of
from fastimagenet.launchers.code import as_tarball
from fastimagenet.launchers.ec2.cloud import CloudError
from fastimagenet.launchers.ec2.resources import ANY_STATE, POLL_SECONDS, Resources
from fastimagenet.launchers.ec2.scripts import (
    CODE,
    LOCAL_RUN,
    WANTED_MARK,
    WARNING_MARK,
    install_script,
    python_on_instances,
    user_data,
)
from fastimagenet.launchers.ec2.site import Reservation, Site, as_utc, network_interfaces
from fastimagenet.launchers.fleet import Fleet
from fastimagenet.launchers.ssh import DryRunHost, Host, on_all
from fastimagenet.storage import location_of
from fastimagenet.utils.files import state_folder

log = logging.getLogger(__name__)

RETRY_SECONDS = 30.0
_NOT_OFFERED = "Unsupported"  # waiting does not change this one
_REFUSALS = {
    "InsufficientInstanceCapacity": "EC2 has too few",
    "InsufficientCapacity": "EC2 has too few",
    "UnfulfillableCapacity": "EC2 has too few",
    "InsufficientFreeAddressesInSubnet": "the subnet is out of addresses",
    "ReservationCapacityExceeded": "other instances are using the reservation",
    "SpotMaxPriceTooLow": "spot capacity is too dear",
    "MaxSpotInstanceCountExceeded": "your spot quota is used up",
    "VcpuLimitExceeded": "your vCPU quota is used up",
    _NOT_OFFERED: "EC2 does not offer this set-up",
}
# The largest types, and bare-metal ones, can take 20 minutes to boot.
BOOT_SECONDS = 1800
INSTALL_SECONDS = 2400
# The job saves and stops this long before its machines end themselves, which leaves time to fetch RUN.
MARGIN_SECONDS = 600
REMINDER_SECONDS = 60.0


class Ec2Fleet(Fleet):
    """The instances that a run has, as `launch status`, `logs` and `stop` see them."""

    def __init__(self, resources: Resources) -> None:
        super().__init__([], resources.cluster.wait_seconds)
        self._resources = resources
        self._cluster = resources.cluster
        if not resources.cloud.dry_run:
            state_folder().mkdir(parents=True, exist_ok=True)

    def find(self) -> Self:
        self.hosts = [self._host_for(each) for each in self._resources.instances(["running"]).values()]
        return self

    def run_on_hosts(self, run: str) -> str:
        return run if location_of(run).remote else LOCAL_RUN  # the user's own path means nothing there

    def is_gone(self, host: Host) -> bool:
        try:
            return host.name not in self._resources.instances(["running"])
        except CloudError:
            return False  # it may be this machine that has lost its network

    def _host_for(self, instance: dict[str, Any]) -> Host:
        cluster = self._cluster
        name = instance["InstanceId"]
        address = instance.get("PublicIpAddress") if cluster.public_ip else None
        # A new machine's key cannot be known beforehand. It is kept by instance, since addresses are reused.
        known = str(state_folder() / "ec2_known_hosts").replace("%", "%%")
        options = ("StrictHostKeyChecking=accept-new", f'UserKnownHostsFile="{known}"', f"HostKeyAlias={name}")
        return (DryRunHost if self._resources.cloud.dry_run else Host)(
            name,
            f"{cluster.user}@{address or instance['PrivateIpAddress']}",
            ("env", f"PYTHONPATH={CODE}", python_on_instances(cluster), "-m", "fastimagenet"),
            (*cluster.ssh_options, *(word for option in options for word in ("-o", option))),
        )


class RentingFleet(Ec2Fleet):
    """A launch's instances, which it rents in each zone in turn, installs and replaces."""

    is_rented = True

    def __init__(self, resources: Resources, site: Site) -> None:
        super().__init__(resources)
        self._site = site
        self._subnet = site.subnets[0]
        self._deadline = math.inf  # when the instances end themselves; known once the first are rented
        self._boot_deadline = 0.0
        self._installed: set[Host] = set()

    @contextmanager
    def kept_alive(self) -> Iterator[None]:
        """While open, instances without a job do not end themselves, however long they wait for the others."""
        closed = threading.Event()

        def remind(host: Host) -> None:
            with suppress(UserError), host.run(["touch", WANTED_MARK], REMINDER_SECONDS) as remote:
                remote.finish()

        def keep_reminding() -> None:
            while not closed.wait(REMINDER_SECONDS):
                for host in self.hosts:  # in threads, so that silent hosts do not delay the rest
                    threading.Thread(target=remind, args=(host,), daemon=True).start()

        threading.Thread(target=keep_reminding, daemon=True).start()
        try:
            yield
        finally:
            closed.set()

    def prepare(self) -> None:
        """Rent what is lacking, wait until it answers, and install."""
        if lacking := self._cluster.nodes - len(self.hosts):
            self._wait_until_running(self._rent(lacking))
        new = [host for host in self.hosts if host not in self._installed]
        if silent := self.wait_for(new):
            # If ssh has never got into any, a replacement would fare no better.
            is_hopeless = len(silent) == len(self.hosts) and not (self._installed or any(map(self.is_gone, silent)))
            self.give_up(list(silent))
            raise (UserError if is_hopeless else TransientError)(self._explain_silence(silent))
        if new:
            log.info("Installing fastimagenet on %s.", some_of(host.name for host in new))
            on_all(new, self._install)

    def recover(self, ranks: int, processes_each: int) -> None:
        if self._resources.is_cancelled():
            raise StoppedError
        if self.has_ended_itself():
            raise LostPeerError(
                "The run ended while this machine was out of touch, and its instances shut down. "
                "`launch status` shows why, and the same command resumes it."
            )
        self.give_up([host for host in self.hosts if self.is_gone(host)])
        silent = self.wait_for(self.hosts)
        if len(silent) == len(self.hosts) and not all(map(self.is_gone, silent)):
            raise LostPeerError(
                f"EC2 says that the instances are running, but ssh reaches none. Check that ssh_from "
                f"({self._cluster.ssh_from}) still covers this machine."
            )
        self.give_up(list(silent))
        if self.seconds_left() < MARGIN_SECONDS:
            raise LostPeerError("A machine was lost shortly before the time is up. The same command resumes the run.")
        self.prepare()

    def give_up(self, hosts: Sequence[Host]) -> None:
        super().give_up(hosts)
        if hosts:
            self._resources.terminate(self._resources.instances().keys() & {host.name for host in hosts})

    def has_ended_itself(self) -> bool:
        return self._resources.have_ended_themselves([host.name for host in self.hosts])

    def are_booting(self, hosts: Sequence[Host]) -> bool:
        new = [host.name for host in hosts if host not in self._installed]
        return bool(new) and time.monotonic() < self._boot_deadline and self._resources.are_initializing(new)

    def seconds_left(self) -> int:
        return max(round(self._deadline - time.time()) - MARGIN_SECONDS, 1)

    def _wait_until_running(self, rented: list[str]) -> None:
        self._boot_deadline = time.monotonic() + max(BOOT_SECONDS, self.wait_seconds)
        while True:
            listed = self._resources.instances(ANY_STATE).values()
            started = [each for each in listed if each["InstanceId"] in rented and each["State"]["Name"] != "pending"]
            if len(started) == len(rented):
                break
            if time.monotonic() > self._boot_deadline:
                raise UserError(f"EC2 did not start the instances within {BOOT_SECONDS // 60} minutes. Try again.")
            time.sleep(POLL_SECONDS)
        self.hosts += [self._host_for(each) for each in started if each["State"]["Name"] == "running"]
        for each in started:
            if each["State"]["Name"] != "running":
                reason = each.get("StateReason", {}).get("Message", "it gave no reason")
                raise TransientError(f"EC2 ended {each['InstanceId']} while it was starting: {reason.rstrip('.')}.")

    def _explain_silence(self, silent: Mapping[Host, UserError]) -> str:
        cluster = self._cluster
        said = str(next(iter(silent.values())))
        if "Permission denied" in said:
            advice = f"Check that ssh has the private key of {cluster.key_name}, and that the user is {cluster.user}."
        else:
            advice = (
                f"Check that ssh_from ({cluster.ssh_from}) covers this machine, and that it has a route to the subnet. "
                "If the image is slow to start sshd, raise wait_seconds."
            )
        return f"ssh did not get into {some_of(host.name for host in silent)}. {advice}\n{said}"

    def _install(self, host: Host) -> None:
        script = install_script(self._cluster, self._site.stages_on_nvme)
        with host.run(["sh", "-c", script], INSTALL_SECONDS) as remote:
            remote.send(as_tarball())
            for line in remote.finish().splitlines():
                if line.startswith(WARNING_MARK):
                    log.warning("%s: %s", host.name, printable(line.removeprefix(WARNING_MARK)))
        self._installed.add(host)

    def _rent(self, count: int) -> list[str]:
        """Start `count` instances, all or none, and return their ids. It waits while EC2 has none."""
        cluster = self._cluster
        replacing = self._deadline < math.inf
        patience = max(60 * cluster.capacity_wait_minutes, cluster.wait_seconds * replacing)
        give_up_at = min(time.time() + patience, self._deadline - 2 * MARGIN_SECONDS)
        said = ""
        # A replacement has to be in the zone of those that remain, since EFA does not cross zones.
        subnets = [self._subnet] if count < cluster.nodes else list(self._site.subnets)
        refusals: dict[str, str] = {}
        while True:
            for subnet in list(subnets):
                try:
                    if self._reservation_has_started():
                        return self._rent_in(subnet, count)
                    refusals[subnet["AvailabilityZone"]] = "the reservation has not started"
                except CloudError as error:
                    if error.code not in _REFUSALS:
                        raise
                    refusals[subnet["AvailabilityZone"]] = f"{_REFUSALS[error.code]} ({error.code})"
                    if error.code == _NOT_OFFERED:
                        subnets.remove(subnet)
                        if not subnets and len(set(refusals.values())) == 1:
                            raise
            why = f"{count} {cluster.instance_type}: " + "; ".join(
                f"in {zone}, {each}" for zone, each in refusals.items()
            )
            if not subnets or time.time() >= give_up_at:
                raise UserError(
                    f"Could not rent {why}. Raise capacity_wait_minutes, or try fewer nodes, another region or a "
                    "reservation."
                )
            if why != said:
                log.info("Waiting up to %d minutes for %s.", math.ceil((give_up_at - time.time()) / 60), said := why)
            time.sleep(max(min(RETRY_SECONDS, give_up_at - time.time()), 0))
            if self._resources.is_cancelled():
                raise StoppedError("`launch stop` or another launch of this run has ended the wait.")

    def _reservation_has_started(self) -> bool:
        if not self._cluster.reservation or self._resources.cloud.dry_run:
            return True
        reservation = Reservation.find(self._resources.cloud, self._cluster.reservation)
        reservation.check(self._cluster)  # it may have failed, or come to its end, during the wait
        return reservation.is_active

    def _rent_in(self, subnet: dict[str, Any], count: int) -> list[str]:
        block_end = self._site.reservation and self._site.reservation.ends_at()
        latest = time.time() + 3600 * (self._cluster.max_hours or math.inf)
        is_first = self._deadline == math.inf
        deadline = min(latest, block_end or math.inf) if is_first else self._deadline
        rented = self._resources.run_instances(self._request(subnet, count, deadline))
        self._subnet = subnet
        self._deadline = deadline
        log.info("Rented %s in %s.", some_of(rented), subnet["AvailabilityZone"])
        if is_first:
            log.info("The run saves and stops by %s at the latest.", as_utc(deadline - MARGIN_SECONDS))
        return rented

    def _request(self, subnet: dict[str, Any], count: int, deadline: float) -> dict[str, Any]:
        cluster = self._cluster
        site = self._site
        resources = self._resources
        in_network = {"SubnetId": subnet["SubnetId"], "Groups": [resources.security_group], "DeleteOnTermination": True}
        disk = {"VolumeSize": cluster.disk_gb, "VolumeType": "gp3", "Iops": 6000, "Throughput": 1000}
        tagged = ("instance", "volume", "network-interface", *["spot-instances-request"] * cluster.spot)
        request: dict[str, Any] = {
            "ImageId": site.image["ImageId"],
            "InstanceType": cluster.instance_type,
            "MinCount": count,
            "MaxCount": count,
            "KeyName": cluster.key_name,
            "IamInstanceProfile": {"Name": cluster.instance_profile},
            "NetworkInterfaces": [each | in_network for each in network_interfaces(cluster, site.kind)],
            "BlockDeviceMappings": [
                {"DeviceName": site.image["RootDeviceName"], "Ebs": disk | {"DeleteOnTermination": True}}
            ],
            "MetadataOptions": {"HttpTokens": "required"},
            "InstanceInitiatedShutdownBehavior": "terminate",
            "UserData": user_data(cluster, deadline),
            "ClientToken": uuid.uuid4().hex,  # so that a request which boto3 repeats rents nothing twice
            "TagSpecifications": resources.tags(*tagged),
        }
        if site.reservation:  # which has its own place, and cannot join a new placement group
            return request | site.reservation.launch_keys()
        can_cluster = "cluster" in site.kind.get("PlacementGroupInfo", {}).get("SupportedStrategies", ())
        if can_cluster and cluster.nodes > 1 and (group := resources.placement_group(subnet["AvailabilityZone"])):
            request["Placement"] = {"GroupName": group}
        if cluster.spot:
            request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "one-time"}}
        return request
