"""A contact sheet of what the network sees, made by a run's own planners, renderer and augmentation."""

import math
import unicodedata
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from fastimagenet.data.loader.plans import Plan
from fastimagenet.data.loader.prefetch import Batch, Prefetcher, make_renderer
from fastimagenet.data.loader.sampling import derive_key
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.store.reader import Store
from fastimagenet.distributed.world import World
from fastimagenet.errors import UserError
from fastimagenet.models.for_run import model_for_run
from fastimagenet.models.preprocessing import Preprocessing
from fastimagenet.recipe import Recipe, plan_epochs
from fastimagenet.training.data import plan_of_shard, shards_of, training_planner, validation_planner
from fastimagenet.training.objective import BatchAugmentation, class_frequencies
from fastimagenet.training.optimizers.base import seed_generators

DEFAULT_SIZE = 224
MAX_SHEET_PIXELS = 100_000_000
MIN_CELL = 112
GAP = 6
FONT_SIZE = 12
LINE_HEIGHT = 15
MOST_LINES = 5
CPU = World(torch.device("cpu"))


class Tile(NamedTuple):
    pixels: np.ndarray
    name: str
    class_name: str | tuple[str, ...]  # all its classes, from a multi-label store
    title: str
    shares: dict[str, float]  # of the classes in its target, the largest first

    def captions(self) -> list[str]:
        if isinstance(self.class_name, tuple):
            lines = [name if share == 1 else f"{share:.0%} {name}" for name, share in self.shares.items()]
            if len(lines) > MOST_LINES:
                lines[MOST_LINES - 1 :] = [f"and {len(lines) - MOST_LINES + 1} more"]
            return lines or ["(no label)"]
        if list(self.shares) == [self.class_name]:
            return [self.class_name, *filter(None, [self.title])]
        return [f"{share:.0%} {name}" for name, share in self.shares.items()][:2]


