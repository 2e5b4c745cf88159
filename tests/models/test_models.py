"""Networks from torchvision, timm and the user; fine-tuning; and export."""

import copy
import json

import pytest
import tiny
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision import transforms

import fastimagenet
from fastimagenet.data.loader.plans import ValidationPlanner
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack
from fastimagenet.data.synthetic import draw_image_set
from fastimagenet.models.build import build_model

SHORT = "ranks = 1\nprecision = 'fp32'\n[[phase]]\nepochs = 1\nsize = 32\nsource = 'full'\nbatch = 25\nlr = 0.05\n"
TIMM_RESNET, TIMM_VIT = "timm:test_resnet", "timm:test_vit"


@pytest.fixture
def train(cli, store, tmp_path):
    (tmp_path / "short.toml").write_text(SHORT)

    def run(name, *keys, schedule=tmp_path / "short.toml"):
        settings = (f"--set={key}" for key in keys)
        return cli("train", store, "--schedule", schedule, "--out", tmp_path / name, "--device=cpu", *settings)

    return run


def last_scores(run):
    return (run / "log.tsv").read_text().split()[-2:]


def test_a_spiking_network_is_reset_before_every_batch(cli, train, store, recipe, tmp_path):
    images, bare = torch.randn(2, 3, 16, 16), tiny.Spiking(10).eval()
    assert not torch.equal(bare(images), bare(images))
    assert "Calling reset() on 1 modules" in train("run", "arch=tiny:Spiking", schedule=recipe).ok().err
    network = fastimagenet.load_model(tmp_path / "run", arch="tiny:Spiking")
    for each in (network, copy.deepcopy(network)):  # the doctor times a copy
        assert torch.equal(each(images), each(images))
    score = cli("evaluate", store, "--weights", tmp_path / "run", "--arch=tiny:Spiking", "--batch=7", "--json").json()
    assert [f"{score['top1']:.3f}", f"{score['top5']:.3f}"] == last_scores(tmp_path / "run")


def test_a_fixed_input_size_is_explained_before_training(train, recipe, tmp_path):
    train("run", "arch=tiny:one_size", schedule=recipe).refused("Phase 1", "fixed input size", "16, 24, 32")
    with pytest.raises(fastimagenet.UserError, match=r"one fixed image size, here 32.*--set size=32"):
        build_model("vit_b_32", 10, 32, ["16 pixels"])
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize(
    ("arch", "phrase"),
    [("timm:resnet5o", "Did you mean 'resnet50'"), ("tiny:absent", "Cannot load"), ("os:getcwd", "num_classes=10")],
)
def test_a_wrong_arch_is_named(train, arch, phrase):
    pytest.importorskip("timm")
    train("run", f"arch={arch}").refused(arch, phrase)


def test_timm_resizes_a_transformer_and_loads_its_export(cli, train, tmp_path):
    timm = pytest.importorskip("timm")
    train("run", f"arch={TIMM_VIT}", "size=[16,32]", "epochs=2").ok()
    cli("export", tmp_path / "run", "--out", tmp_path / "out").ok()
    stock, images = (
        timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval(),
        torch.randn(2, 3, 32, 32),
    )
    torch.testing.assert_close(stock(images), fastimagenet.load_model(tmp_path / "run")(images))


@pytest.mark.parametrize("name", ["test_vit", "deit_tiny_distilled_patch16_224", "swin_tiny_patch4_window7_224"])
def test_a_resizable_transformer_takes_rectangles_and_is_stock_at_its_own_size(name):
    pytest.importorskip("timm")
    resizable, stock = (build_model(f"timm:{name}", 10, 64, shapes).eval() for shapes in (["rectangles"], []))
    stock.load_state_dict(resizable.state_dict())
    images = torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        torch.testing.assert_close(resizable(images), stock(images))
        assert resizable(torch.randn(2, 3, 64, 88)).shape == resizable(torch.randn(2, 3, 40, 40)).shape == (2, 10)


def test_every_rectangle_is_tried_before_training(cli, tmp_path):
    draw_image_set(tmp_path / "images", train_per_class=1, val_per_class=26, short_side=48)
    store = pack(open_source(tmp_path / "images"), tmp_path / "data", {"train": ["full"], "val": ["full"]})
    planner = ValidationPlanner(StoredImages(store, "val", "full"), 64, 128, rect=True)
    assert planner.largest.shape[0] > planner.largest.shape[1]
    (tmp_path / "r.toml").write_text(f"arch = 'tiny:never_wide'\n{SHORT}val_size = 64\nrect_val = true\n")
    arguments = ("--schedule", tmp_path / "r.toml", "--out", tmp_path / "run", "--device=cpu")
    with pytest.raises(AssertionError, match=r"too wide\n.*Phase 1's validation"):  # the user's own error, with a note
        cli("train", store.root, *arguments)
    assert not (tmp_path / "run/run.json").exists()


