"""The classifiers and backbones of transformers, held against transformers itself."""

import shutil
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from support import SHARED

import fastimagenet as fi
from fastimagenet.models.from_torchvision import imagenet_words
from fastimagenet.models.from_transformers import measure_processor
from fastimagenet.models.matching import outputs_by_class
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.models.trained import Trained

hf = pytest.importorskip("transformers")
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 27, 3), dtype=np.uint8)).resize((83, 60))
PHASE = {"epochs": 1, "size": 32, "source": "full", "batch": 50, "lr": 0.01}
PROCESSORS = {
    "ViT": {"size": {"height": 32, "width": 32}},
    "ConvNext": {"size": {"shortest_edge": 32}, "crop_pct": 0.8},
    "Bit": {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}},
    "DeiT": {},
    "Levit": {},
    "PoolFormer": {},
    "CLIP": {},
    "MobileViT": {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}},
    "EfficientNet": {"rescale_offset": True, "rescale_factor": 1 / 127.5, "resample": 3},
}


def processor(family):
    return getattr(hf, f"{family}ImageProcessor")(**PROCESSORS[family])


def pixels(processor):
    return processor(images=PICTURE, return_tensors="pt")["pixel_values"]


def saved(model, family, folder):
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder), processor(family).save_pretrained(folder)
    return model.eval()


def vit(folder, names="xyz"):
    config = hf.ViTConfig(**TINY, intermediate_size=16, id2label=dict(enumerate(names)))
    return saved(hf.ViTForImageClassification(config), "ViT", folder)


@pytest.mark.parametrize("family", PROCESSORS)
def test_a_processor_is_measured(family):
    parts, is_bgr = measure_processor(processor(family), family)
    ours, theirs = Preprocessing(**parts)(PICTURE), pixels(processor(family))[0]
    assert is_bgr == (family == "MobileViT")
    torch.testing.assert_close(ours.flip(0) if is_bgr else ours, theirs, rtol=0, atol=2.01 / 255 / min(parts["std"]))


@pytest.mark.parametrize("family", ["ConvNext", "MobileViT"])
def test_predict_gives_the_librarys_answer(family, cli, tmp_path):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], id2label=dict(enumerate("xyz")))
    theirs = saved(hf.ResNetForImageClassification(config), family, tmp_path)
    expected = theirs(pixels(processor(family))).logits.softmax(1)[0].tolist()
    for weights in (tmp_path, f"hf:{tmp_path}", tmp_path / "model.safetensors"):
        (answer,) = fi.predict(PICTURE, weights, device="cpu")
        assert dict(zip(answer.classes, answer.probabilities, strict=True)) == pytest.approx(
            dict(zip("xyz", expected, strict=True)), abs=1e-3
        )
    with pytest.raises(fi.UserError, match="Leave out --arch"):
        fi.load_model(tmp_path, "resnet50")


def test_a_backbone_gives_its_features_and_takes_a_head(store, tmp_path):
    theirs = saved(hf.Dinov2Model(hf.Dinov2Config(**TINY)), "Bit", tmp_path / "saved")
    fi.predict(PICTURE, tmp_path / "saved", features=tmp_path / "f.npz", device="cpu")
    expected = theirs(pixels(processor("Bit"))).pooler_output.detach()
    np.testing.assert_allclose(np.load(tmp_path / "f.npz")["features"], expected, atol=0.02)
    with pytest.raises(fi.UserError, match="has no head"):
        fi.evaluate(store, tmp_path / "saved")
    recipe = fi.Recipe(arch=str(tmp_path / "saved"), pretrained=True, ranks=1, phases=[PHASE | {"lr": 0.0}])
    fi.train(store, recipe, tmp_path / "run", device="cpu")
    tuned = fi.load_model(tmp_path / "run")
    torch.testing.assert_close(tuned.dinov2.state_dict(), theirs.state_dict())
    assert (tuned.preprocess.resized_side, tuned.interpolation) == (40, "bicubic")


def test_a_backbone_without_a_pooler_gives_its_class_token(tmp_path):
    theirs = saved(hf.ViTModel(hf.ViTConfig(**TINY, intermediate_size=16), add_pooling_layer=False), "ViT", tmp_path)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(fi.load_model(tmp_path)(images), theirs(images).last_hidden_state[:, 0])


def test_a_family_without_a_classifier_gets_a_linear_head(cli, store, tmp_path):
    theirs = saved(hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**TINY, intermediate_size=16)), "ViT", tmp_path / "saved")
    keys = {"arch": str(tmp_path / "saved"), "pretrained": True, "freeze": "all-but-head"}
    fi.train(store, fi.Recipe(ranks=1, phases=[PHASE], **keys), tmp_path / "run", device="cpu")
    tuned, images = fi.load_model(tmp_path / "run"), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(tuned(images), tuned.classifier(theirs(images).pooler_output))
    cli("export", tmp_path / "run", "--out", tmp_path / "out").refused("lacks a head", "--onnx")


