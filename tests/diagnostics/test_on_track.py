"""A run knows whether its store is ImageNet, and then says whether it is on track."""

import json

import pytest

import fastimagenet as fi
from fastimagenet.data.sources import imagenet
from fastimagenet.data.store.format import Manifest, Reading, SplitInfo
from fastimagenet.data.store.reader import Store
from fastimagenet.reports import published
from fastimagenet.reports.published import PublishedCurve
from fastimagenet.training.provenance import is_imagenet

NUMBERS = [str(number) for number in range(1000)]


def store_without_pictures(classes=NUMBERS, train=1_281_167, val=50_000, **reading):
    splits = {
        name: SplitInfo(images=images, fingerprint="", labels_crc=0, columns={})
        for name, images in {"train": train, "val": val}.items()
    }
    return Store("DATA", Manifest(source="", classes=classes, splits=splits, reading=Reading(**reading)))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"train": 1_281_166}, False),
        ({"val": 10_000}, False),
        ({"classes": NUMBERS[:100]}, False),
        ({"classes": [f"n{number:08}" for number in range(1000)]}, False),
        ({"val_fraction": 0.0376}, False),
        ({"multi_label": True}, False),
    ],
)
def test_only_all_of_imagenet_counts(changes, expected):
    assert is_imagenet(store_without_pictures(**changes)) is expected


def test_imagenets_wnids_count(shared):
    lines = (shared / "labels/LOC_synset_mapping.txt").read_text().splitlines()
    assert is_imagenet(store_without_pictures([line.split()[0] for line in lines]))


@pytest.fixture
def with_curve(recipe, monkeypatch):
    """Gives the tiny recipe a curve that any run keeps to at first, and is below from its third epoch on."""
    curve = PublishedCurve(str(recipe), "Ada Lovelace", "her notes", {"log": [0.0, 90.0, 99.0, 100.0]})
    monkeypatch.setattr(published, "published_curves", lambda: {curve.recipe: curve})


@pytest.fixture
def small_imagenet(monkeypatch):
    monkeypatch.setattr(imagenet, "CLASSES", 10)
    monkeypatch.setattr(imagenet, "IMAGES", {"train": 100, "val": 30})


def verdicts_in(text):
    return [line for line in text.splitlines() if "the published curve" in line]


class Crash(fi.Callback):
    def on_epoch_start(self, run):
        if run.epoch == 3:
            raise ZeroDivisionError


def test_the_run_says_what_report_does_and_goes_on_saying_it_after_a_resume(
    with_curve, small_imagenet, store, recipe, cli, capsys, tmp_path
):
    run = tmp_path / "run"
    cli("--help")  # shows messages as the command does
    with pytest.raises(ZeroDivisionError):
        fi.train(store, recipe, run, device="cpu", callbacks=[Crash()])
    before = capsys.readouterr().err
    assert "Ada Lovelace" in before
    first, second, third = verdicts_in(before)
    assert first.startswith("On track") and "After 1 epoch the" in first
    assert third.startswith("Warning: Not on track: below")
    assert (second + third).count("the right labels") == 1
    explanation = cli("report", run, "--json").json()[0]["published_curve"]["explanation"]

    resumed = cli("train", store, "--schedule", recipe, "--out", run, "--device", "cpu").ok()
    again, fourth = verdicts_in(resumed.err)
    assert again == f"Warning: {explanation}" and again.startswith(third) and "the right labels" in again
    assert "After 4 epochs" in fourth and "labels" not in fourth
    assert fourth.removeprefix("Warning: ") in cli("report", run).ok().out
    (tmp_path / "console.log").write_text(resumed.err + resumed.out)
    assert cli("report", tmp_path / "console.log", "--json").json()[0]["epochs"] == 4


def test_a_run_on_other_data_says_nothing(with_curve, store, recipe, cli, tmp_path):
    run = tmp_path / "run"
    assert "published" not in cli("train", store, "--schedule", recipe, "--out", run, "--device", "cpu").ok().err
    assert json.loads((run / "run.json").read_text())["on_imagenet"] is False
    assert cli("report", run, "--json").json()[0]["published_curve"] is None
