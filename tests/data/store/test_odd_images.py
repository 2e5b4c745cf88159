"""Odd images come out as the right RGB picture, as the loader decodes them; unreadable ones are named."""

import io
import multiprocessing
import resource
import struct
import time
import zlib
from functools import partial

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps
from support import FASTIMAGENET, difference, files_of, run

from benchmarks.forms import write_files, write_tar
from fastimagenet.data.pixels.jpeg import decode_region
from fastimagenet.data.sources.base import SourceImage
from fastimagenet.data.sources.containers import UnreadableImageError
from fastimagenet.data.store import decoding, workers
from fastimagenet.data.store.codecs import FULL_CODEC
from fastimagenet.data.store.decoding import decode, render_sizes
from fastimagenet.data.store.format import PLAIN, Codec
from fastimagenet.data.store.reader import Store

PREP = ("prep", "resize-imagenet")
ROWS, COLUMNS = np.mgrid[:40, :64]
PICTURE = np.dstack([ROWS * 6, COLUMNS * 4, 250 - ROWS * 2 - COLUMNS * 2]).astype(np.uint8)
GREY = PICTURE[..., [1, 1, 1]]


def saved(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def as_loaded(content, exif="apply"):
    stored = render_sizes(content, {"full": FULL_CODEC}, decode(content, exif))["full"]
    height, width = stored.height, stored.width
    rows, start = decode_region(np.frombuffer(stored.content, np.uint8), height, width, 0, height, 0, width)
    assert start == 0
    return rows.reshape(height, width, 3)


def ycck():
    # Adobe's JPEGs hold inverted inks, so without black the first three are just R, G and B.
    content = simplejpeg.encode_jpeg(np.dstack([PICTURE, np.full((40, 64), 255, np.uint8)]), 98, "CMYK")
    assert simplejpeg.decode_jpeg_header(content)[2] == "YCCK"
    return content


MADE = {
    "CMYK": (saved(Image.fromarray(PICTURE).convert("CMYK"), "JPEG", quality=98), PICTURE),
    "YCCK": (ycck(), PICTURE),
    "grey": (saved(GREY[..., 0], "JPEG", quality=98), GREY),
    "palette": (saved(Image.fromarray(GREY).quantize(method=Image.Quantize.MEDIANCUT), "PNG"), GREY),
    "alpha": (saved(np.dstack([PICTURE, GREY[..., 0]]), "PNG"), PICTURE),
    "alpha alone": (saved(np.dstack([0 * PICTURE, GREY[..., 0]]), "PNG"), 255 - GREY),
    "16-bit": (saved(GREY[..., 0].astype(np.uint16) * 257, "PNG"), GREY),
    "progressive": (saved(PICTURE, "JPEG", quality=98, progressive=True), PICTURE),
    "WebP": (saved(PICTURE, "WEBP", lossless=True), PICTURE),
    "broken EXIF": (saved(PICTURE, "JPEG", quality=98, exif=b"Exif\0\0MM\0*\0\0\0\x08\xff\xff\x01\x12"), PICTURE),
    "no TIFF in EXIF": (saved(PICTURE, "PNG", exif=b"Exif\0\0junk"), PICTURE),
    "1 x 1": (saved(PICTURE[9:10, 9:10], "PNG"), PICTURE[9:10, 9:10]),
}


@pytest.mark.parametrize("kind", MADE)
def test_made_images(kind):
    content, picture = MADE[kind]
    assert difference(as_loaded(content), picture).mean() < 1.5


@pytest.mark.filterwarnings("ignore:Palette images")
def test_real_odd_images_whatever_their_suffix(cli, shared, tmp_path):
    paths = [path for path in (shared / "odd-images").iterdir() if path.suffix in (".png", ".jpg")]
    assert len(paths) == 13
    src = write_tar([(f"val/odd/{path.name}.JPEG", path) for path in paths], tmp_path / "odd.tar")
    cli(*PREP, src, tmp_path / "data", "--sizes", "16,full").ok()
    assert Store(tmp_path / "data").split("val").images == 13
    for path in paths:
        image = ImageOps.exif_transpose(Image.open(path))
        reference = np.dstack([np.asarray(image) / 257] * 3) if image.mode == "I;16" else image.convert("RGB")
        assert difference(as_loaded(path.read_bytes()), reference).mean() < 2, path.name
    cmyk, rgb = (as_loaded((shared / f"odd-images/pil_sample_{kind}.jpg").read_bytes()) for kind in ("cmyk", "rgb"))
    assert difference(cmyk, rgb).mean() < 0.25 * difference(255 - cmyk, rgb).mean()


def test_the_largest_image_of_imagenet():
    content = saved(Image.fromarray(PICTURE).resize((6000, 6400), Image.Resampling.NEAREST), "JPEG")
    stored = render_sizes(content, {"full": FULL_CODEC, 60: Codec(encoding="raw")}, decode(content, "ignore"))
    assert stored["full"] == (content, 6400, 6000)
    small = np.frombuffer(stored[60].content, np.uint8).reshape(64, 60, 3)
    assert difference(small, Image.fromarray(PICTURE).resize((60, 64), Image.Resampling.BILINEAR)).mean() < 1.5


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_pillows_or_none(kind, orientation):
    content = saved(PICTURE, kind, quality=98, exif=oriented(orientation))
    assert difference(as_loaded(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content)))).mean() < 1.5
    assert difference(as_loaded(content, "ignore"), Image.open(io.BytesIO(content))).mean() < 1.5


