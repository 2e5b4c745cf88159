from types import SimpleNamespace

import numpy as np
import pytest

from fastimagenet.data.loader.plans import ValidationPlanner
from fastimagenet.data.store.format import INDEX_RECORD

SIZE = 288


class Shapes:
    """Stands for stored images, of which the choice of rectangles reads only the sides."""

    def __init__(self, sides, classes=10):
        index = np.zeros(len(sides), INDEX_RECORD)
        index["height"], index["width"] = np.transpose(sides)
        self.column, self.store = SimpleNamespace(index=index), SimpleNamespace(classes=range(classes))

    def __len__(self):
        return len(self.column.index)


def rectangles(sides, classes=10):
    batches = ValidationPlanner(Shapes(sides, classes), SIZE, 64, rect=True).all_batches
    by_image = {int(sample): batch.shape for batch in batches for sample in batch.samples}
    assert sum(len(batch.samples) for batch in batches) == len(by_image) == len(sides)
    return [by_image[sample] for sample in range(len(sides))]


def published(sides):
    """The 2018 rule: sort by width over height, and take the mean of each 128."""
    ratios = [width / height for height, width in sides]
    order, shapes = sorted(range(len(sides)), key=ratios.__getitem__), {}
    for group in (order[start : start + 128] for start in range(0, len(order), 128)):
        mean = np.mean([ratios[each] for each in group])
        shape = (int(SIZE / mean) // 8 * 8, SIZE) if mean < 1 else (SIZE, int(SIZE * mean) // 8 * 8)
        shapes |= dict.fromkeys(group, shape)
    return [shapes[sample] for sample in range(len(sides))]


@pytest.mark.parametrize("banner", [(20, 2000), (2000, 20)])
def test_a_banner_changes_no_other_images_rectangle_and_its_own_is_capped(banner):
    photographs = np.random.default_rng(0).integers(300, 500, (30, 2)).tolist()
    *others, own = rectangles([*photographs, banner])
    assert others == rectangles(photographs)
    assert own == ((SIZE, 5 * SIZE) if banner[0] == 20 else (5 * SIZE, SIZE))


def test_without_banners_the_rectangles_are_the_published_ones():
    sides = np.random.default_rng(0).integers(100, 500, (1000, 2)).tolist()
    assert rectangles(sides) == published(sides)


def test_imagenets_rectangles_are_the_published_ones_whatever_its_images():
    sides = np.random.default_rng(0).integers(40, 500, (50_000, 2)).tolist()
    assert rectangles(sides, classes=1000) == published(sides) != rectangles(sides, classes=999)
