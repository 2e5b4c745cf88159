"""`prep duplicates`, prep's count of exact copies, and near copies in the splits that we choose."""

import io
import json
import random
import shutil
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from noise_pictures import names_in, write_pictures
from pictures_with_copies import save, scene, write_with_copies
from PIL import Image, ImageDraw
from support import files_of, run
from tagged import pack_with_tags

import fastimagenet as fi
from fastimagenet.data.store import job, likeness
from fastimagenet.data.store.decoding import decode, decode_thumbnail
from fastimagenet.data.store.format import (
    JOURNAL_NAME,
    MANIFEST_NAME,
    PLAIN,
    THUMBNAILS,
    Journal,
    read_document,
    write_document,
)
from fastimagenet.data.store.image_keys import image_keys
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.subset import subset
from fastimagenet.data.store.thumbnails import THUMBNAIL, thumbnail_of
from fastimagenet.errors import UserError

PLANTED = [
    {"train/cat/0.jpg", "val/cat/same.jpg", "val/cat/same-again.jpg"},
    {"train/cat/1.jpg", "val/dog/small.webp"},
    {"train/cat/2.jpg", "train/dog/squashed.png", "train/cat/poor.jpg"},
    {"val/dog/0.jpg", "val/dog/large.bmp"},
    {"train/dog/black.png", "train/dog/black-again.png"},
]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for name in (f"{split}/{each}/{n}.jpg" for split in ("train", "val") for each in ("cat", "dog") for n in range(4)):
        save(scene(name), root / name, quality=92)
    save(Image.new("RGB", (64, 64)), root / "train/dog/black.png")
    for copy in ("val/cat/same.jpg", "val/cat/same-again.jpg"):
        shutil.copy(root / "train/cat/0.jpg", root / copy)
    shutil.copy(root / "train/dog/black.png", root / "train/dog/black-again.png")
    save(scene("train/cat/1.jpg"), root / "val/dog/small.webp", 0.5, quality=60)
    save(scene("train/cat/2.jpg").resize((100, 100)), root / "train/dog/squashed.png")
    save(scene("train/cat/2.jpg"), root / "train/cat/poor.jpg", quality=30)
    save(scene("val/dog/0.jpg"), root / "val/dog/large.bmp", 2.5)
    return root


@pytest.fixture(scope="module")
def doubled(tmp_path_factory):
    return write_with_copies(tmp_path_factory.mktemp("doubled"), 12)


def groups_of(pictures):
    """Search pictures that have been through JPEG, and return groups of their numbers."""
    made = bytearray()
    for picture in pictures:
        picture.save(file := io.BytesIO(), "JPEG", quality=85)
        made += decode_thumbnail(file.getvalue(), "ignore", PLAIN)
    thumbnails = np.frombuffer(made, THUMBNAIL)
    numbers = np.arange(len(pictures), dtype=np.uint64)
    return likeness.find_near_copies(numbers, np.ones_like(numbers), thumbnails.__getitem__, 2)


def parted(store):
    """Return the pictures that have a copy on each side."""
    train, val = ({name.split(".")[0].removesuffix("-small") for name in names_in(store, s)} for s in ("train", "val"))
    assert train and val
    return train & val


def forget_near_copies(store, **reading):
    """Make the store as a release wrote it that did not look for them."""
    changes = {"near_copies": [], "reading": store.manifest.reading.model_copy(update=reading)}
    write_document(store.root / MANIFEST_NAME, store.manifest.model_copy(update=changes))
    return Store(store.root)


@pytest.mark.parametrize(("size", "encoding"), [(64, "jpeg"), (128, "blocks"), (96, "raw"), ("full", None)])
def test_the_planted_copies_are_found_and_nothing_is_written(cli, pictures, tmp_path, size, encoding):
    store = fi.pack(pictures, tmp_path / "data", size, encoding=encoding, workers=1)
    before = files_of(store.root)
    groups = cli("prep", "duplicates", store.root, "--json").json()
    assert [set(group["files"]) for group in groups[:3]] == [PLANTED[1], PLANTED[0], PLANTED[2]]
    assert sorted(sorted(group["files"]) for group in groups) == sorted(map(sorted, PLANTED))
    for group in groups:
        assert [[*each] for each in zip(group["splits"], group["classes"], strict=True)] == [
            name.split("/")[:2] for name in group["files"]
        ]
        assert group["exact"] == (set(group["files"]) in (PLANTED[0], PLANTED[4]))
        sizes = [(pictures / name).stat().st_size for name in group["files"]]
        assert sizes == sorted(sizes, reverse=True)
    assert files_of(store.root) == before


