"""`probe`: its scores against scikit-learn's, the features that it keeps, and the run that it writes."""

import json
import os
import re
import shutil
import sys

import null_gpu
import numpy as np
import pytest
import tiny
import torch
import torchvision
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from support import files_of, rows_of, run
from tagged import pack_tagged
from torch import nn

import fastimagenet as fi
from fastimagenet.data.store.reader import Store
from fastimagenet.inference import features
from fastimagenet.models.blurpool import add_blurpool

TINY = {"arch": "tiny:resnet", "size": 32, "device": "cpu"}
WORDS = ("--arch", "tiny:resnet", "--size", 32, "--device", "cpu")
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/fastimagenet/features"


def saved(network, path, without=()):
    save_file({name: each for name, each in network.state_dict().items() if not name.startswith(without)}, path)
    return path


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    return saved(tiny.resnet(7), tmp_path_factory.mktemp("weights") / "seven.safetensors")


def scikit_learns(store, weights, folder, c, **options):
    """The two accuracies on the features that `predict` saves."""
    examples = []
    for split in ("train", "val"):
        fi.predict(store, weights, split=split, features=folder / f"{split}.npz", **options)
        examples.append((np.load(folder / f"{split}.npz")["features"].astype(float), Store(store).labels(split)))
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    linear = LogisticRegression(C=c, solver="newton-cholesky", tol=1e-10)
    return pytest.approx([100 * model.fit(*examples[0]).score(*examples[1]) for model in (knn, linear)])


def assert_run_is_the_classifier(result, store, out, **options):
    score = fi.evaluate(store, out, **options)
    assert (score.images, score.top1, score.top5) == (result.images, result.linear_top1, result.linear_top5)
    assert score.loss == pytest.approx(json.loads((out / "metrics.jsonl").read_text())["val_loss"], rel=2e-3)
    assert score.loss != pytest.approx(np.log(10), abs=0.01)  # or a head of zeros would pass


@pytest.mark.parametrize("more", [{}, {"flip_average": True, "source": 32, "crop_pct": 1.0, "batch": 7}])
def test_the_scores_are_scikit_learns_and_the_runs(store, weights, tmp_path, device, more, exact_convolutions):
    options = TINY | more | {"device": device, "precision": "fp32"}
    result = fi.probe(store, weights, out=tmp_path / "run", **options)
    assert [result.knn_top1, result.linear_top1] == scikit_learns(store, weights, tmp_path, result.linear_c, **options)
    assert_run_is_the_classifier(result, store, tmp_path / "run", arch="tiny:resnet", device=device)


class WithoutHalf(nn.Module):
    def forward(self, values):
        return torch.fft.ifft(torch.fft.fft(values)).real


def without_half(num_classes):
    network = tiny.resnet(num_classes)
    network[6] = WithoutHalf()
    return network


@pytest.mark.parametrize(
    ("arch", "shared", "is_native", "expected"),
    [
        (tiny.resnet, 0, True, "bf16"),
        (tiny.resnet, 0, False, "fp32"),
        (tiny.resnet, 100, True, "fp32"),
        (without_half, 0, True, "fp32"),
    ],
)
def test_only_training_images_run_in_half_precision_and_only_where_it_is_close(
    store, tmp_path, monkeypatch, caplog, arch, shared, is_native, expected
):
    monkeypatch.setattr("fastimagenet.training.probe.has_native_bf16", lambda: is_native)
    torch.manual_seed(0)
    network = arch(7)
    network[3].bn2.bias.data += shared  # the images then differ by less than bf16 resolves
    options = TINY | {"arch": arch}
    with caplog.at_level("INFO", "fastimagenet"):
        result = fi.probe(store, saved(network, tmp_path / "w.safetensors"), out=tmp_path / "run", **options)
    assert re.findall(r"images in (\w+), into", caplog.text) == [expected, "fp32"]
    assert fi.evaluate(store, tmp_path / "run", **options).top1 == result.linear_top1


