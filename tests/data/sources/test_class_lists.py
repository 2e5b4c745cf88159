"""Class lists as they are published."""

import json

import pytest

import fastimagenet
from fastimagenet import UserError
from fastimagenet.data.store.format import MANIFEST_NAME, write_document
from fastimagenet.utils.class_lists import MAX_CLASSES, ClassList

NAMES = ["tench", "great white shark", "great grey owl"]
LISTS = [
    "tench\ngreat white shark\ngreat grey owl\n",
    'tench\n"great white shark" a fish\n"great grey owl"',
    "tench\ta fish\ngreat white shark\ngreat grey owl\ta bird",
    "great grey owl 2\ntench 0\ngreat white shark 1",
    "id,name\n0,tench\n1,great white shark\n2,great grey owl",
    "id;name;note\n0.0;tench;x\n1.0;great white shark;y\n2.0;great grey owl;z",
    "class_id class_name\n0 tench\n1 great white shark\n2 great grey owl",
    "tench,,\n,,\ngreat white shark,,\ngreat grey owl,,",
    "2 great grey owl\n0 tench\n1 great white shark",
    "0: tench\n1: great white shark\n2: great grey owl",
    "{0: 'tench',\n 1: \"great white shark\",\n 2: 'great grey owl'}",
    json.dumps(NAMES),
    json.dumps({"2": NAMES[2], "0": NAMES[0], "1": NAMES[1]}, indent=1),
    json.dumps({NAMES[n]: n for n in (1, 2, 0)}),
    json.dumps({"model_type": "vit", "id2label": dict(enumerate(NAMES))}),
]


def chosen(text, found, numbered=False):
    return ClassList(text, "classes.txt").choose(found, numbered)


@pytest.mark.parametrize("text", LISTS)
@pytest.mark.parametrize(("found", "numbered"), [(NAMES, False), (["0", "2"], True)])
def test_every_form_gives_the_same_order(text, found, numbered):
    assert list(chosen(text, found, numbered)) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        "n01 tench, a fish\nn02 owl",
        "index,wnid,words\n1,n02,owl\n0,n01,tench, a fish",
        'n01,"tench, a fish"\nn02,owl',
        json.dumps({"0": ["n01", "tench, a fish"], "1": ["n02", "owl"]}),
        json.dumps({"n01": "tench, a fish", "n02": "owl"}),
    ],
)
@pytest.mark.parametrize(("found", "numbered"), [(["n02"], False), (["1"], True)])
def test_identifiers_have_titles(text, found, numbered):
    assert chosen(text, found, numbered) == {"n01": "tench, a fish", "n02": "owl"}


@pytest.mark.parametrize("value", [{"0": ["n02", "tench"], "1": ["n01", "owl"]}, {"n02": "tench", "n01": "owl"}])
def test_folders_may_be_named_by_the_words_of_a_json_list(value):
    assert list(chosen(json.dumps(value), ["owl", "tench"]).items()) == [("tench", "n02"), ("owl", "n01")]


def test_a_stores_first_class_is_never_taken_for_a_header(packer):
    labels = packer.labels("l.txt", "number/a.jpg 0\nword/b.jpg 1")
    src = packer.source(["number/a.jpg", "word/b.jpg"])
    packer(src, *labels, *packer.classes("digit\nword")).ok()
    manifest = packer.store.manifest.model_copy(update={"classes": ["number", "word"]})
    write_document(packer.data / MANIFEST_NAME, manifest)
    packer(src, *labels, *packer.classes("number\nword"), "--sizes", "16", again=True).ok()
    assert (packer.store.classes, packer.store.sizes) == (["number", "word"], [8, 16])


def test_the_sources_classes_choose_the_reading():
    assert list(chosen("sea snake\nalp top", ["sea", "alp"])) == ["sea", "alp"]
    assert list(chosen("sea snake\nalp top", ["sea snake"])) == ["sea snake", "alp top"]
    assert list(chosen("1 001.albatross\n2 002.auklet", ["002.auklet"])) == ["001.albatross", "002.auklet"]
    assert list(chosen("1 euro\n2 euro\nother", ["2 euro"])) == ["1 euro", "2 euro", "other"]
    assert list(chosen('"1 euro"\n"2 euro"', ["0", "1"], True)) == ["1 euro", "2 euro"]
    assert list(chosen("stage 1\nstage 2", ["0", "1"], True)) == ["stage 1", "stage 2"]
    assert list(chosen("/a/airfield 0\n/b/bakery/shop 1", ["a/airfield"])) == ["a/airfield", "b/bakery/shop"]


@pytest.mark.parametrize("text", ["1 rose\n2 lily", "lily 2\nrose 1", '{"2": "lily", "1": "rose"}'])
def test_a_list_that_counts_from_1_fits_labels_that_do(packer, text):
    packer(packer.source(["a.jpg", "b.jpg"]), *packer.labels("l.txt", "a.jpg 2\nb.jpg 1"), *packer.classes(text)).ok()
    assert packer.packed("train") == {"a.jpg": 1, "b.jpg": 0}
    assert packer.store.manifest.titles == {"1": "rose", "2": "lily"}


