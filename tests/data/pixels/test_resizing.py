"""Both filters against Pillow, on the CPU's kernels."""

import numpy as np
import pytest
from crop_cases import Case, assert_like_pillow, drawn_cases, harsh_picture
from PIL import Image

from fastimagenet.data.pixels.crops import BLOCKS, CROP, JPEG, RAW, render_crops
from fastimagenet.data.store.format import INDEX_RECORD


def rendered(picture, crops, shape):
    records = np.array([(0, picture.size, *picture.shape[:2], 0)] * len(crops), INDEX_RECORD)
    data, out = np.frombuffer(picture.tobytes(), np.uint8), np.empty((len(crops), shape[0], 3 * shape[1]), np.uint8)
    assert render_crops(data, records, RAW, np.array(crops, CROP), None, out) == -1
    return out.reshape(len(crops), *shape, 3)


@pytest.mark.parametrize("layout", [JPEG, BLOCKS, RAW], ids=["jpeg", "blocks", "raw"])
@pytest.mark.parametrize("side", [20, 90])
def test_any_crop_is_like_pillows(layout, side):
    assert_like_pillow(Case.on_cpu, drawn_cases(200, side, [layout]))


@pytest.mark.parametrize("confined", [True, False])
def test_a_scale_of_one_gives_the_exact_pixels(confined):
    picture = np.random.default_rng(0).integers(0, 256, (50, 60, 3), np.uint8)
    plain, flipped = rendered(picture, [(0, 7, 40, 53, flip, confined, True) for flip in (False, True)], (40, 53))
    assert np.array_equal(plain, picture[:40, 7:])
    assert np.array_equal(flipped[:, ::-1], plain)


@pytest.mark.parametrize("source", [(3000, 40), (40, 3000)])
def test_bicubic_stays_true_over_hundreds_of_taps(source):
    picture = harsh_picture(np.random.default_rng(1), *source)
    (ours,) = rendered(picture, [(0, 0, *source, False, True, True)], (20, 20))
    expected = Image.fromarray(picture).resize((20, 20), Image.Resampling.BICUBIC)
    assert np.abs(ours.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("width", [93, 94, 95, 96, 97, 120])
def test_the_passes_come_in_the_installed_pillows_order(width):
    """From version 13 on, it changes between 95 and 96. The wrong order is off by tens of grey levels."""
    picture = 255 * np.random.default_rng(0).integers(0, 2, (100, 100, 3), np.uint8)
    ours = rendered(picture, [(0, 0, 100, 100, False, confined, True) for confined in (True, False)], (90, width))
    assert np.abs(ours.astype(int) - Image.fromarray(picture).resize((width, 90), Image.Resampling.BICUBIC)).max() <= 2


def test_each_crop_of_a_batch_takes_its_own_filter():
    picture = np.random.default_rng(0).integers(0, 256, (50, 60, 3), np.uint8)
    crops = [(3, 4, 40, 50, False, True, bicubic) for bicubic in (True, False, True)]
    together = rendered(picture, crops, (32, 32))
    assert np.array_equal(together, np.concatenate([rendered(picture, [crop], (32, 32)) for crop in crops]))
    assert not np.array_equal(together[0], together[1])
