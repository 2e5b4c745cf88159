"""The account's limit on vCPUs, which is 0 for GPU instances in a new account."""

import logging
import re
from collections import Counter
from typing import Any

from fastimagenet.errors import UserError
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.cloud import Cloud, CloudError
from fastimagenet.launchers.ec2.resources import TAG, name_of

# The codes of the on-demand quota and of the spot quotas, by instance type. Newer P types count under either.
_QUOTAS = {
    r"p[2-4]": (["L-417A185B"], ["L-7212CCBC"]),
    r"p\d": (["L-417A185B"], ["L-C4BD4855", "L-7212CCBC"]),
    r"(g|gr|vt)\d": (["L-DB2E81BA"], ["L-3819A6DF"]),
    r"([acdhimrtz]|im|is)\d": (["L-1216C47A"], ["L-34B43A08"]),
}

log = logging.getLogger(__name__)


def check_quota(cloud: Cloud, cluster: Ec2, kind: dict[str, Any], run: str) -> None:
    codes = _codes_of(cluster.instance_type, cluster.spot)
    quotas, failure = [], None
    for code in codes:
        try:
            quotas.append(cloud.look("service-quotas", "get_service_quota", ServiceCode="ec2", QuotaCode=code)["Quota"])
        except CloudError as error:
            failure = error
    if not quotas:
        log.warning("Your vCPU quota was not checked. %s", failure or f"That of {cluster.instance_type} is not known.")
        return
    quota, needed = max(quotas, key=lambda each: each["Value"]), cluster.nodes * kind["VCpuInfo"]["DefaultVCpus"]
    in_use = _vcpus_in_use(cloud, cluster, run)
    if quota["Value"] < needed + in_use:
        others = f", of which other instances use {in_use:,}. Wait for them, or ask" if in_use else ". Ask"
        raise UserError(
            f'The launch needs {needed:,} vCPUs, and your quota "{quota["QuotaName"]}" in {cluster.region} is '
            f"{quota['Value']:,.0f}{others} for more with: aws service-quotas request-service-quota-increase "
            f"--region {cluster.region} --service-code ec2 --quota-code {quota['QuotaCode']} "
            f"--desired-value {needed + in_use}"
        )


def _codes_of(instance_type: str, spot: bool) -> list[str]:
    return next((each[spot] for name, each in _QUOTAS.items() if re.match(name, instance_type)), [])


def _vcpus_in_use(cloud: Cloud, cluster: Ec2, run: str) -> int:
    """Count what surely shares the quota. Unused reservations do too, but this launch may be about to fill them."""
    running = cloud.look("ec2", "describe_instances", Filters=[{"Name": "instance-state-name", "Values": ["running"]}])
    counts = Counter(
        each["InstanceType"]
        for reservation in running["Reservations"]
        for each in reservation["Instances"]
        if each.get("InstanceLifecycle") == ("spot" if cluster.spot else None)  # a Capacity Block's are neither
        and _codes_of(each["InstanceType"], cluster.spot) == _codes_of(cluster.instance_type, cluster.spot)
        and {"Key": TAG, "Value": name_of(run)} not in each.get("Tags", ())  # those have a refusal of their own
    )
    kinds = (cloud.look("ec2", "describe_instance_types", InstanceTypes=[name])["InstanceTypes"][0] for name in counts)
    return sum(counts[kind["InstanceType"]] * kind["VCpuInfo"]["DefaultVCpus"] for kind in kinds)
