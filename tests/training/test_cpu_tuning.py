import json
import sys

import pytest
import torch
from ranks import on_ranks
from stepping import make_step
from support import assert_same_run, run
from torch import nn

from fastimagenet.training import cpu_tuning


def stage_processor(change=setattr, native=True, bf16_seconds=0.5):
    change(cpu_tuning, "has_native_bf16", lambda: native)
    change(cpu_tuning, "_seconds_a_pass", lambda *given: bf16_seconds if given[-1] == torch.bfloat16 else 1.0)


def dtypes_of(folder):
    return [start["settings"]["dtype"] for start in json.loads((folder / "run.json").read_text())["starts"]]


def test_only_half_precision_has_a_copy_of_the_weights():
    for precision, copies in (("fp32", []), ("bf16", ["matrix", "other"])):
        blocks = make_step("cpu", f"precision={precision}").weights.blocks
        assert [each.kind for each in blocks if each.weights.data_ptr() != each.master.data_ptr()] == copies


@pytest.mark.parametrize(
    ("precision", "native", "bf16_seconds", "dtype"),
    [
        ("fp16", True, 0.5, "bfloat16"),
        ("bf16", True, 0.9, "float32"),
        ("bf16", False, 0.5, "float32"),
        ("fp32", True, 0.5, "float32"),
    ],
)
def test_bf16_is_taken_where_it_is_native_and_faster(
    quick_train, tmp_path, monkeypatch, precision, native, bf16_seconds, dtype
):
    stage_processor(monkeypatch.setattr, native, bf16_seconds)
    quick_train(keys={"precision": precision})
    assert dtypes_of(tmp_path / "run") == [dtype]


@pytest.mark.parametrize(("first", "then"), [(0.5, 2.0), (2.0, 0.5)])
def test_a_resumed_run_keeps_its_precision_whatever_the_clock_says(quick_train, tmp_path, monkeypatch, first, then):
    stage_processor(monkeypatch.setattr, bf16_seconds=first)
    for name in ("unbroken", "run"):
        quick_train(name, {"precision": "fp16"})
    (tmp_path / "run/model.safetensors").unlink()
    max(tmp_path.glob("run/checkpoints/*")).unlink()
    stage_processor(monkeypatch.setattr, bf16_seconds=then)
    quick_train("run", {"precision": "fp16"})
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def only_the_first_has_bf16():
    cpu_tuning.has_native_bf16 = lambda: torch.distributed.get_rank() == 0


def test_ranks_on_different_processors_agree(store, recipe, tmp_path):
    words = ("train", store, "--schedule", recipe, "--out", tmp_path, "--device=cpu", "--set=precision=bf16")
    assert "Running in fp32" in on_ranks(2, *words, before=only_the_first_has_bf16).ok().err


class ThroughNumpy(nn.Linear):
    def forward(self, images):
        return super().forward(torch.from_numpy(images.mean((2, 3)).numpy()))


def test_a_network_that_fails_in_bf16_runs_in_fp32(quick_train, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_tuning, "has_native_bf16", lambda: True)
    quick_train(keys={"precision": "fp16", "init_bn0": False}, network=ThroughNumpy(3, 10))
    assert dtypes_of(tmp_path / "run") == ["float32"]


REUSE = """
import json, psutil, resource, torch
from fastimagenet.training.cpu_tuning import keeping_freed_memory

def page_faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(25_000_000)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

resident = psutil.Process().memory_info().rss
with keeping_freed_memory(torch.device("cpu")):
    faults = [page_faults() for _ in range(20)]
print(json.dumps([faults[0], min(faults), psutil.Process().memory_info().rss - resident]))
"""


def test_freed_memory_is_reused_during_a_run_and_returned_after_it():
    first, later, kept = run(sys.executable, "-c", REUSE).json()
    assert (later < first / 10, kept < 50e6) == (True, True)
