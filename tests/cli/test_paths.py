"""Every command reads a path in one way."""

import inspect
import shutil
from pathlib import Path

import pytest
from support import ROOT

from fastimagenet.cli.app import app
from fastimagenet.cli.arguments import local_path

RECIPE = 'arch = "tiny:resnet"\nranks = 1\nprecision = "fp32"\n[[phase]]\nepochs = 1\nsize = 16\nbatch = 50\nlr = 0.1\n'
WEIGHTS = "--weights=~/run --arch=tiny:resnet --device=cpu"
# Each command, and what it leaves in the home folder.
COMMANDS = {
    "prep resize-imagenet ~/pictures ~/data --for=~/tiny.toml --classes=~/classes.txt": ["data/store.json"],
    "prep info ~/data": [],
    "prep verify ~/data": [],
    "prep preview ~/data --schedule=~/tiny.toml --out=~/sheet.png": ["sheet.png"],
    "schedule show ~/tiny.toml --plot=~/schedule.png": ["schedule.png"],
    "train ~/data --schedule=~/tiny.toml --out=~/run --device=cpu": ["run/run.json"],
    "train ~/data --schedule=~/tiny.toml --out=~/tuned --device=cpu --set=pretrained=~/run": ["tuned/run.json"],
    f"evaluate ~/data {WEIGHTS} --csv=~/classes.csv --html=~/mistakes.html": ["classes.csv", "mistakes.html"],
    f"predict ~/data {WEIGHTS} --logits=~/logits.npz --classes=~/classes.txt": ["logits.npz"],
    "export ~/run --arch=tiny:resnet --out=~/export": ["export/model.pth"],
    "report ~/run --html=~/x.html --plot=~/x.svg --tensorboard=~/events": ["x.html", "x.svg", "events"],
    "launch cluster ~/one-machine.toml ~/data --schedule=~/tiny.toml --out=~/run --dry-run": [],
    "sweep ~/data --schedule=~/tiny.toml --out=~/sweep --device=cpu --dry-run": [],
}


def test_a_tilde_is_the_home_folder(cli, shapes, tmp_path, monkeypatch):
    home, here = tmp_path / "home", tmp_path / "here"
    shutil.copytree(shapes, home / "pictures")
    (home / "tiny.toml").write_text(RECIPE)
    (home / "one-machine.toml").write_text('kind = "one-machine"\nprocs = 1\n')
    (home / "classes.txt").write_text("".join(f"{path.name}\n" for path in sorted(shapes.glob("train/*"))))
    here.mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setenv("HOME", str(home))
    for command, written in COMMANDS.items():
        cli(*command.split()).ok()
        assert [name for name in written if not (home / name).exists()] == list(here.iterdir()) == [], command


def test_a_tilde_that_names_no_user_is_part_of_a_name(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("report", shutil.copytree(ROOT / "tests/format-1/run", "~old-run"), "--html=~draft.html").ok()
    assert Path("~draft.html").exists()


def test_an_address_is_not_taken_for_a_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("report", ROOT / "tests/format-1/run", "--html=s3://bucket/x.html").refused("not on this machine")
    assert list(tmp_path.iterdir()) == []


def commands_of(group):
    yield from (each.callback for each in group.registered_commands)
    for each in group.registered_groups:
        yield from commands_of(each.typer_instance)


@pytest.mark.parametrize("command", [*commands_of(app)], ids=lambda command: command.__name__)
def test_every_path_argument_has_the_one_parser(command):
    hints = {name: each.annotation for name, each in inspect.signature(command).parameters.items()}
    paths = {name: hint for name, hint in hints.items() if "pathlib" in repr(getattr(hint, "__origin__", None))}
    assert [name for name, hint in paths.items() if hint.__metadata__[0].parser is not local_path] == []
