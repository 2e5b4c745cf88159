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
    from typing_extensions import TypeIs

    from fastimagenet.inference.evaluate import AnyEvaluation, Evaluation
    from fastimagenet.inference.predict import Labelling, Prediction
    from fastimagenet.runs.metrics import Measures

Batches = Iterable[list["Prediction"]]
MultiLabel = Annotated[
    bool, typer.Option("--multi-label", help="Give each output a sigmoid, for others' weights that do not say so.")
]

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
    multi_label: MultiLabel = False,
    as_json: Json = False,
    *,
    options: InferenceOptions,
) -> None:
    """Measure accuracy, and see the mistakes.

    It scores a store's validation images, alone or under torchrun. A multi-label store gets mAP and F1.

    Example: fastimagenet evaluate /data/packed --weights runs/first
    """
    from fastimagenet.runs.locate import find_store

    # These are refused before the seconds that importing torch takes.
    store = find_store(data)
    if store.multi_label and calibration:
        raise UserError(
            f"{data} is a multi-label store, and the calibration error is that of one answer for each image. Leave out "
            "--calibration; --per-class gives the loss."
        )
    files = _output_files(csv, html) if is_first_rank() else {}
    from fastimagenet.inference.evaluate import evaluate as score_of

    score = score_of(data, weights, own_classes=own_classes, labels=labels, multi_label=multi_label, **dict(options))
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
            if score.subset:
                description += (
                    f" The weights were trained on a subset, so only {len(score.subset):,} of the store's "
                    f"{len(store.classes):,} classes are scored."
                )
            if score.not_finite:
                description += f" {score.not_finite:,} gave NaN or infinite outputs, and count as wrong."
            write_mistakes_page(score.answers, weights, description, _figures(score, labels), path, labels)
        log.info("Wrote %s.", csv if option == "--csv" else html)


def print_score(score: "AnyEvaluation", own_classes: bool = False) -> None:
    if is_first_rank():
        measures = ", ".join(f"{getattr(score, each.key):.3f}% {each.name}" for each in _measures(score))
        print(f"{score.images:,} images: {measures}{_how(score, own_classes)}")


def _measures(score: "AnyEvaluation") -> "Measures":
    from fastimagenet.runs.metrics import measures_for

    return measures_for(not _is_single_label(score))


def _is_single_label(score: "AnyEvaluation") -> "TypeIs[Evaluation]":
    return hasattr(score, "top1")


def _output_files(csv: str | None, html: str | None) -> dict[str, Path]:
    if csv is None and html is None:
        return {}
    from fastimagenet.reports.mistakes import CSV_START, PAGE_START

    wanted = (("--csv", csv, CSV_START), ("--html", html, PAGE_START))
    files = {
        option: checked_file(option, given, replaces=start) for option, given, start in wanted if given is not None
    }
    require_distinct(files)
    return files


def _mean_of_classes(score: "AnyEvaluation") -> tuple[str, float]:
    return ("mean top-1", score.mean_per_class) if _is_single_label(score) else ("mean F1", score.macro_f1)


def _loss(score: "AnyEvaluation") -> float | None:
    return score.loss if score.not_finite < score.images else None


def _score_as_json(score: "AnyEvaluation", own_classes: bool, per_class: bool, calibration: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"images": score.images} | {each.key: getattr(score, each.key) for each in _measures(score)}
    if not _is_single_label(score):
        found["macro_f1"] = score.macro_f1
    if score.flip_averaged:
        found["flip_averaged"] = True
    if score.left_out:
        found["left_out"] = score.left_out
    if own_classes:
        found["own_classes"] = True
    if _is_single_label(score) and score.multi_label:
        found["multi_label"] = score.multi_label._asdict()
    if per_class or calibration:
        found["loss"] = _loss(score)
        if _is_single_label(score):
            found["calibration_error"] = score.calibration_error
        if score.not_finite:
            found["not_finite"] = score.not_finite
    if per_class:
        from fastimagenet.reports.mistakes import class_records, confusion_records

        if _is_single_label(score):
            found |= {"mean_per_class": score.mean_per_class, "confusions": confusion_records(score.answers)}
        found |= {"per_class": score.per_class, "classes": class_records(score.answers)}
    return found


