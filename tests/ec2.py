"""An AWS account on moto, and network namespaces that stand in for its instances."""

import contextlib
import re
import shutil
import sys
from importlib import metadata

import aws
import tomli_w
from network import HUB_ADDRESS, private_network
from support import ROOT
from unreliable import CuttingProxy, MetadataService

from fastimagenet.launchers.ec2.scripts import CODE

# ssh's ProxyCommand: gives each instance the next free machine, and joins stdin and stdout to that one's sshd.
PROXY = """#!/bin/bash
number=$(flock {list} sh -c 'grep -qx "$0" {list} || echo "$0" >> {list}; grep -nx "$0" {list} | cut -d: -f1' "$1")
exec 3<> /dev/tcp/10.77.0.$number/22 || exit
cat <&0 >&3 &
cat <&3
kill $!
"""
# After a kill, a start would otherwise wait 35 s for the lease on RUN.
SHORT_LEASE = """import os
if "RANK" in os.environ:
    from fastimagenet.runs import mirror
    mirror.RENEW_SECONDS, mirror.EXPIRY_SECONDS = 0.5, 3
"""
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
    "public_ip": True,
}


class Account:
    def __init__(self, session, store, recipe, folder):
        self.ec2, self.folder, self._recipe = session.client("ec2"), folder, recipe
        self.bucket = session.resource("s3").create_bucket(Bucket="mine")
        self.data = aws.upload(self.bucket, store, "data")
        self.ec2.create_key_pair(KeyName="my-key")
        session.client("iam").create_instance_profile(InstanceProfileName="my-profile")
        self.image = self.ec2.describe_images(Owners=["amazon"])["Images"][0]["ImageId"]

    def command(self, *more, out="s3://mine/run", **keys):
        (self.folder / "ec2.toml").write_text(tomli_w.dumps({k: v for k, v in (KEYS | keys).items() if v is not None}))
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

    def publish(self, name, version=None, tags="py3-none-any"):
        """Makes this the one file of `name` in the package index."""
        wheel = f"{name.replace('-', '_')}-{version or metadata.version(name).partition('+')[0]}-{tags}.whl"
        (self.index / name).mkdir(parents=True, exist_ok=True)
        (self.index / name / "index.html").write_text(f'<a href="{wheel}">{wheel}</a>')

    def quota(self, request, vcpus):
        return {"Quota": {"QuotaCode": request["QuotaCode"], "QuotaName": "Running instances", "Value": float(vcpus)}}

    def groups(self):
        security = [
            each for each in self.ec2.describe_security_groups()["SecurityGroups"] if each["GroupName"] != "default"
        ]
        return security + self.ec2.describe_placement_groups()["PlacementGroups"]


class Region:
    """A place where launches really run. Each instance is the next of `machines`, once ssh first asks for it."""

    def __init__(self, account, network, service, s3_link):
        self.account, self.network, self.metadata, self.s3_link = account, network, service, s3_link
        self.gate, self._seen = network.root / "gate", network.root / "addresses"
        (network.root / "proxy").write_text(PROXY.format(list=self._seen))
        (network.root / "proxy").chmod(0o755)
        self._seen.touch()

    def add_machines(self, count):
        settings = aws.environment(f"http://{HUB_ADDRESS}:{self.s3_link.port}") | self.metadata.environment()
        for _ in range(count):
            (machine := self.network.add_machine()).boot(GATE=self.gate, **settings)
            # This spares compiling the kernels again. numba finds them fresh, since tar keeps the files' times.
            kernels = "fastimagenet/data/pixels/__pycache__"
            shutil.copytree(ROOT / kernels, machine.disk / CODE / kernels)
            (machine.disk / CODE / "sitecustomize.py").write_text(SHORT_LEASE)

    def command(self, *more, nodes, **keys):
        options = ["-F", "none", "-i", str(self.network.root / "key")]
        for each in (f"ProxyCommand={self.network.root}/proxy %h", "ServerAliveInterval=2", "ConnectTimeout=5"):
            options += ["-o", each]
        keys |= {"spot": True, "nodes": nodes, "procs": 2 // nodes, "env": {"PIP_NO_INDEX": "1"}}
        keys |= {"ami": self.account.image, "user": "root", "python": sys.executable, "ssh_options": options}
        return self.account.command(*more, **keys)

    def machines(self, state="running"):
        """Returns the machine of each instance in `state` that ssh has asked for, by the instance's id."""
        by_address = dict(zip(self._seen.read_text().split(), self.network.machines, strict=False))
        found = ((each["InstanceId"], each.get("PublicIpAddress")) for each in self.account.instances(state))
        return {name: by_address[address] for name, address in found if address in by_address}


@contextlib.contextmanager
def region(store, recipe, folder, patch):
    patch.setenv("XDG_STATE_HOME", str(folder / "state"))
    with (
        private_network(folder) as network,
        aws.moto_server(HUB_ADDRESS) as endpoint,
        MetadataService(HUB_ADDRESS) as service,
        CuttingProxy(HUB_ADDRESS, int(endpoint.rpartition(":")[2]), after_bytes=4000) as s3_link,
    ):
        yield Region(Account(aws.use(patch, endpoint), store, recipe, folder), network, service, s3_link)


def resumed_where_saved(log):
    """For each save at a stop, whether the run went on from that very step."""
    pairs = re.findall(r"Saved after step (\d+) of epoch (\d+)\..*?Resuming at epoch (\d+), step (\d+)", log, re.DOTALL)
    return [(epoch, step) == (resumed_epoch, resumed_step) for step, epoch, resumed_epoch, resumed_step in pairs]
