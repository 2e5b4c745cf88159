"""Several labels for a picture, in each form that people keep them in."""

import csv
import io
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from noise_pictures import noise

from benchmarks.forms import write_files, write_tar, write_zip
from fastimagenet import UserError
from fastimagenet.data.sources.classes import read_class_list
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.sources.tags import TagOptions, refuse_tags

TAGS = {"a": ("cat", "sofa"), "b": (), "c": ("dog",), "d": ("cat", "dog")}
NUMBERS = {"a": ("0", "2"), "b": (), "c": ("1",), "d": ("0", "1")}
CLASSES = ["cat", "dog", "sofa"]
NAMED = [
    "filename,labels\na.jpg,cat|sofa\nb.jpg,\nc.jpg,dog\nd.jpg,dog | cat|\n",
    'filename,labels\na.jpg,"cat, sofa"\nb.jpg,\nc.jpg,dog\nd.jpg,"dog, cat"\n',
    "id,labels\na,cat;sofa\nb,\nc,dog;\nd,dog;cat\n",
    '\ufeffsep=;\r\nFile;Tags;;\r\na.jpg;"cat;sofa";;\r\n;;;\r\nb.jpg;;;\r\nc.jpg;dog;;\r\nd.jpg;"cat;dog";;\r\n',
    "image_name,tags\na,cat sofa\nb,\nc,dog\nd,cat dog\n",
    "filename\tlabels\na.jpg\tcat,sofa\nb.jpg\t\nc.jpg\tdog\nd.jpg\tcat,dog\n",
    "a.jpg cat|sofa\nd.jpg cat|dog\nc.jpg dog|dog\nb.jpg\n",
    "filename,labels\na.jpg,cat,sofa\nb.jpg,,\nc.jpg,dog,\nd.jpg,cat,dog\n",
    "a.jpg,cat,sofa\nb.jpg\nc.jpg,dog\nd.jpg,cat,dog\n",
    """,path,labels\n0,a.jpg,"['cat', 'sofa']"\n1,b.jpg,[]\n2,c.jpg,['dog']\n3,d.jpg,"['dog', 'cat']"\n""",
    """path,labels\na.jpg,['cat' 'sofa']\nb.jpg,set()\nc.jpg,"('dog',)"\nd.jpg,"[cat, dog]"\n""",
    "filename, sofa, cat, dog\na.jpg, 1, 1, 0\nb.jpg, 0, 0, 0\nc.jpg, 0, 0, 1\nd.jpg, 0, 1, 1\n",
    "id;photo;cat;dog;sofa\n7;b.jpg;;;\n8;a.jpg;TRUE;FALSE;1.0\n9;c.jpg;0.0;x;\n10;d.jpg;yes;1E+00;no\n",
    "image_id,cat,dog,sofa\na.jpg,1,-1,1\nb.jpg,-1,-1,-1\nc.jpg,-1,1,-1\nd.jpg,1,1,-1\n",
    "4\ncat dog sofa \na.jpg  1 -1  1\nb.jpg -1 -1 -1\nc.jpg -1  1 -1\nd.jpg  1  1 -1\n",
    "filename,label\na.jpg,cat\nd.jpg,cat\nb.jpg,\nc.jpg,dog\na.jpg,sofa\nd.jpg,dog\nd.jpg,dog\n",
    "ImageID,Label,Confidence\na,cat,1\na,sofa,1\na,dog,0\nb,cat,0\nc,dog,1\nd,cat,1\nd,dog,1\n",
    "".join(json.dumps({"file_name": f"{name}.jpg", "labels": tags or None}) + "\n" for name, tags in TAGS.items()),
    json.dumps([{"image": f"{name}.jpg", "tags": tags, "size": [4, 3]} for name, tags in TAGS.items()], indent=1),
    json.dumps({f"{name}.jpg": tags for name, tags in TAGS.items()}, indent=1),
    json.dumps({f"{name}.jpg": {"labels": tags} for name, tags in TAGS.items()}),
    json.dumps({f"{name}.jpg": {each: each in tags for each in CLASSES} for name, tags in TAGS.items()}),
    """file,labels\na.jpg,"[np.str_('cat'), np.str_('sofa')]"\nb.jpg,[]\nc.jpg,[np.str_('dog')]\nd.jpg,"[cat,dog]"\n""",
]
NUMBERED = [
    "Id,Target\na,2 0\nb,\nc,1.0\nd,0 1\n",
    "a.jpg 0 2\nb.jpg\nc.jpg 1\nd.jpg 0 1\n",
    "a.jpg 1 0 1\nb.jpg 0 0 0\nc.jpg 0 1 0\nd.jpg 1 1 0\n",
    "file,labels\na.jpg,[1. 0. 1.]\nb.jpg,[0. 0. 0.]\nc.jpg,[0. 1. 0.]\nd.jpg,[1. 1. 0.]\n",
    'file,labels\na.jpg,"(0, 2)"\nb.jpg,()\nc.jpg,"(1,)"\nd.jpg,"(0, 1)"\n',
    'file,labels\na.jpg,"[np.int64(0), np.int64(2)]"\nb.jpg,[]\nc.jpg,[np.int64(1)]\nd.jpg,"[0, 1]"\n',
    '{"a.jpg": [0, 2], "b.jpg": [], "c.jpg": 1, "d.jpg": [1, 0]}',
    '{"a.jpg": [true, false, true], "b.jpg": null, "c.jpg": [0.0, 1.0, 0.0], "d.jpg": [1, 1, 0]}',
]


