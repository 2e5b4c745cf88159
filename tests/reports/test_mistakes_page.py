"""The page of mistakes, in a real browser."""

import base64
import io
import json
import os
import re

import numpy as np
import pytest
from coloured import BLUE, GREEN, RED, colour_weights, coloured_store, our_colour_weights
from PIL import Image
from tagged import pack_with_tags
from test_report_page import browser, visit  # noqa: F401

from fastimagenet.data.store.reader import Store
from fastimagenet.inference.answers import Answers, MultiLabelAnswers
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


@pytest.fixture(params=[1280, pytest.param(360, marks=pytest.mark.lengthy)])
def width(request):
    return request.param


@pytest.fixture
def pets_page(cli, tmp_path):
    store = coloured_store(tmp_path, PETS)
    labels = tmp_path / "<b>.json"
    labels.write_text(json.dumps({"sure.png": ["dog", "cat"], "blue.png": ["cat"]}))
    weights = colour_weights(tmp_path, ["cat", "dog", f"</script>{ODD}"])
    cli("evaluate", store, *weights, "--labels", labels, "--html", tmp_path / "page.html").ok()
    return tmp_path / "page.html"


def cells(page, table):
    return page.locator(f"#{table} tbody tr").evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.innerText))")


def files(page):
    return [name.rpartition("/")[2] for name in page.locator(".file").all_inner_texts()]


def require_fit(page, width):
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth)")


def decoded(picture):
    return Image.open(io.BytesIO(base64.b64decode(picture.rpartition(",")[2])))


def data_of(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text())[1])


def test_the_page_fits_and_names_stay_text(visit, pets_page):
    page = visit(pets_page)
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        require_fit(page, width)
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
    page.click("#chosen")
    assert len(files(page)) == 4


def test_each_score_has_its_own_mistakes(visit, cli, tmp_path, width):
    labels = {"sure.png": ["dog", "cat"], "blue.png": ["cat"], "cat/right.png": ["dog"], "dog/right.png": ["dog"]}
    (tmp_path / "real.json").write_text(json.dumps(labels))
    given = (coloured_store(tmp_path, PETS), *colour_weights(tmp_path, ["cat", "dog", "fox"]))
    score = cli("evaluate", *given, "--labels", tmp_path / "real.json", "--html", tmp_path / "page.html", "--json")
    assert (score.json()["top1"], score.json()["multi_label"]["top1"]) == (100 / 3, 50)
    page = visit(tmp_path / "page.html", width)
    assert page.inner_text("#mistakes-count") == "5 mistakes."
    page.get_by_role("combobox").select_option(label="Wrong by the store's label")
    assert len(files(page)) == 4 and "right.png" not in files(page)
    page.get_by_role("combobox").select_option(label="Wrong by real.json")
    assert (sorted(files(page)), cells(page, "pairs")) == (["blue.png", "right.png"], [["cat", "fox", "1", "25.0%"]])
    page.get_by_role("combobox").select_option(label="Wrong only by real.json")
    assert (files(page), page.inner_text(".right")) == (["right.png"], "answer is not among\ndog")
    assert page.locator("figure img").count() == 1


def test_a_subset_is_named(visit, cli, tmp_path, width):
    store = coloured_store(tmp_path, PETS | {"fox/1.png": BLUE})
    cli("evaluate", store, *our_colour_weights(tmp_path, ["cat", "dog"], subset=True), "--html", tmp_path / "p").ok()
    page = visit((tmp_path / "p").rename(tmp_path / "page.html"), width)
    assert "a subset, so only 2 of the store's 3 classes are scored" in page.inner_text("#description")


def test_titles_and_names_are_whole_and_can_be_found(visit, store, tmp_path, width):
    long = "a tree that bears fruit late in the year"
    titles = ["Apple, Granny Smith", "Apple, Golden Delicious", long, "tench, Tinca tinca", "crane", "crane"]
    names = [
        "Screenshot at 10.15\u202fAM.png",
        "猫\u3000犬.png",
        "می\u200cروم.png",
        "Cafe\u0301.png",
        "a\u202egnp.exe",
    ]
    classes = ["a1", "a2", "tree", "n01440764", "n02012849", "n03126707"]
    labels = np.arange(5)
    answers = Answers(store, "full", classes, labels, labels, labels[:, None] + 1, np.ones(5))
    vars(answers).update(names=names, titles=dict(zip(classes, titles, strict=True)))
    write_mistakes_page(answers, "", "", [], tmp_path / "page.html")
    page = visit(tmp_path / "page.html", width)
    require_fit(page, width)
    shown = [*titles[:3], "tench", "crane n02012849", "crane n03126707"]
    assert [row[:2] for row in cells(page, "pairs")] == [shown[n : n + 2] for n in range(5)]
    assert page.locator(".label button").all_inner_texts() == shown[:5]
    assert [row[0] for row in cells(page, "classes")][:2] == ["Apple, Granny Smith a1", "Apple, Golden Delicious a2"]
    assert files(page) == [*names[:4], "a\\u202egnp.exe"]
    for typed, found in (("golden delicious", "Apple, Golden Delicious a2"), ("tinca", f"{titles[3]} n01440764")):
        page.get_by_role("searchbox").fill(typed)
        assert [row[0] for row in cells(page, "classes")] == [found]
    for typed, row in (("10.15 am", 0), (names[0], 0), ("猫 犬", 1), ("می روم", 2), ("میروم", 2), ("café", 3)):
        page.get_by_role("searchbox").fill(typed)
        assert files(page) == [names[row]]


