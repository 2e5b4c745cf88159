import csv
import io
import json
import os
import shutil
import sys
import warnings
from collections import Counter
from pathlib import Path

import null_gpu
import numpy as np
import pytest
import tiny
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from safetensors.torch import save_file
from support import run
from torch import nn

import fastimagenet as fi
from fastimagenet.data.synthetic import CLASSES
from fastimagenet.inference import inputs
from fastimagenet.inference.predict import Labelling
from fastimagenet.models.weight_files import Description, write_tensors

OURS = {"arch": "tiny:resnet", "device": "cpu"}
WORDS = ("--arch", "tiny:resnet", "--device", "cpu")


def write_weights(path, network, arch="tiny:resnet", **keys):
    keys = {"classes": CLASSES, "val_size": 24, "val_source": 32, "rect_val": False} | keys
    write_tensors(path, network.state_dict(), Description(arch=arch, **keys))
    return path


@pytest.fixture(scope="module")
def network(store):
    """Good enough that its answers differ from picture to picture."""
    torch.manual_seed(0)
    network = tiny.resnet(10)
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    with fi.Loader(store, size=24, source=32, batch=100, augment=False, device="cpu") as loader:
        images, labels = next(iter(loader))
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    return network.eval()


@pytest.fixture(scope="module")
def weights(network, tmp_path_factory):
    return write_weights(tmp_path_factory.mktemp("weights") / "w.safetensors", network)


@pytest.fixture
def picture(shapes):
    return shapes / "val/warm-disc/00000.jpg"


class Recorder(nn.Module):
    """Notes each input. Its outputs are those of its first pixel."""

    seen = []  # noqa: RUF012

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(3, num_classes)

    def forward(self, images):
        Recorder.seen += [(image.shape, image.numpy().tobytes()) for image in images]
        return self.head(images[:, :, 0, 0])


def inputs_of(function, *arguments, **options):
    Recorder.seen = []
    function(*arguments, arch=Recorder, device="cpu", **options)
    return Counter(Recorder.seen)


@pytest.mark.parametrize("keys", [{}, {"rect_val": True, "flip_average": True}, {"val_source": "full"}], ids=str)
def test_top1_is_that_of_evaluate_on_a_store_and_on_folders(network, store, shapes, tmp_path, device, keys):
    weights, options = write_weights(tmp_path / "w.safetensors", network, **keys), OURS | {"device": device}
    score = fi.evaluate(store, weights, **options)
    assert 20 < score.top1 < 100
    for pictures in (store, shapes / "val"):
        found = fi.predict(pictures, weights, batch=7, **options)
        right = Counter(each.classes[0] for each in found if each.classes[0] == Path(each.file).parent.name)
        assert {name: 100 * right[name] / 3 for name in CLASSES} == pytest.approx(score.per_class)
        assert 100 * np.mean([Path(each.file).parent.name in each.classes for each in found]) == pytest.approx(
            score.top5
        )


@settings(max_examples=8)
@given(
    shapes=st.lists(st.tuples(st.integers(1, 90), st.integers(1, 90), st.integers(1, 8)), min_size=2, max_size=7),
    source=st.sampled_from([24, "full"]),
    rect=st.booleans(),
    batch=st.integers(1, 3),
)
def test_any_pictures_get_the_pixels_of_evaluate_in_order(tmp_path_factory, shapes, source, rect, batch):
    folder, chance = tmp_path_factory.mktemp("any"), np.random.default_rng(0)
    for number, (height, width, orientation) in enumerate(shapes):
        path = folder / f"val/{'ab'[number % 2]}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(chance.integers(256, size=(height, width, 3), dtype=np.uint8))
        # At the size full, prep encodes again what it turns.
        image.getexif()[ExifTags.Base.Orientation] = 1 if source == "full" else orientation
        image.save(path, exif=image.getexif())
    store = fi.pack(folder / "val", folder / "data", val_sizes=[source], workers=1)
    keys = {"classes": ["a", "b"], "val_size": 16, "val_source": source, "rect_val": rect}
    weights = write_weights(folder / "w.safetensors", Recorder(2), **keys)
    files = sorted(folder.glob("val/*/*"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "fastimagenet.data.loader.plans.RECT_GROUP", 1
        )  # so that evaluate gives each its own rectangle too
        patch.setattr(inputs, "WINDOW_BATCHES", 2)
        expected, saved = inputs_of(fi.evaluate, store, weights), []
        for number, pictures in enumerate((store, folder / "val", [Image.open(file) for file in files])):
            assert inputs_of(fi.predict, pictures, weights, batch=batch, features=folder / f"{number}.npz") == expected
            with np.load(folder / f"{number}.npz") as arrays:
                saved.append(dict(zip((Path(name).name for name in arrays["files"]), arrays["features"], strict=True)))
    assert list(saved[1]) == list(saved[2]) == [file.name for file in files]
    np.testing.assert_equal(saved[1:], saved[:2])
    fi.predict(files[-1], weights, arch=Recorder, device="cpu", features=folder / "last.npz")
    np.testing.assert_equal(np.load(folder / "last.npz")["features"][0], saved[0][files[-1].name])


def test_rows_keep_their_pictures_when_rectangles_reorder_the_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "WINDOW_BATCHES", 3)
    greys = [Image.new("RGB", [(20, 60), (60, 20), (30, 30)][level % 3], (level,) * 3) for level in range(18)]
    weights = write_weights(tmp_path / "w.safetensors", Recorder(10), rect_val=True, mean=(0, 0, 0), std=(1, 1, 1))
    seen = inputs_of(fi.predict, [*greys[:4], "gone.jpg", *greys[4:]], weights, batch=2, features=tmp_path / "f.npz")
    assert {shape[1:] for shape, _ in seen} == {(72, 24), (24, 72), (24, 24)}
    assert np.load(tmp_path / "f.npz")["features"][:, 0] * 255 == pytest.approx(range(18))


