"""`fastimagenet evaluate`"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import fastimagenet
from fastimagenet.cli.arguments import CropPct, DataAnywhere, Device, Interpolation, ResizeMode, Workers, local_path
from fastimagenet.cli.output import Json, print_json, print_table
from fastimagenet.distributed.ranks import is_first_rank
from fastimagenet.errors import UserError, printable

if TYPE_CHECKING:
    from fastimagenet.inference.evaluate import Evaluation

log = logging.getLogger(__name__)


def evaluate(
    data: DataAnywhere,
    weights: Annotated[str, typer.Option(metavar="RUN|FILE|timm:NAME|hf:NAME", help="What to evaluate.")],
    size: Annotated[int | None, typer.Option(min=8, max=8192, help="The crop.  [default: the weights' own]")] = None,
    source: Annotated[str | None, typer.Option(help="The stored size.  [default: a run's own, or the largest]")] = None,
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
    as_json: Json = False,
) -> None:
    """Measure accuracy, and see the mistakes.

    It scores a store's validation images, alone or under torchrun.

    Example: fastimagenet evaluate /data/packed --weights runs/first
    """
    from fastimagenet.data.store.format import parse_size
    from fastimagenet.runs.locate import find_store

    stored_size = parse_size(source) if source else None
    find_store(data)  # before the seconds that importing torch takes
    csv_path, html_path = _output_paths(csv, html) if is_first_rank() else (None, None)
    score = fastimagenet.evaluate(
        data,
        weights,
        size=size,
        source=stored_size,
        rect=rect,
        arch=arch,
        flip_average=flip_average,
        own_classes=own_classes,
        labels=labels,
        crop_pct=crop_pct,
        interpolation=interpolation,
        resize_mode=resize_mode,
        mean=mean,
        std=std,
        batch=batch,
        precision=precision,
        device=device,
        workers=workers,
    )
    if not is_first_rank():
        return
    if as_json:
        print_json(_as_json(score, own_classes, per_class, calibration))
    else:
        _print_text(score, own_classes, per_class, calibration, labels)
    if csv_path:
        from fastimagenet.reports.mistakes import write_class_csv

        csv_path.parent.mkdir(parents=True, exist_ok=True)
        write_class_csv(score.answers, csv_path)
        log.info("Wrote %s.", csv)
    if html_path:
        from fastimagenet.reports.mistakes import write_mistakes_page

        html_path.parent.mkdir(parents=True, exist_ok=True)
        description = f"{score.images:,} validation images of {data}{_how(score, own_classes)}."
        if score.not_finite:
            description += f" {score.not_finite:,} gave NaN or infinite outputs, and count as wrong."
        write_mistakes_page(score.answers, weights, description, _figures(score, labels), html_path)
        log.info("Wrote %s.", html)


def print_score(score: "Evaluation", own_classes: bool = False) -> None:
    if is_first_rank():
        print(f"{score.images:,} images: {score.top1:.3f}% top-1, {score.top5:.3f}% top-5{_how(score, own_classes)}")


def _output_paths(csv: str | None, html: str | None) -> tuple[Path | None, Path | None]:
    if csv is None and html is None:
        return None, None
    from fastimagenet.reports.mistakes import CSV_HEADER, PAGE_START
    from fastimagenet.utils.files import checked_output

    csv_path = None if csv is None else checked_output("--csv", csv, CSV_HEADER)
    html_path = None if html is None else checked_output("--html", html, PAGE_START)
    if csv_path == html_path:
        raise UserError(f"--csv and --html both name {csv}. Give each a file of its own.")
    return csv_path, html_path


def _as_json(score: "Evaluation", own_classes: bool, per_class: bool, calibration: bool) -> dict[str, Any]:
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