def test_the_run_is_an_ordinary_one(cli, store, shapes, weights, recipe, tmp_path):
    out = tmp_path / "run"
    result = cli("probe", store, "--weights", weights, "--out", out, "--rect", *WORDS).json()
    assert cli("evaluate", store, "--weights", out, *WORDS, "--json").json()["top1"] == result["linear_top1"]
    assert rows_of(out)[0].top1 == pytest.approx(result["linear_top1"], abs=1e-3)
    report = cli("report", out, "--html", tmp_path / "page.html").ok()
    cli("report", out, "--csv", tmp_path / "table.csv").ok()
    assert str(sum(each.numel() for each in tiny.resnet(10).parameters())) in (tmp_path / "table.csv").read_text()
    assert "Warning" not in report.err and f"{result['linear_top1']:.1f}" in report.out
    assert len(cli("predict", shapes / "val", "--weights", out, *WORDS, "--json").json()) == 30
    cli("export", out, "--arch", "tiny:resnet", "--out", tmp_path / "export").ok()
    keys = {"arch": "tiny:resnet", "pretrained": str(out), "lr": 0, "ranks": 1, "freeze": "all-but-head", "batch": 100}
    tuned = fi.train(store, recipe, tmp_path / "tuned", overrides=keys, epochs=3, device="cpu")
    assert tuned.top1 == result["linear_top1"]


def test_no_other_run_is_overwritten(cli, store, weights, quick_train, tmp_path):
    trained = quick_train(epochs=3).out
    own = shutil.copy(weights, tmp_path / "own.safetensors")
    first = cli("probe", store, "--weights", own, "--out", tmp_path / "probe", *WORDS).json()
    before = [files_of(tmp_path / name) for name in ("run", "probe")]
    assert cli("probe", store, "--weights", own, "--out", tmp_path / "probe", *WORDS).json() == first
    for given in (own, trained):
        cli("probe", store, "--weights", given, "--out", trained, *WORDS).refused("holds a run", "another --out")
    cli("probe", store, "--weights", own, "--out", tmp_path / "probe", "--rect", *WORDS).refused("holds a run")
    saved(tiny.resnet(7), own)
    cli("probe", store, "--weights", own, "--out", tmp_path / "probe", *WORDS).refused("inputs have changed")
    assert [files_of(tmp_path / name) for name in ("run", "probe")] == before


@pytest.mark.lengthy
def test_images_that_weights_trained_on_are_left_out(shapes, store, weights, tmp_path):
    fi.probe(store, weights, out=tmp_path / "first", **TINY)
    source = shutil.copytree(shapes, tmp_path / "source")
    for folder in sorted(source.glob("train/*"))[:4]:
        min(folder.iterdir()).rename(source / "val" / folder.name / "seen.jpg")
    other = fi.pack(source, tmp_path / "other", sizes=["full"])
    result = fi.probe(other, tmp_path / "first", out=tmp_path / "second", **TINY)
    assert (result.images, result.left_out) == (30, 4)
    assert_run_is_the_classifier(result, other, tmp_path / "second", **TINY)


@pytest.mark.lengthy
def test_validation_labels_have_no_say_in_the_classifier(shapes, store, weights, tmp_path):
    source = shutil.copytree(shapes, tmp_path / "source")
    folders = sorted(source.glob("val/*"))
    for number, path in enumerate(sorted(source.glob("val/*/*"))):
        path.rename(folders[number % 10] / f"moved-{number}{path.suffix}")
    shuffled = fi.pack(source, tmp_path / "other", sizes=["full"])
    results = [fi.probe(data, weights, out=tmp_path / name, **TINY) for name, data in (("a", store), ("b", shuffled))]
    assert results[0].linear_top1 != results[1].linear_top1
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in "ab"), rtol=0, atol=0)


@pytest.mark.lengthy
def test_features_are_reused_by_content_and_never_if_they_may_differ(cli, store, stores, weights, cache, tmp_path):
    def computed(*words, data=store, given=weights):
        return cli("probe", data, "--weights", given, *WORDS, "--precision=fp32", *words).ok().err.count("Computing")

    assert computed() == 2
    copy = shutil.copytree(store, tmp_path / "copy")
    before = files_of(copy)
    own = shutil.copy(weights, tmp_path / "own.safetensors")
    assert computed("--neighbours", 3, data=copy, given=own) == 0
    assert files_of(copy) == before
    state = load_file(own)
    state["1.running_mean"][0] += 1e-4
    save_file(state, own)
    assert computed(given=own) == computed("--source", 32) == computed("--source", 32, data=stores["blocks"]) == 2
    for words in (["--interpolation", "bicubic"], ["--flip-average"], ["--rect"], ["--precision", "bf16"]):
        assert computed(*words) == 2
    assert len(list(cache.glob("*.features"))) == 16


