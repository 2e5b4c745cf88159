"""`launch cluster` on EC2, against moto. Where instances have to run, network namespaces stand in for them."""

import base64
import itertools
import json
import os
import re
import signal
import subprocess

import aws
import pytest
from ec2 import region, resumed_where_saved
from support import FASTIMAGENET, ROOT, checkpoints_in, files_of, start, wait_until

from fastimagenet import UserError
from fastimagenet.errors import TransientError
from fastimagenet.launchers.config import load_cluster
from fastimagenet.launchers.daemon import Daemon
from fastimagenet.launchers.ec2.cloud import Cloud, CloudError
from fastimagenet.launchers.ec2.resources import Resources
from fastimagenet.launchers.ec2.scripts import OVER_MARK
from fastimagenet.launchers.job import Job, Outcome
from fastimagenet.launchers.node import _record_last_failure
from fastimagenet.launchers.ssh import DryRunHost, UnreachableError
from fastimagenet.launchers.ssh_launcher import NotSavedError, SshLauncher


def requests_in(out, operation):
    return [json.loads(line.split(" ", 3)[3]) for line in out.splitlines() if line.startswith(f"aws ec2 {operation} ")]


def test_a_dry_run_of_the_shipped_file_shows_everything_and_changes_nothing(cli, account, without_ssh, tmp_path):
    command = account.command("--dry-run")
    _, out, err = cli(*command[:2], ROOT / "launch/ec2.toml", *command[3:]).ok()
    assert "gets 1 of its 4 EFA cards" in err
    (request,) = requests_in(out, "run-instances")
    assert (request["MinCount"], request["ImageId"]) == (2, account.image)
    assert [(each["InterfaceType"], each["AssociatePublicIpAddress"]) for each in request["NetworkInterfaces"]] == [
        ("efa", True)
    ]
    assert request["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert requests_in(out, "create-placement-group")[0]["GroupName"] == request["Placement"]["GroupName"]
    assert requests_in(out, "terminate-instances") and "pip install" in out and "launch node start" in out
    assert not (account.instances() or account.groups() or without_ssh or (tmp_path / "state").exists())


@pytest.mark.parametrize("keys", [{}, {"out": "run", "public_ip": False}])
def test_a_dry_run_lists_the_changes_and_commands_of_the_real_launch(cli, account, without_ssh, monkeypatch, keys):
    def steps(out):
        verbs = sorted(re.findall(r"(?m)^ssh .* launch node (\w+)", out))
        return verbs, re.findall(r"(?m)^aws ec2 ((?:create|authorize|run|terminate|delete)\S+)", out)

    monkeypatch.chdir(account.folder)
    verbs, changes = steps(cli(*account.command("--dry-run", **keys)).ok().out)
    assert not (account.folder / "run").exists()
    account.script.requests.clear()
    assert verbs == steps(cli(*account.command(**keys)).ok().out)[0]
    assert ("send" in verbs) == bool(keys)
    sent = [
        name.lower() for name, _ in account.script.requests if not name.startswith(("Describe", "Get", "List", "Head"))
    ]
    assert [each.replace("-", "") for each in changes] == sent


def test_the_instances_ranks_get_the_options_as_they_were_given(cli, account, without_ssh):
    given = ["--seed=0", "--no-cuda-graphs", "--checkpoint-minutes=0.0", "--wandb=-a 'b'=c"]
    out = cli(*account.command("--dry-run", *given, spot=True, python="python3")).ok().out
    job = Job.model_validate(json.loads(re.search("from stdin: (.*)", out)[1]))
    assert set(job.arguments()) == {*given, "--watch-spot", "--out=s3://mine/run", "--", account.data}


def test_a_dry_run_says_when_the_user_may_not_rent(cli, account, without_ssh):
    assert "would probably fail" not in cli(*account.command("--dry-run")).ok().err
    account.script.replies["RunInstances"] = lambda request: request["DryRun"] and "UnauthorizedOperation"
    assert "would probably fail" in cli(*account.command("--dry-run")).ok().err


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
    assert "shutdown -h +130" in user_data and OVER_MARK in user_data
    assert (without_ssh[0].mark_when_over, without_ssh[0].options.watch_spot) == (OVER_MARK, True)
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
    assert "already finished" in cli(*account.command("--schedule", long_recipe, out="s3://mine/done", gpus=2)).ok().err
    cli(*account.command(max_hours=None)).refused("max_hours is missing")
    cli(*account.command(nodes=5)).refused("too small to share among 40 processes")
    cli(*account.command(image_torch=True)).refused("image_torch needs `python`")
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


@pytest.mark.parametrize(
    "failure",
    [
        pytest.param("lost reply", marks=pytest.mark.lengthy),
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("refusal", "ctrl-c", "outage")),
    ],
)
def test_nothing_is_left_whichever_step_of_a_launch_fails(cli, account, without_ssh, monkeypatch, failure):
    """A step is a request to AWS or a command on an instance, from the first change up to the release."""
    steps, failing, releasing, numbers = [], None, [], itertools.count()

    def may_fail(step, error, outage):
        def attempt(*arguments, **named):
            steps.append(str(arguments[2 if isinstance(arguments[0], Cloud) else 1]))
            if "create_security_group" not in steps or releasing or next(numbers) != failing:
                return step(*arguments, **named)
            if failure == "lost reply":
                step(*arguments, **named)
            raise {"ctrl-c": KeyboardInterrupt, "outage": outage}.get(failure, error)

        return attempt

    def release(self, real=Resources.release):
        releasing.extend([True] * ("create_security_group" in steps))
        real(self)

    monkeypatch.setattr(Cloud, "_send", may_fail(Cloud._send, CloudError("No.", "Denied"), CloudError("No network.")))
    monkeypatch.setattr(DryRunHost, "run", may_fail(DryRunHost.run, UserError("No."), UnreachableError("Cut.")))
    monkeypatch.setattr(Resources, "release", release)
    monkeypatch.setattr("fastimagenet.launchers.ec2.checks.check_requirements", lambda *_: None)
    command = account.command("--detach")
    cli(*command).ok()
    count, failed = next(numbers), []
    for failing in range(count):
        Resources(Cloud("us-east-1"), load_cluster(command[2]), None).release()
        steps.clear(), releasing.clear()
        numbers = itertools.count()
        if cli(*command).code:
            failed.append(failing)
            assert not account.instances(), steps
            assert not account.groups() or failing == 0, steps  # a group that is not known to be ours stays
        else:
            assert len(account.instances()) == 2, steps
    assert count > 15
    # Outages are outlasted from the first thing that is worth keeping, which comes after the security group.
    assert failed == [0, 1, 2] if failure == "outage" else len(failed) > count / 2


