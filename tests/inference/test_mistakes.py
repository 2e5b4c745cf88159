"""Accuracy by class, loss and calibration error, and the files that `evaluate` writes."""

import csv
import os
import pickle
import sys
import unicodedata
from collections import Counter
from pathlib import Path

import null_gpu
import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from coloured import BLUE, GREEN, RED, colour_weights, coloured_store
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from support import run

import fastimagenet as fi
from fastimagenet.data.store.reader import Store
from fastimagenet.errors import one_line
from fastimagenet.inference.answers import NO_ANSWER, Answers
from fastimagenet.reports.mistakes import class_table, write_class_csv

PETS = {"cat/1.png": RED, "cat/2.png": GREEN, "cat/3.png": BLUE, "dog/1.png": GREEN, "dog/2.png": (0, 250, 0)}


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    return "evaluate", coloured_store(folder, PETS), *colour_weights(folder, ["cat", "dog", "fox"])


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    state = tiny.resnet(10).state_dict()
    state["7.weight"] *= 40  # so that confidences fall into many bins
    torch.save(state, path := tmp_path_factory.mktemp("weights") / "w.pth")
    return path


def reference_error(probabilities, labels):
    metrics = pytest.importorskip("torchmetrics.functional.classification")
    return 100 * metrics.multiclass_calibration_error(probabilities, labels, probabilities.shape[1], n_bins=15).item()


@pytest.mark.parametrize("flip_average", [False, True])
def test_the_figures_are_those_of_the_networks_logits(store, weights, flip_average):
    network, seen = tiny.resnet(10), []
    network.register_forward_hook(lambda _, __, output: seen.append(output))
    score = fi.evaluate(store, weights, arch=network, size=32, flip_average=flip_average, device="cpu")
    logits = torch.stack(seen[-1 - flip_average :]).mean(0)
    labels = torch.tensor(Store(store).labels("val").astype(int))
    assert score.loss == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-5)
    assert score.calibration_error == pytest.approx(reference_error(logits.softmax(1), labels), abs=1e-4)
    assert score.answers.choices.tolist() == logits.topk(5).indices.tolist()
    assert {score.answers.classes[row.label]: row.top1 for row in score.answers.by_class()} == score.per_class
    assert isinstance(score, fi.Score) and len(score) == 7
    assert pickle.loads(pickle.dumps(score)).calibration_error == score.calibration_error


@given(st.integers(0, 2**32), st.integers(1, 200), st.integers(2, 8))
def test_any_answers_add_up(seed, images, classes):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (images, classes))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    probabilities, broken = torch.tensor(logits).softmax(1), (rng.random(images) < 0.1) & (np.arange(images) > 0)
    choices = np.where(broken[:, None], NO_ANSWER, np.argsort(-logits)[:, :5])
    confidence = probabilities.amax(1).numpy() * ~broken
    answers = Answers(Path(), "full", list("abcdefgh"[:classes]), np.arange(images), labels, choices, confidence)
    expected = reference_error(probabilities[~broken], torch.tensor(labels[~broken]))
    assert answers.calibration_error() == pytest.approx(expected, abs=1e-3)
    wrong = [row for row in range(images) if choices[row, 0] != labels[row]]
    assert answers.mistakes().tolist() == sorted(wrong, key=lambda row: -confidence[row])
    pairs = Counter((labels[row], choices[row, 0]) for row in wrong if not broken[row])
    assert {(label, answer): count for label, answer, count in answers.confusions()} == pairs
    for row in answers.by_class():
        assert row.top1 == pytest.approx(100 * np.mean(choices[labels == row.label, 0] == row.label))
        assert row.times == max((count for (label, _), count in pairs.items() if label == row.label), default=0)


