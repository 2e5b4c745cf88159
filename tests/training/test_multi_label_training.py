"""Runs on multi-label stores: of coloured squares, and of mosaics of Imagenette's photographs."""

import copy
import json
import shutil
import tarfile

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from ranks import on_ranks
from safetensors import safe_open
from safetensors.torch import load_file
from support import assert_same_run, checkpoints_in, metrics_of
from tagged import CLASSES, draw_tagged, pack_tagged, pack_with_tags
from torch.distributions import Bernoulli, kl_divergence
from torchmetrics.functional.classification import multilabel_average_precision, multilabel_f1_score
from torchvision.transforms import v2
from tracing import trace_in_place_of_capturing

import fastimagenet as fi
from benchmarks.mosaics import draw_mosaics
from fastimagenet.data.loader.sampling import derive_key
from fastimagenet.data.store.reader import Store
from fastimagenet.recipe import dump_recipe
from fastimagenet.runs import DESCRIPTION_KEY
from fastimagenet.training import trainer
from fastimagenet.utils.console import show_messages

ARCH = "tiny:without_dropout"
PHASE = {"epochs": 2, "size": 16, "source": 32, "batch": 25, "lr": 0.1, "min_scale": 0.7}
RECIPE = fi.Recipe(arch=ARCH, ranks=1, precision="fp32", weight_decay=0.0, phases=[PHASE])


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    return pack_tagged(tmp_path_factory.mktemp("squares"), sizes=[32]).root


@pytest.fixture(scope="module")
def mosaics(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mosaics")
    with tarfile.open(shared / "imagenette-96.tar.gz") as archive:
        archive.extractall(folder, archive.getmembers()[::20], filter="data")
    tags = draw_mosaics(folder / "imagenette-96", folder / "pictures", {"train": 100, "val": 60})
    return pack_with_tags(folder / "pictures", tags, folder / "store", [32]).root


@pytest.fixture(params=["squares", pytest.param("mosaics", marks=pytest.mark.lengthy)])
def data(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def learnt(squares, tmp_path_factory):
    """The result of a run with a recipe that says nothing of its loss, never to be changed."""
    return fi.train(squares, RECIPE, tmp_path_factory.mktemp("learnt"), epochs=8, device="cpu")


@pytest.fixture
def train(squares, tmp_path):
    show_messages(True)

    def run(keys=None, data=squares, name="run", device="cpu", **arguments):
        return fi.train(data, RECIPE, tmp_path / name, overrides=keys or {}, device=device, **arguments)

    return run


class Watch(fi.Callback):
    def on_start(self, run):
        self.first_network = copy.deepcopy(run.network)

    def on_validation(self, run, score):
        self.score = score


def plain_loop(data, network, loss_of, mixing=None):
    loader = fi.Loader(data, size=16, source=32, batch=25, min_scale=0.7, resize_mode="squash")
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    for step, (images, targets) in enumerate([*loader, *loader]):
        if mixing:
            torch.manual_seed(derive_key("dropout", 0, step, 0))
            images, targets = mixing(images, targets)
        optimizer.zero_grad()
        loss_of(network(images), targets, images).backward()
        optimizer.step()
    return dict(network.state_dict())


def bce(logits, targets, *_, weights=1):
    return (F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * weights).sum(1).mean()


def test_updates_are_a_plain_loops_and_measures_are_torchmetrics(train, data, tmp_path):
    result = train(data=data, callbacks=[watch := Watch()])
    frequencies = fi.Loader(data, size=16).dataset.targets.mean(0)
    torch.testing.assert_close(watch.first_network[-1].bias.sigmoid(), frequencies, rtol=0, atol=0.005)
    expected = plain_loop(data, watch.first_network, bce)
    torch.testing.assert_close(load_file(tmp_path / "run/model.safetensors"), expected)

    ((images, truth),) = fi.Loader(data, "val", size=16, source=32, resize_mode="squash")
    arguments = (fi.load_model(result.out, ARCH)(images).detach().sigmoid(), truth.long(), truth.shape[1])
    assert result.mean_ap == watch.score.mean_ap == pytest.approx(100 * multilabel_average_precision(*arguments).item())
    assert result.f1 == pytest.approx(100 * multilabel_f1_score(*arguments, average="micro").item())
    assert watch.score.macro_f1 == pytest.approx(100 * multilabel_f1_score(*arguments).item())


def test_so_are_they_with_mixup_smoothing_and_balanced_weights(train, data, tmp_path):
    train({"mixup": 1.0, "label_smoothing": 0.2, "class_weights": "balanced"}, data, callbacks=[watch := Watch()])
    counts = fi.Loader(data, size=16).dataset.targets.sum(0)

    def loss_of(logits, targets, _):
        return bce(logits, 0.8 * targets + 0.2 * (counts + 0.5) / 101, weights=counts.mean() / counts)

    expected = plain_loop(data, watch.first_network, loss_of, v2.MixUp(alpha=1.0))
    torch.testing.assert_close(load_file(tmp_path / "run/model.safetensors"), expected)


def test_so_are_they_with_cutmix_a_threshold_the_mean_and_a_teacher(train, squares, learnt, tmp_path, capsys):
    keys = {"cutmix": 1.0, "bce_threshold": 0.2, "bce_reduction": "mean", "bce_bias": False}
    keys |= {"teacher": learnt.out, "teacher_arch": ARCH, "distill_weight": 0.25, "distill_temperature": 2.0}
    train(keys, callbacks=[watch := Watch()])
    assert "no effect without" not in capsys.readouterr().err
    assert watch.first_network[-1].bias.abs().max() <= 0.25  # as torch draws it
    teacher = fi.load_model(learnt.out, ARCH).requires_grad_(False)

    def loss_of(logits, targets, images):
        divergence = kl_divergence(Bernoulli(logits=teacher(images) / 2), Bernoulli(logits=logits / 2)).mean()
        return 0.75 * F.binary_cross_entropy_with_logits(logits, (targets > 0.2).float()) + 0.25 * 4 * divergence

    expected = plain_loop(squares, watch.first_network, loss_of, v2.CutMix(alpha=1.0))
    torch.testing.assert_close(load_file(tmp_path / "run/model.safetensors"), expected)


def test_an_objective_and_an_augmentation_get_each_images_classes(train, tmp_path):
    def objective(network, batch):
        return (bce(outputs := network(batch.images), batch.targets) + bce(outputs, batch.labels)) / 2

    train(name="built-in")
    train(name="own", objective=objective, augment=lambda images, labels: (images, labels))
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("built-in", "own")))


