"""Transparent and 16-bit pictures as the 8-bit RGB that a person sees in them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageColor

from fastimagenet.data.sources.containers import UnreadableImageError
from fastimagenet.data.store.format import PLAIN, Appearance, Colour
from fastimagenet.errors import UserError

_NEARLY_BLACK = 16  # of 256 levels
_ALIKE = 24  # levels, within which a colour cannot be told from its background
_SHARE_THAT_MAY_VANISH = 0.25  # of a picture's outline
_DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16[BLN]")


class Brightness(NamedTuple):
    """Of a picture with more than 8 bits."""

    lowest: int
    highest: int
    shared: int  # the highest value that two neighbours reach, which a sensor's hot pixel does not

    def is_nearly_black(self, white_level: int) -> bool:
        return (self.lowest, self.highest) != (0, 0) and self.shared * 256 // (white_level + 1) < _NEARLY_BLACK

    def is_clipped(self, white_level: int) -> bool:
        return self.lowest < 0 or self.highest > white_level


def parse_background(given: str | Sequence[int]) -> Colour | None:
    """Return the colour for a name, `#rrggbb`, `R,G,B` or three numbers, and None for `none`."""
    text = (",".join(map(str, given)) if isinstance(given, tuple | list) else str(given)).strip().lower()
    if text == "none":
        return None
    try:
        red, green, blue = ImageColor.getrgb(f"rgb({text})" if text[:1].isdigit() else text)  # type: ignore[misc]
        return Appearance(background=(red, green, blue)).background
    except ValueError:
        raise UserError(
            f"The background cannot be {given!r}. Give a colour such as white, '#808080' or 128,128,128, or none."
        ) from None


def colour_name(colour: Colour | None) -> str:
    return ",".join(map(str, colour)) if colour else "none"


def as_rgb(image: Image.Image, appearance: Appearance = PLAIN) -> np.ndarray:
    if image.mode == "F":
        raise UnreadableImageError("its pixels are floats, of no fixed range")
    # Pillow's own 8 bits of a deep colour picture are right for the plain appearance.
    if image.mode.startswith("I") or (appearance != PLAIN and is_deep(image)):
        image = _in_8_bits(image, appearance)
    if not image.has_transparency_data:
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    if appearance.background is None:
        return _without_alpha(image)
    return _on_background(image.convert("RGBA"), appearance.background)


def is_deep(image: Image.Image) -> bool:
    """Return whether this has more than 8 bits. Once Pillow has loaded a colour picture, it has only 8."""
    return image.mode.startswith("I") or bool(_DEEP_COLOUR.fullmatch(_raw_mode(image)))


def brightness_of(image: Image.Image) -> Brightness:
    return _brightness(_deep_channels(image)[0])


def white_level_for(pictures: Sequence[Brightness]) -> int:
    """Return the top of the bit depth that these need. Lone pixels count, unless they would leave most nearly black."""
    level = top_of_depth(max(each.highest for each in pictures))
    return top_of_depth(max(each.shared for each in pictures)) if mostly_black(pictures, level) else level


def mostly_black(pictures: Sequence[Brightness], white_level: int) -> bool:
    return 2 * sum(each.is_nearly_black(white_level) for each in pictures) > len(pictures)


def top_of_depth(value: int) -> int:
    return 2 ** max(value, 255).bit_length() - 1


def _brightness(values: np.ndarray) -> Brightness:
    pairs = np.minimum(values[1:], values[:-1]), np.minimum(values[:, 1:], values[:, :-1])
    lowest = int(values.min())
    highest = int(values.max())
    # Lone dots on pure black are the picture itself.
    return Brightness(lowest, highest, max(int(each.max(initial=0)) for each in pairs) or highest)


def _in_8_bits(image: Image.Image, appearance: Appearance) -> Image.Image:
    values, alpha = _deep_channels(image)
    level = appearance.white_level or white_level_for([_brightness(values)])
    scaled = np.empty(values.shape, np.uint8)
    for start in range(0, len(values), 256):  # in bands, to keep the wider numbers small
        scaled[start : start + 256] = values[start : start + 256].astype(np.int64).clip(0, level) * 256 // (level + 1)
    picture = Image.fromarray(scaled)
    if alpha is None and appearance.background and "transparency" in image.info:
        opaque = np.atleast_3d(values != image.info["transparency"]).any(axis=2)
        alpha = np.where(opaque, 255, 0).astype(np.uint8)
    if alpha is not None:
        picture.putalpha(Image.fromarray(alpha))
    return picture


def _deep_channels(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the grey or colour values in full, and the alpha channel in 8 bits if there is one."""
    if image.mode.startswith("I"):
        return np.asarray(image), None
    raw_mode = _raw_mode(image)
    if raw_mode == "LA;16B":
        both = _decoded_as(image, "RGBA").view(">u2")
        return both[..., 0], (both[..., 1] >> 8).astype(np.uint8)
    # Pillow keeps the high byte of each colour value. Told the other byte order, it keeps the low one.
    big_endian = raw_mode.endswith("B") or (raw_mode.endswith("N") and not np.little_endian)
    high = _decoded_as(image, raw_mode)
    low = _decoded_as(image, raw_mode[:-1] + ("L" if big_endian else "B"))
    return high[..., :3].astype(np.uint16) << 8 | low[..., :3], high[..., 3] if image.mode == "RGBA" else None


