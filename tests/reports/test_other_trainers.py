"""The logs of timm, DeiT and FFCV, with the keys that their training scripts write."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from made_runs import TABLE, event_points, make_run

from fastimagenet.errors import UserError
from fastimagenet.reports.logs import Hints, Unit
from fastimagenet.reports.report import read_results

SCORES = [(0, 0.872, 3.34), (1, 75.91, 93.0), (2, 76.5, 93.25)]
UNTIMED = [(epoch, None, top1, top5) for epoch, top1, top5 in SCORES]
TIMED = [(epoch, (epoch + 1) / 4, top1, top5) for epoch, top1, top5 in SCORES]


def lines_of(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def timm(scores=SCORES):
    # Its means are of float32 values, and so lie a little off the true figure.
    rows = (f"{epoch},nan,4.6,{top1 - 3e-8},{top5 - 3e-8},1e-05\r\n" for epoch, top1, top5 in scores)
    return "epoch,train_loss,eval_loss,eval_top1,eval_top5,lr\r\n" + "".join(rows)


def deit(scores=SCORES):
    return lines_of(
        {"train_lr": 1e-6, "train_loss": float("nan"), "test_acc1": top1, "test_acc5": top5, "epoch": epoch}
        for epoch, top1, top5 in scores
    )


def ffcv(scores=SCORES):
    records = [
        {"timestamp": 1.6e9, "relative_time": 900.0 * (epoch + 1), "current_lr": 0.5, "val_time": 2.5, "epoch": epoch}
        | {"top_1": float(np.float32(top1 / 100)), "top_5": float(np.float32(top5 / 100)), "train_loss": None}
        for epoch, top1, top5 in scores
    ]
    return lines_of([*records, records[-1] | {"relative_time": records[-1]["relative_time"] + 3}])


LOGS = {"summary.csv": (timm(), UNTIMED), "log.txt": (deit(), UNTIMED), "log": (ffcv(), TIMED)}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "params.json").write_text('{"validation.lr_tta": 0}')

    def results(text, name="copy.log", **hints):
        (tmp_path / name).write_bytes(text.encode())
        return read_results(tmp_path / name, Hints(**hints))

    return results


@pytest.mark.parametrize("name", LOGS)
def test_a_log_by_any_name_or_by_its_folder(read, tmp_path, name):
    text, rows = LOGS[name]
    saved = ("\ufeff" + text.replace("\r", "").replace("\n", "\r\n"), text.rstrip(), f"resnet50, run 2\n\n{text}\n")
    for (result,) in (read(text, name), read_results(tmp_path), *map(read, saved), read(text, unit=Unit.FRACTION)):
        assert (result.rows, result.epochs, result.flip_averaged, result.notes) == (rows, 3, False, [])


@pytest.mark.parametrize("name", LOGS)
def test_a_log_that_is_cut_anywhere_gives_no_wrong_figure_in_silence(read, name):
    text, rows = LOGS[name]
    for end in range(text.index("\n") + 1, len(text)):
        (cut,) = read(text[:end])
        assert cut.rows == rows[: len(cut.rows)] or "may be cut short" in str(cut.notes), text[:end]
        assert len(cut.rows) >= min(text[:end].count("\n") - (name == "summary.csv"), 3)


def test_ffcv_is_labelled_as_its_parameters_say(read, tmp_path):
    (tmp_path / "params.json").write_text('{"model.arch": "resnet50", "validation.lr_tta": 1}')
    assert read(ffcv())[0].flip_averaged and not read(deit())[0].flip_averaged
    for content in ("{", "[" * 10_000, '{"validation.lr_tta": "0"}'):
        (tmp_path / "params.json").write_text(content)
        (result,) = read(ffcv())
        assert not result.flip_averaged and "may be flip-averaged" in result.notes[0]


def test_other_records_and_keys_are_ignored(read):
    others = lines_of([{"arch": "deit_tiny"}, {"train_acc1": 99.0, "epoch": 0}, {"test_acc1": None, "epoch": 3}])
    (result,) = read(others + deit().replace('"epoch"', '"test_acc1_ema": 80.0, "top1": 90.0, "epoch"') + others)
    assert (result.rows, result.notes) == (UNTIMED, [])


@pytest.mark.parametrize("write", [timm, deit])
def test_a_resume_and_a_second_run_without_a_clock(read, write):
    (resumed,) = read(write() + write([(1, 70.0, 90.0)]))
    assert resumed.rows == [UNTIMED[0], (1, None, 70, 90)] and "as after a resume" in resumed.notes[0]
    with pytest.raises(UserError, match=r"the epochs start again\. Give each run a file"):
        read(write() + write([(0, 2.0, 8.0), (1, 70.0, 90.0)]))
    assert read(write(SCORES[1:]))[0].epochs == 3  # its folder begins at a resume, and still counts from 0


def test_the_layout_decides_the_unit(read):
    (result,) = read(deit([(0, 0.1, 0.5)]), unit=Unit.FRACTION)
    assert result.best("top5") == 0.5 and "read as percent" in result.notes[0]
    assert read(ffcv([(0, 0.1, 0.5)]), unit=Unit.PERCENT)[0].best("top5") == 0.5


def test_hours_are_optional_in_any_layout(read):
    assert read("Top1 by epoch\nepoch top1 top5\n0 40 70\n")[0].rows == [(0, None, 40, 70)]
    assert read("epoch,eval_top1,hours\n0,90,1.5\n")[0].rows == [(0, 1.5, 90, None)]
    assert read(lines_of([{"epoch": 0, "hours": 2, "top1": 40}]))[0].rows == [(0, 2, 40, None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (deit().replace("75.91", "NaN"), "line 2: expected a number for top1"),
        (deit().replace("75.91", "[75.91]"), "line 2: expected a number for top1"),
        (deit().replace('"test_acc1": 75.91', '"test_acc!": 75.91'), "line 2: this has other columns"),
        (deit().replace("test_acc1", "test_acc!", 1), "line 2: this has other columns"),
        (deit().replace("}\n", "}", 1), "line 1: this is not a whole JSON object"),
        ("\0" * 20 + deit()[20:], "line 1: this is not a whole JSON object"),
        (deit() + ffcv(), "line 4: this has other columns"),
        (timm() + TABLE, "line 5: this has other columns"),
        (ffcv([(0, 0.5, 760.0)]), "line 1: the accuracies in FFCV's log must be fractions"),
        (lines_of([{"relative_time": 9.0, "top_1": 0.99, "top_5": 1.0}]), "line 1: expected a number for epoch"),
        (ffcv().replace("1800.0", "18.0"), "line 2: the hours fall"),
        ("Epoch: 3, top1: 45%, top5: 70%\n", "has no table"),
    ],
    ids=lambda value: value[:40] if value.startswith(("line", "has")) else "",
)
def test_damage_is_named(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_our_own_table_must_have_hours(cli, tmp_path):
    table = make_run(tmp_path / "run") / "log.tsv"
    table.write_text(table.read_text().replace("hours", "hnurs"))
    cli("report", table.parent).refused("line 1", "no hours")


def test_every_view_of_a_log_without_hours(cli, tmp_path):
    (path := tmp_path / "log.txt").write_text(deit())
    (tmp_path / "timed.tsv").write_text(TABLE)
    (summary,) = cli("report", path, "--json", "--cost-per-hour", 3).json()
    expected = {"epochs": 3, "epochs_to_target": 2, "hours_to_target": None, "cost_to_target": None, "hours": None}
    assert summary.items() >= expected.items()
    assert cli("report", path).ok().out.endswith("log reached 93% top-5 in epoch 1. Its log has no hours.\n")
    header, first, second = cli("report", path, tmp_path / "timed.tsv").ok().out.splitlines()
    assert header.endswith("epochs to 93% top-5")
    assert (first.split()[-2:], second.split()[-2:]) == (["-", "2"], ["1.00000", "2"])
    views = ("--html", tmp_path / "page.html", "--plot", tmp_path / "plot.svg", "--tensorboard", tmp_path / "events")
    for others in ([], [tmp_path / "timed.tsv"]):
        cli("report", path, *others, *views).ok()
        plot = " ".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
        for text in (plot, (tmp_path / "page.html").read_text()):
            assert "Top-5 accuracy against epochs" in text and ("accuracy against hours" in text) == bool(others)
    assert event_points(tmp_path / "events/log")["val/top1"][-1] == (3 * 1_281_167, 76.5)
    cli("report", path, "--dawnbench", tmp_path / "entry").refused("needs the hours")


@pytest.mark.parametrize("as_json", [False, True])
def test_a_training_accuracy_is_never_taken_for_the_result(tmp_path, as_json):
    def read(*records):
        table = "".join(",".join(map(str, row)) + "\n" for row in (records[0], *(each.values() for each in records)))
        (tmp_path / "log").write_text(lines_of(records) if as_json else table)
        return read_results(tmp_path / "log")[0].rows

    trained = {"epoch": 0, "top1": 80.5, "top5": 95.5}
    assert read(trained | {"val_top1": 40.5, "val_top5": 60.5}) == [(0, None, 40.5, 60.5)]
    assert read(trained | {"train_top1": 99.5}) == [(0, None, 80.5, 95.5)]
    for other in ({"mode": "train"}, {"dev_top1": 40.5}):
        with pytest.raises(UserError, match="may be training accuracies"):
            read(trained | other)