def test_a_portrait_among_landscapes_gets_the_answer_that_it_gets_alone(network, tmp_path):
    draw = np.random.default_rng(0).integers
    portrait, *landscapes = (
        Image.fromarray(draw(256, size=(*sides, 3), dtype=np.uint8)) for sides in [(90, 40), *[(40, 70)] * 9]
    )
    weights = write_weights(tmp_path / "w.safetensors", network, rect_val=True)
    alone, among = (fi.predict([portrait, *others], weights, **OURS)[0] for others in ([], landscapes))
    assert among == alone


def test_exif_is_applied_as_by_prep(weights, picture, tmp_path):
    upright = Image.open(picture)
    lying = upright.transpose(Image.Transpose.ROTATE_90)
    lying.getexif()[ExifTags.Base.Orientation] = 6
    for name in ("lying.png", "ILSVRC2012_val_00000001.png"):
        lying.save(tmp_path / name, exif=lying.getexif())

    def answer(picture, **options):
        return fi.predict(picture, weights, **OURS, **options)[0].probabilities

    as_it_lies = answer(tmp_path / "lying.png", exif="ignore")
    assert answer(tmp_path / "lying.png") == answer(lying) == answer(upright) != as_it_lies
    assert answer(tmp_path / "ILSVRC2012_val_00000001.png") == answer(lying, exif="ignore") == as_it_lies


def test_the_table_the_json_and_the_csv_agree(cli, weights, shapes, picture):
    words = ("predict", picture, shapes / "val", "--weights", weights, "--top", 2, "--batch", 8, *WORDS)
    entries = cli(*words, "--json").json()
    assert [each["file"] for each in entries] == list(map(str, [picture, *sorted(shapes.glob("val/*/*"))]))
    assert all(list(each) == ["file", "classes", "probabilities"] for each in entries)
    header, *rows = csv.reader(io.StringIO(cli(*words, "--csv").ok().out))
    assert header == ["file", "class_1", "probability_1", "class_2", "probability_2"]
    lines = cli(*words).ok().out.splitlines()[1:]
    for (file, classes, (first, second)), row, *pair in zip(
        map(dict.values, entries), rows, lines[::2], lines[1::2], strict=True
    ):
        assert first >= second
        assert [row[0], *row[1::2]] == [file, *classes]
        assert list(map(float, row[2::2])) == pytest.approx([first, second], rel=1e-5)
        assert " ".join(pair).split() == [file, f"{first:.1%}", classes[0], f"{second:.1%}", classes[1]]


def test_logits_and_features(network, weights, store, tmp_path):
    files = {key: tmp_path / f"{key}.npz" for key in ("logits", "features")}
    found = fi.predict(store, weights, split="train", top=99, flip_average=True, batch=32, **files, **OURS)
    logits, features = (torch.from_numpy(np.load(path)[key]) for key, path in files.items())
    assert features.shape == (100, 16)
    torch.testing.assert_close(network[-1](features), logits)
    for path in files.values():
        assert np.load(path)["files"].tolist() == [each.file for each in found]
        assert np.load(path)["classes"].tolist() == CLASSES
    for each, row in zip(found, logits.softmax(1).tolist(), strict=True):
        assert dict(zip(each.classes, each.probabilities, strict=True)) == pytest.approx(
            dict(zip(CLASSES, row, strict=True))
        )
    assert set(tmp_path.iterdir()) == set(files.values())


