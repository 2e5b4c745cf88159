"""How a run chooses its path. On the CPU a trace by `make_fx` stands in for the graph, with real numerics."""

import json
import os
import signal
import time
from functools import partial

import pytest
import torch
from ranks import on_ranks
from support import FASTIMAGENET, assert_same_run, run
from torch import nn
from tracing import TracedPool, trace_in_place_of_capturing

from fastimagenet import Callback
from fastimagenet.training.kernels.resnet import fused_forward
from fastimagenet.training.optimizers.master_weights import Block, MasterWeights
from fastimagenet.training.self_check import SelfCheck
from fastimagenet.training.step import graphs, paths
from fastimagenet.training.step.all_reduce import AllReduce
from fastimagenet.training.step.step import Step

SETTINGS = ("optimizer=muon", "lr=0.01", "ema=0.9", "mixup=0.5", "epochs=1", "phase.2.size=16", "ranks=2")


@pytest.fixture(scope="module")
def command(store, recipe):
    settings = [f"--set={each}" for each in SETTINGS]
    return lambda out, *more: ("train", store, "--schedule", recipe, "--out", out, "--device=cpu", *settings, *more)


@pytest.fixture(scope="module")
def plain(command, tmp_path_factory):
    run = tmp_path_factory.mktemp("plain")
    on_ranks(2, *command(run)).ok()
    return run


def choice_in(run):
    return json.loads((run / "run.json").read_text())["starts"][-1]["step"]


def test_a_sound_and_faster_graph_is_taken_recorded_and_resumed_exactly(command, plain, tmp_path):
    said = on_ranks(2, *command(tmp_path), before=trace_in_place_of_capturing).ok().err
    assert said.count("The step runs as CUDA graphs, 2.0 times as fast as the plain one. It agrees") == 1
    assert_same_run(tmp_path, plain)
    chosen = choice_in(tmp_path)
    assert (chosen["captured"], chosen["checked"], chosen["notes"]) == (True, True, [])
    assert chosen["shapes"] == [
        {
            "size": size,
            "batch": batch,
            "compiled": False,
            "seconds": {"plain": 1.0, "captured": 0.5},
            "pass_seconds": {},
        }
        for size, batch in ((16, 8), (32, 4))
    ]
    assert not choice_in(plain)["captured"]

    (tmp_path / "model.safetensors").unlink()
    max(tmp_path.glob("checkpoints/*")).unlink()
    assert "Resuming at epoch 2" in on_ranks(2, *command(tmp_path), before=trace_in_place_of_capturing).ok().err
    assert_same_run(tmp_path, plain)


class FaultyPool(TracedPool):
    """On the last rank only, records the step with the fault that $FAULT names."""

    def record(self, work):
        step = work.func.__self__
        with pytest.MonkeyPatch.context() as patch:
            match os.environ["FAULT"] if step.world.rank == step.world.size - 1 else None:
                case "frozen rate":
                    patch.setattr(step.scalars, "rate", torch.tensor(0.001))
                case "frozen average":
                    patch.setattr(step.scalars, "average_weight", 0.9)
                case "stale weights":
                    patch.setattr(Block, "refresh_weights", lambda _: None)
                case "no overflow check":
                    patch.setattr(MasterWeights, "gradient_norm", lambda _: torch.zeros(()))
                    patch.setattr(step._statistics, "average", lambda *given: average(step, *given).nan_to_num())
                case "a lost layer":
                    patch.setattr(AllReduce, "_receive", partial(lose_a_layer, step, AllReduce._receive))
                case "hang":
                    time.sleep(600)
                case "error":
                    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
                case "SIGKILL" | "SIGUSR1" as name:
                    os.kill(os.getpid(), signal.Signals[name])
            return super().record(work)


def average(step, batches):
    return type(step._statistics).average(step._statistics, batches)


def lose_a_layer(step, receive, sent):
    receive(step._all_reduce, sent)
    block = step.weights.blocks[0]
    block.views(block.gradient)["3.conv1.weight"].zero_()


with_a_fault = partial(trace_in_place_of_capturing, pool=FaultyPool)


