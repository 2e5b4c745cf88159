"""Taking training steps on noise, in this process."""

import tiny
import torch

from fastimagenet.data.loader.prefetch import Batch
from fastimagenet.distributed.world import World
from fastimagenet.models.layers import DTYPES
from fastimagenet.recipe import load_recipe
from fastimagenet.training.checkpoint import snapshot
from fastimagenet.training.data import shards_of
from fastimagenet.training.step.step import Step

BATCH = 8


def make_step(device, *overrides, network=None, world=None, **options):
    recipe = load_recipe("demo", ["ranks=1", "weight_decay=0.05", *overrides])
    torch.manual_seed(0)
    world = world or World(torch.device(device, 0) if device == "cuda" else torch.device(device))
    return Step(
        network or tiny.without_dropout(10), recipe, world, DTYPES[recipe.precision], seed=0, classes=10, **options
    )


def batches(device, dtype=torch.float32, size=16, seed=1):
    generator = torch.Generator().manual_seed(seed)
    while True:
        images = torch.randn(BATCH, size, size, 3, generator=generator).permute(0, 3, 1, 2)
        labels = torch.randint(10, (BATCH,), generator=generator).to(device)
        yield Batch(images.to(device, dtype), labels, torch.arange(BATCH, device=device))


def advance(step, count, ranks=1, feed=None, **options):
    feed = feed or batches(step.world.device, step.dtype)
    for number in range(count):
        step(number, 0.1 / (number + 1), shards_of(0, 1, ranks, BATCH), feed.__next__, **options)
    return snapshot(step.state())