def test_a_broken_connection_costs_a_restart_and_not_the_fleet(cli, account, without_ssh, monkeypatch):
    ask, troubles = DryRunHost.ask, [TransientError("The download broke off."), UnreachableError("ssh failed.")]

    def troubled(self, verb, *arguments, **request):
        if verb == "stage" and self.name == account.instances()[0]["InstanceId"] and troubles:
            raise troubles.pop()
        return ask(self, verb, *arguments, **request)

    monkeypatch.setattr(DryRunHost, "ask", troubled)
    err = cli(*account.command()).ok().err
    assert (err.count("Starting again"), err.count("Rented"), err.count("Installing")) == (2, 1, 1)
    troubles += [TransientError("The download broke off.")] * 2
    cli(*account.command(max_restarts=1)).refused("broke off")
    assert not (account.instances() or account.groups())


def test_the_one_machine_with_an_unsaved_run_is_kept(cli, account, without_ssh, monkeypatch, tmp_path):
    def fail_to_save(self, statuses):
        raise NotSavedError("The disk is full.", self._fleet.hosts[:1])

    with monkeypatch.context() as patch:
        patch.setattr(SshLauncher, "copy_back", fail_to_save)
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


def test_a_failure_is_recorded_for_a_launcher_that_may_have_died(account, tmp_path):
    account.command()
    account.bucket.put_object(Key="run/last-failure.txt", Body=b"an earlier attempt's")
    job = {"data": "s3://mine/absent", "run": "s3://mine/run", "recipe": "epochs =", "procs": 1}
    job |= {"mark_when_over": str(tmp_path / "over"), "mark_only_when_finished": True}
    daemon = Daemon(job["run"], "here")
    place = {"machines": 1, "address": "127.0.0.1", "first": True}
    daemon.start({"host": "here", "job": job, "place": place})
    wait_until(daemon.outcome)
    assert f"here: {daemon.outcome().message}" in aws.download(account.bucket, "run/last-failure.txt").decode()
    assert not (tmp_path / "over").exists()


def test_a_machine_that_the_launcher_stops_does_not_end_itself(store, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (mark := tmp_path / "over").touch()  # as an earlier attempt may have left it
    job = {"data": str(store), "run": str(tmp_path / "run"), "recipe": recipe.read_text(), "procs": 1}
    place = {"machines": 2, "address": "127.0.0.1", "first": True}
    daemon = Daemon(job["run"], "here")
    request = {"host": "here", "job": job | {"mark_when_over": str(mark)}, "place": place}
    daemon.start(request)
    wait_until(lambda: "The route to" in str(list(daemon.lines(0))))
    daemon.stop()
    assert (daemon.outcome().kind, mark.exists()) == ("stopped", False)


def test_what_launch_stop_ends_is_not_replaced(cli, account, without_ssh, monkeypatch):
    def stopped_from_elsewhere(self, follower):
        cli("launch", "stop", account.folder / "ec2.toml", "s3://mine/run").ok()
        return Outcome(kind="lost")

    monkeypatch.setattr(SshLauncher, "_wait", stopped_from_elsewhere)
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


@pytest.mark.lengthy
def test_a_spot_notice_costs_an_instance_and_no_step(store, long_recipe, unbroken, tmp_path, monkeypatch):
    with region(store, long_recipe, tmp_path, monkeypatch) as here:
        account = here.account
        here.add_machines(2)
        here.gate.touch()
        with start(*FASTIMAGENET, *here.command(nodes=1, max_restarts=0)) as launcher:

            def has_saved():
                assert launcher.poll() is None, launcher.communicate()[1]
                return list(account.bucket.objects.filter(Prefix="run/checkpoints/"))

            try:
                wait_until(has_saved, 200, pause=0.5)
                here.metadata.noticed.add(here.network.machines[0].address)
                wait_until(lambda: has_saved() and account.instances("terminated"), pause=0.5)
                here.gate.unlink()
                _, err = launcher.communicate(timeout=200)
            finally:
                launcher.kill()
        assert launcher.returncode == 0, err
        for name in ("model.safetensors", "best.safetensors"):
            assert aws.download(account.bucket, f"run/{name}") == (unbroken / name).read_bytes()
        assert resumed_where_saved(err) == [True]
        assert err.count("Rented") == len(account.instances("terminated")) == 2
        assert "instance-hours" in err and "that the launcher sent" in err  # tests/tiny.py
        assert "No NVMe disk could be used" in err
        assert not (account.instances() or account.groups())
        replacement = files_of(here.network.machines[-1].disk)
        assert any(name.startswith("fastimagenet-scratch/stores/") for name in replacement)
        assert b"dummy-secret" not in b"".join(replacement.values()) + err.encode()
