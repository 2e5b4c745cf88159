"""Any image file to the RGB picture that it shows."""

import io
import warnings
from contextlib import suppress

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, features

from fastimagenet.pixels.jpeg import decode_region
from fastimagenet.sources.containers.base import UnreadableImageError
from fastimagenet.store.appearance import as_rgb as as_rgb
from fastimagenet.store.format import PLAIN, Appearance, Exif

MAX_PIXELS = 70_000_000
# Not all that Pillow opens: some of its other plugins start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_SMALL_PIXELS = 4_000_000
_PLAIN_JPEG_PIXEL_BYTES = 5
_PIXEL_BYTES = 16  # Pillow holds several copies on the way to numpy, and a progressive JPEG all its coefficients
_JPEG_START, _EXIF_START = b"\xff\xd8", b"Exif\0\0"
# By EXIF orientation: whether to swap rows and columns, and then the step through the rows and through the columns.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def decode(content: bytes, exif: Exif, appearance: Appearance = PLAIN) -> tuple[np.ndarray, bool]:
    """Return rows of RGB bytes, and whether this is an ordinary JPEG, which the loader decodes to the same."""
    pixels = _decode_ordinary(content)
    ordinary, orientation = pixels is not None, None
    if pixels is None:
        pixels, orientation = _decode_with_pillow(content, appearance)
    elif exif == "apply" and _EXIF_START in content:
        orientation = _jpeg_orientation(content)
    if exif == "apply" and orientation in _TURNS:
        swap, down, across = _TURNS[orientation]
        pixels = pixels.reshape(len(pixels), -1, 3)
        pixels, ordinary = np.ascontiguousarray((pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]), False
    return pixels.reshape(len(pixels), -1), ordinary


def memory_needed(content: bytes) -> int:
    """Estimate from the header the peak bytes needed to resize an image. It is 0 for an image that is refused."""
    with suppress(ValueError, KeyError):  # most images are small JPEGs, for which Pillow's header would be a cost
        height, width, *_ = simplejpeg.decode_jpeg_header(content)
        if width * height <= _SMALL_PIXELS:
            return width * height * _PIXEL_BYTES
    try:
        with warnings.catch_warnings(action="ignore"), _open(content) as image:
            plain = content.startswith(_JPEG_START) and image.mode != "CMYK" and "progressive" not in image.info
            pixels = image.width * image.height
    except Exception:  # decoding says what is wrong
        return 0
    return pixels * (_PLAIN_JPEG_PIXEL_BYTES if plain else _PIXEL_BYTES) if pixels <= MAX_PIXELS else 0


def _decode_ordinary(content: bytes) -> np.ndarray | None:
    """Decode with the loader's own decoder, which ignores metadata and so tolerates damage there."""
    if not content.startswith(_JPEG_START):
        return None
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):  # also for a rare chroma sampling, which Pillow reads
        return None
    _check_pixels(width, height)
    pixels, start = decode_region(np.frombuffer(content, np.uint8), height, width, 0, height, 0, width)
    return pixels if start == 0 else None


def _decode_with_pillow(content: bytes, appearance: Appearance) -> tuple[np.ndarray, int | None]:
    try:
        # Pillow warns of broken EXIF and the like, none of which touches the pixels.
        with warnings.catch_warnings(action="ignore"), _open(content) as image:
            _check_pixels(*image.size)
            return as_rgb(image, appearance), _orientation(image)
    except Image.UnidentifiedImageError:
        raise UnreadableImageError(_why_unidentified(content)) from None
    except Image.DecompressionBombError:
        raise UnreadableImageError(f"it is far over the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise UnreadableImageError("there is not enough memory to decode it") from None
    except Exception as error:  # Pillow's plugins raise many types for damaged files.
        raise UnreadableImageError(str(error)) from None


def _why_unidentified(content: bytes) -> str:
    if content[4:12] in (b"ftypavif", b"ftypavis") and not features.check("avif"):
        return "it is an AVIF image, and this Pillow was built without AVIF. Pillow's own wheel from PyPI has it"
    return "it is not a JPEG, PNG, WebP, AVIF, BMP, GIF, TIFF or PPM image" if content else "it is empty"


def _open(content: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(f"it is {width:,} x {height:,}, over the limit of {MAX_PIXELS:,} pixels")


def _jpeg_orientation(content: bytes) -> int | None:
    try:
        with warnings.catch_warnings(action="ignore"), _open(content) as image:
            return _orientation(image)
    except Exception:  # the pixels are sound, so only the metadata is broken
        return None


def _orientation(image: Image.Image) -> int | None:
    try:
        return int(image.getexif()[ExifTags.Base.Orientation])
    except Exception:  # absent, or broken in any of many ways
        return None
