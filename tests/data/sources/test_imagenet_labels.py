"""ImageNet's labels come in several numberings, of which published networks use one."""

import json

import pytest

from fastimagenet.data.sources.detect import open_source

VAL = [f"ILSVRC2012_val_{number:08}.JPEG" for number in range(1, 6)]
STANDARD, DEVKIT = [65, 970, 230, 809, 516], [490, 361, 171, 822, 297]


@pytest.fixture(scope="module")
def wnids():
    return list(pytest.importorskip("timm.data").ImageNetInfo().label_names())


@pytest.fixture(scope="module")
def devkit_order(wnids):
    """An order that agrees with the devkit's on the first validation images."""
    order = [wnid for label, wnid in enumerate(wnids) if label not in STANDARD][::-1]
    for number, label in sorted(zip(DEVKIT, STANDARD, strict=True)):
        order.insert(number - 1, wnids[label])
    return order


def caffe(names, labels):
    return "".join(f"{name} {label}\n" for name, label in zip(names, labels, strict=True))


def val_classes(packer):
    return [packer.store.classes[label] for label in packer.packed("val").values()]


@pytest.mark.parametrize("at", ["src", "src.tar"])
@pytest.mark.parametrize("lists", ["val", "joined", "both"])
def test_caffes_lists_beside_wnid_folders(packer, at, lists):
    classes = ["n01440764", "n01443537", "n01484850"]
    train = [f"{wnid}/{wnid}_1.JPEG" for wnid in classes]
    src = packer.source([*(f"train/{name}" for name in train), *(f"val/{name}" for name in VAL[:3])], at)
    rows = {"train": caffe(train, range(3)), "val": caffe(VAL[:3], [2, 0, 1])}
    options = {
        "val": packer.labels("val.txt", rows["val"]),
        "joined": packer.labels("all.txt", rows["train"] + rows["val"]),
        "both": [*packer.labels("train.txt", rows["train"]), *packer.labels("val.txt", rows["val"])],
    }[lists]
    assert "Warning" not in packer(src, *options).ok().err
    packer(src, *options, "--sizes", "16", again=True).ok()
    assert (packer.store.classes, list(packer.packed("val").values())) == (classes, [2, 0, 1])
    assert list(packer.packed("train").values()) == [0, 1, 2]


@pytest.mark.parametrize("at", ["val", "val.tar"])
@pytest.mark.parametrize(("shift", "phrase"), [(0, "the devkit's ids."), (-1, "the devkit's ids minus 1")])
def test_devkit_ids_are_refused_before_any_work(packer, at, shift, phrase):
    labels = packer.labels("val.txt", caffe(VAL, [number + shift for number in DEVKIT]))
    packer(packer.source(VAL, at), *labels).refused(phrase, "65, 970", "LOC_val_solution.csv")
    assert not packer.data.exists()


def test_a_class_list_must_be_in_the_order_of_the_numbers(packer, wnids, devkit_order):
    src, standard = packer.source(VAL, "val"), packer.labels("standard.txt", caffe(VAL, STANDARD))
    map_clsloc = packer.classes("".join(f"{wnid} {n} thing\n" for n, wnid in enumerate(devkit_order, 1)))
    packer(src, *standard, *map_clsloc).refused("another order", "LOC_synset_mapping.txt")
    err = packer(src, *packer.labels("val.txt", caffe(VAL, [n - 1 for n in DEVKIT])), *map_clsloc).ok().err
    assert "not in the sorted order" in err
    assert val_classes(packer) == [wnids[label] for label in STANDARD]
    keras = packer.classes(json.dumps({n: [wnid, "thing"] for n, wnid in enumerate(wnids)}, sort_keys=True))
    assert "order" not in packer(src, *standard, *keras).ok().err
    assert val_classes(packer) == [wnids[label] for label in STANDARD]


def test_tensorflows_labels_count_from_1(packer, wnids):
    src, labels = packer.source(VAL, "val"), packer.labels("val.txt", caffe(VAL, [n + 1 for n in STANDARD]))
    assert "TensorFlow's labels" in packer(src, *labels).ok().err
    packer(src, *labels, *packer.classes("\n".join(wnids))).refused("TensorFlow's labels")
    assert "TensorFlow" not in packer(src, *labels, *packer.classes("\n".join(["background", *wnids]))).ok().err
    assert val_classes(packer) == [wnids[label] for label in STANDARD]


def test_words_in_the_wrong_order_are_noticed(packer):
    words = [f"thing {'x' * (n % 40)} {'y' * (n // 40)}" for n in range(1000)]
    src, labels = packer.source(VAL, "val"), packer.labels("val.txt", caffe(VAL, STANDARD))
    words[65] = "sea snake"
    packer(src, *labels, *packer.classes("\n".join(words))).ok()
    packer(src, *labels, *packer.classes("\n".join(["background", *words]))).refused("another order")


def test_folders_that_a_script_filled_by_devkit_id_are_refused(packer, wnids):
    src = packer.source([f"{wnids[number - 1]}/{name}" for name, number in zip(VAL, DEVKIT, strict=True)], "val")
    packer(src, *packer.classes("\n".join(wnids))).refused("devkit's ids minus 1")


def test_a_set_that_trains_by_devkit_ids_only_gets_a_warning(packer):
    src = packer.source([*(f"train/{n}.jpg" for n in range(5)), *(f"val/{name}" for name in VAL)])
    labels = packer.labels("all.txt", caffe([*(f"{n}.jpg" for n in range(5)), *VAL], DEVKIT * 2))
    assert "near 0 on this store" in packer(src, *labels).ok().err


def test_made_up_labels_are_not_refused(packer, wnids):
    labels = packer.labels("val.txt", caffe(VAL, range(5)))
    assert "Check the labels" not in packer(packer.source(VAL, "val"), *labels).ok().err
    assert "Check the labels" in packer(packer.source(VAL, "val"), *labels, *packer.classes("\n".join(wnids))).ok().err


def test_tensorflows_list_has_a_wnid_for_each_validation_image(packer, wnids):
    labels = packer.labels("synset_labels.txt", "".join(f"{wnids[label]}\n" for label in STANDARD))
    packer(packer.source(VAL[::-1], "ILSVRC2012_img_val.tar"), *labels, *packer.classes("\n".join(wnids))).ok()
    assert packer.packed("val") == dict(zip(VAL, STANDARD, strict=True))


def test_the_real_lists_without_names(packer, shared):
    src = packer.source([VAL[0], VAL[1], "ILSVRC2012_val_00050000.JPEG"], "val")
    listed = shared / "labels/imagenet_2012_validation_synset_labels.txt"
    found = [image.class_name for image in open_source(src, listed).images()]
    assert found == ["n01751748", "n09193705", listed.read_text().split()[-1]]
    packer(src, "--labels", shared / "labels/ILSVRC2012_validation_ground_truth.txt").refused("devkit's ids")