@pytest.mark.lengthy
def test_a_choice_leaves_the_list_in_place_and_back_undoes_it(visit, store, tmp_path, width, monkeypatch):
    monkeypatch.setattr(mistakes, "MAX_PICTURES", 70)
    write_mistakes_page(made_up(store, 1000, 0), "", "", [], tmp_path / "page.html")
    page = visit(tmp_path / "page.html", width)

    def place():
        tops = "[scrollY, ...[...document.querySelectorAll('.scroll')].map(box => box.scrollTop)]"
        return page.evaluate(tops), page.locator("figure").count(), page.locator("#classes tbody tr").count()

    def back_to(expected):
        page.go_back()
        page.wait_for_function(f"byId('chosen').hidden && scrollY === {expected[0][0]}", timeout=20_000)
        assert place() == expected

    page.locator("#classes + .more").click()
    for table, number in (("classes", 300), ("pairs", 150)):
        row = page.locator(f"#{table} tbody tr").nth(number)
        row.evaluate("row => row.scrollIntoView({block: 'center'})")
        before = place()
        row.locator("button").first.click()
        assert (place()[0][1], place()[1:]) == (before[0][1], (1, 400))
        assert row.get_attribute("aria-current") == "true"
        assert 0 < page.locator("figure").bounding_box()["y"] < 500
        back_to(before)
    page.locator("#mistakes + .more").click()
    button = page.locator("figure .label button").nth(100)
    button.evaluate("button => button.scrollIntoView({block: 'center'})")
    before, name = place(), button.inner_text()
    button.click()
    back_to(before)
    page.go_forward()
    assert page.locator("#chosen:visible").inner_text() == name


def require_pairs_to_agree(page):
    """Each count in the table of pairs is the length of the gallery that a click on it gives."""
    pairs = page.evaluate(
        """[...byId('pairs').tBodies[0].rows].slice(0, 12).map(row => {
            row.click();
            return [row.isConnected, Number(row.cells[2].textContent), document.querySelectorAll('figure').length];
        })"""
    )
    assert pairs and all(stays and counted == shown > 0 for stays, counted, shown in pairs)
    page.click("#chosen")


def test_the_pairs_count_what_the_gallery_shows(visit, store, tmp_path, width):
    write_mistakes_page(made_up(store, 60, 0.2, classes=4), "", "", [], tmp_path / "page.html")
    page = visit(tmp_path / "page.html", width)
    for typed, pick in (("", False), ("", True), ("class 2", False), ("class 2", True), ("0000001", False)):
        page.get_by_role("searchbox").fill(typed)
        if pick:
            page.locator("#classes tbody button").first.click()
        assert sum(int(row[2]) for row in cells(page, "pairs")) == len(files(page))
        require_pairs_to_agree(page)


