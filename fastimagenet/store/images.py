"""One source image to its stored forms: decoded once, then shrunk and encoded for each size."""

import io
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from fastimagenet.pixels.jpeg import decode_region
from fastimagenet.pixels.resample import resize
from fastimagenet.store.format import Codec, Size

MAX_JPEG_SIDE = 65_500


class StoredImage(NamedTuple):
    content: bytes
    height: int
    width: int


class UnreadableImageError(Exception):
    pass


def stored_shape(height: int, width: int, size: Size) -> tuple[int, int]:
    """The shape with short side `size` and the same aspect ratio, unless that would enlarge the image."""
    short = min(height, width)
    if size == "full" or short <= size:
        return height, width
    return round(height * size / short), round(width * size / short)


def render_sizes(content: bytes, codecs: Mapping[Size, Codec]) -> dict[Size, StoredImage]:
    pixels, ordinary = _decode(content)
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
            stored[size] = StoredImage(_encode(rows, codec, keep_chroma=size == "full"), *shape)
    return stored


def _decode(content: bytes) -> tuple[np.ndarray, bool]:
    """Rows of RGB bytes, and whether this is an ordinary JPEG: one that the loader can read as it is."""
    try:
        # Pillow warns of broken EXIF and the like, none of which touches the pixels.
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content)) as image:
            width, height = image.size
            if image.format in ("JPEG", "MPO"):
                pixels, start = decode_region(np.frombuffer(content, np.uint8), height, width, 0, height, 0, width)
                if start == 0:
                    return pixels, True
            return _as_rgb(image).reshape(height, 3 * width), False
    except Image.UnidentifiedImageError:
        raise UnreadableImageError("it is empty" if not content else "it is in no known image format") from None
    except Exception as error:  # Pillow's plugins raise many types for damaged files.
        raise UnreadableImageError(str(error)) from None


def _as_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):
        # Pillow clips 16-bit grey to white instead of scaling it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    return np.array(image.convert("RGB"))


def _encode(rows: np.ndarray, codec: Codec, *, keep_chroma: bool) -> bytes:
    if codec.encoding == "raw":
        return rows.tobytes()
    # The same library as Pillow's encoder, without the two copies that make that one 70% slower at these sizes.
    pixels, subsampling = rows.reshape(len(rows), -1, 3), "444" if keep_chroma else "420"
    return simplejpeg.encode_jpeg(pixels, codec.quality, colorsubsampling=subsampling, fastdct=False)
