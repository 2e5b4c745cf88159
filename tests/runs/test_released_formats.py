"""tests/format-1 holds a store and a run as format 1 was first written. Never regenerate them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT

from fastimagenet import Loader

STORE, RUN = ROOT / "tests/format-1/store", ROOT / "tests/format-1/run"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RUN, tmp_path / "run")


def test_the_store_opens_whole(cli, tmp_path):
    store = shutil.copytree(STORE, tmp_path / "store")
    info = cli("prep", "info", store, "--json").json()
    assert (info["splits"], info["sizes"], len(info["classes"])) == ({"train": 20, "val": 10}, [16], 10)
    cli("prep", "verify", store).ok()
    with Loader(store, "val", size=14, batch=10) as loader:
        assert [labels.tolist() for _, labels in loader] == [list(range(10))]


def test_the_run_reads_and_scores_as_it_did(cli, run):
    assert cli("report", run, "--json").json()[0]["best_top5"] == 80
    score = cli("evaluate", STORE, "--weights", run, "--arch", "tiny:resnet", "--device", "cpu", "--json").json()
    assert (score["top1"], score["top5"]) == (20, 80)
    assert "already finished" in cli("train", STORE, "--schedule", run / "schedule.toml", "--out", run).ok().err


def test_the_checkpoint_resumes_to_the_weights_that_it_led_to(cli, run):
    (run / "model.safetensors").unlink()
    (run / "checkpoints/epoch-00003-step-0000000.safetensors").unlink()
    resumed = cli("train", STORE, "--schedule", RUN / "schedule.toml", "--out", run, "--device", "cpu").ok()
    assert "Resuming at epoch 2" in resumed.err
    torch.testing.assert_close(load_file(run / "model.safetensors"), load_file(RUN / "model.safetensors"))
