"""Class folders: `train/<class>/` and `val/<class>/`, with images at any depth below."""

import os
import random
from collections.abc import Iterator
from pathlib import Path

from fastimagenet.errors import UserError, some_of
from fastimagenet.sources.base import SourceImage, Survey

SPLIT_FOLDERS = {"train": "train", "val": "val", "valid": "val", "validation": "val"}
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
SAMPLES_PER_SPLIT = 48


class ClassFolders:
    form = "class folders"

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            problem = "is not a folder" if root.exists() else "does not exist"
            raise UserError(f"{root} {problem}. Give the folder that holds train/ and val/.")
        self.location = str(root.resolve())
        self._root = root
        self._splits: dict[str, Path] = {}
        for folder in _subfolders(root):
            split = SPLIT_FOLDERS.get(folder.name.lower())
            if split and self._splits.setdefault(split, folder) != folder:
                raise UserError(f"Both {self._splits[split]} and {folder} look like the {split} split. Keep one.")
        if not self._splits:
            raise UserError(
                f"{root} has no train/ or val/ folder. Give the folder that holds train/<class>/ and val/<class>/."
            )

    def survey(self) -> Survey:
        counts: dict[str, dict[str, int]] = {}
        samples = {}
        for split, folder in sorted(self._splits.items()):
            loose = [name for name in os.listdir(folder) if _is_image(name)]
            if loose or not _subfolders(folder):
                found = f"images outside any class folder ({some_of(sorted(loose), 2)})" if loose else "no folders"
                raise UserError(f"{folder} has {found}. Put each image in {folder / '<class>'}.")
            counts[split] = {inner.name: sum(1 for _ in _image_paths(inner)) for inner in _subfolders(folder)}
            if empty := [folder / name for name, count in counts[split].items() if not count]:
                raise UserError(f"No images in the class folder {some_of(empty)}. Add its images, or remove it.")
            samples[split] = self._sample(split, counts[split])
        return Survey(counts, samples)

    def images(self) -> Iterator[SourceImage]:
        for split, folder in sorted(self._splits.items()):
            for class_folder in _subfolders(folder):
                for path in _image_paths(class_folder):
                    yield self._image(split, class_folder.name, path)

    def _sample(self, split: str, counts: dict[str, int]) -> list[SourceImage]:
        chance = random.Random(0)
        drawn = chance.choices(list(counts), list(counts.values()), k=min(SAMPLES_PER_SPLIT, sum(counts.values())))
        samples = []
        for name in sorted(set(drawn)):
            paths = list(_image_paths(self._splits[split] / name))
            samples += [self._image(split, name, path) for path in chance.choices(paths, k=drawn.count(name))]
        return samples

    def _image(self, split: str, class_name: str, path: Path) -> SourceImage:
        name = "/".join(path.parts[len(self._root.parts) :])
        return SourceImage(split, name, class_name, path.stat().st_size, path)


def _is_image(name: str) -> bool:
    return not name.startswith(".") and name.lower().endswith(IMAGE_SUFFIXES)


def _subfolders(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _listing(folder) if entry.is_dir()]


def _image_paths(folder: Path) -> Iterator[Path]:
    for entry in _listing(folder):
        if entry.is_dir():
            yield from _image_paths(folder / entry.name)
        elif _is_image(entry.name):
            yield folder / entry.name


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not entry.name.startswith(".")), key=lambda entry: entry.name)
