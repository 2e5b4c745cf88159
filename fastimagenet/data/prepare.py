"""`fastimagenet.pack`: from the user's arguments to an open source, and the prep that packs it."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import filelock

from fastimagenet.data.sources.classes import read_class_list
from fastimagenet.data.sources.detect import open_source
from fastimagenet.data.sources.tags import NO_SEPARATOR, TagOptions
from fastimagenet.data.store.format import (
    JOURNAL_NAME,
    MANIFEST_NAME,
    Encoding,
    Exif,
    Journal,
    Manifest,
    Size,
    parse_size,
    read_document,
)
from fastimagenet.data.store.pack import DEFAULT_SIZES, Prep
from fastimagenet.data.store.reader import Store
from fastimagenet.distributed.ranks import is_first_rank, under_torchrun
from fastimagenet.errors import UserError
from fastimagenet.recipe import Recipe, load_recipe
from fastimagenet.utils.console import show_messages
from fastimagenet.utils.files import user_path

QUEUE_NAME = ".queue"


def pack(
    source: str | Path,
    data: str | Path,
    sizes: Iterable[Size] | Size = (),
    *,
    val_sizes: Iterable[Size] | Size = (),
    recipes: Iterable[str | Path | Recipe] | str | Path | Recipe = (),
    classes: Sequence[str] | str | Path | None = None,
    labels: Iterable[str | Path] | str | Path | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    multi_label: bool = False,
    label_separator: str | None = None,
    val_fraction: float | None = None,
    seed: int | None = None,
    exif: Exif | None = None,
    background: str | Sequence[int] | None = None,
    white_level: int | None = None,
    skip_bad: int = 0,
    encoding: Encoding | None = None,
    quality: int | None = None,
    val_encoding: Encoding | None = None,
    val_quality: int | None = None,
    workers: int | None = None,
) -> Store:
    """Resize an image set and pack it into a store: a few large files that training maps into memory.

    This is what `fastimagenet prep resize-imagenet` does. Calling it again continues a store that was interrupted, or
    adds sizes to it. The class order, the encodings, `split_column`, `multi_label`, `label_separator`, `val_fraction`,
    `seed`, `exif`, `background` and `white_level` then default to the store's. Under torchrun every rank may call it:
    one packs, and the others wait.

    Args:
        source: The image set, as a folder, an archive or an `s3://` address. Its form is recognised: class folders
            (loose, or in a tar or zip), ImageNet's or Kaggle's download, parquet or WebDataset shards, LMDBs, or any
            images with `labels`.
        data: The store's folder. It has to be new, empty, or a store of the same images.
        sizes: The sizes to store, for training and for validation. A size is the short side in pixels, or `"full"`
            for the original. Images keep their aspect ratio and are never enlarged. Without `sizes`, `val_sizes`
            and `recipes`, they are 128, 160 and 224, and also `"full"` for validation.
        val_sizes: Further sizes, for the validation images only.
        recipes: Also store the sizes that these recipes read, each in an encoding that suits it. A recipe is a
            built-in one's name, the path of a TOML file, or a `Recipe`.
        classes: The class names in label order, or a text or JSON file that lists them. By default the names are
            sorted, and a source that has numbers for classes keeps those as its labels.
        labels: A file with a row for each image that gives its name and its class, for images that are not in class
            folders. It may be CSV, TSV, JSON, parquet or lines of `name label`. Among several files, one whose name
            says `train`, `val` or `test` is for that split.
        label_column: The heading of the column of classes, in `labels` or in parquet shards. By default, a usual one
            such as `label` or `class` is taken. With `"none"`, a `metadata.csv` beside the images is not read.
            With `multi_label`, `"cat,dog"` names a column for each class.
        split_column: The heading of the column in `labels` that says `train`, `val` or `test`. By default, a usual one
            such as `split` or `is_valid` is taken. With `"none"`, such columns and a set's own split lists are ignored.
        multi_label: An image may have several classes, or none. They are given in one cell as `cat|sofa` or as a
            list, in a column for each class, or in a row for each of an image's classes.
        label_separator: What separates the classes in a cell, such as `"|"` or `"space"`. It is needed only where the
            labels leave that in doubt. With `"none"`, a cell is one class, with or without `multi_label`.
        val_fraction: For a set with no validation split, the share of each class to hold out as one, such as 0.1.
            With 1, all its images are validation images.
        seed: Decides which images `val_fraction` holds out. The default is 0.
        exif: `"apply"` turns photographs upright by their EXIF orientation, and `"ignore"` leaves them as they are.
            The default is `"ignore"` for ImageNet, as published accuracies assume, and `"apply"` for other sets.
        background: The colour behind transparent pictures, as a name, `"#rrggbb"` or (R, G, B). `"none"` drops their
            alpha channel instead. The default is `"none"` for ImageNet, and white for other sets.
        white_level: The value that becomes white in 16-bit pictures, such as 4095. By default it is the top of the
            bit depth that the set's brightest picture needs.
        skip_bad: How many unreadable images may be left out. One more stops the packing, and finished work is kept.
        encoding: How the resized training images are stored. `"jpeg"` is the smallest. `"blocks"` is twice as large
            and needs almost no CPU to read. `"raw"` loses nothing and is nine times as large. The default is
            `"jpeg"`, and `"blocks"` for the sizes up to 192 that `recipes` train on with a GPU.
        quality: The quality of the training JPEGs, from 1 to 100. The default is 90.
        val_encoding: As `encoding`, for the validation images. The default is `"raw"`, so that no accuracy is lost,
            and `"jpeg"` for a size above 256 whose training images are JPEGs.
        val_quality: The quality of the validation JPEGs. The default is 98.
        workers: The number of processes that decode and resize. The default is one for each core.

    Returns:
        The store. Its `root` is its folder, and its `classes` are the names in label order. It can be given wherever
        the path of a store is asked for.

    Raises:
        UserError: If the source, a list or an argument cannot be used. The message gives the cause and the remedy.
    """
    arguments = dict(locals())
    show_messages(is_first_rank(), unless_configured=True)
    with filelock.FileLock(user_path(data) / QUEUE_NAME) if under_torchrun() else nullcontext():
        return prep_for(**arguments).run()


def prep_for(source: str | Path, data: str | Path, **options: Any) -> Prep:
    """Check all the arguments of `pack` and survey the source, without writing anything."""
    root = user_path(data)
    both = [parse_size(str(size)) for size in _several(options.pop("sizes"))]
    wanted = {"train": [*both], "val": [*both, *(parse_size(str(size)) for size in _several(options.pop("val_sizes")))]}
    options["recipes"] = [load_recipe(each) for each in _several(options["recipes"])]
    for recipe in options["recipes"]:
        for split, read in recipe.stored_sizes().items():
            wanted[split] += read
    lists = [user_path(each) for each in _several(options.pop("labels") or ()) if each]
    split_column = options.pop("split_column")
    # A store's images keep the splits and classes that they were packed with.
    old = read_document(root / MANIFEST_NAME, Manifest)
    if old and (old.reading.labels if lists else old.reading.sidecar):
        split_column = split_column or old.reading.split_column
    earlier = old or read_document(root / JOURNAL_NAME, Journal)
    held_out = options["val_fraction"]
    if held_out is None and earlier and earlier.reading:
        held_out = earlier.reading.val_fraction
    opened = open_source(
        source,
        lists,
        label_column=options.pop("label_column"),
        split_column=split_column,
        folders_decide=old is not None and not old.reading.sidecar,
        tests_validate=not held_out and (old is None or "val" in old.splits),
        tags=_tag_options(options.pop("multi_label"), options.pop("label_separator") or None, old, root),
        store=root,
    )
    if isinstance(options["classes"], str | Path):
        options["classes"] = read_class_list(user_path(options["classes"]))
    return Prep(opened, root, wanted if wanted["val"] else DEFAULT_SIZES, **options)


def _tag_options(multi_label: bool, separator: str | None, old: Manifest | None, root: Path) -> TagOptions:
    if old is None:
        return TagOptions(multi_label, separator)
    if old.reading.multi_label:
        return TagOptions(True, separator or old.reading.label_separator)
    if multi_label:
        raise UserError(f"{root} was packed with one label for each image. For --multi-label, pack into a new folder.")
    return TagOptions(False, separator or NO_SEPARATOR)  # its classes are settled, whatever they look like


def _several(given: Any) -> Iterable[Any]:
    return [given] if isinstance(given, int | str | Path | Recipe) else given
