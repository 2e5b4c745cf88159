"""`fastimagenet legacy`"""

import typer

from fastimagenet.cli.inference import print_score

# argparse reads the words, help included, since 2018 command lines rely on its habits.
PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def legacy(context: typer.Context) -> None:
    """Run a command line of the 2018 scripts, alone or under torchrun."""
    from fastimagenet.legacy.parser import parse

    line = parse(context.args)  # answers --help before the slower imports
    from fastimagenet.legacy.command import run_command

    if score := run_command(line):
        print_score(score)
