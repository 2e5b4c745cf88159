import numpy as np
import pytest
from PIL import Image

from fastimagenet import Loader
from fastimagenet.loading.preview import GAP, Tile, View, draw_sheet, preview_tiles, view_of_phase
from fastimagenet.schedule import load_recipe
from fastimagenet.store.reader import Store

RECIPE = "[[phase]]\nepochs = 2\nsize = 16\nsource = 16\nbatch = 4\nlr = 0.1\n"
RECIPE += "[[phase]]\nepochs = 1\nsize = 24\nsource = 32\nmin_scale = 0.5\n"


def test_the_sheet_holds_the_loaders_own_crops_of_the_phase(cli, store, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    options = ("--schedule", tmp_path / "recipe.toml", "--phase", "2", "--seed", "5", "--count", "6")
    shown = cli("prep", "preview", store, *options, "--out", tmp_path / "sheet.png", "--json").json()
    with Loader(store, size=24, source=32, batch=6, min_scale=0.5, seed=5, normalize=False) as loader:
        loader.set_epoch(2)
        images, labels = next(iter(loader))
        first = images[0].permute(1, 2, 0).numpy().copy()
    assert [image["class"] for image in shown["images"]] == [loader.classes[label] for label in labels]
    assert np.array_equal(np.asarray(Image.open(tmp_path / "sheet.png"))[GAP:, GAP:][:24, :24], first)


@pytest.mark.parametrize("field", ["class_name", "title"])
def test_captions_are_drawn(store, field):
    (tile,) = preview_tiles(Store(store), View("val", 16, 32, rect=True), 1, 0)
    assert tile.class_name == tile.name.split("/")[1]
    assert draw_sheet([tile._replace(**{field: "tench"})]) != draw_sheet([tile._replace(**{field: "long " * 99})])


def test_defaults_and_bad_options(cli, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "48 train crops of size 16" in cli("prep", "preview", store).ok().out
    assert Image.open("preview.png").format == "PNG"
    cli("prep", "preview", store, "--schedule", "demo", "--phase", "9").refused("no phase 9")
    cli("prep", "preview", store, "--phase", "2").refused("--schedule")
    cli("prep", "preview", store, "--out", "sheet.txt").refused(".png")


def test_accented_captions_stay_legible():
    accented, plain = (draw_sheet([Tile(np.zeros((8, 8, 3), np.uint8), "", name, "")]) for name in ("crème", "creme"))
    assert accented.tobytes() == plain.tobytes()


def test_a_recipes_preview_shows_only_its_subset(store, recipe):
    opened = Store(store)
    chosen = load_recipe(recipe, {"classes": opened.classes[5:7], "fraction": 0.3})
    tiles = preview_tiles(opened, view_of_phase(opened, "train", chosen, 1), 50, 0)
    assert sorted(tile.class_name for tile in tiles) == sorted(3 * opened.classes[5:7])
    assert all(tile.class_name in tile.name for tile in tiles)