def test_a_network_with_other_outputs_than_classes_is_refused(train):
    train("run", "arch=tiny:always_1000").refused("1000]", "10 classes")


def test_fine_tuning_keeps_the_body_and_replaces_the_head(train, tmp_path):
    torch.manual_seed(1)
    pretrained = tiny.resnet(7).state_dict()
    save_file(pretrained, tmp_path / "seven.safetensors")
    keys = (f"pretrained={tmp_path / 'seven.safetensors'}", "lr=0")
    assert "a new head for 10 classes" in train("run", "arch=tiny:resnet", *keys).ok().err
    tuned = load_file(tmp_path / "run/model.safetensors")
    assert all(torch.equal(tuned[name], pretrained[name]) for name in ("0.weight", "3.conv2.weight", "3.bn2.weight"))
    assert tuned["7.weight"].shape == (10, 16)
    assert "their own head" in train("again", "arch=tiny:resnet", f"pretrained={tmp_path / 'run'}", "lr=0").ok().err
    assert torch.equal(load_file(tmp_path / "again/model.safetensors")["7.weight"], tuned["7.weight"])
    train("other", "arch=tiny:wide", *keys).refused("does not fit tiny:wide")
    train("other", "pretrained=True").refused("Write true in lower case")
    train("other", "arch=tiny:wide", "pretrained=true").refused("no published weights")


def stock_logits(network, preprocess, shapes, folder):
    """And the labels, from the exported class names and the image files alone."""
    paths, classes = sorted(shapes.glob("val/*/*")), (folder / "classes.txt").read_text().splitlines()
    images = torch.stack([preprocess(Image.open(path).convert("RGB")) for path in paths])
    with torch.no_grad():
        return images, network.eval()(images), torch.tensor([classes.index(path.parent.name) for path in paths])


def scores(logits, labels):
    hits = logits.topk(5).indices == labels[:, None]
    return [f"{100 * each.double().mean():.3f}" for each in (hits[:, 0], hits.any(1))]


def test_stock_torchvision_scores_an_export_the_same(cli, train, shapes, tmp_path):
    train("run", "arch=shufflenet_v2_x0_5").ok()
    out = tmp_path / "out"
    cli("export", tmp_path / "run", "--out", out).ok()
    given = json.loads((out / "preprocessing.json").read_text())
    network = torchvision.models.get_model(given["arch"], **given["options"])
    network.load_state_dict(torch.load(out / "model.pth"))
    crop = [transforms.Resize(given["resize"]), transforms.CenterCrop(given["crop"]), transforms.ToTensor()]
    preprocess = transforms.Compose([*crop, transforms.Normalize(given["mean"], given["std"])])
    assert scores(*stock_logits(network, preprocess, shapes, out)[1:]) == last_scores(tmp_path / "run")
    cli("export", tmp_path / "run", "--out", tmp_path / "run").refused("not an earlier export")


def test_stock_timm_and_onnxruntime_score_an_export_the_same(cli, train, shapes, tmp_path):
    timm, onnxruntime = pytest.importorskip("timm"), pytest.importorskip("onnxruntime")
    train("run", f"arch={TIMM_RESNET}", "epochs=3").ok()
    out = tmp_path / "out"
    cli("export", tmp_path / "run", "--out", out, "--onnx").ok()
    network = timm.create_model(f"local-dir:{out}", pretrained=True)
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    images, logits, labels = stock_logits(network, preprocess, shapes, out)
    assert scores(logits, labels) == last_scores(tmp_path / "run")
    (from_onnx,) = onnxruntime.InferenceSession(out / "model.onnx").run(["logits"], {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(from_onnx), logits, rtol=1e-3, atol=1e-4)


def test_blurred_weights_are_never_offered_to_a_stock_model(cli, train, tmp_path):
    pytest.importorskip("timm")
    train("run", f"arch={TIMM_RESNET}", "blurpool=true").ok()
    cli("export", tmp_path / "run", "--out", tmp_path / "out").refused("blurpool", "--onnx")
    tuned = train("tuned", f"arch={TIMM_RESNET}", f"pretrained={tmp_path / 'run'}").ok()
    assert "--set blurpool=true" in tuned.err
    with pytest.raises(RuntimeError, match="blur"):
        build_model(TIMM_RESNET, 10, 32).load_state_dict(load_file(tmp_path / "run/model.safetensors"))
