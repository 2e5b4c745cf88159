"""Cluster files, and the commands and scripts that are made from them."""

import json
import os
import re
import shlex
import sys
import tomllib

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from support import FASTIMAGENET, ROOT, run

from fastimagenet.errors import UserError
from fastimagenet.launchers import code
from fastimagenet.launchers.config import KINDS, load_cluster
from fastimagenet.launchers.job import EXIT_STATUSES, Job
from fastimagenet.launchers.slurm import SlurmLauncher
from fastimagenet.launchers.ssh import Host

awkward = st.text("a -'\"$()`\\;%*~#\n{}é", min_size=1, max_size=12)


@pytest.mark.parametrize("kind", KINDS)
def test_each_shipped_file_names_every_key_with_a_valid_value(kind, tmp_path):
    text = (ROOT / f"launch/{kind}.toml").read_text()
    (tmp_path / "all.toml").write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", text))
    unused = {"procs", "port"} if kind in ("one-machine", "ec2") else {"procs"}
    assert load_cluster(tmp_path / "all.toml").model_fields_set == KINDS[kind].model_fields.keys() - unused


@pytest.mark.parametrize(
    ("kind", "phrases"),
    [
        ("one-machine", ["8 processes", "fastimagenet train"]),
        ("ssh", ["-- node4 ", "fastimagenet launch node start'", '"seed":4', '"rescale":true', '"NCCL_ALGO":"Ring"']),
        ("slurm", ["#SBATCH --gpus-per-node=8", "#SBATCH --signal=USR1@120", "#SBATCH --requeue", "sbatch --parsable"]),
    ],
)
def test_a_dry_run_prints_and_changes_nothing(cli, store, tmp_path, monkeypatch, kind, phrases):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    monkeypatch.setenv("NCCL_PLUGIN_TOKEN", "hunter2")
    monkeypatch.chdir(tmp_path)
    arguments = (store, "--schedule", "demo", "--out", "run", "--seed", 4, "--rescale", "--dry-run")
    _, out, err = cli("launch", "cluster", ROOT / f"launch/{kind}.toml", *arguments).ok()
    warnings = {"ssh": "were not checked", "slurm": "Slurm was not asked"}
    assert {name for name, warning in warnings.items() if warning in err} == {kind} - {"one-machine"}
    assert all(phrase in out for phrase in phrases), out
    assert "hunter2" not in out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["one-machine", "slurm"])
