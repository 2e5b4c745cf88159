"""`launch cluster` over real ssh, between network namespaces that share no run folder."""

import json
import shutil
import signal
import sys
import time

import pytest
import tomli_w
from network import private_network
from own_code import SET_OBJECTIVE, digest_in, recorded_digest, write_objective
from slow_saving import SET_CALLBACK, slow_down_saving
from support import FASTIMAGENET, ROOT, Outcome, assert_same_run, checkpoints_in, files_of, run, start, wait_until

from fastimagenet import UserError
from fastimagenet.launchers import ssh_launcher
from fastimagenet.launchers.config import load_cluster
from fastimagenet.launchers.fleet import Fleet
from fastimagenet.launchers.ssh_launcher import NotSavedError, SshLauncher
from fastimagenet.utils.files import sole_writer

# Relative, so it lies in each node's own home and in the launcher's folder.
RUN = "-my 'run' \"$(touch pwned)\" `touch pwned`;%j"


@pytest.fixture
def network(tmp_path, store):
    with private_network(tmp_path) as network:
        (tmp_path / "laptop").mkdir()
        (tmp_path / "gate").touch()
        for _ in range(2):
            machine = network.add_machine()
            shutil.copytree(store, machine.disk / "my data $HOME")
            machine.boot(GATE=tmp_path / "gate")
        yield network


class Laptop:
    def __init__(self, network, recipe):
        self.folder, self._recipe, self._network = network.root / "laptop", recipe, network
        self.configure()

    def configure(self, **keys):
        (self.folder / "cluster.toml").write_text(tomli_w.dumps(self._network.cluster_keys(**keys)))

    def launch(self, *more):
        arguments = ("cluster.toml", "my data $HOME", "--schedule", self._recipe, f"--out={RUN}", *more)
        return start(*FASTIMAGENET, "launch", "cluster", *arguments, cwd=self.folder)

    def ask(self, verb, *more):
        return run(*FASTIMAGENET, "launch", verb, *more, "--", "cluster.toml", RUN, cwd=self.folder)


@pytest.fixture
def laptop(network, long_recipe):
    return Laptop(network, long_recipe)


def finish(launcher):
    out, err = launcher.communicate(timeout=200)
    return Outcome(launcher.returncode, out, err)


def wait_for_progress(launcher, machine):
    """Until the ranks have started once more, and saved."""
    folder = machine.disk / RUN

    def starts():
        return (folder / "run.json").read_text().count('"command"') if (folder / "run.json").exists() else 0

    def alive(condition):
        assert launcher.poll() is None, finish(launcher).err
        return condition

    before = starts()
    wait_until(lambda: alive(starts() > before), 200)
    saved = checkpoints_in(folder)[-1:]
    wait_until(lambda: alive(checkpoints_in(folder)[-1:] > saved))


@pytest.mark.lengthy
def test_a_detached_run_trains_with_the_users_code_and_comes_back(network, laptop, unbroken, monkeypatch):
    (network.root / "gate").unlink()
    write_objective(laptop.folder)
    write_objective(network.machines[1].disk, scale="0")  # an old copy, in the folder where the ranks start
    finish(laptop.launch("--detach", SET_OBJECTIVE)).ok()
    assert [row["state"] for row in laptop.ask("status", "--json").json()] == ["running"] * 2
    assert laptop.ask("logs", "--follow").ok().out.splitlines()[-1].startswith("~~11\t")
    assert laptop.ask("status").ok().out.count("finished") == 2
    assert_same_run(laptop.folder / RUN, unbroken)
    assert (laptop.folder / RUN / "best.safetensors").read_bytes() == (unbroken / "best.safetensors").read_bytes()
    assert recorded_digest(laptop.folder / RUN) == digest_in(laptop.folder, monkeypatch)
    assert not list(network.root.rglob("pwned"))


@pytest.mark.lengthy
def test_a_killed_rank_a_lost_node_and_a_cut_link_leave_the_result_of_two_local_processes(network, laptop, unbroken):
    first, second = network.machines
    laptop.configure(env={"GLOO_SOCKET_IFNAME": "fabric0"}, max_restarts=5)
    launcher = laptop.launch("--checkpoint-minutes", 0, "--timeout", 20)
    wait_for_progress(launcher, second)
    second.kill("train")

    wait_for_progress(launcher, second)
    first.kill()  # with the rendezvous, and its disk too
    shutil.rmtree(first.disk / RUN)
    first.boot(GATE=network.root / "gate")

    wait_for_progress(launcher, second)
    second.set_link("down")
    ranks = first.processes("train")
    wait_until(lambda: not set(ranks) & set(first.processes("train")))
    (network.root / "gate").unlink()
    second.set_link("up")

    outcome = finish(launcher).ok()
    for folder in (laptop.folder, first.disk, second.disk):
        assert_same_run(folder / RUN, unbroken)
    assert "[node2] Warning: Process 0 on node2 was killed by SIGKILL" in outcome.err
    assert "[node2] The route to 10.77.0.1 is through fabric0, from 10.77.0.2. Keeping your GLOO_SOCKET" in outcome.err
    assert "Starting again" in outcome.err and "Traceback" not in outcome.err
    assert outcome.out.splitlines()[-1].startswith("~~11\t")
    assert not list(network.root.rglob("pwned"))
    assert not any(machine.processes(word) for machine in network.machines for word in ("run", "train"))


