"""Published sets whose folders and archives differ from plain class folders."""

import io
import tarfile

import pytest

from benchmarks.forms import write_files, write_tar
from fastimagenet import UserError
from fastimagenet.data.sources.detect import open_source

SCENES = ["a/airfield", "a/apartment_building/outdoor", "b/bakery/shop", "b/beach"]


def read(src):
    source = open_source(src)
    source.survey()
    return [image[:3] for image in source.images()]


def tar_bytes(names, content=b"x"):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name in names:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("at", "inner"),
    [
        ("imagenetv2-top-images.tar.gz", "imagenetv2-top-images-format-val/"),
        ("download.tar", "imagenetv2-threshold0.7/"),
        ("imagenetv2-matched-frequency-format-val", ""),
        ("ImageNetV2.zip", "images/"),
    ],
)
def test_imagenet_v2s_folders_are_labels(packer, at, inner):
    src = packer.source([f"{inner}{label}/{n}.jpeg" for label in (10, 2) for n in (0, 1)], at, distinct=True)
    packer(src).ok()
    assert list(packer.store.manifest.splits) == ["val"]
    assert packer.packed("val") == {f"{label}/{n}.jpeg": label for label in (10, 2) for n in (0, 1)}
    assert packer.store.manifest.reading.exif == "ignore"
    packer(src, "--val-fraction", "0.5").ok()
    assert sorted(packer.packed("train").values()) == sorted(packer.packed("val").values()) == [2, 10]


def test_only_the_folders_0_to_999_are_labels_under_any_name(packer):
    packer(packer.source([f"{label}/a.jpg" for label in range(1000)])).ok()
    assert packer.packed("train") == {f"{label}/a.jpg": label for label in range(1000)}
    assert "sort as text" in packer(packer.source([f"{label}/a.jpg" for label in range(11)], "other")).ok().err
    assert packer.packed("train")["10/a.jpg"] == 2


@pytest.mark.parametrize(
    ("at", "inner"), [("imagenet-r.tar", "imagenet-r/"), ("ImageNet-Sketch.zip", "sketch/"), ("imagenet_a", "")]
)
def test_imagenets_variants_are_for_validation(packer, at, inner):
    src = packer.source([f"{inner}n0000000{n}/a.jpg" for n in (1, 2)], at)
    assert "Warning" not in packer(src).ok().err
    assert list(packer.store.manifest.splits) == ["val"]
    packer(src, "--val-fraction", "0").ok()
    packer(src, "--sizes", "16", again=True).ok()
    assert list(packer.store.manifest.splits) == ["train"]


@pytest.mark.parametrize("name", ["imagenet-resized", "imagenet-all", "imagenette", "imagenet_v2_train"])
def test_similar_names_are_for_training(packer, name):
    assert not open_source(packer.source(["n00000001/1.jpg", "n00000002/1.jpg"], name)).for_validation


@pytest.mark.parametrize("name", ["my_imagenet_v2", "my_imagenet_v2.tar", "imagenet-r.zip"])
def test_other_classes_under_a_known_name_are_for_training(packer, name):
    assert not open_source(packer.source(["cat/1.jpg", "dog/1.jpg"], name)).for_validation


@pytest.mark.parametrize("at", ["src", "src.tar", "src.zip"])
@pytest.mark.parametrize("above", ["", "data_256/", "places/train/"])
def test_letter_folders_are_part_of_the_class(packer, caplog, at, above):
    found = read(packer.source([f"{above}{scene}/{n}.jpg" for scene in SCENES for n in range(33)], at))
    assert [class_name for *_, class_name in found] == [scene for scene in SCENES for _ in range(33)]
    assert not caplog.records


def test_places365_with_its_lists(packer):
    src = packer.source([*(f"data_256/{scene}/1.jpg" for scene in SCENES), "val_256/Places365_val_1.jpg"])
    train = packer.labels("places365_train_standard.txt", "".join(f"/{s}/1.jpg {n}\n" for n, s in enumerate(SCENES)))
    classes = packer.classes("".join(f"/{scene} {n}\n" for n, scene in enumerate(SCENES)))
    packer(src, *train, *packer.labels("places365_val.txt", "Places365_val_1.jpg 2"), *classes).ok()
    assert (packer.store.classes, packer.packed("val")) == (SCENES, {"val_256/Places365_val_1.jpg": 2})


