"""Checking a launch on EC2 before anything is paid for, and reporting all that is wrong at once."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from fastimagenet import user_code
from fastimagenet.data.store.staging import bytes_to_stage
from fastimagenet.errors import UserError
from fastimagenet.launchers.checks import require_batches_to_share
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.cloud import Cloud, CloudError
from fastimagenet.launchers.ec2.resources import TAG, name_of
from fastimagenet.launchers.ec2.scripts import check_requirements
from fastimagenet.launchers.ec2.site import Reservation, Site, architecture_of, efa_cards, find_image, find_subnets
from fastimagenet.launchers.job import Job
from fastimagenet.recipe import parse_recipe
from fastimagenet.runs.locate import find_store, sizes_to_read, split_key
from fastimagenet.runs.run_folder import CHECKPOINTS_NAME
from fastimagenet.storage import location_of
from fastimagenet.storage.s3 import S3Prefix

log = logging.getLogger(__name__)

# The codes of the on-demand quota and of the spot quotas, by instance type. Newer P types count under either.
_QUOTAS = {
    r"p[2-4]": (["L-417A185B"], ["L-7212CCBC"]),
    r"p\d": (["L-417A185B"], ["L-C4BD4855", "L-7212CCBC"]),
    r"(g|gr|vt)\d": (["L-DB2E81BA"], ["L-3819A6DF"]),
    r"([acdhimrtz]|im|is)\d": (["L-1216C47A"], ["L-34B43A08"]),
}
_OR_PAY = "To pay for the traffic instead, set paid_transfer = true."
# Beside the image itself: torch and its CUDA libraries, and checkpoints.
WORKING_GB = 20


def check_launch(cloud: Cloud, cluster: Ec2, job: Job, *, detach: bool) -> Site:
    problems: list[str] = []

    @contextmanager
    def noting(advice: str = "") -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if isinstance(error, CloudError) and error.code in ("", "AuthFailure"):
                raise  # no credentials or no network: every other check would only repeat it
            problems.append(f"{error} {advice}".strip())

    with noting():
        problems += _job_problems(cluster, job, detach)
    buckets = [] if cluster.paid_transfer else _buckets_of(job)
    for bucket in buckets:
        with noting():
            _check_bucket_region(cloud, cluster, bucket)
    kind: dict[str, Any] = {}
    image: dict[str, Any] = {}
    subnets: list[dict[str, Any]] = []
    reservation = None
    stages_on_nvme = False
    with noting("Check instance_type and region."):
        kind = cloud.look("ec2", "describe_instance_types", InstanceTypes=[cluster.instance_type])["InstanceTypes"][0]
    if cluster.reservation:
        with noting("Check reservation and region."):
            reservation = Reservation.find(cloud, cluster.reservation)
    if kind:
        with noting():
            _check_type(kind, cluster, job)
        with noting():
            _check_efa(kind, cluster)
        with noting():
            if reservation:  # its instances were counted against a quota when it was made
                reservation.check(cluster)
            elif not cluster.reservation:
                _check_quota(cloud, cluster, kind, job.run)
        with noting("Set `ami` to an image with NVIDIA's driver."):
            image = find_image(cloud, cluster, kind)
        with noting():
            subnets = find_subnets(cloud, cluster, reservation)
            if buckets:
                _check_routes(cloud, cluster, subnets, buckets)
        with noting():
            check_requirements(cluster, architecture_of(kind))
        with noting():
            stages_on_nvme = _check_disks(cluster, job, kind, image)
    with noting("Set key_name to one of this region's key pairs."):
        cloud.look("ec2", "describe_key_pairs", KeyNames=[cluster.key_name])
    with noting("Set instance_profile to one that may read DATA and write RUN."):
        _check_profile(cloud, cluster)
    if problems:
        raise UserError("Nothing was started, because of these problems:\n" + "\n".join(dict.fromkeys(problems)))
    return Site(kind, image, subnets, reservation, stages_on_nvme)


def _job_problems(cluster: Ec2, job: Job, detach: bool) -> Iterator[str]:
    """Yield what the job needs and new instances would not have."""
    recipe = parse_recipe(job.recipe)
    options = job.options
    if cluster.spot and cluster.reservation:
        yield "Spot instances cannot use a reservation. Remove `spot` or `reservation`."
    if (cluster.spot or detach) and job.command == "train" and not location_of(job.run).remote:
        yield "A spot or detached run can lose its machines at any time. Give an s3:// address as --out."
    if options.continue_from and not location_of(options.continue_from).remote:
        yield "The instances cannot read a checkpoint that is here. Give --continue-from an s3:// address."
    resumes = options.continue_from or location_of(job.run).exists(CHECKPOINTS_NAME)
    weights = {"teacher": recipe.teacher}
    if isinstance(recipe.pretrained, str) and job.command == "train" and not resumes:
        weights["pretrained"] = recipe.pretrained
    needs = {
        "DALI": options.loader == "dali",
        "apex": recipe.optimizer == "apex-sgd",
        "timm": any(each.startswith("timm:") for each in (recipe.arch, recipe.optimizer, *weights.values())),
        "transformers": any(each.startswith("hf:") for each in (recipe.arch, *weights.values())),
        **{name: getattr(options, name) for name in ("tensorboard", "wandb", "mlflow")},
    }
    if not cluster.python and (lacking := [name for name, needed in needs.items() if needed]):
        yield f"The instances would lack {', '.join(lacking)}. Set `ami` and `python` to an image and a Python with it."
    for key, address in weights.items():
        if not address or address.startswith(("timm:", "hf:")):
            continue
        address, _ = split_key(address)
        location = location_of(address)
        if location.remote and not location.exists():
            yield f"There is nothing at {address}. Check the recipe's {key}."
        # A path that is not here may be in the user's own image.
        elif not location.remote and (not cluster.ami or location.exists()):
            yield f"The instances cannot read {address}. Copy it to S3, and set {key} to its s3:// address."
    for key, reference in () if cluster.ami or cluster.python else recipe.user_code():
        if not user_code.source_files(reference):
            yield f"The module of {key} {reference!r} is not here to be sent. Put it in the current folder."


def _buckets_of(job: Job) -> list[str]:
    recipe = parse_recipe(job.recipe)
    addresses = (job.data, job.run, recipe.teacher, recipe.pretrained, job.options.continue_from)
    locations = (location_of(str(each)) for each in addresses)
    return sorted({each.bucket for each in locations if isinstance(each, S3Prefix)})


def _check_type(kind: dict[str, Any], cluster: Ec2, job: Job) -> None:
    gpus = sum(each["Count"] for each in kind.get("GpuInfo", {}).get("Gpus", ()))
    if not cluster.procs and gpus < (cluster.gpus or 1):
        raise UserError(f"{cluster.instance_type} has {gpus} GPUs. Choose another type, lower gpus, or set procs.")
    if not cluster.processes():  # only now is their number known
        require_batches_to_share(job, [parse_recipe(job.recipe)], gpus * cluster.nodes)
    if cluster.spot and "spot" not in kind["SupportedUsageClasses"]:
        raise UserError(f"{cluster.instance_type} is not sold as spot. Choose another type, or set spot = false.")


def _check_efa(kind: dict[str, Any], cluster: Ec2) -> None:
    cards = efa_cards(kind)
    attached = int(0 in cards)
    if not (cluster.efa and cluster.public_ip and cluster.nodes > 1 and attached < len(cards)):
        return
    loss = (
        f"With a public address, {cluster.instance_type} gets {attached} of its {len(cards)} EFA cards, so the "
        "machines' links are slower. For all cards, set public_ip = false and `subnet`, and launch inside the VPC."
    )
    if "public_ip" not in cluster.model_fields_set:
        raise UserError(f"{loss} To accept the slower links, set public_ip = true.")
    log.warning("%s", loss)


def _check_profile(cloud: Cloud, cluster: Ec2) -> None:
    try:
        cloud.look("iam", "get_instance_profile", InstanceProfileName=cluster.instance_profile)
    except CloudError as error:
        if error.code != "AccessDenied":  # many who may use a profile may not look at it
            raise


def _check_disks(cluster: Ec2, job: Job, kind: dict[str, Any], image: dict[str, Any]) -> bool:
    """Return whether the data is to be staged on the instance's own NVMe disk."""
    store = find_store(job.data)
    data_bytes = 1.2 * bytes_to_stage(store.manifest, sizes_to_read(store, parse_recipe(job.recipe), job.run))
    storage = kind.get("InstanceStorageInfo", {})
    has_room = (
        storage.get("NvmeSupport") in ("supported", "required") and storage["Disks"][0]["SizeInGB"] * 1e9 > data_bytes
    )
    on_nvme = cluster.nvme and has_room and "FASTIMAGENET_SCRATCH" not in cluster.env
    image_gb = sum(each.get("Ebs", {}).get("VolumeSize", 0) for each in image.get("BlockDeviceMappings", ())[:1])
    if (needed := round(image_gb + WORKING_GB + (0 if on_nvme else data_bytes / 2**30))) > cluster.disk_gb:
        raise UserError(f"Each machine needs a root disk of {needed} GB. Raise disk_gb.")
    return on_nvme


def _check_quota(cloud: Cloud, cluster: Ec2, kind: dict[str, Any], run: str) -> None:
    codes = _codes_of(cluster.instance_type, cluster.spot)
    quotas = []
    failure = None
    for code in codes:
        try:
            quotas.append(cloud.look("service-quotas", "get_service_quota", ServiceCode="ec2", QuotaCode=code)["Quota"])
        except CloudError as error:
            failure = error
    if not quotas:
        log.warning("Your vCPU quota was not checked. %s", failure or f"That of {cluster.instance_type} is not known.")
        return
    quota = max(quotas, key=lambda each: each["Value"])
    needed = cluster.nodes * kind["VCpuInfo"]["DefaultVCpus"]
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


def _check_bucket_region(cloud: Cloud, cluster: Ec2, bucket: str) -> None:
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


def _check_routes(cloud: Cloud, cluster: Ec2, subnets: list[dict[str, Any]], buckets: Collection[str]) -> None:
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
