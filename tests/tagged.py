"""Small multi-label sets that a tiny network can learn: each class is a square of its own colour."""

import random
from itertools import groupby
from pathlib import Path

from PIL import Image

from fastimagenet.data.sources.base import Source, SourceImage, SplitSurvey
from fastimagenet.data.store.pack import pack

COLOURS = {
    "blue": (30, 30, 240),
    "green": (30, 240, 30),
    "pink": (240, 30, 240),
    "red": (240, 30, 30),
    "white": (240, 240, 240),
    "yellow": (240, 240, 30),
}
CLASSES = sorted(COLOURS)


def draw_tagged(root, train=100, val=30, side=48, seed=0):
    """Write `train/N.png` and `val/N.png`, and return each one's classes: none to three, and all six in each split."""
    chance = random.Random(seed)
    tags = {}
    for split, count in (("train", train), ("val", val)):
        for number in range(count):
            names = [CLASSES[number]] if number < len(CLASSES) else chance.sample(CLASSES, (number + 2) % 4)
            noise = bytes(chance.randrange(90) for _ in range(48))
            image = Image.frombytes("RGB", (4, 4), noise).resize((side, side))
            for name, corner in zip(names, chance.sample(range(4), 4), strict=False):
                left, top = (side // 2 * each for each in divmod(corner, 2))
                image.paste(COLOURS[name], (left, top, left + side // 2, top + side // 2))
            path = Path(root, split, f"{number:04}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
            tags[f"{split}/{path.name}"] = sorted(names)
    return tags


def pack_with_tags(pictures, tags, data, sizes=(16, 32, "full"), **options):
    """Pack the `pictures` that `tags` names, as {"train/1.png": ["cat", "sofa"], ...}, and return the Store."""

    class Tagged(Source):
        multi_label = True

        def images(self):
            for name in sorted(tags):
                content = Path(pictures, name).read_bytes()
                yield SourceImage(name.partition("/")[0], name, tuple(sorted(tags[name])), len(content), content)

        def survey(self):
            splits = {split: list(images) for split, images in groupby(self.images(), lambda image: image.split)}
            return {split: SplitSurvey(len(images), images[:4]) for split, images in splits.items()}

    source = Tagged("images with a list of labels")
    return pack(source, data, {"train": sizes, "val": sizes}, workers=1, **options)


def pack_tagged(folder, train=100, val=30, sizes=(16, 32, "full"), seed=0, **options):
    """Draw pictures into `folder`/pictures, pack them into `folder`/store, and return the Store."""
    tags = draw_tagged(Path(folder, "pictures"), train, val, seed=seed)
    return pack_with_tags(Path(folder, "pictures"), tags, Path(folder, "store"), sizes, **options)