def test_the_features_of_a_convolutional_head_are_averaged(picture, tmp_path):
    save_file(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), tmp_path / "w.safetensors")
    fi.predict(picture, tmp_path / "w.safetensors", arch="squeezenet1_1", size=48, features=tmp_path / "new/f.npz")
    assert np.load(tmp_path / "new/f.npz")["features"].shape == (1, 512)


def test_unreadable_pictures_are_named_and_the_rest_go_on(cli, weights, picture, tmp_path):
    (folder := tmp_path / "some").mkdir()
    bad = {"b.jpg": b"", "c.png": b"words", "d.jpg": picture.read_bytes()[:700]}
    for name, content in {
        "a.jpg": picture.read_bytes(),
        **bad,
        "e.jpg": picture.read_bytes(),
        "notes.txt": b"",
    }.items():
        (folder / name).write_bytes(content)
    os.mkfifo(tmp_path / "pipe.jpg")
    given = (folder, tmp_path / "gone.jpg", tmp_path / "pipe.jpg", "--weights", weights, *WORDS)
    for crops in ("--rect", "--no-rect"):
        outcome = cli("predict", *given, crops, "--json", "--logits", tmp_path / f"{crops}.npz")
        outcome.refused("5 of 7 pictures")
        assert outcome.code == 3
        assert all(f"{name} is not labelled" in outcome.err for name in [*bad, "gone.jpg", "pipe.jpg"])
        good = [str(folder / name) for name in ("a.jpg", "e.jpg")]
        assert [each["file"] for each in json.loads(outcome.out)] == good
        assert np.load(tmp_path / f"{crops}.npz")["files"].tolist() == good
    assert cli("predict", folder / "b.jpg", "--weights", weights, "--rect", *WORDS).code == 1

    filters = list(warnings.filters)
    found = fi.predict([folder, Image.new("F", (9, 9)), Image.new("L", (9, 9))], weights, workers=3, **OURS)
    assert [bool(each.error) for each in found] == [not each.classes for each in found] == [0, 1, 1, 1, 0, 1, 0]
    assert (found[-1].file, warnings.filters) == ("image 2", filters)


def test_nan_outputs_are_no_answer(cli, picture, tmp_path):
    nn.init.constant_((broken := tiny.resnet(10))[-1].bias, float("nan"))
    outcome = cli("predict", picture, "--weights", write_weights(tmp_path / "w", broken), "--json", *WORDS)
    assert (outcome.code, json.loads(outcome.out), "NaN" in outcome.err) == (1, [], True)


def test_names_stay_text(cli, network, picture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.jpg", "@a.jpg", "+a.jpg", 'a,"b".jpg', "a\nb\r\x1b[2J\t.jpg", os.fsdecode(b"\xff.jpg"), "é.jpg"]
    for name in names:
        shutil.copy(picture, name)
    weights = write_weights(tmp_path / "w", network, classes=[f"-\x07{name}" for name in CLASSES])
    words = ("predict", *names, "--weights", weights, "--top", 1, *WORDS)
    assert [each["file"] for each in cli(*words, "--json", "--logits", "l.npz").json()] == names
    assert np.load("l.npz")["files"].tolist() == names
    table, text = cli(*words).ok().out, cli(*words, "--csv").ok().out
    for printed in (table, text):
        assert [line.isprintable() for line in printed.split("\n")[:-1]] == [True] * 8
    rows = list(csv.reader(io.StringIO(text)))[1:]
    spelt = ["'=1+1.jpg", "'@a.jpg", "'+a.jpg", 'a,"b".jpg', r"a\nb\r\x1b[2J\t.jpg", r"\udcff.jpg", "é.jpg"]
    assert [row[0] for row in rows] == spelt
    assert all(row[1].startswith(r"'-\x07") for row in rows)


def test_weights_without_class_names(cli, network, weights, store, picture, tmp_path):
    torch.save(network.state_dict(), tmp_path / "w.pth")
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))
    foreign = ("--weights", tmp_path / "w.pth", "--size", 24, "--source", 32, "--json", *WORDS)
    ours = ("--weights", weights, "--json", *WORDS)
    assert cli("predict", store, *foreign).json() == cli("predict", store, *ours).json()
    named = cli("predict", picture, *ours).json()
    assert cli("predict", picture, *foreign, "--classes", tmp_path / "classes.txt").json() == named
    outcome = cli("predict", picture, *foreign)
    assert [CLASSES[int(name)] for name in outcome.json()[0]["classes"]] == named[0]["classes"]
    assert "do not name their classes" in outcome.err
    assert cli("predict", picture, *ours, "--mean", 0, 0, 0, "--std", 1, 1, 1).json() != named
    half = cli("predict", picture, *ours, "--precision", "bf16").json()
    assert half[0]["probabilities"] == pytest.approx(named[0]["probabilities"], abs=0.1)
    for classes, phrase in ((CLASSES[1:], "9 names"), (CLASSES[::-1], "in other places")):
        with pytest.raises(fi.UserError, match=phrase):
            fi.predict(picture, weights, classes=classes, **OURS)


