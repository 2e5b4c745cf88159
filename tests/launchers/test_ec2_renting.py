"""Getting instances: zones, waiting, quotas, reservations and network cards. Replies that moto lacks are scripted."""

import base64
import datetime
import re
import time

import pytest

from fastimagenet.launchers.ec2.site import efa_cards

pytestmark = pytest.mark.usefixtures("without_ssh")
NO_CAPACITY = "InsufficientInstanceCapacity"


def zones_tried(account):
    subnets = {each["SubnetId"]: each["AvailabilityZone"][-1] for each in account.ec2.describe_subnets()["Subnets"]}
    return "".join(subnets[each["NetworkInterfaces"][0]["SubnetId"]] for each in account.script.sent("RunInstances"))


def refuse(account, *codes):
    """Makes EC2 answer the next requests for instances with these errors. None lets one through."""
    waiting = list(codes)
    account.script.replies["RunInstances"] = lambda _: waiting.pop(0) if waiting else None
    offers = [{"InstanceType": "p4d.24xlarge", "Location": f"us-east-1{zone}"} for zone in "dba"]
    account.script.replies["DescribeInstanceTypeOfferings"] = lambda _: {"InstanceTypeOfferings": offers}


def test_every_zone_is_tried_until_one_has_capacity(cli, account):
    refuse(account, NO_CAPACITY, "Unsupported", "InsufficientFreeAddressesInSubnet", "UnfulfillableCapacity")
    err = cli(*account.command("--detach")).ok().err
    assert zones_tried(account) == "abdad"
    assert "Waiting up to 10 minutes for 2 p4d.24xlarge: in us-east-1a, EC2 has too few" in err
    requests = account.script.sent("RunInstances")
    assert len({each["ClientToken"] for each in requests}) == 5  # a token is bound to its first request
    assert [each["Placement"]["GroupName"][-1] for each in requests] == list("abdad")
    cli("launch", "stop", account.folder / "ec2.toml", "s3://mine/run").ok()
    assert not (account.instances() or account.groups())


def test_the_wait_ends_when_stated_and_leaves_nothing(cli, account):
    refuse(account, *[NO_CAPACITY] * 3)
    cli(*account.command(capacity_wait_minutes=0)).refused("us-east-1a", "us-east-1d", "capacity_wait_minutes")
    assert (zones_tried(account), account.groups()) == ("abd", [])
    refuse(account, "InvalidParameterValue")
    cli(*account.command()).refused("InvalidParameterValue")
    assert zones_tried(account) == "abda"


def test_a_request_without_an_answer_is_repeated_with_its_token(cli, account):
    refuse(account, "InternalError", "RequestLimitExceeded")
    cli(*account.command()).ok()
    assert zones_tried(account) == "aaa"
    assert len({each["ClientToken"] for each in account.script.sent("RunInstances")}) == 1


def test_the_users_subnets_are_tried_in_their_order(cli, account):
    subnets = {each["AvailabilityZone"][-1]: each["SubnetId"] for each in account.ec2.describe_subnets()["Subnets"]}
    refuse(account, NO_CAPACITY)
    cli(*account.command(subnet=[subnets[zone] for zone in "dca"])).ok()
    assert zones_tried(account) == "da"
    cli(*account.command(subnet=subnets["c"])).refused("Set `subnet`", "us-east-1a, us-east-1b, us-east-1d")


def test_an_instance_that_ends_while_starting_is_replaced_in_the_same_zone(cli, account):
    def end_one(_):
        if len(instances := account.instances()) == 2 and not account.instances("terminated"):
            account.ec2.terminate_instances(InstanceIds=[instances[0]["InstanceId"]])

    refuse(account, NO_CAPACITY, None, NO_CAPACITY)
    account.script.replies["DescribeInstances"] = end_one
    assert "while it was starting" in cli(*account.command("--detach")).ok().err
    assert (zones_tried(account), len(account.instances())) == ("abbb", 2)
    assert len({seconds_of(each) for each in account.script.sent("RunInstances")[1:]}) == 1


@pytest.mark.parametrize("other", ["stop", "launch"])
def test_a_waiting_launch_gives_way_to_a_stop_or_another_launch(cli, account, other):
    def meanwhile(_):
        del account.script.replies["RunInstances"]
        words = ("launch", "stop", account.folder / "ec2.toml", "--all")
        cli(*(words if other == "stop" else account.command("--detach", nodes=1, subnet=subnet))).ok()
        return NO_CAPACITY

    refuse(account)
    subnet = min(account.ec2.describe_subnets()["Subnets"], key=lambda each: each["AvailabilityZone"])["SubnetId"]
    account.script.replies["RunInstances"] = meanwhile
    assert cli(*account.command(nodes=1, subnet=subnet)).code == 75
    assert len(account.instances()) == len(account.groups()) == (other == "launch")


