"""Measuring what an image processor of transformers does.

Each family reads its settings in a way of its own, so a few test pictures are surer than the settings are.
"""

import itertools
import logging
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image

from fastimagenet.errors import UserError
from fastimagenet.loading.framing import Filter, Rounding, crop_pct_for
from fastimagenet.models.preprocessing import Parts, Preprocessing

_RAMP = 256  # rows, each a grey level brighter than the last
_MOST_ERROR = 1.0  # in grey levels, on average

log = logging.getLogger(__name__)


def measure_processor(processor: Any, name: str) -> tuple[Parts, bool]:
    """Return the preprocessing that equals `processor`'s, and whether that gives the channels as BGR."""

    def process(pixels: np.ndarray) -> torch.Tensor:
        picture = Image.fromarray(np.ascontiguousarray(pixels, np.uint8))
        return processor(images=picture, return_tensors="pt")["pixel_values"][0].double()

    wide = np.zeros((_RAMP, 2 * _RAMP, 3))
    black = process(wide)
    if black.ndim != 3 or len(black) != 3 or black.shape[1] != black.shape[2]:
        raise UserError(f"The processor of {name} does not make square RGB images. Choose another model.")
    size = black.shape[1]
    black, white, red = (
        each[:, size // 2, size // 2] for each in (black, process(wide + 255), process(wide + np.array([255, 0, 0])))
    )
    is_bgr = bool((red - black).abs().argmax() == 2)
    std = 1 / (white - black)
    mean = -black * std

    def levels(pixels: np.ndarray) -> torch.Tensor:
        values = 255 * (process(pixels) * std[:, None, None] + mean[:, None, None])
        return values.flip(0) if is_bgr else values

    middle = np.arange(size // 8, size - size // 8)
    ramp = levels(wide + np.arange(_RAMP)[:, None, None])[0, middle, size // 2]
    resized_side = round(_RAMP / np.polyfit(middle, ramp.numpy(), 1)[0])

    # Their widths leave margins of every remainder, which tells the two roundings apart.
    height, draw = resized_side + 9, np.random.default_rng(0).integers
    noise = [draw(256, size=(height, height * 4 // 3 + extra, 3), dtype=np.uint8) for extra in range(5)]
    expected = [levels(each) for each in noise]

    def error(parts: Parts) -> float:
        ours = Preprocessing(**parts, mean=(0, 0, 0), std=(1 / 255,) * 3)
        pairs = zip(noise, expected, strict=True)
        return max((ours(Image.fromarray(pixels)) - theirs).abs().mean().item() for pixels, theirs in pairs)

    framings = [
        {"size": size, "crop_pct": crop_pct_for(size, side), "resize_mode": mode}
        | {"interpolation": interpolation, "centre_rounding": rounding}
        for side in dict.fromkeys((resized_side, resized_side - 1, resized_side + 1))
        for mode, interpolation, rounding in itertools.product(
            ("crop", "squash"), get_args(Filter), reversed(get_args(Rounding))
        )
    ]
    best = next((each for each in framings if error(each) <= _MOST_ERROR), None)
    if best is None:
        best = _nearest(framings, levels)
        log.warning("The processor of %s resizes in a way that we lack. Taking the nearest: %s.", name, best)
    order = [2, 1, 0] if is_bgr else [0, 1, 2]
    return best | {"mean": _rounded(mean[order]), "std": _rounded(std[order])}, is_bgr


def _nearest(framings: list[Parts], levels: Any) -> Parts:
    """On a smooth picture, what is shown counts for more than the filter."""
    coarse = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    picture = Image.fromarray(coarse).resize((480, 360), Image.Resampling.BICUBIC)
    theirs = levels(np.array(picture)) / 255
    plain: Parts = {"mean": (0, 0, 0), "std": (1, 1, 1)}
    return min(framings, key=lambda each: (Preprocessing(**each, **plain)(picture) - theirs).abs().mean().item())


def _rounded(values: torch.Tensor) -> tuple[float, ...]:
    """Five digits are sure after the processor's fp32."""
    return tuple(float(f"{each:.5g}") if abs(each) > 1e-6 else 0.0 for each in values.tolist())
