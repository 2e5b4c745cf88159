import json
import os
import resource
import shutil
import signal
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import FASTIMAGENET, difference, files_of, run, start, stored_pixels, wait_until

from fastimagenet import UserError
from fastimagenet.data.sources.base import SourceImage
from fastimagenet.data.store import decoding
from fastimagenet.data.store.decoding import stored_shape
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.workers import render
from fastimagenet.data.synthetic import CLASSES
from fastimagenet.utils.files import sole_writer

PREP = ("prep", "resize-imagenet")


@pytest.fixture
def source(shapes, tmp_path):
    """A copy of `shapes` that the test may change."""
    return shutil.copytree(shapes, tmp_path / "source")


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def test_default_sizes_and_info(cli, shapes, data):
    cli(*PREP, shapes, data).ok()
    info = cli("prep", "info", data, "--json").json()
    assert info["classes"] == sorted(CLASSES)
    assert info["splits"] == {"train": 100, "val": 30}
    assert info["sizes"] == [128, 160, 224, "full"]
    assert info["sizes_by_split"]["train"] == [128, 160, 224]


def test_for_a_recipe_stores_exactly_what_it_reads(cli, shapes, data):
    cli(*PREP, shapes, data, "--for", "dawn-8-machines", "--set", "val_source=full").ok()
    assert cli("prep", "info", data, "--json").json()["sizes_by_split"] == {
        "train": [160, 352, "full"],
        "val": ["full"],
    }


def test_labels_follow_sorted_folders(store):
    opened = Store(store)
    for split in ("train", "val"):
        folders = [opened.name_of(split, n).split("/")[1] for n in range(opened.split(split).images)]
        assert [sorted(CLASSES)[label] for label in opened.labels(split)] == folders


@given(st.integers(1, 7000), st.integers(1, 7000), st.integers(8, 512))
def test_shapes_keep_their_ratio_and_never_grow(height, width, size):
    rows, columns = stored_shape(height, width, size)
    assert min(rows, columns) == min(height, width, size)
    assert abs(max(rows, columns) - min(rows, columns) * max(height, width) / min(height, width)) <= 0.5 + 1e-6
    assert (rows - columns) * (height - width) >= 0


@pytest.mark.parametrize(("encoding", "levels"), [("raw", 0.3), ("jpeg", 4)])
def test_photographs_match_pillow_and_full_keeps_its_bytes(cli, photographs, data, encoding, levels):
    cli(*PREP, photographs, data, "--sizes", "160,full", "--encoding", encoding).ok()
    opened = Store(data)
    small, full, errors = opened.column("val", 160), opened.column("val", "full"), []
    for position in range(0, 200, 5):
        path = photographs / opened.name_of("val", position)
        pixels = stored_pixels(small, position)
        expected = Image.open(path).convert("RGB").resize(pixels.shape[1::-1], Image.Resampling.BILINEAR)
        errors.append(difference(pixels, expected).mean())
        assert full[position].tobytes() == path.read_bytes()
    assert np.mean(errors) < levels


def test_shrinking_is_antialiased(cli, tmp_path, data):
    (tmp_path / "src/val/a").mkdir(parents=True)
    stripes = np.tile(np.array([0, 255], np.uint8), (240, 120))
    Image.fromarray(stripes).save(tmp_path / "src/val/a/stripes.png")
    cli(*PREP, tmp_path / "src", data, "--sizes", "48", "--encoding", "raw").ok()
    assert difference(stored_pixels(Store(data).column("val", 48), 0), np.full((48, 48, 3), 127.5)).max() < 16


def test_each_image_is_decoded_once_for_all_sizes(shapes, monkeypatch):
    calls, decode = [], decoding.decode_region
    monkeypatch.setattr(decoding, "decode_region", lambda *given: calls.append(1) or decode(*given))
    codecs = dict.fromkeys([8, 16, 32], decoding.Codec(quality=90))
    content = next(shapes.rglob("*.jpg")).read_bytes()
    image = SourceImage("train", "picture", "a", len(content), content)
    rendered = render(image, codecs, "ignore", decoding.PLAIN, finds_copies=True)
    assert len(rendered.stored) == 3 and rendered.thumbnail
    assert len(calls) == 1