@pytest.mark.lengthy
@pytest.mark.parametrize("fault", ["frozen rate", "a lost layer"])
def test_one_ranks_wrong_graph_is_caught_and_the_run_ends_with_the_plain_weights(command, plain, tmp_path, fault):
    said = on_ranks(2, *command(tmp_path), before=with_a_fault, FAULT=fault).ok().err
    assert said.count("Warning: Training on the plain path, because the captured step disagreed") == 1
    assert_same_run(tmp_path, plain)
    assert not choice_in(tmp_path)["captured"]


@pytest.mark.lengthy
@pytest.mark.parametrize("fault", ["none", "frozen rate", "frozen average", "stale weights", "no overflow check"])
def test_the_check_tells_faults_from_rounding_in_half_precision(cli, command, tmp_path, monkeypatch, fault):
    with_a_fault(monkeypatch.setattr)
    monkeypatch.setenv("FAULT", fault)
    half = ("--half-on-cpu", "--set=precision=fp16", "--set=loss_scale=dynamic", "--set=size=8", "--set=batch=50")
    cli(*command(tmp_path, *half, "--set=ranks=1")).ok()
    assert choice_in(tmp_path)["captured"] == (fault == "none")


RESNET = ("--set=arch=tiny:stock", "--set=optimizer=sgd", "--set=size=8", "--set=batch=50", "--set=ranks=1")


def spoil(kernels, fault):
    """Return `fused_forward`, with a fault in each of those `kernels`."""

    def forward(network, images, folded):
        outputs = fused_forward(network, images, folded=folded)
        match fault if ("folded" if folded else "fused") in kernels else None:
            case "gradient":
                return outputs + 0.05 * (outputs - outputs.detach())
            case "no Triton":
                raise ImportError("No module named 'triton'")
            case "SIGKILL":
                os.kill(os.getpid(), signal.SIGKILL)
        return outputs

    return forward


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("faulty", "fault", "seconds", "taken", "objections"),
    [
        ((), None, {}, "folded", []),
        ((), None, {"folded": 0.35}, "fused", ["the folded ones are no faster"]),
        (
            (),
            None,
            {"torch": 0.1},
            "torch",
            ["the folded ones are no faster", "the fused ones are no faster"],
        ),
        (["folded"], "gradient", {}, "fused", ["folded kernels, because the step disagreed"]),
        (["folded", "fused"], "no Triton", {}, "torch", ["Triton does not run them here"] * 2),
    ],
    ids=["sound", "slower than fused", "slower than torch", "a wrong gradient", "no Triton"],
)
def test_kernels_are_taken_only_if_they_run_agree_and_are_faster(
    cli, command, tmp_path, monkeypatch, faulty, fault, seconds, taken, objections
):
    trace_in_place_of_capturing(monkeypatch.setattr, pass_seconds=seconds)
    monkeypatch.setattr(paths, "fused_forward", spoil(faulty, fault))
    captured, capture = [], Step._capture
    monkeypatch.setattr(
        Step, "_capture", lambda step, kinds: (captured.append(step.path.kernels), capture(step, kinds))
    )
    cli(*command(tmp_path, *RESNET)).ok()
    chosen = choice_in(tmp_path)
    assert (chosen["captured"], chosen["checked"], chosen["kernels"]) == (True, True, taken)
    assert all(objection in note for objection, note in zip(objections, chosen["notes"], strict=True))
    assert captured == ["folded"] * (fault == "gradient") + [taken]  # none only to be timed


def dying_on(*kernels):
    trace_in_place_of_capturing()
    paths.fused_forward = spoil(kernels, "SIGKILL")


@pytest.mark.lengthy
def test_each_crash_costs_only_the_path_that_it_happened_on(command, tmp_path):
    def start(out, *deadly):
        return on_ranks(1, *command(tmp_path / out, *RESNET), before=partial(dying_on, *deadly)).code

    assert [start("one", "folded") for _ in range(2)] == [-9, 0]
    assert [start("both", "folded", "fused") for _ in range(3)] == [-9, -9, 0]
    chosen = [choice_in(tmp_path / out) for out in ("one", "both")]
    assert [(each["captured"], each["kernels"]) for each in chosen] == [(True, "fused"), (True, "torch")]
    assert "without the folded kernels, because the last start failed" in chosen[0]["notes"][0]