def test_a_store_of_other_classes_gets_the_weights_own(network, store, tmp_path):
    weights = write_weights(tmp_path / "w", network, classes=list("abcdefghij"))
    assert {name for each in fi.predict(store, weights, top=10, **OURS) for name in each.classes} == set("abcdefghij")


def test_bad_input_is_refused(cli, weights, store, picture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("mine.npz").write_text("mine")
    for words, phrase in {
        ("gone.jpg",): "no file or folder gone.jpg",
        ("empty",): "no pictures in empty",
        (store, picture): "cannot be mixed",
        (store, "--exif=apply"): "Leave out --exif",
        (picture, "--split=val"): "--split is for a store",
        (picture, "--json", "--csv"): "Choose one",
        (picture, "--logits=mine.npz"): "already exists",
        (picture, "--logits=a.csv"): ".npz",
        (picture, "--logits=mine.npz/a.npz"): "no folder that you can write in",
        (picture, "--logits=a.npz", "--features=./a.npz"): "same file",
        (picture, "--mean", 0, 0, 0): "Give both",
    }.items():
        cli("predict", *words, "--weights", weights, *WORDS).refused(phrase)
    for pictures, options in ((np.zeros((9, 9, 3)), {}), ([], {}), (picture, {"top": 0}), (picture, {"exif": "yes"})):
        with pytest.raises(fi.UserError):
            fi.predict(pictures, weights, **options, **OURS)
    with pytest.raises(fi.UserError, match="Did you mean 'flip_average'"):
        fi.predict(picture, weights, flip_averge=True, **OURS)
    assert (sorted(os.listdir()), Path("mine.npz").read_text()) == (["empty", "mine.npz"], "mine")


def test_it_streams_and_a_file_appears_only_when_whole(weights, picture, tmp_path, monkeypatch):
    def begin():
        batches = Labelling([picture] * 40, weights, batch=2, logits=tmp_path / "l.npz", **OURS).in_batches()
        assert len(next(batches)) == 2
        return batches

    decoded, decode = [], inputs.render_crops
    monkeypatch.setattr(inputs, "render_crops", lambda *arguments: decoded.append(1) or decode(*arguments))
    begin().close()
    assert (len(decoded) <= 2 * inputs.BATCHES_AHEAD, os.listdir(tmp_path)) == (True, [])

    def disk_full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(fi.UserError, match="No space"):
        patch.setattr(shutil, "copyfileobj", disk_full)
        list(begin())
    assert os.listdir(tmp_path) == []

    batches = begin()
    (tmp_path / "l.npz").write_text("mine")
    with pytest.raises(fi.UserError, match="meanwhile"):
        list(batches)
    assert (tmp_path / "l.npz").read_text() == "mine"
    assert np.load(*tmp_path.glob("*.partial"))["logits"].shape == (40, 10)


ON_THE_NULL_GPU = """
import json, sys, null_gpu
from fastimagenet.inference.predict import Labelling

weights, folder, *sets = sys.argv[1:]
found = []
for number, pictures in enumerate(sets):
    with null_gpu.small_values():
        options = {"arch": "tiny:resnet", "batch": 5, "precision": "fp16", "flip_average": True}
        labelling = Labelling(pictures, weights, features=f"{folder}/{number}.npz", **options)
        found.append({"labelled": sum(not each.error for each in labelling)})
    labelling = Labelling(pictures, weights, logits=f"{folder}/counted.npz", **options)
    batches = labelling._predictor.over(labelling._inputs)  # without small values, the classes' numbers are rubbish
    next(batches)
    with null_gpu.counting() as counts:
        next(batches), next(batches), next(batches)
    labelling._inputs.close()
    found[-1] |= vars(counts)
print(json.dumps(found))
"""


@pytest.mark.lengthy
@pytest.mark.skipif(bool(null_gpu.unavailable()), reason=str(null_gpu.unavailable()))
def test_a_gpu_is_waited_for_once_a_batch(weights, shapes, store, tmp_path):
    environment = null_gpu.environment(gpus=2, local_rank=1, small_values=True)
    words = (weights, tmp_path, shapes / "val", store)
    for counts in run(sys.executable, "-c", ON_THE_NULL_GPU, *words, env=environment).json():
        assert (counts["labelled"], counts["pageable_copies"], counts["wrong_device"]) == (30, 0, 0), counts
        assert counts["launches"] and counts["waits"] <= 3, counts
