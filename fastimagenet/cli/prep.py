"""`fastimagenet prep`: packing a store, and inspecting it."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.filesize import decimal

import fastimagenet
from fastimagenet.cli.arguments import Data, Overrides, command_group, local_path
from fastimagenet.cli.duplicates import duplicates
from fastimagenet.cli.output import Json, print_json, print_table
from fastimagenet.errors import UserError, printable, some_of
from fastimagenet.utils.console import format_duration

if TYPE_CHECKING:
    from fastimagenet.data.store.forecast import Forecast

EncodingName = Literal["jpeg", "blocks", "raw"]  # the store's own, whose module is too slow to import for --help

_SIZES_HEADER = ("split", "images", "size", "on disk", "encoding")

app = command_group(
    "Pack an image set, and inspect the result.", "prep resize-imagenet ~/imagenet /data/packed --for dawn-1-machine"
)


@app.command("resize-imagenet")
def resize_imagenet(
    context: typer.Context,
    src: Annotated[str, typer.Argument(metavar="SRC", help="A folder, an archive or an s3:// address.")],
    data: Annotated[
        Path, typer.Argument(parser=local_path, metavar="DATA", help="The store to make, continue or add sizes to.")
    ],
    sizes: Annotated[
        str | None,
        typer.Option(help="Short sides in pixels, or full.  [default: 128,160,224, and full for validation]"),
    ] = None,
    val_sizes: Annotated[str | None, typer.Option(help="Further sizes, for the validation images only.")] = None,
    schedules: Annotated[
        list[str] | None,
        typer.Option("--for", metavar="SCHEDULE", help="Choose sizes and encodings for a recipe."),
    ] = None,
    overrides: Overrides = None,
    classes: Annotated[
        Path | None,
        typer.Option(parser=local_path, metavar="FILE", help="The label order: a class on each line, or JSON."),
    ] = None,
    labels: Annotated[
        list[Path] | None,
        typer.Option(
            parser=local_path,
            metavar="FILE",
            help="Each image's class: CSV, TSV, JSON, parquet or `name label`. Repeat it for a list of each split.",
        ),
    ] = None,
    label_column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The heading of the classes, in a list or in parquet shards. none ignores a metadata.csv.",
        ),
    ] = None,
    split_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The heading of the splits in a list, or none to ignore them.")
    ] = None,
    multi_label: Annotated[
        bool, typer.Option("--multi-label", help="An image may have several classes, as in cat|sofa, or none.")
    ] = False,
    label_separator: Annotated[
        str | None,
        typer.Option(metavar="MARK", help="Between the classes in a cell, as ; or space. none makes a cell one class."),
    ] = None,
    val_fraction: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="SHARE", help="Hold out this share of each class, as 0.1.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Decides which images are held out.  [default: 0]")] = None,
    exif: Annotated[
        Literal["apply", "ignore"] | None,
        typer.Option(help="EXIF orientation.  [default: ignore for ImageNet, apply for other sets]"),
    ] = None,
    background: Annotated[
        str | None,
        typer.Option(
            metavar="COLOUR",
            help="Behind transparent pictures: a name, R,G,B or none.  [default: white, and none for ImageNet]",
        ),
    ] = None,
    white_level: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="The value that is white in 16-bit pictures, as 4095.  [default: found in the set]"
        ),
    ] = None,
    skip_bad: Annotated[int, typer.Option(min=0, metavar="N", help="Leave out up to N unreadable images.")] = 0,
    encoding: Annotated[
        EncodingName | None,
        typer.Option(
            help="Of the training images. blocks needs almost no CPU and is twice as large as jpeg; raw is exact and "
            "9 times as large.  [default: jpeg, and with --for, blocks for a GPU recipe's small sizes]"
        ),
    ] = None,
    quality: Annotated[int | None, typer.Option(min=1, max=100, help="Their JPEG quality.  [default: 90]")] = None,
    val_encoding: Annotated[
        EncodingName | None,
        typer.Option(help="Of the validation images.  [default: raw; above size 256, jpeg beside jpeg]"),
    ] = None,
    val_quality: Annotated[
        int | None, typer.Option(min=1, max=100, help="Their JPEG quality.  [default: 98, with full chroma]")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes.  [default: one a core]")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Estimate the disk, RAM, GPU memory and time, and write nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Resize and pack an image set. If it is stopped, the same command continues.

    SRC is read as it is: class folders (loose, or in a tar or zip), the official ImageNet tars with the devkit,
    Kaggle's download, Hugging Face parquet, WebDataset shards, LMDBs, Tiny ImageNet, or images with --labels.

    Example: fastimagenet prep resize-imagenet ~/imagenet /data/packed --for dawn-1-machine
    """
    if dry_run:
        from fastimagenet.data.prepare import prep_for

        return _show_forecast(prep_for(src, data, **_pack_keywords(context.params)).forecast(), as_json)
    keywords = _pack_keywords(context.params)
    from fastimagenet.data.loader.kernel_cache import start_compiling

    start_compiling()  # so that the first run need not; a short prep does not wait for it
    fastimagenet.pack(src, data, **keywords)
    info(data, as_json)