def found_in(src, labels=None, multi_label=True, separator=None, column=None):
    source = open_source(src, labels, label_column=column, tags=TagOptions(multi_label, separator))
    source.survey()
    return {image.name.rpartition("/")[2].partition(".")[0]: image.class_name for image in source.images()}


@pytest.fixture
def read(tmp_path):
    """Reads a list for the images a.jpg, b.jpg and so on."""

    def read(text, images="abcd", **options):
        (tmp_path / "labels.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        src = write_files([(f"{name}.jpg", b"") for name in images], tmp_path / images)
        return found_in(src, tmp_path / "labels.csv", **options)

    return read


def listed(*cells):
    rows = zip("abcdefgh", cells, strict=False)
    return "file,label\n" + "".join(f'{name}.jpg,"{cell}"\n' for name, cell in rows), "abcdefgh"[: len(cells)]


@pytest.mark.parametrize("text", NAMED + NUMBERED)
def test_each_form_is_read_with_the_option_and_names_it_without(read, text):
    assert read(text) == (TAGS if text in NAMED else NUMBERS)
    with pytest.raises(UserError, match="--multi-label"):
        read(text, multi_label=False)


@pytest.mark.parametrize(
    "cells",
    [
        ["cat|sofa", "dog"],
        ["cat;sofa", "dog"],
        ["cat, sofa", "dog, sofa", "cat"],
        ["['cat', 'sofa']", "['dog']"],
        ["cat,sofa", "cat", "dog"],
        ["cat,sofa", "dog"],
        ["hot dog,fries", "pizza"],
        ["cat+sofa", "cat", "sofa"],
        ["cat / sofa", "cat", "sofa", "dog"],
        ["(0, 2)", "(1,)"],
        ["16 0", "5"],
        ["scab rust", "scab", "rust"],
        ["clear primary", "clear primary water", "clear primary road", "haze primary", "clear primary road water"],
    ],
)
def test_cells_of_tags_never_become_classes_unless_that_is_asked_for(read, cells):
    with pytest.raises(UserError, match=r"--multi-label.*--label-separator none"):
        read(*listed(*cells), multi_label=False)
    assert list(read(*listed(*cells), multi_label=False, separator="none").values()) == cells


def test_many_tags_for_each_image_are_noticed_though_none_stands_alone():
    chance = random.Random(0)
    with pytest.raises(UserError, match="--multi-label"):
        refuse_tags((" ".join(f"t{n}" for n in chance.sample(range(40), 9)) for _ in range(200)), TagOptions(), "list")
    cars = [f"make{make} model{model} {year}" for make in range(5) for model in range(5) for year in range(2000, 2010)]
    refuse_tags(3 * cars, TagOptions(), "list")


def test_a_column_called_tags_has_tags(read):
    with pytest.raises(UserError, match=r"'clear primary'.*--multi-label"):
        read("image_name,tags\na,clear primary\nb,cloudy\n", "ab", multi_label=False)


@pytest.mark.parametrize(
    "cells",
    [
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "maillot", "maillot, tank suit"],
        ["Apple, Granny Smith", "Apple, Golden Delicious"],
        ["Pepper,_bell___healthy", "Pepper,_bell___Bacterial_spot", "Potato___healthy"],
        ["red car", "red truck", "blue car", "blue truck"],
        ["apple", "rotten apple", "banana", "rotten banana"],
        ["baseball", "bat", "baseball bat", "hot dog", "dog", "palm tree"],
        ["(0, 2)", "(25, 32)", "[other]"],
        ["3+3", "3+4", "4+3", "0"],
        ["a/apartment", "a/apartment/outdoor", "T-shirt/top", "top"],
    ],
)
def test_ordinary_names_with_commas_and_spaces_are_one_class(read, cells):
    assert list(read(*listed(*cells), multi_label=False).values()) == cells