def test_prep_counts_exact_copies_and_keeps_a_published_split(cli, pictures, tmp_path):
    result = cli("prep", "resize-imagenet", pictures, tmp_path / "data", "--sizes=64", "--workers=1", "--json")
    assert "Exact copies of training images: 2 of the 12 validation images." in result.err
    assert result.json()["val_copies_of_train"] == 2
    assert sorted(names_in(tmp_path / "data", "val")) == sorted(
        f"{path.parent.name}/{path.name}" for path in pictures.glob("val/*/*")
    )
    text = cli("prep", "duplicates", tmp_path / "data").ok().out
    assert "val/dog/small.webp" in text
    assert "Validation images with a copy in training: 3 of 12" in text
    assert "Groups with different classes: 2" in text


def test_a_set_without_copies_says_so(cli, tmp_path):
    pictures = write_pictures(tmp_path / "pictures", range(4))
    result = cli("prep", "resize-imagenet", pictures, tmp_path / "data", "--sizes=16", "--val-fraction=0.3").ok()
    assert "Exact copies of training images: 0 of the" in result.err
    assert "near_copies" not in (tmp_path / "data" / MANIFEST_NAME).read_text()
    assert cli("prep", "duplicates", tmp_path / "data", "--json").json() == []
    assert "Groups of copies: 0" in cli("prep", "duplicates", tmp_path / "data").ok().out


def test_a_multi_label_store_gives_each_files_classes(cli, pictures, tmp_path):
    tags = {"train/cat/1.jpg": ["cat", "sofa"], "train/cat/2.jpg": ["cat"], "val/dog/small.webp": []}
    store = pack_with_tags(pictures, tags | {"val/dog/1.jpg": ["sofa"]}, tmp_path / "data", [64])
    assert cli("prep", "duplicates", store.root, "--json").json() == [
        {
            "files": ["train/cat/1.jpg", "val/dog/small.webp"],
            "splits": ["train", "val"],
            "classes": [["cat", "sofa"], []],
            "exact": False,
        }
    ]


def test_bad_input_is_refused(cli, pictures, tmp_path):
    cli("prep", "duplicates", pictures).refused("is not a packed store", "prep resize-imagenet")
    store = fi.pack(pictures, tmp_path / "data", 64, workers=1)
    (notes := tmp_path / "notes.html").write_text("mine")
    cli("prep", "duplicates", store.root, "--html", notes).refused("did not write it")
    assert notes.read_text() == "mine"
    with (store.root / "val/64.data").open("r+b") as file:
        file.write(b"damage")
    cli("prep", "duplicates", store.root).refused("64.data is damaged", "val/cat/0.jpg", "--val-sizes 64")


def test_a_store_without_digests_tells_equal_checksums_from_equal_files(cli, tmp_path):
    def with_the_same_crc(name):
        """Any bytes that end in their own CRC have the same CRC."""
        scene(name, (64, 64)).save(file := io.BytesIO(), "BMP")
        return file.getvalue() + zlib.crc32(file.getvalue()).to_bytes(4, "little")

    for name, shown in (("train/a/1.bmp", "one"), ("val/a/1.bmp", "one"), ("val/a/2.bmp", "other")):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / name).write_bytes(with_the_same_crc(shown))
    store = forget_near_copies(fi.pack(tmp_path / "set", tmp_path / "data", 64, workers=1), split_by="position")
    assert len(set(image_keys(store, "val").by_crc)) == 1
    assert [each["files"] for each in cli("prep", "duplicates", store.root, "--json").json()] == [
        ["train/a/1.bmp", "val/a/1.bmp"]
    ]
    assert cli("prep", "info", store.root, "--json").json()["val_copies_of_train"] == 1


