"""Where and on what the instances are rented: the reservation, the image, the zones and the network cards."""

import datetime
import time
from dataclasses import dataclass
from typing import Any

from fastimagenet.errors import UserError
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.cloud import Cloud

# EC2 starts to terminate a block's instances this long before its end, and earlier on UltraServers.
BLOCK_END_SECONDS = 1800
ULTRASERVER_END_SECONDS = 3600
LEAST_SECONDS = 1800  # to boot, install and stage, and still train
_NOT_YET = ("pending", "scheduled", "payment-pending", "assessing", "delayed")
AMI_PARAMETER = "/aws/service/deeplearning/ami/{architecture}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"


@dataclass(frozen=True)
class Reservation:
    facts: dict[str, Any]  # from describe_capacity_reservations

    @classmethod
    def find(cls, cloud: Cloud, name: str) -> "Reservation":
        found = cloud.look("ec2", "describe_capacity_reservations", CapacityReservationIds=[name])
        if not found["CapacityReservations"]:
            raise UserError(f"There is no reservation {name}.")
        return cls(found["CapacityReservations"][0])

    @property
    def is_block(self) -> bool:
        return self.facts.get("ReservationType") == "capacity-block"

    @property
    def is_active(self) -> bool:
        return self.facts["State"] == "active"

    def ends_at(self) -> float | None:
        """Return when EC2 ends the instances. Those of an ordinary reservation go on, at the on-demand price."""
        if not self.is_block:
            return None
        is_ultraserver = self.facts["InstanceType"].startswith("p6e-gb")
        return self.facts["EndDate"].timestamp() - (ULTRASERVER_END_SECONDS if is_ultraserver else BLOCK_END_SECONDS)

    def check(self, cluster: Ec2) -> None:
        facts = self.facts
        name = cluster.reservation
        if facts["InstanceType"] != cluster.instance_type:
            raise UserError(f"{name} is for {facts['InstanceType']}. Set instance_type to that.")
        if not self.is_active and facts["State"] not in _NOT_YET:
            raise UserError(f"{name} is {facts['State']}. Set `reservation` to one that is active or scheduled.")
        # A block counts no instances until it starts.
        if self.is_active and facts["TotalInstanceCount"] < cluster.nodes:
            raise UserError(f"{name} has {facts['TotalInstanceCount']} instances. Lower nodes to that.")
        if facts["InstancePlatform"] != "Linux/UNIX" and not cluster.ami:
            raise UserError(f"{name} is for {facts['InstancePlatform']}. Set `ami` to an image of that platform.")
        starts_in = facts["StartDate"].timestamp() - time.time()
        if not self.is_active and starts_in > 60 * cluster.capacity_wait_minutes:
            raise UserError(
                f"{name} starts at {as_utc(facts['StartDate'].timestamp())}, in {starts_in / 60:,.0f} minutes. "
                "Launch then, or raise capacity_wait_minutes above that."
            )
        if (end := self.ends_at()) and end < time.time() + LEAST_SECONDS:
            raise UserError(f"EC2 ends the instances of {name} at {as_utc(end)}, too soon to train. Extend the block.")
        if not (end or cluster.max_hours):
            raise UserError(f"{name} is not a Capacity Block, so nothing would end its instances. Add max_hours.")

    def launch_keys(self) -> dict[str, Any]:
        """Return what run_instances needs to use this reservation."""
        target = {"CapacityReservationTarget": {"CapacityReservationId": self.facts["CapacityReservationId"]}}
        keys: dict[str, Any] = {"CapacityReservationSpecification": target}
        if self.is_block or self.facts.get("Interruptible"):
            market = "capacity-block" if self.is_block else "interruptible-capacity-reservation"
            keys["InstanceMarketOptions"] = {"MarketType": market}
        if group := self.facts.get("PlacementGroupArn"):
            keys["Placement"] = {"GroupName": group.partition(":placement-group/")[2]}
        if self.facts["Tenancy"] == "dedicated":
            keys.setdefault("Placement", {})["Tenancy"] = "dedicated"
        return keys


