"""What happens on a new instance. Its scripts run here in a real shell, with stubs for all that needs root."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from importlib import metadata

import pytest
from ec2 import KEYS
from support import stub_commands, wait_until

from fastimagenet.launchers.code import as_tarball
from fastimagenet.launchers.config import Ec2
from fastimagenet.launchers.daemon import Daemon
from fastimagenet.launchers.ec2 import scripts
from fastimagenet.launchers.ssh import DryRunHost, Host, UnreachableError

HARMLESS = (
    "cat",
    "echo",
    "env",
    "find",
    "flock",
    "grep",
    "gzip",
    "ln",
    "mkdir",
    "readlink",
    "sort",
    "tar",
    "touch",
    "xargs",
)
NIGHTLY = "2.15.0.dev20261201+cu130"


class Instance:
    """A home folder, and a PATH on which nothing can change this machine."""

    def __init__(self, root):
        self.root, self.bin = root, root / "bin"
        python = f'case "$*" in *sysconfig*) echo {root}/include ;; *--no-index*) [ ! -e {root}/no-torch ] ;; esac'
        self.stub({"python": python, "id": "echo 1000", "sudo": 'shift; exec "$@"', "timeout": 'shift; exec "$@"'})
        self.stub(dict.fromkeys(("chown", "g++", "gcc", "mkfs.ext4", "mount", "shutdown", "sleep", "systemctl"), ""))
        for name in HARMLESS:
            (self.bin / name).symlink_to(shutil.which(name))
        for folder in ("home", "include", "by-id"):
            (root / folder).mkdir()
        (root / "include/Python.h").touch()

    def stub(self, commands):
        stub_commands(self.bin, commands)

    def calls(self, name):
        return [line for line in (self.bin / "calls").read_text().splitlines() if line.startswith(f"{name} ")]

    def boot(self, deadline, ssh_port=0):
        script = scripts.user_data(Ec2(**KEYS), deadline).replace("~ubuntu/", f"{self.root}/home/")
        script = script.replace('/22"', f'/{ssh_port}"')
        for folder in ("/usr/local/sbin/", "/etc/systemd/system/", "/var/tmp/"):
            script = script.replace(folder, f"{self.root}/")
        (self.root / "now").write_text(f"{deadline - 1}\n")
        self.stub({"date": f"cat {self.root}/now", "sleep": f"exec {shutil.which('sleep')} 0.01"})
        self.stub({"pgrep": f'exec {shutil.which("pgrep")} --parent {os.getpid()} "$@"'})  # only this test's jobs
        subprocess.run(["/bin/bash", "-ec", script], env={"PATH": str(self.bin)}, check=True)

    @contextlib.contextmanager
    def service(self):
        command = (self.root / "fastimagenet-end.service").read_text().partition("ExecStart=")[2].splitlines()[0]
        with subprocess.Popen(command.split(), env={"PATH": str(self.bin)}) as service:
            try:
                yield service
            finally:
                service.kill()

    def stays_up(self, service):
        wait_until(lambda: len(self.calls("sleep")) > 2 or service.poll() is not None, 20)
        return "shutdown -h now" not in self.calls("shutdown")

    def add_disks(self, **disks):
        """Each is what lsblk says of it: its mount points, and its type and contents."""
        cases = ""
        for name, (mounts, contents) in disks.items():
            (self.root / name).touch()
            for link in (name, f"{name}_1"):
                (self.root / "by-id" / link).symlink_to(self.root / name)
            cases += f'*MOUNTPOINT*{name}) printf "{mounts}\\n" ;; *{name}) printf "{contents}\\n" ;; '
        self.stub({"lsblk": f'case "$*" in {cases} esac'})

    def install(self, on_nvme=False, **keys):
        script = scripts.install_script(Ec2(**KEYS | {"python": str(self.bin / "python")} | keys), on_nvme)
        script = script.replace(scripts.INSTANCE_DISKS, f"{self.root}/by-id/*").replace("/mnt/", f"{self.root}/mnt/")
        options = {"cwd": self.root / "home", "env": {"PATH": str(self.bin)}, "capture_output": True}
        done = subprocess.run(["/bin/sh", "-c", script], input=as_tarball(), **options)
        return done.returncode, (done.stdout + done.stderr).decode()


@pytest.fixture
def instance(tmp_path):
    return Instance(tmp_path)


def test_an_installation_waits_for_the_boot_and_pins_this_machines_versions(instance):
    code, said = instance.install(env={"PIP_EXTRA_INDEX_URL": "https://example.invalid/$(a b)"})
    assert code == 0 and scripts.WARNING_MARK not in said
    assert (instance.root / "home" / scripts.CODE / "fastimagenet/__init__.py").exists()
    assert instance.calls("systemctl") == ["systemctl is-system-running --wait"]
    assert f" numba=={metadata.version('numba')} " in instance.calls("python")[-1] and not instance.calls("sudo")


@pytest.mark.parametrize(("manager", "package"), [("apt-get", "python3-dev"), ("dnf", "python3-devel")])
def test_what_triton_needs_is_installed_or_else_named(instance, manager, package):
    (instance.root / "include/Python.h").unlink()
    instance.stub({manager: "exit 100"})
    code, said = instance.install()
    assert code == 0 and f"{scripts.WARNING_MARK}gcc, g++ or Python.h could not be installed" in said
    instance.stub({manager: f"touch {instance.root}/include/Python.h"})
    assert scripts.WARNING_MARK not in instance.install()[1]
    assert {"install", "gcc", package} <= set(instance.calls(manager)[-1].split())


def test_pip_is_tried_three_times_and_a_missing_python_is_named(instance):
    instance.stub({"python": 'case "$*" in *pip*) echo "Connection reset" >&2; exit 1 ;; esac'})
    code, said = instance.install()
    assert (code, said.count("Connection reset")) == (1, 3)
    assert "has no /opt/absent. Set python" in instance.install(python="/opt/absent")[1]


def test_an_images_own_torch_is_never_replaced(instance):
    assert instance.install(image_torch=True)[0] == 0
    assert "torch" not in instance.calls("python")[-1] and "numpy>=" in instance.calls("python")[-1]
    (instance.root / "no-torch").touch()
    code, said = instance.install(image_torch=True)
    assert code and "lacks torch>=" in said


def test_pip_takes_ngcs_torch_for_a_release(tmp_path):
    for name, version in (("torch", "2.11.0a0+eb65b36914.nv26.2"), ("torchvision", "0.26.0a0+1e53952f")):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    pip = [sys.executable, "-m", "pip", "install", "--dry-run", "--no-index", "--no-deps"]
    found = subprocess.check_output(pip + scripts.expected_in_image(), env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert b"nv26.2" in found


def test_data_goes_where_the_image_has_mounted_its_nvme(instance):
    instance.add_disks(nvme1n1=(rf"\n{instance.root}/dlami", r"disk LVM2_member \nlvm ext4 "), nvme2n1=("", "disk  "))
    assert instance.install(on_nvme=True)[0] == 0
    assert (instance.root / "home" / scripts.SCRATCH).readlink() == instance.root / "dlami" / scripts.SCRATCH
    assert not instance.calls("mkfs.ext4")


def test_only_a_blank_disk_is_formatted(instance):
    used = {"nvme1n1": ("", "disk xfs "), "nvme2n1": ("", r"disk  gpt\npart  gpt"), "nvme3n1": ("[SWAP]", "disk swap ")}
    instance.add_disks(**used)
    code, said = instance.install(on_nvme=True)
    assert (code, "No NVMe disk could be used" in said, instance.calls("mkfs.ext4")) == (0, True, [])
    instance.add_disks(nvme4n1=("", "disk  "), nvme5n1=("", "disk  "))
    instance.install(on_nvme=True)
    assert [call.rpartition("/")[2] for call in instance.calls("mkfs.ext4")] == ["nvme4n1"]
    assert (instance.root / "home" / scripts.SCRATCH).resolve() == instance.root / "mnt/fastimagenet" / scripts.SCRATCH


@pytest.mark.parametrize("why", ["time is up", "job is over"])
def test_an_instance_ends_itself_on_time_and_keeps_ssh_open_until_then(instance, why):
    root, deadline = instance.root, round(time.time()) + 3600
    instance.boot(deadline)
    (scheduled,) = instance.calls("shutdown")
    assert int(scheduled.rpartition("+")[2]) - 5 > 60  # systemd blocks logins for the last five minutes

    (root / "fastimagenet-over").touch()  # too fresh: the launcher may still be reading the log
    with instance.service() as service:
        assert instance.stays_up(service)
        if why == "time is up":
            (root / "now").write_text(f"{deadline}\n")
        else:
            os.utime(root / "fastimagenet-over", (time.time() - 130,) * 2)
        service.wait(20)
    assert instance.calls("shutdown")[1:] == ["shutdown -h now"]


@pytest.mark.parametrize("reason", ["boot", "launcher", "job", "only copy of a run"])
def test_an_instance_ends_itself_once_it_has_no_reason_to_stay(instance, reason, store, recipe, monkeypatch):
    def make_old(name, minutes):
        (root / name).touch()
        os.utime(root / name, (time.time() - 60 * minutes,) * 2)

    root = instance.root
    monkeypatch.setenv("XDG_STATE_HOME", str(root))
    instance.boot(round(time.time()) + 3600)
    make_old("fastimagenet-end", 8 if reason == "boot" else 11)
    if reason == "launcher":
        make_old("fastimagenet-wanted", 8)
    if reason == "only copy of a run":
        (root / "home/run").mkdir()
        (root / "home/run/run.json").touch()
    daemon = Daemon("run", "here")
    if reason == "job":  # which waits for a second machine
        job = {"data": str(store), "run": "run", "recipe": recipe.read_text(), "procs": 1}
        place = {"machines": 2, "address": "127.0.0.1", "first": True}
        daemon.start({"host": "here", "job": job, "place": place})
    with instance.service() as service:
        try:
            assert instance.stays_up(service)
        finally:
            daemon.stop()
        make_old("fastimagenet-end", 11)
        make_old("fastimagenet-wanted", 11)
        (root / "home/run/run.json").unlink(missing_ok=True)
        service.wait(20)
    assert instance.calls("shutdown")[1:] == ["shutdown -h now"]


@pytest.mark.parametrize("first_is_lost", [False, True])
def test_one_of_two_abandoned_instances_keeps_a_local_run(
    cli, account, without_ssh, tmp_path, monkeypatch, first_is_lost
):
    monkeypatch.chdir(tmp_path)
    cli(*account.command(out="run")).ok()
    job = without_ssh[0].model_dump() | {"recipe": "which fails at once"}

    def ends_itself(name):
        (tmp_path / name).mkdir()
        instance = Instance(tmp_path / name)
        instance.boot(round(time.time()) + 3600, sshd.getsockname()[1])
        os.utime(instance.root / "fastimagenet-end", (time.time() - 660,) * 2)
        monkeypatch.chdir(instance.root / "home")
        monkeypatch.setenv("XDG_STATE_HOME", str(instance.root))
        daemon = Daemon("run", name)
        place = {"machines": 2, "address": "127.0.0.1", "first": name == "first"}
        daemon.start({"host": name, "job": job, "place": place})
        wait_until(daemon.outcome)
        (instance.root / "home/run").mkdir()
        (instance.root / "home/run/run.json").touch()
        instance.stub({"pgrep": "exit 1"})
        with instance.service() as service:
            return not instance.stays_up(service)

    with socket.socket() as sshd:  # the first instance's
        sshd.bind(("127.0.0.1", 0))
        if not first_is_lost:
            sshd.listen()
            assert not ends_itself("first")
        assert ends_itself("second") != first_is_lost


def test_instances_that_wait_for_another_are_told_to_stay(cli, account, without_ssh, monkeypatch):
    run, reminded = DryRunHost.run, set()

    def slow_to_install(host, words, seconds):
        if words == ["touch", scripts.WANTED_MARK]:
            reminded.add(host.name)
        elif words[0] == "sh":
            wait_until(lambda: len(reminded) == 2, 20)
        return run(host, words, seconds)

    monkeypatch.setattr("fastimagenet.launchers.ec2.fleet.REMINDER_SECONDS", 0.05)
    monkeypatch.setattr(DryRunHost, "run", slow_to_install)
    cli(*account.command()).ok()
    assert reminded == {each["InstanceId"] for each in account.instances("terminated")}


def test_versions_that_cannot_be_installed_are_refused_before_paying(cli, account, without_ssh, monkeypatch):
    account.publish("numba", tags="cp311-cp311-manylinux_2_28_x86_64")
    account.publish("numpy", tags="cp312-cp312-manylinux2014_x86_64")
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: NIGHTLY if name == "torch" else version(name))
    lacking = f"lacks numba=={version('numba')}, torch==2.15.0.dev20261201."
    cli(*account.command()).refused(lacking, "image_torch")
    cli(*account.command(ami=account.image)).refused("lacks torch==")  # its Python is not known
    assert not account.script.sent("CreateSecurityGroup")

    own = {"ami": account.image, "python": "/opt/pytorch/bin/python"}
    assert "may have it already" in cli(*account.command("--dry-run", **own)).ok().err
    assert "lacks" not in cli(*account.command("--dry-run", image_torch=True, **own)).ok().err
    nightlies = shutil.copytree(account.index, account.folder / "nightlies")
    account.publish("torch", NIGHTLY)
    cli(*account.command("--dry-run", ami=account.image, env={"PIP_INDEX_URL": nightlies.as_uri()})).refused("torch==")
    indexes = {"PIP_INDEX_URL": nightlies.as_uri(), "PIP_EXTRA_INDEX_URL": account.index.as_uri()}
    assert "PIP_EXTRA_INDEX_URL=" in cli(*account.command("--dry-run", ami=account.image, env=indexes)).ok().out
    shutil.rmtree(account.index)
    assert "Cannot check that the packages" in cli(*account.command("--dry-run")).ok().err


@pytest.mark.parametrize(
    ("keys", "scratch"),
    [
        ({}, scripts.SCRATCH),
        ({"nvme": False}, None),
        ({"instance_type": "c5.large", "procs": 1}, None),
        ({"env": {"FASTIMAGENET_SCRATCH": "/fsx"}}, "/fsx"),
    ],
)
def test_nvme_is_used_where_there_is_some(cli, account, without_ssh, keys, scratch):
    out = cli(*account.command(**keys)).ok().out
    assert without_ssh[0].env.get("FASTIMAGENET_SCRATCH") == scratch
    assert ("mkfs" in out) == (scratch == scripts.SCRATCH)


@pytest.fixture
def boot(account, without_ssh, monkeypatch):
    """Makes ssh fail with `said` for as many minutes as given, of a clock on which a pause takes one."""

    def arrange(said, silent_minutes, initializing_minutes):
        def ping(_):
            if minutes[0] < silent_minutes:
                raise UnreachableError(f"ssh failed: {said}.")

        def statuses(request):
            state = {"Status": "initializing" if minutes[0] < initializing_minutes else "ok"}
            both = {"InstanceStatus": state, "SystemStatus": {"Status": "ok"}}
            return {"InstanceStatuses": [{"InstanceId": name, **both} for name in request["InstanceIds"]]}

        class Clock:
            time, monotonic = time.time, lambda: 60 * minutes[0]
            sleep = lambda _: minutes.__setitem__(0, minutes[0] + 1)  # noqa: E731

        minutes = [0]
        monkeypatch.setattr(Host, "ping", ping)
        monkeypatch.setattr("fastimagenet.launchers.fleet.time", Clock)
        monkeypatch.setattr("fastimagenet.launchers.ec2.fleet.time", Clock)
        account.script.replies["DescribeInstanceStatus"] = statuses
        return minutes

    return arrange


def test_a_slow_boot_is_waited_for(cli, account, boot):
    boot("Connection timed out", silent_minutes=22, initializing_minutes=20)
    assert cli(*account.command()).ok().err.count("Rented") == 1


@pytest.mark.parametrize(
    ("said", "initializing", "blamed", "waited"),
    [
        ("Connection timed out", 2, "ssh_from", 7),
        ("Permission denied (publickey)", 2, "my-key", 7),
        ("Connection refused", 99, "wait_seconds", 35),
    ],
)
def test_the_key_is_blamed_only_if_it_was_refused(cli, account, boot, said, initializing, blamed, waited):
    minutes = boot(said, 99, initializing)
    outcome = cli(*account.command())
    outcome.refused(said, blamed)
    assert ("my-key" in outcome.err, minutes[0]) == (blamed == "my-key", waited)
    assert not (account.instances() or account.groups())
