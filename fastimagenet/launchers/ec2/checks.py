"""All that can be learnt and checked before anything is paid for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fastimagenet.errors import UserError
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.ec2.cloud import Cloud, CloudError
from fastimagenet.launchers.job import Job
from fastimagenet.runs.locate import find_store, sizes_to_read
from fastimagenet.schedule import parse_recipe
from fastimagenet.storage.s3 import is_s3
from fastimagenet.store.staging import bytes_to_stage

AMI_PARAMETER = "/aws/service/deeplearning/ami/{architecture}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
# Beside the image itself: torch and its CUDA libraries, and checkpoints.
WORKING_GB = 20


@dataclass(frozen=True)
class Site:
    image: dict[str, Any]
    subnet: dict[str, Any]
    efa_cards: int
    can_cluster: bool


def survey(cloud: Cloud, cluster: Ec2, job: Job, *, detach: bool) -> Site:
    problems: list[str] = []

    @contextmanager
    def noting(advice: str = "") -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if isinstance(error, CloudError) and error.code in ("", "AuthFailure"):
                raise  # no credentials or no network: every other check would only repeat it
            problems.append(f"{error} {advice}".strip())

    if not is_s3(job.data):
        problems.append(
            "On EC2, DATA must be on S3. Copy the store there with `aws s3 sync`, and give its s3:// address."
        )
    if (cluster.spot or detach) and job.command == "train" and not is_s3(job.run):
        problems.append("A spot or detached run can lose its machines at any time. Give an s3:// address as --out.")
    if any(each.startswith("--continue-from=") and not is_s3(each.partition("=")[2]) for each in job.options):
        problems.append("The instances cannot read a checkpoint that is here. Give --continue-from an s3:// address.")
    if not cluster.python and ("--loader=dali" in job.options or parse_recipe(job.recipe).optimizer == "apex-sgd"):
        problems.append(
            "DALI and apex are not installed on the instances. Set `ami` and `python` to some that have them."
        )
    kind: dict[str, Any] = {}
    image: dict[str, Any] = {}
    subnet: dict[str, Any] = {}
    with noting("Check instance_type and region."):
        kind = cloud.look("ec2", "describe_instance_types", InstanceTypes=[cluster.instance_type])["InstanceTypes"][0]
    if kind:
        with noting():
            _check_type(kind, cluster)
        with noting("Set `ami` to an image with NVIDIA's driver."):
            image = _find_image(cloud, cluster, kind)
        with noting():
            subnet = _find_subnet(cloud, cluster)
    with noting("Set key_name to one of this region's key pairs."):
        cloud.look("ec2", "describe_key_pairs", KeyNames=[cluster.key_name])
    with noting("Set instance_profile to one that may read DATA and write RUN."):
        _check_profile(cloud, cluster)
    if is_s3(job.data):
        with noting():
            _check_disk(cluster, job, image)
    if problems:
        raise UserError("Nothing was started, because of these problems:\n" + "\n".join(dict.fromkeys(problems)))

    network = kind["NetworkInfo"]
    efa_cards = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1) if network.get("EfaSupported") else 0
    return Site(
        image, subnet, efa_cards, "cluster" in kind.get("PlacementGroupInfo", {}).get("SupportedStrategies", ())
    )


def _check_type(kind: dict[str, Any], cluster: Ec2) -> None:
    gpus = sum(each["Count"] for each in kind.get("GpuInfo", {}).get("Gpus", ()))
    if not cluster.procs and gpus < (cluster.gpus or 1):
        raise UserError(f"{cluster.instance_type} has {gpus} GPUs. Choose another type, lower gpus, or set procs.")
    if cluster.spot and "spot" not in kind["SupportedUsageClasses"]:
        raise UserError(f"{cluster.instance_type} is not sold as spot. Choose another type, or set spot = false.")


def _find_image(cloud: Cloud, cluster: Ec2, kind: dict[str, Any]) -> dict[str, Any]:
    architecture = "arm64" if "arm64" in kind["ProcessorInfo"]["SupportedArchitectures"] else "x86_64"
    parameter = AMI_PARAMETER.format(architecture=architecture)
    name = cluster.ami or cloud.look("ssm", "get_parameter", Name=parameter)["Parameter"]["Value"]
    if images := cloud.look("ec2", "describe_images", ImageIds=[name])["Images"]:
        return images[0]
    raise UserError(f"There is no image {name} in {cluster.region}.")


def _find_subnet(cloud: Cloud, cluster: Ec2) -> dict[str, Any]:
    of_type = [{"Name": "instance-type", "Values": [cluster.instance_type]}]
    offers = cloud.look("ec2", "describe_instance_type_offerings", LocationType="availability-zone", Filters=of_type)
    zones = sorted(each["Location"] for each in offers["InstanceTypeOfferings"])
    default = {"Filters": [{"Name": "default-for-az", "Values": ["true"]}]}
    subnets = cloud.look("ec2", "describe_subnets", **({"SubnetIds": [cluster.subnet]} if cluster.subnet else default))
    if usable := [each for each in subnets["Subnets"] if each["AvailabilityZone"] in zones]:
        return min(usable, key=lambda each: each["AvailabilityZone"])
    raise UserError(
        f"Set `subnet` to one in a zone that offers {cluster.instance_type}: {', '.join(zones) or 'none here'}."
    )


def _check_profile(cloud: Cloud, cluster: Ec2) -> None:
    try:
        cloud.look("iam", "get_instance_profile", InstanceProfileName=cluster.instance_profile)
    except CloudError as error:
        if error.code != "AccessDenied":  # many who may use a profile may not look at it
            raise


def _check_disk(cluster: Ec2, job: Job, image: dict[str, Any]) -> None:
    store = find_store(job.data)
    data_gb = bytes_to_stage(store.manifest, sizes_to_read(store, parse_recipe(job.recipe), job.run)) / 2**30
    image_gb = sum(each.get("Ebs", {}).get("VolumeSize", 0) for each in image.get("BlockDeviceMappings", ())[:1])
    if (needed := round(image_gb + 1.2 * data_gb + WORKING_GB)) > cluster.disk_gb:
        raise UserError(f"The image, the data and the packages need {needed} GB a machine. Raise disk_gb.")
