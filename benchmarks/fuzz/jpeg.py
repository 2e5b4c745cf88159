"""Fuzz the JPEG kernel. It must refuse an input or give Pillow's pixels, and never read outside the input.

python -m benchmarks.fuzz.jpeg -max_total_time=240 -rss_limit_mb=1024 -timeout=10

libjpeg is not instrumented, so no coverage guides this. It mutates a pool of seeds and of inputs that still decode.
"""

import io
import sys
import tempfile
import warnings
import zlib
from collections import Counter

import numpy as np
import simplejpeg
from PIL import Image

from fastimagenet.data.pixels.jpeg import decode_region
from tests.guarded import guarded

KINDS = (
    *({"subsampling": each} for each in ("4:4:4", "4:2:2", "4:2:0")),
    *({"progressive": True}, {"restart_marker_blocks": 2}, {"optimize": True}, {"keep_rgb": True, "subsampling": 0}),
)
MAX_PIXELS = 1 << 20

endings = Counter[str]()


def seeds() -> list[bytes]:
    noise, found = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8), []
    for mode, options in [*(("RGB", each) for each in KINDS), ("L", {}), ("L", {"progressive": True}), ("CMYK", {})]:
        Image.fromarray(noise).resize((53, 37)).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
        found.append(file.getvalue())
    return found


def check(content: bytes) -> str:
    """Decode the whole image as prep does, and then a region of it as the loader does."""
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):
        height, width = 37, 53
    if not 0 < height * width <= MAX_PIXELS or not content:
        return "too large"
    rng = np.random.default_rng(zlib.crc32(content))
    jpeg = guarded(np.frombuffer(content, np.uint8), flush_with_end=rng.random() < 0.8)
    jpeg.flags.writeable = False
    (top, bottom), (left, right) = (sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in (height, width))
    whole, whole_start = decode_region(jpeg, height, width, 0, height, 0, width)
    region, start = decode_region(jpeg, height, width, top, bottom, left, right)
    if whole_start < 0:
        return "refused"
    if start < 0:
        return "region refused"
    if not np.array_equal(region[:, 3 * (left - start) : 3 * (right - start)], whole[top:bottom, 3 * left : 3 * right]):
        return "region differs"
    try:
        with warnings.catch_warnings(action="ignore"):
            pillows = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
    except (OSError, ValueError):  # it also reads the metadata, which the kernel skips
        return "only Pillow refuses"
    return "equal" if pillows.tobytes() == whole.tobytes() else "differs from Pillow"


def main() -> None:
    import atheris

    pool, rng = seeds(), np.random.default_rng(0)

    def mutate(_content: bytes, limit: int, _seed: int) -> bytes:
        return atheris.Mutate(pool[rng.integers(len(pool))], limit)

    @atheris.instrument_func
    def try_input(content: bytes) -> None:
        endings[ending := check(content)] += 1
        assert ending in ("too large", "refused", "only Pillow refuses", "equal"), ending
        if ending == "equal" and endings[ending] % 20 == 0:
            pool.append(content)
        if endings.total() % 50_000 == 0:
            print(dict(endings), flush=True)

    failures = tempfile.mkdtemp(prefix="fuzz-jpeg-")
    options = [sys.argv[0], f"-artifact_prefix={failures}/", "-max_len=4096", "-len_control=0", *sys.argv[1:]]
    atheris.Setup(options, try_input, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
