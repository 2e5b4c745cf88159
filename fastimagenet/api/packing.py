"""`fastimagenet.pack`"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

import filelock

from fastimagenet.distributed.ranks import is_first_rank, under_torchrun
from fastimagenet.errors import UserError
from fastimagenet.messages import show_messages
from fastimagenet.schedule import Recipe, load_recipe
from fastimagenet.sources import open_source
from fastimagenet.sources.classes import read_class_list
from fastimagenet.store import pack as packing
from fastimagenet.store.format import Encoding, Exif, Size, parse_size
from fastimagenet.store.reader import Store

QUEUE_NAME = ".queue"


def pack(
    source: str | Path,
    data: str | Path,
    sizes: Iterable[Size] | Size = (),
    *,
    val_sizes: Iterable[Size] | Size = (),
    recipes: Iterable[str | Path | Recipe] | str | Path | Recipe = (),
    classes: Sequence[str] | str | Path | None = None,
    labels: str | Path | None = None,
    val_fraction: float | None = None,
    seed: int | None = None,
    exif: Exif | None = None,
    skip_bad: int = 0,
    encoding: Encoding | None = None,
    quality: int | None = None,
    workers: int | None = None,
) -> Store:
    """Resize the images at `source` and pack them into the store `data`, as `prep resize-imagenet` does.

    Calling it again continues a store that was interrupted, or adds sizes to it. Under torchrun every rank may call
    it: one packs, and the others wait. The result has the store's `root` and `classes`.

    Args:
        sizes: The short sides to store, in pixels, or "full". By default 128, 160 and 224, and full for validation.
        val_sizes: Further sizes, for the validation images only.
        recipes: Store the sizes that these recipes read.
        classes: The class names in label order, or a file that lists them.
        labels: A file that gives each image's class.
        val_fraction, seed: Hold out this share of each class for validation, chosen by this seed.
        exif: Whether to "apply" or "ignore" the images' EXIF orientation.
        skip_bad: Leave out up to this many unreadable images.
        encoding, quality: "jpeg" at this quality, or "raw".
        workers: The number of processes. By default, one for each core.
    """
    show_messages(is_first_rank(), unless_configured=True)
    for name, value, allowed in (("exif", exif, get_args(Exif)), ("encoding", encoding, get_args(Encoding))):
        if value not in (None, *allowed):
            raise UserError(f"{name} cannot be {value!r}. Make it one of {', '.join(allowed)}.")
    if quality is not None and quality not in range(1, 101):
        raise UserError(f"quality cannot be {quality!r}. Make it a whole number from 1 to 100.")
    if workers is not None and workers < 1:
        raise UserError(f"workers cannot be {workers}. Make it 1 or more.")
    root, both = Path(data).expanduser(), _as_sizes(sizes)
    wanted = {"train": [*both], "val": [*both, *_as_sizes(val_sizes)]}
    for recipe in [recipes] if isinstance(recipes, str | Path | Recipe) else recipes:
        for split, read in load_recipe(recipe).stored_sizes().items():
            wanted[split] += read
    with ExitStack() as held:
        if under_torchrun():
            held.enter_context(filelock.FileLock(root / QUEUE_NAME))
        return packing.pack(
            open_source(source, Path(labels).expanduser() if labels else None, store=root),
            root,
            wanted if wanted["val"] else packing.DEFAULT_SIZES,
            classes=read_class_list(Path(classes).expanduser()) if isinstance(classes, str | Path) else classes,
            encoding=encoding,
            quality=quality,
            workers=workers,
            exif=exif,
            val_fraction=val_fraction,
            seed=seed,
            skip_bad=skip_bad,
        )


def _as_sizes(sizes: Iterable[Size] | Size) -> list[Size]:
    return [parse_size(str(size)) for size in ([sizes] if isinstance(sizes, int | str) else sizes)]
