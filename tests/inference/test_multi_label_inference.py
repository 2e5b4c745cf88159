"""`evaluate`, `predict` and `export` with several labels for a picture."""

import csv
import json
import pickle
import sys

import null_gpu
import numpy as np
import pytest
import tiny
import torch
from coloured import RED, colour_weights, coloured_store, our_colour_weights
from PIL import Image
from ranks import on_ranks
from support import run
from tagged import CLASSES, pack_tagged

import fastimagenet as fi
from fastimagenet.models.build import build_model
from fastimagenet.models.weight_files import Description, write_tensors

OWN = {"arch": "tiny:resnet", "device": "cpu"}
OPTIONS = ("--arch=tiny:resnet", "--device=cpu")
RECIPE = {"arch": "tiny:resnet", "ranks": 1, "phases": [{"epochs": 2, "size": 32, "batch": 20, "lr": 0.3}]}


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    return pack_tagged(tmp_path_factory.mktemp("tagged"), sizes=(32,))


def saved(path, network, classes, arch="tiny:resnet", multi_label=True):
    keys = {"val_size": 32, "built_for": 32, "val_source": 32, "rect_val": False, "multi_label": multi_label}
    write_tensors(path, network.state_dict(), Description(arch=arch, classes=classes, **keys))
    return path


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """They have the store's classes in another order, among two more."""
    torch.manual_seed(0)
    network = tiny.resnet(8)
    network[7].weight.data *= 20
    outputs = network.eval()(torch.randn(50, 3, 32, 32))
    network[7].bias.data += 0.2 - outputs.mean(0)  # so that many a picture gets over five labels, and few get all
    return saved(tmp_path_factory.mktemp("weights") / "w.safetensors", network, ["other", *CLASSES[::-1], "more"])


@pytest.fixture(scope="module")
def logits(tagged, weights, tmp_path_factory):
    fi.predict(tagged.root, weights, logits=(file := tmp_path_factory.mktemp("logits") / "l.npz"), **OWN)
    return np.load(file)


def test_the_figures_are_scikit_learns(cli, tagged, weights, logits, tmp_path):
    metrics = pytest.importorskip("sklearn.metrics")
    truth, outputs = tagged.class_sets("val").multi_hot(), logits["logits"][:, 6:0:-1]
    given = outputs > 0
    assert 0.2 < given.mean() < 0.9
    command = ("evaluate", tagged.root, "--weights", weights, *OPTIONS)
    expected = {
        "images": 30,
        "mean_ap": 100 * metrics.average_precision_score(truth, outputs),
        "f1": 100 * metrics.f1_score(truth, given, average="micro"),
        "macro_f1": 100 * metrics.f1_score(truth, given, average="macro"),
    }
    assert cli(*command, "--json").json() == pytest.approx(expected)
    assert cli(*command).out == f"30 images: {expected['mean_ap']:.3f}% mAP, {expected['f1']:.3f}% F1\n"

    found = cli(*command, "--json", "--per-class", "--csv", tmp_path / "classes.csv").json()
    precision, recall, f1, images = metrics.precision_recall_fscore_support(truth, given, zero_division=np.nan)
    ap = metrics.average_precision_score(truth, outputs, average=None)
    assert found["per_class"] == pytest.approx(dict(zip(CLASSES, 100 * ap, strict=True)))
    assert [row["ap"] for row in found["classes"]] == sorted(found["per_class"].values())
    for row in found["classes"]:
        n = CLASSES.index(row["class"])
        measures = np.array([row[key] for key in ("precision", "recall", "f1")], float)
        assert measures == pytest.approx(100 * np.array([precision[n], recall[n], f1[n]]), nan_ok=True)
        counts = [images[n], (truth & ~given)[:, n].sum(), (given & ~truth)[:, n].sum()]
        assert [row["images"], row["missed"], row["extra"]] == counts
    written = list(csv.DictReader((tmp_path / "classes.csv").read_text().splitlines()))
    assert written == [
        {key: "" if cell is None else str(cell) for key, cell in row.items()} for row in found["classes"]
    ]
    table = cli(*command, "--per-class").ok().out.splitlines()
    assert table[0].split() == ["class", "images", "AP", "F1", "precision", "recall", "missed", "extra"]
    assert (table[1].split()[0], table[-1]) == (written[0]["class"], f"Loss {found['loss']:.4f}")

    score = pickle.loads(pickle.dumps(fi.evaluate(tagged.root, weights, **OWN)))
    assert (score.mean_ap, score.left_out, score.subset) == (found["mean_ap"], 0, None)
    assert score.answers.classes == CLASSES[::-1]
    assert score.answers.probabilities == pytest.approx(
        torch.tensor(logits["logits"][:, 1:7]).sigmoid().numpy(), abs=1e-6
    )
    assert sorted(score.answers.mistakes()) == np.flatnonzero((truth != given).any(1)).tolist()


