"""Other programs' checkpoints: finding the weights in them, and running none of their code."""

import argparse
import collections
import copy
import json
import os
import random
import subprocess
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import load_file, save_file
from torch import nn

import fastimagenet as fi
from fastimagenet.data.loader.transfer import IMAGENET_MEAN
from fastimagenet.distributed.world import World
from fastimagenet.models.for_run import model_for_run
from fastimagenet.models.foreign import Wanted, weights_for
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.models.reading import read_weights
from fastimagenet.models.trained import load_trained
from fastimagenet.training.objective import Distillation
from fastimagenet.utils.console import show_messages

ARCH = "tiny:resnet"
SHORT = fi.Recipe(ranks=1, phases=[{"epochs": 1, "size": 32, "source": "full", "batch": 50, "lr": 0.05}])


def weights(seed, network=None):
    generator = torch.Generator().manual_seed(seed)
    state = (network or tiny.resnet(3)).state_dict()
    return {
        name: torch.rand(each.shape, generator=generator) / 3 if each.is_floating_point() else each
        for name, each in state.items()
    }


RIGHT, OTHER = weights(0), weights(1)
OPTIMIZER = {"state": {0: {"momentum_buffer": torch.ones(8, 3, 3, 3)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}


def under(prefix, state=RIGHT):
    return {prefix + name: tensor for name, tensor in state.items()}


def saved(content, path, **options):
    torch.save(content, path, **options)
    return path


def assert_has(network, state=RIGHT):
    torch.testing.assert_close(dict(network.state_dict()), dict(state), rtol=0, atol=0)


def start_from(file, arch=ARCH, classes="abc", **keys):
    recipe = SHORT.replace(arch=arch, pretrained=str(file), **keys)
    return model_for_run(recipe, list(classes), 0, World(torch.device("cpu")))


@pytest.fixture
def said(capsys):
    """Returns the messages since it was last called."""
    show_messages(True)
    return lambda: capsys.readouterr().err


class Config(dict):
    """As those of yacs, easydict and Lightning are."""


def tangled():
    config = Config(lr=np.float64(0.1), folder=Path("runs"), seen=collections.defaultdict(list, a=[np.arange(3)]))
    config.parent = config["child"] = Config(parent=config, kind=int)
    return config


def whole_module():
    network = tiny.resnet(3)
    network.load_state_dict(RIGHT)
    network.register_buffer("scratch", torch.ones(2), persistent=False)
    return nn.DataParallel(network)


LAYOUTS = {
    "pytorch/examples": {"epoch": 9, "state_dict": under("module."), "best_acc1": torch.ones(()), "opt": OPTIMIZER},
    "2018 in fp16": {"epoch": 9, "state_dict": under("module.1."), "best_top5": 93.1, "optimizer": OPTIMIZER},
    "MMEngine": {"state_dict": RIGHT, "ema_state_dict": {"steps": torch.tensor(5), **under("module.", OTHER)}},
    "a loop of one's own": {"model_state_dict": OTHER, "ema_state_dict": RIGHT},
    "MoCo": under("encoder_q.") | under("encoder_k.", OTHER) | {"queue": torch.ones(3, 9)},
    "an auxiliary head": RIGHT | under("aux_head.", nn.Linear(8, 3).state_dict()),
    "DeiT": {"model": RIGHT, "model_ema": OTHER, "args": argparse.Namespace(lr=0.1), "optimizer": OPTIMIZER},
    "torchvision": {"model": OTHER, "model_ema": {"n_averaged": torch.tensor(5), **under("module.")}},
    "ema-pytorch": {"ema": under("online_model.", OTHER) | under("ema_model.") | {"step": torch.tensor(5)}},
    "compiled": under("_orig_mod.module."),
    "compiled blocks": {name.replace("3.", "3._orig_mod.", 1): each for name, each in RIGHT.items()},
    "only the average compiled": {
        "model": OTHER,
        "ema": {k.replace("3.", "3._orig_mod."): v for k, v in RIGHT.items()},
    },
    "a loss beside it": {"state_dict": under("net.") | {"criterion.weight": torch.ones(3)}},
    "two names for it": {"state_dict": under("net.") | under("backbone.")},
    "other objects": {"state": {"model": RIGHT}, "config": tangled()},
    "a tuple": (RIGHT, OPTIMIZER, 9),
}


@pytest.mark.parametrize("as_zip", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weights_are_found(layout, as_zip, tmp_path):
    file = saved(LAYOUTS[layout], tmp_path / "model_best.pth.tar", _use_new_zipfile_serialization=as_zip)
    assert_has(fi.load_model(file, ARCH))
    assert_has(start_from(file).network)


def test_a_whole_module_gives_its_weights(tmp_path):
    assert_has(fi.load_model(saved(whole_module(), tmp_path / "model.pt"), ARCH))


def test_the_content_tells_the_kind_of_file(tmp_path):
    for padding in range(0, 256, 8):  # one of these files starts as a pickle does
        save_file(under("module."), tmp_path / "weights.pth", {"padding": " " * padding})
        if (tmp_path / "weights.pth").read_bytes()[0] == 0x80:
            break
    assert (tmp_path / "weights.pth").read_bytes()[0] == 0x80
    assert_has(fi.load_model(tmp_path / "weights.pth", ARCH))
    assert_has(fi.load_model(saved(RIGHT, tmp_path / "weights.safetensors"), ARCH))


def test_half_precision_from_before_batches_were_counted(tmp_path):
    old = {name: each.half() for name, each in RIGHT.items() if each.is_floating_point()}
    file = saved({"state_dict": under("1.", old)}, tmp_path / "sz128.path.tar", _use_new_zipfile_serialization=False)
    assert_has(fi.load_model(file, ARCH), RIGHT | {name: each.float() for name, each in old.items()})


def test_the_average_is_taken_and_a_key_chooses(tmp_path, said):
    file = saved({"state_dict": OTHER, "state_dict_ema": RIGHT}, tmp_path / "run#1.pth")
    assert_has(fi.load_model(file, ARCH))
    assert f"Taking the weights under 'state_dict_ema'. For the others, give {file}#state_dict." in said()
    assert_has(fi.load_model(f"{file}#state_dict", ARCH), OTHER)
    assert_has(start_from(f"{file}#state_dict").network, OTHER)
    with pytest.raises(fi.UserError, match=r"no weights of this network under 'model'.*#state_dict_ema"):
        fi.load_model(f"{file}#model", ARCH)
    file = saved({"state_dict": OTHER | under("ema.")}, tmp_path / "nested.ckpt")
    assert_has(fi.load_model(file, ARCH))
    assert_has(fi.load_model(f"{file}#state_dict", ARCH), OTHER)


@pytest.mark.parametrize(
    ("content", "phrase", "key"),
    [
        ({"student": OTHER, "teacher": RIGHT}, "more than once.*#student or .*#teacher", "teacher"),
        (under("1.") | {"0.mean": torch.ones(3)}, "beside.*0.mean.*#1", "1"),
        ({"model": RIGHT | {"8.weight": torch.ones(3)}}, "does not fit.*8.weight", None),
        (RIGHT | {"0.weight": RIGHT["0.weight"].to(torch.int8)}, "does not fit.*0.weight", None),
        (RIGHT | {"0.weight": RIGHT["0.weight"].to("meta")}, "does not fit.*0.weight", None),
        (RIGHT | {"0.weight": RIGHT["0.weight"].to_sparse()}, "does not fit.*0.weight", None),
        ({"a": {"0.weight": torch.ones(1)}, "b": {"0.weight": torch.zeros(1)}}, "does not fit", None),
        ({"epoch": 3}, "holds no weights", None),
    ],
)
def test_what_could_give_another_score_is_refused(content, phrase, key, tmp_path):
    file = saved(content, tmp_path / "weights.pth")
    for load in (lambda: fi.load_model(file, ARCH), lambda: start_from(file)):
        with pytest.raises(fi.UserError, match=phrase):
            load()
    if key:
        assert_has(fi.load_model(f"{file}#{key}", ARCH))


def test_a_key_gives_the_plain_weights_of_our_own_checkpoint(quick_train, tmp_path):
    quick_train(keys={"ema": 0.9})
    checkpoint = max(tmp_path.glob("run/checkpoints/*.safetensors"))
    tensors = load_file(checkpoint)
    assert not torch.equal(tensors["model.0.weight"], tensors["ema.0.weight"])
    assert torch.equal(fi.load_model(checkpoint, ARCH)[0].weight, tensors["ema.0.weight"])
    assert torch.equal(fi.load_model(f"{checkpoint}#model", ARCH)[0].weight, tensors["model.0.weight"])


def test_torchvisions_published_densenets_have_older_names(tmp_path):
    def build(num_classes):
        return torchvision.models.DenseNet(4, (1, 1), 8, num_classes=num_classes)

    state = weights(0, build(3))
    old = {
        name.replace("norm1", "norm.1").replace("conv2", "conv.2") if "denselayer" in name else name: each
        for name, each in state.items()
    }
    assert_has(fi.load_model(saved(old, tmp_path / "densenet.pth"), build), state)


class Blurred(nn.Module):
    """A convolution as ffcv-imagenet saves it."""

    def __init__(self, conv, taps=(0.25, 0.5, 0.25)):
        super().__init__()
        self.conv = conv
        self.register_buffer("blur_filter", torch.outer(*[torch.tensor(taps)] * 2).repeat(conv.in_channels, 1, 1, 1))

    def forward(self, features):
        return self.conv(F.conv2d(features, self.blur_filter, padding=1, groups=features.shape[1]))


def strided(num_classes):
    body = nn.Conv2d(3, 16, 3, 2), nn.MaxPool2d(3, 2), nn.Conv2d(16, 16, 3, 2, 1), nn.Conv2d(16, 16, 1, 2, bias=False)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, num_classes))


def test_ffcvs_weights_compute_what_they_did_there(tmp_path, said):
    theirs, images, arch = strided(3), torch.randn(2, 3, 45, 45), f"{__name__}:strided"
    theirs[2], theirs[3] = Blurred(theirs[2]), Blurred(theirs[3])
    file = saved(under("module.", theirs.state_dict()), tmp_path / "final_weights.pt")
    ours = fi.load_model(file, arch)
    torch.testing.assert_close(ours(images), theirs(images))
    torch.testing.assert_close(fi.load_model(saved(ours.state_dict(), tmp_path / "w.pt"), arch)(images), theirs(images))
    torch.testing.assert_close(start_from(file, arch, blurpool="convs").network(images), theirs(images))
    assert "blurpool" not in said()
    start_from(file, arch)
    assert "--set blurpool=convs" in said()
    theirs[2] = Blurred(theirs[2].conv, taps=(1 / 3,) * 3)
    with pytest.raises(fi.UserError, match="does not fit"):
        fi.load_model(saved(theirs.state_dict(), file), arch)


@pytest.mark.lengthy
def test_lightnings_own_checkpoint_gives_its_average(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, folder):
            super().__init__()
            self.save_hyperparameters()
            self.model, self.criterion = tiny.resnet(3), nn.CrossEntropyLoss(torch.ones(3))

        def training_step(self, batch):
            return self.criterion(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    task, quiet = Task(tmp_path), dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    averaging = lightning.pytorch.callbacks.WeightAveraging()
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, callbacks=averaging, default_root_dir=tmp_path, **quiet
    )
    trainer.fit(task, torch.utils.data.DataLoader([(torch.randn(3, 8, 8), n % 3) for n in range(9)], 3))
    (file,) = tmp_path.glob("checkpoints/*.ckpt")
    assert_has(fi.load_model(file, ARCH), task.model.state_dict())  # it ends by taking the average
    assert not torch.equal(fi.load_model(f"{file}#current_model_state", ARCH)[0].weight, task.model[0].weight)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_files_code_is_never_run(as_zip, tmp_path):
    mark, file = tmp_path / "ran", tmp_path / "sent.pth"
    for call in (
        Calls(subprocess.run, ["touch", mark]),
        Calls(exec, f"open({str(mark)!r}, 'w')"),
        Calls(open, str(mark), "w"),
    ):
        saved({"model": RIGHT, "args": call}, file, _use_new_zipfile_serialization=as_zip)
        assert_has(fi.load_model(file, ARCH))
    saved({"model": RIGHT, "args": Calls(os.mkdir, str(mark))}, file, _use_new_zipfile_serialization=as_zip)
    with pytest.raises(fi.UserError, match="without running its code"):
        fi.load_model(file, ARCH)
    assert not mark.exists()
    assert not any("Inert" in str(each) for each in torch.serialization.get_safe_globals())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_kinds_of_file_are_named(tmp_path):
    torch.jit.save(torch.jit.trace(nn.Linear(1, 1), torch.ones(1)), tmp_path / "TorchScript")
    (tmp_path / "Git LFS").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "web page").write_text("<!DOCTYPE html><html>")
    with tarfile.open(tmp_path / "tar archive", "w") as tar, zipfile.ZipFile(tmp_path / "zip archive", "w") as archive:
        tar.add(tmp_path / "Git LFS", "pickle")
        archive.write(tmp_path / "Git LFS", "inner.pth")
    for file in tmp_path.iterdir():
        with pytest.raises(fi.UserError, match=f"{file.name} is (a )?{file.name}"):
            fi.load_model(file, ARCH)