def test_imagenets_names_are_one_class_each(shared):
    names = read_class_list(shared / "labels/LOC_synset_mapping.txt").choose(["n01440764"], False).values()
    assert sum("," in name for name in names) > 400
    refuse_tags(names, TagOptions(), "list")


@pytest.mark.parametrize(
    ("cells", "separator", "first"),
    [
        (["tench, Tinca tinca|cat", "cat"], "|", ("cat", "tench, Tinca tinca")),
        (["tench, Tinca tinca", "cat"], "none", ("tench, Tinca tinca",)),
        (["cat, sofa", "dog"], ",", ("cat", "sofa")),
        (["dining table", "cat"], "none", ("dining table",)),
        (["haze primary", "cloudy"], "space", ("haze", "primary")),
        (["cat + sofa", "cat", "sofa + cat"], "+", ("cat", "sofa")),
        (["cat/sofa", "cat"], "/", ("cat", "sofa")),
    ],
)
def test_an_unclear_separator_is_asked_for(read, cells, separator, first):
    with pytest.raises(UserError, match=r"not clear what separates.*--label-separator"):
        read(*listed(*cells))
    assert read(*listed(*cells), separator=separator)["a"] == first


def test_rows_that_repeat_keep_their_names_whole(read):
    assert read("a.jpg,hot dog\na.jpg,dog\n", "a") == {"a": ("dog", "hot dog")}
    with pytest.raises(UserError, match="--label-separator"):
        read('a.jpg,"Pepper,_bell"\na.jpg,dog\n', "a")


