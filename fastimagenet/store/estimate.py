"""How large the store will be, from a sample of the source."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from statistics import mean

from rich.filesize import decimal

from fastimagenet.errors import UserError
from fastimagenet.sources import SourceImage
from fastimagenet.store.format import INDEX_RECORD, Codec, Size
from fastimagenet.store.workers import Rendered, render

# The sample is small and file sizes have a long tail.
SAFETY_FACTOR = 1.15


def estimate_bytes(samples: list[SourceImage], codecs: dict[Size, Codec], images_left: Mapping[Size, int]) -> int:
    # An unreadable image is reported when its turn comes, so that the work before it is kept.
    rendered = [
        result for image in samples if codecs and isinstance(result := render(image, codecs, "ignore"), Rendered)
    ]
    if not rendered:
        return 0
    return round(
        sum(
            images_left[size] * (INDEX_RECORD.itemsize + mean(len(image.stored[size].content) for image in rendered))
            for size in codecs
        )
    )


def check_free_space(root: Path, estimate: int) -> int:
    """The free bytes at `root`, which must leave a margin over `estimate`."""
    free = shutil.disk_usage(root).free
    if estimate * SAFETY_FACTOR > free:
        raise UserError(
            f"The store needs about {decimal(round(estimate * SAFETY_FACTOR))} more, with a safety margin, and "
            f"{root} has {decimal(free)} free. Free some space, choose another disk, or store fewer or smaller sizes."
        )
    return free