def parse_pack_options(words: list[str]) -> dict[str, Any]:
    """Return options of `prep resize-imagenet` as keywords for `fastimagenet.pack`. The scripts in prep/ take them."""
    command = typer.main.get_group(app).commands["resize-imagenet"]
    try:
        given = command.make_context("fastimagenet prep resize-imagenet", ["SRC", "DATA", *words]).params
    except typer.BadParameter.__base__ as error:  # type: ignore[misc]  # click's UsageError, which typer keeps private
        raise UserError(f"{error.format_message()}\nSee `fastimagenet prep resize-imagenet --help`.") from None
    if given["dry_run"] or given["as_json"]:
        raise UserError("This script has no --dry-run or --json. Give them to `fastimagenet prep resize-imagenet`.")
    return _pack_keywords(given)


def _pack_keywords(given: dict[str, Any]) -> dict[str, Any]:
    from fastimagenet.data.store.format import parse_sizes
    from fastimagenet.recipe import load_recipe

    keywords = {name: value for name, value in given.items() if name not in ("src", "data", "dry_run", "as_json")}
    schedules = keywords.pop("schedules") or ()
    overrides = keywords.pop("overrides") or ()
    if overrides and not schedules:
        raise UserError("--set changes the recipe of --for. Add --for SCHEDULE, or leave --set out.")
    sizes = {name: parse_sizes(given[name]) for name in ("sizes", "val_sizes")}
    return keywords | sizes | {"recipes": [load_recipe(schedule, overrides) for schedule in schedules]}


@app.command()
def info(data: Data, as_json: Json = False) -> None:
    """Show a store's classes, splits and sizes.

    Example: fastimagenet prep info /data/packed
    """
    from fastimagenet.data.store.reader import Store

    store = Store(data)
    splits = store.manifest.splits
    for name, split in splits.items():
        for column in split.columns:
            store.column(name, column)  # a truncated store must not be described as whole
    skipped = [
        {"split": name, **each.model_dump(include={"name", "archive", "reason"})}
        for name, split in splits.items()
        for each in split.skipped
    ]
    if as_json:
        from fastimagenet.data.store.duplicates import count_exactly_leaked

        print_json(
            {
                "classes": store.classes,
                "splits": {name: split.images for name, split in splits.items()},
                "sizes": store.sizes,
                "sizes_by_split": {name: split.sizes for name, split in splits.items()},
                "encodings": {
                    name: {str(size): codec.encoding for each, size, codec in store.manifest.codecs() if each == name}
                    for name in splits
                },
                "fingerprint": store.fingerprint,
                "form": store.manifest.form,
                **store.manifest.reading.model_dump(),
                "skipped": skipped,
                "val_copies_of_train": count_exactly_leaked(store),
            }
        )
        return
    print(printable(f"{data}: {len(store.classes):,} classes ({some_of(store.classes, 3)})"))
    rows = []
    for name, split in splits.items():
        for size in split.sizes:
            each = split.columns[str(size)]
            rows.append((name, f"{split.images:,}", size, decimal(each.data_bytes), _encoding(size, each.codec)))
    print_table(_SIZES_HEADER, rows, left=(0, 4))
    for name in splits if store.multi_label else ():
        lengths = store.class_sets(name).lengths
        bare = (lengths == 0).sum()
        print(f"Multi-label: {name} images have {lengths.mean():.2f} classes on average, and {bare:,} have none.")
    print(f"Packed from {store.manifest.form}, with --exif {store.manifest.reading.exif}.")
    if skipped:
        names = some_of(each["name"] for each in skipped)
        print(printable(f"Skipped as unreadable: {names}. `prep info --json` lists each with its reason."))


