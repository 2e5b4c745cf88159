"""Cutting many crops out of stored images in one call."""

import numpy as np
from numba import intp

from fastimagenet.pixels.jit import kernel
from fastimagenet.pixels.jpeg import SLACK_BYTES, decode_region
from fastimagenet.pixels.resample import Taps, resample, triangle_taps

# A window of a stored image, in its pixels. The filter reads beyond the window's edge unless it is `confined`:
# cropping and then resizing confines it, resizing and then cropping does not.
CROP = np.dtype(
    [("top", "f8"), ("left", "f8"), ("height", "f8"), ("width", "f8"), ("flip", "?"), ("confined", "?")], align=True
)


@kernel
def render_crops(data: np.ndarray, records: np.ndarray, raw: bool, crops: np.ndarray, out: np.ndarray) -> int:
    """Write crop `i` of the image that `records[i]` locates in `data` to `out[i]`, as rows of RGB bytes.

    Returns -1, or the first `i` whose image does not decode.
    """
    for i in range(len(records)):
        record = records[i]
        height, width = intp(record["height"]), intp(record["width"])
        rows, columns = crop_taps(crops[i], height, width, out.shape[1], out.shape[2] // 3)
        content = data[intp(record["offset"]) :][: intp(record["length"]) + (0 if raw else SLACK_BYTES)]
        if raw:
            resample(content.reshape(height, 3 * width), 0, 0, rows, columns, out[i])
        else:
            pixels, left = decode_region(content, height, width, rows.start, rows.stop, columns.start, columns.stop)
            if left < 0:
                return i
            resample(pixels, rows.start, left, rows, columns, out[i])
    return -1


@kernel
def crop_taps(crop: np.void, height: int, width: int, out_height: int, out_width: int) -> tuple[Taps, Taps]:
    top, bottom, left, right = 0, height, 0, width
    if crop["confined"]:
        top, bottom = int(crop["top"]), int(crop["top"] + crop["height"])
        left, right = int(crop["left"]), int(crop["left"] + crop["width"])
    rows = triangle_taps(crop["top"], crop["height"], top, bottom, out_height, False)
    return rows, triangle_taps(crop["left"], crop["width"], left, right, out_width, bool(crop["flip"]))
