"""Stores in which an image has any number of classes. Never regenerate tests/format-3."""

import json
import shlex
import shutil
import signal
import sys

import numpy as np
import pytest
from noise_pictures import names_in, noise, write_pictures
from support import ROOT, files_of, run

import fastimagenet as fi
from benchmarks.forms import write_files
from fastimagenet import UserError
from fastimagenet.data.store import staging
from fastimagenet.data.store.class_sets import ClassSets
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import leaving_out, subset
from fastimagenet.utils.checksums import checked

FIXTURE = ROOT / "tests/format-3/store"
CLASSES = ["cat", "dog", "sofa"]
PREP = ("prep", "resize-imagenet")


def tags_of(name):
    """The bits of an image's number are its classes."""
    number = int(name.rpartition("/")[2].partition(".")[0])
    return [each for bit, each in enumerate(CLASSES) if number >> bit & 1]


def write_set(folder, train=8, val=4):
    """Return the pictures' folder and the options that give their labels."""
    names = [f"{split}/{n}.ppm" for split, count in (("train", train), ("val", val)) for n in range(count)]
    write_files([(name, noise(name)) for name in names], folder / "pictures")
    (folder / "l.csv").write_text("file,labels\n" + "".join(f"{name},{'|'.join(tags_of(name))}\n" for name in names))
    return folder / "pictures", ("--labels", folder / "l.csv", "--workers=1")


def assert_right_classes(store, split):
    expected = [[name in tags_of(image) for name in store.classes] for image in names_in(store, split)]
    assert store.class_sets(split).multi_hot().tolist() == expected


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "data")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    pictures, (_, labels, _) = write_set(folder := tmp_path_factory.mktemp("large"), 200, 8)
    return fi.pack(pictures, folder / "data", 8, labels=labels, multi_label=True, encoding="raw", workers=1)


def test_class_sets_agree_with_a_table_of_booleans():
    chance = np.random.default_rng(0)
    for _ in range(100):
        table = chance.random(chance.integers(1, 9, 2)) < chance.random()
        images, classes = table.shape
        sets = ClassSets.of(map(np.flatnonzero, table), classes)
        positions = chance.integers(images, size=chance.integers(12))
        chosen = chance.permutation(classes)[: chance.integers(1, classes + 1)]
        new_labels = np.full(classes, -1)
        new_labels[chosen] = np.arange(len(chosen))
        taken = sets.take(positions).relabelled(new_labels, len(chosen))
        expected = table[positions][:, chosen]
        assert np.array_equal(taken.multi_hot(), expected) and np.array_equal(taken.counts(), expected.sum(0))
        assert [each.tolist() for each in taken] == [np.flatnonzero(row).tolist() for row in expected]
        assert set(sets.pairs()[0]) == set(range(images))


def test_the_stored_format_opens_whole(cli, data):
    store = Store(data)
    assert json.loads((data / "store.json").read_text())["format"] == 3
    assert np.fromfile(data / "val/labels.bin", "<i4").tolist() == [0, 1, 1, 2, 0, 1, 0, 1]
    assert (store.multi_label, store.classes) == (True, CLASSES)
    for split in ("train", "val"):
        assert_right_classes(store, split)
    cli("prep", "verify", data).ok()
    assert cli("prep", "info", data, "--json").json()["multi_label"] is True
    assert "train images have 1.50 classes on average, and 1 have none" in cli("prep", "info", data).ok().out
    with pytest.raises(UserError, match="is a multi-label store"):
        store.labels("train")


def test_packing_again_gives_the_stored_labels_and_sizes_can_be_added(cli, data, tmp_path):
    pictures, labels = write_set(tmp_path)
    cli(*PREP, pictures, tmp_path / "new", *labels, "--sizes=8,12", "--multi-label").ok()
    cli(*PREP, pictures, data, *labels, "--sizes=12").ok()
    assert Store(data).sizes == [8, 12]
    assert Store(data).fingerprint == Store(tmp_path / "new").fingerprint == Store(FIXTURE).fingerprint
    assert (data / "train/labels.bin").read_bytes() == (tmp_path / "new/train/labels.bin").read_bytes()
    labels[1].write_text(labels[1].read_text().replace("train/3.ppm,cat|dog", "train/3.ppm,cat"))
    cli(*PREP, pictures, data, *labels, "--sizes=16").refused("train/3.ppm is new or changed")
    cli(*PREP, pictures, tmp_path / "other", *labels, "--sizes=8", "--multi-label").ok()
    assert Store(tmp_path / "other").fingerprint != Store(data).fingerprint


def test_a_store_remembers_how_its_cells_were_read(cli, tmp_path):
    pictures, labels = write_set(tmp_path, val=8)
    labels[1].write_text(labels[1].read_text().replace("|", "+").replace("dog", "hot;dog"))
    for name, options, classes in (
        ("many", ["--multi-label", "--label-separator=+"], 3),
        ("one", ["--label-separator=none"], 8),
    ):
        cli(*PREP, pictures, tmp_path / name, *labels, "--sizes=8", *options).ok()
        cli(*shlex.split(Store(tmp_path / name).prep_command("--sizes=12 --workers=1"))[1:]).ok()
        assert (len(Store(tmp_path / name).classes), Store(tmp_path / name).sizes) == (classes, [8, 12])
        labels[1].write_text(labels[1].read_text().replace(",\n", ",nothing\n"))
    cli(*PREP, pictures, tmp_path / "one", *labels, "--multi-label").refused("one label for each image", "new folder")