@pytest.mark.lengthy
def test_all_is_equal_on_any_number_of_ranks(store, weights, tmp_path):
    (tmp_path / "labels.json").write_text(
        str({entry.name: [entry.class_name] for entry in Store(store).catalog("val", range(30))}).replace("'", '"')
    )
    files = [tmp_path / "classes.csv", tmp_path / "page.html"]

    def results(ranks, batch):
        options = ("--arch=tiny:resnet", "--size=32", "--rect", "--device=cpu", "--batch", batch, "--flip-average")
        more = ("--per-class", "--json", "--labels", tmp_path / "labels.json", "--csv", files[0], "--html", files[1])
        printed = on_ranks(ranks, "evaluate", store, "--weights", weights, *options, *more).json()
        assert printed["multi_label"] == {key: printed[key] for key in ("images", "top1", "top5")}
        return printed, [file.read_bytes() for file in files]

    assert results(1, 7) == results(2, 7) == results(3, 7)
    assert results(1, 30) == results(2, 30)  # the second rank has no batch


def test_the_table_the_json_and_the_csv(cli, pets, tmp_path):
    table = cli(*pets, "--per-class", "--csv", tmp_path / "new/classes.csv").ok().out.splitlines()
    assert table[:6] == [
        "class  images  top-1  top-5  most often taken for",
        "cat         3   33.3  100.0  dog (1)",
        "dog         2  100.0  100.0",
        "",
        "2 classes: 66.667% mean top-1",
        "5 images: 60.000% top-1, 100.000% top-5",
    ]
    assert (tmp_path / "new/classes.csv").read_text().splitlines() == [
        "class,title,images,top1,top5,mistaken_for,times",
        f"cat,,3,{100 / 3},100.0,dog,1",
        "dog,,2,100.0,100.0,,0",
    ]
    found = cli(*pets, "--per-class", "--json").json()
    assert (found["per_class"], found["mean_per_class"]) == ({"cat": 100 / 3, "dog": 100}, pytest.approx(200 / 3))
    assert found["classes"] == [
        {"class": "cat", "title": None, "images": 3, "top1": 100 / 3, "top5": 100, "mistaken_for": "dog", "times": 1},
        {"class": "dog", "title": None, "images": 2, "top1": 100, "top5": 100, "mistaken_for": None, "times": 0},
    ]
    assert found["confusions"] == [{"class": "cat", "mistaken_for": other, "times": 1} for other in ("dog", "fox")]
    assert table[6:] == [f"Loss {found['loss']:.4f}, calibration error {found['calibration_error']:.3f}%"]
    assert list(cli(*pets, "--calibration", "--json").json()) == ["images", "top1", "top5", "loss", "calibration_error"]
    assert "dog (1)" in cli(*pets, "--per-class", "--own-classes").ok().out


def test_outputs_that_are_not_finite_have_no_loss(cli, pets, tmp_path):
    options = colour_weights(tmp_path, ["cat", "dog", "fox"])
    torch.save({"2.weight": torch.eye(3), "2.bias": torch.full((3,), torch.nan)}, tmp_path / "weights.pth")
    found = cli(*pets[:2], *options, "--per-class", "--json", "--html", tmp_path / "page.html").json()
    assert (found["loss"], found["calibration_error"], found["not_finite"]) == (None, None, 5)
    assert "Loss" not in cli(*pets[:2], *options, "--per-class").ok().out


def test_names_stay_text(cli, tmp_path):
    names = ["=1+1", "+a", "-b", "@c", " =d", 'e,"f"', "g\x1b[2J\r\nh\t", os.fsdecode(b"i\xff"), "é"]
    store = coloured_store(tmp_path, {f"{name}/a.png": RED for name in "abcdefghi"})
    answers = Answers(store, "full", names, np.arange(9), np.arange(9), np.zeros((9, 1), int), np.ones(9))

    write_class_csv(answers, tmp_path / "classes.csv")
    rows = list(csv.DictReader((tmp_path / "classes.csv").read_text("utf-8").splitlines()))
    spelt = ["g\\x1b[2J\\r\\nh\\t", "i\\udcff", "é"]
    assert [row["class"] for row in rows] == ["'+a", "'-b", "'@c", "' =d", 'e,"f"', *spelt, "'=1+1"]
    assert {row["mistaken_for"] for row in rows} == {"'=1+1", ""}
    assert [row[0] for row in class_table(answers)[1]][5:8] == spelt


