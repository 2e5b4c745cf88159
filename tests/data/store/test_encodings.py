"""Which encoding prep gives each size, and blocks through all that a store goes through."""

import json
import shutil
import tarfile
import zlib

import numpy as np
import pytest
from support import ROOT, difference, files_of, stored_pixels

import fastimagenet as fi
from fastimagenet.data.store.format import INDEX_RECORD
from fastimagenet.data.store.reader import Store

PREP = ("prep", "resize-imagenet")
JPEG, FINE, FULL = "JPEG quality 90", "JPEG quality 98, full chroma", "JPEG quality 98"


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def codecs_in(data):
    return {f"{split}/{size}": str(codec) for split, size, codec in Store(data).manifest.codecs()}


def format_of(data, name="store.json"):
    return json.loads((data / name).read_text())["format"]


@pytest.mark.parametrize(
    ("options", "train", "val"),
    [
        ("", JPEG, "raw"),
        ("--quality 50", "JPEG quality 50", "raw"),
        ("--encoding blocks", "blocks", "raw"),
        ("--encoding raw", "raw", "raw"),
        ("--val-quality 90", JPEG, JPEG),
        ("--val-quality 100", JPEG, "JPEG quality 100, full chroma"),
        ("--val-encoding blocks", JPEG, "blocks"),
        ("--encoding blocks --val-encoding jpeg", "blocks", FINE),
    ],
)
def test_each_split_gets_its_encoding_and_later_sizes_follow(cli, shapes, data, options, train, val):
    described = cli(*PREP, shapes, data, "--sizes", "16,full", *options.split(), "--json").json()
    assert codecs_in(data) == {"train/16": train, "val/16": val, "train/full": FULL, "val/full": FULL}
    assert described["encodings"]["train"] == {"16": train.split()[0].lower(), "full": "jpeg"}
    assert format_of(data) == 2
    cli(*PREP, shapes, data, "--sizes", "16,24").ok()
    assert (codecs_in(data)["train/24"], codecs_in(data)["val/16"]) == (train, val)


@pytest.mark.parametrize(("encoding", "large"), [("jpeg", FINE), ("blocks", "raw")])
def test_validation_is_exact_except_at_a_large_size_beside_jpegs(shapes, data, encoding, large):
    codecs = codecs_in(fi.pack(shapes, data, [256, 257], encoding=encoding))
    assert (codecs["val/256"], codecs["val/257"]) == ("raw", large)


def test_with_no_training_images_to_pack_the_options_are_for_validation(cli, shapes, data):
    cli(*PREP, shapes, data, "--sizes", "16").ok()
    cli(*PREP, shapes, data, "--val-sizes", "24", "--encoding", "blocks").ok()
    assert codecs_in(data)["val/24"] == "blocks"


def test_a_recipe_for_gpus_gets_blocks_at_its_small_size(cli, shapes, data, tmp_path):
    expected = {"train/160": "blocks", "train/352": JPEG, "train/full": FULL}
    expected |= {"val/160": "raw", "val/352": FINE, "val/full": FULL}
    cli(*PREP, shapes, data, "--for", "fast-resnet50").ok()
    assert codecs_in(data) == expected
    cli(*PREP, shapes, tmp_path / "begun", "--sizes", "160", "--encoding", "blocks").ok()
    assert codecs_in(fi.pack(shapes, tmp_path / "begun", recipes="ffcv-40-epochs"))["train/352"] == JPEG
    assert codecs_in(fi.pack(shapes, tmp_path / "begun", recipes="fast-resnet50")) == expected


@pytest.mark.parametrize("commands", [["--for demo"], ["--for fast-resnet50 --quality 90"]])
def test_a_cpu_recipe_or_a_given_option_gets_no_blocks(cli, shapes, data, commands):
    for options in commands:
        cli(*PREP, shapes, data, *options.split()).ok()
    assert "blocks" not in codecs_in(data).values()


def test_a_recipe_for_gpus_adds_blocks_to_a_store_of_jpegs(shapes, data):
    fi.pack(shapes, data, 16)
    codecs = codecs_in(fi.pack(shapes, data, recipes="fast-resnet50"))
    assert (codecs["train/16"], codecs["train/160"]) == (JPEG, "blocks")


def test_blocks_are_added_to_a_store_whose_other_files_stay(cli, shapes, store, stores, data):
    cli(*PREP, shapes, data, "--sizes", "16").ok()
    before = files_of(data)
    cli(*PREP, shapes, data, "--sizes", "16", "--encoding", "blocks").refused("already holds size 16", "another size")
    cli(*PREP, shapes, data, "--sizes", "32", "--encoding", "blocks").ok()
    after = files_of(data)
    assert [name for name in before if before[name] != after[name]] == ["store.json"]
    assert after["train/32.data"] == files_of(stores["blocks"])["train/32.data"]
    assert (Store(data).fingerprint, format_of(data)) == (Store(store).fingerprint, 2)
    cli("prep", "preview", data, "--out", data.parent / "sheet.png").ok()


