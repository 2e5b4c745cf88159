"""A small cluster of network namespaces, each with Debian's sshd and folders of its own. It has no way out."""

import contextlib
import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from support import run, stub_commands, wait_until

HUB_ADDRESS = "10.77.0.254"
_CLONE_NEWNET = 0x40000000


class Machine:
    def __init__(self, network, number):
        self.name, self.address, self._network = f"node{number}", f"10.77.0.{number}", network
        self.namespace, self._link = f"{network.hub}-{number}", f"link{number}"
        # The machine sees this folder at `network.disk`, as its home.
        self.disk = network.root / self.name
        self.disk.mkdir()
        _ip("netns", "add", self.namespace)
        _ip(
            "-n",
            network.hub,
            "link",
            "add",
            self._link,
            "type",
            "veth",
            "peer",
            "name",
            "fabric0",
            "netns",
            self.namespace,
        )
        _ip("-n", network.hub, "link", "set", self._link, "master", "hub", "up")
        # A bridge such as Docker leaves, which comes first and leads nowhere.
        _ip("-n", self.namespace, "link", "add", "docker0", "type", "bridge")
        for device, address in (("docker0", "172.17.0.1/16"), ("fabric0", f"{self.address}/24")):
            _ip("-n", self.namespace, "address", "add", address, "dev", device)
        for device in ("lo", "docker0", "fabric0"):
            _ip("-n", self.namespace, "link", "set", device, "up")

    def boot(self, *sshd_settings, **environment):
        root, disk = self._network.root, self._network.disk
        inherited = {"PYTHONPATH": os.environ["PYTHONPATH"], "PATH": f"{root}/harmless:{os.environ['PATH']}"}
        environment = {"HOME": disk, "OMP_NUM_THREADS": 1, **inherited, **environment}
        settings = " ".join(f'"{name}={value}"' for name, value in environment.items())
        (root / f"{self.name}.config").write_text(
            f"ListenAddress {self.address}\nHostKey {root}/host_key\nAuthorizedKeysFile {root}/key.pub\n"
            f"StrictModes no\nPidFile none\nUsePAM no\nPasswordAuthentication no\nSetEnv {settings}\n"
            f'ForceCommand cd && echo "Welcome, says a login script" && eval "$SSH_ORIGINAL_COMMAND"\n'
            + "\n".join(sshd_settings)
        )
        script = (
            f"hostname {self.name} && mount --bind {shlex.quote(str(self.disk))} {shlex.quote(str(disk))} && "
            f"exec /usr/sbin/sshd -D -f {root}/{self.name}.config"
        )
        self._sshd = subprocess.Popen(["ip", "netns", "exec", self.namespace, "unshare", "-mu", "sh", "-c", script])
        wait_until(lambda: ":22 " in run("ss", "-N", self.namespace, "-ltn").out or self._sshd.poll() is not None)
        assert self._sshd.poll() is None

    def processes(self, *words):
        """Those whose command line has all of `words`."""
        found = []
        for pid in run("ip", "netns", "pids", self.namespace).ok().out.split():
            with contextlib.suppress(psutil.Error):
                if set(words) <= set(psutil.Process(int(pid)).cmdline()):
                    found.append(int(pid))
        return found

    def kill(self, *words, how=signal.SIGKILL):
        """With no words, as if the power had failed."""
        for pid in self.processes(*words):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, how)

    def set_link(self, state):
        _ip("-n", self._network.hub, "link", "set", self._link, state)


class Network:
    def __init__(self, root):
        self.root, self.disk, self.hub = root, root / "disk", f"fastimagenet-{uuid.uuid4().hex[:8]}"
        self.machines = []
        self.disk.mkdir()
        # The machines share this one's system, which an installation on them must leave alone.
        stub_commands(root / "harmless", dict.fromkeys(("apt-get", "dnf", "lsblk", "mkfs.ext4", "systemctl"), "exit 1"))
        Path("/run/sshd").mkdir(exist_ok=True)
        for key in ("key", "host_key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key).ok()
        (root / "known_hosts").write_text(f"10.77.0.* {(root / 'host_key.pub').read_text()}")
        self.ssh_config = root / "ssh_config"
        self.ssh_config.write_text(
            "".join(f"Host node{number}\n  HostName 10.77.0.{number}\n" for number in range(1, 10))
            + f"Host *\n  IdentityFile {root}/key\n  UserKnownHostsFile {root}/known_hosts\n"
            + "  StrictHostKeyChecking yes\n"
        )

    def add_machine(self):
        self.machines.append(Machine(self, len(self.machines) + 1))
        return self.machines[-1]

    def jump_through(self, machine):
        """From now on ssh reaches node1.N, for any N, as node1 by way of `machine`."""
        behind = f"Host node1.*\n  HostName 10.77.0.1\n  ProxyJump {machine.name}\n"
        self.ssh_config.write_text(behind + self.ssh_config.read_text())

    def cluster_keys(self, **more):
        quick = ["-o", "ConnectTimeout=2", "-o", "ServerAliveInterval=1"]
        keys = {"kind": "ssh", "hosts": [machine.name for machine in self.machines], "procs": 1}
        keys |= {"command": [sys.executable, "-m", "fastimagenet"], "ssh_options": ["-F", str(self.ssh_config), *quick]}
        return keys | more


@contextlib.contextmanager
def private_network(root):
    """While open, this thread and all that it starts are on the hub of a network of their own."""
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    if missing := [name for name in ("ip", "ss", "ssh", "unshare", "/usr/sbin/sshd") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}: apt-get install iproute2 openssh-server")
    network, setns = Network(root), ctypes.CDLL(None).setns
    if (outcome := run("ip", "netns", "add", network.hub)).code:
        pytest.skip(f"cannot make network namespaces here: {outcome.err}")
    try:
        _ip("-n", network.hub, "link", "add", "hub", "type", "bridge")
        _ip("-n", network.hub, "address", "add", f"{HUB_ADDRESS}/24", "dev", "hub")
        for device in ("lo", "hub"):
            _ip("-n", network.hub, "link", "set", device, "up")
        with open("/proc/thread-self/ns/net") as outside, open(f"/run/netns/{network.hub}") as inside:
            assert setns(inside.fileno(), _CLONE_NEWNET) == 0
            try:
                yield network
            finally:
                setns(outside.fileno(), _CLONE_NEWNET)
    finally:
        for namespace in [machine.namespace for machine in network.machines] + [network.hub]:
            for pid in set(map(int, run("ip", "netns", "pids", namespace).out.split())) - {os.getpid()}:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            run("ip", "netns", "delete", namespace)


def _ip(*arguments):
    run("ip", *arguments).ok()