def test_ordinary_names_and_titles_are_whole(tmp_path):
    names = ["10.15\u202fAM", "猫\u3000犬", "می\u200cروم", "n01440764", "n07742313", "n07742314"]
    titles = ["Apple, Granny Smith", "x" * 40, "", "tench, Tinca tinca", "pear, Bosc", "pear, Anjou"]
    answers = Answers(Path(), "full", names, np.arange(6), np.arange(6), np.arange(6)[:, None], np.ones(6))
    vars(answers)["titles"] = dict(zip(names, titles, strict=True))
    write_class_csv(answers, tmp_path / "classes.csv")
    rows = csv.DictReader((tmp_path / "classes.csv").read_text("utf-8").splitlines())
    assert {row["class"]: row["title"] for row in rows} == answers.titles
    titles[3] = "tench"  # only WordNet's synonyms are left out
    expected = [" ".join(each).strip() for each in zip(names, titles, strict=True)]
    assert [row[0] for row in class_table(answers)[1]] == expected


def test_only_characters_that_control_or_reorder_text_are_spelt_out():
    reordering = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
    for character in map(chr, range(0x20000)):
        category = unicodedata.category(character)
        if category in ("Cc", "Cs", "Zl", "Zp") or unicodedata.bidirectional(character) in reordering:
            assert one_line(character) == ascii(character)[1:-1]
        elif character.isprintable() or category in ("Zs", "Co") or character in "\xad\u200b\u200c\u200d\u200e\u2060":
            assert one_line(character) == character


@pytest.mark.parametrize("option", ["--csv", "--html"])
def test_only_a_file_of_the_same_kind_is_replaced(cli, pets, tmp_path, option):
    def refused(path, *phrases):
        cli(*pets[:2], "--weights", "nowhere", option, path).refused(*phrases)

    for content in ("<!doctype html><p>Mine", "class,count\n"):
        (tmp_path / "mine").write_text(content)
        refused(tmp_path / "mine", "did not write it")
        assert (tmp_path / "mine").read_text() == content
    for path in (tmp_path, f"{tmp_path}/new/", "", os.devnull):
        refused(path, "needs a file")
    refused(tmp_path / "mine/inside", "no folder")
    refused("s3://bucket/file", "on this machine")
    cli(*pets, "--csv", tmp_path / "both", "--html", tmp_path / "both").refused("a file of its own")
    (tmp_path / "link").symlink_to(tmp_path / "result")
    cli(*pets, option, tmp_path / "link", "--own-classes").ok()
    first = (tmp_path / "result").read_bytes()
    cli(*pets, option, tmp_path / "link").ok()
    assert (tmp_path / "result").read_bytes() != first
    cli(*pets, {"--csv": "--html", "--html": "--csv"}[option], tmp_path / "result").refused("did not write it")


WAITS = """
import sys, null_gpu, torch
from fastimagenet.cli.app import main
from fastimagenet.inference.evaluate import Recorder
with null_gpu.small_values():
    logits, recorder = torch.zeros(4, 10, device="cuda"), Recorder(None, None)
    with null_gpu.counting() as counts:
        recorder.add(logits)
    assert counts.launches and not (counts.waits or counts.pageable_copies), counts
    main(sys.argv[1:])
"""


@pytest.mark.lengthy
@pytest.mark.skipif(bool(null_gpu.unavailable()), reason=str(null_gpu.unavailable()))
def test_on_the_null_gpu_recording_never_waits(store, weights, tmp_path):
    options = ("--arch=tiny:resnet", "--size=32", "--device=cuda", "--precision=fp16", "--flip-average", "--batch=16")
    more = ("--own-classes", "--per-class", "--json", "--html", tmp_path / "page.html")
    environment = null_gpu.environment(small_values=True)
    found = run(sys.executable, "-c", WAITS, "evaluate", store, "--weights", weights, *options, *more, env=environment)
    assert len(found.json()["per_class"]) == 10 and (tmp_path / "page.html").exists()
