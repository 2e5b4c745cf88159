"""Any image file to the RGB picture that it shows, and that picture to its stored forms."""

import io
import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, features

from fastimagenet.data.pixels.blocks_encoder import encode_blocks
from fastimagenet.data.pixels.jpeg import decode_region
from fastimagenet.data.pixels.resize import resize
from fastimagenet.data.sources.containers import UnreadableImageError
from fastimagenet.data.store.appearance import Brightness, as_rgb, brightness_of, is_deep
from fastimagenet.data.store.format import PLAIN, Appearance, Codec, Exif, Size
from fastimagenet.data.store.thumbnails import SIDE, describe, shrink, thumbnail_of
from fastimagenet.errors import UserError, first_line, require

MAX_PIXELS = 70_000_000
MAX_JPEG_SIDE = 65_500
# Not all that Pillow opens: some of its other plugins start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_REDUCED_SIDE = 2 * SIDE  # the least that a JPEG is decoded at, for its thumbnail
_SMALL_PIXELS = 4_000_000
_PLAIN_JPEG_PIXEL_BYTES = 5
_PIXEL_BYTES = 16  # Pillow holds several copies on the way to numpy, and a progressive JPEG all its coefficients
_JPEG_START = b"\xff\xd8"
_EXIF_START = b"Exif\0\0"
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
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


class MissingDecoderError(UnreadableImageError):
    """The image may well be sound, so --skip-bad does not leave it out."""


class Traits(NamedTuple):
    """Which parts of an `Appearance` an image's pixels depend on."""

    transparent: bool = False
    deep: bool = False


class StoredImage(NamedTuple):
    content: bytes
    height: int
    width: int


def render_sizes(
    content: bytes, codecs: Mapping[Size, Codec], decoded: tuple[np.ndarray, bool]
) -> dict[Size, StoredImage]:
    """`decoded` is what `decode` made of the `content`."""
    pixels, ordinary = decoded
    height = len(pixels)
    width = pixels.shape[1] // 3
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


def stored_shape(height: int, width: int, size: Size) -> tuple[int, int]:
    """The shape with short side `size` and the same aspect ratio, unless that would enlarge the image."""
    short = min(height, width)
    if size == "full" or short <= size:
        return height, width
    return round(height * size / short), round(width * size / short)


def encode(rows: np.ndarray, codec: Codec, *, keep_chroma: bool = False) -> bytes:
    if codec.encoding == "raw":
        return rows.tobytes()
    if codec.encoding == "blocks":
        return encode_blocks(rows)
    # The same library as Pillow's encoder, without the two copies that make that one 70% slower at these sizes.
    pixels = rows.reshape(len(rows), -1, 3)
    subsampling = "444" if keep_chroma or codec.full_chroma else "420"
    return simplejpeg.encode_jpeg(pixels, codec.quality, colorsubsampling=subsampling, fastdct=False)


def decode(content: bytes, exif: Exif, appearance: Appearance = PLAIN) -> tuple[np.ndarray, bool]:
    """Return rows of RGB bytes, and whether this is an ordinary JPEG, which the loader decodes to the same."""
    pixels = _decode_ordinary(content)
    ordinary = pixels is not None
    orientation = None
    if pixels is None:
        pixels, orientation = _decode_with_pillow(content, appearance)
    elif exif == "apply" and _EXIF_START in content:
        orientation = _jpeg_orientation(content)
    if exif == "apply" and orientation in _TURNS:
        return _turned(pixels, orientation), False
    return pixels.reshape(len(pixels), -1), ordinary


def decode_thumbnail(content: bytes, exif: Exif, appearance: Appearance) -> bytes:
    """As `thumbnail_of` the decoded image, but a JPEG is decoded at as little as an eighth of its size."""
    with suppress(ValueError, KeyError):  # any other file, or an odd JPEG
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
        _check_pixels(width, height)
        factors = [factor for factor in (2, 4, 8) if min(height, width) >= factor * _REDUCED_SIDE]
        if factors and colours in ("YCbCr", "Gray"):
            down = height / factors[-1]
            across = width / factors[-1]
            pixels = simplejpeg.decode_jpeg(content, min_height=math.ceil(down), min_width=math.ceil(across))
            square = shrink(pixels.reshape(len(pixels), -1), down, across)
            if exif == "apply" and _EXIF_START in content and (orientation := _jpeg_orientation(content)) in _TURNS:
                square = _turned(square, orientation)
            return describe(square, min(height, width))
    return thumbnail_of(decode(content, exif, appearance)[0])


def _turned(rows: np.ndarray, orientation: int) -> np.ndarray:
    swap, down, across = _TURNS[orientation]
    pixels = rows.reshape(len(rows), -1, 3)
    pixels = np.ascontiguousarray((pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across])
    return pixels.reshape(len(pixels), -1)


def traits_of(content: bytes) -> Traits:
    if not content.startswith(_JPEG_START):
        # Decoding says what is wrong.
        with suppress(Exception), warnings.catch_warnings(action="ignore"), _open(content) as image:
            return Traits(image.has_transparency_data, is_deep(image))
    return Traits()


def brightness(content: bytes) -> Brightness | None:
    """Measure an image of more than 8 bits. Any other, and one that cannot be read, gives None."""
    if traits_of(content).deep:
        with suppress(Exception), warnings.catch_warnings(action="ignore"), _open(content) as image:
            _check_pixels(*image.size)
            return brightness_of(image)
    return None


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
            return as_rgb(image, appearance), orientation_of(image)
    except UnreadableImageError:
        raise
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
    return "it is not a JPEG, PNG, WebP, AVIF, HEIC, BMP, GIF, TIFF or PPM image" if content else "it is empty"


def _open(content: bytes) -> Image.Image:
    if _is_heif(content):
        return _open_heif(content)
    Image.init()
    return Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])


def _is_heif(content: bytes) -> bool:
    """AVIF has the same container, and may share its first brand."""
    if content[4:8] != b"ftyp" or content[8:12] not in _HEIF_BRANDS:
        return False
    brands = content[8 : int.from_bytes(content[:4])]
    return b"avif" not in brands and b"avis" not in brands


def _open_heif(content: bytes) -> Image.Image:
    """The plugin turns the picture upright, resets its EXIF orientation, and scales 10 and 12 bits to 8."""
    try:
        plugin = require("pillow_heif", "heic", "HEIC and HEIF pictures")
    except UserError as error:
        raise MissingDecoderError(str(error)) from None
    try:
        # Not registered with Pillow, which would change what the user's own Image.open does.
        return plugin.HeifImageFile(io.BytesIO(content))
    except SyntaxError as error:
        raise UnreadableImageError(f"it is a damaged HEIC image ({first_line(error)})") from None


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(f"it is {width:,} x {height:,}, over the limit of {MAX_PIXELS:,} pixels")


def _jpeg_orientation(content: bytes) -> int | None:
    try:
        with warnings.catch_warnings(action="ignore"), _open(content) as image:
            return orientation_of(image)
    except Exception:  # the pixels are sound, so only the metadata is broken
        return None


def orientation_of(image: Image.Image) -> int | None:
    """Return the EXIF orientation that is still to be applied to the pixels of `as_rgb`."""
    if image.format == "TIFF":  # Pillow turns these as it loads them
        return None
    try:
        # A PNG's own method would load it, and so cut 16-bit colour to 8 bits for good.
        tags = Image.Image.getexif(image) if is_deep(image) else image.getexif()
        return int(tags[ExifTags.Base.Orientation])
    except Exception:  # absent, or broken in any of many ways
        return None
