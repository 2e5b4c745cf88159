"""`fastimagenet report`"""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fastimagenet.cli.arguments import local_path
from fastimagenet.cli.output import Json, print_json, print_table
from fastimagenet.errors import UserError
from fastimagenet.reports import formatting, paper
from fastimagenet.reports.logs import Hints, Metric, Unit
from fastimagenet.reports.report import RunReport, default_target, is_sweep, make_names_unique, read_results
from fastimagenet.reports.settings import are_compared, settings_of
from fastimagenet.runs.metrics import Target
from fastimagenet.utils.files import checked_file, checked_folder, user_path

log = logging.getLogger(__name__)


def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN|TSV|LOG...", help="Run folders, sweeps' folders, tables or logs.")
    ],
    target: Annotated[
        str | None,
        typer.Option(help="The score to time, as top1=75.9 or mean_ap=80.  [default: top5=93, on ImageNet]"),
    ] = None,
    as_json: Json = False,
    cost_per_hour: Annotated[
        list[float] | None,
        typer.Option(metavar="PRICE", help="Of all of a run's machines. Give it once, or once for each run."),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(parser=local_path, metavar="FILE", help="Write a self-contained page.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(parser=local_path, metavar="FILE", help="Write the charts as .png, .svg or .pdf.")
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(parser=local_path, metavar="FILE", help="Write a row for each setting, as CSV.")
    ] = None,
    latex: Annotated[
        Path | None, typer.Option(parser=local_path, metavar="FILE", help="Write the settings as a LaTeX table.")
    ] = None,
    chart: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Put only this chart in the plot, such as top1-epochs. Repeatable."),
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
    email: Annotated[str | None, typer.Option(help="For the entry.")] = None,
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
    goal = None if target is None else Target.parse(target)
    if goal and goal.percent <= 1:
        log.warning("The target is %s. Targets are in percent, as in top5=93.", goal)
    _check_outputs(html, plot, tensorboard, dawnbench)
    if csv:
        checked_file("--csv", csv, ".csv", replaces=paper.CSV_START)
    if latex:
        checked_file("--latex", latex, ".tex", replaces=paper.LATEX_START)
    if chart and not plot:
        raise UserError("--chart chooses among the charts of a plot. Add --plot FILE to write it.")
    fields = {"author": author, "email": email, "model": model, "hardware": hardware, "framework": framework}
    fields |= {"code-url": code_url, "date": date}
    if not dawnbench and (misc or any(fields.values())):
        raise UserError("--author, --model and the like describe a DAWNBench entry. Add --dawnbench DIR to write it.")
    reports = _read_all(runs, cost_per_hour or [], Hints(unit, lone_accuracy))
    goal = goal or default_target(reports)
    in_detail = not any(is_sweep(user_path(run)) for run in runs)
    # The writers are imported only when they are asked for, since their libraries are slow to load.
    if dawnbench:
        from fastimagenet.reports.dawnbench import write_entry

        if len(reports) > 1:
            raise UserError(f"A DAWNBench entry is of one run, and here are {len(reports)}. Give one at a time.")
        write_entry(reports[0], dawnbench, fields, misc or [], force)
    if html:
        from fastimagenet.reports.page import write_page

        write_page(reports, goal, html)
        log.info("Wrote %s.", html)
    if plot:
        from fastimagenet.reports.plot import write_plot

        write_plot(reports, goal, plot, in_detail, chart or ())
        log.info("Wrote %s.", plot)
    if csv:
        paper.write_csv(settings_of(reports), goal, csv)
        log.info("Wrote %s.", csv)
    if latex:
        paper.write_latex(settings_of(reports), latex)
        log.info("Wrote %s.", latex)
    if tensorboard:
        from fastimagenet.reports.scalars import write_events

        write_events(reports, tensorboard)
        log.info("Wrote event files. See them with: tensorboard --logdir %s", tensorboard)
    if as_json:
        settings = {run.name: setting.summary(goal) for setting in settings_of(reports) for run in setting.runs}
        print_json([run.summary(goal) | {"setting": settings.get(run.name)} for run in reports])
    elif len(reports) == 1:
        _print_run(reports[0], goal)
    else:
        _print_comparison(reports, goal, in_detail)


def _check_outputs(html: Path | None, plot: Path | None, tensorboard: Path | None, dawnbench: Path | None) -> None:
    """Refuse bad paths before writing anything. The suffixes keep `--html a.tsv b.tsv` from destroying a.tsv."""
    if html:
        checked_file("--html", html, ".html", ".htm", replaces="")
    if plot:
        checked_file("--plot", plot, ".png", ".svg", ".pdf", replaces="")
    if dawnbench:
        checked_folder("--dawnbench", dawnbench)
    if tensorboard:
        from fastimagenet.reports.scalars import require_tensorboard

        require_tensorboard()
        checked_folder("--tensorboard", tensorboard)


def _read_all(runs: Sequence[str], prices: Sequence[float], hints: Hints) -> list[RunReport]:
    if not all(0 <= price < math.inf for price in prices):
        raise UserError("--cost-per-hour must be a number that is 0 or more, such as 24.48.")
    if len(prices) not in (0, 1, len(runs)):
        raise UserError(
            f"There are {len(prices)} prices for {len(runs)} runs. Give --cost-per-hour once, or once for each."
        )
    reports = []
    for index, address in enumerate(runs):
        for run in read_results(address, hints):
            if prices:
                run.cost_per_hour = prices[index % len(prices)]
            reports.append(run)
    for note in dict.fromkeys(note for run in reports for note in run.notes):
        log.warning("%s", note)
    make_names_unique(reports)
    return reports


def _print_run(run: RunReport, goal: Target | None) -> None:
    if run.rows:
        print_table(*formatting.epoch_table(run))
    if run.phases:
        print(end="\n" * bool(run.rows))
        _print_phases(run)
        print()
    print(formatting.target_sentence(run, goal))
    if run.track:
        print(run.track.explanation, *formatting.credit_lines([run]), sep="\n")


def _print_comparison(reports: Sequence[RunReport], goal: Target | None, in_detail: bool) -> None:
    settings = settings_of(reports) if are_compared(reports) else []
    print_table(*formatting.comparison(reports, goal, settings), left=(0,))
    if credits := formatting.credit_lines(reports):
        verdicts = (f"{run.label}: {run.track.explanation}" for run in reports if run.track)
        print("", *verdicts, *credits, sep="\n")
    for run in reports:
        if run.phases and in_detail:
            print(f"\n{run.label}")
            _print_phases(run)
    if settings:
        table = formatting.settings_table(settings, goal)
        print()
        print_table(*table, left=range(1, len(table.header)))
        print("", *formatting.key_lines(settings), *formatting.remarks(settings), sep="\n")


def _print_phases(run: RunReport) -> None:
    print_table(*formatting.phase_table(run))
    print(formatting.time_sentence(run.seconds))
