"""A small drawn image set that a network can learn in a minute: five shapes, each in a warm and a cool colour."""

import itertools
import random
from pathlib import Path

from PIL import Image, ImageDraw

SHAPES = ("bar", "cross", "disc", "ring", "triangle")
TONES = ("cool", "warm")
CLASSES = [f"{tone}-{shape}" for tone, shape in itertools.product(TONES, SHAPES)]


def draw_image_set(root: Path, train_per_class: int, val_per_class: int, short_side: int = 64, seed: int = 0) -> None:
    """Write class folders of JPEGs, of varied aspect ratios, under `root`."""
    chance = random.Random(seed)
    for split, count in (("train", train_per_class), ("val", val_per_class)):
        for name in CLASSES:
            folder = root / split / name
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                _draw(name, short_side, chance).save(folder / f"{number:05}.jpg", quality=92)


def _draw(class_name: str, short_side: int, chance: random.Random) -> Image.Image:
    tone, shape = class_name.split("-")
    width, height = chance.sample([short_side, round(short_side * chance.uniform(1, 1.3))], 2)
    background = Image.frombytes("RGB", (4, 4), bytes(chance.randrange(110) for _ in range(48)))
    image = background.resize((width, height), Image.Resampling.BILINEAR)
    strong = chance.randrange(190, 256)
    weak = chance.randrange(110)
    green = chance.randrange(80, 200)
    colour = (strong, green, weak) if tone == "warm" else (weak, green, strong)
    radius = short_side * chance.uniform(0.22, 0.34)
    x, y = (side / 2 + short_side * chance.uniform(-0.1, 0.1) for side in (width, height))
    box = (x - radius, y - radius, x + radius, y + radius)
    stroke = round(radius * 0.4)
    pen = ImageDraw.Draw(image)
    if shape in ("bar", "cross"):
        pen.line((x - radius, y, x + radius, y), colour, stroke)
    if shape == "cross":
        pen.line((x, y - radius, x, y + radius), colour, stroke)
    if shape in ("disc", "ring"):
        pen.ellipse(box, colour if shape == "disc" else None, colour, stroke)
    if shape == "triangle":
        pen.regular_polygon((x, y, radius * 1.2), 3, fill=colour)
    return image
