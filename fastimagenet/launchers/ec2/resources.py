"""What a run rents. All of it carries the run's tag, by which it is found again from any machine."""

import datetime
import logging
import time
from collections.abc import Iterable
from typing import Any

from fastimagenet.errors import UserError, some_of
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.cloud import OUTAGES, UNKNOWN_GROUP, Cloud, CloudError
from fastimagenet.launchers.job import job_name
from fastimagenet.runs.locate import absolute

TAG = "fastimagenet-run"
CANCELLED_TAG = "fastimagenet-called-off"
# Refusals that go away: something is still in use or not yet listed, or another `launch stop` came first.
_TRANSIENT = (
    *("DependencyViolation", "InvalidPlacementGroup.InUse", "InvalidInstanceID.NotFound"),
    *UNKNOWN_GROUP,
    *OUTAGES,
)
_OWN_SHUTDOWN = "Client.InstanceInitiatedShutdown"
ALIVE = ["pending", "running", "stopping", "stopped"]
ANY_STATE = [*ALIVE, "shutting-down", "terminated"]
Instances = dict[str, dict[str, Any]]  # by id, oldest first
POLL_SECONDS = 5.0
RELEASE_SECONDS = 900

log = logging.getLogger(__name__)


def name_of(run: str) -> str:
    return job_name(absolute(run))


