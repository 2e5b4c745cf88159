"""Whole runs on real photographs."""

import tarfile

import pytest
from support import FASTIMAGENET, rows_of, run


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
