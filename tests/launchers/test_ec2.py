"""`launch cluster` on EC2, against moto. Where instances have to run, network namespaces stand in for them."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys

import aws
import pytest
import tomli_w
from network import HUB_ADDRESS, private_network
from support import FASTIMAGENET, ROOT, checkpoints_in, files_of, start, wait_until

from fastimagenet import UserError
from fastimagenet.launchers.ec2 import checks, fleet
from fastimagenet.launchers.ec2.cloud import Cloud, CloudError
from fastimagenet.launchers.job import Outcome
from fastimagenet.launchers.node_runtime import _record_last_failure
from fastimagenet.launchers.run_copies import NotSavedError
from fastimagenet.launchers.ssh_launcher import SshLauncher

KEYS = {
    "kind": "ec2",
    "region": "us-east-1",
    "instance_type": "p4d.24xlarge",
    "nodes": 2,
    "max_hours": 2,
    "key_name": "my-key",
    "ssh_from": "203.0.113.7/32",
    "instance_profile": "my-profile",
    "price_per_hour": 20,
}


class Account:
    def __init__(self, session, store, recipe, folder):
        self.ec2, self.folder, self._recipe = session.client("ec2"), folder, recipe
        self.bucket = session.resource("s3").create_bucket(Bucket="mine")
        self.data = aws.upload(self.bucket, store, "data")
        self.ec2.create_key_pair(KeyName="my-key")
        session.client("iam").create_instance_profile(InstanceProfileName="my-profile")
        self.image = self.ec2.describe_images(Owners=["amazon"])["Images"][0]["ImageId"]
        session.client("ssm").put_parameter(Name="/test/x86_64/ami-id", Value=self.image, Type="String")

    def command(self, *more, out="s3://mine/run", **keys):
        (self.folder / "ec2.toml").write_text(tomli_w.dumps(KEYS | keys))
        return (
            "launch",
            "cluster",
            self.folder / "ec2.toml",
            self.data,
            "--schedule",
            self._recipe,
            "--out",
            out,
            *more,
        )

    def instances(self, state="running"):
        found = self.ec2.describe_instances(Filters=[{"Name": "instance-state-name", "Values": [state]}])
        return [each for reservation in found["Reservations"] for each in reservation["Instances"]]

    def groups(self):
        security = [
            each for each in self.ec2.describe_security_groups()["SecurityGroups"] if each["GroupName"] != "default"
        ]
        return security + self.ec2.describe_placement_groups()["PlacementGroups"]


@pytest.fixture
def account(cloud, store, recipe, tmp_path, monkeypatch):
    # moto lacks the Deep Learning AMI's parameter, and lets nobody make one under /aws.
    monkeypatch.setattr(checks, "AMI_PARAMETER", "/test/{architecture}/ami-id")
    return Account(cloud, store, recipe, tmp_path)


@pytest.fixture
def without_ssh(monkeypatch):
    """moto's instances have addresses that are not ours, so nothing may try them. Gives the jobs that would run."""
    jobs = []
    monkeypatch.setattr("fastimagenet.launchers.ssh.Host.run", None)
    monkeypatch.setattr(fleet.Ec2Fleet, "wait_for", lambda *_: [])
    monkeypatch.setattr(fleet.Ec2Fleet, "_install", lambda *_: None)
    monkeypatch.setattr(SshLauncher, "statuses", lambda *_, **__: {})
    monkeypatch.setattr(SshLauncher, "launch", lambda self, job, detach: jobs.append(job))
    return jobs


def requests_in(out, operation):
    return [json.loads(line.split(" ", 3)[3]) for line in out.splitlines() if line.startswith(f"aws ec2 {operation} ")]


