"""What the resident and auto loaders hold, when they free it, and what auto does with a path that is wrong."""

import dataclasses
import gc
import json
import sys
import threading
import weakref

import pytest
import torch
from support import assert_same_run, wait_until

import fastimagenet as fi
from fastimagenet import options as renderers
from fastimagenet.data.loader import gpu_renderer, prefetch
from fastimagenet.data.loader.gpu_renderer import AutoRenderer, ResidentRenderer
from fastimagenet.data.loader.normalise import Normalisation
from fastimagenet.data.loader.plans import Place, TrainingPlanner
from fastimagenet.data.loader.prefetch import Prefetcher
from fastimagenet.data.loader.renderer import CpuRenderer, Stage
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.loader.transfer import transfer_to
from fastimagenet.data.store.reader import Store
from fastimagenet.training.preflight import Preflight
from fastimagenet.utils.console import show_messages


class Phases:
    """A prefetcher for phases that read these sizes of the store in blocks, with room for the sizes `room`."""

    def __init__(self, stores, kind, sizes, room, device="cpu", **options):
        show_messages(True)
        self.images = {size: StoredImages(Store(stores["blocks"]), "train", size) for size in (16, 32, "full")}
        self.renderer = kind(transfer_to(device), 2)
        self.prefetcher = Prefetcher(self.renderer, Normalisation(torch.float16), **options)
        self._stages = [Stage([self.images[size]]) for size in sizes]
        self.prefetcher.prepare(self._stages, sum(self.images[size].column.nbytes for size in room))

    def paths(self):
        return [self.renderer.path_of(stage.sources[0], number) for number, stage in enumerate(self._stages)]

    def held(self):
        self.renderer._holder._thread.submit(int).result()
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
    monkeypatch.setattr(gpu_renderer, "copy_regions", None)
    requests = []
    monkeypatch.setattr(prefetch, "_request", requests.append)
    with fi.Loader(stores[encoding], size=16, batch=10, device=device, loader="resident", read_ahead=True) as loader:
        assert (loader.path, sum(len(labels) for _, labels in loader)) == ("resident", 100)
    assert requests == []


@pytest.mark.parametrize("kind", [ResidentRenderer, AutoRenderer])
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
    run, copying = phases(kind, sizes, room, device), phases(ResidentRenderer, sizes, (), device)
    on_jpeg = "device" if kind is ResidentRenderer else "cpu"
    assert run.paths() == ["resident", "resident" if 32 in room else "device", on_jpeg, "resident"]
    for size, expected in zip(sizes, held, strict=True):
        first = run.take(size)
        assert run.held() == expected
        assert torch.equal(first, run.take(size))
        assert size == "full" or torch.equal(first, copying.take(size))


def test_a_finished_phase_is_freed_before_the_next_is_uploaded(phases, monkeypatch, device):
    run = phases(ResidentRenderer, (16, 32), (32,), device)
    first, upload, alive = weakref.ref(run.renderer._holder.get(run.images[16]).stored), gpu_renderer.Holder._upload, []
    monkeypatch.setattr(
        gpu_renderer.Holder, "_upload", lambda *given: alive.append(first() is not None) or upload(*given)
    )
    gc.disable()
    try:
        run.take(16), run.take(32)
        assert (run.held(), alive) == ({32}, [False])
        second = weakref.ref(run.renderer._holder.get(run.images[32]).stored)
        run.prefetcher.close()
        assert second() is None
    finally:
        gc.enable()


def test_batches_do_not_wait_for_an_upload_and_closing_ends_it(phases, monkeypatch):
    gate, pieces = threading.Event(), []
    monkeypatch.setattr(gpu_renderer, "UPLOAD_BYTES", 1000)
    monkeypatch.setattr(gpu_renderer, "request_pages", lambda *_: (pieces.append(1), gate.wait(60)))
    run = phases(AutoRenderer, (32,), (32,))
    wait_until(lambda: pieces)
    assert (len(run.take(32)), run.renderer.holds(run.images[32])) == (50, False)
    run.prefetcher.close(wait=False)
    gate.set()
    run.prefetcher.close()
    assert len(pieces) == 1


