import pytest
import torch
from tagged import CLASSES, draw_tagged, pack_with_tags

import fastimagenet as fi


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """A store, and the rows that its training images should get."""
    folder = tmp_path_factory.mktemp("tagged")
    tags = draw_tagged(folder / "pictures", train=24, val=6)
    store = pack_with_tags(folder / "pictures", tags, folder / "store", [16], encoding="raw")
    rows = [[name in tags[entry.name] for name in CLASSES] for entry in store.catalog("train", range(24))]
    return store.root, torch.tensor(rows).float()


@pytest.mark.parametrize("renderer", ["cpu", "device", "resident"])
def test_each_image_comes_with_its_own_classes(tagged, device, renderer):
    data, truth = tagged
    with fi.Loader(data, size=16, batch=10, views=2, indices=True, device=device, loader=renderer) as loader:
        assert (loader.path, len(loader)) == (renderer, 3)
        torch.testing.assert_close(loader.dataset.targets, truth)
        for _, labels, indices in loader:
            assert (labels.device.type, indices.dtype) == (device, torch.int64)
            torch.testing.assert_close(labels.cpu(), truth[indices.cpu()])


def test_chosen_classes_are_the_columns_and_weights_choose_the_images(tagged):
    data, truth = tagged
    options = {"classes": ["red", "blue"], "weights": truth[:, CLASSES.index("red")], "indices": True}
    ((_, labels, indices),) = fi.Loader(data, size=16, batch=24, **options)
    torch.testing.assert_close(labels, truth[indices][:, [CLASSES.index("red"), CLASSES.index("blue")]])
    assert labels[:, 0].all()
    with pytest.raises(fi.UserError, match=r"needs one class for each image.* a weight for each image"):
        fi.Loader(data, size=16, weights="balanced")
