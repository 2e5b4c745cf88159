"""Label lists as they are published: their columns, their splits, and several at once."""

import json
import shlex

import pyarrow
import pyarrow.parquet
import pytest

import fastimagenet
from fastimagenet import UserError
from fastimagenet.data.sources.tables import label_rows
from fastimagenet.data.sources.text_table import TextTable
from fastimagenet.utils.checksums import checked

SOURCES = pytest.mark.parametrize("at", ["src", "src.tar", "src.zip"])


def rows(text, column=None, name="labels.csv"):
    return [tuple(row) for row in label_rows(TextTable(text, name), column)]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("filename, ash, oak\na.jpg, 0, 1\nb.jpg, 1, 0\n", None),
        ("image;ash;oak\na.jpg;0.0;1.0\nb.jpg;TRUE;\n", None),
        ("photo,ash,oak\na.jpg,0,1\nb.jpg,1,0\n", None),
        (",path,tree\n0,a.jpg,oak\n1,b.jpg,ash\n", None),
        ('{"file_name": "a.jpg", "label": "oak"}\n\n{"label": ["ash"], "file_name": "b.jpg", "x": {}}\n', None),
        ('[\n {"image": "a.jpg", "class": "oak"},\n {"image": "b.jpg", "class": "ash"}\n]', None),
        ("path,label,noisy\na.jpg,x,oak\nb.jpg,y,ash\n", "noisy"),
        ("Trees\n\nid,file,Name\n1,a.jpg,oak\n2,b.jpg,ash\n", "name"),
    ],
)
def test_the_column_of_classes(text, column):
    assert rows(text, column) == [("a.jpg", "oak", None), ("b.jpg", "ash", None)]


def test_a_one_hot_class_may_be_named_like_a_heading():
    found = rows("filename,car,target\na.jpg,0,1\nb.jpg,1,0\n", name="train/_classes.csv")
    assert [label for _, label, _ in found] == ["target", "car"]


@pytest.mark.parametrize(
    ("text", "column", "phrase"),
    [
        ("path,noisy_labels_0,noisy_labels_5\na.jpg,x,y\n", None, "noisy_labels_5.*--label-column"),
        ("path,label\na.jpg,x\n", "kind", "columns label.*not kind"),
        ("a.jpg,x\n", "kind", "no header"),
        ("path,split\na.jpg,train\n", None, "--label-column"),
        ("filename,ash,oak\na.jpg,0,1\nb.jpg,1,1\n", None, "Line 3 .* a 1 for one class"),
        ("filename,ash,oak\na.jpg,0,1\nb.jpg,0,0\n", None, "Line 3 .* a 1 for one class"),
        ("path,label,split\na.jpg,x,train\nb.jpg,x,trian\n", None, "Line 3 .*'trian' under split"),
        ('{"file_name": "a.jpg", "label": [1, 2]}', None, "Line 1 .* one label"),
        ('{"file_name": "a.jpg", "label": 1}\n{"file_name"', None, "Line 2 .* not a JSON object"),
        ('[{"image": "a.jpg", "class": "oak"}', None, "one whole object on each line"),
        ("a.jpg 3 7\nb.jpg 4 9\n", None, "3 columns"),
        ("cat\ndog\n", None, "one column"),
    ],
)
def test_unclear_columns_are_refused(text, column, phrase):
    with pytest.raises(UserError, match=phrase):
        rows(text, column)


@pytest.mark.parametrize(
    "text",
    [
        "path,label,split\na.jpg,x,Train\nb.jpg,y,validation\n",
        "path,label,is_valid\na.jpg,x,False\nb.jpg,y,True\n",
        "is_train,path,kind\n1,a.jpg,x\n0,b.jpg,y\n",
        "path label split\na.jpg x train\nb.jpg y val\n",
    ],
)
def test_the_column_of_splits(text):
    assert rows(text) == [("a.jpg", "x", "train"), ("b.jpg", "y", "val")]


def test_a_choice_among_columns_is_said(packer):
    labels = packer.labels("l.csv", "path,class,label,split\na.jpg,x,1,7\nb.jpg,y,0,8\n")
    err = packer(packer.source(["a.jpg", "b.jpg"]), *labels).ok().err
    assert "from the column label" in err
    assert "For class, give --label-column" in err
    assert "holds '7', '8', and not train or val" in err
    assert packer.packed("train") == {"a.jpg": 1, "b.jpg": 0}


