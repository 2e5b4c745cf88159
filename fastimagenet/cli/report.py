"""`fastimagenet report`"""

from pathlib import Path
from typing import Annotated

import typer

from fastimagenet.cli.output import Json, print_json, print_table
from fastimagenet.errors import printable
from fastimagenet.results.report import Result, Target


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN|TSV|LOG...", help="Run folders, tables or console logs.")],
    target: Annotated[str, typer.Option(help="The accuracy to time, as top5=93 or top1=75.9.")] = "top5=93",
    as_json: Json = False,
) -> None:
    """Print a run's table and its time to a target, or compare several runs.

    Example: fastimagenet report runs/first --target top5=93
    """
    goal = Target.parse(target)
    results = [_read(run) for run in runs]
    summaries = [result.summary(goal) for result in results]
    if as_json:
        print_json(summaries)
    elif len(results) == 1:
        _print_run(results[0], goal)
    else:
        print_table(
            ("run", "epochs", "best top-1", "best top-5", f"hours to {goal}"),
            [
                (name, epochs, _number(top1, 3), _number(top5, 3), _number(hours, 5))
                for name, epochs, top1, top5, hours in map(dict.values, summaries)
            ],
            left=(0,),
        )


def _read(run: str) -> Result:
    if not run.startswith("s3://"):
        return Result.read(Path(run))
    from fastimagenet.remote.locate import local_copy

    with local_copy(run, only=["log.tsv"]) as path:
        return Result.read(path)


def _print_run(result: Result, goal: Target) -> None:
    from fastimagenet.progress import format_duration

    rows = [(row.epoch, _number(row.hours, 5), _number(row.top1, 3), _number(row.top5, 3)) for row in result.rows]
    print_table(("epoch", "hours", "top-1", "top-5"), rows)
    if reached := result.first_to_reach(goal):
        time = f"{reached.hours:.5f} hours ({format_duration(3600 * reached.hours)})"
        print(printable(f"{result.name} reached {goal} in epoch {reached.epoch}, after {time}."))
    elif (best := result.best(goal.metric)) is None:
        print(printable(f"{result.name} has no figure to hold against {goal}."))
    else:
        print(printable(f"{result.name} has not reached {goal}; its best is {best:.3f}%."))


def _number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"