@pytest.mark.slow
def test_ctrl_c_detach_status_logs_and_stop(network, laptop, unbroken):
    first, second = network.machines
    launcher = laptop.launch("--checkpoint-minutes", 0)
    wait_for_progress(launcher, second)
    launcher.send_signal(signal.SIGINT)
    time.sleep(0.3)
    launcher.send_signal(signal.SIGINT)  # impatience cuts nothing short
    outcome = finish(launcher)
    assert (outcome.code, "Saved after step" in outcome.err) == (75, True), outcome.err
    wait_until(lambda: not any(machine.processes("fastimagenet") for machine in network.machines), 5)
    assert checkpoints_in(laptop.folder / RUN) == checkpoints_in(first.disk / RUN) == checkpoints_in(second.disk / RUN)

    for machine in network.machines:  # so only the laptop has the run
        shutil.rmtree(machine.disk / RUN)
    finish(laptop.launch("--detach")).ok()
    assert [row["state"] for row in laptop.ask("status", "--json").json()] == ["running"] * 2
    finish(laptop.launch()).refused("already being written", "launch stop")
    (network.root / "gate").unlink()
    logs = laptop.ask("logs", "--follow").ok()
    assert "Resuming at epoch" in logs.err
    assert laptop.ask("status").ok().out.count("finished") == 2
    assert_same_run(laptop.folder / RUN, unbroken)
    laptop.ask("stop").ok()
    finish(laptop.launch("--seed", 3)).refused("different seed")