@app.command()
def preview(
    data: Data,
    schedule: Annotated[
        str | None, typer.Option("--schedule", metavar="SCHEDULE", help="Show what a run of this recipe sees.")
    ] = None,
    phase: Annotated[int | None, typer.Option(min=1, help="The recipe's phase, from 1.  [default: 1]")] = None,
    overrides: Overrides = None,
    split: Annotated[Literal["train", "val"] | None, typer.Option(help="[default: train, if there is one]")] = None,
    count: Annotated[int, typer.Option(min=1, max=400, help="Images on the sheet.")] = 48,
    seed: Annotated[int, typer.Option(help="As for train.")] = 0,
    out: Annotated[Path, typer.Option(parser=local_path, metavar="FILE", help="A .png or .jpg file.")] = Path(
        "preview.png"
    ),
    as_json: Json = False,
) -> None:
    """Write a contact sheet of the crops that the network will see, with their classes.

    Example: fastimagenet prep preview /data/packed --schedule dawn-1-machine --phase 1
    """
    from fastimagenet.data.store.reader import Store
    from fastimagenet.recipe import load_recipe
    from fastimagenet.runs.origin import read_origin, weights_named_in, without_seen
    from fastimagenet.training.data import store_for
    from fastimagenet.training.preview import Preview, draw_sheet

    if out.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise UserError(f"Cannot write a picture as {out}. Give --out a name that ends in .png or .jpg.")
    if not schedule and (phase or overrides):
        raise UserError("--phase and --set are about a recipe. Add --schedule SCHEDULE.")
    recipe = load_recipe(schedule, overrides or ()) if schedule else None
    store = store_for(data, recipe, None) if recipe else Store(data)
    chosen = split or min(store.manifest.splits)
    if recipe and chosen == "val":
        store, _ = without_seen(store, [*map(read_origin, weights_named_in(recipe).values())], bool(recipe.holdout))
    view = Preview(store, chosen, recipe, phase or 1, seed)
    tiles = view.tiles(count)
    draw_sheet(tiles).save(out)
    source = view.images.size
    if as_json:
        images = [{"name": tile.name, "class": tile.class_name, "target": tile.shares} for tile in tiles]
        print_json({"file": str(out), "split": chosen, "size": view.size, "source": source, "images": images})
    else:
        print(printable(f"Wrote {out}: {len(tiles)} {chosen} crops of size {view.size}, cut from size {source}."))


@app.command()
def verify(data: Data, as_json: Json = False) -> None:
    """Check every byte of a store against its checksums.

    Example: fastimagenet prep verify /data/packed
    """
    from fastimagenet.data.store.reader import Store
    from fastimagenet.data.store.verify import verify as find_damage

    problems = find_damage(Store(data))
    if as_json:
        print_json({"ok": not problems, "problems": problems})
    if problems:
        raise UserError("\n".join(problems))
    if not as_json:
        print(printable(f"{data} is sound: every checksum matches."))


app.command()(duplicates)


def _encoding(size: object, codec: object) -> str:
    return "JPEG, not resized" if size == "full" else str(codec)


def _show_forecast(forecast: "Forecast", as_json: bool) -> None:
    from fastimagenet.data.store.forecast import SAFETY_FACTOR

    if as_json:
        content = asdict(forecast)
        for size in content["sizes"]:
            size |= size.pop("codec").model_dump(include={"encoding", "quality"})
        return print_json(content | {"fits": forecast.fits})
    print_table(
        _SIZES_HEADER,
        [
            (
                each.split,
                "roughly " * (not forecast.counted) + f"{each.images:,}",
                each.size,
                decimal(each.disk_bytes),
                _encoding(each.size, each.codec) + ", already packed" * each.packed,
            )
            for each in forecast.sizes
        ],
        left=(0, 4),
    )
    print()
    print_table(
        ("train size", "val size", "RAM", "GPU memory"),
        [
            (
                each.source or "",
                each.val_source or "",
                decimal(each.ram_bytes),
                decimal(each.gpu_bytes) if each.gpu_bytes else "not held",
            )
            for each in forecast.memory
        ],
    )
    print(
        "\nA row is what one phase reads. With that much RAM, a machine reads the disk only once. With that much\n"
        "memory beside the network, a GPU holds the images that are not JPEG. A run also works with less of either.\n"
    )
    print(
        f"Packing would write about {decimal(forecast.bytes_to_write)}, with {decimal(forecast.free_bytes)} free, "
        f"and take about {format_duration(forecast.seconds)} with --workers {forecast.workers} if the disks keep up."
    )
    if not forecast.fits:
        print(f"That does not fit: prep needs {SAFETY_FACTOR:.0%} of its estimate to be free.")
    if not forecast.counted:
        print(
            "An archive cannot be counted without reading it all. If one holds both splits, all its images count as\n"
            "the first, although a stored validation image can be over 4 times as large as a training image."
        )
    print("These are estimates from a sample of the images. Nothing was written.")
