"""An option is declared once, in `Options`, and reaches every command, node and rank from there."""

import json
import math
import shlex
import sys
from pathlib import Path
from typing import get_args

import pytest
import typer
from support import ROOT, run

from fastimagenet import UserError, options
from fastimagenet.cli.app import app
from fastimagenet.launchers.job import Job
from fastimagenet.options import DOCTOR_OPTIONS, TRAIN_OPTIONS, Options

FIELD = '    extra_laps: int = Field(default=1, ge=1, title="LAPS", description="Go round again.")\n'
READER = '        raise SystemExit(f"The run reads {self.extra_laps} laps.")\n'
# Runs commands with an edited options.py, and the rest of the package as it is.
PROGRAM = """
import contextlib, importlib.util, io, json, sys
spec = importlib.util.spec_from_file_location("fastimagenet.options", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
import fastimagenet
from fastimagenet.cli.app import main
printed = {}
for name, call in json.loads(sys.argv[2]).items():
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        try:
            main(call) if isinstance(call, list) else fastimagenet.train(**call)
        except SystemExit as stop:
            print(stop)
    printed[name] = out.getvalue()
print(json.dumps(printed))
"""


def test_a_new_field_is_an_option_everywhere(store, tmp_path, monkeypatch):
    source = Path(options.__file__).read_text()
    for line, added in (("    profile: bool", FIELD), ("        if self.cuda_graphs and not can_capture", READER)):
        assert source.count(line) == 1
        source = source.replace(line, added + line)
    (tmp_path / "edited.py").write_text(source)
    words = [str(store), "--schedule=demo", "--out=run", "--extra-laps=7"]
    kinds = ("one-machine", "ssh", "slurm")
    calls = {kind: ["launch", "cluster", f"{ROOT}/launch/{kind}.toml", *words, "--dry-run"] for kind in kinds}
    calls |= {
        "help": ["train", "--help"],
        "too few": ["train", *words, "--extra-laps=0"],
        "sweep": ["sweep", *words, "--device=cpu", "--dry-run"],
        "command": ["train", *words, "--device=cpu"],
        "function": {"data": str(store), "recipe": "demo", "out": "run", "device": "cpu", "extra_laps": 5},
    }
    monkeypatch.setenv("PATH", "")  # or the dry runs would try the examples' hosts and Slurm
    printed = run(sys.executable, "-c", PROGRAM, "edited.py", json.dumps(calls), cwd=tmp_path).json()
    assert "--extra-laps LAPS Go round again. [default: 1; x>=1]" in " ".join(printed["help"].split())
    assert "Invalid value for '--extra-laps'" in printed["too few"]
    assert all("--extra-laps=7" in printed[name].split() for name in ("one-machine", "sweep"))
    assert all('"extra_laps":7' in printed[name] for name in ("ssh", "slurm"))
    assert "reads 7 laps" in printed["command"] and "reads 5 laps" in printed["function"]


def other_values(name):
    if name == "keep_epochs":
        return [[30, 60], "30, 60", 30]
    field = Options.model_fields[name]
    kind = next(each for each in get_args(field.annotation) or [field.annotation])
    if isinstance(kind, str) or get_args(kind):
        return get_args(kind) or get_args(field.annotation)
    return {bool: [True, False], int: [7], float: [0.0, 0.1, math.inf], str: ["-my 'é' =$name"]}[kind]


@pytest.mark.parametrize(("command", "names"), [("train", TRAIN_OPTIONS), ("doctor", DOCTOR_OPTIONS)])
def test_every_value_reaches_a_rank_as_it_was_given(command, names):
    parser = typer.main.get_command(app).commands[command]
    for name in set(names) - {"device"}:  # which the launcher chooses
        for value in other_values(name):
            sent = Job(
                command=command, data="-data\udcff", run="-run", schedule="demo", options=Options(**{name: value})
            )
            received = Job.model_validate(json.loads(sent.as_line()))
            given = parser.make_context(command, received.arguments()).params
            assert Options(**{key: given[key] for key in names}) == sent.options
            assert given["data"] == "-data\udcff"


def test_the_doctor_is_not_given_the_options_that_only_train_has(cli, store):
    words = (store, "--schedule=demo", "--out=run", "--seed=3", "--wandb=mine", "--workers=3", "--json")
    printed = cli("launch", "one-machine", "--procs=1", "--doctor", "--dry-run", *words).ok().out
    expected = ["--device=cpu", "--schedule=demo", "--seconds=45.0", "--json", "--workers=3", "--", str(store)]
    assert shlex.split(printed.splitlines()[-1]) == ["fastimagenet", "doctor", *expected]


def test_a_program_may_give_a_path_but_not_a_number_out_of_range():
    assert Options.checked({"continue_from": Path("run/checkpoint")}).continue_from == "run/checkpoint"
    with pytest.raises(UserError, match=r"checkpoint_minutes cannot be -1\. Make it 0 or more"):
        Options.checked({"checkpoint_minutes": -1})