@pytest.mark.parametrize(
    ("keys", "code", "needed"),
    [
        ({}, "L-417A185B", 192),
        ({"spot": True}, "L-7212CCBC", 192),
        ({"instance_type": "g5.48xlarge", "nodes": 3}, "L-DB2E81BA", 576),
        ({"instance_type": "c5.large", "procs": 1, "spot": True}, "L-34B43A08", 4),
    ],
)
def test_the_quota_is_checked_first(cli, account, keys, code, needed):
    account.script.replies["GetServiceQuota"] = lambda request: account.quota(request, needed - 1)
    cli(*account.command(**keys)).refused(f"--quota-code {code} --desired-value {needed}")
    assert not account.script.sent("CreateSecurityGroup")
    account.script.replies["GetServiceQuota"] = lambda request: account.quota(request, needed)
    cli(*account.command("--dry-run", **keys)).ok()


@pytest.mark.parametrize(("spot", "in_use"), [(False, 8 + 8 + 96), (True, 32)])
def test_the_quota_counts_the_vcpus_that_share_it(cli, account, spot, in_use):
    def rent(instance_type, count=1, **more):
        request = {"ImageId": account.image, "InstanceType": instance_type, "MinCount": count, "MaxCount": count}
        return account.ec2.run_instances(**request, **more)["Instances"][0]["InstanceId"]

    rent("g6.2xlarge", 2)
    rent("g4dn.metal")
    rent("g5.8xlarge", InstanceMarketOptions={"MarketType": "spot"})
    rent("p4d.24xlarge")
    account.ec2.stop_instances(InstanceIds=[rent("g5.48xlarge")])
    command = account.command("--detach", instance_type="g5.48xlarge", spot=spot)
    account.script.replies["GetServiceQuota"] = lambda request: account.quota(request, 384 + in_use - 1)
    cli(*command).refused(f"other instances use {in_use}.", f"--desired-value {384 + in_use}")
    account.script.replies["GetServiceQuota"] = lambda request: account.quota(request, 384 + in_use)
    cli(*command).ok()
    cli(*command).refused("already has instances")


def test_a_quota_that_may_not_be_read_stops_nothing(cli, account):
    account.script.replies["GetServiceQuota"] = lambda _: "AccessDeniedException"
    assert "quota was not checked" in cli(*account.command()).ok().err


def in_hours(hours):
    return datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=hours)


def seconds_of(request):
    """When the instances of this request end themselves."""
    script = (
        request["UserData"] if request["UserData"].startswith("#!") else base64.b64decode(request["UserData"]).decode()
    )
    return int(re.search(r"-ge (\d+)", script)[1])


@pytest.fixture
def block(account):
    """A Capacity Block with 3 hours left, from an account in which the zone has another name."""
    (subnet,) = (each for each in account.ec2.describe_subnets()["Subnets"] if each["AvailabilityZone"].endswith("d"))
    facts = {
        "CapacityReservationId": "cr-0123abc",
        "AvailabilityZone": "us-east-1a",
        "AvailabilityZoneId": subnet["AvailabilityZoneId"],
        "InstanceType": "p4d.24xlarge",
        "InstancePlatform": "Linux/UNIX",
        "Tenancy": "default",
        "TotalInstanceCount": 2,
        "AvailableInstanceCount": 2,
        "State": "active",
        "StartDate": in_hours(-21),
        "EndDate": in_hours(3),
        "EndDateType": "limited",
        "InstanceMatchCriteria": "targeted",
        "ReservationType": "capacity-block",
    }
    account.script.replies["DescribeCapacityReservations"] = lambda request: (
        {"CapacityReservations": [dict(facts)]}
        if request["CapacityReservationIds"] == ["cr-0123abc"]
        else "InvalidCapacityReservationId.NotFound"
    )
    return facts


@pytest.mark.parametrize(("max_hours", "hours"), [(None, 2.5), (24, 2.5), (1, 1)])
def test_a_block_is_named_and_the_run_saves_before_it_ends(cli, account, block, max_hours, hours):
    out = cli(*account.command(reservation="cr-0123abc", max_hours=max_hours)).ok().out
    (request,) = account.script.sent("RunInstances")
    assert request["InstanceMarketOptions"] == {"MarketType": "capacity-block"}
    assert request["CapacityReservationSpecification"]["CapacityReservationTarget"] == {
        "CapacityReservationId": "cr-0123abc"
    }
    assert zones_tried(account) == "d"
    assert "Placement" not in request and not account.script.sent("GetServiceQuota")
    assert seconds_of(request) - time.time() == pytest.approx(3600 * hours, abs=100)
    assert int(re.search(r'"seconds_allowed":(\d+)', out)[1]) == pytest.approx(3600 * hours - 600, abs=100)