def on_white(number, side):
    picture = Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(disc := Image.new("L", (side, side))).ellipse((0, 0, side, side), 255)
    picture.paste(scene(number, (side, side)), (64 - side // 2,) * 2, disc)
    return picture


def dark_with_caption(number):
    picture = scene(number, (128, 128)).point(lambda level: level // 20)
    ImageDraw.Draw(picture).text((4, 112), "CAMERA 1", "white")
    ImageDraw.Draw(picture).rectangle((0, 0, 127, 127), outline="white", width=3)
    return picture


def page_of_text(number):
    chance = random.Random(number)
    picture = Image.new("RGB", (128, 160), "white")
    for top in range(8, 150, 16):
        ImageDraw.Draw(picture).text((8, top), "".join(chance.choices("abcdefghijklmnop  ", k=22)), "black")
    return picture


LOOK_ALIKES = {
    "flat": lambda number: Image.new("RGB", (128, 128), (number,) * 3),
    "slopes": lambda number: Image.linear_gradient("L").point(lambda level: level * 0.8 + number),
    "dark": dark_with_caption,
    "specks": lambda number: on_white(number, 10),
    "small objects": lambda number: on_white(number, 28),
    "objects": lambda number: on_white(number, 70),
    "text": page_of_text,
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_pictures_that_only_look_alike_form_no_group(kind):
    assert groups_of([LOOK_ALIKES[kind](number) for number in range(30)]) == []


def test_copies_are_found_among_look_alikes():
    objects = [on_white(number, 70) for number in range(30)]
    assert groups_of([*objects, *(each.resize((90, 90)) for each in objects)]) == [[n, n + 30] for n in range(30)]


def test_small_steps_form_no_chain():
    first, last = scene("first"), scene("last")
    groups = groups_of([Image.blend(first, last, step / 60) for step in range(61)])
    assert sum(map(len, groups)) > 50
    assert max(group[-1] - group[0] for group in groups) < 25


def test_many_copies_of_one_picture_are_one_group():
    copies = [scene("placeholder").resize((width, 3 * width // 4)) for width in range(90, 190)]
    assert groups_of(copies) == [list(range(100))]


@pytest.mark.parametrize("seed", range(3))
def test_the_index_finds_close_hashes_and_only_those(seed):
    chance = np.random.default_rng(seed)
    bits = chance.random((3000, likeness.HASH_BITS), np.float32) < 0.5
    hashes = np.packbits(np.vstack([bits, bits ^ (chance.random(bits.shape, np.float32) < 0.03)]), axis=1)
    with ThreadPoolExecutor(2) as pool:
        assert likeness._candidates(hashes, pool).tolist() == [[n, n + 3000] for n in range(3000)]


def test_val_fraction_keeps_near_copies_on_one_side_and_more_sizes_keep_the_split(doubled, tmp_path, monkeypatch):
    store = fi.pack(doubled, tmp_path / "data", 64, val_fraction=0.4, workers=1)
    assert not parted(store)
    assert not parted(subset(store, holdout=0.4))
    monkeypatch.setattr(likeness, "MAX_DIFFERENT_BITS", -1)  # as if another release judged otherwise
    assert fi.pack(doubled, store, 32, workers=1).fingerprint == store.fingerprint
    assert not parted(subset(Store(store), holdout=0.4))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_that_is_decoded_small_gives_the_thumbnail_of_the_whole(orientation):
    chance = random.Random(orientation)
    picture = scene(orientation, (chance.randint(130, 1100), chance.randint(130, 1100)))
    (exif := Image.Exif())[0x112] = orientation
    picture.convert(chance.choice(["RGB", "RGB", "L", "CMYK"])).save(file := io.BytesIO(), "JPEG", exif=exif)
    small = np.frombuffer(decode_thumbnail(file.getvalue(), "apply", PLAIN), THUMBNAIL)
    whole = np.frombuffer(thumbnail_of(decode(file.getvalue(), "apply")[0]), THUMBNAIL)
    assert abs(small["grey"].astype(int) - whole["grey"]).mean() < 0.7
    assert small["short_side"] == whole["short_side"]


@pytest.mark.parametrize("val_fraction", [0, 0.4])
def test_sizes_encodings_and_workers_do_not_change_a_split(cli, doubled, tmp_path, val_fraction):
    coarse = fi.pack(doubled, tmp_path / "coarse", 8, quality=10, val_fraction=val_fraction, workers=1)
    fine = fi.pack(doubled, tmp_path / "fine", 96, encoding="raw", val_fraction=val_fraction, workers=2)
    assert len(coarse.manifest.near_copies) == 24
    assert coarse.fingerprint == fine.fingerprint
    assert names_in(subset(coarse, holdout=0.4), "val") == names_in(subset(fine, holdout=0.4), "val")
    result = cli("prep", "duplicates", coarse.root, "--json")
    assert len(result.json()) == 24
    assert "Size 8 hides some copies" in result.err


@pytest.mark.parametrize("lost", [False, True])
def test_a_stopped_prep_finds_the_same_copies(doubled, tmp_path, monkeypatch, lost):
    """A prep that an earlier release began has no thumbnails."""
    whole = fi.pack(doubled, tmp_path / "whole", 16, workers=1)
    keep = job.PackJob._keep

    def stopping(self, task, result):
        if task.image.class_name == "b":
            raise UserError("Stop.")
        keep(self, task, result)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="Stop"):
        patch.setattr(job.PackJob, "_keep", stopping)
        fi.pack(doubled, tmp_path / "data", 16, workers=1)
    journal = read_document(tmp_path / "data" / JOURNAL_NAME, Journal)
    assert journal.splits["train"][THUMBNAILS].images == 24
    if lost:
        del journal.splits["train"][THUMBNAILS]
        write_document(tmp_path / "data" / JOURNAL_NAME, journal)
    resumed = fi.pack(doubled, tmp_path / "data", 16, workers=1)
    assert files_of(resumed.root) == files_of(whole.root)
    assert not list(resumed.root.rglob(f"{THUMBNAILS}*"))


@pytest.mark.parametrize("val_fraction", [0, 0.3])
def test_a_class_whose_pictures_all_look_alike_is_still_shared_out(cli, doubled, tmp_path, val_fraction):
    source = shutil.copytree(doubled, tmp_path / "set")
    for number in range(40):
        picture = scene("fixed camera")
        ImageDraw.Draw(picture).point((20 + 2 * number, 50), "black")
        save(picture, source / "camera" / f"{number}.jpg")
    options = ("--sizes=16", "--workers=1", f"--val-fraction={val_fraction}")
    assert (
        "40 pictures look like much of their class"
        in cli("prep", "resize-imagenet", source, tmp_path / "data", *options).err
    )
    store = Store(tmp_path / "data") if val_fraction else subset(Store(tmp_path / "data"), holdout=0.3)
    assert 5 <= store.class_sets("val").counts()[store.classes.index("camera")] <= 20
    assert not parted(store)


def test_a_store_that_was_split_without_near_copies_keeps_its_split(doubled, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(likeness, "MAX_DIFFERENT_BITS", -1)
        store = fi.pack(doubled, tmp_path / "data", 64, val_fraction=0.4, workers=1)
    assert parted(store)
    assert fi.pack(doubled, store, 32, workers=1).fingerprint == store.fingerprint


def test_a_smaller_copy_joins_its_originals_side(doubled, tmp_path):
    originals = shutil.copytree(doubled, tmp_path / "originals", ignore=shutil.ignore_patterns("*.webp"))
    before = fi.pack(originals, tmp_path / "before", 64, val_fraction=0.4, workers=1)
    after = fi.pack(doubled, tmp_path / "after", 64, val_fraction=0.4, workers=1)
    assert [name for name in names_in(after, "val") if "small" not in name] == names_in(before, "val")


def test_val_fraction_splits_a_multi_label_set(doubled, tmp_path):
    shutil.copytree(doubled / "a", tmp_path / "set/train")
    classes = [[], ["cat"], ["cat", "sofa"], ["sofa"]]
    names = {f"train/{n}{end}": classes[n % 4] for n in range(12) for end in (".jpg", "-small.webp")}
    store = pack_with_tags(tmp_path / "set", names, tmp_path / "data", [64], val_fraction=0.3)
    assert not parted(store)
    assert store.classes == ["cat", "sofa"]
    assert store.class_sets("train").counts().all() and store.class_sets("val").counts().all()


def test_holdout_keeps_near_copies_on_one_side_but_an_older_store_keeps_its_images(cli, doubled, tmp_path):
    store = fi.pack(doubled, tmp_path / "data", 64, workers=1)
    assert not parted(subset(store, holdout=0.4))
    by_content = names_in(subset(store, holdout=0.4, holdout_by="content"), "val")
    older = forget_near_copies(store)
    assert parted(subset(older, holdout=0.4))
    assert len(cli("prep", "duplicates", store.root, "--json").json()) == 24
    assert names_in(subset(fi.pack(doubled, store, 32, workers=1), holdout=0.4), "val") == by_content


@pytest.mark.lengthy
def test_a_run_keeps_its_held_out_images_or_refuses_the_store(doubled, tmp_path, recipe):
    def train(data, name):
        fi.train(data, recipe, tmp_path / name, overrides={"holdout": 0.4, "ranks": 1}, device="cpu")
        return json.loads((tmp_path / name / "run.json").read_text())

    def resume(data, name):
        (tmp_path / name / "model.safetensors").unlink()
        return train(data, name)

    new = fi.pack(doubled, tmp_path / "new", [16, 32, "full"], workers=1)
    old = forget_near_copies(Store(shutil.copytree(new.root, tmp_path / "old")))
    on_old, on_new = train(old, "on-old"), train(new, "on-new")
    assert (on_old["holdout_by"], on_new["holdout_by"]) == ("content", "likeness")
    assert on_old["scored"] != on_new["scored"]
    assert resume(new, "on-old")["scored"] == on_old["scored"]
    with pytest.raises(UserError, match="scores other images"):
        resume(old, "on-new")


@pytest.mark.lengthy
def test_the_command_does_without_torch(pictures, tmp_path):
    store = fi.pack(pictures, tmp_path / "data", 64, workers=1)
    program = "import sys; sys.modules['torch'] = None; from fastimagenet.cli.app import main; main(sys.argv[1:])"
    arguments = ("prep", "duplicates", store.root, "--json", "--html", tmp_path / "page.html")
    assert len(run(sys.executable, "-c", program, *arguments).json()) == len(PLANTED)
