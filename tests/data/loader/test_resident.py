"""What the resident and auto loaders hold, when they free it, and what auto does with a path that is wrong."""

import dataclasses
import gc
import json
import sys
import threading
import weakref
from functools import partial

import pytest
import torch
from support import assert_same_run, difference, wait_until

import fastimagenet as fi
from fastimagenet.data import loader as loader_package
from fastimagenet.data.loader import gpu_renderer, prefetch
from fastimagenet.data.loader.gpu_renderer import GpuRenderer, ImageCache
from fastimagenet.data.loader.plans import Place, TrainingPlanner
from fastimagenet.data.loader.prefetch import Prefetcher
from fastimagenet.data.loader.renderer import PhaseGroup, Renderer
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import Normalisation, Transfer, transfer_to
from fastimagenet.data.store.reader import Store
from fastimagenet.training.preflight import Preflight
from fastimagenet.utils.console import show_messages


class Phases:
    """A prefetcher for phases that read these sizes of the store in blocks, with room for the sizes `room`."""

    def __init__(self, stores, kind, sizes, room, device="cpu", **options):
        show_messages(True)
        self.images = {size: StoredImages(Store(stores["blocks"]), "train", size) for size in (16, 32, "full")}
        self.renderer = Renderer(transfer_to(device), 2) if kind == "cpu" else GpuRenderer(transfer_to(device), 2, kind)
        self.prefetcher = Prefetcher(self.renderer, Normalisation(torch.float16), **options)
        self._groups = [PhaseGroup([self.images[size]]) for size in sizes]
        self.prefetcher.prepare(self._groups, sum(self.images[size].column.nbytes for size in room))

    def paths(self):
        return [self.renderer.path_of(group.sources[0], number) for number, group in enumerate(self._groups)]

    def held(self):
        self.renderer._cache._thread.submit(int).result()
        return {size for size, images in self.images.items() if self.renderer.holds(images)}

    def take(self, size):
        plan = TrainingPlanner(self.images[size], 24, 0.08, 0).plan(0, 0, 50)
        self.prefetcher.follow([dataclasses.replace(plan, place=Place("train", 0, 0))])
        return self.prefetcher.take().images.cpu()


@pytest.fixture
def phases(stores):
    made = []
    yield lambda *arguments, **options: made.append(Phases(stores, *arguments, **options)) or made[-1]
    for each in made:
        each.prefetcher.close()


@pytest.mark.parametrize("encoding", ["blocks", "raw"])
def test_held_images_leave_the_cpu_no_pixels_and_the_disk_no_reads(stores, monkeypatch, device, encoding):
    requests = []
    monkeypatch.setattr(prefetch, "_request", requests.append)
    with fi.Loader(stores[encoding], size=16, batch=10, device=device, loader="resident", read_ahead=True) as loader:
        monkeypatch.setattr(gpu_renderer, "copy_regions", None)
        assert (loader.path, sum(len(labels) for _, labels in loader)) == ("resident", 100)
    assert requests == []


@pytest.mark.parametrize("kind", ["resident", "auto"])
@pytest.mark.parametrize(
    ("room", "held"),
    [
        ((16, 32), [{16, 32}, {32}, {16}, {16}]),  # the next size goes ahead, though not past a phase between
        ((32,), [{16}, {32}, {16}, {16}]),  # it has to wait for the last one's memory
        ((16,), [{16}, set(), {16}, {16}]),
    ],
)
def test_each_phase_holds_what_fits_and_gets_the_same_pixels(phases, monkeypatch, device, kind, room, held):
    monkeypatch.setattr(gpu_renderer, "UPLOAD_BYTES", 5000)
    sizes = (16, 32, "full", 16)
    run, copying = phases(kind, sizes, room, device), phases("resident", sizes, (), device)
    on_jpeg = "device" if kind == "resident" else "cpu"
    assert run.paths() == ["resident", "resident" if 32 in room else "device", on_jpeg, "resident"]
    for size, expected in zip(sizes, held, strict=True):
        first = run.take(size)
        assert run.held() == expected
        assert torch.equal(first, run.take(size))
        assert size == "full" or torch.equal(first, copying.take(size))


