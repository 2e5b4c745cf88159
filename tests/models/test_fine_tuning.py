"""Freezing, rates by layer, options for the model, pretrained networks of the user's own, and `load_model`."""

import copy
import json
import math
import pickle

import pytest
import tiny
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from stepping import BATCH, advance, batches, make_step
from torch import nn
from torchvision.ops import StochasticDepth
from tracing import trace_in_place_of_capturing

import fastimagenet as fi
from fastimagenet import user_code
from fastimagenet.data.loader.transfer import IMAGENET_MEAN
from fastimagenet.distributed.world import World
from fastimagenet.models import from_torchvision
from fastimagenet.models.build import build_model
from fastimagenet.models.fine_tuning import freeze, head_names, layer_depths, rate_factors
from fastimagenet.models.for_run import model_for_run
from fastimagenet.models.reading import class_dependent_names
from fastimagenet.models.weight_files import Description, read_tensors, write_tensors
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.step.paths import PassKind, StepPath

SHORT = fi.Recipe(ranks=1, phases=[{"epochs": 1, "size": 32, "source": "full", "batch": 50, "lr": 0.05}])


def trained_weights(classes=10):
    """A state dict in which no value is as a fresh network has it."""
    generator = torch.Generator().manual_seed(5)
    state = tiny.resnet(classes).state_dict()
    return {
        name: torch.rand(each.shape, generator=generator) / 3 if each.is_floating_point() else each + 7
        for name, each in state.items()
    }


def pretrained(num_classes, only=""):
    network = tiny.resnet(num_classes)
    network.load_state_dict({name: each for name, each in trained_weights().items() if only in name}, strict=False)
    return network


def timms_groups(*arguments, **options):
    return pytest.importorskip("timm.optim").param_groups_layer_decay(*arguments, **options)


def start_of(network, **keys):
    with user_code.supplying({"arch": network}) as references:
        return model_for_run(SHORT.replace(**references, **keys), list("abcdefghij"), 0, World(torch.device("cpu")))


@pytest.mark.parametrize("network", [pretrained, pretrained(10), lambda num_classes: pretrained(10, only="7.")])
def test_weights_that_the_user_brings_are_not_initialised(network):
    state = start_of(network, loss="bce").network.state_dict()
    assert all(torch.equal(state[name], trained_weights()[name]) for name in ("7.weight", "7.bias"))
    assert state["3.bn2.weight"].all()


def test_a_fresh_network_of_the_users_is_initialised_as_torchvisions_is():
    def build(num_classes):
        return torchvision.models.regnet_x_400mf(num_classes=num_classes)

    recipe = SHORT.replace(arch="regnet_x_400mf", loss="bce")
    stock = model_for_run(recipe, list("abcdefghij"), 0, World(torch.device("cpu"))).network.state_dict()
    assert not stock["trunk_output.block1.block1-0.f.c.1.weight"].any()
    torch.testing.assert_close(start_of(build, loss="bce").network.state_dict(), stock, rtol=0, atol=0)


def test_a_loaded_timm_network_brings_its_mean_and_a_fresh_one_does_not():
    timm = pytest.importorskip("timm")

    def fresh(num_classes):
        return nn.Sequential(timm.create_model("test_vit", num_classes=num_classes, img_size=32))

    built = fresh(10)
    assert start_of(fresh).preprocessing.mean == IMAGENET_MEAN
    assert start_of(lambda num_classes: copy.deepcopy(built)).preprocessing.mean == (0.5, 0.5, 0.5)
    assert start_of(built, mean=(0, 0, 0.25), std=[1, 1, 1]).preprocessing.mean == (0, 0, 0.25)


def test_a_built_network_takes_pretrained_weights_for_other_classes(tmp_path):
    save_file(trained_weights(7), tmp_path / "seven.safetensors")
    given = tiny.resnet(10).eval()
    network = start_of(given, pretrained=tmp_path / "seven.safetensors").network
    assert torch.equal(network[0].weight, trained_weights()["0.weight"])
    assert torch.equal(network[7].weight, given[7].weight)
    assert network.training
    with pytest.raises(fi.UserError, match="already built, so drop_path"):
        start_of(given, drop_path=0.1)