def test_a_size_added_later_equals_one_made_at_once(cli, shapes, store, data):
    cli(*PREP, shapes, data, "--sizes", "32", "--workers", "1").ok()
    fingerprint, first = Store(data).fingerprint, (data / "train/32.data").stat().st_mtime_ns
    cli(*PREP, shapes, data, "--sizes", "full,16,32").ok()
    assert Store(data).manifest == Store(store).manifest
    assert (Store(data).fingerprint, (data / "train/32.data").stat().st_mtime_ns) == (fingerprint, first)


def test_validation_alone_with_listed_classes(cli, source, data, tmp_path):
    shutil.rmtree(source / "train")
    listed = ["absent", *reversed(CLASSES)]
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbf" + "".join(f"{n} a, b\r\n\r\n" for n in listed).encode())
    cli(*PREP, source, data, "--sizes", "16", "--classes", tmp_path / "classes.txt").ok()
    cli(*PREP, source, data, "--sizes", "24").ok()
    opened = Store(data)
    assert opened.classes == listed
    assert list(opened.manifest.splits) == ["val"]
    assert [listed[label] for label in opened.labels("val")] == [
        opened.name_of("val", n).split("/")[1] for n in range(30)
    ]


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("\n".join(CLASSES[1:]).encode(), CLASSES[0]),
        (b"a\na\n", "more than once"),
        ("\n".join(["Class_name", *CLASSES]).encode(), "header"),
        ("a".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_class_lists(cli, shapes, data, tmp_path, content, phrase):
    (tmp_path / "classes.txt").write_bytes(content)
    cli(*PREP, shapes, data, "--classes", tmp_path / "classes.txt").refused(phrase)


def test_bad_sources(cli, source, data, tmp_path):
    cli(*PREP, tmp_path / "nowhere", data).refused("nowhere", "does not exist")
    shutil.rmtree(source / "val/cool-bar")
    cli(*PREP, source, data).refused("classes differ", "cool-bar")
    (source / "val/cool-bar").mkdir()
    cli(*PREP, source, data).refused("No images", "cool-bar")
    assert not data.exists()


def test_bad_arguments(cli, shapes, store, source, data):
    cli(*PREP, shapes, data, "--sizes", "12x").refused("'12x' is not a size")
    cli(*PREP, shapes, data, "--encoding", "raw", "--quality", "50").refused("--quality")
    cli(*PREP, shapes, source).refused("holds other files")
    shutil.copytree(store, data, dirs_exist_ok=True)
    cli(*PREP, shapes, data, "--sizes", "16", "--quality", "50").refused("already holds size 16 as JPEG quality 90")
    with sole_writer(data):
        run(*FASTIMAGENET, *PREP, shapes, data).refused("Another fastimagenet process")


@pytest.mark.parametrize("damage", [lambda content: b"", lambda content: b"<html>", lambda content: content[:700]])
def test_an_unreadable_image_is_named_and_finished_work_is_kept(cli, source, store, data, damage):
    victim = source / "train/warm-disc/00004.jpg"
    content = victim.read_bytes()
    victim.write_bytes(damage(content))
    command = (*PREP, source, data, "--sizes", "16,32,full")
    cli(*command).refused("train/warm-disc/00004.jpg", "Replace or remove")
    cli("prep", "info", data).refused("half-made")
    victim.write_bytes(content)
    assert "after the 74 images" in cli(*command).ok().err
    assert Store(data).manifest.splits == Store(store).manifest.splits


@pytest.mark.parametrize("change", ["remove", "add", "replace"])
def test_a_source_changed_behind_a_half_made_store(cli, source, data, tmp_path, change):
    (source / "val/warm-ring/bad.jpg").write_bytes(b"no")
    cli(*PREP, source, data, "--sizes", "16").refused("bad.jpg")
    (source / "val/warm-ring/bad.jpg").unlink()
    if change == "remove":
        (source / "train/warm-triangle/00009.jpg").unlink()
    else:
        shutil.copy(
            source / "train/warm-bar/00000.jpg", source / f"train/cool-disc/0000{3 if change == 'replace' else 33}.jpg"
        )
    for folder in (data, tmp_path / "fresh"):
        cli(*PREP, source, folder, "--sizes", "16,24").ok()
    assert files_of(data) == files_of(tmp_path / "fresh")


@pytest.mark.parametrize("change", ["remove", "add", "same length"])
def test_other_images_cannot_join_a_finished_store(cli, source, store, data, change):
    shutil.copytree(store, data)
    last = source / "val/warm-triangle/00002.jpg"
    if change == "remove":
        last.unlink()
    elif change == "add":
        shutil.copy(last, last.with_stem("00003"))
    else:
        last.write_bytes(last.read_bytes().replace(b"JFIF\0\1\1", b"JFIF\0\1\2"))
    cli(*PREP, source, data, "--sizes", "24").refused("packed from other images", "warm-triangle")
    assert Store(data).manifest == Store(store).manifest
    cli("prep", "verify", data).ok()


def test_free_space_is_checked_against_a_good_estimate(cli, photographs, data, tmp_path, monkeypatch):
    cli(*PREP, photographs, tmp_path / "measured").ok()
    needed = sum(path.stat().st_size for path in (tmp_path / "measured").rglob("*.data"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed * 0.95))
    cli(*PREP, photographs, data).refused("needs about", "Free some space")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed * 1.4))
    cli(*PREP, photographs, data).ok()


