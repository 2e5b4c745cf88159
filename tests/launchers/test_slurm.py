"""`launch cluster` on Debian's Slurm: two slurmd on this machine's loopback, in a network namespace of their own."""

import os
import shlex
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
from slow_saving import SET_CALLBACK, slow_down_saving
from support import FASTIMAGENET, assert_same_run, checkpoints_in, run, start, stub_commands, wait_until

from fastimagenet.launchers import slurm as queue
from fastimagenet.launchers.job import job_name

pytestmark = pytest.mark.lengthy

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
KillWait=2
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2 Gres=gpu:a100:1
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=2 Gres=gpu:a100:1
PartitionName=main Nodes=n1,n2 Default=YES State=UP
PartitionName=other Nodes=n1,n2 State=UP
"""


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    if missing := [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}: apt-get install slurmctld slurmd slurm-client munge")
    # Not under tmp_path: a socket's path has to be short.
    with private_network(tmp_path), tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (root / "slurm.conf").write_text(CONFIG.format(root=root, host=socket.gethostname().partition(".")[0]))
        (root / "gres.conf").write_text("Name=gpu Type=a100 File=/dev/full\n")  # any device will do for a count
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


def test_a_job_trains_in_a_container_with_the_users_code_as_it_was_submitted(
    slurm, store, long_recipe, unbroken, tmp_path, monkeypatch
):
    keys = {"kind": "slurm", "nodes": 2, "procs": 1, "cpus": 2, "time": "20", "sbatch_options": ["--hold"]}
    # As under `apptainer exec --cleanenv`: Slurm's clients are hidden, and its variables are gone.
    hide = "".join(f"mount --bind /dev/null {shutil.which(name)}; " for name in ("scontrol", "sinfo", "srun", "squeue"))
    clean = ["env", "-i", *(f"{name}={os.environ[name]}" for name in ("PYTHONPATH", "OMP_NUM_THREADS"))]
    keys["command"] = ["unshare", "-m", "sh", "-ec", f'{hide}exec "$@"', "sh", *clean, *FASTIMAGENET]
    keys["srun_options"] = [f"--task-prolog={stub_commands(tmp_path / 'my bin', {'prolog': ''})}/prolog"]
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
    assert (tmp_path / "my bin/calls").read_text().count("prolog") == 2
    assert "completed" in run(*FASTIMAGENET, "launch", "status", "slurm.toml", "run", cwd=tmp_path).ok().out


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

    def ranks():
        return [each for each in psutil.process_iter(["cmdline"]) if f"--out={folder}" in (each.info["cmdline"] or ())]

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

    assert ranks()
    ask("stop")
    assert "cancelled" in ask("status").out
    assert "[node 1] The route to 127.0.0.1" in ask("logs").err
    assert not ranks()

    gate.unlink()
    with start(*launch, cwd=tmp_path) as launcher:
        out, err = launcher.communicate(timeout=120)
    assert launcher.returncode == 0, err
    assert out.splitlines()[-1].startswith("~~11\t")
    assert_same_run(folder, unbroken)
    assert not list(tmp_path.rglob("pwned"))


def test_what_slurm_refuses_is_passed_on_by_a_dry_run_too(slurm, cli, store, recipe, tmp_path):
    def launch(*more, **keys):
        (tmp_path / "slurm.toml").write_text(
            tomli_w.dumps({"kind": "slurm", "nodes": 2, "cpus": 2, "time": "20"} | keys)
        )
        return cli("launch", "cluster", tmp_path / "slurm.toml", store, "--schedule", recipe, "--out", folder, *more)

    folder = tmp_path / "run"
    launch("--dry-run", procs=1, partition="absent").refused("sbatch failed", "invalid partition")
    launch("--dry-run", gpus=1, sbatch_options=["--gres=gpu:h100:1"]).refused("sbatch failed")
    launch("--dry-run", gpus=1, sbatch_options=["--gres=gpu:a100:1"]).ok()
    assert not (folder.exists() or run("squeue", "--noheader").ok().out)
    launch(procs=1, partition="absent").refused("sbatch failed", "invalid partition")
    launch("--detach", gpus=1, sbatch_options=["--gres=gpu:a100:1", "--hold"]).ok()
    assert "TresPerNode=gres:gpu:a100:1\n" in run("scontrol", "show", "job").ok().out.replace("gres/", "gres:")
    launch("--dry-run", procs=1).refused("already writing")


@pytest.fixture
def sweep(store, recipe, tmp_path):
    keys = {"kind": "slurm", "nodes": 1, "procs": 1, "cpus": 2, "time": "20", "max_restarts": 0}
    (tmp_path / "slurm.toml").write_text(tomli_w.dumps(keys | {"env": {"GATE": str(tmp_path / "gate")}}))
    return ("sweep", store, "--out", tmp_path / "my $sweep", "--cluster", tmp_path / "slurm.toml")


@pytest.mark.slow
def test_a_sweep_is_one_job_array(slurm, cli, sweep, recipe, quick_train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(queue, "POLL_SECONDS", 0.5)
    short = ("--set=ranks=2", "--set=size=16", "--set=source=32", "--set=batch=25", "--set=rect_val=false")
    words = (*sweep, "--schedule", recipe, *short, "--set=arch=tiny:resnet", "--first-seed=3", "--seeds=2")
    assert "#SBATCH --array=0-1%5\n" in cli(*words, "--jobs=5", "--dry-run").ok().out
    assert not (tmp_path / "my $sweep").exists()
    assert cli(*words).ok().err.count("finished with") == 2
    assert cli("launch", "status", "slurm.toml", "my $sweep").ok().out.count("completed") == 2
    quick_train("alone", seed=4)
    assert_same_run(tmp_path / "my $sweep/tiny_seed-4", tmp_path / "alone")
    assert "0 of 2 runs to do" in cli(*words).ok().err
    assert "#SBATCH --array=0-0\n" in cli(*words, "--seeds=3", "--dry-run").ok().out
    cli(*words, "--gpus-per-run=2").refused("Leave out --gpus-per-run")


@pytest.mark.slow
def test_one_task_of_a_sweep_requeues_and_the_sweep_stops_and_continues(
    slurm, cli, sweep, long_recipe, tmp_path, monkeypatch
):
    def starts(folder):
        return (folder / "slurm.log").read_text().count("~~epoch") if checkpoints_in(folder) else 0

    monkeypatch.chdir(tmp_path)
    (tmp_path / "gate").touch()
    words = (*sweep, "--schedule", long_recipe, "--seeds=2")
    first, last = (tmp_path / f"my $sweep/long_seed-{seed}" for seed in (0, 1))
    cli(*words, "--detach").ok()
    cli(*words).refused("already writing")
    wait_until(lambda: starts(first) and starts(last), pause=0.2)
    array = run("squeue", "--noheader", "--format=%F").ok().out.split()[0]
    run("scancel", "--signal=USR1", f"{array}_1").ok()
    wait_until(lambda: starts(last) == 2, pause=0.2)
    assert starts(first) == 1
    cli("launch", "stop", "slurm.toml", "my $sweep").ok()
    assert not run("squeue", "--noheader").ok().out
    (tmp_path / "gate").unlink()
    assert cli(*words).ok().err.count("finished with") == 2
    assert "Resuming at epoch" in (first / "slurm.log").read_text()


@pytest.mark.slow
def test_the_doctor_reports_from_an_allocation(slurm, store, recipe, tmp_path):
    (tmp_path / "slurm.toml").write_text(
        tomli_w.dumps({"kind": "slurm", "nodes": 2, "procs": 1, "cpus": 2, "time": "20"})
    )
    command = ("launch", "cluster", "slurm.toml", store, "--schedule", recipe, "--doctor", "--seconds=1")
    out = run(*FASTIMAGENET, *command, cwd=tmp_path).ok().out
    assert "Images/s over 2 ranks" in out
    assert "Predicted time for 4 epochs" in out


@pytest.fixture
def submit(slurm, cli, store, recipe, tmp_path, monkeypatch):
    """Submits a run or a sweep whose tasks run a few shell lines in place of fastimagenet."""
    monkeypatch.chdir(tmp_path)

    def submit(kind, *options, task="", **keys):
        keys = {"kind": "slurm", "nodes": 2, "procs": 1, "cpus": 2, "time": "20", "max_restarts": 0} | keys
        (tmp_path / "slurm.toml").write_text(tomli_w.dumps(keys | {"command": ["sh", "-c", task, "task"]}))
        words = ("launch", "cluster", "slurm.toml", store) if kind == "run" else ("sweep", store, "--seeds=3")
        cluster = () if kind == "run" else ("--cluster=slurm.toml",)
        return cli(*words, *cluster, "--schedule", recipe, "--out=out", "--detach", *options).ok()

    return submit


def jobs(fields):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    return run("squeue", "--noheader", "--array", "--states=all", f"--format={fields}", env=environment).out.split(
        "\n"
    )[:-1]


def logs_in(folder):
    return "".join(path.read_text() for path in folder.rglob("slurm.log"))


@pytest.mark.parametrize(("kind", "count"), [("run", 1), ("sweep", 3)])
def test_the_cluster_file_beats_exported_variables(submit, cli, monkeypatch, kind, count):
    exported = {"ACCOUNT": "theirs", "PARTITION": "absent", "JOB_NAME": "x", "TIMELIMIT": "5", "ARRAY_INX": "0-6"}
    exported |= {"NO_REQUEUE": "1", "GRES": "gpu:h100:8", "CPUS_PER_GPU": "9", "MEM_PER_NODE": "1"}
    for name, value in exported.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    for name in ("SQUEUE_PARTITION", "SCANCEL_PARTITION"):
        monkeypatch.setenv(name, "other")
    keys = {"account": "ours", "partition": "main", "sbatch_options": ["--hold"]}
    submit(kind, "--dry-run", **keys)
    submit(kind, **keys)
    assert jobs("%a %P %l %j %m") == [f"ours main 20:00 {job_name(os.path.abspath('out'))} 1M"] * count
    assert " Requeue=1 " in run("scontrol", "show", "job").ok().out
    assert cli("launch", "status", "slurm.toml", "out").ok().out.count("pending") == count
    cli("launch", "stop", "slurm.toml", "out").ok()
    assert set(jobs("%T")) == {"CANCELLED"}


def test_exported_variables_do_not_change_the_tasks(submit, tmp_path, monkeypatch):
    exported = {"SLURM_STDINMODE": "none", "SLURM_STDOUTMODE": "none", "SLURM_WAIT": "1", "SLURM_GRES": "gpu:h100:8"}
    exported |= {"SLURM_NTASKS": "7", "SBATCH_EXPORT": "PATH,SLURM_CONF,SINFO_PARTITION", "SINFO_PARTITION": "absent"}
    for name, value in exported.items():
        monkeypatch.setenv(name, value)
    task = 'sleep $((3 * SLURM_PROCID)); echo "$LOADED $6 $(head -c 10)"'
    submit("run", task=task, setup=['export LOADED="loaded $#"'])
    wait_until(lambda: jobs("%T")[0] in queue.ENDED, pause=0.2)
    assert logs_in(tmp_path).splitlines() == [f'{n}: loaded 0 127.0.0.1 {{"command"' for n in (0, 1)]


def test_a_script_that_is_submitted_by_hand_is_not_overruled_unnoticed(submit, tmp_path, monkeypatch):
    def resubmit(*command):
        job = run(*command).ok().out.strip()
        wait_until(lambda: any(f"{job} {state}" in jobs("%i %T") for state in queue.ENDED), pause=0.2)
        return (tmp_path / "out/slurm.log").read_text().splitlines()[-1]

    keys = {"task": "echo ran for $SLURM_JOB_ACCOUNT", "account": "ours", "nodes": 1}
    printed = shlex.split(submit("run", "--dry-run", **keys).out.partition("# Submitted with: ")[2])
    submit("run", **keys)
    wait_until(lambda: jobs("%T") == ["COMPLETED"], pause=0.2)
    monkeypatch.setenv("SBATCH_ACCOUNT", "theirs")
    assert "SBATCH_ACCOUNT=theirs overruled the cluster file's ours" in resubmit("sbatch", "--parsable", "out/slurm.sh")
    assert resubmit(*printed) == "0: ran for ours"
    monkeypatch.setenv("SBATCH_ACCOUNT", "ours")
    assert resubmit("sbatch", "--parsable", "out/slurm.sh") == "0: ran for ours"


@pytest.mark.parametrize(("kind", "nodes"), [("run", 2), ("sweep", 1)])
def test_a_stop_gives_the_tasks_longer_than_kill_wait_and_nothing_is_requeued(submit, cli, tmp_path, kind, nodes):
    save = "trap '' USR1 TERM; sleep 4; echo wrote; exit 75"
    submit(kind, nodes=nodes, task=f'trap "{save}" USR1 TERM; echo ready; while :; do sleep 0.1; done')
    wait_until(lambda: logs_in(tmp_path).count("ready") == 2)  # the sweep's third run waits in the queue
    cli("launch", "stop", "slurm.toml", "out").ok()
    assert set(jobs("%T")) == {"CANCELLED"}
    assert [logs_in(tmp_path).count(word) for word in ("ready", "wrote", "queue")] == [2, 2, 0]


def test_the_script_claims_no_save_of_its_own(submit, tmp_path):
    submit("run", task="exit 75")
    wait_until(lambda: "back to the queue" in logs_in(tmp_path))
    assert "Saved" not in logs_in(tmp_path)


def test_ranks_wait_for_a_save_for_all_of_signal_seconds(submit):
    assert '"timeout":900' in submit("run", "--dry-run", signal_seconds=900).out
    assert '"timeout":50' in submit("run", "--dry-run", "--timeout=50", signal_seconds=900).out


@pytest.mark.slow
def test_a_save_before_the_time_limit_may_take_over_30_seconds(slurm, store, long_recipe, tmp_path):
    keys = {"kind": "slurm", "nodes": 2, "procs": 1, "cpus": 2, "time": "20", "env": {"GATE": str(tmp_path / "gate")}}
    (tmp_path / "slurm.toml").write_text(tomli_w.dumps(keys))
    (tmp_path / "gate").touch()
    command = ("launch", "cluster", "slurm.toml", store, "--schedule", long_recipe, "--out=run", SET_CALLBACK)
    run(*FASTIMAGENET, *command, "--detach", cwd=tmp_path).ok()
    wait_until(lambda: checkpoints_in(tmp_path / "run"))
    slow_down_saving(tmp_path / "gate", 35)
    run("scancel", "--signal=USR1", *jobs("%i")).ok()
    wait_until(lambda: "back to the queue" in logs_in(tmp_path), pause=0.2)
    assert "Saved after step" in logs_in(tmp_path)


@pytest.mark.slow
def test_a_save_that_outlasts_signal_seconds_is_requeued_but_a_stop_waits_for_it(slurm, store, long_recipe, tmp_path):
    keys = {"kind": "slurm", "nodes": 2, "procs": 1, "cpus": 2, "time": "20", "env": {"GATE": str(tmp_path / "gate")}}
    (tmp_path / "slurm.toml").write_text(tomli_w.dumps(keys | {"signal_seconds": 20}))
    (tmp_path / "gate").touch()
    command = ("launch", "cluster", "slurm.toml", store, "--schedule", long_recipe, "--out=run", SET_CALLBACK)
    run(*FASTIMAGENET, *command, "--detach", cwd=tmp_path).ok()
    wait_until(lambda: checkpoints_in(tmp_path / "run"))
    slow_down_saving(tmp_path / "gate", 200)
    (job,) = jobs("%i")
    run("scontrol", "update", f"JobId={job}", "TimeLimit=2").ok()  # Slurm itself sends the signal
    wait_until(lambda: "back to the queue" in logs_in(tmp_path) or jobs("%T") == ["TIMEOUT"], 200, pause=0.5)
    assert "raise signal_seconds" in logs_in(tmp_path)
    assert "Saved after step" not in logs_in(tmp_path)

    wait_until(lambda: logs_in(tmp_path).count("~~epoch") == 2, pause=0.2)
    assert "Resuming at epoch" in logs_in(tmp_path)
    slow_down_saving(tmp_path / "gate", 15)
    run(*FASTIMAGENET, "launch", "stop", "slurm.toml", "run", cwd=tmp_path).ok()
    assert "Saved after step" in logs_in(tmp_path)
    assert jobs("%T") == ["CANCELLED"]