def test_a_stopped_prep_continues_to_the_same_blocks(cli, shapes, stores, tmp_path, data):
    source = shutil.copytree(shapes, tmp_path / "source")
    victim = source / "train/warm-disc/00004.jpg"
    victim.write_bytes(b"")
    cli(*PREP, source, data, "--sizes", "32", "--encoding", "blocks").refused(victim.name)
    assert format_of(data, "unfinished.json") == 2
    shutil.copy(shapes / victim.relative_to(source), victim)
    assert "Continuing after" in cli(*PREP, source, data, "--sizes", "32").ok().err
    assert files_of(data)["train/32.data"] == files_of(stores["blocks"])["train/32.data"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("--sizes 32", "--for fast-resnet50", {"train/160": "blocks", "val/160": "raw"}),
        ("--sizes 32 --val-quality 90", "--sizes 32 --encoding blocks", {"train/32": "blocks", "val/32": "raw"}),
        ("--sizes 32 --encoding raw", "--sizes 32 --encoding jpeg", {"train/32": JPEG}),
        ("--sizes 32 --encoding raw", "--sizes 16,32", {"train/16": "raw", "val/16": "raw"}),
    ],
)
def test_a_stopped_prep_decides_only_for_a_command_that_continues_it(
    cli, shapes, tmp_path, data, first, second, expected
):
    source = shutil.copytree(shapes, tmp_path / "source")
    (source / "train/warm-disc/00004.jpg").write_bytes(b"")
    cli(*PREP, source, data, *first.split()).refused("00004.jpg")
    cli(*PREP, source, data, *second.split(), "--skip-bad", "1").ok()
    assert codecs_in(data).items() >= expected.items()


def test_coarse_validation_jpegs_get_a_warning_unless_they_are_the_originals(cli, shapes, recipe, tmp_path, data):
    cli(*PREP, shapes, data, "--sizes", "32,64,full", "--val-quality", "90").ok()
    short = ("--set=ranks=1", "--set=batch=100", "--set=epochs=1", "--device=cpu")
    said = [cli("train", data, "--schedule", recipe, "--out", tmp_path / "run", *short).ok().err]
    for source in (32, 64, "full"):
        words = ("evaluate", data, "--weights", tmp_path / "run", "--arch", "tiny:troubled", "--source", source)
        said.append(cli(*words).ok().err)
    assert [each.count("can lower top-1") for each in said] == [1, 1, 0, 0]


def test_damaged_blocks_are_found_and_rebuilt(cli, shapes, stores, data):
    shutil.copytree(stores["blocks"], data)
    with (data / "train/32.data").open("r+b") as file:
        file.write(bytes(20))
    cli("prep", "verify", data).refused("train/cool-bar/00000.jpg", "--sizes 32")
    (data / "train/32.data").unlink()
    cli(*PREP, shapes, data, "--sizes", "32").ok()
    assert files_of(data) == files_of(stores["blocks"])


@pytest.mark.parametrize("loader", ["cpu", "device", "resident"])
@pytest.mark.parametrize("damage", ["height", "offset", "encoding"])
def test_an_index_that_does_not_fit_the_data_is_refused_despite_its_checksum(stores, data, loader, damage):
    shutil.copytree(stores["blocks"], data)
    manifest, index = json.loads((data / "store.json").read_text()), np.fromfile(data / "train/32.index", INDEX_RECORD)
    column = manifest["splits"]["train"]["columns"]["32"]
    if damage == "encoding":
        column["codec"]["encoding"] = "raw"
    else:
        index[damage][-1] += 8
    index.tofile(data / "train/32.index")
    column["index_crc"] = zlib.crc32(index)
    del manifest["checksum"]
    (data / "store.json").write_text(json.dumps(manifest))
    with pytest.raises(fi.UserError, match=r"32\.data is damaged"):
        fi.Loader(data, size=32, loader=loader)


def test_odd_images_come_back_from_blocks(shared, tmp_path):
    shutil.copytree(shared / "odd-images", tmp_path / "source/train/odd")
    blocks, raw = (
        fi.pack(tmp_path / "source", tmp_path / each, 61, encoding=each, skip_bad=99) for each in ("blocks", "raw")
    )
    blocks, raw = blocks.column("train", 61), raw.column("train", 61)
    errors = [difference(stored_pixels(blocks, n), stored_pixels(raw, n)).mean() for n in range(len(raw))]
    assert (len(errors) > 10, np.median(errors) < 3, max(errors) < 15) == (True, True, True)
    assert len(next(iter(fi.Loader(tmp_path / "blocks", size=32, source=61, batch=50))).labels) == 50


