"""An export is the same network, and its folder never holds parts of two."""

import json

import pytest
import torch
from torch import nn

import fastimagenet as fi
from fastimagenet.models import export
from fastimagenet.models.build import build_model
from fastimagenet.models.weight_files import Description, write_tensors
from fastimagenet.utils.files import sole_writer


def weights_for(path, arch, size, built_for=None, network=None, **options):
    keys = {
        "val_size": size,
        "built_for": built_for or size,
        "val_source": "full",
        "rect_val": False,
        "arch_options": options,
    }
    network = network or build_model(arch, 2, built_for or size, options=options)
    write_tensors(path, network.state_dict(), Description(arch=arch, classes=["a", "b"], **keys))
    return path


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir() if not each.name.startswith(".")}


@pytest.mark.parametrize(("size", "built_for"), [(384, None), (64, None), (32, 64)])
def test_timm_builds_it_for_its_size(size, built_for, tmp_path):
    timm = pytest.importorskip("timm")
    file = weights_for(tmp_path / "w", "timm:vit_tiny_patch16_384", size, built_for, depth=1)
    export.export(str(file), tmp_path / "out")
    stock, images = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True), torch.randn(1, 3, size, size)
    torch.testing.assert_close(stock.eval()(images), fi.load_model(file)(images))
    assert timm.data.resolve_model_data_config(stock)["input_size"] == (3, size, size)


def test_one_that_its_library_would_load_otherwise_is_not_written(tmp_path, monkeypatch):
    pytest.importorskip("timm")
    file, about = weights_for(tmp_path / "w", "timm:test_vit", 32, act_layer="relu"), export._about
    monkeypatch.setattr(export, "_about", lambda *given: about(*given) | {"options": {"img_size": 32}})
    with pytest.raises(fi.UserError, match="would not give this network's outputs"):
        export.export(str(file), tmp_path / "out")
    assert not contents(tmp_path / "out")


@pytest.mark.lengthy
def test_a_googlenet_that_began_from_nothing_is_read_back_without_transform_input(tmp_path):
    export.export(str(weights_for(tmp_path / "w", "googlenet", 64)), tmp_path / "out")
    assert not fi.load_model(tmp_path / "out").transform_input


def test_two_exports_never_mix(tmp_path, monkeypatch):
    first, second = (str(weights_for(tmp_path / name, "tiny:resnet", size)) for name, size in (("a", 16), ("b", 24)))
    out, options = tmp_path / "out", {"arch": "tiny:resnet"}
    export.export(second, tmp_path / "alone", **options)
    export.export(first, out, **options)
    earlier, rename = contents(out), type(out).rename
    with sole_writer(out), pytest.raises(fi.UserError, match="Another fastimagenet process"):
        export.export(second, out, **options)
    assert contents(out) == earlier

    def dies_at_the_weights(source, target):
        if source.name == "model.safetensors":
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(out), "rename", dies_at_the_weights)
        export.export(second, out, **options)
    assert contents(out).items() <= contents(tmp_path / "alone").items()
    export.export(second, out, **options)
    assert contents(out).keys() == earlier.keys()
    assert json.loads((out / "preprocessing.json").read_text())["crop"] == 24


def large(num_classes, width=17_000):
    layers = nn.Linear(3, width), nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, num_classes)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), *layers)


@pytest.mark.parametrize(
    "width", [pytest.param(64, marks=pytest.mark.lengthy), pytest.param(17_000, marks=pytest.mark.slow)]
)
def test_large_weights_lie_beside_the_onnx_graph(width, tmp_path, monkeypatch):
    onnxruntime, arch = pytest.importorskip("onnxruntime"), f"{__name__}:large"
    if width == 64:  # the other has 2.3 GB
        monkeypatch.setattr(export, "_LARGEST_IN_ONE_FILE", 1000)
    network, images = large(2, width), torch.randn(3, 3, 8, 8)
    file = weights_for(tmp_path / "w", arch, 8, network=network, width=width)
    assert "model.onnx.data" in export.export(str(file), tmp_path / "out", arch=arch, onnx=True)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), network(images), rtol=1e-3, atol=1e-4)
    export.export(str(weights_for(tmp_path / "small", "tiny:resnet", 8)), tmp_path / "out", arch="tiny:resnet")
    assert not (tmp_path / "out/model.onnx.data").exists()