def test_several_labels_get_sigmoids_and_a_file_for_bgr_takes_rgb(tmp_path):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], problem_type="multi_label_classification")
    theirs = saved(hf.ResNetForImageClassification(config), "MobileViT", tmp_path)
    logits = theirs(pixels(processor("MobileViT"))).logits.detach()
    (answer,) = fi.predict(PICTURE, tmp_path, device="cpu")
    assert answer.probabilities == pytest.approx(sorted(logits.sigmoid()[0].tolist(), reverse=True), abs=1e-3)
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")  # which is not the file that transformers takes
    ours = fi.load_model(tmp_path / "pytorch_model.bin", str(tmp_path))
    torch.testing.assert_close(ours(ours.preprocess(PICTURE)[None]), logits, rtol=0, atol=0.01)


@pytest.mark.lengthy
@pytest.mark.parametrize("family", ["Beit", "Swin"])
def test_relative_positions_are_exported_at_another_size(family, cli, store, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    if family == "Beit":
        config = hf.BeitConfig(**TINY, intermediate_size=16, use_relative_position_bias=True)
    else:
        config = hf.SwinConfig(image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
    saved(hf.AutoModelForImageClassification.from_config(config), "ViT", tmp_path / "saved")
    recipe = fi.Recipe(arch=str(tmp_path / "saved"), pretrained=True, ranks=1, phases=[PHASE | {"size": 48}])
    fi.train(store, recipe, tmp_path / "run", device="cpu")
    cli("export", tmp_path / "run", "--out", tmp_path / "out", "--onnx").ok()
    images = torch.randn(3, 3, 48, 48)
    (logits,) = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), fi.load_model(tmp_path / "run")(images), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("size", [32, 48])
def test_a_tuned_model_needs_its_source_no_more_and_exports(size, cli, store, tmp_path):
    vit(source := tmp_path / "saved")
    keys = {"arch": f"hf:{source}", "pretrained": True, "layer_decay": 0.9, "arch_options": {"hidden_act": "relu"}}
    recipe = fi.Recipe(ranks=1, precision="fp32", phases=[PHASE | {"size": size}], **keys)
    result = fi.train(store, recipe, tmp_path / "run", device="cpu")
    shutil.rmtree(source)
    (tmp_path / "run/model.safetensors").unlink()
    fi.train(store, recipe, tmp_path / "run", device="cpu")  # which resumes from the last checkpoint
    assert fi.evaluate(store, tmp_path / "run", device="cpu").top5 == pytest.approx(result.top5)
    cli("export", tmp_path / "run", "--out", out := tmp_path / "out").ok()
    ours, stock = fi.load_model(tmp_path / "run"), hf.AutoModelForImageClassification.from_pretrained(out)
    images = pixels(hf.AutoImageProcessor.from_pretrained(out))
    torch.testing.assert_close(images[0], ours.preprocess(PICTURE), rtol=0, atol=0.02)
    torch.testing.assert_close(stock(images).logits, ours(images))
    assert (list(stock.config.id2label.values()), stock.config.hidden_act) == (ours.classes, "relu")
    assert fi.evaluate(store, out, device="cpu").top5 == pytest.approx(result.top5)


def test_it_teaches_and_a_state_dict_loads_into_it(quick_train, store, tmp_path):
    theirs, images = vit(tmp_path / "saved", fi.Loader(store).classes), torch.randn(2, 3, 32, 32)
    quick_train(keys={"teacher": str(tmp_path / "saved")})
    assert "distillation_loss" in (tmp_path / "run/metrics.jsonl").read_text()
    shutil.copy(tmp_path / "saved/model.safetensors", tmp_path / "on-disk.safetensors")
    torch.save({"state_dict": theirs.state_dict()}, tmp_path / "in-memory.pth")
    for name in ("on-disk.safetensors", "in-memory.pth"):
        torch.testing.assert_close(
            fi.load_model(tmp_path / name, f"hf:{tmp_path / 'saved'}")(images), theirs(images).logits
        )


def test_what_cannot_work_is_named(store, tmp_path):
    vit(folder := tmp_path / "saved")

    def train(**keys):
        fi.train(store, fi.Recipe(ranks=1, phases=[PHASE], **keys), tmp_path / "run", device="cpu")

    with pytest.raises(fi.UserError, match="Did you mean 'hidden_act'"):
        train(arch=str(folder), arch_options={"hiden_act": "relu"})
    with pytest.raises(fi.UserError, match="--set arch="):
        train(pretrained=str(folder))
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(fi.UserError, match="transformers cannot load"):
        fi.load_model(folder)


@pytest.mark.parametrize("background", [[], ["background"]])
def test_imagenets_words_are_matched_to_wnids(background):
    pytest.importorskip("timm")
    names = background + [f"{each}, and so on" for each in imagenet_words()]
    wnids = ["n03126707", "n02012849"]  # two kinds of crane
    found = outputs_by_class(wnids, wnids, Trained(torch.nn.Identity(), len(names), names))
    assert [found[each] - len(background) for each in wnids] == [517, 134]


@pytest.mark.slow
@pytest.mark.parametrize("number", range(4))
def test_published_models_give_their_owners_answers(number, tmp_path):
    from benchmarks.owners import PUBLISHED, agreement

    if not (photographs := SHARED / "imagenet-originals.tar").exists():
        pytest.skip(f"needs {photographs}")
    with tarfile.open(photographs) as archive:
        archive.extractall(tmp_path, filter="data")
    assert agreement(PUBLISHED[number], tmp_path)["equal"] >= 198