def test_a_finished_phase_is_freed_before_the_next_is_uploaded(phases, monkeypatch, device):
    run = phases("resident", (16, 32), (32,), device)
    first, upload, alive = weakref.ref(run.renderer._cache.held["train/16"].stored), ImageCache._upload, []
    monkeypatch.setattr(ImageCache, "_upload", lambda *given: alive.append(first() is not None) or upload(*given))
    gc.disable()
    try:
        run.take(16), run.take(32)
        assert (run.held(), alive) == ({32}, [False])
        second = weakref.ref(run.renderer._cache.held["train/32"].stored)
        run.prefetcher.close()
        assert second() is None
    finally:
        gc.enable()


def test_batches_do_not_wait_for_an_upload_and_closing_ends_it(phases, monkeypatch):
    gate, pieces = threading.Event(), []
    monkeypatch.setattr(gpu_renderer, "UPLOAD_BYTES", 1000)
    monkeypatch.setattr(gpu_renderer, "request_pages", lambda *_: (pieces.append(1), gate.wait(60)))
    run = phases("auto", (32,), (32,))
    wait_until(lambda: pieces)
    assert (len(run.take(32)), run.renderer.holds(run.images[32])) == (50, False)
    run.prefetcher.close(wait=False)
    gate.set()
    run.prefetcher.close()
    assert len(pieces) == 1


def test_memory_that_has_gone_since_it_was_measured_is_no_error(phases, monkeypatch, capsys):
    def upload(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ImageCache, "_upload", upload)
    run = phases("resident", (32,), (32,))
    assert (run.held(), len(run.take(32))) == (set(), 50)
    assert capsys.readouterr().err.count("train/32 no longer fits") == 1


def one_pixel_off(stored, layout, table, affine, out):
    out[-1, -1, -1, 0] += 3


def wrongly_normalised(stored, layout, table, affine, out):
    if affine is not None:
        out *= 1.01


def not_built(*_):
    raise RuntimeError("ptxas died")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(one_pixel_off, "grey levels"), (wrongly_normalised, "normalises train/32 wrongly"), (not_built, "ptxas died")],
)
def test_auto_leaves_a_wrong_kernel_for_the_cpu(phases, monkeypatch, capsys, fault, cause):
    resize = gpu_renderer.resize_windows
    monkeypatch.setattr(gpu_renderer, "resize_windows", lambda *given: (resize(*given), fault(*given)))
    run = phases("auto", (32,), (32,))
    assert run.paths() == ["cpu"]
    assert cause in capsys.readouterr().err
    assert torch.equal(run.take(32), phases("cpu", (32,), ()).take(32))


def test_auto_never_uses_an_upload_that_went_wrong(phases, monkeypatch, capsys):
    def upload(self, images, upload=ImageCache._upload):
        held = upload(self, images)
        held.stored[held.offsets[-1] :] = 0
        return held

    monkeypatch.setattr(ImageCache, "_upload", upload)
    assert phases("auto", (32,), (32,)).held() == set()
    assert "instead of holding the images, because" in capsys.readouterr().err


def without_triton(name, monkeypatch):
    """A renderer that takes itself to be on a GPU, though its buffers are on the CPU."""
    show_messages(True)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "fastimagenet.data.loader.resize_triton", raising=False)
    monkeypatch.delattr(loader_package, "resize_triton", raising=False)
    return GpuRenderer(Transfer(torch.device("cuda")), 1, name)