def test_an_ordinary_reservation_brings_its_placement_group_and_no_end(cli, account, block):
    arn = "arn:aws:ec2:us-east-1:123456789012:placement-group/ours"
    block |= {"ReservationType": "default", "PlacementGroupArn": arn, "Tenancy": "dedicated"}
    cli(*account.command(reservation="cr-0123abc", max_hours=None)).refused("Add max_hours")
    cli(*account.command(reservation="cr-0123abc", max_hours=5)).ok()
    (request,) = account.script.sent("RunInstances")
    assert request["Placement"] == {"GroupName": "ours", "Tenancy": "dedicated"}
    assert "InstanceMarketOptions" not in request and "CapacityReservationSpecification" in request
    assert seconds_of(request) - time.time() == pytest.approx(3600 * 5, abs=100)
    assert not account.script.sent("DeletePlacementGroup")


def test_a_block_that_is_about_to_start_is_waited_for(cli, account, block):
    def starting(_):
        looks = len(account.script.sent("DescribeCapacityReservations"))
        assert looks > 4 or not account.script.sent("RunInstances")
        early = {"State": "scheduled", "TotalInstanceCount": 0, "StartDate": in_hours(0.1)}
        return {"CapacityReservations": [block | early if looks < 4 else block]}

    account.script.replies["DescribeCapacityReservations"] = starting
    assert "the reservation has not started" in cli(*account.command(reservation="cr-0123abc")).ok().err


@pytest.mark.parametrize(
    ("facts", "keys", "message"),
    [
        ({}, {"reservation": "cr-999"}, "Check reservation and region"),
        ({}, {"spot": True}, "Remove `spot` or `reservation`"),
        ({}, {"nodes": 3}, "has 2 instances"),
        ({"InstanceType": "p5.48xlarge"}, {}, "is for p5.48xlarge"),
        ({"State": "expired"}, {}, "is expired"),
        ({"InstancePlatform": "Ubuntu Pro"}, {}, "Set `ami`"),
        ({"State": "scheduled", "StartDate": 2}, {}, "in 120 minutes"),
        ({"EndDate": 0.9}, {}, "too soon to train"),
        ({"AvailabilityZoneId": "use1-az9"}, {}, "the reservation's zone: use1-az9"),
    ],
)
def test_a_reservation_that_cannot_serve_is_refused(cli, account, block, facts, keys, message):
    block |= {key: in_hours(value) if key.endswith("Date") else value for key, value in facts.items()}
    cli(*account.command(**{"reservation": "cr-0123abc"} | keys)).refused(message)
    assert not account.script.sent("CreateSecurityGroup")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"public_ip": False}, [(0, 0, "interface"), (0, 1, "efa-only"), *((n, 0, "efa-only") for n in (1, 2, 3))]),
        ({"public_ip": False, "efa": False}, [(0, 0, "interface")]),
        ({"efa": False}, [(0, 0, "interface")]),
        ({"instance_type": "g4dn.xlarge"}, [(0, 0, "interface")]),
        ({"instance_type": "p6-b300.48xlarge"}, [(0, 0, "interface")]),
        (
            {"instance_type": "p6-b300.48xlarge", "public_ip": False},
            [(0, 0, "interface"), *((n, 0, "efa-only") for n in range(1, 17))],
        ),
    ],
)
def test_efa_goes_on_the_cards_that_can_have_it(cli, account, keys, expected):
    refuse(account)
    err = cli(*account.command("--dry-run", **keys)).ok().err
    (request,) = account.script.sent("RunInstances")
    cards = [
        (each["NetworkCardIndex"], each["DeviceIndex"], each["InterfaceType"]) for each in request["NetworkInterfaces"]
    ]
    assert cards == expected
    assert ("gets 0 of its 16 EFA cards" in err) == (keys == {"instance_type": "p6-b300.48xlarge"})


def test_going_without_efa_cards_has_to_be_chosen(cli, account):
    refuse(account)
    p5 = {"instance_type": "p5.48xlarge"}
    cli(*account.command(**p5, public_ip=None)).refused(
        "1 of its 32 EFA cards", "public_ip = false", "public_ip = true"
    )
    assert not account.script.sent("CreateSecurityGroup")
    assert "1 of its 32 EFA cards" in cli(*account.command("--dry-run", **p5)).ok().err
    for loses_nothing in ({**p5, "nodes": 1}, {**p5, "efa": False}, {"instance_type": "g5.48xlarge"}):
        assert "EFA" not in cli(*account.command("--dry-run", public_ip=None, **loses_nothing)).ok().err


@pytest.mark.parametrize("name", ["p4d.24xlarge", "p5.48xlarge", "p6-b200.48xlarge", "p6-b300.48xlarge", "g6.48xlarge"])
def test_an_older_boto3_finds_the_same_cards(account, name):
    (kind,) = account.ec2.describe_instance_types(InstanceTypes=[name])["InstanceTypes"]
    expected = efa_cards(kind)
    for card in kind["NetworkInfo"]["NetworkCards"]:
        del card["InterfaceTypes"]
    assert efa_cards(kind) == expected != []
