"""`fastimagenet report`"""

import datetime
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fastimagenet.cli.arguments import local_path
from fastimagenet.cli.output import Json, print_json, print_table
from fastimagenet.errors import UserError
from fastimagenet.reports import formatting
from fastimagenet.reports.logs import Hints, Metric, Unit
from fastimagenet.reports.report import is_sweep, read_results, with_unique_names
from fastimagenet.reports.result import Result
from fastimagenet.reports.settings import compared_settings, summaries_by_run
from fastimagenet.runs.metrics import Target
from fastimagenet.storage import is_s3
from fastimagenet.storage.s3 import S3Prefix
from fastimagenet.utils.files import user_path

log = logging.getLogger(__name__)


def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN|TSV|LOG...", help="Run folders, sweeps' folders, tables or logs.")
    ],
    target: Annotated[str, typer.Option(help="The accuracy to time, as top5=93 or top1=75.9.")] = "top5=93",
    as_json: Json = False,
    cost_per_hour: Annotated[
        list[float] | None,
        typer.Option(metavar="PRICE", help="Of all of a run's machines. Give it once, or once for each run."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(parser=local_path, metavar="FILE", help="Write a self-contained page.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(parser=local_path, metavar="FILE", help="Write the charts as .png or .svg.")
    ] = None,
    tensorboard: Annotated[
        Path | None, typer.Option(parser=local_path, metavar="DIR", help="Write TensorBoard event files.")
    ] = None,
    unit: Annotated[Unit | None, typer.Option(help="What accuracies are, in a table with none above 1.")] = None,
    lone_accuracy: Annotated[
        Metric | None, typer.Option(help="What top1Accuracy holds, in a table with no other accuracy.")
    ] = None,
    dawnbench: Annotated[
        Path | None, typer.Option(parser=local_path, metavar="DIR", help="Write one run's DAWNBench entry.")
    ] = None,
    author: Annotated[str | None, typer.Option(help="For the entry.")] = None,
    email: Annotated[str | None, typer.Option("--email", "--author-email", help="For the entry.")] = None,
    model: Annotated[str | None, typer.Option(help="For the entry.  [default: the run's arch]")] = None,
    hardware: Annotated[str | None, typer.Option(help="For the entry.  [default: the run's devices]")] = None,
    framework: Annotated[str | None, typer.Option(help="For the entry.  [default: PyTorch, for our runs]")] = None,
    code_url: Annotated[str | None, typer.Option(metavar="URL", help="For the entry.")] = None,
    date: Annotated[str | None, typer.Option(metavar="YYYY-MM-DD", help="For the entry.  [default: today]")] = None,
    misc: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A note for the entry.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an entry of the same name.")] = False,
) -> None:
    """Print a run's results, or compare several runs.

    It gives accuracy, time and cost to a target, and where each phase's time went. Runs that differ only in
    their seeds are averaged, and compared with the best.

    Example: fastimagenet report runs/first other.tsv --target top5=93 --html report.html
    """
    goal = Target.parse(target)
    if goal.percent <= 1:
        log.warning("The target is %s. Targets are in percent, as in top5=93.", goal)
    _check_outputs(html, plot, tensorboard, dawnbench)
    if not dawnbench and any((author, email, model, hardware, framework, code_url, date, misc)):
        raise UserError("--author, --model and the like describe a DAWNBench entry. Add --dawnbench DIR to write it.")
    results = _read_all(runs, _prices(cost_per_hour or [], len(runs)), Hints(unit, lone_accuracy))
    if dawnbench:
        from fastimagenet.reports.dawnbench import Details, entry_files, write_entry

        if len(results) > 1:
            raise UserError(f"A DAWNBench entry is of one run, and here are {len(results)}. Give one at a time.")
        details = Details(author, email, model, hardware, framework, code_url, _parse_date(date), misc or [])
        files = entry_files(results[0], details, dawnbench, force)
        write_entry(files)
        log.info("Wrote %s and %s.", *files)
    in_detail = not any(is_sweep(user_path(run)) for run in runs)
    _write_views(results, goal, html, plot, tensorboard, in_detail)
    if as_json:
        settings = summaries_by_run(results, goal)
        print_json([result.summary(goal) | {"setting": settings.get(result.name)} for result in results])
    elif len(results) == 1:
        _print_run(results[0], goal)
    else:
        _print_comparison(results, goal, in_detail)


def _check_outputs(html: Path | None, plot: Path | None, tensorboard: Path | None, dawnbench: Path | None) -> None:
    """Refuse bad paths before writing anything. The suffixes keep `--html a.tsv b.tsv` from destroying a.tsv."""
    if html and html.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--html names the page to write, and {html} is not one. End its name with .html.")
    if plot:
        from fastimagenet.reports.charts import figure_format

        figure_format(plot)
    if tensorboard:
        from fastimagenet.reports.scalars import require_tensorboard

        require_tensorboard()
    for file in (html, plot):
        if file and file.is_dir():
            raise UserError(f"{file} is a folder. Give the name of a file to write.")
    for folder in (tensorboard, dawnbench):
        if folder and folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} is a file. Give a folder to write in.")


