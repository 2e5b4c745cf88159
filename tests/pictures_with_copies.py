"""Drawn pictures that are as varied as photographs, and their resized and re-encoded copies."""

import random

from PIL import Image


def scene(name, size=(150, 112)):
    """Coarse and fine patches of colour, which depend only on `name`."""
    chance = random.Random(name)
    layers = (Image.frombytes("RGB", (side, side), chance.randbytes(3 * side * side)) for side in (5, 18))
    return Image.blend(*(each.resize(size, Image.Resampling.BICUBIC) for each in layers), 0.4)


def save(picture, path, scale=1.0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.resize([round(side * scale) for side in picture.size]).save(path, **options)


def write_with_copies(folder, count, classes="ab"):
    """Each class has pictures N.jpg, and N-small.webp for each of them."""
    for name in classes:
        for number in range(count):
            save(scene(f"{name}/{number}"), folder / name / f"{number}.jpg", quality=95)
            save(scene(f"{name}/{number}"), folder / name / f"{number}-small.webp", 0.6, quality=70, method=0)
    return folder