@pytest.mark.parametrize(
    ("name", "path", "phrase"),
    [("auto", "cpu", "The CPU makes all the pixels"), ("device", "device", "Resizing with plain torch")],
)
def test_without_triton_the_same_crops_are_made_and_it_is_said_once(stores, monkeypatch, capsys, name, path, phrase):
    images, renderer = StoredImages(Store(stores["blocks"]), "train", 32), without_triton(name, monkeypatch)
    plan = TrainingPlanner(images, 24, 0.08, 0).plan(0, 0, 8)
    with Prefetcher(renderer, None) as prefetcher:
        prefetcher.prepare([PhaseGroup([images])], 10**9)
        assert renderer.path_of(images, 0) == path
        assert difference(renderer.start(plan)().numpy(), Renderer.start(renderer, plan)().numpy()).max() <= 1
    (warning,) = capsys.readouterr().err.splitlines()
    assert phrase in warning
    assert "import of triton halted" in warning


@pytest.mark.parametrize("name", ["device", "resident"])
def test_a_loader_that_was_named_refuses_wrong_pixels(stores, monkeypatch, name):
    resize = gpu_renderer.resize_windows
    monkeypatch.setattr(gpu_renderer, "resize_windows", lambda *given: (resize(*given), one_pixel_off(*given)))
    with (
        Prefetcher(without_triton(name, monkeypatch), None) as prefetcher,
        pytest.raises(fi.UserError, match=r"grey levels\. Use --loader cpu"),
    ):
        prefetcher.prepare([PhaseGroup([StoredImages(Store(stores["blocks"]), "train", 32)])])


def test_auto_follows_another_ranks_error(stores):
    images, renderer = StoredImages(Store(stores["blocks"]), "train", 32), GpuRenderer(transfer_to("cpu"), 1, "auto")
    with Prefetcher(renderer, None) as prefetcher:
        prefetcher.prepare([PhaseGroup([images])], 10**9, lambda own: own or "rank 3 disagreed")
        assert renderer.path_of(images, 0) == "cpu"


def test_a_loader_in_your_own_loop_takes_no_gpu_memory_unasked(stores, device):
    paths = [fi.Loader(stores[encoding], size=16, device=device).path for encoding in ("jpeg", "blocks")]
    assert paths == ["cpu", "device" if device == "cuda" else "cpu"]


def test_timing_the_later_phases_does_not_free_the_first(stores, recipe, tmp_path, monkeypatch):
    copied, start = set(), GpuRenderer._start_copied

    def start_copied(self, plan, normaliser):
        if plan.place:
            copied.add(plan.images.name)
        return start(self, plan, normaliser)

    monkeypatch.setattr(GpuRenderer, "_start_copied", start_copied)
    fi.train(stores["blocks"], recipe, tmp_path, device="cpu", loader="resident")
    assert copied == {"train/full", "val/full"}


def test_a_run_says_its_paths_and_does_not_depend_on_its_room(cli, stores, recipe, tmp_path, monkeypatch, device):
    monkeypatch.setattr(prefetch, "Renderer", partial(GpuRenderer, name="auto"))  # as on a GPU
    said = {}
    for name, room in (("ample", 10**9), ("none", 0)):
        monkeypatch.setattr(Preflight, "spare_bytes", lambda _, room=room: room)
        words = ("train", stores["blocks"], "--schedule", recipe, "--out", tmp_path / name, "--device", device)
        said[name] = cli(*words, "--no-cuda-graphs").ok().err
    assert "Loader for phases 1 to 2: resident for train/32 (blocks, " in said["ample"]
    assert "Loader for phases 1 to 2: device for train/32 (blocks)" in said["none"]
    assert "Loader for phase 3: cpu for train/full (jpeg)" in said["none"]
    assert json.loads((tmp_path / "ample/run.json").read_text())["starts"][0]["loaders"] == [
        {"phases": [1, 2], "train": "resident", "val": "resident"},
        {"phases": [3], "train": "cpu", "val": "cpu"},
    ]
    if device == "cpu":  # cuDNN chooses its kernels by the clock
        assert_same_run(tmp_path / "none", tmp_path / "ample")