@pytest.mark.parametrize(
    ("lines", "labels"),
    [
        (["studio", "1 bedroom", "2 bedrooms", "3 bedrooms"], "012"),
        (["studio", "1 bedroom", "2 bedrooms", "3 bedrooms"], "123"),
        (["unrated", "1 star", "2 stars", "3 stars"], "0123"),
        (["stage 1", "stage 2", "stage 3", "normal"], "0123"),
        (["Xbox 1", "PlayStation 3", "Wii 2"], "012"),
        (["2 euro", "1 dollar", "3 pence"], "012"),
    ],
)
def test_names_that_may_be_numbered_need_quotes_unless_the_source_has_them(lines, labels):
    with pytest.raises(UserError, match="double quotes"):
        chosen("\n".join(lines), list(labels), True)
    assert list(chosen("\n".join(f'"{line}"' for line in lines), list(labels), True)) == lines
    assert list(chosen("\n".join(lines), lines)) == lines


@pytest.mark.parametrize("lines", [["a", ",", "b", ";", "c"], ["# sign", "at sign", "/", "minus"]])
def test_no_line_is_lost(lines):
    assert list(chosen("\n".join(lines), list("012"), True)) == lines
    assert list(chosen("\n".join(lines), lines)) == lines


def test_a_header_never_makes_up_for_a_missing_class(packer):
    src, labels = packer.source(["a.jpg", "b.jpg"]), packer.labels("l.txt", "a.jpg 0\nb.jpg 2")
    packer(src, *labels, *packer.classes("idx,words\n0,cat\n1,dog")).refused("label 2", "only 2 classes")


@pytest.mark.parametrize(
    ("text", "labels", "phrase"),
    [
        ("My pets\n0 cat\n1 dog", "01", "but not 'My pets'"),
        ("My pets\nid,name\n0,cat\n1,dog", "012", "but not 'My pets'"),
        ("stage 1\nstage 2\nnormal", "12", "but not 'normal'"),
        ("name,number\ncat,3\ndog,1\nfox,2", "012", "from 1, unlike the source"),
    ],
)
def test_numbers_that_may_or_may_not_be_labels_are_refused(text, labels, phrase):
    with pytest.raises(UserError, match=phrase):
        chosen(text, list(labels), True)


def test_the_reading_for_numbers_is_said(packer):
    src, labels = packer.source(["a.jpg", "b.jpg"]), packer.labels("l.txt", "a.jpg 1\nb.jpg 2")
    err = packer(src, *labels, *packer.classes("1 cat\n2 dog\n3 fox")).ok().err
    assert "label 1 is 'cat' and label 2 is 'dog'" in err
    assert "one line more" not in err
    assert "'# pets' is a class" in packer(src, *labels, *packer.classes("# pets\ncat\ndog")).ok().err


def test_repeated_words_stay_two_classes(packer):
    options = [*packer.labels("l.txt", "a.jpg 0\nb.jpg 1\nc.jpg 2"), *packer.classes("crane\nsea snake\ncrane")]
    src = packer.source(["a.jpg", "b.jpg", "c.jpg"])
    packer(src, *options).ok()
    packer(src, *options, "--sizes", "16", again=True).ok()
    assert packer.store.classes == ["crane", "sea snake", "crane (2)"]


def test_a_store_keeps_the_reading_that_it_was_made_with(packer, tmp_path):
    src, labels = packer.source(["a.jpg", "b.jpg"]), packer.text("l.txt", "a.jpg 0\nb.jpg 1")
    fastimagenet.pack(src, tmp_path / "data", 8, labels=labels, classes=["cat", "dog"], workers=1)
    listed = packer.text("classes.txt", "cat a small one\ndog a big one")
    assert fastimagenet.pack(src, tmp_path / "data", 16, labels=labels, classes=listed).classes == ["cat", "dog"]
    with pytest.raises(UserError, match="more than once"):
        fastimagenet.pack(src, tmp_path / "other", 8, labels=labels, classes=["cat", "cat"])


def test_a_line_above_the_classes_is_noticed(packer):
    src, labels = packer.source(["a.jpg", "b.jpg"]), packer.labels("l.txt", "a.jpg 0\nb.jpg 1")
    assert "If 'My pets' is not label 0" in packer(src, *labels, *packer.classes("My pets\ncat\ndog")).ok().err
    packer(src, *labels, *packer.classes("Class name\ncat\ndog")).refused("header")


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("n01 a\nn01 a", "more than once"),
        ('["cat", "dog"', "not valid JSON"),
        ('[{"name": "cat"}]', "JSON dict"),
        ('["cat", "do\\ng"]', "not a class"),
        ('{"cat": 0, "dog": 0}', "one by one"),
        ('{"0": "cat", "2": "dog"}', "one by one"),
        ('{"0": "cat", "1": "dog", "remarks": "mine"}', "one by one"),
        ('{"0": "cat", "1": ""}', "not a class"),
        ("0,cat\n1,dog\n2,emu\nchecked", "but not 'checked'"),
        ('["cat", "do\\u2028g"]', "not a class"),
        ("[]", "no classes"),
        pytest.param("a\n" * (MAX_CLASSES + 1), "too many", id="long"),
    ],
)
def test_unclear_lists_are_refused(text, phrase):
    with pytest.raises(UserError, match=phrase):
        chosen(text, ["n01"])