@pytest.mark.lengthy
@pytest.mark.usefixtures("exact_convolutions")
def test_a_captured_run_is_the_plain_one(train, learnt, device, tmp_path, monkeypatch):
    keys = {"mixup": 0.5, "cutmix": 1.0, "label_smoothing": 0.1, "class_weights": "balanced", "precision": "fp16"}
    keys |= {"teacher": learnt.out, "teacher_arch": ARCH}
    if device == "cpu":
        trace_in_place_of_capturing(monkeypatch.setattr)
    for captured in (False, True):
        train(keys, name=str(captured), device=device, cuda_graphs=captured, half_on_cpu=True, compile="off")
        (start,) = json.loads((tmp_path / str(captured) / "run.json").read_text())["starts"]
        assert start["step"]["captured"] == captured
    assert_same_run(tmp_path / "True", tmp_path / "False")


def test_a_run_learns_and_its_files_say_what_it_measured(learnt, squares, tmp_path):
    chance = 100 * fi.Loader(squares, "val", size=16).dataset.targets.mean()
    assert learnt.mean_ap > 2.5 * chance
    run = shutil.copytree(learnt.out, tmp_path / "run")
    header, *_, last = (run / "log.tsv").read_text().splitlines()
    assert header == "epoch\thours\tmeanAveragePrecision\tmicroF1"
    assert last.split("\t")[2:] == [f"{learnt.mean_ap:.3f}", f"{learnt.f1:.3f}"]
    record = metrics_of(run, "epoch")[-1]
    assert (record["mean_ap"], record["f1"]) == (learnt.mean_ap, learnt.f1)
    assert record.keys() & {"top1", "top5", "mean_per_class", "macro_f1"} == {"macro_f1"}
    for name in ("model.safetensors", "best.safetensors"):
        assert fi.load_model(run / name, ARCH).multi_label
        assert json.loads(safe_open(run / name, "pt").metadata()[DESCRIPTION_KEY])["format"] == 3

    # A finished run gives its result again, from the checkpoint or else from the table.
    assert fi.train(squares, RECIPE, run, epochs=8, device="cpu").history == learnt.history
    shutil.rmtree(run / "checkpoints")
    assert fi.train(squares, RECIPE, run, epochs=8, device="cpu").mean_ap == round(learnt.mean_ap, 3)


