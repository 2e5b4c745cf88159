"""The way from the instances to S3: their region, and the routes that AWS charges for."""

import re
import subprocess
import sys
from pathlib import Path

import aws
import pytest

from fastimagenet.launchers.ec2.cloud import Cloud, CloudError

pytestmark = pytest.mark.usefixtures("without_ssh")


@pytest.mark.parametrize(("env", "region"), [({}, "us-east-1"), ({"AWS_DEFAULT_REGION": "eu-west-1"}, "eu-west-1")])
def test_boto3_on_an_instance_knows_its_region(cli, account, without_ssh, moto, env, region):
    cli(*account.command(env=env)).ok()
    bare = {name: value for name, value in aws.environment(moto).items() if "REGION" not in name}
    program = "import boto3; print(boto3.Session().region_name)"
    said = subprocess.check_output([sys.executable, "-c", program], env=bare | without_ssh[0].env, text=True)
    assert said.strip() == region


@pytest.mark.parametrize("use", ["data", "--out=", "--set=teacher=", "--set=pretrained=", "--continue-from="])
def test_a_bucket_in_another_region_is_refused(cli, account, cloud, store, quick_train, use):
    far = cloud.resource("s3").create_bucket(
        Bucket="far", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"}
    )
    far.put_object(Key="weights/model.safetensors", Body=b"")
    words = [f"{use}s3://far/{'run' if use == '--out=' else 'weights'}"]
    if use == "--continue-from=":
        words = [use + aws.upload(far, Path(quick_train().out), "parent"), "--epochs=5"]
    if use == "data":
        account.data = aws.upload(far, store, "data")
        words = []
    cli(*account.command(*words)).refused("far is in eu-west-1", "paid_transfer = true")
    assert not account.script.sent("CreateSecurityGroup")
    cli(*account.command(*words, "--dry-run", paid_transfer=True)).ok()


def test_a_buckets_region_is_read_from_a_refusal_too(cli, account, monkeypatch):
    """A policy that allows listing only some prefixes refuses HeadBucket."""
    from botocore.awsrequest import AWSResponse

    def forbidden(**_):
        metadata = {"HTTPHeaders": {"x-amz-bucket-region": regions[0]}}
        return AWSResponse("", 403, {}, None), {"Error": {"Code": "403"}, "ResponseMetadata": metadata}

    monkeypatch.setattr(
        "botocore.handlers.BUILTIN_HANDLERS",
        [*sys.modules["botocore.handlers"].BUILTIN_HANDLERS, ("before-call.s3.HeadBucket", forbidden)],
    )
    regions = ["us-west-2"]
    with pytest.raises(CloudError, match="403"):
        Cloud("us-east-1").look("s3", "head_bucket", Bucket="mine")
    cli(*account.command()).refused("mine is in us-west-2")
    regions = ["us-east-1"]
    cli(*account.command("--dry-run")).ok()


@pytest.mark.parametrize("table_is", ["main", "own"])
def test_s3_behind_nat_is_refused_until_the_given_command_is_run(cli, account, table_is):
    ec2 = account.ec2
    vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
    private, public = (
        ec2.create_subnet(VpcId=vpc, CidrBlock=f"10.0.{number}.0/24", AvailabilityZone="us-east-1a")["Subnet"][
            "SubnetId"
        ]
        for number in (0, 1)
    )

    def own_table(subnet):
        table = ec2.create_route_table(VpcId=vpc)["RouteTable"]["RouteTableId"]
        ec2.associate_route_table(RouteTableId=table, SubnetId=subnet)
        return table

    (main,) = ec2.describe_route_tables(Filters=[{"Name": "vpc-id", "Values": [vpc]}])["RouteTables"]
    table = main["RouteTableId"] if table_is == "main" else own_table(private)
    nat = ec2.create_nat_gateway(SubnetId=public)["NatGateway"]["NatGatewayId"]
    ec2.create_route(RouteTableId=table, DestinationCidrBlock="0.0.0.0/0", NatGatewayId=nat)
    gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
    ec2.create_route(RouteTableId=own_table(public), DestinationCidrBlock="0.0.0.0/0", GatewayId=gateway)
    ec2.create_vpc_endpoint(VpcId=vpc, ServiceName="com.amazonaws.us-east-1.dynamodb", RouteTableIds=[table])
    offers = [{"InstanceType": "p4d.24xlarge", "Location": "us-east-1a"}]
    account.script.replies["DescribeInstanceTypeOfferings"] = lambda _: {"InstanceTypeOfferings": offers}

    cli(*account.command("--dry-run", subnet=public)).ok()
    cli(*account.command("--dry-run", subnet=private, public_ip=False, paid_transfer=True)).ok()
    outcome = cli(*account.command(subnet=[public, private], public_ip=False))
    outcome.refused("through NAT", "create-vpc-endpoint --region us-east-1")
    assert not account.script.sent("CreateSecurityGroup")
    given = re.search(r"--vpc-id (\S+) --service-name (\S+) --route-table-ids ([^`]+)", outcome.err)
    assert given[3] == table
    ec2.create_vpc_endpoint(VpcId=given[1], ServiceName=given[2], RouteTableIds=[given[3]])
    cli(*account.command("--dry-run", subnet=private, public_ip=False)).ok()
