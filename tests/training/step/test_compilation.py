"""The fast modes of the step, each against the eager step, through a recipe's changes of size, batch and rate."""

import json
import os
import shutil
import sys
import types

import pytest
import torch
import torchvision
from ranks import on_ranks
from safetensors.torch import load_file
from stepping import make_step
from support import assert_same_run
from torch._dynamo.utils import counters
from torchvision.models.resnet import BasicBlock

from fastimagenet.recipe import plan_epochs
from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.checkpoint import snapshot
from fastimagenet.training.data import shards_of
from fastimagenet.training.preflight import Shape
from fastimagenet.training.step import compilation, compiling
from fastimagenet.training.step.compiling import CompileCosts, Compiling, Estimate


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


@pytest.mark.lengthy
def test_compiled_updates_are_the_eager_ones_and_compile_once_a_shape(cli, command, assert_same_model, tmp_path):
    cli(*command("eager", "--device", "cpu")).ok()
    assert not counters["stats"]["unique_graphs"]
    assert cli(*command("compiled", "--device", "cpu", "--compile", "on")).ok().err.count("Compiled for") == 2
    assert_same_model("compiled", "eager")
    assert counters["stats"]["unique_graphs"] == 2  # one for each shape: none for a rate or for validation
    assert not counters["graph_break"]
    assert RunFolder(tmp_path / "compiled").read_metrics()[0]["seconds"]["compile"] > 0

    torch.compiler.reset()
    counters.clear()
    cli(*command("again", "--device", "cpu", "--compile", "on")).ok()
    assert counters["inductor"]["fxgraph_cache_hit"] and not counters["inductor"]["fxgraph_cache_miss"]


@pytest.mark.slow
def test_compiled_updates_are_the_eager_ones_under_ddp(command, assert_same_model):
    for mode in ("off", "on"):
        on_ranks(2, *command(mode, "--device", "cpu", "--set", "arch=tiny:wide", "--compile", mode)).ok()
    assert_same_model("on", "off")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("graphs", [("--no-cuda-graphs",), ()], ids=["compiled", "graphs"])
def test_fast_modes_on_a_gpu(cli, command, assert_same_model, precision, graphs):
    cli(*command("eager", "--set", f"precision={precision}", "--no-cuda-graphs")).ok()
    assert (
        "Warning: Training"
        not in cli(*command("fast", "--set", f"precision={precision}", "--compile", "on", *graphs)).ok().err
    )
    assert_same_model("fast", "eager", 1e-3 if precision == "fp32" else 1e-2)


@pytest.fixture
def auto(cli, command, monkeypatch, tmp_path):
    """Runs `--compile auto` with an empty cache and on a staged clock, since a tiny network never repays compiling."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    probes = []

    def run(out, eager, compiled, cost=100, compiler=lambda function: function):
        def compile_in_a_staged_time(self, shape):
            really_compile(self, shape)
            counters["inductor"]["fxgraph_cache_miss"] += 1
            return cost

        def seconds(shape, step):
            return compiled if (shape.batch, shape.size) in step.forward.compiled_shapes else eager

        with monkeypatch.context() as patch:
            patch.setattr(compilation, "compile_static", compiler)
            patch.setattr(Compiling, "_compile", compile_in_a_staged_time)
            patch.setattr(Shape, "seconds_a_step", seconds)
            patch.setattr(CompileCosts, "probe", lambda _, shape: probes.append(shape) or Estimate(cost, 0.3))
            said = cli(*command(out, "--device", "cpu", "--compile", "auto")).ok().err
        shapes = json.loads((tmp_path / out / "run.json").read_text())["starts"][0]["step"]["shapes"]
        return [shape["size"] for shape in shapes if shape["compiled"]], said, len(probes)

    really_compile = Compiling._compile
    return run


@pytest.mark.parametrize(
    ("eager", "compiled", "kept", "phrase", "probes"),
    [
        (1, 0.5, [], "Not compiling", 0),  # 8 steps at 16 pixels, and 7 at 32
        (100, 50, [16, 32], "saves 50%", 1),
        (100, 87, [16], "32 pixels: 700 s of training would not repay", 1),
        (100, 120, [], "no faster", 1),
    ],
)
def test_auto_compiles_where_it_pays(auto, eager, compiled, kept, phrase, probes):
    sizes, said, probed = auto("run", eager, compiled)
    assert (sizes, probed) == (kept, probes)
    assert phrase in said


def test_auto_goes_by_what_the_cache_holds(auto, tmp_path):
    auto("long", 100, 50)
    assert auto("short", 1, 0.5)[0] == [16, 32]
    shutil.rmtree(tmp_path / "cache")
    assert auto("short-again", 1, 0.5)[0] == []


def test_auto_drops_compiled_code_that_is_wrong_or_fails(cli, command, auto, tmp_path):
    def fail(*_):
        raise torch._dynamo.exc.TorchDynamoException("no compiler")

    cli(*command("plain", "--device", "cpu")).ok()
    for out, compiler, phrase in (
        ("wrong", lambda function: lambda images: 1.1 * function(images), "the compiled step disagreed"),
        ("failing", lambda _: fail, "torch.compile failed: no compiler"),
    ):
        sizes, said, _ = auto(out, 100, 50, compiler=compiler)
        assert (sizes, said.count(phrase)) == ([], 1)
        assert_same_run(tmp_path / out, tmp_path / "plain")
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)


@pytest.mark.lengthy
def test_the_probe_compiles_one_repeated_block_and_is_remembered(device, monkeypatch, tmp_path):
    monkeypatch.setattr(compiling, "cache_location", lambda: tmp_path)
    compiled = []
    monkeypatch.setattr(
        compiling, "compile_static", lambda each: compiled.append(each) or torch.compile(each, backend="aot_eager")
    )
    step = make_step(device, network=torchvision.models.resnet18(num_classes=10))
    shape = Shape(plan_epochs(step.recipe, 100)[0], shards_of(0, 1, 1, 4))
    before = snapshot(step.state())
    assert CompileCosts(step, False).known(shape) is None
    estimate = CompileCosts(step, False).probe(shape)
    assert isinstance(compiled[-1], BasicBlock)
    assert (estimate.seconds > 0, estimate.saving < 1) == (True, True)
    assert CompileCosts(step, False).known(shape) == estimate
    torch.testing.assert_close(snapshot(step.state()), before, rtol=0, atol=0)


def test_the_cache_is_in_the_users_cache_folder_unless_they_chose_one(monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for before, after in ((default_cache_dir(), tmp_path / "fastimagenet/inductor"), (tmp_path / "mine",) * 2):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(before))
        compilation.compile_static(abs)
        assert cache_dir() == str(after)


@pytest.mark.lengthy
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
