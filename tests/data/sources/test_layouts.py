"""Folders and label lists as people keep them, and sets without a split."""

import shutil
import unicodedata

import pytest
from noise_pictures import names_in, write_pictures

from benchmarks.forms import write_files, write_tar, write_zip
from fastimagenet import UserError
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.reader import Store

PREP = ("prep", "resize-imagenet")
CONTAINERS = pytest.mark.parametrize("container", ["", ".tar", ".zip"])


def kept_as(container, names, tmp_path, content=b""):
    write = {"": write_files, ".tar": write_tar, ".zip": write_zip}[container]
    return write([(name, content) for name in names], tmp_path / f"src{container}")


def read(src, labels=None):
    source = open_source(src, labels)
    source.survey()
    return sorted(image[:3] for image in source.images())


@CONTAINERS
def test_untidy_folders(tmp_path, container):
    images = ["Train/crème brûlée/a b.JPG", "Train/猫/deep/er.jpeg", "Validation/猫/train.webp"]
    decomposed = unicodedata.normalize("NFD", "Validation/crème brûlée/x.PNG")
    litter = [".DS_Store", "Train/猫/._a.jpg", "Train/猫/Thumbs.db", "Train/.ipynb_checkpoints/a.jpg", "test/a/b.jpg"]
    names = ["__MACOSX/my set/Train/猫/b.jpg", *(f"my set/{n}" for n in ["banner.png", *litter, *images, decomposed])]
    assert read(kept_as(container, names, tmp_path)) == [
        ("train", images[0], "crème brûlée"),
        ("train", images[1], "猫"),
        ("val", decomposed, "crème brûlée"),
        ("val", images[2], "猫"),
    ]


@CONTAINERS
def test_a_class_may_be_called_train(tmp_path, container):
    found = read(kept_as(container, ["set/train/1.jpg", "set/bus/1.jpg"], tmp_path))
    assert found == [("train", "bus/1.jpg", "bus"), ("train", "train/1.jpg", "train")]


@CONTAINERS
@pytest.mark.parametrize(
    "names",
    [
        ["train/1.jpg", "val/2.jpg"],
        ["train/1.jpg", "test/2.jpg"],
        ["1.jpg"],
        ["set/1.jpg"],
        ["train/a/1.jpg", "val/2.jpg"],
    ],
)
def test_images_without_classes_are_never_given_one(tmp_path, container, names):
    with pytest.raises(UserError, match="--labels"):
        read(kept_as(container, names, tmp_path))


@pytest.mark.parametrize(("container", "wrapping"), [("", "a"), (".zip", "a"), (".tar", "a"), (".tar", "a/b/c")])
def test_splits_are_found_under_wrapping_with_a_list(tmp_path, container, wrapping):
    (tmp_path / "labels").write_text("1.jpg cat\n2.jpg dog\n")
    src = kept_as(container, [f"{wrapping}/{name}" for name in ("train/1.jpg", "val/2.jpg", "test/3.jpg")], tmp_path)
    assert read(src, tmp_path / "labels") == [("train", "train/1.jpg", "cat"), ("val", "val/2.jpg", "dog")]


@pytest.mark.parametrize("container", ["", ".zip"])
@pytest.mark.parametrize("above", ["", "images/", "data/images/"])
def test_a_listed_class_called_train_loses_no_other_class(tmp_path, container, above):
    (tmp_path / "labels").write_text("1.jpg bus\n2.jpg train\n")
    names = [f"{above}bus/1.jpg", f"{above}train/2.jpg"]
    found = read(kept_as(container, names, tmp_path), tmp_path / "labels")
    assert [(split, label) for split, _, label in found] == [("train", "bus"), ("train", "train")]


@pytest.mark.parametrize("container", ["", ".zip"])
@pytest.mark.parametrize("text", ["1.jpg 0\n2.jpg 1\n", "bus/1.jpg 0\ntrain/2.jpg 1\n"])
def test_a_numbered_class_called_train_loses_no_other_class(tmp_path, container, text):
    (tmp_path / "labels").write_text(text)
    found = read(kept_as(container, ["bus/1.jpg", "train/2.jpg"], tmp_path), tmp_path / "labels")
    assert found == [("train", "bus/1.jpg", "0"), ("train", "train/2.jpg", "1")]


def test_a_tar_with_a_listed_class_called_train_is_refused(tmp_path):
    (tmp_path / "labels").write_text("1.jpg 0\n2.jpg 1\n")
    with pytest.raises(UserError, match=r"van/1.jpg does not fit .* Unpack"):
        read(kept_as(".tar", ["train/2.jpg", "van/1.jpg"], tmp_path), tmp_path / "labels")


