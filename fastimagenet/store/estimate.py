"""How large the store will be and how long packing will take, from a sample of the source."""

import time
from collections.abc import Mapping
from statistics import mean
from typing import NamedTuple

from fastimagenet.sources import SourceImage
from fastimagenet.store.format import AS_SEEN, INDEX_RECORD, Codec, Size
from fastimagenet.store.workers import Rendered, render

# The sample is small and file sizes have a long tail.
SAFETY_FACTOR = 1.15


class ImageCost(NamedTuple):
    """The mean over a sample."""

    nbytes: dict[Size, float]  # with its record in the index
    seconds: float  # of one core, for all the sizes

    def bytes_for(self, images: Mapping[Size, int]) -> int:
        return round(sum(count * self.nbytes[size] for size, count in images.items()))


def cost_of_an_image(samples: list[SourceImage], codecs: dict[Size, Codec]) -> ImageCost:
    if not (samples and codecs):
        return ImageCost(dict.fromkeys(codecs, 0), 0)
    render(samples[0], codecs, "ignore", AS_SEEN)  # compiles the kernels, which the workers then inherit
    started = time.thread_time()
    # An unreadable image is reported when its turn comes, so that the work before it is kept.
    rendered = [result for image in samples if isinstance(result := render(image, codecs, "ignore", AS_SEEN), Rendered)]
    nbytes = {
        size: mean([INDEX_RECORD.itemsize + len(image.stored[size].content) for image in rendered] or [0])
        for size in codecs
    }
    return ImageCost(nbytes, (time.thread_time() - started) / len(samples))
