"""Checkpoints whose names, size, variant or head differ from the network's own, loaded as their libraries would."""

import numpy as np
import pytest
import tiny
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import fastimagenet as fi
from fastimagenet.distributed.world import World
from fastimagenet.models.for_run import model_for_run
from fastimagenet.models.trained import load_trained

timm = pytest.importorskip("timm")
VIT, RESNET = "timm:test_vit", "timm:test_resnet"


@pytest.fixture
def save(tmp_path):
    def write(content):
        torch.save(content, tmp_path / "weights.pth")
        return tmp_path / "weights.pth"

    return write


def built(name, **options):
    torch.manual_seed(0)
    network = timm.create_model(name, **{"num_classes": 3} | options).eval()
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.2)
    return network


def under(prefix, network):
    return {prefix + name: each for name, each in network.state_dict().items()}


def start_from(file, arch, size=32, **keys):
    recipe = fi.Recipe(
        arch=arch, pretrained=str(file), ranks=1, phases=[{"epochs": 1, "size": size, "batch": 2, "lr": 0.1}], **keys
    )
    return model_for_run(recipe, list("abc"), 0, World(torch.device("cpu"))).network.eval()


def assert_same(ours, theirs, size=32):
    images = torch.randn(2, 3, size, size)
    torch.testing.assert_close(ours(images), theirs(images))


def test_the_authors_names_go_through_timms_filter(save):
    theirs = built("test_convnext")
    authors = {}
    for name, each in theirs.state_dict().items():
        for ours, original in (
            ("stem.", "downsample_layers.0."),
            (".blocks.", "."),
            ("conv_dw", "dwconv"),
            ("mlp.fc", "pwconv"),
            ("head.fc", "head"),
            ("head.norm", "norm"),
        ):
            name = name.replace(ours, original)
        stage, found, rest = name.removeprefix("stages.").partition(".downsample")
        authors[f"downsample_layers.{stage}{rest}" if found else name] = each
    file = save({"model": {f"module.{name}": each for name, each in authors.items()}, "epoch": 3})
    assert_same(fi.load_model(file, "timm:test_convnext"), theirs)
    assert_same(start_from(file, "timm:test_convnext"), theirs)


def test_a_position_embedding_tells_the_size_and_is_resized_as_timm_does(save):
    small, large = built("test_vit", img_size=64), built("test_vit", img_size=96)
    large.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(small.state_dict(), large))
    file = save(small.state_dict())
    assert fi.load_model(file, VIT).size == 64
    assert_same(fi.load_model(file, VIT), small, 64)
    assert_same(load_trained(file, VIT, 96).network.eval(), large, 96)
    assert_same(start_from(file, VIT, 96), large, 96)
    with pytest.raises(fi.UserError, match="patch_embed"):  # timm would resample it, into another network
        fi.load_model(save(built("test_vit", patch_size=32).state_dict()), VIT)


def test_the_size_is_found_under_the_authors_names_too(save):
    theirs = built("deit3_small_patch16_224", img_size=96, depth=1)
    state = {
        name.replace("ls1.gamma", "gamma_1").replace("ls2.gamma", "gamma_2"): each
        for name, each in theirs.state_dict().items()
    }
    args = {"gp": None, "bn_eps": None, "model_kwargs": {"depth": 1, "patch_size": (16, 16)}}
    ours = fi.load_model(save({"model": state, "args": args}), "timm:deit3_small_patch16_224")
    assert ours.size == 96
    assert_same(ours, theirs, 96)


def test_a_head_of_several_layers_may_have_been_replaced(save):
    theirs = torchvision.models.mobilenet_v3_small().eval()
    for head in (nn.Linear(576, 7), nn.Identity()):
        theirs.classifier = head
        assert_same(start_from(save(theirs.state_dict()), "mobilenet_v3_small").features, theirs.features)
    assert_same(fi.load_model(save(theirs.state_dict()), "mobilenet_v3_small"), theirs)


def test_a_wrappers_own_classifier_is_never_left_out(save):
    state = under("backbone.", built("test_resnet")) | under("predictor.", nn.Linear(3, 5))
    with pytest.raises(fi.UserError, match=r"beside.*predictor"):
        fi.load_model(save(state), RESNET)


def test_torchvisions_vit_is_resized_as_torchvision_does(save):
    def vit(num_classes, size=48):
        return torchvision.models.VisionTransformer(size, 8, 1, 2, 8, 8, num_classes=num_classes)

    small, large = vit(3, 32), vit(3).eval()
    nn.init.normal_(small.heads.head.weight)
    large.load_state_dict(torchvision.models.vision_transformer.interpolate_embeddings(48, 8, small.state_dict()))
    assert_same(fi.load_model(save(small.state_dict()), vit), large, 48)