@pytest.mark.parametrize(
    ("class_name", "flag", "exif"),
    [
        ("n01440764", None, "ignore"),
        ("cat", None, "apply"),
        ("n01440764", "apply", "apply"),
        ("cat", "ignore", "ignore"),
    ],
)
def test_orientation_is_ignored_for_imagenet_and_recorded(cli, tmp_path, class_name, flag, exif):
    src = write_files([(f"val/{class_name}/1.jpg", saved(PICTURE, "JPEG", exif=oriented(6)))], tmp_path / "src")
    command = (*PREP, src, tmp_path / "data")
    cli(*command, "--sizes", "full", *(("--exif", flag) if flag else ())).ok()
    cli(*command, "--sizes", "20").ok()
    assert cli("prep", "info", tmp_path / "data", "--json").json()["exif"] == exif
    heights = [Store(tmp_path / "data").column("val", size).index["height"][0] for size in ("full", 20)]
    assert heights == ([64, 32] if exif == "apply" else [40, 20])
    cli(*command, "--exif", "apply" if exif == "ignore" else "ignore").refused(f"packed with --exif {exif}")


def claiming(kind, side):
    content = bytearray(saved(PICTURE, kind, progressive=True))
    if kind == "JPEG":
        struct.pack_into(">HH", content, content.index(b"\xff\xc2") + 5, side, side)
    else:
        struct.pack_into(">II", content, 16, side, side)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    return bytes(content)


def test_images_past_the_pixel_limit_are_refused_under_a_memory_cap(tmp_path):
    files = [(f"val/a/{side}.{kind}", claiming(kind, side)) for kind in ("JPEG", "PNG") for side in (9000, 60_000)]
    command = (*PREP, write_files(files, tmp_path / "src"), tmp_path / "data", "--workers", "1", "--skip-bad", "3")
    outcome = run(*FASTIMAGENET, *command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2))
    outcome.refused("9000.PNG", "9,000 x 9,000")
    assert outcome.err.count("over the limit of 70,000,000 pixels") == 4


def test_skipped_images_are_listed_and_finished_work_is_kept(cli, tmp_path):
    good = [(f"val/{'ab'[n % 2]}/{n}.png", saved(PICTURE + n, "PNG")) for n in range(8)]
    bad = [("val/a/3.jpg", b""), ("val/b/4.jpg", b"<html>"), ("val/b/9.jpg", saved(PICTURE, "JPEG")[:700])]
    src, data = write_files(good + bad, tmp_path / "src"), tmp_path / "data"
    cli(*PREP, src, data, "--sizes", "16", "--skip-bad", "1").refused("val/b/4.jpg", "--skip-bad above 1")
    assert "after the 6 images" in cli(*PREP, src, data, "--sizes", "16", "--skip-bad", "3").ok().err
    cli(*PREP, src, data, "--sizes", "24").ok()
    skipped = cli("prep", "info", data, "--json").json()["skipped"]
    assert [each["name"] for each in skipped] == [name for name, _ in bad]
    assert skipped[0]["reason"] == "it is empty"
    cli(*PREP, write_files(good, tmp_path / "good"), tmp_path / "clean", "--sizes", "16,24").ok()
    assert files_of(data / "val") == files_of(tmp_path / "clean/val")


@pytest.mark.parametrize(
    ("kind", "side", "most"), [("PNG", 8000, 1), ("JPEG", 8000, 1), ("JPEG", 5000, 2), ("JPEG", 1000, 4)]
)
def test_huge_images_take_turns(monkeypatch, kind, side, most):
    inside, peak = multiprocessing.Value("i"), multiprocessing.Value("i")

    def decoding(*_):
        with inside.get_lock():
            inside.value += 1
            peak.value = max(peak.value, inside.value)
        time.sleep(0.3)
        with inside.get_lock():
            inside.value -= 1
        raise UnreadableImageError("which must give its share back")

    monkeypatch.setattr(workers, "decode", decoding)
    image = SourceImage("val", "huge", "a", workers.CHUNK_BYTES, claiming(kind, side))
    render = partial(workers.render, exif="ignore", appearance=PLAIN)
    with workers.Workers(4) as pool:
        assert len(list(pool.in_order(render, [workers.Task(image, {}, None)] * 4))) == 4
    assert min(most, 2) <= peak.value <= most


def test_a_pillow_without_avif_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(decoding.features, "check", lambda feature: False)
    monkeypatch.setattr(decoding, "FORMATS", ("JPEG",))
    with pytest.raises(decoding.UnreadableImageError, match="built without AVIF"):
        decoding.decode(b"\0\0\0 ftypavif" + bytes(100), "ignore")