def test_a_file_that_was_saved_without_crcs_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        file = saved(RIGHT, tmp_path / "weights.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_has(fi.load_model(file, ARCH))


@pytest.mark.parametrize("as_zip", [True, False])
def test_damage_gives_the_right_weights_or_a_message(as_zip, tmp_path):
    state, chance, refused = weights(0, nn.Linear(4, 3)), random.Random(0), 0
    content = {"model": state, "args": argparse.Namespace(lr=0.1)}
    sound = saved(content, file := tmp_path / "weights.pth", _use_new_zipfile_serialization=as_zip).read_bytes()
    at = chance.sample(range(len(sound)), 100)
    flips = [(n, 1 << chance.randrange(8)) for n in at]
    if as_zip:  # the bit of its directory entry that makes a tensor a folder
        flips.append((sound.rindex(b"weights/data/0") - 8, 0x10))
    flipped = [sound[:n] + bytes([sound[n] ^ bit]) + sound[n + 1 :] for n, bit in flips]
    for damaged in (*flipped, *(sound[:n] for n in at[:20]), *(sound[:n].ljust(len(sound), b"\0") for n in at[:20])):
        file.write_bytes(damaged)
        try:
            found = weights_for(Wanted(state), read_weights(file).state_dicts, str(file), None)
        except fi.UserError:
            refused += 1
        else:
            if as_zip:  # the older format has no checksums
                torch.testing.assert_close(found, state, rtol=0, atol=0)
    assert refused > 50


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


def preparation(network):
    return network.mean, network.std, network.size


def test_a_file_for_timms_model_gets_its_mean_and_size(timm, tmp_path, said):
    theirs = timm.create_model("test_vit", num_classes=3).eval()
    file, halves = saved(theirs.state_dict(), tmp_path / "vit.pth"), (0.5, 0.5, 0.5)
    assert preparation(fi.load_model(file, "timm:test_vit")) == (halves, halves, 160)
    assert "Assuming mean (0.5, 0.5, 0.5), std (0.5, 0.5, 0.5), crop_pct 0.95 and interpolation bicubic" in said()
    assert load_trained(file, "timm:test_vit", 32).network(torch.zeros(1, 3, 32, 32)).shape == (1, 3)

    small = saved(timm.create_model("test_vit", num_classes=3, img_size=32).state_dict(), tmp_path / "small.pth")
    assert load_trained(small, "timm:test_vit", 32).size == 32
    assert start_from(small, "timm:test_vit").preprocessing.mean == halves
    assert start_from(small, "timm:test_vit", mean=[0, 0, 0], std=[1, 1, 1]).preprocessing.mean == (0, 0, 0)


def test_timms_own_checkpoint_brings_its_arguments(timm, tmp_path, said):
    plain = timm.create_model("test_resnet", num_classes=3, global_pool="max", act_layer="gelu").eval()
    average, images = copy.deepcopy(plain), torch.randn(2, 3, 48, 48)
    average.load_state_dict(weights(0, plain))
    given = {"gp": "max", "model_kwargs": {"act_layer": "gelu"}, "mean": [0.25], "std": [0.1, 0.2, 0.3], "img_size": 48}
    args, optimizer = argparse.Namespace(model="test_resnet", **given), torch.optim.SGD(plain.parameters())
    timm.utils.CheckpointSaver(plain, optimizer, args, average, checkpoint_dir=str(tmp_path)).save_checkpoint(0, 1.0)
    ours = fi.load_model(file := tmp_path / "model_best.pth.tar", "timm:test_resnet")
    torch.testing.assert_close(ours(images), average(images))
    assert preparation(ours) == ((0.25, 0.25, 0.25), (0.1, 0.2, 0.3), 48)
    assert "Assuming" not in said()
    with pytest.raises(fi.UserError, match="It mentions timm:test_resnet"):
        fi.load_model(file)
    assert start_from(file, "timm:test_resnet").preprocessing.std == (0.1, 0.2, 0.3)
    torch.testing.assert_close(start_from(file, "timm:test_resnet").network.eval()(images), average(images))


def test_a_checkpoints_tag_chooses_the_mean_and_another_name_is_noticed(timm, tmp_path, said):
    args = argparse.Namespace(model="vit_base_patch16_224.dino", gp=None, mean=None, std=None)
    found = read_weights(saved({"state_dict": RIGHT, "args": args}, tmp_path / "last.pth.tar"))
    for arch, mean in (("vit_base_patch16_224", IMAGENET_MEAN), ("vit_base_patch16_224.augreg_in21k", (0.5,) * 3)):
        assert found.settings_for(f"timm:{arch}").usual(f"timm:{arch}")["mean"] == mean
    found.settings_for("timm:deit_base_patch16_224")
    assert "says that it is for timm:vit_base_patch16_224.dino, and is loaded into timm:deit_base" in said()


def test_timms_config_beside_the_weights_is_read(timm, tmp_path, said):
    pytest.importorskip("huggingface_hub")  # timm writes the files only if it is there
    overlay = {"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6), "input_size": (3, 32, 32)}
    theirs = timm.create_model("test_vit", num_classes=3, pretrained_cfg_overlay=overlay, act_layer="relu").eval()
    labels, options, images = {"label_names": list("cab")}, {"act_layer": "relu"}, torch.randn(2, 3, 32, 32)
    timm.models._hub.save_for_hf(theirs, tmp_path, labels, options, safe_serialization="both")
    for weights, arch in ((tmp_path, None), (tmp_path / "pytorch_model.bin", "timm:test_vit")):
        ours = fi.load_model(weights, arch)
        torch.testing.assert_close(ours(images), theirs(images))
        assert (*preparation(ours), ours.classes) == (overlay["mean"], overlay["std"], 32, list("cab"))
    assert start_from(tmp_path, "timm:test_vit", "cab").preprocessing.mean == overlay["mean"]
    assert "their own head" in said()
    assert torch.equal(start_from(tmp_path, "timm:test_vit", "abc").network.head.weight, theirs.head.weight[[1, 2, 0]])
    assert "rows for 3 of the 3 classes" in said()
    start_from(tmp_path, "timm:test_vit", "xyz")
    assert "a new head" in said()
    args = argparse.Namespace(mean=[0.5], std=[0.5])
    assert fi.load_model(saved({"model": theirs.state_dict(), "args": args}, tmp_path / "a.pth")).std == overlay["std"]
    assert "records another mean or std" in said()

    other = saved(timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "other.pth")
    assert fi.load_model(other, "timm:test_resnet").classes is None
    assert "config.json, which is for timm:test_vit" in said()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": {"checkpoint_path": "x"}}))
    with pytest.raises(fi.UserError, match="cannot load weights or name a file"):
        fi.load_model(tmp_path)


def test_our_export_is_read_with_its_classes_and_mean(cli, quick_train, store, tmp_path):
    result, out = quick_train(keys={"mean": [0.1, 0.9, 0.1], "std": [0.1, 2, 0.1]}), tmp_path / "out"
    cli("export", tmp_path / "run", "--out", out, "--arch", ARCH).ok()
    run = fi.load_model(tmp_path / "run", ARCH)
    for weights in (out, out / "model.pth"):
        network = fi.load_model(weights, ARCH)
        assert (*preparation(network), network.classes) == (*preparation(run), run.classes)
    assert fi.evaluate(store, out, arch=ARCH, source=32, device="cpu").top1 == pytest.approx(result.top1)
    with pytest.raises(fi.UserError, match="To import that, name it with --arch"):
        fi.load_model(out)

    text = (out / "preprocessing.json").read_text()
    for damaged in (text.replace("0.9", "0.8"), text.replace("library", "librarx"), text[:-9], ""):
        (out / "preprocessing.json").write_text(damaged)
        with pytest.raises(fi.UserError, match=r"preprocessing\.json is damaged"):
            fi.load_model(out, ARCH)
    earlier = {key: value for key, value in json.loads(text).items() if key not in ("checksum", "classes")}
    (out / "preprocessing.json").write_text(json.dumps(earlier))
    assert fi.load_model(out, ARCH).classes == run.classes
    (out / "preprocessing.json").write_text(json.dumps(earlier | {"format": 2}))
    with pytest.raises(fi.UserError, match="too new for this version"):
        fi.load_model(out, ARCH)


@pytest.mark.lengthy
def test_a_key_and_the_config_beside_a_file_are_read_on_s3(bucket, tmp_path):
    bucket.upload_file(saved({"model": RIGHT, "ema": OTHER}, tmp_path / "last.pth"), "theirs/last.pth")
    config = {"architecture": "mine", "pretrained_cfg": {"mean": [0, 0, 1], "std": [1, 1, 1]}}
    bucket.put_object(Key="theirs/config.json", Body=json.dumps(config))
    network = fi.load_model("s3://mine/theirs/last.pth#model", ARCH)
    assert_has(network)
    assert network.mean == (0, 0, 1)


def test_a_teacher_can_be_another_programs_checkpoint(tmp_path):
    args = argparse.Namespace(mean=[0.5] * 3, std=[0.25] * 3)
    file = saved({"state_dict": OTHER, "state_dict_ema": RIGHT, "args": args}, tmp_path / "checkpoint.pth")
    recipe, student = SHORT.replace(teacher=str(file), teacher_arch=ARCH), Preprocessing(mean=(0,) * 3, std=(1,) * 3)
    objective = Distillation(recipe, None, list("abc"), student)
    assert_has(objective.teacher)
    assert (objective.scale.flatten().tolist(), objective.shift.flatten().tolist()) == ([4] * 3, [-2] * 3)


def test_a_head_or_an_average_that_is_left_out_is_never_left_out_unsaid(tmp_path, capsys):
    show_messages(True)
    head, path = nn.Linear(3, 3).state_dict(), tmp_path / "checkpoint.pt"
    for named_like_a_metric in ("metric_fc.", "loss.head."):
        with pytest.raises(fi.UserError, match="has weights beside the network's"):
            fi.load_model(saved(under("backbone.") | under(named_like_a_metric, head), path), ARCH)
    for other, said in (
        ({"classifier": head}, "layers that are not used: classifier.weight"),
        ({"ema": {"shadow_params": list(OTHER.values())}}, "an average that is no whole state dict"),
    ):
        assert_has(fi.load_model(saved({"model": RIGHT, "optimizer": OPTIMIZER} | other, path), ARCH))
        assert said in capsys.readouterr().err
