"""Multi-label training on mosaics of real pictures, beside the mAP of guessing.

Usage: python -m benchmarks.mosaics PICTURES [--images N] [--schedule NAME] [OPTIONS OF train]
PICTURES has train/CLASS/ and val/CLASS/ folders, as Imagenette does.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageOps

from fastimagenet.data.store.reader import Store
from fastimagenet.runs.run_folder import RunFolder

SIDE = 96
BLANK_SHARE = 0.3  # of the quarters, so that a mosaic has from none to four labels


def draw_mosaics(pictures: Path, root: Path, counts: dict[str, int]) -> dict[str, list[str]]:
    """Write 2 x 2 mosaics of each split's own pictures, and labels.csv. Return the classes by file."""
    chance = random.Random(0)
    half = SIDE // 2
    tags = {}
    for split, count in counts.items():
        paths = sorted((pictures / split).glob("*/*"))
        (root / split).mkdir(parents=True)
        for number in range(count):
            mosaic = Image.new("RGB", (SIDE, SIDE), "grey")
            tiles = {corner: chance.choice(paths) for corner in range(4) if chance.random() >= BLANK_SHARE}
            for corner, path in tiles.items():
                with Image.open(path) as picture:
                    mosaic.paste(ImageOps.fit(picture, (half, half)), (corner % 2 * half, corner // 2 * half))
            mosaic.save(root / (name := f"{split}/{number:06}.jpg"), quality=95)
            tags[name] = sorted({path.parent.name for path in tiles.values()})
    with (root / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("file", "labels"), *((name, "|".join(each)) for name, each in tags.items())])
    return tags


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--images", type=int, default=10_000, help="to train on; a fifth as many are scored")
    parser.add_argument("--schedule", default="imagenette-cpu")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        mosaics, data, run = (Path(scratch, name) for name in ("mosaics", "data", "run"))
        draw_mosaics(arguments.pictures, mosaics, {"train": arguments.images, "val": arguments.images // 5})
        for words in (
            [
                "prep",
                "resize-imagenet",
                mosaics,
                data,
                f"--labels={mosaics}/labels.csv",
                "--multi-label",
                f"--sizes={SIDE}",
            ],
            ["train", data, f"--schedule={arguments.schedule}", f"--out={run}", *options],
        ):
            subprocess.run([sys.executable, "-m", "fastimagenet", *words], check=True)
        _, hours, mean_ap, f1 = RunFolder(run).read_table()[-1]
        truth = Store(data).class_sets("val")
        chance = 100 * truth.counts()[truth.counts() > 0].mean() / len(truth)
        print(f"{mean_ap:.1f}% mAP and {f1:.1f}% F1 in {3600 * hours:.0f} s. Guessing gets {chance:.1f}% mAP.")


if __name__ == "__main__":
    main()
