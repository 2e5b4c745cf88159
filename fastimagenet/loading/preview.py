"""A contact sheet of what the network sees: the loader's own crops, each above its class."""

import math
import unicodedata
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fastimagenet.errors import UserError
from fastimagenet.loading.framing import Framing, centre_filter
from fastimagenet.loading.plans import TrainingPlanner, ValidationPlanner
from fastimagenet.loading.stored import StoredImages
from fastimagenet.pixels.crops import render_crops
from fastimagenet.schedule import Phase, Recipe
from fastimagenet.store.format import Size
from fastimagenet.store.reader import Store
from fastimagenet.store.subset import subset

DEFAULT_SIZE = 224
MAX_SHEET_PIXELS = 100_000_000
MIN_CELL, GAP, FONT_SIZE, LINE_HEIGHT = 112, 6, 12, 15


class View(NamedTuple):
    split: str
    size: int
    source: Size
    min_scale: float = Phase.model_fields["min_scale"].default
    rect: bool = False
    epoch: int = 0
    classes: tuple[str, ...] = ()
    fraction: float = 1.0
    framing: Framing = Framing()


class Tile(NamedTuple):
    pixels: np.ndarray
    name: str
    class_name: str
    title: str


def view_of_phase(store: Store, split: str, recipe: Recipe, number: int) -> View:
    if number > len(recipe.phases):
        raise UserError(f"There is no phase {number}. Give --phase a number from 1 to {len(recipe.phases)}.")
    phase = recipe.phases[number - 1]
    if split == "val":
        view = View(split, phase.val_size, store.size_at_least(split, phase.val_source), rect=phase.rect_val)
    else:
        epoch = sum(earlier.epochs for earlier in recipe.phases[: number - 1])
        view = View(split, phase.size, store.size_at_least(split, phase.source), phase.min_scale, epoch=epoch)
    framing = Framing().replace(
        crop_pct=recipe.crop_pct, interpolation=centre_filter(recipe.interpolation), resize_mode=recipe.resize_mode
    )
    return view._replace(classes=recipe.classes, fraction=recipe.fraction, framing=framing)


def view_of_store(store: Store, split: str) -> View:
    """Return the view to show without a recipe, whose crops are as large as the smallest stored size."""
    source = store.split(split).sizes[0]
    return View(split, DEFAULT_SIZE if source == "full" else source, source)


def preview_tiles(store: Store, view: View, count: int, seed: int) -> list[Tile]:
    """Return the first training crops of the view's epoch, or a seeded choice of validation crops."""
    store = subset(store, view.classes or None, view.fraction)
    images = StoredImages(store, view.split, view.source)
    count = min(count, len(images))
    if count * view.size**2 > MAX_SHEET_PIXELS:
        raise UserError(f"{count} crops of size {view.size} are too many for one sheet. Give a smaller --count.")
    if view.split == "train":
        fitting = view.framing.model_dump(include={"interpolation", "resize_mode"})
        training = TrainingPlanner(images, view.size, view.min_scale, seed, **fitting)
        plans = [training.plan(view.epoch, position, 1) for position in range(count)]
    else:
        validation = ValidationPlanner(images, view.size, 1, view.rect, framing=view.framing)
        chosen = np.random.default_rng(abs(seed)).choice(len(images), count, replace=False)
        plans = [validation.plan(validation.batches[number]) for number in chosen]
    tiles = []
    for plan in plans:
        (height, width), sample = plan.shape, int(plan.samples[0])
        rows = np.empty((1, height, 3 * width), np.uint8)
        images.check(plan.samples)
        if render_crops(images.column.data, plan.records, images.layout, plan.crops, None, rows) >= 0:
            raise images.damaged(sample)
        class_name = store.classes[plan.labels[0]]
        title = store.manifest.titles.get(class_name, "")
        tiles.append(Tile(rows.reshape(height, width, 3), store.name_of(view.split, sample), class_name, title))
    return tiles


def draw_sheet(tiles: list[Tile]) -> Image.Image:
    """Lay the tiles out in a grid, unscaled, each above its class."""
    height, width = np.max([tile.pixels.shape[:2] for tile in tiles], axis=0).tolist()
    width = max(width, MIN_CELL)
    across, down = width + GAP, height + GAP + LINE_HEIGHT * (2 if any(tile.title for tile in tiles) else 1)
    columns = min(math.ceil(math.sqrt(len(tiles) * 4 / 3)), len(tiles))
    sheet = Image.new("RGB", (GAP + columns * across, GAP + math.ceil(len(tiles) / columns) * down), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(FONT_SIZE)
    for number, tile in enumerate(tiles):
        left, top = GAP + number % columns * across, GAP + number // columns * down
        sheet.paste(Image.fromarray(tile.pixels), (left, top))
        for line, text in enumerate((tile.class_name, tile.title)):
            caption = _without_accents(" ".join(text.split())[:200])
            while font.getlength(caption) > width:
                caption = caption[:-2] + "…"
            pen.text((left, top + len(tile.pixels) + line * LINE_HEIGHT), caption, "black", font)
    return sheet


def _without_accents(text: str) -> str:
    """Strip accents, since Pillow's own font draws an accented letter as a box."""
    return "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