def test_only_the_smallest_and_the_largest_shape_are_checked(cli, command, tmp_path, monkeypatch):
    trace_in_place_of_capturing(monkeypatch.setattr)
    checked, fault = [], SelfCheck.fault
    monkeypatch.setattr(SelfCheck, "fault", lambda check: checked.append(check._shape.size) or fault(check))
    cli(*command(tmp_path, "--set=batch=50", "--set=ranks=1", "--set=phase.1.size=24")).ok()
    assert ([each["size"] for each in choice_in(tmp_path)["shapes"]], checked) == ([24, 16, 32], [16, 32])


@pytest.mark.parametrize("option", ["--cuda-graphs", "--kernels=folded", "--compile=on --no-cuda-graphs"])
def test_no_option_trains_unchecked(cli, command, tmp_path, monkeypatch, option):
    if option == "--cuda-graphs":
        with_a_fault(monkeypatch.setattr)
        monkeypatch.setenv("FAULT", "frozen rate")
        option += " --kernels=torch"
    monkeypatch.setattr(paths, "fused_forward", spoil(["folded"], "gradient"))
    monkeypatch.setattr(paths, "compile_static", lambda function: lambda images: 1.1 * function(images))
    assert "disagreed with the plain step" in cli(*command(tmp_path / "asked", *RESNET, *option.split())).ok().err
    cli(*command(tmp_path / "plain", *RESNET, "--no-cuda-graphs")).ok()
    assert_same_run(tmp_path / "asked", tmp_path / "plain")


def with_a_late_penalty(network, batch):
    images = batch.images.requires_grad_()
    loss = torch.nn.functional.cross_entropy(network(images), batch.labels)
    return loss + batch.epoch.clamp(max=1) * torch.autograd.grad(loss, images, create_graph=True)[0].square().sum()


def test_second_derivatives_are_left_to_torch(quick_train, tmp_path):
    quick_train(keys={"arch": "tiny:bottlenecks", "epochs": 1}, objective=with_a_late_penalty, kernels="folded")
    chosen = choice_in(tmp_path / "run")
    assert (chosen["kernels"], "takes second derivatives" in chosen["notes"][0]) == ("torch", True)


@pytest.mark.parametrize(
    "change", [nn.Module.eval, lambda layer: layer.register_forward_hook(lambda *given: -given[2])]
)
@pytest.mark.parametrize("path", [{"kernels": "folded"}, {"kernels": "torch", "cuda_graphs": True}], ids=str)
def test_a_layer_that_a_callback_changes_ends_the_fast_path(quick_train, tmp_path, monkeypatch, capsys, change, path):
    class Change(Callback):
        def on_epoch_start(self, run):
            if run.epoch == 0:
                change(run.network.layer1[0].bn1)

    keys = {"arch": "tiny:stock", "size": 8, "epochs": 1}
    quick_train("plain", keys, callbacks=[Change()])
    if "cuda_graphs" in path:
        trace_in_place_of_capturing(monkeypatch.setattr)
    quick_train("fast", keys, callbacks=[Change()], **path)
    assert "a callback changed the layer 'layer1.0.bn1'" in capsys.readouterr().err
    assert_same_run(tmp_path / "fast", tmp_path / "plain")


def test_forced_kernels_need_a_network_and_options_that_suit_them(cli, command, tmp_path):
    cli(*command(tmp_path, "--kernels=folded")).refused("--kernels folded is for torchvision's ResNet")
    cli(*command(tmp_path, *RESNET, "--kernels=fused", "--compile=on")).refused("exclude each other")


def test_the_check_leaves_no_trace_in_a_layers_own_buffers(cli, command, tmp_path, monkeypatch):
    monkeypatch.setenv("HABIT", "average")
    small = ("--set=arch=tiny:habitual", "--set=size=8", "--set=batch=50", "--set=ranks=1")
    cli(*command(tmp_path / "plain", *small)).ok()
    trace_in_place_of_capturing(monkeypatch.setattr)
    cli(*command(tmp_path / "fast", *small)).ok()
    assert choice_in(tmp_path / "fast")["captured"]
    assert_same_run(tmp_path / "fast", tmp_path / "plain")