@pytest.mark.parametrize("classes", [(), ("red", "blue", "pink")])
def test_a_run_gets_the_score_that_training_gave_it(tagged, tmp_path, classes):
    fi.train(tagged.root, fi.Recipe(**RECIPE, classes=classes), tmp_path, device="cpu")
    records = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    last = [record for record in records if "mean_ap" in record][-1]
    score = fi.evaluate(tagged.root, tmp_path, **OWN)
    assert (score.mean_ap, score.f1, score.macro_f1) == (last["mean_ap"], last["f1"], last["macro_f1"])
    assert score.loss == pytest.approx(last["val_loss"], abs=1e-5)
    assert score.subset == (sorted(classes) or None)


@pytest.mark.lengthy
def test_all_is_equal_on_any_number_of_ranks(tagged, weights, tmp_path):
    files = [tmp_path / "classes.csv", tmp_path / "page.html"]

    def results(ranks, batch):
        more = ("--batch", batch, "--flip-average", "--per-class", "--json", "--csv", files[0], "--html", files[1])
        printed = on_ranks(ranks, "evaluate", tagged.root, "--weights", weights, *OPTIONS, *more).json()
        return printed, [file.read_bytes() for file in files]

    assert results(1, 7) == results(3, 7)
    assert results(1, 30) == results(2, 30)  # the second rank has no batch


def test_outputs_that_are_not_finite_give_no_label(cli, tagged, tmp_path):
    network = tiny.resnet(6)
    network[7].bias.data[:] = torch.tensor([torch.inf, 9, 9, 9, 9, 9])
    given = (tagged.root, "--weights", saved(tmp_path / "w", network, CLASSES), *OPTIONS)
    found = cli("evaluate", *given, "--per-class", "--json", "--html", tmp_path / "page.html").json()
    assert (found["f1"], found["loss"], found["not_finite"]) == (0, None, 30)
    assert all((row["missed"], row["extra"]) == (row["images"], 0) for row in found["classes"])
    assert all(each.error and each.labels == each.classes == [] for each in fi.predict(given[0], given[2], **OWN))


def test_the_two_kinds_are_never_mixed(cli, tagged, weights, tmp_path):
    several = ("evaluate", tagged.root, "--weights", weights, *OPTIONS)
    for option in (["--own-classes"], ["--calibration"], ["--labels", tmp_path / "real.json"]):
        cli(*several, *option).refused("multi-label store", f"Leave out {option[0]}")
    ours = our_colour_weights(tmp_path, CLASSES)
    cli("evaluate", tagged.root, *ours).refused("chooses one class", "multi-label store")
    for command in ("evaluate", "predict"):
        cli(command, tagged.root, *ours, "--multi-label").refused("one class", "Leave out --multi-label")
    single = coloured_store(tmp_path, {"red/1.png": RED, "blue/1.png": RED})
    cli("evaluate", single, *several[2:]).refused("is multi-label", "one label for each image")
    fewer = our_colour_weights(tmp_path, CLASSES[:4], multi_label=True)
    cli("evaluate", tagged.root, *fewer).refused("white, yellow", "do not name")


def test_others_weights_may_not_say_what_they_are(cli, tagged, tmp_path):
    theirs = (*colour_weights(tmp_path, CLASSES), "--crop-pct=1", "--interpolation=bilinear")
    cli("evaluate", tagged.root, *theirs).refused("add --multi-label")
    score = cli("evaluate", tagged.root, *theirs, "--multi-label", "--json").json()
    Image.new("RGB", (8, 8), "white").save(tmp_path / "white.png")
    (answer,) = cli("predict", tmp_path / "white.png", *theirs, "--multi-label", "--json").json()
    assert answer["labels"] == CLASSES[:3] and answer["probabilities"][:3] == pytest.approx([0.8808] * 3, abs=1e-4)
    (tmp_path / "config.json").unlink()
    bare = cli("evaluate", tagged.root, *theirs, "--mean", *[0.5] * 3, "--std", *[0.5] * 3, "--json")
    assert bare.json() == score and "Assuming that it is" in bare.err