def test_damaged_or_stale_features_are_made_again(cli, store, weights, cache, monkeypatch):
    expected = cli("probe", store, "--weights", weights, *WORDS).json()
    (path,) = cache.glob("train-*.features")
    sound = path.read_bytes()
    for content in (b"", sound[:-68], sound[:3000] + bytes(64) + sound[3064:], sound + sound[-4:]):
        path.write_bytes(content)
        outcome = cli("probe", store, "--weights", weights, *WORDS)
        assert (outcome.json(), outcome.err.count("made again"), path.read_bytes()) == (expected, 1, sound)
    # Another version of a library might compute something a little different.
    monkeypatch.setattr(nn.SiLU, "forward", lambda _, values: values * (1.2 * values).sigmoid())
    assert cli("probe", store, "--weights", weights, *WORDS).ok().err.count("made again") == 2


def test_only_our_oldest_features_make_room(store, weights, cache, monkeypatch):
    monkeypatch.setattr(features, "CACHE_BYTES", 150)
    cache.mkdir(parents=True)
    names = ["notes.txt", *(f"val-{number:016}.features" for number in range(3))]
    for age, name in enumerate(names):
        (cache / name).write_bytes(bytes(100))
        os.utime(cache / name, (age, age))
    fi.probe(store, weights, **TINY)
    assert [(cache / name).exists() for name in names] == [True, False, False, True]
    assert len(list(cache.glob("*.features"))) == 3


def test_refusals(cli, store, weights, cache, tmp_path):
    cli("probe", pack_tagged(tmp_path / "tags").root, "--weights", weights, *WORDS).refused("several labels")
    cli("probe", store, "--weights", weights, "--cache", weights, *WORDS).refused("--cache")
    broken = tiny.resnet(7)
    nn.init.constant_(broken[0].weight, float("nan"))
    cli("probe", store, "--weights", saved(broken, tmp_path / "nan.safetensors"), *WORDS).refused("NaN or infinite")
    with pytest.raises(fi.UserError, match="neighbours cannot be 0"):
        fi.probe(store, weights, neighbours=0, **TINY)
    with pytest.raises(fi.UserError, match="cannot hold the classifier"):
        fi.probe(store, weights, out=tmp_path / "run", **TINY | {"arch": squashed})
    assert {path.suffix for path in cache.iterdir()} <= {".lock"} and not files_of(tmp_path / "run")


def squashed(num_classes):
    return tiny.resnet(num_classes).append(nn.Softmax(1))


def convolutional(num_classes):
    """It ends as SqueezeNet does."""
    head = (nn.Conv2d(16, num_classes, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return nn.Sequential(*tiny.resnet(1)[:4], *head)


@pytest.mark.parametrize(
    ("arch", "outputs", "without"),
    [(convolutional, 7, ()), (tiny.Spiking, 7, ()), (tiny.resnet, 1, ()), (tiny.resnet, 7, "7.")],
)
def test_heads_of_the_users_own(store, tmp_path, arch, outputs, without):
    torch.manual_seed(0)
    network = arch(outputs)
    next(network.parameters()).data *= 10  # or no neuron would fire
    options = TINY | {"arch": arch}
    result = fi.probe(store, saved(network, tmp_path / "w.safetensors", without), out=tmp_path / "run", **options)
    assert_run_is_the_classifier(result, store, tmp_path / "run", **options)


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("arch", "without"),
    [
        ("squeezenet1_1", ()),
        ("squeezenet1_1", "classifier."),
        ("resnet18", "fc."),
        ("timm:test_vit", "head."),
        ("timm:test_convnext", ()),
        ("timm:deit_tiny_distilled_patch16_224", ()),
    ],
)
def test_heads_of_torchvision_and_timm(cli, store, tmp_path, arch, without):
    torch.manual_seed(0)
    if arch.startswith("timm:"):
        sized = {} if "conv" in arch else {"img_size": 32}
        network = pytest.importorskip("timm").create_model(arch.removeprefix("timm:"), num_classes=7, **sized)
    else:
        network = torchvision.models.get_model(arch, num_classes=7)
    if arch == "resnet18":
        add_blurpool(network, True)
    weights = saved(network, tmp_path / "w.safetensors", without)
    options = TINY | {"arch": arch, "size": 48 if "squeeze" in arch else 32}
    result = fi.probe(store, weights, out=tmp_path / "run", **options)
    assert_run_is_the_classifier(result, store, tmp_path / "run", device="cpu")
    if arch != "resnet18":
        cli("export", tmp_path / "run", "--out", tmp_path / "export").ok()


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", ["Dinov2Model", "Dinov2ForImageClassification", "ViTModel", "CLIPVisionModel"])
def test_models_of_transformers(cli, store, tmp_path, kind):
    model_class = getattr(pytest.importorskip("transformers"), kind)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**VIT, intermediate_size=16))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(tmp_path / "saved")
    result = fi.probe(store, tmp_path / "saved", out=tmp_path / "run", device="cpu")
    assert_run_is_the_classifier(result, store, tmp_path / "run", device="cpu")
    if kind == "Dinov2Model":
        result = fi.probe(store, tmp_path / "saved", device="cpu", precision="fp32")
        expected = scikit_learns(store, tmp_path / "saved", tmp_path, result.linear_c, device="cpu")
        assert [result.knn_top1, result.linear_top1] == expected
        cli("export", tmp_path / "run", "--out", tmp_path / "export").ok()


