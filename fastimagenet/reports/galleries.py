"""What the pages of a store's pictures share: thumbnails, a limit on their size, and `gallery.html`."""

import base64
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jinja2
import numpy as np
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup
from PIL import Image

from fastimagenet import __version__
from fastimagenet.data.loader.stored import StoredImages
from fastimagenet.data.pixels.crops import CROP, render_crops
from fastimagenet.utils.files import write_result

PAGE_BYTES = 9_500_000  # for all of a page's data
PICTURE_SIDE = 192
PICTURE_QUALITY = 55

Key = TypeVar("Key")


def write_gallery(template: str, start: str, data: Any, path: Path, **values: Any) -> None:
    """Write the page of a `template` that extends `gallery.html`. Its script gets `data`.

    `start` is the first line, by which the command knows a page of its own that it may replace.
    """
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = templates.get_template(template).render(data=as_json(data), version=__version__, **values)
    write_result(path, f"{start}\n{page}")


def as_json(value: Any) -> Markup:
    """The result is ASCII, and has no character that could end the script around it."""
    return htmlsafe_json_dumps(value, separators=(",", ":"))


def within(room: int, items: Iterable[tuple[Key, Any]]) -> Iterator[tuple[Key, Any]]:
    """Yield the first of `items`, for as long as their values fit into `room` bytes of JSON."""
    for key, value in items:
        if (room := room - len(as_json(value)) - 1) < 0:
            return
        yield key, value


def thumbnail(images: StoredImages, index: int, long_side: int = PICTURE_SIDE) -> str:
    """Return the whole image, small, as WebP in base64. A crop could hide the thing that its label names."""
    images.check(np.array([index]))
    records = images.column.index.take([index])
    crops = np.zeros(1, CROP)
    crops["height"], crops["width"] = sides = int(records["height"][0]), int(records["width"][0])
    height, width = (max(round(side * min(long_side / max(sides), 1)), 1) for side in sides)
    rows = np.empty((1, height, 3 * width), np.uint8)
    if render_crops(images.column.data, records, images.layout, crops, None, rows) >= 0:
        raise images.damaged(index)
    file = io.BytesIO()
    Image.fromarray(rows.reshape(height, width, 3)).save(file, "WEBP", quality=PICTURE_QUALITY, method=2)
    return base64.b64encode(file.getvalue()).decode()
