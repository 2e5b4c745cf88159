"""The scripts in prep/, from a download on loopback to a store."""

import hashlib
import runpy
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import ROOT
from torchvision.datasets import Imagenette
from torchvision.datasets.imagenet import ARCHIVE_META

from benchmarks.forms import Item, class_files, official, write_tar
from fastimagenet.data.store.reader import Store

WNIDS = sorted(Imagenette._WNID_TO_CLASS)


@pytest.fixture
def items(shapes):
    path = next(shapes.rglob("*.jpg"))
    return [
        Item(split, wnid, f"ILSVRC2012_val_{number:08}.JPEG", path)
        for split in ("train", "val")
        for number, wnid in enumerate(WNIDS, 1)
    ]


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The address of the folder `served`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{web.server_port}"
        web.shutdown()


@pytest.fixture
def script(tmp_path, monkeypatch):
    def run(name, *options):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "downloads"), str(tmp_path / "data"), *options])
        try:
            runpy.run_path(str(ROOT / "prep" / name), run_name="__main__")
        except SystemExit as stop:
            return stop.code
        return None

    return run


def md5_of(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_imagenette(script, items, served, tmp_path, monkeypatch):
    archive = write_tar(class_files(items, "imagenette2-320/"), tmp_path / "served/imagenette2-320.tgz")
    monkeypatch.setattr(Imagenette, "_ARCHIVES", {"320px": (f"{served}/{archive.name}", "0" * 32)})
    assert "Cannot download" in script("imagenette.py")
    Imagenette._ARCHIVES["320px"] = (f"{served}/{archive.name}", md5_of(archive))
    assert not script("imagenette.py", "--sizes", "16")
    archive.unlink()  # a second run needs no download
    assert not script("imagenette.py", "--sizes", "24")
    store = Store(tmp_path / "data")
    assert (store.classes, store.sizes, store.manifest.titles["n01440764"]) == (WNIDS, [16, 24], "tench")


def test_a_bad_option_is_refused_before_any_download(script, capsys):
    assert script("imagenet.py", "--quality", "0") == 1
    assert "--quality" in capsys.readouterr().err


def test_imagenet(script, items, served, tmp_path, monkeypatch, capsys):
    official(items, tmp_path / "served")
    for part, (name, _) in ARCHIVE_META.items():
        monkeypatch.setitem(ARCHIVE_META, part, (name, md5_of(tmp_path / "served" / name)))
    assert "is missing" in script("imagenet.py")
    assert not script("imagenet.py", "--from", served, "--sizes", "16")
    assert "every checksum matches" in capsys.readouterr().out
    assert Store(tmp_path / "data").labels("val").tolist() == list(range(10))[::-1]
    (tmp_path / "downloads/ILSVRC2012_img_val.tar").write_bytes(b"half")
    assert "cut short or damaged" in script("imagenet.py")
