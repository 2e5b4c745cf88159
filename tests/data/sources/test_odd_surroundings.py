"""Links that loop, and a locale without accents."""

import os

import pytest
from support import FASTIMAGENET, run

from fastimagenet.data.sources.containers import UnreadableImageError
from fastimagenet.data.store.format import AS_SEEN
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.workers import MemoryBudget
from fastimagenet.inference.inputs import find_pictures


def test_a_picture_that_links_to_itself_is_one_unreadable_image(packer):
    src = packer.source(["a/1.jpg", "b/1.jpg"])
    (src / "a/loop.jpg").symlink_to("loop.jpg")
    packer(src).refused("a/loop.jpg", "--skip-bad")
    packer(src, "--skip-bad", "1").ok()
    assert packer.packed("train") == {"a/1.jpg": 0, "b/1.jpg": 1}


def test_predict_finds_each_picture_once_among_looping_links(packer, monkeypatch):
    src = packer.source(["pictures/a/1.jpg", "pictures/b/1.jpg", "outside.jpg"])
    for link, target in {"a/loop.jpg": "loop.jpg", "a/self": "self", "b/here": ".", "up": ".."}.items():
        (src / "pictures" / link).symlink_to(target)
    monkeypatch.chdir(src)
    found = find_pictures(["pictures"], None)
    assert [each.name for each in found] == ["pictures/a/1.jpg", "pictures/a/loop.jpg", "pictures/b/1.jpg"]
    with pytest.raises(UnreadableImageError, match="link that leads to no file"):
        found[1].pixels(MemoryBudget(), AS_SEEN)


@pytest.mark.parametrize("at", ["src", "src.zip"])
def test_an_ascii_locale_keeps_accented_classes_and_spells_them_out(packer, tmp_path, monkeypatch, at):
    src = packer.source(["café/1.jpg", "tea/1.jpg"], at)
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}.items():
        monkeypatch.setitem(os.environ, name, value)
    done = run(*FASTIMAGENET, "prep", "resize-imagenet", src, tmp_path / "data", "--sizes", "8", "--workers", "1")
    assert "2 classes (caf\\xe9, tea)" in done.ok().out
    assert Store(tmp_path / "data").classes == ["café", "tea"]