@SOURCES
@pytest.mark.parametrize("lists", ["one", "one a split"])
def test_lists_decide_the_split(packer, at, lists):
    if lists == "one":
        text = "id,label,split\n1,b,val\n2,a,train\n3,,test\n4,b,train\n"
        options = packer.labels("all.csv", text)
    else:
        texts = {"my_val.txt": "1.jpg b", "train.txt": "2.jpg a\n4.jpg b", "test.txt": "3.jpg a"}
        options = [word for name, text in texts.items() for word in packer.labels(name, text)]
    err = packer(packer.source([f"{n}.jpg" for n in range(1, 5)], at), *options).ok().err
    assert "Leaving out the 1 test images" in err
    assert "Warning" not in err
    assert (packer.packed("train"), packer.packed("val")) == ({"2.jpg": 0, "4.jpg": 1}, {"1.jpg": 1})


@SOURCES
def test_a_split_column_overrules_folders_aloud(packer, at):
    labels = packer.labels("l.csv", "path,label,is_valid\ntrain/1.jpg,a,0\ntrain/2.jpg,a,1\nval/3.jpg,a,1\n")
    err = packer(packer.source(["train/1.jpg", "train/2.jpg", "val/3.jpg"], at), *labels).ok().err
    assert "puts train/2.jpg in another split" in err
    assert list(packer.packed("val")) == ["train/2.jpg", "val/3.jpg"]


def test_an_image_in_two_splits_is_refused(packer):
    lists = [*packer.labels("train.txt", "1.jpg a\n2.jpg b"), *packer.labels("val.txt", "1.jpg a")]
    packer(packer.source(["1.jpg", "2.jpg"]), *lists).refused("1.jpg in two splits")


@pytest.mark.parametrize("given", [True, False])
def test_each_split_has_its_own_list_for_the_same_names(packer, cli, given):
    src = packer.source([f"{split}/{n}.jpg" for split in ("train", "validation") for n in (0, 1)])
    lists = [
        *packer.labels("src/train/metadata.csv", "file_name,label,kind\n0.jpg,x,cat\n1.jpg,x,dog\n"),
        *packer.labels("src/validation/metadata.csv", "file_name,label,kind\n0.jpg,x,dog\n1.jpg,x,cat\n"),
    ]
    packer(src, *lists * given, "--label-column", "kind").ok()
    cli(*shlex.split(packer.store.prep_command("--sizes 16"))[1:]).ok()
    assert (packer.store.classes, packer.store.sizes) == (["cat", "dog"], [8, 16])
    assert packer.packed("val") == {"validation/0.jpg": 1, "validation/1.jpg": 0}


def test_python_takes_several_lists(packer, tmp_path):
    lists = [packer.text("train.csv", "id,a,b\n1,x,p\n2,y,q"), str(packer.text("val.csv", "id,a,b\n3,x,q"))]
    src = packer.source(["1.jpg", "2.jpg", "3.jpg"])
    store = fastimagenet.pack(src, tmp_path / "data", 8, labels=lists, label_column="b", workers=1)
    assert (store.classes, store.labels("val").tolist()) == (["p", "q"], [1])


def test_roboflows_export(packer):
    src = packer.source(["train/a.jpg", "train/b.jpg", "valid/c.jpg", "valid/d.jpg", "test/e.jpg"])
    packer.text("src/train/_classes.csv", "filename, ash, oak\na.jpg, 0, 1\nb.jpg, 1, 0\n")
    packer.text("src/valid/_classes.csv", "filename, oak, ash\nc.jpg, 0, 1\nd.jpg, 1, 0\n")
    packer(src).ok()
    assert packer.packed("train") | packer.packed("val") == {
        "train/a.jpg": 1,
        "train/b.jpg": 0,
        "valid/c.jpg": 0,
        "valid/d.jpg": 1,
    }


