"""`fastimagenet evaluate` and `fastimagenet predict`"""

import csv
import io
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from fastimagenet.cli.arguments import DataAnywhere, local_path, taking_options
from fastimagenet.cli.output import Json, print_json, print_table
from fastimagenet.distributed.ranks import is_first_rank, under_torchrun, world_size
from fastimagenet.errors import UserError, csv_text, one_line, printable
from fastimagenet.inference.options import InferenceOptions
from fastimagenet.utils.files import checked_file, require_distinct

if TYPE_CHECKING:
    from fastimagenet.inference.evaluate import Evaluation
    from fastimagenet.inference.predict import Prediction

Batches = Iterable[list["Prediction"]]

log = logging.getLogger(__name__)


@taking_options(InferenceOptions.model_fields, InferenceOptions)
def evaluate(
    data: DataAnywhere,
    weights: Annotated[str, typer.Option(metavar="RUN|FILE|timm:NAME|hf:NAME", help="What to evaluate.")],
    own_classes: Annotated[
        bool, typer.Option("--own-classes", help="Choose only among the classes that have images, as for ImageNet-R.")
    ] = False,
    labels: Annotated[
        Path | None,
        typer.Option(
            parser=local_path,
            metavar="FILE",
            help="Also score against several right labels an image, such as real.json's.",
        ),
    ] = None,
    per_class: Annotated[
        bool, typer.Option("--per-class", help="Add each class's accuracy, the loss and the calibration error.")
    ] = False,
    calibration: Annotated[bool, typer.Option("--calibration", help="Add the loss and the calibration error.")] = False,
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Write each class's accuracy as CSV.")] = None,
    html: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a page of classes, confused pairs and mistakes.")
    ] = None,
    as_json: Json = False,
    *,
    options: InferenceOptions,
) -> None:
    """Measure accuracy, and see the mistakes.

    It scores a store's validation images, alone or under torchrun.

    Example: fastimagenet evaluate /data/packed --weights runs/first
    """
    from fastimagenet.runs.locate import find_store

    # These are refused before the seconds that importing torch takes.
    find_store(data)
    files = _output_files(csv, html) if is_first_rank() else {}
    from fastimagenet.inference.evaluate import evaluate as score_of

    score = score_of(data, weights, own_classes=own_classes, labels=labels, **dict(options))
    if not is_first_rank():
        return
    if as_json:
        print_json(_score_as_json(score, own_classes, per_class, calibration))
    else:
        _print_text(score, own_classes, per_class, calibration, labels)
    for option, path in files.items():
        from fastimagenet.reports.mistakes import write_class_csv, write_mistakes_page

        if option == "--csv":
            write_class_csv(score.answers, path)
        else:
            description = f"{score.images:,} validation images of {data}{_how(score, own_classes)}."
            if score.not_finite:
                description += f" {score.not_finite:,} gave NaN or infinite outputs, and count as wrong."
            write_mistakes_page(score.answers, weights, description, _figures(score, labels), path)
        log.info("Wrote %s.", csv if option == "--csv" else html)


def print_score(score: "Evaluation", own_classes: bool = False) -> None:
    if is_first_rank():
        print(f"{score.images:,} images: {score.top1:.3f}% top-1, {score.top5:.3f}% top-5{_how(score, own_classes)}")


def _output_files(csv: str | None, html: str | None) -> dict[str, Path]:
    if csv is None and html is None:
        return {}
    from fastimagenet.reports.mistakes import CSV_HEADER, PAGE_START

    wanted = (("--csv", csv, CSV_HEADER), ("--html", html, PAGE_START))
    files = {
        option: checked_file(option, given, replaces=start) for option, given, start in wanted if given is not None
    }
    require_distinct(files)
    return files


def _score_as_json(score: "Evaluation", own_classes: bool, per_class: bool, calibration: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"images": score.images, "top1": score.top1, "top5": score.top5}
    if score.flip_averaged:
        found["flip_averaged"] = True
    if score.left_out:
        found["left_out"] = score.left_out
    if own_classes:
        found["own_classes"] = True
    if score.multi_label:
        found["multi_label"] = score.multi_label._asdict()
    if per_class or calibration:
        found["loss"] = None if score.calibration_error is None else score.loss
        found["calibration_error"] = score.calibration_error
        if score.not_finite:
            found["not_finite"] = score.not_finite
    if per_class:
        found |= {"mean_per_class": score.mean_per_class, "per_class": score.per_class}
    return found


def _print_text(
    score: "Evaluation", own_classes: bool, per_class: bool, calibration: bool, labels: Path | None
) -> None:
    if per_class:
        from fastimagenet.reports.mistakes import class_table

        print_table(*class_table(score.answers), left=(0, 4))
        print(f"\n{len(score.per_class):,} classes: {score.mean_per_class:.3f}% mean top-1")
    print_score(score, own_classes)
    if several := score.multi_label:
        against = printable(f"against {labels}")
        print(f"{several.images:,} images: {several.top1:.3f}% top-1, {several.top5:.3f}% top-5 {against}")
    if (per_class or calibration) and score.calibration_error is not None:
        without = f", without the {score.not_finite:,} images whose outputs are not finite" * bool(score.not_finite)
        print(f"Loss {score.loss:.4f}, calibration error {score.calibration_error:.3f}%{without}")


def _figures(score: "Evaluation", labels: Path | None) -> list[tuple[str, str]]:
    figures = [("top-1", score.top1), ("top-5", score.top5), ("mean top-1 of the classes", score.mean_per_class)]
    if labels and (several := score.multi_label):
        figures.append((f"top-1 by {labels.name}, on {several.images:,} images", several.top1))
    shown = [(name, f"{value:.2f}%") for name, value in figures]
    if score.calibration_error is not None:
        shown += [("loss", f"{score.loss:.4f}"), ("calibration error", f"{score.calibration_error:.2f}%")]
    return shown


def _how(score: "Evaluation", own_classes: bool) -> str:
    among = f", among {len(score.per_class):,} classes" * own_classes
    without = f", leaving out {score.left_out:,} that the weights trained on" * bool(score.left_out)
    return ", flip-averaged" * score.flip_averaged + among + without


class SomeUnlabelledError(UserError):
    status = 3


@taking_options(InferenceOptions.model_fields, InferenceOptions)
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
    *,
    options: InferenceOptions,
) -> None:
    """Label pictures with trained weights.

    A picture that cannot be read is named, the rest go on, and the exit status is 3.

    Example: fastimagenet predict new.jpg --weights runs/first
    """
    if as_json and as_csv:
        raise UserError("--json and --csv both print to stdout. Choose one.")
    if under_torchrun() and world_size() > 1:
        raise UserError("Under torchrun, every process would label all the pictures. Run predict by itself.")
    from fastimagenet.inference.predict import Labelling

    own: dict[str, Any] = {"top": top, "classes": classes, "split": split, "exif": exif}
    labelling = Labelling(pictures, weights, logits=logits, features=features, **own, **dict(options))
    labelled = 0
    failed = 0

    def without_failures(batches: Batches) -> Batches:
        nonlocal labelled, failed
        for some in batches:
            good = [each for each in some if not each.error]
            labelled += len(good)
            failed += len(some) - len(good)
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
