"""`fastimagenet.pack`"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

import filelock

from fastimagenet.data.sources.classes import read_class_list
from fastimagenet.data.sources.detect import open_source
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
    """Resize the images at `source` and pack them into the store `data`, as `prep resize-imagenet` does.

    Calling it again continues a store that was interrupted, or adds sizes to it. Under torchrun every rank may call
    it: one packs, and the others wait. The result has the store's `root` and `classes`.

    Args:
        sizes: The short sides to store, in pixels, or "full". By default 128, 160 and 224, and full for validation.
        val_sizes: Further sizes, for the validation images only.
        recipes: Store the sizes that these recipes read, each in an encoding that suits it.
        classes: The class names in label order, or a file that lists them.
        labels: A file that gives each image's class, or several, such as one for each split.
        label_column: The heading of the classes in those files, or in parquet shards. With "none", a metadata.csv
            beside the images is not read.
        split_column: The heading of the splits in those files, or "none" to ignore such a column.
        val_fraction, seed: Hold out this share of each class for validation, chosen by this seed.
        exif: Whether to "apply" or "ignore" the images' EXIF orientation.
        background: The colour behind transparent pictures, as a name or (R, G, B), or "none" to drop their alpha.
            By default white, and "none" for ImageNet.
        white_level: The value that is white in 16-bit pictures. By default, the top of the bit depth that they need.
        skip_bad: Leave out up to this many unreadable images.
        encoding, quality: For the training images: "jpeg" at this quality, "blocks" or "raw".
        val_encoding, val_quality: The same for the validation images, which by default lose next to nothing.
        workers: The number of processes. By default, one for each core.
    """
    show_messages(is_first_rank(), unless_configured=True)
    with ExitStack() as held:
        if under_torchrun():
            held.enter_context(filelock.FileLock(user_path(data) / QUEUE_NAME))
        return prep_for(
            source,
            data,
            sizes,
            val_sizes=val_sizes,
            recipes=recipes,
            classes=classes,
            labels=labels,
            label_column=label_column,
            split_column=split_column,
            val_fraction=val_fraction,
            seed=seed,
            exif=exif,
            background=background,
            white_level=white_level,
            skip_bad=skip_bad,
            encoding=encoding,
            quality=quality,
            val_encoding=val_encoding,
            val_quality=val_quality,
            workers=workers,
        ).run()


def prep_for(
    source: str | Path,
    data: str | Path,
    sizes: Iterable[Size] | Size,
    *,
    val_sizes: Iterable[Size] | Size,
    recipes: Iterable[str | Path | Recipe] | str | Path | Recipe,
    classes: Sequence[str] | str | Path | None,
    labels: Iterable[str | Path] | str | Path | None,
    label_column: str | None,
    split_column: str | None,
    **options: Any,
) -> Prep:
    """Check the arguments of `pack` and survey the source, without writing anything."""
    if options["exif"] not in (None, *get_args(Exif)):
        raise UserError(f"exif cannot be {options['exif']!r}. Make it one of {', '.join(get_args(Exif))}.")
    if options["workers"] is not None and options["workers"] < 1:
        raise UserError(f"workers cannot be {options['workers']}. Make it 1 or more.")
    root = user_path(data)
    both = _as_sizes(sizes)
    wanted = {"train": [*both], "val": [*both, *_as_sizes(val_sizes)]}
    loaded = [load_recipe(each) for each in ([recipes] if isinstance(recipes, str | Path | Recipe) else recipes)]
    for recipe in loaded:
        for split, read in recipe.stored_sizes().items():
            wanted[split] += read
    lists = [user_path(each) for each in ([labels] if isinstance(labels, str | Path) else labels or ()) if each]
    # A store's images keep the splits and classes that they were packed with.
    old = read_document(root / MANIFEST_NAME, Manifest)
    if old and (old.reading.labels if lists else old.reading.sidecar):
        split_column = split_column or old.reading.split_column
    by_folders = old is not None and not old.reading.sidecar
    earlier = old or read_document(root / JOURNAL_NAME, Journal)
    held_out = options["val_fraction"]
    if held_out is None and earlier and earlier.reading:
        held_out = earlier.reading.val_fraction
    return Prep(
        open_source(
            source,
            lists,
            label_column=label_column,
            split_column=split_column,
            folders_decide=by_folders,
            tests_validate=not held_out and (old is None or "val" in old.splits),
            store=root,
        ),
        root,
        wanted if wanted["val"] else DEFAULT_SIZES,
        recipes=loaded,
        classes=read_class_list(user_path(classes)) if isinstance(classes, str | Path) else classes,
        **options,
    )


def _as_sizes(sizes: Iterable[Size] | Size) -> list[Size]:
    return [parse_size(str(size)) for size in ([sizes] if isinstance(sizes, int | str) else sizes)]