def as_an_earlier_version_wrote(store):
    content = checked(json.loads((store / "store.json").read_text()))
    content["reading"] = {key: content["reading"][key] for key in ("exif", "val_fraction", "seed", "labels")}
    (store / "store.json").write_text(json.dumps(content))


@SOURCES
def test_a_validation_folder_whose_rows_say_test_is_kept(packer, at):
    labels = packer.labels("l.csv", "id,label,split\n1,a,train\n2,b,train\n3,b,test\n4,a,test\n")
    err = packer(packer.source(["train/1.jpg", "train/2.jpg", "val/3.jpg", "val/4.jpg"], at), *labels).ok().err
    assert packer.packed("val") == {"val/3.jpg": 1, "val/4.jpg": 0}
    assert "Leaving out" not in err


def test_the_column_of_splits_can_be_chosen(packer):
    src = packer.source(["1.jpg", "2.jpg"])
    labels = packer.labels("l.csv", "id,label,dataset,use\n1,a,train,val\n2,a,extra,train\n")
    packer(src, *labels).refused("'extra'", "--split-column none")
    packer(src, *labels, "--split-column", "none").ok()
    assert list(packer.packed("train")) == ["1.jpg", "2.jpg"]
    packer(src, *labels, "--split-column", "use").ok()
    packer(src, *labels, "--sizes", "16", again=True).ok()
    assert list(packer.packed("val")) == ["1.jpg"]
    assert "--split-column use" in packer.store.prep_command("")
    packer(src, *labels, "--split-column", "dataset").refused("'extra'", "--split-column none")
    packer(src, *labels, "--split-column", "fold").refused("--split-column", "not fold")
    packer(packer.source(["a/1.jpg", "b/2.jpg"], "folders"), "--split-column", "use").refused("--labels")


def test_a_store_of_an_earlier_version_ignores_the_column_of_splits(packer, cli):
    src = packer.source(["train/1.jpg", "train/2.jpg", "val/3.jpg"])
    labels = packer.labels("l.csv", "id,label,split\n1,a,train\n2,a,val\n3,a,test\n")
    packer(src, *labels, "--split-column", "none").ok()
    as_an_earlier_version_wrote(packer.data)
    (packer.data / "val/8.data").unlink()
    cli(*shlex.split(packer.store.prep_command("--val-sizes 8"))[1:]).ok()
    packer(src, *labels, "--sizes", "16", again=True).ok()
    cli("prep", "verify", packer.data).ok()
    assert (list(packer.packed("val")), packer.store.split("val").sizes) == (["val/3.jpg"], [8, 16])


def test_a_size_that_one_split_does_not_get_is_said(packer):
    train, val = (packer.source([f"{split}/a/1.jpg", f"{split}/b/2.jpg"], f"{split}s") for split in ("train", "val"))
    packer(train).ok()
    assert "still lack" not in packer(val, again=True).ok().err
    assert "no val images, so the store's still lack size 16" in packer(train, "--sizes", "16", again=True).ok().err


@SOURCES
def test_a_list_that_labels_no_image_is_refused(packer, at):
    lists = [*packer.labels("one.txt", "1.jpg a\n2.jpg b"), *packer.labels("two.txt", "7.jpg a")]
    packer(packer.source(["1.jpg", "2.jpg"], at), *lists).refused("two.txt labels none")


@pytest.mark.parametrize(
    "lists",
    [
        {"metadata.csv": "file_name,label\np0/1.jpg,dog\np0/2.jpg,cat\np1/1.jpg,cat"},
        {"p0/metadata.csv": "file_name,label\n1.jpg,dog\n2.jpg,cat", "p1/metadata.csv": "file_name,label\n1.jpg,cat"},
    ],
)
@pytest.mark.parametrize("above", ["", "train/", "images/"])
def test_a_sidecar_labels_images_in_several_folders(packer, lists, above):
    src = packer.source([above + name for name in ("p0/1.jpg", "p0/2.jpg", "p1/1.jpg")])
    for name, text in lists.items():
        packer.text(f"src/{above}{name}", text)
    assert "--label-column none" in packer(src).ok().err
    packer(src, "--sizes", "16", again=True).ok()
    assert (packer.store.classes, list(packer.packed("train").values())) == (["cat", "dog"], [1, 0, 0])
    packer(src, "--label-column", "none").ok()
    as_an_earlier_version_wrote(packer.data)
    packer(src, "--sizes", "16", again=True).ok()
    assert (packer.store.classes, packer.store.sizes) == (["p0", "p1"], [8, 16])