def as_utc(timestamp: float) -> str:
    return f"{datetime.datetime.fromtimestamp(timestamp, datetime.UTC):%Y-%m-%d %H:%M} UTC"


@dataclass(frozen=True)
class Site:
    kind: dict[str, Any]  # from describe_instance_types
    image: dict[str, Any]
    subnets: list[dict[str, Any]]  # in the order in which they are tried
    reservation: Reservation | None
    stages_on_nvme: bool


def architecture_of(kind: dict[str, Any]) -> str:
    return "arm64" if "arm64" in kind["ProcessorInfo"]["SupportedArchitectures"] else "x86_64"


def find_image(cloud: Cloud, cluster: Ec2, kind: dict[str, Any]) -> dict[str, Any]:
    parameter = AMI_PARAMETER.format(architecture=architecture_of(kind))
    name = cluster.ami or cloud.look("ssm", "get_parameter", Name=parameter)["Parameter"]["Value"]
    if images := cloud.look("ec2", "describe_images", ImageIds=[name])["Images"]:
        return images[0]
    raise UserError(f"There is no image {name} in {cluster.region}.")


def find_subnets(cloud: Cloud, cluster: Ec2, reservation: Reservation | None) -> list[dict[str, Any]]:
    """Return the user's subnets, or else the default ones, in the zones that have the type or the reservation."""
    if cluster.subnet:
        found = cloud.look("ec2", "describe_subnets", SubnetIds=cluster.subnet)["Subnets"]
        found.sort(key=lambda each: cluster.subnet.index(each["SubnetId"]))
    else:
        default = [{"Name": "default-for-az", "Values": ["true"]}]
        found = cloud.look("ec2", "describe_subnets", Filters=default)["Subnets"]
        found.sort(key=lambda each: each["AvailabilityZone"])
    if len({each["VpcId"] for each in found}) > 1:
        raise UserError("The subnets are in different VPCs. List subnets of one VPC.")
    if reservation:
        # By id, since a shared reservation's zone has another name in its owner's account.
        key = "AvailabilityZoneId"
        zones = [reservation.facts["AvailabilityZoneId"]]
        where = "the reservation's zone"
    else:
        of_type = [{"Name": "instance-type", "Values": [cluster.instance_type]}]
        offers = cloud.look(
            "ec2", "describe_instance_type_offerings", LocationType="availability-zone", Filters=of_type
        )
        zones = sorted(each["Location"] for each in offers["InstanceTypeOfferings"])
        key = "AvailabilityZone"
        where = f"a zone that offers {cluster.instance_type}"
    if usable := [each for each in found if each[key] in zones]:
        return usable
    raise UserError(f"Set `subnet` to one in {where}: {', '.join(zones) or 'none here'}.")


def efa_cards(kind: dict[str, Any]) -> list[int]:
    """Return the network cards that can have an EFA interface. On p6-b300, card 0 cannot."""
    network = kind["NetworkInfo"]
    if not network.get("EfaSupported"):
        return []
    cards = network["NetworkCards"]
    most = network["EfaInfo"]["MaximumEfaInterfaces"]
    if not any("InterfaceTypes" in card for card in cards):  # an older boto3 drops them
        return [card["NetworkCardIndex"] for card in cards][-most:]
    return [card["NetworkCardIndex"] for card in cards if {"efa", "efa-only"} & set(card["InterfaceTypes"])][:most]


def network_interfaces(cluster: Ec2, kind: dict[str, Any]) -> list[dict[str, Any]]:
    cards = efa_cards(kind) if cluster.efa else []
    primary = {"NetworkCardIndex": 0, "DeviceIndex": 0, "InterfaceType": "interface"}
    if cluster.public_ip:  # EC2 gives none to an instance with several interfaces
        return [primary | {"AssociatePublicIpAddress": True} | ({"InterfaceType": "efa"} if 0 in cards else {})]
    return [
        primary,
        *({"NetworkCardIndex": card, "DeviceIndex": int(card == 0), "InterfaceType": "efa-only"} for card in cards),
    ]
