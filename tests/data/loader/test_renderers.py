"""Every `--loader` path against the CPU path, which test_loader.py holds against Pillow."""

import ctypes
import itertools
import mmap
import os
import shutil
import sys
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import difference, wait_until

from fastimagenet import Loader, UserError
from fastimagenet.data.loader import prefetch
from fastimagenet.data.loader.plans import TrainingPlanner, ValidationPlanner
from fastimagenet.data.loader.prefetch import Prefetcher, make_renderer
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack
from fastimagenet.data.store.reader import Store


def errors_of(name, data, device="cpu", **options):
    """Grey levels between a path's pixels and the CPU path's, over an epoch."""
    options = {"source": 32, "batch": 24, "normalize": False, "workers": 2, **options}
    errors = []
    with Loader(data, **options) as expected, Loader(data, device=device, loader=name, **options) as actual:
        for (images, labels), (other_images, other_labels) in zip(expected, actual, strict=True):
            assert other_images.device.type == device
            assert other_images.is_contiguous(memory_format=torch.channels_last)
            assert torch.equal(labels, other_labels.cpu())
            errors.append(difference(images.numpy(), other_images.cpu().numpy()).ravel())
    return np.concatenate(errors)


@pytest.mark.parametrize(
    ("name", "encoding"), [("device", "jpeg"), *itertools.product(("device", "resident"), ("blocks", "raw"))]
)
@pytest.mark.parametrize(
    "options",
    [
        {"size": 10},
        {"size": 40},
        {"split": "val", "size": 17},
        {"split": "val", "size": 32, "source": "full", "rect": True},
    ],
    ids=["shrink", "enlarge", "centre", "rect"],
)
def test_resizing_on_the_device_agrees_to_rounding(stores, device, name, encoding, options):
    errors = errors_of(name, stores[encoding], device, **options)
    assert errors.max() <= 1
    assert errors.mean() < 0.02


@given(st.integers(8, 48), st.floats(0.01, 1), st.integers(0, 1000), st.sampled_from(["blocks", "raw"]))
def test_it_agrees_at_any_size_and_scale(stores, size, min_scale, seed, encoding):
    options = {"size": size, "min_scale": min_scale, "seed": seed, "batch": 4, "rank": 0, "world_size": 25}
    assert errors_of("resident", stores[encoding], **options).max() <= 1


def test_it_agrees_on_photographs_with_black_bars(photograph_store, device):
    options = {"split": "val", "size": 96, "source": "full", "rect": True, "batch": 8, "rank": 1, "world_size": 8}
    assert errors_of("device", photograph_store, device, **options).max() <= 1


@pytest.mark.gpu
def test_triton_really_runs(stores, caplog):
    pytest.importorskip("triton")
    assert Loader(stores["blocks"], size=16, device="cuda", loader="device").path == "device"
    assert "plain torch" not in caplog.text


def test_dali_agrees_on_photographs(photographs, tmp_path, device):
    pytest.importorskip("nvidia.dali")
    for folder in sorted(photographs.glob("val/*"))[:48]:
        shutil.copytree(folder, tmp_path / "source/train" / folder.name)
    pack(open_source(tmp_path / "source"), tmp_path / "data", {"train": [160, "full"]})
    for source in (160, "full"):
        errors = errors_of("dali", tmp_path / "data", device, source=source, size=128)
        assert errors.mean() < (0.5 if device == "cpu" else 1.5)  # a crop that is off by one pixel gives about 8


def test_dali_trains_through_a_change_of_size_and_batch(cli, store, recipe, tmp_path, device):
    pytest.importorskip("nvidia.dali")
    command = ("train", store, "--schedule", recipe, "--out", tmp_path, "--set", "phase.3.batch=12")
    assert len(cli(*command, "--loader", "dali", "--device", device).ok().out.splitlines()) == 5


def test_dali_leaves_blocks_to_the_cpu(stores):
    pytest.importorskip("nvidia.dali")
    assert errors_of("dali", stores["blocks"], size=24).max() == 0


def training_plans(data, *sizes_and_batches):
    images = StoredImages(Store(data), "train", 32)
    return [
        TrainingPlanner(images, size, 0.5, seed=0).plan(0, 10 * number, batch)
        for number, (size, batch) in enumerate(sizes_and_batches)
    ]


def dali_renderer(device):
    pytest.importorskip("nvidia.dali")
    return make_renderer("dali", device, 2, [])


def assert_is_of(plan, pixels):
    """Another plan's pixels would differ by tens of grey levels."""
    expected = make_renderer("cpu", "cpu", 1, []).start(plan)()
    assert pixels.shape == expected.shape
    assert difference(pixels.cpu().numpy(), expected.numpy()).mean() < 3


def test_dali_is_given_the_next_batch_before_it_is_asked_for_one(store, device, monkeypatch):
    renderer, calls = dali_renderer(device), []
    pipeline = sys.modules["nvidia.dali"].Pipeline
    for name in ("schedule_run", "share_outputs"):
        method = getattr(pipeline, name)
        monkeypatch.setattr(pipeline, name, lambda *given, name=name, call=method: calls.append(name) or call(*given))
    first, *plans = training_plans(store, *[(16, 4)] * 5)
    with renderer.transfer.side_stream():
        renderer.start(first)()
        calls.clear()
        for plan, finish in [(plan, renderer.start(plan)) for plan in plans]:
            assert_is_of(plan, finish())
    assert calls == ["schedule_run", *["schedule_run", "share_outputs"] * 3, "share_outputs"]