@pytest.mark.parametrize("heading", ["label", "text"])
@pytest.mark.parametrize("above", ["", "images/"])
def test_a_sidecar_splits_class_folders(packer, heading, above):
    src = packer.source([above + name for name in ("a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg")])
    text = f"file_name,{heading},split\na/1.jpg,a,train\na/2.jpg,a,test\nb/3.jpg,b,train\nb/4.jpg,b,val"
    packer.text("src/metadata.csv", text)
    packer(src).ok()
    assert (packer.packed("train"), packer.packed("val")) == ({"a/1.jpg": 0, "b/3.jpg": 1}, {"b/4.jpg": 1})
    packer(src, "--split-column", "none").ok()
    packer(src, "--sizes", "16", again=True).ok()
    assert len(packer.packed("train")) == 4


@pytest.mark.parametrize(
    "text", ["file_name,label\na/1.jpg,0\nb/2.jpg,1", "file_name,label\na/1.jpg,a", "file_name,text\na/1.jpg,x"]
)
def test_a_sidecar_that_adds_nothing_leaves_the_folders_as_classes(packer, text):
    packer.text("src/metadata.csv", text)
    packer(packer.source(["a/1.jpg", "b/2.jpg"])).ok()
    assert (packer.store.classes, packer.store.manifest.form) == (["a", "b"], "class folders")


def test_a_sidecar_that_cannot_be_used_is_named(packer):
    src = packer.source(["a/1.jpg", "b/2.jpg"])
    packer.text("src/metadata.csv", "file_name,label\na/1.jpg,x")
    packer(src).refused("no row for b/2.jpg", "--label-column none")
    packer.text("src/metadata.csv", "")
    packer(src).refused("no rows", "--label-column none")
    packer.text("src/metadata.csv", "file_name,label\n7.jpg,x")
    assert "fit no image" in packer(src).ok().err
    assert "is not read" in packer(packer.source(["a/1.jpg", "b/2.jpg", "metadata.csv"], "src.tar")).ok().err
    packer.text("flat/metadata.csv", "file_name,text\n1.jpg,a cat on a mat\n")
    packer(packer.source(["1.jpg"], "flat")).refused("file_name, text", "--label-column")


def test_a_label_column_needs_columns(packer):
    packer(packer.source(["a/1.jpg", "b/2.jpg"]), "--label-column", "x").refused("class folders", "--labels")


def test_a_label_column_in_parquet(packer, tmp_path):
    columns = {"img": [packer.picture] * 2, "fine_label": [0, 1], "coarse_label": [1, 0]}
    pyarrow.parquet.write_table(pyarrow.table(columns), src := tmp_path / "train.parquet")
    assert packer(src).ok().err.count("For coarse_label, give --label-column") == 1
    assert packer.store.labels("train").tolist() == [0, 1]
    packer(src, "--label-column", "coarse_label").ok()
    assert packer.store.labels("train").tolist() == [1, 0]
    packer(src, "--label-column", "kind").refused("fine_label, coarse_label")


def test_numbers_beside_class_folders(packer):
    src = packer.source(["train/cat/1.jpg", "train/dog/2.jpg", "val/1.jpg"])
    val = packer.labels("val.txt", "1.jpg 1")

    def class_of_val(*options):
        err = packer(src, *options).ok().err
        return packer.store.classes[packer.packed("val")["val/1.jpg"]], "positions among the sorted" in err

    assert class_of_val(*val) == ("dog", True)
    assert class_of_val(*val, *packer.classes("dog\ncat")) == ("cat", False)
    assert class_of_val(*val, *packer.labels("train.txt", "cat/1.jpg 1\ndog/2.jpg 0")) == ("cat", False)
    packer(src, *packer.labels("l.txt", "1.jpg 1\n2.jpg 0")).refused("1.jpg")
    packer(src, *packer.labels("val.txt", "1.jpg 2")).refused("label 2", "count from 0")
