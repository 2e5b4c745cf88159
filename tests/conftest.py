import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import SHARED, Outcome

from fastimagenet.cli.app import main
from fastimagenet.sources import open_source
from fastimagenet.sources.synthetic import draw_image_set
from fastimagenet.store.pack import pack

# Tests run two at a time and start processes of their own; idle OpenMP threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# For those processes: the checkout itself, and the tiny networks beside this file.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Class folders, never to be changed: 10 classes, with 100 training and 30 validation images."""
    root = tmp_path_factory.mktemp("shapes")
    draw_image_set(root, train_per_class=10, val_per_class=3, short_side=48)
    return root


@pytest.fixture(scope="session")
def store(shapes, tmp_path_factory):
    """The path of `shapes` packed at 16, 32 and full, never to be changed."""
    sizes = [16, 32, "full"]
    return pack(open_source(shapes), tmp_path_factory.mktemp("store"), {"train": sizes, "val": sizes}).root


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip(f"the real data is not at {SHARED}; FASTIMAGENET_TEST_DATA names another place")
    return SHARED


@pytest.fixture(scope="session")
def photographs(shared, tmp_path_factory):
    """200 unresized ImageNet photographs in val/<wnid>/."""
    root = tmp_path_factory.mktemp("photographs")
    with tarfile.open(shared / "imagenet-originals.tar") as archive:
        archive.extractall(root, filter="data")
    return root / "imagenet-originals"