@pytest.mark.parametrize(
    ("keys", "epochs", "said"),
    [({"patience": 2}, 4, "mAP has not improved since epoch 1"), ({"stop_at": "f1=30"}, 3, "epoch 2 reached 30% F1")],
)
def test_the_best_epoch_and_patience_follow_map(train, tmp_path, monkeypatch, capsys, keys, epochs, said):
    validate = trainer.validate
    scores = iter([(40.0, 10.0), (60.0, 20.0), (50.0, 30.0), (60.0, 40.0), (70.0, 50.0)])
    weights = []

    def scripted(network, *arguments, **options):
        weights.append(copy.deepcopy(dict(network.state_dict())))
        mean_ap, f1 = next(scores)
        return validate(network, *arguments, **options)._replace(mean_ap=mean_ap, f1=f1)

    monkeypatch.setattr(trainer, "validate", scripted)
    result = train(keys | {"batch": 100}, epochs=5)
    assert (len(result.history), result.best_epoch, result.best_mean_ap) == (epochs, 1, 60)
    torch.testing.assert_close(load_file(tmp_path / "run/best.safetensors"), weights[1], rtol=0, atol=0)
    printed = capsys.readouterr()
    assert said in printed.err
    assert printed.out.startswith("~~epoch\thours\tmean_ap\tf1\n")


@pytest.mark.lengthy
def test_a_killed_run_resumes_bit_for_bit(data, tmp_path):
    keys = {"arch": "tiny:troubled", "ranks": 2, "batch": 13, "epochs": 3, "mixup": 0.5, "cutmix": 1.0, "ema": 0.9}
    (recipe := tmp_path / "recipe.toml").write_text(dump_recipe(RECIPE.replace(**keys, class_weights="balanced")))
    command = ("train", data, "--schedule", recipe, "--device", "cpu", "--checkpoint-minutes", 0, "--out")
    on_ranks(2, *command, tmp_path / "unbroken").ok()
    run = tmp_path / "killed"
    assert on_ranks(2, *command, run, TROUBLE="kill:1:7").code != 0
    assert checkpoints_in(run)[-1].startswith("epoch-00001-")
    assert "Resuming at epoch 1" in on_ranks(2, *command, run).ok().err
    assert_same_run(run, tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sampling": "balanced"}, 'is multi-label. In a recipe, set class_weights = "balanced"'),
        ({"stop_at": "top1=75"}, 'measures mAP and F1.*stop_at="mean_ap=80"'),
        ({"label_smoothing": 0.5, "bce_threshold": 0.05}, "same target with and without a class"),
        ({"class_weights": [1.0, 2.0]}, "has 2 numbers, and the run has 6 classes"),
    ],
)
def test_what_cannot_apply_is_refused(train, tmp_path, keys, message):
    with pytest.raises(fi.UserError, match=message):
        train(keys)
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize(("keys", "sees_edges"), [({}, True), ({"resize_mode": "crop"}, False)])
def test_an_object_at_a_pictures_edge_is_seen_unless_the_recipe_crops(train, keys, sees_edges):
    picture = Image.new("RGB", (64, 48))
    picture.paste("white", (0, 0, 6, 48))
    pixels = fi.load_model(train(keys, epochs=1).out, ARCH).preprocess(picture)
    assert (pixels.max() > 0) == sees_edges


def test_the_two_kinds_of_run_do_not_mix(train, store):
    with pytest.raises(fi.UserError, match="measures top-1 and top-5"):
        train({"stop_at": "mean_ap=75"}, store)
    teacher = train({"epochs": 1, "batch": 100}, store, "single").out
    assert not fi.load_model(teacher, ARCH).multi_label
    with pytest.raises(fi.UserError, match=r"chooses one class for each image. Fine-tune it"):
        train({"teacher": teacher, "teacher_arch": ARCH})
    tuned = train({"pretrained": teacher, "epochs": 1, "holdout": 0.2}, callbacks=[watch := Watch()])
    assert fi.load_model(tuned.out, ARCH).multi_label
    assert watch.first_network[-1].bias.max() < -0.5  # the new head starts at the classes' frequencies


def test_classes_without_validation_images_are_named_and_a_set_without_any_is_refused(train, tmp_path, capsys):
    tags = draw_tagged(tmp_path / "pictures", train=6, val=2)
    train({"epochs": 1}, pack_with_tags(tmp_path / "pictures", tags, tmp_path / "few", [32]).root)
    assert f"No validation image has {CLASSES[2]}" in capsys.readouterr().err
    bare = {name: [] if name.startswith("val") else names for name, names in tags.items()}
    with pytest.raises(fi.UserError, match=r"None of the 2 validation images .* has a label"):
        train({}, pack_with_tags(tmp_path / "pictures", bare, tmp_path / "bare", [32]).root, "other")


def test_the_preview_has_each_images_classes(cli, squares, tmp_path):
    store = Store(squares)
    for split in ("train", "val"):
        classes = {each.name: list(each.class_names) for each in store.catalog(split, range(store.split(split).images))}
        shown = cli("prep", "preview", squares, "--split", split, "--out", tmp_path / f"{split}.png", "--json").json()
        assert {len(each["class"]) for each in shown["images"]} == {0, 1, 2, 3}
        for each in shown["images"]:
            assert each["class"] == list(each["target"]) == classes[each["name"]]
