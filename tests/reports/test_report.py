import json
import sys

import pytest
from made_runs import TABLE, made_records, make_run, with_added_metrics
from support import ROOT, run

import fastimagenet as fi


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/log.tsv").write_text(TABLE)
    return tmp_path / "first"


def test_the_table_and_the_time_to_a_target(cli, folder):
    (summary,) = cli("report", folder, "--json").json()
    expected = {"name": "first", "epochs": 3, "best_top1": 76.5, "best_top5": 93.2, "hours_to_target": 1.0}
    assert summary.items() >= (expected | {"cost_to_target": None, "phases": None, "flip_averaged": False}).items()
    lines = cli("report", folder).ok().out.splitlines()
    assert lines[2].split() == ["1", "1.00000", "76.500", "93.000"]
    assert lines[-1] == "first reached 93% top-5 in epoch 1, after 1.00000 hours (1:00:00)."
    assert "has not reached 77% top-1" in cli("report", folder, "--target", "top1=77").ok().out
    assert cli("report", folder, "--target", "top1=77", "--json").json()[0]["hours_to_target"] is None


def test_real_dawnbench_files(cli, shared):
    expected = {
        "fastai_resnet50_p3_8_machine_pytorch.tsv": (36, 75.944, 93.186, 18.9),
        "imagenet18-8-machines.log": (36, 75.944, 93.186, 18.9),
        "alibabacloud_resnet50_gn6e_1_machine_tensorflow.tsv": (21, 75.58, 93.05, 21.6),
        "google_resnet50_tpu_tensorflow17.tsv": (95, 76.28, 93.15, 746.6),
    }
    paths = [shared / "results" / name for name in (*expected, "dawn_resnet152_b_8k80_ec2_mxnet.tsv")]
    outcome = cli("report", *paths, "--json")
    *summaries, swapped_columns = outcome.json()
    for summary, figures in zip(summaries, expected.values(), strict=True):
        found = summary["epochs"], summary["best_top1"], summary["best_top5"], 60 * summary["hours_to_target"]
        assert found == pytest.approx(figures, abs=0.06)
    assert swapped_columns["epochs"] == 110 and 92 < swapped_columns["best_top5"] < 94
    assert outcome.err == ""
    assert len(cli("report", *paths).ok().out.splitlines()) == 6
    cli("report", shared / "results/imagenet18-8-machines-lr.tsv").refused("no table")


def test_speed_and_time_by_phase(cli, tmp_path):
    (summary,) = cli("report", make_run(tmp_path / "run"), "--json").json()
    assert (summary["epochs"], summary["epochs_to_target"], summary["finished"]) == (5, 4, True)
    assert summary["images_per_second"] == pytest.approx(10_000 / 70)
    seconds = {"start": 7, "data": 14, "compute": 56, "validate": 9, "save": 5, "other": 0}
    assert summary["seconds"] == pytest.approx(seconds)
    ramp, last = summary["phases"]
    assert (ramp["first_size"], ramp["last_size"], ramp["images_per_second"]) == (128, 192, 200)
    assert last["seconds"] == {"data": 8, "compute": 32, "validate": 6, "save": 2}
    words = " ".join(cli("report", tmp_path / "run").ok().out.split())
    assert "1 0-2 128-192 100 200 0:00:36 16.7% 66.7% 8.3% 8.3%" in words


def test_older_records_get_their_phases_from_the_recipe(cli):
    (summary,) = cli("report", ROOT / "tests/format-1/run", "--json").json()
    phases = [(each["first_epoch"], each["last_epoch"], each["first_size"]) for each in summary["phases"]]
    assert phases == [(0, 1, 12), (2, 2, 16)]
    assert sum(summary["seconds"].values()) == pytest.approx(3600 * summary["hours"], rel=0.01)


@pytest.mark.parametrize("written", range(len(made_records())))
def test_a_run_at_every_point_of_its_way(cli, tmp_path, written):
    records = made_records()
    folder = make_run(tmp_path / "run", records[:written])
    with (folder / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(records[written])[:50])
    epochs = sum(record["kind"] == "epoch" for record in records[:written])
    (summary,) = cli("report", folder, "--json").json()
    assert (summary["epochs"], summary["finished"], summary["notes"]) == (epochs, False, [])
    trained = sum(record["seconds"]["compute"] for record in records[:written] if record["kind"] == "steps")
    assert sum(phase["seconds"]["compute"] for phase in summary["phases"]) == trained
    assert f"{epochs} of 5" in cli("report", folder).ok().out


def test_a_run_that_is_still_compiling(cli, tmp_path):
    (tmp_path / ".lock").touch()
    assert "has no validated epoch yet" in cli("report", tmp_path).ok().out


def test_damaged_side_files_cost_only_what_they_hold(cli, tmp_path):
    folder = make_run(tmp_path / "run")
    (folder / "run.json").write_text('{"format": 1, "rec')
    (folder / "metrics.jsonl").write_text('[]\n{"kind": "epoch"}\n' + (folder / "metrics.jsonl").read_text())
    outcome = cli("report", folder, "--json")
    assert (outcome.json()[0]["best_top5"], len(outcome.json()[0]["phases"])) == (93.5, 2)
    assert "run.json is cut off" in outcome.err and "metrics.jsonl, line 1, 2" in outcome.err
    (folder / "run.json").write_text('{"format": 99}')
    cli("report", folder).refused("too new")