def network_from(tensors, their_classes, classes, folder, **keys):
    description = Description(arch="tiny:resnet", classes=their_classes, val_size=32, val_source=32, rect_val=False)
    write_tensors(folder / "theirs.safetensors", tensors, description)
    recipe = SHORT.replace(arch="tiny:resnet", pretrained=str(folder / "theirs.safetensors"), **keys)
    return model_for_run(recipe, classes, 0, World(torch.device("cpu"))).network.eval()


@pytest.mark.parametrize("loss", ["cross-entropy", "bce"])
def test_the_heads_rows_are_kept_for_the_classes_that_the_weights_know(tmp_path, loss):
    theirs = trained_weights(4)
    state = network_from(theirs, list("jxab"), list("abcj"), tmp_path, loss=loss).state_dict()
    for name in ("7.weight", "7.bias"):
        assert torch.equal(state[name][[0, 1, 3]], theirs[name][[2, 3, 0]])
    if loss == "bce":
        assert state["7.bias"][2].item() == pytest.approx(-math.log(4))


def test_what_all_rows_share_gives_a_new_class_no_advantage(tmp_path):
    theirs = trained_weights(4)
    shifted = theirs | {name: theirs[name] - 7 for name in ("7.weight", "7.bias")}  # the same softmax
    images = torch.randn(3, 3, 32, 32)
    found = [network_from(each, list("jxab"), list("abc"), tmp_path)(images).softmax(1) for each in (theirs, shifted)]
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["{}", "class_{}", "LABEL_{}"])
def test_numbers_name_the_same_class_only_among_the_same_classes(tmp_path, name):
    theirs = trained_weights(4)
    names = [name.format(number) for number in range(4)]
    assert not torch.isin(network_from(theirs, names, names[:3], tmp_path)[7].weight, theirs["7.weight"]).any()
    assert torch.equal(network_from(theirs, names, names[::-1], tmp_path)[7].weight, theirs["7.weight"].flip(0))


def test_rows_that_imagenets_words_name_are_kept_for_its_wnids(monkeypatch):
    pytest.importorskip("timm")
    published = torchvision.models.squeezenet1_1()
    monkeypatch.setattr(from_torchvision, "download", lambda _: published)
    recipe = SHORT.replace(arch="squeezenet1_1", pretrained=True)
    network = model_for_run(recipe, ["n01443537", "mine", "n01440764"], 0, World(torch.device("cpu"))).network
    assert torch.equal(network.classifier[1].weight[[0, 2]], published.classifier[1].weight[[1, 0]])


def test_frozen_weights_and_statistics_are_saved_as_they_came(store, tmp_path):
    class Careless(fi.Callback):
        def on_step(self, run):
            run.network.train()

    recipe = SHORT.replace(freeze=["[01]", "3.conv*"], ema=0.5, ranks=3, batch=10)
    fi.train(store, recipe, tmp_path, network=pretrained, callbacks=[Careless()], device="cpu", half_on_cpu=True)
    checkpoint = load_file(RunFolder(tmp_path).checkpoints()[-1])
    within = {name.removeprefix("model."): each for name, each in checkpoint.items()}
    for saved in (load_file(tmp_path / "model.safetensors"), load_file(tmp_path / "best.safetensors"), within):
        unchanged = [name for name, each in trained_weights().items() if torch.equal(saved[name], each)]
        assert unchanged == [name for name in trained_weights() if name.startswith(("0.", "1.", "3.conv"))]


def test_resuming_brings_back_frozen_weights_even_where_the_users_code_changed_them():
    first, second = (pretrained(10), tiny.resnet(10))
    for network in (first, second):
        freeze(network, ["all-but-head"], 10)
    first, second = (make_step("cpu", "precision=fp16", network=network) for network in (first, second))
    first.network[0].weight[0] = 0.25
    second.load_state(advance(first, 1))
    torch.testing.assert_close(advance(second, 1), advance(first, 1), rtol=0, atol=0)
    expected = trained_weights()["0.weight"].index_fill(0, torch.tensor(0), 0.25)
    assert torch.equal(second.state()["model.0.weight"], expected)


