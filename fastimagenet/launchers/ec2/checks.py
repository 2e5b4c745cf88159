"""Checking a launch on EC2 before anything is paid for, and reporting all that is wrong at once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastimagenet import user_code
from fastimagenet.errors import UserError
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.cloud import Cloud, CloudError
from fastimagenet.launchers.ec2.quota import check_quota
from fastimagenet.launchers.ec2.requirements import check_requirements
from fastimagenet.launchers.ec2.reservation import Reservation
from fastimagenet.launchers.ec2.site import Site, architecture_of, efa_cards, find_image, find_subnets
from fastimagenet.launchers.ec2.transfer import check_bucket_region, check_routes
from fastimagenet.launchers.job import Job
from fastimagenet.runs.locate import find_store, sizes_to_read, split_key
from fastimagenet.schedule import parse_recipe
from fastimagenet.storage import is_s3, location_of
from fastimagenet.storage.s3 import S3Prefix
from fastimagenet.store.staging import bytes_to_stage
from fastimagenet.training.shards import check_processes

# Beside the image itself: torch and its CUDA libraries, and checkpoints.
WORKING_GB = 20

log = logging.getLogger(__name__)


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
            check_bucket_region(cloud, cluster, bucket)
    kind: dict[str, Any] = {}
    image: dict[str, Any] = {}
    subnets: list[dict[str, Any]] = []
    reservation, stages_on_nvme = None, False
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
                check_quota(cloud, cluster, kind, job.run)
        with noting("Set `ami` to an image with NVIDIA's driver."):
            image = find_image(cloud, cluster, kind)
        with noting():
            subnets = find_subnets(cloud, cluster, reservation)
            if buckets:
                check_routes(cloud, cluster, subnets, buckets)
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
    recipe, options = parse_recipe(job.recipe), dict(each.partition("=")[::2] for each in job.options)
    if cluster.spot and cluster.reservation:
        yield "Spot instances cannot use a reservation. Remove `spot` or `reservation`."
    if (cluster.spot or detach) and job.command == "train" and not job.run_on_s3:
        yield "A spot or detached run can lose its machines at any time. Give an s3:// address as --out."
    if "--continue-from" in options and not is_s3(options["--continue-from"]):
        yield "The instances cannot read a checkpoint that is here. Give --continue-from an s3:// address."
    resumes = "--continue-from" in options or location_of(job.run).exists("checkpoints")
    weights = {"teacher": recipe.teacher}
    if isinstance(recipe.pretrained, str) and job.command == "train" and not resumes:
        weights["pretrained"] = recipe.pretrained
    needs = {
        "DALI": options.get("--loader") == "dali",
        "apex": recipe.optimizer == "apex-sgd",
        "timm": any(each.startswith("timm:") for each in (recipe.arch, recipe.optimizer, *weights.values())),
        "transformers": any(each.startswith("hf:") for each in (recipe.arch, *weights.values())),
        **{name: f"--{name}" in options for name in ("tensorboard", "wandb", "mlflow")},
    }
    if not cluster.python and (lacking := [name for name, needed in needs.items() if needed]):
        yield f"The instances would lack {', '.join(lacking)}. Set `ami` and `python` to an image and a Python with it."
    for key, address in weights.items():
        if not address or address.startswith(("timm:", "hf:")):
            continue
        address, _ = split_key(address)
        if is_s3(address) and not location_of(address).exists():
            yield f"There is nothing at {address}. Check the recipe's {key}."
        # A path that is not here may be in the user's own image.
        elif not is_s3(address) and (not cluster.ami or location_of(address).exists()):
            yield f"The instances cannot read {address}. Copy it to S3, and set {key} to its s3:// address."
    for key, reference in () if cluster.ami or cluster.python else recipe.user_code():
        if not user_code.source_files(reference):
            yield f"The module of {key} {reference!r} is not here to be sent. Put it in the current folder."


def _buckets_of(job: Job) -> list[str]:
    recipe = parse_recipe(job.recipe)
    addresses = (
        job.data,
        job.run,
        recipe.teacher,
        recipe.pretrained,
        *(each.partition("=")[2] for each in job.options),
    )
    return sorted({S3Prefix.at(str(each)).bucket for each in addresses if is_s3(str(each))})


def _check_type(kind: dict[str, Any], cluster: Ec2, job: Job) -> None:
    gpus = sum(each["Count"] for each in kind.get("GpuInfo", {}).get("Gpus", ()))
    if not cluster.procs and gpus < (cluster.gpus or 1):
        raise UserError(f"{cluster.instance_type} has {gpus} GPUs. Choose another type, lower gpus, or set procs.")
    if not cluster.processes() and "--rescale" not in job.options:  # only now is their number known
        check_processes([parse_recipe(job.recipe)], gpus * cluster.nodes)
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
