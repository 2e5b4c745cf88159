"""The page of duplicates, in a real browser."""

import shutil

import pytest
from pictures_with_copies import save, scene
from tagged import pack_with_tags
from test_report_page import browser, visit  # noqa: F401

import fastimagenet as fi
from fastimagenet.data.store.duplicates import Copy, Group
from fastimagenet.reports import duplicates

# ruff: noqa: F811

ODD = "<img src=x onerror=alert(1)><!--<script>{{7*7}}&amp;" + "long" * 20


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    root = tmp_path_factory.mktemp("copies")
    for name, shown, scale in (
        ("train/cat/1.jpg", 1, 1),
        ("val/cat/Shot\u202f1.png", 1, 0.6),
        ("train/cat/2.jpg", 2, 1),
        (f"train/{ODD}/{ODD}.jpg", 2, 0.7),
        ("train/cat/3.jpg", 3, 1),
        (f"val/{ODD}/4.jpg", 4, 1),
    ):
        save(scene(shown), root / "set" / name, scale)
    for number in range(8):
        shutil.copy(root / "set/train/cat/3.jpg", root / f"set/train/cat/3-{number}.jpg")
    return fi.pack(root / "set", root / "data", 96, workers=1)


def headings(page):
    return [" ".join(text.split()) for text in page.locator(".group h2").all_inner_texts()]


def test_the_page_fits_shows_the_groups_and_filters_them(cli, visit, copies, tmp_path):
    for _ in range(2):  # it replaces its own page
        cli("prep", "duplicates", copies.root, "--html", tmp_path / "page.html").ok()
    page = visit(tmp_path / "page.html")
    everything = [
        "Group 1: 2 near copies in both splits",
        "Group 2: 2 near copies different classes",
        "Group 3: 9 exact copies",
    ]
    assert headings(page) == everything
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        one, other = (each.bounding_box() for each in page.locator(".group").first.locator("img").all())
        assert one["y"] == other["y"] and one["width"] > 120
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 10
    assert "validation images with a copy in training\n1 of 2" in page.inner_text("#figures")
    assert ODD in page.locator(".label").all_inner_texts()
    page.locator(".group").last.get_by_text("Show more copies").click()
    assert page.locator(".group").last.locator("img").count() == 9
    for kind, shown in (("splits", [0]), ("classes", [1]), ("exact", [2]), ("near", [0, 1]), ("", [0, 1, 2])):
        page.select_option("#kind", kind)
        assert headings(page) == [everything[number] for number in shown]
    page.fill("#filter", "shot 1")
    assert (headings(page), page.inner_text("#count")) == (everything[:1], "1 of 3 groups.")


def test_thousands_of_groups_stay_within_the_limit_and_can_be_searched(visit, copies, tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "LIST_BYTES", 500_000)
    monkeypatch.setattr(duplicates, "PAGE_BYTES", 700_000)
    groups = [
        Group([Copy("train", 0, f"picture-{number}.{end}", (0,), hash((number, end))) for end in ("jpg", "png")])
        for number in range(5000)
    ]
    duplicates.write_duplicates_page(copies, groups, tmp_path / "page.html")
    assert 650_000 < (tmp_path / "page.html").stat().st_size < 720_000
    page = visit(tmp_path / "page.html")
    assert "of the 5,000 groups" in page.inner_text("main")
    assert "no room for the last pictures" in page.inner_text("main")
    page.click("#more")
    assert page.locator(".group").count() == 60
    page.fill("#filter", "picture-3000.png")
    assert headings(page) == ["Group 3,001: 2 near copies"]


def test_a_page_without_groups_says_so(visit, copies, tmp_path):
    duplicates.write_duplicates_page(copies, [], tmp_path / "page.html")
    assert visit(tmp_path / "page.html").inner_text("#count") == "No copies were found."


def test_a_multi_label_store_shows_all_of_a_files_classes(cli, visit, tmp_path):
    save(scene(1), tmp_path / "train/1.jpg")
    save(scene(1), tmp_path / "train/2.png")
    store = pack_with_tags(tmp_path, {"train/1.jpg": ["cat", "sofa"], "train/2.png": []}, tmp_path / "data", [64])
    cli("prep", "duplicates", store.root, "--html", tmp_path / "page.html").ok()
    assert visit(tmp_path / "page.html").locator(".label").all_inner_texts() == ["no class", "cat; sofa"]