@pytest.mark.slow
def test_copying_never_replaces_another_run_and_owns_up_to_failing(network, laptop, unbroken, monkeypatch):
    monkeypatch.chdir(laptop.folder)
    monkeypatch.setattr(ssh_launcher, "RETRY_SECONDS", 0)
    laptop.configure(wait_seconds=1)
    launcher = SshLauncher(Fleet.listed(load_cluster(laptop.folder / "cluster.toml")), RUN)
    theirs = shutil.copytree(unbroken, network.machines[1].disk / RUN)
    with sole_writer(laptop.folder / RUN), pytest.raises(NotSavedError, match="not copied back from node2"):
        launcher.copy_back(launcher.statuses())
    launcher.copy_back(launcher.statuses())
    assert files_of(laptop.folder / RUN) == files_of(unbroken)

    (laptop.folder / RUN / "model.safetensors").unlink()
    record = json.loads((theirs / "run.json").read_text().replace('"seed": 0', '"seed": 1'))
    del record["checksum"]
    (theirs / "run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="another on node2"):
        launcher.copy_back(launcher.statuses())
    finish(laptop.launch()).refused("another on node2", "Neither was touched")
    assert not (laptop.folder / RUN / "model.safetensors").exists()


@pytest.mark.slow
def test_a_dry_run_checks_the_hosts_and_leaves_them_as_they_were(network, laptop):
    before = [sorted(machine.disk.rglob("*")) for machine in network.machines]
    out = finish(laptop.launch("--dry-run")).ok().out
    assert [out.count(f"launch node {verb}") for verb in ("check", "start", "send", "stage")] == [2, 2, 1, 0]
    assert before == [sorted(machine.disk.rglob("*")) for machine in network.machines]
    assert [path.name for path in laptop.folder.iterdir()] == ["cluster.toml"]
    shutil.rmtree(network.machines[1].disk / "my data $HOME")
    finish(laptop.launch("--dry-run")).refused("node2: my data $HOME does not exist")


def test_hosts_are_left_behind_only_if_the_model_stays_the_same(network, laptop):
    network.add_machine()  # without sshd
    laptop.configure(wait_seconds=1)
    fleet = Fleet.listed(load_cluster(laptop.folder / "cluster.toml"))
    with pytest.raises(UserError, match=r"node3 did not come back.*do not divide"):
        fleet.recover(ranks=3, processes_each=1)
    fleet.recover(ranks=6, processes_each=1)
    assert [host.name for host in fleet.hosts] == ["node1", "node2"]


@pytest.mark.slow
def test_a_node_that_stays_lost_is_left_behind(network, laptop):
    first, second = network.machines
    laptop.configure(wait_seconds=2)
    launcher = laptop.launch()
    wait_for_progress(launcher, second)
    first.kill()
    (network.root / "gate").unlink()
    assert "Going on without node1" in finish(launcher).ok().err
    assert len((laptop.folder / RUN / "log.tsv").read_text().splitlines()) == 13


@pytest.mark.slow
def test_every_hosts_problem_is_reported_at_once(cli, network, laptop, shapes, tmp_path):
    _, other_data = network.machines
    shutil.rmtree(other_data.disk / "my data $HOME")
    source = shutil.copytree(shapes, tmp_path / "source")
    next(source.glob("train/*/*")).unlink()
    cli("prep", "resize-imagenet", source, other_data.disk / "my data $HOME", "--sizes", "32,full").ok()
    other_code = shutil.copytree(ROOT / "fastimagenet", tmp_path / "old/fastimagenet")
    (other_code / "newer.py").write_text("pass\n")
    network.add_machine().boot(PYTHONPATH=other_code.parent)
    network.add_machine()  # without sshd
    walled = network.add_machine()
    walled.boot()
    run("ip", "-n", walled.namespace, "route", "add", "unreachable", "10.77.0.1").ok()
    network.add_machine().boot()
    known = network.root / "known_hosts"
    known.write_text(known.read_text().replace("10.77.0.*", "10.77.0.*,!10.77.0.6"))
    laptop.configure()
    outcome = finish(laptop.launch())
    outcome.refused(
        "node2: Its data fingerprint",
        "node3: It has fastimagenet 0.",
        "node4: ssh failed",
        "node5: my data $HOME does not exist",
        "node5: Cannot reach the first machine at 10.77.0.1:29400",
        "Host key verification failed",
    )
    assert "node1:" not in outcome.err

    assert not any(machine.disk.joinpath(RUN).exists() for machine in network.machines)


@pytest.mark.slow
def test_a_host_without_the_command_or_the_gpus_is_refused(network, laptop):
    laptop.configure(hosts=["node1"], command="~/nowhere/fastimagenet")
    finish(laptop.launch()).refused("node1:", "set `command`")
    keys = network.cluster_keys(hosts=["node1"], gpus=64, command=[sys.executable, "-m", "fastimagenet"])
    del keys["procs"]
    (laptop.folder / "cluster.toml").write_text(tomli_w.dumps(keys))
    finish(laptop.launch()).refused("node1: torch sees", "needs 64")
    assert not any(machine.disk.joinpath(RUN).exists() for machine in network.machines)


@pytest.mark.slow
def test_the_doctor_finds_the_slow_machine_and_writes_no_run(network, laptop):
    laptop.configure(env={"PACE": "0.01,0.1"})
    one_shape = ("--set=size=16", "--set=source=32", "--set=batch=4", "--set=rect_val=false", "--set=arch=tiny:paced")
    found = finish(laptop.launch("--doctor", "--seconds=1", "--json", "--seed=3", *one_shape)).json()
    assert (found["bottleneck"], len(found["ranks"])) == ("rank", 2)
    assert [path.name for path in laptop.folder.iterdir()] == ["cluster.toml"]
    assert not list(network.root.rglob("run.json"))


@pytest.mark.lengthy
def test_a_stop_waits_for_a_save_of_over_40_seconds(network, laptop):
    laptop.configure(hosts=["node1"])
    finish(laptop.launch("--detach", SET_CALLBACK)).ok()
    wait_until(lambda: checkpoints_in(network.machines[0].disk / RUN))
    slow_down_saving(network.root / "gate", 41)
    (host,) = Fleet.listed(load_cluster(laptop.folder / "cluster.toml")).hosts
    # Any other request would be given up after these 20 s.
    assert host.ask("stop", 20, run=RUN, for_good=True)["outcome"]["kind"] == "stopped"
    assert "Saved after step" in str(host.ask("follow", run=RUN, offset=0, wait=False)["lines"])


@pytest.mark.slow
def test_a_restart_does_not_wait_for_stuck_ranks(network, laptop):
    machine = network.machines[0]
    laptop.configure(hosts=["node1"])
    finish(laptop.launch("--detach")).ok()
    wait_until(lambda: checkpoints_in(machine.disk / RUN))
    machine.kill("train", how=signal.SIGSTOP)
    (host,) = Fleet.listed(load_cluster(laptop.folder / "cluster.toml")).hosts
    with host.request("stop", 100, run=RUN) as remote:  # the agent alone would wait for 600 s
        assert remote.reply()["outcome"]["kind"] == "stopped"
    wait_until(lambda: not machine.processes("train"), 5)