class Resources:
    def __init__(self, cloud: Cloud, cluster: Ec2, name: str | None) -> None:
        """Without a `name`, this covers the resources of every run."""
        self.cloud = cloud
        self.cluster = cluster
        self._name = name
        self._tagged = [{"Name": f"tag:{TAG}", "Values": [name]} if name else {"Name": "tag-key", "Values": [TAG]}]
        self.security_group = ""
        self._placement_by_zone: dict[str, str | None] = {}
        self._unlisted: set[str] = set()
        # Each instance that has been seen alive, with when it was launched and when last seen.
        self._lives: dict[str, tuple[datetime.datetime, datetime.datetime]] = {}

    def instances(self, states: list[str] = ALIVE) -> Instances:
        filters = [*self._tagged, {"Name": "instance-state-name", "Values": states}]
        found = self._noted(self.cloud.look("ec2", "describe_instances", Filters=filters)["Reservations"])
        self._unlisted -= found.keys()
        return found

    def are_initializing(self, instances: list[str]) -> bool:
        """Whether EC2's own checks say that any of `instances` is still booting."""
        try:
            found = self.cloud.look("ec2", "describe_instance_status", InstanceIds=instances[:100])["InstanceStatuses"]
        except CloudError as error:
            return error.code in _TRANSIENT
        return any(
            each[check]["Status"] == "initializing" for each in found for check in ("InstanceStatus", "SystemStatus")
        )

    def have_ended_themselves(self, instances: list[str]) -> bool:
        """Whether any of `instances` has shut itself down, or ended so long ago that EC2 no longer says why."""
        reasons = {name: each.get("StateReason", {}).get("Code") for name, each in self.instances(ANY_STATE).items()}
        return any(reasons.get(name, _OWN_SHUTDOWN) == _OWN_SHUTDOWN for name in instances)

    def claim(self, vpc: str) -> None:
        """Make the security group. Its name is unique, so of two launches of one run only one gets past this."""
        self.security_group = self.cloud.change(
            "create_security_group",
            GroupName=self._name,
            Description="fastimagenet: open within itself, and for ssh",
            VpcId=vpc,
            TagSpecifications=self.tags("security-group"),
        )["GroupId"]

    def open_ports(self) -> None:
        group = self.security_group
        within = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
        ssh = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": self.cluster.ssh_from}]}
        self.cloud.change("authorize_security_group_ingress", GroupId=group, IpPermissions=[within, ssh])
        # EFA's traffic is not IP, so the default rule for going out does not cover it.
        self.cloud.change("authorize_security_group_egress", GroupId=group, IpPermissions=[within])

    def placement_group(self, zone: str) -> str | None:
        """Return the name of the run's cluster placement group in `zone`, since one cannot span zones."""
        if zone not in self._placement_by_zone:
            name = f"{self._name}-{zone}"
            tags = self.tags("placement-group")
            try:
                self.cloud.change("create_placement_group", GroupName=name, Strategy="cluster", TagSpecifications=tags)
                self._placement_by_zone[zone] = name
            except CloudError as error:
                log.warning("%s Going on without a placement group, so the machines' links may be slower.", error)
                self._placement_by_zone[zone] = None
        return self._placement_by_zone[zone]

    def run_instances(self, request: dict[str, Any]) -> list[str]:
        rented = list(self._noted([self.cloud.change("run_instances", **request)]))
        self._unlisted.update(rented)
        return rented

    def terminate(self, instances: Iterable[str]) -> None:
        if names := sorted(instances):
            self.cloud.change("terminate_instances", InstanceIds=names)
            log.info("Terminating %s.", some_of(names))

    def release(self) -> None:
        """End the instances, wait until they have let go of the groups, and delete those."""
        deadline = time.monotonic() + RELEASE_SECONDS
        while not self._try_to_release():
            if time.monotonic() > deadline:
                raise UserError(
                    "Some of the run's instances or groups remain. Run `launch stop` again to release them."
                )
            time.sleep(POLL_SECONDS)
        self.report_use()

    def cancel(self) -> None:
        """Tell a launcher that is still attached not to replace the instances that are about to go."""
        if groups := [each["GroupId"] for each in self._security_groups()]:
            self.cloud.change("create_tags", Resources=groups, Tags=[{"Key": CANCELLED_TAG, "Value": "true"}])

    def is_cancelled(self) -> bool:
        own = [each for each in self._security_groups() if each["GroupId"] == self.security_group]
        return all(CANCELLED_TAG in [tag["Key"] for tag in each["Tags"]] for each in own)

    def tags(self, *kinds: str) -> list[dict[str, Any]]:
        tags = [{"Key": TAG, "Value": self._name}, {"Key": "Name", "Value": self._name}]
        return [{"ResourceType": kind, "Tags": tags} for kind in kinds]

    def report_use(self) -> None:
        if self._lives:
            hours = sum((last - first).total_seconds() for first, last in self._lives.values()) / 3600
            price = self.cluster.price_per_hour
            log.info(
                "Used %.2f instance-hours%s.", hours, f", about {hours * price:.2f} at your price" if price else ""
            )

    def _noted(self, reservations: list[dict[str, Any]]) -> Instances:
        """Return the instances in a reply of EC2's, and note those that are alive."""
        listed = [each for reservation in reservations for each in reservation["Instances"]]
        listed.sort(key=lambda each: (each["LaunchTime"], each["InstanceId"]))
        found = {each["InstanceId"]: each for each in listed}
        now = datetime.datetime.now(datetime.UTC)
        self._lives |= {
            name: (each["LaunchTime"], now) for name, each in found.items() if each["State"]["Name"] in ALIVE
        }
        return found

    def _try_to_release(self) -> bool:
        try:
            if self._is_superseded():
                return True
            # A new instance can take a while to show up under its tag.
            self.terminate(self.instances().keys() | self._unlisted)
            self._unlisted = set()
            if self.instances([*ALIVE, "shutting-down"]):
                return False
            # The security group is made first and deleted last, so without one there is nothing else.
            security = self._security_groups()
            for group in self._placement_groups() if security else ():
                self.cloud.change("delete_placement_group", GroupName=group["GroupName"])
            for group in security:
                self.cloud.change("delete_security_group", GroupId=group["GroupId"])
        except CloudError as error:
            if error.code not in _TRANSIENT:
                raise UserError(
                    f"{error} Paid instances may still be running: release them with `launch stop`."
                ) from None
            log.info("%s Trying again.", error)
            return False
        return True

    def _is_superseded(self) -> bool:
        """Whether another launch has taken the run over, as it may while this one waits for capacity or sleeps."""
        if not self.security_group:
            return False
        groups = {each["GroupId"] for each in self._security_groups()}
        may_have_instances = self._lives and self.security_group in groups
        return bool(groups - {self.security_group}) and not may_have_instances

    def _security_groups(self) -> list[dict[str, Any]]:
        return self.cloud.look("ec2", "describe_security_groups", Filters=self._tagged)["SecurityGroups"]

    def _placement_groups(self) -> list[dict[str, Any]]:
        try:
            return self.cloud.look("ec2", "describe_placement_groups", Filters=self._tagged)["PlacementGroups"]
        except CloudError as error:
            log.warning("%s A placement group may remain; it is free.", error)
            return []