@pytest.mark.parametrize("at", ["src", "src.tar"])
def test_other_nesting_gets_a_warning(packer, at):
    err = packer(packer.source(["a/augmented/1.jpg", "b/augmented/1.jpg"], at)).ok().err
    assert err.count("the images in a/augmented/ get the class 'a'") == 1
    assert packer.store.classes == ["a", "b"]


def test_a_tar_of_tars_is_surveyed_from_its_start(tmp_path):
    inner = [(f"winter21_whole/n{n:08}.tar", tar_bytes(f"n{n:08}_{k}.JPEG" for k in range(9))) for n in range(40)]
    src = write_tar(inner, tmp_path / "winter21_whole.tar.gz")
    assert [class_name for *_, class_name in read(src)] == [f"n{n:08}" for n in range(40) for _ in range(9)]
    src.write_bytes(src.read_bytes()[:-20])  # which only a reader that reaches the end can notice
    assert list(open_source(src).survey()) == ["train"]


@pytest.mark.parametrize("kept", [0, 1024, 1536])
def test_an_inner_tar_that_is_cut_short_does_not_run_into_the_next(tmp_path, kept):
    whole = tar_bytes(["1.jpg", "2.jpg"])
    with pytest.raises(UserError, match="cut short"):
        read(write_tar([("cat.tar", whole[:kept]), ("dog.tar", whole)], tmp_path / "pets.tar"))


@pytest.mark.parametrize("write", [write_files, write_tar])
def test_tars_are_classes_only_if_they_are_not_numbered_parts(tmp_path, write):
    tars = [("cat.tar", tar_bytes(["cat/1.jpg"])), ("dog.tar", tar_bytes(["1.jpg"]))]
    assert [class_name for *_, class_name in read(write(tars, tmp_path / "pets.tar"))] == ["cat", "dog"]
    with pytest.raises(UserError, match="part-0"):
        read(write([(f"part-{n}.tar", tar_bytes(["1.jpg"])) for n in (0, 1)], tmp_path / "parts.tar"))


@pytest.mark.parametrize("stems", [("train", "unlabeled"), ("part_a", "part_b")])
def test_tars_named_for_a_split_or_a_part_are_no_classes(tmp_path, stems):
    with pytest.raises(UserError, match="several tars"):
        read(write_files([(f"{stem}.tar", tar_bytes([f"{stem}.jpg"])) for stem in stems], tmp_path))


@pytest.mark.parametrize("stems", [("east", "west"), ("n00000001", "n00000002")])
def test_a_list_does_not_yield_to_the_names_of_tars(packer, stems):
    for stem in stems:
        packer.source([f"{stem}.jpg"], f"src/train/{stem}.tar")
    src = packer.source(["val/1.jpg"])
    text = f"{stems[0]}.jpg 1\n{stems[1]}.jpg 0\n1.jpg 1"
    packer(src, *packer.labels("l.txt", text)).refused("cannot label", "Unpack")
    if stems[0].startswith("n"):
        packer(src, *packer.labels("l.txt", "1.jpg 1")).ok()
        assert (packer.store.classes, packer.packed("val")) == (list(stems), {"val/1.jpg": 1})


@pytest.mark.parametrize(
    ("stem", "images", "phrase"),
    [
        ("train_fold", "12", "several tars"),
        ("train_v", "12", "several tars"),
        ("train_", "11", "both hold train/a/1.jpg"),
        ("train_part", "12", None),
        ("Train-shard-", "12", None),
    ],
)
def test_folds_and_versions_are_no_parts(tmp_path, stem, images, phrase):
    for number, image in enumerate(images):
        write_tar([(f"a/{image}.jpg", b""), (f"b/{image}.jpg", b"")], tmp_path / f"{stem}{number}.tar")
    if phrase:
        with pytest.raises(UserError, match=phrase):
            read(tmp_path)
    else:
        assert len(read(tmp_path)) == 4


