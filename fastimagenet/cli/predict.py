"""`fastimagenet predict`"""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fastimagenet.cli.arguments import CropPct, Device, Interpolation, ResizeMode, Workers, local_path
from fastimagenet.cli.output import Json
from fastimagenet.distributed.ranks import under_torchrun, world_size
from fastimagenet.errors import UserError, csv_text, one_line

if TYPE_CHECKING:
    from fastimagenet import Prediction

Batches = Iterable[list["Prediction"]]


class SomeUnlabelledError(UserError):
    status = 3


def predict(
    pictures: Annotated[list[str], typer.Argument(metavar="PICTURES...", help="Files and folders, or one store.")],
    weights: Annotated[str, typer.Option(metavar="RUN|FILE|timm:NAME|hf:NAME", help="What to label them with.")],
    top: Annotated[int, typer.Option("--top", "--top-k", min=1, metavar="K", help="Classes a picture.")] = 5,
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, with one row a picture.")] = False,
    logits: Annotated[
        Path | None, typer.Option(parser=local_path, metavar="FILE.npz", help="Save the network's outputs.")
    ] = None,
    features: Annotated[
        Path | None, typer.Option(parser=local_path, metavar="FILE.npz", help="Save the inputs of its head.")
    ] = None,
    classes: Annotated[
        Path | None,
        typer.Option(
            parser=local_path, metavar="FILE", help="Names for the outputs, one a line.  [default: the weights' own]"
        ),
    ] = None,
    split: Annotated[Literal["train", "val"] | None, typer.Option(help="Of a store.  [default: val]")] = None,
    exif: Annotated[
        Literal["apply", "ignore"] | None,
        typer.Option(help="EXIF orientation.  [default: ignore for ImageNet's files, apply for others]"),
    ] = None,
    size: Annotated[int | None, typer.Option(min=8, max=8192, help="The crop.  [default: the weights' own]")] = None,
    source: Annotated[
        str | None, typer.Option(help="The stored size, to which files are shrunk.  [default: a run's own, or full]")
    ] = None,
    rect: Annotated[
        bool | None, typer.Option("--rect/--no-rect", help="Rectangular crops.  [default: as the run validated]")
    ] = None,
    flip_average: Annotated[
        bool | None,
        typer.Option(
            "--flip-average/--no-flip-average", help="Add each mirror image's outputs.  [default: as the run validated]"
        ),
    ] = None,
    arch: Annotated[str | None, typer.Option(help="The network, for a file that does not name it.")] = None,
    crop_pct: CropPct = None,
    interpolation: Interpolation = None,
    resize_mode: ResizeMode = None,
    mean: Annotated[
        tuple[float, float, float] | None,
        typer.Option(metavar="R G B", help="For pixels from 0 to 1, with --std.  [default: the weights' own]"),
    ] = None,
    std: Annotated[tuple[float, float, float] | None, typer.Option(metavar="R G B", help="With --mean.")] = None,
    batch: Annotated[int, typer.Option(min=1, help="Images a batch.")] = 128,
    precision: Annotated[Literal["fp32", "fp16", "bf16"], typer.Option(help="The network's format.")] = "fp32",
    device: Device = "auto",
    workers: Workers = None,
) -> None:
    """Label pictures with trained weights.

    A picture that cannot be read is named, the rest go on, and the exit status is 3.

    Example: fastimagenet predict new.jpg --weights runs/first
    """
    options: dict[str, Any] = {name: value for name, value in locals().items() if name not in ("as_json", "as_csv")}
    if as_json and as_csv:
        raise UserError("--json and --csv both print to stdout. Choose one.")
    if under_torchrun() and world_size() > 1:
        raise UserError("Under torchrun, every process would label all the pictures. Run predict by itself.")
    from fastimagenet.inference.predict import Labelling

    labelling = Labelling(**options)
    labelled = 0
    failed = 0

    def without_failures(batches: Batches) -> Batches:
        nonlocal labelled, failed
        for some in batches:
            good = [each for each in some if not each.error]
            labelled = labelled + len(good)
            failed = failed + len(some) - len(good)
            if good:
                yield good

    with closing(labelling.in_batches()) as batches:
        if as_json:
            pieces = _as_json(without_failures(batches))
        elif as_csv:
            pieces = _as_csv(without_failures(batches), labelling.top)
        else:
            pieces = _as_table(without_failures(batches), labelling.titles())
        for piece in pieces:
            print(piece, flush=True)
    if not labelled:
        raise UserError("No picture could be labelled. The warnings above say why.")
    if failed:
        raise SomeUnlabelledError(
            f"{failed:,} of {labelled + failed:,} pictures could not be labelled, and are left out. "
            "The warnings above name them."
        )


def _as_json(batches: Batches) -> Iterator[str]:
    """The list is closed only at the end, so that the output of a run that broke off does not parse."""
    mark = "["
    for some in batches:
        entries = ({"file": each.file, "classes": each.classes, "probabilities": each.probabilities} for each in some)
        yield mark + "\n,".join(map(json.dumps, entries))
        mark = ","
    yield "[]" if mark == "[" else "]"


def _as_csv(batches: Batches, top: int) -> Iterator[str]:
    yield ",".join(["file", *(f"class_{rank},probability_{rank}" for rank in range(1, top + 1))])
    for some in batches:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        for file, classes, probabilities, _ in some:
            pairs = zip(map(csv_text, classes), (f"{each:.6g}" for each in probabilities), strict=True)
            writer.writerow([csv_text(file), *(cell for pair in pairs for cell in pair)])
        yield text.getvalue().removesuffix("\n")


def _as_table(batches: Batches, titles: Mapping[str, str]) -> Iterator[str]:
    width = 0
    for some in batches:
        rows = [] if width else [("file", "probability", "class")]
        for file, classes, probabilities, _ in some:
            for rank, (name, probability) in enumerate(zip(classes, probabilities, strict=True)):
                title = f" ({titles[name].partition(', ')[0]})" if titles.get(name) else ""
                rows.append(("" if rank else one_line(file), f"{probability:.1%}", one_line(name + title)))
        width = max([width, *(len(row[0]) for row in rows)])
        yield "\n".join(f"{file:{width}}  {probability:>11}  {name}" for file, probability, name in rows)