def test_columns_are_chosen_by_name_and_may_be_named_like_headings(read):
    text = "file,age,target,label,is_valid\na.jpg,50,1,1,0\nb.jpg,61,0,1,1\n"
    assert read(text, "ab", column="target, label") == {"a": ("label", "target"), "b": ("label",)}
    assert read("file,target,label,is_valid\na.jpg,1,0,0\nb.jpg,1,1,1\n", "ab")["b"] == ("label", "target")


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("file,cat,dog\na.jpg,1,0\nb.jpg,-1,1\n", "Line 3 .*both 0 and -1"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,0.5,1\n", "Line 3 .*'0.5' under cat"),
        ("file,cat,dog\na.jpg,1,0\nb.jpg,WAHR,1\n", "Line 3 .*'WAHR' under cat"),
        ("file,age,cat\na.jpg,50,0\nb.jpg,61,1\n", "'50' under age.*--label-column"),
        ("file,labels,note\na.jpg,cat,sofa,x\nb.jpg,cat,x\n", "Line 2 .*more cells"),
        ("file,labels\na.jpg,cat|sofa\nb.jpg,NA\n", "'NA', which may stand for a missing"),
        ("file,labels\na.jpg,cat|sofa\n", "no label for b.jpg"),
        ("file,labels\na.jpg,1.2\nb.jpg,1\n", "label 1.2"),
        ("file,labels\na.jpg,[tensor(3)]\nb.jpg,[]\n", "not a list of classes"),
        ("file,label,label_2\na.jpg,cat,sofa\nb.jpg,dog,\n", "columns label, label_2.*--label-column"),
        ('{"a.jpg": [0, 2, 1, 0], "b.jpg": [1, 1, 0, 0]}', "other marks than 0 and 1"),
        ('{"a.jpg": ["no", "yes", "no"], "b.jpg": ["yes", "yes", "no"]}', "other marks than 0 and 1"),
        ('{"file": {"0": "a.jpg", "1": "b.jpg"}, "labels": {"0": ["cat"], "1": []}}', 'orient="records"'),
        ("file,labels\na.jpg,[0 1 ... 0]\nb.jpg,[]\n", "not a list of classes"),
        ('{"a.jpg": [0, 1, 1], "b.jpg": [0, 1]}', "differ in length"),
        ('{"a.jpg": [0.1, 0.9], "b.jpg": [0, 1]}', "label 0.1"),
        ('{"a.jpg": [{"name": "cat"}], "b.jpg": []}', "among an image's classes"),
        ('// pets\n{"file": "a.jpg", "labels": []}', "Line 1 .*not a JSON object"),
        ("a.jpg,3,10,20,30,40\nb.jpg,4,10,20,30,40\n", "6 columns"),
        ("a.jpg,cat|sofa\nb.jpg,\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_unclear_lists_are_refused(read, content, phrase):
    with pytest.raises(UserError, match=phrase):
        read(content, "ab")


def as_table(rows, chance):
    quoting = chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    csv.writer(text := io.StringIO(), delimiter=chance.choice(",;\t"), quoting=quoting).writerows(rows)
    return chance.choice(["", "\ufeff"]) + text.getvalue()


def test_random_tags_in_any_form_are_read_back_or_their_separator_is_asked_for(read):
    chance = random.Random(0)
    asked = 0
    for _ in range(300):
        classes = chance.sample(["cat", "dog", "猫", "o'clock", "café", "train", "hot dog", "tench, Tinca tinca"], 4)
        tags = {name: chance.sample(classes, chance.randrange(4)) for name in "abcdefg"} | {"h": classes}
        free = [mark for mark in ("|", ";", "; ", ",", ", ", " ") if not any(mark[0] in name for name in classes)]
        mark = chance.choice(free)
        no, yes = chance.choice([(0, 1), (-1, 1), (0.0, 1.0), (False, True), ("", "x")])
        forms = [
            [(name, mark.join(each)) for name, each in tags.items()],
            [(name, chance.choice([str, json.dumps, np.array])(each)) for name, each in tags.items()],
            [(name, one) for name, each in tags.items() for one in each or [""]],
            [(name, *(yes if one in each else no for one in classes)) for name, each in tags.items()],
        ]
        form = chance.randrange(4)
        suffix = chance.choice(["", ".jpg"])
        header = ["filename", *(classes if form == 3 else ["labels"])]
        text = as_table([header, *((name + suffix, *rest) for name, *rest in forms[form])], chance)
        try:
            found = read(text, "abcdefgh")
        except UserError as error:
            assert "--label-separator" in str(error) and form in (0, 2), text
            asked += 1
            found = read(text, "abcdefgh", separator=mark[0] if form == 0 else "none")
        assert found == {name: tuple(sorted(each)) for name, each in tags.items()}, text
    assert 0 < asked < 100


@pytest.mark.parametrize("write", [write_files, write_zip])
@pytest.mark.parametrize(("name", "text"), [("_classes.csv", NAMED[11]), ("metadata.jsonl", NAMED[17])])
def test_a_list_beside_the_images(tmp_path, write, name, text):
    files = [*((f"train/{each}.jpg", b"") for each in TAGS), (f"train/{name}", text.encode())]
    src = write(files, tmp_path / ("set.zip" if write is write_zip else "set"))
    assert found_in(src) == TAGS
    with pytest.raises(UserError, match="--multi-label"):
        found_in(src, multi_label=False)


def test_splits_in_a_tar_and_secret_test_labels(tmp_path):
    src = write_tar([(f"{name}.jpg", b"") for name in "abcd"], tmp_path / "set.tar")
    (tmp_path / "l.csv").write_text("id,labels,split\na,x|y,train\nb,,val\nc,,test\nd,,train\n")
    images = open_source(src, tmp_path / "l.csv", tags=TagOptions(True)).images()
    assert [image[:3] for image in images] == [
        ("train", "a.jpg", ("x", "y")),
        ("val", "b.jpg", ()),
        ("train", "d.jpg", ()),
    ]


def write_parquet(path, columns, feature=None):
    described = {"huggingface": json.dumps({"info": {"features": {"labels": feature}}})} if feature else None
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=described), path)
    return path


