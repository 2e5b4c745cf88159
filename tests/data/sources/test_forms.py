"""Every form of the same images gives each the same label, and each form's own traps."""

import os
import pickle
import random
import re
import shlex
import shutil
import sys
import tarfile
import zlib
from collections import Counter
from fractions import Fraction

import lmdb
import msgpack
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support import FASTIMAGENET, files_of, run

from benchmarks import forms
from benchmarks.forms import WRITERS, Item, class_files, write_files, write_tar, write_zip
from fastimagenet.data.sources import imagenet, lmdb_to_shards, official
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.sources.official import read_structs
from fastimagenet.data.store.reader import Store
from fastimagenet.storage import s3

PREP = ("prep", "resize-imagenet")
FOUND = {
    "tar": "class folders in a tar",
    "tgz": "class folders in a tar",
    "zip": "class folders",
    "Kaggle folder": "Kaggle",
    "Kaggle zip": "Kaggle",
    "flat": "list of labels",
    "class tars": "a tar for each class",
    "tar of tars": "class folders in a tar",
    "hub archives": "in a tar",
    "imagefolder": "metadata.jsonl",
}


@pytest.fixture(scope="module")
def items(shapes):
    """Twelve classes, so that labels sorted as text would differ from labels sorted as numbers."""
    paths = sorted(shapes.rglob("*.jpg"))[:72]
    made = [Item("train", f"n{n % 12:08}", f"n{n % 12:08}_{n}.JPEG", path) for n, path in enumerate(paths[:48])]
    made += [Item("val", f"n{n % 12:08}", f"ILSVRC2012_val_{n + 1:08}.JPEG", path) for n, path in enumerate(paths[48:])]
    random.Random(0).shuffle(made)
    return made


@pytest.fixture
def prep(cli, tmp_path):
    return lambda src, *options: cli(*PREP, src, tmp_path / "data", "--sizes", "full", "--workers", "1", *options)


def labelled(data):
    """Images are told by their bytes, since not every form keeps names."""
    store = Store(data)
    return Counter(
        (split, zlib.crc32(store.column(split, "full")[position]), label)
        for split in store.manifest.splits
        for position, label in enumerate(store.labels(split).tolist())
    )


def expected(items):
    return Counter((item.split, zlib.crc32(item.path.read_bytes()), int(item.wnid[1:])) for item in items)


@pytest.mark.parametrize("form", WRITERS)
def test_every_form_gives_each_image_its_label(prep, cli, items, tmp_path, form):
    src = WRITERS[form](items, tmp_path / "src")
    outcome = prep(src, *(("--labels", src / "labels.csv") if form == "flat" else ())).ok()
    assert re.search(f"Found .*{FOUND.get(form, form)}.*: .*\\d.* images", outcome.err)
    assert "Warning" not in outcome.err
    assert labelled(tmp_path / "data") == expected(items)
    cli(*shlex.split(Store(tmp_path / "data").prep_command("--sizes 16"))[1:]).ok()
    assert cli("prep", "info", tmp_path / "data", "--json").json()["sizes"] == [16, "full"]


@pytest.mark.parametrize("form", ["class folders", "tgz", "Kaggle zip", "official", "parquet", "WebDataset", "LMDB"])
def test_forms_on_s3(prep, items, bucket, tmp_path, monkeypatch, form):
    monkeypatch.setattr(s3, "BLOCK_BYTES", 50_000)
    src = WRITERS[form](items, tmp_path / form)
    for name, content in files_of(tmp_path).items():
        bucket.put_object(Key=name, Body=content)
    outcome = prep(f"s3://mine/{src.relative_to(tmp_path)}")
    if form == "LMDB":
        outcome.refused("only be read from a disk", "s3://mine/LMDB/train.lmdb")
    else:
        outcome.ok()
        assert labelled(tmp_path / "data") == expected(items)