def _prices(given: Sequence[float], runs: int) -> Sequence[float | None]:
    if not all(0 <= price < math.inf for price in given):
        raise UserError("--cost-per-hour must be a number that is 0 or more, such as 24.48.")
    if len(given) not in (0, 1, runs):
        raise UserError(f"There are {len(given)} prices for {runs} runs. Give --cost-per-hour once, or once for each.")
    return given if len(given) == runs else [given[0] if given else None] * runs


def _parse_date(text: str | None) -> datetime.date | None:
    try:
        return datetime.date.fromisoformat(text) if text else None
    except ValueError:
        raise UserError(f"{text!r} is not a date. Write --date as 2018-09-07.") from None


def _read_all(runs: Sequence[str], prices: Sequence[float | None], hints: Hints) -> list[Result]:
    results = [
        result if price is None else replace(result, cost_per_hour=price)
        for run, price in zip(runs, prices, strict=True)
        for result in _read(run, hints)
    ]
    for note in dict.fromkeys(note for result in results for note in result.notes):
        log.warning("%s", note)
    return with_unique_names(results)


def _read(run: str, hints: Hints) -> list[Result]:
    if not is_s3(run):
        return read_results(user_path(run), hints)
    from safetensors.numpy import save_file

    from fastimagenet.runs.locate import is_finished, local_copy
    from fastimagenet.runs.run_folder import RECORD_FILES

    infos = sorted(name for name in S3Prefix.at(run).names() if Path(name).name == "run.json")
    if infos and "run.json" not in infos:
        example = f"{run.rstrip('/')}/{Path(infos[0]).parent}"
        raise UserError(f"{run} holds runs, and is not one. On S3, name each run, as in {example}.")
    with local_copy(run, only=RECORD_FILES) as path:
        if path.is_dir() and is_finished(run):
            save_file({}, path / "model.safetensors")  # only its presence is read, and the real one is large
        return read_results(path, hints, run)


def _write_views(
    results: Sequence[Result],
    goal: Target,
    html: Path | None,
    plot: Path | None,
    tensorboard: Path | None,
    in_detail: bool,
) -> None:
    if html:
        from fastimagenet.reports.page import write_page

        write_page(results, goal, html)
        log.info("Wrote %s.", html)
    if plot:
        from fastimagenet.reports.plot import write_plot

        write_plot(results, goal, plot, in_detail)
        log.info("Wrote %s.", plot)
    if tensorboard:
        from fastimagenet.reports.scalars import write_events

        write_events(results, tensorboard)
        log.info("Wrote event files. See them with: tensorboard --logdir %s", tensorboard)


def _print_run(result: Result, goal: Target) -> None:
    if result.rows:
        print_table(*formatting.epoch_table(result))
    if result.phases:
        print(end="\n" * bool(result.rows))
        _print_phases(result)
        print()
    print(formatting.target_sentence(result, goal))


def _print_comparison(results: Sequence[Result], goal: Target, in_detail: bool) -> None:
    print_table(*formatting.comparison(results, goal), left=(0,))
    for result in results:
        if result.phases and in_detail:
            print(f"\n{result.label}")
            _print_phases(result)
    if settings := compared_settings(results):
        table = formatting.settings_table(settings, goal)
        print()
        print_table(*table, left=range(1, len(table.header)))
        print("", *formatting.key_lines(settings), *formatting.remarks(settings), sep="\n")


def _print_phases(result: Result) -> None:
    print_table(*formatting.phase_table(result))
    print(formatting.time_sentence(result.seconds or {}))
