"""Fuzz the reader of label lists, tags or class lists. Any bytes must give sound classes or a UserError.

python -m benchmarks.fuzz.labels labels -max_total_time=180 -rss_limit_mb=1024 -timeout=5
python -m benchmarks.fuzz.labels tags -max_total_time=180 -rss_limit_mb=1024 -timeout=5
python -m benchmarks.fuzz.labels classes -max_total_time=180 -rss_limit_mb=1024 -timeout=5
"""

import logging
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

IMAGES = (("train/a.jpg", "train"), ("val/b.jpg", "val"), ("val/ILSVRC2012_val_00000001.JPEG", "val"))
LABEL_SEEDS = (
    b"a.jpg 0\nb.jpg 1\nILSVRC2012_val_00000001.JPEG 65\nILSVRC2012_val_00000002.JPEG 970\n",
    b'\xef\xbb\xbfMy labels\r\n\r\n"File name";Label;kind\r\ntrain\\a.jpg;"big cat";x\r\nb;2.0;1.0E+00\r\n',
    b",path,kind,is_valid\n0,a.jpg,cat,False\n1,b.jpg,cat,True\n",
    b"id\tlabel\tsplit\na\tcat\ttrain\nb\tcat\tvalidation\nc\t\ttest\n",
    b"filename, ash, oak\na.jpg, 0, 1\nb.jpg, 1, 0\n",
    b'{"file_name": "a.jpg", "label": [3], "kind": "\\u00e9"}\n{"file_name": "b.jpg", "label": 4, "kind": null}\n',
    b'[{"image": "a.jpg", "class": "cat"}, {"image": "b.jpg", "class": "dog"}]',
    b"ImageId,PredictionString\na,n01440764 1 2 30 40\nb,n01443537 5 6 70 80\n",
    "a.jpg|²\u00a0e\u0301\u2027\nb.jpg|٣\u0084\n".encode(),
    b"n01751748\nn09193705\n",
)
TAG_SEEDS = (
    b"filename,labels,split\na.jpg,cat|big sofa,train\nb.jpg,,val\nc.jpg,,test\n",
    b'id;kind\r\na;"cat, sofa"\r\nb;cat\r\nc;sofa\r\n',
    b"image_name,tags\na,clear primary\nb,clear water\nc,0 12\n",
    b""",path,labels\n0,a.jpg,"['cat', ""o'\\u00e9""]"\n1,b.jpg,['cat' 'dog']\n2,c.jpg,[]\n""",
    b"filename, ash, oak\na.jpg, 1.0, TRUE\nb.jpg, 0,\n",
    b"2\nBald Bangs Young\na.jpg -1  1  1\nb.jpg -1 -1 -1\n",
    b'{"file_name": "a.jpg", "labels": [3, 0]}\n{"file_name": "b.jpg", "labels": null, "kind": ["x"]}\n',
    b'{"a.jpg": [0, 1, 1], "b.jpg": [false, true, false]}',
    b"ImageID,Label,Confidence\na,cat,1\na,sofa,1\nb,cat,0\n",
    b"a.jpg,cat,sofa\nb.jpg\n",
)
CLASS_SEEDS = (
    b'cat\n"big dog" a pet\ncrane\ncrane\n',
    b"n01440764 1 tench\nn01443537 2 goldfish\n",
    b"/a/airfield 0\n/b/bakery/shop 1\n",
    b"# pets\nid,name,note\n0,cat,x\n1,dog,y\n",
    b"{0: 'cat',\n 1: \"dog\"}",
    b'{"0": ["n01440764", "cat"], "1": ["n01443537", "dog"]}',
    b'{"id2label": {"1": "cat", "2": "dog"}}',
    "cat\n٣ ²\u00a0e\u0301\u2027x\u0084\n".encode(),
    b'{"cat": 0, "dog": 1}',
    b'["cat", "dog", "\\u00e9"]',
)


def check_labels(content: bytes, path: Path, multi_label: bool = False) -> bool:
    """Read `content` as prep does, and return whether it was accepted. Any other outcome raises."""
    from fastimagenet.data.sources.base import Classes
    from fastimagenet.data.sources.classes import label_order
    from fastimagenet.data.sources.containers import LocalFile
    from fastimagenet.data.sources.imagenet import check_numbering
    from fastimagenet.data.sources.label_lists import read_label_lists
    from fastimagenet.data.sources.tags import TagOptions, classes_in
    from fastimagenet.errors import UserError

    path.write_bytes(content)
    column, found = "kind" if b"kind" in content and len(content) % 2 else None, {}
    try:
        labels = read_label_lists({LocalFile(path.name, str(path)): None}, column, tags=TagOptions(multi_label))
        for name, folder in IMAGES:
            if labels.row_for(name, folder):
                split, label = labels.place(name, folder, in_split_folder=True)
                assert split == "test" or isinstance(label, tuple) == multi_label
                assert isinstance(label, str) or list(label) == sorted(set(label))
                found.setdefault(split, set()).update(classes_in(label))
    except UserError as error:
        assert str(path) in str(error)
        return False
    found.pop("test", None)
    assert found.keys() <= {"train", "val"}
    _check_names(names := set().union(*found.values()))
    labels.log_warnings()
    try:
        check_numbering(labels.first_validation_classes(), [], trains=True)
        order = label_order({"train": names, "val": found.get("val", names)}, Classes(numbered=True), None)
    except UserError:
        return False
    assert all(0 <= order.label_of[name] < len(order.classes) for name in names)
    return True


def check_classes(content: bytes, path: Path) -> bool:
    """As `check_labels`, for a source with class folders and for one with numbers."""
    from fastimagenet.data.sources.base import Classes
    from fastimagenet.data.sources.classes import label_order, listed_classes, read_class_list
    from fastimagenet.errors import UserError

    path.write_bytes(content)
    accepted = False
    for names, own in (({"cat"}, Classes()), ({"0", "1"}, Classes(numbered=True))):
        try:
            listed = listed_classes(read_class_list(path), {"train": names}, own, ())
            order = label_order({"train": names}, own, list(listed))
        except UserError:
            continue
        _check_names(order.classes)
        "".join(listed.values()).encode()
        assert order.classes == list(listed) and len({order.label_of[name] for name in names}) == len(names)
        assert own.numbered or order.classes[order.label_of["cat"]] == "cat"
        accepted = True
    return accepted


def _check_names(names: Iterable[str]) -> None:
    """A class's name has to survive being saved as one line of UTF-8."""
    for name in names:
        assert name.encode().decode().splitlines() == [name] and name == name.strip(), name


READERS: dict[str, tuple[Callable[[bytes, Path], bool], tuple[bytes, ...]]] = {
    "labels": (check_labels, LABEL_SEEDS),
    "tags": (partial(check_labels, multi_label=True), TAG_SEEDS),
    "classes": (check_classes, CLASS_SEEDS),
}


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in READERS:
        sys.exit(__doc__)
    import atheris

    with atheris.instrument_imports(include=["fastimagenet.data.sources"]):
        import fastimagenet.data.sources.classes
        import fastimagenet.data.sources.imagenet  # noqa: F401

    logging.disable()
    check, seeds = READERS[sys.argv[1]]
    scratch = Path(tempfile.mkdtemp(prefix="fuzz-labels-"))  # kept, since it gets the inputs that fail
    (corpus := scratch / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    options = [sys.argv[0], f"-artifact_prefix={scratch}/", *sys.argv[2:], str(corpus)]
    atheris.Setup(options, lambda content: check(content, scratch / "list"))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