def test_a_dry_run_refuses_what_the_launch_would(cli, store, recipe, shapes, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("PATH", "")
    launch = ("launch", "cluster", ROOT / f"launch/{kind}.toml", "--dry-run", "--schedule", recipe)
    cli(*launch, tmp_path / "absent", "--out", tmp_path / "run").refused("absent does not exist")
    cli("prep", "resize-imagenet", shapes, tmp_path / "small", "--sizes", "16").ok()
    cli(*launch, tmp_path / "small", "--out", tmp_path / "run").refused("32", "prep")
    cli(*launch, store, "--out", tmp_path / "run", "--set=arch=resnet5O").refused("Did you mean 'resnet50'")
    cli(*launch, store, "--out", ROOT / "tests/format-1/run").refused("holds a run with a different")


@pytest.mark.parametrize(
    ("option", "asks_itself"),
    [
        ("--gres=gpu:a100:8", True),
        ("--gres=tmpfs:10G,gpu:8", True),
        ("--gpus-per-node=h100:8", True),
        ("--gpus=32", True),
        ("--tres-per-task=gres/gpu:8", True),
        ("--gres=gpudirect:1", False),
        ("--gpu-bind=closest", False),
    ],
)
def test_gpus_are_asked_for_once(option, asks_itself):
    cluster = load_cluster(ROOT / "launch/slurm.toml").model_copy(update={"sbatch_options": [option]})
    script = SlurmLauncher(cluster, "run").script(Job(data="data", run="run", recipe=""))
    assert (f"#SBATCH {option}\n" in script, "#SBATCH --gpus-per-node=8\n" in script) == (True, not asks_itself)


@pytest.mark.parametrize(
    ("keys", "phrases"),
    [
        ({"kind": "shh"}, ["one-machine, ssh, slurm, ec2"]),
        ({"kind": "Slurm"}, ["kind cannot be 'Slurm'. Did you mean 'slurm'?"]),
        ({"hosts": ["a"], "nodes": 2}, ["nodes is a key only where kind is slurm or ec2"]),
        ({"kind": "slurm", "nodes": 1, "cpus": 1, "gpus": 1, "time": 120}, ["Put 120 in quotes"]),
        ({"host": ["a"]}, ["Did you mean 'hosts'", "hosts is missing"]),
        ({"hosts": ["-oProxyCommand=x"]}, ["is not a host"]),
        ({"hosts": ["a $(b)"]}, ["is not a host"]),
        ({"hosts": ["a", "a"]}, ["listed twice"]),
        ({"hosts": "a"}, ["hosts: ", "list"]),
        ({"hosts": ["a"], "gpus": 8, "procs": 2}, ["exclude each other"]),
        ({"hosts": ["a"], "env": {"AWS_SECRET_ACCESS_KEY": "hunter2"}}, ["looks like a credential"]),
        ({"hosts": ["a"], "env": {"https_proxy": "http://me:hunter2@proxy"}}, ["looks like a credential"]),
        ({"kind": "slurm", "nodes": 1, "cpus": 1, "gpus": 1, "time": "2:30"}, ["as 150 seconds", "only requeue"]),
        ({"hosts": ["a"], "env": {"gpus": 8}}, ["gpus stands below [env]"]),
        ({"kind": "slurm", "nodes": 1, "cpus": 1, "gpus": 1, "time": "1\nrm x"}, ["time limit"]),
        ({"kind": "slurm", "nodes": 1, "cpus": 1, "time": "1"}, ["Add gpus"]),
        ({"kind": "ec2", "ssh_from": "my laptop"}, ["ssh_from", "region is missing"]),
        ({"kind": "ec2", "reservation": "cb-12"}, ["'cb-12' is not a reservation's id"]),
        ({"kind": "slurm", "srun_options": ["--mpi", "none"]}, ["'none' is not an option such as --mpi=none"]),
    ],
)
def test_bad_files(cli, store, tmp_path, keys, phrases):
    (tmp_path / "mine.toml").write_text(tomli_w.dumps({"kind": "ssh"} | keys))
    outcome = cli(
        "launch", "cluster", tmp_path / "mine.toml", store, "--schedule", "demo", "--out", tmp_path, "--dry-run"
    )
    outcome.refused("mine.toml", *phrases)
    assert "hunter2" not in outcome.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('hosts = ["a"]', "kind is missing"),
        ('Kind = "ssh"', 'kind is missing. Add a line such as kind = "ssh"'),
        ('[cluster]\nkind = "ssh"', "above any line in brackets"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="nested"),
    ],
)
def test_a_file_without_a_kind(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_cluster(tmp_path / "mine.toml")


def test_a_tokenizer_is_no_token(tmp_path):
    (tmp_path / "mine.toml").write_text('kind = "one-machine"\n[env]\nTOKENIZERS_PARALLELISM = "false"')
    assert load_cluster(tmp_path / "mine.toml").env == {"TOKENIZERS_PARALLELISM": "false"}


def test_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "ssh.toml").write_bytes(
        (ROOT / "launch/ssh.toml").read_text().replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert load_cluster(tmp_path / "ssh.toml") == load_cluster(ROOT / "launch/ssh.toml")


@given(awkward)
def test_a_remote_shell_gets_each_word_as_it_is(word):
    remote = Host("a", "a", ["printf", "%s\\0", word]).ssh_command(["printf", "%s\\0", word])[-1]
    assert run("sh", "-c", remote).ok().out == f"fastimagenet-logged-in\n{word}\0"


@given(name=awkward)
def test_a_batch_script_hands_on_any_path_as_it_is(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp("script")
    option = f"--container-image={name.replace(chr(10), '#')}"
    cluster = load_cluster(ROOT / "launch/slurm.toml").model_copy(update={"srun_options": [option]})
    slurm = SlurmLauncher(cluster, str(folder / name))
    (folder / name).mkdir()
    script = slurm.script(Job(data=str(folder / name), run="", recipe=name, env={"A": name}))
    srun = 'srun() { for word; do [[ $word == --container-image=* ]] && echo "$word"; done; cat; }'
    clients = srun + "; scontrol() { :; }; sinfo() { :; }"
    run("bash", "-c", f"{clients}\n{script}", cwd=folder).ok()
    passed, _, job = slurm.log_path.read_text().partition("\n")
    received = json.loads(job)
    assert passed == option
    assert (received["data"], received["recipe"], received["env"]) == (str(folder / name), name, {"A": name})
    assert list(folder.iterdir()) == [folder / name]


def test_a_batch_script_holds_a_store_whose_path_is_not_utf_8():
    data = os.fsdecode(b"/caf\xe9")
    script = SlurmLauncher(load_cluster(ROOT / "launch/slurm.toml"), "run").script(Job(data=data))
    assert json.loads(shlex.split(re.search(r"(?m)^job=(.*)", script)[1])[0])["data"] == data


def test_a_slurm_task_refuses_the_job_of_another_version_for_good():
    job = {"data": "data", "run": "run", "recipe": "", "options": ["--seed=1"], "timeout": 300}
    words = ("launch", "node", "slurm-run", "1", "1", "127.0.0.1", "127.0.0.1", "here", "here")
    status, _, err = run(*FASTIMAGENET, *words, input=json.dumps(job))
    assert status == EXIT_STATUSES["error"]
    assert "Another version of fastimagenet" in err and "Traceback" not in err


def test_the_package_sent_to_new_machines_is_this_one_whole(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = project["dependencies"] + project["optional-dependencies"]["aws"]
    not_for_training = {"unearth", "vl-convert-python"}
    assert set(code.REQUIRED) == {re.match(r"[\w-]+", each)[0] for each in needed} - not_for_training
    (tmp_path / "code.tgz").write_bytes(code.as_tarball())
    run("tar", "-xzf", "code.tgz", cwd=tmp_path).ok()
    kept = [path.relative_to(ROOT) for path in (ROOT / "fastimagenet").rglob("*.*") if "__pycache__" not in path.parts]
    assert [path.name for path in kept if not (tmp_path / path).exists()] == ["py.typed"]
    program = "from fastimagenet.launchers.code import *; print(ROOT, code_version())"
    assert shlex.split(run(sys.executable, "-c", program, cwd=tmp_path).ok().out) == [
        str(tmp_path / "fastimagenet"),
        code.code_version(),
    ]
    assert "dawn-8-machines" in run(*FASTIMAGENET, "schedule", "list", cwd=tmp_path).ok().out
