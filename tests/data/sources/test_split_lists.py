"""Data sets as they unpack, and lists that give only each split's images."""

import json

import pytest
from noise_pictures import noise

from benchmarks.forms import write_files, write_tar, write_zip

DISHES = ("apple pie", "baklava")
PATHS = [f"{dish}/{n}.jpg" for dish in DISHES for n in (1, 2, 3)]


def lines(*numbers, form="{dish}/{n}.jpg"):
    return "".join(form.format(dish=dish, n=n, label=DISHES.index(dish)) + "\n" for dish in DISHES for n in numbers)


def labelled(*numbers, prefix=""):
    return {f"{prefix}{dish}/{n}.jpg": label for label, dish in enumerate(DISHES) for n in numbers}


def members(texts, images="images/"):
    pictures = [(f"set/{images}{path}", noise(path, "jpg")) for path in PATHS]
    return pictures + [(f"set/{name}", text.encode()) for name, text in texts.items()]


@pytest.fixture
def root(tmp_path):
    return lambda texts, images="images/": write_files(members(texts, images), tmp_path / "src") / "set"


FOOD = {
    "meta/train.txt": lines(1, 2, form="{dish}/{n}"),
    "meta/test.txt": lines(3, form="{dish}/{n}"),
    "meta/test.json": json.dumps({dish: [f"{dish}/3"] for dish in DISHES}),
    "meta/classes.txt": "\n".join(DISHES),
}
CUB = {
    "images.txt": "".join(f"{n} {path}\n" for n, path in enumerate(PATHS, 1)),
    "train_test_split.txt": "".join(f"{n} {int('3' not in path)}\n" for n, path in enumerate(PATHS, 1)),
    "parts/parts.txt": "1 back\n",
    "segmentations/baklava/1.png": "a mask",
}
ROOTS = {
    "Food-101": (FOOD, "images/"),
    "CUB-200-2011": (CUB, "images/"),
    "MIT Indoor": ({"TrainImages.txt": lines(1, 2), "TestImages.txt": lines(3)}, "Images/"),
    "Caltech-101": ({"Annotations/a/1.mat": "", "train.txt": lines(1, 2), "test.txt": lines(3)}, "101_Categories/"),
    "only a test list, among the classes": ({"test_list.txt": lines(3, form="{dish}/{n}.jpg {label}")}, ""),
    "tables": ({"splits/val.csv": "label,file\n" + lines(3, form="{label},images/{dish}/{n}.jpg")}, "images/"),
}


@pytest.mark.parametrize("name", ROOTS)
def test_a_root_keeps_its_published_split(packer, root, name):
    packer(src := root(*ROOTS[name])).ok()
    packer(src, "--val-sizes", "16", again=True).ok()
    assert packer.store.classes == list(DISHES)
    assert (packer.packed("train"), packer.packed("val")) == (labelled(1, 2), labelled(3))


def test_a_root_in_a_zip_is_read_and_one_in_a_tar_is_refused(packer, tmp_path):
    packer(write_zip(members(FOOD), tmp_path / "set.zip")).ok()
    assert packer.packed("val") == labelled(3)
    packer(tar := write_tar(members(FOOD), tmp_path / "set.tar")).refused("set/meta/test.", "Unpack")
    packer(tar, "--split-column", "none").ok()
    packer(tar, "--sizes", "16", again=True).ok()
    assert packer.packed("train") == labelled(1, 2, 3)


def test_test_images_are_left_out_when_others_validate(packer, root):
    packer(src := root(FOOD), "--val-fraction", "0.5").ok()
    packer(src, "--sizes", "16", again=True).ok()
    assert packer.packed("train") | packer.packed("val") == labelled(1, 2)
    packer(root({"meta/train.txt": lines(1), "meta/val.txt": lines(2)})).ok()
    assert (packer.packed("train"), packer.packed("val")) == (labelled(1), labelled(2))


def test_a_store_that_was_packed_without_the_split_keeps_its_images(packer, root):
    packer(src := root(FOOD), "--split-column", "none").ok()
    assert "without the split lists" in packer(src, "--sizes", "16", again=True).ok().err
    assert packer.packed("train") == labelled(1, 2, 3)


def test_a_split_outside_src_or_of_one_part_is_named(packer, root):
    src = root({"meta/train.txt": lines(1)})
    assert "meta/train.txt may say" in packer(src).ok().err
    assert packer.packed("train") == labelled(1, 2, 3)
    assert f"give {src} as SRC" in packer(root(FOOD) / "images").ok().err


@pytest.mark.parametrize(
    ("texts", "phrase"),
    [
        ({"labels/test1.txt": lines(1), "labels/test2.txt": lines(2)}, "several test lists"),
        ({"lists/test_list.mat": "MATLAB"}, "cannot read the test list"),
        ({"train_test_split.txt": "1 0\n"}, "images.txt"),
    ],
)
def test_a_split_that_cannot_be_followed_is_refused(packer, root, texts, phrase):
    packer(root(texts)).refused(phrase, "--split-column none")


def test_flat_images_beside_masks_are_not_two_classes(packer):
    packer(packer.source(["images/cat_1.jpg", "annotations/trimaps/cat_1.png"])).refused("images has no class folders")


@pytest.mark.parametrize("at", ["src", "src.tar"])
@pytest.mark.parametrize("form", ["{dish}/{n}.jpg", "{dish}/{n}", "./data/{dish}/{n}.jpg", "{dish}/{n}.jpg,{dish}"])
def test_lists_for_train_and_test_give_both_splits(packer, at, form):
    lists = (*packer.labels("train.txt", lines(1, 2, form=form)), *packer.labels("test.txt", lines(3, form=form)))
    packer(packer.source(PATHS, at), *lists).ok()
    assert packer.store.classes == list(DISHES)
    assert (packer.packed("train"), packer.packed("val")) == (labelled(1, 2), labelled(3))


def test_lists_of_paths_choose_their_images(packer, root):
    src, test = root(FOOD), packer.labels("TestImages.txt", lines(3))
    assert "images/apple pie/2.jpg" in packer(src, *packer.labels("train1.txt", lines(1)), *test).ok().err
    assert packer.packed("train") == labelled(1, prefix="images/")
    packer(src, *test).ok()
    assert list(packer.store.manifest.splits) == ["val"]
    assert packer.packed("val") == labelled(3, prefix="images/")
