"""What a run rents. All of it carries the run's tag, by which it is found again from any machine."""

import datetime
import logging
import time
import uuid
from typing import Any

from fastimagenet.errors import UserError, some_of
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.checks import Site
from fastimagenet.launchers.ec2.cloud import Cloud, CloudError

TAG = "fastimagenet-run"
CANCELLED_TAG = "fastimagenet-called-off"
# Refusals that go away: something is still in use or not yet listed, another `launch stop` came first, or AWS is
# out of reach.
_TRANSIENT = (
    *("DependencyViolation", "InvalidPlacementGroup.InUse", "InvalidInstanceID.NotFound", "RequestLimitExceeded"),
    *("InvalidGroup.NotFound", "InvalidPlacementGroup.Unknown"),
    *("", "InternalError", "Unavailable", "ServiceUnavailable"),  # no code: the network
)
ALIVE = ["pending", "running", "stopping", "stopped"]
# A job creates this when it is over and RUN is on S3, and the machine then ends itself.
OVER_MARK = "/var/tmp/fastimagenet-over"
POLL_SECONDS, RELEASE_SECONDS = 5.0, 900

log = logging.getLogger(__name__)


class Resources:
    def __init__(self, cloud: Cloud, cluster: Ec2, name: str | None) -> None:
        """Without a `name`, this covers the resources of every run."""
        self.cloud, self._cluster, self._name = cloud, cluster, name
        self._tagged = [{"Name": f"tag:{TAG}", "Values": [name]} if name else {"Name": "tag-key", "Values": [TAG]}]
        self._group, self._placed = "", False
        self._unlisted: set[str] = set()
        # Each instance that has been seen alive, with when it was launched and when last seen.
        self._lives: dict[str, tuple[datetime.datetime, datetime.datetime]] = {}

    def instances(self, states: list[str] = ALIVE) -> list[dict[str, Any]]:
        """Return the run's instances that are in `states`, oldest first."""
        filters = [*self._tagged, {"Name": "instance-state-name", "Values": states}]
        reservations = self.cloud.look("ec2", "describe_instances", Filters=filters)["Reservations"]
        found = [each for reservation in reservations for each in reservation["Instances"]]
        self._seen(found)
        self._unlisted -= {each["InstanceId"] for each in found}
        return sorted(found, key=lambda each: (each["LaunchTime"], each["InstanceId"]))

    def claim(self, site: Site) -> None:
        """Make the security group. Its name is unique, so of two launches of one run only one gets past this."""
        self._group = self.cloud.change(
            "create_security_group",
            GroupName=self._name,
            Description="fastimagenet: open within itself, and for ssh",
            VpcId=site.subnet["VpcId"],
            TagSpecifications=self._tags("security-group"),
        )["GroupId"]

    def open_ports_and_place(self, site: Site) -> None:
        within = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": self._group}]}
        ssh = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22, "IpRanges": [{"CidrIp": self._cluster.ssh_from}]}
        self.cloud.change("authorize_security_group_ingress", GroupId=self._group, IpPermissions=[within, ssh])
        # EFA's traffic is not IP, so the default rule for going out does not cover it.
        self.cloud.change("authorize_security_group_egress", GroupId=self._group, IpPermissions=[within])
        if site.can_cluster:
            request = {
                "GroupName": self._name,
                "Strategy": "cluster",
                "TagSpecifications": self._tags("placement-group"),
            }
            try:
                self.cloud.change("create_placement_group", **request)
                self._placed = True
            except CloudError as error:
                log.warning("%s Going on without a placement group, so the machines' links may be slower.", error)

    def rent(self, site: Site, count: int, minutes: int) -> list[str]:
        """Start `count` instances, all or none, that end themselves after `minutes`. Returns their ids."""
        cluster = self._cluster
        request: dict[str, Any] = {
            "ImageId": site.image["ImageId"],
            "InstanceType": cluster.instance_type,
            "MinCount": count,
            "MaxCount": count,
            "KeyName": cluster.key_name,
            "IamInstanceProfile": {"Name": cluster.instance_profile},
            "NetworkInterfaces": self._interfaces(site),
            "BlockDeviceMappings": [
                {
                    "DeviceName": site.image["RootDeviceName"],
                    "Ebs": {"VolumeSize": cluster.disk_gb, "VolumeType": "gp3", "DeleteOnTermination": True}
                    | {"Iops": 6000, "Throughput": 1000},
                }
            ],
            "MetadataOptions": {"HttpTokens": "required"},
            "InstanceInitiatedShutdownBehavior": "terminate",
            "UserData": user_data(minutes),
            "ClientToken": uuid.uuid4().hex,  # so that a request which boto3 repeats rents nothing twice
            "TagSpecifications": self._tags(
                "instance", "volume", "network-interface", *["spot-instances-request"] * cluster.spot
            ),
        }
        if self._placed:
            request["Placement"] = {"GroupName": self._name}
        if cluster.spot:
            request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "one-time"}}
        rented = self.cloud.change("run_instances", **request)["Instances"]
        self._seen(rented)
        self._unlisted |= {each["InstanceId"] for each in rented}
        return [each["InstanceId"] for each in rented]

    def terminate(self, instances: list[str]) -> None:
        self.cloud.change("terminate_instances", InstanceIds=instances)
        log.info("Terminating %s.", some_of(instances))

    def describe_release(self) -> None:
        """In a dry run, print the requests that would release everything."""
        self.cloud.change("terminate_instances", InstanceIds=["<new>"])
        self.cloud.change("delete_security_group", GroupId=self._group)
        self.cloud.change("delete_placement_group", GroupName=self._name)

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
        return all(CANCELLED_TAG in [tag["Key"] for tag in each["Tags"]] for each in self._security_groups())

    def report_use(self) -> None:
        if self._lives:
            hours = sum((last - first).total_seconds() for first, last in self._lives.values()) / 3600
            price = self._cluster.price_per_hour
            log.info(
                "Used %.2f instance-hours%s.", hours, f", about {hours * price:.2f} at your price" if price else ""
            )

    def _seen(self, instances: list[dict[str, Any]]) -> None:
        now = datetime.datetime.now(datetime.UTC)
        self._lives |= {
            each["InstanceId"]: (each["LaunchTime"], now) for each in instances if each["State"]["Name"] in ALIVE
        }

    def _try_to_release(self) -> bool:
        try:
            # A new instance can take a while to show up under its tag.
            if alive := {each["InstanceId"] for each in self.instances()} | self._unlisted:
                self.terminate(sorted(alive))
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

    def _security_groups(self) -> list[dict[str, Any]]:
        return self.cloud.look("ec2", "describe_security_groups", Filters=self._tagged)["SecurityGroups"]

    def _placement_groups(self) -> list[dict[str, Any]]:
        try:
            return self.cloud.look("ec2", "describe_placement_groups", Filters=self._tagged)["PlacementGroups"]
        except CloudError as error:
            log.warning("%s A placement group may remain; it is free.", error)
            return []

    def _interfaces(self, site: Site) -> list[dict[str, Any]]:
        common = {"SubnetId": site.subnet["SubnetId"], "Groups": [self._group], "DeleteOnTermination": True}
        first = {**common, "DeviceIndex": 0, "InterfaceType": "efa" if site.efa_cards else "interface"}
        if self._cluster.public_ip:  # EC2 gives none to an instance with several interfaces
            return [{**first, "AssociatePublicIpAddress": True}]
        others = range(1, site.efa_cards)
        return [
            first,
            *({**common, "NetworkCardIndex": n, "DeviceIndex": 1, "InterfaceType": "efa-only"} for n in others),
        ]

    def _tags(self, *kinds: str) -> list[dict[str, Any]]:
        tags = [{"Key": TAG, "Value": self._name}, {"Key": "Name", "Value": self._name}]
        return [{"ResourceType": kind, "Tags": tags} for kind in kinds]


def user_data(minutes: int) -> str:
    """Run as root at first boot. Shutting down terminates the instance, whatever has become of the launcher."""
    over = f'[ "$(date +%s)" -ge {round(time.time()) + 60 * minutes} ] || [ -n "$(find {OVER_MARK} -mmin +1)" ]'
    # The scheduled shutdown is forgotten at a reboot, and the cron job is not.
    return f"""#!/bin/bash
shutdown -h +{minutes}
cat > /usr/local/sbin/fastimagenet-end <<'END'
if {over}; then /sbin/shutdown -h now; fi
END
echo '* * * * * root sh /usr/local/sbin/fastimagenet-end 2> /dev/null' > /etc/cron.d/fastimagenet
"""
