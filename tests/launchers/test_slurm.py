"""`launch cluster` on Debian's Slurm: two slurmd on this machine's loopback, in a network namespace of their own."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
import tomli_w
from network import private_network
from own_code import SET_OBJECTIVE, digest_in, recorded_digest, write_objective
from support import FASTIMAGENET, assert_same_run, checkpoints_in, run, start, wait_until

CONFIG = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=2
PartitionName=main Nodes=n1,n2 Default=YES State=UP
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    if missing := [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}: apt-get install slurmctld slurmd slurm-client munge")
    # Not under tmp_path: a socket's path has to be short.
    with private_network(tmp_path), tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (root / "slurm.conf").write_text(CONFIG.format(root=root, host=socket.gethostname().partition(".")[0]))
        (root / "munge.key").write_bytes(os.urandom(128))
        monkeypatch.setenv("SLURM_CONF", str(root / "slurm.conf"))
        files = [f"--{each}-file={root}/munge.{each}" for each in ("key", "pid", "log", "seed")]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        daemons = [subprocess.Popen(["munged", "-F", "--force", f"--socket={root}/munge.socket", *files], **quiet)]
        wait_until((root / "munge.socket").exists, 20)
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "n1"], ["slurmd", "-D", "-N", "n2"]):
            daemons.append(subprocess.Popen(command, **quiet))
        wait_until(lambda: run("sinfo", "--noheader", "--format=%t %D").out.strip() == "idle 2", 60)
        yield
        for daemon in daemons:
            daemon.kill()
            daemon.wait()


@pytest.mark.lengthy
def test_a_job_trains_with_the_users_code_as_it_was_submitted(
    slurm, store, long_recipe, unbroken, tmp_path, monkeypatch
):
    keys = {"kind": "slurm", "nodes": 2, "procs": 1, "cpus": 2, "time": "20", "sbatch_options": ["--hold"]}
    (tmp_path / "slurm.toml").write_text(tomli_w.dumps(keys))
    write_objective(tmp_path, padding=2_000_000)  # close to the limit
    digest = digest_in(tmp_path, monkeypatch)
    command = ("launch", "cluster", "slurm.toml", store, "--schedule", long_recipe, "--out=run", SET_OBJECTIVE)
    with start(*FASTIMAGENET, *command, cwd=tmp_path) as launcher:
        wait_until(lambda: run("squeue", "--noheader").out or launcher.poll() is not None, pause=0.2)
        write_objective(tmp_path, scale="0")  # an edit while the job is in the queue
        run("scontrol", "release", run("squeue", "--noheader", "--format=%i").out.strip())
        out, err = launcher.communicate(timeout=200)
    assert launcher.returncode == 0, err
    assert out.splitlines()[-1].startswith("~~11\t")
    assert_same_run(tmp_path / "run", unbroken)
    assert recorded_digest(tmp_path / "run") == digest
    assert "completed" in run(*FASTIMAGENET, "launch", "status", "slurm.toml", "run", cwd=tmp_path).ok().out


@pytest.mark.slow
def test_a_signal_a_requeue_and_a_stop_leave_the_result_of_two_local_processes(
    slurm, store, long_recipe, unbroken, tmp_path
):
    folder, gate = tmp_path / "my 'run' \"$(touch pwned)\" %j \\n\n#SBATCH --hold", tmp_path / "gate"
    keys = {"kind": "slurm", "nodes": 2, "procs": 1, "cpus": 2, "time": "20", "env": {"GATE": str(gate)}}
    (tmp_path / "slurm.toml").write_text(tomli_w.dumps(keys))
    launch = (*FASTIMAGENET, "launch", "cluster", "slurm.toml", store, "--schedule", long_recipe, "--out", folder)
    gate.touch()

    def ask(verb):
        return run(*FASTIMAGENET, "launch", verb, "slurm.toml", folder, cwd=tmp_path).ok()

    def log():
        return (folder / "slurm.log").read_text() if (folder / "slurm.log").exists() else ""

    def wait_until_training(starts):
        wait_until(lambda: log().count("~~epoch") == starts and checkpoints_in(folder), 120)

    run(*launch, "--detach", cwd=tmp_path).ok()
    run(*launch, cwd=tmp_path).refused("already writing")
    wait_until_training(1)
    assert "running" in ask("status").out
    job = run("squeue", "--noheader", "--format=%i").ok().out.strip()
    assert "CPUs=4 " in run("scontrol", "show", "step", job).ok().out

    run("scancel", "--signal=USR1", job).ok()  # as Slurm does before the time limit
    wait_until_training(2)
    assert "Restarts=1" in run("scontrol", "show", "job", job).ok().out
    assert log().count("Saved after step") == 1

    ask("stop")
    assert "cancelled" in ask("status").out
    assert "[node 1] The route to 127.0.0.1" in ask("logs").err
    assert not [each for each in psutil.process_iter(["cmdline"]) if f"--out={folder}" in (each.info["cmdline"] or ())]

    gate.unlink()
    with start(*launch, cwd=tmp_path) as launcher:
        out, err = launcher.communicate(timeout=120)
    assert launcher.returncode == 0, err
    assert out.splitlines()[-1].startswith("~~11\t")
    assert_same_run(folder, unbroken)
    assert not list(tmp_path.rglob("pwned"))


def test_what_slurm_refuses_is_passed_on(slurm, cli, store, recipe, tmp_path):
    keys = {"kind": "slurm", "nodes": 2, "procs": 1, "cpus": 2, "time": "20", "partition": "absent"}
    (tmp_path / "slurm.toml").write_text(tomli_w.dumps(keys))
    outcome = cli("launch", "cluster", tmp_path / "slurm.toml", store, "--schedule", recipe, "--out", tmp_path / "run")
    outcome.refused("sbatch failed", "invalid partition")


@pytest.mark.slow
def test_the_doctor_reports_from_an_allocation(slurm, store, recipe, tmp_path):
    (tmp_path / "slurm.toml").write_text(
        tomli_w.dumps({"kind": "slurm", "nodes": 2, "procs": 1, "cpus": 2, "time": "20"})
    )
    command = ("launch", "cluster", "slurm.toml", store, "--schedule", recipe, "--doctor", "--seconds=1")
    out = run(*FASTIMAGENET, *command, cwd=tmp_path).ok().out
    assert "Images/s over 2 ranks" in out
    assert "Predicted time for 4 epochs" in out
