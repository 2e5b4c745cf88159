"""Matching a store's classes to a network's outputs, `--own-classes`, and `--mean` and `--std`."""

import json
import math

import pytest
import torch
from PIL import Image
from torch import nn

import fastimagenet as fi
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack
from fastimagenet.models.matching import outputs_by_class
from fastimagenet.models.trained import Trained
from fastimagenet.utils.console import show_messages

# ImageNet's classes 0 to 3.
TENCH, GOLDFISH, WHITE_SHARK, TIGER_SHARK = "n01440764", "n01443537", "n01484850", "n01491361"
ARCH = f"{__name__}:by_colour"


def by_colour(num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))


def save_head(path, outputs, biases, slopes=()):
    """Output n is its bias, plus its slope times the normalised red."""
    weight, bias = torch.zeros(outputs, 3), torch.full((outputs,), -50.0)
    weight[: len(slopes), 0], bias[: len(biases)] = torch.tensor(slopes), torch.tensor(biases)
    torch.save({"2.weight": weight, "2.bias": bias}, path)
    return path


def store_of(folder, reds, classes=None):
    for name, red in reds.items():
        (folder / "images/val" / name).mkdir(parents=True)
        Image.new("RGB", (16, 16), (red, 0, 0)).save(folder / "images/val" / name / "a.png")
    listed = classes and dict.fromkeys(classes, "")
    return pack(open_source(folder / "images"), folder / "store", {"val": ["full"]}, classes=listed).root


@pytest.mark.parametrize("lists_all", [False, True])
def test_imagenet_r_is_scored_among_its_own_classes(cli, tmp_path, lists_all):
    wnids = pytest.importorskip("timm.data").ImageNetInfo().label_names()
    store = store_of(tmp_path, {GOLDFISH: 0, TIGER_SHARK: 0}, wnids if lists_all else None)
    weights = save_head(tmp_path / "weights.pth", 1000, [4.0, 1.0, 3.0, 2.0])
    command = ("evaluate", store, "--weights", weights, "--arch", ARCH, "--size", 8, "--device", "cpu")
    among_all = cli(*command, "--json")
    assert among_all.json() == {"images": 2, "top1": 0, "top5": 100}
    assert "add --own-classes" in among_all.err
    assert cli(*command, "--own-classes", "--json").json()["own_classes"]
    assert cli(*command, "--own-classes").ok().out == "2 images: 50.000% top-1, 100.000% top-5, among 2 classes\n"
    score = fi.evaluate(store, weights, arch=ARCH, size=8, own_classes=True, flip_average=True, device="cpu")
    assert score.per_class == {GOLDFISH: 0, TIGER_SHARK: 100}
    assert score.loss == pytest.approx(math.log(1 + math.e) - 0.5, abs=1e-5)


def test_own_classes_follow_the_names_that_the_weights_give(tmp_path):
    store = store_of(tmp_path, {"a": 255, "b": 0})
    weights = save_head(tmp_path / "weights.pth", 3, [0.0, 9.0, 0.0], [-1.0, 0.0, 1.0])
    config = {"architecture": "mine", "label_names": list("bca"), "mean": [0.5] * 3, "std": [0.5] * 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    scores = (fi.evaluate(store, weights, arch=ARCH, size=8, own_classes=own, device="cpu") for own in (False, True))
    assert [score.top1 for score in scores] == [0, 100]


def test_a_given_mean_is_used(cli, tmp_path):
    store = store_of(tmp_path, {"dark": 170, "light": 210})
    weights = save_head(tmp_path / "weights.pth", 2, [0.0, 0.0], [-1.0, 1.0])
    command = ("evaluate", store, "--weights", weights, "--arch", ARCH, "--size", 8, "--device", "cpu", "--json")
    assumed, given = cli(*command), cli(*command, "--mean", 0.75, 0, 0, "--std", 1, 1, 1)
    assert (assumed.json()["top1"], given.json()["top1"]) == (50, 100)
    assert "Assuming mean (0.485, 0.456, 0.406)" in assumed.err
    assert "Assuming" not in given.err
    cli(*command, "--mean", 0.5, 0.5, 0.5).refused("Give both")
    for mean, std in ((123, 58), (0.5, 0), (0.5, "inf")):
        cli(*command, "--mean", *[mean] * 3, "--std", *[std] * 3).refused("pixels from 0 to 1")


def matched(classes, outputs, names=None, ours=False):
    found = outputs_by_class(classes, classes, Trained(nn.Identity(), outputs, names, object() if ours else None))
    return [found[name] for name in classes]


@pytest.mark.parametrize("ours", [False, True])
def test_numbered_classes_are_the_outputs_of_those_numbers(ours):
    as_text = sorted(map(str, range(12)))
    assert matched(as_text, 12, list("abcdefghijkl"), ours) == [0, 1, 10, 11, 2, 3, 4, 5, 6, 7, 8, 9]
    assert matched(["0", "1"], 2, ["1", "0"], ours) == [1, 0]


@pytest.mark.parametrize(
    ("classes", "outputs", "names"),
    [
        (["0", "1"], 3, list("abc")),  # which two?
        (["0", "1"], 1000, None),
        (["0", "1"], 2, ["1", "2"]),
        (["a", "b", "x"], 3, list("bac")),  # label order is known to be wrong
        ([TENCH, "n00000001"], 1000, None),
        ([TENCH, GOLDFISH], 1001, None),
    ],
)
def test_classes_that_cannot_be_matched_are_refused(classes, outputs, names):
    pytest.importorskip("timm")
    with pytest.raises(fi.UserError, match="--classes FILE"):
        matched(classes, outputs, names)


@pytest.mark.parametrize("classes", [[WHITE_SHARK, TENCH, GOLDFISH], sorted(map(str, range(11)))])
def test_an_unusual_label_order_is_kept_and_pointed_out(classes, capsys):
    show_messages(True)
    assert matched(classes, len(classes)) == list(range(len(classes)))
    assert "the score is wrong" in capsys.readouterr().err