@pytest.mark.parametrize(
    "options",
    [
        {"global_pool": "avg"},
        {"global_pool": "map"},
        {"qkv_bias": False},
        {"reg_tokens": 2},
        {"qk_norm": True},
        {"no_embed_class": True},
    ],
    ids=str,
)
def test_the_variant_that_a_file_reveals_is_built_trained_and_exported(options, save, cli, store, tmp_path):
    theirs = built("test_vit", img_size=32, num_classes=10, **options)
    file = save({"model": theirs.state_dict()})
    assert_same(fi.load_model(file, VIT), theirs)
    phase = {"epochs": 1, "size": 32, "batch": 100, "lr": 0.0}
    fi.train(
        store,
        fi.Recipe(arch=VIT, pretrained=str(file), ranks=1, precision="fp32", phases=[phase]),
        tmp_path / "run",
        device="cpu",
    )
    cli("export", tmp_path / "run", "--out", tmp_path / "out").ok()
    assert_same(timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True).eval(), theirs)


@pytest.mark.lengthy
def test_torchvisions_googlenet_renormalises_and_loses_its_auxiliary_heads(save):
    theirs = torchvision.models.googlenet(num_classes=3, transform_input=True, init_weights=False).eval()
    nn.init.normal_(theirs.fc.weight, std=1e4)
    file = save(theirs.state_dict())
    for ours in (fi.load_model(file, "googlenet"), start_from(file, "googlenet", 64)):
        assert ours.transform_input
        assert_same(ours, theirs, 64)
    assert not fi.load_model(save({"epoch": 1, "state_dict": theirs.state_dict()}), "googlenet").transform_input
    file = save(theirs.state_dict())
    assert not load_trained(file, "googlenet", given={"mean": (0.5,) * 3, "std": (0.5,) * 3}).network.transform_input


@pytest.mark.parametrize(("body", "head"), [("backbone.", "head.fc."), ("", "fc.1."), ("net.", "classifier.")])
def test_a_lone_classifier_of_another_name_is_the_head(body, head, save):
    theirs = built("test_resnet")
    state = {
        (head + name[3:] if name.startswith("fc.") else body + name): each for name, each in theirs.state_dict().items()
    }
    file = save({"state_dict": state, "meta": {"dataset_meta": {"classes": ("a", "b", "c")}}})
    assert_same(ours := fi.load_model(file, RESNET), theirs)
    assert ours.classes == list("abc")
    assert_same(start_from(file, RESNET), theirs)
    with pytest.raises(fi.UserError, match=r"neck\.weight"):
        fi.load_model(save(state | {"neck.weight": torch.ones(96, 96)}), RESNET)


def pretexts():
    body, mlp = built("test_resnet", num_classes=0), nn.Sequential(nn.Linear(96, 8), nn.ReLU(), nn.Linear(8, 3))
    return body, {
        "SimSiam": under("module.encoder.", body) | under("module.encoder.fc.", mlp) | under("module.predictor.", mlp),
        "BYOL": under("backbone.", body) | under("projector.", mlp),
        "DINO": under("backbone.", body) | under("head.mlp.", mlp),
        "a head of two layers": under("", body) | under("fc.", mlp),
        "no head": under("", body),
    }


@pytest.mark.parametrize("kind", pretexts()[1])
def test_a_backbone_gives_features_and_takes_a_new_head(kind, save, store, tmp_path):
    body, files = pretexts()
    file, picture = save({"state_dict": files[kind]}), Image.new("RGB", (32, 32), "red")
    assert_same(start_from(file, RESNET).forward_features, body.forward_features)
    (answer,) = fi.predict(picture, file, arch=RESNET, size=32, features=tmp_path / "f.npz", device="cpu")
    expected = body(torch.tensor([1.0, -1, -1]).view(1, 3, 1, 1).expand(1, 3, 32, 32)).detach()
    np.testing.assert_allclose(np.load(tmp_path / "f.npz")["features"], expected, rtol=1e-4, atol=1e-4)
    assert (answer.classes, answer.error) == ([], None)
    for score in (lambda: fi.evaluate(store, file, arch=RESNET), lambda: fi.predict(picture, file, arch=RESNET)):
        with pytest.raises(fi.UserError, match=r"has no head|does not fit"):
            score()