def _print_text(
    score: "AnyEvaluation", own_classes: bool, per_class: bool, calibration: bool, labels: Path | None
) -> None:
    if per_class:
        from fastimagenet.reports.mistakes import class_table

        print_table(*class_table(score.answers), left=(0, 4) if _is_single_label(score) else (0,))
        name, mean = _mean_of_classes(score)
        print(f"\n{len(score.per_class):,} classes: {mean:.3f}% {name}")
    print_score(score, own_classes)
    if _is_single_label(score) and (several := score.multi_label):
        against = printable(f"against {labels}")
        print(f"{several.images:,} images: {several.top1:.3f}% top-1, {several.top5:.3f}% top-5 {against}")
    if (per_class or calibration) and _loss(score) is not None:
        error = f", calibration error {score.calibration_error:.3f}%" if _is_single_label(score) else ""
        without = f", without the {score.not_finite:,} images whose outputs are not finite" * bool(score.not_finite)
        print(f"Loss {score.loss:.4f}{error}{without}")


def _figures(score: "AnyEvaluation", labels: Path | None) -> list[tuple[str, str]]:
    name, mean = _mean_of_classes(score)
    figures = {each.name: getattr(score, each.key) for each in _measures(score)} | {f"{name} of the classes": mean}
    if labels and _is_single_label(score) and (several := score.multi_label):
        figures[f"top-1 by {labels.name}, on {several.images:,} images"] = several.top1
    shown = [(name, f"{value:.2f}%") for name, value in figures.items()]
    if _loss(score) is not None:
        shown.append(("loss", f"{score.loss:.4f}"))
        if _is_single_label(score):
            shown.append(("calibration error", f"{score.calibration_error:.2f}%"))
    return shown


def _how(score: "AnyEvaluation", own_classes: bool) -> str:
    among = f", among {len(score.per_class):,} classes" * own_classes
    without = f", leaving out {score.left_out:,} that the weights trained on" * bool(score.left_out)
    return ", flip-averaged" * score.flip_averaged + among + without


class SomeUnlabelledError(UserError):
    status = 3


@taking_options(InferenceOptions.model_fields, InferenceOptions)
def predict(
    pictures: Annotated[list[str], typer.Argument(metavar="PICTURES...", help="Files and folders, or one store.")],
    weights: Annotated[str, typer.Option(metavar="RUN|FILE|timm:NAME|hf:NAME", help="What to label them with.")],
    top: Annotated[
        int | None,
        typer.Option(
            "--top", "--top-k", min=1, metavar="K", help="Classes a picture.  [default: 5, or all a picture's labels]"
        ),
    ] = None,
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
    multi_label: MultiLabel = False,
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

    own: dict[str, Any] = {"top": top, "classes": classes, "split": split, "exif": exif, "multi_label": multi_label}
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
            pieces = _as_json(without_failures(batches), labelling)
        elif as_csv:
            pieces = _as_csv(without_failures(batches), labelling)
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


def _as_json(batches: Batches, labelling: "Labelling") -> Iterator[str]:
    """The list is closed only at the end, so that the output of a run that broke off does not parse."""
    keys = ["file", "classes", "probabilities", *["labels"] * labelling.is_multi_label]
    mark = "["
    for some in batches:
        entries = ({key: getattr(each, key) for key in keys} for each in some)
        yield mark + "\n,".join(map(json.dumps, entries))
        mark = ","
    yield "[]" if mark == "[" else "]"


def _as_csv(batches: Batches, labelling: "Labelling") -> Iterator[str]:
    from fastimagenet.inference.predict import MultiLabelPrediction

    ranks = (f"class_{rank},probability_{rank}" for rank in range(1, labelling.top + 1))
    yield ",".join(["file", *ranks, *["labels"] * labelling.is_multi_label])
    for some in batches:
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        for each in some:
            cells = [csv_text(each.file)]
            for name, probability in zip(each.classes[: labelling.top], each.probabilities, strict=False):
                cells += [csv_text(name), f"{probability:.6g}"]
            if isinstance(each, MultiLabelPrediction):
                cells.append(csv_text("|".join(each.labels)))
            writer.writerow(cells)
        yield text.getvalue().removesuffix("\n")


def _as_table(batches: Batches, titles: Mapping[str, str]) -> Iterator[str]:
    width = 0
    for some in batches:
        rows = [] if width else [("file", "probability", "class")]
        for file, classes, probabilities, _ in some:
            for rank, (name, probability) in enumerate(zip(classes, probabilities, strict=True)):
                title = f" ({titles[name]})" if titles.get(name) else ""
                rows.append(("" if rank else one_line(file), f"{probability:.1%}", one_line(name + title)))
        width = max([width, *(len(row[0]) for row in rows)])
        yield "\n".join(f"{file:{width}}  {probability:>11}  {name}" for file, probability, name in rows)
