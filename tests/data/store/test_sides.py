"""Which pictures `--val-fraction` and `holdout` set aside, and how a picture is known."""

import shutil
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from noise_pictures import names_in, noise, write_pictures

import fastimagenet as fi
from fastimagenet.data.store.image_keys import image_keys, keys_from, numbers_of, set_aside
from fastimagenet.data.store.subset import subset
from fastimagenet.runs.origin import KEY_BITS, TrainedOn

PICTURES = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 3)), min_size=1, max_size=50)  # a key and a label


def sides(pictures, share):
    keys, labels = np.array(pictures, np.uint64).T
    return set_aside(keys, labels, share, "test").tolist()


@given(PICTURES, st.floats(0.01, 0.99))
def test_copies_fall_on_one_side_and_every_class_trains(pictures, share):
    aside = sides(pictures, share)
    assert len({(key, side) for (key, _), side in zip(pictures, aside, strict=True)}) == len(dict(pictures))
    trained = {label for (_, label), side in zip(pictures, aside, strict=True) if not side}
    assert trained == {label for _, label in pictures}
    assert sides(pictures[::-1], share) == aside[::-1]


@given(st.sets(st.integers(0, 999), min_size=2, max_size=30), st.floats(0.01, 0.99))
def test_a_picture_changes_sides_only_to_fill_an_empty_class(keys, share):
    among_all = sides([(key, 0) for key in range(1000)], share)
    usual, found = [among_all[key] for key in keys], sides([(key, 0) for key in keys], share)
    assert set(found) == {False, True}
    assert sum(one != other for one, other in zip(usual, found, strict=True)) == (len(set(usual)) == 1)


def test_the_share_is_met_on_average():
    assert np.mean(sides([(key, key % 7) for key in range(20_000)], 0.3)) == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_set_that_grows_and_shrinks_keeps_its_sides(tmp_path, suffix):
    pictures = write_pictures(tmp_path / "pictures", range(1, 31), suffix=suffix)
    before = fi.pack(pictures, tmp_path / "before", 16, val_fraction=0.3)
    write_pictures(pictures, [0], suffix=suffix)
    (pictures / f"b/7.{suffix}").unlink()
    for number in range(10):
        shutil.copy(pictures / f"a/{number}.{suffix}", pictures / f"c/copy-{number}.{suffix}")
    after = fi.pack(pictures, tmp_path / "after", 16, val_fraction=0.3)
    for old, new in ((before, after), (subset(before, holdout=0.4), subset(after, holdout=0.4))):
        for side, other in (("train", "val"), ("val", "train")):
            assert set(names_in(old, side)).isdisjoint(names_in(new, other))
            copies = {name.replace("c/copy-", "a/") for name in names_in(new, side) if "copy" in name}
            assert copies and copies <= set(names_in(new, side))


def test_classes_of_copies_cannot_be_split(cli, tmp_path):
    pictures = write_pictures(tmp_path / "pictures", [0])
    shutil.copy(pictures / "a/0.ppm", pictures / "a/1.ppm")
    cli("prep", "resize-imagenet", pictures, tmp_path / "data", "--val-fraction=0.5").refused("has one picture")
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("suffix", ["jpg", "png", "ppm"])
def test_a_store_gives_the_keys_of_its_sources_bytes(tmp_path, suffix):
    pictures = write_pictures(tmp_path / "pictures", range(9), classes=["a", "7, 8]"], suffix=suffix)
    store = fi.pack(pictures, tmp_path / "data", 16)
    numbers = [numbers_of((pictures / name).read_bytes()) for name in names_in(store, "train")]
    np.testing.assert_equal(image_keys(store, "train"), keys_from(*np.array(numbers, np.uint64).T))


def test_pngs_with_one_length_and_crc_are_told_apart(tmp_path):
    first = {}
    twins = next(
        (first[key], content)
        for content in (noise(number, "png") for number in range(5000))
        if first.setdefault(key := (len(content), zlib.crc32(content)), content) != content
    )
    stores = []
    for number, content in enumerate(twins):
        for split, picture in (("train", content), ("val", twins[1] if number else noise("other", "png"))):
            (folder := tmp_path / f"set{number}" / split / "a").mkdir(parents=True)
            (folder / "1.png").write_bytes(picture)
        stores.append(fi.pack(tmp_path / f"set{number}", tmp_path / f"data{number}", 16))
    assert TrainedOn.of(stores[0]).among_validation(stores[1]).tolist() == [False]


@given(st.sets(st.integers(0, 2**KEY_BITS - 1)), st.sets(st.integers(0, 2**KEY_BITS - 1)))
def test_a_record_of_images_reads_back(keys, crc_keys):
    record, data = TrainedOn.decode(TrainedOn(*(np.array(sorted(each), "u8") for each in (keys, crc_keys))).encode("x"))
    assert (record.keys.tolist(), record.crc_keys.tolist(), data) == (sorted(keys), sorted(crc_keys), "x")
