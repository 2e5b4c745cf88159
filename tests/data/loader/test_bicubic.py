"""Bicubic crops on each renderer. tests/data/pixels/test_resizing.py holds the CPU path against Pillow."""

from dataclasses import replace

import numpy as np
import pytest
from crop_cases import assert_like_pillow, drawn_case, drawn_cases
from support import difference

from fastimagenet.data.loader import gpu_renderer
from fastimagenet.data.loader.gpu_renderer import pixel_fault
from fastimagenet.data.loader.plans import TrainingPlanner
from fastimagenet.data.loader.prefetch import Prefetcher, make_renderer
from fastimagenet.data.loader.renderer import PhaseGroup
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.pixels.crops import BILINEAR, RAW
from fastimagenet.data.store.reader import Store
from fastimagenet.utils.console import show_messages


def mixed_plan(data, size=20):
    plan = TrainingPlanner(StoredImages(Store(data), "train", 32), size, 0.08, seed=0).plan(0, 0, 24)
    plan.crops["bicubic"] = np.arange(24) % 3 > 0
    return plan


def pixels_of(name, plan, device="cpu"):
    renderer = make_renderer(name, device, 2, [plan.images])
    with Prefetcher(renderer, None) as prefetcher:
        prefetcher.prepare([PhaseGroup([plan.images])], 10**9)
        assert renderer.holds(plan.images) == (name == "resident")
        with renderer.transfer.side_stream():
            return renderer.start(plan)().cpu().numpy()


def test_the_torch_reference_is_like_pillow(device):
    assert_like_pillow(lambda case: case.on_device(gpu_renderer.resize_windows, device), drawn_cases(80, 30))


def test_the_reference_agrees_on_which_pixels_are_black_when_their_centres_lie_on_the_edge():
    case = drawn_case(1, 30, RAW, bicubic=True)
    (crop,), (record,) = case.plan.crops, case.plan.records
    for count in range(3, 30):
        step = record["width"] / count
        crop["left"], crop["width"], crop["flip"] = -1.5 * step, (count + 3) * step, True
        crop["top"], crop["height"], crop["confined"] = 0, record["height"], False
        wide = case._replace(plan=replace(case.plan, shape=(4, count + 3)), expected=np.empty((4, count + 3, 3)))
        pixels = wide.on_cpu()
        assert pixels.any((0, 2)).tolist() == [False, *[True] * (count + 1), False]
        assert difference(pixels, wide.on_device(gpu_renderer.resize_windows, "cpu")).max() <= 2


@pytest.mark.parametrize(("name", "encoding"), [("device", "jpeg"), ("device", "blocks"), ("resident", "raw")])
@pytest.mark.parametrize("padded", [False, True])
def test_a_batch_with_both_filters_agrees_with_the_cpu(stores, device, name, encoding, padded):
    plan = mixed_plan(stores[encoding])
    if padded:
        plan.crops["confined"] = False
        plan.crops["left"] -= 20.3
        plan.crops["width"] *= 3
    errors = difference(pixels_of(name, plan, device), pixels_of("cpu", plan))
    assert (errors.max((1, 2, 3)) <= 1 + plan.crops["bicubic"]).all()
    assert errors[plan.crops["bicubic"]].mean() < 0.005


def test_the_check_of_the_devices_pixels_finds_a_kernel_that_knows_only_bilinear(stores, monkeypatch):
    def fault():
        renderer = make_renderer("device", "cpu", 1, [images])
        return pixel_fault(images, renderer.start, renderer.transfer, None)

    images = StoredImages(Store(stores["blocks"]), "train", 32)
    assert fault() is None
    monkeypatch.setattr(gpu_renderer, "find_methods", lambda records, *_: np.full(len(records), BILINEAR))
    assert "grey levels" in fault()


def test_dali_leaves_bicubic_batches_to_the_cpu_and_says_so_once(store, device, capsys):
    pytest.importorskip("nvidia.dali")
    show_messages(True)
    plan, renderer = mixed_plan(store), make_renderer("dali", device, 2, [])
    with renderer.transfer.side_stream():
        for _ in range(2):
            assert np.array_equal(renderer.start(plan)().cpu().numpy(), pixels_of("cpu", plan))
    assert capsys.readouterr().err.count("the cpu loader makes batches with bicubic crops") == 1
