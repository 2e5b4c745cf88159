"""Parameters and multiply-adds: against published figures, and on networks that are hard to count."""

import json
import random

import numpy as np
import pytest
import timm
import torch
import torchvision
from support import assert_same_run
from torch import nn

import fastimagenet as fi
from fastimagenet.models.counting import count_network
from fastimagenet.training import provenance

CPU = torch.device("cpu")


def counted(network, size=8, device=CPU):
    figures = count_network(network.to(device), size, torch.float32, torch.device(device))
    return figures["parameters"], figures["multiply_adds"]


@pytest.mark.parametrize(
    "name",
    [
        *("resnet18", "mobilenet_v3_small"),
        *(pytest.param(name, marks=pytest.mark.lengthy) for name in ("resnet50", "swin_t", "vit_b_32")),
    ],
)
def test_torchvisions_published_figures(name):
    published = torchvision.models.get_model_weights(name).DEFAULT.meta
    parameters, multiply_adds = counted(torchvision.models.get_model(name), 224)
    assert (parameters, round(multiply_adds / 1e9, 3)) == (published["num_params"], published["_ops"])


@pytest.mark.parametrize(
    ("name", "millions", "billions"), [("deit_tiny_patch16_224", 5.72, 1.26), ("pit_ti_224", 4.85, 0.7)]
)
def test_timms_published_figures(name, millions, billions):
    """From its results/benchmark-infer-amp-nchw-pt113-cu117-rtx3090.csv. Without attention, DeiT's is 1.07."""
    parameters, multiply_adds = counted(timm.create_model(name), 224)
    assert round(parameters / 1e6, 2) == millions and multiply_adds / 1e9 == pytest.approx(billions, abs=0.01)


class Attends(nn.Module):
    """64 tokens of width 16. In eval mode torch would run the whole layer as one operation."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(3, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, images):
        return self.layer(self.embed(images.flatten(2).mT)).mean(1)


def test_attention_is_counted(device):
    tokens, width = 64, 16
    linear = tokens * (3 * width + 4 * width * width + 2 * width * 32)
    assert counted(Attends(), device=device)[1] == linear + 2 * tokens * tokens * width
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.cuda.flash_sdp_enabled()


def test_networks_that_are_hard_to_count():
    def never(*_):
        raise AssertionError("compiled")

    def linear(*more):
        return nn.Sequential(nn.Flatten(), nn.Linear(192, 4, bias=False), *more)

    assert counted(linear(nn.BatchNorm1d(4, affine=False, track_running_stats=False))) == (768, 768)
    assert counted(torch.compile(linear(), backend=never)) == (768, 768)
    assert counted(linear(), size=9) == (768, None)
    assert counted(linear(nn.LSTM(4, 4)))[1] is None


class Restless(nn.Sequential):
    """Each call, in either mode, changes all later ones."""

    def __init__(self, num_classes):
        super().__init__(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, num_classes))
        self.calls = 0
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, images):
        self.calls += 1
        self.seen += 1
        noise = random.random() + np.random.rand() + torch.rand(())
        return super().forward(images) * (1 + self.calls / 10 + self.seen.item() / 10 + noise)


def test_counting_draws_no_number_and_keeps_each_layers_mode():
    network = Restless(3)
    network[1].eval()
    before = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()
    assert counted(network) == (39, 36)
    assert (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()) == before
    assert [each.training for each in network.modules()] == [True, True, False, True]


def test_a_run_records_them_and_is_the_run_that_it_would_be_without(cli, store, recipe, tmp_path, monkeypatch):
    keys = {"arch": f"{__name__}:Restless"}
    fi.train(store, recipe, tmp_path / "counted", overrides=keys, device="cpu")
    monkeypatch.setattr(provenance, "count_network", lambda *_: None)
    fi.train(store, recipe, tmp_path / "plain", overrides=keys, device="cpu")
    assert_same_run(tmp_path / "counted", tmp_path / "plain")
    ours, plain = cli("report", tmp_path / "counted", tmp_path / "plain", "--json").json()
    classes = len(fi.load_model(tmp_path / "counted", keys["arch"]).classes)
    assert (ours["parameters"], ours["multiply_adds"], plain["parameters"]) == (13 * classes, 12 * classes, None)
    (start,) = json.loads((tmp_path / "counted/run.json").read_text())["starts"]
    records = map(json.loads, (tmp_path / "counted/metrics.jsonl").read_text().splitlines())
    steps = {each["phase"]: each["step"] for each in records if each["kind"] == "epoch"}
    assert start["steps_per_epoch"] == [*steps.values()]
