"""The user's modules, as a launch sends them. The ssh and Slurm tests train with them."""

import json
import os
import sys

import pytest
from own_code import REFERENCE, SET_OBJECTIVE, write_objective
from support import FASTIMAGENET, ROOT, run

from fastimagenet import user_code
from fastimagenet.launchers import code
from fastimagenet.recipe import dump_recipe, load_recipe


@pytest.fixture
def laptop(tmp_path, monkeypatch):
    (tmp_path / "laptop").mkdir()
    monkeypatch.chdir(tmp_path / "laptop")
    monkeypatch.setattr(sys, "path", [*sys.path])
    write_objective(tmp_path / "laptop")
    return tmp_path / "laptop"


@pytest.mark.parametrize("kind", ["ssh", "slurm"])
def test_a_dry_run_lists_the_files_and_too_many_bytes_are_refused(cli, store, laptop, kind, monkeypatch):
    monkeypatch.setenv("PATH", "")  # or the dry run would try the hosts and Slurm
    (laptop / "unrelated.py").touch()
    others = ("--set=arch=torchvision.models:resnet18", "--set=augment=only_on_the_nodes:augment")
    command = ("launch", "cluster", ROOT / f"launch/{kind}.toml", store, "--schedule=demo", "--out=run", "--dry-run")
    lines = cli(*command, SET_OBJECTIVE, *others).ok().out.splitlines()
    sent = [line.split()[2] for line in lines if line.startswith("# Sends ")]
    assert sent == [f"{laptop}/mine/{name}.py" for name in ("__init__", "loss", "scale")]
    write_objective(laptop, padding=code.MAX_BYTES)
    cli(*command, SET_OBJECTIVE).refused("at most 2 MiB", "mine/__init__.py", "pip")


def test_a_node_uses_its_own_copy_only_if_that_is_the_same(laptop, tmp_path):
    recipe = load_recipe("demo", {"objective": REFERENCE})
    files = code.collect(recipe)
    assert code.unpack(files, recipe, tmp_path / "same") == {}
    write_objective(laptop, scale="2")
    assert code.unpack(files, recipe, tmp_path / "other") == {str(tmp_path / "other/0"): str(laptop)}
    assert b"return 1" in (tmp_path / "other/0/mine/scale.py").read_bytes()


def test_modules_from_two_folders_keep_their_digests(laptop, tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/networks.py").write_text("import mine.scale\n")
    sys.path.insert(0, str(tmp_path / "library"))
    recipe = load_recipe("demo", {"objective": REFERENCE, "arch": "networks:build"})
    files, digests = code.collect(recipe), [user_code.file_digests(name) for _, name in recipe.user_code()]
    write_objective(laptop, scale="2")
    sys.path[:0] = code.unpack(files, recipe, tmp_path / "node")
    assert [user_code.file_digests(name) for _, name in recipe.user_code()] == digests


@pytest.mark.slow
def test_a_traceback_from_a_node_names_the_users_own_file_and_line(store, recipe, laptop, tmp_path):
    write_objective(laptop, scale="__import__('only_on_the_node').SCALE / 0")
    (tmp_path / "only_on_the_node.py").write_text("SCALE = 1\n")
    chosen = load_recipe(recipe, {"objective": REFERENCE})
    job = {"data": str(store), "run": "run", "recipe": dump_recipe(chosen), "procs": 1, "max_restarts": 0}
    job["user_files"] = code.collect(chosen)
    request = {"host": "here", "job": job, "place": {"machines": 1, "address": "127.0.0.1", "first": True}}
    options = {"input": json.dumps(request), "cwd": tmp_path, "env": os.environ | {"XDG_STATE_HOME": str(tmp_path)}}
    out = run(*FASTIMAGENET, "launch", "node", "run", **options).ok().out
    assert f'File "{laptop}/mine/scale.py", line 3, in scale' in out
    assert "SCALE / 0" in out and "ZeroDivisionError" in out


@pytest.mark.lengthy
def test_a_script_that_sent_code_starts_still_imports_its_neighbours(store, recipe, laptop, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/script.py").write_text("import neighbour")
    (tmp_path / "tools/neighbour.py").write_text("print('The neighbour was imported.')")
    (tmp_path / "starter.py").write_text("print('The old copy was imported.')")
    (laptop / "starter.py").write_text(
        "import subprocess, sys\nsubprocess.run([sys.executable, 'tools/script.py'])\nraise ValueError('Enough.')"
    )
    chosen = load_recipe(recipe, {"objective": "starter:loss"})
    job = {"data": str(store), "run": "run", "recipe": dump_recipe(chosen), "procs": 1, "max_restarts": 0}
    request = {"host": "here", "job": job | {"user_files": code.collect(chosen)}, "place": {}}
    options = {"input": json.dumps(request), "cwd": tmp_path, "env": os.environ | {"XDG_STATE_HOME": str(tmp_path)}}
    out = run(*FASTIMAGENET, "launch", "node", "run", **options).ok().out
    assert "The neighbour was imported." in out and "The old copy" not in out