@CONTAINERS
def test_train_stays_a_split_beside_images_that_the_list_is_not_for(tmp_path, container):
    (tmp_path / "labels").write_text("1.jpg 0\n")
    src = kept_as(container, ["extra/1.jpg", "extra/2.jpg", "train/1.jpg"], tmp_path)
    assert read(src, tmp_path / "labels") == [("train", "train/1.jpg", "0")]


def test_a_tar_whose_layout_changes_is_refused(tmp_path):
    with pytest.raises(UserError, match="does not fit the layout"):
        read(kept_as(".tar", [*(f"set/extra/{n}.jpg" for n in range(40)), "set/train/a/1.jpg"], tmp_path))


def test_links(tmp_path):
    write_files([("real/cat/1.jpg", b""), ("real/2.jpg", b""), ("src/val/dog/3.jpg", b"")], tmp_path)
    (tmp_path / "src/val/cat").symlink_to("../../real/cat")
    (tmp_path / "src/val/dog/2.jpg").symlink_to(tmp_path / "real/2.jpg")
    assert [name for _, name, _ in read(tmp_path / "src")] == ["val/cat/1.jpg", "val/dog/2.jpg", "val/dog/3.jpg"]
    for target, phrase in (("..", "leads back"), ("unmounted", "is gone")):
        (tmp_path / "src/val/bird").symlink_to(target)
        with pytest.raises(UserError, match=phrase):
            read(tmp_path / "src")
        (tmp_path / "src/val/bird").unlink()


@CONTAINERS
@pytest.mark.parametrize(
    "text",
    [
        "filename,label\na 1.jpg,big cat\né.jpg,dog\n",
        "\ufeffFileName;LABEL\r\n\r\na 1.jpg;big cat\r\n;\r\né.jpg ; dog\r\n",
        "My labels\n\nClass\tnote\tImage ID\nbig cat\tx, y\ta 1\ndog\t\te\u0301\n",
        "a 1.jpg big cat\né.jpg  dog",
        "id,note,label\na 1,like 2.jpg here,big cat\né,,dog\n",
        '"big cat","photos\\a 1.jpg"\n"dog","photos\\é.jpg"\n',
        "photo,kind\n./a 1.jpg,big cat\n./é.jpg,dog\n",
    ],
)
def test_label_lists_as_people_save_them(tmp_path, container, text):
    (tmp_path / "labels").write_bytes(text.encode())
    found = read(kept_as(container, ["a 1.jpg", "é.jpg"], tmp_path), tmp_path / "labels")
    assert found == [("train", "a 1.jpg", "big cat"), ("train", "é.jpg", "dog")]


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"a/1.jpg,cat\nc/1.jpg,dog\n", "no label for b/1.jpg"),
        (b"1.jpg,cat\n", "fits b/1.jpg and another"),
        (b"a/1.jpg,cat\nb/1.jpg,dog\na/1.jpg,dog\n", "both cat and dog"),
        (b"file,label\na/1.jpg,\nb/1.jpg,dog\n", "Line 2"),
        (b"a/1.jpg,cat,0\nb/1.jpg,dog,1\n", "3 columns"),
        ("a/1.jpg,cat".encode("utf-16"), "UTF-8"),
        (b"", "no rows"),
        (b"file,label\n", "no rows"),
        (b'a/1.jpg,"big\ncat"\nb/1.jpg,dog\n', "Line 1"),
    ],
)
def test_unclear_label_lists_are_refused(cli, tmp_path, content, phrase):
    (tmp_path / "labels").write_bytes(content)
    src = kept_as("", ["a/1.jpg", "b/1.jpg"], tmp_path)
    cli(*PREP, src, tmp_path / "data", "--labels", tmp_path / "labels").refused(phrase)


@pytest.mark.parametrize(
    ("written", "labels", "warning"),
    [
        ("10 2.0 1.0E+00", [10, 2, 1], "no image has 0"),
        ("10 2 -1", [1, 2, 0], "-1 among numbers"),
        ("Cat cat. dog", [0, 1, 2], "two classes"),
        ("9000000 10000000 5", [1, 2, 0], "--val-fraction"),
    ],
)
def test_numbers_and_near_misses_in_a_list(cli, shapes, tmp_path, written, labels, warning):
    src = kept_as("", ["0.jpg", "1.jpg", "2.jpg"], tmp_path, next(shapes.rglob("*.jpg")).read_bytes())
    (tmp_path / "labels").write_text("".join(f"{n}.jpg {label}\n" for n, label in enumerate(written.split())))
    assert warning in cli(*PREP, src, tmp_path / "data", "--labels", tmp_path / "labels", "--sizes", "16").ok().err
    assert Store(tmp_path / "data").labels("train").tolist() == labels