def test_flip_averaging_is_labelled(cli, folder, tmp_path):
    flipped = make_run(tmp_path / "run", flip_averaged=True)
    assert [each["flip_averaged"] for each in cli("report", flipped, folder, "--json").json()] == [True, False]
    assert "top-5 (flip-averaged)" in cli("report", flipped).ok().out.splitlines()[0]
    assert cli("report", flipped, folder).ok().out.splitlines()[1].startswith("run (flip-averaged)")


def test_cost(cli, folder):
    def costs(*prices):
        options = [f"--cost-per-hour={price}" for price in prices]
        return [each["cost_to_target"] for each in cli("report", folder, folder, "--json", *options).json()]

    assert (costs(24.48), costs(3, 0)) == ([24.48, 24.48], [3, 0])
    assert "at a cost of 24.48" in cli("report", folder, "--cost-per-hour", 24.48).ok().out
    cli("report", folder, "--cost-per-hour=1", "--cost-per-hour=2").refused("2 prices")
    cli("report", folder, "--cost-per-hour=nan").refused("0 or more")


def test_equal_names_are_told_apart(cli, tmp_path):
    first, second = make_run(tmp_path / "a/run"), make_run(tmp_path / "b/run")
    for name in ("out.tsv", "out.log"):
        (tmp_path / name).write_text(TABLE)
    summaries = cli("report", first, second / "log.tsv", first, *sorted(tmp_path.glob("out.*")), "--json").json()
    assert [each["name"] for each in summaries] == ["a/run", "b/run", "a/run (2)", "out.log", "out.tsv"]


def test_runs_on_s3(cli, bucket, tmp_path):
    for prefix, records in (("done", None), ("going", made_records()[:5])):
        for path in make_run(tmp_path / prefix, records).iterdir():
            bucket.put_object(Key=f"{prefix}/run/{path.name}", Body=path.read_bytes())
    bucket.put_object(Key="tables/bad.tsv", Body=TABLE + "3\t2\n")
    summaries = cli("report", "s3://mine/done/run", "s3://mine/going/run/", "--json").json()
    found = [(each["name"], each["finished"], len(each["phases"])) for each in summaries]
    assert found == [("done/run", True, 2), ("going/run", False, 1)]
    cli("report", "s3://mine/tables/bad.tsv").refused("s3://mine/tables/bad.tsv, line 5")
    cli("report", "s3://mine/done/").refused("name each run, as in s3://mine/done/run.")


def test_a_console_log_that_was_cut_off(cli, tmp_path):
    (tmp_path / "out.log").write_text("noise\n" + "".join(f"~~{line}\n" for line in TABLE.splitlines())[:-4])
    assert cli("report", tmp_path / "out.log", "--json").json()[0]["epochs"] == 2


def test_bad_input(cli, folder, tmp_path):
    cli("report", tmp_path).refused("is no run folder")
    cli("report", folder, "--target", "93").refused("top5=93")
    for text, phrase in [
        (TABLE + "3\t2.0\n", "line 5"),
        ("epoch\thours\ttop1\ttop5\n0\t0.1\t4.2\t\n", "expected a number for top5"),
        (TABLE + "3\t2\t760\t93\n", "0 to 100"),
        ("hello", "no table"),
    ]:
        (folder / "log.tsv").write_text(text)
        cli("report", folder).refused(phrase)


def test_a_name_cannot_command_the_terminal(cli, tmp_path):
    (tmp_path / "[red]\x1b[2J.tsv").write_text(TABLE)
    assert "[red]\\x1b[2J reached" in cli("report", tmp_path / "[red]\x1b[2J.tsv").ok().out


@pytest.mark.parametrize("arguments", [["--help"], ["schedule", "list"], ["report", ROOT / "tests/format-1/run"]])
def test_light_commands_do_without_torch(arguments):
    imports = run(sys.executable, "-X", "importtime", "-m", "fastimagenet", *arguments).ok().err
    assert "fastimagenet.cli.app" in imports
    for heavy in ("torch", "numba", "vl_convert", "jinja2", "tensorboardX"):
        assert f" {heavy}" not in imports


def test_validation_loss_and_mean_per_class(cli, tmp_path):
    folder = make_run(tmp_path / "run", with_added_metrics(made_records()))
    (summary,) = cli("report", folder, "--json").json()
    assert (summary["best_val_loss"], summary["best_mean_per_class"], summary["notes"]) == (1.0, 38.25, [])
    header, first = (" ".join(line.split()) for line in cli("report", folder).ok().out.splitlines()[:2])
    assert header.endswith("top-5 mean per-class val loss") and first.endswith("70.000 20.000 4.0000")


def test_a_run_that_stopped_early_is_finished(cli, store, recipe, tmp_path):
    class Stop(fi.Callback):
        def on_validation(self, run, score):
            run.stop()

    fi.train(store, recipe, tmp_path, callbacks=[Stop()], device="cpu")
    (summary,) = cli("report", tmp_path, "--json").json()
    assert (summary["finished"], summary["epochs"]) == (True, 1)
    assert "unfinished" not in cli("report", tmp_path).ok().out