def test_missed_and_extra_labels(visit, cli, tmp_path, width):
    yellow, black = (230, 200, 0), (0, 0, 0)
    pictures = {
        "val/right.png": (yellow, ["cat", "dog"]),
        "val/none.png": (black, []),
        "val/missed.png": ((230, 100, 0), ["cat", "dog"]),
        "val/extra.png": ((150, 0, 0), []),
        "val/both.png": (BLUE, ["cat"]),
        "train/all.png": (black, ["cat", "dog", ODD]),
    }
    for name, (colour, _) in pictures.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (24, 16), colour).save(tmp_path / name)
    store = pack_with_tags(tmp_path, {name: tags for name, (_, tags) in pictures.items()}, tmp_path / "store", ["full"])
    weights = our_colour_weights(tmp_path, ["cat", "dog", ODD], multi_label=True)
    cli("evaluate", store.root, *weights, "--html", tmp_path / "page.html").ok()
    page = visit(tmp_path / "page.html", width)
    require_fit(page, width)
    assert "F1\n60.00%" in page.inner_text("#figures")
    assert cells(page, "classes") == [
        ["cat", "3", "91.7%", "1", "1"],
        ["dog", "2", "100.0%", "1", "0"],
        [ODD, "0", "\u2013", "0", "1"],
    ]
    assert cells(page, "pairs") == [["cat", ODD, "1", "33.3%"]]
    assert files(page) == ["both.png", "missed.png", "extra.png"]
    captions = [each.inner_text().split() for each in page.locator("figcaption").all()]
    assert (captions[1][:2], captions[1][3:5], captions[2][:2]) == (
        ["missed", "dog"],
        ["found", "cat"],
        ["extra", "cat"],
    )
    shown = [float(word.rstrip("%")) for word in (captions[1][2], captions[1][5], captions[2][2])]
    assert shown == pytest.approx(100 / (1 + np.exp(2 - 4 * np.array([100, 230, 150]) / 255)), abs=1)
    page.locator("#classes tbody button").first.click()
    assert files(page) == ["both.png", "extra.png"]
    page.get_by_role("combobox").select_option(label="Extra labels")
    assert (files(page), cells(page, "pairs")) == (["extra.png"], [])
    assert page.locator("img:not(figure > img)").count() == 0


@pytest.mark.lengthy
def test_many_labels_and_outputs_that_are_not_finite(visit, store, tmp_path):
    rng = np.random.default_rng(0)
    labels, logits = rng.random((30, 20)) < 0.2, rng.normal(0.5, size=(30, 20)).astype("f4")
    logits[0] = np.nan
    classes = [f"class {n}" for n in range(20)]
    answers = MultiLabelAnswers(store, "full", classes, np.arange(30), labels, logits > 0, logits, {})
    write_mistakes_page(answers, "", "", [], tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    assert "NaN or infinite outputs" in page.locator("figure").last.inner_text()
    unshown = answers.extra[answers.mistakes()[0]].sum() - 6
    assert unshown > 0 and f"and {unshown} more" in page.locator("figure").first.inner_text()
    for kind in ("", "missed", "extra"):
        page.get_by_role("combobox").select_option(kind)
        name, _, _, missed, extra = page.locator("#classes tbody tr").first.locator("td").all_inner_texts()
        page.locator("#classes tbody button").first.click()
        assert len(files(page)) == int(missed) * (kind != "extra") + int(extra) * (kind != "missed")
        assert page.locator("figure").get_by_role("button", name=name, exact=True).count() == len(files(page))
        require_pairs_to_agree(page)


def made_up(store, images, accuracy, name="val/ILSVRC2012_val_{:08}.JPEG", classes=1000):
    """Answers whose pictures are drawn at random from `store`."""
    rng, labels = np.random.default_rng(0), np.arange(images) % classes
    first = np.where(rng.random(images) < accuracy, labels, (labels + rng.integers(1, classes, images)) % classes)
    indices, names = rng.integers(0, Store(store).split("val").images, images), [f"class {n}" for n in range(classes)]
    answers = Answers(store, "full", names, indices, labels, first[:, None], rng.random(images))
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
    named = sum(bool(mistake[0]) for mistake in data["mistakes"])
    assert named < len(data["mistakes"]) == 2000
    assert f"and the file names of {named}." in (tmp_path / "page.html").read_text()
    monkeypatch.setattr(mistakes, "LIST_BYTES", 8000)
    write_mistakes_page(answers, "", "", [], tmp_path / "page.html")
    listed = len(data_of(tmp_path / "page.html")["mistakes"])
    assert f"count only {listed} of the mistakes" in (tmp_path / "page.html").read_text()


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
    assert (
        page.inner_text("#mistakes h3") == f"{50 - page.locator('figure img').count()} without a picture on this page"
    )


@pytest.mark.lengthy
def test_at_imagenets_size_the_worst_classes_have_all_their_pictures(visit, photograph_store, tmp_path):
    answers = made_up(photograph_store, 50_000, 0.76)
    write_mistakes_page(answers, "", "", [], tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 10_000_000
    page = visit(tmp_path / "page.html")
    worst = answers.by_class()
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        for rank in (0, 1, 9):
            page.locator("#classes tbody button").nth(rank).click()
            assert page.locator("figure img").count() == round(50 - worst[rank].top1 / 2) > 15
        page.locator("#classes tbody button").nth(150).click()
        assert page.locator("figure").first.locator("img").count() == 1
