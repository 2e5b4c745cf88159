"""The `fastimagenet` command."""

import sys
from typing import Annotated

import typer

from fastimagenet import __version__
from fastimagenet.cli import (
    demo,
    doctor,
    export,
    inference,
    launch,
    legacy,
    prep,
    probe,
    report,
    schedule,
    sweep,
    train,
)
from fastimagenet.cli.output import reporting_failures, spell_out_unknown_characters
from fastimagenet.distributed.ranks import is_first_rank
from fastimagenet.utils.console import show_messages

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.add_typer(prep.app, name="prep")
app.add_typer(schedule.app, name="schedule")
app.command()(train.train)
app.command()(sweep.sweep)
app.add_typer(launch.app, name="launch")
app.command()(inference.evaluate)
app.command()(inference.predict)
app.command()(probe.probe)
app.command()(export.export)
app.command(context_settings=legacy.PASS_ON)(legacy.legacy)
app.command()(report.report)
app.command()(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fastimagenet {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
    # torch.distributed.launch puts this before a program's own arguments. Ranks read LOCAL_RANK.
    local_rank: Annotated[int | None, typer.Option("--local-rank", "--local_rank", hidden=True)] = None,
) -> None:
    """Train an ImageNet classifier fast, with progressive resizing.

    Start with: fastimagenet demo
    """


def main(arguments: list[str] | None = None) -> None:
    spell_out_unknown_characters()
    show_messages(is_first_rank())
    typed = sys.argv[1:] if arguments is None else arguments
    with reporting_failures(owns_process=arguments is None), train.completing_advice(typed):
        app(arguments, prog_name="fastimagenet")
