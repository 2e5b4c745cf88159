"""Weights bring their preprocessing, and everything that feeds a network follows it."""

import argparse
import shutil

import numpy as np
import pytest
import tiny
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import fastimagenet as fi
from fastimagenet.data.loader.framing import Framing, crop_pct_for
from fastimagenet.data.store.format import PLAIN
from fastimagenet.models import from_torchvision
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.models.weight_files import Description, read_tensors, upgrade
from fastimagenet.recipe import parse_recipe

timm = pytest.importorskip("timm")
CROP_MODES = {"crop": "center", "squash": "squash", "pad": "border"}
GREY_LEVEL = 1 / 255 / 0.224


def noise(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def timms(size, crop_pct, interpolation, resize_mode):
    mode = CROP_MODES[resize_mode]
    return timm.data.create_transform(size, crop_pct=crop_pct, interpolation=interpolation, crop_mode=mode)


class Watched(nn.Module):
    """Keeps the images that it is given in eval mode."""

    seen = []  # noqa: RUF012

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(3, num_classes)

    def forward(self, images):
        Watched.seen += [] if self.training else list(images.clone())
        return self.head(images.mean((2, 3)))


def shown_by(function, *arguments, **options):
    Watched.seen = []
    function(*arguments, **options)
    return torch.stack(Watched.seen)


PARTS = st.fixed_dictionaries(
    {
        "size": st.integers(8, 40),
        "crop_pct": st.sampled_from([0.875, 0.9, 0.95, 1.0, 1.15]),
        "interpolation": st.sampled_from(["bilinear", "bicubic"]),
        "resize_mode": st.sampled_from(list(CROP_MODES)),
    }
)


@given(parts=PARTS, height=st.integers(12, 90), width=st.integers(12, 90))
def test_preprocess_equals_timms_transform(parts, height, width):
    picture = noise(height, width)
    torch.testing.assert_close(Preprocessing(**parts)(picture), timms(**parts)(picture), rtol=0, atol=GREY_LEVEL / 2)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for split in ("train", "val"):
        for number, sides in enumerate([(61, 45), (40, 73), (30, 30), (52, 47)]):
            (folder / split / "ab"[number // 2]).mkdir(parents=True, exist_ok=True)
            noise(*sides, number).save(folder / split / "ab"[number // 2] / f"{number}.png")
    store = fi.pack(folder, tmp_path_factory.mktemp("packed"), sizes=[96], encoding="raw", workers=1)
    return sorted(folder.glob("val/*/*")), store


def assert_as_timm(seen, files, **parts):
    expected = torch.stack([timms(**parts)(Image.open(file)) for file in files])
    torch.testing.assert_close(seen, expected, rtol=0, atol=2.01 * GREY_LEVEL)


@settings(max_examples=12)
@given(parts=PARTS)
def test_the_options_give_timms_pixels_everywhere(pictures, tmp_path_factory, parts):
    (files, store), weights = pictures, tmp_path_factory.mktemp("weights") / "w.pth"
    torch.save(Watched(2).state_dict(), weights)
    for function, source in ((fi.evaluate, store), (fi.predict, store), (fi.predict, files)):
        assert_as_timm(shown_by(function, source, weights, arch=Watched, device="cpu", **parts), files, **parts)
    with fi.Loader(store, "val", batch=4, **parts) as loader:
        assert_as_timm(next(iter(loader)).images, files, **parts)


def recipe_for(**keys):
    return fi.Recipe(ranks=1, phases=[{"epochs": 1, "size": 24, "source": 96, "batch": 4, "lr": 0.01}], **keys)


@pytest.mark.parametrize("resize_mode", CROP_MODES)
def test_a_run_hands_its_preprocessing_on(pictures, tmp_path, resize_mode):
    files, store = pictures
    parts = {"crop_pct": 0.95, "interpolation": "bicubic", "resize_mode": resize_mode}
    first = shown_by(fi.train, store, recipe_for(**parts), tmp_path / "a", network=Watched, device="cpu")
    tuning = recipe_for(pretrained=str(tmp_path / "a"))
    tuned = shown_by(fi.train, store, tuning, tmp_path / "b", network=Watched, device="cpu")
    network = fi.load_model(tmp_path / "b", Watched)
    for seen in (
        first[-4:],
        tuned[-4:],
        shown_by(fi.evaluate, store, tmp_path / "b", arch=Watched, device="cpu"),
        shown_by(fi.predict, files, tmp_path / "b", arch=Watched, device="cpu"),
        torch.stack([network.preprocess(Image.open(file)) for file in files]),
    ):
        assert_as_timm(seen, files, size=24, **parts)
    assert (network.crop_pct, network.interpolation, network.resize_mode) == tuple(parts.values())
    assert read_tensors(tmp_path / "b/model.safetensors")[1].format == 2


def test_weights_that_say_nothing_of_it_keep_the_first_crop():
    first = {"format": 1, "arch": "resnet18", "classes": [], "val_size": 150, "val_source": "full", "rect_val": False}
    stored = Description(**upgrade(first, "w"))
    assert (stored.preprocessing.resized_side, stored.interpolation) == (int(1.14 * 150), "bilinear")
    assert (stored.built_for, stored.appearance, stored.resize_mode) == (150, PLAIN, "crop")


@given(size=st.integers(8, 8192), more=st.integers(0, 8))
def test_a_crop_share_gives_back_its_side(size, more):
    assert Framing(size=size, crop_pct=crop_pct_for(size, size + more)).resized_side == size + more


@pytest.mark.parametrize("name", torchvision.models.list_models(torchvision.models))
def test_each_of_torchvisions_transforms_is_matched(name):
    picture = noise(50, 67)
    for weights in torchvision.models.get_model_weights(name):
        ours = Preprocessing(**from_torchvision.preprocessing_of(weights))
        torch.testing.assert_close(ours(picture), weights.transforms()(picture))


def test_torchvisions_file_is_known_by_its_name_or_its_content(tmp_path, monkeypatch):
    known = torchvision.models.MobileNet_V2_Weights
    state = torchvision.models.mobilenet_v2(num_classes=2).state_dict()
    torch.save(state, named := tmp_path / known.IMAGENET1K_V1.url.rpartition("/")[2])
    shutil.copy(named, other := tmp_path / "other.pth")
    assert [fi.load_model(each, "mobilenet_v2").preprocess.resized_side for each in (named, other)] == [256, 232]
    digest = named.stem.rpartition("-")[2].ljust(64, "0")
    monkeypatch.setattr("hashlib.file_digest", lambda *_: argparse.Namespace(hexdigest=lambda: digest))
    assert fi.load_model(other, "mobilenet_v2").preprocess.resized_side == 256


REFERENCES = {"val_resize_size": 72, "val_crop_size": 64, "interpolation": "bicubic", "weights": None}
DEIT = {"input_size": 64, "train_interpolation": "random"}


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"gp": None, "crop_pct": None, "interpolation": ""}, (160, 168, "bilinear", "crop", 0.5)),
        (
            {"gp": None, "crop_pct": 1.0, "interpolation": "bicubic", "crop_mode": "squash"},
            (160, 160, "bicubic", "squash", 0.5),
        ),
        (REFERENCES, (64, 72, "bicubic", "crop", 0.485)),
        (DEIT, (64, 73, "bicubic", "crop", 0.485)),
        (DEIT | {"eval_crop_ratio": 1.0}, (64, 64, "bicubic", "crop", 0.485)),
    ],
)
def test_a_checkpoints_arguments_come_before_the_librarys_defaults(args, expected, tmp_path):
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save({"model": state, "args": argparse.Namespace(**args)}, tmp_path / "last.pth")
    found = fi.load_model(tmp_path / "last.pth", "timm:test_resnet").preprocess
    assert (found.size, found.resized_side, found.interpolation, found.resize_mode, found.mean[0]) == expected


@pytest.mark.parametrize("resize_mode", ["squash", "pad"])
def test_long_pictures_train_whole_or_the_run_stops(resize_mode, tmp_path):
    strip = Image.new("RGB", (320, 40), "grey")
    strip.paste("red", (0, 0, 20, 40))
    for name in ("train/a", "train/b", "val/a", "val/b"):
        (tmp_path / "strips" / name).mkdir(parents=True)
        strip.save(tmp_path / "strips" / name / "1.png")
    store = fi.pack(tmp_path / "strips", tmp_path / "store", sizes=[96], encoding="raw", workers=1)
    with pytest.raises(fi.UserError, match=r"100% of the images.*--set resize_mode=squash"):
        fi.train(store, recipe_for(), tmp_path / "run", network=Watched, device="cpu")
    fi.train(store, recipe_for(resize_mode=resize_mode), tmp_path / "run", network=Watched, device="cpu")

    def crops(mode):
        options = {"resize_mode": mode, "min_scale": 0.35, "mean": (0.25,) * 3, "std": (1,) * 3}
        with fi.Loader(store, size=32, source=96, batch=200, **options) as loader:
            return next(iter(loader)).images

    reddest = {mode: (each[:, 0] - each[:, 1]).amax((1, 2)) for mode in ("crop", resize_mode) for each in [crops(mode)]}
    assert reddest["crop"].max() == 0
    assert 0.1 < (reddest[resize_mode] > 0.5).float().mean() < 0.9
    if resize_mode == "pad":  # no black is left at an edge of the padding, whichever way a crop is flipped
        assert crops("pad")[:, 0].min() == 0


def test_random_interpolation_takes_either_filter(store):
    def first_batch(interpolation):
        with fi.Loader(store, size=24, source=32, batch=60, interpolation=interpolation) as loader:
            return next(iter(loader)).images.flatten(1)

    mixed, bilinear, bicubic = map(first_batch, ("random", "bilinear", "bicubic"))
    assert ((mixed == bilinear).all(1) | (mixed == bicubic).all(1)).all()
    assert 15 < (mixed != bilinear).any(1).sum() < 45


def test_a_teacher_gets_its_own_size_unless_the_run_began_without(pictures, tmp_path):
    _, store = pictures
    arch = f"{__name__}:Watched"
    fi.train(store, recipe_for(arch=arch).replace(size=40), tmp_path / "teacher", device="cpu")
    taught = recipe_for(arch="tiny:resnet", teacher=str(tmp_path / "teacher"), teacher_arch=arch)
    assert shown_by(fi.train, store, taught, tmp_path / "a", device="cpu").shape[-2:] == (40, 40)
    plain = taught.replace(teacher_resize=False)
    assert shown_by(fi.train, store, plain, tmp_path / "b", device="cpu").shape[-2:] == (24, 24)
    checkpoint = max(tmp_path.glob("b/checkpoints/*"))
    longer = {"epochs": 2, "continue_from": checkpoint, "device": "cpu"}
    assert shown_by(fi.train, store, taught, tmp_path / "c", **longer).shape[-2:] == (24, 24)


def test_predict_repeats_how_the_store_showed_its_pictures(tmp_path):
    drawing = Image.new("RGBA", (24, 24))
    drawing.paste("red", (4, 4, 12, 12))
    for split in ("train", "val"):
        for name, picture in (
            ("a", drawing),
            ("b", Image.fromarray(np.full((24, 24), 4000 if split == "train" else 1000, np.uint16))),
        ):
            (tmp_path / "in" / split / name).mkdir(parents=True)
            picture.save(tmp_path / "in" / split / name / "1.png")
    store = fi.pack(tmp_path / "in", tmp_path / "store", sizes=[96], encoding="raw", background="blue", workers=1)
    fi.train(store, recipe_for(mean=[0, 0, 0], std=[1, 1, 1]), tmp_path / "run", network=Watched, device="cpu")
    files, network = sorted(tmp_path.glob("in/val/*/*")), fi.load_model(tmp_path / "run", Watched)
    predicted = shown_by(fi.predict, files, tmp_path / "run", arch=Watched, device="cpu")
    for seen in (predicted, torch.stack([network.preprocess(Image.open(file)) for file in files])):
        assert (255 * seen[:, :, -1, -1]).round().tolist() == [[0, 0, 255], [62, 62, 62]]
    dim = fi.pack(tmp_path / "in/val", tmp_path / "dim", val_sizes=[96], workers=1)
    with pytest.raises(fi.UserError, match="--white-level 4095"):
        fi.evaluate(dim, tmp_path / "run", arch=Watched, device="cpu")
    white = fi.pack(tmp_path / "in", tmp_path / "white", sizes=[96], workers=1)
    taught = recipe_for(arch="tiny:resnet", teacher=str(tmp_path / "run"), teacher_arch=f"{__name__}:Watched")
    for use in (
        lambda: fi.predict(white, tmp_path / "run", arch=Watched, device="cpu"),
        lambda: fi.train(white, taught, tmp_path / "student", device="cpu"),
    ):
        with pytest.raises(fi.UserError, match="--background 0,0,255"):
            use()


def test_a_mean_for_pixels_up_to_255_is_refused_but_a_stored_recipe_opens(cli, store, tmp_path):
    keys = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
    text = "".join(f"{key} = {values}\n" for key, values in keys.items())
    text += "[[phase]]\nepochs = 1\nsize = 32\nbatch = 8\nlr = 0.1\n"
    (tmp_path / "r.toml").write_text(text)
    torch.save(tiny.resnet(10).state_dict(), tmp_path / "w.pth")
    for attempt in (
        lambda: recipe_for(**keys),
        lambda: recipe_for().replace(**keys),
        lambda: fi.Recipe.load(tmp_path / "r.toml"),
        lambda: fi.evaluate(store, tmp_path / "w.pth", arch="tiny:resnet", **keys),
    ):
        with pytest.raises(fi.UserError, match=r"Divide them by 255: mean = \[0.485, 0.456, 0.406\]"):
            attempt()
    assert parse_recipe(text).mean[0] == 123.675


def test_settings_that_cannot_hold_are_refused(cli, store, tmp_path):
    torch.save(tiny.resnet(10).state_dict(), tmp_path / "w.pth")
    command = ("evaluate", store, "--weights", tmp_path / "w.pth", "--arch", "tiny:resnet")
    cli(*command, "--crop-pct", 87.5).refused("crop_pct cannot be 87.5")
    cli(*command, "--resize-mode", "pad", "--rect").refused("Leave out --rect")
    with pytest.raises(fi.UserError, match="Set rect_val = false"):
        recipe_for(resize_mode="squash").replace(rect_val=True)