def test_predict_gives_independent_probabilities_and_every_label(cli, tagged, weights, logits):
    names, sigmoids = logits["classes"], torch.tensor(logits["logits"]).sigmoid().numpy()
    found = fi.predict(tagged.root, weights, **OWN)
    for each, row in zip(found, sigmoids, strict=True):
        order = np.argsort(-row)
        assert each.labels == names[order][: (row > 0.5).sum()].tolist()
        assert each.classes == names[order][: max(5, len(each.labels))].tolist()
        assert each.probabilities == pytest.approx(row[order][: len(each.classes)])
    assert max(len(each.labels) for each in found) > 5
    command = ("predict", tagged.root, "--weights", weights, *OPTIONS)
    assert cli(*command, "--top=1", "--json").json() == [
        {"file": each.file, "classes": each.classes[:1], "probabilities": each.probabilities[:1], "labels": each.labels}
        for each in found
    ]
    rows = list(csv.DictReader(cli(*command, "--csv").ok().out.splitlines()))
    assert [row["labels"] for row in rows] == ["|".join(each.labels) for each in found]
    assert [float(row["probability_5"]) for row in rows] == pytest.approx([e.probabilities[4] for e in found], rel=1e-5)
    table = [line.split()[-2] for line in cli(*command).ok().out.splitlines()[1:]]
    assert table == [f"{probability:.1%}" for each in found for probability in each.probabilities]


def test_a_lone_output_stays_one_class(tmp_path):
    Image.new("RGB", (8, 8), "black").save(tmp_path / "black.png")
    weights = our_colour_weights(tmp_path, ["red"], multi_label=True)[1]
    (answer,) = fi.predict(tmp_path / "black.png", weights, arch="coloured:by_colour", device="cpu")
    assert (answer.classes, answer.labels, answer.probabilities) == (["red"], [], [pytest.approx(0.1192, abs=1e-4)])


@pytest.mark.parametrize(("multi_label", "activation"), [(True, "sigmoid"), (False, "softmax")])
def test_an_export_says_how_its_logits_become_probabilities(cli, tmp_path, multi_label, activation):
    file = saved(tmp_path / "w", tiny.resnet(6), CLASSES, multi_label=multi_label)
    said = cli("export", file, "--arch=tiny:resnet", "--out", tmp_path / "out").ok().err
    about = json.loads((tmp_path / "out/preprocessing.json").read_text())
    assert (about["outputs"], about["activation"], "sigmoid" in said) == ("logits", activation, multi_label)
    assert fi.load_model(tmp_path / "out", "tiny:resnet").multi_label == multi_label


@pytest.mark.lengthy
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_the_pipeline_of_transformers_takes_sigmoids_of_an_export(cli, tagged, tmp_path, library):
    pytest.importorskip("timm")
    hf = pytest.importorskip("transformers")
    arch = "timm:test_resnet"
    if library == "timm":
        weights = saved(tmp_path / "w", build_model(arch, 6, 32), CLASSES, arch)
    else:
        hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])).save_pretrained(tmp_path / "hf")
        recipe = fi.Recipe(**RECIPE | {"arch": str(tmp_path / "hf")})
        fi.train(tagged.root, recipe, weights := tmp_path / "run", device="cpu")
    cli("export", weights, "--out", tmp_path / "out").ok()
    picture = Image.new("RGB", (40, 40), RED)
    theirs = hf.pipeline("image-classification", str(tmp_path / "out"), device="cpu")(picture, top_k=6)
    for source in (weights, tmp_path / "out"):
        (ours,) = fi.predict(picture, source, top=6, device="cpu")
        expected = dict(zip(ours.classes, ours.probabilities, strict=True))
        assert {each["label"]: each["score"] for each in theirs} == pytest.approx(expected, abs=1e-3)
        assert abs(sum(ours.probabilities) - 1) > 0.05


@pytest.mark.lengthy
def test_the_onnx_graph_returns_logits_and_says_so(cli, weights, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    cli("export", weights, "--arch=tiny:resnet", "--out", tmp_path, "--onnx").ok()
    session, images = onnxruntime.InferenceSession(tmp_path / "model.onnx"), torch.randn(3, 3, 32, 32)
    (outputs,) = session.run(["logits"], {"images": images.numpy()})
    assert outputs == pytest.approx(fi.load_model(weights, "tiny:resnet")(images).detach().numpy(), abs=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["activation"] == "sigmoid"


NEVER_WAITS = """
import sys, null_gpu, torch
from fastimagenet.cli.app import main
from fastimagenet.inference.evaluate import Recorder, _all_logits
with null_gpu.small_values():
    logits, recorder = torch.zeros(4, 10, device="cuda"), Recorder(None, None, _all_logits)
    with null_gpu.counting() as counts:
        recorder.add(logits)
    assert counts.launches and not (counts.waits or counts.pageable_copies), counts
    main(sys.argv[1:])
"""


@pytest.mark.lengthy
@pytest.mark.skipif(bool(null_gpu.unavailable()), reason=str(null_gpu.unavailable()))
def test_on_the_null_gpu_recording_never_waits(tagged, weights):
    given = (tagged.root, "--weights", weights, "--arch=tiny:resnet", "--device=cuda", "--per-class", "--json")
    found = run(sys.executable, "-c", NEVER_WAITS, "evaluate", *given, env=null_gpu.environment(small_values=True))
    assert len(found.json()["classes"]) == 6