def test_a_stray_tar_among_class_folders_is_no_class(tmp_path):
    files = [("backup.tar", tar_bytes(["1.jpg"])), ("a/1.jpg", b""), ("b/1.jpg", b"")]
    assert [class_name for *_, class_name in read(write_tar(files, tmp_path / "set.tar"))] == ["a", "b"]


def test_numbered_archives_of_a_split(tmp_path, caplog):
    for number, name in ((0, "a/1.jpg"), (2, "b/1.jpg")):
        write_tar([(name, b"")], tmp_path / f"parts/train_{number}.tar")
        write_tar([(name, b"")], tmp_path / f"sizes/train_{160 + 80 * number}.tar")
    assert read(tmp_path / "parts") == [("train", "train/a/1.jpg", "a"), ("train", "train/b/1.jpg", "b")]
    assert "train shards numbered 1 are missing" in caplog.text
    with pytest.raises(UserError, match="several tars"):
        read(tmp_path / "sizes")


def test_a_cache_of_several_sets_or_revisions_is_not_guessed_at(tmp_path):
    write_files([(f"hub/datasets--{name}/snapshots/{n}/README.md", b"") for name in "ab" for n in "12"], tmp_path)
    for src, phrase in ((tmp_path, "datasets--a, datasets--b"), (tmp_path / "hub/datasets--a", "2 revisions")):
        with pytest.raises(UserError, match=phrase):
            read(src)


@pytest.mark.parametrize(
    "names",
    [
        ["a.input.jpg", "a.output.cls", "a.meta.json", "b.input.jpg", "b.output.cls"],
        ["a.cls", "a.rgb.jpg", "b.cls", "b.rgb.jpg"],
        ["x.a.jpg", "x.a.cls", "x.b.cls", "x.b.jpg"],
    ],
)
def test_webdatasets_keys(tmp_path, names):
    files = [(name, b"7" if "a" in name.split(".") else b"3") for name in names]
    assert [label for *_, label in read(write_tar(files, tmp_path / "train-0.tar"))] == ["7", "3"]


def shard(tmp_path, parts):
    """The bare label of each of two samples is 7, and any other is 3."""
    content = {"cls": b"7", "json": b'{"label": 7}', "aux.json": b'{"label": 3}'}
    files = [(f"{key}.{part}", content.get(part, b"3")) for key in "ab" for part in parts.split()]
    return write_tar(files, tmp_path / "train-0.tar")


@pytest.mark.parametrize(
    "parts", ["jpg json pred.cls", "cls depth.png jpg", "coarse.cls jpg cls", "aux.json cls jpg seg.png"]
)
def test_a_samples_bare_parts_come_first(tmp_path, parts):
    assert read(shard(tmp_path, parts)) == [("train", "a.jpg", "7"), ("train", "b.jpg", "7")]


@pytest.mark.parametrize(
    ("parts", "phrase"),
    [("cls left.jpg right.jpg", "a.left.jpg, a.right.jpg"), ("coarse.cls fine.cls jpg", "a.coarse.cls, a.fine.cls")],
)
def test_rival_parts_are_named(tmp_path, parts, phrase):
    with pytest.raises(UserError, match=phrase):
        read(shard(tmp_path, parts))


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("train/train-00000-of-01024", "TFRecord"),
        ("imagenet2012/5.1.0/imagenet2012-train.tfrecord-00000-of-01024", "TFRecord"),
        ("val.rec", "RecordIO"),
        ("train/data-00000-of-00002.arrow", "to_parquet"),
        ("train_500_0.50_90.beton", "FFCV"),
    ],
)
def test_formats_that_are_not_read_are_named(packer, name, phrase):
    src = packer.source([name])
    packer(src).refused(name, phrase)
    packer(src / name).refused(name, phrase)
