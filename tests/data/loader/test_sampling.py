import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import RandomResizedCrop

from fastimagenet.data.loader.sampling import derive_key, draw_crops, shuffle
from fastimagenet.data.pixels.crops import CROP
from fastimagenet.data.store.format import INDEX_RECORD

keys = st.integers(0, 2**63 - 1)


def order(key, images, start=0, count=None):
    out = np.empty(images if count is None else count, np.intp)
    shuffle(key, images, start, out)
    return out


def crops_of(height, width, count, min_scale=0.08, key=1, start=0):
    records, crops = np.zeros(count, INDEX_RECORD), np.zeros(count, CROP)
    records["height"], records["width"] = height, width
    draw_crops(key, start, records, min_scale, crops)
    return crops


@given(keys, st.integers(1, 3000), st.integers(0, 6000))
def test_the_order_is_a_permutation_that_wraps_round(key, images, start):
    whole = order(key, images)
    assert np.array_equal(np.sort(whole), np.arange(images))
    assert np.array_equal(order(key, images, start, 50), whole.take(range(start, start + 50), mode="wrap"))


def test_batches_of_class_sorted_imagenet_are_as_mixed_as_a_true_shuffles():
    images = 1_281_167

    def classes_in_a_batch(shuffled):
        batches = np.sort((shuffled[: 2500 * 512] * 1000 // images).reshape(-1, 512))
        return 1 + np.count_nonzero(np.diff(batches), axis=1)

    ours, next_epoch = (order(derive_key("order", 0, epoch), images) for epoch in (0, 1))
    counts, reference = classes_in_a_batch(ours), classes_in_a_batch(np.random.default_rng(0).permutation(images))
    assert counts.mean() == pytest.approx(reference.mean(), abs=0.8)
    assert counts.std() == pytest.approx(reference.std(), rel=0.1)
    for first, second in ((ours, np.arange(images)), (ours[1:], ours[:-1]), (ours, next_epoch)):
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.004


def test_a_tiny_set_is_shuffled_evenly():
    _, counts = np.unique([order(derive_key(seed), 4) for seed in range(12_000)], axis=0, return_counts=True)
    assert len(counts) == 24
    assert ((counts - 500) ** 2 / 500).sum() < 50  # chi-squared with 23 degrees of freedom, p = 0.001


@given(keys, st.integers(1, 600), st.integers(1, 600), st.floats(0.001, 1))
def test_crops_lie_within_the_image_and_depend_on_position_alone(key, height, width, min_scale):
    crops = crops_of(height, width, 40, min_scale, key)
    for origin, extent, limit in (("top", "height", height), ("left", "width", width)):
        assert (crops[origin] >= 0).all() and (crops[extent] >= 1).all()
        assert (crops[origin] + crops[extent] <= limit).all()
    assert np.array_equal(crops_of(height, width, 10, min_scale, key, start=30), crops[30:])


@pytest.mark.parametrize(("height", "width", "min_scale"), [(160, 213, 0.08), (500, 130, 0.5)])
def test_crops_are_distributed_as_torchvisions(height, width, min_scale):
    torch.manual_seed(0)
    image = torch.empty(3, height, width)
    theirs = np.array([RandomResizedCrop.get_params(image, [min_scale, 1], [3 / 4, 4 / 3]) for _ in range(3000)])
    ours = crops_of(height, width, 30_000, min_scale)
    for name, sample in zip(("top", "left", "height", "width"), theirs.T, strict=True):
        grid = np.arange(max(height, width))[:, None]
        assert np.abs((ours[name] <= grid).mean(1) - (sample <= grid).mean(1)).max() < 0.037  # Kolmogorov-Smirnov
    assert ours["flip"].mean() == pytest.approx(0.5, abs=0.01)
