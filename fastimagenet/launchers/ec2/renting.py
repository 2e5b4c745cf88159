"""Getting instances where they are scarce: every zone in turn, again and again for a stated time."""

import logging
import math
import time
import uuid
from typing import Any

from fastimagenet.errors import StoppedError, UserError, some_of
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.cloud import CloudError
from fastimagenet.launchers.ec2.reservation import Reservation
from fastimagenet.launchers.ec2.resources import Resources
from fastimagenet.launchers.ec2.scripts import user_data
from fastimagenet.launchers.ec2.site import Site, network_interfaces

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

log = logging.getLogger(__name__)


class Renter:
    def __init__(self, resources: Resources, cluster: Ec2, site: Site) -> None:
        self._resources, self._cluster, self.site = resources, cluster, site
        self._subnet = site.subnets[0]
        self.deadline: float | None = None  # when the instances end themselves; known once the first are rented

    def rent(self, count: int, latest: float = math.inf) -> list[str]:
        """Start `count` instances, all or none, and return their ids. It waits for them until `latest` at most."""
        cluster, replacing = self._cluster, self.deadline is not None
        patience = max(60 * cluster.capacity_wait_minutes, cluster.wait_seconds * replacing)
        give_up_at, said = min(time.time() + patience, latest), ""
        # A replacement has to be in the zone of those that remain, since EFA does not cross zones.
        subnets = [self._subnet] if count < cluster.nodes else list(self.site.subnets)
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
        block_end = self.site.reservation and self.site.reservation.ends_at()
        deadline = self.deadline or min(
            time.time() + 3600 * (self._cluster.max_hours or math.inf), block_end or math.inf
        )
        rented = self._resources.run_instances(self._request(subnet, count, deadline))
        self._subnet, self.deadline = subnet, deadline
        log.info("Rented %s in %s.", some_of(rented), subnet["AvailabilityZone"])
        return rented

    def _request(self, subnet: dict[str, Any], count: int, deadline: float) -> dict[str, Any]:
        cluster, site, resources = self._cluster, self.site, self._resources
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
