"""The fast modes of the step, each against the eager step, through a recipe's changes of size, batch and rate."""

import itertools
import os
import sys
import types

import pytest
import torch
from ranks import on_ranks
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from fastimagenet.results.run_folder import RunFolder
from fastimagenet.training import rehearsal
from fastimagenet.training.step import compilation


@pytest.fixture
def command(store, recipe, tmp_path):
    """Two shapes, with dropout, accumulation and rectangular validation."""
    settings = ("--set", "arch=tiny:resnet", "--set", "phase.2.size=16", "--set", "epochs=1")
    return lambda out, *more: ("train", store, "--schedule", recipe, "--out", tmp_path / out, *settings, *more)


@pytest.fixture
def assert_same_model(tmp_path):
    def check(first, second, tolerance=2e-5):
        models = (load_file(tmp_path / name / "model.safetensors") for name in (first, second))
        torch.testing.assert_close(*models, rtol=tolerance, atol=tolerance)

    return check


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    torch.compiler.reset()
    counters.clear()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def test_compiled_updates_are_the_eager_ones_and_compile_once_a_shape(cli, command, assert_same_model, tmp_path):
    cli(*command("eager", "--device", "cpu")).ok()
    assert not counters["stats"]["unique_graphs"]
    assert cli(*command("compiled", "--device", "cpu", "--compile", "on")).ok().err.count("Compiled for") == 2
    assert_same_model("compiled", "eager")
    assert counters["stats"]["unique_graphs"] == 3  # two shapes and the update: none for a rate or for validation
    assert not counters["graph_break"]
    assert RunFolder(tmp_path / "compiled").read_metrics()[0]["seconds"]["compile"] > 0

    torch.compiler.reset()
    counters.clear()
    cli(*command("again", "--device", "cpu", "--compile", "on")).ok()
    assert counters["inductor"]["fxgraph_cache_hit"] and not counters["inductor"]["fxgraph_cache_miss"]


def test_compiled_updates_are_the_eager_ones_under_ddp(command, assert_same_model):
    for choice in ("off", "on"):
        on_ranks(2, *command(choice, "--device", "cpu", "--set", "arch=tiny:wide", "--compile", choice)).ok()
    assert_same_model("on", "off")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("graphs", [(), ("--cuda-graphs",)], ids=["compiled", "graphs"])
def test_fast_modes_on_a_gpu(cli, command, assert_same_model, precision, graphs):
    cli(*command("eager", "--set", f"precision={precision}")).ok()
    cli(*command("fast", "--set", f"precision={precision}", "--compile", "on", *graphs)).ok()
    assert_same_model("fast", "eager", 1e-3 if precision == "fp32" else 1e-2)
    assert not counters["inductor"]["cudagraph_skips"]


def test_the_compiled_update_skips_and_rounds_as_the_eager_one(device):
    from stepping import advance, batches, make_step

    states = []
    for compiled in (False, True):
        step = make_step(device, "precision=fp16", compiled_update=compiled)
        good = batches(device, torch.float16)
        bad = next(good)._replace(images=next(good).images * float("inf"))
        states.append(advance(step, 3, feed=itertools.chain([bad], good)))
        assert all(torch.equal(block.weights, block.master.to(block.weights.dtype)) for block in step.weights.blocks)
    assert states[0]["scale.skipped"] == 1
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("eager", "compiled", "kept", "phrase"),
    [(1, 0.5, set(), "Not compiling"), (100, 50, {(8, 16), (4, 32)}, "saves 50%"), (100, 120, set(), "no faster")],
)
def test_auto_compiles_where_it_pays(cli, command, monkeypatch, eager, compiled, kept, phrase):
    """On a staged clock, since a tiny network never repays compiling."""
    steps = []

    def staged_seconds(self, phase):
        steps.append(self._step)
        return compiled if (phase.batch, phase.size) in self._step.forward.compiled_shapes else eager

    monkeypatch.setattr(rehearsal.Rehearsal, "_train", staged_seconds)
    monkeypatch.setattr(compilation, "compile_static", lambda function, **_: function)
    assert phrase in cli(*command("run", "--device", "cpu", "--compile", "auto")).ok().err
    assert steps[0].forward.compiled_shapes == kept


def test_the_cache_is_in_the_users_cache_folder_unless_they_chose_one(monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for before, after in ((default_cache_dir(), tmp_path / "fastimagenet/inductor"), (tmp_path / "mine",) * 2):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(before))
        compilation.compile_static(abs)
        assert cache_dir() == str(after)


def test_what_cannot_compile_is_explained(cli, command, tmp_path):
    cli(*command("run", "--device", "cpu", "--compile", "on", "--cuda-graphs")).refused("needs a GPU")
    without_compiler = {"PATH": tmp_path, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    on_ranks(1, *command("run", "--device", "cpu", "--compile", "on"), **without_compiler).refused("--compile off")


APEX = ("--set", "optimizer=apex-sgd")


@pytest.mark.gpu
def test_real_apex_updates_are_the_eager_ones(cli, command, assert_same_model):
    pytest.importorskip("amp_C", reason="needs NVIDIA apex, built with its CUDA extensions")
    cli(*command("eager")).ok()
    cli(*command("apex", *APEX)).ok()
    assert_same_model("apex", "eager", 1e-3)


def test_our_side_of_apex_with_torchs_sgd_in_its_place(cli, command, assert_same_model, tmp_path, monkeypatch):
    """apex builds only for CUDA. Its FusedSGD takes the same arguments and keeps the same state."""
    (tmp_path / "apex").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "apex.optimizers", types.SimpleNamespace(FusedSGD=torch.optim.SGD))
    half = ("--device", "cpu", "--half-on-cpu", "--set", "precision=fp16")
    cli(*command("eager", *half)).ok()
    cli(*command("with-apex", *half, *APEX)).ok()
    assert_same_model("with-apex", "eager", 2e-3)


def test_a_missing_or_unrelated_apex_explains_itself(cli, command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "apex", None)
    cli(*command("run", *APEX)).refused("not installed", "github.com/NVIDIA/apex", "optimizer=sgd")
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex/__init__.py").write_text("from pyramid.session import UnencryptedCookieSessionFactoryConfig\n")
    monkeypatch.syspath_prepend(os.fspath(tmp_path))
    monkeypatch.delitem(sys.modules, "apex")
    cli(*command("run", *APEX)).refused("unrelated PyPI package")