def test_wrong_addresses(prep, bucket):
    prep("s3://mine/nothing").refused("s3://mine/nothing does not exist")
    prep("s3://no-such-bucket/x").refused("NoSuchBucket", "credentials")
    prep("ftp://127.0.0.1/x.tar").refused("Download it first")


@pytest.mark.parametrize("route", ["devkit", "Kaggle"])
def test_all_real_validation_names_get_their_true_class(shared, tmp_path, route):
    labels, names = shared / "labels", [f"ILSVRC2012_val_{number:08}.JPEG" for number in range(1, 50_001)]
    random.Random(0).shuffle(names)
    if route == "devkit":
        real = (labels / name for name in ("meta.mat", "ILSVRC2012_validation_ground_truth.txt"))
        forms.write_devkit(*(path.read_bytes() for path in real), tmp_path)
        src = write_tar([(name, b"") for name in names], tmp_path / "ILSVRC2012_img_val.tar")
    else:
        lists = [(name, labels / name) for name in ("LOC_val_solution.csv", "LOC_synset_mapping.txt")]
        src = write_zip([*lists, *((f"ILSVRC/Data/CLS-LOC/val/{name}", b"") for name in names)], tmp_path / "k.zip")
    source = open_source(src)
    found = [wnid for _, wnid in sorted((image.name, image.class_name) for image in source.images())]
    assert found == (labels / "imagenet_2012_validation_synset_labels.txt").read_text().split()
    assert [source.classes.names.index(wnid) for wnid in found[:3]] == [65, 970, 230]
    assert source.classes.titles["n01440764"] == "tench, Tinca tinca"
    assert imagenet.differences("val", Counter(found), names) is None


def test_the_devkits_classes_are_read_as_scipy_reads_them(shared):
    content = (shared / "labels/meta.mat").read_bytes()
    expected = pytest.importorskip("scipy.io").loadmat(shared / "labels/meta.mat", squeeze_me=True)["synsets"]
    assert read_structs(content, "synsets", official.SYNSET_FIELDS) == expected[list(official.SYNSET_FIELDS)].tolist()


@pytest.mark.parametrize("damage", ["cut", "flipped", "html"])
def test_a_damaged_devkit_is_refused(prep, shared, tmp_path, damage):
    whole = (shared / "labels/meta.mat").read_bytes()
    damaged = {"cut": whole[:100_000], "flipped": whole[:5000] + b"?" + whole[5001:], "html": b"<html>"}[damage]
    forms.write_devkit(damaged, (shared / "labels" / official.GROUND_TRUTH).read_bytes(), tmp_path / "src")
    src = write_tar([("ILSVRC2012_val_00000001.JPEG", b"")], tmp_path / "src/ILSVRC2012_img_val.tar")
    prep(src).refused("meta.mat", "Download the devkit again")


def test_an_incomplete_imagenet_is_named(prep, shared, items, tmp_path):
    labels = shared / "labels"
    src = write_files([(f"val/ILSVRC2012_val_{n:08}.JPEG", items[0].path) for n in (1, 2, 4)], tmp_path / "src")
    prep(src).refused("outside any class folder", "devkit")
    options = ("--labels", labels / "LOC_val_solution.csv", "--classes", labels / "LOC_synset_mapping.txt")
    err = prep(src, *options).ok().err
    for phrase in ("3 val images", "49,997 are missing", "n01440764 (0)", "Missing: ILSVRC2012_val_00000003"):
        assert phrase in err
    assert Store(tmp_path / "data").labels("val")[:2].tolist() == [65, 970]
    assert not imagenet.has_imagenet_classes([f"n{number:08}" for number in range(1000)], from_imagenet=True)