@pytest.mark.lengthy
def test_any_number_of_processes_gives_the_same_bits(store, weights, tmp_path):
    found = []
    for count in (1, 2, 3):
        kept = tmp_path / f"features-{count}"
        words = ("--out", tmp_path / str(count), "--cache", kept, "--batch", 16, "--rect", *WORDS)
        result = on_ranks(count, "probe", store, "--weights", weights, *words).json()
        files = [path.read_bytes() for path in sorted(kept.glob("*.features"))]
        found.append((result, files, (tmp_path / str(count) / "model.safetensors").read_bytes()))
    assert found[0] == found[1] == found[2] and len(files) == 2
    again = on_ranks(2, "probe", store, "--weights", weights, *words[2:])
    assert (again.json(), again.err.count("Reusing")) == (result, 2)


@pytest.mark.lengthy
def test_a_store_and_a_run_on_s3(store, weights, bucket):
    for name, content in files_of(store).items():
        bucket.put_object(Key=f"data/{name}", Body=content)
    result = fi.probe("s3://mine/data", weights, out="s3://mine/run", **TINY)
    assert result == fi.probe(store, weights, **TINY)
    assert fi.evaluate(store, "s3://mine/run", **TINY).top1 == result.linear_top1


ON_THE_NULL_GPU = """
import contextlib, json, sys, null_gpu
import fastimagenet as fi
from benchmarks.harness import join_alone
from fastimagenet.training.probe_run import ProbeRun

store, weights, out = sys.argv[1:]
try_head = ProbeRun.try_head


def on_trust(run, images, features):
    with contextlib.suppress(fi.UserError):  # the network's outputs are rubbish here
        try_head(run, images, features)
    run._gain = 1.0


ProbeRun.try_head = on_trust
found = []
for batch in (50, 5):
    join_alone()
    with null_gpu.small_values(), null_gpu.counting() as counts:
        options = {"arch": "tiny:resnet", "size": 32, "batch": batch}
        result = fi.probe(store, weights, out=f"{out}/{batch}", **options)
    found.append(vars(counts) | {"images": result.images})
print(json.dumps(found))
"""


@pytest.mark.lengthy
@pytest.mark.skipif(bool(null_gpu.unavailable()), reason=str(null_gpu.unavailable()))
def test_the_cuda_code_runs_on_the_null_gpu(store, weights, cache, tmp_path):
    environment = null_gpu.environment(gpus=2, local_rank=1, small_values=True)
    outcome = run(sys.executable, "-c", ON_THE_NULL_GPU, store, weights, tmp_path, env=environment)
    for counts in outcome.json():
        assert (counts["images"], counts["wrong_device"], counts["launches"] > 0) == (30, 0, True), counts
    assert outcome.err.count("Reusing") == 2
    assert load_file(tmp_path / "5/model.safetensors")["7.weight"].shape == (10, 16)
