import io
import os
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import run

from fastimagenet.data.pixels import jit, jpeg


def encode(height, width, mode="RGB", **options):
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).convert(mode).save(file, "JPEG", **options)
    return np.frombuffer(file.getvalue(), np.uint8)


def span(data, length):
    start = data.draw(st.integers(0, length - 1))
    return start, data.draw(st.integers(start + 1, length))


@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": "4:4:4"},
        {"subsampling": "4:2:2"},
        {"subsampling": "4:2:0"},
        {"progressive": True},
        {"mode": "L"},
        {"restart_marker_blocks": 3},
    ],
    ids=str,
)
@given(height=st.integers(1, 90), width=st.integers(1, 90), data=st.data())
def test_a_region_equals_that_part_of_pillows_picture(options, height, width, data):
    content, (top, bottom), (left, right) = encode(height, width, **options), span(data, height), span(data, width)
    pixels, start = jpeg.decode_region(content, height, width, top, bottom, left, right)
    assert 0 <= start <= left
    expected = np.asarray(Image.open(io.BytesIO(content.tobytes())).convert("RGB"))[top:bottom, left:right]
    assert np.array_equal(pixels[:, 3 * (left - start) : 3 * (right - start)].reshape(expected.shape), expected)


def test_what_cannot_be_decoded_is_reported_in_silence(capfd):
    whole = encode(40, 50)
    for content in (whole[:0], whole[:100], whole[:900], whole[2:], encode(41, 50), encode(40, 50, "CMYK")):
        assert jpeg.decode_region(content, 40, 50, 0, 40, 0, 50)[1] == -1
    assert capfd.readouterr().err == ""


def test_slack_after_an_image_changes_nothing_and_hides_no_truncation():
    whole = encode(40, 50)
    following = np.resize(encode(90, 90), jpeg.SLACK_BYTES)
    alone, with_slack, cut = (
        jpeg.decode_region(content, 40, 50, 0, 40, 0, 50)
        for content in (whole, np.concatenate([whole, following]), np.concatenate([whole[:900], following]))
    )
    assert np.array_equal(alone[0], with_slack[0])
    assert (with_slack[1], cut[1]) == (0, -1)


def test_damaged_bytes_never_crash_the_decoder():
    whole, chance, starts = encode(40, 50), np.random.default_rng(0), set()
    for _ in range(3000):
        content = whole.copy()
        content[chance.integers(0, 700, 3)] = chance.integers(0, 256, 3)
        content.flags.writeable = False
        starts.add(jpeg.decode_region(content, 40, 50, 17, 33, 20, 45)[1])
    assert starts <= {-1, 0, 16}
    assert {-1, 16} <= starts


def test_struct_layouts_match_libjpegs_headers(tmp_path):
    fields = [("jpeg_decompress_struct", jpeg.DECOMPRESS_FIELDS), ("jpeg_error_mgr", jpeg.ERROR_FIELDS)]
    figures = {f"offsetof(struct {struct}, {name})": at for struct, each in fields for name, at in each.items()}
    figures["JCS_EXT_RGB"] = jpeg.JCS_EXT_RGB
    head = "#include <stddef.h>\n#include <stdio.h>\n#include <jpeglib.h>\n"
    if not shutil.which("cc") or run("cc", "-E", "-", input=head).code:
        pytest.skip("needs a C compiler and libjpeg-turbo's headers")
    prints = ["JPEG_LIB_VERSION", "sizeof(struct jpeg_decompress_struct)", *figures]
    body = "".join(f'printf("%d ", (int) {each});' for each in prints)
    run("cc", "-x", "c", "-o", tmp_path / "layout", "-", input=f"{head}int main() {{ {body} }}").ok()
    version, size, *found = map(int, run(tmp_path / "layout").ok().out.split())
    assert size == jpeg.DECOMPRESS_BYTES[version]
    assert found == list(figures.values())


def test_kernels_load_where_no_cache_can_be_written():
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    outcome = run(sys.executable, "-c", "import fastimagenet.data.pixels.jpeg", env=os.environ | nowhere)
    assert "Set NUMBA_CACHE_DIR" in outcome.ok().err


def test_kernels_are_cached_for_one_version_of_libjpeg(monkeypatch):
    def cache_name(api):
        monkeypatch.setattr(jit, "LIBJPEG_API", api)
        return jit.kernel(lambda: 0)._cache._cache_file._index_name

    assert cache_name(62) == cache_name(62) != cache_name(80)


def test_a_decoder_that_does_not_fit_its_library_blames_the_installation(tmp_path):
    """Kernels that are built for the other version of libjpeg."""
    script = (
        "from PIL import _imaging\n"
        "_imaging.jpeglib_version = '8.0' if _imaging.jpeglib_version == '6.2' else '6.2'\n"
        "import fastimagenet.data.pixels.jpeg"
    )
    outcome = run(sys.executable, "-c", script, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    assert "UserError: fastimagenet's JPEG decoder does not work with this Pillow's libjpeg" in outcome.err
