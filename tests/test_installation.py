"""What must work with any allowed versions of our dependencies. `make test-oldest` runs it on the lower bounds."""

import pytest
import typer
from PIL import Image
from support import difference, stored_pixels

import fastimagenet as fi
from fastimagenet.cli.app import app
from fastimagenet.data.store.reader import Store


def commands(command, words=()):
    yield words
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, (*words, name))


def test_every_command_has_its_help(cli):
    found = list(commands(typer.main.get_command(app)))
    assert ("prep", "resize-imagenet") in found
    for words in found:
        assert "usage:" in cli(*words, "--help").ok().out.lower()


def test_avif_is_read(tmp_path):
    picture = Image.new("RGB", (24, 16), (200, 90, 30))
    for name in ("cat", "dog"):
        (tmp_path / "images/train" / name).mkdir(parents=True)
        picture.save(tmp_path / "images/train" / name / "0.avif")
    fi.pack(tmp_path / "images", tmp_path / "data", sizes=[16])
    assert difference(stored_pixels(Store(tmp_path / "data").column("train", 16), 0), picture).max() < 6


def test_a_pack_and_a_train(shapes, recipe, tmp_path):
    fi.pack(shapes, tmp_path / "data", sizes=[32, "full"])
    result = fi.train(tmp_path / "data", recipe, tmp_path / "run", overrides=["epochs=5"], device="cpu")
    assert result.top1 > 15  # chance is 10
    scored = fi.evaluate(tmp_path / "data", tmp_path / "run", arch="tiny:resnet", device="cpu")
    assert scored.top1 == pytest.approx(result.top1, abs=1e-3)
