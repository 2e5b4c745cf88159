"""One source image to its stored forms: decoded once, then shrunk and encoded for each size."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import simplejpeg

from fastimagenet.pixels.blocks.encode import encode_blocks
from fastimagenet.pixels.resample import resize
from fastimagenet.sources.containers.base import UnreadableImageError
from fastimagenet.store.decoding import decode
from fastimagenet.store.format import PLAIN, Appearance, Codec, Exif, Size

MAX_JPEG_SIDE = 65_500


class StoredImage(NamedTuple):
    content: bytes
    height: int
    width: int


def stored_shape(height: int, width: int, size: Size) -> tuple[int, int]:
    """The shape with short side `size` and the same aspect ratio, unless that would enlarge the image."""
    short = min(height, width)
    if size == "full" or short <= size:
        return height, width
    return round(height * size / short), round(width * size / short)


def render_sizes(
    content: bytes, codecs: Mapping[Size, Codec], exif: Exif = "ignore", appearance: Appearance = PLAIN
) -> dict[Size, StoredImage]:
    pixels, ordinary = decode(content, exif, appearance)
    height, width = len(pixels), pixels.shape[1] // 3
    stored = {}
    for size, codec in codecs.items():
        shape = stored_shape(height, width, size)
        unchanged = shape == (height, width)
        if unchanged and ordinary and codec.encoding == "jpeg":
            stored[size] = StoredImage(content, *shape)
        else:
            rows = pixels if unchanged else resize(pixels, 0, 0, height, width, shape)
            if codec.encoding == "jpeg" and max(shape) > MAX_JPEG_SIDE:
                raise UnreadableImageError(f"it is {width} x {height}, and a JPEG's side is at most {MAX_JPEG_SIDE}")
            stored[size] = StoredImage(encode(rows, codec, keep_chroma=size == "full"), *shape)
    return stored


def encode(rows: np.ndarray, codec: Codec, *, keep_chroma: bool = False) -> bytes:
    if codec.encoding == "raw":
        return rows.tobytes()
    if codec.encoding == "blocks":
        return encode_blocks(rows)
    # The same library as Pillow's encoder, without the two copies that make that one 70% slower at these sizes.
    pixels, subsampling = rows.reshape(len(rows), -1, 3), "444" if keep_chroma or codec.full_chroma else "420"
    return simplejpeg.encode_jpeg(pixels, codec.quality, colorsubsampling=subsampling, fastdct=False)
