"""The process that stays behind after a detached spot launch, and launchers that wake up after a sleep."""

import contextlib
import itertools
import pickle
import subprocess

import aws
import psutil
import pytest
from ec2 import region, resumed_where_saved
from support import FASTIMAGENET, wait_until

from fastimagenet import UserError
from fastimagenet.errors import LostPeerError, StoppedError
from fastimagenet.launchers import fleet
from fastimagenet.launchers.ec2 import launch
from fastimagenet.launchers.job import Outcome
from fastimagenet.launchers.ssh import DryRunHost, UnreachableError
from fastimagenet.launchers.ssh_launcher import SshLauncher


@pytest.fixture
def background(cli, account, without_ssh, monkeypatch):
    """The work of a detached spot launch's process, as that receives it."""
    sent = []
    monkeypatch.setattr(launch, "in_background", lambda work, _: sent.append(pickle.dumps(work)))
    cli(*account.command("--detach", spot=True, capacity_wait_minutes=0, wait_seconds=1)).ok()
    assert b"dummy-secret" not in sent[0]
    return pickle.loads(sent[0])


def first_ends_as(monkeypatch, outcome):
    """The job ends so on one host, and finishes when it is started again."""
    wait, outcomes = SshLauncher._wait, [outcome]

    def scripted(self, follower):
        real = wait(self, follower)
        if outcomes:
            follower.outcomes[self._fleet.hosts[0]] = real = outcomes.pop()
        return real

    monkeypatch.setattr(SshLauncher, "_wait", scripted)


def test_an_instance_with_a_notice_is_replaced(account, background, without_ssh, monkeypatch):
    assert without_ssh[0].mark_only_when_finished  # or the other instance would shut down during the wait
    first_ends_as(monkeypatch, Outcome(kind="stopped", has_spot_notice=True))
    background()
    assert [each["MaxCount"] for each in account.script.sent("RunInstances")] == [2, 1]
    assert len(without_ssh) == 2
    assert not (account.instances() or account.groups())


def test_status_says_when_no_replacement_was_to_be_had(cli, account, background, monkeypatch):
    first_ends_as(monkeypatch, Outcome(kind="stopped", has_spot_notice=True))
    account.script.replies["RunInstances"] = lambda _: "InsufficientInstanceCapacity"
    with pytest.raises(UserError):
        background()
    assert not (account.instances() or account.groups())
    assert "Could not rent 1" in cli("launch", "status", account.folder / "ec2.toml", "s3://mine/run").ok().out


def test_an_hour_without_a_network_does_not_stop_a_detached_run(background, without_ssh, monkeypatch):
    request, minutes = DryRunHost.request, itertools.count()

    class Clock:
        monotonic = staticmethod(lambda: 60 * next(minutes))
        sleep = staticmethod(lambda _: None)

    def offline_at_first(host, verb, *arguments, **named):
        assert verb != "stop"
        if Clock.monotonic() < 3600:
            raise UnreachableError("No route.")
        return request(host, verb, *arguments, **named)

    monkeypatch.setattr(fleet, "time", Clock)
    monkeypatch.setattr(DryRunHost, "request", offline_at_first)
    background()
    assert len(without_ssh) == 1


@pytest.mark.parametrize("has_finished", [False, True])
@pytest.mark.parametrize("reason", ["Client.InstanceInitiatedShutdown", "no longer listed"])
def test_instances_that_ended_themselves_are_not_rented_again(account, background, monkeypatch, reason, has_finished):
    ended = {"State": {"Name": "terminated"}, "StateReason": {"Code": reason}}
    listed = [{key: each[key] for key in ("InstanceId", "LaunchTime")} | ended for each in account.instances()]
    account.ec2.terminate_instances(InstanceIds=[each["InstanceId"] for each in listed])
    reply = {"Reservations": [] if reason == "no longer listed" else [{"Instances": listed}]}
    account.script.replies["DescribeInstances"] = lambda request: (
        reply if "terminated" in request["Filters"][-1]["Values"] else None
    )
    account.bucket.put_object(Key=f"run/{'model.safetensors' if has_finished else 'last-failure.txt'}", Body=b"theirs")
    first_ends_as(monkeypatch, Outcome(kind="lost"))
    with contextlib.nullcontext() if has_finished else pytest.raises(LostPeerError, match="out of touch"):
        background()
    assert (len(account.script.sent("RunInstances")), account.groups()) == (1, [])
    assert has_finished or aws.download(account.bucket, "run/last-failure.txt") == b"theirs"


def test_a_launcher_that_wakes_up_leaves_a_later_launch_alone(cli, account, background, monkeypatch):
    cli("launch", "stop", account.folder / "ec2.toml", "s3://mine/run").ok()
    cli(*account.command("--detach")).ok()
    first_ends_as(monkeypatch, Outcome(kind="lost"))
    with pytest.raises(StoppedError):
        background()
    assert (len(account.instances()), len(account.groups())) == (2, 2)


@pytest.mark.slow
def test_a_detached_spot_run_outlives_a_notice(store, long_recipe, unbroken, tmp_path, monkeypatch):
    def processes():
        found = psutil.process_iter(["environ", "cmdline"])
        ours = [each for each in found if (each.info["environ"] or {}).get("XDG_STATE_HOME") == str(tmp_path / "state")]
        return [each for each in ours if "background" in each.info["cmdline"]]

    with region(store, long_recipe, tmp_path, monkeypatch) as here:
        account = here.account
        here.add_machines(2)
        here.gate.touch()
        try:
            command = [*FASTIMAGENET, *here.command("--detach", nodes=1, max_restarts=0)]
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=200)
            assert done.returncode == 0, done.stderr
            wait_until(lambda: list(account.bucket.objects.filter(Prefix="run/checkpoints/")), 200, pause=0.5)
            here.metadata.noticed.add(here.network.machines[0].address)
            wait_until(lambda: account.instances("terminated"), pause=0.5)
            here.gate.unlink()
            wait_until(lambda: not processes(), 200, pause=0.5)
        finally:
            for each in processes():
                each.kill()
        (log,) = (each.read_text() for each in (tmp_path / "state/fastimagenet").glob("*.log"))
        assert resumed_where_saved(log) == [True], log
        assert aws.download(account.bucket, "run/model.safetensors") == (unbroken / "model.safetensors").read_bytes()
        assert not list(account.bucket.objects.filter(Prefix="run/last-failure"))
        assert not (account.instances() or account.groups())
