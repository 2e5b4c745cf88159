import gc
import os
import signal
import tarfile
import urllib.request
from pathlib import Path

import aws
import loaded_kernels  # noqa: F401
import pytest
from hypothesis import HealthCheck, settings
from ranks import on_ranks
from support import SHARED, Outcome

import fastimagenet as fi
from fastimagenet.cli.app import main
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack
from fastimagenet.data.synthetic import draw_image_set
from fastimagenet.utils.console import show_messages

# Tests run two at a time and start processes of their own; idle OpenMP threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache" / "inductor")
# For those processes: the checkout itself, and the tiny networks beside this file.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[1]), str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)
# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
# With torch imported, the collector's default pace takes a fifth of the tests' time.
gc.set_threshold(50_000)

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process."""

    def run(*arguments):
        capsys.readouterr()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        for number, handler in handlers.items():
            signal.signal(number, handler)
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
def stores(shapes, tmp_path_factory):
    """The path of a store like `store` for each encoding, of the training and the validation images."""

    def packed(encoding):
        sizes, root = dict.fromkeys(("train", "val"), (16, 32, "full")), tmp_path_factory.mktemp(encoding)
        return pack(open_source(shapes), root, sizes, encoding=encoding, val_encoding=encoding).root

    return {encoding: packed(encoding) for encoding in ("jpeg", "blocks", "raw")}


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


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            import torch

            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    """Four ranks through three phases. On `store` the epochs have 4, 4, 4 and 7 steps."""
    path = tmp_path_factory.mktemp("recipe") / "tiny.toml"
    path.write_text(
        'arch = "tiny:troubled"\nranks = 4\nprecision = "fp32"\n'
        "[[phase]]\nepochs = 2\nsize = 16\nsource = 32\nbatch = 8\nlr = [0.05, 0.2]\nmin_scale = 0.5\n"
        "[[phase]]\nepochs = 1\nsize = 24\nlr = 0.1\n"
        '[[phase]]\nepochs = 1\nsize = 32\nsource = "full"\nbatch = 4\nlr = [0.05, 0]\nrect_val = true\n'
    )
    return path


@pytest.fixture(scope="session")
def photograph_store(photographs, shared, tmp_path_factory):
    from fastimagenet.data.sources.classes import read_class_list

    classes = read_class_list(shared / "labels/LOC_synset_mapping.txt")
    return pack(open_source(photographs), tmp_path_factory.mktemp("packed"), {"val": ["full"]}, classes=classes).root


@pytest.fixture(scope="session")
def moto():
    with aws.moto_server() as endpoint:
        yield endpoint


@pytest.fixture
def cloud(moto, monkeypatch, tmp_path):
    """A boto3 session on an empty moto, which is also all that the product can reach."""
    session = aws.use(monkeypatch, moto)
    urllib.request.urlopen(urllib.request.Request(f"{moto}/moto-api/reset", method="POST")).close()
    monkeypatch.setenv("FASTIMAGENET_SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return session


@pytest.fixture
def bucket(cloud):
    return cloud.resource("s3").create_bucket(Bucket="mine")


@pytest.fixture(scope="session")
def long_recipe(recipe):
    """For tests that step in: 63 steps on `store`, slow ones for as long as the file $GATE exists."""
    path = recipe.with_name("long.toml")
    path.write_text(recipe.read_text().replace("troubled", "unhurried").replace("epochs = 1", "epochs = 5"))
    return path


@pytest.fixture(scope="session")
def unbroken(store, long_recipe, tmp_path_factory):
    """The run folder of `long_recipe` on two local processes."""
    run = tmp_path_factory.mktemp("unbroken")
    on_ranks(2, "train", store, "--schedule", long_recipe, "--out", run, "--device", "cpu").ok()
    return run


@pytest.fixture
def exact_convolutions():
    import torch

    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture
def quick_train(store, recipe, tmp_path):
    """`fastimagenet.train` into a folder of `tmp_path`, for four epochs of two steps."""

    show_messages(True)  # pytest has a log handler, so `train` would not add its own
    short = {"ranks": 2, "size": 16, "source": 32, "batch": 25, "rect_val": False, "arch": "tiny:resnet"}

    def run(name="run", keys=None, device="cpu", **arguments):
        return fi.train(store, recipe, tmp_path / name, overrides=short | (keys or {}), device=device, **arguments)

    return run