def test_official_tars_need_the_devkit_and_also_serve_unpacked(prep, items, tmp_path):
    src = forms.official(items, tmp_path / "src")
    unpacked = [(f"val/{item.name}", item.path) for item in items if item.split == "val"]
    write_files([*unpacked, *class_files([item for item in items if item.split == "train"])], tmp_path / "unpacked")
    (src / "ILSVRC2012_devkit_t12.tar.gz").rename(tmp_path / "unpacked/ILSVRC2012_devkit_t12.tar.gz")
    prep(src).refused("ILSVRC2012_devkit_t12.tar.gz", "not beside it")
    prep(tmp_path / "unpacked").ok()
    assert labelled(tmp_path / "data") == expected(items)


def test_an_unreadable_image_is_named_with_its_archive(prep, items, tmp_path):
    (tmp_path / "bad").write_bytes(b"<html>")
    src = forms.official([*items, Item("train", "n00000003", "bad.JPEG", tmp_path / "bad")], tmp_path / "src")
    prep(src).refused("bad.JPEG in n00000003.tar in", "ILSVRC2012_img_train.tar", "--skip-bad")
    assert "Continuing after" in prep(src, "--skip-bad", "1").ok().err
    assert labelled(tmp_path / "data") == expected(items)


@pytest.mark.parametrize("form", ["tar", "tgz", "zip", "official", "parquet", "WebDataset", "LMDB"])
def test_a_download_that_is_cut_short_is_refused_and_continued(prep, items, tmp_path, form):
    src = WRITERS[form](items, tmp_path / "src")
    victim = max((path for path in (tmp_path / "src").rglob("*") if path.is_file()), key=os.path.getsize)
    content = victim.read_bytes()
    victim.write_bytes(content[: len(content) * 2 // 3])
    prep(src).refused(victim.name, "cut short")
    victim.write_bytes(content)
    prep(src).ok()
    assert labelled(tmp_path / "data") == expected(items)


@pytest.mark.parametrize("damage", ["cut", "garbled"])
def test_a_tar_that_fails_between_members_is_not_taken_for_whole(prep, items, tmp_path, damage):
    src = WRITERS["tar"](items, tmp_path)
    with tarfile.open(src) as archive:
        offset, content = archive.getmembers()[-1].offset, src.read_bytes()
    src.write_bytes(content[:offset] + (b"" if damage == "cut" else b"x" * 9 + content[offset + 9 :]))
    prep(src).refused("cut short or damaged")


def test_a_flipped_bit_in_a_zip_is_noticed(prep, items, tmp_path):
    src = WRITERS["zip"](items, tmp_path)
    content = bytearray(src.read_bytes())
    content[700] ^= 1
    src.write_bytes(content)
    prep(src).refused(items[0].name, "set.zip", "damaged")


@pytest.mark.parametrize("write", [write_tar, write_zip])
def test_members_never_write_outside_the_store(prep, items, tmp_path, write):
    climbing = [(f"../../train/{wnid}/a.jpg", items[0].path) for wnid in "ab"] + [("/train/b/c.jpg", items[1].path)]
    src = write(climbing, tmp_path / f"one/two/set.{write.__name__[-3:]}")
    prep(src).ok()
    assert Store(tmp_path / "data").labels("train").tolist() == [0, 1, 1]
    assert [name for name in files_of(tmp_path) if not name.startswith("data/")] == [str(src.relative_to(tmp_path))]
    assert not (tmp_path / "data/val").exists()


def test_a_tar_for_each_split(prep, items, tmp_path):
    for split in ("train", "val"):
        files = [(f"{item.wnid}/{item.name}", item.path) for item in items if item.split == split]
        write_tar(files, tmp_path / f"src/my_{split}.tar.gz")
    prep(tmp_path / "src").ok()
    assert labelled(tmp_path / "data") == expected(items)


def test_shards_in_a_zip_or_a_folder_named_like_a_split(prep, items, tmp_path):
    shards = files_of(forms.webdataset(items, tmp_path / "src")).items()
    twice = [(f"{size}/{name}", content) for size in ("160px", "320px") for name, content in shards]
    prep(write_zip(twice, tmp_path / "twice.zip")).refused("160px", "320px", "one set's folder")
    prep(write_zip(shards, tmp_path / "training.zip")).ok()
    assert labelled(tmp_path / "data") == expected(items)


def test_missing_shards_are_named_and_classes_name_the_numbers(prep, items, tmp_path):
    src = forms.parquet(items, tmp_path / "src")
    (src / "data/validation-00001-of-00002.parquet").unlink()
    (tmp_path / "classes.txt").write_text("\n".join(reversed(forms.wnids_of(items))))
    assert "val shards numbered 1 are missing" in prep(src, "--classes", tmp_path / "classes.txt").ok().err
    reordered = {(split, crc, 11 - label) for split, crc, label in labelled(tmp_path / "data")}
    assert len(reordered) == 60
    assert reordered < set(expected(items))


def test_numbers_stay_the_labels_where_classes_are_absent(prep, items, tmp_path):
    members = [
        (f"{n}.{suffix}", each) for n in (10, 2) for suffix, each in (("cls", b"%d" % n), ("png", items[n].path))
    ]
    prep(write_tar(members, tmp_path / "set-validation-00.tar")).ok()
    assert Store(tmp_path / "data").labels("val").tolist() == [10, 2]


def test_rows_and_samples_without_labels(prep, items, tmp_path):
    image = {"bytes": items[0].path.read_bytes(), "path": "a.jpg"}
    pyarrow.parquet.write_table(pyarrow.table({"image": [image], "label": [-1]}), tmp_path / "train.parquet")
    prep(tmp_path / "train.parquet").refused("a.jpg", "no label")
    pyarrow.parquet.write_table(pyarrow.table({"image": [image], "text": ["a"]}), tmp_path / "train.parquet")
    prep(tmp_path / "train.parquet").refused("image, text", "`label`")
    members = [("a.jpg", items[0].path), ("a.cls", b"0"), ("b.jpg", items[0].path)]
    prep(write_tar(members, tmp_path / "train-0.tar")).refused("b.jpg", "no label")


@pytest.mark.parametrize(
    ("dumps", "record"),
    [
        (msgpack.packb, lambda *pair: pair),
        (lambda value: msgpack.packb(value, use_bin_type=False), lambda *pair: pair),
        (lambda value: pickle.dumps(value, 2), lambda image, label: ((image,), np.array([label]))),
        (pickle.dumps, lambda image, label: (image, np.int64(label))),
        (lambda value: pickle.dumps(value, 5), lambda image, label: (np.frombuffer(image, "u1"), np.array([label]))),
    ],
)
def test_lmdb_encodings(prep, items, tmp_path, dumps, record):
    prep(forms.lmdbs(items, tmp_path / "src", dumps, record)).ok()
    assert labelled(tmp_path / "data") == expected(items)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_runs_code(prep, items, tmp_path):
    src = forms.lmdbs(items, tmp_path / "src", record=lambda image, _: (image, MakesFolder(tmp_path / "ran")))
    prep(src).refused("would run posix.mkdir")
    assert not (tmp_path / "ran").exists()


def test_the_advised_conversion_of_an_lmdb_works(prep, items, tmp_path):
    outcome = prep(forms.lmdbs(items, tmp_path / "src", record=lambda image, label: (image, Fraction(label))))
    outcome.refused("fractions.Fraction", "pyarrow==11.0.0")
    command = next(shlex.split(line) for line in outcome.err.splitlines() if line.startswith("  old/bin/python"))
    run(sys.executable, *command[1:], cwd=tmp_path).ok()
    prep(tmp_path / "shards").ok()
    assert labelled(tmp_path / "data") == expected(items)


@pytest.mark.parametrize(("last", "exif"), [(999, "ignore"), (998, "apply")])
def test_an_lmdb_counts_as_imagenet_by_its_last_label_even_when_converted(cli, items, tmp_path, last, exif):
    src = forms.lmdbs(items, tmp_path / "src", record=lambda image, _: (image, last))
    lmdb_to_shards.convert(src / "val.lmdb", tmp_path)
    for number, given in enumerate((src / "val.lmdb", *tmp_path.glob("*.tar"))):
        cli(*PREP, given, tmp_path / str(number), "--sizes", "16").ok()
    assert [Store(tmp_path / name).manifest.reading.exif for name in "01"] == [exif, exif]


def test_an_lmdb_from_old_pyarrow_is_recognised(prep, tmp_path):
    with lmdb.open(str(tmp_path / "train.lmdb")) as database, database.begin(write=True) as records:
        records.put(b"__keys__", bytes(16) + b"\xff\xff\xff\xff")  # how pyarrow.serialize begins
    prep(tmp_path / "train.lmdb").refused("pyarrow.serialize", "lmdb_to_shards.py")


def test_a_missing_library_is_named(prep, items, tmp_path, monkeypatch):
    src = forms.parquet(items, tmp_path / "src")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    prep(src).refused("pip install 'fastimagenet[parquet]'")


def test_what_is_no_image_set(tmp_path):
    write_files([("notes.txt", b"")], tmp_path / "src")
    run(*FASTIMAGENET, *PREP, tmp_path / "src", tmp_path / "data").refused("no image set", "notes.txt")


@pytest.mark.parametrize("unpacked", ["train", "val"])
def test_the_official_tars_supply_a_split_that_is_not_unpacked(prep, items, tmp_path, unpacked):
    src = WRITERS["official"](items, tmp_path / "src")
    chosen = [item for item in items if item.split == unpacked]
    folder = (lambda item: f"train/{item.wnid}") if unpacked == "train" else (lambda item: "val")
    write_files([(f"{folder(item)}/{item.name}", item.path.read_bytes()) for item in chosen], src)
    assert f"the folder {unpacked}/" in prep(src).ok().err
    assert labelled(tmp_path / "data") == expected(items)


@pytest.mark.parametrize("given", ["folder", "tar"])
def test_kaggle_in_a_tar(prep, items, tmp_path, given):
    src = WRITERS["Kaggle folder"](items, tmp_path / "src")
    tar = src / "imagenet_object_localization.tar.gz"
    with tarfile.open(tar, "w:gz", dereference=True) as archive:
        archive.add(src / "ILSVRC", "ILSVRC")
    shutil.rmtree(src / "ILSVRC")
    (src / "LOC_val_solution.csv").rename(tmp_path / "away")
    prep(src if given == "folder" else tar).refused("LOC_val_solution.csv", "beside the tar")
    assert not (tmp_path / "data").exists()
    (tmp_path / "away").rename(src / "LOC_val_solution.csv")
    assert "Kaggle" in prep(src if given == "folder" else tar).ok().err
    assert labelled(tmp_path / "data") == expected(items)


def test_tiny_imagenet_in_a_tar_is_refused(prep, tmp_path, items):
    image = items[0].path.read_bytes()
    files = [("t/train/a/images/1.JPEG", image), ("t/val/images/2.JPEG", image), ("t/val/val_annotations.txt", b"")]
    prep(write_tar(files, tmp_path / "tiny.tar")).refused("Tiny ImageNet", "Unpack")


def test_the_official_tars_with_a_list_in_place_of_the_devkit(prep, items, tmp_path):
    src = forms.official(items, tmp_path / "src")
    rows = "".join(f"{item.name} {int(item.wnid[1:])}\n" for item in items if item.split == "val")
    (tmp_path / "val.txt").write_text(rows)
    prep(src, "--labels", tmp_path / "val.txt").ok()
    assert labelled(tmp_path / "data") == expected(items)


def test_the_official_training_tar_unpacked_into_its_class_tars(prep, items, tmp_path):
    src = forms.official(items, tmp_path / "src")
    shutil.unpack_archive(src / "ILSVRC2012_img_train.tar", src / "train")
    assert "a tar for each class, and the official" in prep(src).ok().err
    assert labelled(tmp_path / "data") == expected(items)