@CONTAINERS
def test_a_held_out_split_is_seeded_and_remembered(cli, tmp_path, container):
    src = write_pictures(tmp_path / "set", range(15), "ab")
    src = shutil.make_archive(src, container[1:], tmp_path, "set") if container else src
    assert "--val-fraction" in cli(*PREP, src, tmp_path / "whole", "--sizes", "16").ok().err
    held = []
    for number, seed in enumerate((0, 0, 1)):
        data = tmp_path / str(number)
        said = cli(*PREP, src, data, "--sizes", "16", "--val-fraction", "0.2", "--seed", seed).ok().err
        held.append(set(names_in(data, "val")))
        assert set(Store(data).labels("val")) == {0, 1} and f"Holding out {len(held[-1])} of the 30" in said
        assert len(held[-1] | set(names_in(data, "train"))) == 30
    assert held[0] == held[1] != held[2]
    cli(*PREP, src, data, "--sizes", "24").ok()
    assert Store(data).split("val").sizes == [16, 24]
    cli(*PREP, src, data, "--val-fraction", "0.3").refused("packed with --val-fraction 0.2")


def test_a_set_with_its_own_split_is_not_split_again(cli, shapes, tmp_path):
    cli(*PREP, shapes, tmp_path / "data", "--val-fraction", "0.1").refused("its own validation split")
    archive = shutil.make_archive(tmp_path / "set", "tar", shapes)
    cli(*PREP, archive, tmp_path / "data", "--val-fraction", "0.1").refused("its own validation split")


@CONTAINERS
@pytest.mark.parametrize(
    "folders",
    [
        {"ILSVRC2012_img_train": "train", "ILSVRC2012_img_val": "val"},
        {"seg_train/seg_train": "train", "seg_test/seg_test": None, "seg_pred": None},
        {"train2017": "train", "val2017": "val"},
        {"train/train": "train", "valid/valid": "val"},
        {"train/images": "train", "val/images": "val"},
    ],
)
def test_splits_and_their_wrappings_are_never_classes(tmp_path, container, folders):
    src = kept_as(container, [f"{folder}/{name}/1.jpg" for folder in folders for name in "ab"], tmp_path)
    if container == ".tar":
        with pytest.raises(UserError, match="Unpack"):
            read(src)
    else:
        assert read(src) == [
            (split, f"{at}/{name}/1.jpg", name) for at, split in folders.items() if split for name in "ab"
        ]


@CONTAINERS
def test_classes_may_mention_splits(tmp_path, container):
    classes = ["bullet train", "freight train", "test tube"]
    found = read(kept_as(container, [f"{name}/1.jpg" for name in classes], tmp_path))
    assert [class_name for *_, class_name in found] == classes


@pytest.mark.parametrize(("name", "split"), [("imagenet-val", "val"), ("train_val", "train"), ("oval", "train")])
def test_a_folder_and_its_tar_are_the_same_split(tmp_path, name, split):
    files = [("a/1.jpg", b""), ("b/1.jpg", b"")]
    for src in (write_files(files, tmp_path / name), write_tar(files, tmp_path / f"{name}.tar")):
        assert {found[0] for found in read(src)} == {split}


def test_row_numbers_are_not_labels(tmp_path):
    """As in Kaggle's val.txt and train_cls.txt."""
    (tmp_path / "val.txt").write_text("".join(f"ILSVRC2012_val_{n:08} {n}\n" for n in range(1, 50_001)))
    with pytest.raises(UserError, match="only count its rows"):
        read(kept_as("", ["ILSVRC2012_val_00000001.JPEG"], tmp_path), tmp_path / "val.txt")


@pytest.mark.parametrize("wrapping", ["", "set/train/"])
def test_a_store_inside_its_source_can_be_continued(cli, shapes, tmp_path, wrapping):
    image = next(shapes.rglob("*.jpg")).read_bytes()
    src = write_files([(f"{wrapping}a/1.jpg", image), (f"{wrapping}b/1.jpg", b"")], tmp_path / "src")
    cli(*PREP, src, src / "packed", "--sizes", "16").refused("b/1.jpg")
    (src / f"{wrapping}b/1.jpg").write_bytes(image)
    assert "Continuing" in cli(*PREP, src, src / "packed", "--sizes", "16").ok().err
    assert Store(src / "packed").classes == ["a", "b"]
