"""Refusing the ways to S3 that AWS charges by the gigabyte. Every instance downloads the whole store."""

from collections.abc import Collection
from typing import Any

from fastimagenet.errors import UserError
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.cloud import Cloud, CloudError

_OR_PAY = "To pay for the traffic instead, set paid_transfer = true."


def check_bucket_region(cloud: Cloud, cluster: Ec2, bucket: str) -> None:
    try:
        reply = cloud.look("s3", "head_bucket", Bucket=bucket)
    except CloudError as error:
        if not error.reply:
            raise
        reply = error.reply  # S3 names the region even to those whom it refuses
    region = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region", cluster.region)
    if region != cluster.region:
        raise UserError(
            f"The bucket {bucket} is in {region} and the instances in {cluster.region}, and AWS charges for each "
            f"gigabyte between regions. Use a bucket in {cluster.region}, or change region. {_OR_PAY}"
        )


def check_routes(cloud: Cloud, cluster: Ec2, subnets: list[dict[str, Any]], buckets: Collection[str]) -> None:
    vpc = subnets[0]["VpcId"]
    tables = cloud.look("ec2", "describe_route_tables", Filters=[{"Name": "vpc-id", "Values": [vpc]}])["RouteTables"]
    # A subnet without a table of its own has the main one.
    table_of = {
        "main" if each.get("Main") else each.get("SubnetId"): table
        for table in tables
        for each in table["Associations"]
    }
    used = [table_of.get(each["SubnetId"]) or table_of["main"] for each in subnets]
    if not (behind_nat := [table for table in used if _is_behind_nat(table)]):
        return
    for service in sorted({"s3express" if bucket.endswith("--x-s3") else "s3" for bucket in buckets}):
        name = f"com.amazonaws.{cluster.region}.{service}"
        lists = cloud.look("ec2", "describe_prefix_lists", Filters=[{"Name": "prefix-list-name", "Values": [name]}])
        of_service = {each["PrefixListId"] for each in lists["PrefixLists"]}
        if paid := {table["RouteTableId"] for table in behind_nat if not of_service & _endpoint_destinations(table)}:
            raise UserError(
                "The subnets reach S3 through NAT or another gateway, where AWS charges for each gigabyte. Add a "
                f"gateway endpoint, which is free: `aws ec2 create-vpc-endpoint --region {cluster.region} --vpc-id "
                f"{vpc} --service-name {name} --route-table-ids {' '.join(sorted(paid))}`. {_OR_PAY}"
            )


def _is_behind_nat(table: dict[str, Any]) -> bool:
    return any(
        route.get("DestinationCidrBlock") == "0.0.0.0/0" and not route.get("GatewayId", "").startswith("igw-")
        for route in table["Routes"]
    )


def _endpoint_destinations(table: dict[str, Any]) -> set[str]:
    return {each.get("DestinationPrefixListId") for each in table["Routes"] if "vpce-" in each.get("GatewayId", "")}