def test_memory_that_has_gone_since_it_was_measured_is_no_error(phases, monkeypatch, capsys):
    def upload(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(gpu_renderer.Holder, "_upload", upload)
    run = phases(ResidentRenderer, (32,), (32,))
    assert (run.held(), len(run.take(32))) == (set(), 50)
    assert capsys.readouterr().err.count("train/32 no longer fits") == 1


def one_pixel_off(stored, layout, table, taps, affine, out):
    out[-1, -1, -1, 0] += 3


def wrongly_normalised(stored, layout, table, taps, affine, out):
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
    run = phases(AutoRenderer, (32,), (32,))
    assert run.paths() == ["cpu"]
    assert cause in capsys.readouterr().err
    assert torch.equal(run.take(32), phases(CpuRenderer, (32,), ()).take(32))


def test_auto_never_uses_an_upload_that_went_wrong(phases, monkeypatch, capsys):
    def upload(self, images, upload=gpu_renderer.Holder._upload):
        held = upload(self, images)
        held.stored[held.offsets[-1] :] = 0
        return held

    monkeypatch.setattr(gpu_renderer.Holder, "_upload", upload)
    assert phases(AutoRenderer, (32,), (32,)).held() == set()
    assert "instead of holding the images, because" in capsys.readouterr().err


def test_auto_without_triton_takes_the_cpu_and_says_so_once(stores, monkeypatch, capsys):
    show_messages(True)
    images, renderer = StoredImages(Store(stores["blocks"]), "train", 32), AutoRenderer(transfer_to("cpu"), 1)
    monkeypatch.setitem(sys.modules, "fastimagenet.data.loader.resize_triton", None)
    monkeypatch.delattr(renderers, "windows_triton", raising=False)
    renderer.transfer.device = torch.device("cuda")  # its buffers stay on the CPU
    with Prefetcher(renderer, None) as prefetcher:
        prefetcher.prepare([Stage([images])], 10**9)
        assert renderer.path_of(images, 0) == "cpu"
    (warning,) = capsys.readouterr().err.splitlines()
    assert "The CPU makes all the pixels" in warning
    assert "windows_triton" in warning


def test_auto_follows_another_ranks_objection(stores):
    images, renderer = StoredImages(Store(stores["blocks"]), "train", 32), AutoRenderer(transfer_to("cpu"), 1)
    with Prefetcher(renderer, None) as prefetcher:
        prefetcher.prepare([Stage([images])], 10**9, lambda own: own or "rank 3 disagreed")
        assert renderer.path_of(images, 0) == "cpu"


def test_a_loader_in_your_own_loop_takes_no_gpu_memory_unasked(stores, device):
    paths = [fi.Loader(stores[encoding], size=16, device=device).path for encoding in ("jpeg", "blocks")]
    assert paths == ["cpu", "device" if device == "cuda" else "cpu"]


def test_timing_the_later_phases_does_not_free_the_first(stores, recipe, tmp_path, monkeypatch):
    copied, start = set(), ResidentRenderer._start_unheld

    def start_unheld(self, plan, normaliser):
        if plan.place:
            copied.add(plan.images.name)
        return start(self, plan, normaliser)

    monkeypatch.setattr(ResidentRenderer, "_start_unheld", start_unheld)
    fi.train(stores["blocks"], recipe, tmp_path, device="cpu", loader="resident")
    assert copied == {"train/full", "val/full"}


def test_a_run_says_its_paths_and_does_not_depend_on_its_room(cli, stores, recipe, tmp_path, monkeypatch, device):
    monkeypatch.setattr(prefetch, "CpuRenderer", AutoRenderer)  # as on a GPU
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