class Preview:
    """One split in the first epoch of a phase. Without a recipe, crops are as large as the smallest stored size."""

    def __init__(self, store: Store, split: str, recipe: Recipe | None, phase_number: int, seed: int) -> None:
        self._recipe = recipe or _plain_recipe(store, split)
        self._phase_number = phase_number
        self._seed = seed
        if phase_number > (phases := len(self._recipe.phases)):
            raise UserError(f"There is no phase {phase_number}. Give --phase a number from 1 to {phases}.")
        phase = self._recipe.phases[phase_number - 1]
        self.size = phase.sizes()[0] if split == "train" else phase.val_size
        source = phase.source if split == "train" else phase.val_source
        self.images = StoredImages(store, split, store.size_at_least(split, source))
        # Pretrained weights and the user's own network can bring a crop and a filter.
        model = recipe and model_for_run(recipe, store.classes, seed, CPU, frequencies=class_frequencies(store))
        self._preprocessing = model.preprocessing if model else Preprocessing()

    def tiles(self, count: int) -> list[Tile]:
        """Return the first training images as an objective gets them, or a seeded choice of validation crops."""
        count = min(count, len(self.images))
        if count * self.size**2 > MAX_SHEET_PIXELS:
            raise UserError(f"{count} crops of size {self.size} are too many for one sheet. Give a smaller --count.")
        renderer = make_renderer("cpu", CPU.device, None, [self.images])
        with Prefetcher(renderer, self._preprocessing.normalisation()) as prefetcher:
            tiles = self._training_tiles if self.images.split == "train" else self._validation_tiles
            return list(tiles(prefetcher, count))

    def _training_tiles(self, prefetcher: Prefetcher, count: int) -> Iterator[Tile]:
        recipe = self._recipe
        epoch = next(each for each in plan_epochs(recipe, len(self.images)) if each.phase_number == self._phase_number)
        planner = training_planner(self.images, recipe, epoch.phase, self._seed, self._preprocessing)
        augment = BatchAugmentation(recipe, len(self.images.store.classes), self._preprocessing)
        for step, shard in product(range(epoch.steps), shards_of(0, 1, recipe.ranks, epoch.phase.batch)):
            start = step * epoch.global_batch + shard.start
            if start >= count:
                return
            # The whole of a rank's batch, since its first image is mixed with its last.
            plan = plan_of_shard(planner, epoch, step, shard)
            batch = _render(prefetcher, plan)
            key = derive_key("dropout", self._seed, epoch.steps_before + step, shard.number)
            seed_generators(key, CPU.device, for_user_code=True)
            images, targets = augment(batch)
            for sample, image, target in zip(plan.samples[: count - start], images, targets, strict=False):
                yield self._tile(int(sample), image, target)

    def _validation_tiles(self, prefetcher: Prefetcher, count: int) -> Iterator[Tile]:
        one_by_one = self._recipe.phases[self._phase_number - 1].model_copy(update={"batch": 1})
        planner = validation_planner(self.images, one_by_one, CPU, self._preprocessing)
        for number in np.random.default_rng(abs(self._seed)).choice(len(self.images), count, replace=False):
            plan = planner.plan(planner.batches[number])
            batch = _render(prefetcher, plan)
            yield self._tile(int(plan.samples[0]), batch.images[0], batch.labels[0])

    def _tile(self, sample: int, image: torch.Tensor, target: torch.Tensor) -> Tile:
        store = self.images.store
        values = image.detach().permute(1, 2, 0).numpy() * self._preprocessing.std + self._preprocessing.mean
        pixels = (255 * values).round().clip(0, 255).astype(np.uint8)
        name = store.name_of(self.images.split, sample)
        shares = {}
        if target.ndim:
            largest_first = target.argsort(descending=True, stable=True)[: int(target.count_nonzero())].tolist()
            shares = {store.classes[label]: target[label].item() for label in largest_first}
        if (sets := self.images.class_sets) is not None:
            return Tile(pixels, name, tuple(store.classes[label] for label in sets[sample]), "", shares)
        class_name = store.classes[self.images.labels[sample]]
        title = store.manifest.titles.get(class_name, "")
        return Tile(pixels, name, class_name, title, shares if target.ndim else {class_name: 1.0})


def _plain_recipe(store: Store, split: str) -> Recipe:
    source = store.split(split).sizes[0]
    size = DEFAULT_SIZE if source == "full" else source
    return Recipe(ranks=1, phases=[{"epochs": 1, "size": size, "source": source, "batch": 1, "lr": 0}])


def _render(prefetcher: Prefetcher, plan: Plan) -> Batch:
    prefetcher.follow([plan])
    return prefetcher.take()


def draw_sheet(tiles: list[Tile]) -> Image.Image:
    """Lay the tiles out in a grid, unscaled, each above its class."""
    height, width = np.max([tile.pixels.shape[:2] for tile in tiles], axis=0).tolist()
    width = max(width, MIN_CELL)
    across = width + GAP
    down = height + GAP + LINE_HEIGHT * max(len(tile.captions()) for tile in tiles)
    columns = min(math.ceil(math.sqrt(len(tiles) * 4 / 3)), len(tiles))
    sheet = Image.new("RGB", (GAP + columns * across, GAP + math.ceil(len(tiles) / columns) * down), "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(FONT_SIZE)
    for number, tile in enumerate(tiles):
        left = GAP + number % columns * across
        top = GAP + number // columns * down
        sheet.paste(Image.fromarray(tile.pixels), (left, top))
        for line, text in enumerate(tile.captions()):
            caption = _without_accents(" ".join(text.split())[:200])
            while font.getlength(caption) > width:
                caption = caption[:-2] + "…"
            pen.text((left, top + len(tile.pixels) + line * LINE_HEIGHT), caption, "black", font)
    return sheet


def _without_accents(text: str) -> str:
    """Strip accents, since Pillow's own font draws an accented letter as a box."""
    return "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
