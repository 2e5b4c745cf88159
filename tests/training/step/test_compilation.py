"""The fast modes of the step, each against the eager step, through a recipe's changes of size, batch and rate."""

import json
import os
import sys
import types

import pytest
import torch
from ranks import on_ranks
from safetensors.torch import load_file
from support import assert_same_run
from torch._dynamo.utils import counters

from fastimagenet.runs.run_folder import RunFolder
from fastimagenet.training.preflight import StepShape
from fastimagenet.training.self_check import SelfCheck
from fastimagenet.training.step import paths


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
    """Runs `--compile auto` on a staged clock, since a tiny network never trains long enough to be compiled."""

    def run(out, eager, compiled, compiler=lambda function: function):
        def seconds(shape, step):
            return compiled if (shape.batch, shape.size) in step.path.compiled else eager

        with monkeypatch.context() as patch:
            patch.setattr(paths, "compile_static", compiler)
            patch.setattr(StepShape, "seconds_a_step", seconds)
            said = cli(*command(out, "--device", "cpu", "--compile", "auto")).ok().err
        shapes = json.loads((tmp_path / out / "run.json").read_text())["starts"][0]["step"]["shapes"]
        return [shape["size"] for shape in shapes if shape["compiled"]], said

    return run


@pytest.mark.parametrize(
    ("eager", "compiled", "tried", "kept", "phrase"),
    [
        (200, 100, 0, [], "Not compiling for 16, 32 pixels"),  # 8 steps at 16 pixels, and 7 at 32
        (240, 120, 1, [16], "Not compiling for 32 pixels"),
        (300, 150, 2, [16, 32], "Compiled for"),
        (300, 360, 2, [], "no faster"),
    ],
)
def test_auto_compiles_what_trains_for_half_an_hour_and_keeps_it_if_faster(auto, eager, compiled, tried, kept, phrase):
    sizes, said = auto("run", eager, compiled)
    assert (said.count("Compiled for"), sizes) == (tried, kept)
    assert phrase in said


def test_auto_drops_compiled_code_that_is_wrong_or_fails(cli, command, auto, tmp_path):
    def fail(*_):
        raise torch._dynamo.exc.TorchDynamoException("no compiler")

    cli(*command("plain", "--device", "cpu")).ok()
    for out, compiler, phrase in (
        ("wrong", lambda function: lambda images: 1.1 * function(images), "the compiled step disagreed"),
        ("failing", lambda _: fail, "torch.compile failed: no compiler"),
    ):
        sizes, said = auto(out, 300, 150, compiler=compiler)
        assert (sizes, said.count(phrase)) == ([], 1)
        assert_same_run(tmp_path / out, tmp_path / "plain")


def test_a_self_check_that_runs_out_of_memory_costs_only_the_compiling(cli, command, monkeypatch):
    def fault(_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(paths, "compile_static", lambda function: function)
    monkeypatch.setattr(SelfCheck, "fault", fault)
    words = command("run", "--device", "cpu", "--compile", "on")
    assert "The next start of this run takes the next path down" in cli(*words).err
    assert "Training on the plain path" in cli(*words).ok().err


def test_the_cache_is_in_the_users_cache_folder_unless_they_chose_one(monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for before, after in ((default_cache_dir(), tmp_path / "fastimagenet/inductor"), (tmp_path / "mine",) * 2):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(before))
        paths.compile_static(abs)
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
    cli(*command("run", *APEX)).refused(
        "not installed", "No module named 'apex", "github.com/NVIDIA/apex", "optimizer=sgd"
    )
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex/__init__.py").write_text("from pyramid.session import UnencryptedCookieSessionFactoryConfig\n")
    monkeypatch.syspath_prepend(os.fspath(tmp_path))
    monkeypatch.delitem(sys.modules, "apex")
    cli(*command("run", *APEX)).refused("No module named 'pyramid'", "unrelated PyPI package")
