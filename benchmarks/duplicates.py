"""What `prep duplicates` finds among real photographs, and what it costs.

    python -m benchmarks.duplicates planted SMALL... --large LARGE --out SCRATCH
    python -m benchmarks.duplicates growth SMALL... --out SCRATCH
    python -m benchmarks.duplicates search SMALL... --images 1280000

SMALL and LARGE are folders of JPEGs. The thresholds were chosen on mini-ImageNet's `val` and on the first, third,
fifth... of the large photographs, so give its `train`, and Imagenette; the benchmark takes the other large ones.
Groups that were not planted may be true copies: `planted` writes a page of them, to be judged by eye.
"""

import argparse
import io
import json
import random
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

import fastimagenet
from fastimagenet.data.store import likeness
from fastimagenet.data.store.duplicates import Group, find_duplicates
from fastimagenet.data.store.thumbnails import THUMBNAIL, describe, shrink
from fastimagenet.reports.duplicates import write_duplicates_page
from fastimagenet.utils.limits import available_cpus

# A small photograph is not shrunk as far, which would leave it about 20 pixels.
SCALES = {"small": (0.5, 2.0), "large": (0.2, 1.5)}
FILTERS = ("NEAREST", "BOX", "BILINEAR", "BICUBIC", "LANCZOS")
FORMATS = ("jpg", "jpg", "jpg", "webp", "avif", "png", "gif")
QUALITIES = (30, 95)
ROUNDS = 3
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print([used.ru_utime + used.ru_stime, used.ru_maxrss / 1000])
"""


def jpegs_in(folders: list[Path]) -> list[Path]:
    paths = (path for folder in folders for path in sorted(folder.rglob("*")))
    return [path for path in paths if path.suffix.lower() in (".jpg", ".jpeg")]


def link(paths: list[Path], folder: Path) -> Path:
    folder.mkdir(parents=True)
    for number, path in enumerate(paths):
        (folder / f"{number}_{path.name}").symlink_to(path.resolve())
    return folder


def plant(original: Path, kind: str, stem: Path, chance: random.Random) -> tuple[Path, list[str]]:
    """Write a copy, and return it with the rows of the table that it counts in."""
    picture = Image.open(original).convert("RGB")
    low, high = SCALES[kind]
    scale = low * (high / low) ** chance.random()
    shape = chance.choice(["resized"] * 4 + ["squashed", "same size"])
    sides = {"resized": picture.size, "squashed": [min(picture.size)] * 2}.get(shape)
    traits = [kind, shape]
    if sides:
        method = chance.choice(FILTERS)
        traits += [method, f"{kind}, scale {'below' if scale < 1.4 * low else 'from'} {1.4 * low:.2g}"]
        picture = picture.resize([round(side * scale) for side in sides], Image.Resampling[method])
    suffix = chance.choice(FORMATS)
    quality = chance.randint(*QUALITIES)
    picture.save(path := stem.with_suffix(f".{suffix}"), quality=quality, speed=10)
    return path, [*traits, suffix, *["quality below 50"] * (quality < 50 and suffix not in ("png", "gif")), "all"]


def planted(given: argparse.Namespace) -> None:
    chance = random.Random(0)
    small = jpegs_in(given.photographs)
    large = jpegs_in([given.large])[1::2]
    source = given.out / "source"
    link([*small, *large], source / "train/photograph")
    (copies := source / "val/photograph").mkdir(parents=True)
    numbers = {"small": chance.sample(range(len(small)), given.copies), "large": range(len(small), len(small + large))}
    plants = []
    for kind, repeats in (("small", 1), ("large", 5)):
        for number in [*numbers[kind]] * repeats:
            original = small[number] if kind == "small" else large[number - len(small)]
            path, traits = plant(original, kind, copies / f"{len(plants)}", chance)
            plants.append((f"train/photograph/{number}_{original.name}", f"val/photograph/{path.name}", traits))
    store = fastimagenet.pack(source, given.out / "data", 128, encoding=given.encoding, exif="ignore")
    groups = find_duplicates(store, available_cpus())
    group_of = {copy.name: number for number, group in enumerate(groups) for copy in group.copies}
    found = defaultdict(list)
    for original, copy, traits in plants:
        for trait in traits:
            found[trait].append(group_of.get(original, -1) == group_of.get(copy))
    print("\n| copies | planted | found |\n|---|---|---|")
    for trait, each in sorted(found.items()):
        print(f"| {trait} | {len(each):,} | {np.mean(each):.1%} |")
    original_of = {copy: original for original, copy, _ in plants}

    def is_unplanted(group: Group) -> bool:
        return len({original_of.get(copy.name, copy.name) for copy in group.copies}) > 1

    unplanted = list(filter(is_unplanted, groups))
    near = [group for group in unplanted if not group.is_exact]
    write_duplicates_page(store, near, given.out / "unplanted.html")
    print(
        f"\nAmong {len(small) + len(large):,} photographs, {len(unplanted):,} groups were not planted. "
        f"{len(unplanted) - len(near):,} are of equal files, and {given.out / 'unplanted.html'} shows the rest."
    )


def growth(given: argparse.Namespace) -> None:
    """The whole command, on one thread, at its quickest. Peak memory includes the mapped pages of the store."""
    paths = jpegs_in(given.photographs)
    random.Random(0).shuffle(paths)
    rows = []
    for count in (10, len(paths) // 10, len(paths) // 10 * 10):
        source = link(paths[:count], given.out / f"source{count}/train/photograph").parents[1]
        store = fastimagenet.pack(source, given.out / f"data{count}", 128)
        rows.append((count, *min(cost_of_the_command(store.root) for _ in range(ROUNDS))))
    print_growth(rows)
    start, tenth, whole = np.array(rows)[:, 1:]
    seconds, memory = (whole - start) / (tenth - start)
    print(f"Beyond the first row, that is {seconds:.1f} times the time and {memory:.1f} times the memory.")


def cost_of_the_command(data: Path) -> list[float]:
    """Return CPU seconds and peak MB. A child's peak begins at its parent's, so a small process stands between."""
    command = [sys.executable, "-m", "fastimagenet", "prep", "duplicates", data, "--json", "--workers=1"]
    return json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, *command]))


def search(given: argparse.Namespace) -> None:
    """What prep does after the packing, on more pictures than there are photographs: each turned, mirrored and rolled.

    The last hundredth are copies of the first, at half the size and JPEG quality 50. Memory is what numpy allocates.
    """
    paths = jpegs_in(given.photographs)

    def square_of(picture: Image.Image) -> tuple[np.ndarray, int]:
        rows = np.array(picture).reshape(picture.height, -1)
        return shrink(rows, float(picture.height), float(picture.width)), min(picture.size)

    def halved(path: Path) -> Image.Image:
        Image.open(path).convert("RGB").reduce(2).save(file := io.BytesIO(), "JPEG", quality=50)
        return Image.open(file)

    originals = [square_of(Image.open(path).convert("RGB")) for path in paths]
    copies = [describe(*square_of(halved(path))) for path in paths[: given.images // 100]]
    rows = []
    for count in (given.images // 10, given.images):
        first_copy = count - count // 100
        with tempfile.TemporaryFile() as file:
            for position in range(first_copy):
                variant, number = divmod(position, len(originals))
                square, short_side = originals[number]
                file.write(describe(varied(square, variant), short_side))
            file.writelines(copies[: count - first_copy])
            file.flush()
            thumbnails = np.memmap(file, THUMBNAIL, "r")
        keys = np.arange(count, dtype=np.uint64)
        tracemalloc.start()
        started = time.process_time()
        groups = likeness.find_near_copies(keys, np.ones_like(keys), thumbnails.__getitem__, 1)
        rows.append((count, time.process_time() - started, tracemalloc.get_traced_memory()[1] / 1e6))
        tracemalloc.stop()
        found = sum(key - first_copy in group for group in groups for key in group)
        print(f"Among {count:,} pictures, {found / (count - first_copy):.1%} of {count - first_copy:,} copies found.")
    print_growth(rows)


def varied(square: np.ndarray, variant: int) -> np.ndarray:
    rolls, way = divmod(variant, 8)
    pixels = square.reshape(len(square), -1, 3)
    turned = np.rot90(pixels[:, ::-1] if way >= 4 else pixels, way)
    return np.roll(turned, np.multiply(divmod(rolls, 4), len(square) // 4), (0, 1)).reshape(square.shape).copy()


def print_growth(rows: list[tuple[int, float, float]]) -> None:
    print("\n| images | CPU seconds | peak MB |\n|---|---|---|")
    for count, seconds, megabytes in rows:
        print(f"| {count:,} | {seconds:.1f} | {megabytes:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measures = {each.__name__: each for each in (planted, growth, search)}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("photographs", type=Path, nargs="+", metavar="SMALL")
    parser.add_argument("--large", type=Path, help="unresized photographs, for planted")
    parser.add_argument("--copies", type=int, default=2000, help="of small photographs, for planted")
    parser.add_argument("--encoding", choices=("jpeg", "blocks", "raw"), help="of the store, for planted")
    parser.add_argument("--images", type=int, default=1_280_000, help="for search")
    parser.add_argument("--out", type=Path, help="a new folder for the stores, for planted and growth")
    given = parser.parse_args()
    measures[given.measure](given)


if __name__ == "__main__":
    main()
