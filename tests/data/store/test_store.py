import json
import shlex
import shutil

import pytest
from support import files_of

from fastimagenet import UserError
from fastimagenet.data.store.reader import Store


@pytest.fixture
def data(store, tmp_path):
    return shutil.copytree(store, tmp_path / "my data")


def flip_a_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def advised_command(message):
    return shlex.split(message.strip().splitlines()[-1])[1:]


def test_verify_notices_a_flipped_bit_in_any_file(cli, data):
    assert cli("prep", "verify", data, "--json").json() == {"ok": True, "problems": []}
    paths = list(data.glob("*/*"))
    assert len(paths) == 18
    for path in paths:
        flip_a_bit(path, path.stat().st_size // 2)
        cli("prep", "verify", data).refused(path, "damaged")
        flip_a_bit(path, path.stat().st_size // 2)


def test_verify_names_the_image_and_its_advice_repairs_the_store(cli, data, store):
    flip_a_bit(data / "val/32.data", 700)
    outcome = cli("prep", "verify", data)
    outcome.refused("val/cool-bar/00000.jpg")
    (data / "val/32.data").unlink()
    cli(*advised_command(outcome.err)).ok()
    assert files_of(data) == files_of(store)


@pytest.mark.parametrize("name", ["train/16.data", "train/16.index"])
def test_a_truncated_store_is_refused_and_rebuilt(cli, data, store, name):
    (data / name).write_bytes((data / name).read_bytes()[:-10])
    outcome = cli("prep", "info", data)
    outcome.refused(name, "truncated")
    cli(*advised_command(outcome.err)).ok()
    assert files_of(data) == files_of(store)


def test_what_is_not_a_store(cli, data, shapes, tmp_path):
    cli("prep", "info", tmp_path / "nowhere").refused("does not exist")
    cli("prep", "info", shapes).refused("not a packed store", "prep resize-imagenet")
    manifest = (data / "store.json").read_text()
    (data / "store.json").write_text(json.dumps(json.loads(manifest) | {"format": 4}))
    cli("prep", "info", data).refused("format 4", "Upgrade")
    (data / "store.json").write_text(manifest[:50])
    cli("prep", "info", data).refused("store.json is damaged")


def test_the_smallest_size_at_or_above_is_read(cli, shapes, store, tmp_path):
    assert [Store(store).size_at_least("train", size) for size in (8, 16, 17, 33, "full")] == [
        16,
        16,
        32,
        "full",
        "full",
    ]
    cli("prep", "resize-imagenet", shapes, tmp_path / "small", "--sizes", "16").ok()
    with pytest.raises(UserError, match="no val images of size 24") as error:
        Store(tmp_path / "small").size_at_least("val", 24)
    cli(*advised_command(str(error.value))).ok()
    assert Store(tmp_path / "small").size_at_least("val", 24) == 24


def test_a_manifest_that_does_not_say_how_it_was_read_means_the_first_releases_way(data):
    manifest = json.loads((data / "store.json").read_text())
    del manifest["reading"], manifest["checksum"]
    (data / "store.json").write_text(json.dumps(manifest))
    reading = Store(data).manifest.reading
    assert (reading.split_by, reading.split_column, reading.appearance.background) == ("position", "none", None)