def test_validation_jpegs_lose_a_tenth_of_what_training_ones_do(photographs, tmp_path):
    for split in ("train", "val"):
        for folder in sorted(photographs.glob("val/*"))[:20]:
            shutil.copytree(folder, tmp_path / "source" / split / folder.name)
    stores = [
        fi.pack(tmp_path / "source", tmp_path / str(each), 160, encoding=each, val_encoding=each)
        for each in ("jpeg", "raw")
    ]
    errors = {
        split: np.mean(
            [
                (difference(*(stored_pixels(each.column(split, 160), n) for each in stores)) ** 2).mean()
                for n in range(20)
            ]
        )
        for split in ("train", "val")
    }
    assert 0 < errors["val"] < errors["train"] / 7


def test_a_run_stages_blocks_from_s3(cli, bucket, stores, recipe, tmp_path):
    for name, content in files_of(stores["blocks"]).items():
        bucket.put_object(Key=f"data/{name}", Body=content)
    train = ("--schedule", recipe, "--set=ranks=1", "--set=batch=50", "--device=cpu")
    cli("train", "s3://mine/data", *train, "--out", tmp_path / "staged").ok()
    cli("train", stores["blocks"], *train, "--out", tmp_path / "local").ok()
    assert len({(tmp_path / run / "model.safetensors").read_bytes() for run in ("staged", "local")}) == 1
    (staged,) = (tmp_path / "scratch").rglob("store.json")
    assert format_of(staged.parent) == 2


@pytest.mark.parametrize("options", ["--encoding blocks --quality 80", "--val-encoding raw --val-quality 80"])
def test_only_jpeg_has_a_quality(cli, shapes, data, options):
    cli(*PREP, shapes, data, *options.split()).refused(f"{options.split()[2]} is for JPEG")


def test_a_dry_run_writes_nothing_and_foretells_the_store(cli, shapes, tmp_path):
    data = tmp_path / "not/yet/made"
    words = (*PREP, shapes, data, "--for", "fast-resnet50")
    told, text = cli(*words, "--dry-run", "--json").json(), cli(*words, "--dry-run").ok().out
    assert list(tmp_path.iterdir()) == []
    assert all(phrase in text for phrase in ("GPU memory", "RAM", "blocks", "Nothing was written"))
    cli(*words).ok()
    real = {(each["split"], each["size"]): Store(data).column(each["split"], each["size"]) for each in told["sizes"]}
    assert [each["encoding"] for each in told["sizes"]] == [column.encoding for column in real.values()]
    assert [each["disk_bytes"] for each in told["sizes"]] == pytest.approx([c.nbytes for c in real.values()], rel=0.1)
    assert (len(real), told["fits"], told["seconds"] > 0) == (6, True, True)
    assert told["bytes_to_write"] == pytest.approx(sum(each["disk_bytes"] for each in told["sizes"]), abs=6)
    for phase, size in zip(told["memory"], (160, 352, "full"), strict=True):
        assert phase["ram_bytes"] == pytest.approx(real["train", size].nbytes + real["val", size].nbytes, rel=0.1)
        assert (phase["source"], phase["gpu_bytes"]) == (size, phase["ram_bytes"] if size == 160 else 0)

    before = files_of(data)
    again = cli(*words, "--sizes", "24", "--dry-run", "--json").json()
    assert [each["size"] for each in again["sizes"] if not each["packed"]] == [24, 24]
    assert files_of(data) == before


def test_a_dry_run_of_a_tar_says_when_the_disk_is_too_small(cli, shapes, data, tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "set.tar", "w") as archive:
        archive.add(shapes, "set")
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    told = cli(*PREP, tmp_path / "set.tar", data, "--dry-run").ok().out
    assert [phrase in told for phrase in ("does not fit", "roughly", "both splits", " 0 bytes")] == [True] * 3 + [False]


def test_format_2_as_it_was_first_written_opens_whole(cli):
    """Never regenerate tests/format-2."""
    data = ROOT / "tests/format-2/store"
    cli("prep", "verify", data).ok()
    assert codecs_in(data) == {"train/12": JPEG, "train/20": "blocks", "val/12": FINE, "val/20": "raw"}
    column = Store(data).column("train", 20)
    assert zlib.crc32(b"".join(stored_pixels(column, n).tobytes() for n in range(20))) == 1541830935
    with fi.Loader(data, size=16, source=20, batch=20, shuffle=False) as loader:
        assert [labels.tolist() for _, labels in loader] == [sorted([*range(10)] * 2)]