def test_a_masked_autoencoder_can_be_tuned_with_either_pooling(save):
    theirs = built("test_vit", img_size=32, num_classes=0)
    file = save({"model": theirs.state_dict() | {"mask_token": torch.ones(4), "decoder_pred.weight": torch.ones(4, 4)}})
    assert_same(fi.load_model(file, VIT), theirs)
    averaging = start_from(file, VIT, arch_options={"global_pool": "avg"})
    assert torch.equal(averaging.blocks[0].attn.qkv.weight, theirs.blocks[0].attn.qkv.weight)
    assert averaging.fc_norm.weight.eq(1).all()


def test_a_deeper_network_is_never_cut_down_to_fit(save):
    file = save(built("test_vit", img_size=32, depth=7).state_dict())
    for load in (lambda: fi.load_model(file, VIT), lambda: start_from(file, VIT)):
        with pytest.raises(fi.UserError, match=r"does not fit.*blocks\.6"):
            load()


def test_one_output_is_the_logit_of_the_second_class(save, tmp_path):
    theirs = tiny.resnet(1)
    nn.init.zeros_(theirs[7].weight), nn.init.constant_(theirs[7].bias, 2.0)
    file, options = save(theirs.state_dict()), {"arch": "tiny:resnet", "size": 16, "device": "cpu"}
    for number, name in enumerate(("no", "yes", "yes", "yes")):
        (tmp_path / "val" / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20)).save(tmp_path / "val" / name / f"{number}.png")
    answer, *_ = fi.predict(tmp_path / "val", file, features=tmp_path / "f.npz", **options)
    assert (answer.classes, answer.probabilities) == (["1", "0"], pytest.approx([0.8808, 0.1192], abs=1e-4))
    assert np.load(tmp_path / "f.npz")["features"].shape == (4, 16)
    assert (
        fi.evaluate(fi.pack(tmp_path / "val", tmp_path / "data", val_sizes=[16], workers=1), file, **options).top1 == 75
    )


class Declaring(nn.Module):
    """Its spare weights get no gradient but zero, so only weight decay moves them."""

    def __init__(self):
        super().__init__()
        self.token, self.plain = (nn.Parameter(torch.ones(4)) for _ in range(2))
        self.table, self.position_mlp = (nn.Linear(2, 2, bias=False) for _ in range(2))

    def no_weight_decay(self):
        return {"token", "tab*"}

    def no_weight_decay_keywords(self):
        return {"mlp"}

    def forward(self, logits):
        return logits + 0 * sum(each.sum() for each in self.parameters())


@pytest.mark.parametrize(
    "keys",
    [{}, {"decoupled_decay": True}, {"optimizer": "adamw"}, {"optimizer": "muon"}, {"optimizer": "torch:AdamW"}],
    ids=str,
)
def test_what_a_model_spares_from_weight_decay_is_spared(quick_train, keys, tmp_path):
    network = tiny.resnet(10).append(Declaring())
    quick_train(keys=keys | {"weight_decay": 0.1, "lr": 0.01}, network=network)
    trained = load_file(tmp_path / "run/model.safetensors")
    moved = [name for name, each in network[8].state_dict().items() if not torch.equal(trained[f"8.{name}"], each)]
    assert moved == ["plain"]


def test_a_backbone_in_eval_mode_trains_unless_it_is_frozen():
    def modes(network, **keys):
        recipe = fi.Recipe(ranks=1, phases=[{"epochs": 1, "size": 16, "batch": 2, "lr": 0.1}], **keys)
        with fi.user_code.supplying({"arch": lambda num_classes: network}) as references:
            model_for_run(recipe.replace(**references), list("abc"), 0, World(torch.device("cpu")))
        return [network[0][1].training, network[0][3].bn1.training, network[0][6].training]

    def whole():
        return nn.Sequential(tiny.resnet(8).eval(), nn.Linear(8, 3))

    assert modes(whole()) == modes(whole().eval()) == [True, True, True]
    assert modes(whole(), freeze="all-but-head") == [False, False, False]
    partly, chosen = whole(), whole().train()
    partly[0][1].requires_grad_(False), chosen[0][1].eval()
    assert modes(partly) == modes(chosen) == [False, True, True]


@pytest.mark.parametrize("arch", [VIT, "timm:test_efficientnet", "squeezenet1_1"])
def test_a_network_goes_from_its_library_to_an_export_unchanged(arch, tmp_path):
    pytest.importorskip("transformers")
    from benchmarks.owners import stages_passed

    assert list(stages_passed(arch, tmp_path))[-1] == "exports"