def test_a_dry_run_of_the_shipped_file_shows_everything_and_changes_nothing(cli, account, without_ssh, tmp_path):
    command = account.command("--dry-run")
    out = cli(*command[:2], ROOT / "launch/ec2.toml", *command[3:]).ok().out
    (request,) = requests_in(out, "run-instances")
    assert (request["MinCount"], request["ImageId"]) == (2, account.image)
    assert [(each["InterfaceType"], each["AssociatePublicIpAddress"]) for each in request["NetworkInterfaces"]] == [
        ("efa", True)
    ]
    assert request["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert requests_in(out, "create-placement-group")[0]["GroupName"] == request["Placement"]["GroupName"]
    assert requests_in(out, "terminate-instances") and "pip install" in out and "launch node start" in out
    assert not (account.instances() or account.groups() or without_ssh or (tmp_path / "state").exists())

    (request,) = requests_in(cli(*account.command("--dry-run", public_ip=False)).ok().out, "run-instances")
    assert [each["InterfaceType"] for each in request["NetworkInterfaces"]] == ["efa"] + ["efa-only"] * 3
    (request,) = requests_in(cli(*account.command("--dry-run", instance_type="g4dn.xlarge")).ok().out, "run-instances")
    assert request["NetworkInterfaces"][0]["InterfaceType"] == "interface"


def test_a_detached_run_is_locked_down_and_tagged_and_stop_finds_it(cli, account, without_ssh):
    cli(*account.command("--detach", spot=True)).ok()
    instances, (security, placement) = account.instances(), account.groups()
    assert [each["InstanceLifecycle"] for each in instances] == ["spot"] * 2
    assert all("fastimagenet-run" in [tag["Key"] for tag in each["Tags"]] for each in (*instances, security, placement))
    rules = {
        (
            each["IpProtocol"],
            each.get("FromPort"),
            *(r["CidrIp"] for r in each["IpRanges"]),
            *(p["GroupId"] for p in each["UserIdGroupPairs"]),
        )
        for each in security["IpPermissions"]
    }
    assert rules == {("tcp", 22, "203.0.113.7/32"), ("-1", None, security["GroupId"])}
    attribute = account.ec2.describe_instance_attribute(InstanceId=instances[0]["InstanceId"], Attribute="userData")
    user_data = base64.b64decode(attribute["UserData"]["Value"]).decode()
    assert "shutdown -h +120" in user_data and without_ssh[0].mark_when_over in user_data
    assert "dummy" not in user_data.lower()

    cli(*account.command()).refused("already has instances")
    cli(*account.command("--detach", out="s3://mine/another")).ok()
    assert "instance-hours, about" in cli("launch", "stop", account.folder / "ec2.toml", "s3://mine/run/").ok().err
    assert (len(account.instances()), len(account.groups())) == (2, 2)
    cli("launch", "stop", account.folder / "ec2.toml", "--all").ok()
    assert not (account.instances() or account.groups())


def test_all_problems_are_found_before_anything_is_paid_for(cli, account, without_ssh, unbroken, long_recipe, tmp_path):
    wrong = {"key_name": "absent", "instance_profile": "nobody", "gpus": 16, "spot": True, "disk_gb": 10}
    cli(*account.command(out=tmp_path / "run", **wrong)).refused(
        "key_name", "instance_profile", "has 8 GPUs", "s3://", "disk_gb"
    )
    cli(*account.command(instance_type="p99.huge")).refused("instance_type")
    cli(*account.command(out="s3://absent/run")).refused("s3://absent/run")
    cli(*account.command("--set", "arch=resnet5O")).refused("Did you mean 'resnet50'")
    cli(*account.command("--continue-from", "here", "--loader", "dali")).refused("--continue-from", "DALI")
    aws.upload(account.bucket, unbroken, "done")
    cli(*account.command(out="s3://mine/done")).refused("different recipe")
    assert "already finished" in cli(*account.command("--schedule", long_recipe, out="s3://mine/done")).ok().err
    account.data = str(tmp_path)
    cli(*account.command()).refused("DATA must be on S3")
    assert not (account.instances() or account.instances("terminated") or account.groups())


@pytest.mark.lengthy
def test_what_new_instances_would_lack_is_refused_before_paying(cli, account, without_ssh, unbroken, tmp_path):
    for key in ("teacher", "pretrained"):
        cli(*account.command(f"--set={key}={unbroken}")).refused(f"cannot read {unbroken}", f"set {key} to its s3://")
    cli(*account.command(f"--set=teacher={unbroken}", ami=account.image)).refused("cannot read")
    cli(*account.command("--set=teacher=s3://mine/teacher")).refused("nothing at s3://mine/teacher")
    cli(*account.command("--set=teacher=timm:resnet50", "--wandb=mine")).refused("lack timm, wandb")
    cli(*account.command("--set=objective=absent:loss")).refused("'absent:loss' is not here")
    assert not (account.instances() or account.instances("terminated") or account.groups())

    teacher = aws.upload(account.bucket, unbroken, "teacher")
    cli(*account.command("--dry-run", f"--set=teacher={teacher}", f"--set=pretrained={teacher}/best.safetensors")).ok()
    cli(*account.command("--dry-run", "--set=teacher=/in/the/image.safetensors", ami=account.image)).ok()
    account.bucket.put_object(Key=f"run/checkpoints/{checkpoints_in(unbroken)[0]}", Body=b"")
    cli(*account.command("--dry-run", f"--set=pretrained={unbroken}")).ok()  # a run that resumes does not read them


@pytest.mark.parametrize("when", ["authorize_security_group_egress", "run_instances", "install", "training", "ctrl-c"])
def test_everything_is_released_whatever_fails(cli, account, without_ssh, monkeypatch, when):
    def fail(*_, **__):
        raise KeyboardInterrupt if when == "ctrl-c" else UserError("it went wrong")

    def change(self, operation, **parameters):
        if operation == when:
            raise CloudError("it went wrong", "InsufficientInstanceCapacity")
        return self.look("ec2", operation, **parameters)

    monkeypatch.setattr(Cloud, "change", change)
    monkeypatch.setattr(*((fleet.Ec2Fleet, "_install") if when == "install" else (SshLauncher, "launch")), fail)
    assert cli(*account.command()).code != 0
    assert len(account.instances("terminated")) == (0 if "_" in when else 2)
    assert not (account.instances() or account.groups())


def test_the_one_machine_with_an_unsaved_run_is_kept(cli, account, without_ssh, monkeypatch, tmp_path):
    def fail_to_save(self, job, detach):
        raise NotSavedError("The disk is full.", self._fleet.hosts[:1])

    monkeypatch.setattr(SshLauncher, "launch", fail_to_save)
    outcome = cli(*account.command(out=tmp_path / "run"))
    (kept,) = account.instances()
    outcome.refused("disk is full", f"{kept['InstanceId']} is STILL RUNNING")
    cli("launch", "stop", account.folder / "ec2.toml", tmp_path / "run").ok()
    assert not (account.instances() or account.groups())


def test_a_detached_runs_failure_outlives_its_machines(cli, account, without_ssh):
    account.command()
    for host, kind in (("a", "lost"), ("b", "error"), ("c", "lost")):
        _record_last_failure("s3://mine/run", host, Outcome(kind=kind, message=f"it ended as {kind}"))
    assert "b: it ended as error" in cli("launch", "status", account.folder / "ec2.toml", "s3://mine/run").ok().out


def test_what_launch_stop_ends_is_not_replaced(cli, account, without_ssh, monkeypatch):
    def stopped_from_elsewhere(self, job, detach):
        cli("launch", "stop", account.folder / "ec2.toml", job.run).ok()
        self._fleet.recover(4, 1)

    monkeypatch.setattr(SshLauncher, "launch", stopped_from_elsewhere)
    assert cli(*account.command()).code == 75
    assert (len(account.instances("terminated")), account.instances()) == (2, [])


@pytest.mark.slow
def test_a_job_saves_and_stops_before_its_machines_time_is_up(store, long_recipe, tmp_path):
    """The seconds are those that EC2's fleet allows; the alarm that they set is brought forward."""
    job = {"data": str(store), "run": str(tmp_path / "run"), "recipe": long_recipe.read_text(), "procs": 1}
    job |= {"env": {"GATE": str(tmp_path)}, "seconds_allowed": 1000, "mark_when_over": str(tmp_path / "over")}
    request = {"host": "here", "job": job, "place": {"machines": 1, "address": "127.0.0.1", "first": True}}
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with start(*FASTIMAGENET, "launch", "node", "run", stdin=subprocess.PIPE, env=environment) as node:
        print(json.dumps(request), file=node.stdin, flush=True)
        wait_until(lambda: checkpoints_in(tmp_path / "run") or node.poll() is not None)
        node.send_signal(signal.SIGALRM)
        out, err = node.communicate(timeout=60)
    assert "time is nearly up" in out and "Saved after step" in err
    assert (tmp_path / "over").exists()


# ssh's ProxyCommand: gives each instance the next free machine, and joins stdin and stdout to that one's sshd.
PROXY = """#!/bin/bash
number=$(flock {list} sh -c 'grep -qx "$0" {list} || echo "$0" >> {list}; grep -nx "$0" {list} | cut -d: -f1' "$1")
exec 3<> /dev/tcp/10.77.0.$number/22 || exit
cat <&0 >&3 &
cat <&3
kill $!
"""


@pytest.mark.parametrize("losses", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.lengthy
def test_a_spot_run_finishes_and_replaces_a_lost_instance(store, long_recipe, unbroken, tmp_path, monkeypatch, losses):
    gate, proxy, seen = tmp_path / "gate", tmp_path / "proxy", tmp_path / "addresses"
    proxy.write_text(PROXY.format(list=seen))
    proxy.chmod(0o755)
    nodes = 2 if losses else 1
    if losses:
        gate.touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with private_network(tmp_path) as network, aws.moto_server(HUB_ADDRESS) as endpoint:
        account = Account(aws.use(monkeypatch, endpoint), store, long_recipe, tmp_path)
        for _ in range(nodes + losses):
            network.add_machine().boot(GATE=gate, PIP_NO_INDEX=1, **aws.environment(endpoint))
        if not losses:  # spares compiling the kernels again; numba finds them fresh, since tar keeps files' times
            kernels = "fastimagenet/pixels/__pycache__"
            shutil.copytree(ROOT / kernels, network.machines[0].disk / fleet.CODE / kernels)
        options = ["-F", "none", "-i", str(tmp_path / "key"), "-o", f"ProxyCommand={proxy} %h"]
        keys = {"spot": True, "nodes": nodes, "procs": 2 // nodes}
        keys |= {"ami": account.image, "user": "root", "python": sys.executable}
        with start(*FASTIMAGENET, *account.command(ssh_options=options, **keys)) as launcher:

            def saved():
                assert launcher.poll() is None, launcher.communicate()[1]
                return list(account.bucket.objects.filter(Prefix="run/checkpoints/"))

            def lose_one():
                wait_until(saved, 200, pause=0.5)
                lost = network.machines[0]
                (victim,) = (
                    each for each in account.instances() if each["PublicIpAddress"] == seen.read_text().split()[0]
                )
                account.ec2.terminate_instances(InstanceIds=[victim["InstanceId"]])
                lost.kill("node", "run", how=signal.SIGTERM)  # a shutdown gives a moment's notice
                wait_until(lambda: not lost.processes("train"))
                lost.kill()
                gate.unlink()

            try:
                if losses:
                    lose_one()
                _, err = launcher.communicate(timeout=200)
            finally:
                launcher.kill()
        assert launcher.returncode == 0, err
        for name in ("model.safetensors", "best.safetensors"):
            assert aws.download(account.bucket, f"run/{name}") == (unbroken / name).read_bytes()
        assert (err.count("Rented"), "Resuming at epoch" in err) == (1 + losses, bool(losses))
        assert "instance-hours" in err and "that the launcher sent" in err  # tests/tiny.py
        assert len(account.instances("terminated")) == nodes + losses
        assert not (account.instances() or account.groups())
        replacement = files_of(network.machines[-1].disk)
        assert any(
            name.startswith("fastimagenet-code/fastimagenet/cli/") and name.endswith(".pyc") for name in replacement
        )
        assert b"dummy-secret" not in b"".join(replacement.values()) + err.encode()
