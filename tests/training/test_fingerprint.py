"""What the record of an object from Python notices, and what it leaves alone."""

import sys

import pytest
import torch
import torchvision
from support import run

from fastimagenet.models.initialise import looks_trained
from fastimagenet.training.code_record import Fingerprint, digest_of_tensors
from fastimagenet.user_code import file_digests

SCRIPT = """
import argparse, dataclasses, logging, time, torch, numpy as np
args = argparse.Namespace(smoothing=0.1, workers=4)
log, started, table, weights = logging.getLogger("mine"), time.time(), np.arange(3), torch.ones(3)

CFG, beta = {"gain": 1.5, "seed": 1}, torch.distributions.Beta(0.2, 0.2)
pairs, column = [(str(n), n) for n in range(2000)], torch.ones(2, 2)[:1, 0]

@dataclasses.dataclass(slots=True)
class Config:
    power: int = 2

class Base(torch.nn.Module):
    margin = 0.5
    @staticmethod
    def soften(x): return x.tanh()
    @property
    def shift(self): return 7

@torch.no_grad()
def helper(x, options, scale=3):
    if x.ndim in {1, 2}:
        x = x.sum(dim=0)
        x = x + 1
    return [each * options.smoothing * scale for each in x]

class Loss(Base):
    def __init__(self):
        super().__init__()
        self._hooks = []
        self.config, self.inner, self.kinds = Config(), torch.nn.CrossEntropyLoss(reduction="mean"), {"p", "q", "r"}
    def forward(self, network, batch):
        log.info("step", CFG["gain"], beta.sample(), pairs, column)
        return helper(self.soften(batch), args) ** self.config.power + self.margin + self.shift + table + weights

root = Loss()
"""


def recorded(script):
    exec(compile(script, "<cell>", "exec", dont_inherit=True), names := {"__name__": "__main__"})
    fingerprint = Fingerprint(names["root"])
    return fingerprint.parts() | {"tensors": digest_of_tensors(fingerprint.tensors)}


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("smoothing=0.1", "smoothing=0.2", "the value of args"),
        ("arange(3)", "arange(1, 4)", "the value of table"),
        ("ones(3)", "zeros(3)", "tensors"),
        ("Config()", "Config(3)", "its settings"),
        ('"mean"', '"sum"', "its settings"),
        ('"q"', '"s"', "its settings"),
        ("margin = 0.5", "margin = 0.6", "the code of Base"),
        ("tanh", "sigmoid", "the code of Base.soften"),
        ("return 7", "return 8", "the code of Base.shift"),
        ("scale=3", "scale=4", "the code of helper"),
        ("dim=0", "axis=0", "the code of helper"),
        ("        x = x + 1", "    x = x + 1", "the code of helper"),
        ("each * options", "each + options", "the code of helper"),
        ("1.5", "2.5", "the value of CFG"),
        ("range(2000)", "range(1, 2001)", "the value of pairs"),
        ("Beta(0.2", "Beta(0.4", "tensors"),
        ('"seed": 1', '"seed": 2', None),
        ("workers=4", "workers=8", None),
        ("x = x + 1", "x = (x + 1)  # and so on", None),
        ("import argparse", "\n\nimport argparse", None),
    ],
)
def test_an_edit_shows_under_its_own_name(old, new, part):
    before, after = recorded(SCRIPT), recorded(SCRIPT.replace(old, new))
    assert before.keys() == after.keys()
    assert [name for name in before if before[name] != after[name] and "__init__" not in name] == [part] * bool(part)


@pytest.mark.lengthy
def test_another_process_finds_the_same(monkeypatch):
    more = "from fastimagenet.training.code_record import Fingerprint\nprint(Fingerprint(root).parts())"
    found = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        found.add(run(sys.executable, "-c", SCRIPT + more).ok().out)
    assert len(found) == 1


@pytest.mark.parametrize("arch", ["resnet18", "mobilenet_v3_small", "squeezenet1_1", "shufflenet_v2_x0_5"])
def test_fresh_weights_do_not_look_trained(arch):
    torch.manual_seed(0)
    modules = torchvision.models.get_model(arch).modules()
    assert not any(looks_trained(module, each) for module in modules for each in module.parameters(recurse=False))


@pytest.mark.slow
def test_published_weights_look_trained_without_their_norms():
    import timm

    layers = [each for each in timm.create_model("resnet18.a1_in1k", True).modules() if type(each) is torch.nn.Conv2d]
    assert sum(looks_trained(layer, layer.weight) for layer in layers) > len(layers) / 2


def test_another_pythons_packages_are_no_code_of_the_users(tmp_path, monkeypatch):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "borrowed.py").write_text("import borrowed_too\nLONG = " + " + ".join(["len('')"] * 500))
    (packages / "borrowed_too.py").touch()
    monkeypatch.syspath_prepend(packages)
    assert list(file_digests("borrowed:LONG")) == ["borrowed.py"]
