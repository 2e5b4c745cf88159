"""Seeded crops of harsh pictures, each with what Pillow makes of it."""

import io
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from fastimagenet.data.loader import gpu_renderer
from fastimagenet.data.loader.plans import Plan
from fastimagenet.data.pixels.blocks import unpack_region
from fastimagenet.data.pixels.crops import BLOCKS, CROP, LEFT, RAW, TOP, render_crops
from fastimagenet.data.store.format import INDEX_RECORD


class Case(NamedTuple):
    layout: tuple
    content: np.ndarray
    plan: Plan  # of one crop
    expected: np.ndarray

    def on_cpu(self):
        out = np.empty((1, *self.expected.shape), np.uint8)
        rows = out.reshape(1, len(self.expected), -1)
        assert render_crops(self.content, self.plan.records, self.layout, self.plan.crops, None, rows) == -1
        return out[0]

    def on_device(self, resize, device):
        regions, (side, unit_bytes) = self.plan.regions(), self.layout
        strides = -(-self.plan.records["width"].astype(int) // side) * unit_bytes
        starts = regions[:, TOP] // side * strides + regions[:, LEFT] // side * unit_bytes
        table = gpu_renderer.window_table(self.plan, regions, starts, strides, side).to(device)
        out = torch.empty(1, *self.expected.shape, dtype=torch.uint8, device=device)
        resize(torch.tensor(self.content, device=device), self.layout, table, None, out)
        return out[0].cpu().numpy()


def harsh_picture(chance, height, width):
    """Noise, saturated noise, or lines and text, where a cubic filter overshoots."""
    kind = chance.integers(3)
    if kind < 2:
        return chance.integers(0, (256, 2)[kind], (height, width, 3), np.uint8) * np.uint8((1, 255)[kind])
    pen = ImageDraw.Draw(image := Image.new("RGB", (width, height), "white"))
    for _ in range(8):
        ends, colour = chance.integers(0, [width, height] * 2).tolist(), tuple(255 * chance.integers(0, 2, 3))
        pen.line(ends, colour, int(chance.integers(1, 5)))
        pen.text(ends[:2], "Bicubic", "black")
    return np.asarray(image)


def stored_picture(chance, layout, height, width):
    """Return its bytes in a store, and the picture that they hold."""
    if layout == BLOCKS:
        content = chance.integers(0, 256, -(-height // 8) * -(-width // 8) * BLOCKS[1], np.uint8)
        pixels = unpack_region(content, width, 0, height, 0, width)[:height, : 3 * width]
        return content.tobytes(), Image.fromarray(pixels.reshape(height, width, 3))
    image = Image.fromarray(harsh_picture(chance, height, width))
    if layout == RAW:
        return image.tobytes(), image
    image.save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue(), Image.open(file)


def drawn_case(seed, side, layout, bicubic):
    """A crop that is cut and then resized, or a window of a resized picture, which may lie far outside it."""
    chance = np.random.default_rng(seed)
    shape, source = chance.integers(1, side + 1, (2, 2))
    source[chance.integers(2)] *= chance.choice([1, 2, 10])
    content, image = stored_picture(chance, layout, *source.tolist())
    method = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR
    flip, confined = chance.integers(0, 2, 2)
    if confined:
        extent = chance.integers(1, source + 1)
        origin = chance.integers(0, source - extent + 1)
        image = image.crop(np.r_[origin[::-1], (origin + extent)[::-1]].tolist()).resize(shape[::-1].tolist(), method)
    else:
        resized = chance.integers(-(-source // 12), 2 * shape + source // 10 + 1)
        corner = chance.integers(-shape, resized + 1)
        origin, extent = corner * source / resized, shape * source / resized
        window = np.r_[corner[::-1], (corner + shape)[::-1]].tolist()
        image = image.resize(resized[::-1].tolist(), method).crop(window)
    records = np.array([(0, len(content), *source, 0)], INDEX_RECORD)
    crops = np.array([(*origin, *extent, flip, confined, bicubic)], CROP)
    plan = Plan(None, np.arange(1), records, crops, tuple(shape.tolist()))
    return Case(layout, np.frombuffer(content, np.uint8), plan, np.asarray(image)[:, :: -1 if flip else 1])


def drawn_cases(count, side, layouts=(RAW, BLOCKS)):
    """Three in four are bicubic."""
    return [drawn_case(seed, side, layouts[seed // 4 % len(layouts)], seed % 4 > 0) for seed in range(count)]


def assert_like_pillow(render, cases):
    bicubic = []
    for seed, case in enumerate(cases):
        errors = np.abs(render(case).astype(int) - case.expected)
        assert errors.max() <= 1 + case.plan.crops["bicubic"][0], f"seed {seed}"
        bicubic += [errors.ravel()] * int(case.plan.crops["bicubic"][0])
    assert np.concatenate(bicubic).mean() < 0.005
