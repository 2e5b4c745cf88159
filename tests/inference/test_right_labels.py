"""Scoring against several right labels an image."""

import json
from importlib import resources
from types import SimpleNamespace

import numpy as np
import pytest
from coloured import BLUE, GREEN, RED, colour_weights, coloured_store

import fastimagenet as fi
from fastimagenet.data.store.reader import Store
from fastimagenet.inference.right_labels import match_labels, read_labels_file

PETS = {"cat/1.png": RED, "cat/2.png": GREEN, "cat/é.png": BLUE, "dog/1.png": RED, "dog/4.png": GREEN}


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    return "evaluate", coloured_store(folder, PETS), *colour_weights(folder, ["fox", "dog", "cat"], (2, 1, 0))


@pytest.fixture
def labels(tmp_path):
    def write(content):
        (tmp_path / "labels.json").write_text(content if isinstance(content, str) else json.dumps(content))
        return "--labels", tmp_path / "labels.json"

    return write


def real(**lists):
    """Return a list like real.json's, from the labels of images `n1`, `n2` and so on."""
    return [lists.get(f"n{number}", []) for number in range(1, 50_001)]


def test_a_file_keyed_by_name(cli, pets, labels):
    given = labels(
        {"dog/4": [], "2.png": ["cat", "dog"], "e\u0301.png": ["fox"], "val\\dog\\1.png": ["dog"], "9.png": ["cat"]}
    )
    outcome = cli(*pets, *given, "--json")
    multi_label = {"images": 3, "top1": 200 / 3, "top5": 100}
    assert outcome.json() == {"images": 5, "top1": 40, "top5": 100, "multi_label": multi_label}
    assert "does not list 1 of the 5 images" in outcome.err and "match no validation image: 9.png" in outcome.err
    outcome = cli(*pets, *given, "--own-classes", "--flip-average")
    assert outcome.ok().out.splitlines()[1] == f"3 images: 33.333% top-1, 66.667% top-5 against {given[1]}"
    assert "1 images have only right labels that the network cannot choose" in outcome.err


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("cat,dog", "is not JSON"),
        ('{"2.png": ["cat"], "2.png": []}', "more than once"),
        ({"2.png": ["cat"], "cat/2": ["dog"]}, "under two names"),
        ({"2.png": "cat"}, "a list of class names"),
        ({"2.png": ["cats"]}, "Did you mean 'cat'?"),
        ({"2.png": [1]}, "the class 1,"),
        ({"1.png": ["cat"]}, "Give the folder too"),
        ({"2.png": [], "9.png": ["cat"]}, "no label for any"),
        ([[0]] * 5, "50,000 lists"),
        (real(n1=[1000]), "from 0 to 999"),
        (real(n1=[0]), "keeps the names"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_does_not_fit_is_refused(cli, pets, labels, content, phrase):
    cli(*pets, *labels(content)).refused(phrase)


def test_a_missing_file_is_refused_first(cli, pets, tmp_path):
    cli(*pets[:2], "--weights", "nowhere", "--labels", tmp_path / "absent").refused("absent cannot be read")


def test_a_subset_is_matched_by_name(quick_train, store, labels):
    whole = Store(store)
    classes = [whole.classes[7], whole.classes[2]]
    run = quick_train(keys={"classes": classes, "batch": 5})
    entries = list(whole.catalog("val", range(30)))
    _, path = labels({entry.name: [entry.class_name] for entry in entries})
    score = fi.evaluate(store, run.out, arch="tiny:resnet", labels=path, device="cpu")
    assert score.multi_label == (6, score.top1, score.top5)
    answers = score.answers
    kept = [(entry.name, entry.class_name) for entry in entries if entry.class_name in classes]
    assert [(name, answers.classes[label]) for name, label in zip(answers.names, answers.labels, strict=True)] == kept
    assert [list(right) for right in answers.right_labels.values()] == [[name] for _, name in kept]


@pytest.mark.lengthy
def test_real_labels_follow_the_images_number_and_the_sorted_wnids(cli, tmp_path, labels):
    files = {5: [(9, RED), (50_000, GREEN)], 7: [(1, BLUE), (2, GREEN), (3, GREEN)]}
    usual = pytest.importorskip("timm.data").ImageNetInfo().label_names()
    colours = {f"{usual[n]}/ILSVRC2012_val_{image:08}.JPEG": colour for n in files for image, colour in files[n]}
    store = coloured_store(tmp_path, colours | {f"{usual[7]}/other.JPEG": RED}, classes=[usual[7], usual[5]])
    given = labels(real(n1=[7, 900], n3=[5], n9=[5], n50000=[5, 7]))
    for classes, outputs in ((usual, (5, 7, 900)), (usual[::-1], (994, 992, 99))):
        command = ("evaluate", store, *colour_weights(tmp_path, classes, outputs), *given, "--json")
        assert cli(*command).json()["multi_label"] == {"images": 4, "top1": 75, "top5": 100}
    outcome = cli("evaluate", store, *colour_weights(tmp_path, [usual[5], usual[7], "other"]), *given, "--json")
    assert outcome.json()["multi_label"] == {"images": 4, "top1": 50, "top5": 100}


def test_numbered_classes_must_agree_with_real_labels(cli, tmp_path, labels):
    store = coloured_store(tmp_path, {f"{n}/ILSVRC2012_val_{3 - n:08}_x.JPEG": (RED, GREEN, RED)[n] for n in range(3)})
    command = ("evaluate", store, *colour_weights(tmp_path, "012"), "--json")
    assert cli(*command, *labels(real(n1=[2, 0], n2=[1], n3=[0]))).json()["multi_label"]["top1"] == 100
    cli(*command, *labels(real(n1=[0], n2=[1], n3=[2]))).refused("only 1 of 3 images")


@pytest.mark.lengthy
def test_the_published_file_keeps_nine_in_ten_of_imagenets_labels(shared):

    pytest.importorskip("timm")

    path = resources.files("timm.data") / "_info/imagenet_real_labels.json"
    truth = (shared / "labels/imagenet_2012_validation_synset_labels.txt").read_text().split()
    order = np.argsort(truth, kind="stable")  # as class folders are packed
    classes = sorted(set(truth), reverse=True)
    store = SimpleNamespace(
        classes=classes,
        split=lambda _: SimpleNamespace(images=50_000),
        labels=lambda _: np.array([classes.index(truth[n]) for n in order]),
        catalog=lambda *_: (SimpleNamespace(name=f"val/{truth[n]}/ILSVRC2012_val_{n + 1:08}.JPEG") for n in order),
    )
    right = match_labels(path, read_labels_file(path), store, np.arange(50_000), ())
    assert len(right) == 46_837
    assert round(100 * np.mean([truth[order[row]] in names for row, names in right.items()]), 2) == 90.02
