"""Whole runs on real photographs."""

import tarfile

import numpy as np
import pytest
from support import FASTIMAGENET, rows_of, run


@pytest.mark.lengthy
def test_a_small_network_reaches_67_percent_and_names_the_classes_rightly(cli, shared, tmp_path):
    """Seeds give 70 to 72%. A rate that never falls gives 55%, and training images that are upside down 51%."""
    with tarfile.open(shared / "imagenette-96.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    images, data, out = (tmp_path / name for name in ("imagenette-96", "data", "run"))
    cli("prep", "resize-imagenet", images, data, "--for", "imagenette-cpu").ok()
    cli("train", data, "--schedule=imagenette-cpu", "--set=arch=tiny:five_layers", "--out", out, "--device=cpu").ok()
    top1 = rows_of(out)[-1].top1
    assert top1 >= 67

    # Labels that are in the same wrong order in both splits would score as well, so the folders' names judge too.
    answers = cli("predict", images / "val", "--weights", out, "--arch=tiny:five_layers", "--device=cpu", "--json")
    right = [each["classes"][0] == each["file"].split("/")[-2] for each in answers.json()]
    assert (len(right), 100 * np.mean(right)) == (1978, pytest.approx(top1, abs=1))


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "hardware",
    [("--procs", "2"), pytest.param(("--gpus", "1", "--set", "precision=fp16"), marks=pytest.mark.gpu)],
    ids=["cpu", "cuda"],
)
def test_imagenette_reaches_62_percent(cli, shared, tmp_path, hardware):
    with tarfile.open(shared / "imagenette-96.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    cli("prep", "resize-imagenet", tmp_path / "imagenette-96", tmp_path / "data", "--for", "imagenette-cpu").ok()
    train = (tmp_path / "data", "--schedule", "imagenette-cpu", "--out", tmp_path / "run")
    print(run(*FASTIMAGENET, "launch", "one-machine", *hardware, *train).ok().out)
    assert rows_of(tmp_path / "run")[-1].top1 >= 62


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_blocks_train_to_the_accuracy_of_raw_pixels(cli, shared, tmp_path):
    top1 = {"blocks": [], "raw": []}
    for encoding, results in top1.items():
        data = tmp_path / encoding
        source = shared / "imagenette-96.tar.gz"
        cli("prep", "resize-imagenet", source, data, "--for", "imagenette-cpu", "--encoding", encoding).ok()
        for seed in range(3):
            train = (data, "--schedule", "imagenette-cpu", "--seed", seed, "--out", tmp_path / f"{encoding}-{seed}")
            run(*FASTIMAGENET, "launch", "one-machine", "--procs", "2", *train).ok()
            results.append(rows_of(train[-1])[-1].top1)
    print(top1)
    assert min(top1["blocks"]) >= 60
    assert abs(np.mean(top1["blocks"]) - np.mean(top1["raw"])) <= max(map(np.ptp, top1.values()))