def _raw_mode(image: Image.Image) -> str:
    """Return Pillow's name for the layout of the pixels in a PNG or TIFF file that it has not loaded yet."""
    if image.format not in ("PNG", "TIFF") or not (tiles := getattr(image, "tile", None)):
        return ""
    return str(tiles[0].args if image.format == "PNG" else tiles[0].args[0])


def _decoded_as(image: Image.Image, raw_mode: str) -> np.ndarray:
    again = Image.open(image.fp, formats=[str(image.format)])  # type: ignore[attr-defined]
    again.seek(image.tell())
    again.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in again.tile
    ]
    return np.asarray(again)


def _without_alpha(image: Image.Image) -> np.ndarray:
    """Drop alpha, as torchvision does, unless the picture is drawn in alpha alone."""
    pixels = np.array(image.convert("RGB"))
    if not (pixels == pixels[0, 0]).all():
        return pixels
    paper = Image.new("RGB", image.size, "white" if pixels[0, 0].mean() < 128 else "black")
    paper.paste(tuple(pixels[0, 0].tolist()), mask=image.convert("RGBA").getchannel("A"))
    return np.array(paper)


def _on_background(image: Image.Image, background: Colour) -> np.ndarray:
    alpha = image.getchannel("A")
    if alpha.getextrema() in ((255, 255), (0, 0)):  # some programs fill a channel that they do not use with zeros
        return np.array(image.convert("RGB"))
    paper = Image.new("RGB", image.size, _paper_for(np.asarray(image), background))
    paper.paste(image, mask=alpha)
    return np.array(paper)


def _paper_for(rgba: np.ndarray, background: Colour) -> Colour:
    """Return `background`, or black, white or grey if the picture's outline would vanish on it, as white strokes do."""
    alpha = np.ascontiguousarray(rgba[..., 3])
    around = np.pad(alpha, 1, mode="edge")
    lowest = np.minimum(
        np.minimum(around[:-2, 1:-1], around[2:, 1:-1]), np.minimum(around[1:-1, :-2], around[1:-1, 2:])
    )
    outline = alpha > lowest
    weights = alpha[outline] - lowest[outline]
    colours = rgba[outline][:, :3].astype(np.int16)
    for paper in (background, (0, 0, 0), (255, 255, 255), (128, 128, 128)):
        vanishing = (np.abs(colours - np.array(paper, np.int16)) <= _ALIKE).all(axis=1)
        if weights[vanishing].sum() <= _SHARE_THAT_MAY_VANISH * weights.sum():
            return paper
    return background