def test_a_write_that_fails_is_explained_and_continued(cli, shapes, store, data):
    command = (*PREP, shapes, data, "--sizes", "16,32,full")
    limited = run(*FASTIMAGENET, *command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (70_000,) * 2))
    limited.refused("Free some space")
    cli(*command).ok()
    assert files_of(data) == files_of(store)


KILLED_AT_NTH_SYNC = """
import os, signal, sys
from fastimagenet.cli.app import main
from fastimagenet.data.store import job
job.COMMIT_SECONDS, calls, sync = 0.0, iter(range(int(sys.argv[1]), -1, -1)), os.fsync
os.fsync = lambda file: sync(file) if next(calls) else os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[2:])
"""


@pytest.mark.lengthy
def test_killed_again_and_again_it_ends_with_the_same_store(cli, shapes, store, data):
    command = (*PREP, shapes, data, "--sizes", "16,32,full")
    reached = []
    for nth in (0, 1, 25, *np.random.default_rng(0).integers(100, 500, 4)):
        assert run(sys.executable, "-c", KILLED_AT_NTH_SYNC, nth, *command).code == -signal.SIGKILL
        with pytest.raises(UserError):
            Store(data)
        if nth >= 100:
            reached.append(json.loads((data / "unfinished.json").read_text())["splits"]["train"]["16"]["images"])
    assert reached == sorted(set(reached))
    cli(*command).ok()
    assert files_of(data) == files_of(store)


@pytest.fixture
def long_job(tmp_path):
    """Class folders that take some seconds to pack."""
    folder = tmp_path / "long/train/a"
    folder.mkdir(parents=True)
    noise = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.jpg", quality=95)
    for number in range(3000):
        os.link(tmp_path / "noise.jpg", folder / f"{number}.jpg")
    return tmp_path / "long"


@pytest.mark.parametrize("victim", ["worker", "parent", "ctrl-c"])
def test_no_process_waits_for_a_dead_one(long_job, data, victim):
    command = (*FASTIMAGENET, *PREP, long_job, data, "--sizes", "64", "--workers", "2")
    with start(*command, start_new_session=True) as prep:
        wait_until(lambda: (data / "train/64.data").exists() and (data / "train/64.data").stat().st_size)
        workers = psutil.Process(prep.pid).children()
        assert len(workers) == 2
        if victim == "ctrl-c":
            os.killpg(prep.pid, signal.SIGINT)
        else:
            (workers[0] if victim == "worker" else prep).kill()
        _, err = prep.communicate(timeout=30)  # the pipe stays open while any worker lives
    assert prep.returncode != 0
    assert {"worker": "worker died", "parent": "", "ctrl-c": "Interrupted"}[victim] in err
    assert "Traceback" not in err


PEAK_MEMORY = """
import re, resource, sys
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.store.pack import pack
pack(open_source(sys.argv[1]), sys.argv[2], {"train": [16, "full"]}, workers=2)
own = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1024)
"""


@pytest.mark.slow
def test_memory_does_not_grow_with_the_image_bytes(shapes, tmp_path):
    (tmp_path / "padded.jpg").write_bytes(next(shapes.rglob("*.jpg")).read_bytes() + bytes(1 << 19))
    peaks = []
    for count in (60, 600):
        folder = tmp_path / f"{count}/train/a"
        folder.mkdir(parents=True)
        for number in range(count):
            os.link(tmp_path / "padded.jpg", folder / f"{number}.jpg")
        peaks.append(float(run(sys.executable, "-c", PEAK_MEMORY, folder.parents[1], tmp_path / "data").ok().out))
        shutil.rmtree(tmp_path / "data")
    assert peaks[1] - peaks[0] < 40  # megabytes, for 270 more of images
