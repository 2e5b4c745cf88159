"""Transparent, 16-bit and HEIC pictures keep what a person sees in them."""

import hashlib
import io
import json
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from support import difference, files_of

import fastimagenet
from benchmarks.forms import write_files, write_tar
from fastimagenet.data.sources.containers import UnreadableImageError
from fastimagenet.data.store.decoding import decode
from fastimagenet.data.store.format import AS_SEEN, Appearance
from fastimagenet.data.store.reader import Store
from fastimagenet.data.store.workers import MemoryBudget
from fastimagenet.inference.inputs import find_pictures

WHITE, BLACK, RED, GREY = (255, 255, 255), (0, 0, 0), (200, 0, 0), (128, 128, 128)
RAMP = np.tile(np.linspace(0, 1, 32), (32, 1))


def saved(image, kind="PNG", **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def drawing(*colours):
    """A bar of each colour, from row 4 and every 8 rows, and a red dot, on transparent black."""
    pixels = np.zeros((32, 32, 4), np.uint8)
    for n, colour in enumerate(colours):
        pixels[4 + 8 * n : 8 + 8 * n, 4:28] = (*colour, 255)
    pixels[26:28, 26:28] = (*RED, 255)
    return Image.fromarray(pixels)


def ramp(brightest):
    return (RAMP * brightest).astype(np.uint16)


def deep_png(values):
    """Pillow writes 16 bits only for grey."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )


def deep_tiff(values, order, deflated, orientation=1):
    height, width, _ = values.shape
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if deflated else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 134, 274: orientation}
    tags |= {277: 3, 278: height, 279: len(strip)}
    entries = (struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 10)
    return start + b"".join(entries) + bytes(4) + strip


def seen(content, appearance=AS_SEEN):
    rows = decode(content, "apply", appearance)[0]
    return rows.reshape(len(rows), -1, 3)


@pytest.fixture
def prep(cli, tmp_path):
    def run(src, *options, data="data", size=32):
        arguments = ("--sizes", size, "--encoding", "raw", "--workers", "1", *options)
        return cli("prep", "resize-imagenet", src, tmp_path / data, *arguments)

    return run


def stored(data, split="val", size=32):
    column = Store(data).column(split, size)
    return np.array([column[n] for n in range(len(column.index))]).reshape(-1, size, size, 3)


def brightest(data, split="val", size=32):
    return stored(data, split, size).max(axis=(1, 2, 3)).tolist()


TRANSPARENT = {
    "PNG": saved(drawing(BLACK)),
    "grey PNG": saved(drawing(BLACK).convert("LA")),
    "palette PNG": saved(drawing(BLACK).quantize()),
    "PNG with a colour key": saved(np.where(np.array(drawing(BLACK))[..., 3:], 0, np.uint8(RED)), transparency=RED),
    "16-bit PNG with a key": saved(np.where(np.array(drawing(BLACK))[..., 3], 0, 9).astype("u2"), transparency=9),
    "16-bit grey PNG with alpha": deep_png(np.array(drawing(BLACK).convert("LA")).astype(int) * 257),
    "16-bit colour PNG with alpha": deep_png(np.array(drawing(BLACK)).astype(int) * 257),
    "GIF": saved(drawing(BLACK), "GIF"),
    "TIFF": saved(drawing(BLACK), "TIFF"),
    "WebP": saved(drawing(BLACK), "WEBP", lossless=True),
    "AVIF": saved(drawing(BLACK), "AVIF", quality=100),
}


@pytest.mark.parametrize("kind", TRANSPARENT)
def test_a_transparent_picture_is_put_on_the_background(kind):
    pixels = seen(TRANSPARENT[kind], Appearance(background=(0, 90, 250), white_level=None))
    assert difference(pixels[16, 16], (0, 90, 250)).max() <= 2
    assert pixels[6, 16].max() <= 2


@pytest.mark.parametrize(("strokes", "paper"), [([BLACK], WHITE), ([WHITE], BLACK), ([WHITE, BLACK], GREY)])
def test_strokes_do_not_vanish(strokes, paper):
    picture = drawing(*strokes)
    expected = Image.alpha_composite(Image.new("RGBA", picture.size, paper), picture).convert("RGB")
    assert (seen(saved(picture)) == expected).all()


def test_white_within_a_dark_outline_stays_on_white_and_unused_alpha_hides_nothing():
    pixels = np.zeros((32, 32, 4), np.uint8)
    pixels[4:28, 4:28], pixels[5:27, 5:27] = (*BLACK, 255), 255
    assert seen(saved(pixels))[:6, 16, 0].tolist() == [255, 255, 255, 255, 0, 255]
    assert (seen(saved(Image.new("RGBA", (4, 4), (*RED, 0)))) == RED).all()


@pytest.mark.parametrize(
    ("class_name", "option", "background"),
    [
        ("a", None, WHITE),
        ("a", "blue", (0, 0, 255)),
        ("a", "90,91,92", (90, 91, 92)),
        ("a", "none", None),
        ("n02105855", None, None),
    ],
)
def test_a_store_records_its_background_and_keeps_it(prep, tmp_path, class_name, option, background):
    src = write_files([(f"val/{class_name}/1.JPEG", saved(drawing(BLACK)))], tmp_path / "src")
    prep(src, *(("--background", option) if option else ())).ok()
    prep(src, size=16).ok()
    assert Store(tmp_path / "data").manifest.reading.appearance == Appearance(background=background, white_level=None)
    for size in (32, 16):
        assert tuple(stored(tmp_path / "data", size=size)[0, -1, 0]) == (background or BLACK)
    prep(src, "--background", "green").refused("was packed with --background", "new folder")


def test_bad_options_are_refused(prep, shapes, tmp_path):
    for colour in ("whit", "300,0,0", "1,2", "#11223344"):
        prep(shapes, "--background", colour).refused("background cannot be")
    with pytest.raises(fastimagenet.UserError, match="white level cannot be 0"):
        fastimagenet.pack(shapes, tmp_path / "data", white_level=0)


@pytest.mark.parametrize("write", [write_files, write_tar])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_both_splits_and_later_sizes_share_one_scale(prep, tmp_path, write, bits):
    top = 2**bits - 1
    files = [("train/a/0.png", saved(np.full((32, 32), 77, np.uint8))), ("train/a/1.png", saved(ramp(top // 4)))]
    src = write([*files, ("val/a/2.tif", saved(ramp(top), "TIFF"))], tmp_path / f"src{'.tar' * (write is write_tar)}")
    assert f"{top} is white" in prep(src).ok().err
    assert (brightest(tmp_path / "data", "train"), brightest(tmp_path / "data")) == ([77, 63], [255])
    assert "once more" not in prep(src, size=16).ok().err
    assert brightest(tmp_path / "data", "train", 16) == [77, pytest.approx(62, abs=1)]
    prep(src, "--white-level", "300").refused(f"packed with --white-level {top}")


COLOURS = np.dstack([ramp(4095), ramp(2047).T, ramp(1000)])


@pytest.mark.parametrize(
    "content",
    [deep_png(COLOURS), *(deep_tiff(COLOURS, order, deflated) for order in "<>" for deflated in (False, True))],
    ids=range(5),
)
def test_16_bit_colour_is_scaled_from_all_its_bits(prep, tmp_path, content):
    prep(src := write_files([("val/a/1.png", content)], tmp_path / "src")).ok()
    assert (stored(tmp_path / "data")[0] == COLOURS >> 4).all()
    assert (seen(content, Appearance()) == COLOURS >> 8).all()
    with Image.open(src / "val/a/1.png") as image:
        (picture,) = find_pictures([image], None)
        for _ in range(2):
            assert (picture.pixels(MemoryBudget(), AS_SEEN).reshape(COLOURS.shape) == COLOURS >> 4).all()


def test_a_tiff_is_turned_once():
    assert (seen(deep_tiff(COLOURS, "<", False, orientation=6)) == np.rot90(COLOURS >> 4, -1)).all()
    assert (seen(saved(WIDE, "TIFF", tiffinfo={274: 6})) == np.rot90(WIDE, -1)).all()


def test_without_a_level_each_picture_has_its_own_depth():
    assert [seen(saved(ramp(top))).max() for top in (100, 1023, 3000, 65535)] == [100, 255, 187, 255]


def test_hot_pixels_do_not_darken_a_set(prep, tmp_path):
    hot = ramp(4095)
    hot[5, 5] = 65535
    src = write_files([("val/a/1.png", saved(hot)), ("val/a/2.png", saved(ramp(2047)))], tmp_path / "src")
    assert "above 4095 are clipped in val/a/1.png." in prep(src).ok().err
    assert stored(tmp_path / "data")[:, 0, -1, 0].tolist() == [255, 127]


def test_pictures_that_fit_no_one_scale_are_refused_until_a_level_is_given(prep, tmp_path):
    files = [(f"val/a/{n}.png", saved(ramp(top))) for n, top in enumerate((1023, 511, 65535))]
    prep(src := write_files(files, tmp_path / "src")).refused("val/a/2.png reaches 65535", "--white-level 1023")
    assert "clipped in val/a/2.png" in prep(src, "--white-level", "1023").ok().err
    assert brightest(tmp_path / "data") == [255, 127, 255]
    assert "nearly black: val/a/0.png, val/a/1.png" in prep(src, "--white-level", "65535", data="dark").ok().err


def test_a_split_from_another_source_gets_the_stores_scale(prep, tmp_path):
    prep(write_files([("train/a/1.png", saved(ramp(4095)))], tmp_path / "one")).ok()
    prep(write_files([("val/a/1.png", saved(ramp(16383)))], tmp_path / "bright")).refused("--white-level 16383")
    prep(write_files([("val/a/1.png", saved(ramp(1023)))], tmp_path / "dim")).ok()
    assert brightest(tmp_path / "data") == [63]


@pytest.mark.parametrize("added", [1023, 4095])
def test_a_stopped_prep_ends_as_an_unbroken_one(prep, tmp_path, added):
    files = [("val/a/0.png", saved(drawing(BLACK))), ("val/a/1.png", saved(ramp(1023))), ("val/a/2.png", b"")]
    prep(src := write_files(files, tmp_path / "src")).refused("val/a/2.png")
    (src / "val/a/2.png").write_bytes(saved(ramp(added)))
    assert ("Continuing after the 2" in prep(src).ok().err) == (added == 1023)
    prep(src, data="unbroken").ok()
    assert files_of(tmp_path / "data") == files_of(tmp_path / "unbroken")


def test_the_fingerprint_tells_choices_apart_only_where_they_shape_pixels(tmp_path):
    def fingerprints(name, content, *choices):
        src = write_files([("val/a/1.png", content)], tmp_path / name)
        stores = (fastimagenet.pack(src, f"{src}{n}", 16, workers=1, **each) for n, each in enumerate(choices))
        return {store.split("val").fingerprint for store in stores}

    backgrounds = {}, {"background": (0, 0, 255)}, {"background": "none"}
    assert len(fingerprints("drawing", saved(drawing(BLACK)), *backgrounds)) == 3
    assert len(fingerprints("deep", saved(ramp(4095)), {}, {"white_level": 4095}, {"white_level": 5000})) == 2
    plain = saved(drawing(RED).convert("RGB"))
    as_always = hashlib.sha256(f"apply\n0 {len(plain)} {zlib.crc32(plain)}\n".encode()).hexdigest()
    assert fingerprints("plain", plain, *backgrounds) == {as_always}


def test_a_store_that_records_no_appearance_gets_new_sizes_in_the_old_way(prep, tmp_path):
    src = write_files([("val/a/1.png", saved(drawing(BLACK))), ("val/a/2.png", saved(ramp(4095)))], tmp_path / "src")
    prep(src, "--background", "none", "--white-level", "65535", size=16).ok()
    manifest = json.loads((path := tmp_path / "data/store.json").read_text())
    del manifest["checksum"], manifest["reading"]["appearance"]
    path.write_text(json.dumps(manifest))
    prep(src).ok()
    assert (stored(tmp_path / "data")[0] == drawing(BLACK).convert("RGB")).all()
    assert (stored(tmp_path / "data")[1, ..., 0] == ramp(4095) >> 8).all()


def test_predict_says_once_that_pictures_are_brighter_than_the_weights_scale(tmp_path, caplog, monkeypatch):
    from fastimagenet.inference.inputs import log

    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    src = write_files([(f"{n}.png", saved(ramp(top))) for n, top in enumerate((2047, 9000, 9000))], tmp_path)
    pixels = [each.pixels(MemoryBudget(), Appearance(white_level=4095)).max() for each in find_pictures([src], None)]
    assert pixels == [127, 255, 255]
    (message,) = caplog.messages
    assert "1.png reaches 9000" in message


def heic(mode, pixels, **options):
    image = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    image.save(file := io.BytesIO(), quality=95, **options)
    return file.getvalue()


WIDE = np.dstack([np.mgrid[:64, :96][0] * 4, np.mgrid[:64, :96][1] * 2, np.full((64, 96), 90)]).astype(np.uint8)


def test_heic_is_turned_upright_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert difference(seen(heic("RGB", WIDE, exif=exif.tobytes())), np.rot90(WIDE, -1)).mean() < 2


def test_heic_of_10_bits_or_with_alpha():
    deep = WIDE.astype(np.uint16) * 257
    assert difference(seen(heic("RGB;16", deep)), WIDE).mean() < 2
    assert difference(seen(heic("L;16", deep[..., 0])), WIDE[..., [0, 0, 0]]).mean() < 2
    assert tuple(seen(heic("RGBA", np.array(drawing(BLACK).resize((64, 64)))))[40, 16]) == WHITE
    with pytest.raises(UnreadableImageError):
        seen(heic("RGB", WIDE)[:-40])


def test_heic_without_its_decoder_is_named_and_never_skipped(prep, tmp_path, monkeypatch):
    src = write_files([("val/a/1.png", saved(WIDE)), ("val/a/2.jpg", heic("RGB", WIDE))], tmp_path / "src")
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "pillow_heif", None)
        prep(src, "--skip-bad", "5").refused("val/a/2.jpg", "HEIC", "pip install 'fastimagenet[heic]'")
        with pytest.raises(UnreadableImageError, match=r"HEIC.*fastimagenet\[heic\]"):
            find_pictures([src], None)[1].pixels(MemoryBudget(), AS_SEEN)
    prep(src).ok()
    column = Store(tmp_path / "data").column("val", 32)
    assert difference(column[0], column[1]).mean() < 2
