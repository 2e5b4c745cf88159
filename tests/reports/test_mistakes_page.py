"""The page of mistakes, in a real browser."""

import base64
import io
import json
import os
import re

import numpy as np
import pytest
from coloured import BLUE, GREEN, RED, colour_weights, coloured_store
from PIL import Image
from test_report_page import browser, visit  # noqa: F401

from fastimagenet.data.store.reader import Store
from fastimagenet.inference.answers import Answers
from fastimagenet.reports import mistakes
from fastimagenet.reports.mistakes import write_mistakes_page

# ruff: noqa: F811

ODD = "<img src=x onerror=alert(1)><!--<script>{{7*7}}&amp;" + "long" * 20
ODD_FILE = os.fsdecode(b'dog/"><b>\x1b\xff.png')
PETS = {
    "cat/right.png": RED,
    "cat/unsure.png": (90, 140, 20),
    "cat/sure.png": (0, 255, 0),
    "cat/blue.png": BLUE,
    "dog/right.png": GREEN,
    ODD_FILE: (160, 100, 0),
}


@pytest.fixture
def pets_page(cli, tmp_path):
    store = coloured_store(tmp_path, PETS)
    labels = tmp_path / "<b>.json"
    labels.write_text(json.dumps({"sure.png": ["dog", "cat"], "blue.png": ["cat"]}))
    weights = colour_weights(tmp_path, ["cat", "dog", f"</script>{ODD}"])
    cli("evaluate", store, *weights, "--labels", labels, "--html", tmp_path / "page.html").ok()
    return tmp_path / "page.html"


def cells(page, table):
    return [row.locator("td").all_inner_texts() for row in page.locator(f"#{table} tbody tr").all()]


def files(page):
    return [name.rpartition("/")[2] for name in page.locator(".file").all_inner_texts()]


def decoded(picture):
    return Image.open(io.BytesIO(base64.b64decode(picture.rpartition(",")[2])))


def data_of(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text())[1])


def test_the_page_fits_and_names_stay_text(visit, pets_page):
    page = visit(pets_page)
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth)")
        assert len({figure.bounding_box()["x"] for figure in page.locator("figure").all()}) == (4 if width > 400 else 2)
    assert "top-1 by <b>.json, on 2 images\n50.00%" in page.inner_text("#figures")
    assert cells(page, "classes") == [["cat", "4", "25.0%", "100.0%"], ["dog", "2", "50.0%", "100.0%"]]
    assert cells(page, "pairs")[:2] == [["cat", "dog", "2", "50.0%"], ["cat", f"</script>{ODD}", "1", "25.0%"]]
    assert files(page) == ["sure.png", "blue.png", '"><b>\\x1b\\udcff.png', "unsure.png"]
    assert page.locator("b, img:not(figure > img)").count() == 0
    for image, name in zip(page.locator("img").all(), ["cat/sure.png", "cat/blue.png", ODD_FILE], strict=False):
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") == 24
        assert decoded(image.get_attribute("src")).getpixel((9, 9)) == pytest.approx(PETS[name], abs=8)


def test_sorting_and_filtering(visit, pets_page):
    page = visit(pets_page)
    page.locator("#classes").get_by_role("button", name="top-1").click()
    assert [row[0] for row in cells(page, "classes")] == ["dog", "cat"]
    assert page.locator("#classes [aria-sort=descending]").inner_text() == "top-1"
    page.get_by_role("searchbox").fill("SURE")
    assert (files(page), cells(page, "classes")) == (["sure.png", "unsure.png"], [])
    page.get_by_role("searchbox").fill("")
    page.locator("#pairs tbody button").first.click()
    assert (files(page), page.inner_text("#mistakes-count")) == (["sure.png", "unsure.png"], "2 of 4 mistakes.")
    page.get_by_label("Hide answers").check()
    assert files(page) == ["unsure.png"]
    page.click("#chosen")
    assert len(files(page)) == 3


def made_up(store, images, accuracy, name="val/ILSVRC2012_val_{:08}.JPEG"):
    """Answers for 1,000 classes, whose pictures are drawn at random from `store`."""
    rng, labels = np.random.default_rng(0), np.arange(images) % 1000
    first = np.where(rng.random(images) < accuracy, labels, (labels + rng.integers(1, 1000, images)) % 1000)
    indices, classes = rng.integers(0, Store(store).split("val").images, images), [f"class {n}" for n in range(1000)]
    answers = Answers(store, "full", classes, indices, labels, first[:, None], rng.random(images))
    vars(answers)["names"] = [name.format(number) for number in range(images)]
    return answers


@pytest.mark.parametrize("encoding", ["jpeg", "blocks", "raw"])
def test_a_picture_is_the_whole_image_in_any_encoding(stores, shapes, tmp_path, encoding):
    answers = made_up(stores[encoding], 1, 0)
    write_mistakes_page(answers, "", "", [], tmp_path / "page.html")
    original = Image.open(shapes / Store(answers.store).name_of("val", answers.indices[0]))
    picture = decoded(data_of(tmp_path / "page.html")["pictures"]["0"])
    assert np.abs(np.asarray(picture, float) - np.asarray(original)).mean() < 12


def test_long_names_cannot_make_the_page_large(store, tmp_path, monkeypatch):
    monkeypatch.setattr(mistakes, "PAGE_BYTES", 200_000)
    monkeypatch.setattr(mistakes, "LIST_BYTES", 80_000)
    answers = made_up(store, 2000, 0, "<é" * 20 + "{}")
    write_mistakes_page(answers, "", "", [], tmp_path / "page.html")
    data = data_of(tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 220_000
    assert data["mistakes"][0][0] == answers.names[answers.confidence.argmax()] and "0" in data["pictures"]
    assert f"of the 2,000 mistakes, and lists {len(data['mistakes'])}." in (tmp_path / "page.html").read_text()


@pytest.mark.lengthy
def test_50000_mistakes_in_1000_classes(visit, photograph_store, tmp_path):
    write_mistakes_page(made_up(photograph_store, 50_000, 0), "", "", [], tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 10_000_000
    page = visit(tmp_path / "page.html")
    assert (page.inner_text("#mistakes-count"), page.locator("figure img").count()) == ("50,000 mistakes.", 60)
    page.locator("#mistakes + .more").click()
    assert page.locator("figure img").count() == 120
    page.get_by_role("searchbox").fill("class 777")
    page.locator("#classes tbody button").click()
    assert page.inner_text("#mistakes-count") == "50 of 50,000 mistakes."
    page.get_by_label("Only those with a picture").check()
    assert page.locator("figure").count() == page.locator("figure img").count() > 0
