"""`fastimagenet prep`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from fastimagenet.cli.arguments import Data, Overrides
from fastimagenet.cli.output import Json, print_json, print_table, printable
from fastimagenet.errors import UserError, some_of

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Pack an image set, and inspect the result.")


@app.command("resize-imagenet")
def resize_imagenet(
    src: Annotated[str, typer.Argument(metavar="SRC", help="A folder with train/<class>/ and val/<class>/.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="The store to make, continue or add sizes to.")],
    sizes: Annotated[
        str | None,
        typer.Option(help="Short sides in pixels, or full.  [default: 128,160,224, and full for validation]"),
    ] = None,
    val_sizes: Annotated[str | None, typer.Option(help="Further sizes, for the validation images only.")] = None,
    schedules: Annotated[
        list[str] | None, typer.Option("--for", metavar="SCHEDULE", help="Store exactly what this recipe reads.")
    ] = None,
    overrides: Overrides = None,
    classes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The label order: the first word of each line.")
    ] = None,
    encoding: Annotated[
        Literal["jpeg", "raw"] | None,
        typer.Option(help="raw loads faster and is about 7 times larger.  [default: jpeg]"),
    ] = None,
    quality: Annotated[int | None, typer.Option(min=1, max=100, help="JPEG quality.  [default: 90]")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes.  [default: one a core]")] = None,
) -> None:
    """Resize and pack an image set. If it is stopped, the same command continues.

    Example: fastimagenet prep resize-imagenet ~/imagenet /data/packed --for dawn-1-machine
    """
    from fastimagenet.schedule import load_recipe
    from fastimagenet.sources import open_source
    from fastimagenet.sources.classes import read_class_list
    from fastimagenet.store.format import Size, parse_sizes
    from fastimagenet.store.pack import DEFAULT_SIZES, pack

    if overrides and not schedules:
        raise UserError("--set changes the recipe of --for. Add --for SCHEDULE, or leave --set out.")
    both = parse_sizes(sizes)
    wanted: dict[str, list[Size]] = {"train": [*both], "val": [*both, *parse_sizes(val_sizes)]}
    for schedule in schedules or ():
        for split, read in load_recipe(schedule, overrides or ()).stored_sizes().items():
            wanted[split] += read
    pack(
        open_source(src),
        data,
        wanted if wanted["val"] else DEFAULT_SIZES,
        classes=read_class_list(classes) if classes else None,
        encoding=encoding,
        quality=quality,
        workers=workers,
    )
    info(data)


@app.command()
def info(data: Data, as_json: Json = False) -> None:
    """Show a store's classes, splits and sizes.

    Example: fastimagenet prep info /data/packed
    """
    from rich.filesize import decimal

    from fastimagenet.store.reader import Store

    store = Store(data)
    splits = store.manifest.splits
    for name, split in splits.items():
        for column in split.columns:
            store.column(name, column)  # a truncated store must not be described as whole
    if as_json:
        print_json(
            {
                "classes": store.classes,
                "splits": {name: split.images for name, split in splits.items()},
                "sizes": store.sizes,
                "sizes_by_split": {name: split.sizes for name, split in splits.items()},
                "fingerprint": store.fingerprint,
            }
        )
        return
    print(printable(f"{data}: {len(store.classes):,} classes ({some_of(store.classes, 3)})"))
    columns = [(name, split, size, split.columns[str(size)]) for name, split in splits.items() for size in split.sizes]
    print_table(
        ("split", "images", "size", "on disk", "encoding"),
        [
            (
                name,
                f"{split.images:,}",
                size,
                decimal(each.data_bytes),
                "JPEG as found" if size == "full" else each.codec,
            )
            for name, split, size, each in columns
        ],
        left=(0, 4),
    )


@app.command()
def verify(data: Data, as_json: Json = False) -> None:
    """Check every byte of a store against its checksums.

    Example: fastimagenet prep verify /data/packed
    """
    from fastimagenet.store.reader import Store
    from fastimagenet.store.verify import verify as find_damage

    problems = find_damage(Store(data))
    if as_json:
        print_json({"ok": not problems, "problems": problems})
    if problems:
        raise UserError("\n".join(problems))
    if not as_json:
        print(printable(f"{data} is sound: every checksum matches."))
