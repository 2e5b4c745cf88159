"""The disk, memory and time that packing will take, from a sample: for `--dry-run`, and to check the free space."""

import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from fastimagenet.data.sources.base import SourceImage, Survey
from fastimagenet.data.store.format import AS_SEEN, INDEX_RECORD, Codec, Journal, Manifest, Size, sorted_sizes
from fastimagenet.data.store.workers import Rendered, render
from fastimagenet.recipe import Recipe
from fastimagenet.utils.limits import available_cpus

# The sample is small and file sizes have a long tail.
SAFETY_FACTOR = 1.15


class ImageCost(NamedTuple):
    """The mean over a sample."""

    nbytes: dict[Size, float]  # with its record in the index
    seconds: float  # of one core, for all the sizes

    def bytes_for(self, images: Mapping[Size, int]) -> int:
        return round(sum(count * self.nbytes[size] for size, count in images.items()))


def cost_of_an_image(samples: list[SourceImage], codecs: dict[Size, Codec]) -> ImageCost:
    if not (samples and codecs):
        return ImageCost(dict.fromkeys(codecs, 0), 0)
    render(samples[0], codecs, "ignore", AS_SEEN)  # compiles the kernels, which the workers then inherit
    started = time.thread_time()
    # An unreadable image is reported when its turn comes, so that the work before it is kept.
    rendered = [result for image in samples if isinstance(result := render(image, codecs, "ignore", AS_SEEN), Rendered)]
    nbytes = {
        size: mean([INDEX_RECORD.itemsize + len(image.stored[size].content) for image in rendered] or [0])
        for size in codecs
    }
    return ImageCost(nbytes, (time.thread_time() - started) / len(samples))


@dataclass(frozen=True)
class SizeNeeds:
    split: str
    size: Size
    images: int
    codec: Codec
    disk_bytes: int
    packed: bool  # already


@dataclass(frozen=True)
class MemoryNeeds:
    """For the phases that read one pair of sizes."""

    source: Size | None
    val_source: Size | None
    ram_bytes: int  # on each machine, to keep both in the page cache
    gpu_bytes: int  # on each GPU, to hold those that are not JPEG


@dataclass(frozen=True)
class Forecast:
    sizes: list[SizeNeeds]
    memory: list[MemoryNeeds]
    bytes_to_write: int
    free_bytes: int
    seconds: float
    workers: int
    counted: bool  # otherwise the numbers of images are guessed from the start of an archive

    @property
    def fits(self) -> bool:
        return SAFETY_FACTOR * self.bytes_to_write <= self.free_bytes


def forecast(
    root: Path,
    survey: Survey,
    manifest: Manifest,
    journal: Journal,
    wanted: Mapping[str, Iterable[Size]],
    to_make: Mapping[str, dict[Size, Codec]],
    recipes: Sequence[Recipe],
    workers: int,
) -> Forecast:
    sizes = []
    to_write = 0
    seconds = 0.0
    for split, codecs in to_make.items():
        finished = manifest.splits.get(split)
        cost = cost_of_an_image(survey[split].samples, codecs)
        images = finished.images if finished else survey[split].images
        if not images:  # a tar may turn out to have this split, but its start does not show that
            continue
        begun = {(name, each.codec): each.images for name, each in journal.splits.get(split, {}).items()}
        left = {size: max(images - begun.get((str(size), codec), 0), 0) for size, codec in codecs.items()}
        to_write += cost.bytes_for(left)
        seconds += cost.seconds * max(left.values(), default=0)
        for size in sorted_sizes(wanted.get(split, ())):
            if size in codecs:
                sizes.append(SizeNeeds(split, size, images, codecs[size], cost.bytes_for({size: images}), False))
            elif finished and (column := finished.columns[str(size)]).codec:
                sizes.append(SizeNeeds(split, size, images, column.codec, column.data_bytes, True))
    disk = next(folder for folder in (root.absolute(), *root.absolute().parents) if folder.exists())
    seconds /= min(workers, available_cpus())
    counted = all(survey[split].exact or split in manifest.splits for split in to_make)
    return Forecast(sizes, _memory(sizes, recipes), to_write, shutil.disk_usage(disk).free, seconds, workers, counted)


def _memory(sizes: Sequence[SizeNeeds], recipes: Sequence[Recipe]) -> list[MemoryNeeds]:
    """A size that no recipe reads is taken to be trained and validated on together."""
    by_name = {(each.split, each.size): each for each in sizes}
    pairs = [(phase.source, phase.val_source) for recipe in recipes for phase in recipe.phases]
    pairs += [(each.size, each.size) for each in sizes if not any(each.size in pair for pair in pairs)]
    needs = []
    for pair in dict.fromkeys(pairs):
        train, val = map(by_name.get, zip(("train", "val"), pair, strict=True))
        read = [each for each in (train, val) if each]
        held = sum(each.disk_bytes for each in read if each.codec.encoding != "jpeg")
        source, val_source = (each.size if each else None for each in (train, val))
        if read:
            needs.append(MemoryNeeds(source, val_source, sum(each.disk_bytes for each in read), held))
    return needs
