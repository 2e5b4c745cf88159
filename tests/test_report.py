import sys

import pytest
from support import run

TABLE = "epoch\thours\ttop1Accuracy\ttop5Accuracy\n0\t0.5\t40\t70\n1\t1.0\t76.5\t93.0\n2\t1.5\t76.0\t93.2\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/log.tsv").write_text(TABLE)
    return tmp_path / "first"


def test_the_table_and_the_time_to_a_target(cli, folder):
    assert cli("report", folder, "--json").json() == [
        {"name": "first", "epochs": 3, "best_top1": 76.5, "best_top5": 93.2, "hours_to_target": 1.0}
    ]
    lines = cli("report", folder).ok().out.splitlines()
    assert lines[2].split() == ["1", "1.00000", "76.500", "93.000"]
    assert lines[-1] == "first reached 93% top-5 in epoch 1, after 1.00000 hours (1:00:00)."
    assert "has not reached 77% top-1" in cli("report", folder, "--target", "top1=77").ok().out
    assert cli("report", folder, "--target", "top1=77", "--json").json()[0]["hours_to_target"] is None


def test_real_dawnbench_files(cli, shared):
    names = (
        "fastai_resnet50_p3_8_machine_pytorch.tsv",
        "imagenet18-8-machines.log",
        "dawn_resnet152_b_8k80_ec2_mxnet.tsv",
    )
    paths = [shared / "results" / name for name in names]
    entry, log, swapped_columns = cli("report", *paths, "--json").json()
    assert round(60 * log["hours_to_target"], 1) == 18.9
    assert entry["hours_to_target"] == log["hours_to_target"]
    assert 90 < swapped_columns["best_top5"] < 100
    assert len(cli("report", *paths).ok().out.splitlines()) == 4


def test_a_console_log_that_was_cut_off(cli, tmp_path):
    (tmp_path / "out.log").write_text("noise\n" + "".join(f"~~{line}\n" for line in TABLE.splitlines())[:-4])
    assert cli("report", tmp_path / "out.log", "--json").json()[0]["epochs"] == 2


def test_bad_input(cli, folder, tmp_path):
    cli("report", tmp_path).refused("log.tsv does not exist")
    cli("report", folder, "--target", "93").refused("top5=93")
    for text, phrase in [
        (TABLE + "3\t2.0\n", "line 5"),
        (TABLE + "3\t2\t760\t93\n", "0 to 100"),
        ("hello", "no table"),
    ]:
        (folder / "log.tsv").write_text(text)
        cli("report", folder).refused(phrase)


def test_a_name_cannot_command_the_terminal(cli, tmp_path):
    (tmp_path / "[red]\x1b[2J.tsv").write_text(TABLE)
    assert "[red]\\x1b[2J reached" in cli("report", tmp_path / "[red]\x1b[2J.tsv").ok().out


@pytest.mark.parametrize("arguments", [["--help"], ["schedule", "list"], ["report", "--help"]])
def test_light_commands_do_without_torch(arguments):
    imports = run(sys.executable, "-X", "importtime", "-m", "fastimagenet", *arguments).ok().err
    assert "fastimagenet.cli.app" in imports
    assert " torch" not in imports and " numba" not in imports
