"""Damage to a store that the campaign's single cases do not make: while it is read, and in earlier versions' files."""

import json
import os
import shutil
import signal
import sys

import numpy as np
import pytest
from support import FASTIMAGENET, ROOT, files_of, run, start, wait_until

import fastimagenet as fi
from fastimagenet.data.store.job import PackJob
from fastimagenet.data.store.reader import Store

PATHS = [("jpeg", "cpu"), ("jpeg", "dali"), ("raw", "cpu"), ("blocks", "device")]


def edit_manifest(data, change):
    manifest = json.loads((data / "store.json").read_text())
    change(manifest)
    (data / "store.json").write_text(json.dumps(manifest, indent=4))


def swap_two_classes(manifest):
    manifest["classes"][:2] = manifest["classes"][1::-1]


@pytest.mark.parametrize("encoding", ["jpeg", "blocks", "raw"])
def test_a_store_whose_second_half_is_zeros_does_not_train(quick_train, stores, recipe, tmp_path, encoding):
    path = shutil.copytree(stores[encoding], tmp_path / "data") / "train/32.data"
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(fi.UserError, match=r"32\.data is damaged: train/.* fails its checksum"):
        fi.train(tmp_path / "data", recipe, tmp_path / "run", overrides={"ranks": 1}, device="cpu")
    assert not list(tmp_path.glob("run/**/*.safetensors"))


@pytest.mark.parametrize(("encoding", "path"), PATHS)
def test_a_file_that_is_cut_while_it_is_read_is_named(stores, tmp_path, encoding, path):
    data = shutil.copytree(stores[encoding], tmp_path / "data")
    with fi.Loader(data, size=24, source=32, batch=5, loader=path) as loader:
        list(loader)  # every image has passed its check
        os.truncate(data / "train/32.data", 5000)
        with pytest.raises(fi.UserError, match=r"32\.data was truncated while it was being read"):
            list(loader)


def test_a_file_that_is_touched_is_checked_again_and_only_a_changed_one_is_refused(stores, tmp_path):
    path = shutil.copytree(stores["raw"], tmp_path / "data") / "train/32.data"
    with fi.Loader(tmp_path / "data", size=24, source=32, batch=5) as loader:
        list(loader)
        os.utime(path, (1, 1))
        assert len(list(loader)) == 20
        with path.open("r+b") as file:
            file.seek(-3000, os.SEEK_END)
            file.write(bytes(3000))
        with pytest.raises(fi.UserError, match="fails its checksum"):
            list(loader), list(loader)  # the first epoch's first batches were made ahead


@pytest.mark.lengthy
def test_train_says_that_its_store_was_cut(stores, long_recipe, tmp_path):
    data, gate = shutil.copytree(stores["raw"], tmp_path / "data"), tmp_path / "gate"
    gate.touch()
    command = (*FASTIMAGENET, "train", data, "--schedule", long_recipe, "--out", tmp_path / "run", "--device", "cpu")
    with start(*command, env=os.environ | {"GATE": str(gate)}) as process:
        wait_until((tmp_path / "run/log.tsv").exists)
        for path in data.glob("*/*"):
            os.truncate(path, 0)
        gate.unlink()
        error = process.communicate()[1]
    assert process.returncode == 1 and ".data was truncated" in error and "Traceback" not in error


def test_a_bus_error_in_another_file_still_ends_the_process(store, tmp_path):
    script = (
        "import mmap, sys; from fastimagenet.data.store.reader import Store\n"
        "column, file = Store(sys.argv[1]).column('val', 16), open(sys.argv[2], 'w+b')\n"
        "file.truncate(8192); mapped = mmap.mmap(file.fileno(), 0); file.truncate(0); mapped[5000]"
    )
    assert run(sys.executable, "-c", script, store, tmp_path / "other", timeout=60).code == -signal.SIGBUS


@pytest.mark.parametrize("released", [False, True])
def test_swapped_class_names_are_found(cli, store, tmp_path, released):
    data = shutil.copytree(ROOT / "tests/format-1/store" if released else store, tmp_path / "data")
    edit_manifest(data, swap_two_classes)
    outcome = cli("prep", "verify", data)
    assert outcome.code == 1 and "store.json is damaged" in outcome.err
    with pytest.raises(fi.UserError, match=r"store\.json is damaged"):
        fi.Loader(data, "val", 14)


def test_spacing_does_not_matter_and_an_edit_can_be_kept_as_the_message_says(cli, store, tmp_path):
    data = shutil.copytree(store, tmp_path / "data")
    edit_manifest(data, lambda manifest: None)
    cli("prep", "verify", data).ok()
    edit_manifest(data, lambda manifest: manifest["classes"].__setitem__(0, "renamed"))
    cli("prep", "info", data).refused('delete its "checksum" line')
    lines = (data / "store.json").read_text().splitlines()
    (data / "store.json").write_text("\r\n".join(line for line in lines if '"checksum"' not in line))
    cli("prep", "verify", data).ok()
    assert Store(data).classes[0] == "renamed"


def test_damaged_images_are_reported_though_the_catalog_is_damaged_too(cli, store, tmp_path):
    data = shutil.copytree(store, tmp_path / "data")
    for path in (data / "train/catalog.data", data / "train/32.data"):
        path.write_bytes(bytes(path.stat().st_size))
    error = cli("prep", "verify", data).err
    assert "catalog.data is damaged" in error and "100 of its images fail their checksums, among them image 0" in error


def test_a_stopped_prep_does_not_seal_an_index_that_was_damaged_meanwhile(shapes, tmp_path, monkeypatch):
    options = {"sizes": [20], "val_sizes": [20], "encoding": "blocks", "workers": 1}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PackJob, "finish", lambda *_: 1 / 0)
        fi.pack(shapes, tmp_path / "data", **options)
    index = np.fromfile(tmp_path / "data/train/20.index", np.uint32)
    index[3] ^= 1  # the first image's height, which still fits its blocks
    index.tofile(tmp_path / "data/train/20.index")
    assert files_of(fi.pack(shapes, tmp_path / "data", **options).root) == files_of(
        fi.pack(shapes, tmp_path / "whole", **options).root
    )


def test_a_journal_without_checksums_begins_its_columns_again(shapes, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PackJob, "finish", lambda *_: 1 / 0)
        fi.pack(shapes, tmp_path / "data", 20, workers=1)
    journal = json.loads((path := tmp_path / "data/unfinished.json").read_text())
    del journal["checksum"], journal["splits"]["train"]["20"]["index_crc"]
    path.write_text(json.dumps(journal))
    (tmp_path / "data/train/20.index").write_bytes(bytes(2400))
    continued, whole = (fi.pack(shapes, tmp_path / name, 20, workers=1).root for name in ("data", "whole"))
    assert files_of(continued) == files_of(whole)


def test_a_prep_whose_store_is_renamed_leaves_the_old_name_alone(shapes, tmp_path, monkeypatch):
    data, options, finish = tmp_path / "data", {"sizes": [20], "workers": 1}, PackJob.finish

    def rename_first(*arguments):
        data.rename(tmp_path / "moved")
        data.mkdir()
        finish(*arguments)

    with monkeypatch.context() as patch, pytest.raises(fi.UserError, match="moved as DATA"):
        patch.setattr(PackJob, "finish", rename_first)
        fi.pack(shapes, data, **options)
    assert not list(data.iterdir())
    assert fi.pack(shapes, tmp_path / "moved", **options).split("train").images == 100
