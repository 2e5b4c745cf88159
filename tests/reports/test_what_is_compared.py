"""Targets, measures and settings, for runs and tables of every kind."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_runs import TABLE, event_points, made_records, make_run
from made_sweeps import make_failed, make_seeds
from support import ROOT, metrics_of
from tagged import pack_tagged

import fastimagenet as fi
from fastimagenet.reports.formatting import shortened_apart
from fastimagenet.reports.report import read_results
from fastimagenet.reports.scalars import scalars_of
from fastimagenet.runs.metrics import MULTI_LABEL, MultiLabelRow, console_lines, format_tsv


def words(outcome):
    return " ".join(outcome.ok().out.split())


def test_there_is_a_default_target_only_where_the_data_may_be_imagenet(cli, tmp_path):
    other, imagenet = make_run(tmp_path / "other", on_imagenet=False), make_run(tmp_path / "imagenet")
    (table := tmp_path / "table.tsv").write_text(TABLE)
    (easy := tmp_path / "easy.tsv").write_text("epoch\thours\ttop1Accuracy\ttop5Accuracy\n0\t0.1\t88.0\t99.7\n")
    for runs in ([other], [other, table], [easy], [ROOT / "tests/format-1/run"]):
        assert "93% top-5" not in words(cli("report", *runs))
        assert {(each["target"], each["hours_to_target"]) for each in cli("report", *runs, "--json").json()} == {
            (None, None)
        }
    for runs in ([imagenet], [table], [imagenet, table], [other, "--target=top5=93"]):
        assert "93% top-5" in words(cli("report", *runs))
        assert cli("report", *runs, "--json").json()[0]["target"] == "top5=93"
    said = words(cli("report", other, "--cost-per-hour=100"))
    assert "other ended at 76.500% top-1 after 0.02528 hours (0:01:31), at a cost of 2.53; its best" in said
    assert "table 3 76.000 76.500 93.200 93.200 1.50000 3.00" in words(cli("report", other, table, "--cost-per-hour=2"))


def test_a_score_that_only_rounds_to_the_target_has_not_reached_it(cli, tmp_path):
    make_seeds(tmp_path, "a", [75.8996], network={"parameters": 1})
    (summary,) = cli("report", tmp_path, "--target=top5=90.9", "--json").json()
    assert "90.900" in (tmp_path / "a_seed-0/log.tsv").read_text()
    assert (summary["final_top1"], summary["hours_to_target"]) == (75.8996, None)


@pytest.mark.parametrize(
    ("written", "more", "done"),
    [(2, {"steps_per_epoch": [200, 20]}, 5 / 200), (5, None, 1.5), (11, None, 3.5), (2, None, None)],
)
def test_a_partly_trained_epoch_is_not_a_whole_one(cli, tmp_path, written, more, done):
    folder = make_run(tmp_path / "run", made_records()[:written], more=more)
    (run,) = read_results(folder)
    assert (run.epochs_at(run.records[-1]), run.phases[-1].epochs_done[1]) == (done, done or 0)
    said = words(cli("report", folder))
    assert said.count("(unfinished)") == 1 and f"{int(done or 0)} of 5, and {run.records[-1]['step']} steps of" in said


def test_a_sweeps_runs_are_in_the_order_of_their_numbers(cli, tmp_path):
    rates = ["1e-4", "0.003", "0.03", "0.1", "0.25", "2", "10"]
    for rate in rates:
        make_seeds(tmp_path, f"lr-{rate}", [70.0], {"lr": float(rate)})
    assert [each["name"] for each in cli("report", tmp_path, "--json").json()] == [
        f"lr-{rate}_seed-0" for rate in rates
    ]


def test_long_values_keep_what_differs(cli, tmp_path):
    for rate in ("0.03", "0.1"):
        path = f"/scratch/{'experiments/' * 6}demo_lr-{rate}_seed-0/{'checkpoints/' * 6}model.safetensors"
        make_seeds(tmp_path, f"from-{rate}", [70.0], {"teacher": path})
    shown = [word for word in words(cli("report", tmp_path)).split() if word.startswith("/scratch")]
    assert ["lr-0.03_" in shown[0], "lr-0.1_" in shown[1], max(map(len, shown)) <= 80] == [True] * 3


@given(
    st.lists(st.lists(st.sampled_from(["a" * 30, "b" * 9, "0.1", "0.03"]), max_size=6).map("/".join)),
    st.integers(1, 60),
)
def test_shortening_never_makes_two_texts_alike(texts, length):
    short = shortened_apart(texts, length)
    assert len(set(short)) == len(set(texts))
    assert all(after == before or len(before) > length for before, after in zip(texts, short, strict=True))


def test_runs_that_failed_at_their_start_and_tables_have_one_number_in_every_table(cli, tmp_path):
    out = make_seeds(tmp_path / "sweep", "plain", [70.0, 71.0])
    make_failed(out, "plain", seed=2)
    for seed in (0, 1):
        make_failed(out, "mixed", {"mixup": 0.2}, seed)
        (make_failed(out, "unknown", seed=seed) / f"unknown_seed-{seed}/planned.json").write_text("{")
    (make_failed(out, "plain", seed=3) / "plain_seed-3/planned.json").unlink()
    (table := tmp_path / "other.tsv").write_text(TABLE)
    found = {each["name"]: each["setting"] for each in cli("report", table, out, "--json").json()}
    assert {(name.partition("_")[0], each["number"], each["verdict"]) for name, each in found.items()} == {
        ("plain", 1, "best"),
        ("mixed", 2, "not started"),
        ("unknown", 3, "not started"),
        ("other", 4, "not ranked"),
    }
    printed = cli("report", table, out)
    rows = {line.split()[0]: " ".join(line.split()) for line in printed.ok().out.splitlines() if line}
    assert all(rows[name].endswith(f"#{each['number']}") for name, each in found.items())
    assert rows["1"].startswith("1 0 - 2 of 4 70.50") and rows["2"].startswith("2 0.2 - 0 of 2")
    assert rows["3"].startswith("3 - unknown 0 of 2") and rows["4"].startswith("4 - other 1 76.00")
    assert "not ranked against run folders" in printed.out and "different images" not in printed.out
    assert "mixed_seed-0 is starting, or failed before it began to train. See its console.log." in printed.err


def test_a_sweep_none_of_whose_runs_started(cli, tmp_path):
    out = make_failed(make_failed(tmp_path / "sweep", "a"), "b", {"mixup": 0.2})
    tables = ("--csv", tmp_path / "table.csv", "--latex", tmp_path / "table.tex")
    for runs in ([out], sorted(out.iterdir())):
        assert "2 0.2 0 of 1 - - - - not started" in words(cli("report", *runs, *tables))


def test_map_is_ranked_apart_from_top1(cli, tmp_path):
    out = make_seeds(tmp_path / "sweep", "single", [70.0, 71.0])
    make_seeds(out, "high", [80.0, 81.0], data="tags", measures=MULTI_LABEL)
    make_seeds(out, "low", [60.0, 61.0], {"mixup": 0.2}, data="tags", measures=MULTI_LABEL)
    runs = {each["name"]: each for each in cli("report", out, "--target=mAP=70", "--json").json()}
    single, high, low = (runs[f"{name}_seed-0"] for name in ("single", "high", "low"))
    assert [each["setting"]["difference"] for each in (single, high, low)] == [0, 0, -20]
    assert [each["hours_to_target"] for each in (single, high, low)] == [None, 0.5, None]
    assert (low["measure"], low["final_mean_ap"], low["final_f1"], low["final_top1"]) == ("mean_ap", 60, 75, None)
    assert (low["setting"]["verdict"], low["setting"]["final_mean_ap"]["mean"]) == ("worse", 60.5)
    assert "has no top-1 score to compare" in words(cli("report", out / "low_seed-0", "--target=top1=50"))
    cli("report", out / "low_seed-0", "--dawnbench", tmp_path / "entry").refused("needs top-1 and top-5")


ROWS = [MultiLabelRow(0, 0.5, 40.5, 20.25), MultiLabelRow(1, 1.0, 90.0, 85.0)]


@pytest.mark.parametrize(
    "text",
    [
        format_tsv(ROWS),
        "noise\n" + "\n".join(console_lines(ROWS)) + "\n",
        "Epoch;Hours;mAP;F1\n0;0,5;40,5;20,25\n1;1;90;85\n",
        "".join(json.dumps(row._asdict()) + "\n" for row in ROWS),
    ],
)
def test_multi_label_tables(tmp_path, text):
    (tmp_path / "theirs.log").write_text(text)
    (run,) = read_results(tmp_path / "theirs.log")
    assert (run.rows, run.measures, run.notes, run.best("top1")) == (ROWS, MULTI_LABEL, [], None)


def test_an_f1_beside_top1_is_the_users_own(cli, tmp_path):
    (tmp_path / "theirs.csv").write_text("epoch,top1,f1,mAP\n0,70,60,50\n")
    assert cli("report", tmp_path / "theirs.csv", "--json").json()[0]["measure"] == "top1"
    assert scalars_of({"kind": "epoch", "top1": 70.0, "f1": 60.0}) == {"val/top1": 70, "epoch/f1": 60}


@pytest.mark.lengthy
def test_a_multi_label_run(cli, recipe, tmp_path):
    run = tmp_path / "run"
    fi.train(pack_tagged(tmp_path / "tagged").root, recipe, run, device="cpu")
    said = words(cli("report", run, "--tensorboard", tmp_path / "events", "--csv", tmp_path / "table.csv"))
    last = metrics_of(run, "epoch")[-1]
    assert (
        said.startswith("epoch hours mAP F1") and f"ended at {last['mean_ap']:.3f}% mAP" in said and "top-" not in said
    )
    (row,) = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert (float(row["final_mean_ap_mean"]), float(row["final_f1_mean"])) == (last["mean_ap"], last["f1"])
    points = event_points(tmp_path / "events/run")
    assert {tag for tag in points if "val/" in tag} == {"val/mean_ap", "val/f1", "val/macro_f1", "val/loss"}
    assert points["val/mean_ap"][-1] == (last["images_seen"], pytest.approx(last["mean_ap"]))


@pytest.mark.lengthy
def test_a_continued_run_and_a_probe_beside_their_parent(cli, store, recipe, tmp_path):
    parent, longer, probe = (tmp_path / name for name in ("parent", "longer", "probe"))
    keys = {"arch": "tiny:resnet", "rect_val": False}
    fi.train(store, recipe, parent, overrides=keys, device="cpu")
    fi.train(store, recipe, longer, overrides=keys | {"phase.3.epochs": 2}, continue_from=parent, device="cpu")
    probed = fi.probe(store, parent, out=probe, cache=tmp_path / "cache", arch="tiny:resnet", device="cpu")
    assert cli("report", parent, longer, probe, "--csv", tmp_path / "table.csv").ok().err.count("\n") == 1
    rows = {row["name"]: row for row in csv.DictReader((tmp_path / "table.csv").read_text().splitlines())}
    assert {name: (row["epochs"], row["ranked_with"]) for name, row in rows.items()} == {
        "parent": ("4", "1"),
        "longer": ("5", "1"),
        "probe": ("1", "1"),
    }
    assert len({(int(row["parameters"]), int(row["multiply_adds"])) for row in rows.values()}) == 1
    assert int(rows["longer"]["images_seen"]) == int(rows["parent"]["images_seen"]) + 7 * 16
    assert float(rows["longer"]["hours_mean"]) > float(rows["parent"]["hours_mean"])
    assert float(rows["probe"]["final_top1_mean"]) == probed.linear_top1