@pytest.mark.parametrize(
    ("pattern", "phrase"), [("3.conv", r"matches nothing.*Did you mean '3.conv\d'"), ("*", "nothing to train")]
)
def test_a_useless_pattern_is_refused(pattern, phrase):
    with pytest.raises(fi.UserError, match=phrase):
        freeze(tiny.resnet(10), ["0", pattern], 10)


@pytest.mark.parametrize("more", ["nesterov=false", "max_momentum=0.95", "decoupled_decay=true"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lars", "muon"])
def test_each_layers_step_is_its_share_of_the_full_one(device, optimizer, more, exact_convolutions):
    keys = (f"optimizer={optimizer}", "lr=0.1", more)
    full, shared = make_step(device, *keys), make_step(device, *keys, "layer_decay=0.5", "head_lr_factor=3")
    before = {name: each.detach().cpu().clone() for name, each in full.network.named_parameters()}
    after_full, after_shared = advance(full, 1), advance(shared, 1)
    for name, start in before.items():
        share = {"0": 0.25, "1": 0.25, "3": 0.5, "7": 3}[name[0]]
        expected = share * (after_full[f"model.{name}"] - start)
        torch.testing.assert_close(after_shared[f"model.{name}"] - start, expected, rtol=0.02, atol=2e-6)
    resumed = make_step(device, *keys, "layer_decay=0.5", "head_lr_factor=3")
    resumed.load_state(after_shared)
    torch.testing.assert_close(advance(resumed, 1), advance(shared, 1), rtol=0, atol=0)


def test_a_captured_step_follows_the_rate_in_every_layer(device, monkeypatch, exact_convolutions):
    if device == "cpu":
        trace_in_place_of_capturing(monkeypatch.setattr)
    ends = []
    for captured in (False, True):
        freeze(network := pretrained(10), ["0", "1"], 10)
        step = make_step(device, "optimizer=adamw", "layer_decay=0.5", "head_lr_factor=3", network=network)
        if captured:
            step.use(StepPath(captured=[PassKind(BATCH, 16, last=True)]))
        ends.append(advance(step, 3))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_layer_decay_trains_as_timms_groups_do():
    timm = pytest.importorskip("timm")
    network = timm.create_model("test_vit", num_classes=10, img_size=16)
    plain = copy.deepcopy(network)
    groups = timms_groups(plain, 0.05, plain.no_weight_decay(), layer_decay=0.7)
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    for number, (images, labels, *_) in zip(range(3), batches("cpu"), strict=False):
        plain.zero_grad()
        F.cross_entropy(plain(images), labels).backward()
        for group in optimizer.param_groups:
            group["lr"] = group["lr_scale"] * 0.1 / (number + 1)
        optimizer.step()
    step = make_step("cpu", "layer_decay=0.7", "no_bias_wd=true", network=network)
    advance(step, 3)
    torch.testing.assert_close(step.weights.state(), dict(plain.state_dict()), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("ours", "theirs"), [("resnet50", "resnet50"), ("vit_b_32", "vit_base_patch32_224")])
def test_torchvisions_layers_are_numbered_as_timm_numbers_its_own(ours, theirs):
    timm = pytest.importorskip("timm")
    with torch.device("meta"):
        networks = torchvision.models.get_model(ours), timm.create_model(theirs)
    scales = {
        each: group["lr_scale"] for group in timms_groups(networks[1], layer_decay=0.5) for each in group["params"]
    }
    factors = rate_factors(networks[0], SHORT.replace(layer_decay=0.5), 1000)
    assert sorted((factors[name], each.numel()) for name, each in networks[0].named_parameters()) == sorted(
        (scale, each.numel()) for each, scale in scales.items()
    )


@pytest.mark.parametrize(
    "arch", ["resnet18", "squeezenet1_1", "vgg11", "mobilenet_v3_small", "timm:deit_tiny_distilled_patch16_224"]
)
def test_the_head_is_what_grows_with_the_classes(arch):
    pytest.importorskip("timm")
    with torch.device("meta"):
        network = build_model(arch, 64, 64)  # other layers have 64 outputs too
        assert head_names(network, 64) == class_dependent_names(arch, 64, {})
    assert layer_depths(network, 64).keys() == dict(network.named_parameters()).keys()


@pytest.mark.parametrize("arch", ["convnext_tiny", "swin_t", "timm:test_vit", "timm:test_resnet"])
def test_drop_path_is_the_last_blocks_rate(arch):
    pytest.importorskip("timm")
    with torch.device("meta"):
        layers = list(build_model(arch, 10, 32, drop_path=0.3).modules())
    rates = [each.p if isinstance(each, StochasticDepth) else getattr(each, "drop_prob", 0) for each in layers]
    assert max(rates) == pytest.approx(0.3)


@pytest.mark.parametrize("arch", ["resnet18", "mobilenet_v3_small", "timm:vgg11", "tiny:resnet"])
def test_a_model_without_drop_path_says_so(arch):
    pytest.importorskip("timm")
    with torch.device("meta"), pytest.raises(fi.UserError, match="drop_path"):
        build_model(arch, 10, 32, drop_path=0.1)


@pytest.fixture(scope="module")
def gelu_run(store, tmp_path_factory):
    """An option that changes the outputs and no tensor's shape, so that losing it would go unnoticed."""
    pytest.importorskip("timm")
    run = tmp_path_factory.mktemp("gelu")
    keys = {"arch_options": {"act_layer": "gelu"}, "mean": [0.4, 0.5, 0.6], "std": [0.3, 0.2, 0.1], "drop_path": 0.1}
    return run, fi.train(store, SHORT.replace(arch="timm:test_resnet", **keys), run, device="cpu")


def test_arch_options_reach_the_loaded_model_and_the_export(cli, gelu_run, tmp_path):
    timm, (run, _) = pytest.importorskip("timm"), gelu_run
    cli("export", run, "--out", tmp_path).ok()
    assert json.loads((tmp_path / "preprocessing.json").read_text())["options"]["act_layer"] == "gelu"
    for network in (fi.load_model(run), timm.create_model(f"local-dir:{tmp_path}", pretrained=True)):
        assert "GELU" in type(network.act1).__name__


@pytest.mark.parametrize(
    "options", [{"checkpoint_path": "x"}, {"pretrained": True}, {"a": [{"weights": "DEFAULT"}]}, {"config": "a/b"}]
)
def test_a_file_cannot_make_the_builder_read_or_download(gelu_run, tmp_path, options):
    tensors, description, _ = read_tensors(gelu_run[0] / "model.safetensors")
    write_tensors(tmp_path / "sent.safetensors", tensors, description.model_copy(update={"arch_options": options}))
    with pytest.raises(fi.UserError, match="cannot load weights or name a file"):
        fi.load_model(tmp_path / "sent.safetensors")


def test_a_loaded_model_scores_pictures_as_validation_did(gelu_run, store, shapes, monkeypatch):
    run, result = gelu_run
    monkeypatch.setenv("HOME", str(run.parent))
    network = pickle.loads(pickle.dumps(copy.deepcopy(fi.load_model(f"~/{run.name}"))))
    assert (network.size, network.mean, network.std) == (32, (0.4, 0.5, 0.6), (0.3, 0.2, 0.1))
    paths = sorted(shapes.glob("val/*/*"))
    with torch.no_grad():
        logits = network(torch.stack([network.preprocess(Image.open(path).convert("RGBA")) for path in paths]))
    labels = torch.tensor([network.classes.index(path.parent.name) for path in paths])
    assert 100 * (logits.argmax(1) == labels).double().mean() == pytest.approx(result.top1)
    assert F.cross_entropy(logits, labels) == pytest.approx(fi.evaluate(store, run, device="cpu").loss, rel=1e-3)


def test_a_run_of_a_built_network_is_loaded_with_that_network(store, tmp_path):
    given = tiny.Spiking(10)
    given.register_buffer("mean", torch.ones(3))
    result = fi.train(store, SHORT, tmp_path, network=given, device="cpu")
    with pytest.raises(fi.UserError, match="arch= also takes the network"):
        fi.load_model(tmp_path)
    network = pickle.loads(pickle.dumps(fi.load_model(tmp_path, arch=given)))
    torch.testing.assert_close(dict(network.state_dict()), load_file(tmp_path / "model.safetensors"))
    assert network.mean.tolist() == [1, 1, 1]
    assert fi.evaluate(store, tmp_path, arch=given, device="cpu").top1 == result.top1