@pytest.mark.lengthy
def test_a_trial_that_hangs_ends_the_process(command, tmp_path):
    outcome = on_ranks(1, *command(tmp_path, "--timeout=2"), before=with_a_fault, FAULT="hang")
    assert (outcome.code, "has made no progress for 3 s, and is ending" in outcome.err) == (1, True)


def test_the_flags_force_and_forbid_it(cli, command, tmp_path, monkeypatch):
    trace_in_place_of_capturing(monkeypatch.setattr, captured_seconds=2.0)
    found = {}
    for flag in ("", "--cuda-graphs", "--no-cuda-graphs"):
        cli(*command(tmp_path / f"run{flag}", *flag.split(), "--set=size=8", "--set=batch=50")).ok()
        chosen = choice_in(tmp_path / f"run{flag}")
        found[flag] = chosen["captured"], chosen["checked"], chosen["notes"]
    assert found == {
        "": (False, False, ["Training without CUDA graphs, because they are no faster here."]),
        "--cuda-graphs": (True, True, []),
        "--no-cuda-graphs": (False, False, []),
    }


def test_a_launcher_passes_either_flag_on(cli, store, recipe):
    for flag in ("--cuda-graphs", "--no-cuda-graphs"):
        words = ("launch", "one-machine", "--dry-run", "--doctor", store, "--schedule", recipe, flag)
        assert flag in cli(*words).ok().out.split()


@pytest.mark.parametrize(
    ("habit", "phrase"),
    [
        ("count", "changes network.8.passes"),
        ("rebind", "changes network.8.level"),
        ("draw", "random numbers on the CPU"),
        ("draw alone", "changes network.8.chance"),
        ("count globally", "changes network.8._PASSES.0"),
        ("cache", "changes network.8.table"),
        pytest.param("read", "makes the host wait", marks=pytest.mark.gpu),
    ],
)
def test_a_network_that_cannot_be_captured_trains_plainly_and_says_why(
    cli, command, tmp_path, monkeypatch, habit, phrase
):
    monkeypatch.setenv("HABIT", habit)
    if habit != "read":
        monkeypatch.setattr(graphs, "GraphPool", TracedPool)
    device = "cuda" if habit == "read" else "cpu"
    said = cli(*command(tmp_path, "--set=arch=tiny:habitual", "--cuda-graphs", f"--device={device}")).ok().err
    (line,) = (line for line in said.splitlines() if "CUDA graphs" in line)
    assert phrase in line
    assert not choice_in(tmp_path)["captured"]


@pytest.mark.parametrize(
    ("fault", "status", "cause"), [("error", 71, "not permitted"), ("SIGKILL", -9, "died"), ("SIGUSR1", -10, "")]
)
@pytest.mark.lengthy
def test_the_start_after_a_failed_trial_is_plain_unless_it_was_stopped(command, plain, tmp_path, fault, status, cause):
    assert on_ranks(1, *command(tmp_path), before=with_a_fault, FAULT=fault).code == status
    on_ranks(2, *command(tmp_path), before=trace_in_place_of_capturing).ok()
    assert_same_run(tmp_path, plain)
    chosen = choice_in(tmp_path)
    assert chosen["captured"] == (not cause)
    notes = "".join(chosen["notes"])
    assert cause in notes if cause else "died" not in notes


@pytest.mark.gpu
@pytest.mark.parametrize("start", [("train",), ("launch", "one-machine", "--gpus=1", "--max-restarts=0")], ids=" ".join)
def test_a_real_capture_that_fails_leads_to_a_restart(store, recipe, tmp_path, start):
    words = (*start, store, "--schedule", recipe, "--out", tmp_path, "--set=arch=tiny:habitual")
    said = run(*FASTIMAGENET, *words, env=os.environ | {"HABIT": "synchronize"}).ok().err
    assert "Training on the plain path" in said or "makes the host wait" in said
    assert (tmp_path / "model.safetensors").exists()