def test_a_single_label_store_has_nothing_of_the_new_format(tmp_path):
    store = fi.pack(write_pictures(tmp_path / "pictures", range(2)), tmp_path / "data", 8, workers=1)
    written = json.loads((store.root / "store.json").read_text())
    assert written["format"] == 2 and not written["reading"].keys() & {"multi_label", "label_separator"}
    assert store.class_sets("train").multi_hot().tolist() == np.eye(3, dtype=bool).repeat(2, 0).tolist()


def test_a_class_that_only_validation_has_needs_a_class_list(cli, tmp_path):
    pictures, labels = write_set(tmp_path, train=4, val=8)
    words = (*PREP, pictures, tmp_path / "data", *labels, "--sizes=8", "--multi-label")
    cli(*words).refused("train has no sofa", "--classes")
    (tmp_path / "classes.txt").write_text("sofa\ncat\ndog\n")
    cli(*words, "--classes", tmp_path / "classes.txt").ok()
    assert Store(tmp_path / "data").classes == ["sofa", "cat", "dog"]
    assert_right_classes(Store(tmp_path / "data"), "val")


def test_damaged_labels_and_swapped_classes_are_found(cli, data):
    path = data / "train/labels.bin"
    sound = path.read_bytes()
    for content in (sound[:-4], b"\x01" + sound[1:], sound + bytes(4)):
        path.write_bytes(content)
        cli("prep", "verify", data).refused("labels.bin is damaged")
    path.write_bytes(sound)
    manifest = checked(json.loads((data / "store.json").read_text()))
    (data / "store.json").write_text(json.dumps(manifest | {"classes": ["dog", "cat", "sofa"]}))
    cli("prep", "verify", data).refused("class list", "is damaged")


def test_a_stopped_prep_continues_with_mended_labels(cli, tmp_path):
    pictures, labels = write_set(tmp_path)
    words = (*PREP, pictures, tmp_path / "data", *labels, "--sizes=8", "--multi-label")
    right = labels[1].read_text()
    labels[1].write_text(right.replace("train/5.ppm,cat|sofa", "train/5.ppm,"))
    (pictures / "val/2.ppm").write_bytes(b"cut")
    cli(*words).refused("val/2.ppm")
    assert json.loads((tmp_path / "data/unfinished.json").read_text())["format"] == 3
    write_set(tmp_path)
    assert "Continuing" in cli(*words).ok().err
    assert Store(tmp_path / "data").fingerprint == Store(FIXTURE).fingerprint


@pytest.mark.lengthy
def test_a_killed_prep_ends_with_the_same_store(cli, tmp_path):
    from data.store.test_prep import KILLED_AT_NTH_SYNC

    pictures, labels = write_set(tmp_path, 40, 8)
    options = (*labels, "--sizes=8", "--multi-label")
    for nth in (30, 120):
        killed = run(sys.executable, "-c", KILLED_AT_NTH_SYNC, nth, *PREP, pictures, tmp_path / "killed", *options)
        assert killed.code == -signal.SIGKILL
    assert "Continuing" in cli(*PREP, pictures, tmp_path / "killed", *options).ok().err
    cli(*PREP, pictures, tmp_path / "whole", *options).ok()
    assert files_of(tmp_path / "killed") == files_of(tmp_path / "whole")


def test_a_validation_fraction_takes_pictures_of_any_combination(tmp_path):
    names = [f"{number}.ppm" for number in range(128)]
    pictures = write_files([(name, noise(name)) for name in names], tmp_path / "pictures")
    tags = {name: [f"bit {bit}" for bit in range(7) if number >> bit & 1] for number, name in enumerate(names)}
    (tmp_path / "l.json").write_text(json.dumps(tags))
    options = {"labels": tmp_path / "l.json", "workers": 1}
    fi.pack(pictures, tmp_path / "data", 8, multi_label=True, val_fraction=0.25, **options)
    store = fi.pack(pictures, tmp_path / "data", 12, **options)
    assert 16 < store.split("val").images == 128 - store.split("train").images < 48
    for split in ("train", "val"):
        found = [[store.classes[label] for label in each] for each in store.class_sets(split)]
        assert found == [tags[name] for name in names_in(store, split)]


def test_a_subset_of_the_classes_keeps_every_image(large):
    some = subset(large, ["sofa", "cat"])
    assert (some.multi_label, some.split("train").images) == (True, 200)
    assert_right_classes(some, "train")
    assert_right_classes(leaving_out(some, np.arange(8) % 3 == 0), "val")
    with pytest.raises(UserError, match="is a multi-label store"):
        some.labels("train")


def test_fractions_nest_and_keep_each_class(large):
    tiny, tenth, half = (subset(large, fraction=each) for each in (0.001, 0.1, 0.5))
    assert set(names_in(tiny, "train")) < set(names_in(tenth, "train")) < set(names_in(half, "train"))
    assert tiny.class_sets("train").counts().all() and half.split("train").images == 100
    assert_right_classes(half, "train")


def test_held_out_images_are_never_trained_on(large):
    held = subset(large, holdout=0.25)
    train, val = (names_in(held, split) for split in ("train", "val"))
    assert sorted(train + val) == sorted(names_in(large, "train")) and 30 < len(val) < 70
    assert 0 in held.class_sets("val").lengths
    assert names_in(subset(large, ["dog"], 0.5, 0.25), "val") == val
    assert_right_classes(held, "val")


def test_staging_from_s3(bucket):
    for name, content in files_of(FIXTURE).items():
        bucket.put_object(Key=f"data/{name}", Body=content)
    described = staging.describe_store("s3://mine/data")
    assert described.multi_label
    for _ in range(2):
        root = staging.stage("s3://mine/data", described.manifest, {"train": [8], "val": [8]})
        assert_right_classes(Store(root), "train")
        (root / "train/labels.bin").write_bytes(bytes(4))
