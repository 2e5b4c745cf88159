"""How large the store will be, from a sample of the source."""

from collections.abc import Mapping
from statistics import mean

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