IMAGES = {"image": [{"bytes": noise(name), "path": f"{name}.ppm"} for name in TAGS]}
INDICES = [list(map(int, each)) for each in NUMBERS.values()]
MARKS = {name: [name in each for each in TAGS.values()] for name in CLASSES}


@pytest.mark.parametrize(
    ("columns", "column", "expected"),
    [
        ({"labels": list(map(list, TAGS.values()))}, None, TAGS),
        ({"kinds": INDICES}, "kinds", NUMBERS),
        ({"classes": INDICES}, None, NUMBERS),
        ({"label": ["|".join(each) or None for each in TAGS.values()]}, None, TAGS),
        ({"labels": np.transpose([*MARKS.values()]).astype(float).tolist()}, None, NUMBERS),
        (MARKS | {"age": [1, 2, 3, 4]}, None, TAGS),
        ({name: [2 * mark - 1 for mark in marks] for name, marks in MARKS.items()}, "cat,dog,sofa", TAGS),
    ],
)
def test_parquet_shards(tmp_path, columns, column, expected):
    src = write_parquet(tmp_path / "train.parquet", IMAGES | columns)
    assert found_in(src, column=column) == expected
    with pytest.raises(UserError, match="--multi-label"):
        found_in(src, multi_label=False, column=column)


def test_a_main_label_beside_the_list_is_not_taken_in_its_place(tmp_path):
    src = write_parquet(tmp_path / "train.parquet", IMAGES | {"label": [0, 0, 1, 1], "labels": INDICES})
    with pytest.raises(UserError, match=r"labels, label.*--label-column"):
        found_in(src)
    assert found_in(src, column="labels") == NUMBERS


CLASS_LABEL = {"names": ["sofa", "dog", "cat", "unused"], "_type": "ClassLabel"}


@pytest.mark.parametrize("feature", [{"feature": CLASS_LABEL, "_type": "Sequence"}, [CLASS_LABEL]])
def test_hugging_faces_names_give_the_classes_and_their_order(packer, tmp_path, feature):
    packer(write_parquet(tmp_path / "train.parquet", IMAGES | {"labels": INDICES}, feature), "--multi-label").ok()
    assert packer.store.classes == CLASS_LABEL["names"]
    assert [each.tolist() for each in packer.store.class_sets("train")] == INDICES


def test_a_list_in_parquet(tmp_path):
    feature = {"feature": {"names": CLASSES, "_type": "ClassLabel"}, "_type": "List"}
    labels = write_parquet(
        tmp_path / "l.parquet", {"path": [f"{name}.jpg" for name in TAGS], "labels": INDICES}, feature
    )
    assert found_in(write_files([(f"{name}.jpg", b"") for name in TAGS], tmp_path / "set"), labels) == TAGS


@pytest.mark.parametrize("suffix", ["json", "cls"])
def test_webdataset_shards(tmp_path, suffix):
    def label(tags):
        return (json.dumps({"labels": tags}) if suffix == "json" else "|".join(tags)).encode()

    files = [each for name, tags in TAGS.items() for each in ((f"{name}.jpg", b""), (f"{name}.{suffix}", label(tags)))]
    src = write_tar(files, tmp_path / "train-0.tar")
    assert found_in(src) == TAGS
    with pytest.raises(UserError, match="--multi-label"):
        found_in(src, multi_label=False)


def test_the_options_are_refused_where_they_mean_nothing(packer):
    src = packer.source(["a/1.jpg", "b/2.jpg"])
    packer(src, "--multi-label").refused("one class for each image", "--labels")
    packer(src, "--label-separator", "|").refused("Add --multi-label")
    packer(src, "--multi-label", *packer.labels("l.csv", "id,labels\n1,\n2,")).refused("No image", "has a class")