def test_dali_keeps_its_place_in_any_stream(store, device):
    plans = training_plans(store, (16, 4), (24, 4), (24, 9), (16, 2), (16, 10), (20, 11), (16, 3))
    validation = ValidationPlanner(StoredImages(Store(store), "val", 32), 16, 8, rect=False)
    mixed = [*plans[:2], validation.plan(validation.batches[0]), *plans[2:]]
    with Prefetcher(dali_renderer(device), None) as prefetcher:
        # A single plan, a stream that is dropped early, and one that is taken to its end.
        for stream, taken in ((plans[:1], 1), (plans[::-1][3:], 1), (mixed, len(mixed)), (plans[:1], 1)):
            prefetcher.follow(stream)
            batches = [prefetcher.take() for _ in range(taken)]
            for plan, batch in zip(stream, batches, strict=False):
                assert_is_of(plan, batch.images.permute(0, 2, 3, 1))


@pytest.mark.parametrize("damaged", range(4))
@pytest.mark.parametrize("found_by", ["the check of headers", "dali"])
def test_dali_blames_the_right_batch_and_goes_on(store, tmp_path, monkeypatch, device, damaged, found_by):
    renderer, data = dali_renderer(device), shutil.copytree(store, tmp_path / "data")
    plans = training_plans(data, *[(16, 4)] * 4)
    if found_by == "dali":  # which is safe only with batches so small that it parses them on one thread
        monkeypatch.setattr(sys.modules[type(renderer).__module__], "_first_with_bad_header", lambda *_: -1)
    else:
        feed = renderer._schedule
        monkeypatch.setattr(
            renderer, "_schedule", lambda fed: pytest.fail("DALI got it") if plans[damaged] in fed else feed(fed)
        )
    with (data / "train/32.data").open("r+b") as file:
        file.seek(plans[damaged].records["offset"][2])
        file.write(bytes(100))
    with renderer.transfer.side_stream():
        for plan, finish in [(plan, renderer.start(plan)) for plan in plans]:
            if plan is plans[damaged]:
                with pytest.raises(UserError, match=Store(data).name_of("train", plan.samples[2])):
                    finish()
            else:
                assert_is_of(plan, finish())


def test_closing_ends_dali_with_batches_still_in_it(store, device):
    renderer = dali_renderer(device)
    finishes = [renderer.start(plan) for plan in training_plans(store, *[(16, 50)] * 3)]
    with renderer.transfer.side_stream():
        finishes[0]()
    pipeline = weakref.ref(renderer._pipeline)
    renderer.close(wait=True)
    assert pipeline() is None


@pytest.mark.parametrize("name", ["device", "dali"])
def test_every_decoder_names_a_damaged_image(store, tmp_path, name):
    if name == "dali":
        pytest.importorskip("nvidia.dali")
    data = shutil.copytree(store, tmp_path / "data")
    with (data / "train/32.data").open("r+b") as file:
        file.write(bytes(100))
    with pytest.raises(UserError, match=r"train/cool-bar/00000\.jpg"):
        list(Loader(data, size=24, batch=50, loader=name))


def test_a_path_that_cannot_serve_says_which_can(stores, monkeypatch):
    with pytest.raises(UserError, match="--encoding blocks"):
        Loader(stores["jpeg"], size=24, loader="resident")
    with pytest.raises(UserError, match="Choose from auto, cpu"):
        Loader(stores["jpeg"], size=24, loader="gpu")
    monkeypatch.delitem(sys.modules, "fastimagenet.data.loader.dali_renderer", raising=False)
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    with pytest.raises(UserError, match="nvidia-dali-cuda130"):
        Loader(stores["jpeg"], size=24, loader="dali")


def cached_pages(path):
    """Which of a file's pages are in memory."""
    with path.open("rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (mapped, pages))
    assert ctypes.CDLL(None).mincore(next(pointers), ctypes.c_size_t(len(mapped)), next(pointers)) == 0
    return set(np.flatnonzero(pages & 1).tolist())


@pytest.mark.parametrize("memory", [10**4, 10**9])
def test_a_store_too_large_to_cache_is_read_ahead_and_nothing_more(store, tmp_path, monkeypatch, memory):
    path = shutil.copytree(store, tmp_path / "data") / "train/full.data"
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_pages(path):
        pytest.skip("this file system keeps its files in memory")
    monkeypatch.setattr(prefetch, "usable_memory", lambda: memory)
    planner = TrainingPlanner(StoredImages(Store(tmp_path / "data"), "train", "full"), 16, 0.08, seed=0)
    plans = [planner.plan(0, start, 2) for start in range(0, 100, 2)]
    prefetcher = Prefetcher(make_renderer("cpu", "cpu", 1, []), None)
    assert next(prefetcher._reading_ahead(plans)) is plans[0]
    spans = (each for plan in plans[:5] for each in plan.records[["offset", "length"]].tolist())
    pages = {byte // mmap.PAGESIZE for start, length in spans for byte in range(start, start + length)}
    wait_until(lambda: cached_pages(path) >= (pages if memory == 10**4 else set()), 30)
    prefetcher.close()
    assert cached_pages(path) == (pages if memory == 10**4 else set())
